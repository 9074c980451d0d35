-- Find last bid
SELECT auction, bidder, price, channel, url, `dateTime`, extra
FROM (
  SELECT *, ROW_NUMBER() OVER (PARTITION BY bidder, auction ORDER BY `dateTime` DESC /* ties: extra */) AS place
  FROM bid
) AS ranked
WHERE place <= 1
