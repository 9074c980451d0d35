-- Calculation
-- Built-in functions count the letter, where Nexmark has a function of its own.
SELECT auction, bidder, CAST('0.908' AS DECIMAL(4, 3)) * price AS euros,
  CASE
    WHEN HOUR(`dateTime`) >= 8 AND HOUR(`dateTime`) <= 18 THEN 'dayTime'
    WHEN HOUR(`dateTime`) <= 6 OR HOUR(`dateTime`) >= 20 THEN 'nightTime'
    ELSE 'otherTime'
  END AS time_of_day,
  `dateTime`, extra, CHAR_LENGTH(extra) - CHAR_LENGTH(REPLACE(extra, 'c', '')) AS letters
FROM bid
WHERE CAST('0.908' AS DECIMAL(4, 3)) * price > 1000000 AND CAST('0.908' AS DECIMAL(4, 3)) * price < 50000000
