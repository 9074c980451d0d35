-- The change logs of two shards of an orders table become one lake table.
-- Add a line to a file under data/ and run this again: only that line is read.

CREATE CATALOG IF NOT EXISTS shards WITH ('type' = 'filesystem', 'path' = 'data', 'format' = 'debezium-json');

-- In the first shard, order 1 is updated to `paid` and order 2 is deleted.
-- The second has gained a column, `coupon`, and its totals have cents. The table follows.
CREATE TABLE IF NOT EXISTS orders (PRIMARY KEY (id) NOT ENFORCED) AS TABLE shards.`shop_\d+`.`orders_\d+`;

SELECT * FROM orders ORDER BY _db_name, id;

SELECT change, column_name, old_type, new_type FROM system.schema_history WHERE table_name = 'orders' ORDER BY id;

-- A dynamic table follows each commit of the pipeline, and reads only the rows that it changed.
CREATE DYNAMIC TABLE IF NOT EXISTS revenue WITH (freshness = 'upstream') AS
SELECT state, count(*) AS orders, sum(total) AS total FROM orders GROUP BY state;

SELECT * FROM revenue ORDER BY state;
