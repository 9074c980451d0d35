-- The quickstart's shards, merged into a Hudi table in a lake. For a bucket, give 's3://bucket/prefix' and its keys.

CREATE CATALOG IF NOT EXISTS shards WITH ('type' = 'filesystem', 'path' = 'data', 'format' = 'debezium-json');
CREATE CATALOG IF NOT EXISTS lake WITH ('type' = 'lake', 'warehouse' = '${env:LAKE}');

CREATE TABLE IF NOT EXISTS lake.default.orders (PRIMARY KEY (id) NOT ENFORCED) PARTITIONED BY (country)
WITH ('connector' = 'hudi', 'table.type' = 'MERGE_ON_READ') AS TABLE shards.`shop_\d+`.`orders_\d+`;

SELECT country, id, state FROM lake.default.orders ORDER BY country;
