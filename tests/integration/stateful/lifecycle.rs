//! Edits, requests and drops.

use serde_json::json;

use super::{add, internal_files, keep};
use crate::support::*;

const SUMS: &str = "SELECT k, sum(v) AS total FROM src.app.a GROUP BY k";

#[test]
fn an_edit_is_recomputed_in_one_commit_from_what_was_read() {
    let project = Project::new();
    project.append("src/app/a/a.json", "{\"k\":1,\"v\":1,\"unread\":1}\n");
    project.run(&keep(SUMS));
    project.append("src/app/a/a.json", "{\"k\":1,\"v\":2,\"unread\":\"text\",\"late\":7}\n");
    assert!(!project.run(&keep(SUMS)).contains("warning"));
    assert_eq!(project.rows("SELECT * FROM t"), json!([[1, 3]]));
    project.write("src/app/a/b.json", "");
    std::fs::remove_file(project.path("src/app/a/a.json")).unwrap();

    let commits_with_files = || {
        let entries = project.table_files("_delta_log", ".json").into_iter();
        let texts = entries
            .map(|name| std::fs::read_to_string(project.path("warehouse/default/t/_delta_log").join(name)).unwrap());
        texts.filter(|text| text.contains("\"add\"") || text.contains("\"remove\"")).count()
    };
    let before = commits_with_files();
    let edited = keep("SELECT unread, max(late) AS late FROM src.app.a GROUP BY unread");
    assert_mentions(&project.run(&edited), &["its query has changed", "recomputed"]);
    assert_eq!(project.rows("SELECT * FROM t ORDER BY unread"), json!([["1", null], ["text", 7]]));
    assert_eq!(commits_with_files(), before + 1);

    let renamed = edited.replace("EXISTS src", "EXISTS files").replace("FROM src.", "FROM files.");
    assert_eq!(project.rows(&format!("{renamed} SELECT count(*) FROM t")), json!([[2]]));
}

#[test]
fn a_query_may_become_stateful_and_stateless_again() {
    let (project, plain) = (Project::new(), keep("SELECT k, v AS total FROM src.app.a"));
    add(&project, "a", &[(1, 1), (1, 2)]);
    project.run(&plain);
    assert_eq!(project.rows(&format!("{} SELECT * FROM t", keep(SUMS))), json!([[1, 3]]));
    assert_eq!(project.rows(&format!("{plain} SELECT * FROM t ORDER BY total")), json!([[1, 1], [1, 2]]));
    assert_mentions(&project.fails(&keep("TABLE src.app.a")), &["AS TABLE cannot go on"]);
}

#[test]
fn an_edit_takes_back_only_its_own_rows_of_a_table_that_had_others() {
    let project = Project::new();
    add(&project, "a", &[(1, 1), (1, 2)]);
    project.run(&format!(
        "{CATALOG} CREATE TABLE t (note STRING, k INT, total BIGINT); INSERT INTO t VALUES ('by hand', 1, 3)"
    ));
    project.run(&format!("INSERT INTO t (k, total) {SUMS}"));
    add(&project, "a", &[(1, 4), (2, 1)]);
    project.run(&format!("INSERT INTO t (k, total) {SUMS}"));
    assert_eq!(project.rows("SELECT * FROM t ORDER BY total"), json!([[null, 2, 1], ["by hand", 1, 3], [null, 1, 7]]));
    project.run(&format!("INSERT INTO t (k, total) {}", SUMS.replace("sum", "max")));
    assert_eq!(project.rows("SELECT * FROM t ORDER BY total"), json!([[null, 2, 1], ["by hand", 1, 3], [null, 1, 4]]));
    let again =
        "TRUNCATE TABLE t; ALTER PIPELINE t RESNAPSHOT; ALTER PIPELINE t RESNAPSHOT; SELECT * FROM t ORDER BY k";
    assert_eq!(project.rows(again), json!([[null, 1, 4], [null, 2, 1]]));
}

#[test]
fn rows_that_may_be_of_others_are_never_replaced() {
    let project = Project::new();
    add(&project, "a", &[(1, 1), (1, 2)]);
    project.run(&format!("{CATALOG} CREATE TABLE u (k INT, total BIGINT); INSERT INTO u SELECT k, v FROM src.app.a"));
    assert_mentions(&project.fails(&format!("INSERT INTO u {SUMS}")), &["which rows of the sink", "pipeline.name"]);
    assert_eq!(project.count("u"), 2);

    // The second pipeline comes while the first one runs.
    project.run("CREATE TABLE s (k INT, v INT); INSERT INTO s VALUES (1, 1)");
    let live = project.start(&keep("SELECT k, sum(v) AS total FROM s GROUP BY k"));
    eventually(|| project.count("t") == 1);
    project.run("INSERT INTO t /*+ OPTIONS('pipeline.name' = 'second') */ SELECT k, v FROM src.app.a");
    assert_mentions(&project.fails("ALTER PIPELINE t RESNAPSHOT"), &["which rows of the sink"]);
    project.run("INSERT INTO s VALUES (1, 4)");
    assert_eq!(project.column("WAIT FOR PIPELINE t; SELECT total FROM t ORDER BY 1"), json!([1, 2, 5]));
    // It must not see the table between the two, nor be halted while it tidies up.
    std::thread::sleep(std::time::Duration::from_secs(1));
    live.signal("STOP");
    project.run("ALTER TABLE s DROP COLUMN v; ALTER TABLE s ADD COLUMN v INT");
    live.signal("CONT");
    live.says("which rows of the sink");
    assert_eq!(project.count("t"), 3);
}

#[test]
fn a_source_keeps_its_internal_table_when_an_edit_moves_it() {
    let project = Project::new();
    for (table, value) in [("a", 1), ("b", 2), ("c", 4)] {
        add(&project, table, &[(1, value)]);
    }
    project.run("CREATE TABLE s (k INT, v INT) WITH (connector = filesystem, path = 'src/app/a', format = json)");
    let total = |tables: &[&str]| {
        let read = |table: &&str| format!("SELECT v FROM s /*+ OPTIONS('path' = 'src/app/{table}') */");
        let rows = tables.iter().map(read).collect::<Vec<_>>().join(" UNION ALL ");
        project.column(&format!("{} SELECT * FROM t", keep(&format!("SELECT sum(v) AS total FROM ({rows})"))))
    };
    assert_eq!(total(&["a", "b"]), json!([3]));
    assert_eq!(total(&["c", "a", "b"]), json!([7]));
    assert_eq!(total(&["c", "a", "b"]), json!([7]));
    assert_eq!(total(&["b"]), json!([2]));
}

#[test]
fn internal_tables_are_hidden_explained_and_dropped() {
    let project = Project::new();
    add(&project, "a", &[(1, 1)]);
    project.write("p.sql", keep(SUMS));
    let checked = project.call(&["check", "p.sql"]);
    assert_mentions(&checked.out, &["internal table", "all rows of src.app.a", "merge by"]);
    assert!(!project.path("warehouse").exists());
    project.run(&keep(SUMS));
    let explained = project.rows(&format!("EXPLAIN CREATE TABLE IF NOT EXISTS t AS {SUMS}")).to_string();
    assert_mentions(&explained, &["internal table", "existing Delta table"]);
    let listed = project.rows("SHOW DATABASES; SHOW TABLES; SELECT name FROM system.pipelines");
    assert_eq!(listed, json!([["default"], ["t"], ["t"]]));
    assert_eq!(project.count("system.schema_history"), 0);

    assert!(!internal_files(&project).is_empty());
    assert_eq!(project.rows("DROP PIPELINE t; SELECT * FROM t"), json!([[1, 1]]));
    assert!(!project.path("warehouse/.internal").exists());
    add(&project, "a", &[(1, 2)]);
    assert_eq!(project.rows(&format!("{} SELECT * FROM t", keep(SUMS))), json!([[1, 3]]));
    project.run("DROP TABLE t");
    assert!(!project.path("warehouse/.internal").exists());

    assert_mentions(&project.run(&format!("CREATE TABLE b WITH (connector = blackhole) AS {SUMS}")), &["1 change"]);
    assert!(!project.path("warehouse/.internal").exists());
}

#[test]
fn bad_records_are_rejected_replayed_and_skipped() {
    let project = Project::new();
    add(&project, "a", &[(1, 1)]);
    project.run(&keep(SUMS));
    project.append("src/app/a/a.json", "{\"k\":1,\"v\":2.5}\nbad\n{\"k\":1,\"v\":4}\n");
    project.run(&keep(SUMS));
    assert_eq!((project.rows("SELECT * FROM t"), project.count("t__rejected")), (json!([[1, 5]]), 2));
    project.run(
        "UPDATE t__rejected SET payload = '{\"k\":1,\"v\":2}' WHERE payload <> 'bad'; ALTER PIPELINE t REPLAY REJECTED",
    );
    assert_eq!((project.rows("SELECT * FROM t"), project.count("t__rejected")), (json!([[1, 7]]), 1));

    let strict =
        format!("CREATE TABLE IF NOT EXISTS u WITH ('errors.mode' = 'fail') AS {}", SUMS.replace("app.a", "app.b"));
    project.append("src/app/b/a.json", "{\"k\":1,\"v\":1}\nbad\n{\"k\":1,\"v\":4}\n");
    let error = project.fails(&strict);
    assert_eq!(project.rows("SELECT * FROM u"), json!([[1, 1]]));
    let position = error.split("SKIP ").nth(1).unwrap().split("',").next().unwrap();
    assert_eq!(project.rows(&format!("ALTER PIPELINE u SKIP {position}'; {strict}; SELECT * FROM u")), json!([[1, 5]]));
}

#[test]
fn a_resnapshot_replaces_the_result_also_under_a_live_run() {
    let project = Project::new();
    add(&project, "a", &[(1, 1)]);
    project.write("src/app/a/b.json", "{\"k\":2,\"v\":2}\n");
    let live = project.start(&keep(SUMS));
    eventually(|| project.count("t") == 2);
    std::fs::remove_file(project.path("src/app/a/b.json")).unwrap();
    assert_eq!(project.rows("ALTER PIPELINE t RESNAPSHOT; SELECT * FROM t"), json!([[1, 1]]));
    add(&project, "a", &[(1, 5)]);
    assert_eq!(project.rows("WAIT FOR PIPELINE t; SELECT * FROM t"), json!([[1, 6]]));
    live.stop();
}

#[test]
fn a_daemon_resumes_and_suspends_it() {
    let project = Project::new();
    add(&project, "a", &[(1, 1)]);
    project.run(&keep(SUMS));
    let daemon = project.serve();
    add(&project, "a", &[(1, 2)]);
    daemon.comes_to("SELECT * FROM t", json!([[1, 3]]));
    daemon.rows("ALTER PIPELINE t SUSPEND");
    add(&project, "a", &[(1, 4)]);
    assert_mentions(&daemon.fails("WAIT FOR PIPELINE t"), &["suspended"]);
    assert_eq!(daemon.rows("ALTER PIPELINE t RESUME; WAIT FOR PIPELINE t; SELECT * FROM t"), json!([[1, 7]]));
    daemon.rows("DROP TABLE t");
    assert!(!project.path("warehouse/.internal").exists());
}
