//! `table.exec.state.ttl`.

use std::time::Duration;

use serde_json::json;

use super::{add, internal_files, keep};
use crate::support::*;

/// A run under a long lifetime expires nothing, however slow the machine, and one under a short lifetime all that came
/// before it.
fn run(project: &Project, query: &str, expires: bool) -> String {
    std::thread::sleep(Duration::from_millis(if expires { 1100 } else { 0 }));
    project.run(&format!("SET 'table.exec.state.ttl' = '{}'; {}", if expires { "1 s" } else { "1 h" }, keep(query)))
}

#[test]
fn expired_rows_leave_their_files_and_their_results_stay() {
    let (project, query) =
        (Project::new(), "SELECT a.v AS a, b.v AS b FROM src.app.a a LEFT JOIN src.app.b b USING (k)");
    add(&project, "a", &[(1, 1), (2, 2)]);
    add(&project, "b", &[(1, 10)]);
    run(&project, query, false);
    assert!(!run(&project, query, true).contains("warning"));
    assert_eq!(internal_files(&project), Vec::<std::path::PathBuf>::new());
    add(&project, "a", &[(1, 3), (3, 4)]);
    add(&project, "b", &[(2, 20), (3, 30)]);
    assert!(!run(&project, query, false).contains("warning"));
    assert_eq!(project.rows("SELECT * FROM t ORDER BY a"), json!([[1, 10], [2, null], [3, null], [4, 30]]));

    let edited = format!("{query} WHERE a.v < 4");
    assert_mentions(&project.fails(&keep(&edited)), &["have expired", "RESNAPSHOT"]);
    assert_eq!(project.count("t"), 4);
    assert_eq!(
        project.rows("ALTER PIPELINE t RESNAPSHOT; SELECT * FROM t ORDER BY a"),
        json!([[1, 10], [2, 20], [3, 10]])
    );
}

#[test]
fn a_group_lives_while_it_gets_rows_and_an_idle_one_starts_again() {
    let grouped = |values| format!("SELECT k, {values} FROM src.app.a GROUP BY k");
    let tables = [
        ("regrouped", grouped("sum(v) AS total, count(DISTINCT v) AS kinds, median(v) AS middle")),
        ("merged", grouped("sum(v) AS total, count(DISTINCT v) AS kinds, min(v) AS least")),
        ("counted", grouped("count(DISTINCT v) AS kinds")),
        ("shared", grouped("count(DISTINCT v) AS kinds, count(DISTINCT v) FILTER (WHERE v <> 9) AS others")),
        (
            "ranked",
            "SELECT k, v FROM (SELECT *, ROW_NUMBER() OVER (PARTITION BY k ORDER BY v DESC) AS n FROM src.app.a) WHERE n = 1"
                .into(),
        ),
    ];
    let create = |(name, query): &(&str, String)| keep(query).replace("EXISTS t ", &format!("EXISTS {name} "));
    let project = Project::new();
    add(&project, "a", &[(1, 9), (1, 1), (2, 1)]);
    let live = project
        .start(&format!("SET 'table.exec.state.ttl' = '8 s'; {}", tables.iter().map(create).collect::<String>()));
    eventually(|| tables.iter().all(|(name, _)| project.count(name) == 2));
    let (started, mut total) = (std::time::Instant::now(), 10);
    while started.elapsed() < Duration::from_secs(13) {
        add(&project, "a", &[(1, 1)]);
        total += 1;
        std::thread::sleep(Duration::from_millis(300));
    }
    add(&project, "a", &[(1, 9), (2, 5)]);
    let rows = |name, columns| {
        project.rows(&format!("WAIT FOR PIPELINE {name}; SELECT k, {columns} FROM {name} ORDER BY 1, 2"))
    };
    for name in ["regrouped", "merged"] {
        assert_eq!(rows(name, "total, kinds"), json!([[1, total + 9, 2], [2, 1, 1], [2, 5, 1]]), "{}", live.log());
    }
    assert_eq!(rows("counted", "kinds"), json!([[1, 2], [2, 1], [2, 1]]));
    assert_eq!(rows("shared", "kinds, others"), json!([[1, 2, 1], [2, 1, 1], [2, 1, 1]]));
    assert_eq!(rows("ranked", "v"), json!([[1, 9], [2, 1], [2, 5]]));
}

#[test]
fn deduplication_forgets_its_keys_and_a_change_stream_does_not() {
    let project = Project::new();
    let first = "SELECT k, v FROM (SELECT *, ROW_NUMBER() OVER (PARTITION BY k ORDER BY PROCTIME()) AS n FROM src.app.a) WHERE n = 1";
    for (value, expires) in [(1, false), (2, false), (3, true)] {
        add(&project, "a", &[(1, value)]);
        run(&project, first, expires);
    }
    assert_eq!(project.column("SELECT v FROM t ORDER BY v"), json!([1, 3]));

    project.run("DROP TABLE t; CREATE TABLE s (k INT); INSERT INTO s VALUES (1)");
    assert_mentions(&run(&project, "SELECT count(*) AS n FROM s", false), &["has no effect"]);
    assert_mentions(&project.fails("SET 'table.exec.state.ttl' = 'soon'"), &["a duration"]);
    assert_eq!(project.run("SET 'table.exec.state.ttl' = '0 ms'"), "");
}
