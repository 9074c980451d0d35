//! Databases under the daemon, and the demo that `docker compose` runs.

use std::process::Command;

use serde_json::json;

use super::server::Server;
use crate::{kafka::broker, support::*};

on!([mysql, postgres][a_daemon_resumes_a_mirror_and_lets_others_drop_it]);

fn a_daemon_resumes_a_mirror_and_lets_others_drop_it(server: Server) {
    let project = Project::new();
    server.run("CREATE TABLE a (id INT PRIMARY KEY); CREATE TABLE b (id INT PRIMARY KEY); INSERT INTO a VALUES (1)");
    let mirror =
        format!("CREATE DATABASE m WITH ('checkpoint.interval' = '50ms') AS DATABASE src.{}app", server.prefix);
    project.run(&(server.catalog("") + &mirror));
    let daemon = project.serve();
    server.run("INSERT INTO a VALUES (2); CREATE TABLE c (id INT PRIMARY KEY); INSERT INTO c VALUES (1)");
    daemon.counts("m.a", 2);
    daemon.counts("m.c", 1);

    project.run("ALTER PIPELINE m.a SUSPEND");
    server.run("INSERT INTO a VALUES (3); INSERT INTO b VALUES (1)");
    daemon.counts("m.b", 1);
    assert_eq!(daemon.rows("SELECT count(*) FROM m.a"), json!([[2]]));
    project.run("ALTER PIPELINE m.a RESUME");
    assert_eq!(daemon.rows("WAIT FOR PIPELINE m.a; VERIFY TABLE m.a"), json!([["ok", 0, 0]]));

    assert!(!server.is_postgres() || server.slots().len() == 1);
    project.run("DROP DATABASE m CASCADE");
    assert!(!server.is_postgres() || server.slots().is_empty());
    assert!(!daemon.live.log().contains("error"), "{}", daemon.live.log());
    daemon.live.stop();
}

#[test]
#[ignore = "needs Kafka and MySQL; run scripts/test"]
fn the_demo_shows_data_flowing() {
    let server = Server::new("mysql");
    let (project, demo, topic) =
        (Project::new(), repository().join("deploy/demo"), broker::Topic::named("demo_clicks", 2, &[]));
    let produce = |name: &str| Project::finish(Command::new(demo.join(name)).arg("40")).out;
    server.run(&std::fs::read_to_string(demo.join("mysql/1-shards.sql")).unwrap());
    topic.send(0, produce("clicks").lines());
    let mut command =
        project.command(&["serve", "--pg-listen", "127.0.0.1:0", "--http-listen", "127.0.0.1:0", "--pipelines"]);
    command.arg(demo.join("pipelines")).env("KAFKA_BROKERS", broker::variable("")).env("MYSQL_USER", "freshet");
    command
        .env("MYSQL_ADDRESS", format!("127.0.0.1:{}", server.variable("PORT")))
        .env("MYSQL_PASSWORD", server.variable("PASSWORD"));
    let daemon = project.serve_by(command.env_remove("FRESHET_PASSWORD"));
    topic.send(1, produce("clicks").lines());
    server.run(&produce("orders"));
    daemon.comes_to("SELECT sum(clicks), sum(orders) > 0 FROM countries", json!([[80, true]]));
    assert_eq!(daemon.rows("WAIT FOR PIPELINE orders; VERIFY TABLE orders"), json!([["ok", 0, 0]]));
}
