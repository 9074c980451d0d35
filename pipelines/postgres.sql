-- Merges one table out of several Postgres schemas, and mirrors a whole schema beside it.
-- It takes POSTGRES_ADDRESS, as host:port, POSTGRES_PASSWORD and PGDATABASE. `freshet check` says what the server still needs.

CREATE CATALOG IF NOT EXISTS shop WITH (
  'type' = 'postgres',
  'instance' = '${env:POSTGRES_ADDRESS}',
  'database-name' = '${env:PGDATABASE}',
  'username' = 'freshet',
  'password' = '${env:POSTGRES_PASSWORD}'
);

-- The members of a set share one replication slot, which goes with the last of their pipelines.
BEGIN STATEMENT SET;
CREATE TABLE IF NOT EXISTS users WITH ('schema.change.behavior' = 'evolve') AS TABLE shop.`db\d+`.`user_*`;
CREATE DATABASE IF NOT EXISTS sales AS DATABASE shop.sales EXCLUDING TABLE 'tmp_*';
END;

VERIFY TABLE users;
SELECT country, count(*) AS users FROM users GROUP BY country;
