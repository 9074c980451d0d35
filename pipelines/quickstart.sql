-- Two shards of an orders table become one lake table.
-- Add a line to a file under data/ and run this again: only that line is read.

CREATE CATALOG IF NOT EXISTS shops WITH ('type' = 'filesystem', 'path' = 'data', 'format' = 'json');

-- The second shard has gained a column, `coupon`, and its totals have cents. The table follows.
CREATE TABLE IF NOT EXISTS orders AS TABLE shops.`shop_\d+`.`orders_\d+`;

SELECT * FROM orders ORDER BY _db_name, id;

SELECT change, column_name, old_type, new_type FROM system.schema_history WHERE table_name = 'orders' ORDER BY id;
