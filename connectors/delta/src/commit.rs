//! The one commit loop: catch up with the log, check what the change rests on, and try for the next version.

use std::collections::{BTreeMap, HashSet};

use arrow::datatypes::{FieldRef, Fields};
use freshet_api::{
    Result,
    sink::{ColumnEdits, Outcome, StagedFile},
    types::widen,
};
use parquet::basic::Compression;
use serde_json::{Value, json};

use crate::{
    Doomed, Finder, actions,
    edit::{Edit, Plan},
    policy::VECTORS_PROPERTY,
    protocol::DELETION_VECTORS,
    rewrite::Rewriter,
    table::Table,
};

/// A commit that has been overtaken this often has the others wait.
const TRIES_BEFORE_A_TURN: usize = 2;

static NO_EDITS: ColumnEdits = ColumnEdits { moves: Vec::new(), backfills: Vec::new() };

pub struct Transaction<'a> {
    /// For the table's history.
    pub operation: &'static str,
    /// The columns that the change was prepared against. If they have changed, it is fenced.
    pub based_on: &'a Fields,
    /// Those that the table is to have. Any change but an added one rewrites its files in the same commit.
    pub columns: &'a Fields,
    pub edits: &'a ColumnEdits,
    pub removes: Vec<&'a mut dyn Finder>,
    pub files: &'a [StagedFile],
    /// `false` if the table holds the same rows afterwards.
    pub changes_rows: bool,
    pub fence: Option<Fence<'a>>,
    /// Replaces the table's options.
    pub options: Option<&'a BTreeMap<String, String>>,
    /// Replaces the table's comment.
    pub comment: Option<&'a Option<String>>,
    /// For rewritten files.
    pub compression: Compression,
}

impl<'a> Transaction<'a> {
    /// A transaction that changes nothing yet.
    pub fn new(operation: &'static str, columns: &'a Fields) -> Self {
        Self {
            operation,
            based_on: columns,
            columns,
            edits: &NO_EDITS,
            removes: Vec::new(),
            files: &[],
            changes_rows: true,
            fence: None,
            options: None,
            comment: None,
            compression: Compression::SNAPPY,
        }
    }

    fn rewrites_all(&self) -> bool {
        !self.edits.is_empty() || !only_adds(self.based_on, self.columns)
    }

    fn column_moves(&self) -> Option<&actions::Moves> {
        let keeps_types = widen::changes(self.based_on, self.columns).iter().all(|change| change.from.is_none());
        let keeps_rows = self.files.is_empty() && self.removes.is_empty() && self.edits.backfills.is_empty();
        (self.rewrites_all() && keeps_types && keeps_rows).then_some(&self.edits.moves)
    }

    fn only_appends(&self) -> bool {
        self.removes.is_empty() && !self.rewrites_all()
    }
}

/// Whether files that were written for the columns `old` are sound under `new`.
pub fn only_adds(old: &Fields, new: &Fields) -> bool {
    let is_kept = |column: &FieldRef| new.iter().any(|other| other.name() == column.name());
    old.iter().all(is_kept) && widen::changes(old, new).iter().all(|change| change.from.is_none())
}

/// Moves an application's `txn` from one version to another. If it is no longer at `from`, the commit is fenced.
#[derive(Clone, Copy)]
pub struct Fence<'a> {
    pub app_id: &'a str,
    pub from: Option<i64>,
    pub to: i64,
}

impl Table {
    /// After an error, the commit may or may not have landed, so its files must stay.
    pub async fn commit(&mut self, mut change: Transaction<'_>) -> Result<Outcome> {
        let (mut rewriter, given_turn) =
            (Rewriter::new(change.columns, change.edits, change.compression), self.turn.clone());
        let landed = self.try_until_landed(&mut change, &mut rewriter).await;
        self.turn = given_turn;
        let Some(edit) = landed? else {
            self.discard_paths(&rewriter.written).await;
            return Ok(Outcome::Fenced);
        };
        edit.hand_over_vectors(self);
        let added: HashSet<_> = edit.added.iter().map(|file| &file.path).collect();
        let written = rewriter.written.iter().chain(change.files.iter().map(|file| &file.path));
        self.discard_paths(&written.filter(|path| !added.contains(path)).cloned().collect::<Vec<_>>()).await;
        self.checkpoint_if_due().await;
        Ok(Outcome::Committed)
    }

    /// `None` means that it is fenced.
    async fn try_until_landed(
        &mut self,
        change: &mut Transaction<'_>,
        rewriter: &mut Rewriter<'_>,
    ) -> Result<Option<Edit>> {
        for tries in 0.. {
            if change.rewrites_all() || (tries >= TRIES_BEFORE_A_TURN && !change.only_appends()) {
                self.turn = self.take_turn().await;
            }
            self.wait_for_turn().await;
            let _lease = match change.only_appends() {
                true => self.catch_up().await.map(|()| None)?,
                false => Some(self.catch_up_leased().await?),
            };
            let Some(edit) = self.prepare(change, rewriter).await? else { break };
            let mut entry = vec![actions::commit_info(change.operation, change.only_appends(), change.column_moves())];
            entry.extend(change.fence.map(|fence| actions::txn(fence.app_id, fence.to)));
            entry.extend(self.definition_actions(change, edit.vector_file.is_some())?);
            entry.extend(edit.actions(change.changes_rows));
            if self.append_entry(&entry).await? {
                return Ok(Some(edit));
            }
            self.discard_paths(edit.vector_file.as_slice()).await;
        }
        Ok(None)
    }

    async fn prepare(&mut self, change: &mut Transaction<'_>, rewriter: &mut Rewriter<'_>) -> Result<Option<Edit>> {
        self.check_writable()?;
        if let Some(Fence { app_id, from, .. }) = change.fence
            && self.txn(app_id).await? != from
        {
            return Ok(None);
        }
        let partition_by = &self.metadata.partition_columns;
        let fits = |file: &StagedFile| {
            file.partition.len() == partition_by.len()
                && partition_by.iter().all(|name| file.partition.contains_key(name))
        };
        if self.columns() != change.based_on
            || !change.files.iter().all(fits)
            || self.has_lost_any(change.files).await?
        {
            return Ok(None);
        }
        let (mut doomed, rewrites_all) = (Doomed::default(), change.rewrites_all());
        for finder in &mut change.removes {
            if !finder.find(self, &mut doomed).await? {
                return Ok(None);
            }
        }
        if rewrites_all {
            self.check_replaceable().map_err(|error| error.context("a column must change, which rewrites files"))?;
        } else if change.changes_rows && !doomed.is_empty() {
            self.check_replaceable()?;
        }
        let is_frequent = change.removes.iter().any(|finder| finder.is_frequent());
        let uses_vectors = !doomed.is_empty() && self.uses_vectors(is_frequent)?;
        let plan = Plan { doomed: &doomed, staged: change.files, columns: change.columns, rewrites_all, uses_vectors };
        Edit::new(self, plan, rewriter).await
    }

    /// Deletion vectors are turned on with the first one, so that any engine reads a table that has needed none.
    fn definition_actions(&self, change: &Transaction, has_vectors: bool) -> Result<Vec<Value>> {
        let (mut metadata, mut protocol) = (self.metadata.clone(), self.protocol.allowing(change.columns));
        if change.columns != change.based_on {
            metadata.set_columns(change.columns).map_err(|error| self.about(error))?;
        }
        change.options.into_iter().try_for_each(|options| metadata.set_options(options))?;
        change.comment.into_iter().for_each(|comment| metadata.description.clone_from(comment));
        if has_vectors {
            protocol = protocol.with_feature(DELETION_VECTORS);
            metadata.configuration.insert(VECTORS_PROPERTY.into(), "true".into());
        }
        let protocol = (protocol != self.protocol).then(|| json!({"protocol": protocol}));
        Ok(protocol.into_iter().chain((metadata != self.metadata).then(|| json!({"metaData": metadata}))).collect())
    }

    /// Removes files that are known not to be committed. One that stays behind harms nothing.
    pub async fn discard(&self, files: &[StagedFile]) {
        self.discard_paths(&files.iter().map(|file| file.path.clone()).collect::<Vec<_>>()).await;
    }

    async fn discard_paths(&self, paths: &[String]) {
        for path in paths {
            if let Ok(path) = freshet_storage::exact_path(path) {
                let _ = object_store::ObjectStoreExt::delete(self.store(), &path).await;
            }
        }
    }
}
