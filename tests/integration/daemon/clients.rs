//! Real clients: psql, psycopg, the JDBC driver, Chromium and a terminal.

use std::process::Command;

use super::harness::Daemon;
use crate::support::*;

const PASSWORD: &str = "open-sesame";

fn program(name: &str) -> String {
    std::env::var(format!("FRESHET_TEST_{name}")).expect("run this through scripts/test")
}

fn python(file: &str) -> Command {
    let mut command = Command::new(program("CLIENTS_PYTHON"));
    command.arg(repository().join("tests/clients").join(file));
    command
}

#[track_caller]
fn succeeds(command: &mut Command) -> String {
    let outcome = Project::finish(command);
    assert_eq!(outcome.code, Some(0), "{}{}", outcome.out, outcome.err);
    outcome.out
}

fn guarded(project: &Project, flags: &[&str]) -> Daemon {
    project.serve_by(project.serve_command(flags).env("FRESHET_PASSWORD", PASSWORD))
}

fn psql(url: &str, commands: &[&str]) -> Command {
    let mut command = Command::new(program("PSQL"));
    command
        .args([url, "-X", "-A", "-v", "ON_ERROR_STOP=1"])
        .args(commands.iter().flat_map(|own| ["-c", own]))
        .env("PGPASSWORD", PASSWORD);
    command
}

#[test]
#[ignore = "needs psql; run scripts/test"]
fn psql_lists_and_describes_tables_and_runs_a_file() {
    let project = Project::new();
    project.write(EVENTS, numbered(0..2));
    let set =
        "BEGIN STATEMENT SET;\nCREATE TABLE a AS TABLE src.app.events;\nCREATE TABLE b AS TABLE src.app.events;\nEND;";
    let tables = "CREATE TABLE t (id INT NOT NULL, at TIMESTAMP_LTZ); CREATE VIEW v AS SELECT id FROM t; CREATE DATABASE other; CREATE TABLE other.t (x DATE);";
    project.write("a.sql", format!("{CATALOG} {tables}\n{set}"));
    let daemon = guarded(&project, &[]);
    succeeds(psql(&daemon.url(), &[]).arg("-f").arg(project.path("a.sql")));
    let asks = |commands| succeeds(&mut psql(&daemon.url(), commands));
    assert_mentions(&asks(&[r"\dt"]), &["default|a|table", "default|b|table", "default|t|table", "(3 rows)"]);
    assert_mentions(&asks(&[r"\d t"]), &["id|integer||not null|", "at|timestamp with time zone"]);
    assert!(!asks(&[r"\d t"]).contains("date"));
    assert_mentions(
        &asks(&[r"\dv", r"\dn", r"\d other.t", r"\dt+", r"\d+ t", r"\d v"]),
        &["default|v|view", "other|", "x|date"],
    );
    assert_mentions(&asks(&["USE other", r"\dt"]), &["other|t|table", "(1 row)"]);
    assert_mentions(&succeeds(&mut psql(&format!("{}/other", daemon.url()), &["SELECT * FROM t"])), &["x\n(0 rows)"]);
}

#[test]
#[ignore = "needs psql and OpenSSL; run scripts/test"]
fn tls_covers_both_ports() {
    let project = Project::new();
    let make = format!("source '{}/scripts/services.d/common.sh'; make_certificates .", repository().display());
    succeeds(Command::new("bash").args(["-c", &make]).current_dir(project.path("")));
    let daemon = guarded(&project, &["--tls-cert", "server.pem", "--tls-key", "server.key"]);
    let authority = project.path("ca.pem").display().to_string();
    let secure = format!("{}?sslmode=verify-full&sslrootcert={authority}", daemon.url());
    assert_mentions(&succeeds(&mut psql(&secure, &["SELECT 6 * 7"])), &["42"]);
    assert_mentions(
        &Project::finish(&mut psql(&format!("{}?sslmode=disable", daemon.url()), &[""])).err,
        &["takes only TLS"],
    );
    let own = |url: &str| {
        Project::finish(
            project.command(&["sql", "--connect", url, "-e", "SELECT 6 * 7"]).env("FRESHET_PASSWORD", PASSWORD),
        )
    };
    assert_mentions(&own(&secure).out, &["42"]);
    assert_mentions(&own(&daemon.url()).err, &["certificate", "sslrootcert"]);

    let fetch = "import http.client, ssl, sys; c = http.client.HTTPSConnection(sys.argv[1], context=ssl.create_default_context(cafile=sys.argv[2])); \
                 c.request('GET', '/readyz'); print(c.getresponse().read())";
    assert_mentions(
        &succeeds(Command::new(program("CLIENTS_PYTHON")).args(["-c", fetch, &daemon.http_address, &authority])),
        &["ready"],
    );
    succeeds(Command::new("openssl").args(["genrsa", "-out"]).arg(project.path("other.key")));
    let mismatched =
        Project::finish(&mut project.serve_command(&["--tls-cert", "server.pem", "--tls-key", "other.key"]));
    assert_mentions(&mismatched.err, &["--tls-key belongs to --tls-cert"]);
}

#[test]
#[ignore = "needs psycopg; run scripts/test"]
fn psycopg_binds_parameters_and_refreshes_partitions_at_once() {
    let project = Project::new();
    let daemon = guarded(&project, &[]);
    succeeds(python("psycopg_client.py").arg(daemon.url()).env("PGPASSWORD", PASSWORD));
}

#[test]
#[ignore = "needs Java; run scripts/test"]
fn the_jdbc_driver_prepares_batches_and_fetches() {
    let project = Project::new();
    let (daemon, mut java) = (guarded(&project, &[]), Command::new(program("JAVA")));
    java.args(["-cp", &format!("{}/*", program("JDBC"))]).arg(repository().join("tests/clients/JdbcClient.java"));
    succeeds(java.args([&format!("jdbc:postgresql://{}/warehouse", daemon.sql_address), PASSWORD]));
}

#[test]
#[ignore = "needs Chromium; run scripts/test"]
fn the_console_works_in_chromium() {
    succeeds(python("console.py").arg(env!("CARGO_BIN_EXE_freshet")));
}

#[test]
#[ignore = "needs Python; run scripts/test"]
fn the_shell_edits_and_remembers_whole_statements() {
    for is_connected in [false, true] {
        let project = Project::new();
        let (daemon, mut shell) = (project.serve(), python("shell.py"));
        shell
            .arg(env!("CARGO_BIN_EXE_freshet"))
            .args(is_connected.then(|| ["--connect".into(), daemon.url()]).into_iter().flatten());
        succeeds(
            shell
                .current_dir(project.path(""))
                .env("XDG_STATE_HOME", project.path("state"))
                .env_remove("FRESHET_WAREHOUSE"),
        );
    }
}
