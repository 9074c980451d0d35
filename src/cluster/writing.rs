//! An executor writes rows to files that no commit names yet.

use std::sync::Arc;

use arrow::{array::RecordBatch, datatypes::Fields};
use datafusion::execution::memory_pool::MemoryLimit;
use freshet_api::{Error, Result, options::Entry, sink::Writer, types::Zone};
use freshet_storage::{
    COMPRESSION,
    address::{Address, SentAddress},
    write::{FileWriter, Layout},
};
use freshet_table::{Batches, DeltaStyle};
use futures::TryStreamExt;
use serde::{Deserialize, Serialize};

use super::{
    chore::of_pieces,
    wire::{Columns, to_json},
};
use crate::{
    incremental::{state_layout, weights},
    query::as_stored,
};

const WRITER_MEMORY: std::ops::RangeInclusive<usize> = 8 << 20..=128 << 20;

pub struct Destination {
    pub address: Address,
    pub columns: Fields,
    pub shape: Shape,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Shape {
    /// Data files of a Delta table, with the value of its option for the codec.
    Table { partition_by: Vec<String>, zone: String, compression: Option<String> },
    /// A run of incremental state.
    State,
}

#[derive(Serialize, Deserialize)]
pub struct Writing {
    pub address: SentAddress,
    pub columns: Columns,
    pub shape: Shape,
}

impl Writing {
    /// Gives a piece for each file: its `StagedFile`.
    pub async fn write(self: Arc<Self>, mut batches: Batches, limit: MemoryLimit) -> Result<RecordBatch> {
        let (store, Columns(columns)) = (self.address.open()?, &self.columns);
        let (mut layout, zone) = match &self.shape {
            Shape::State => (state_layout(store), None),
            Shape::Table { partition_by, zone, compression } => {
                let options = compression.iter().map(|codec| Entry::new(COMPRESSION.key, codec, "".as_ref())).collect();
                let (style, zone) = (DeltaStyle(partition_by.clone()), Zone::parse(zone).map_err(Error::internal)?);
                (Layout::new(store, Arc::new(style), freshet_storage::compression(&options)?), Some(zone))
            }
        };
        if self.address.place().folder().is_some() {
            layout.least_part = 0;
        }
        let memory = if let MemoryLimit::Finite(bytes) = limit { bytes / 4 } else { usize::MAX };
        let mut writer = FileWriter::new(layout, memory.clamp(*WRITER_MEMORY.start(), *WRITER_MEMORY.end()));
        while let Some(rows) = batches.try_next().await? {
            match &zone {
                _ if rows.num_rows() == 0 => {}
                Some(zone) => writer.write(as_stored(&rows, columns, zone)?).await?,
                None => writer.write(weights::recast(&rows, columns)?).await?,
            }
        }
        of_pieces(&writer.finish().await?.iter().map(to_json).collect::<Result<Vec<_>>>()?)
    }
}
