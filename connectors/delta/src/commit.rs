//! The one commit loop: catch up with the log, check what the change rests on, and try for the next version.

use std::collections::BTreeMap;

use arrow::datatypes::{FieldRef, Fields};
use deltalake_core::{DeltaTable, checkpoints};
use freshet_api::{
    Result,
    sink::{Outcome, StagedFile},
    types::widen,
};
use freshet_storage::Store;
use parquet::basic::Compression;
use serde_json::json;

use crate::{
    actions::{self, DataFile},
    rewrite::Rewrite,
    table::{Table, log_store},
};

const COMMITS_PER_CHECKPOINT: u64 = 100;

pub struct Transaction<'a> {
    /// For the table's history.
    pub operation: &'static str,
    /// The columns that the change was prepared against. If they have changed, it is fenced.
    pub based_on: &'a Fields,
    /// Those that the table is to have. Any change but an added one rewrites its files in the same commit.
    pub columns: &'a Fields,
    /// A column's old and new name.
    pub renames: Option<(&'a str, &'a str)>,
    pub replaces: Option<Replaced<'a>>,
    pub files: &'a [StagedFile],
    pub fence: Option<Fence<'a>>,
    /// Replaces the table's options.
    pub options: Option<&'a BTreeMap<String, String>>,
    /// For rewritten files.
    pub compression: Compression,
}

impl<'a> Transaction<'a> {
    /// A transaction that changes nothing yet.
    pub fn new(operation: &'static str, columns: &'a Fields) -> Self {
        let compression = Compression::SNAPPY;
        Self {
            operation,
            based_on: columns,
            columns,
            renames: None,
            replaces: None,
            files: &[],
            fence: None,
            options: None,
            compression,
        }
    }
}

/// Files to remove. Rows that were appended since they were listed count as having come later, and stay. If anyone
/// has replaced rows since, the commit is fenced.
#[derive(Clone, Copy)]
pub struct Replaced<'a> {
    pub files: &'a [DataFile],
    pub listed_at: u64,
}

/// Whether files that were written for the columns `old` are sound under `new`.
pub fn only_adds(old: &Fields, new: &Fields) -> bool {
    let is_kept = |column: &FieldRef| new.iter().any(|other| other.name() == column.name());
    old.iter().all(is_kept) && widen::changes(old, new).iter().all(|change| change.from.is_none())
}

/// Moves an application's `txn` from one version to another. If it is no longer at `from`, the commit is fenced.
pub struct Fence<'a> {
    pub app_id: &'a str,
    pub from: Option<i64>,
    pub to: i64,
}

impl Table {
    /// After an error, the commit may or may not have landed, so its files must stay.
    pub async fn commit(&mut self, change: Transaction<'_>) -> Result<Outcome> {
        let rewrites = !only_adds(change.based_on, change.columns);
        let mut rewrite = rewrites.then(|| Rewrite::new(self, &change)).transpose()?;
        let outcome = loop {
            self.catch_up().await?;
            self.check_writable()?;
            let mut entry = vec![actions::commit_info(change.operation, !rewrites && change.replaces.is_none())];
            if let Some(Replaced { files, listed_at }) = change.replaces {
                self.check_replaceable()?;
                if self.last_replacement > listed_at {
                    break Outcome::Fenced;
                }
                entry.extend(files.iter().map(actions::remove));
            }
            if let Some(Fence { app_id, from, to }) = change.fence {
                if self.txn(app_id).await? != from {
                    break Outcome::Fenced;
                }
                entry.push(actions::txn(app_id, to));
            }
            if self.columns() != change.based_on {
                break Outcome::Fenced;
            }
            let (mut metadata, protocol) = (self.metadata.clone(), self.protocol.allowing(change.columns));
            if change.columns != change.based_on {
                metadata.set_columns(change.columns).map_err(|error| self.about(error))?;
            }
            change.options.into_iter().for_each(|options| metadata.set_options(options));
            entry.extend((protocol != self.protocol).then(|| json!({"protocol": protocol})));
            entry.extend((metadata != self.metadata).then(|| json!({"metaData": metadata})));
            if let Some(rewrite) = &mut rewrite {
                let Some(actions) = rewrite.actions(self).await? else { break Outcome::Fenced };
                entry.extend(actions);
            }
            entry.extend(change.files.iter().map(actions::add));
            if self.append_entry(&entry).await? {
                break Outcome::Committed;
            }
        };
        self.forget_files();
        match (outcome, rewrite) {
            (Outcome::Fenced, Some(rewrite)) => self.discard(&rewrite.written).await,
            (Outcome::Committed, _) if self.version.is_multiple_of(COMMITS_PER_CHECKPOINT) => {
                write_checkpoint(&self.store, self.name()).await;
            }
            _ => {}
        }
        Ok(outcome)
    }

    /// Removes files that are known not to be committed. One that stays behind harms nothing.
    pub async fn discard(&self, files: &[StagedFile]) {
        for path in files.iter().filter_map(|file| freshet_storage::exact_path(&file.path).ok()) {
            let _ = object_store::ObjectStoreExt::delete(&self.store, &path).await;
        }
    }
}

/// A checkpoint only speeds up readers, so its failure is not the commit's.
async fn write_checkpoint(store: &Store, name: &str) {
    let Ok(log) = log_store(store) else { return };
    let mut table = DeltaTable::new(log);
    let written = async {
        table.load().await?;
        checkpoints::create_checkpoint(&table, None).await
    };
    if let Err(cause) = written.await {
        tracing::warn!("cannot write a checkpoint of the log of `{name}`: {cause}");
    }
}
