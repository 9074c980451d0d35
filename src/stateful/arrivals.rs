//! When each row of an internal table arrived. That is its processing time, and what it expires by.

use std::{collections::HashSet, sync::Arc};

use arrow::{
    array::{ArrayRef, AsArray, Int64Array, RecordBatch},
    datatypes::{DataType, FieldRef, Fields, Int64Type},
};
use async_trait::async_trait;
use freshet_api::{
    Error, Result,
    change::{ChangeRows, Matching},
    progress::Advance,
    sink::{Checkpoint, Merging, Outcome, Restored, RowFilter, Sink, Writer},
    types::{self, ColumnPath},
};
use freshet_storage::{Compression, read::Pick};
use freshet_table::{DataFile, Slice, Table, TableSink};
use futures::TryStreamExt;
use roaring::RoaringBitmap;
use serde::{Deserialize, Serialize};

/// In microseconds since 1970, and higher in each row than in the one before.
pub const ARRIVAL: &str = "_freshet_arrival";
pub const PROGRESS_KEY: &str = "(input)";
const NOTE_KEY: &str = "arrivals";

/// What is stored with each commit of an internal table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Arrivals {
    pub last: i64,
    /// How often rows were removed to be read again.
    pub resets: u64,
}

impl Arrivals {
    pub fn of(note: Option<&serde_json::Value>) -> Result<Self> {
        let stored = note.and_then(|note| note.get(NOTE_KEY));
        stored.map_or(Ok(Self::default()), |stored| Self::deserialize(stored).map_err(Error::internal))
    }
}

fn column() -> FieldRef {
    types::nullable(ARRIVAL, DataType::Int64)
}

/// The rows of a file that arrived after `moment`.
pub async fn arrived_after(table: &Table, file: &DataFile, moment: i64) -> Result<RoaringBitmap> {
    let mut batches = table.rows(&Slice { file: file.clone(), pick: Pick::all() }, &vec![column()].into(), 0).await?;
    let (mut later, mut numbers) = (RoaringBitmap::new(), 0..);
    while let Some(rows) = batches.try_next().await? {
        let arrivals = rows.column(0).as_primitive::<Int64Type>().values().iter().zip(&mut numbers);
        later.extend(arrivals.filter(|(arrival, _)| **arrival > moment).map(|(_, number)| number));
    }
    Ok(later)
}

/// The rows that `now` has gained over `then`, whose last arrived at `moment`. The log's added files would not do, since
/// a row that was compacted and then copied is in two of them.
pub async fn arrived_since(now: &mut Table, mut then: Table, moment: i64) -> Result<Vec<Slice>> {
    let known: HashSet<_> = then.files().await?.into_iter().map(|file| file.path).collect();
    let mut slices = Vec::new();
    for file in now.files().await?.into_iter().filter(|file| !known.contains(&file.path)) {
        let live = now.live(&file).await?.pick.rows(now.row_count(&file).await?);
        let new = live & arrived_after(now, &file, moment).await?;
        slices.extend((!new.is_empty()).then(|| Slice { file, pick: Pick::Only(Arc::new(new)) }));
    }
    Ok(slices)
}

/// An internal table as a sink. Its pipeline does not see the column of arrivals.
pub struct Stamped {
    sink: TableSink,
    arrivals: Arrivals,
}

impl Stamped {
    pub fn new(table: Table) -> Self {
        Self { sink: TableSink::new(table, PROGRESS_KEY, Compression::SNAPPY), arrivals: Arrivals::default() }
    }

    /// The table's columns, for a pipeline with these.
    pub fn columns(own: &Fields) -> Fields {
        [column()].into_iter().chain(own.iter().cloned()).collect()
    }

    pub fn own_columns(table: &Fields) -> Fields {
        table.iter().filter(|column| column.name() != ARRIVAL).cloned().collect()
    }
}

#[async_trait]
impl Sink for Stamped {
    async fn restore(&mut self) -> Result<Restored> {
        let restored = self.sink.restore().await?;
        self.arrivals = Arrivals::of(restored.note.as_ref())?;
        Ok(Restored { columns: Self::own_columns(&restored.columns), ..restored })
    }

    fn admit(&mut self, rows: RecordBatch) -> Result<RecordBatch> {
        let (count, now) = (rows.num_rows() as i64, chrono::Utc::now().timestamp_micros());
        let first = (now - count).max(self.arrivals.last + 1);
        self.arrivals.last = first + count - 1;
        let stamps: ArrayRef = Arc::new(Int64Array::from_iter_values(first..first + count));
        Ok(types::batch(
            &Self::columns(rows.schema_ref().fields()),
            [&[stamps], rows.columns()].concat(),
            rows.num_rows(),
        )?)
    }

    fn writer(&self, memory: usize) -> Box<dyn Writer> {
        self.sink.writer(memory)
    }

    async fn holds_wide_integers(&mut self, path: &ColumnPath) -> Result<bool> {
        self.sink.holds_wide_integers(path).await
    }

    async fn apply(&mut self, changes: ChangeRows, columns: &Fields, how: &Merging) -> Result<bool> {
        let (inserted, mut how) = (self.admit(changes.inserted)?, how.clone());
        if let Matching::Row { ignored } = &mut how.matching {
            ignored.push(ARRIVAL.into());
        }
        self.sink.apply(ChangeRows { inserted, ..changes }, &Self::columns(columns), &how).await
    }

    fn clear(&mut self, rows: RowFilter) {
        self.arrivals.resets += 1;
        self.sink.clear(rows);
    }

    async fn commit(&mut self, mut checkpoint: Checkpoint) -> Result<Outcome> {
        checkpoint.note[NOTE_KEY] = serde_json::to_value(self.arrivals).map_err(Error::internal)?;
        checkpoint.columns = Self::columns(&checkpoint.columns);
        self.sink.commit(checkpoint).await
    }

    async fn bookmark(&mut self, advance: &Advance) -> Result<Outcome> {
        self.sink.bookmark(advance).await
    }

    async fn settle(&mut self) {
        self.sink.settle().await;
    }
}
