//! Topics as sinks, as a `read_committed` consumer sees them.

use std::{collections::BTreeMap, time::Duration};

use rdkafka::{
    Message, Offset, TopicPartitionList,
    consumer::{BaseConsumer, Consumer},
    error::KafkaError,
};
use serde_json::{Value, json};

use super::broker::*;
use crate::support::*;

/// The key and the value of each committed message in the first partition.
fn committed(topic: &Topic) -> Vec<(Value, Value)> {
    let mut config = config();
    config.set("group.id", "unused").set("isolation.level", "read_committed").set("enable.partition.eof", "true");
    let (consumer, mut partitions): (BaseConsumer, _) = (config.create().unwrap(), TopicPartitionList::new());
    partitions.add_partition_offset(&topic.name, 0, Offset::Beginning).unwrap();
    consumer.assign(&partitions).unwrap();
    let parse = |bytes: Option<&[u8]>| bytes.map_or(Value::Null, |bytes| serde_json::from_slice(bytes).unwrap());
    let next = || match consumer.poll(PATIENCE).unwrap() {
        Err(KafkaError::PartitionEOF(_)) => None,
        message => message.map(|message| Some((parse(message.key()), parse(message.payload())))).unwrap(),
    };
    std::iter::from_fn(next).collect()
}

fn values(topic: &Topic) -> Vec<Value> {
    committed(topic).into_iter().map(|(_, value)| value).collect()
}

/// The rows that Debezium's messages amount to. None may remove a row that is not there.
fn netted(topic: &Topic) -> Value {
    let mut rows = Vec::new();
    for message in values(topic) {
        match message["op"].as_str().unwrap() {
            "c" => rows.push(message["after"].clone()),
            _ => drop(rows.remove(rows.iter().position(|row| *row == message["before"]).unwrap())),
        }
    }
    rows.sort_by_key(Value::to_string);
    rows.into()
}

/// The last value of each key, unless that is a tombstone.
fn latest(topic: &Topic) -> Value {
    let last: BTreeMap<_, _> = committed(topic).into_iter().map(|(key, value)| (key.to_string(), value)).collect();
    last.into_values().filter(|value| !value.is_null()).collect()
}

fn with(topic: &Topic, connector: &str, format: &str) -> String {
    let (name, servers) = (&topic.name, variable(""));
    format!(
        "WITH (connector = '{connector}', topic = '{name}', 'properties.bootstrap.servers' = '{servers}', format = '{format}',
         'checkpoint.interval' = '100ms', 'sink.progress-topic' = '{name}progress')"
    )
}

#[test]
#[ignore = "needs Kafka; run scripts/test"]
fn kills_lose_and_repeat_no_message() {
    let (project, source, [rows, changes, upserts]) = (Project::new(), Topic::new(2), [(); 3].map(|()| Topic::new(1)));
    let from = format!("FROM k.default.`{}`", source.name);
    let counts = format!("SELECT id % 3 AS k, count(*) AS n {from} GROUP BY id % 3");
    let script = format!(
        "{} BEGIN STATEMENT SET; CREATE TABLE IF NOT EXISTS a {} AS SELECT id {from}; CREATE TABLE IF NOT EXISTS b {} AS {counts};
         CREATE TABLE IF NOT EXISTS c (PRIMARY KEY (k) NOT ENFORCED) {} AS {counts}; END;",
        catalog(),
        with(&rows, "kafka", "json"),
        with(&changes, "kafka", "debezium-json"),
        with(&upserts, "upsert-kafka", "json")
    );
    let mut sent = 0;
    for pause in pauses(1500).take(8) {
        source.send_ids(0, sent..sent + 300);
        sent += 300;
        let (before, live) = (committed(&changes).len(), project.start(&script));
        eventually(|| committed(&changes).len() > before);
        let started = std::time::Instant::now();
        while started.elapsed() < pause {
            source.send_ids(1, sent..sent + 30);
            sent += 30;
            std::thread::sleep(Duration::from_millis(10));
        }
        drop(live);
    }
    // The positions are in Kafka, and the state is not in the catalog.
    std::fs::remove_dir_all(project.path("warehouse/_freshet")).unwrap();
    assert!(!project.run(&script).contains("recomputed"));
    let mut ids: Vec<_> = values(&rows).iter().map(|row| row["id"].as_u64().unwrap() as usize).collect();
    ids.sort();
    assert_eq!(ids, (0..sent).collect::<Vec<_>>());
    let expected: Value = (0..3).map(|k| json!({"k": k, "n": sent / 3})).collect();
    assert_eq!((netted(&changes), latest(&upserts)), (expected.clone(), expected));
}

#[test]
#[ignore = "needs Kafka; run scripts/test"]
fn a_dynamic_table_is_published() {
    let (project, [changes, upserts]) = (Project::new(), [(); 2].map(|()| Topic::new(1)));
    let publish = format!(
        "REFRESH DYNAMIC TABLE d; CREATE TABLE IF NOT EXISTS a {} AS TABLE d;
         CREATE TABLE IF NOT EXISTS b (PRIMARY KEY (k) NOT ENFORCED) {} AS SELECT * FROM d",
        with(&changes, "kafka", "debezium-json"),
        with(&upserts, "upsert-kafka", "json")
    );
    project.run(&format!(
        "CREATE TABLE s (k INT, v INT); INSERT INTO s VALUES (1, 1), (2, 2);
         CREATE DYNAMIC TABLE d AS SELECT k, sum(v) AS total FROM s GROUP BY k; {publish}"
    ));
    project.run(&format!("DELETE FROM s WHERE k = 2; INSERT INTO s VALUES (1, 4); {publish}; {publish}"));
    let expected = json!([{"k": 1, "total": 5}]);
    assert_eq!((netted(&changes), latest(&upserts), committed(&changes).len()), (expected.clone(), expected, 5));
    assert_eq!(project.rows("SELECT * FROM a; SELECT * FROM b"), json!([[1, 5], [1, 5]]));
}

#[test]
#[ignore = "needs Kafka; run scripts/test"]
fn a_login_a_key_prefix_and_a_fixed_partition_are_used() {
    let (project, topic) = (Project::new(), Topic::new(4));
    project.append(EVENTS, numbered(0..8));
    let script = |password: &str| {
        let (name, [servers, user, ca]) = (&topic.name, ["_SASL", "_USER", "_CA"].map(variable));
        format!(
            "{CATALOG} CREATE TABLE IF NOT EXISTS t WITH (connector = 'kafka', topic = '{name}', format = 'json',
             'sink.progress-topic' = '{name}progress', 'sink.partitioner' = 'fixed',
             'key.fields' = 'k_id', 'key.fields-prefix' = 'k_', 'value.fields-include' = 'EXCEPT_KEY',
             properties.bootstrap.servers = '{servers}', properties.security.protocol = SASL_SSL,
             properties.ssl.ca.location = '{ca}', properties.sasl.mechanism = PLAIN,
             properties.sasl.username = {user}, properties.sasl.password = '{password}')
             AS SELECT id AS k_id, id * 2 AS id FROM src.app.events"
        )
    };
    let refused = project.fails(&script("wrong-one"));
    assert!(refused.contains("refused the login") && !refused.contains("wrong-one"), "{refused}");
    project.run(&script(&variable("_PASSWORD")));
    assert_eq!(committed(&topic), (0..8).map(|id| (json!({"id": id}), json!({"id": id * 2}))).collect::<Vec<_>>());
}

#[test]
#[ignore = "needs Kafka; run scripts/test"]
fn an_edit_publishes_just_the_difference() {
    let (project, topic) = (Project::new(), Topic::new(1));
    project.append(EVENTS, numbered(0..3));
    let script = |bound: u32| {
        let query = format!("SELECT id, count(*) AS n FROM src.app.events WHERE id < {bound} GROUP BY id");
        format!("{CATALOG} CREATE TABLE IF NOT EXISTS t {} AS {query}", with(&topic, "kafka", "debezium-json"))
    };
    project.run(&script(3));
    assert_mentions(&project.run(&script(2)), &["recomputed"]);
    assert_eq!((netted(&topic), committed(&topic).len()), (json!([{"id": 0, "n": 1}, {"id": 1, "n": 1}]), 4));
    project.run("DROP PIPELINE t");
    assert_mentions(&project.fails(&script(2)), &["pipeline.name"]);
    assert_eq!(committed(&topic).len(), 4);
}

#[test]
#[ignore = "needs Kafka; run scripts/test"]
fn the_key_of_the_messages_cannot_change_until_the_table_is_dropped() {
    let (project, topic) = (Project::new(), Topic::new(1));
    project.append(EVENTS, numbered(0..2));
    let script = |key: &str| {
        format!(
            "{CATALOG} CREATE DATABASE IF NOT EXISTS d; CREATE TABLE IF NOT EXISTS d.t (PRIMARY KEY ({key}) NOT ENFORCED) {}
             AS SELECT id, -id AS other, count(*) AS n FROM src.app.events GROUP BY id",
            with(&topic, "upsert-kafka", "json")
        )
    };
    project.run(&script("id"));
    assert_mentions(&project.fails(&script("other")), &["JSON key (id)", "JSON key (other)"]);
    project.run(&format!("{}; ALTER PIPELINE d.t RESNAPSHOT", script("id")));
    assert_eq!(committed(&topic).len(), 2);
    project.run(&format!("DROP DATABASE d CASCADE; {}", script("other")));
    assert_eq!(committed(&topic).len(), 4);
}

#[test]
#[ignore = "needs Kafka; run scripts/test"]
fn a_declared_topic_takes_pipelines_and_inserts_in_order() {
    let (project, topic) = (Project::new(), Topic::new(1));
    let declare = format!(
        "{CATALOG} CREATE TABLE IF NOT EXISTS t (id INT) {};",
        with(&topic, "kafka", "json").replace(')', ", 'key.fields' = id)")
    );
    let insert = format!("{declare} INSERT INTO t SELECT id FROM src.app.events;");
    project.append(EVENTS, numbered(0..20_000) + "bad\n");
    let live = project.start(&insert);
    live.says("t: running");
    assert_eq!(
        project.rows("WAIT FOR PIPELINE t; SELECT rows_in, rows_rejected FROM system.pipelines"),
        json!([[20_000, 1]])
    );
    live.stop();
    project.run(&format!("{insert} INSERT INTO t VALUES (20000)"));
    assert_eq!(committed(&topic), (0..=20_000).map(|id| (json!({"id": id}), json!({"id": id}))).collect::<Vec<_>>());
    assert_eq!((project.count("t"), project.count("t__rejected")), (20_001, 1));
    assert_mentions(&project.fails("ALTER PIPELINE t RESNAPSHOT"), &["cannot be replaced"]);
    project.run(&format!("DROP TABLE t; {insert}"));
    assert_eq!(project.count("t"), 40_001);
}

#[test]
#[ignore = "needs Kafka; run scripts/test"]
fn an_upsert_stream_gets_its_old_rows_from_an_internal_table() {
    let (project, topic) = (Project::new(), Topic::new(1));
    let script = format!(
        "CREATE TABLE IF NOT EXISTS s (id INT, v INT, PRIMARY KEY (id) NOT ENFORCED) WITH (connector = filesystem, path = 'src/app/events', format = json);
         CREATE TABLE IF NOT EXISTS t {} AS SELECT * FROM s",
        with(&topic, "kafka", "debezium-json")
    );
    for value in 1..3 {
        project.append(EVENTS, format!("{}\n", json!({"id": 1, "v": value})));
        project.run(&script);
    }
    assert_eq!((netted(&topic), committed(&topic).len()), (json!([{"id": 1, "v": 2}]), 3));
}

#[test]
#[ignore = "needs Kafka; run scripts/test"]
fn a_sink_that_cannot_take_the_changes_is_refused() {
    let (project, topic) = (Project::new(), Topic::new(1));
    project.append(EVENTS, numbered(0..2).repeat(2));
    project.run(&format!("{CATALOG} CREATE TABLE s (id INT)"));
    let into = |connector, rest: &str| format!("CREATE TABLE t {} AS {rest}", with(&topic, connector, "json"));
    let ranked = |order| {
        format!(
            "SELECT id FROM (SELECT id, ROW_NUMBER() OVER (PARTITION BY id ORDER BY PROCTIME() {order}) AS n FROM src.app.events) WHERE n = 1"
        )
    };
    for changing in [
        "TABLE s",
        "SELECT id, count(*) AS n FROM src.app.events GROUP BY id",
        "SELECT a.id FROM src.app.events a LEFT JOIN src.app.events b ON a.id = b.id + 1",
        "SELECT a.id FROM src.app.events a JOIN s ON a.id = s.id",
        &ranked("DESC"),
    ] {
        assert_mentions(&project.fails(&into("kafka", changing)), &["takes only new rows", "upsert-kafka"]);
    }
    assert_mentions(&project.fails(&into("upsert-kafka", "SELECT id FROM src.app.events")), &["PRIMARY KEY"]);
    assert_mentions(&project.fails(&into("kafka", "TABLE src.app.events").replace("100ms", "6 min")), &["times out"]);
    assert_eq!((project.rows("SHOW TABLES"), committed(&topic).len()), (json!([["s"]]), 0));

    for growing in ["SELECT DISTINCT id FROM src.app.events", &ranked("ASC")] {
        project.run(&into("kafka", growing));
        project.append(EVENTS, numbered(0..2));
        project.run(&format!("{}; DROP TABLE t", into("kafka", growing).replace("TABLE t", "TABLE IF NOT EXISTS t")));
    }
    assert_eq!(committed(&topic).len(), 4);
}
