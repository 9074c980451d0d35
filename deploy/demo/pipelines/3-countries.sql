-- Joins what came from Kafka with what came from MySQL, on a schedule.

CREATE DYNAMIC TABLE IF NOT EXISTS countries WITH (freshness = '10 seconds') AS
SELECT t.country, t.clicks, t.users, r.orders, r.total
FROM traffic AS t LEFT JOIN revenue AS r ON t.country = r.country;
