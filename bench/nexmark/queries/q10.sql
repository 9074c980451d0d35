-- Log to file system
-- Only the rows and their partitions' names: the sink is that of the other queries.
SELECT auction, bidder, price, `dateTime`, extra,
  DATE_FORMAT(`dateTime`, 'yyyy-MM-dd') AS bid_day, DATE_FORMAT(`dateTime`, 'HH:mm') AS bid_minute
FROM bid
