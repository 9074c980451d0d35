//! Daemons that share a topic through a consumer group.

use std::{
    collections::BTreeSet,
    fs::File,
    sync::atomic::{AtomicBool, Ordering},
    thread::sleep,
    time::{Duration, Instant, SystemTime},
};

use serde_json::{Value, json};

use super::broker::*;
use crate::{
    daemon::harness::{Daemon, hold_up},
    lakes::lake::Lake,
    support::*,
};

const PARTITIONS: i32 = 6;
const SHARED: &str = "warehouse";

/// The shortest session that the broker allows.
fn shared(topic: &Topic, interval: &str, hint: &str) -> String {
    let options = format!("@, 'checkpoint.interval' = '{interval}', 'scan.assignment' = 'group'");
    let hint = format!("/*+ OPTIONS('properties.session.timeout.ms' = '6000', {hint}) */");
    format!(
        "{} CREATE TABLE IF NOT EXISTS t (id BIGINT) WITH ({options}) AS TABLE k.default.{} {hint};",
        catalog(),
        topic.name
    )
}

fn share_of(daemon: &Daemon) -> u64 {
    daemon.metric("pipeline_assigned_partitions")
}

/// Waits until the partitions are dealt out evenly, and each daemon has taken up the table.
fn settle(daemons: &[Daemon], partitions: i32) {
    let each = partitions as u64 / daemons.len() as u64;
    eventually(|| daemons.iter().all(|daemon| share_of(daemon) == each));
    daemons[0].comes_to("SELECT count(*) FROM system.pipeline_sources", json!([[partitions]]));
}

/// Catching up is a commit without rows, which must be over before a test holds up the next.
fn come_to_rest(daemons: &[Daemon], partitions: i32) {
    settle(daemons, partitions);
    daemons[0].comes_to("SELECT lag FROM system.pipelines", json!([[0]]));
}

fn total(daemons: &[Daemon], metric: &str) -> u64 {
    daemons.iter().map(|daemon| daemon.metric(metric)).sum()
}

fn data_files(lake: &Lake) -> BTreeSet<String> {
    lake.files().into_iter().filter(|path| path.starts_with("part-")).collect()
}

/// One in a hundred is bad. Each partition brings columns of its own, and `v` widens twice.
fn record(id: usize) -> String {
    let value = [json!(id), json!(id as f64 + 0.5), json!(format!("v{id}"))];
    match id % 100 {
        99 => format!("bad {id}"),
        _ => json!({"id": id, "v": value[(id / 12_000).min(2)], column_of(id): id}).to_string(),
    }
}

fn column_of(id: usize) -> String {
    format!("c{}_{}", id % PARTITIONS as usize, (id / 9000).min(3))
}

/// Kills or pauses one of three daemons every few seconds. Some pauses outlast the session, and some do not.
fn inflict_faults(lake: &Lake, warehouses: [&str; 3], count: usize) -> [Live; 3] {
    let start = |member: usize| lake.spawn(lake.serve_command(&[]).env("FRESHET_WAREHOUSE", warehouses[member]));
    let (mut dice, mut daemons, mut wake_at) = (Dice(7), [0, 1, 2].map(start), [None::<Instant>; 3]);
    daemons.iter().for_each(|daemon| daemon.says("its share is"));
    for _ in 0..count {
        let member = dice.below(3) as usize;
        if wake_at[member].take().is_none() && dice.below(3) > 0 {
            daemons[member].signal("STOP");
            wake_at[member] = Some(Instant::now() + Duration::from_millis(500 + dice.below(10_000)));
        } else {
            assert_unharmed(&daemons[member]);
            daemons[member].signal("KILL");
            daemons[member] = start(member);
        }
        for _ in 0..5 + dice.below(45) {
            sleep(Duration::from_millis(100));
            for (daemon, wake_at) in daemons.iter().zip(&mut wake_at) {
                wake_at.take_if(|at| *at < Instant::now()).inspect(|_| daemon.signal("CONT"));
            }
        }
    }
    daemons.iter().for_each(|daemon| daemon.signal("CONT"));
    daemons
}

fn assert_unharmed(daemon: &Live) {
    let log = daemon.log();
    assert!(!log.contains("error:") && !log.contains("panicked"), "{log}");
}

fn faults_leave_every_row_once(kind: &'static str, warehouses: [&str; 3], faults: usize) {
    let (lake, topic, is_over) = (Lake::new(kind), Topic::new(PARTITIONS), AtomicBool::new(false));
    lake.deploy(&shared(&topic, "300ms", ""));
    let (sent, daemons) = std::thread::scope(|scope| {
        let producer = scope.spawn(|| {
            let mut sent = 0;
            while !is_over.load(Ordering::Relaxed) {
                (0..PARTITIONS)
                    .for_each(|own| topic.send(own, (sent + own as usize..sent + 120).step_by(6).map(record)));
                sent += 120;
                sleep(Duration::from_millis(100));
            }
            sent
        });
        let daemons = std::panic::catch_unwind(|| inflict_faults(&lake, warehouses, faults));
        is_over.store(true, Ordering::Relaxed);
        (producer.join().unwrap(), daemons.unwrap())
    });
    let (good, bad): (Vec<_>, Vec<_>) = (0..sent).partition(|id| id % 100 != 99);
    let query = |warehouse: &str, sql: &str| lake.rows_in(warehouse, sql);
    let counts = "SELECT rows_in, rows_rejected FROM system.pipelines";
    let before = query(warehouses[0], counts)[0][0].as_u64().unwrap();
    println!("{before} of {} rows were committed amid the faults", good.len());
    assert!(before > 0);
    eventually(|| query(warehouses[0], counts)[0][0].as_u64() >= Some(good.len() as u64));
    for daemon in daemons {
        daemon.says("t: running");
        eventually(|| daemon.log().contains("its share is"));
        assert_unharmed(&daemon);
        daemon.stop();
    }

    let rows = lake.read("t");
    let rows = rows.as_array().unwrap();
    assert!(rows.iter().map(|row| row["id"].as_u64().unwrap() as usize).eq(good.iter().copied()), "ids differ");
    for (row, id) in rows.iter().zip(&good) {
        let value = row["v"].as_str().map_or(row["v"].as_f64(), |text| text.trim_start_matches('v').parse().ok());
        assert_eq!(value, Some(*id as f64 + if id / 12_000 == 1 { 0.5 } else { 0.0 }), "{row}");
        assert_eq!(row[column_of(*id)], *id, "{row}");
    }
    assert_eq!(query(warehouses[0], counts), json!([[good.len(), bad.len()]]));
    let (mut rejected, mut added) = (Vec::new(), BTreeSet::new());
    for warehouse in BTreeSet::from(warehouses) {
        let name = format!("lake.{}.t__rejected", lake.database);
        if lake.path(warehouse).join("default").join(&name).join("_delta_log").exists() {
            let payloads = query(warehouse, &format!("SELECT payload FROM warehouse.default.`{name}`"));
            rejected.extend(
                payloads.as_array().unwrap().iter().map(|row| row[0].as_str().unwrap()[4..].parse::<usize>().unwrap()),
            );
        }
        let history = "SELECT column_name, count(*) FROM system.schema_history WHERE change = 'add column' GROUP BY 1";
        for row in query(warehouse, history).as_array().unwrap() {
            assert_eq!(row[1], 1, "{row}");
            added.insert(row[0].as_str().unwrap().to_owned());
        }
    }
    rejected.sort_unstable();
    assert_eq!(rejected, bad);
    let columns: BTreeSet<_> = rows[0].as_object().unwrap().keys().cloned().collect();
    assert_eq!(columns, good.iter().map(|id| column_of(*id)).chain(["id", "v"].map(String::from)).collect());
    // The table is created with the columns of its first records.
    assert!(columns.difference(&added).all(|name| name.ends_with("_0") || name == "id" || name == "v"), "{added:?}");
}

#[test]
#[ignore = "needs Kafka and Python readers; run scripts/test"]
fn thirty_kills_and_pauses_in_one_warehouse_leave_every_row_once() {
    faults_leave_every_row_once("delta", [SHARED; 3], 30);
}

#[test]
#[ignore = "needs Kafka, S3 and Python readers; run scripts/test"]
fn thirty_kills_and_pauses_on_s3_leave_every_row_once() {
    faults_leave_every_row_once("delta_on_s3", ["a", "b", "c"], 30);
}

#[test]
#[ignore = "needs Kafka, Iceberg and Python readers; run scripts/test"]
fn ten_kills_and_pauses_on_iceberg_leave_every_row_once() {
    faults_leave_every_row_once("iceberg", ["a", "b", "c"], 10);
}

#[test]
#[ignore = "needs Kafka and Python readers; run scripts/test"]
fn members_that_add_columns_at_once_do_not_fence_each_other() {
    let (lake, topic) = (Lake::new("delta"), Topic::new(3));
    lake.deploy(&shared(&topic, "50ms", ""));
    let daemons = ["a", "b", "c"].map(|warehouse| lake.serve_on(warehouse));
    come_to_rest(&daemons, 3);
    let fenced = total(&daemons, "pipeline_commits_fenced_total");
    let row = |id: i32| json!({"id": id, "all": id, format!("own{id}"): id, "geo": {format!("in{id}"): id}});
    let turn = hold_up(&lake.file(""));
    (0..3).for_each(|id| topic.send(id, [row(id).to_string()]));
    eventually(|| data_files(&lake).len() == 3);
    drop(turn);
    eventually(|| daemons.iter().all(|daemon| daemon.metric("pipeline_rows_committed_total") == 1));
    assert_eq!(total(&daemons, "pipeline_commits_fenced_total"), fenced);
    assert!(total(&daemons, "pipeline_commit_conflicts_total") > fenced);
    assert_eq!((total(&daemons, "pipeline_rows_read_total"), data_files(&lake).len()), (3, 3));

    for (found, id) in lake.read("t").as_array().unwrap().iter().zip(0..) {
        let own = |other: i32| if other == id { json!(id) } else { Value::Null };
        let geo = json!({"in0": own(0), "in1": own(1), "in2": own(2)});
        assert_eq!(*found, json!({"id": id, "all": id, "own0": own(0), "own1": own(1), "own2": own(2), "geo": geo}));
    }
    for daemon in &daemons {
        // Three columns of their own, `all`, `geo`, and the two fields that `geo` did not come with.
        let history = "SELECT count(*), count(DISTINCT column_name) FROM system.schema_history";
        assert_eq!(daemon.rows(history), json!([[7, 7]]));
        assert_eq!(daemon.rows("SELECT state, rows_in FROM system.pipelines"), json!([["running", 3]]));
    }
}

#[test]
#[ignore = "needs Kafka, S3 and Python readers; run scripts/test"]
fn a_member_widens_a_type_on_s3_while_another_commits_without_rest() {
    let (lake, topic, is_over) = (Lake::new("delta_on_s3"), Topic::new(2), AtomicBool::new(false));
    lake.deploy(&shared(&topic, "1ms", ""));
    let daemons = ["a", "b"].map(|warehouse| lake.serve_on(warehouse));
    settle(&daemons, 2);
    let count = format!("SELECT count(*) FROM lake.`{}`.t WHERE id < 0", lake.database);
    let sent = std::thread::scope(|scope| {
        let producer = scope.spawn(|| {
            let started = Instant::now();
            let is_wanted =
                |_: &usize| !is_over.load(Ordering::Relaxed) && started.elapsed() < Duration::from_secs(100);
            (0..).take_while(is_wanted).inspect(|id| topic.send(0, [json!({"id": id, "v": 1}).to_string()])).count()
        });
        eventually(|| total(&daemons, "pipeline_commit_seconds_count") > 20);
        topic.send(1, [json!({"id": -1, "v": "wide"}).to_string()]);
        daemons[0].comes_to(&count, json!([[1]]));
        is_over.store(true, Ordering::Relaxed);
        producer.join().unwrap()
    });
    eventually(|| total(&daemons, "pipeline_rows_committed_total") > sent as u64);
    let row = |id: i64| json!({"id": id, "v": if id < 0 { "wide" } else { "1" }});
    assert_eq!(lake.read("t"), (-1..sent as i64).map(row).collect::<Value>());
}

#[test]
#[ignore = "needs Kafka; run scripts/test"]
fn a_partition_is_committed_before_it_moves_and_new_ones_are_dealt_out() {
    let (project, topic) = (Project::new(), Topic::new(2));
    project.pipeline_file("a", &shared(&topic, "1h", "").replace("@, ", ""));
    let mut daemons = vec![project.serve()];
    settle(&daemons, 2);
    topic.send_ids(0, 0..3);
    topic.send_ids(1, 3..6);
    eventually(|| daemons[0].metric("pipeline_rows_read_total") == 6);
    assert_eq!(project.count("t"), 0);

    daemons.push(project.serve());
    settle(&daemons, 2);
    assert_eq!(project.count("t"), 6);
    let topic = topic.grow(4);
    settle(&daemons, 4);
    (0..4).for_each(|partition| topic.send_ids(partition, 6 + partition as usize..7 + partition as usize));
    eventually(|| total(&daemons, "pipeline_rows_read_total") >= 10);
    assert_eq!(total(&daemons, "pipeline_rows_read_total"), 10, "nothing is read twice");

    daemons.remove(0).live.stop();
    settle(&daemons, 4);
    daemons.remove(0).live.stop();
    assert_eq!(project.ids(), json!((0..10).collect::<Vec<_>>()));
}

#[test]
#[ignore = "needs Kafka; run scripts/test"]
fn files_of_a_paused_or_killed_member_are_never_committed_and_are_removed() {
    let (lake, topic) = (Lake::new("delta"), Topic::new(1));
    lake.deploy(&shared(&topic, "50ms", ""));
    // It is interrupted between staging its file and committing it.
    let stage = |ids, signal| {
        let daemon = [lake.serve_on("a")];
        come_to_rest(&daemon, 1);
        let (before, _turn) = (data_files(&lake), hold_up(&lake.file("")));
        topic.send_ids(0, ids);
        eventually(|| data_files(&lake) != before);
        let [daemon] = daemon;
        daemon.live.signal(signal);
        (daemon, &data_files(&lake) - &before)
    };
    let (sleeper, staged) = stage(0..3, "STOP");
    let successor = lake.serve_on("b");
    successor.counts("lake.default.t", 3);
    sleeper.live.signal("CONT");
    eventually(|| sleeper.metric("pipeline_commits_fenced_total") > 0 && data_files(&lake).is_disjoint(&staged));
    assert_eq!(sleeper.metric("pipeline_rows_committed_total"), 0);
    [sleeper, successor].into_iter().for_each(|daemon| daemon.live.stop());

    let (_killed, staged) = stage(3..5, "KILL");
    lake.run(&shared(&topic, "50ms", ""));
    lake.run("VACUUM t");
    let all = data_files(&lake);
    assert!(all.is_superset(&staged), "a young file may be on its way into a commit");
    let long_ago = SystemTime::now() - Duration::from_secs(8 * 86_400);
    all.iter().for_each(|path| File::open(lake.file(path)).unwrap().set_modified(long_ago).unwrap());
    lake.run("VACUUM t");
    assert_eq!(data_files(&lake), &all - &staged);
    assert_eq!(lake.rows("SELECT id FROM t ORDER BY id"), json!([[0], [1], [2], [3], [4]]));
}

#[test]
#[ignore = "needs Kafka; run scripts/test"]
fn bad_records_wait_for_the_warehouse_that_has_them() {
    let (lake, topic, rejected) = (Lake::new("delta"), Topic::new(1), "`lake.default.t__rejected`");
    lake.deploy(&shared(&topic, "50ms", ""));
    let first = lake.serve_on("a");
    topic.send(0, ["bad 1"]);
    first.counts(rejected, 1);
    let turn = hold_up(&lake.path("a/default/lake.default.t__rejected"));
    topic.send(0, ["bad 2"]);
    first.comes_to("SELECT rows_rejected FROM system.pipelines", json!([[2]]));
    drop((first, turn));

    let second = lake.serve_on("b");
    for (count, record) in (1..).zip(["bad 3", "bad 4"]) {
        topic.send(0, [record]);
        second.counts(rejected, count);
    }
    lake.serve_on("a").comes_to(&format!("SELECT payload FROM {rejected} ORDER BY 1"), json!([["bad 1"], ["bad 2"]]));

    second.rows("ALTER PIPELINE t RESNAPSHOT");
    second.counts(rejected, 4);
    let replay = ["sql", "--warehouse", "a", "-e", "ALTER PIPELINE t REPLAY REJECTED"];
    assert_mentions(&Project::finish(&mut lake.command(&replay)).err, &["a RESNAPSHOT in another warehouse"]);
    second.rows("ALTER PIPELINE t REPLAY REJECTED");
}

#[test]
#[ignore = "needs Kafka; run scripts/test"]
fn the_startup_mode_holds_for_members_that_join_later() {
    let (lake, topic) = (Lake::new("delta"), Topic::new(2));
    (0..2).for_each(|partition| topic.send_ids(partition, 100..103));
    lake.deploy(&shared(&topic, "50ms", "'scan.startup.mode' = 'latest-offset'"));
    let daemons = ["a", "b"].map(|warehouse| lake.serve_on(warehouse));
    settle(&daemons, 2);
    topic.send_ids(0, 0..1);
    topic.send_ids(1, 1..2);
    let caught_up = "WAIT FOR PIPELINE t; SELECT id FROM lake.default.t ORDER BY id";
    assert_eq!(daemons[1].rows(caught_up), json!([[0], [1]]));
    daemons[0].comes_to("SELECT lag FROM system.pipelines", json!([[0]]));
}

#[test]
#[ignore = "needs Kafka; run scripts/test"]
fn a_group_is_resnapshotted_stopped_by_a_bad_record_and_skips_it() {
    let (project, topic) = (Project::new(), Topic::new(2));
    project.pipeline_file("a", &shared(&topic, "50ms", "'errors.mode' = 'fail'").replace("@, ", ""));
    let daemons = [project.serve(), project.serve()];
    settle(&daemons, 2);
    topic.send_ids(0, 0..2);
    topic.send_ids(1, 2..4);
    daemons[0].rows("WAIT FOR PIPELINE t; DELETE FROM t WHERE id > 0; ALTER PIPELINE t RESNAPSHOT");
    daemons[0].counts("t", 4);

    topic.send(1, ["bad", "{\"id\":4}"]);
    daemons[0].reaches("t", "failed");
    daemons[1].rows(&format!("ALTER PIPELINE t SKIP 'topic {}, partition 1, offset 2'", topic.name));
    settle(&daemons, 2);
    topic.send_ids(0, 5..6);
    daemons[0].comes_to("SELECT id FROM t ORDER BY id", json!([[0], [1], [2], [3], [4], [5]]));
    daemons[0].counts("t__rejected", 1);
}

#[test]
#[ignore = "needs Kafka; run scripts/test"]
fn what_a_group_cannot_do_is_refused_and_creates_nothing() {
    let (lake, topic) = (Lake::new("delta"), Topic::new(1));
    topic.send_ids(0, 0..1);
    lake.append(EVENTS, numbered(0..1));
    lake.run(&format!("{CATALOG} {}", catalog()));
    let (source, group) = (format!("k.default.{}", topic.name), "'scan.assignment' = 'group'");
    let to_topic =
        format!("connector = kafka, topic = out, format = json, 'properties.bootstrap.servers' = '{}'", variable(""));
    for (statement, cause) in [
        (format!("{KEY} WITH ({group}) AS TABLE {source}"), "has a key"),
        (format!("AS TABLE {source} /*+ OPTIONS({group}, format = 'debezium-json') */"), "has changes"),
        (format!("AS SELECT count(*) AS n FROM {source} /*+ OPTIONS({group}) */"), "keeps state"),
        (format!("WITH ({group}, connector = hudi) AS TABLE {source}"), "one writer"),
        (format!("WITH ({group}) AS TABLE {source} /*+ OPTIONS('scan.bounded.mode' = 'latest-offset') */"), "for ever"),
        (format!("WITH ({group}) AS TABLE src.app.events"), "not a Kafka source"),
    ] {
        assert_mentions(&lake.fails(&format!("CREATE TABLE t {statement}")), &[cause, "'scan.assignment' = 'manual'"]);
    }
    for sink in ["connector = blackhole", &to_topic] {
        let statement = format!("CREATE TABLE warehouse.default.t WITH ({group}, {sink}) AS TABLE {source}");
        assert_mentions(&lake.fails(&statement), &["is no table", "'scan.assignment' = 'manual'"]);
    }
    assert_mentions(
        &lake.fails(&format!("CREATE TABLE t WITH ('scan.assignment' = 'all') AS TABLE {source}")),
        &["group"],
    );
    assert_eq!(lake.rows("SHOW TABLES"), json!([]));

    let mut live = lake.start(&shared(&topic, "50ms", "'properties.group.instance.id' = 'one'"));
    assert_eq!(live.exit_code(), Some(1));
    assert_mentions(&live.log(), &["group.instance.id", "remove the option"]);
    let mut live = lake.start(&shared(&topic, "50ms", "").replace("6000", "1000"));
    assert_eq!(live.exit_code(), Some(1));
    assert_mentions(&live.log(), &["cannot join the consumer group", "group.min.session.timeout.ms"]);
}
