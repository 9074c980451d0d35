//! What rows and changes become.

use std::collections::{HashMap, HashSet};

use arrow::datatypes::DataType;
use freshet_api::{
    change::{ChangeRows, Matching, Unchanged},
    sink::{Merging, RowFilter, Sink},
    types,
};

use crate::support::*;

const UPSERT: Pairs = &[("connector", "upsert-kafka")];
const DEBEZIUM: Pairs = &[("format", "debezium-json")];

fn by_id() -> Matching {
    Matching::Key(vec!["id".into()])
}

fn by_row() -> Matching {
    Matching::Row { ignored: Vec::new() }
}

#[tokio::test]
#[ignore = "needs Kafka; run scripts/test"]
async fn an_upsert_is_a_keys_last_value_or_a_tombstone() {
    let topics = Topics::new();
    let mut sink = topics.started(&[UPSERT[0], ("value.fields-include", "EXCEPT_KEY")], &["id"]).await;
    apply(&mut sink, by_id(), &[(true, 1, "a"), (true, 2, "b")]).await.unwrap();
    apply(&mut sink, by_id(), &[(false, 1, ""), (false, 2, ""), (true, 1, "c")]).await.unwrap();
    sink.commit(checkpoint(at("s", 1))).await.unwrap();
    let show = |record: Record| format!("{} {}", record.key.unwrap(), record.value.unwrap_or("-".into()));
    let written: Vec<_> = topics.read(&topics.target).into_iter().map(show).collect();
    assert_eq!(written, [r#"{"id":1} {"v":"a"}"#, r#"{"id":2} {"v":"b"}"#, r#"{"id":2} -"#, r#"{"id":1} {"v":"c"}"#]);

    let with_id = |data_type| sink.check_columns(&vec![types::nullable("id", data_type)].into());
    assert_stops(with_id(DataType::Utf8), "from BIGINT to STRING");
}

#[tokio::test]
#[ignore = "needs Kafka; run scripts/test"]
async fn a_delete_follows_its_create_with_or_without_a_key() {
    for key in [&[][..], &["id"]] {
        let topics = Topics::new();
        topics.create(&topics.target, 4, &[]).await;
        let mut sink = topics.started(DEBEZIUM, key).await;
        for inserts in [true, false] {
            apply(&mut sink, by_row(), &(0..40).map(|id| (inserts, id, "x")).collect::<Vec<_>>()).await.unwrap();
        }
        sink.commit(checkpoint(at("s", 1))).await.unwrap();
        let (records, mut live) = (topics.read(&topics.target), HashMap::new());
        for record in &records {
            assert_eq!(record.key.is_some(), !key.is_empty());
            let value: serde_json::Value = serde_json::from_str(record.value.as_ref().unwrap()).unwrap();
            match value["op"] == "c" {
                true => assert_eq!(live.insert(value["after"].to_string(), record.partition), None),
                false => assert_eq!(live.remove(&value["before"].to_string()), Some(record.partition)),
            }
        }
        let partitions: HashSet<_> = records.iter().map(|record| record.partition).collect();
        assert_eq!((records.len(), live.len(), partitions.len()), (80, 0, 4));
    }
}

#[tokio::test]
#[ignore = "needs Kafka; run scripts/test"]
async fn keys_are_placed_as_the_java_client_does() {
    let topics = Topics::new();
    topics.create(&topics.target, 7, &[]).await;
    let mut sink = topics.started(&[("key.fields", "v"), ("key.format", "raw")], &[]).await;
    let murmur2 = HashMap::from([("21", -973_932_308), ("foobar", -790_332_482), ("abc", 479_470_107)]);
    sink.writer(0).write(rows(&murmur2.keys().map(|key| (0, *key)).collect::<Vec<_>>())).await.unwrap();
    sink.commit(checkpoint(at("s", 1))).await.unwrap();
    let records = topics.read(&topics.target);
    assert_eq!(records.len(), 3);
    for record in records {
        assert_eq!(record.partition, (murmur2[&*record.key.unwrap()] & i32::MAX) % 7);
    }
}

#[tokio::test]
#[ignore = "needs Kafka; run scripts/test"]
async fn writers_side_by_side_wait_for_a_full_queue() {
    let topics = Topics::new();
    let mut sink = topics.started(&[("properties.queue.buffering.max.messages", "500")], &[]).await;
    let mut writing = tokio::task::JoinSet::new();
    for start in [0, 5000, 10_000] {
        let (mut writer, rows) = (sink.writer(0), rows(&(start..start + 5000).map(|id| (id, "x")).collect::<Vec<_>>()));
        writing.spawn(async move { writer.write(rows).await.unwrap() });
    }
    writing.join_all().await;
    sink.commit(checkpoint(at("s", 1))).await.unwrap();
    let values = topics.values();
    assert_eq!((values.len(), values.iter().collect::<HashSet<_>>().len()), (15_000, 15_000));
}

#[tokio::test]
#[ignore = "needs Kafka; run scripts/test"]
async fn only_a_message_over_the_topics_limit_is_too_large() {
    let topics = Topics::new();
    topics.create(&topics.target, 1, &[("max.message.bytes", "10000")]).await;
    let mut sink = topics.started(&[], &[]).await;
    sink.writer(0).write(rows(&[(1, "small"); 3000])).await.unwrap();
    sink.commit(checkpoint(at("s", 1))).await.unwrap();
    // The broker refuses the one, and the client the other.
    for size in [20_000, 2_000_000] {
        start(&mut sink).await.unwrap();
        let _ = sink.writer(0).write(rows(&[(2, "small"), (3, &"x".repeat(size))])).await;
        assert_stops(sink.commit(checkpoint(at("s", 2))).await, "too large for the topic");
    }
    assert_eq!(start(&mut sink).await.unwrap().progress["s"].label, "1");
    assert_eq!(topics.values().len(), 3000);
}

#[tokio::test]
#[ignore = "needs Kafka; run scripts/test"]
async fn what_a_topic_cannot_express_is_refused() {
    let topics = Topics::new();
    assert_stops(apply(&mut topics.started(&[], &[]).await, by_row(), &[(false, 1, "a")]).await, "updates and deletes");
    assert_stops(apply(&mut topics.started(DEBEZIUM, &[]).await, by_id(), &[(true, 1, "a")]).await, "whole old row");

    let mut sink = topics.started(UPSERT, &["id"]).await;
    let unchanged = vec![Unchanged { row: 0, column: "v".into(), former_key: None }];
    let changes = ChangeRows { unchanged, ..ChangeRows::inserting(rows(&[(1, "a")])) };
    let how = Merging { matching: by_id(), memory: 0, writer_memory: 0, parallelism: 1 };
    assert_stops(sink.apply(changes, &columns(), &how).await, "leaves out the value of `v`");

    start(&mut sink).await.unwrap();
    sink.clear(RowFilter::default());
    assert_stops(publish(&mut sink, 1).await, "cannot be removed");
    assert!(topics.values().is_empty());
}

#[tokio::test]
#[ignore = "needs Kafka; run scripts/test"]
async fn a_compacted_topic_needs_keys() {
    let topics = Topics::new();
    topics.create(&topics.target, 1, &[("cleanup.policy", "compact")]).await;
    assert_stops(publish(&mut topics.started(&[], &[]).await, 1).await, "'key.fields'");
}
