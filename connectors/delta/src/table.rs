//! A table's latest state, kept up by following the tail of its log.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use arrow::datatypes::Fields;
use deltalake_core::{
    DeltaTableError,
    kernel::{EagerSnapshot, Snapshot},
    logstore::{LogStoreRef, StorageConfig, default_logstore},
};
use freshet_api::{Error, Result};
use freshet_storage::{Store, store_error, write::Layout};
use futures::TryStreamExt;
use object_store::{ObjectMeta, ObjectStoreExt, PutMode, path::Path};
use parquet::basic::Compression;
use serde_json::{Value, json};

use crate::{
    actions::{self, DataFile, Line, Metadata},
    protocol::{self, Protocol},
    stats,
};

/// Our options are kept among the table's properties, under this prefix.
const OPTION_PREFIX: &str = "freshet.option.";

/// What a table is, apart from its rows.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Definition {
    pub columns: Fields,
    pub partition_by: Vec<String>,
    pub comment: Option<String>,
    pub options: BTreeMap<String, String>,
}

pub struct Table {
    pub(crate) store: Store,
    name: String,
    pub(crate) version: u64,
    /// No later version has replaced any row.
    pub(crate) last_replacement: u64,
    /// The log entry of `version` as the store lists it, by which a dropped or replaced table shows.
    entry: Option<ObjectMeta>,
    pub(crate) metadata: Metadata,
    pub(crate) protocol: Protocol,
    columns: Fields,
    /// The latest `txn` of each application that has been asked about.
    txns: HashMap<String, Option<i64>>,
    /// Kept only while someone needs them.
    files: Option<BTreeMap<String, DataFile>>,
}

fn entry_path(version: u64) -> Path {
    Path::from(format!("_delta_log/{version:020}.json"))
}

/// delta-rs sees each table at the root of its own store, so that no name has to survive a URL.
pub(crate) fn log_store(store: &Store) -> Result<LogStoreRef> {
    let root = url::Url::parse("file:///").map_err(Error::internal)?;
    Ok(default_logstore(Arc::clone(store), Arc::clone(store), &root, &StorageConfig::default()))
}

fn log_error(name: &str, cause: &DeltaTableError) -> Error {
    let mut causes = std::iter::successors(Some(cause as &dyn std::error::Error), |cause| cause.source());
    match causes.find_map(|cause| cause.downcast_ref()) {
        Some(cause) => store_error(format_args!("read the log of `{name}`"), cause),
        None => {
            let cause = cause.to_string();
            Error::new(format!("cannot read the log of `{name}`: {}", cause.lines().next().unwrap_or_default()))
        }
    }
}

fn recode<T: serde::de::DeserializeOwned>(action: &impl serde::Serialize) -> Result<T> {
    serde_json::to_value(action).and_then(serde_json::from_value).map_err(Error::internal)
}

impl Metadata {
    pub(crate) fn set_options(&mut self, options: &BTreeMap<String, String>) {
        self.configuration.retain(|key, _| !key.starts_with(OPTION_PREFIX));
        self.configuration.extend(options.iter().map(|(key, value)| (format!("{OPTION_PREFIX}{key}"), value.clone())));
    }
}

impl Table {
    /// Opens the table in `store`, if there is one. `name` is for messages.
    pub async fn open(store: Store, name: &str) -> Result<Option<Self>> {
        let snapshot = match Snapshot::try_new(&log_store(&store)?, None).await {
            Ok(snapshot) => snapshot,
            Err(DeltaTableError::NotATable(_)) => return Ok(None),
            Err(cause) => return Err(log_error(name, &cause)),
        };
        let mut table =
            Self::at(store, name, snapshot.version(), recode(snapshot.metadata())?, recode(snapshot.protocol())?)?;
        table.entry = table.stat(table.version).await?;
        Ok(Some(table))
    }

    /// Creates a table, or returns `None` if someone else did so first.
    pub async fn create(store: Store, name: &str, definition: &Definition) -> Result<Option<Self>> {
        let mut metadata = Metadata {
            id: uuid::Uuid::new_v4().to_string(),
            name: None,
            description: definition.comment.clone(),
            format: json!({"provider": "parquet", "options": {}}),
            schema_string: String::new(),
            partition_columns: definition.partition_by.clone(),
            created_time: Some(actions::now_millis()),
            configuration: BTreeMap::new(),
        };
        metadata.set_columns(&definition.columns)?;
        metadata.set_options(&definition.options);
        let protocol = Protocol::default().allowing(&definition.columns);
        let entry =
            [actions::commit_info("CREATE TABLE", true), json!({"protocol": protocol}), json!({"metaData": metadata})];
        let mut table = Self::at(store, name, 0, metadata, protocol)?;
        if table.put_entry(0, &entry).await?.is_none() {
            return Ok(None);
        }
        table.entry = table.stat(0).await?;
        Ok(Some(table))
    }

    fn at(store: Store, name: &str, version: u64, metadata: Metadata, protocol: Protocol) -> Result<Self> {
        let columns = metadata.columns().map_err(|error| error.context(format_args!("table `{name}`")))?;
        let (txns, files) = (HashMap::new(), None);
        Ok(Self {
            store,
            name: name.into(),
            version,
            last_replacement: version,
            entry: None,
            metadata,
            protocol,
            columns,
            txns,
            files,
        })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn version(&self) -> u64 {
        self.version
    }

    pub fn id(&self) -> &str {
        &self.metadata.id
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    pub fn columns(&self) -> &Fields {
        &self.columns
    }

    pub fn definition(&self) -> Definition {
        let option =
            |(key, value): (&String, &String)| Some((key.strip_prefix(OPTION_PREFIX)?.to_owned(), value.clone()));
        Definition {
            columns: self.columns.clone(),
            partition_by: self.metadata.partition_columns.clone(),
            comment: self.metadata.description.clone(),
            options: self.metadata.configuration.iter().filter_map(option).collect(),
        }
    }

    pub fn layout(&self, compression: Compression) -> Layout {
        let partition_by = self.metadata.partition_columns.clone();
        Layout { store: Arc::clone(&self.store), partition_by, compression, stats: stats::of_file }
    }

    pub(crate) fn about(&self, error: Error) -> Error {
        error.context(format_args!("table `{}`", self.name))
    }

    pub fn check_writable(&self) -> Result<()> {
        self.protocol.check_writable(&self.metadata, &self.columns).map_err(|error| self.about(error))
    }

    /// Other engines' tables may promise their readers that rows never change, or that each change is recorded.
    pub fn check_replaceable(&self) -> Result<()> {
        let is_set = |key: &&str| self.metadata.configuration.get(*key).is_some_and(|value| value == "true");
        match ["delta.appendOnly", "delta.enableChangeDataFeed"].into_iter().find(is_set) {
            Some(key) => Err(self.about(protocol::unsupported(&format!("'{key}'"), "replace rows of"))),
            None => self.check_writable(),
        }
    }

    /// The version that an application last committed.
    pub async fn txn(&mut self, app_id: &str) -> Result<Option<i64>> {
        if let Some(version) = self.txns.get(app_id) {
            return Ok(*version);
        }
        let log = log_store(&self.store)?;
        let read =
            async { EagerSnapshot::try_new(&log, Some(self.version)).await?.transaction_version(&log, app_id).await };
        let version = read.await.map_err(|cause| log_error(&self.name, &cause))?;
        self.txns.insert(app_id.into(), version);
        Ok(version)
    }

    /// The table's data files, oldest first.
    pub async fn files(&mut self) -> Result<Vec<DataFile>> {
        self.protocol.check_readable(&self.metadata).map_err(|error| self.about(error))?;
        if self.files.is_none() {
            self.files =
                Some(self.list_files(log_store(&self.store)?).await.map_err(|cause| log_error(&self.name, &cause))?);
        }
        let mut files: Vec<_> = self.files.iter().flat_map(BTreeMap::values).cloned().collect();
        if files.iter().any(|file| file.has_deleted_rows) {
            return Err(self.about(protocol::unsupported("deletion vectors", "read")));
        }
        if files.iter().any(|file| file.path.starts_with('/') || url::Url::parse(&file.path).is_ok()) {
            return Err(self.about(protocol::unsupported("files outside its own folder", "read")));
        }
        files.sort_by_key(|file| file.modification_time);
        Ok(files)
    }

    async fn list_files(&self, log: LogStoreRef) -> Result<BTreeMap<String, DataFile>, DeltaTableError> {
        let snapshot = Snapshot::try_new(&log, Some(self.version)).await?;
        let files = snapshot.file_views(&log, None).map_ok(|view| {
            let file = DataFile {
                path: view.path().into_owned(),
                size: view.size() as u64,
                modification_time: view.modification_time(),
                partition_values: view.partition_values_map().into_iter().collect(),
                has_deleted_rows: view.deletion_vector_descriptor().is_some(),
            };
            (file.path.clone(), file)
        });
        files.try_collect().await
    }

    pub(crate) fn forget_files(&mut self) {
        self.files = None;
    }

    /// Takes in the commits that others have made.
    pub async fn catch_up(&mut self) -> Result<()> {
        if !self.is_current().await? {
            return self.reload().await;
        }
        loop {
            let read = async {
                let entry = self.store.get(&entry_path(self.version + 1)).await?;
                Ok((entry.meta.clone(), entry.bytes().await?))
            };
            match read.await {
                Ok((entry, lines)) => self.apply(&lines, Some(entry))?,
                Err(object_store::Error::NotFound { .. }) => return Ok(()),
                Err(cause) => return Err(store_error(format_args!("read the log of `{}`", self.name), &cause)),
            }
        }
    }

    /// Whether our last entry is still there. If not, the log was cleaned past it, or the table is gone, and the
    /// absence of a next entry proves nothing.
    async fn is_current(&self) -> Result<bool> {
        Ok(self.entry.is_some() && self.stat(self.version).await? == self.entry)
    }

    async fn reload(&mut self) -> Result<()> {
        match Self::open(Arc::clone(&self.store), &self.name).await? {
            Some(table) if table.id() == self.id() => *self = table,
            _ => return Err(self.dropped()),
        }
        Ok(())
    }

    fn dropped(&self) -> Error {
        Error::new(format!("the table `{}` was dropped meanwhile", self.name))
            .hint("run the statement again to start anew")
    }

    async fn stat(&self, version: u64) -> Result<Option<ObjectMeta>> {
        match self.store.head(&entry_path(version)).await {
            Ok(entry) => Ok(Some(entry)),
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            Err(cause) => Err(store_error(format_args!("read the log of `{}`", self.name), &cause)),
        }
    }

    fn apply(&mut self, lines: &[u8], entry: Option<ObjectMeta>) -> Result<()> {
        let lines: Result<Vec<Line>, _> = serde_json::Deserializer::from_slice(lines).into_iter().collect();
        let version = self.version + 1;
        let lines =
            lines.map_err(|cause| self.about(Error::new(format!("its log entry {version} is damaged: {cause}"))))?;
        if let Some(metadata) = lines.iter().find_map(|line| line.meta_data.clone()) {
            self.columns = metadata.columns().map_err(|error| self.about(error))?;
            self.metadata = metadata;
        }
        // A file that gains a deletion vector is removed and added in one entry, in either order.
        if let Some(files) = &mut self.files {
            lines.iter().filter_map(|line| line.remove.as_ref()).for_each(|removed| drop(files.remove(&removed.path)));
        }
        if lines.iter().any(Line::replaces_rows) {
            self.last_replacement = version;
        }
        for line in lines {
            if let Some(protocol) = line.protocol {
                self.protocol = protocol;
            }
            if let Some(txn) = line.txn {
                self.txns.insert(txn.app_id, Some(txn.version));
            }
            if let (Some(files), Some(file)) = (&mut self.files, line.add) {
                files.insert(file.path.clone(), file);
            }
        }
        (self.version, self.entry) = (version, entry);
        Ok(())
    }

    /// Returns the entry's text, or `None` if that version exists.
    async fn put_entry(&self, version: u64, actions: &[Value]) -> Result<Option<String>> {
        let text: String = actions.iter().map(|action| format!("{action}\n")).collect();
        match self.store.put_opts(&entry_path(version), text.clone().into(), PutMode::Create.into()).await {
            Ok(_) => Ok(Some(text)),
            Err(object_store::Error::AlreadyExists { .. }) => Ok(None),
            Err(cause) => Err(store_error(format_args!("commit to `{}`", self.name), &cause)),
        }
    }

    /// Commits `actions` as the next version, unless someone else has taken it.
    pub(crate) async fn append_entry(&mut self, actions: &[Value]) -> Result<bool> {
        let version = self.version + 1;
        let Some(text) = self.put_entry(version, actions).await? else { return Ok(false) };
        if self.entry.is_some() && !self.is_current().await? {
            // The table went away just before the entry landed, which must not stay as the seed of a broken log.
            let _ = self.store.delete(&entry_path(version)).await;
            return Err(self.dropped());
        }
        let entry = self.stat(version).await?;
        self.apply(text.as_bytes(), entry).map(|()| true)
    }
}
