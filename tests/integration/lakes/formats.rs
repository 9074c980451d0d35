//! What a table does in every format and on every store.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::lake::Lake;
use crate::support::*;

in_lakes!([delta_on_s3, hudi_cow, hudi, hudi_in_dlf, iceberg] [
    every_type_reads_back,
    changes_without_a_key_read_back,
    files_from_before_each_change_of_schema_read_back,
    partition_values_read_back,
    statements_change_the_table,
    it_feeds_a_dynamic_table,
    a_partition_can_lose_all_its_rows,
]);

mod long {
    use super::changes_by_key_read_back_through_upkeep;

    in_lakes!([hudi_cow, hudi, hudi_on_s3, iceberg] [
        changes_by_key_read_back_through_upkeep,
    ]);
}

fn every_type_reads_back(lake: Lake) {
    let columns = "id TINYINT NOT NULL, f FLOAT, money DECIMAL(38, 2), price DECIMAL(5, 2), day DATE, at TIMESTAMP, \
                   instant TIMESTAMP_LTZ, blob BYTES, tags MAP<STRING, INT>, items ARRAY<ROW<n SMALLINT, at TIMESTAMP_LTZ>>";
    let record = |id: u32| {
        json!({
            "id": id, "f": 1.5, "money": "123456789012345678901234567890123456.78", "price": "-1.25", "day": "2025-03-09",
            "at": "2025-03-09 10:00:00.000001", "instant": "2025-03-09 10:00:00+00:00", "blob": "/wA=",
            "tags": {"a": 1}, "items": [{"n": 2, "at": "2025-03-09 10:00:00+00:00"}, null],
        })
    };
    let script = sync("@").replace("t WITH", &format!("t ({columns}, PRIMARY KEY (id) NOT ENFORCED) WITH"));
    // The second run replaces a row.
    for ids in [[1, 2], [2, 3]] {
        lake.append(EVENTS, ids.map(|id| format!("{}\n", record(id))).concat());
        lake.run(&script);
    }
    let mut expected = [1, 2, 3].map(record);
    if lake.format == "hudi" {
        expected.iter_mut().for_each(|row| row["at"] = "2025-03-09 10:00:00.000001+00:00".into());
    }
    assert_eq!(lake.read("t"), json!(expected));
    lake.run(&script.replace("EXISTS t ", "EXISTS warehouse.default.twin ").replace('@', "connector = delta"));
    for query in [
        "SELECT * FROM # ORDER BY id",
        "DESCRIBE #",
        "SELECT id FROM # WHERE at > '2025-03-09 10:00:00' AND id > 1 AND price < 0 ORDER BY 1",
    ] {
        assert_eq!(lake.rows(&query.replace('#', "t")), lake.rows(&query.replace('#', "warehouse.default.twin")));
    }
}

fn changes_by_key_read_back_through_upkeep(lake: Lake) {
    let (mut model, mut dice) = (BTreeMap::new(), Dice(7));
    let mut script = "CREATE TABLE t (id INT, p STRING, v BIGINT, PRIMARY KEY (id) NOT ENFORCED) PARTITIONED BY (p) \
                      WITH (@, 'history.grace' = '0s');"
        .to_owned();
    for round in 1..=75 {
        let rows: Vec<_> = (0..6).map(|_| (dice.below(90), ["a", "b"][usize::from(dice.below(5) == 0)])).collect();
        model.extend(rows.iter().map(|(id, p)| (*id, json!({"id": id, "p": p, "v": round}))));
        let values: Vec<_> = rows.iter().map(|(id, p)| format!("({id}, '{p}', {round})")).collect();
        script += &format!("INSERT INTO t VALUES {};", values.join(", "));
        if round % 4 == 0 {
            let id = dice.below(87);
            model.retain(|key, _| !(id..id + 3).contains(key));
            script += &format!("DELETE FROM t WHERE id BETWEEN {id} AND {id} + 2;");
        }
        if round % 38 == 0 || round == 75 {
            let log = lake.run(&std::mem::take(&mut script));
            assert!(!log.contains("warning"), "{log}");
            lake.assert_holds(model.values().cloned().collect());
        }
    }
}

fn changes_without_a_key_read_back(lake: Lake) {
    let (row, script) = (|id: u32, v: &str| json!({"id": id, "v": v}), mirror("", "@"));
    lake.append(
        EVENTS,
        [row(1, "a"), row(1, "a"), row(2, "b"), row(3, "c")].map(|row| change(Value::Null, row)).concat(),
    );
    lake.run(&script);
    lake.append(EVENTS, change(row(1, "a"), Value::Null) + &change(row(2, "b"), row(2, "B")));
    lake.run(&script);
    lake.assert_holds(json!([row(1, "a"), row(2, "B"), row(3, "c")]));
}

fn files_from_before_each_change_of_schema_read_back(lake: Lake) {
    let script = sync("@").replace("t WITH", &format!("t {KEY} WITH"));
    let feed = |record: Value| {
        lake.append(EVENTS, format!("{record}\n"));
        lake.run(&script);
    };
    feed(json!({"id": 1, "v": 1, "geo": {"lat": 1}, "items": [{"n": 1}]}));
    feed(json!({"id": 2, "v": "two", "geo": {"lat": 2.5}}));
    feed(json!({"id": 3, "geo": {"city": "Łódź"}, "items": [{"sku": "x"}]}));
    lake.run("OPTIMIZE t");
    // PyIceberg reads a NULL list of rows as an empty one.
    feed(json!({"id": 2, "v": "2", "items": [], "late": true}));
    lake.assert_holds(json!([
        {"id": 1, "v": "1", "geo": {"lat": 1.0, "city": null}, "items": [{"n": 1, "sku": null}], "late": null},
        {"id": 2, "v": "2", "geo": null, "items": [], "late": true},
        {"id": 3, "v": null, "geo": {"lat": null, "city": "Łódź"}, "items": [{"n": null, "sku": "x"}], "late": null},
    ]));
    // No value comes back under a name that it once had.
    lake.run(
        "ALTER TABLE t DROP COLUMN geo; ALTER TABLE t DROP COLUMN items; ALTER TABLE t RENAME COLUMN v TO w;
         ALTER TABLE t DROP COLUMN late; ALTER TABLE t ADD COLUMN (v STRING, late BOOLEAN); INSERT INTO t VALUES (4, 'w', 'v', false)",
    );
    let old = |id: u32, w: Value| json!({"id": id, "w": w, "v": null, "late": null});
    lake.assert_holds(json!([old(1, "1".into()), old(2, "2".into()), old(3, Value::Null), {"id": 4, "w": "w", "v": "v", "late": false}]));
    assert_eq!(lake.rows("SELECT id FROM t WHERE w = '2' OR v = '1'"), json!([[2]]));
}

fn partition_values_read_back(lake: Lake) {
    let values = ["a/b", "x=1", "50%", "%2F", "a b+c", "..", "#?\n", "日本"].map(Value::from);
    let record = |(id, p): (usize, Value)| json!({"id": id, "p": p, "day": "2025-03-09", "at": "2025-03-09 10:00:00.500000+00:00", "n": "-1.50"});
    let records: Vec<_> = values.into_iter().chain([Value::Null]).enumerate().map(record).collect();
    lake.append(EVENTS, json!(records).to_string());
    lake.run(
        &sync("@")
            .replace("t WITH", "t (day DATE, at TIMESTAMP_LTZ, n DECIMAL(4, 2)) PARTITIONED BY (p, day, at, n) WITH"),
    );
    assert_eq!(lake.read("t"), json!(records));
    assert_eq!(
        lake.rows("SELECT id FROM t WHERE p = '%2F' OR p IS NULL AND day = DATE '2025-03-09' ORDER BY 1"),
        json!([[3], [8]])
    );
}

fn statements_change_the_table(lake: Lake) {
    let row = |id: u32, p: &str, v: u32| json!({"id": id, "p": p, "v": v});
    lake.run(
        "CREATE TABLE t (id INT, p STRING, v INT) COMMENT 'ours' PARTITIONED BY (p) WITH (@);
         INSERT INTO t VALUES (1, 'a', 1), (2, 'a', 2), (3, 'b', 3), (4, 'c', 4), (5, 'c', 5);
         UPDATE t SET v = v * 10 WHERE id = 2; DELETE FROM t WHERE id = 4; INSERT OVERWRITE t VALUES (6, 'b', 6)",
    );
    let expected = json!([row(1, "a", 1), row(2, "a", 20), row(5, "c", 5), row(6, "b", 6)]);
    lake.assert_holds(expected.clone());
    assert!(!lake.run("OPTIMIZE t; VACUUM t").contains(" 0 old files"));
    lake.assert_holds(expected);
    let statement = lake.rows("SHOW CREATE TABLE T")[0][0].as_str().unwrap().to_owned();
    assert_mentions(&statement, &["CREATE TABLE lake.", "COMMENT 'ours' PARTITIONED BY (p)", lake.format]);
    lake.run("TRUNCATE TABLE t");
    lake.assert_holds(json!([]));
    assert_eq!(lake.rows("SHOW TABLES"), json!([["t"]]));
    assert_eq!(lake.rows("DROP TABLE t; SHOW TABLES"), json!([]));
    lake.run(&format!("{statement}; INSERT INTO t VALUES (7, 'a', 7)"));
    lake.assert_holds(json!([row(7, "a", 7)]));
}

fn it_feeds_a_dynamic_table(lake: Lake) {
    let create = "CREATE TABLE t (id INT, v INT, PRIMARY KEY (id) NOT ENFORCED) WITH (@);
                  CREATE DYNAMIC TABLE warehouse.default.d AS SELECT sum(v) AS total FROM t;";
    lake.write("check.sql", lake.script(create));
    let report = lake.call(&["check", "check.sql"]);
    match lake.format {
        "delta" => assert_mentions(&report.out, &["incremental"]),
        _ => assert_mentions(
            &report.out.to_lowercase(),
            &["full", &format!("is {}, so its changes are not known", lake.format)],
        ),
    }
    assert_eq!(lake.rows("SHOW TABLES"), json!([]));
    let refresh = "REFRESH DYNAMIC TABLE warehouse.default.d; SELECT * FROM warehouse.default.d";
    lake.run(create);
    for (values, total) in [("(1, 1), (2, 2)", 3), ("(2, 5)", 6)] {
        let rows = lake.rows(&format!("INSERT INTO t VALUES {values}; {refresh}"));
        assert_eq!(rows.as_array().unwrap().last(), Some(&json!([total])));
    }
    lake.assert_holds(json!([{"id": 1, "v": 1}, {"id": 2, "v": 5}]));
}

fn a_partition_can_lose_all_its_rows(lake: Lake) {
    lake.run(
        "CREATE TABLE t (id INT, p INT, PRIMARY KEY (id) NOT ENFORCED) PARTITIONED BY (p) WITH (@);
         INSERT INTO t VALUES (1, 1), (2, 2); INSERT INTO t VALUES (1, 2), (2, 3)",
    );
    for upkeep in ["", "OPTIMIZE t; VACUUM t"] {
        lake.run(upkeep);
        lake.assert_holds(json!([{"id": 1, "p": 2}, {"id": 2, "p": 3}]));
    }
}
