-- Auction's top 10 prices
SELECT auction, bidder, price, channel, url, `dateTime`, extra, place
FROM (
  SELECT *, ROW_NUMBER() OVER (PARTITION BY auction ORDER BY price DESC /* ties: extra */) AS place FROM bid
) AS ranked
WHERE place <= 10
