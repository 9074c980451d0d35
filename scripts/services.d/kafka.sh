# shellcheck shell=bash
# One Apache Kafka broker in KRaft mode, with PLAINTEXT, SSL and SASL_SSL listeners. Needs common.sh and java.sh.

kafka_start() {
  local dir=$1 user=freshet password ports plain tls sasl controller
  need_java_tools
  resolve_jars "$PARTS/kafka.pom.xml"
  make_certificates "$dir"
  cat "$dir/server.key" "$dir/server.pem" >"$dir/keystore.pem"
  password=$(openssl rand -hex 12)
  ports=$(free_ports 4)
  read -r plain tls sasl controller <<<"$ports"

  cat >"$dir/server.properties" <<EOF
process.roles=broker,controller
node.id=1
log.dirs=$dir/data
controller.quorum.voters=1@127.0.0.1:$controller
controller.listener.names=CONTROLLER
listeners=PLAINTEXT://127.0.0.1:$plain,SSL://127.0.0.1:$tls,SASL_SSL://127.0.0.1:$sasl,CONTROLLER://127.0.0.1:$controller
advertised.listeners=PLAINTEXT://127.0.0.1:$plain,SSL://127.0.0.1:$tls,SASL_SSL://127.0.0.1:$sasl
listener.security.protocol.map=PLAINTEXT:PLAINTEXT,SSL:SSL,SASL_SSL:SASL_SSL,CONTROLLER:PLAINTEXT

ssl.keystore.type=PEM
ssl.keystore.location=$dir/keystore.pem
sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256,SCRAM-SHA-512
listener.name.sasl_ssl.plain.sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule required user_$user="$password";
listener.name.sasl_ssl.scram-sha-256.sasl.jaas.config=org.apache.kafka.common.security.scram.ScramLoginModule required;
listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config=org.apache.kafka.common.security.scram.ScramLoginModule required;

auto.create.topics.enable=false
group.initial.rebalance.delay.ms=0
offsets.topic.num.partitions=1
offsets.topic.replication.factor=1
transaction.state.log.num.partitions=1
transaction.state.log.replication.factor=1
transaction.state.log.min.isr=1
# Records with old timestamps must not expire under a test.
log.retention.ms=-1
# The default would take a quarter of the heap.
log.cleaner.dedupe.buffer.size=8388608
log.cleaner.backoff.ms=500
# A machine busy with a build must not get its only broker fenced.
broker.session.timeout.ms=120000
EOF

  local java=(java -Xmx512m -XX:+UseSerialGC -Djava.net.preferIPv4Stack=true -cp "$JARS/*")
  # The optimising compiler only delays a program that runs for a second.
  local tool=("${java[@]}" -XX:TieredStopAtLevel=1 -Dorg.slf4j.simpleLogger.defaultLogLevel=warn)

  # A cluster id is 16 bytes in base64; hex digits cannot start with a dash and be taken for an option.
  "${tool[@]}" kafka.tools.StorageTool format --config "$dir/server.properties" \
    --cluster-id "$(openssl rand -hex 10)AA" \
    --add-scram "SCRAM-SHA-256=[name=$user,password=$password]" \
    --add-scram "SCRAM-SHA-512=[name=$user,password=$password]" >>"$dir/log" 2>&1 ||
    die_with_log "$dir" "Kafka's storage could not be formatted"

  launch "$dir" "${java[@]}" -Dorg.slf4j.simpleLogger.showDateTime=true \
    -Dorg.slf4j.simpleLogger.dateTimeFormat=HH:mm:ss.SSS kafka.Kafka "$dir/server.properties"
  await "$dir" grep -q "Kafka Server started" "$dir/log"
  "${tool[@]}" "$PARTS/KafkaReady.java" "127.0.0.1:$plain" >>"$dir/log" 2>&1 ||
    die_with_log "$dir" "Kafka started but does not answer"

  publish "$dir" \
    "FRESHET_TEST_KAFKA=127.0.0.1:$plain" \
    "FRESHET_TEST_KAFKA_TLS=127.0.0.1:$tls" \
    "FRESHET_TEST_KAFKA_SASL=127.0.0.1:$sasl" \
    "FRESHET_TEST_KAFKA_CA=$dir/ca.pem" \
    "FRESHET_TEST_KAFKA_USER=$user" \
    "FRESHET_TEST_KAFKA_PASSWORD=$password"
}
