//! What a sink implements. A sink is one pipeline's view of one table.
//!
//! # The contract for commits
//!
//! - [`Writer`]s stage rows where no reader sees them. [`Sink::commit`] then publishes rows, schema and progress
//!   in one atomic, durable step. That commit is the pipeline's only checkpoint.
//! - A commit is fenced: it succeeds only if the pipeline's stored state is still the one that this sink last
//!   restored or committed.
//! - After [`Outcome::Fenced`] or an error, whose commit may or may not have landed, the engine drops what it
//!   holds and calls [`Sink::restore`].

use std::collections::BTreeMap;

use arrow::{array::RecordBatch, datatypes::Fields};
use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use crate::{
    Result,
    progress::{Advance, Progress},
    types::ColumnPath,
};

#[async_trait]
pub trait Sink: Send + Sync {
    /// Reads the table's columns and the pipeline's last checkpoint.
    async fn restore(&mut self) -> Result<Restored>;

    /// One of several writers that run side by side, each holding about `memory` bytes at most.
    fn writer(&self, memory: usize) -> Box<dyn Writer>;

    /// Whether a stored integer at `path` would change as a `DOUBLE`.
    async fn holds_wide_integers(&mut self, path: &ColumnPath) -> Result<bool>;

    async fn commit(&mut self, checkpoint: Checkpoint) -> Result<Outcome>;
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

pub struct Restored {
    /// Tells this table from an earlier one of the same name.
    pub table_id: String,
    pub columns: Fields,
    pub progress: Progress,
    /// The last [`Checkpoint::note`], if the pipeline has committed before.
    pub note: Option<serde_json::Value>,
}

pub struct Checkpoint {
    /// The table's columns from now on: the restored ones, or a widening of them.
    pub columns: Fields,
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
