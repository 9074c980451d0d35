//! What the progress topic keeps.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use arrow::datatypes::{DataType, Field, Fields};
use freshet_api::{
    progress::{self, Advance, Progress},
    sink::{Checkpoint, Sink},
    types,
};
use rdkafka::producer::Producer;

use crate::support::*;

#[tokio::test]
#[ignore = "needs Kafka; run scripts/test"]
async fn a_restore_without_a_claim_creates_nothing_and_fences_no_one() {
    let topics = Topics::new();
    let mut planner = topics.sink(&[], &[]);
    let restored = planner.restore().await.unwrap();
    assert_eq!((restored.columns, restored.progress.len(), restored.note), (columns(), 0, None));
    planner.forget().await.unwrap();
    assert_eq!(topics.partitions(&topics.target) + topics.partitions(&topics.progress), 0);

    let mut sink = topics.started(&[], &[]).await;
    publish(&mut sink, 1).await.unwrap();
    write(&sink, 2).await.unwrap();
    assert_eq!(planner.restore().await.unwrap().progress["s"].label, "1");
    sink.commit(checkpoint(at("s", 2))).await.unwrap();
    assert_eq!(topics.values().len(), 2);
}

#[tokio::test]
#[ignore = "needs Kafka; run scripts/test"]
async fn a_claim_waits_for_the_open_transaction_that_hides_its_last_commit() {
    let topics = Topics::new();
    let mut sink = topics.started(&[], &[]).await;
    publish(&mut sink, 1).await.unwrap();
    let other = topics.tamper("another pipeline", Some("{}"));
    publish(&mut sink, 2).await.unwrap();
    let mut next = topics.sink(&[], &[]);
    assert_eq!(next.restore().await.unwrap().progress["s"].label, "1");
    let (restored, ()) = tokio::join!(start(&mut next), async {
        tokio::time::sleep(Duration::from_secs(4)).await;
        other.abort_transaction(PATIENCE).unwrap();
    });
    assert_eq!(restored.unwrap().progress["s"].label, "2");
}

#[tokio::test]
#[ignore = "needs Kafka; run scripts/test"]
async fn many_splits_and_large_entries_outlast_compaction() {
    let topics = Topics::new();
    let eager = [("cleanup.policy", "compact"), ("segment.ms", "100"), ("min.cleanable.dirty.ratio", "0")];
    topics.create(&topics.progress, 2, &eager).await;
    let mut sink = topics.started(&[], &[]).await;
    let deep =
        (0..types::MAX_TYPE_DEPTH).fold(DataType::Decimal128(9, 2), |inner, _| types::map_of(DataType::Utf8, inner));
    let stamped = Field::new("at", types::timestamp_ltz(), false).with_metadata([("k".into(), "v".into())].into());
    let row = types::nullable("r", types::array_of(DataType::Struct(columns())));
    let columns: Fields = vec![types::nullable("m", deep), Arc::new(stamped), row].into();

    let split = |number: usize| format!("file:{number:0100}");
    let first: Advance =
        (0..20_000).flat_map(|number| at(&split(number), 0)).chain(at("big", "x".repeat(3 << 20))).collect();
    let second = (0..500).map(|number| (split(number), None)).chain(at("big", "y".repeat(300_000))).collect();
    let mut expected = Progress::new();
    for (advance, note) in [(first, "n".repeat(2 << 20)), (second, "short".into())] {
        progress::apply(&mut expected, &advance);
        sink.commit(Checkpoint { columns: columns.clone(), note: note.into(), ..checkpoint(advance) }).await.unwrap();
    }
    let is_stale = |record: &Record| record.value.as_ref().is_some_and(|value| value.contains("xxxx"));
    for round in 0.. {
        assert!(round < 100, "the topic was not compacted");
        sink.bookmark(&at("s", round)).await.unwrap();
        progress::apply(&mut expected, &at("s", round));
        tokio::time::sleep(Duration::from_millis(500)).await;
        if !topics.read(&topics.progress).iter().any(is_stale) {
            break;
        }
    }
    let restored = start(&mut topics.sink(&[], &[])).await.unwrap();
    assert!(restored.progress == expected);
    assert_eq!((restored.columns, restored.note), (columns, Some("short".into())));
}

#[tokio::test]
#[ignore = "needs Kafka; run scripts/test"]
async fn forgetting_leaves_only_tombstones_and_stops_the_writer() {
    let topics = Topics::new();
    let mut sink = topics.started(&[], &[]).await;
    publish(&mut sink, 1).await.unwrap();
    let table_id = sink.restore().await.unwrap().table_id;
    topics.sink(&[("sink.transactional-id-prefix", "other")], &[]).forget().await.unwrap();
    let last: BTreeMap<_, _> =
        topics.read(&topics.progress).into_iter().map(|record| (record.key, record.value)).collect();
    assert!(last.values().all(Option::is_none), "{last:?}");
    assert_stops(publish(&mut sink, 2).await, "progress was removed");
    let restored = start(&mut topics.sink(&[], &[])).await.unwrap();
    assert!(restored.progress.is_empty() && restored.note.is_none() && restored.table_id != table_id);
}

#[tokio::test]
#[ignore = "needs Kafka; run scripts/test"]
async fn progress_that_is_newer_or_has_gaps_is_refused() {
    let topics = Topics::new();
    publish(&mut topics.started(&[], &[]).await, 1).await.unwrap();
    let put = |entry: &str, value| {
        topics
            .tamper(&format!(r#"["{}","p","{entry}",0]"#, topics.target), value)
            .commit_transaction(PATIENCE)
            .unwrap();
    };
    put("split:s", None);
    assert_stops(topics.sink(&[], &[]).claim().await, "2 of its 3 records");
    put("head", Some(r#"{"version":2}"#));
    assert_stops(topics.sink(&[], &[]).restore().await, "upgrade Freshet");
    assert_stops(topics.sink(&[], &[]).claim().await, "upgrade Freshet");
}

#[tokio::test]
#[ignore = "needs Kafka; run scripts/test"]
async fn a_progress_topic_that_expires_records_is_refused() {
    let topics = Topics::new();
    topics.create(&topics.progress, 1, &[("cleanup.policy", "compact,delete")]).await;
    assert_stops(topics.sink(&[], &[]).claim().await, "cleanup.policy");
}
