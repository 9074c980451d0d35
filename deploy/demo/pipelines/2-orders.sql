-- The shards of a MySQL table as one table, and its totals. It takes MYSQL_ADDRESS, MYSQL_USER and MYSQL_PASSWORD.

CREATE CATALOG IF NOT EXISTS shop WITH (
  'type' = 'mysql',
  'instance' = '${env:MYSQL_ADDRESS}',
  'username' = '${env:MYSQL_USER}',
  'password' = '${env:MYSQL_PASSWORD}'
);

CREATE TABLE IF NOT EXISTS orders WITH ('checkpoint.interval' = '1s') AS TABLE shop.`demo_shop_\d+`.`orders_\d+`;

CREATE DYNAMIC TABLE IF NOT EXISTS revenue WITH (freshness = 'upstream') AS
SELECT country, count(*) AS orders, sum(total) AS total FROM orders WHERE state <> 'new' GROUP BY country;
