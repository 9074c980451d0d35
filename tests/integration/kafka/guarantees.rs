use std::net::TcpListener;

use rdkafka::{
    mocking::MockCluster,
    producer::{BaseProducer, BaseRecord, Producer},
};
use serde_json::json;

use super::broker::*;
use crate::{
    exactly_once::{assert_each_once, evolving},
    services::Private,
    support::*,
};

#[test]
#[ignore = "needs Kafka; run scripts/test"]
fn twenty_kills_leave_every_row_once() {
    let (project, topic) = (Project::new(), Topic::new(3));
    let mut cut_short = 0;
    for (turn, pause) in pauses(150).take(20).enumerate() {
        let records: Vec<_> = evolving(turn, 9000).collect();
        records.chunks(3000).zip(0..).for_each(|(records, partition)| topic.send(partition, records));
        // Each process is killed soon after a commit, and every other one has a rival.
        let log = project.path("warehouse/default/t/_delta_log");
        let commits = || std::fs::read_dir(&log).map_or(0, Iterator::count);
        let before = commits();
        let runs: Vec<_> = (0..1 + turn % 2).map(|_| project.start(&topic.sync(""))).collect();
        eventually(|| commits() > before);
        std::thread::sleep(pause);
        drop(runs);
        cut_short += usize::from(project.count("t") < (turn as u64 + 1) * 8910);
    }
    println!("{cut_short} of 20 kills left records to read");
    project.run(&topic.sync(""));
    assert_each_once(&project, 180_000);
}

#[test]
#[ignore = "needs Kafka; run scripts/test"]
fn only_committed_transactions_are_read_and_their_markers_hang_nothing() {
    let (project, topic) = (Project::new(), Topic::new(1));
    let writer = topic.produced_with("transactional.id", &topic.name);
    writer.producer.init_transactions(PATIENCE).unwrap();
    let begin = |ids| {
        writer.producer.begin_transaction().unwrap();
        writer.send_ids(0, ids);
    };
    begin(0..2);
    writer.producer.commit_transaction(PATIENCE).unwrap();
    begin(7..9);
    writer.producer.abort_transaction(PATIENCE).unwrap();
    begin(2..3);
    project.run(&topic.sync(""));
    assert_eq!(project.ids(), json!([0, 1]));
    writer.producer.commit_transaction(PATIENCE).unwrap();
    eventually(|| project.run(&topic.sync("")).contains("1 row committed"));
    assert_eq!(project.ids(), json!([0, 1, 2]));
}

#[test]
#[ignore = "needs Kafka; run scripts/test"]
fn gaps_from_compaction_are_no_loss() {
    let settings = [
        ("cleanup.policy", "compact"),
        ("segment.ms", "1"),
        ("min.cleanable.dirty.ratio", "0"),
        ("max.compaction.lag.ms", "1"),
    ];
    let (project, topic) = (Project::new(), Topic::new(1).recreate(&settings));
    let send =
        |key, id| topic.send_record(BaseRecord::to(&topic.name).key(key).payload(numbered(id..id + 1).as_bytes()));
    send("a", 0);
    project.run(&topic.sync(""));
    for (key, id) in [("b", 1), ("b", 2), ("b", 3), ("c", 4)] {
        std::thread::sleep(std::time::Duration::from_millis(20));
        send(key, id);
    }
    eventually(|| project.count(&format!("k.default.{}", topic.name)) == 3);
    project.run(&topic.sync(""));
    assert_eq!(project.ids(), json!([0, 3, 4]));
}

#[test]
#[ignore = "needs Kafka; run scripts/test"]
fn expired_offsets_stop_the_pipeline_until_the_gap_is_accepted() {
    let (project, topic) = (Project::new(), Topic::new(1));
    topic.send_ids(0, 0..2);
    project.run(&topic.sync(""));
    topic.send_ids(0, 2..6);
    topic.expire_before(5);
    let error = project.fails(&topic.sync("properties.auto.offset.reset = earliest"));
    assert_mentions(&error, &["partition 0: offsets 2 to 4", "'scan.on-data-loss' = 'continue'"]);
    assert_mentions(&project.run(&topic.sync("scan.on-data-loss = continue")), &["warning", "offsets 2 to 4"]);
    assert_eq!(project.ids(), json!([0, 1, 5]));
}

#[test]
#[ignore = "needs Kafka; run scripts/test"]
fn a_topic_created_again_is_noticed_even_if_it_has_grown_past_the_position() {
    let (project, topic) = (Project::new(), Topic::new(1));
    topic.send_ids(0, 0..2);
    let mut live = project.start(&topic.sync(""));
    eventually(|| project.count("t") == 2);
    live.signal("STOP");
    let topic = topic.recreate(&[]);
    topic.send_ids(0, 10..14);
    live.signal("CONT");
    assert_eq!(live.exit_code(), Some(1));
    assert_mentions(&live.log(), &["deleted and created again", "offset 2"]);
    assert_mentions(&project.fails(&topic.sync("")), &["deleted and created again"]);
    project.run(&topic.sync("scan.on-data-loss = continue"));
    assert_eq!(project.ids(), json!([0, 1, 10, 11, 12, 13]));
}

#[test]
#[ignore = "needs Kafka; run scripts/test"]
fn a_log_that_lost_its_end_is_noticed_even_if_it_has_grown_past_the_position() {
    let (project, broker) = (Project::new(), Private::start("kafka"));
    let servers = &broker.variables()["FRESHET_TEST_KAFKA"];
    let topic = Topic::on(rdkafka::ClientConfig::new().set("bootstrap.servers", servers), "events", 1, &[]);
    let sync = |hint| topic.sync(hint).replace(&variable(""), servers);
    topic.send_ids(0, 0..1);
    let log = broker.folder().join("data/events-0/00000000000000000000.log");
    let kept = std::fs::read(&log).unwrap();
    topic.send_ids(0, 1..3);
    project.run(&sync(""));

    std::fs::write(&log, kept).unwrap();
    broker.crash();
    let scripts = ["", "scan.on-data-loss = continue"].map(sync);
    let topic = topic.with_leaders(1);
    topic.send_ids(0, 11..15);
    assert_mentions(&project.fails(&scripts[0]), &["dropped the last offsets before 3", "'scan.on-data-loss'"]);
    assert_mentions(&project.run(&scripts[1]), &["warning", "going on from offset 3"]);

    // A new leader alone is no loss.
    broker.crash();
    topic.with_leaders(1).send_ids(0, 15..16);
    project.run(&scripts[0]);
    assert_eq!(project.ids(), json!([0, 1, 2, 13, 14, 15]));
}

fn follow(servers: &str) -> String {
    format!(
        "CREATE CATALOG k WITH (type = kafka, 'properties.bootstrap.servers' = '{servers}', format = json);
         CREATE TABLE t WITH ('checkpoint.interval' = '50ms') AS TABLE k.default.events"
    )
}

#[test]
fn an_unreachable_broker_is_a_clear_error_in_a_one_shot_run() {
    // It accepts connections and never answers.
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let servers = silent.local_addr().unwrap().to_string();
    assert_mentions(
        &Project::new().fails(&follow(&servers)),
        &["cannot reach Kafka at", &servers, "bootstrap.servers"],
    );
}

#[test]
fn a_live_run_outlasts_outages_before_and_after_its_start() {
    let (project, cluster) = (Project::new(), MockCluster::new(1).unwrap());
    cluster.create_topic("events", 1, 1).unwrap();
    let send = |id| {
        let producer: BaseProducer =
            rdkafka::ClientConfig::new().set("bootstrap.servers", cluster.bootstrap_servers()).create().unwrap();
        producer.send(BaseRecord::<(), _>::to("events").payload(&numbered(id..id + 1))).unwrap();
        producer.flush(PATIENCE).unwrap();
    };
    cluster.broker_down(1).unwrap();
    let live = project.start(&follow(&cluster.bootstrap_servers()));
    live.says("waiting: cannot reach Kafka");
    cluster.broker_up(1).unwrap();
    send(0);
    eventually(|| project.count("t") == 1);
    cluster.broker_down(1).unwrap();
    eventually(|| project.column("SELECT state FROM system.pipelines") == json!(["retrying"]));
    cluster.broker_up(1).unwrap();
    send(1);
    eventually(|| project.count("t") == 2);
    live.stop();
}

#[test]
#[ignore = "needs Kafka; run scripts/test"]
fn a_deleted_topic_is_reported_and_its_name_does_not_become_a_pattern() {
    let (merged, single, kept) = (Project::new(), Project::new(), Topic::new(1));
    let (doomed, lookalike) =
        (Topic::named(&format!("{}.1", kept.name), 1, &[]), Topic::named(&format!("{}-1", kept.name), 1, &[]));
    doomed.send_ids(0, 0..2);
    lookalike.send_ids(0, 2..3);
    let scripts = [kept.sync("").replace(&kept.name, &format!("{}*", kept.name)), doomed.sync("")];
    merged.run(&scripts[0]);
    single.run(&scripts[1]);
    doomed.delete();
    eventually(|| merged.run(&scripts[0]).contains("was deleted, with any records that it had from offset 2 on"));
    assert_mentions(&single.fails(&scripts[1]), &["would now stand for a pattern"]);
}
