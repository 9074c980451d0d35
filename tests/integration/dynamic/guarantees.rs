//! A refresh is whole or has not happened, costs what changed, and stays within its memory.

use serde_json::{Value, json};

use crate::{
    faults::{Failure, Plan, execute},
    readers::python,
    support::*,
};

const REFRESH: &str = "REFRESH DYNAMIC TABLE t";
const BATCH: &str = "SET 'execution.runtime-mode' = 'batch';";

/// The mode, the rows inserted and deleted, and the rows read.
#[track_caller]
fn refresh(project: &Project, before: &str) -> Value {
    let row = project.rows(&format!("{before}; {REFRESH}"))[0].clone();
    json!([row[2], row[4], row[5], row[6]])
}

#[tokio::test(flavor = "multi_thread")]
async fn a_failure_at_any_storage_operation_leaves_the_old_rows_or_the_new() {
    let query = "SELECT l.k, max(v) AS most, count(*) AS n FROM l JOIN r ON l.k = r.k GROUP BY l.k";
    let (old, new, all) = (["1|5|2", "2|7|1"], ["1|4|1", "2|7|2"], "SELECT * FROM t ORDER BY k");
    let template = Project::new();
    template.run(&format!(
        "CREATE TABLE l (k INT, v INT); CREATE TABLE r (k INT); INSERT INTO l VALUES (1, 4), (1, 5), (2, 7);
         INSERT INTO r VALUES (1), (2); CREATE DYNAMIC TABLE t AS {query}; {REFRESH};
         DELETE FROM l WHERE v = 5; INSERT INTO r VALUES (2)"
    ));
    for failure in [Failure::Before, Failure::After, Failure::ForGood] {
        for at in 1.. {
            let (project, plan) = (Project::new(), Plan::new(failure, at));
            let mut copy = std::process::Command::new("cp");
            assert!(copy.arg("-a").arg(template.path("warehouse")).arg(project.path("")).status().unwrap().success());
            let outcome = execute(&project, Some(&plan), REFRESH).await;
            let rows = execute(&project, None, all).await.unwrap();
            let may_have_landed = failure != Failure::Before
                || plan.log.lock().unwrap().iter().any(|done| done.starts_with("put _delta_log"));
            assert!(
                if rows == new { outcome.is_ok() || may_have_landed } else { outcome.is_err() && rows == old },
                "{failure:?} {at}: {rows:?}"
            );
            let next = execute(&project, None, &format!("DELETE FROM l WHERE v = 7; {REFRESH}; {all}")).await.unwrap();
            assert!(next[0].contains("|incremental|") && next[1..] == new[..1], "{failure:?} {at}: {next:?}");
            if plan.log.lock().unwrap().len() < at {
                break;
            }
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn no_data_file_is_read_when_nothing_changed_or_was_only_compacted() {
    let project = Project::new();
    project.run(&format!(
        "CREATE TABLE l (k INT); INSERT INTO l VALUES (1); INSERT INTO l VALUES (2);
         CREATE DYNAMIC TABLE t AS SELECT a.k, max(b.k) AS most FROM l a JOIN l b ON a.k = b.k GROUP BY a.k; {REFRESH}"
    ));
    for before in ["SET dt.args.unused = 1", "OPTIMIZE l"] {
        project.run(before);
        let plan = Plan::new(Failure::Before, 0);
        assert!(execute(&project, Some(&plan), REFRESH).await.unwrap()[0].starts_with("t||incremental||0|0|0|"));
        assert!(!plan.log.lock().unwrap().iter().any(|operation| operation.ends_with(".parquet")), "{plan:?}");
    }
}

#[test]
fn a_small_change_reads_little_of_a_large_table() {
    let project = Project::new();
    project.run(&format!(
        "{BATCH} CREATE TABLE big WITH ('write.mode' = 'merge-on-read') AS SELECT value AS id, value % 1000 AS g FROM range(200000);
         CREATE TABLE small (id BIGINT)"
    ));
    let cases = [
        ("SELECT g, sum(id) AS n FROM big GROUP BY g", 1),
        ("SELECT g, max(id) AS n FROM big GROUP BY g", 3_000),
        ("SELECT g, count(DISTINCT id) AS n FROM big GROUP BY g", 1),
        ("SELECT * FROM (SELECT *, rank() OVER (PARTITION BY g ORDER BY id DESC) AS n FROM big) WHERE n = 1", 3_000),
        ("SELECT g FROM small LEFT JOIN big USING (id)", 30_000),
    ];
    for (number, (query, most)) in cases.into_iter().enumerate() {
        project.run(&format!("CREATE OR REPLACE DYNAMIC TABLE t AS {query}; {REFRESH}"));
        let run =
            refresh(&project, &format!("DELETE FROM big WHERE id = 199000 + {number}; INSERT INTO small VALUES (7)"));
        assert!(run[0] == "incremental" && (1..=most).contains(&run[3].as_u64().unwrap()), "{query}: {run}");
        assert_eq!(project.rows("VERIFY TABLE t"), json!([["ok", 0, 0]]));
    }
    let rewrite = "UPDATE big SET g = g + 1";
    project.run(&format!("CREATE OR REPLACE DYNAMIC TABLE t AS SELECT sum(g) AS n FROM big; {REFRESH}"));
    assert_mentions(&project.rows(&format!("{rewrite}; {REFRESH}")).to_string(), &["full", "recomputing is cheaper"]);
    assert_eq!(
        refresh(&project, &format!("ALTER DYNAMIC TABLE t SET (auto_refresh_mode = incremental); {rewrite}"))[0],
        "incremental"
    );
}

#[test]
fn a_result_of_few_rows_is_written_again_only_if_they_are_short() {
    for (value, has_vector) in [("md5(text)", false), ("sha2(text, 512) || sha2(text || '.', 512)", true)] {
        let project = Project::new();
        project.run(&format!(
            "{BATCH} CREATE TABLE l AS SELECT CAST(value AS STRING) AS text FROM range(20000);
             CREATE DYNAMIC TABLE t AS SELECT text, {value} AS long FROM l; {REFRESH}"
        ));
        assert_eq!(refresh(&project, "DELETE FROM l WHERE text = '5'")[2], 1);
        let log = std::fs::read_to_string(project.path(&format!("warehouse/default/t/_delta_log/{:020}.json", 2)));
        assert_eq!(log.unwrap().contains("deletionVector"), has_vector);
        assert_eq!(project.rows("VERIFY TABLE t"), json!([["ok", 0, 0]]));
    }
}

#[test]
fn a_change_that_is_far_larger_than_its_file_is_not_held() {
    let project = Project::new();
    project.run(&format!(
        "{BATCH} CREATE TABLE l (text STRING); CREATE WAREHOUSE w WITH (memory = '100MiB'); USE WAREHOUSE w;
         CREATE DYNAMIC TABLE t AS SELECT sum(char_length(text)) AS n FROM l; {REFRESH}"
    ));
    assert_eq!(refresh(&project, "INSERT INTO l SELECT repeat('x', 1000) FROM range(90000)")[0], "incremental");
    assert_eq!(project.rows("SELECT n FROM t"), json!([[90_000_000]]));
}

#[test]
fn rows_that_are_only_copied_do_not_make_a_change_large() {
    let project = Project::new();
    project.run(&format!(
        "{BATCH} CREATE TABLE l AS SELECT value AS id FROM range(60000);
         CREATE DYNAMIC TABLE t AS SELECT sum(id) AS n FROM l; {REFRESH}"
    ));
    assert_eq!(refresh(&project, "DELETE FROM l WHERE id = 5")[0], "incremental");
}

#[test]
fn state_and_columns_outlast_the_catalog() {
    let (project, create) = (Project::new(), "CREATE OR REPLACE DYNAMIC TABLE t AS SELECT * FROM l");
    project.run(&format!(
        "CREATE TABLE l (k INT); {create} WHERE k > 0; {create}; {REFRESH};
         ALTER TABLE l ADD COLUMN late INT; INSERT INTO l VALUES (1, 2)"
    ));
    std::fs::remove_dir_all(project.path("warehouse/_freshet")).unwrap();
    assert_eq!(refresh(&project, create), json!(["incremental", 1, 0, 1]));
    assert_eq!(project.rows("SELECT * FROM t"), json!([[1]]));
}

#[test]
fn a_join_on_a_key_that_a_table_is_not_ordered_by_reads_little_of_it() {
    let project = Project::new();
    project.run(&format!(
        "{BATCH} CREATE TABLE big WITH ('write.mode' = 'merge-on-read') AS SELECT value AS id, value / 150 * 377 % 1000 AS g FROM range(150000);
         CREATE TABLE small AS SELECT value AS g, 0 AS v FROM range(1000)"
    ));
    let queries = [
        "SELECT v, sum(id) AS n FROM big JOIN small USING (g) GROUP BY v",
        "SELECT v, count(id) AS n FROM small LEFT JOIN big ON big.id + 1 = small.g GROUP BY v",
        "SELECT v, sum(a.id) AS n FROM small JOIN (SELECT a.id, b.g FROM big a JOIN big b USING (id)) a USING (g) GROUP BY v",
    ];
    for (number, query) in queries.into_iter().enumerate() {
        project.run(&format!("CREATE OR REPLACE DYNAMIC TABLE t AS {query}; {REFRESH}"));
        assert_mentions(&project.rows(&format!("EXPLAIN {REFRESH}")).to_string(), &["\"index\""]);
        let (delete, insert) =
            (format!("DELETE FROM big WHERE id = 28650 + {number}"), "INSERT INTO big VALUES (6, 7)");
        for change in [&delete, insert, insert] {
            let run = refresh(&project, &format!("{change}; UPDATE small SET v = v + 1 WHERE g = 7"));
            let most = if number == 2 { 100_000 } else { 10_000 };
            assert!(run[0] == "incremental" && run[3].as_u64().unwrap() < most, "{query}: {run}");
        }
        assert_eq!(project.rows("VERIFY TABLE t"), json!([["ok", 0, 0]]));
    }
}

#[test]
fn a_run_that_scans_everything_says_so_and_builds_the_index_that_it_lacked() {
    let project = Project::new();
    project.run(&format!(
        "CREATE TABLE big (id BIGINT, g BIGINT); CREATE TABLE small (g BIGINT);
         CREATE DYNAMIC TABLE t WITH (auto_refresh_mode = incremental) AS SELECT count(*) AS n FROM big JOIN small USING (g); {REFRESH}"
    ));
    assert_eq!(refresh(&project, "INSERT INTO big SELECT value, value % 1000 FROM range(150000)")[0], "incremental");
    let scan = project.rows(&format!("INSERT INTO small VALUES (5); {REFRESH}")).to_string();
    assert_mentions(&scan, &["full", "a scan of all 150001 rows"]);
    let run = refresh(&project, "INSERT INTO small VALUES (6)");
    assert!(run[0] == "incremental" && run[3].as_u64().unwrap() < 5_000, "{run}");
    assert_eq!(project.column("SELECT n FROM t"), json!([300]));
    let state_bytes = || project.column("SELECT state_bytes FROM system.dynamic_partitions")[0].as_u64().unwrap();
    let with_index = state_bytes();
    refresh(&project, "ALTER DYNAMIC TABLE t SET (join_indexes = never)");
    assert!(state_bytes() < with_index);

    let query = "SELECT count(*) AS n FROM big WHERE g < (SELECT count(*) FROM small)";
    project.run(&format!("CREATE OR REPLACE DYNAMIC TABLE t AS {query}; {REFRESH}"));
    assert_eq!(refresh(&project, "INSERT INTO small VALUES (7)")[0], "full");
    assert_eq!(refresh(&project, "INSERT INTO big VALUES (0, 0)")[0], "incremental");
    assert_eq!(project.column("SELECT n FROM t"), json!([451]));
}

#[test]
fn a_refresh_beyond_its_memory_spills_or_changes_nothing() {
    let project = Project::new();
    project.run(&format!(
        "{BATCH} CREATE TABLE big AS SELECT value AS id, repeat(md5(CAST(value AS STRING)), 4) AS text FROM range(300000);
         CREATE WAREHOUSE small WITH (parallelism = 1, memory = '32 MiB'); CREATE WAREHOUSE tiny WITH (memory = '64 KiB');
         CREATE DYNAMIC TABLE t WITH (computing_resource = small) AS SELECT text, count(*) AS n FROM big GROUP BY text"
    ));
    assert_eq!(refresh(&project, ""), json!(["full", 300_000, 0, 300_000]));
    let error =
        project.fails("DELETE FROM big WHERE id % 2 = 0; REFRESH DYNAMIC TABLE t WITH (computing_resource = tiny)");
    assert_mentions(&error, &["more memory", "`memory` of the computing resource"]);
    assert_eq!(project.count("t"), 300_000);
    refresh(&project, "");
    assert_eq!((project.count("t"), project.rows("VERIFY TABLE t")), (150_000, json!([["ok", 0, 0]])));
}

#[test]
fn verify_counts_the_rows_that_are_missing_and_extra() {
    let project = Project::new();
    project.run(&format!(
        "CREATE TABLE l (k INT); INSERT INTO l VALUES (1), (1), (1), (2); CREATE DYNAMIC TABLE t AS SELECT k FROM l; {REFRESH};
         DELETE FROM t WHERE k = 1; INSERT INTO t VALUES (2), (9)"
    ));
    let outcome = project.call(&["sql", "--format", "csv", "-e", "VERIFY TABLE t"]);
    assert_eq!((outcome.code, &*outcome.out), (Some(1), "status,missing_rows,extra_rows\ndiffers,3,2\n"));
}

#[test]
fn a_join_beyond_its_memory_sorts() {
    let project = Project::new();
    project.run(&format!(
        "{BATCH} CREATE TABLE big AS SELECT value AS id, repeat(CAST(value AS STRING), 40) AS text FROM range(400000);
         CREATE WAREHOUSE small WITH (parallelism = 2, memory = '90 MiB');
         CREATE DYNAMIC TABLE t WITH (computing_resource = small) AS SELECT count(*) AS n FROM big a JOIN big b ON a.id = b.id AND a.text = b.text"
    ));
    assert!(refresh(&project, "")[3].as_u64().unwrap() > 800_000);
    assert_eq!(project.column("SELECT n FROM t"), json!([400_000]));
}

#[test]
fn kills_and_overlapping_refreshes_beside_a_writer_leave_each_row_once() {
    let project = Project::new();
    project.run(
        "CREATE TABLE l (d INT, h INT, v INT); INSERT INTO l VALUES (1, 0, 0);
         CREATE DYNAMIC TABLE t PARTITIONED BY (d, h) AS SELECT d, h, count(*) AS n, max(v) AS most FROM l GROUP BY d, h",
    );
    let refreshes = ["d = 1", "d = 1, h = 0", "d = 2"].map(|partition| format!("{REFRESH} PARTITION ({partition});"));
    std::thread::scope(|threads| {
        for statement in &refreshes {
            threads.spawn(|| {
                for pause in pauses(400).take(8) {
                    let _killed = project.start(&statement.repeat(20));
                    std::thread::sleep(pause);
                }
                project.run(statement);
            });
        }
        for v in 1..=15 {
            project.run(&format!(
                "INSERT INTO l VALUES (1, {}, {v}), (2, 0, {v}); DELETE FROM l WHERE v = {v} - 3",
                v % 2
            ));
        }
    });
    assert_eq!(project.rows("VERIFY TABLE t"), json!([["ok", 0, 0]]));
    project.run(&refreshes.concat());
    assert_eq!(project.rows("SELECT * FROM t ORDER BY d, h"), json!([[1, 0, 1, 14], [1, 1, 2, 15], [2, 0, 3, 15]]));
}

#[test]
fn a_source_keeps_its_history_for_a_dynamic_table_until_its_retention() {
    let project = Project::new();
    for (retention, mode) in [("7 days", "incremental"), ("0 s", "full")] {
        project.run(&format!(
            "DROP TABLE IF EXISTS l; CREATE TABLE l (k INT) WITH ('history.retention' = '{retention}'); INSERT INTO l VALUES (1), (2);
             CREATE OR REPLACE DYNAMIC TABLE t AS SELECT sum(k) AS n FROM l; {REFRESH}"
        ));
        assert_eq!(refresh(&project, "DELETE FROM l WHERE k = 1; VACUUM l")[0], mode);
        assert_eq!(project.column("SELECT n FROM t"), json!([2]));
    }
    project.run("DROP DYNAMIC TABLE t");
    assert_eq!(std::fs::read_dir(project.path("warehouse/default/l/_pins")).unwrap().count(), 0);
}

#[test]
fn state_stays_in_a_few_files_and_is_built_again_if_it_is_lost() {
    let project = Project::new();
    let rounds: String = (0..30).map(|k| format!("INSERT INTO l VALUES ({k}); {REFRESH};")).collect();
    project.run(&format!("CREATE TABLE l (k INT); CREATE DYNAMIC TABLE t AS SELECT max(k) AS most FROM l; {rounds}"));
    let folder = format!("_dynamic/state/{}", project.table_files("_dynamic/state", "")[0]);
    assert_eq!(project.table_files(&folder, ".parquet").len(), 2);
    std::fs::remove_dir_all(project.path("warehouse/default/t").join(folder)).unwrap();
    assert_eq!(refresh(&project, "DELETE FROM l WHERE k = 29")[0], "full");
    assert_eq!(project.column("SELECT most FROM t"), json!([28]));
}

#[test]
#[ignore = "needs Python readers; run scripts/test"]
fn another_engine_writes_the_source_and_reads_the_result() {
    let project = Project::new();
    project.run(&format!(
        "CREATE TABLE l (id BIGINT, v BIGINT); INSERT INTO l VALUES (1, 1), (2, 2), (3, 3);
         CREATE DYNAMIC TABLE t AS SELECT id % 2 AS id, sum(v) AS v FROM l GROUP BY id % 2; {REFRESH}"
    ));
    python("change_table.py", &[&project.path("warehouse/default/l")]);
    assert_eq!(refresh(&project, "")[0], "incremental");
    crate::readers::assert_read_as(&project, &json!([{"id": 0, "v": 80}, {"id": 1, "v": 53}]));
}
