//! A table's metadata, as its catalog gives it.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use arrow::datatypes::{DataType, Fields};
use freshet_api::{Error, Result};
use freshet_storage::stored_file::{FieldNames, FieldsById};
use freshet_table::{Definition, Head, Kind};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{partitioning::Spec, schema};

/// The version of our properties, which also marks a table that Freshet created.
const FORMAT_PROPERTY: &str = "freshet.formatVersion";
const FORMAT: u32 = 1;
const KEY: &str = "freshet.primaryKey";
/// The bits of each field that is narrower than Iceberg's `int`, by its path.
const NARROW: &str = "freshet.smallIntegers";
const OPTION: &str = "freshet.option.";
/// What the id of each application starts with.
const APPLICATION: &str = "freshet:";
const COMMENT: &str = "comment";

pub const FIRST_PROPERTIES: [(&str, &str); 4] = [
    ("format-version", "2"),
    (FORMAT_PROPERTY, "1"),
    ("write.metadata.delete-after-commit.enabled", "true"),
    ("write.metadata.previous-versions-max", "20"),
];

#[derive(Clone, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Snapshot {
    pub snapshot_id: i64,
    pub parent_snapshot_id: Option<i64>,
    #[serde(default)]
    pub sequence_number: u64,
    pub timestamp_ms: i64,
    pub manifest_list: String,
    #[serde(default)]
    pub summary: BTreeMap<String, String>,
}

impl Snapshot {
    pub fn is_ours(&self) -> bool {
        self.summary.get("engine-name").is_some_and(|name| name == "freshet")
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Stored {
    pub table_uuid: String,
    pub location: String,
    pub last_sequence_number: u64,
    pub last_column_id: i32,
    pub last_updated_ms: i64,
    pub current_schema_id: i64,
    pub schemas: Vec<Value>,
    pub default_spec_id: i32,
    pub partition_specs: Vec<Spec>,
    #[serde(default)]
    pub properties: BTreeMap<String, String>,
    pub current_snapshot_id: Option<i64>,
    #[serde(default)]
    pub snapshots: Vec<Snapshot>,
    #[serde(default)]
    pub refs: BTreeMap<String, Value>,
}

pub struct Metadata {
    pub stored: Stored,
    pub schema: Value,
    /// With their ids.
    pub columns: Fields,
    pub spec: Spec,
    pub definition: Definition,
    names: FieldNames,
}

/// What Iceberg has no other place for.
pub fn properties(definition: &Definition) -> BTreeMap<String, String> {
    let mut narrow = BTreeMap::new();
    schema::walk(&definition.columns, "", &mut |path, field| match field.data_type() {
        DataType::Int8 => drop(narrow.insert(path.to_owned(), 8)),
        DataType::Int16 => drop(narrow.insert(path.to_owned(), 16)),
        _ => {}
    });
    let own = [
        (KEY, (!definition.key.is_empty()).then(|| json!(definition.key).to_string())),
        (NARROW, (!narrow.is_empty()).then(|| json!(narrow).to_string())),
        (COMMENT, definition.comment.clone()),
    ];
    let options = definition.options.iter().map(|(key, value)| (format!("{OPTION}{key}"), value.clone()));
    own.into_iter().filter_map(|(key, value)| Some((key.into(), value?))).chain(options).collect()
}

impl Metadata {
    /// From the reply to loading, creating or committing.
    pub fn of(reply: &Value) -> Result<Self> {
        if let Some(version) = reply["metadata"]["format-version"].as_u64().filter(|version| *version != 2) {
            let cure = if version < 2 { "set its property 'format-version' to 2" } else { "use a new table" };
            return Err(Error::new(format!(
                "it has Iceberg format version {version}, and only version 2 is supported"
            ))
            .hint(cure));
        }
        let damaged =
            |why: &dyn std::fmt::Display| Error::new(format!("the catalog's metadata for it cannot be read: {why}"));
        let stored = Stored::deserialize(&reply["metadata"]).map_err(|cause| damaged(&cause))?;
        uuid::Uuid::try_parse(&stored.table_uuid).map_err(|cause| damaged(&cause))?;
        let schema = stored.schemas.iter().find(|schema| schema["schema-id"] == stored.current_schema_id);
        let spec = stored.partition_specs.iter().find(|spec| spec.spec_id == stored.default_spec_id);
        let (schema, spec) =
            schema.cloned().zip(spec.cloned()).ok_or_else(|| damaged(&"it has no schema or no partition spec"))?;
        let (columns, mut names) = (schema::from_json(&schema)?, HashMap::new());
        schema::walk(&columns, "", &mut |_, field| drop(names.insert(schema::id_of(field), field.name().clone())));

        let property = |key: &str| stored.properties.get(key).map_or("", String::as_str);
        let identifiers = schema["identifier-field-ids"].as_array().into_iter().flatten();
        let column =
            |id: &Value| columns.iter().find(|column| *id == schema::id_of(column)).map(|column| column.name().clone());
        let key = identifiers.map(column).collect::<Option<Vec<_>>>().unwrap_or_default();
        // Ours has the order and the columns that may be NULL, under their first names.
        let own_key = serde_json::from_str::<Vec<String>>(property(KEY)).ok();
        let first = stored.schemas.iter().min_by_key(|schema| schema["schema-id"].as_i64());
        let present_name = |name: String| {
            let mut fields = first.and_then(|first| first["fields"].as_array()).into_iter().flatten();
            fields.find(|field| field["name"] == *name).and_then(|field| column(&field["id"])).unwrap_or(name)
        };
        let own_key = own_key.map(|own| own.into_iter().map(present_name).collect::<Vec<_>>());
        let own_key = own_key.filter(|own| key.is_empty() || freshet_api::types::same_names(own, &key));
        let option = |(key, value): (&String, &String)| Some((key.strip_prefix(OPTION)?.to_owned(), value.clone()));
        let definition = Definition {
            kind: Kind::Iceberg,
            columns: schema::plain(&columns, &serde_json::from_str(property(NARROW)).unwrap_or_default()),
            key: own_key.unwrap_or(key),
            partition_by: spec.names(&columns),
            comment: stored.properties.get(COMMENT).cloned(),
            options: stored.properties.iter().filter_map(option).collect(),
        };
        let is_in =
            |spec: &Spec, id: i32| spec.fields.iter().any(|own| own.source_id == id && own.transform == "identity");
        let ids = columns.iter().map(|column| schema::id_of(column));
        let partition_ids = ids.filter(|id| stored.partition_specs.iter().all(|spec| is_in(spec, *id))).collect();
        Ok(Self { stored, schema, columns, spec, definition, names: Arc::new(FieldsById { names, partition_ids }) })
    }

    /// `columns`, and the dropped fields that earlier specs partition by, which give their values a type.
    pub fn with_dropped_sources(&self, columns: &Fields) -> Fields {
        let sources = self.stored.partition_specs.iter().flat_map(|spec| &spec.fields).map(|field| field.source_id);
        let (mut dropped, mut all) = (sources.collect::<HashSet<_>>(), columns.to_vec());
        schema::walk(columns, "", &mut |_, field| _ = dropped.remove(&schema::id_of(field)));
        for earlier in self.stored.schemas.iter().rev() {
            if dropped.is_empty() {
                break;
            }
            schema::walk(&schema::from_json(earlier).unwrap_or_default(), "", &mut |_, field| {
                all.extend(dropped.remove(&schema::id_of(field)).then(|| Arc::clone(field)));
            });
        }
        all.into()
    }

    pub fn own_folder(&self) -> String {
        format!("_freshet/{}", self.stored.table_uuid)
    }

    /// A path of the table's store as the metadata names it.
    pub fn absolute(&self, path: &str) -> String {
        format!("{}/{path}", self.stored.location.trim_end_matches('/'))
    }

    pub fn snapshot(&self, id: Option<i64>) -> Option<&Snapshot> {
        self.stored.snapshots.iter().rfind(|snapshot| Some(snapshot.snapshot_id) == id)
    }

    /// A snapshot, and its ancestors as far as they are kept.
    pub fn ancestry(&self, id: Option<i64>) -> impl Iterator<Item = &Snapshot> {
        let all = std::iter::successors(self.snapshot(id), |own| self.snapshot(own.parent_snapshot_id));
        all.take(self.stored.snapshots.len())
    }

    pub fn history(&self) -> impl Iterator<Item = &Snapshot> {
        self.ancestry(self.stored.current_snapshot_id)
    }

    pub fn current(&self) -> Option<&Snapshot> {
        self.history().next()
    }

    /// The latest snapshot of main that Freshet has made.
    pub fn last_own(&self) -> Option<&Snapshot> {
        self.history().find(|snapshot| snapshot.is_ours())
    }

    /// The number that each application last committed. Each of our snapshots has them all, so they follow a rollback.
    /// Properties have them too, for when another engine has expired those snapshots.
    pub fn txns(&self) -> BTreeMap<String, String> {
        let is_whole = self.history().last().is_none_or(|oldest| oldest.sequence_number <= 1);
        let holder = self.last_own().map(|own| &own.summary).or((!is_whole).then_some(&self.stored.properties));
        holder
            .into_iter()
            .flatten()
            .filter(|(key, _)| key.starts_with(APPLICATION))
            .map(|(key, number)| (key.clone(), number.clone()))
            .collect()
    }

    pub fn txn(&self, app_id: &str) -> Result<Option<i64>> {
        match (self.txns().get(app_id), self.stored.properties.get(app_id)) {
            (Some(number), Some(latest)) if number != latest => Err(Error::new(
                "it was rolled back to before its pipeline's last commit, and earlier positions are not kept",
            )
            .hint("make the later snapshot current again, or TRUNCATE it and give the pipeline a new 'pipeline.name'")),
            (number, _) => Ok(number.and_then(|number| number.parse().ok())),
        }
    }

    pub fn head(&self) -> Head {
        let is_append = |snapshot: &&Snapshot| snapshot.summary.get("operation").is_some_and(|own| own == "append");
        let last_replacement = match self.history().find(|snapshot| !is_append(snapshot)) {
            Some(snapshot) => snapshot.sequence_number,
            None => self.history().last().map_or(0, |oldest| oldest.sequence_number.saturating_sub(1)),
        };
        Head {
            id: self.stored.table_uuid.clone(),
            version: self.current().map_or(0, |snapshot| snapshot.sequence_number),
            last_replacement,
            definition: self.definition.clone(),
            is_ours: self.stored.properties.contains_key(FORMAT_PROPERTY),
            field_names: Some(Arc::clone(&self.names)),
        }
    }

    pub fn check_writable(&self) -> Result<()> {
        let properties = &self.stored.properties;
        if let Some(version) =
            properties.get(FORMAT_PROPERTY).map(|own| own.parse().unwrap_or(u32::MAX)).filter(|own| *own > FORMAT)
        {
            return Err(Error::newer_format("it", version, FORMAT));
        }
        if properties.contains_key("encryption.key-id") {
            return Err(Error::new("writing to an encrypted table is not supported").hint("write to a new table"));
        }
        self.spec.check_writable(&self.columns)
    }
}
