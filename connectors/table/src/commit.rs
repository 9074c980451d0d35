//! The one commit loop: catch up with the log, check what the change rests on, and try for the next version.

use std::collections::{BTreeMap, HashSet};

use arrow::datatypes::{FieldRef, Fields};
use freshet_api::{
    Result,
    sink::{ColumnEdits, Outcome, StagedFile},
    types::widen,
};
use parquet::basic::Compression;

use crate::{
    Definition, Doomed, Finder,
    edit::{Edit, Plan},
    rewrite::{Rewriter, Rewritten},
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
    /// Those that the table is to have. A change that its files cannot take rewrites them in the same commit.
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

    /// Whether it does more to the columns than add some.
    pub fn alters_columns(&self) -> bool {
        !self.edits.is_empty() || !only_adds(self.based_on, self.columns)
    }

    pub(crate) fn only_appends(&self) -> bool {
        self.removes.is_empty() && !self.alters_columns()
    }

    /// What becomes of a table's definition.
    pub fn applied_to(&self, mut definition: Definition) -> Definition {
        definition.columns = self.columns.clone();
        self.options.into_iter().for_each(|options| definition.options.clone_from(options));
        self.comment.into_iter().for_each(|comment| definition.comment.clone_from(comment));
        definition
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
    pub async fn commit(&mut self, change: Transaction<'_>) -> Result<Outcome> {
        let mut rewritten = Rewritten::default();
        let outcome = self.commit_with(change, &mut rewritten).await?;
        self.discard_paths(&rewritten.paths).await;
        Ok(outcome)
    }

    /// Uses what an earlier commit has `rewritten`. If it is fenced, it leaves its own copies there.
    pub(crate) async fn commit_with(
        &mut self,
        mut change: Transaction<'_>,
        rewritten: &mut Rewritten,
    ) -> Result<Outcome> {
        // After an error they may be part of the table, and so are forgotten.
        let (mut done, given_turn) = (std::mem::take(rewritten), self.turn.clone());
        let mut rewriter = Rewriter::new(change.columns, change.edits, change.compression, &mut done);
        let landed = self.try_until_landed(&mut change, &mut rewriter).await;
        self.turn = given_turn;
        let Some(edit) = landed? else {
            *rewritten = done;
            return Ok(Outcome::Fenced);
        };
        let added: HashSet<_> = edit.added.iter().map(|file| &file.path).collect();
        let written = done.paths.iter().chain(change.files.iter().map(|file| &file.path));
        self.discard_paths(&written.filter(|path| !added.contains(path)).cloned().collect::<Vec<_>>()).await;
        if self.format.is_none() {
            self.checkpoint_if_due().await;
        }
        Ok(Outcome::Committed)
    }

    /// `None` means that it is fenced.
    async fn try_until_landed(
        &mut self,
        change: &mut Transaction<'_>,
        rewriter: &mut Rewriter<'_>,
    ) -> Result<Option<Edit>> {
        for tries in 0.. {
            if change.alters_columns() || (tries >= TRIES_BEFORE_A_TURN && !change.only_appends()) {
                self.turn = self.take_turn().await;
            }
            self.wait_for_turn().await;
            let _lease = match change.only_appends() {
                true => self.catch_up().await.map(|()| None)?,
                false => Some(self.catch_up_leased().await?),
            };
            let Some(edit) = self.prepare(change, rewriter).await? else { break };
            let has_landed = match self.format.clone() {
                None => self.publish_entry(change, &edit).await?,
                Some(format) if !format.takes(change, &edit).await => break,
                Some(mut format) => {
                    let has_landed = format.publish(self, change, &edit).await?;
                    self.adopt(format).map(|()| has_landed)?
                }
            };
            if has_landed {
                return Ok(Some(edit));
            }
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
        if self.columns() != change.based_on
            || !change.files.iter().all(|file| self.is_partition(&file.partition))
            || self.has_lost_any(change.files).await?
        {
            return Ok(None);
        }
        let rewrites_all = match &self.format {
            Some(format) => !format.keeps_files(change).map_err(|error| self.about(error))?,
            None => change.alters_columns(),
        };
        let mut doomed = Doomed::default();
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
        let marks_rows = !doomed.is_empty() && self.uses_vectors(is_frequent)?;
        let plan = Plan { doomed: &doomed, staged: change.files, columns: change.columns, rewrites_all, marks_rows };
        Edit::new(self, plan, rewriter).await
    }

    /// Removes files that are known not to be committed. One that stays behind harms nothing.
    pub async fn discard(&self, files: &[StagedFile]) {
        self.discard_paths(&files.iter().map(|file| file.path.clone()).collect::<Vec<_>>()).await;
    }

    pub(crate) async fn discard_paths(&self, paths: &[String]) {
        if !paths.is_empty() {
            let _ = freshet_storage::remove_all(self.store(), paths).await;
        }
    }
}
