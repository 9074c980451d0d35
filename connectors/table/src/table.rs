//! A table at one version, in any format.

use std::{
    collections::{BTreeMap, HashMap},
    path::PathBuf,
    sync::Arc,
};

use arrow::datatypes::Fields;
use freshet_api::{Error, Options, Result, options::Entry};
use freshet_storage::{Store, address::Address, s3::LEAST_PART, stored_file::FieldNames, write::Layout};
use object_store::ObjectMeta;
use parquet::basic::Compression;
use roaring::RoaringBitmap;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{
    DataFile, DeltaStyle, Format, Kind,
    delta::{
        actions::{self, Metadata},
        protocol::{self, Protocol},
        schema::columns_of,
        vectors::Vector,
    },
    leases::{Lease, Turn},
    policy,
};

/// What a table is, apart from its rows.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Definition {
    pub kind: Kind,
    pub columns: Fields,
    pub key: Vec<String>,
    /// Columns, or in Iceberg also their units of time, as in `day(ts)`.
    pub partition_by: Vec<String>,
    pub comment: Option<String>,
    pub options: BTreeMap<String, String>,
}

/// A definition as it is stored where a format cannot say all of it.
#[derive(Serialize, Deserialize)]
struct StoredDefinition {
    /// In Delta's notation.
    schema: String,
    key: Vec<String>,
    partition_by: Vec<String>,
    comment: Option<String>,
    options: BTreeMap<String, String>,
}

impl Definition {
    /// With a new id.
    pub(crate) fn to_metadata(&self) -> Result<Metadata> {
        let mut metadata = Metadata {
            id: uuid::Uuid::new_v4().to_string(),
            name: None,
            description: self.comment.clone(),
            format: json!({"provider": "parquet", "options": {}}),
            schema_string: String::new(),
            partition_columns: self.partition_by.clone(),
            created_time: Some(actions::now_millis()),
            configuration: policy::first_properties(&self.key),
        };
        metadata.set_columns(&self.columns, &Vec::new())?;
        metadata.set_options(&self.options).map(|()| metadata)
    }

    pub fn parsed_options(&self) -> Options {
        self.options.iter().map(|(key, value)| Entry::new(key, value, "".as_ref())).collect()
    }

    pub fn to_json(&self) -> Result<serde_json::Value> {
        let Self { key, partition_by, comment, options, .. } = self.clone();
        let stored =
            StoredDefinition { schema: self.to_metadata()?.schema_string, key, partition_by, comment, options };
        serde_json::to_value(stored).map_err(Error::internal)
    }

    pub fn from_json(kind: Kind, json: &serde_json::Value) -> Result<Self> {
        let StoredDefinition { schema, key, partition_by, comment, options } = StoredDefinition::deserialize(json)
            .map_err(|cause| Error::new(format!("its definition is damaged: {cause}")))?;
        Ok(Self { kind, columns: columns_of(&schema)?, key, partition_by, comment, options })
    }
}

/// Where a table is.
#[derive(Clone)]
pub struct Location {
    pub store: Store,
    /// By which another process opens `store`.
    pub address: Address,
    /// A folder on this machine, for the key index and for the leases of those who read the table.
    pub folder: PathBuf,
    /// Whether the table's own files are elsewhere.
    pub is_remote: bool,
    /// For messages.
    pub name: String,
    pub recent: Option<Arc<crate::Recent>>,
}

#[derive(Clone)]
pub struct Table {
    pub(crate) location: Location,
    pub(crate) kind: Kind,
    /// Stands in for the Delta log, whose `metadata` then just holds the definition.
    pub(crate) format: Option<Box<dyn Format>>,
    pub(crate) field_names: Option<FieldNames>,
    pub(crate) version: u64,
    /// No later version has replaced any row.
    pub(crate) last_replacement: u64,
    /// No later version has added or removed any row.
    pub(crate) last_change: u64,
    /// The log entry of `version` as the store lists it, by which a dropped or replaced table shows.
    pub(crate) entry: Option<ObjectMeta>,
    pub(crate) metadata: Metadata,
    pub(crate) protocol: Protocol,
    pub(crate) columns: Fields,
    /// The latest `txn` of each application that has been asked about.
    pub(crate) txns: HashMap<String, Option<i64>>,
    pub(crate) knows_all_txns: bool,
    /// Listed when they are first needed.
    pub(crate) files: Option<BTreeMap<String, DataFile>>,
    /// The deletion vectors that have been read, by the path of their data file.
    pub(crate) vectors: HashMap<String, (Vector, Arc<RoaringBitmap>)>,
    pub(crate) lease: Option<Arc<Lease>>,
    pub(crate) turn: Option<Arc<Turn>>,
}

impl Table {
    pub(crate) fn at(location: &Location, version: u64, metadata: Metadata, protocol: Protocol) -> Result<Self> {
        let columns = metadata.columns().map_err(|error| error.context(format_args!("table `{}`", location.name)))?;
        Ok(Self {
            location: location.clone(),
            kind: Kind::Delta,
            format: None,
            field_names: None,
            version,
            last_replacement: version,
            last_change: version,
            entry: None,
            metadata,
            protocol,
            columns,
            txns: HashMap::new(),
            knows_all_txns: false,
            files: None,
            vectors: HashMap::new(),
            lease: None,
            turn: None,
        })
    }

    pub fn name(&self) -> &str {
        &self.location.name
    }

    pub fn version(&self) -> u64 {
        self.version
    }

    pub fn id(&self) -> &str {
        &self.metadata.id
    }

    pub fn store(&self) -> &Store {
        &self.location.store
    }

    pub fn address(&self) -> &Address {
        &self.location.address
    }

    /// In a format whose files know their fields by id.
    pub fn field_names(&self) -> Option<&FieldNames> {
        self.field_names.as_ref()
    }

    pub fn folder(&self) -> &std::path::Path {
        &self.location.folder
    }

    pub fn columns(&self) -> &Fields {
        &self.columns
    }

    pub fn definition(&self) -> Definition {
        Definition {
            kind: self.kind,
            columns: self.columns.clone(),
            partition_by: self.metadata.partition_columns.clone(),
            comment: self.metadata.description.clone(),
            key: self.metadata.key(),
            options: self.metadata.options(),
        }
    }

    pub fn kind(&self) -> Kind {
        self.kind
    }

    pub fn is_remote(&self) -> bool {
        self.location.is_remote
    }

    /// The partition columns whose values are in the log, and not in the files.
    pub fn columns_in_log(&self) -> &[String] {
        if self.format.is_none() { &self.metadata.partition_columns } else { &[] }
    }

    /// Whether a file with these values is partitioned as the table is now.
    pub fn is_partition(&self, values: &BTreeMap<String, Option<String>>) -> bool {
        let partition_by = &self.metadata.partition_columns;
        values.len() == partition_by.len() && partition_by.iter().all(|name| values.contains_key(name))
    }

    /// For pipelines' progress.
    pub(crate) fn side_store(&self) -> Store {
        self.format.as_ref().map_or_else(|| Arc::clone(self.store()), |format| format.side_store())
    }

    pub fn layout(&self, compression: Compression) -> Layout {
        let style = match &self.format {
            Some(format) => format.style(),
            None => Arc::new(DeltaStyle(self.metadata.partition_columns.clone())),
        };
        let least_part = if self.is_remote() { LEAST_PART } else { 0 };
        Layout { least_part, ..Layout::new(Arc::clone(self.store()), style, compression) }
    }

    pub(crate) fn about(&self, error: Error) -> Error {
        error.context(format_args!("table `{}`", self.name()))
    }

    pub fn check_writable(&self) -> Result<()> {
        if let Some(format) = &self.format {
            return format.check_writable().map_err(|error| self.about(error));
        }
        self.metadata
            .check_format()
            .and_then(|()| self.protocol.check_writable(&self.metadata, &self.columns))
            .map_err(|error| self.about(error))
    }

    /// Other engines' tables may promise their readers that rows never change, or that each change is recorded.
    pub fn check_replaceable(&self) -> Result<()> {
        let is_set = |key: &&str| self.metadata.flag(key) == Some(true);
        match ["delta.appendOnly", policy::CHANGE_FEED_PROPERTY].into_iter().find(is_set) {
            Some(key) => Err(self.about(protocol::unsupported(&format!("'{key}'"), "replace rows of"))),
            None => self.check_writable(),
        }
    }

    /// The version that an application last committed.
    pub async fn txn(&mut self, app_id: &str) -> Result<Option<i64>> {
        if let Some(format) = &self.format {
            return format.txn(app_id);
        }
        if let Some(version) = self.txns.get(app_id).copied().or(self.knows_all_txns.then_some(None)) {
            return Ok(version);
        }
        let version = self.read_txn(app_id).await?;
        self.txns.insert(app_id.into(), version);
        Ok(version)
    }

    /// The table's data files, oldest first.
    pub async fn files(&mut self) -> Result<Vec<DataFile>> {
        let mut files: Vec<_> = self.files_by_path().await?.values().cloned().collect();
        files.sort_by_key(|file| file.modification_time);
        Ok(files)
    }

    pub(crate) async fn files_by_path(&mut self) -> Result<&BTreeMap<String, DataFile>> {
        if self.files.is_none() {
            self.files = self.files_of_format().await?;
        }
        if self.format.is_none() {
            self.load_files().await?;
        }
        Ok(self.files.get_or_insert_default())
    }

    /// Takes in the commits that others have made.
    pub async fn catch_up(&mut self) -> Result<()> {
        match self.format.clone() {
            Some(format) => self.catch_up_with(format).await,
            None => self.follow_log().await,
        }
    }

    pub(crate) fn dropped(&self) -> Error {
        Error::new(format!("the table `{}` was dropped meanwhile", self.name()))
            .hint("run the statement again to start anew")
    }
}
