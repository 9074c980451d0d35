//! An outside source as a table of what it holds now.

use std::sync::Arc;

use arrow::{array::RecordBatch, datatypes::SchemaRef};
use datafusion::{
    catalog::{TableProvider, streaming::StreamingTable},
    error::DataFusionError,
    execution::{SendableRecordBatchStream, TaskContext},
    physical_plan::{stream::RecordBatchStreamAdapter, streaming::PartitionStream},
};
use freshet_api::{
    Error, Result,
    shape::Shape,
    source::{Chunk, Event, Start},
    types,
};
use futures::TryStreamExt;

use crate::{
    pipeline::{input::Input, options::ErrorMode, recipe::Lore},
    query::explain,
};

/// A bad record fails the scan if `strict`, or if the source's options say so. Otherwise it gives a warning.
pub fn source_table(
    input: &Arc<Input>,
    columns: &arrow::datatypes::Fields,
    strict: bool,
) -> Result<Arc<dyn TableProvider>> {
    let schema = types::schema(&input.raw_columns(columns));
    let shape = Arc::new(Shape::new(columns, Arc::new(input.fixed_rules())));
    let strict = input.options.error_mode.map_or(strict, |mode| mode == ErrorMode::Fail);
    let scan = SourceScan { input: Arc::clone(input), schema: Arc::clone(&schema), shape, strict };
    Ok(Arc::new(StreamingTable::try_new(schema, vec![Arc::new(scan)]).map_err(explain)?))
}

#[derive(Clone)]
struct SourceScan {
    input: Arc<Input>,
    schema: SchemaRef,
    shape: Arc<Shape>,
    strict: bool,
}

impl SourceScan {
    fn rows(&self, member: usize, chunk: &dyn Chunk) -> Result<RecordBatch> {
        let decoded = chunk.decode(&self.shape, &(0..chunk.record_count()).collect::<Vec<_>>())?;
        for (record, fault) in &decoded.rejected {
            if self.strict || fault.stops {
                let hint = "mend the record, or pass over it with /*+ OPTIONS('errors.mode' = 'reject') */";
                return Err(Error::new(format!("bad record: {}", fault.reason))
                    .place(chunk.position(*record))
                    .hint(hint));
            }
            tracing::warn!("{}: left out: {}", chunk.position(*record), fault.reason);
        }
        let rows = self.input.assemble(
            (member, chunk),
            &decoded,
            0..decoded.records.len(),
            self.schema.fields(),
            &Lore::default(),
        );
        rows.map_err(|why| Error::new(format!("bad record in `{}`: {why}", chunk.origin())))
    }
}

impl PartitionStream for SourceScan {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let scan = self.clone();
        let rows =
            self.input.events(Arc::default(), Start::Configured, false).try_filter_map(move |(member, event)| {
                std::future::ready(if let Event::Records(chunk) = event {
                    scan.rows(member, &*chunk).map(Some)
                } else {
                    Ok(None)
                })
            });
        let rows = rows.map_err(|error| DataFusionError::External(error.into()));
        Box::pin(RecordBatchStreamAdapter::new(Arc::clone(&self.schema), rows))
    }
}

impl std::fmt::Debug for SourceScan {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str(&self.input.origin.name)
    }
}
