-- A topic of JSON events as a table, and its totals. It takes KAFKA_BROKERS.

CREATE CATALOG IF NOT EXISTS events WITH (
  'type' = 'kafka',
  'properties.bootstrap.servers' = '${env:KAFKA_BROKERS}',
  'format' = 'json'
);

-- The topic may still be empty, so the columns that `traffic` reads are declared. The others come with the records.
CREATE TABLE IF NOT EXISTS clicks (at TIMESTAMP, user_id BIGINT, country STRING)
PARTITIONED BY (day) WITH ('checkpoint.interval' = '1s')
AS TABLE events.default.demo_clicks ADD COLUMN (day AS CAST(at AS DATE));

CREATE DYNAMIC TABLE IF NOT EXISTS traffic WITH (freshness = 'upstream') AS
SELECT country, count(*) AS clicks, count(DISTINCT user_id) AS users FROM clicks GROUP BY country;
