//! The one commit loop: catch up with the log, check what the change rests on, and try for the next version.

use std::collections::BTreeMap;

use arrow::datatypes::Fields;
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
    actions,
    rewrite::Rewrite,
    table::{Table, log_store},
};

const COMMITS_PER_CHECKPOINT: u64 = 100;

pub struct Transaction<'a> {
    /// For the table's history.
    pub operation: &'static str,
    /// The columns that the change was prepared against. If they have changed, it is fenced.
    pub based_on: &'a Fields,
    /// Those, or a widening of them. A changed type rewrites the table's files in the same commit.
    pub columns: &'a Fields,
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
        Self { operation, based_on: columns, columns, files: &[], fence: None, options: None, compression }
    }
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
        let retypes = widen::changes(change.based_on, change.columns).iter().any(|change| change.from.is_some());
        let mut rewrite = retypes.then(|| Rewrite::new(self, change.columns, change.compression)).transpose()?;
        let outcome = loop {
            self.catch_up().await?;
            self.check_writable()?;
            let mut entry = vec![actions::commit_info(change.operation)];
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
