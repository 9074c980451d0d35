-- Something of each kind that is stored and needs no server.
CREATE CATALOG IF NOT EXISTS files WITH (type = filesystem, path = 'data');
CREATE CATALOG IF NOT EXISTS lake WITH (type = lake, warehouse = 'lake');
CREATE TABLE IF NOT EXISTS changes WITH (connector = filesystem, path = 'data/shop/orders.json', format = 'debezium-json');

CREATE TABLE IF NOT EXISTS clicks (at TIMESTAMP) PARTITIONED BY (day) AS TABLE files.shop.clicks;
CREATE TABLE IF NOT EXISTS users (PRIMARY KEY (id) NOT ENFORCED) AS TABLE files.shop.users;
CREATE TABLE IF NOT EXISTS orders (PRIMARY KEY (id) NOT ENFORCED) AS TABLE changes;
CREATE TABLE IF NOT EXISTS paid (PRIMARY KEY (id) NOT ENFORCED) AS SELECT id, cents FROM orders WHERE state = 'paid';
CREATE TABLE IF NOT EXISTS lake.default.merged (PRIMARY KEY (id) NOT ENFORCED)
WITH (connector = hudi, 'table.type' = 'MERGE_ON_READ') AS TABLE changes;
CREATE TABLE IF NOT EXISTS lake.default.copied (PRIMARY KEY (id) NOT ENFORCED) WITH (connector = hudi) AS TABLE changes;
CREATE TABLE IF NOT EXISTS activity AS
SELECT country, count(*) AS clicks, max(c.id) AS latest FROM files.shop.clicks c JOIN users u ON visitor = u.id GROUP BY country;

CREATE VIEW IF NOT EXISTS sales AS SELECT o.id, country, cents FROM orders o LEFT JOIN users u ON buyer = u.id;
CREATE DYNAMIC TABLE IF NOT EXISTS revenue WITH (auto_refresh_mode = incremental) AS
SELECT country, sum(cents) AS cents, avg(cents * 0.5e0) AS half, min(cents) AS least, count(DISTINCT cents) AS prices
FROM sales GROUP BY country;
CREATE DYNAMIC TABLE IF NOT EXISTS best WITH (freshness = upstream) AS
SELECT country, cents FROM (SELECT *, row_number() OVER (ORDER BY cents DESC, country) AS place FROM revenue) WHERE place = 1;
CREATE DYNAMIC TABLE IF NOT EXISTS daily PARTITIONED BY (day) WITH (auto_refresh_mode = incremental) AS
SELECT count(*) AS clicks, day FROM clicks WHERE day = SESSION_CONFIGS()['dt.args.day'] GROUP BY day;

SET dt.args.day = monday;
REFRESH DYNAMIC TABLE daily PARTITION (day = 'monday');
REFRESH DYNAMIC TABLE revenue;
