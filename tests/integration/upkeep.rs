//! Tables that look after themselves, beside their writers and readers.

use std::{fs, time::Duration};

use freshet::{Config, Engine, Script};
use serde_json::{Value, json};

use crate::support::*;

fn set(id: u64, v: u64) -> String {
    change(Value::Null, json!({"id": id, "v": v}))
}

fn eager(options: &str) -> String {
    mirror(KEY, options)
        .replace("50ms", "1ms")
        .replace("'debezium-json'", "'debezium-json', source.monitor-interval = 1ms")
}

fn version(project: &Project) -> u64 {
    project.table_files("_delta_log", ".json").iter().filter_map(|name| name[..20].parse().ok()).max().unwrap_or(0)
}

/// Updates rows one by one until the table has that version, and returns the number of updates.
fn trickle_until(project: &Project, last: u64) -> u64 {
    let mut turn = 0;
    while version(project) < last {
        turn += 1;
        project.append(EVENTS, set(turn % 500, turn));
        std::thread::sleep(Duration::from_millis(5));
    }
    turn
}

#[test]
fn files_and_log_stay_few_under_small_commits() {
    let (project, script) = (Project::new(), eager("history.grace = 0s"));
    project.append(EVENTS, (0..1000).map(|id| set(id, 0)).collect::<String>());
    let live = project.start(&script);
    let turns = trickle_until(&project, 320);
    live.stop();
    project.append(EVENTS, set(999, 0));
    project.run(&script);
    assert_eq!(project.rows("SELECT count(*) a, count(DISTINCT id) b, max(v) c FROM t"), json!([[1000, 1000, turns]]));
    let counts = [("", ".parquet"), ("", ".bin"), ("_delta_log", ""), ("_progress", "")]
        .map(|(folder, end)| project.table_files(folder, end).len());
    assert!(counts[0] < 25 && counts[1] < 25 && counts[2] < 110 && counts[3] < 5, "{counts:?}");
}

#[test]
fn a_stopped_follower_keeps_its_history_until_the_retention_ends() {
    let (project, follow) = (Project::new(), "CREATE TABLE IF NOT EXISTS copy AS TABLE t;");
    let (script, both) = (mirror(KEY, ""), "SELECT * FROM copy EXCEPT SELECT * FROM t");
    project.append(EVENTS, set(1, 1) + &set(2, 2));
    project.run(&format!("{script} {follow}"));
    project.append(EVENTS, set(1, 10) + &set(3, 3));
    project.run(&format!("{script} DELETE FROM t WHERE id = 2; OPTIMIZE t; VACUUM t; {follow}"));
    assert_eq!((project.rows(both), project.count("copy")), (json!([]), 2));
    project.run("VACUUM t");
    assert_eq!(project.table_files("", ".parquet").len(), 1);

    project.append(EVENTS, set(1, 11));
    project.run(&format!("{} OPTIMIZE t; VACUUM t", mirror(KEY, "history.retention = 0s")));
    assert_mentions(&project.fails(follow), &["no longer has the history", "RESNAPSHOT"]);
    project.run("ALTER PIPELINE copy RESNAPSHOT; DROP PIPELINE copy");
    assert_eq!((project.rows(both), project.count("copy"), project.table_files("_pins", "").len()), (json!([]), 2, 0));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_query_keeps_its_files_while_it_runs() {
    let project = Project::new();
    project.run("CREATE TABLE t (id INT); INSERT INTO t VALUES (1); INSERT INTO t VALUES (2)");
    let (script, mut session) = (
        Script::new("query", "SELECT sum(id) FROM t"),
        Engine::open(Config::new(project.path("warehouse"))).unwrap().session(),
    );
    let mut rows = session.execute(&script).next().await.unwrap().unwrap();
    project.run("TRUNCATE TABLE t; VACUUM t");
    assert_eq!(rows.next().await.unwrap(), Some(vec![vec![Some("3".into())]]));
    drop(rows);
    eventually(|| project.run("VACUUM t").contains("2 old files"));
}

#[test]
fn a_file_that_no_commit_names_goes_only_once_it_is_old() {
    let project = Project::new();
    project.run("CREATE TABLE t (id INT); INSERT INTO t VALUES (1)");
    for name in ["part-1700000000000000-old.parquet", "notes.parquet"] {
        project.write(&format!("warehouse/default/t/{name}"), "");
    }
    for name in project.table_files("", ".parquet") {
        fs::File::open(project.path("warehouse/default/t").join(name))
            .unwrap()
            .set_modified(std::time::UNIX_EPOCH)
            .unwrap();
    }
    project.write("warehouse/default/t/part-1700000000000000-new.parquet", "");
    assert_mentions(&project.run("VACUUM t"), &["1 old file removed"]);
    assert_eq!((project.table_files("", "old.parquet").len(), project.ids()), (0, json!([1])));
}

#[test]
fn statements_get_their_turn_beside_a_busy_mirror() {
    let project = Project::new();
    project.append(EVENTS, (0..1000).map(|id| set(id, 0)).collect::<String>());
    let live = project.start(&eager(""));
    eventually(|| project.count("t") == 1000);
    let statements = "UPDATE t SET v = v - 1 WHERE id >= 900; DELETE FROM t WHERE id >= 950; INSERT INTO t VALUES (949, 7); \
                      OPTIMIZE t; ALTER TABLE t ADD COLUMN a INT; ALTER TABLE t RENAME COLUMN a TO b; VACUUM t";
    let turns = std::thread::scope(|scope| {
        let (running, mut turn) = (scope.spawn(|| project.run(statements)), 0);
        while !running.is_finished() {
            turn += 1;
            project.append(EVENTS, set(turn % 500, turn));
            std::thread::sleep(Duration::from_millis(2));
        }
        turn
    });
    live.stop();
    project.run(&eager(""));
    let sums = "SELECT count(*) a, max(v) FILTER (WHERE id < 500) b, sum(v) FILTER (WHERE id >= 900) c FROM t";
    assert_eq!(project.rows(sums), json!([[950, turns, 7 - 49]]));
}

#[test]
fn an_index_on_disk_is_taken_over_and_survives_damage() {
    const KEYS: u64 = 150_000;
    let project = Project::new();
    let script = sync("").replace("t WITH", &format!("t {KEY} WITH")).replace("50ms", "1 hour");
    let run = |step: usize, v: u64| {
        project.append(
            EVENTS,
            (0..KEYS).step_by(step).map(|id| format!("{{\"id\":{id},\"v\":{v}}}\n")).collect::<String>(),
        );
        let outcome = project.call(&["sql", "--memory-limit", "128MiB", "-e", &script]);
        assert_eq!(outcome.code, Some(0), "{}", outcome.err);
        let counts = project.rows(&format!("SELECT count(*) a, count(*) FILTER (WHERE v = {v}) b FROM t"));
        assert_eq!(counts, json!([[KEYS, KEYS / step as u64]]));
        outcome.err
    };
    // More changes than the memory holds, so that later ones replace rows that are only staged.
    project.append(EVENTS, numbered(0..KEYS as usize / 2));
    run(1, 1);
    let runs = project.table_files("_index", ".keys");
    run(1000, 2);
    assert!(!runs.is_empty() && runs == project.table_files("_index", ".keys"), "{runs:?}");
    for name in runs {
        let path = project.path("warehouse/default/t/_index").join(name);
        let mut bytes = fs::read(&path).unwrap();
        bytes[..100_000].fill(0);
        fs::write(path, bytes).unwrap();
    }
    assert_mentions(&run(500, 3), &["index is damaged"]);
    fs::remove_dir_all(project.path("warehouse/default/t/_index")).unwrap();
    run(250, 4);
    assert_eq!(project.column("SELECT id FROM t WHERE v = 1 ORDER BY id DESC LIMIT 2"), json!([KEYS - 1, KEYS - 2]));
}

#[test]
fn a_filter_leaves_files_unread_that_cannot_match() {
    let project = Project::new();
    project.run("CREATE TABLE t (id INT, name STRING, at TIMESTAMP, p INT) PARTITIONED BY (p); INSERT INTO t VALUES (1, 'a', '2025-01-01', NULL)");
    let partition = "p=__HIVE_DEFAULT_PARTITION__";
    project.run("INSERT INTO t VALUES (5, 'm', '2025-03-09 10:00:00.000001', 2), (9, NULL, NULL, 2)");
    fs::remove_dir_all(project.path("warehouse/default/t").join(partition)).unwrap();
    for filter in [
        "id > 1 AND id < 9",
        "name = 'm'",
        "at > '2025-03-09 10:00:00'",
        "p = 2 AND id % 5 = 0",
        "p IS NOT NULL AND name IS NOT NULL",
    ] {
        assert_eq!(project.column(&format!("SELECT id FROM t WHERE {filter}")), json!([5]), "{filter}");
    }
    assert_eq!(project.column("SELECT id FROM t WHERE name IS NULL"), json!([9]));
    assert_mentions(&project.fails("SELECT id FROM t WHERE p IS NULL"), &["is missing"]);
}

#[test]
fn a_follower_that_a_rival_has_overtaken_goes_on_past_a_vacuum() {
    let (project, follow) =
        (Project::new(), "CREATE TABLE IF NOT EXISTS copy WITH (checkpoint.interval = 50ms) AS TABLE t;");
    project.run("CREATE TABLE t (id INT); INSERT INTO t VALUES (1)");
    let sleeper = project.start(follow);
    eventually(|| project.count("copy") == 1);
    sleeper.signal("STOP");
    project.run(&format!("INSERT INTO t VALUES (2); OPTIMIZE t; {follow} VACUUM t; INSERT INTO t VALUES (3)"));
    sleeper.signal("CONT");
    eventually(|| project.count("copy") == 3);
    sleeper.stop();
}

#[test]
fn unchanged_values_are_kept_beside_a_busy_writer_of_other_keys() {
    let project = Project::new();
    let rows = |text: &str| {
        (0..5000).map(|id| change(Value::Null, json!({"id": id, "v": 0, "text": text}))).collect::<String>()
    };
    project.append(EVENTS, rows("long"));
    project.run(&mirror(KEY, ""));
    project.append(EVENTS, rows("__debezium_unavailable_value"));
    project.append("src/app/other/a.json", set(5000, 0));
    let _other = project.start(&eager("pipeline.name = other").replace("app.events", "app.other"));
    std::thread::scope(|scope| {
        let running = scope.spawn(|| project.run(&mirror(KEY, "")));
        eventually(|| {
            project.append("src/app/other/a.json", set(5000, 1));
            running.is_finished()
        });
    });
    assert_eq!(project.column("SELECT count(*) FROM t WHERE text = 'long'"), json!([5000]));
}
