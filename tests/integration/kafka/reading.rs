use chrono::{Datelike, Timelike};
use rdkafka::{
    Offset, TopicPartitionList,
    consumer::{BaseConsumer, CommitMode, Consumer},
    message::{Header, OwnedHeaders},
    producer::BaseRecord,
};
use serde_json::json;

use super::broker::*;
use crate::{examples::example, source_conformance, support::*};

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka; run scripts/test"]
async fn a_topic_conforms() {
    let topic = Topic::new(2);
    topic.send_ids(0, 0..2);
    topic.send_ids(1, 2..source_conformance::RECORDS);
    let options = [("topic", &*topic.name), ("properties.bootstrap.servers", &variable("")), ("format", "json")];
    source_conformance::conforms(source_conformance::open(&freshet_kafka::KAFKA, &options)).await;
}

#[test]
#[ignore = "needs Kafka; run scripts/test"]
fn every_codec_is_read_and_a_bad_message_is_rejected_with_its_offset() {
    let (project, topic) = (Project::new(), Topic::new(1));
    for (n, codec) in ["none", "gzip", "snappy", "lz4", "zstd"].into_iter().enumerate() {
        topic.produced_with("compression.type", codec).send_ids(0, n * 100..(n + 1) * 100);
    }
    topic.send(0, [&b"\xff\xfe"[..], b""]);
    topic.send_record(BaseRecord::to(&topic.name).key("a tombstone"));
    project.run(&topic.sync("").repeat(2));
    assert_eq!(project.ids(), json!((0..500).collect::<Vec<_>>()));
    assert_eq!(
        project.column("SELECT position FROM t__rejected"),
        json!([format!("topic {}, partition 0, offset 500", topic.name)])
    );
    assert_eq!(project.column("SELECT position FROM system.pipeline_sources"), json!(["offset 503"]));
    assert_eq!(project.column(&format!("SELECT count(*) FROM k.default.{}", topic.name)), json!([500]));
}

#[test]
#[ignore = "needs Kafka; run scripts/test"]
fn metadata_columns_have_flinks_names() {
    let (project, topic) = (Project::new(), Topic::new(2));
    let sent = chrono::Utc::now().with_nanosecond(123_000_000).unwrap();
    let headers = OwnedHeaders::new().insert(Header { key: "trace", value: Some("abc") });
    topic.send_record(
        BaseRecord::to(&topic.name)
            .partition(1)
            .key("k")
            .payload(&b"7,x"[..])
            .timestamp(sent.timestamp_millis())
            .headers(headers),
    );
    project.run(&format!(
        "CREATE TABLE s (id INT, name STRING, topic STRING METADATA VIRTUAL, part BIGINT METADATA FROM 'partition',
           `offset` BIGINT METADATA, at TIMESTAMP_LTZ(3) METADATA FROM 'timestamp', kind STRING METADATA FROM 'timestamp-type',
           epoch INT METADATA FROM 'leader-epoch', headers MAP<STRING, STRING> METADATA, key STRING METADATA, y AS YEAR(at),
           WATERMARK FOR at AS at - INTERVAL '5' SECOND
         ) WITH (connector = kafka, topic = '{}', 'properties.bootstrap.servers' = '{}', 'value.format' = 'csv');
         CREATE TABLE t AS TABLE s",
        topic.name,
        variable(""),
    ));
    let expected = json!([[7, "x", topic.name, 1, 0, sent, "CreateTime", 0, {"trace": "abc"}, "k", sent.year()]]);
    assert_eq!(project.rows("SELECT * FROM t"), expected);
}

#[test]
#[ignore = "needs Kafka; run scripts/test"]
fn a_startup_mode_counts_only_until_a_position_is_stored() {
    let topic = Topic::new(1);
    let start = chrono::Utc::now().timestamp_millis() - 60_000;
    for (id, record) in numbered(0..4).lines().enumerate() {
        topic.send_record(BaseRecord::to(&topic.name).payload(record.as_bytes()).timestamp(start + id as i64));
    }
    let group: BaseConsumer = config().set("group.id", &topic.name).create().unwrap();
    let mut offsets = TopicPartitionList::new();
    offsets.add_partition_offset(&topic.name, 0, Offset::Offset(3)).unwrap();
    eventually(|| group.commit(&offsets, CommitMode::Sync).is_ok());
    let modes = [
        (format!("group-offsets, properties.group.id = {}", topic.name), json!([3, 4])),
        ("latest-offset".into(), json!([4])),
        (format!("timestamp, scan.startup.timestamp-millis = {}", start + 2), json!([2, 3, 4])),
        ("specific-offsets, scan.startup.specific-offsets = 'partition:0,offset:1'".into(), json!([1, 2, 3, 4])),
    ];
    let runs = modes.map(|(mode, ids)| (Project::new(), topic.sync(&format!("scan.startup.mode = {mode}")), ids));
    runs.iter().for_each(|(project, script, _)| drop(project.run(script)));
    topic.send_ids(0, 4..5);
    for (project, script, ids) in runs {
        project.run(&script);
        assert_eq!(project.ids(), ids, "{script}");
    }
    assert_eq!(group.committed_offsets(offsets, PATIENCE).unwrap().elements()[0].offset(), Offset::Offset(5));
}

#[test]
#[ignore = "needs Kafka; run scripts/test"]
fn the_record_that_ends_a_wait_is_read_even_from_the_latest_offset() {
    let (project, topic) = (Project::new(), Topic::new(1));
    assert_mentions(&project.fails(&topic.sync("")), &["no record"]);
    let live = project.start(&topic.sync("scan.startup.mode = latest-offset"));
    live.says("waiting");
    topic.send_ids(0, 0..1);
    eventually(|| project.count("t") == 1);
    live.stop();
}

#[test]
#[ignore = "needs Kafka; run scripts/test"]
fn a_result_that_is_computed_anew_does_not_start_from_the_latest_offset_again() {
    let (project, topic) = (Project::new(), Topic::new(1));
    topic.send_ids(0, 0..1);
    let query = "AS SELECT count(id) AS n FROM";
    let script = topic.sync("scan.startup.mode = latest-offset").replace("AS TABLE", query);
    project.run(&script);
    topic.send_ids(0, 1..3);
    topic.send(0, ["bad"]);
    project.run(&script);
    assert_eq!(project.column("SELECT n FROM t"), json!([2]));
    assert_mentions(&project.run(&format!("DROP PIPELINE t; {script}")), &["is read from its start"]);
    assert_eq!(project.column("SELECT n FROM t"), json!([3]));
    assert_eq!(project.count("t__rejected"), 1);
}

#[test]
#[ignore = "needs Kafka; run scripts/test"]
fn new_topics_and_partitions_are_read_from_their_beginning_while_running() {
    let (project, first) = (Project::new(), Topic::new(1));
    first.send_ids(0, 0..1);
    let prefix = first.name.clone();
    let live = project.start(&first.sync("scan.startup.mode = latest-offset").replace(&prefix, &format!("{prefix}*")));
    eventually(|| project.count("system.pipeline_sources") == 1);
    first.grow(2).send_ids(1, 1..2);
    Topic::named(&format!("{prefix}.eu"), 1, &[]).send(0, ["{\"id\":2,\"vat\":true}"]);
    eventually(|| project.count("t") == 2);
    live.stop();
    assert_eq!(
        project.rows("SELECT * FROM t ORDER BY id"),
        json!([["default", prefix, 1, null], ["default", format!("{prefix}.eu"), 2, true]])
    );
}

#[test]
#[ignore = "needs Kafka; run scripts/test"]
fn a_declared_source_takes_a_list_or_a_pattern_and_a_bare_name_finds_its_topic() {
    let (project, a, b) = (Project::new(), Topic::new(1), Topic::new(1));
    a.send_ids(0, 0..1);
    b.send_ids(0, 1..2);
    let count = |topics: String| {
        let options =
            format!("connector = kafka, {topics}, 'properties.bootstrap.servers' = '{}', format = json", variable(""));
        format!("CREATE OR REPLACE TABLE s WITH ({options}); SELECT count(*) FROM s")
    };
    assert_eq!(project.column(&count(format!("topic = '{};{}'", a.name, b.name))), json!([2]));
    assert_eq!(project.column(&count(format!("topic-pattern = '{}|none'", b.name))), json!([1]));
    assert_mentions(&project.fails(&count(format!("topic = '{};typo'", a.name))), &["`typo` does not exist"]);
    project.run(&format!("{} CREATE TABLE t AS TABLE {}", catalog(), b.name));
    assert_eq!(project.ids(), json!([1]));
}

#[test]
#[ignore = "needs Kafka; run scripts/test"]
fn tls_and_sasl_work_and_their_failures_are_named() {
    let topic = Topic::new(1);
    topic.send_ids(0, 0..1);
    let (user, password, ca) = (variable("_USER"), variable("_PASSWORD"), variable("_CA"));
    let tls = format!("properties.bootstrap.servers = '{}', properties.security.protocol = SSL", variable("_TLS"));
    let sasl = format!(
        "properties.bootstrap.servers = '{}', properties.security.protocol = SASL_SSL, properties.ssl.ca.location = '{ca}'",
        variable("_SASL")
    );
    let login = |mechanism: &str, password: &str| {
        format!(
            "{sasl}, properties.sasl.mechanism = {mechanism}, properties.sasl.username = {user}, properties.sasl.password = '{password}'"
        )
    };
    for options in [
        format!("{tls}, properties.ssl.truststore.type = PEM, properties.ssl.truststore.location = '{ca}'"),
        login("PLAIN", &password),
        login("SCRAM-SHA-256", "${env:FRESHET_TEST_KAFKA_PASSWORD}"),
        format!(
            "{sasl}, properties.sasl.mechanism = SCRAM-SHA-512, properties.sasl.jaas.config = 'ScramLoginModule required username=\"{user}\" password=\"{password}\";'"
        ),
    ] {
        let project = Project::new();
        project.run(&topic.sync(&options));
        assert_eq!(project.count("t"), 1);
    }
    assert_mentions(&Project::new().fails(&topic.sync(&tls)), &["not trusted", "ssl.ca.location"]);
    let refused = Project::new().fails(&topic.sync(&login("PLAIN", "wrong-one")));
    assert!(refused.contains("refused the login") && !refused.contains("wrong-one"), "{refused}");
}

#[test]
#[ignore = "needs Kafka; run scripts/test"]
fn the_example_follows_its_topics() {
    let project = Project::new();
    let topic = Topic::new(1);
    Topic::named(&format!("orders_{}", topic.name), 1, &[]).send(0, ["{\"id\":1,\"cents\":250}"]);
    let outcome =
        Project::finish(project.command(&["run", "--once", &example("kafka.sql")]).env("KAFKA_BROKERS", variable("")));
    assert_eq!(outcome.code, Some(0), "{}", outcome.err);
    let row = format!(
        "SELECT cents, kafka_offset FROM live.orders WHERE _table_name = 'orders_{}' AND day IS NOT NULL",
        topic.name
    );
    assert_eq!(project.rows(&row), json!([[250, 0]]));
}
