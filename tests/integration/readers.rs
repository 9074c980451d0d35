//! Tables are read back, and Parquet sources written, by engines that we did not write.

use serde_json::{Value, json};

use crate::support::*;

pub fn python(script: &str, arguments: &[&std::path::Path]) -> String {
    let python = std::env::var("FRESHET_TEST_PYTHON").expect("run this through scripts/test");
    let outcome = Project::finish(
        std::process::Command::new(python).arg(repository().join("tests/readers").join(script)).args(arguments),
    );
    assert_eq!(outcome.code, Some(0), "{}", outcome.err);
    outcome.out
}

/// Asserts that `deltalake`, Polars and Delta's Java kernel all find `expected`, which is in the order of `id`.
#[track_caller]
pub fn assert_read_as(project: &Project, expected: &Value) {
    let found: Value = serde_json::from_str(&python("read_table.py", &[&project.path("warehouse/default/t")])).unwrap();
    assert_eq!(found, json!({"deltalake": expected, "polars": expected}));
    let kernel = std::env::var("FRESHET_TEST_KERNEL").expect("run this through scripts/test");
    let outcome = Project::finish(std::process::Command::new(kernel).arg(project.path("warehouse/default/t")));
    let mut rows: Vec<Value> = outcome.out.lines().map(|row| serde_json::from_str(row).unwrap()).collect();
    rows.sort_by_key(|row| row["id"].as_i64());
    assert_eq!(json!(rows), *expected, "{}", outcome.err);
}

#[test]
#[ignore = "needs Python readers; run scripts/test"]
fn every_type_and_codec_reads_back() {
    let columns = "id TINYINT NOT NULL, f FLOAT, money DECIMAL(38, 2), day DATE, at TIMESTAMP, instant TIMESTAMP_LTZ, \
                   blob BYTES, tags MAP<STRING, INT>, items ARRAY<ROW<n SMALLINT>>";
    let record = json!({
        "id": 1, "f": 1.5, "money": "123456789012345678901234567890123456.78", "day": "2025-03-09",
        "at": "2025-03-09 10:00:00.000001", "instant": "2025-03-09 10:00:00+00:00", "blob": "/wA=",
        "tags": {"a": 1}, "items": [{"n": 2}, null],
    });
    for codec in ["snappy", "zstd", "gzip", "lz4", "uncompressed"] {
        let project = Project::new();
        project.append(EVENTS, format!("{record}\n"));
        project.run(&sync(&format!("parquet.compression = {codec}")).replace("t WITH", &format!("t ({columns}) WITH")));
        assert_read_as(&project, &json!([record]));
    }
}

#[test]
#[ignore = "needs Python readers; run scripts/test"]
fn files_from_before_each_change_of_schema_read_back() {
    let project = Project::new();
    for record in [
        json!({"id": 1, "v": 1, "geo": {"lat": 1}, "items": [{"n": 1}]}),
        json!({"id": 2, "v": "two", "geo": {"lat": 2.5}}),
        json!({"id": 3, "geo": {"city": "Łódź"}, "items": [{"sku": "x"}], "late name": true}),
    ] {
        project.append(EVENTS, format!("{record}\n"));
        project.run(&sync(""));
    }
    project.run("ALTER TABLE t ADD COLUMN at TIMESTAMP");
    let expected = json!([
        {"id": 1, "v": "1", "geo": {"lat": 1.0, "city": null}, "items": [{"n": 1, "sku": null}], "late name": null, "at": null},
        {"id": 2, "v": "two", "geo": {"lat": 2.5, "city": null}, "items": null, "late name": null, "at": null},
        {"id": 3, "v": null, "geo": {"lat": null, "city": "Łódź"}, "items": [{"n": null, "sku": "x"}], "late name": true, "at": null},
    ]);
    assert_read_as(&project, &expected);
}

#[test]
#[ignore = "needs Python readers; run scripts/test"]
fn partition_values_read_back() {
    let (project, long) = (Project::new(), "日".repeat(300));
    let values =
        ["a/b", "x=1", "50%", "%2F", "a b+c", "..", "#?\n", "__HIVE_DEFAULT_PARTITION__", &long].map(Value::from);
    let record = |(id, p)| json!({"id": id, "p": p, "day": "2025-03-09", "at": "2025-03-09 10:00:00.500000+00:00"});
    let records: Vec<_> = values.into_iter().chain([Value::Null]).enumerate().map(record).collect();
    project.append(EVENTS, json!(records).to_string());
    project.run(&format!(
        "{CATALOG} CREATE TABLE t (day DATE, at TIMESTAMP_LTZ) PARTITIONED BY (p, day, at) AS TABLE src.app.events"
    ));
    assert_read_as(&project, &json!(records));
}

#[test]
#[ignore = "needs Python readers; run scripts/test"]
fn parquet_files_and_delta_tables_of_other_writers_are_read() {
    let project = Project::new();
    python("write_sources.py", &[&project.path("src/app/events"), &project.path("warehouse/default/foreign")]);
    project.run(&sync(""));
    let expected = json!([
        [1, 18446744073709551615u64, "a", "2025-03-09T10:00:00", "10:00:00", [1, 2], null],
        [5000000000u64, 1, "b", "9999-12-31T00:00:00", null, null, {"k": 1}],
    ]);
    assert_eq!(project.rows("SELECT * FROM t ORDER BY id"), expected);
    assert_mentions(&project.column("SELECT error FROM t__rejected").to_string(), &["down to microseconds"]);
    assert_eq!(
        project.rows("INSERT INTO foreign VALUES (3, 'c d'); SELECT * FROM foreign ORDER BY id"),
        json!([[2, "a/b %"], [3, "c d"]])
    );
    // Its file has a name that writers escape differently, and bounds that leave out a NaN.
    assert_eq!(project.column("SELECT id FROM converted WHERE f > 2"), json!([3]));
    project.run("DELETE FROM converted WHERE id = 1");
    assert_eq!(project.column("SELECT id FROM converted ORDER BY id"), json!([2, 3]));
}

#[test]
#[ignore = "needs Python readers; run scripts/test"]
fn replaced_rows_and_columns_read_back() {
    let project = Project::new();
    project.run(
        "CREATE TABLE t (id INT, a STRING, b INT, p STRING) PARTITIONED BY (p);
         INSERT INTO t VALUES (1, 'x', 1, 'a b'), (2, 'y', 2, 'a b'), (3, 'z', 3, '50%'), (4, 'w', 4, NULL);
         DELETE FROM t WHERE id = 1; UPDATE t SET a = upper(a) WHERE id = 3;
         INSERT OVERWRITE t PARTITION (p = NULL) VALUES (5, 'v', 5);
         ALTER TABLE t DROP COLUMN b; ALTER TABLE t RENAME COLUMN a TO b",
    );
    let expected =
        json!([{"id": 2, "b": "y", "p": "a b"}, {"id": 3, "b": "Z", "p": "50%"}, {"id": 5, "b": "v", "p": null}]);
    assert_read_as(&project, &expected);
}

#[test]
#[ignore = "needs Python readers; run scripts/test"]
fn deletion_vectors_read_back_through_checkpoints_and_upkeep() {
    let (project, script) = (Project::new(), mirror(&format!("{KEY} PARTITIONED BY (p)"), "history.grace = 0s"));
    let row = |id: u64, v: u64| json!({"id": id, "v": v, "p": if (id + v).is_multiple_of(3) { "a b" } else { "50%" }});
    let mut values = vec![0; 300];
    project.append(EVENTS, (0..300).map(|id| change(Value::Null, row(id, 0))).collect::<String>());
    let live = project.start(
        &script.replace("50ms", "1ms").replace("'debezium-json'", "'debezium-json', source.monitor-interval = 1ms"),
    );
    let mut turn = 0;
    while project.table_files("_delta_log", ".checkpoint.parquet").is_empty() {
        turn += 1;
        let id = turn * 7 % 100;
        project.append(EVENTS, change(row(id, values[id as usize]), row(id, turn)));
        values[id as usize] = turn;
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    live.stop();
    project.run(&script);
    let first = |count: u64| (0..count).map(|id| row(id, values[id as usize])).collect::<Value>();
    assert_read_as(&project, &first(300));
    project.run("OPTIMIZE t; VACUUM t");
    // The stop may have cut off a compaction between its vector and its commit. Such an orphan goes only when old.
    let orphans = project.table_files("", ".bin");
    assert!(orphans.len() <= 1, "{orphans:?}");
    for name in orphans {
        let path = project.path("warehouse/default/t").join(name);
        std::fs::File::open(path).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    }
    project.run("VACUUM t");
    assert_eq!(project.table_files("", ".bin"), [""; 0]);
    project.append(EVENTS, change(row(299, 0), Value::Null));
    project.run(&format!("{script} DELETE FROM t WHERE id > 289"));
    assert!(!project.table_files("", ".bin").is_empty());
    assert_read_as(&project, &first(290));
}

#[test]
#[ignore = "needs Python readers; run scripts/test"]
fn another_engines_commits_reach_the_index_and_the_followers() {
    let (project, table) = (Project::new(), |project: &Project| project.path("warehouse/default/t"));
    let script = mirror(KEY, "write.mode = copy-on-write") + "CREATE TABLE IF NOT EXISTS copy AS TABLE t";
    let row = |id: u64, v: u64| json!({"id": id, "v": v});
    project.append(EVENTS, (1..=4).map(|id| change(Value::Null, row(id, 0))).collect::<String>());
    project.run(&script);
    python("change_table.py", &[&table(&project)]);
    project.append(
        EVENTS,
        change(row(3, 0), row(3, 1)) + &change(row(5, 50), row(5, 1)) + &change(row(6, 60), Value::Null),
    );
    project.run(&script);
    assert_read_as(&project, &json!([row(2, 20), row(3, 1), row(4, 0), row(5, 1)]));
    assert_eq!(project.rows("SELECT * FROM copy ORDER BY id"), json!([[2, 20], [3, 1], [4, 0], [5, 1]]));
}
