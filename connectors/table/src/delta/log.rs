//! A Delta table's latest state, kept up by following the tail of its log.

use std::{collections::BTreeMap, sync::Arc};

use arrow::{array::AsArray, datatypes::DataType};
use deltalake_core::{
    DeltaTableError,
    kernel::{EagerSnapshot, Snapshot},
    logstore::{LogStoreRef, StorageConfig, default_logstore},
};
use freshet_api::{Error, Result};
use freshet_storage::{Store, relayed_error, store_error};
use futures::TryStreamExt;
use object_store::{ObjectMeta, ObjectStoreExt, PutMode, path::Path};
use serde_json::{Value, json};

use super::{
    actions::{self, Line},
    protocol::{self, Protocol},
    vectors::Vector,
};
use crate::{DataFile, Definition, Location, Table};

pub(crate) fn entry_path(version: u64) -> Path {
    Path::from(format!("_delta_log/{version:020}.json"))
}

/// delta-rs sees each table at the root of its own store, so that no name has to survive a URL.
pub(crate) const ROOT: &str = "file:///";

pub(crate) fn log_store(store: &Store) -> Result<LogStoreRef> {
    let root = url::Url::parse(ROOT).map_err(Error::internal)?;
    Ok(default_logstore(Arc::clone(store), Arc::clone(store), &root, &StorageConfig::default()))
}

fn log_error(name: &str, cause: &DeltaTableError) -> Error {
    relayed_error(format_args!("read the log of `{name}`"), cause).unwrap_or_else(|| {
        let cause = cause.to_string();
        // A listing can miss an entry that is written meanwhile, and yet have the next.
        if cause.contains("Expected contiguous commit files") {
            return Error::transient(format!("cannot read the log of `{name}`: an entry is missing from it"))
                .hint("if that lasts, restore `_delta_log` from a backup");
        }
        Error::new(format!("cannot read the log of `{name}`: {}", cause.lines().next().unwrap_or_default()))
    })
}

fn recode<T: serde::de::DeserializeOwned>(action: &impl serde::Serialize) -> Result<T> {
    serde_json::to_value(action).and_then(serde_json::from_value).map_err(Error::internal)
}

impl Table {
    /// Opens a Delta table, if there is one.
    pub async fn open(location: &Location) -> Result<Option<Self>> {
        let Some(table) = Self::open_at(location, None).await? else { return Ok(None) };
        table.sync_log().await.map(|()| Some(table))
    }

    pub(crate) async fn open_at(location: &Location, version: Option<u64>) -> Result<Option<Self>> {
        if let Some(table) = Self::recall(location, version).await {
            return Ok(Some(table));
        }
        if let Some(table) = Self::replay(location, version).await? {
            table.remember();
            return Ok(Some(table));
        }
        let snapshot = match Snapshot::try_new(&log_store(&location.store)?, version).await {
            Ok(snapshot) => snapshot,
            Err(DeltaTableError::NotATable(_)) => return Ok(None),
            Err(cause) => return Err(log_error(&location.name, &cause)),
        };
        let mut table =
            Self::at(location, snapshot.version(), recode(snapshot.metadata())?, recode(snapshot.protocol())?)?;
        table.entry = table.stat(table.version).await?;
        Ok(Some(table))
    }

    /// Creates a Delta table, or returns `None` if someone else did so first.
    pub async fn create(location: &Location, definition: &Definition) -> Result<Option<Self>> {
        let metadata = definition.to_metadata()?;
        let protocol = Protocol::default().allowing(&definition.columns);
        let entry = [
            actions::commit_info("CREATE TABLE", true, None),
            json!({"protocol": protocol}),
            json!({"metaData": metadata}),
        ];
        let mut table = Self::at(location, 0, metadata, protocol)?;
        (table.files, table.knows_all_txns) = (Some(BTreeMap::new()), true);
        if table.put_entry(0, &entry).await?.is_none() {
            return Ok(None);
        }
        table.entry = table.stat(0).await?;
        Ok(Some(table))
    }

    pub(crate) async fn read_txn(&self, app_id: &str) -> Result<Option<i64>> {
        let log = log_store(self.store())?;
        let read =
            async { EagerSnapshot::try_new(&log, Some(self.version)).await?.transaction_version(&log, app_id).await };
        read.await.map_err(|cause| log_error(self.name(), &cause))
    }

    pub(crate) async fn load_files(&mut self) -> Result<()> {
        self.protocol.check_readable(&self.metadata).map_err(|error| self.about(error))?;
        if self.files.is_none() {
            self.files =
                Some(self.list_files(log_store(self.store())?).await.map_err(|cause| log_error(self.name(), &cause))?);
            self.remember();
        }
        let is_outside = |path: &String| path.starts_with('/') || (path.contains(':') && url::Url::parse(path).is_ok());
        // A vacuum would not know the file of such a vector to be in use.
        let has_far_vector = |file: &DataFile| file.deletion_vector.as_ref().is_some_and(Vector::has_absolute_path);
        if self.files.iter().flatten().any(|(path, file)| is_outside(path) || has_far_vector(file)) {
            return Err(self.about(protocol::unsupported("files outside its own folder, or absolute paths", "read")));
        }
        Ok(())
    }

    async fn list_files(&self, log: LogStoreRef) -> Result<BTreeMap<String, DataFile>, DeltaTableError> {
        let snapshot = Snapshot::try_new(&log, Some(self.version)).await?;
        let files = snapshot.file_views(&log, None).map_ok(|view| {
            let mut file = DataFile {
                path: view.path().into_owned(),
                url: view.path().into_owned(),
                size: view.size() as u64,
                modification_time: view.modification_time(),
                partition_values: view.partition_values_map().into_iter().collect(),
                deletion_vector: view.deletion_vector_descriptor().map(Vector::from),
                stats: view.stats().map(Arc::from),
                data_change: true,
                ..DataFile::default()
            };
            actions::empty_to_null(&file.path, &mut file.partition_values);
            (file.path.clone(), file)
        });
        let mut files: BTreeMap<_, _> = files.try_collect().await?;
        // The views give each path only decoded. These batches have it as it was written.
        let mut batches = snapshot.files(&log, None);
        while let Some(batch) = batches.try_next().await? {
            let urls = arrow::compute::cast(batch.column(batch.schema().index_of("path")?), &DataType::Utf8)?;
            for url in urls.as_string::<i32>().iter().flatten() {
                files.get_mut(&actions::path_of(url)).into_iter().for_each(|file: &mut DataFile| file.url = url.into());
            }
        }
        Ok(files)
    }

    pub(crate) async fn follow_log(&mut self) -> Result<()> {
        while let Some((lines, entry)) = self.next_entry().await? {
            self.apply(lines, Some(entry))?;
        }
        if self.is_current().await? { self.sync_log().await } else { self.reload().await }
    }

    /// The entry after `version`, if there is one and it follows on ours.
    pub(crate) async fn next_entry(&self) -> Result<Option<(Vec<Line>, ObjectMeta)>> {
        let next = self.read_entry(self.version + 1).await?;
        Ok(if next.is_some() && self.is_current().await? { next } else { None })
    }

    pub(crate) async fn read_entry(&self, version: u64) -> Result<Option<(Vec<Line>, ObjectMeta)>> {
        let read = async {
            let entry = self.store().get(&entry_path(version)).await?;
            Ok((entry.meta.clone(), entry.bytes().await?))
        };
        match read.await {
            Ok((entry, text)) => Ok(Some((actions::parse(version, &text).map_err(|error| self.about(error))?, entry))),
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            Err(cause) => Err(store_error(format_args!("read the log of `{}`", self.name()), &cause)),
        }
    }

    /// Whether our last entry is still there. If not, the log was cleaned past it, or the table is gone, and the
    /// absence of a next entry proves nothing.
    pub(crate) async fn is_current(&self) -> Result<bool> {
        Ok(self.entry.is_some() && self.stat(self.version).await? == self.entry)
    }

    async fn reload(&mut self) -> Result<()> {
        match Self::open(&self.location).await? {
            Some(table) if table.id() == self.id() => {
                *self = Self { lease: self.lease.take(), turn: self.turn.take(), ..table }
            }
            _ => return Err(self.dropped()),
        }
        Ok(())
    }

    pub(crate) async fn stat(&self, version: u64) -> Result<Option<ObjectMeta>> {
        match self.store().head(&entry_path(version)).await {
            Ok(entry) => Ok(Some(entry)),
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            Err(cause) => Err(store_error(format_args!("read the log of `{}`", self.name()), &cause)),
        }
    }

    pub(crate) fn apply(&mut self, lines: Vec<Line>, entry: Option<ObjectMeta>) -> Result<()> {
        self.apply_as(self.version + 1, lines, entry)
    }

    pub(crate) fn apply_as(&mut self, version: u64, lines: Vec<Line>, entry: Option<ObjectMeta>) -> Result<()> {
        if let Some(metadata) = lines.iter().find_map(|line| line.meta_data.clone()) {
            self.columns = metadata.columns().map_err(|error| self.about(error))?;
            self.metadata = metadata;
        }
        // A file that gains a deletion vector is removed and added in one entry, in either order.
        if let Some(files) = &mut self.files {
            lines.iter().filter_map(|line| line.remove.as_ref()).for_each(|removed| drop(files.remove(&removed.path)));
        }
        if lines.iter().any(Line::changes_rows) {
            self.last_change = version;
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
        match self.store().put_opts(&entry_path(version), text.clone().into(), PutMode::Create.into()).await {
            Ok(_) => Ok(Some(text)),
            Err(object_store::Error::AlreadyExists { .. }) => Ok(None),
            Err(cause) => Err(store_error(format_args!("commit to `{}`", self.name()), &cause)),
        }
    }

    /// Commits `actions` as the next version, unless someone else has taken it.
    pub(crate) async fn append_entry(&mut self, actions: &[Value]) -> Result<bool> {
        let version = self.version + 1;
        let Some(text) = self.put_entry(version, actions).await? else { return Ok(false) };
        if self.entry.is_some() && !self.is_current().await? {
            let is_there = match Self::open(&self.location).await {
                Ok(table) => table.is_some_and(|table| table.id() == self.id()),
                Err(error) => error.is_transient(),
            };
            if is_there {
                // The log was cleaned past our version, before the entry landed or after.
                return Err(Error::transient(format!("cannot tell whether a commit to `{}` has landed", self.name())));
            }
            // The table went away just before the entry landed, which must not stay as the seed of a broken log.
            let _ = self.store().delete(&entry_path(version)).await;
            return Err(self.dropped());
        }
        let entry = self.stat(version).await?;
        self.apply(actions::parse(version, text.as_bytes())?, entry)?;
        self.note_synced();
        Ok(true)
    }
}
