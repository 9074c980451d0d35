-- Average price for a category
-- The average of integers is an integer in Flink and a double in Freshet.
SELECT category, CAST(FLOOR(AVG(winning_price)) AS BIGINT) AS average_price
FROM (
  SELECT a.category AS category, MAX(b.price) AS winning_price
  FROM auction AS a JOIN bid AS b ON a.id = b.auction
  WHERE b.`dateTime` BETWEEN a.`dateTime` AND a.expires
  GROUP BY a.id, a.category
) AS sold
GROUP BY category
