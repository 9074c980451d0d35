//! Adds a change to a stored node's runs. Runs are merged like the digits of a counter.

use std::sync::Arc;

use arrow::{
    array::RecordBatch,
    compute::{SortColumn, lexsort_to_indices, take_record_batch},
    datatypes::Fields,
};
use freshet_api::Result;
use futures::StreamExt;
use tokio_util::task::AbortOnDropHandle;

use super::{
    Node, Runner, State, plans,
    runner::{EXPANSION, LIGHT},
    state::{PAGE_ROWS, Run, read, sortable},
    weights,
};
use crate::threads::spawn_beside;

/// Gives the runs that a node has with its change.
pub(super) type Appending = AbortOnDropHandle<Result<Vec<Run>>>;

/// How a node's rows are stored.
pub(super) struct Shelf {
    pub id: usize,
    /// With the weight.
    columns: Fields,
    /// Those of the columns that a run is sorted by.
    order: Vec<usize>,
}

impl Shelf {
    pub fn of(node: &Node, keys: &[String]) -> Self {
        Self { id: node.id, columns: plans::with_weight(&node.columns), order: sortable(node, keys).collect() }
    }
}

impl State {
    /// The runs that stay as they are, and the files of those that a change of `rows` is merged with.
    fn divide(&self, id: usize, mut rows: u64, has_room_for: impl Fn(usize) -> bool) -> (Vec<Run>, Run) {
        let (mut kept, mut merged, mut memory) = (self.files.0.get(&id).cloned().unwrap_or_default(), Vec::new(), 0);
        while let Some(run) = kept.last() {
            let own_rows: u64 = run.iter().map(|file| file.rows).sum();
            let with_it = memory + run.iter().map(|file| file.size as usize * EXPANSION).sum::<usize>();
            let is_due = own_rows <= 2 * rows + PAGE_ROWS as u64 && run.iter().all(|file| file.epoch == self.epoch);
            if !is_due || !has_room_for(with_it) {
                break;
            }
            merged.splice(..0, kept.pop().unwrap_or_default());
            (rows, memory) = (rows + own_rows, with_it);
        }
        (kept, merged)
    }

    /// Whether a change can be added while plans still run.
    pub(super) fn is_light(&self, shelf: &Shelf, change: &RecordBatch, runner: &Runner) -> bool {
        let rows = change.num_rows().max(1);
        let merged: u64 = self.divide(shelf.id, rows as u64, |_| true).1.iter().map(|file| file.rows).sum();
        let size = weights::size_of_rows(change).map(|size| size.div_ceil(rows) * (rows + merged as usize));
        size.is_ok_and(|size| size <= LIGHT) && runner.has_ample_room()
    }

    /// Starts writing a change, on another core.
    pub(super) fn append(&self, shelf: Shelf, change: RecordBatch, runner: &Runner) -> Appending {
        let (mut runs, merged) = self.divide(shelf.id, change.num_rows() as u64, |size| runner.has_room_for(size));
        let memory = runner.memory.apart();
        let state = Self { epoch: self.epoch, ..Self::new(Arc::clone(&self.store), Default::default()) };
        spawn_beside(async move {
            let (columns, mut change) = (&shelf.columns, change);
            if !merged.is_empty() {
                let older = memory.collect(read(&state.store, merged, columns), columns).await?;
                change = weights::net(weights::concat(columns, &[older, change])?)?;
            }
            runs.extend(state.write_in_order(&shelf, change).await?);
            Ok(runs)
        })
    }

    pub(super) async fn write_in_order(&self, shelf: &Shelf, mut change: RecordBatch) -> Result<Option<Run>> {
        if change.num_rows() == 0 {
            return Ok(None);
        }
        let column = |index: &usize| SortColumn { values: Arc::clone(change.column(*index)), options: None };
        let order: Vec<_> = shelf.order.iter().map(column).collect();
        if !order.is_empty() {
            change = take_record_batch(&change, &lexsort_to_indices(&order, None)?)?;
        }
        self.write(futures::stream::iter([Ok(change)]).boxed(), &shelf.columns).await.map(Some)
    }
}
