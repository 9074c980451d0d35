-- Bounded side input join
SELECT b.auction AS auction, b.bidder AS bidder, b.price AS price, b.`dateTime` AS `dateTime`, s.label AS label
FROM (SELECT *, PROCTIME() AS seen FROM bid) AS b
JOIN side_input FOR SYSTEM_TIME AS OF b.seen AS s ON MOD(b.auction, 10000) = s.id
