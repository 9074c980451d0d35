//! Change streams and Avro from a real broker.

use std::{
    io,
    net::{TcpListener, TcpStream},
    path::Path,
};

use rdkafka::producer::BaseRecord;
use serde_json::{Value, json};

use super::broker::{Topic, variable};
use crate::{readers::python, support::*};

fn registry(suffix: &str) -> String {
    std::env::var(format!("FRESHET_TEST_REGISTRY{suffix}")).expect("run this through scripts/test")
}

/// A topic with the messages that Confluent's Python client makes of a scenario.
fn produced(scenario: &str) -> Topic {
    let topic = Topic::new(1);
    python("produce_avro.py", &[Path::new(&topic.name), Path::new(scenario)]);
    topic
}

fn avro(format: &str, url: &str) -> String {
    format!("format = '{format}', '{format}.url' = '{url}'")
}

fn send(topic: &Topic, partition: i32, key: &str, value: Option<&str>) {
    let record = BaseRecord::to(&topic.name).partition(partition).key(key);
    topic.send_record(value.into_iter().fold(record, |record, value| record.payload(value.as_bytes())));
}

fn upserts(topic: &Topic, columns: &str, options: &str) -> String {
    format!(
        "CREATE OR REPLACE TABLE s {columns} WITH (connector = 'upsert-kafka', topic = '{}', 'properties.bootstrap.servers' = '{}', {options});
         CREATE TABLE IF NOT EXISTS t AS TABLE s;",
        topic.name,
        variable("")
    )
}

#[test]
#[ignore = "needs Kafka; run scripts/test"]
fn the_kafka_key_is_the_key_of_an_envelope_and_of_nothing_else() {
    let (project, topic) = (Project::new(), Topic::new(2));
    let with_schema = r#"{"schema": {"type": "struct"}, "payload": {"id": 2}}"#;
    send(&topic, 0, r#"{"id": 1}"#, Some(&change(Value::Null, json!({"id": 1, "v": 1}))));
    send(&topic, 0, r#"{"id": 1}"#, Some(r#"{"op": "u", "before": null, "after": {"id": 1, "v": 2}}"#));
    send(&topic, 1, with_schema, Some(&change(Value::Null, json!({"id": 2, "v": 1}))));
    send(&topic, 1, with_schema, Some(r#"{"op": "d", "before": null, "after": null}"#));
    send(&topic, 1, with_schema, None);
    send(&topic, 0, r#"{"id": 1}"#, None);
    project.run(&topic.sync("format = debezium-json"));
    assert_eq!(project.rows("SELECT * FROM t"), json!([[1, 2]]));
    assert_eq!(project.rows("DESCRIBE t")[0][3], "PRIMARY KEY");
    project.run(&format!("DROP TABLE t; {}", topic.sync("")));
    assert_eq!(project.count("t"), 4);
}

#[test]
#[ignore = "needs Kafka; run scripts/test"]
fn a_tombstone_deletes_in_upsert_kafka() {
    let (project, topic) = (Project::new(), Topic::new(1));
    let script = upserts(
        &topic,
        "",
        "key.format = json, value.format = json, key.fields-prefix = k_, value.fields-include = EXCEPT_KEY",
    ) + "CREATE TABLE IF NOT EXISTS high AS SELECT k_id, v FROM s WHERE v > 5";
    for (id, value) in [(1, r#"{"v": 9}"#), (2, r#"{"v": 9}"#), (3, r#"{"v": 1}"#)] {
        send(&topic, 0, &format!(r#"{{"id": {id}}}"#), Some(value));
    }
    project.run(&script);
    for (id, value) in [(1, None), (2, Some(r#"{"v": 2}"#)), (3, Some(r#"{"v": 7}"#))] {
        send(&topic, 0, &format!(r#"{{"id": {id}}}"#), value);
    }
    project.run(&script);
    assert_eq!(project.rows("SELECT k_id, v FROM t ORDER BY 1"), json!([[2, 2], [3, 7]]));
    assert_eq!((project.rows("SELECT * FROM high"), project.count("s")), (json!([[3, 7]]), 2));

    topic.send(0, [r#"{"v": 1}"#]);
    let position = format!("topic {}, partition 0, offset 6", topic.name);
    assert_mentions(&project.fails(&script), &["has no key", &format!("SKIP '{position}'")]);
    project.run(&format!("ALTER PIPELINE t SKIP '{position}'"));
    assert_eq!(project.column("SELECT position FROM t__rejected"), json!([position]));
}

#[test]
#[ignore = "needs Kafka; run scripts/test"]
fn a_raw_key_fills_the_declared_key_column() {
    let (project, topic) = (Project::new(), Topic::new(1));
    for (key, value) in
        [("007", Some(r#"{"v": 1}"#)), ("7", Some(r#"{"v": 2}"#)), ("a", Some(r#"{"v": 3}"#)), ("a", None)]
    {
        send(&topic, 0, key, value);
    }
    project.run(&upserts(
        &topic,
        "(name STRING, v INT, PRIMARY KEY (name) NOT ENFORCED)",
        "key.format = raw, value.format = json",
    ));
    assert_eq!(project.rows("SELECT * FROM t ORDER BY name"), json!([["007", 1], ["7", 2]]));
}

#[test]
#[ignore = "needs Kafka; run scripts/test"]
fn partitions_that_lag_behind_a_new_column_do_not_drop_it() {
    let (project, topic) = (Project::new(), Topic::new(2));
    let script = topic.sync("format = canal-json, schema.change.behavior = evolve");
    for (partition, row) in
        [(0, json!({"id": "1"})), (1, json!({"id": "2"})), (0, json!({"id": "3", "v": "9"})), (1, json!({"id": "4"}))]
    {
        let types: serde_json::Map<_, _> =
            row.as_object().unwrap().keys().map(|name| (name.clone(), "int".into())).collect();
        topic.send(
            partition,
            [json!({"type": "INSERT", "data": [row], "pkNames": ["id"], "mysqlType": types}).to_string()],
        );
        project.run(&script);
    }
    assert_eq!(project.rows("SELECT * FROM t ORDER BY id"), json!([[1, null], [2, null], [3, 9], [4, null]]));
    topic.send(0, [r#"{"type": "TRUNCATE", "isDdl": true}"#]);
    assert_mentions(&project.fails(&script), &["several partitions"]);
}

#[test]
#[ignore = "needs Kafka; run scripts/test"]
fn every_avro_type_is_read() {
    let (project, topic) = (Project::new(), produced("types"));
    project.run(&topic.sync(&avro("avro-confluent", &registry(""))));
    let expect =
        |columns: &str, rows: Value| assert_eq!(project.rows(&format!("SELECT {columns} FROM t ORDER BY id")), rows);
    expect(
        "flag, small, big, ratio, measure, text, blob",
        json!([
            [true, 42, 5_000_000_000u64, 1.5, -2.25, "Łódź 日本", "/wA="],
            [false, i32::MIN, i64::MIN, "NaN", "-inf", "", ""],
            [true, i32::MAX, i64::MAX, "inf", "NaN", "a\"b\n", "YWJj"],
        ]),
    );
    expect(
        "either, colour, digest, items, tags, target, address",
        json!([
            ["12", "RED", "3q2+7w==", [1, null, 3], {"a": 1, "b": 2}, {"x": 3.0, "y": 4.0}, {"city": "Oslo", "zip": 150}],
            ["twelve", "GREEN", "AAAAAA==", [], {}, null, {"city": "Lima", "zip": null}],
            [null, "BLUE", "YWJjZA==", [-1], {"": -1}, null, {"city": "", "zip": 0}],
        ]),
    );
    expect("chain.next", json!([[r#"{"label":"b","next":{"label":"c","next":null}}"#], [null], [null]]));
    expect(
        "CAST(price AS STRING) a, CAST(balance AS STRING) b, day, time_ms, time_us, instant_ms, local_us",
        json!([
            [
                "12.34",
                "1234.5678",
                "2025-03-09",
                "10:00:00.123",
                "10:00:00.123456",
                "2025-03-09T10:00:00.123Z",
                "2025-03-09T10:00:00.123456"
            ],
            [
                "-99999999.99",
                "-0.0001",
                "1969-12-31",
                "00:00:00",
                "00:00:00",
                "1969-12-31T23:59:59.999Z",
                "1969-12-31T23:59:59.999999"
            ],
            [
                "0.00",
                "9".repeat(34) + ".9999",
                "9999-12-31",
                "23:59:59.999",
                "23:59:59.999999",
                "1970-01-01T00:00:00Z",
                "1970-01-01T00:00:00"
            ],
        ]),
    );
}

#[test]
#[ignore = "needs Kafka; run scripts/test"]
fn each_message_is_read_by_its_own_schema_behind_basic_auth() {
    let (project, topic) = (Project::new(), produced("evolving"));
    let script = |password: &str| {
        let login = format!("'avro-confluent.basic-auth.user-info' = '{}:{password}'", registry("_USER"));
        topic.sync(&format!(
            "{}, {login}, schema.change.behavior = evolve",
            avro("avro-confluent", &registry("_WITH_AUTH"))
        ))
    };
    let refused = project.fails(&script("wrong-word"));
    assert!(refused.contains("401") && !refused.contains("wrong-word"), "{refused}");
    project.run(&script(&registry("_PASSWORD")));
    let expected = json!([
        [1, 1, null, "free"],
        [2, 2, "bob@example.com", "free"],
        [3, 5_000_000_000u64, null, "gold"],
        [4, 4, null, "free"]
    ]);
    assert_eq!(project.rows("SELECT id, visits, email, tier FROM t ORDER BY id"), expected);
}

#[test]
#[ignore = "needs Kafka; run scripts/test"]
fn avro_upserts_are_keyed_by_their_avro_key() {
    let (project, topic) = (Project::new(), produced("upsert"));
    project.run(&upserts(
        &topic,
        "",
        &format!("value.format = avro-confluent, value.avro-confluent.url = '{}'", registry("")),
    ));
    assert_eq!(project.rows("SELECT * FROM t ORDER BY id"), json!([[1, "ada", 11], [3, "cy", null]]));
}

/// Passes each connection on to the registry.
fn relay(listener: TcpListener) {
    let address = registry("").trim_start_matches("http://").to_owned();
    for client in listener.incoming().flatten() {
        let server = TcpStream::connect(&address).unwrap();
        for (mut from, mut to) in [(client.try_clone().unwrap(), server.try_clone().unwrap()), (server, client)] {
            std::thread::spawn(move || {
                io::copy(&mut from, &mut to).and_then(|_| to.shutdown(std::net::Shutdown::Write))
            });
        }
    }
}

#[test]
#[ignore = "needs Kafka; run scripts/test"]
fn debezium_avro_waits_out_a_registry_outage_and_stops_at_an_unknown_schema() {
    let (project, topic, listener) = (Project::new(), produced("debezium"), TcpListener::bind("127.0.0.1:0").unwrap());
    let script = topic.sync(&avro("debezium-avro-confluent", &format!("http://{}", listener.local_addr().unwrap())));
    let mut live = project.start(&script);
    drop(listener.accept().unwrap());
    live.says("is not available");
    std::thread::spawn(|| relay(listener));
    topic.send(0, [[0, 0x7f, 0, 0, 1, 2]]);
    assert_eq!(live.exit_code(), Some(1));
    assert_mentions(&live.log(), &["no schema with the id 2130706433", "offset 6", "SKIP"]);
    let expected = json!([
        [
            1,
            "ada",
            3,
            18.51,
            "-2.25",
            "2025-03-09",
            "10:00:00.123456",
            "2025-03-09T10:00:00.123",
            "2025-03-09T10:00:00.123456",
            "2025-03-09T11:30:00.500Z"
        ],
        [3, "cy", -32768, -0.05, null, "1969-12-31", null, "1969-12-31T23:59:59.999", null, null],
    ]);
    assert_eq!(project.rows("SELECT * FROM t ORDER BY id"), expected);
}
