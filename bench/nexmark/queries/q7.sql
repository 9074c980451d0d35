-- Highest bid
SELECT b.auction AS auction, b.price AS price, b.bidder AS bidder, b.`dateTime` AS `dateTime`, b.extra AS extra
FROM bid AS b
JOIN (
  SELECT MAX(price) AS price, window_end AS closes
  FROM TABLE(TUMBLE(TABLE bid, DESCRIPTOR(`dateTime`), INTERVAL '10' SECOND))
  GROUP BY window_start, window_end
) AS highest ON b.price = highest.price
WHERE b.`dateTime` BETWEEN highest.closes - INTERVAL '10' SECOND AND highest.closes
