//! Who may connect, and what a client may reach.

use std::os::unix::fs::symlink;

use serde_json::json;

use crate::support::*;

const PASSWORD: &str = "correct hörse";

#[test]
fn listening_beyond_loopback_needs_a_password() {
    let project = Project::new();
    for flag in ["--pg-listen", "--http-listen"] {
        let outcome = Project::finish(project.command(&["serve", flag, "0.0.0.0:0"]).env_remove("FRESHET_PASSWORD"));
        assert_eq!(outcome.code, Some(1));
        assert_mentions(&outcome.err, &["needs a password", "FRESHET_PASSWORD"]);
    }
    assert_mentions(&Project::finish(project.serve_command(&[]).env("FRESHET_PASSWORD", "")).err, &["is empty"]);
    let daemon = project.serve();
    assert_mentions(
        &project.call(&["serve", "--pg-listen", &daemon.sql_address]).err,
        &["cannot listen", "--pg-listen"],
    );
}

#[test]
fn a_password_guards_all_but_the_probes() {
    let project = Project::new();
    let daemon = project.serve_by(project.serve_command(&[]).env("FRESHET_PASSWORD", PASSWORD));
    let token = format!("Authorization: Bearer {PASSWORD}");
    for path in
        ["/", "/metrics", "/api/v1/pipelines", "/api/v1/dynamic-tables", "/api/v1/files", "/api/v1/openapi.json"]
    {
        let statuses = [&[][..], &[&token[..token.len() - 1]], &[&token]]
            .map(|own| daemon.request(&format!("GET {path}"), own, "").0);
        assert_eq!(statuses, [401, 401, 200], "{path}");
    }
    assert_eq!(daemon.request("POST /api/v1/sql", &[], r#"{"sql": "SELECT 1"}"#).0, 401);
    assert_eq!([daemon.get("/healthz"), daemon.get("/readyz")], ["ok\n", "ready\n"]);

    let log_in = |password| {
        Project::finish(
            project.command(&["sql", "--connect", &daemon.url(), "-e", "SELECT 1"]).env("FRESHET_PASSWORD", password),
        )
    };
    assert_eq!(log_in(PASSWORD).code, Some(0));
    assert_mentions(&log_in("wrong one").err, &["authentication failed"]);
    assert!(!daemon.live.log().contains("hörse"));
}

#[test]
fn other_origins_and_hosts_are_refused() {
    let project = Project::new();
    let daemon = project.serve_by(&mut project.serve_command(&["--allow-host", "freshet.test"]));
    let status = |headers: &[&str]| daemon.request("POST /api/v1/sql", headers, r#"{"sql": "SELECT 1"}"#).0;
    let foreign =
        ["Origin: http://other.test", "Origin: null", "Origin: http://127.0.0.1:1", "Sec-Fetch-Site: cross-site"];
    for header in foreign.into_iter().chain([
        "Host: other.test",
        "Host: localhost.other.test",
        "Host: a@localhost",
        "Host: 192.0.2.1",
    ]) {
        assert_eq!(status(&[header]), 403, "{header}");
    }
    assert_eq!(status(&["Host: other.test", "Origin: http://other.test"]), 403);
    assert_eq!(status(&[&format!("Origin: http://{}", daemon.http_address)]), 200);
    assert_eq!(status(&["Host: freshet.test", "Origin: https://freshet.test"]), 200);
    assert_eq!(status(&["Host: localhost:1"]), 200);
}

#[test]
fn clients_reach_only_the_files_that_are_allowed() {
    let project = Project::new();
    project.write(EVENTS, numbered(0..1));
    for folder in ["private", "src-private"] {
        project.write(&format!("{folder}/app/events/a.json"), numbered(0..2));
    }
    project.pipeline_file("a", "CREATE CATALOG trusted WITH (type = filesystem, path = '../private')");
    let daemon = project.serve();
    daemon.rows(CATALOG);
    daemon.counts("src.app.events", 1);
    daemon.counts("trusted.app.events", 2);

    symlink(project.path("private"), project.path("src/link")).unwrap();
    let paths = [
        "private",
        "src-private",
        "src/../private",
        "src/none/../../private",
        "src/link",
        "warehouse/_freshet/catalog.db",
        ".",
    ];
    for path in paths.map(String::from).into_iter().chain([format!("file://{}", project.path("private").display())]) {
        for sql in [
            "CREATE CATALOG c WITH (type = filesystem, PATH = '@')",
            "CREATE TABLE s WITH (connector = filesystem, format = raw, path = '@')",
            "SELECT * FROM src.app.events /*+ OPTIONS(path = '@') */",
            "EXPLAIN CREATE TABLE t AS TABLE src.app.events /*+ OPTIONS(path = '@') */",
            "CREATE DATABASE d AS DATABASE src.app /*+ OPTIONS(path = '@') */",
            "CREATE CATALOG c WITH (type = kafka, 'properties.ssl.ca.location' = '@')",
            "CREATE CATALOG c WITH (type = postgres, 'debezium.database.sslrootcert' = '@')",
        ] {
            assert_mentions(&daemon.fails(&sql.replace('@', &path)), &["a client may not reach", "--allow-path"]);
        }
    }
    std::fs::remove_file(project.path("src/link")).unwrap();
    daemon.rows("CREATE VIEW v AS SELECT * FROM trusted.app.events /*+ OPTIONS(path = 'src') */");
    symlink(project.path("private/app/events/a.json"), project.path("src/app/events/b.json")).unwrap();
    for table in ["src.app.events", "v"] {
        assert_mentions(&daemon.fails(&format!("SELECT * FROM {table}")), &["leads out"]);
    }
    assert_mentions(
        &daemon.fails("CREATE CATALOG c WITH (type = kafka, 'properties.plugin.library.paths' = x)"),
        &["runs code"],
    );
    assert_mentions(&daemon.fails("SET 'limits.statement-size' = '1 GiB'"), &["may not raise"]);
}

#[test]
fn clients_use_only_the_secrets_that_are_allowed_and_see_none() {
    let project = Project::new();
    project.write(EVENTS, numbered(0..1));
    project.write("allowed", "json");
    project.write("private", "from-a-file");
    let login = "hostname = '127.0.0.1', port = 1, username = u, password";
    let declared = "connector = 'mysql-cdc', 'database-name' = a, 'table-name' = b";
    project.pipeline_file("a", &format!("CREATE CATALOG db WITH (type = mysql, {login} = '${{env:PRIVATE}}'); CREATE TABLE s (a INT) WITH ({declared}, {login} = 'written-out'); CREATE TABLE t AS TABLE db.a.b"));
    project
        .pipeline_file("b", &format!("CREATE CATALOG broken WITH (type = mysql, {login} = 'in-a-broken-file' oops)"));
    let mut command = project.serve_command(&["--allow-secret", "FORMAT", "--allow-secret", "allowed"]);
    let daemon = project.serve_by(command.envs([("FORMAT", "json"), ("PRIVATE", "from-a-variable")]));
    daemon.rows(CATALOG);
    let query = |value| format!("SELECT id FROM src.app.events /*+ OPTIONS(format = '{value}') */");
    for value in ["${env:FORMAT}", "${file:allowed}"] {
        assert_eq!(daemon.rows(&query(value)), json!([[0]]));
    }
    let mut seen = String::new();
    for value in ["${env:PRIVATE}", "${file:private}", "${env:FORMAT}${env:PRIVATE}", "${file:src/app/events/a.json}"] {
        for sql in [query(value), format!("SET pipeline.name = '{value}'")] {
            seen += &daemon.fails(&sql);
            assert!(seen.ends_with("--allow-secret for it, or put the statement in a pipeline file"), "{seen}");
        }
    }
    for sql in ["SELECT * FROM db.a.b /*+ OPTIONS(port = 2) */", "CREATE TABLE mine WITH (port = 2) LIKE s"] {
        assert_mentions(&daemon.fails(sql), &["where a stored login would go"]);
    }
    daemon.reaches("t", "waiting");
    daemon.rows(&format!("CREATE CATALOG mine WITH (type = mysql, {login} = x)"));
    let trusted = project.fails("SELECT * FROM mine.a.b /*+ OPTIONS(password = '${env:HOME}') */");
    assert_mentions(&trusted, &["that a daemon's client has defined"]);
    seen += &daemon.rows("SHOW CREATE TABLE s").to_string();
    seen.extend(["/metrics", "/api/v1/pipelines", "/api/v1/files"].map(|path| daemon.get(path)));
    seen += &daemon.live.log();
    for secret in ["from-a-file", "from-a-variable", "written-out", "in-a-broken-file"] {
        assert!(!seen.contains(secret), "{seen}");
    }
}

#[test]
fn a_password_in_a_clients_view_stays_masked_after_a_restart() {
    let project = Project::new();
    project.write(EVENTS, numbered(0..1));
    let hint = "/*+ OPTIONS('avro-confluent.bearer-auth.token' = 'hunter22') */";
    project.serve().rows(&format!("{CATALOG} CREATE VIEW v AS SELECT id FROM src.app.events {hint} WHERE id = 0"));
    let shown = project.serve().rows("SHOW CREATE VIEW v").to_string();
    assert!(shown.contains("******") && !shown.contains("hunter22"), "{shown}");
}
