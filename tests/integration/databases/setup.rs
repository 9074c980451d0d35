//! Reaching a server, and what `check` says of one that is not set up.

use serde_json::json;

use super::server::*;
use crate::support::*;

on!([mysql, mariadb, postgres] [tls_and_logins_are_checked, check_prints_the_statements_that_mend_a_server]);

fn tls_and_logins_are_checked(server: Server) {
    server.run("CREATE TABLE users (id INT PRIMARY KEY); INSERT INTO users VALUES (1)");
    let (project, verified) = (Project::new(), "'ssl.mode' = 'verify-full'");
    assert_mentions(&project.fails(&server.mirror("default.users", verified)), &["cannot trust", "ssl.ca.location"]);
    let wrong = server.mirror("default.users", "").replace(server.variable("PASSWORD"), "not-the-word");
    let error = project.fails(&wrong);
    assert!(error.contains("check 'username'") && !error.contains("not-the-word"), "{error}");
    let mirror =
        server.mirror("default.users", &format!("{verified}, 'ssl.ca.location' = '{}'", server.variable("CA")));
    project.run(&mirror);
    server.run("INSERT INTO users VALUES (2)");
    project.run(&mirror);
    server.run("INSERT INTO users VALUES (3)");
    project.run(&server.mirror("default.users", "'ssl.mode' = disable").replace("127.0.0.1", "localhost"));
    assert_eq!(project.ids(), json!([1, 2, 3]));
}

fn check_prints_the_statements_that_mend_a_server(shared: Server) {
    let (project, server) = (Project::new(), shared.private());
    server.run("CREATE TABLE heap (id INT); INSERT INTO heap VALUES (1)");
    server.run(server.either(
        "SET GLOBAL binlog_format = MIXED, GLOBAL binlog_row_image = MINIMAL, GLOBAL binlog_row_metadata = MINIMAL;
         CREATE USER weak IDENTIFIED BY 'a-password'; GRANT SELECT ON *.* TO weak",
        "ALTER SYSTEM SET wal_level = replica",
    ));
    if server.is_postgres() {
        server.run("CREATE ROLE weak LOGIN PASSWORD 'a-password'; ALTER TABLE heap OWNER TO weak");
        server.restart();
    }
    let mirror = server
        .mirror("default.heap", "")
        .replace("= freshet", "= weak")
        .replace(server.variable("PASSWORD"), "a-password");
    project.write("mirror.sql", &mirror);
    let outcome = project.call(&["check", "mirror.sql"]);
    let fixes: Vec<_> = outcome.err.split_once("on the server:\n").expect(&outcome.err).1.lines().collect();
    assert_eq!((outcome.code, fixes.len()), (Some(1), server.either(4, 5)), "{}", outcome.err);
    assert!(project.fails(&mirror).contains("cannot be followed") && project.rows("SHOW TABLES") == json!([]));
    fixes.iter().for_each(|fix| drop(server.run(&fix.replace('@', "@@"))));
    if server.is_postgres() {
        server.restart();
    }
    assert_eq!(project.call(&["check", "mirror.sql"]).code, Some(0));
    project.run(&mirror);
    server.run("UPDATE heap SET id = 2");
    project.run(&mirror);
    assert_eq!(project.ids(), json!([2]));
}

mod filters {
    use super::*;

    on!([mysql, mariadb][what_a_server_keeps_out_of_its_log_is_named]);

    fn what_a_server_keeps_out_of_its_log_is_named(shared: Server) {
        let server = shared.private();
        server.run(
            "CREATE TABLE users (id INT PRIMARY KEY); CREATE DATABASE logged; CREATE TABLE logged.users LIKE users",
        );
        server.restart_with("binlog-do-db = logged\nlog-slave-updates = OFF\n");
        if server.kind == "mariadb" {
            server.run("SET GLOBAL gtid_slave_pos = '1-2-3'");
        }
        assert_mentions(&Project::new().fails(&server.mirror("default.users", "")), &["--binlog-do-db"]);
        assert_mentions(&Project::new().run(&server.mirror("logged.users", "")), &["--log-slave-updates"]);
    }
}
