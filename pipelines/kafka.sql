-- Every topic whose name starts with `orders_` into one table, partitioned by the day of each message.
--   docker compose up --wait kafka
--   echo '{"id": 1, "cents": 250}' | docker compose exec -T kafka \
--     /opt/kafka/bin/kafka-console-producer.sh --bootstrap-server localhost:9092 --topic orders_eu
--   KAFKA_BROKERS=localhost:9092 freshet run pipelines/kafka.sql

CREATE CATALOG IF NOT EXISTS events WITH (
  'type' = 'kafka',
  'properties.bootstrap.servers' = '${env:KAFKA_BROKERS}',
  'format' = 'json'
);

CREATE DATABASE IF NOT EXISTS live;

CREATE TABLE IF NOT EXISTS live.orders PARTITIONED BY (day)
AS TABLE events.default.`orders_*`
ADD COLUMN (
  kafka_offset BIGINT METADATA FROM 'offset',
  sent_at TIMESTAMP_LTZ METADATA FROM 'timestamp',
  day AS DATE_FORMAT(sent_at, 'yyyy-MM-dd')
);
