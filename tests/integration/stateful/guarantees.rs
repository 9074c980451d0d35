//! The result stays that of the query through kills, rivals and failures.

use serde_json::json;

use super::{add, internal_files, keep};
use crate::support::*;

const JOINED: &str = "SELECT b.v AS team, count(*) AS n, sum(a.v) AS total, max(a.v) AS most
    FROM src.app.a a LEFT JOIN src.app.b b ON a.k = b.k GROUP BY b.v";

#[test]
fn kills_of_two_rival_processes_lose_and_repeat_nothing() {
    let project = Project::new();
    for (turn, pause) in (0..).zip(pauses(1500).take(12)) {
        add(&project, "a", &(0..300).map(|row| (row % 24, turn * 300 + row)).collect::<Vec<_>>());
        add(&project, "b", &[(turn, turn % 5)]);
        let _rivals = [project.start(&keep(JOINED)), project.start(&keep(JOINED))];
        std::thread::sleep(pause);
    }
    assert!(!project.run(&keep(JOINED)).contains("recomputed"));
    assert_eq!(project.rows("SELECT * FROM t ORDER BY team"), project.rows(&format!("{JOINED} ORDER BY team")));
    assert_eq!(project.rows("SELECT rows_in FROM system.pipelines"), json!([[3612]]));
}

#[test]
fn a_live_run_follows_files_and_a_table_and_feeds_a_dynamic_table() {
    let project = Project::new();
    add(&project, "a", &[(1, 5)]);
    project.run("CREATE TABLE names (k BIGINT, name STRING)");
    let query = "SELECT name, sum(v) AS total FROM src.app.a JOIN names USING (k) GROUP BY name";
    let live = project.start(&(keep(query) + "CREATE DYNAMIC TABLE d WITH (freshness = upstream) AS SELECT * FROM t"));
    live.says("t: running");
    add(&project, "a", &[(1, 2), (2, 9)]);
    let rows = project.rows("INSERT INTO names VALUES (1, 'one'); WAIT FOR PIPELINE t; SELECT * FROM t");
    assert_eq!(rows, json!([["one", 7]]));
    assert_eq!(project.rows("UPDATE names SET k = 2; WAIT FOR PIPELINE t; SELECT * FROM t"), json!([["one", 9]]));
    eventually(|| project.count("d") == 1 && project.rows("SELECT * FROM d") == json!([["one", 9]]));
    assert_eq!(project.rows("SELECT source_table FROM system.pipeline_sources"), json!([["app.a"]]));
    live.stop();
}

#[test]
fn rows_that_are_compacted_and_copied_between_checkpoints_count_once() {
    let (project, script) = (Project::new(), keep("SELECT k, count(*) AS n FROM src.app.a GROUP BY k"));
    // Each file widens one more column, for which the internal table commits and is then copied.
    for file in 0..=30 {
        let column = |number| format!(",\"c{number}\":{}", if number < file { "0.5" } else { "1" });
        project.append(
            &format!("src/app/a/{file:02}.json"),
            format!("{{\"k\":1{}}}\n", (0..30).map(column).collect::<String>()),
        );
        if file % 30 == 0 {
            project.run(&script);
        }
    }
    assert_eq!(project.column("SELECT n FROM t"), json!([31]));
}

#[test]
fn a_failing_expression_is_named_and_nothing_of_its_checkpoint_is_written() {
    let (project, query) = (Project::new(), "SELECT k, sum(100 / v) AS share FROM src.app.a GROUP BY k");
    add(&project, "a", &[(1, 10)]);
    project.run(&keep(query));
    add(&project, "a", &[(2, 50), (1, 0)]);
    for _ in 0..2 {
        assert_mentions(&project.fails(&keep(query)), &["`100 / v` fails", "by zero", "NULLIF"]);
        assert_eq!(project.rows("SELECT * FROM t"), json!([[1, 10]]));
    }
    assert_eq!(project.rows("SELECT state FROM system.pipelines"), json!([["failed"]]));
    project.run(&keep(&query.replace("/ v", "/ NULLIF(v, 0)")));
    assert_eq!(project.rows("SELECT * FROM t ORDER BY k"), json!([[1, 10], [2, 2]]));
}

#[test]
fn a_failing_expression_of_a_stateless_query_rejects_just_its_record() {
    let project = Project::new();
    add(&project, "a", &[(1, 10), (2, 0), (3, 50)]);
    project.run(&keep("SELECT k, 100 / v AS share FROM src.app.a"));
    assert_eq!(project.rows("SELECT * FROM t ORDER BY k"), json!([[1, 10], [3, 2]]));
    assert_eq!(project.column("SELECT payload FROM t__rejected"), json!([r#"{"k":2,"v":0}"#]));
}

#[test]
fn it_resumes_without_the_catalog_and_at_another_path_and_notices_lost_inputs() {
    let (project, sums) = (Project::new(), keep("SELECT k, sum(v) AS total FROM src.app.a GROUP BY k"));
    add(&project, "a", &[(1, 1)]);
    project.run(&sums);
    std::fs::remove_dir_all(project.path("warehouse/_freshet")).unwrap();
    project.rename("warehouse", "moved");
    add(&project, "a", &[(1, 2)]);
    let moved = project.call(&["sql", "--warehouse", "moved", "-e", &sums]);
    assert!(moved.code == Some(0) && !moved.err.contains("warning"), "{}", moved.err);
    project.rename("moved", "warehouse");
    assert_eq!(project.rows("SELECT * FROM t"), json!([[1, 3]]));

    let state = internal_files(&project).into_iter().filter(|path| path.parent().unwrap().ends_with("state"));
    state.for_each(|path| std::fs::remove_file(path).unwrap());
    add(&project, "a", &[(1, 4)]);
    assert_mentions(&project.run(&sums), &["recomputed"]);
    assert_eq!(project.rows("SELECT * FROM t"), json!([[1, 7]]));

    std::fs::remove_dir_all(project.path("warehouse/.internal")).unwrap();
    assert_mentions(&project.fails(&sums), &["internal table", "is gone", "RESNAPSHOT"]);
    assert_eq!(project.rows("ALTER PIPELINE t RESNAPSHOT; SELECT * FROM t"), json!([[1, 7]]));
}

#[test]
fn a_lookup_waits_for_the_pipeline_of_its_table_and_follows_its_commits() {
    let project = Project::new();
    add(&project, "a", &[(1, 1)]);
    add(&project, "b", &[(1, 10)]);
    let dimension =
        "CREATE TABLE dim (PRIMARY KEY (k) NOT ENFORCED) WITH ('checkpoint.interval' = '2s') AS TABLE src.app.b;";
    let query =
        "SELECT a.v, d.v AS found FROM src.app.a a LEFT JOIN dim FOR SYSTEM_TIME AS OF PROCTIME() d ON a.k = d.k";
    let live = project.start(&format!("{CATALOG} {dimension} {}", keep(query)));
    eventually(|| project.count("t") == 1);
    for (turn, change) in (2..).zip([
        "UPDATE dim SET v = 20",
        "INSERT INTO dim VALUES (2, 0); OPTIMIZE dim",
        "DELETE FROM dim WHERE k = 1",
    ]) {
        project.run(change);
        add(&project, "a", &[(1, turn)]);
        project.run("WAIT FOR PIPELINE t");
    }
    live.stop();
    assert_eq!(project.rows("SELECT * FROM t ORDER BY v"), json!([[1, 10], [2, 20], [3, 20], [4, null]]));
}
