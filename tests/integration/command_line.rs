use serde_json::json;

use crate::support::*;

#[test]
fn rows_go_to_standard_output_in_each_format_and_nothing_else_does() {
    let project = Project::new();
    project.run("CREATE TABLE t (a BIGINT, b STRING)");
    let print = |format| project.call(&["sql", "--format", format, "-e", "SELECT * FROM t ORDER BY a"]).out;
    assert_eq!(print("csv"), "a,b\n");
    let insert = project.call(&["sql", "-e", "INSERT INTO t VALUES (1, 'x,\"y\"'), (2, NULL), (3, '')"]);
    assert_eq!((insert.out.as_str(), insert.err.as_str()), ("", "t: 3 rows inserted\n"));
    assert_eq!(print("csv"), "a,b\n1,\"x,\"\"y\"\"\"\n2,\n3,\"\"\n");
    assert_eq!(print("json"), "{\"a\":1,\"b\":\"x,\\\"y\\\"\"}\n{\"a\":2,\"b\":null}\n{\"a\":3,\"b\":\"\"}\n");
    assert_mentions(&print("table"), &["| a | b     |", "| 2 | NULL  |"]);
}

#[test]
fn an_error_shows_its_place_and_the_script_stops_there() {
    let project = Project::new();
    project.append(EVENTS, "{\"id\":1,\"cents\":5}\n");
    let script = format!(
        "\u{feff}{CATALOG}\r\nCREATE TABLE t AS\r\n  SELECT id, cents / 100 FROM src.app.events;\r\nCREATE TABLE later (a INT)"
    );
    project.write("shop.sql", script);
    let outcome = project.call(&["run", "--once", "shop.sql"]);
    assert_eq!(outcome.code, Some(1));
    insta::assert_snapshot!(outcome.err, @r"
    error: the expression `cents / 100` has no name
      --> shop.sql:3:14
     3 |   SELECT id, cents / 100 FROM src.app.events;
       |              ^^^^^^^^^^^
    hint: give it one, as in `cents / 100 AS name`
    ");
    assert_eq!(project.rows("SHOW TABLES"), json!([]));
}

#[test]
fn wrong_usage_exits_with_two() {
    for arguments in [
        &["run"][..],
        &["sql", "--format", "xml"],
        &["sql", "--set", "x"],
        &["sql", "--memory-limit", "lots"],
        &["nap"],
    ] {
        assert_eq!(Project::new().call(arguments).code, Some(2), "{arguments:?}");
    }
}

#[test]
fn statements_come_from_standard_input_and_settings_from_the_command_line() {
    let project = Project::new();
    project.write("in.sql", "CREATE TABLE t AS SELECT HOUR(TO_TIMESTAMP_LTZ(0, 0)) AS h; SELECT * FROM t");
    let mut command = project.command(&["sql", "--format", "csv", "--set", "table.local-time-zone=Asia/Tokyo"]);
    command.env("FRESHET_WAREHOUSE", "lake").stdin(std::fs::File::open(project.path("in.sql")).unwrap());
    assert_eq!(Project::finish(&mut command).out, "h\n9\n");
    assert!(project.path("lake/default/t/_delta_log").is_dir());
}

#[test]
fn check_shows_the_plan_and_writes_nothing() {
    let project = Project::new();
    project.append("jobs/src/db1/user_1/a.json", "{\"id\":1}\n");
    project.append("jobs/src/db2/user_2/a.json", "{\"id\":2,\"vip\":true}\n");
    project.write(
        "jobs/users.sql",
        format!("{CATALOG} CREATE TABLE users AS TABLE `src.db*.user_*`; SELECT vip FROM users"),
    );
    let outcome = project.call(&["check", "jobs/users.sql", "--format", "csv"]);
    assert_eq!(outcome.code, Some(0), "{}", outcome.err);
    assert_mentions(
        &outcome.out,
        &["matched,src.db1.user_1\nmatched,src.db2.user_2", "column,vip BOOLEAN", "dataflow,read", "query,vip"],
    );
    assert!(!project.path("warehouse").exists());
}

#[test]
fn check_plans_a_change_of_a_table_that_it_has_not_created() {
    let project = Project::new();
    project.write("a.sql", "CREATE TABLE t (a INT); UPDATE t SET a = a + 1; DELETE FROM t WHERE nope = 1");
    let outcome = project.call(&["check", "a.sql"]);
    assert_eq!(outcome.code, Some(1));
    assert_mentions(&outcome.err, &["unknown column `nope`", "the columns are `a`"]);
}

#[test]
fn references_are_stored_unresolved_and_secrets_are_never_shown() {
    let project = Project::new();
    project.append("one/app/events/a.json", numbered(0..1));
    project.append("two/app/events/a.json", numbered(0..2));
    project.run("CREATE CATALOG src WITH (type = filesystem, path = '${env:WHERE}')");
    assert_mentions(&project.fails("SELECT * FROM src.app.events"), &["`WHERE` is not set"]);
    let count = |place| {
        Project::finish(
            project
                .command(&["sql", "--format", "csv", "-e", "SELECT count(*) n FROM src.app.events"])
                .env("WHERE", place),
        )
        .out
    };
    assert_eq!((count("one"), count("two")), ("n\n1\n".into(), "n\n2\n".into()));

    let options = "connector = kafka, topic = t, format = json, 'properties.bootstrap.servers' = '127.0.0.1:1', 'properties.sasl.password' = 'hunter2'";
    let shown = project.rows(&format!("CREATE TABLE s (id INT) WITH ({options}); SHOW CREATE TABLE s")).to_string();
    let errors = [
        format!("CREATE TABLE u (id INT) WITH (oops = 1, {options})"),
        format!("CREATE TABLE u (id INT,,) WITH ({options})"),
    ];
    for text in errors.iter().map(|sql| project.fails(sql)).chain([shown]) {
        assert!(!text.contains("hunter2"), "{text}");
    }
}

#[test]
fn applying_a_changed_file_again_warns_and_names_the_cure() {
    let project = Project::new();
    project.append(EVENTS, numbered(0..1));
    let script = format!(
        "{CATALOG} CREATE TABLE IF NOT EXISTS plain (a INT); CREATE TABLE IF NOT EXISTS t AS SELECT id FROM src.app.events"
    );
    project.run(&script);
    assert!(!project.run(&script).contains("warning"));
    let edited = script
        .replace("'src'", "'src', format = json")
        .replace("a INT", "a INT, b INT")
        .replace("SELECT id", "SELECT id + 1 AS id");
    assert_mentions(
        &project.run(&edited),
        &["CREATE OR REPLACE CATALOG", "ALTER TABLE plain ADD COLUMN (b INT)", "affects later records"],
    );
}

#[test]
fn a_live_run_waits_for_a_first_record_without_holding_up_other_pipelines() {
    let project = Project::new();
    project.append(EVENTS, "");
    project.append("src/app/other/a.json", numbered(0..1));
    assert_mentions(&project.fails(&sync("")), &["no record"]);
    let live = project.start(&format!(
        "{} CREATE TABLE other WITH ('checkpoint.interval' = '50ms') AS TABLE src.app.other",
        sync("")
    ));
    live.says("t: waiting");
    eventually(|| project.count("other") == 1);
    project.append(EVENTS, numbered(0..2));
    eventually(|| project.count("t") == 2);
    let caught_up = json!([["other", "running", 1, 0], ["t", "running", 2, 0]]);
    eventually(|| project.rows("SELECT name, state, rows_in, lag FROM system.pipelines") == caught_up);
    drop(live);
    assert_eq!(project.column("SELECT DISTINCT state FROM system.pipelines"), json!(["stopped"]));
}

#[test]
fn a_signal_commits_what_is_buffered() {
    let project = Project::new();
    project.append(EVENTS, numbered(0..3) + "broken\n");
    let live = project.start(&sync("").replace("50ms", "1 hour"));
    live.says("rejected");
    assert_eq!(project.count("t"), 0);
    live.stop();
    assert_eq!((project.count("t"), project.count("t__rejected")), (3, 1));
}

#[test]
fn a_failing_pipeline_stops_no_other_and_fails_the_run() {
    let project = Project::new();
    project.append(EVENTS, numbered(0..1) + "broken\n");
    let strict = "CREATE TABLE strict WITH ('errors.mode' = 'fail') AS TABLE src.app.events";
    let mut live = project.start(&format!("{} {strict}", sync("")));
    live.says("src/app/events/a.json, line 2");
    project.append(EVENTS, numbered(1..2));
    eventually(|| project.count("t") == 2);
    assert_eq!(
        project.column("SELECT name FROM system.pipelines WHERE state = 'failed' AND error LIKE '%line 2%'"),
        json!(["strict"])
    );
    live.signal("INT");
    assert_eq!(live.exit_code(), Some(1));
}

#[test]
fn a_clusters_processes_listen_on_loopback_by_default() {
    for role in ["scheduler", "executor"] {
        let help = Project::new().call(&["cluster", role, "--help"]).out;
        let (_, about_listen) = help.split_once("--listen <").unwrap();
        let (_, default) = about_listen.split_once("[default: ").unwrap();
        assert!(default.starts_with("127.0.0.1:"), "{help}");
    }
}
