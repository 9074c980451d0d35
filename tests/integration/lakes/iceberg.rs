//! Iceberg's snapshots, field ids and partitions, and tables that it shares with other engines.

use std::{path::Path, sync::Once};

use serde_json::{Value, json};

use super::{
    lake::{Lake, rest, variable},
    proxy::Proxy,
};
use crate::{readers::python, support::*};

in_lakes!([iceberg] [
    an_upsert_is_a_position_delete_and_progress_is_in_its_snapshot,
    columns_change_without_their_files,
    time_partitions_read_back_and_prune,
    history_stays_bounded_and_a_tag_keeps_its_files,
    writers_side_by_side_lose_nothing,
    another_engines_table_is_read_and_written,
    what_is_not_supported_is_refused_by_name,
    a_file_without_its_partition_column_is_refused,
    a_rollback_stops_the_pipeline_even_after_expiry,
    the_key_follows_another_engines_renaming,
    a_key_outlasts_a_return_to_earlier_columns,
    nested_identifier_fields_outlast_a_new_column,
    expiry_follows_the_retention_policy,
    a_rollback_during_expiry_keeps_its_snapshot,
    a_summary_counts_what_goes_and_what_stays,
    rows_go_from_a_partition_whose_column_was_dropped,
    files_from_version_1_have_the_sequence_number_0,
]);

fn route(lake: &Lake) -> String {
    format!("namespaces/{}/tables/t", lake.database)
}

fn metadata(lake: &Lake) -> Value {
    rest("GET", &route(lake), &Value::Null)["metadata"].take()
}

/// Has another engine create `t`.
fn create(lake: &Lake, schema: Value, properties: Value) {
    let table = json!({"name": "t", "schema": schema, "properties": properties});
    rest("POST", &format!("namespaces/{}/tables", lake.database), &table);
}

fn ids_only() -> Value {
    json!({"type": "struct", "fields": [{"id": 1, "name": "id", "type": "int", "required": true}]})
}

fn update(route: &str, updates: Value) {
    rest("POST", route, &json!({"requirements": [], "updates": updates}));
}

fn last_summary(lake: &Lake) -> Value {
    let metadata = metadata(lake);
    let is_current = |snapshot: &&Value| snapshot["snapshot-id"] == metadata["current-snapshot-id"];
    metadata["snapshots"].as_array().unwrap().iter().find(is_current).unwrap()["summary"].clone()
}

/// Runs a step of `change_iceberg.py`, and returns what it prints.
fn pyiceberg(lake: &Lake, step: &str) -> String {
    let arguments = [variable("ICEBERG"), format!("{}.t", lake.database), step.into()];
    python("change_iceberg.py", &arguments.each_ref().map(Path::new))
}

fn an_upsert_is_a_position_delete_and_progress_is_in_its_snapshot(lake: Lake) {
    let (row, script) = (|id: u32, v: u32| json!({"id": id, "v": v}), mirror(KEY, "@"));
    lake.append(EVENTS, (1..=3).map(|id| change(Value::Null, row(id, 0))).collect::<String>());
    lake.run(&script);
    lake.append(EVENTS, change(row(1, 0), row(1, 7)) + &change(row(2, 0), Value::Null));
    lake.run(&script);
    let summary = last_summary(&lake);
    assert_eq!(
        [&summary["added-position-deletes"], &summary["deleted-data-files"], &summary["total-records"]],
        ["2", "0", "4"]
    );
    assert!(summary["freshet:pipeline:(default)"].is_string());
    lake.assert_holds(json!([row(1, 7), row(3, 0)]));
    lake.run("OPTIMIZE t; VACUUM t");
    assert_eq!((&last_summary(&lake)["total-delete-files"], lake.count_files(".parquet")), (&json!("0"), 1));
    // The snapshot with the progress has expired.
    assert_mentions(&lake.run(&script), &[" 0 changes committed"]);
    lake.assert_holds(json!([row(1, 7), row(3, 0)]));
}

fn columns_change_without_their_files(lake: Lake) {
    let script = sync("@").replace("t WITH", "t (n INT) WITH");
    lake.append(EVENTS, "{\"id\": 1, \"n\": 1, \"a\": \"a\", \"b\": \"b\", \"geo\": {\"x\": 1}}\n");
    lake.run(&script);
    lake.append(EVENTS, "{\"id\": 2, \"geo\": {\"y\": 2}}\n");
    lake.run(&script);
    lake.run("ALTER TABLE t RENAME COLUMN a TO c; ALTER TABLE t RENAME COLUMN b TO a; ALTER TABLE t DROP COLUMN n; ALTER TABLE t ADD COLUMN n STRING");
    assert_eq!(lake.count_files(".parquet"), 2);
    lake.assert_holds(json!([
        {"id": 1, "c": "a", "a": "b", "geo": {"x": 1, "y": null}, "n": null},
        {"id": 2, "c": null, "a": null, "geo": {"x": null, "y": 2}, "n": null},
    ]));
    assert_eq!(lake.rows("SELECT id FROM t WHERE a = 'b' AND n IS NULL"), json!([[1]]));
}

fn time_partitions_read_back_and_prune(lake: Lake) {
    lake.run(
        "CREATE TABLE t (id INT, a TIMESTAMP, b TIMESTAMP_LTZ, c DATE, d DATE, PRIMARY KEY (id) NOT ENFORCED)
         PARTITIONED BY (hour(a), days(b), month(c), year(d));
         INSERT INTO t SELECT id, at, at, CAST(at AS DATE), CAST(at AS DATE) FROM (VALUES (1, TIMESTAMP '1969-12-31 23:59:59'),
           (2, TIMESTAMP '2025-03-09 10:00:00'), (3, TIMESTAMP '2025-03-09 10:59:00'), (4, NULL)) v (id, at);
         DELETE FROM t WHERE id = 3",
    );
    assert_eq!(lake.count_files("a_hour="), 3);
    assert_eq!(pyiceberg(&lake, "filter"), "[1] [2] [2] [1] [4]\n");
    assert_eq!(
        lake.rows("SELECT id FROM t WHERE a < '1970-01-01 00:00:00' OR c > DATE '2025-03-08' ORDER BY 1"),
        json!([[1], [2]])
    );
    assert_mentions(
        &lake.rows("SHOW CREATE TABLE t").to_string(),
        &["PARTITIONED BY (hour(a), day(b), month(c), year(d))"],
    );
    assert_mentions(&lake.fails("ALTER TABLE t DROP COLUMN a"), &["partition column `a`"]);
    assert_mentions(&lake.fails("ALTER TABLE t ADD COLUMN b_day INT"), &["`b_day`, which a partition has"]);
    assert_mentions(&lake.fails("INSERT OVERWRITE t SELECT * FROM t"), &["partitioned by hour(a)"]);
    assert_mentions(
        &lake.fails("CREATE TABLE u (id INT, d DATE) PARTITIONED BY (hour(d))"),
        &["the hour of `d`, which is DATE"],
    );
}

fn history_stays_bounded_and_a_tag_keeps_its_files(lake: Lake) {
    lake.run("CREATE TABLE t (id INT, v INT, PRIMARY KEY (id) NOT ENFORCED); INSERT INTO t VALUES (0, 0), (1, 0)");
    pyiceberg(&lake, "tag");
    lake.run(&(1..=130).map(|v| format!("INSERT INTO t VALUES ({}, {v});", v % 2)).collect::<String>());
    let snapshots = metadata(&lake)["snapshots"].as_array().unwrap().len();
    let counts =
        [snapshots, lake.count_files(".parquet"), lake.count_files(".avro"), lake.count_files(".metadata.json")];
    assert!(counts[0] < 65 && counts[1] < 70 && counts[2] < 200 && counts[3] < 25, "{counts:?}");
    lake.assert_holds(json!([{"id": 0, "v": 130}, {"id": 1, "v": 129}]));
    assert_eq!(pyiceberg(&lake, "tagged"), "[0, 0]\n");
}

fn writers_side_by_side_lose_nothing(lake: Lake) {
    lake.run("CREATE TABLE t (id INT, v INT, PRIMARY KEY (id) NOT ENFORCED); INSERT INTO t VALUES (0, 0)");
    std::thread::scope(|threads| {
        for first in [1, 11] {
            let step = |id| format!("INSERT INTO t VALUES ({id}, 0); UPDATE t SET v = v + 1 WHERE id = 0;");
            let script = lake.script(&(first..first + 10).map(step).collect::<String>());
            threads.spawn(move || Project::new().run(&script));
        }
    });
    lake.assert_holds((0..=20).map(|id| json!({"id": id, "v": if id == 0 { 20 } else { 0 }})).collect());
}

fn another_engines_table_is_read_and_written(lake: Lake) {
    pyiceberg(&lake, "create");
    let row = |id: u32, name: &str| json!({"id": id, "name": name, "p": "x"});
    lake.assert_holds(json!([row(1, "a"), row(2, "b"), row(3, "c")]));
    lake.run("INSERT INTO t VALUES (1, 'A', 'x'), (4, 'd', 'x'); DELETE FROM t WHERE id = 3; OPTIMIZE t");
    pyiceberg(&lake, "append");
    lake.assert_holds(json!([row(1, "A"), row(2, "b"), row(4, "d"), row(5, "e")]));
    assert_mentions(&lake.fails("INSERT OVERWRITE t VALUES (9, 'z', 'x')"), &["an earlier partitioning"]);
}

fn what_is_not_supported_is_refused_by_name(lake: Lake) {
    let create = |name: &str, kind: &str, transform: &str, version: &str| {
        let table = json!({
            "name": name, "properties": {"format-version": version},
            "schema": {"type": "struct", "fields": [{"id": 1, "name": "id", "type": kind, "required": false}]},
            "partition-spec": {"spec-id": 0, "fields": [{"source-id": 1, "field-id": 1000, "name": "p", "transform": transform}]},
        });
        rest("POST", &format!("namespaces/{}/tables", lake.database), &table);
    };
    for (name, kind, transform, version, reason) in [
        ("v1", "int", "identity", "1", "format version 1"),
        ("v3", "int", "identity", "3", "format version 3"),
        ("buckets", "int", "bucket[4]", "2", "partitioned by bucket[4](id)"),
        ("times", "time", "identity", "2", "the type \"time\" of its field `id`"),
    ] {
        create(name, kind, transform, version);
        assert_mentions(&lake.fails(&format!("INSERT INTO {name} VALUES (1)")), &[reason]);
        lake.run(&format!("DROP TABLE {name}"));
    }
    let script = sync("@").replace("t WITH", "t PARTITIONED BY (p) WITH");
    lake.append(EVENTS, "{\"id\": 1, \"p\": 1}\n");
    lake.run(&script);
    lake.append(EVENTS, "{\"id\": 2, \"p\": 1.5}\n");
    assert_mentions(&lake.fails(&script), &["Iceberg cannot drop the partition column `p`, or change its type"]);
    lake.assert_holds(json!([{"id": 1, "p": 1}]));
}

fn a_file_without_its_partition_column_is_refused(lake: Lake) {
    lake.run("CREATE TABLE t (id INT, p STRING) PARTITIONED BY (p); INSERT INTO t VALUES (1, 'x')");
    pyiceberg(&lake, "add-bare-file");
    assert_mentions(&lake.fails("SELECT * FROM t"), &["lacks its partition column `p`"]);
}

fn a_rollback_stops_the_pipeline_even_after_expiry(lake: Lake) {
    for id in 0..3 {
        lake.append(EVENTS, numbered(id..id + 1));
        lake.run(&sync("@"));
    }
    pyiceberg(&lake, "roll-back");
    lake.append(EVENTS, numbered(3..4));
    for upkeep in ["", "OPTIMIZE t; VACUUM t"] {
        lake.run(upkeep);
        assert_mentions(&lake.fails(&sync("@")), &["was rolled back", "pipeline.name"]);
    }
    lake.run(&format!("DROP PIPELINE t; TRUNCATE TABLE t; {}", sync("@, 'pipeline.name' = anew")));
    lake.assert_holds((0..4).map(|id| json!({"id": id})).collect());
}

fn the_key_follows_another_engines_renaming(lake: Lake) {
    lake.append(EVENTS, "{\"old\": 1, \"v\": 1}\n");
    lake.run(&sync("@").replace("t WITH", "t (PRIMARY KEY (old) NOT ENFORCED) WITH"));
    pyiceberg(&lake, "rename");
    lake.run("INSERT INTO t VALUES (1, 2)");
    lake.assert_holds(json!([{"id": 1, "v": 2}]));
}

fn a_key_outlasts_a_return_to_earlier_columns(lake: Lake) {
    let mut schema = ids_only();
    create(&lake, schema.clone(), json!({}));
    schema["identifier-field-ids"] = json!([1]);
    update(
        &route(&lake),
        json!([{"action": "add-schema", "schema": schema}, {"action": "set-current-schema", "schema-id": -1}]),
    );
    lake.run("INSERT INTO t VALUES (1); ALTER TABLE t ADD COLUMN x INT; ALTER TABLE t DROP COLUMN x; INSERT INTO t VALUES (1)");
    lake.assert_holds(json!([{"id": 1}]));
}

fn nested_identifier_fields_outlast_a_new_column(lake: Lake) {
    let inner = json!({"type": "struct", "fields": [{"id": 2, "name": "k", "type": "int", "required": true}]});
    let column = json!({"id": 1, "name": "r", "type": inner, "required": true});
    create(&lake, json!({"type": "struct", "fields": [column], "identifier-field-ids": [2]}), json!({}));
    lake.run("ALTER TABLE t ADD COLUMN x INT");
    assert_eq!(metadata(&lake)["schemas"][1]["identifier-field-ids"], json!([2]));
}

fn expiry_follows_the_retention_policy(lake: Lake) {
    create(&lake, ids_only(), json!({"gc.enabled": "FALSE"}));
    lake.run(&(0..6).map(|id| format!("INSERT INTO t VALUES ({id});")).collect::<String>());
    let (route, before) = (route(&lake), metadata(&lake));
    let all = before["snapshots"].as_array().unwrap().len();
    let set = |properties: Value| json!({"action": "set-properties", "updates": properties});
    let branch = |name: &str, id: &Value, count: u32| json!({"action": "set-snapshot-ref", "type": "branch", "ref-name": name, "snapshot-id": id, "min-snapshots-to-keep": count});
    let (second, last) = (&before["snapshot-log"][1]["snapshot-id"], &before["current-snapshot-id"]);
    for (updates, kept) in [
        (json!([branch("side", second, 2)]), all),
        (json!([set(json!({"gc.enabled": "true", "history.expire.max-snapshot-age-ms": "86400000"}))]), all),
        (
            json!([set(
                json!({"history.expire.max-snapshot-age-ms": "0", "history.expire.min-snapshots-to-keep": "3"})
            )]),
            5,
        ),
        (json!([branch("main", last, 2)]), 4),
    ] {
        update(&route, updates);
        lake.run("VACUUM t");
        assert_eq!(metadata(&lake)["snapshots"].as_array().unwrap().len(), kept);
    }
    lake.assert_holds((0..6).map(|id| json!({"id": id})).collect());
}

fn a_rollback_during_expiry_keeps_its_snapshot(mut lake: Lake) {
    lake.run("CREATE TABLE t (id INT); INSERT INTO t VALUES (1); INSERT OVERWRITE t VALUES (2)");
    let (route, first, once) = (route(&lake), metadata(&lake)["snapshot-log"][0]["snapshot-id"].take(), Once::new());
    let rollback = json!({"action": "set-snapshot-ref", "type": "branch", "ref-name": "main", "snapshot-id": first});
    let proxy = Proxy::new(variable("ICEBERG"), move |_, line| {
        if line.starts_with("POST") && line.contains(&route) {
            once.call_once(|| update(&route, json!([rollback])));
        }
        None
    });
    lake.options = format!("type = iceberg, uri = '{}'", proxy.address);
    lake.run("VACUUM t");
    lake.assert_holds(json!([{"id": 1}]));
}

fn a_summary_counts_what_goes_and_what_stays(lake: Lake) {
    lake.run(
        "CREATE TABLE t (id INT, PRIMARY KEY (id) NOT ENFORCED); INSERT INTO t VALUES (1), (2), (3);
         DELETE FROM t WHERE id = 1; INSERT OVERWRITE t VALUES (4)",
    );
    let summary = last_summary(&lake);
    lake.run("VACUUM t");
    let file = lake.files().into_iter().find(|path| path.ends_with(".parquet")).unwrap();
    assert_eq!(summary["total-files-size"], lake.file(&file).metadata().unwrap().len().to_string());
    let counts = ["deleted-records", "removed-delete-files", "removed-position-deletes", "total-equality-deletes"];
    assert_eq!(counts.map(|key| &summary[key]), ["3", "1", "1", "0"]);
}

fn rows_go_from_a_partition_whose_column_was_dropped(lake: Lake) {
    pyiceberg(&lake, "create");
    pyiceberg(&lake, "drop-partition");
    lake.run("DELETE FROM t WHERE id = 3");
    lake.assert_holds(json!([{"id": 1, "name": "a"}, {"id": 2, "name": "b"}]));
}

fn files_from_version_1_have_the_sequence_number_0(lake: Lake) {
    let merges = json!({"format-version": "1", "commit.manifest-merge.enabled": "true", "commit.manifest.min-count-to-merge": "2"});
    create(&lake, ids_only(), merges);
    pyiceberg(&lake, "upgrade");
    lake.run("DELETE FROM t WHERE id = 2");
    assert_eq!(pyiceberg(&lake, "sequences"), "[(0, 0)]\n");
}
