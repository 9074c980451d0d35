//! A sink that keeps in memory the rows that a change stream amounts to, for a query that reads it once.

use std::{collections::HashMap, sync::Arc};

use arrow::{
    array::RecordBatch,
    compute::{filter_record_batch, not},
    datatypes::Fields,
};
use async_trait::async_trait;
use datafusion::execution::memory_pool::MemoryReservation;
use freshet_api::{
    Error, Result,
    change::{ChangeRows, Matching},
    sink::{Checkpoint, Merging, Outcome, Restored, RowFilter, Sink, Writer},
    types::ColumnPath,
};
use freshet_storage::{collapse::Buffer, digest::Digester};
use parking_lot::Mutex;

use super::blackhole::Blackhole;

/// Changes are netted out whenever they have doubled, from this size on.
const WORTH_NETTING: usize = 16 << 20;

pub struct Collected {
    columns: Fields,
    matching: Matching,
    changes: Buffer,
    netted_size: usize,
    cleared: Option<RowFilter>,
    memory: MemoryReservation,
    /// The old values that no row was equal to.
    pub unmatched: u64,
}

impl Collected {
    pub fn new(columns: Fields, matching: Matching, memory: MemoryReservation) -> Self {
        Self { columns, matching, changes: Buffer::default(), netted_size: 0, cleared: None, memory, unmatched: 0 }
    }

    pub fn take_rows(&mut self) -> Result<Vec<RecordBatch>> {
        let digester = Digester::new(&format!("{:?}", std::time::Instant::now()), self.matching.columns(&self.columns));
        let netted = std::mem::take(&mut self.changes).collapse(&self.columns, &digester, self.matching.is_keyed())?;
        if !self.matching.is_keyed() {
            self.unmatched += netted.removals.iter().map(|removal| u64::from(removal.count)).sum::<u64>();
        }
        let (cleared, mut batches) = (self.cleared.take(), Vec::new());
        for batch in 0..netted.batch_count() {
            let rows = netted.rows(batch, &HashMap::new())?;
            batches.push(match &cleared {
                Some(cleared) => filter_record_batch(&rows, &not(&cleared.test(&rows))?)?,
                None => rows,
            });
        }
        batches.retain(|rows| rows.num_rows() > 0);
        Ok(batches)
    }

    fn push(&mut self, changes: ChangeRows) -> Result<()> {
        if self.cleared.is_some() || self.changes.size() > WORTH_NETTING.max(2 * self.netted_size) {
            self.take_rows()?.into_iter().for_each(|rows| self.changes.push(ChangeRows::inserting(rows)));
            self.netted_size = self.changes.size();
        }
        self.changes.push(changes);
        self.memory.try_resize(self.changes.size()).map_err(|_| {
            Error::new("the rows of the change stream need more memory than the query may have")
                .hint("mirror it with CREATE TABLE .. AS TABLE and query that, or raise --memory-limit")
        })
    }
}

pub struct Collector {
    collected: Arc<Mutex<Collected>>,
    positions: Blackhole,
}

impl Collector {
    pub fn new(collected: &Arc<Mutex<Collected>>) -> Self {
        Self { collected: Arc::clone(collected), positions: Blackhole::new(collected.lock().columns.clone()) }
    }
}

#[async_trait]
impl Sink for Collector {
    async fn restore(&mut self) -> Result<Restored> {
        self.collected.lock().changes = Buffer::default();
        self.positions.restore().await
    }

    fn writer(&self, memory: usize) -> Box<dyn Writer> {
        self.positions.writer(memory)
    }

    async fn holds_wide_integers(&mut self, _: &ColumnPath) -> Result<bool> {
        Ok(false)
    }

    async fn apply(&mut self, changes: ChangeRows, _: &Fields, _: &Merging) -> Result<bool> {
        self.collected.lock().push(changes).map(|()| false)
    }

    fn clear(&mut self, rows: RowFilter) {
        let mut collected = self.collected.lock();
        match &mut collected.cleared {
            Some(earlier) => earlier.values.extend(rows.values),
            none => *none = Some(rows),
        }
    }

    /// It keeps no position, so a run that starts again reads everything again.
    async fn commit(&mut self, _: Checkpoint) -> Result<Outcome> {
        Ok(Outcome::Committed)
    }
}
