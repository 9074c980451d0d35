//! What a source connector implements.
//!
//! A [`Connector`] opens a [`Catalog`] or a declared [`Source`]. A source sends [`Event`]s in order. Its records
//! travel undecoded, in [`Chunk`]s, so that the engine can decode them on every core, against the schema of
//! whichever sink receives them.
//!
//! # The contract for replay
//!
//! - A source stores nothing. It is told where to resume in [`ReadRequest::progress`], and from there it sends
//!   each record exactly once, in the order of its split.
//! - The engine may commit after any event, or inside a chunk through [`Chunk::advance`], and may drop all that
//!   it has not committed and call [`Source::read`] again.
//! - Data that is gone from under a stored position is an error, unless [`ON_DATA_LOSS`] accepts the gap.
//! - An outage is an [`Error::transient`](crate::Error::transient).

mod chunk;
mod outlet;

use std::{fmt, path::PathBuf, sync::Arc};

use arrow::datatypes::{DataType, Fields};
use async_trait::async_trait;
use serde::{Deserialize, Serialize};

pub use self::{
    chunk::{CHUNK_BYTES, CHUNK_RECORDS, Chunk, Decoded, Fault},
    outlet::Outlet,
};
use crate::{
    Error, OptionSpec, Options, Result,
    group::{Membership, Splits},
    options::units,
    progress::{Advance, Position, Progress},
    shape::Shape,
};

pub const ON_DATA_LOSS: OptionSpec = OptionSpec::with_default(
    "scan.on-data-loss",
    "fail",
    "What to do when the source no longer has data that was not read yet: `fail`, or `continue` with a warning.",
);

pub fn accepts_data_loss(options: &Options) -> Result<bool> {
    options.required(&ON_DATA_LOSS, |text| units::choice(text, &[("fail", false), ("continue", true)]))
}

/// A kind of source, named by `type` in `CREATE CATALOG` and by `connector` in `CREATE TABLE`.
/// Opening checks the options and touches nothing outside the process.
#[async_trait]
pub trait Connector: Send + Sync {
    fn name(&self) -> &'static str;

    /// Its name as a `connector`, where Flink has another. Either stands for it in both places.
    fn table_connector_name(&self) -> &'static str {
        self.name()
    }

    fn catalog_options(&self) -> Vec<&'static OptionSpec>;

    fn table_options(&self) -> Vec<&'static OptionSpec>;

    fn open_catalog(&self, options: &Options) -> Result<Arc<dyn Catalog>>;

    fn open_table(&self, options: &Options) -> Result<Arc<dyn Source>>;

    /// Gives up whatever its servers keep for a pipeline that is being dropped.
    async fn release(&self, _pipeline: &Identity) -> Result<()> {
        Ok(())
    }
}

/// A pipeline, for a source whose server keeps something for it.
#[derive(Clone)]
pub struct Identity {
    pub name: String,
    /// The pipelines of one statement have the same, and may share a reader.
    pub group: String,
    /// Where sources may note what they hold. No position may depend on it.
    pub folder: PathBuf,
}

/// Something about a server that keeps a pipeline from being right.
#[derive(Clone)]
pub struct Problem {
    pub what: String,
    /// A statement, where one will do.
    pub fix: String,
    /// Otherwise it is worth a warning.
    pub is_fatal: bool,
}

impl Problem {
    pub fn fatal(what: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { what: what.into(), fix: fix.into(), is_fatal: true }
    }

    pub fn warning(what: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { is_fatal: false, ..Self::fatal(what, fix) }
    }

    /// Fails with all that are fatal.
    pub fn refuse(problems: impl IntoIterator<Item = Self>) -> Result<()> {
        let fatal = problems.into_iter().filter(|problem| problem.is_fatal);
        let (what, fixes): (Vec<_>, Vec<_>) = fatal.map(|problem| (problem.what, problem.fix)).unzip();
        if what.is_empty() {
            return Ok(());
        }
        Err(Error::new(format!("the source's changes cannot be followed: {}", what.join("; ")))
            .hint(format!("on the server:\n  {}", fixes.join("\n  "))))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TableName {
    pub database: String,
    pub table: String,
}

impl fmt::Display for TableName {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}.{}", self.database, self.table)
    }
}

/// Decides which tables a source reads, those that appear later included.
pub type TableFilter = Arc<dyn Fn(&TableName) -> bool + Send + Sync>;

#[async_trait]
pub trait Catalog: Send + Sync {
    async fn databases(&self) -> Result<Vec<String>>;

    async fn tables(&self) -> Result<Vec<TableName>>;

    /// The database that a name such as `default` stands for, unless a database has that name.
    fn stands_for(&self, _database: &str) -> Option<String> {
        None
    }

    fn source(self: Arc<Self>, filter: TableFilter) -> Arc<dyn Source>;
}

#[async_trait]
pub trait Source: Send + Sync {
    /// The keys that `METADATA` columns can name, with their own types.
    fn metadata_keys(&self) -> Vec<(&'static str, DataType)>;

    /// Whether its records can update and delete rows.
    fn is_change_stream(&self) -> bool;

    /// Asks its server for what [`Source::describe`] returns.
    async fn discover(&self) -> Result<()> {
        Ok(())
    }

    /// Why no one key holds for all of its tables.
    fn key_conflict(&self) -> Option<Error> {
        None
    }

    async fn problems(&self) -> Result<Vec<Problem>> {
        Ok(Vec::new())
    }

    /// For a change stream that can give just the rows that it amounts to now.
    fn current_rows(&self) -> Option<Arc<dyn Source>> {
        None
    }

    /// Its columns and its key, if it knows them without reading a record.
    fn describe(&self) -> Option<(Fields, Vec<String>)> {
        None
    }

    /// A way to decode the payload that was kept of a bad record, as the record number zero.
    fn revive(&self, _request: &ReadRequest, _record: &Rejected) -> Result<Revived> {
        Err(Error::new("this source's rejected records cannot be replayed").hint("RESNAPSHOT reads them again"))
    }

    /// The tables that it covers now.
    async fn tables(&self) -> Result<Vec<TableName>>;

    /// Whether several processes can share it out, through [`Source::join`].
    fn has_groups(&self) -> bool {
        false
    }

    /// Joins those who run `pipeline` into one table. `mark` tells that table from any other with such a pipeline.
    fn join(self: Arc<Self>, _pipeline: &str, _mark: &str) -> Result<Box<dyn Membership>> {
        Err(Error::internal("a source without groups is shared"))
    }

    /// Sends events until the read's end, or until `outlet` closes.
    async fn read(self: Arc<Self>, request: ReadRequest, outlet: Outlet) -> Result<()>;

    /// Asked before each commit: whether what was read up to these positions has turned out not to be what it seemed.
    /// If so, the engine drops it and reads again.
    async fn disowns(self: Arc<Self>, _advance: &Advance) -> bool {
        false
    }

    /// Reports what a pipeline has committed, for the source's own monitors. Nothing may depend on it arriving.
    async fn acknowledge(self: Arc<Self>, _pipeline: &str, _committed: &Advance) -> Result<()> {
        Ok(())
    }

    /// The positions that are still to be reached for all that it holds now.
    async fn horizon(self: Arc<Self>, request: ReadRequest) -> Result<Progress> {
        let ((outlet, mut events), mut horizon) = (Outlet::channel(4), Progress::new());
        let reading = self.read(request, outlet);
        let noting = async {
            while let Some(event) = events.recv().await {
                if let Event::Records(chunk) = event {
                    crate::progress::apply(&mut horizon, &chunk.advance(chunk.record_count())?);
                }
            }
            Ok(())
        };
        tokio::try_join!(reading, noting).map(|_| horizon)
    }

    /// Whether a split's `committed` position is at or past one of [`Source::horizon`].
    fn has_reached(&self, split: &str, committed: &Position, wanted: &Position) -> Result<bool>;
}

pub type Revived = Box<dyn Fn(&Arc<Shape>, &[u32]) -> Result<Decoded> + Send + Sync>;

/// What is kept of a bad record.
#[derive(Clone, Debug)]
pub struct Rejected {
    pub table: TableName,
    pub position: String,
    pub payload: String,
}

#[derive(Clone)]
pub struct ReadRequest {
    pub progress: Arc<Progress>,
    pub start: Start,
    /// Whether to follow the source for ever, or end with what it holds when the read begins.
    pub follow: bool,
    /// A longer record need not be held whole: it will be rejected.
    pub max_record_size: usize,
    /// The names of the source's columns, in order, if the user declared them.
    pub declared_columns: Vec<String>,
    /// The columns of the key, if the user declared one.
    pub declared_key: Vec<String>,
    /// The metadata keys that will be asked for.
    pub metadata_keys: Vec<String>,
    /// `None` for a read that stores nothing.
    pub pipeline: Option<Identity>,
    /// Whether no other source shares the progress.
    pub is_sole: bool,
    /// Whether the rows of different tables can replace each other, and so must keep their order.
    pub needs_total_order: bool,
    /// For a member of a group, the only splits that it reads. With [`Start::Configured`], its first event still says
    /// where all splits start, so that the first commit of any member settles that.
    pub share: Option<Splits>,
    /// About how many bytes the source may fetch ahead.
    pub read_ahead: usize,
}

/// Where a split without a stored position starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    /// Where the source's options say: the pipeline is new to this source.
    Configured,
    /// At its beginning: it appeared after the pipeline began.
    Beginning,
    /// At its beginning, and only to learn the schema: the read has no cause to warn of anything.
    Sample,
}

pub enum Event {
    Records(Arc<dyn Chunk>),
    /// Positions that moved without a record.
    Progress(Advance),
    /// Positions that moved past records of no concern to the pipeline. They are worth no commit of their own.
    Idle(Advance),
    /// How much the source holds beyond the events sent so far.
    Lag(Lag),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Lag {
    Records(u64),
    Bytes(u64),
}
