//! `hoodie.properties`, which is written once.

use std::collections::HashMap;

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD as BASE64};
use freshet_api::{Error, Result};
use freshet_storage::{Store, fetch, store_error};
use freshet_table::Definition;
use object_store::PutMode;

use crate::{KIND, PROPERTIES, Settings, schema};

const TABLE_VERSION: &str = "6";
/// That of all that we add to Hudi's own files.
pub const FORMAT: u32 = 1;

pub struct Properties {
    pub id: String,
    pub merges_on_read: bool,
    /// Until a commit changes it.
    pub definition: Definition,
    /// What another engine has turned on, and our commits would leave stale.
    pub obstacle: Option<String>,
}

pub fn check_format(what: &str, found: u32) -> Result<()> {
    if found > FORMAT { Err(Error::newer_format(what, found, FORMAT)) } else { Ok(()) }
}

/// Java's properties are Latin-1, and Hudi makes Avro names of this one.
fn plain_name(name: &str) -> String {
    name.chars().map(|c| if c.is_ascii_alphanumeric() { c } else { '_' }).collect()
}

impl Properties {
    /// Returns `false` if the table exists.
    pub async fn create(store: &Store, name: &str, definition: &Definition) -> Result<bool> {
        let (name, Definition { key, partition_by, columns, .. }) = (plain_name(name), definition);
        let generator = match (key.len(), partition_by.len()) {
            (_, 0) => "Nonpartitioned",
            (0 | 1, 1) => "Simple",
            _ => "Complex",
        };
        let table_type = if Settings::of(definition)?.merges_on_read { "MERGE_ON_READ" } else { "COPY_ON_WRITE" };
        let entries = [
            ("hoodie.table.name", name.clone()),
            ("hoodie.table.type", table_type.into()),
            ("hoodie.table.version", TABLE_VERSION.into()),
            ("hoodie.timeline.layout.version", "1".into()),
            ("hoodie.table.timeline.timezone", "UTC".into()),
            ("hoodie.table.checksum", crc32fast::hash(format!(".{name}").as_bytes()).to_string()),
            ("hoodie.table.base.file.format", "PARQUET".into()),
            ("hoodie.table.recordkey.fields", key.join(",")),
            ("hoodie.table.partition.fields", partition_by.join(",")),
            ("hoodie.table.keygenerator.class", format!("org.apache.hudi.keygen.{generator}KeyGenerator")),
            ("hoodie.datasource.write.hive_style_partitioning", "true".into()),
            ("hoodie.datasource.write.partitionpath.urlencode", "true".into()),
            ("hoodie.datasource.write.drop.partition.columns", "false".into()),
            ("hoodie.populate.meta.fields", "true".into()),
            ("hoodie.archivelog.folder", "archived".into()),
            // With this and no precombine field, the later commit wins.
            ("hoodie.compaction.payload.class", "org.apache.hudi.common.model.OverwriteWithLatestAvroPayload".into()),
            ("hoodie.table.create.schema", schema::of_table(columns)?.replace(':', "\\:")),
            ("freshet.format", FORMAT.to_string()),
            ("freshet.id", uuid::Uuid::new_v4().to_string()),
            ("freshet.definition", BASE64.encode(definition.to_json()?.to_string())),
        ];
        let lines =
            entries.iter().filter(|(_, value)| !value.is_empty()).map(|(key, value)| format!("{key}={value}\n"));
        match store.put_opts(&PROPERTIES.into(), lines.collect::<String>().into(), PutMode::Create.into()).await {
            Ok(_) => Ok(true),
            Err(object_store::Error::AlreadyExists { .. }) => Ok(false),
            Err(cause) => Err(store_error("create a Hudi table", &cause)),
        }
    }

    pub async fn read(store: &Store) -> Result<Option<Self>> {
        let Some(bytes) = fetch(store, PROPERTIES).await? else { return Ok(None) };
        let text = String::from_utf8_lossy(&bytes);
        let entries: HashMap<_, _> = text
            .lines()
            .filter_map(|line| line.split_once('='))
            .map(|(key, value)| (key.trim(), value.trim()))
            .collect();
        let entry = |key: &str| entries.get(key).copied().filter(|value| !value.is_empty());
        let cure = "use the engine that wrote it, and give Freshet's table another name";
        let version = entry("hoodie.table.version").unwrap_or("0");
        if version != TABLE_VERSION {
            let message = format!("it has Hudi table version {version}, and only version {TABLE_VERSION} is supported");
            return Err(Error::new(message).hint(cure));
        }
        let Some(id) = entry("freshet.id") else {
            return Err(Error::new("a Hudi table that another engine has created is not supported").hint(cure));
        };
        check_format("it", entry("freshet.format").and_then(|format| format.parse().ok()).unwrap_or(u32::MAX))?;
        let definition =
            entry("freshet.definition").and_then(|text| serde_json::from_slice(&BASE64.decode(text).ok()?).ok());
        let features = [
            ("hoodie.table.metadata.partitions", "a metadata table"),
            ("hoodie.table.metadata.partitions.inflight", "a metadata table"),
            ("hoodie.table.precombine.field", "a precombine field"),
            ("hoodie.table.cdc.enabled", "change data capture"),
        ];
        let feature = features.iter().find(|(key, _)| entry(key).is_some_and(|value| value != "false"));
        Ok(Some(Self {
            id: id.into(),
            merges_on_read: entry("hoodie.table.type") == Some("MERGE_ON_READ"),
            definition: Definition::from_json(KIND, &definition.unwrap_or_default())?,
            obstacle: feature.map(|(key, what)| format!("{what} ('{key}')")),
        }))
    }
}
