//! Each row once, and whole transactions, whatever happens to the pipeline or the server.

use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::json;

use super::server::*;
use crate::support::*;

on!([mysql, mariadb, postgres] [
    shards_under_writes_ddl_and_kills_end_equal,
    a_copy_goes_on_where_it_was_killed,
    a_table_without_a_key_has_each_row_once,
    ddl_gets_through_while_tables_are_copied,
    a_transaction_is_committed_whole_even_beyond_memory,
    a_restart_loses_nothing_and_a_lost_log_stops_the_pipeline,
]);

const SMALL_RANGES: &str = "'scan.incremental.snapshot.chunk.size' = 200, 'schema.change.behavior' = evolve";

/// Runs `work` while two connections each run one statement after another.
fn while_writing(server: &Server, statement: impl Fn(&mut Dice) -> String + Sync, work: impl FnOnce()) {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let (is_done, statement) = (&AtomicBool::new(false), &statement);
    std::thread::scope(|threads| {
        let _stop = Stop(is_done);
        for seed in 1..=2 {
            let (mut connection, mut dice) = (server.connect(), Dice(seed));
            threads.spawn(move || {
                while !is_done.load(Ordering::Relaxed) {
                    // A key may be taken, and two may deadlock.
                    if connection.try_run(&statement(&mut dice)).is_err() {
                        connection.run("ROLLBACK");
                    }
                    std::thread::sleep(std::time::Duration::from_millis(dice.below(4)));
                }
            });
        }
        work();
    });
}

fn change(table: &str, dice: &mut Dice) -> String {
    let [key, other, value] = [(); 3].map(|()| dice.below(4000));
    let [key, other] = [key, other].map(|key| format!("'{}{key}'", ["a", "B", "c"][key as usize % 3]));
    match dice.below(5) {
        0 => format!("DELETE FROM {table} WHERE id = {key}"),
        1 => format!("UPDATE {table} SET id = {other} WHERE id = {key}"),
        2 => format!("UPDATE {table} SET v = v + 1 WHERE id IN ({key}, {other})"),
        _ => format!("INSERT INTO {table} (id, v) VALUES ({key}, {value})"),
    }
}

fn fill(server: &Server, table: &str, key: &str, rows: u32) {
    let (collation, numbers) = (server.either("", "COLLATE \"und-x-icu\""), server.numbers(rows));
    server.run(&format!(
        "CREATE TABLE {table} (id VARCHAR(9) {collation} {key}, v INT);
         INSERT INTO {table} SELECT CONCAT(CASE n % 3 WHEN 0 THEN 'a' WHEN 1 THEN 'B' ELSE 'c' END, n), n FROM {numbers}"
    ));
}

fn shards_under_writes_ddl_and_kills_end_equal(server: Server) {
    let (project, mirror) = (Project::new(), server.mirror("`@db\\d`.`user_*`", SMALL_RANGES));
    let shards = ["@db1.user_1", "@db1.user_2", "@db2.user_1"];
    server.run("CREATE SCHEMA @db1; CREATE SCHEMA @db2");
    shards.iter().for_each(|shard| fill(&server, shard, "PRIMARY KEY", 3000));
    let transaction = |dice: &mut Dice| {
        let [first, second] = [(); 2].map(|()| change(shards[dice.below(3) as usize], dice));
        format!("BEGIN; {first}; {second}; COMMIT")
    };
    while_writing(&server, transaction, || {
        for (round, pause) in pauses(1500).take(20).enumerate() {
            let _killed = project.start(&mirror);
            std::thread::sleep(pause);
            match (round % 6, shards[round / 6 % 3]) {
                (1, shard) => server.run(&format!("ALTER TABLE {shard} ADD COLUMN c{round} INT DEFAULT {round}")),
                (3, shard) => server.run(&format!("ALTER TABLE {shard} RENAME COLUMN c{} TO d{round}", round - 2)),
                (5, shard) if round > 6 => server.run(&format!("ALTER TABLE {shard} DROP COLUMN d{}", round - 2)),
                _ => Vec::new(),
            };
        }
        project.run(&mirror);
        let live = project.start(&mirror);
        live.says("running");
        assert_verifies(&project, "t");
        live.stop();
    });
    project.run(&mirror);
    assert_verifies(&project, "t");
    let sums = shards.map(|shard| server.run(&format!("SELECT sum(v) FROM {shard}"))[0].parse::<u64>().unwrap());
    assert_eq!(
        project.column("SELECT sum(v) AS n FROM t GROUP BY _db_name, _table_name ORDER BY _db_name, _table_name"),
        json!(sums)
    );
}

/// The table has no key, so a row that came twice or a change that was out of place would show.
fn a_copy_goes_on_where_it_was_killed(server: Server) {
    let project = Project::new();
    fill(&server, "big", "PRIMARY KEY", 4000);
    server.run(server.either("DO 0", "ALTER TABLE big REPLICA IDENTITY FULL"));
    let catalog = server.catalog("'scan.incremental.snapshot.chunk.size' = 5");
    let script = format!(
        "{catalog} CREATE TABLE IF NOT EXISTS t WITH ('checkpoint.interval' = '1ms') AS SELECT v FROM src.default.big;"
    );
    let position = || project.column("SELECT position FROM system.pipeline_sources WHERE source_table LIKE '%big'");
    let mut positions = Vec::new();
    while_writing(
        &server,
        |dice| change("big", dice),
        || {
            for _ in 0..4 {
                let (_killed, before) = (project.start(&script), position());
                eventually(|| position() != before || before == json!(["following the log"]));
                positions.push(position());
            }
        },
    );
    assert_mentions(&positions[0].to_string(), &["copied through"]);
    let log = project.run(&script);
    assert!(!log.contains("found no row") && !log.contains("copied again"), "{log}");
    assert_verifies(&project, "t");
}

fn ddl_gets_through_while_tables_are_copied(server: Server) {
    let (project, mirror) =
        (Project::new(), server.mirror("default.`s_*`", "'scan.incremental.snapshot.chunk.size' = 5"));
    [("s_1", 1), ("s_2", 5000), ("s_3", 1)]
        .into_iter()
        .for_each(|(name, rows)| fill(&server, name, "PRIMARY KEY", rows));
    let live = project.start(&mirror);
    eventually(|| project.count("t") > 1);
    server.run("BEGIN; ALTER TABLE s_3 ADD c INT; ALTER TABLE s_1 ADD c INT; COMMIT");
    assert_verifies(&project, "t");
    live.stop();
}

fn a_table_without_a_key_has_each_row_once(server: Server) {
    let (project, mirror) = (Project::new(), server.mirror("default.heap", ""));
    fill(&server, "heap", "", 2000);
    server.run(server.either("CREATE INDEX own ON heap (id)", "ALTER TABLE heap REPLICA IDENTITY FULL"));
    while_writing(&server, |dice| change("heap", dice), || drop(project.run(&mirror)));
    project.run(&mirror);
    assert_verifies(&project, "t");
}

fn a_transaction_is_committed_whole_even_beyond_memory(server: Server) {
    let (project, mirror) = (Project::new(), server.mirror("default.wide", ""));
    server.run("CREATE TABLE wide (id INT PRIMARY KEY, note TEXT); INSERT INTO wide VALUES (0, '')");
    project.run(&mirror);
    server.run(&format!("INSERT INTO wide SELECT n, REPEAT(MD5(CONCAT(n, '')), 20) FROM {}", server.numbers(60_000)));
    for pause in pauses(1500).take(3) {
        let _killed = project.start(&mirror);
        std::thread::sleep(pause);
    }
    assert_eq!(project.call(&["sql", "--memory-limit", "128MiB", "-e", &mirror]).code, Some(0));
    let log =
        |name: &String| std::fs::read_to_string(project.path("warehouse/default/t/_delta_log").join(name)).unwrap();
    let entries = project.table_files("_delta_log", ".json").iter().map(log).collect::<Vec<_>>();
    let adding = entries.iter().filter(|entry| entry.contains("\"add\"") && entry.contains("STREAMING UPDATE"));
    assert_eq!((project.count("t"), adding.count()), (60_001, 2));
}

fn a_restart_loses_nothing_and_a_lost_log_stops_the_pipeline(shared: Server) {
    let (project, server) = (Project::new(), shared.private());
    let mirror = server.mirror("default.users", "");
    server.run("CREATE TABLE users (id INT PRIMARY KEY); INSERT INTO users VALUES (1)");
    let live = project.start(&mirror);
    eventually(|| project.count("t") == 1);
    server.run("INSERT INTO users VALUES (2)");
    server.restart();
    server.run("INSERT INTO users VALUES (3)");
    eventually(|| project.ids() == json!([1, 2, 3]));
    live.says("trying again");
    live.stop();

    let lose_the_log = || match server.is_postgres() {
        true => eventually(|| {
            server.connect().try_run("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots").is_ok()
        }),
        false => eventually(|| {
            let files = server.run("FLUSH BINARY LOGS; SHOW BINARY LOGS");
            std::thread::sleep(std::time::Duration::from_millis(200));
            server.run(&format!("PURGE BINARY LOGS TO '{}'; SHOW BINARY LOGS", files.last().unwrap())).len() == 1
        }),
    };
    server.run("DELETE FROM users WHERE id = 1");
    lose_the_log();
    assert_mentions(&project.fails(&mirror), &[server.either("has purged", "is gone"), "RESNAPSHOT"]);
    project.run("ALTER PIPELINE t RESNAPSHOT");
    assert_eq!(project.ids(), json!([2, 3]));

    if server.kind == "mysql" {
        server.run("SET PERSIST gtid_mode = ON_PERMISSIVE; SET PERSIST gtid_mode = OFF_PERMISSIVE; SET PERSIST gtid_mode = OFF");
        assert_mentions(&project.run("ALTER PIPELINE t RESNAPSHOT"), &["no GTIDs"]);
        server.run("INSERT INTO users VALUES (4); FLUSH BINARY LOGS; SET binlog_transaction_compression = ON; INSERT INTO users VALUES (5)");
        server.restart();
        server.run("DELETE FROM users WHERE id = 2");
        project.run(&mirror);
        server.run("INSERT INTO users VALUES (6)");
        project.run(&mirror);
        assert_eq!(project.ids(), json!([3, 4, 5, 6]));
        server.run("INSERT INTO users VALUES (7)");
        lose_the_log();
        assert_mentions(&project.fails(&mirror), &["has purged", "RESNAPSHOT"]);
    }
    if server.kind == "mariadb" {
        let failing = "SET binlog_alter_two_phase = 1; ALTER TABLE users ADD other INT DEFAULT 1, ADD UNIQUE (other)";
        assert!(server.connect().try_run(failing).is_err());
        server.run("SET GLOBAL log_bin_compress = ON, GLOBAL log_bin_compress_min_len = 10");
        server.run("ALTER TABLE users ADD COLUMN note TEXT; UPDATE users SET note = REPEAT('x', 500)");
        project.run(&mirror);
        assert_eq!(project.column("SELECT length(note) AS n FROM t"), json!([500, 500]));
        assert_eq!(project.column("DESCRIBE t"), json!(["id", "note"]));
    }
}

mod logs {
    use super::*;

    on!([mysql, mariadb] [xa_counts_once_it_commits, what_cannot_be_decoded_stops_only_its_table]);
    on!([postgres] [
        large_values_survive_updates_that_leave_them_out,
        what_keeps_changes_out_of_the_log_is_noticed,
        what_the_log_cannot_name_is_refused_until_it_is_mended,
        a_full_identity_is_only_as_full_as_the_partitions,
        partitions_are_one_table,
    ]);

    fn xa_counts_once_it_commits(server: Server) {
        let (project, mirror) = (Project::new(), server.mirror("default.users", ""));
        server.run("CREATE TABLE users (id INT PRIMARY KEY); INSERT INTO users VALUES (0)");
        project.run(&mirror);
        let (mut source, prepare) = (server.connect(), |id| {
            format!("XA START '@{id}'; INSERT INTO users VALUES ({id}); XA END '@{id}'; XA PREPARE '@{id}';")
        });
        source.run(&format!("{} XA ROLLBACK '@1'; {} XA COMMIT '@2'", prepare(1), prepare(2)));
        source.run(&format!(
            "XA START 'one'; INSERT INTO users VALUES (3); XA END 'one'; XA COMMIT 'one' ONE PHASE; {}",
            prepare(4)
        ));
        project.run(&mirror);
        assert_eq!(project.ids(), json!([0, 2, 3]));
        source.run("XA COMMIT '@4'");
        project.run(&mirror);
        assert_eq!(project.ids(), json!([0, 2, 3, 4]));
    }

    fn what_cannot_be_decoded_stops_only_its_table(server: Server) {
        let project = Project::new();
        let mirror = format!("{} CREATE DATABASE IF NOT EXISTS d AS DATABASE src.default", server.catalog(""));
        server.run("CREATE TABLE odd_one (id INT PRIMARY KEY, doc JSON); CREATE TABLE sound (id INT PRIMARY KEY)");
        server.run("CREATE DATABASE @sums; CREATE TABLE @sums.checksums (n INT)");
        server.run("INSERT INTO odd_one VALUES (0, JSON_OBJECT('a', 1, 'b', REPEAT('x', 100)))");
        project.run(&mirror);
        let settings =
            ["binlog_row_image = MINIMAL", "binlog_format = STATEMENT", "binlog_row_value_options = PARTIAL_JSON"];
        for (number, setting) in settings.into_iter().enumerate().take(if server.kind == "mysql" { 3 } else { 2 }) {
            server.run(&format!("SET {setting}; UPDATE odd_one SET doc = JSON_SET(doc, '$.a', {number} + 2)"));
            server.run(&format!("INSERT INTO sound VALUES ({number})"));
            server.run("SET binlog_format = STATEMENT; REPLACE INTO @sums.checksums SELECT count(*) FROM sound");
            assert_mentions(&project.fails(&mirror), &[setting.split(' ').next().unwrap(), "RESNAPSHOT", "1 of 2"]);
            assert_eq!(project.count("d.sound"), number as u64 + 1);
            project.run("ALTER PIPELINE d.odd_one RESNAPSHOT");
            assert_verifies(&project, "d.odd_one");
        }
    }

    fn large_values_survive_updates_that_leave_them_out(server: Server) {
        let (project, mirror) = (Project::new(), server.mirror("default.docs", ""));
        server.run("CREATE TABLE docs (id int PRIMARY KEY, n int, body text); ALTER TABLE docs ALTER body SET STORAGE EXTERNAL");
        server.run("INSERT INTO docs VALUES (1, 0, repeat('x', 9000))");
        project.run(&mirror);
        server.run("UPDATE docs SET n = 1; UPDATE docs SET id = 2; INSERT INTO docs VALUES (3, 0, repeat('y', 8000)); UPDATE docs SET n = n + 1");
        project.run(&mirror);
        assert_eq!(
            project.rows("SELECT id, n, length(body) AS size FROM t ORDER BY id"),
            json!([[2, 2, 9000], [3, 1, 8000]])
        );
    }

    fn what_keeps_changes_out_of_the_log_is_noticed(server: Server) {
        let (project, mirror) = (Project::new(), server.mirror("default.users", "'publication.name' = 'Mine'"));
        server.run("CREATE EXTENSION citext; CREATE TYPE mood AS ENUM ('ok'); CREATE TABLE other (id int) PARTITION BY LIST (id)");
        server.run("CREATE TABLE users (id citext PRIMARY KEY, moods mood[]); INSERT INTO users VALUES ('a', '{ok}'), ('B', NULL), ('c', NULL)");
        let steps = [
            r#"CREATE PUBLICATION "Mine" FOR TABLE users"#,
            r#"ALTER PUBLICATION "Mine" SET TABLE other; INSERT INTO users VALUES ('d')"#,
            r#"ALTER PUBLICATION "Mine" SET (publish = 'insert'); UPDATE users SET moods = '{ok}';
               ALTER PUBLICATION "Mine" SET (publish = 'insert, update, delete, truncate')"#,
            "ALTER TYPE mood RENAME VALUE 'ok' TO 'fine'",
            "ALTER TABLE users RENAME TO away; INSERT INTO away VALUES ('E'); ALTER TABLE away RENAME TO users",
        ];
        for step in steps {
            server.run(step);
            project.run(&mirror.replace("'Mine'", "'Mine', 'scan.incremental.snapshot.chunk.size' = 1"));
            assert_verifies(&project, "t");
        }
        assert_eq!(project.count("t"), 5);
        server.run("CREATE TABLE leaf PARTITION OF other DEFAULT; ALTER TABLE other REPLICA IDENTITY FULL");
        assert_mentions(
            &Project::new().fails(&server.mirror("default.other", "")),
            &["app.leaf REPLICA IDENTITY FULL;"],
        );
    }

    const PARTED: &str = "CREATE TABLE parted (id int PRIMARY KEY, n int NOT NULL) PARTITION BY LIST (id);
        CREATE TABLE leaf PARTITION OF parted DEFAULT; INSERT INTO parted VALUES (1, 1), (2, 2)";

    fn what_the_log_cannot_name_is_refused_until_it_is_mended(server: Server) {
        let (project, mirror) = (Project::new(), server.mirror("default.parted", ""));
        server.run(PARTED);
        project.run(&mirror);
        server
            .run("CREATE UNLOGGED TABLE fast PARTITION OF parted FOR VALUES IN (3); INSERT INTO parted VALUES (3, 3)");
        assert_mentions(&project.fails(&mirror), &["fast SET LOGGED;"]);
        server.run("ALTER TABLE fast SET LOGGED");
        project.run(&mirror);
        assert_eq!(project.ids(), json!([1, 2, 3]));
        server.run("CREATE UNIQUE INDEX own ON leaf (n); ALTER TABLE leaf REPLICA IDENTITY USING INDEX own");
        assert_mentions(&project.fails(&mirror), &["leaf REPLICA IDENTITY FULL;", "RESNAPSHOT"]);
        server.run("CREATE TABLE made (n int, id int GENERATED ALWAYS AS (n * 2) STORED PRIMARY KEY)");
        assert_mentions(&Project::new().fails(&server.mirror("default.made", "")), &["made REPLICA IDENTITY FULL;"]);
    }

    fn a_full_identity_is_only_as_full_as_the_partitions(server: Server) {
        let (project, script) =
            (Project::new(), server.catalog("") + "CREATE TABLE IF NOT EXISTS t AS SELECT n FROM src.default.parted");
        server.run(&format!("{PARTED}; ALTER TABLE parted REPLICA IDENTITY FULL"));
        project.run(&script);
        server.run("DELETE FROM parted WHERE id = 1");
        assert_mentions(&project.fails(&script), &["no old values but its key"]);
    }

    fn partitions_are_one_table(server: Server) {
        let (project, mirror) = (Project::new(), server.mirror("default.`part.*`", ""));
        server.run("CREATE TABLE parted (id int PRIMARY KEY) PARTITION BY LIST (id); CREATE TABLE part1 PARTITION OF parted FOR VALUES IN (1)");
        let steps = [
            ("INSERT INTO parted VALUES (1)", json!([1]), false),
            (
                "CREATE TABLE part2 PARTITION OF parted FOR VALUES IN (2); INSERT INTO parted VALUES (2)",
                json!([1, 2]),
                false,
            ),
            (
                "CREATE TABLE part3 (LIKE parted); INSERT INTO part3 VALUES (3); ALTER TABLE parted ATTACH PARTITION part3 DEFAULT",
                json!([1, 2, 3]),
                true,
            ),
            ("DROP TABLE part1", json!([2, 3]), true),
            ("ALTER TABLE parted ADD n int DEFAULT 5", json!([2, 3]), false),
        ];
        for (step, ids, is_copied_again) in steps {
            server.run(step);
            assert_eq!(
                (project.run(&mirror).contains("copied again"), project.ids()),
                (is_copied_again, ids),
                "{step}"
            );
        }
        assert_eq!(project.column("SELECT n FROM t"), json!([5, 5]));
    }
}

mod savepoints {
    use super::*;

    on!([mariadb][xa_leaves_out_what_it_has_rolled_back]);

    /// The log keeps those rows if a table that cannot roll back was written to.
    fn xa_leaves_out_what_it_has_rolled_back(server: Server) {
        let (project, mirror, mut source) = (Project::new(), server.mirror("default.users", ""), server.connect());
        source.run("CREATE TABLE users (id INT PRIMARY KEY); CREATE TABLE plain (id INT) ENGINE = MyISAM; INSERT INTO users VALUES (0)");
        let steps = [
            "DO 0",
            "XA START '@x'; INSERT INTO users VALUES (1); SAVEPOINT s; INSERT INTO plain VALUES (1); INSERT INTO users VALUES (2);
             ROLLBACK TO s; XA END '@x'; XA PREPARE '@x'",
            "XA COMMIT '@x'",
        ];
        for step in steps {
            source.run(step);
            project.run(&mirror);
        }
        assert_eq!(project.ids(), json!([0, 1]));
    }
}
