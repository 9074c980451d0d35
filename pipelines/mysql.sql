-- Merges the shards of one MySQL table, and mirrors a whole database beside it.
-- It takes MYSQL_ADDRESS, as host:port, and MYSQL_PASSWORD. `freshet check` says what the server still needs.

CREATE CATALOG IF NOT EXISTS shop WITH (
  'type' = 'mysql',
  'instance' = '${env:MYSQL_ADDRESS}',
  'username' = 'freshet',
  'password' = '${env:MYSQL_PASSWORD}'
);

-- The members of a set share one reader of the log.
BEGIN STATEMENT SET;
CREATE TABLE IF NOT EXISTS users WITH ('schema.change.behavior' = 'evolve') AS TABLE shop.`db\d+`.`user_*`;
CREATE DATABASE IF NOT EXISTS sales AS DATABASE shop.sales EXCLUDING TABLE 'tmp_*';
END;

VERIFY TABLE users;
SELECT country, count(*) AS users FROM users GROUP BY country;
