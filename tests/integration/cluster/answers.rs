//! A refresh on a cluster gives what it gives here.

use serde_json::{Value, json};

use super::Cluster;
use crate::support::*;

const BATCH: &str = "SET 'execution.runtime-mode' = 'batch';";

fn sorted(project: &Project, sql: &str) -> Vec<String> {
    let mut rows: Vec<_> = project.rows(sql).as_array().unwrap().iter().map(Value::to_string).collect();
    rows.sort();
    rows
}

#[test]
fn queries_that_only_refresh_in_full_give_the_same_rows() {
    let (project, cluster) = (Project::new(), Cluster::start(2));
    project.write(EVENTS, numbered(0..9));
    project.run(&format!(
        "{CATALOG} CREATE TABLE l (id BIGINT, k BIGINT, v BIGINT, at TIMESTAMP(3)); CREATE TABLE none (k BIGINT)"
    ));
    for start in [0, 20, 40] {
        project.run(&format!(
            "INSERT INTO l SELECT value, value % 4, nullif(value % 5, 2), TIMESTAMPADD(MINUTE, CAST(value * 7 AS INT), TIMESTAMP '2024-03-31 00:00:00')
             FROM generate_series({start}, {start} + 19)"
        ));
    }
    let joins: String = (1..30).map(|n| format!(" LEFT JOIN l l{n} ON l{n}.id = l{}.id + 1", n - 1)).collect();
    let queries = [
        "SELECT id, v FROM l ORDER BY v DESC, id LIMIT 7 OFFSET 3",
        "SELECT count(*) AS n FROM (SELECT id FROM l LIMIT 25)",
        "SELECT k, sum(id) AS n FROM (SELECT * FROM l ORDER BY id DESC OFFSET 31) GROUP BY k",
        "SELECT count(DISTINCT a.id) AS ids, count(*) AS n FROM (SELECT id, k FROM l LIMIT 25) a JOIN l b ON a.k = b.k",
        "SELECT count(DISTINCT r) AS n FROM (SELECT random() AS r FROM l WHERE id = 3) a CROSS JOIN l",
        "SELECT a.k, max(n) AS n FROM (SELECT a.k, b.v, b.at, sum(b.v) OVER (PARTITION BY a.k ORDER BY a.id) AS n FROM l a JOIN l b ON a.k = b.k) a GROUP BY 1",
        "SELECT k, v, count(*) AS n FROM l GROUP BY ROLLUP (k, v)",
        "SELECT id, lag(v, 2, -1) OVER (ORDER BY id) AS a, lag(v) OVER (ORDER BY id DESC) AS b FROM l",
        "SELECT id, nth_value(id, 2) OVER (PARTITION BY k ORDER BY id) AS a, first_value(id) OVER (PARTITION BY k ORDER BY id DESC) AS b FROM l",
        "SELECT id, sum(v) OVER (ORDER BY id) AS a, max(v) OVER (ORDER BY id DESC ROWS 2 PRECEDING) AS b FROM l",
        "SELECT id, lag(v) IGNORE NULLS OVER (ORDER BY id) AS a, last_value(v) IGNORE NULLS OVER (ORDER BY id) AS b FROM l",
        "SELECT b.id, row_number() OVER (ORDER BY b.id DESC) AS n FROM (SELECT * FROM l WHERE id < 3) a JOIN l b ON a.k = b.k",
        "SELECT k, array_agg(id ORDER BY id DESC) AS ids, last_value(v ORDER BY id) AS v, median(id) AS m FROM l GROUP BY k",
        "SELECT id, (SELECT v FROM l WHERE id = 3) AS a, (SELECT k FROM none) AS b FROM l WHERE id > (SELECT avg(id) FROM l)",
        "SELECT a.id, b.id AS other FROM l a FULL JOIN l b ON a.id + b.id = 100",
        "SELECT l.id, e.id AS other FROM l FULL JOIN src.app.events e ON l.id = e.id * 10",
        "SELECT id FROM l UNION ALL SELECT 7 UNION ALL SELECT value FROM generate_series(1, 3) UNION ALL SELECT k FROM none",
        "SELECT count(*) AS n, max(k) AS most FROM none",
        "SELECT window_start, count(*) AS n FROM TABLE(HOP(TABLE l, DESCRIPTOR(at), INTERVAL '30' MINUTE, INTERVAL '1' HOUR)) GROUP BY window_start",
        "SELECT id, window_start, window_end FROM TABLE(CUMULATE(TABLE l, DESCRIPTOR(at), INTERVAL '1' HOUR, INTERVAL '3' HOUR))",
        "SELECT id, CAST(at AS TIMESTAMP_LTZ(3)) AS a, from_unixtime(id) AS b, to_timestamp_seconds(CAST(at - id * INTERVAL '1' HOUR AS STRING)) AS c FROM l WHERE at < now()",
        "SELECT k, max(CASE WHEN v = 1 THEN CAST('NaN' AS DOUBLE) ELSE v END) AS most FROM l GROUP BY k",
        &format!("SELECT l0.id, l29.id AS other FROM l l0{joins}"),
    ];
    for query in queries {
        let rows = ["", &cluster.use_it(3)].map(|place| {
            project.run(&format!(
                "{place} SET 'table.local-time-zone' = 'Europe/Berlin'; DROP DYNAMIC TABLE IF EXISTS t;
                 CREATE DYNAMIC TABLE t WITH (auto_refresh_mode = full) AS {query}; REFRESH DYNAMIC TABLE t"
            ));
            sorted(&project, "SELECT * FROM t")
        });
        assert!(!rows[0].is_empty() && rows[0] == rows[1], "{query}\n{rows:?}");
    }
}

#[test]
fn executors_leave_out_deleted_rows_and_read_only_what_a_change_needs() {
    let (project, cluster) = (Project::new(), Cluster::start(2));
    let query = "SELECT l.id, l.v, r.name FROM l JOIN r ON l.id = r.id";
    project.run(&format!(
        "{BATCH} CREATE TABLE l WITH ('write.mode' = 'merge-on-read') AS SELECT value AS id, value % 7 AS v FROM generate_series(1, 400000);
         CREATE TABLE r (id BIGINT, name STRING); INSERT INTO r VALUES (5, 'a'), (6, 'b'), (399999, 'c'), (200000, 'd');
         DELETE FROM l WHERE id % 1000 = 0 OR id = 6; {} CREATE DYNAMIC TABLE t WITH (join_indexes = never) AS {query};
         CREATE DYNAMIC TABLE total AS SELECT count(*) AS n, sum(id) AS total FROM l;
         CREATE DYNAMIC TABLE stacked AS SELECT id, name FROM r UNION ALL SELECT id, 'never null' FROM r;
         CREATE DYNAMIC TABLE few AS SELECT id FROM l WHERE id BETWEEN 999 AND 1001",
        cluster.use_it(4)
    ));
    let refresh = |before: &str, table: &str| {
        let run = project.rows(&format!("{before}; USE WAREHOUSE far; REFRESH DYNAMIC TABLE {table}"))[0].clone();
        assert_eq!(run[8], "far");
        (run[2].as_str().unwrap().to_owned(), run[6].as_u64().unwrap())
    };
    assert_eq!(refresh("", "total"), ("full".into(), 399_599));
    assert_eq!(project.rows("SELECT * FROM total"), json!([[399_599, 80_000_200_000u64 - 80_200_000 - 6]]));
    assert_eq!(refresh("", "stacked"), ("full".into(), 8));
    assert!(refresh("", "few").1 < 40_000);
    assert_eq!(project.column("SELECT id FROM few ORDER BY id"), json!([999, 1001]));
    refresh("", "t");
    assert_eq!(project.column("SELECT id FROM t ORDER BY id"), json!([5, 399_999]));
    let (mode, read) = refresh("DELETE FROM l WHERE id = 5; INSERT INTO r VALUES (1000, 'e'), (1001, 'f')", "t");
    assert!(mode == "incremental" && (3..40_000).contains(&read), "{mode} {read}");
    assert_eq!(project.rows("SELECT * FROM t ORDER BY id"), json!([[1001, 0, "f"], [399_999, 5, "c"]]));
    // The state is the same wherever it was made.
    let here = project.rows("REFRESH DYNAMIC TABLE total WITH (computing_resource = local); SELECT n FROM total");
    assert_eq!((&here[0][2], &here[1]), (&json!("incremental"), &json!([399_598])));
}

#[test]
fn a_backfill_on_one_cluster_does_not_hold_up_a_partition_on_another() {
    let (project, large, small) = (Project::new(), Cluster::start(2), Cluster::start(1));
    project.run(&format!(
        "CREATE TABLE l (day STRING, v INT); INSERT INTO l VALUES ('old', 1), ('old', 2), ('today', 4);
         CREATE WAREHOUSE large WITH (scheduler = '{}', memory = '256MiB'); CREATE VCLUSTER small WITH (scheduler = '{}', parallelism = 1);
         CREATE DYNAMIC TABLE t PARTITIONED BY (day) AS SELECT day, sum(v) AS total FROM l GROUP BY day",
        large.address, small.address
    ));
    assert_eq!(project.rows("SHOW WAREHOUSES")[2], json!(["large", "16", "256 MiB", large.address]));
    let refresh =
        |day, place| format!("REFRESH DYNAMIC TABLE t PARTITION (day = '{day}') WITH (computing_resource = {place})");
    small.executors[0].signal("STOP");
    let mut backfill = project.spawn(&mut project.command(&["sql", "-e", &refresh("old", "small")]));
    eventually(|| project.path("warehouse/default/t/_dynamic/locks").is_dir());
    project.run(&refresh("today", "large"));
    assert_eq!(project.rows("SELECT * FROM t"), json!([["today", 4]]));
    small.executors[0].signal("CONT");
    assert_eq!(backfill.exit_code(), Some(0), "{}", backfill.log());
    assert_eq!(project.rows("SELECT * FROM t ORDER BY day"), json!([["old", 3], ["today", 4]]));
}

#[test]
fn what_cannot_run_there_is_refused_and_errors_keep_their_words() {
    let (project, cluster) = (Project::new(), Cluster::start(1));
    project.run("CREATE TABLE l (k INT, s STRING); INSERT INTO l VALUES (0, 'x'), (1, '1')");
    let deep = format!("SELECT {} AS n FROM l", ["k"; 600].join(" + "));
    for (query, words) in [
        (
            "WITH RECURSIVE c AS (SELECT k FROM l UNION ALL SELECT k + 1 FROM c WHERE k < 3) SELECT k FROM c",
            "cannot run WITH RECURSIVE",
        ),
        ("SELECT sum(k) FILTER (WHERE k > 0) OVER () AS n FROM l", "cannot run a window function with FILTER"),
        (&deep, "more than 500 operators deep"),
        ("SELECT (SELECT k FROM l) AS n", "more than one row"),
        ("SELECT 1 / k AS n FROM l", "Divide by zero"),
        ("SELECT CAST(s AS INT) AS n FROM l", "Cannot cast string 'x'"),
    ] {
        let create = "DROP DYNAMIC TABLE IF EXISTS t; CREATE DYNAMIC TABLE t WITH (auto_refresh_mode = full) AS";
        let error = project.fails(&format!("{} {create} {query}; REFRESH DYNAMIC TABLE t", cluster.use_it(2)));
        assert_mentions(&error, &["cannot refresh `t`", words]);
        assert!(!error.contains("Task failed") && project.count("t") == 0, "{error}");
    }
}

#[test]
fn a_join_that_does_not_fit_an_executor_sorts_instead() {
    let (project, mut cluster) = (Project::new(), Cluster::start(0));
    cluster.add_executor(&["--memory-limit", "64MiB"]);
    project.run(&format!(
        "{BATCH} CREATE TABLE l AS SELECT value AS id, repeat(md5(CAST(value AS STRING)), 8) AS s FROM generate_series(1, 500000);
         {} CREATE DYNAMIC TABLE t WITH (auto_refresh_mode = full) AS
         SELECT count(*) AS n FROM l a JOIN l b ON a.id = b.id + 1 WHERE a.s <> b.s; REFRESH DYNAMIC TABLE t",
        cluster.use_it(2)
    ));
    cluster.executors[0].says("needs more memory");
    assert_eq!(project.rows("SELECT * FROM t"), json!([[499_999]]));
}

#[test]
fn an_address_that_others_cannot_use_is_refused() {
    let (project, cluster) = (Project::new(), Cluster::start(0));
    for (arguments, code, words) in [
        (["scheduler", "--listen", &cluster.address["df://".len()..]], 1, "choose another address with --listen"),
        (["scheduler", "--listen", "0.0.0.0:0"], 1, "add --advertise"),
        (["executor", "--listen", "0.0.0.0:0"], 1, "add --advertise"),
        (["executor", "--scheduler", "localhost"], 2, "df://host:50050"),
        (["executor", "--work-dir", "absent"], 1, "check the path"),
    ] {
        let outcome = Project::finish(project.command(&["cluster"]).args(arguments));
        assert_eq!(outcome.code, Some(code), "{}", outcome.err);
        assert_mentions(&outcome.err, &[words]);
    }
}
