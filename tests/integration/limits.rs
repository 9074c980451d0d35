use serde_json::json;

use crate::support::*;

fn nested(depth: usize) -> String {
    format!("{}1{}", "{\"a\":".repeat(depth), "}".repeat(depth))
}

#[test]
fn an_oversized_record_is_rejected_by_name_without_being_held() {
    let project = Project::new();
    let huge = format!("{{\"id\":9,\"text\":\"{}\"}}", "x".repeat(3 << 20));
    project.append(
        EVENTS,
        format!("{{\"id\":1}}\n{huge}\n{{\"id\":9,\"text\":\"{}\"}}\n{{\"id\":2}}\nbad\n", "y".repeat(2000)),
    );
    project.append("src/app/events/b.json", format!("[{huge},{{\"id\":3}}]"));
    project.run(&sync("'limits.record-size' = '1 KiB'").repeat(2));
    assert_eq!(project.ids(), json!([1, 2, 3]));
    let oversized = "SELECT length(payload) FROM t__rejected WHERE error LIKE '%limits.record-size% is 1 KiB'";
    assert_eq!(project.column(oversized), json!([1024, 1024, 1024]));
    assert_eq!(
        project.column("SELECT position FROM t__rejected WHERE payload = 'bad'"),
        json!(["src/app/events/a.json, line 5"])
    );
}

#[test]
fn the_deepest_record_is_stored_and_a_deeper_one_rejected() {
    let project = Project::new();
    project.append(EVENTS, format!("{}\n{}\n", nested(64), nested(65)));
    assert_mentions(&project.run(&sync("")), &["deeper than 64", "limits.depth"]);
    let innermost = project.column(&format!("SELECT a{} FROM t", "['a']".repeat(32)));
    assert_eq!(innermost, json!([nested(31)]));
}

#[test]
fn keys_that_are_data_stop_at_the_column_limit_and_fit_a_map() {
    let project = Project::new();
    project.append(
        EVENTS,
        (0..30).map(|n| format!("{{\"id\":{n},\"scores\":{{\"user{n}\":{n}}}}}\n")).collect::<String>(),
    );
    let error = project.fails(&sync("'limits.columns' = '12'"));
    assert_mentions(&error, &["limits.columns", "`scores MAP<STRING, STRING>`", "line 11"]);
    assert_eq!(project.count("t"), 10);
    project.run(&format!(
        "DROP TABLE t; {}",
        sync("'limits.columns' = '12'").replace("t WITH", "t (scores MAP<STRING, INT>) WITH")
    ));
    assert_eq!(project.column("SELECT scores['user29'] FROM t WHERE id = 29"), json!([29]));
}

#[test]
fn one_record_that_is_wider_than_the_limit_stops_nothing() {
    let project = Project::new();
    let wide: serde_json::Map<_, _> = (0..2001).map(|n| (format!("c{n}"), n.into())).collect();
    project.append(EVENTS, format!("{{\"id\":1}}\n{}\n{{\"id\":2}}\n", json!(wide)));
    assert_mentions(&project.run(&sync("")), &["'limits.columns' is 2000"]);
    assert_eq!(project.rows("SELECT * FROM t"), json!([[1], [2]]));
}

#[test]
fn a_long_statement_is_refused_by_name() {
    let project = Project::new();
    let select = format!("SELECT length('{}') AS n", "x".repeat(1 << 20));
    project.write("long.sql", &select);
    assert_mentions(&project.call(&["sql", "-f", "long.sql"]).err, &["longer than 1 MiB", "limits.statement-size"]);
    assert_eq!(
        project.call(&["sql", "-f", "long.sql", "--set", "limits.statement-size=2MiB", "--format", "csv"]).out,
        "n\n1048576\n"
    );
    assert_mentions(
        &project.fails(&format!("SELECT {}1{}", "(".repeat(5000), ")".repeat(5000))),
        &["nests too deeply"],
    );
}

#[test]
fn a_partition_for_each_row_needs_few_open_files_and_gets_a_warning() {
    let project = Project::new();
    project.append(
        EVENTS,
        (0..300).map(|n| format!("{{\"id\":{n},\"at\":\"2025-03-09 10:00:00.{n:03}\"}}\n")).collect::<String>(),
    );
    let script = format!("{CATALOG} CREATE TABLE t (at TIMESTAMP) PARTITIONED BY (at) AS TABLE src.app.events");
    let mut command = std::process::Command::new("sh");
    command.args(["-c", "ulimit -n 64 && exec \"$0\" sql -e \"$1\"", env!("CARGO_BIN_EXE_freshet"), &script]);
    let outcome = Project::finish(command.current_dir(project.path(".")).env_remove("FRESHET_WAREHOUSE"));
    assert_mentions(&outcome.err, &["becomes a partition", "more than 100 partitions", "300 rows committed"]);
    assert_eq!(project.column("SELECT id FROM t WHERE at = TIMESTAMP '2025-03-09 10:00:00.299'"), json!([299]));
}

#[test]
fn a_sort_larger_than_the_memory_limit_spills() {
    let sorted = "SELECT value, md5(CAST(value AS STRING)) AS h FROM range(700000) ORDER BY h";
    let outcome = Project::new().call(&[
        "sql",
        "--memory-limit",
        "128MiB",
        "--format",
        "csv",
        "-e",
        &format!("CREATE TABLE t AS {sorted}; SELECT count(*) n FROM t"),
    ]);
    assert_eq!(outcome.out, "n\n700000\n", "{}", outcome.err);
}

#[test]
#[cfg(target_os = "linux")]
fn the_longest_list_of_values_stays_within_a_small_memory_limit() {
    let project = Project::new();
    let rows: Vec<_> = (0..87_000).map(|id| format!("({id},'x')")).collect();
    let script = format!("CREATE TABLE l (a INT, b STRING); INSERT INTO l VALUES {}; {}", rows.join(","), sync(""));
    project.write("a.sql", script);
    project.append(EVENTS, numbered(0..1));
    let live = project.spawn(&mut project.command(&["run", "a.sql", "--memory-limit", "256MiB"]));
    eventually(|| project.path("warehouse/default/t/_delta_log").exists());
    // The pages of the program itself, which is large in a test, are left out.
    let status = std::fs::read_to_string(format!("/proc/{}/status", live.id())).unwrap();
    let kib = |name| {
        status.lines().find_map(|line| line.strip_prefix(name)?.trim_end_matches("kB").trim().parse::<u64>().ok())
    };
    assert!(kib("VmHWM:").unwrap() - kib("RssFile:").unwrap() < 200 << 10, "{status}");
    assert_eq!(project.count("l"), 87_000);
}

#[test]
fn a_chain_too_long_to_plan_is_refused() {
    let project = Project::new();
    for link in ["+1", "::INT", "[]", " UNION SELECT 1"] {
        project.write("long.sql", format!("SELECT 1::INT{}", link.repeat(20_000)));
        let outcome = project.call(&["sql", "-f", "long.sql"]);
        assert_eq!(outcome.code, Some(1));
        assert_mentions(&outcome.err, &["chain of more than 10000"]);
    }
}

#[test]
fn sparse_records_of_a_wide_table_are_each_stored_once() {
    let project = Project::new();
    let record =
        |id| if id % 1000 == 999 { "bad\n".into() } else { format!("{{\"id\":{id},\"c{}\":{id}}}\n", id % 600) };
    project.append(EVENTS, (0..600).map(record).collect::<String>());
    project.run(&sync(""));
    project.append(EVENTS, (600..6000).map(record).collect::<String>());
    project.run(&sync(""));
    let totals = "SELECT count(*) AS n, count(DISTINCT id) AS ids, sum(c7) AS c7 FROM t";
    assert_eq!((project.rows(totals), project.count("t__rejected")), (json!([[5994, 5994, 27_070]]), 6));
}
