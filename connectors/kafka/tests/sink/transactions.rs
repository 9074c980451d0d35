//! Each row once, whatever stops a sink.

use std::time::Duration;

use freshet_api::sink::Sink;

use crate::support::*;

#[tokio::test]
#[ignore = "needs Kafka; run scripts/test"]
async fn rows_without_a_commit_are_aborted_and_a_new_sink_resumes() {
    let topics = Topics::new();
    let mut sink = topics.started(&[], &[]).await;
    publish(&mut sink, 1).await.unwrap();
    write(&sink, 2).await.unwrap();
    let table_id = sink.restore().await.unwrap().table_id;
    publish(&mut sink, 3).await.unwrap();
    write(&sink, 4).await.unwrap();
    tokio::time::sleep(Duration::from_millis(300)).await;
    drop(sink);
    assert_eq!(topics.values(), [json(1, "x"), json(3, "x")]);

    let restored = start(&mut topics.sink(&[], &[])).await.unwrap();
    assert_eq!((&*restored.progress["s"].label, restored.note), ("3", Some("note".into())));
    assert_eq!(restored.table_id, table_id);
}

#[tokio::test]
#[ignore = "needs Kafka; run scripts/test"]
async fn a_sink_that_is_taken_over_stops_for_good() {
    let topics = Topics::new();
    let mut first = topics.started(&[], &[]).await;
    publish(&mut first, 1).await.unwrap();
    write(&first, 2).await.unwrap();
    let mut second = topics.started(&[], &[]).await;
    assert_stops(first.commit(checkpoint(at("s", 2))).await, "another process has taken over");
    assert_stops(first.claim().await, "another process has taken over");
    publish(&mut second, 2).await.unwrap();

    let mut third = topics.started(&[], &[]).await;
    assert_stops(second.bookmark(&at("s", 9)).await, "another process has taken over");
    assert_eq!(third.restore().await.unwrap().progress["s"].label, "2");
    assert_eq!(topics.values(), [json(1, "x"), json(2, "x")]);
    assert_stops(topics.sink(&[("sink.transactional-id-prefix", "other")], &[]).claim().await, "cannot change");
    publish(&mut third, 3).await.unwrap();
}

#[tokio::test]
#[ignore = "needs Kafka; run scripts/test"]
async fn a_transaction_that_times_out_is_tried_again() {
    let topics = Topics::new();
    let mut sink = topics.started(&[("properties.transaction.timeout.ms", "5000")], &[]).await;
    publish(&mut sink, 1).await.unwrap();
    write(&sink, 2).await.unwrap();
    tokio::time::sleep(Duration::from_secs(2)).await;
    // Reading waits for the broker's abort.
    assert_eq!(topics.values(), [json(1, "x")]);
    let error = sink.commit(checkpoint(at("s", 2))).await.unwrap_err();
    assert!(error.is_transient() && error.to_string().contains("transaction.timeout.ms"), "{error}");
    assert_eq!(start(&mut sink).await.unwrap().progress["s"].label, "1");
    publish(&mut sink, 2).await.unwrap();
    assert_eq!(topics.values(), [json(1, "x"), json(2, "x")]);
}

#[tokio::test]
#[ignore = "needs Kafka; run scripts/test"]
async fn a_commit_that_no_one_waits_for_lands_whole_or_not_at_all() {
    let topics = Topics::new();
    let (mut sink, mut next) = (topics.started(&[], &[]).await, 0);
    for millis in [0, 5, 10, 20, 40, 80, 160, 5000] {
        write(&sink, next).await.unwrap();
        let _ = tokio::time::timeout(Duration::from_millis(millis), sink.commit(checkpoint(at("s", next + 1)))).await;
        next = sink.restore().await.unwrap().progress.get("s").map_or(0, |position| position.label.parse().unwrap());
    }
    assert_eq!(topics.values(), (0..next).map(|id| json(id, "x")).collect::<Vec<_>>());
}

#[tokio::test]
#[ignore = "needs Kafka; run scripts/test"]
async fn a_bookmark_is_durable_and_commits_no_row() {
    let topics = Topics::new();
    let mut sink = topics.started(&[], &[]).await;
    publish(&mut sink, 1).await.unwrap();
    write(&sink, 2).await.unwrap();
    sink.bookmark(&at("s", "idle")).await.unwrap();
    let restored = start(&mut topics.sink(&[], &[])).await.unwrap();
    assert_eq!((&*restored.progress["s"].label, restored.note), ("idle", Some("note".into())));
    assert_eq!(topics.values(), [json(1, "x")]);
}

#[tokio::test]
#[ignore = "needs Kafka; run scripts/test"]
async fn a_topic_that_was_deleted_stops_the_pipeline_until_it_is_forgotten() {
    let topics = Topics::new();
    let mut sink = topics.started(&[], &[]).await;
    publish(&mut sink, 1).await.unwrap();
    topics.delete(&topics.target).await;
    assert_stops(topics.sink(&[], &[]).claim().await, "was deleted");
    assert_eq!(topics.partitions(&topics.target), 0);
    topics.create(&topics.target, 1, &[]).await;
    publish(&mut sink, 2).await.unwrap_err();
    assert_stops(sink.claim().await, "was deleted");

    topics.sink(&[], &[]).forget().await.unwrap();
    publish(&mut topics.started(&[], &[]).await, 1).await.unwrap();
    assert_eq!(topics.values(), [json(1, "x")]);
}

#[tokio::test]
#[ignore = "needs Kafka; run scripts/test"]
async fn a_running_pipeline_does_not_start_over_when_its_progress_is_deleted() {
    let topics = Topics::new();
    let mut sink = topics.started(&[], &[]).await;
    publish(&mut sink, 1).await.unwrap();
    topics.delete(&topics.progress).await;
    publish(&mut sink, 2).await.unwrap_err();
    assert_stops(sink.claim().await, "progress was removed");
    assert_eq!(topics.values(), [json(1, "x")]);
}

#[tokio::test]
#[ignore = "waits for a broker that does not answer; run scripts/test"]
async fn an_outage_is_transient() {
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let error = Topics::on(silent.local_addr().unwrap().to_string()).sink(&[], &[]).claim().await.unwrap_err();
    assert!(error.is_transient(), "{error}");
}
