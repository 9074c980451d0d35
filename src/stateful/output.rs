//! Hands a query's rows and changes to its sink.

use arrow::{array::RecordBatch, datatypes::Fields};
use freshet_api::{
    Error, Result,
    change::{ChangeRows, Matching, check_key},
    sink::{Sink, StagedFile},
    types::{self, Zone, convert},
};
use freshet_table::Batches;
use futures::TryStreamExt;

use crate::{
    incremental::weights,
    pipeline::{memory::Memory, writers::Writers},
    query::relabel,
};

/// So that a sink can write a large change out bit by bit.
const ROWS_AT_ONCE: usize = 65_536;

/// What a sink can do.
#[derive(Clone, Copy)]
pub struct Output {
    /// Whether it takes changes, and not only new rows.
    pub takes_changes: bool,
    pub is_topic: bool,
    /// Whether it keeps nothing.
    pub is_blackhole: bool,
}

/// The rows of one commit, on their way.
pub(super) struct Delivery<'a> {
    pub sink: &'a mut dyn Sink,
    pub memory: &'a Memory,
    pub output: Output,
    /// Those that the sink is to have.
    pub columns: &'a Fields,
    pub key: &'a [String],
    pub zone: &'a Zone,
    pub files: Vec<StagedFile>,
    pub count: u64,
}

impl Delivery<'_> {
    /// `names` are the sink's columns for the first of `rows`.
    pub fn conform(&self, rows: &RecordBatch, names: &[String]) -> Result<RecordBatch> {
        let rows = relabel(&rows.project(&(0..names.len()).collect::<Vec<_>>())?, names)?;
        let rows =
            convert::batch(&rows, self.columns, self.zone).and_then(|rows| check_key(&rows, self.key).map(|()| rows));
        rows.map_err(|why| Error::new(format!("a row of the result does not fit: {why}")))
    }

    pub async fn add(&mut self, mut batches: Batches, names: &[String]) -> Result<()> {
        let mut writers = Writers::new(self.sink, self.memory);
        while let Some(rows) = batches.try_next().await? {
            let rows = self.conform(&rows, names)?;
            if !self.key.is_empty() {
                self.apply(&rows, true).await?;
            } else if rows.num_rows() > 0 {
                self.count += rows.num_rows() as u64;
                writers.write(rows).await?;
            }
        }
        self.files.extend(writers.finish().await?);
        Ok(())
    }

    /// Both have the sink's columns. A row that is in both stays as it is.
    pub async fn replace(&mut self, old: &RecordBatch, new: &RecordBatch) -> Result<()> {
        let change = weights::difference(new, old)?;
        if weights::removes(&change) && !self.output.takes_changes {
            return Err(
                Error::new("the result has lost rows, which this sink cannot take back").hint(super::START_ANEW)
            );
        }
        // A key's old row goes before its new one comes.
        self.apply(&weights::side(&change, -1)?, false).await?;
        match weights::side(&change, 1)? {
            added if self.output.takes_changes => self.apply(&added, true).await,
            added => {
                let names: Vec<_> = self.columns.iter().map(|column| column.name().clone()).collect();
                self.add(Box::pin(futures::stream::iter([Ok(added)])), &names).await
            }
        }
    }

    pub async fn apply(&mut self, rows: &RecordBatch, inserts: bool) -> Result<()> {
        let matching =
            if self.key.is_empty() { Matching::Row { ignored: Vec::new() } } else { Matching::Key(self.key.to_vec()) };
        let (all, compared, how) =
            (types::relaxed(self.columns), matching.columns(self.columns), self.memory.merging(matching));
        self.count += rows.num_rows() as u64;
        for start in (0..rows.num_rows()).step_by(ROWS_AT_ONCE) {
            let count = ROWS_AT_ONCE.min(rows.num_rows() - start);
            let side = |columns, is_wanted: bool| {
                convert::batch(&rows.slice(start, if is_wanted { count } else { 0 }), columns, self.zone)
                    .map_err(Error::internal)
            };
            let (inserted, removed) = (side(&all, inserts)?, side(&compared, !inserts)?);
            let changes = ChangeRows { inserted, removed, inserts: vec![inserts; count], unchanged: Vec::new() };
            self.sink.apply(changes, self.columns, &how).await?;
        }
        Ok(())
    }
}
