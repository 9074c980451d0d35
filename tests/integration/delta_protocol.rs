//! Delta logs as other engines write and read them.

use std::fs;

use datafusion::parquet::{
    arrow::arrow_reader::ParquetRecordBatchReaderBuilder,
    data_type::{Int96, Int96Type},
    file::writer::SerializedFileWriter,
    schema::parser::parse_message_type,
};
use serde_json::{Value, json};

use crate::support::*;

fn entry_path(version: u64) -> String {
    format!("warehouse/default/t/_delta_log/{version:020}.json")
}

fn entry(project: &Project, version: u64) -> Vec<Value> {
    let text = fs::read_to_string(project.path(&entry_path(version))).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// The first action of a kind in a log entry of `t`.
fn action(project: &Project, version: u64, kind: &str) -> Value {
    entry(project, version).iter().find_map(|line| line.get(kind).cloned()).unwrap()
}

/// Sets `fields` in the actions of a kind, as if another engine had written them.
fn amend(project: &Project, version: u64, kind: &str, fields: Value) {
    let mut lines = entry(project, version);
    for action in lines.iter_mut().filter_map(|line| line.get_mut(kind)) {
        action.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    }
    project.write(&entry_path(version), lines.iter().map(|line| format!("{line}\n")).collect::<String>());
}

fn added_file(project: &Project, version: u64) -> std::path::PathBuf {
    project.path("warehouse/default/t").join(action(project, version, "add")["path"].as_str().unwrap())
}

fn field(name: &str, data_type: Value) -> Value {
    json!({"name": name, "type": data_type, "nullable": true, "metadata": {}})
}

fn row(fields: &[Value]) -> Value {
    json!({"type": "struct", "fields": fields})
}

/// An empty table `t` of `id` and `more`, whose columns Freshet need not be able to declare.
fn with_columns(more: &[Value]) -> Project {
    let (project, id) = (Project::new(), [field("id", json!("long"))]);
    project.run("CREATE TABLE t (id BIGINT)");
    amend(&project, 0, "metaData", json!({"schemaString": row(&[&id[..], more].concat()).to_string()}));
    project
}

#[test]
fn a_pipelines_progress_outlasts_any_retention_of_transactions() {
    let project = Project::new();
    project.append(EVENTS, numbered(0..1));
    project.run(&sync(""));
    let lines =
        (0..project.table_files("_delta_log", ".json").len()).flat_map(|version| entry(&project, version as u64));
    let txn = lines.into_iter().find_map(|line| line.get("txn").cloned()).unwrap();
    assert_eq!(txn["lastUpdated"], json!(253_402_300_799_999_i64));
}

#[test]
fn table_properties_are_true_in_any_case() {
    for key in ["delta.appendOnly", "delta.enableChangeDataFeed"] {
        let project = Project::new();
        project.run("CREATE TABLE t (id INT); INSERT INTO t VALUES (1), (2)");
        amend(&project, 0, "metaData", json!({"configuration": {key: "TRUE", "delta.columnMapping.mode": "NONE"}}));
        assert_mentions(&project.fails("DELETE FROM t WHERE id = 1"), &[key]);
    }
}

#[test]
fn an_upgraded_protocol_has_column_mapping_for_readers_and_writers_or_for_neither() {
    for (reader, writer, has_mapping) in [(1, 6, false), (2, 2, false), (2, 5, true)] {
        let project = Project::new();
        project.run("CREATE TABLE t (id INT)");
        amend(&project, 0, "protocol", json!({"minReaderVersion": reader, "minWriterVersion": writer}));
        project.run("ALTER TABLE t ADD COLUMN at TIMESTAMP");
        let protocol = action(&project, 1, "protocol");
        let found =
            ["readerFeatures", "writerFeatures"].map(|list| protocol[list].to_string().contains("columnMapping"));
        assert_eq!(found, [has_mapping; 2], "{protocol}");
    }
}

#[test]
fn a_deletion_vector_leaves_the_bounds_of_decimals_exact() {
    let project = Project::new();
    project.run(
        "CREATE TABLE t (id INT, d DECIMAL(38, 2)) WITH ('write.mode' = 'merge-on-read'); INSERT INTO t VALUES (1, 1), (2, 2)",
    );
    let bounds = r#""maxValues":{"d":12345678901234567890.12}"#;
    amend(&project, 1, "add", json!({"stats": format!("{{{bounds}}}")}));
    project.run("DELETE FROM t WHERE id = 1");
    assert_eq!(action(&project, 2, "add")["stats"], format!(r#"{{{bounds},"numRecords":2,"tightBounds":false}}"#));
}

#[test]
fn a_change_of_columns_leaves_the_notation_of_the_others() {
    let mut columns = [
        field("v", json!("variant")),
        field("s", row(&[field("span", json!("interval day to second"))])),
        json!({"name": "n", "type": "long", "nullable": true, "metadata": {"scale": 0, "signed": true, "comment": "1"}}),
    ];
    let project = with_columns(&columns);
    let features = json!(["variantType"]);
    let protocol =
        json!({"minReaderVersion": 3, "minWriterVersion": 7, "readerFeatures": features, "writerFeatures": features});
    amend(&project, 0, "protocol", protocol);
    project.run("ALTER TABLE t ADD COLUMN x INT; ALTER TABLE t RENAME COLUMN v TO w");
    columns[0]["name"] = "w".into();
    let schema: Value =
        serde_json::from_str(action(&project, 2, "metaData")["schemaString"].as_str().unwrap()).unwrap();
    assert_eq!(schema["fields"].as_array().unwrap()[1..4], columns);
}

#[test]
fn void_is_never_stored() {
    let void = field("n", json!("void"));
    let project = with_columns(&[void.clone(), field("s", row(&[field("a", json!("long")), void.clone()]))]);
    project.run("INSERT INTO t (id) VALUES (1)");
    let file = ParquetRecordBatchReaderBuilder::try_new(fs::File::open(added_file(&project, 1)).unwrap()).unwrap();
    let leaves: Vec<_> = file.parquet_schema().columns().iter().map(|leaf| leaf.path().string()).collect();
    assert_eq!(leaves, ["id", "s.a"]);
    for data_type in [row(&[void]), json!({"type": "array", "elementType": "void", "containsNull": true})] {
        assert_mentions(&with_columns(&[field("c", data_type)]).fails("INSERT INTO t (id) VALUES (1)"), &["void"]);
    }
}

#[test]
fn a_table_that_is_partitioned_by_bytes_is_only_read() {
    let project = Project::new();
    project.run("CREATE TABLE t (id INT, p STRING) PARTITIONED BY (p); INSERT INTO t VALUES (1, 'ab'), (2, 'ab')");
    let schema = row(&[field("id", json!("integer")), field("p", json!("binary"))]);
    amend(&project, 0, "metaData", json!({"schemaString": schema.to_string()}));
    assert_mentions(&project.fails("DELETE FROM t WHERE id = 1"), &["a partition column of bytes"]);
    assert_eq!(project.column("SELECT p FROM t"), json!(["YWI=", "YWI="]));
}

#[test]
fn another_engines_empty_partition_value_is_null() {
    let project = Project::new();
    project.run("CREATE TABLE t (id INT, p STRING) PARTITIONED BY (p); INSERT INTO t VALUES (1, ''); INSERT INTO t VALUES (2, '')");
    fs::rename(added_file(&project, 1), project.path("warehouse/default/t/part-00000-a.parquet")).unwrap();
    amend(&project, 1, "add", json!({"path": "part-00000-a.parquet"}));
    assert_eq!(project.column("SELECT p FROM t ORDER BY id"), json!([null, ""]));
    // Anything out of the ordinary leaves the log to the kernel.
    project.write("warehouse/default/t/_delta_log/notes.txt", "");
    assert_eq!(project.column("SELECT p FROM t ORDER BY id"), json!([null, ""]));
}

#[test]
fn int96_timestamps_of_any_year_are_read_and_rewritten() {
    let project = Project::new();
    project.run("CREATE TABLE t (at TIMESTAMP_LTZ); INSERT INTO t VALUES (NULL)");
    let (schema, mut bytes) = (parse_message_type("message m { required int96 at; }").unwrap(), Vec::new());
    let mut file = SerializedFileWriter::new(&mut bytes, schema.into(), Default::default()).unwrap();
    let mut group = file.next_row_group().unwrap();
    let mut column = group.next_column().unwrap().unwrap();
    let julian_days = [1_721_426, 5_373_484].map(|day| Int96::from(vec![0, 0, day]));
    column.typed::<Int96Type>().write_batch(&julian_days, None, None).unwrap();
    column.close().unwrap();
    group.close().unwrap();
    file.close().unwrap();
    amend(&project, 1, "add", json!({"size": bytes.len(), "stats": null}));
    fs::write(added_file(&project, 1), bytes).unwrap();
    let all = "SELECT * FROM t ORDER BY 1";
    assert_eq!(project.column(all), json!(["0001-01-01T00:00:00Z", "9999-12-31T00:00:00Z"]));
    project.run("DELETE FROM t WHERE at < TIMESTAMP '2000-01-01 00:00:00'");
    assert_eq!(project.column(all), json!(["9999-12-31T00:00:00Z"]));
}

#[test]
fn a_vacuum_spares_a_deletion_vector_with_an_absolute_path() {
    let project = Project::new();
    project.run(
        "CREATE TABLE t (id INT) WITH ('write.mode' = 'merge-on-read'); INSERT INTO t VALUES (1), (2); DELETE FROM t WHERE id = 1",
    );
    let path = project.path("warehouse/default/t").join(&project.table_files("", ".bin")[0]);
    fs::File::open(&path).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    let mut vector = action(&project, 2, "add")["deletionVector"].clone();
    (vector["storageType"], vector["pathOrInlineDv"]) = ("p".into(), format!("file:{}", path.display()).into());
    amend(&project, 2, "add", json!({"deletionVector": vector}));
    assert_mentions(&project.fails("VACUUM t"), &["absolute paths"]);
    assert!(path.exists());
}

#[test]
fn a_change_data_feed_reserves_its_columns() {
    let project = with_columns(&[]);
    amend(&project, 0, "metaData", json!({"configuration": {"delta.enableChangeDataFeed": "true"}}));
    assert_mentions(&project.fails("ALTER TABLE t ADD COLUMN _change_type STRING"), &["reserves the name"]);
    project.run("ALTER TABLE t ADD COLUMN change_type STRING");
}

#[test]
fn a_name_in_another_case_is_never_read_as_null() {
    let project = Project::new();
    project.run("CREATE TABLE t AS SELECT value AS id, named_struct('n', value, 'm', 0) AS r FROM range(2)");
    let last = project.table_files("_delta_log", ".json").len() as u64 - 1;
    let respell = |id, n| {
        let columns =
            [field(id, json!("long")), field("r", row(&[field(n, json!("long")), field("m", json!("long"))]))];
        (0..=last).for_each(|version| {
            amend(&project, version, "metaData", json!({"schemaString": row(&columns).to_string()}))
        });
    };
    respell("ID", "n");
    assert_eq!(project.rows("SELECT id, r.n FROM t WHERE id > 0"), json!([[1, 1]]));
    respell("id", "N");
    assert_mentions(&project.fails("SELECT r FROM t"), &["`n` of `r` in another case"]);
}
