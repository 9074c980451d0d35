//! Real Debezium, through Kafka, gives the same rows as the direct path.

use std::process::{Command, Stdio};

use rdkafka::producer::BaseRecord;

use super::server::*;
use crate::{
    kafka::broker::{Topic, catalog},
    support::*,
};

on!([mysql, postgres][its_events_amount_to_the_same_rows]);

fn properties(server: &Server, project: &Project) -> String {
    let (prefix, port, password) = (&server.prefix, server.variable("PORT"), server.variable("PASSWORD"));
    let own = server.either(
        format!(
            "connector.class=io.debezium.connector.mysql.MySqlConnector\ndatabase.server.id=77\ninclude.schema.changes=false
             database.connectionTimeZone=GMT+9\ndatabase.include.list={prefix}app\nsnapshot.locking.mode=none
             schema.history.internal=io.debezium.relational.history.MemorySchemaHistory"
        ),
        format!("connector.class=io.debezium.connector.postgresql.PostgresConnector\ndatabase.dbname={prefix}app\nplugin.name=pgoutput"),
    );
    format!(
        "{own}\nname=peer\ntopic.prefix=peer\ndatabase.hostname=127.0.0.1\ndatabase.port={port}\ndatabase.user=freshet
         database.password={password}\ntombstones.on.delete=false\noffset.storage.file.filename={}",
        project.path("offsets").display()
    )
}

fn its_events_amount_to_the_same_rows(shared: Server) {
    let (project, server, topic) = (Project::new(), shared.private(), Topic::new(1));
    let (moment, instant, bytes) =
        server.either(("DATETIME(6)", "TIMESTAMP(3)", "BLOB"), ("timestamp", "timestamptz", "bytea"));
    let values = "-12.50, 0.1, 'é😀', '2025-03-09', '2025-03-09 10:00:00.000001', '2025-03-09 10:00:00.125', 'bytes'";
    server.run(&format!(
        "CREATE TABLE users (id BIGINT PRIMARY KEY, price DECIMAL(9, 2), ratio DOUBLE PRECISION, name VARCHAR(9), born DATE, seen {moment}, sent {instant}, raw {bytes});
         INSERT INTO users VALUES (1, {values}), (2, {values})"
    ));
    server.run(
        server.either("DO 0", "ALTER DATABASE @app SET datestyle = ISO; ALTER DATABASE @app SET bytea_output = hex"),
    );
    let mirror = server.mirror("default.users", "");
    project.run(&mirror);
    project.write("debezium.properties", properties(&server, &project));
    let words =
        String::from_utf8(Command::new(repository().join("scripts/debezium")).output().unwrap().stdout).unwrap();
    let mut words = words.lines();
    let mut command = Command::new(words.next().unwrap());
    command.args(words).arg(project.path("debezium.properties")).args(["8", "print"]).stdout(Stdio::piped());
    let mut debezium = command.spawn().unwrap();
    let lines = std::io::BufRead::lines(std::io::BufReader::new(debezium.stdout.take().unwrap()));
    for (number, line) in lines.map(Result::unwrap).enumerate() {
        let (key, value) = line.split_once('\t').expect(&line);
        topic.send_record(BaseRecord::to(&topic.name).key(key).payload(value.as_bytes()));
        if number == 1 {
            server.run(&format!("INSERT INTO users VALUES (3, {values}); UPDATE users SET name = NULL WHERE id = 1; DELETE FROM users WHERE id = 2"));
            server.run("UPDATE users SET id = 4 WHERE id = 3; ALTER TABLE users ADD COLUMN extra INT; INSERT INTO users (id, extra) VALUES (5, 5)");
        }
    }
    assert!(debezium.wait().unwrap().success());
    project.run(&format!(
        "{mirror} {} CREATE TABLE peer AS TABLE k.default.`{}` /*+ OPTIONS(format = 'debezium-json') */",
        catalog(),
        topic.name
    ));
    assert_eq!((project.count("t"), all_rows(&project)), (3, project.rows("SELECT * FROM peer ORDER BY id")));
}
