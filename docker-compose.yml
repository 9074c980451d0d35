# Freshet, following a Kafka topic and a sharded MySQL table that two producers keep writing to.
#   docker compose up --wait          the console is at http://localhost:8480, and SQL at localhost:5480
#   docker compose up --wait kafka    only a broker, on 127.0.0.1:9092
#   docker compose down --volumes     removes all of it, with the data
# The password is `freshet-demo`, unless FRESHET_PASSWORD is set.

name: freshet

x-kafka-image: &kafka-image apache/kafka:4.1.1
x-mysql-image: &mysql-image mysql:8.4
# MySQL has no published port, so only these containers can use its passwords.
x-mysql-root-password: &mysql-root-password demo-root
x-mysql-login: &mysql-login
  MYSQL_USER: replicator
  MYSQL_PASSWORD: demo-replicator

services:
  freshet:
    build: .
    ports:
      - "127.0.0.1:5480:5480"
      - "127.0.0.1:8480:8480"
    environment:
      <<: *mysql-login
      FRESHET_PASSWORD: ${FRESHET_PASSWORD:-freshet-demo}
      KAFKA_BROKERS: kafka:19092
      MYSQL_ADDRESS: mysql:3306
    volumes:
      - warehouse:/var/lib/freshet
      - ./deploy/demo/pipelines:/etc/freshet/pipelines:ro
    # A file whose topic or table is missing fails until it is applied again.
    depends_on:
      topic:
        condition: service_completed_successfully
      mysql:
        condition: service_healthy
    stop_grace_period: 1m

  kafka:
    image: *kafka-image
    ports:
      - "127.0.0.1:9092:9092"
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      # A client goes on to the address that it is told, which differs between the host and the containers.
      KAFKA_LISTENERS: HOST://:9092,CONTAINERS://:19092,CONTROLLER://127.0.0.1:9093
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,CONTAINERS://kafka:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,CONTAINERS:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: CONTAINERS
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@127.0.0.1:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      # The defaults for the internal topics need three brokers.
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
    volumes:
      - kafka:/var/lib/kafka/data
    healthcheck:
      test: ["CMD", "/opt/kafka/bin/kafka-topics.sh", "--bootstrap-server", "127.0.0.1:9092", "--list"]
      interval: 10s
      timeout: 30s
      retries: 12

  topic:
    image: *kafka-image
    command: >-
      /opt/kafka/bin/kafka-topics.sh --bootstrap-server kafka:19092
      --create --if-not-exists --topic demo_clicks --partitions 2
    depends_on:
      kafka:
        condition: service_healthy

  clicks:
    image: *kafka-image
    command:
      - bash
      - -c
      - bash /demo/clicks | /opt/kafka/bin/kafka-console-producer.sh --bootstrap-server kafka:19092 --topic demo_clicks
    # As process 1, a shell would ignore the signal to stop.
    init: true
    volumes:
      - ./deploy/demo:/demo:ro
    depends_on:
      topic:
        condition: service_completed_successfully

  mysql:
    image: *mysql-image
    command: --binlog-row-metadata=FULL --gtid-mode=ON --enforce-gtid-consistency=ON
    environment:
      <<: *mysql-login
      MYSQL_ROOT_PASSWORD: *mysql-root-password
    volumes:
      - mysql:/var/lib/mysql
      - ./deploy/demo/mysql:/docker-entrypoint-initdb.d:ro
    healthcheck:
      # Over TCP, which the server opens only after the image has run the files above.
      test:
        - CMD-SHELL
        - MYSQL_PWD=$$MYSQL_PASSWORD mysql --host 127.0.0.1 --user $$MYSQL_USER --execute 'SELECT 1 FROM demo_shop_2.orders_2 LIMIT 1'
      interval: 5s
      timeout: 10s
      retries: 60

  orders:
    image: *mysql-image
    command:
      - bash
      - -c
      - bash /demo/orders | mysql --host mysql --user root
    init: true
    environment:
      MYSQL_PWD: *mysql-root-password
    volumes:
      - ./deploy/demo:/demo:ro
    depends_on:
      mysql:
        condition: service_healthy

# The sources keep their data as long as the warehouse does, since a pipeline stops when its source starts over.
volumes:
  warehouse:
  kafka:
  mysql:
