//! MySQL shards into a lake, under writes, a new column and kills.

use serde_json::{Value, json};

use super::lake::Lake;
use crate::{databases::server::Server, support::*};

in_lakes!([hudi, hudi_cow_on_s3, iceberg_on_s3, delta_on_s3][end_equal_after_twenty_kills]);
in_lakes!([iceberg][a_refused_change_leaves_the_rows]);

fn end_equal_after_twenty_kills(lake: Lake) {
    let (server, mut dice, shards) = (Server::new("mysql"), Dice(3), ["user_1", "user_2", "user_3"]);
    let mut source = server.connect();
    for shard in shards {
        source.run(&format!("CREATE TABLE {shard} (id INT PRIMARY KEY, name VARCHAR(20), ts DATETIME NOT NULL)"));
        source.run(&format!(
            "INSERT INTO {shard} SELECT n, concat('u', n), '2026-01-01' + INTERVAL n % 3 DAY FROM {}",
            server.numbers(300)
        ));
    }
    let script = format!(
        "CREATE OR REPLACE CATALOG shards WITH (type = mysql, instance = instance1, {}); SET 'execution.checkpointing.interval' = '30ms';
         CREATE TABLE IF NOT EXISTS lake.`{}`.t PARTITIONED BY (ts) WITH (@) AS TABLE `instance1.{}app.*.user_*`;",
        server.options(), lake.database, server.prefix
    );
    for (kill, pause) in pauses(500).take(20).enumerate() {
        let live = lake.start(&script);
        if kill == 10 {
            source.run("ALTER TABLE user_2 ADD COLUMN age INT; UPDATE user_2 SET age = id WHERE id % 7 = 0");
        }
        source.run(&format!("INSERT INTO user_1 VALUES (1000 + {kill}, 'mark', '2026-01-01')"));
        let (mut began, mut is_waiting) = (std::time::Instant::now(), kill % 4 != 0);
        while is_waiting || began.elapsed() < pause {
            let (shard, id, day) = (shards[dice.below(3) as usize], dice.below(400), 1 + dice.below(4));
            source.run(&match dice.below(4) {
                0 => format!("DELETE FROM {shard} WHERE id = {id}"),
                1 => format!("UPDATE {shard} SET name = 'k{kill}' WHERE id BETWEEN {id} AND {id} + 5"),
                _ => format!("REPLACE INTO {shard} (id, name, ts) VALUES ({id}, 'n{kill}', '2026-01-0{day}')"),
            });
            std::thread::sleep(std::time::Duration::from_millis(10));
            // Most kills come once it is committing, however busy the machine is.
            assert!(began.elapsed().as_secs() < 90 && !live.log().contains("error"), "{}", live.log());
            if is_waiting && lake.count_where(&format!("id = 1000 + {kill}")) > 0 {
                (began, is_waiting) = (std::time::Instant::now(), false);
            }
        }
    }
    lake.run(&script);

    let (zone, mut expected) = (if lake.format == "hudi" { "+00:00" } else { "" }, Vec::<Value>::new());
    for shard in shards {
        let age = if shard == "user_2" { "age" } else { "NULL" };
        let row = format!(
            "'_db_name', database(), '_table_name', '{shard}', 'id', id, 'name', name, 'ts', concat(ts, '{zone}'), 'age', {age}"
        );
        let rows = source.run(&format!("SELECT CAST(json_object({row}) AS CHAR) FROM {shard}"));
        expected.extend(rows.iter().map(|row| serde_json::from_str(row).unwrap()));
    }
    expected.sort_by_key(|row| row["id"].as_i64());
    assert_eq!(lake.read("t"), json!(expected));
    assert_eq!(lake.rows("VERIFY TABLE t"), json!([["ok", 0, 0]]));
}

fn a_refused_change_leaves_the_rows(lake: Lake) {
    let server = Server::new("mysql");
    server.run("CREATE TABLE s (id INT PRIMARY KEY, p DATE); INSERT INTO s VALUES (1, '2026-01-01')");
    let script =
        format!("{} CREATE TABLE IF NOT EXISTS t PARTITIONED BY (p) AS TABLE src.default.s;", server.catalog(""));
    lake.run(&script);
    server.run("ALTER TABLE s MODIFY p DATETIME");
    assert_mentions(&lake.fails(&script), &["the partition column `p`"]);
    lake.assert_holds(json!([{"id": 1, "p": "2026-01-01"}]));
}
