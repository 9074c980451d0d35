//! Several daemons with the same file, of which one does the work.

use std::{thread::sleep, time::Duration};

use serde_json::{Value, json};

use super::harness::{Daemon, hold_up};
use crate::{lakes::lake::Lake, support::*};

const SOURCE: &str = "src.app.events /*+ OPTIONS(format = 'debezium-json') */";

fn keyed(interval: &str) -> String {
    format!(
        "{CATALOG} CREATE TABLE IF NOT EXISTS t {KEY} WITH (@, 'checkpoint.interval' = '{interval}') AS TABLE {SOURCE};"
    )
}

/// Sets `v` in the rows 0 to 2.
fn set(project: &Project, v: u64) {
    let row = |id: u64, v: u64| if v == 0 { Value::Null } else { json!({"id": id, "v": v}) };
    project.append(EVENTS, (0..3).map(|id| change(row(id, v - 1), row(id, v))).collect::<String>());
}

fn state(daemon: &Daemon) -> Value {
    daemon.rows("SELECT state FROM system.pipelines")[0][0].clone()
}

fn stands_by(daemon: &Daemon) {
    eventually(|| state(daemon) == "standby");
}

/// The first daemon has changes in hand when it is paused, which it would commit long after.
fn a_keyed_pipeline_passes_on(lake: &Lake, warehouses: [&str; 2]) {
    let totals = format!("SELECT count(*), sum(v) FROM lake.`{}`.t", lake.database);
    set(lake, 1);
    lake.deploy(&keyed("3s"));
    let first = lake.serve_on(warehouses[0]);
    first.comes_to(&totals, json!([[3, 3]]));
    let second = lake.serve_on(warehouses[1]);
    stands_by(&second);
    // Longer than a silence that would count.
    sleep(Duration::from_secs(13));
    assert_eq!([&first, &second].map(state), ["running", "standby"]);
    assert_eq!(second.metric("pipeline_rows_read_total"), 0);
    assert!(second.get("/metrics").contains(r#"state="standby"} 1"#));

    set(lake, 2);
    eventually(|| first.metric("pipeline_rows_read_total") == 6);
    first.pause(&lake.path(warehouses[0]));
    second.live.says("t: running");
    first.live.signal("CONT");
    first.live.says("another daemon has taken over");
    stands_by(&first);
    second.comes_to(&totals, json!([[3, 6]]));
    set(lake, 3);
    second.comes_to(&totals, json!([[3, 9]]));
    assert_eq!(first.metric("pipeline_rows_read_total"), 0);

    drop(second);
    set(lake, 4);
    first.comes_to(&totals, json!([[3, 12]]));
    assert_eq!(first.rows("SELECT state, rows_in FROM system.pipelines"), json!([["running", 12]]));
    first.live.stop();
}

#[test]
fn a_keyed_pipeline_passes_from_a_paused_and_a_killed_daemon_in_one_warehouse() {
    a_keyed_pipeline_passes_on(&Lake::new("delta"), ["warehouse"; 2]);
}

#[test]
#[ignore = "needs S3, Iceberg and Python readers; run scripts/test"]
fn a_keyed_pipeline_passes_between_warehouses_in_every_format() {
    std::thread::scope(|scope| {
        for kind in ["delta_on_s3", "iceberg", "hudi_on_s3"] {
            scope.spawn(move || {
                let lake = Lake::new(kind);
                a_keyed_pipeline_passes_on(&lake, ["a", "b"]);
                assert_eq!(lake.read("t"), json!([{"id": 0, "v": 4}, {"id": 1, "v": 4}, {"id": 2, "v": 4}]));
            });
        }
    });
}

#[test]
fn a_paused_daemon_that_wakes_before_its_successor_has_committed_commits_nothing() {
    let lake = Lake::new("delta");
    set(&lake, 1);
    lake.deploy(&keyed("1h"));
    let mut first = lake.serve_on("a");
    eventually(|| first.metric("pipeline_rows_read_total") == 3);
    let second = lake.serve_on("b");
    stands_by(&second);
    assert_eq!(lake.rows_in("b", "SELECT state FROM system.pipelines"), json!([["standby"]]));
    first.live.signal("STOP");
    second.live.says("t: running");
    // Being told to stop is what makes it commit all that it holds.
    first.live.signal("TERM");
    first.live.signal("CONT");
    assert_eq!(first.live.exit_code(), Some(0));
    assert_eq!(second.rows("SELECT count(*) FROM lake.default.t"), json!([[0]]));
    eventually(|| second.metric("pipeline_rows_read_total") == 3);
    second.live.stop();
    assert_eq!(lake.rows("SELECT count(*) FROM t"), json!([[3]]));
}

fn stateful() -> String {
    format!(
        "{CATALOG} CREATE TABLE IF NOT EXISTS t WITH ('checkpoint.interval' = '50ms')
         AS SELECT id % 2 AS odd, count(*) AS n FROM src.app.events GROUP BY 1;"
    )
}

#[test]
fn a_stateful_pipeline_passes_on_with_its_state() {
    let (project, result) = (Project::new(), "SELECT n FROM t ORDER BY odd");
    project.append(EVENTS, numbered(0..4));
    project.pipeline_file("a", &stateful());
    let first = project.serve();
    first.comes_to(result, json!([[2], [2]]));
    let second = project.serve();
    stands_by(&second);

    first.pause(&project.path("warehouse"));
    project.append(EVENTS, numbered(4..7));
    second.comes_to(result, json!([[4], [3]]));
    assert_eq!(second.metric("pipeline_rows_read_total"), 3);
    first.live.signal("CONT");
    stands_by(&first);

    drop(second);
    project.append(EVENTS, numbered(7..8));
    first.comes_to(result, json!([[4], [4]]));
    assert_eq!(first.metric("pipeline_rows_read_total"), 1);
}

#[test]
fn a_standby_that_lacks_the_state_says_so_and_leaves_the_result() {
    let (lake, result) = (Lake::new("delta"), "SELECT n FROM lake.default.t ORDER BY odd");
    lake.append(EVENTS, numbered(0..4));
    lake.deploy(&stateful());
    let first = lake.serve_on("a");
    first.comes_to(result, json!([[2], [2]]));
    let second = lake.serve_on("b");
    stands_by(&second);
    drop(first);
    lake.append(EVENTS, numbered(4..5));
    eventually(|| state(&second) == "failed");
    assert_mentions(&second.live.log(), &["internal table", "RESNAPSHOT"]);
    assert_eq!(second.rows(result), json!([[2], [2]]));
    second.rows("ALTER PIPELINE t RESNAPSHOT");
    second.comes_to(result, json!([[3], [2]]));
}

#[test]
fn a_schedule_passes_from_a_daemon_that_is_paused_in_a_refresh_and_from_a_killed_one() {
    let (lake, total) = (Lake::new("delta"), "SELECT n FROM lake.default.d");
    lake.run("CREATE TABLE t (id INT); INSERT INTO t VALUES (1)");
    lake.deploy("CREATE DYNAMIC TABLE IF NOT EXISTS d WITH (freshness = '200ms') AS SELECT sum(id) AS n FROM t;");
    let first = lake.serve_on("a");
    first.comes_to(total, json!([[1]]));
    let second = lake.serve_on("b");
    second.live.says("standing by");
    let runs = |daemon: &Daemon| daemon.rows("SELECT count(*) FROM system.refresh_history WHERE rows_inserted > 0");

    // With the table's turn taken, its refresh gets as far as the commit, and keeps its locks.
    let (folder, files) =
        (lake.path("lake/default/d"), || std::fs::read_dir(lake.path("lake/default/d")).unwrap().count());
    let (turn, before) = (hold_up(&folder), files());
    lake.run("INSERT INTO t VALUES (2)");
    eventually(|| files() > before);
    assert_eq!(runs(&second), json!([[0]]));
    first.live.signal("STOP");
    drop(turn);
    second.comes_to(total, json!([[3]]));
    first.live.signal("CONT");
    first.live.says("standing by");
    lake.run("INSERT INTO t VALUES (3)");
    eventually(|| runs(&second) == json!([[2]]));
    assert_eq!((runs(&first), first.rows(total)), (json!([[1]]), json!([[6]])));

    drop(second);
    lake.run("INSERT INTO t VALUES (4)");
    first.comes_to(total, json!([[10]]));
    assert_eq!(first.rows("VERIFY TABLE lake.default.d"), json!([["ok", 0, 0]]));
}

#[test]
fn what_a_client_creates_has_a_standby_that_takes_requests_too() {
    let project = Project::new();
    project.append(EVENTS, numbered(0..3));
    let [first, second] = [project.serve(), project.serve()];
    first.rows(&sync(""));
    first.counts("t", 3);
    eventually(|| [&first, &second].map(state).contains(&json!("standby")));
    let (active, standby) = if state(&first) == "standby" { (second, first) } else { (first, second) };

    standby.rows("DELETE FROM t; ALTER PIPELINE t RESNAPSHOT");
    standby.counts("t", 3);
    stands_by(&active);
    assert_eq!(active.rows("ALTER PIPELINE t SUSPEND; SELECT state FROM system.pipelines"), json!([["suspended"]]));
    active.rows("ALTER PIPELINE t RESUME");
    standby.live.stop();
    project.append(EVENTS, numbered(3..4));
    active.counts("t", 4);
}

#[test]
fn a_hudi_table_on_a_disk_passes_on_only_once_its_paused_writer_is_gone() {
    let (lake, total) = (Lake::new("hudi"), "SELECT sum(v) FROM lake.default.t");
    set(&lake, 1);
    lake.deploy(&keyed("50ms"));
    let first = lake.serve_on("a");
    first.comes_to(total, json!([[3]]));
    let second = lake.serve_on("b");
    first.live.signal("STOP");
    set(&lake, 2);
    second.live.says("cannot take over: the Hudi table");
    assert_eq!(state(&second), "standby");
    drop(first);
    second.comes_to(total, json!([[6]]));
}
