-- Currency conversion
-- A bare 0.908 is a decimal in Flink and a double in Freshet.
SELECT auction, bidder, CAST('0.908' AS DECIMAL(4, 3)) * price AS euros, `dateTime`, extra FROM bid
