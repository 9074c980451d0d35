//! Manifests, which list files, and manifest lists, which list a snapshot's manifests.

use arrow::datatypes::Fields;
use freshet_api::{Error, Result};
use freshet_storage::{
    avro::{self, Record, Schema, Value},
    fetch,
};
use serde_json::json;

use crate::{
    Home,
    metadata::Metadata,
    partitioning::{Spec, normalized},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Content {
    Data = 0,
    PositionDeletes = 1,
    EqualityDeletes = 2,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Status {
    Existing = 0,
    Added = 1,
    Deleted = 2,
}

/// A file, as a manifest has it.
#[derive(Clone)]
pub struct Entry {
    pub status: Status,
    pub snapshot_id: i64,
    pub sequence: i64,
    pub file_sequence: Option<i64>,
    pub content: Content,
    pub spec_id: i32,
    pub partition: Vec<Value>,
    /// In full.
    pub path: String,
    pub rows: i64,
    pub size: i64,
    /// Its other fields, such as statistics.
    pub rest: Record,
}

/// A manifest, as a list has it.
#[derive(Clone)]
pub struct Manifest {
    pub path: String,
    pub record: Record,
}

impl Manifest {
    fn number(&self, name: &str) -> i64 {
        self.record.number(name).unwrap_or_default()
    }

    pub fn spec_id(&self) -> i32 {
        self.number("partition_spec_id") as i32
    }

    pub fn has_deletes(&self) -> bool {
        self.number("content") != 0
    }

    pub fn live_files(&self) -> i64 {
        self.number("added_files_count") + self.number("existing_files_count")
    }

    pub fn live_rows(&self) -> i64 {
        self.number("added_rows_count") + self.number("existing_rows_count")
    }
}

fn required(name: &str, id: i32, kind: impl Into<serde_json::Value>) -> serde_json::Value {
    json!({"name": name, "type": kind.into(), "field-id": id})
}

fn optional(name: &str, id: i32, kind: impl Into<serde_json::Value>) -> serde_json::Value {
    json!({"name": name, "type": ["null", kind.into()], "default": null, "field-id": id})
}

fn record(name: &str, fields: &[serde_json::Value]) -> serde_json::Value {
    json!({"type": "record", "name": name, "fields": fields})
}

fn list(id: i32, items: impl Into<serde_json::Value>) -> serde_json::Value {
    json!({"type": "array", "items": items.into(), "element-id": id})
}

fn by_id(name: &str, id: i32, key: i32, kind: &str) -> serde_json::Value {
    let pair =
        record(&format!("k{key}_v{}", key + 1), &[required("key", key, "int"), required("value", key + 1, kind)]);
    optional(name, id, json!({"type": "array", "items": pair, "logicalType": "map"}))
}

fn entry_schema(spec: &Spec, columns: &Fields) -> Result<Schema> {
    let file = [
        required("content", 134, "int"),
        required("file_path", 100, "string"),
        required("file_format", 101, "string"),
        required("partition", 102, spec.avro_type(columns)),
        required("record_count", 103, "long"),
        required("file_size_in_bytes", 104, "long"),
        by_id("column_sizes", 108, 117, "long"),
        by_id("value_counts", 109, 119, "long"),
        by_id("null_value_counts", 110, 121, "long"),
        by_id("nan_value_counts", 137, 138, "long"),
        by_id("lower_bounds", 125, 126, "bytes"),
        by_id("upper_bounds", 128, 129, "bytes"),
        optional("key_metadata", 131, "bytes"),
        optional("split_offsets", 132, list(133, "long")),
        optional("equality_ids", 135, list(136, "int")),
        optional("sort_order_id", 140, "int"),
        optional("referenced_data_file", 143, "string"),
    ];
    let entry = [
        required("status", 0, "int"),
        optional("snapshot_id", 1, "long"),
        optional("sequence_number", 3, "long"),
        optional("file_sequence_number", 4, "long"),
        required("data_file", 2, record("r2", &file)),
    ];
    Schema::new(&record("manifest_entry", &entry))
}

fn list_schema() -> Result<Schema> {
    let summary = [
        required("contains_null", 509, "boolean"),
        optional("contains_nan", 518, "boolean"),
        optional("lower_bound", 510, "bytes"),
        optional("upper_bound", 511, "bytes"),
    ];
    let fields = [
        required("manifest_path", 500, "string"),
        required("manifest_length", 501, "long"),
        required("partition_spec_id", 502, "int"),
        required("content", 517, "int"),
        required("sequence_number", 515, "long"),
        required("min_sequence_number", 516, "long"),
        required("added_snapshot_id", 503, "long"),
        required("added_files_count", 504, "int"),
        required("existing_files_count", 505, "int"),
        required("deleted_files_count", 506, "int"),
        required("added_rows_count", 512, "long"),
        required("existing_rows_count", 513, "long"),
        required("deleted_rows_count", 514, "long"),
        optional("partitions", 507, list(508, record("r508", &summary))),
        optional("key_metadata", 519, "bytes"),
    ];
    Schema::new(&record("manifest_file", &fields))
}

/// The range of one partition field's values. `None` for a type whose bounds we do not write.
fn summary<'a>(values: impl Iterator<Item = &'a Value> + Clone) -> Option<Value> {
    let ordered = |value: &Value| match value {
        Value::Int(number) | Value::Date(number) => Some((i64::from(*number), number.to_le_bytes().to_vec())),
        Value::Long(number) | Value::TimestampMicros(number) => Some((*number, number.to_le_bytes().to_vec())),
        Value::String(text) => Some((0, text.clone().into_bytes())),
        _ => None,
    };
    let present: Vec<_> = values.clone().filter(|value| **value != Value::Null).map(ordered).collect::<Option<_>>()?;
    let bound = |found: Option<&(i64, Vec<u8>)>| found.map_or(Value::Null, |(_, bytes)| Value::Bytes(bytes.clone()));
    let summary = Record::default().with("contains_null", values.count() > present.len()).with("contains_nan", false);
    Some(
        summary
            .with("lower_bound", bound(present.iter().min()))
            .with("upper_bound", bound(present.iter().max()))
            .into(),
    )
}

/// The snapshot that is being made.
pub struct Making<'a> {
    pub metadata: &'a Metadata,
    pub id: i64,
    pub sequence: i64,
    pub schema: &'a serde_json::Value,
    /// With the dropped ones that a spec needs.
    pub columns: &'a Fields,
}

impl Making<'_> {
    /// A manifest at `path` of entries that share their spec, and are all data or all deletes.
    pub fn manifest(
        &self,
        path: &str,
        spec_id: i32,
        has_deletes: bool,
        entries: &[Entry],
    ) -> Result<(Manifest, Vec<u8>)> {
        let spec = self.metadata.spec_with_id(spec_id)?;
        let (schema, data_types) = (entry_schema(spec, self.columns)?, spec.data_types(self.columns));
        let current = |entry: &Entry| -> Vec<_> {
            entry.partition.iter().cloned().zip(&data_types).map(|(value, own)| normalized(value, own)).collect()
        };
        let partitions: Vec<_> = entries.iter().map(current).collect();
        let encode = |(entry, partition): (&Entry, &Vec<Value>)| {
            let file = (entry.rest.clone().with("content", entry.content as i32).with("file_path", &*entry.path))
                .with("partition", Value::Record(spec.avro_names().zip(partition.iter().cloned()).collect()))
                .with("record_count", entry.rows)
                .with("file_size_in_bytes", entry.size);
            let record = Record::default().with("status", entry.status as i32).with("snapshot_id", entry.snapshot_id);
            let record = record.with("sequence_number", entry.sequence).with("data_file", file);
            schema
                .datum(record.with("file_sequence_number", entry.file_sequence.map_or(Value::Null, Value::Long)).into())
        };
        let about = [
            ("schema", self.schema.to_string()),
            ("schema-id", self.schema["schema-id"].to_string()),
            ("partition-spec", json!(spec.fields).to_string()),
            ("partition-spec-id", spec_id.to_string()),
            ("format-version", "2".into()),
            ("content", if has_deletes { "deletes" } else { "data" }.into()),
        ];
        let bytes = schema.file(&about, &entries.iter().zip(&partitions).map(encode).collect::<Result<Vec<_>>>()?);

        let live = entries.iter().filter(|entry| entry.status != Status::Deleted);
        let summaries =
            (0..spec.fields.len()).map(|index| summary(partitions.iter().filter_map(move |own| own.get(index))));
        let mut record = (Record::default().with("manifest_path", path).with("manifest_length", bytes.len() as i64))
            .with("partition_spec_id", spec_id)
            .with("content", i32::from(has_deletes))
            .with("sequence_number", self.sequence)
            .with("min_sequence_number", live.map(|entry| entry.sequence).min().unwrap_or(self.sequence))
            .with("added_snapshot_id", self.id)
            .with("partitions", summaries.collect::<Option<_>>().map_or(Value::Null, Value::Array));
        for (name, status) in [("added", Status::Added), ("existing", Status::Existing), ("deleted", Status::Deleted)] {
            let rows = entries.iter().filter(|entry| entry.status == status).map(|entry| entry.rows);
            record = record.with(&format!("{name}_files_count"), rows.clone().count() as i32);
            record = record.with(&format!("{name}_rows_count"), rows.sum::<i64>());
        }
        Ok((Manifest { path: path.into(), record }, bytes))
    }

    pub fn list(&self, manifests: &[Manifest]) -> Result<Vec<u8>> {
        let (schema, parent) = (list_schema()?, self.metadata.current().map(|parent| parent.snapshot_id));
        let records = manifests.iter().map(|manifest| schema.datum(manifest.record.clone().into()));
        let about = [
            ("snapshot-id", self.id.to_string()),
            ("parent-snapshot-id", json!(parent).to_string()),
            ("sequence-number", self.sequence.to_string()),
            ("format-version", "2".into()),
        ];
        Ok(schema.file(&about, &records.collect::<Result<Vec<_>>>()?))
    }
}

impl Metadata {
    pub fn spec_with_id(&self, id: i32) -> Result<&Spec> {
        let spec = self.stored.partition_specs.iter().find(|spec| spec.spec_id == id);
        spec.ok_or_else(|| Error::new(format!("a manifest has the partition spec {id}, which its table lacks")))
    }
}

fn lacking(path: &str) -> Error {
    Error::new(format!("the file `{path}` lacks a field that Iceberg requires")).hint("restore it from a backup")
}

impl Home {
    async fn records(&self, path: &str) -> Result<Vec<Record>> {
        let missing = || self.about(Error::missing_file(format!("its file `{path}` is missing")));
        avro::records(path, &fetch(&self.store, &self.relative(path)?).await?.ok_or_else(missing)?)
    }

    pub(crate) async fn read_list(&self, path: &str) -> Result<Vec<Manifest>> {
        let manifest = |mut record: Record| {
            // Older writers have other names for these, and format version 1 has none of the rest.
            for kind in ["added", "existing", "deleted"] {
                let count = record
                    .number(&format!("{kind}_files_count"))
                    .or(record.number(&format!("{kind}_data_files_count")));
                record.0.insert(format!("{kind}_files_count"), count.ok_or_else(|| lacking(path))?.into());
            }
            for name in ["content", "sequence_number", "min_sequence_number"] {
                record.0.entry(name.into()).or_insert(0.into());
            }
            Ok(Manifest { path: record.text("manifest_path").ok_or_else(|| lacking(path))?.into(), record })
        };
        self.records(path).await?.into_iter().map(manifest).collect()
    }

    /// The files that are part of a snapshot with this manifest.
    pub(crate) async fn read_manifest(&self, manifest: &Manifest) -> Result<Vec<Entry>> {
        let entry = |mut record: Record| {
            let mut rest = Record::of(record.0.remove("data_file")?);
            let Value::Record(partition) = rest.0.remove("partition")? else { return None };
            // Every entry from format version 1 has the sequence numbers 0.
            let is_added = record.number("status") == Some(Status::Added as i64);
            let inherited = Some(manifest.number("sequence_number")).filter(|sequence| is_added || *sequence == 0);
            Some(Entry {
                status: Status::Existing,
                snapshot_id: record.number("snapshot_id").unwrap_or(manifest.number("added_snapshot_id")),
                sequence: record.number("sequence_number").or(inherited).unwrap_or_default(),
                file_sequence: record.number("file_sequence_number").or(inherited),
                content: *[Content::Data, Content::PositionDeletes, Content::EqualityDeletes]
                    .get(rest.number("content").unwrap_or(0) as usize)?,
                spec_id: manifest.spec_id(),
                partition: partition.into_iter().map(|(_, value)| value).collect(),
                path: rest.text("file_path")?.into(),
                rows: rest.number("record_count")?,
                size: rest.number("file_size_in_bytes")?,
                rest,
            })
        };
        let live = self
            .records(&manifest.path)
            .await?
            .into_iter()
            .filter(|record| record.number("status") != Some(Status::Deleted as i64));
        live.map(|record| entry(record).ok_or_else(|| lacking(&manifest.path))).collect()
    }
}
