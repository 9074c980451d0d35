//! DDL in the source, while the pipeline runs and while it is stopped.

use serde_json::json;

use super::server::*;
use crate::support::*;

on!([mysql, mariadb, postgres] [
    evolve_mirrors_each_change_while_it_runs,
    evolve_mirrors_a_backlog_of_changes,
    lenient_keeps_what_the_source_has_lost,
    new_shards_come_and_a_swapped_table_stays_whole,
    a_column_that_is_added_again_has_no_old_values,
    columns_change_before_the_first_row,
    a_shard_takes_only_its_own_values_out_of_a_column,
    a_column_stays_for_the_rows_of_a_dropped_shard,
    a_lost_key_stops_the_pipeline_and_leaves_its_rows,
    a_table_that_went_while_it_was_stopped_is_followed_to_its_end,
]);

const TABLE: &str =
    "CREATE TABLE users (id INT PRIMARY KEY, a INT, b VARCHAR(9)); INSERT INTO users VALUES (1, 10, 'x'), (2, 20, 'y')";
const EVOLVE: &str = "'schema.change.behavior' = evolve";

fn steps(server: &Server) -> Vec<&'static str> {
    vec![
        server.either("ALTER TABLE users ADD COLUMN c INT FIRST", "ALTER TABLE users ADD COLUMN c INT"),
        "ALTER TABLE users ADD COLUMN d VARCHAR(9) NOT NULL DEFAULT 'new', ADD COLUMN e DECIMAL(5, 2) DEFAULT 1.5",
        "ALTER TABLE users RENAME COLUMN b TO bb",
        "ALTER TABLE users DROP COLUMN a",
        "ALTER TABLE users ADD COLUMN a INT",
        "UPDATE users SET a = 5; ALTER TABLE users DROP COLUMN a; ALTER TABLE users ADD COLUMN a INT",
        server.either("ALTER TABLE users MODIFY c BIGINT", "ALTER TABLE users ALTER c TYPE bigint USING c * 100"),
        server.either("ALTER TABLE users MODIFY e DECIMAL(5, 0)", "ALTER TABLE users ALTER e TYPE numeric(5, 0)"),
        "ALTER TABLE users ADD COLUMN f TIMESTAMP(6) DEFAULT CURRENT_TIMESTAMP(6)",
        "TRUNCATE TABLE users",
    ]
}

fn evolve_mirrors_each_change_while_it_runs(server: Server) {
    let project = Project::new();
    server.run(TABLE);
    let live = project.start(&server.mirror("default.users", EVOLVE));
    eventually(|| project.count("t") == 2);
    for (number, step) in steps(&server).into_iter().enumerate() {
        server.run(step);
        assert_eq!(project.rows("VERIFY TABLE t"), json!([["ok", 0, 0]]), "{step}");
        server.run(&format!("INSERT INTO users (id, c) VALUES ({}, 7)", number + 3));
    }
    project.run("WAIT FOR PIPELINE t TIMEOUT '1 minute'");
    let mut columns = project.column("DESCRIBE t").as_array().unwrap().clone();
    columns.sort_by_key(ToString::to_string);
    assert_eq!((json!(columns), project.ids()), (json!(["a", "bb", "c", "d", "e", "f", "id"]), json!([12])));
    live.stop();
}

fn evolve_mirrors_a_backlog_of_changes(server: Server) {
    let (project, mirror) = (Project::new(), server.mirror("default.users", EVOLVE));
    server.run(TABLE);
    project.run(&mirror);
    for (round, steps) in steps(&server).chunks(3).enumerate() {
        for (number, step) in steps.iter().enumerate() {
            server.run(step);
            server.run(&format!("INSERT INTO users (id, c) VALUES ({}, 7)", 3 * round + number + 3));
        }
        let log = project.run(&mirror);
        assert_verifies(&project, "t");
        assert!(round > 0 || !log.contains("copied again"), "{log}");
    }
}

fn lenient_keeps_what_the_source_has_lost(server: Server) {
    let (project, mirror) = (Project::new(), server.mirror("default.users", ""));
    server.run(TABLE);
    project.run(&mirror);
    for step in ["ALTER TABLE users DROP COLUMN a", "ALTER TABLE users RENAME COLUMN b TO c", "TRUNCATE TABLE users"] {
        server.run(step);
        project.run(&mirror);
    }
    server.run("INSERT INTO users VALUES (3, 'z')");
    project.run(&mirror);
    assert_eq!(all_rows(&project), json!([[1, 10, "x", null], [2, 20, "y", null], [3, null, null, "z"]]));
    let outcome = project.call(&["sql", "--format", "csv", "-e", "VERIFY TABLE t"]);
    assert_eq!((outcome.code, &*outcome.out), (Some(1), "status,missing_rows,extra_rows\ndiffers,0,2\n"));
    project.run("ALTER PIPELINE t RESNAPSHOT");
    assert_eq!(project.ids(), json!([3]));
    if !server.is_postgres() {
        server.run("INSERT INTO users VALUES (4, ''); ALTER TABLE users ADD COLUMN must INT NOT NULL; INSERT INTO users VALUES (5, '', 1)");
        assert_mentions(&project.fails(&mirror), &["`must`", "NOT NULL without a default"]);
        assert_eq!(project.ids(), json!([3, 4]));
        project.run(&format!("ALTER TABLE t ADD COLUMN must INT; {mirror}"));
        assert_eq!(project.column("SELECT must FROM t ORDER BY id"), json!([null, null, 1]));
    }
}

fn new_shards_come_and_a_swapped_table_stays_whole(server: Server) {
    let project = Project::new();
    server.run(TABLE);
    let live = project.start(&server.mirror("`@.*`.`.*users.*`", EVOLVE));
    eventually(|| project.count("t") == 2);
    server.run("CREATE SCHEMA @more; CREATE TABLE @more.users_2 (id INT PRIMARY KEY, z INT); INSERT INTO @more.users_2 VALUES (1, 1)");
    eventually(|| project.count("t") == 3);
    server.run("CREATE TABLE _users_gho (id INT PRIMARY KEY, a INT, n INT DEFAULT 4); INSERT INTO _users_gho (id, a) SELECT id, a FROM users");
    server.run(server.either(
        "RENAME TABLE users TO _users_del, _users_gho TO users; DROP TABLE _users_del",
        "DROP TABLE users; ALTER TABLE _users_gho RENAME TO users",
    ));
    server.run("UPDATE users SET a = 0 WHERE id = 2");
    let rows = "WAIT FOR PIPELINE t; SELECT _table_name, id, a, n FROM t ORDER BY 1, 2";
    eventually(|| project.rows(rows) == json!([["users", 1, 10, 4], ["users", 2, 0, 4], ["users_2", 1, null, null]]));
    server.run(server.either("DROP DATABASE @more", "DROP SCHEMA @more CASCADE"));
    eventually(|| project.count("t") == 2);
    assert_verifies(&project, "t");
    live.stop();
}

fn a_column_that_is_added_again_has_no_old_values(server: Server) {
    let (project, mirror) = (Project::new(), server.mirror("default.users", ""));
    server.run(TABLE);
    for step in ["SELECT 1", "ALTER TABLE users DROP COLUMN a", "ALTER TABLE users ADD COLUMN a INT DEFAULT 9"] {
        server.run(step);
        project.run(&mirror);
    }
    assert_eq!(project.column("SELECT a FROM t"), json!([9, 9]));
    server.run("ALTER TABLE users ADD COLUMN c INT DEFAULT 1");
    assert_mentions(&project.fails("VERIFY TABLE t"), &["differs"]);
}

fn columns_change_before_the_first_row(server: Server) {
    let (project, mirror) = (Project::new(), server.mirror("default.users", EVOLVE));
    let steps = [
        "CREATE TABLE users (id INT PRIMARY KEY, a INT, b INT)",
        "ALTER TABLE users DROP COLUMN a; ALTER TABLE users RENAME COLUMN b TO c",
        "INSERT INTO users VALUES (1, 5)",
    ];
    for step in steps {
        server.run(step);
        project.run(&mirror);
    }
    assert_eq!((project.column("DESCRIBE t"), all_rows(&project)), (json!(["id", "c"]), json!([[1, 5]])));
}

/// `s_1` has the ids 1 and 3, and `s_2` has 2.
fn create_shards(server: &Server, key: &str) {
    for name in ["s_1", "s_2"] {
        server.run(&format!("CREATE TABLE {name} (id INT {key}, a INT, b INT)"));
        server.run(&server.either("DO 0".into(), format!("ALTER TABLE {name} REPLICA IDENTITY FULL")));
    }
    server.run("INSERT INTO s_1 VALUES (1, 10, 11), (3, 30, 31); INSERT INTO s_2 VALUES (2, 20, 21)");
}

/// They have no key, so a delete finds its row only if that is the same as in the source.
fn a_shard_takes_only_its_own_values_out_of_a_column(server: Server) {
    let (project, mirror) = (Project::new(), server.mirror("default.`s_*`", EVOLVE));
    create_shards(&server, "");
    project.run(&mirror);
    let reuse = server.either(
        "ALTER TABLE s_1 RENAME COLUMN b TO c, ADD b INT DEFAULT 7",
        "ALTER TABLE s_1 RENAME COLUMN b TO c; ALTER TABLE s_1 ADD b INT DEFAULT 7",
    );
    for step in ["ALTER TABLE s_1 DROP COLUMN a", "DELETE FROM s_1 WHERE id = 3", reuse] {
        server.run(step);
        project.run(&mirror);
        assert_verifies(&project, "t");
    }
    assert_eq!(project.rows("SELECT id, a, b, c FROM t ORDER BY id"), json!([[1, null, 7, 11], [2, 20, 21, null]]));
}

fn a_column_stays_for_the_rows_of_a_dropped_shard(server: Server) {
    let options = "'schema.change.behavior' = try_evolve, 'merge.origin-columns' = false";
    let (project, mirror) = (Project::new(), server.mirror("default.`s_*`", options));
    create_shards(&server, "PRIMARY KEY");
    for step in ["SELECT 1", "DROP TABLE s_2", "ALTER TABLE s_1 DROP COLUMN a"] {
        server.run(step);
        project.run(&mirror);
    }
    assert_eq!(project.column("SELECT a FROM t WHERE id = 2"), json!([20]));
}

fn a_lost_key_stops_the_pipeline_and_leaves_its_rows(server: Server) {
    let (project, mirror) = (Project::new(), server.mirror("default.users", ""));
    server.run(TABLE);
    project.run(&mirror);
    server.run(server.either(
        "DROP INDEX `PRIMARY` ON users",
        "ALTER TABLE users DROP CONSTRAINT users_pkey, REPLICA IDENTITY FULL",
    ));
    server.run("INSERT INTO users VALUES (1, 11, 'z')");
    assert_mentions(&project.fails(&mirror), &["has no key", "DROP TABLE"]);
    assert_eq!(all_rows(&project), json!([[1, 10, "x"], [2, 20, "y"]]));
}

fn a_table_that_went_while_it_was_stopped_is_followed_to_its_end(server: Server) {
    let project = Project::new();
    let mirror = server.catalog("") + "CREATE DATABASE IF NOT EXISTS d AS DATABASE src.default";
    server.run(TABLE);
    project.run(&mirror);
    server.run("INSERT INTO users VALUES (3, 30, 'z')");
    server.run("DROP TABLE users");
    assert_mentions(&project.run(&mirror), &["was dropped"]);
    assert_eq!(project.count("d.users"), 3);
}

mod statements {
    use super::*;

    on!([mysql, mariadb] [what_the_server_makes_of_a_definition_is_mirrored, a_statement_is_in_the_character_set_of_its_client]);

    /// The server reads the two bytes of each `é` as two letters.
    fn a_statement_is_in_the_character_set_of_its_client(server: Server) {
        let (project, mirror) = (Project::new(), server.mirror("default.`cafÃ©`", EVOLVE));
        let steps = [
            "CREATE TABLE `café` (id INT PRIMARY KEY); INSERT INTO `café` VALUES (1)",
            "TRUNCATE `café`; INSERT INTO `café` VALUES (2); ALTER TABLE `café` ADD s VARCHAR(9) DEFAULT 'é'",
        ];
        for step in steps {
            let mut source = server.connect();
            source.run("SET NAMES latin1, auto_increment_increment = 2");
            source.run(step);
            project.run(&mirror);
        }
        assert_eq!(all_rows(&project), json!([[2, "Ã©"]]));
    }

    fn what_the_server_makes_of_a_definition_is_mirrored(server: Server) {
        let (project, mirror) = (Project::new(), server.mirror("default.odd", EVOLVE));
        server.run("CREATE TABLE odd (id INT PRIMARY KEY, n INT, e ENUM('a', 'b'), s VARCHAR(9)); INSERT INTO odd VALUES (0, NULL, 'a', 'long')");
        project.run(&mirror);
        let steps = [
            "SET sql_mode = ''; ALTER TABLE odd MODIFY n INT NOT NULL, MODIFY s VARCHAR(2)",
            "ALTER TABLE odd MODIFY e ENUM('A', 'B')",
            "ALTER TABLE odd MODIFY id INT AUTO_INCREMENT",
            "ALTER TABLE odd ADD zeros VARCHAR(9) DEFAULT 007",
            "ALTER TABLE odd ADD `period` INT DEFAULT 5, ADD (`key` DOUBLE DEFAULT -1.5, day DATE DEFAULT '2025-03-09')",
            r"SET sql_mode = NO_BACKSLASH_ESCAPES; ALTER TABLE odd ADD path VARCHAR(9) DEFAULT 'a\tb'",
            "ALTER TABLE odd ADD one INT /*M!100100 , ADD two INT DEFAULT 2 */",
            r"ALTER TABLE odd ADD escapes VARCHAR(9) DEFAULT '\a\f'",
            r#"ALTER TABLE odd ADD joined VARCHAR(9) DEFAULT 'a' "b""#,
            "ALTER TABLE odd ADD twice INT DEFAULT 1 DEFAULT 2",
            "ALTER TABLE odd ADD blank ENUM('a ') DEFAULT 'a '",
            "SET explicit_defaults_for_timestamp = 0; ALTER TABLE odd ADD stamped TIMESTAMP",
            "ALTER TABLE odd ADD big INT8; UPDATE odd SET big = 1",
        ];
        let own: &[&str] = match server.kind {
            "mysql" => &[
                "ALTER TABLE odd ADD cut VARCHAR(2) DEFAULT 'a   '",
                "ALTER TABLE odd ADD zoned DATETIME DEFAULT '2025-03-09 10:00:00-05:00'",
            ],
            _ => &[
                "ALTER TABLE odd ADD late INT, ALTER late SET DEFAULT 4",
                "SET sql_mode = EMPTY_STRING_IS_NULL; ALTER TABLE odd ADD nothing VARCHAR(9) DEFAULT ''",
                "ALTER TABLE odd ADD unset TIMESTAMP NULL; ALTER TABLE odd MODIFY unset TIMESTAMP NOT NULL",
            ],
        };
        for step in steps.iter().chain(own) {
            server.run(step);
            project.run(&mirror);
            assert_eq!(project.call(&["sql", "-e", "VERIFY TABLE t"]).code, Some(0), "{step}");
        }
        assert_eq!(project.column("SELECT big FROM t"), json!([1]));
        if server.kind == "mysql" {
            server.run("ALTER TABLE odd COMMENT 'gone' ENGINE = BLACKHOLE");
            project.run(&mirror);
            assert_eq!(project.count("t"), 0);
        } else {
            server.run("CREATE TABLE short (id INT PRIMARY KEY, y YEAR(2))");
            assert_mentions(&Project::new().fails(&server.mirror("default.short", "")), &["MODIFY `y` year;"]);
        }
    }
}

mod catalogs {
    use super::*;

    on!([postgres] [a_column_is_renamed_before_the_first_copy, what_the_catalog_hides_of_a_column_is_mirrored]);

    fn what_the_catalog_hides_of_a_column_is_mirrored(server: Server) {
        let (project, mirror) = (Project::new(), server.mirror("default.odd", EVOLVE));
        server.run(
            "CREATE TABLE odd (id int PRIMARY KEY, a int, net cidr, twice int GENERATED ALWAYS AS (id * 2) STORED)",
        );
        server.run("INSERT INTO odd VALUES (1, 1, '1.2.3.4/32')");
        project.run(&mirror);
        let steps = [
            r#"ALTER TABLE odd RENAME a TO "A""#,
            "ALTER TABLE odd ALTER twice DROP EXPRESSION",
            "ALTER TABLE odd ALTER net TYPE inet",
            "ALTER TABLE odd ADD frame box DEFAULT '((0,0),(1,1))'",
            "ALTER TABLE odd ADD c int; UPDATE odd SET c = 1; ALTER TABLE odd DROP c; ALTER TABLE odd ADD c int",
        ];
        for step in steps {
            server.run(step);
            project.run(&mirror);
            assert_eq!(project.call(&["sql", "-e", "VERIFY TABLE t"]).code, Some(0), "{step}");
        }
    }

    /// An open transaction holds the slot back, and with it the copy.
    fn a_column_is_renamed_before_the_first_copy(shared: Server) {
        let (project, server) = (Project::new(), shared.private());
        server.run(TABLE);
        let mut open = server.connect();
        open.run("BEGIN; SELECT txid_current()");
        let live = project.start(&server.mirror("default.users", EVOLVE));
        eventually(|| !server.slots().is_empty());
        open.run("ALTER TABLE users RENAME COLUMN b TO c; COMMIT");
        eventually(|| project.count("t") == 2);
        assert_eq!(project.column("DESCRIBE t"), json!(["id", "a", "c"]));
        assert_verifies(&project, "t");
        live.stop();
    }
}
