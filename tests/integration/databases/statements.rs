//! Databases in each statement that can name one.

use serde_json::json;

use super::server::*;
use crate::{examples::example, support::*};

on!([mysql, postgres] [
    a_catalog_is_listed_and_queried,
    a_declared_source_takes_flinks_options,
    a_database_is_mirrored_through_one_reader,
    a_stopped_member_of_a_set_loses_nothing,
    the_example_runs,
]);

fn a_catalog_is_listed_and_queried(server: Server) {
    let project = Project::new();
    server.run("CREATE TABLE users (id INT PRIMARY KEY, name TEXT); CREATE TABLE user_1 (id INT PRIMARY KEY); CREATE TABLE user_2 (id INT, v INT PRIMARY KEY)");
    server.run("INSERT INTO users VALUES (1, 'a'); CREATE VIEW seen AS SELECT id FROM users");
    project.run(&server.catalog("instance = east"));
    assert!(
        project.column("SHOW DATABASES FROM src").as_array().unwrap().contains(&json!(format!("{}app", server.prefix)))
    );
    assert_eq!(project.column("USE CATALOG src; SHOW TABLES").as_array().unwrap().len(), 3);
    assert_eq!(project.column("DESCRIBE src.default.users"), json!(["id", "name"]));
    assert_eq!(project.rows("SELECT * FROM `east.default.users`"), json!([[1, "a"]]));
    assert_mentions(&project.fails("CREATE TABLE t AS TABLE src.default.`user_*`"), &["has the key (v)", "one key"]);
    project.run("SET 'execution.runtime-mode' = 'batch'; CREATE TABLE t AS TABLE users");
    assert_eq!((project.ids(), project.rows("SHOW PIPELINES")), (json!([1]), json!([])));
    assert!(!server.is_postgres() || server.slots().is_empty());
    project.run("CREATE TABLE empty AS TABLE src.default.user_1");
    assert_mentions(&project.rows("SHOW CREATE TABLE empty").to_string(), &["PRIMARY KEY (id)"]);
}

fn a_declared_source_takes_flinks_options(server: Server) {
    let project = Project::new();
    server.run(
        "CREATE TABLE user_1 (id INT PRIMARY KEY, active BOOLEAN, other INT); INSERT INTO user_1 VALUES (1, true, 0)",
    );
    let own = server.either(
        "'mysql-cdc', 'server-id' = '5400-5404'".into(),
        format!("'postgres-cdc', 'slot.name' = {0}slot, 'schema-name' = '{0}.*'", server.prefix),
    );
    let script = format!(
        "CREATE TABLE IF NOT EXISTS s (id BIGINT, active BOOLEAN, origin STRING METADATA FROM 'table_name', at TIMESTAMP_LTZ METADATA FROM 'op_ts',
           PRIMARY KEY (id) NOT ENFORCED) WITH ('connector' = {own}, {}, 'table-name' = 'user_[0-9]+', 'scan.startup.mode' = 'latest-offset');
         CREATE TABLE IF NOT EXISTS t AS SELECT id, origin, at > TIMESTAMP '2025-01-01 00:00:00' AS is_recent FROM s WHERE active",
        server.options()
    );
    project.run(&script);
    server.run("INSERT INTO user_1 VALUES (2, true, 0), (3, true, 0); UPDATE user_1 SET active = false WHERE id = 3");
    project.run(&script);
    assert_eq!(all_rows(&project), json!([[2, "user_1", true]]));
}

fn a_database_is_mirrored_through_one_reader(shared: Server) {
    let (project, server) = (Project::new(), shared.private());
    let create = |name: &str| {
        server.run(&format!("CREATE TABLE {name} (id INT PRIMARY KEY, v INT); INSERT INTO {name} VALUES (1, 1)"))
    };
    for name in ["busy", "idle", "failing", "tmp_1"] {
        create(name);
    }
    let statement =
        "CREATE DATABASE IF NOT EXISTS d WITH ('checkpoint.interval' = '50ms', 'schema.change.behavior' = exception)
                     AS DATABASE src.default INCLUDING ALL TABLES EXCLUDING TABLE 'tmp_*'";
    let script = server.catalog("") + statement;
    project.run(&script);
    assert_eq!(project.column("SHOW TABLES FROM d"), json!(["busy", "failing", "idle"]));
    let commits = || std::fs::read_dir(project.path("warehouse/d/idle/_delta_log")).unwrap().count();
    let (mut live, before) = (project.start(&script), commits());
    server.run("ALTER TABLE failing DROP COLUMN v; INSERT INTO failing VALUES (2)");
    live.says("no longer has the column `v`");
    create("later");
    server.run("INSERT INTO busy VALUES (2, 2)");
    eventually(|| project.count("d.later") == 1);
    project.run("WAIT FOR PIPELINE d.busy; WAIT FOR PIPELINE d.idle");
    assert_mentions(&project.fails("WAIT FOR PIPELINE d.failing"), &["has stopped", "`v`"]);
    assert_eq!((project.count("d.busy"), commits()), (2, before));
    let readers = server.either(
        "SELECT count(*) FROM information_schema.processlist WHERE command LIKE 'Binlog Dump%'",
        "SELECT count(*) FROM pg_replication_slots",
    );
    eventually(|| server.run(readers) == ["1"]);

    server.run("DELETE FROM busy WHERE id = 1");
    project.run("DELETE FROM d.busy WHERE id = 2; ALTER PIPELINE d.busy RESNAPSHOT; DROP TABLE d.failing");
    assert_eq!(project.column("SELECT id FROM d.busy"), json!([2]));
    if server.is_postgres() {
        let end = server.run("INSERT INTO tmp_1 VALUES (2); SELECT pg_current_wal_lsn()").remove(0);
        eventually(|| server.run(&format!("SELECT confirmed_flush_lsn >= '{end}' FROM pg_replication_slots")) == ["t"]);
    }
    live.signal("TERM");
    assert_eq!(live.exit_code(), Some(1));
    project.run("DROP DATABASE d CASCADE");
    assert!(
        !server.is_postgres()
            || (server.slots().is_empty() && server.run("SELECT pubname FROM pg_publication").is_empty())
    );
}

fn a_stopped_member_of_a_set_loses_nothing(server: Server) {
    let project = Project::new();
    server.run("CREATE TABLE a (id INT PRIMARY KEY); CREATE TABLE b (id INT PRIMARY KEY); INSERT INTO a VALUES (1)");
    let [first, second] = [
        "CREATE TABLE IF NOT EXISTS a AS TABLE src.default.a;",
        "CREATE TABLE IF NOT EXISTS t AS SELECT id FROM src.default.b /*+ OPTIONS('scan.snapshot.parallelism' = 1) */;",
    ];
    project.run(&format!("{} BEGIN STATEMENT SET; {first} {second} END;", server.catalog("")));
    for id in 2..5 {
        server.run(&format!("INSERT INTO a VALUES ({id}); INSERT INTO b VALUES ({id})"));
        project.run(first);
    }
    assert_mentions(&project.fails("WAIT FOR PIPELINE t"), &["is stopped"]);
    project.run(&format!("EXECUTE STATEMENT SET BEGIN {second} {first} END"));
    assert_eq!((project.count("a"), project.ids()), (4, json!([2, 3, 4])));
    if server.is_postgres() {
        project.run("DROP PIPELINE a");
        assert_eq!(server.slots().len(), 1);
        project.run("DROP PIPELINE t");
        assert_eq!(server.slots().len(), 0);
    }
}

fn the_example_runs(shared: Server) {
    let (project, server) = (Project::new(), shared.private());
    let (file, name) = (example(&format!("{}.sql", server.kind)), server.kind.to_uppercase());
    let tables = "CREATE SCHEMA db1; CREATE SCHEMA db2; CREATE TABLE db1.user_01 (id INT PRIMARY KEY, country TEXT);
        CREATE TABLE db2.user_01 (id INT PRIMARY KEY, country TEXT); INSERT INTO db1.user_01 VALUES (1, 'NZ'); INSERT INTO db2.user_01 VALUES (1, 'NZ');
        CREATE SCHEMA sales; CREATE TABLE sales.orders (id INT PRIMARY KEY); INSERT INTO sales.orders VALUES (1)";
    server.run(tables);
    let mut command = project.command(&["run", "--once", "--format", "csv", &file]);
    command
        .env(format!("{name}_ADDRESS"), format!("127.0.0.1:{}", server.variable("PORT")))
        .env("PGDATABASE", format!("{}app", server.prefix));
    let outcome = Project::finish(command.env(format!("{name}_PASSWORD"), server.variable("PASSWORD")));
    assert_eq!(outcome.code, Some(0), "{}", outcome.err);
    assert_mentions(&outcome.out, &["country,users\nNZ,2\n", "ok,0,0"]);
    assert_eq!(project.count("sales.orders"), 1);
}

#[test]
fn a_stream_of_several_tables_is_split_by_table() {
    let project = Project::new();
    let row = |database, table, id| {
        format!(
            "{}\n",
            json!({"database": database, "table": table, "type": "insert", "data": {"id": id}, "primary_key_columns": ["id"]})
        )
    };
    project.append(
        EVENTS,
        [row("a", "users", 1), row("a", "orders", 1), row("b", "orders", 1), row("a", "tmp", 1)].concat(),
    );
    let script = format!(
        "{CATALOG} CREATE DATABASE IF NOT EXISTS d WITH ('checkpoint.interval' = '50ms')
         AS DATABASE src.app.events EXCLUDING TABLE 'tmp' /*+ OPTIONS(format = 'maxwell-json') */"
    );
    project.run(&script);
    assert_eq!(project.rows("SELECT * FROM d.orders ORDER BY 1"), json!([["a", "orders", 1], ["b", "orders", 1]]));
    let live = project.start(&script);
    project.append(EVENTS, [row("a", "users", 2), row("a", "new.table", 7)].concat());
    eventually(|| project.count("d.`new.table`") == 1);
    live.says("d.users: running");
    assert_eq!(project.column("WAIT FOR PIPELINE d.users; SELECT id FROM d.users ORDER BY id"), json!([1, 2]));
    live.stop();
    assert_eq!(project.column("SHOW TABLES FROM d"), json!(["new.table", "orders", "users"]));
}

#[test]
fn a_statement_set_is_planned_whole_before_anything_is_created() {
    let project = Project::new();
    project.append(EVENTS, numbered(0..3));
    let set =
        |second: &str| format!("{CATALOG} BEGIN STATEMENT SET; CREATE TABLE t AS TABLE src.app.events; {second}; END");
    assert_mentions(&project.fails(&set("CREATE TABLE u AS SELECT nothing FROM src.app.events")), &["unknown column"]);
    assert_mentions(&project.fails(&set("CREATE TABLE t AS TABLE src.app.events")), &["both the pipeline `t`"]);
    assert_mentions(&project.fails(&set("DROP TABLE t")), &["holds only"]);
    assert_eq!(project.rows("SHOW TABLES"), json!([]));
    project.run(&set("CREATE TABLE u AS SELECT id FROM src.app.events WHERE id > 0"));
    assert_eq!((project.count("t"), project.count("u")), (3, 2));
}
