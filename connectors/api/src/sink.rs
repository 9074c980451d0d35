//! What a sink implements. A sink is one pipeline's view of one table.
//!
//! # The contract for commits
//!
//! - [`Writer`]s stage rows where no reader sees them. [`Sink::commit`] then publishes rows, schema and progress
//!   in one atomic, durable step. That commit is the pipeline's only checkpoint.
//! - Rows that replace or remove others go through [`Sink::apply`] instead, and belong to the next commit.
//! - A commit is fenced: it succeeds only if the pipeline's stored state is still the one that this sink last
//!   restored or committed.
//! - After [`Outcome::Fenced`] or an error, whose commit may or may not have landed, the engine drops what it
//!   holds and calls [`Sink::restore`].

use std::collections::BTreeMap;

use arrow::{
    array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch, StringArray},
    buffer::BooleanBuffer,
    datatypes::Fields,
};
use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use crate::{
    Error, Result,
    change::{ChangeRows, Matching},
    progress::{Advance, Progress},
    types::{self, ColumnPath},
};

#[async_trait]
pub trait Sink: Send + Sync {
    /// Becomes the table's writer, if its format allows only one. A run calls this before each `restore`.
    async fn claim(&mut self) -> Result<()> {
        Ok(())
    }

    /// Reads the table's columns and the pipeline's last checkpoint.
    async fn restore(&mut self) -> Result<Restored>;

    /// Sees rows in their source's order, before a writer does.
    fn admit(&mut self, rows: RecordBatch) -> Result<RecordBatch> {
        Ok(rows)
    }

    /// Whether readers see rows in the order in which they were written, so that it takes only one writer.
    fn keeps_order(&self) -> bool {
        false
    }

    /// One of several writers that run side by side, each holding about `memory` bytes at most.
    fn writer(&self, memory: usize) -> Box<dyn Writer>;

    /// Refuses columns that the table cannot be given.
    fn check_columns(&self, _columns: &Fields) -> Result<()> {
        Ok(())
    }

    /// Whether a stored integer at `path` would change as a `DOUBLE`.
    async fn holds_wide_integers(&mut self, path: &ColumnPath) -> Result<bool>;

    /// Takes changes for a table with `columns`, in their order. Returns `true` once it holds so much that a commit
    /// is due.
    async fn apply(&mut self, changes: ChangeRows, columns: &Fields, how: &Merging) -> Result<bool>;

    /// Has the next commit remove stored rows, before its own rows come in.
    fn clear(&mut self, rows: RowFilter);

    async fn commit(&mut self, checkpoint: Checkpoint) -> Result<Outcome>;

    /// Commits appended rows for one of several processes that share the pipeline. Unless it is committed, its files
    /// stay, to be offered again after a [`Sink::restore`] or withdrawn. Only one of the processes `does_upkeep`.
    async fn offer(&mut self, _checkpoint: Checkpoint, _does_upkeep: bool) -> Result<Offer> {
        Err(Error::internal("a sink with one writer is shared"))
    }

    /// Removes files that were offered and not committed.
    async fn withdraw(&mut self, _files: &[StagedFile]) {}

    /// Durably moves positions that nothing else has changed with, without a commit. It is fenced like one.
    async fn bookmark(&mut self, _advance: &Advance) -> Result<Outcome> {
        Ok(Outcome::Committed)
    }

    /// Finishes the upkeep that the commits so far call for.
    async fn settle(&mut self) {}
}

#[async_trait]
pub trait Writer: Send {
    /// Stages rows. Each batch has the columns of the one before, or more.
    async fn write(&mut self, rows: RecordBatch) -> Result<()>;

    /// About how many files [`Writer::finish`] would return now.
    fn file_count(&self) -> usize;

    /// Makes all that was written durable and hands it over. The writer can then be used again.
    async fn finish(&mut self) -> Result<Vec<StagedFile>>;
}

/// How changes find the rows that they replace, and with how much.
#[derive(Clone, Debug)]
pub struct Merging {
    pub matching: Matching,
    /// In bytes, for the changes that wait and for the index.
    pub memory: usize,
    pub writer_memory: usize,
    pub parallelism: usize,
}

/// The rows whose text `columns` hold one of the lists of `values`. Without columns, all rows.
#[derive(Clone, Debug, Default)]
pub struct RowFilter {
    pub columns: Vec<String>,
    pub values: Vec<Vec<String>>,
}

/// What becomes of stored values when columns change.
#[derive(Clone, Debug, Default)]
pub struct ColumnEdits {
    /// Columns that take the values of another stored column, or start empty, in place of those under their own name.
    pub moves: Vec<(String, Option<String>)>,
    pub backfills: Vec<Backfill>,
}

impl ColumnEdits {
    pub fn is_empty(&self) -> bool {
        self.moves.is_empty() && self.backfills.is_empty()
    }
}

/// A value for the `rows` in which `column` is NULL.
#[derive(Clone, Debug)]
pub struct Backfill {
    pub column: String,
    pub value: Filling,
    pub rows: RowFilter,
}

#[derive(Clone, Debug)]
pub enum Filling {
    /// In place of whatever the rows have.
    Null,
    /// An array of one.
    Constant(ArrayRef),
    /// A column that the table had before.
    Column(String),
}

pub struct Restored {
    /// Tells this table from an earlier one of the same name.
    pub table_id: String,
    pub columns: Fields,
    pub progress: Progress,
    /// The last [`Checkpoint::note`], if the pipeline has committed before.
    pub note: Option<serde_json::Value>,
}

pub struct Checkpoint {
    /// The table's columns from now on. In a checkpoint with rows, they are the last ones or a widening of them.
    pub columns: Fields,
    /// A checkpoint with edits has no rows.
    pub edits: ColumnEdits,
    pub files: Vec<StagedFile>,
    pub advance: Advance,
    /// The engine's own state, which the sink stores unread.
    pub note: serde_json::Value,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Committed,
    /// Someone else moved the pipeline or changed the table's schema first. Nothing was committed.
    Fenced,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Offer {
    Committed,
    /// Someone else moved the pipeline or changed the table's schema first.
    Overtaken,
    /// The table cannot take these files.
    Refused,
}

/// A durable data file that no commit names yet.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StagedFile {
    /// Relative to the table, and not URL-encoded.
    pub path: String,
    pub size: u64,
    pub rows: u64,
    pub partition: BTreeMap<String, Option<String>>,
    /// Bounds and NULL counts of its columns, as JSON in the table format's own layout.
    pub stats: Option<String>,
}

impl RowFilter {
    pub fn is_all(&self) -> bool {
        self.columns.is_empty()
    }

    /// For each of `rows`, whether it passes.
    pub fn test(&self, rows: &RecordBatch) -> BooleanArray {
        let column =
            |name: &String| rows.column(types::find(rows.schema_ref().fields(), name)?.0).as_string_opt::<i32>();
        let columns: Vec<_> = self.columns.iter().map(column).collect();
        let holds = |row: usize, values: &[String]| {
            let equals = |(column, value): (&Option<&StringArray>, &String)| {
                column.is_some_and(|column| column.is_valid(row) && column.value(row) == value)
            };
            columns.iter().zip(values).all(equals)
        };
        let passes = |row| self.is_all() || self.values.iter().any(|values| holds(row, values));
        BooleanArray::new(BooleanBuffer::collect_bool(rows.num_rows(), passes), None)
    }
}

/// The units of time that a partition can be, as in `day(ts)`.
pub const TIME_UNITS: [&str; 4] = ["year", "month", "day", "hour"];

/// The unit and the column of a partition by time.
pub fn by_time(partition: &str) -> Option<(&str, &str)> {
    partition.strip_suffix(')')?.split_once('(').filter(|(unit, _)| TIME_UNITS.contains(unit))
}
