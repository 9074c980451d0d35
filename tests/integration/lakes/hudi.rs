//! Hudi's timeline, its logs, and its one writer.

use std::fs;

use serde_json::{Value, json};

use super::lake::Lake;
use crate::support::*;

in_lakes!([hudi] [
    a_change_goes_into_a_log_of_its_own_file_group,
    an_unfinished_instant_is_rolled_back,
    history_stays_bounded,
    what_hudi_cannot_take_is_refused_by_name,
    a_running_pipeline_is_the_only_writer,
    a_request_to_a_running_pipeline_waits_for_it_to_stop,
    a_value_too_long_for_a_folder_is_a_bad_record,
    an_empty_string_shares_the_folder_of_null,
]);
in_lakes!([hudi_on_s3][a_writer_on_another_machine_is_refused_until_the_first_is_gone]);

const KEYED: &str = "CREATE TABLE t (id INT, v INT, PRIMARY KEY (id) NOT ENFORCED) WITH (@);";

fn last_commit(lake: &Lake) -> (String, Value) {
    let path = lake.files().into_iter().rfind(|path| path.ends_with(".deltacommit")).unwrap();
    let commit = serde_json::from_slice(&fs::read(lake.file(&path)).unwrap()).unwrap();
    (path, commit)
}

fn a_change_goes_into_a_log_of_its_own_file_group(lake: Lake) {
    let (row, script) = (|id: u32, v: u32| json!({"id": id, "v": v}), mirror(KEY, "@"));
    lake.append(EVENTS, (1..=3).map(|id| change(Value::Null, row(id, 0))).collect::<String>());
    lake.run(&script);
    lake.append(EVENTS, change(row(1, 0), row(1, 7)) + &change(row(2, 0), Value::Null));
    lake.run(&script);
    assert_eq!((lake.count_files(".parquet"), lake.count_files(".log.1_")), (1, 1));
    let (_, commit) = last_commit(&lake);
    let stat = &commit["partitionToWriteStats"][""][0];
    assert_eq!([&stat["numUpdateWrites"], &stat["numDeletes"]], [1, 1]);
    assert_mentions(commit["extraMetadata"]["freshet"].as_str().unwrap(), &["freshet:pipeline:(default)"]);
    lake.append(EVENTS, change(Value::Null, row(2, 8)) + &change(row(1, 7), row(1, 9)));
    lake.run(&script);
    let expected = json!([row(1, 9), row(2, 8), row(3, 0)]);
    lake.assert_holds(expected.clone());
    lake.run("OPTIMIZE t; VACUUM t");
    assert_eq!([".parquet", ".log.", ".compaction.requested"].map(|part| lake.count_files(part)), [1, 0, 1]);
    lake.assert_holds(expected);
}

fn an_unfinished_instant_is_rolled_back(lake: Lake) {
    lake.run(&format!("{KEYED} INSERT INTO t VALUES (1, 1), (2, 2); INSERT INTO t VALUES (2, 20), (3, 30)"));
    let (path, _) = last_commit(&lake);
    fs::remove_file(lake.file(&path)).unwrap();
    lake.assert_holds(json!([{"id": 1, "v": 1}, {"id": 2, "v": 2}]));
    lake.run("INSERT INTO t VALUES (1, 5)");
    let instant = &path[".hoodie/".len()..][..17];
    assert_eq!([instant, ".log.", ".rollback.inflight"].map(|part| lake.count_files(part)), [0, 1, 1]);
    lake.assert_holds(json!([{"id": 1, "v": 5}, {"id": 2, "v": 2}]));
}

fn history_stays_bounded(lake: Lake) {
    lake.run(&format!("{KEYED} INSERT INTO t VALUES (0, 0), (1, 0)"));
    // It stands for a file that lands after its instant was rolled back.
    let base = lake.files().into_iter().find(|path| path.ends_with(".parquet")).unwrap();
    fs::copy(lake.file(&base), lake.file("stray-0_0-0-0_20200101000000000.parquet")).unwrap();
    lake.run(&(1..=130).map(|v| format!("INSERT INTO t VALUES (1, {v});")).collect::<String>());
    let counts = [".deltacommit.requested", ".log.", "archived/", "stray"].map(|part| lake.count_files(part));
    assert!(counts[0] < 90 && counts[1] < 70 && counts[2] > 0 && counts[3] == 0, "{counts:?}");
    lake.assert_holds(json!([{"id": 0, "v": 0}, {"id": 1, "v": 130}]));
}

fn what_hudi_cannot_take_is_refused_by_name(lake: Lake) {
    lake.append(EVENTS, numbered(0..1));
    lake.run(&sync("@"));
    for (sql, reason) in [
        ("CREATE TABLE u (`a b` INT) WITH (@)", "the column name `a b`"),
        ("CREATE TABLE u (m MAP<INT, INT>) WITH (@)", "the keys of its maps are STRING"),
        ("CREATE TABLE u (at TIMESTAMP, v INT) PARTITIONED BY (day(at)) WITH (@)", "not expressions, in a Hudi table"),
        ("CREATE TABLE u (id INT) WITH (@, 'write.mode' = 'merge-on-read')", "write 'table.type'"),
        ("CREATE TABLE u (id INT) WITH ('table.type' = 'MERGE_ON_READ')", "add 'connector' = 'hudi'"),
        ("ALTER TABLE t ADD COLUMN _hoodie_is_deleted BOOLEAN", "keeps the column name"),
        ("CREATE TABLE u AS TABLE t", "cannot follow the Hudi table"),
        (&sync("connector = hudi"), "the other 'table.type'"),
    ] {
        assert_mentions(&lake.fails(sql), &[reason]);
    }
    lake.write("lake/default/u/mine.parquet", "");
    assert_mentions(&lake.fails("CREATE TABLE u (id INT) WITH (@)"), &["has files already"]);
    lake.append(EVENTS, numbered(1..4) + "{\"id\": 4, \"zoë\": 1}\n" + &numbered(5..7));
    assert_mentions(&lake.fails(&sync("@")), &["Hudi cannot take the column name `zoë`", "line 5", "'ignore'"]);
    lake.assert_holds((0..4).map(|id| json!({"id": id})).collect());
    lake.run(&sync("@, 'schema.change.behavior' = ignore"));
    lake.assert_holds((0..7).map(|id| json!({"id": id})).collect());

    let (path, insert) = (lake.file(".hoodie/hoodie.properties"), "INSERT INTO t VALUES (9)");
    let properties = fs::read_to_string(&path).unwrap();
    for (old, new, reason) in [
        ("table.version=6", "table.version=8", "Hudi table version 8"),
        ("freshet.format=1", "freshet.format=2", "upgrade Freshet"),
        ("freshet.id=", "other.id=", "another engine has created"),
        ("hoodie.table.name", "hoodie.table.metadata.partitions=files\nhoodie.table.name", "a metadata table"),
    ] {
        fs::write(&path, properties.replace(old, new)).unwrap();
        assert_mentions(&lake.fails(insert), &[reason]);
    }
    fs::write(&path, properties).unwrap();
    fs::write(lake.file(".hoodie/29990101000000000.deltacommit"), "{}").unwrap();
    assert_mentions(&lake.fails(insert), &["another Hudi writer has committed"]);
}

fn a_running_pipeline_is_the_only_writer(lake: Lake) {
    lake.append(EVENTS, numbered(0..2));
    let live = lake.start(&sync("@"));
    eventually(|| lake.count() == 2);
    assert_mentions(&lake.fails("INSERT INTO t VALUES (9)"), &["`lake.default.t` has another writer", "suspend"]);
    assert_mentions(&lake.fails(&sync("@, 'pipeline.name' = other")), &["has another writer"]);
    assert_eq!(lake.count(), 2);
    live.stop();
    lake.run("INSERT INTO t VALUES (9)");
    lake.assert_holds(json!([{"id": 0}, {"id": 1}, {"id": 9}]));
}

fn a_request_to_a_running_pipeline_waits_for_it_to_stop(lake: Lake) {
    lake.append(EVENTS, numbered(0..2));
    lake.run(&format!("{} DELETE FROM t WHERE id = 1", sync("@")));
    let live = lake.start(&format!("{} ALTER PIPELINE t RESNAPSHOT;", sync("@")));
    eventually(|| lake.count() == 2);
    lake.append(EVENTS, numbered(2..3));
    eventually(|| lake.count() == 3);
    live.stop();
    lake.assert_holds(json!([{"id": 0}, {"id": 1}, {"id": 2}]));
}

fn a_writer_on_another_machine_is_refused_until_the_first_is_gone(lake: Lake) {
    lake.append(EVENTS, numbered(0..2));
    let (mut live, elsewhere) = (lake.start(&sync("@")), Project::new());
    eventually(|| lake.count() == 2);
    let insert = lake.script("INSERT INTO t VALUES (9)");
    assert_mentions(&elsewhere.fails(&insert), &["has another writer"]);
    // A writer that was only paused finds that it has lost the table, and commits nothing beside the new one.
    live.signal("STOP");
    elsewhere.run(&insert);
    lake.append(EVENTS, numbered(2..3));
    live.signal("CONT");
    assert_eq!(live.exit_code(), Some(1));
    assert_mentions(&live.log(), &["has another writer"]);
    lake.run(&sync("@"));
    lake.assert_holds(json!([{"id": 0}, {"id": 1}, {"id": 2}, {"id": 9}]));
}

fn a_value_too_long_for_a_folder_is_a_bad_record(lake: Lake) {
    let rows =
        [json!({"id": 1, "p": "a"}), json!({"id": 2, "p": "/".repeat(85)}), json!({"id": 3, "p": "x".repeat(253)})];
    lake.append(EVENTS, rows.iter().map(|row| format!("{row}\n")).collect::<String>());
    lake.run(&sync("@").replace("t WITH", "t PARTITIONED BY (p) WITH"));
    lake.assert_holds(json!([rows[0], rows[2]]));
    assert_eq!(lake.project.rows("SELECT count(*) FROM t__rejected"), json!([[1]]));
    let reason = "too long for a Hudi partition";
    assert_mentions(&lake.fails("INSERT INTO t VALUES (4, repeat('x', 254))"), &[reason]);
    let keyed = sync("@").replace("t WITH", &format!("u {KEY} PARTITIONED BY (p) WITH"));
    assert_mentions(&lake.fails(&keyed), &[reason, "line 2"]);
}

fn an_empty_string_shares_the_folder_of_null(lake: Lake) {
    lake.run(
        "CREATE TABLE t (id INT, p STRING, PRIMARY KEY (id) NOT ENFORCED) PARTITIONED BY (p) WITH (@);
         INSERT INTO t VALUES (1, ''), (2, NULL), (3, ''); INSERT INTO t VALUES (1, NULL), (2, ''), (3, '')",
    );
    assert_eq!(lake.count_files("p=/"), 0);
    for upkeep in ["", "OPTIMIZE t; VACUUM t"] {
        lake.run(upkeep);
        lake.assert_holds(json!([{"id": 1, "p": null}, {"id": 2, "p": ""}, {"id": 3, "p": ""}]));
    }
}
