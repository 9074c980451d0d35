//! The API, the metrics and the log.

use std::io::Write;

use serde_json::{Value, json};

use super::harness::connect;
use crate::support::*;

#[test]
fn a_request_gives_the_rows_of_its_last_statement() {
    let project = Project::new();
    let daemon = project.serve();
    let sql = "CREATE TABLE t (a BIGINT, b ROW<c STRING>); INSERT INTO t VALUES (9007199254740993, NULL); SELECT 1; SELECT * FROM t";
    assert_eq!(
        daemon.post(json!({"sql": sql})),
        (200, json!({"columns": ["a", "b"], "rows": [[9007199254740993u64, null]]}))
    );
    assert_eq!(daemon.post(json!({"sql": "SELECT 1; SET dt.args.x = 1"})).1, json!({"columns": [], "rows": []}));
    assert_mentions(&daemon.fails("SELECT SESSION_CONFIGS()['dt.args.x']"), &["is not set"]);
    assert_mentions(&daemon.fails("SELECT a / 0 FROM t; DROP TABLE t"), &["zero"]);
    assert_mentions(
        daemon.post(json!({"sql": "SET 'parallelism.default' = 1"})).1["warnings"][0].as_str().unwrap(),
        &["no effect"],
    );

    let (sql, text) = (
        "SET dt.args.x = $1; SELECT SESSION_CONFIGS()['dt.args.x'], $2, $3, $4, count(*) FROM t",
        "'; DROP TABLE t; --",
    );
    assert_eq!(
        daemon.post(json!({"sql": sql, "parameters": [text, -1.5, true, null]})).1["rows"],
        json!([[text, -1.5, true, null, 1]])
    );
    let endless = json!({"sql": "SELECT * FROM generate_series(1, 1000000000000000)", "max_rows": 2});
    assert_eq!(daemon.post(endless).1, json!({"columns": ["value"], "rows": [[1], [2]], "truncated": true}));
    assert_mentions(&daemon.fails("SELECT repeat('x', 1000000) FROM generate_series(1, 40)"), &["more than 32 MiB"]);
}

#[test]
fn bad_and_silent_requests_harm_no_one() {
    let project = Project::new();
    let daemon = project.serve_by(&mut project.serve_command(&["--max-connections", "1"]));
    let open = |start: &str| {
        let mut stream = connect(&daemon.http_address);
        stream.write_all(start.as_bytes()).unwrap();
        stream
    };
    let post = |size| format!("POST /api/v1/sql HTTP/1.1\r\nHost: localhost\r\nContent-Length: {size}\r\n\r\n");
    let _silent: Vec<_> =
        (0..100).flat_map(|_| [open(""), open("GET / HT"), open(&post(10)), open("\0\0\r\n\r\n")]).collect();
    for body in [
        "",
        "{",
        "[1]",
        r#"{"sql": 1}"#,
        r#"{"sq": ""}"#,
        r#""password = hunter22""#,
        r#"{"sql": "SELECT $1", "parameters": [[]]}"#,
    ] {
        let (status, answer) = daemon.request("POST /api/v1/sql", &[], body);
        assert!(status == 400 && !answer.contains("hunter22"), "{answer}");
    }
    assert_eq!(daemon.request("POST /api/v1/sql", &[], &" ".repeat(17 << 20)).0, 413);
    assert_eq!(
        [daemon.request("GET /api/v1/sql", &[], "").0, daemon.request("GET /../Cargo.toml", &[], "").0],
        [405, 404]
    );

    let endless = json!({"sql": "SELECT sum(value) FROM generate_series(1, 1000000000000000)"}).to_string();
    let impatient = open(&(post(endless.len()) + &endless));
    eventually(|| daemon.get("/metrics").contains("freshet_statements_total 1"));
    assert_eq!(daemon.post(json!({"sql": "SELECT 1"})).0, 503);
    drop(impatient);
    daemon.comes_to("SELECT 1", json!([[1]]));
}

#[test]
fn monitors_see_what_the_openapi_document_says() {
    let project = Project::new();
    project.write(EVENTS, numbered(0..3) + "oops\n");
    let total = "CREATE DYNAMIC TABLE total WITH (freshness = 'upstream') AS SELECT count(*) AS n FROM t";
    project.pipeline_file("a", &(sync(r#"'pipeline.name' = 'a"b\c'"#) + total));
    let daemon = project.serve_by(&mut project.serve_command(&["--log-format", "json"]));
    daemon.comes_to("SELECT n FROM total", json!([[3]]));

    let document = daemon.list("openapi.json");
    for (path, _) in document["paths"].as_object().unwrap().iter().filter(|(_, own)| own["get"].is_object()) {
        daemon.get(path);
    }
    let keys = |object: &Value| object.as_object().unwrap().keys().cloned().collect::<Vec<_>>();
    for (list, schema) in [("pipelines", "Pipeline"), ("dynamic-tables", "DynamicTable"), ("files", "File")] {
        assert_eq!(keys(&daemon.list(list)[0]), keys(&document["components"]["schemas"][schema]["properties"]));
    }
    let (pipeline, table) = (&daemon.list("pipelines")[0], &daemon.list("dynamic-tables")[0]);
    assert_eq!(
        json!([pipeline["rows_in"], pipeline["rows_rejected"], pipeline["lag"], table["sources"]]),
        json!([3, 1, 0, ["t"]])
    );

    let (metrics, manual) =
        (daemon.get("/metrics"), std::fs::read_to_string(repository().join("docs/operations.md")).unwrap());
    let counts = ["rows_committed_total@ 3", "rows_rejected_total@ 1", "bytes_read_total@ ", "commit_seconds_count@ "];
    assert_mentions(
        &metrics,
        &counts.map(|own| own.replace('@', r#"{pipeline="a\"b\\c"}"#)).each_ref().map(String::as_str),
    );
    assert_mentions(
        &metrics,
        &[r#"refresh_seconds_count{table="total"}"#, "staleness_seconds{", "pipeline_lag{", "memory_resident_bytes "],
    );
    for name in metrics.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()) {
        assert_mentions(&manual, &[&format!("`{}`", name.strip_prefix("freshet_").unwrap())]);
    }
    daemon.rows("DROP TABLE total; DROP TABLE t");
    assert!(!daemon.get("/metrics").contains("total\"") && !daemon.get("/metrics").contains("pipeline="));

    let lines: Vec<Value> = daemon.live.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(lines.iter().all(|line| keys(line) == ["time", "level", "message"]));
    assert!(lines.iter().any(|line| line["level"] == "warning"));
}
