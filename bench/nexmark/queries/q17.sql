-- Auction statistics report
-- The average of integers is an integer in Flink and a double in Freshet.
SELECT auction, DATE_FORMAT(`dateTime`, 'yyyy-MM-dd') AS bid_day,
  COUNT(*) AS bids,
  COUNT(*) FILTER (WHERE price < 10000) AS low_bids,
  COUNT(*) FILTER (WHERE price >= 10000 AND price < 1000000) AS middle_bids,
  COUNT(*) FILTER (WHERE price >= 1000000) AS high_bids,
  MIN(price) AS lowest_price, MAX(price) AS highest_price,
  CAST(FLOOR(AVG(price)) AS BIGINT) AS average_price, SUM(price) AS total_price
FROM bid
GROUP BY auction, DATE_FORMAT(`dateTime`, 'yyyy-MM-dd')
