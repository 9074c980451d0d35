//! What it runs, through restarts, reloads and the doings of other processes.

use std::{thread::sleep, time::Duration};

use serde_json::json;

use crate::support::*;

const TOTAL: &str =
    "CREATE DYNAMIC TABLE IF NOT EXISTS total WITH (freshness = 'upstream') AS SELECT count(*) AS n FROM t;";
const TIMED: &str =
    "CREATE DYNAMIC TABLE IF NOT EXISTS timed WITH (freshness = '200ms') AS SELECT count(*) AS n FROM t;";

fn with_events() -> Project {
    let project = Project::new();
    project.write(EVENTS, numbered(0..3));
    project
}

#[test]
fn it_resumes_pipelines_schedules_and_whole_databases() {
    let project = with_events();
    let mirror = "CREATE DATABASE copy WITH ('checkpoint.interval' = '50ms') AS DATABASE src.app";
    project.run(&format!("{} {TOTAL} {TIMED} {mirror}", sync("")));
    project.run("INSERT INTO t VALUES (100)");
    let daemon = project.serve();
    daemon.comes_to("SELECT n FROM total", json!([[4]]));
    project.append(EVENTS, numbered(3..5));
    project.write("src/app/later/a.json", numbered(0..2));
    daemon.comes_to("SELECT * FROM total, timed", json!([[6, 6]]));
    daemon.counts("copy.events", 5);
    daemon.counts("copy.later", 2);
    daemon.rows("DROP DATABASE copy CASCADE");
    assert_eq!(daemon.rows("SELECT name FROM system.pipelines"), json!([["t"]]));
    assert!(!daemon.live.log().contains("error"), "{}", daemon.live.log());
    daemon.live.stop();
}

#[test]
fn a_mirror_keeps_its_edits_and_its_drops_and_retries_a_new_table() {
    let project = Project::new();
    ["s1/a", "s1/b", "s2/a", "s3/a"]
        .iter()
        .for_each(|table| project.write(&format!("src/{table}/a.json"), numbered(0..1)));
    let mirror = |shards| {
        format!(
            "{CATALOG} CREATE DATABASE IF NOT EXISTS m WITH ('checkpoint.interval' = '50ms') AS DATABASE src.`{shards}`;"
        )
    };
    project.run(&(mirror("s[12]") + &mirror("s[123]") + "DROP TABLE m.b"));
    let daemon = project.serve();
    project.write("src/s1/c/a.parquet", "half written");
    eventually(|| daemon.list("pipelines")[1]["name"] == "m.c");
    project.write("src/s1/c/b.json", numbered(0..1));
    std::fs::remove_file(project.path("src/s1/c/a.parquet")).unwrap();
    daemon.counts("m.c", 1);
    project.append("src/s3/a/a.json", numbered(1..2));
    daemon.counts("m.a", 4);
    assert_eq!(daemon.rows("SHOW TABLES FROM m"), json!([["a"], ["c"]]));
}

#[test]
fn sigterm_commits_what_is_buffered_and_exits_well_beside_a_failed_pipeline() {
    let project = with_events();
    project.write("src/app/bad/a.json", "{\"id\":1}\nnot json\n");
    project.pipeline_file("a", &sync("").replace("50ms", "1h"));
    project.pipeline_file("b", "CREATE TABLE IF NOT EXISTS bad WITH ('errors.mode' = 'fail') AS TABLE src.app.bad");
    let daemon = project.serve();
    daemon.reaches("bad", "failed");
    eventually(|| daemon.list("pipelines")[1]["rows_read"] == 3);
    assert_eq!(project.count("t"), 0);
    assert_eq!(daemon.live.log().matches("bad: running").count(), 1, "a retry cannot help it");
    daemon.live.stop();
    assert_eq!(project.count("t"), 3);
}

#[test]
fn a_reload_applies_changes_and_leaves_the_rest_alone() {
    let project = with_events();
    project.pipeline_file("a", &sync(""));
    project.pipeline_file("b", "CREATE TABLE IF NOT EXISTS gone AS TABLE src.app.events");
    project.pipeline_file("c", "CREATE TABLE never (a INT); CREATE TABEL");
    let filtered = |least| {
        format!(
            "CREATE TABLE IF NOT EXISTS big WITH ('checkpoint.interval' = '50ms') AS SELECT id FROM src.app.events WHERE id >= {least}"
        )
    };
    project.pipeline_file("d", &filtered(2));
    let daemon = project.serve();
    assert_mentions(daemon.list("files")[2]["error"].as_str().unwrap(), &["c.sql:1:36"]);
    assert_mentions(&daemon.fails("SELECT * FROM never"), &["does not exist"]);
    daemon.counts("big", 1);

    std::fs::remove_file(project.path("files/b.sql")).unwrap();
    project.pipeline_file("c", "CREATE TABLE IF NOT EXISTS mended (a INT)");
    project.pipeline_file("d", &filtered(5));
    daemon.reload("d");
    daemon.live.says("registered pipelines `gone`");
    project.append(EVENTS, numbered(3..6));
    daemon.comes_to("SELECT id FROM big ORDER BY id", json!([[2], [5]]));
    daemon.counts("mended", 0);
    daemon.reaches("gone", "running");
    assert_eq!(daemon.live.log().matches("\nt: running").count(), 1);
    assert!(daemon.list("files").as_array().unwrap().iter().all(|file| file["error"].is_null()));
}

#[test]
fn a_changed_catalog_restarts_its_pipelines_on_a_reload() {
    let project = with_events();
    project.write("other/app/events/a.json", numbered(10..12));
    let file = sync("").replace("CATALOG IF NOT EXISTS", "OR REPLACE CATALOG");
    project.pipeline_file("a", &file);
    let daemon = project.serve();
    daemon.counts("t", 3);
    project.pipeline_file("a", &file.replace("'src'", "'../other'"));
    daemon.reload("a");
    daemon.counts("t", 5);
}

#[test]
fn a_file_with_a_one_time_change_is_refused_whole() {
    let project = with_events();
    project.run("CREATE TABLE kept (id BIGINT); INSERT INTO kept VALUES (1)");
    let changes = [
        "INSERT INTO kept VALUES (2)",
        "INSERT INTO kept SELECT * FROM kept",
        "INSERT OVERWRITE kept SELECT id FROM src.app.events",
        "SET 'execution.runtime-mode' = 'batch'; INSERT INTO kept SELECT id FROM src.app.events",
        "BEGIN STATEMENT SET; INSERT INTO kept VALUES (2); END",
        "UPDATE kept SET id = 2",
        "DELETE FROM kept",
        "TRUNCATE TABLE kept",
        "DROP TABLE kept",
        "ALTER TABLE kept DROP COLUMN IF EXISTS id",
    ];
    for (number, change) in changes.iter().enumerate() {
        project.pipeline_file(&number.to_string(), &format!("{CATALOG} CREATE TABLE never (a INT); {change};"));
    }
    let follows = "CREATE VIEW v AS SELECT id FROM src.app.events; CREATE TABLE fed (id BIGINT) WITH ('checkpoint.interval' = '50ms'); INSERT INTO fed SELECT * FROM v";
    project.pipeline_file("z", &format!("{CATALOG} {follows}"));
    let daemon = project.serve();
    assert_eq!(daemon.live.log().matches("is a one-time change").count(), changes.len(), "{}", daemon.live.log());
    assert_eq!(daemon.rows("SELECT * FROM kept"), json!([[1]]));
    daemon.fails("SELECT * FROM never");
    daemon.counts("fed", 3);
}

#[test]
fn a_suspension_outlasts_reloads_restarts_and_runs() {
    let project = with_events();
    project.pipeline_file("a", &sync("").replace("50ms", "1h"));
    let daemon = project.serve();
    eventually(|| daemon.list("pipelines")[0]["rows_read"] == 3);
    assert_eq!(daemon.rows("ALTER PIPELINE t SUSPEND; SELECT count(*) FROM t"), json!([[3]]));
    project.append(EVENTS, numbered(3..5));
    project.pipeline_file("a", &sync(""));
    daemon.reload("a");
    daemon.live.stop();
    assert_mentions(&project.run(&sync("")), &["stays suspended"]);

    let daemon = project.serve();
    assert_mentions(&daemon.fails("WAIT FOR PIPELINE t"), &["is suspended"]);
    assert_eq!(daemon.rows("SELECT state, rows_in FROM system.pipelines"), json!([["suspended", 3]]));
    assert_eq!(daemon.rows("ALTER PIPELINE t RESUME; WAIT FOR PIPELINE t; SELECT count(*) FROM t"), json!([[5]]));
    assert_eq!(daemon.rows("DROP PIPELINE t; SHOW PIPELINES"), json!([]));
}

#[test]
fn it_sees_what_other_processes_do() {
    let project = with_events();
    let daemon = project.serve();
    project.run(&format!("{} {TIMED}", sync("")));
    project.append(EVENTS, numbered(3..4));
    project.run("WAIT FOR PIPELINE t");
    daemon.comes_to("SELECT n FROM timed", json!([[4]]));

    project.run("ALTER PIPELINE t SUSPEND");
    assert_eq!(daemon.live.log().matches("committed in").count(), 1, "it has stopped by the time that this returns");
    project.run("ALTER PIPELINE t RESUME");
    project.append(EVENTS, numbered(4..5));
    daemon.counts("t", 5);

    project.run("CREATE TABLE IF NOT EXISTS t WITH ('checkpoint.interval' = '50ms') AS SELECT id + 100 AS id FROM src.app.events");
    eventually(|| daemon.live.log().matches("t: running").count() == 3);
    project.append(EVENTS, numbered(5..6));
    daemon.comes_to("SELECT max(id) FROM t", json!([[105]]));

    project.run("DROP DYNAMIC TABLE timed; DROP TABLE t");
    assert_eq!((daemon.list("pipelines"), daemon.rows("SHOW TABLES")), (json!([]), json!([])));
    assert!(!daemon.live.log().contains("error"), "{}", daemon.live.log());
}

#[test]
fn it_takes_over_from_a_killed_run_and_a_run_heeds_a_drop() {
    let project = with_events();
    let mut run = project.start(&sync(""));
    eventually(|| project.count("t") == 3);
    project.run("DROP TABLE t");
    assert_eq!(run.exit_code(), Some(0), "{}", run.log());

    let run = project.start(&sync(""));
    run.says("t: running");
    let daemon = project.serve();
    assert!(!daemon.live.log().contains("t: running"));
    drop(run);
    project.append(EVENTS, numbered(3..5));
    daemon.counts("t", 5);
}

#[test]
fn a_statement_that_waits_for_its_source_is_kept_and_holds_up_no_one() {
    let project = Project::new();
    project.write(EVENTS, "");
    let daemon = project.serve();
    let (_, answer) = daemon.post(json!({"sql": sync("")}));
    assert_eq!(answer["rows"], json!([]));
    daemon.reaches("t", "waiting");
    assert_mentions(&daemon.fails("SELECT * FROM t"), &["waits for its source"]);
    assert_mentions(&daemon.fails("CREATE TABLE t (a INT)"), &["is to create `t`"]);
    drop(daemon);

    project.pipeline_file("a", &format!("{} {TOTAL}", sync("")));
    project.pipeline_file("b", "CREATE VIEW IF NOT EXISTS v AS SELECT n FROM total");
    project.pipeline_file("c", "CREATE TABLE IF NOT EXISTS free (a INT)");
    let daemon = project.serve();
    daemon.counts("free", 0);
    project.append(EVENTS, numbered(0..2));
    daemon.comes_to("SELECT n FROM v", json!([[2]]));
}

#[test]
fn a_pipeline_starts_again_once_its_source_is_back() {
    let project = with_events();
    project.run(&sync(""));
    project.rename("src", "away");
    let daemon = project.serve();
    daemon.reaches("t", "failed");
    project.rename("away", "src");
    daemon.reaches("t", "running");
    project.append(EVENTS, numbered(3..4));
    daemon.counts("t", 4);

    project.rename("src", "away");
    eventually(|| daemon.live.log().matches("error: pipeline `t`").count() == 3);
    project.rename("away", "src");
    project.append(EVENTS, numbered(4..5));
    daemon.counts("t", 5);
}

#[test]
fn a_failed_pipeline_goes_on_after_it_is_mended_from_anywhere() {
    let project = with_events();
    project.pipeline_file("a", &sync("'errors.mode' = 'fail'"));
    let daemon = project.serve();
    project.append(EVENTS, format!("oops\n{}", numbered(3..4)));
    daemon.reaches("t", "failed");
    let error = daemon.list("pipelines")[0]["error"].as_str().unwrap().to_owned();
    project
        .run(&format!("ALTER PIPELINE t SKIP '{}'", error.split("SKIP '").nth(1).unwrap().split('\'').next().unwrap()));
    daemon.counts("t", 4);
}

#[test]
fn what_rests_wakes_for_every_kind_of_change() {
    let project = with_events();
    let follower = "CREATE TABLE IF NOT EXISTS follower WITH ('checkpoint.interval' = '50ms') AS TABLE t;";
    project.pipeline_file("a", &format!("{} {follower} {TIMED}", sync("").replace("app.events", "`a.*`.`e.*`")));
    let daemon = project.serve();
    let runs = || daemon.rows("SELECT count(*) FROM system.refresh_history");
    for (count, file) in
        (4..).zip([EVENTS, "src/app/events/deep/b.json", "src/app/else/a.json", "src/another/e/a.json"])
    {
        // The schedule has stopped running once all is at rest.
        eventually(|| (runs(), sleep(Duration::from_secs(1))).0 == runs());
        project.append(file, numbered(0..1));
        daemon.comes_to("SELECT count(*), max(n) FROM follower, timed", json!([[count, count]]));
    }
    eventually(|| (runs(), sleep(Duration::from_secs(1))).0 == runs());
    let checked = || daemon.list("dynamic-tables")[0]["last_refresh"].clone();
    let before = checked();
    eventually(|| checked() != before);
}

#[test]
fn it_tells_systemd_when_it_is_ready() {
    let project = Project::new();
    let socket = std::os::unix::net::UnixDatagram::bind(project.path("notify")).unwrap();
    let _daemon = project.serve_by(project.serve_command(&[]).env("NOTIFY_SOCKET", project.path("notify")));
    let mut news = [0; 7];
    socket.recv(&mut news).unwrap();
    assert_eq!(&news, b"READY=1");
}

#[test]
fn a_table_that_it_remembers_may_be_changed_or_replaced_by_others() {
    let project = Project::new();
    project
        .run("CREATE TABLE t (id INT); INSERT INTO t VALUES (1); CREATE DYNAMIC TABLE d AS SELECT sum(id) AS n FROM t");
    let daemon = project.serve();
    let refreshed =
        || (daemon.rows("REFRESH DYNAMIC TABLE d")[0][2].clone(), daemon.rows("SELECT n FROM d")[0][0].clone());
    assert_eq!(refreshed(), (json!("full"), json!(1)));
    for count in 2..10 {
        project.run("INSERT INTO t VALUES (2)");
        assert_eq!(daemon.rows("SELECT count(*) FROM t"), json!([[count]]));
    }
    project.run("DELETE FROM t WHERE id = 1");
    assert_eq!(refreshed(), (json!("incremental"), json!(16)));
    project.run(&format!("DROP TABLE t; CREATE TABLE t (id INT); {}", "INSERT INTO t VALUES (5);".repeat(14)));
    assert_eq!(refreshed(), (json!("full"), json!(70)));
}
