//! A change stream as a table of the rows that it amounts to now. It is read by a pipeline whose sink is in memory.

use std::{sync::Arc, time::Duration};

use arrow::{
    array::RecordBatch,
    datatypes::{Fields, SchemaRef},
};
use datafusion::{
    catalog::{TableProvider, streaming::StreamingTable},
    error::DataFusionError,
    execution::{
        SendableRecordBatchStream, TaskContext,
        memory_pool::{MemoryConsumer, MemoryPool},
    },
    physical_plan::{stream::RecordBatchStreamAdapter, streaming::PartitionStream},
};
use freshet_api::{Error, Result, types};
use futures::{TryStreamExt, stream};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::{
    catalog::{DEFAULT_DATABASE, TableRef, store::PipelineEntry, warehouse::Warehouse},
    pipeline::{
        collect::{Collected, Collector},
        input::Input,
        memory::Memory,
        recipe::{Keys, Recipe, Stage},
        sample::{columns_for_query, source_key},
        supervisor::{Goal, Pipeline, RUNNING, Run},
    },
    query::explain,
};

/// Rows are matched by `key`, or without one by the source's own.
pub async fn netted_table(
    input: Arc<Input>,
    key: &[String],
    warehouse: &Arc<Warehouse>,
    (memory, pool): (Arc<Memory>, Arc<dyn MemoryPool>),
) -> Result<Arc<dyn TableProvider>> {
    let source_columns = columns_for_query(&input, &Fields::empty()).await?;
    let source = if key.is_empty() { source_key(&input).await?.unwrap_or_default() } else { key.to_vec() };
    let is_declared = !key.is_empty() || !input.origin.key.is_empty();
    let keys = Keys { table: input.with_origin_columns(&source), source, is_declared };
    let recipe = Arc::new(Recipe { keys, source_columns, is_frozen: true, ..Recipe::new(input) });
    let stage = recipe.first_stage(&Fields::empty()).await?;
    let schema = types::schema(&types::relaxed(&stage.columns));
    let scan =
        NettedScan { recipe, stage, schema: Arc::clone(&schema), warehouse: Arc::clone(warehouse), memory, pool };
    Ok(Arc::new(StreamingTable::try_new(schema, vec![Arc::new(scan)]).map_err(explain)?))
}

#[derive(Clone)]
struct NettedScan {
    recipe: Arc<Recipe>,
    stage: Stage,
    schema: SchemaRef,
    warehouse: Arc<Warehouse>,
    memory: Arc<Memory>,
    pool: Arc<dyn MemoryPool>,
}

impl NettedScan {
    async fn rows(self) -> Result<Vec<RecordBatch>> {
        let name = self.recipe.input.origin.name.clone();
        let reservation = MemoryConsumer::new(&name).register(&self.pool);
        let collected = Arc::new(Mutex::new(Collected::new(
            self.stage.columns.clone(),
            self.stage.matching(&self.recipe)?,
            reservation,
        )));
        let entry = PipelineEntry {
            sink: TableRef { database: DEFAULT_DATABASE.into(), table: name.clone() },
            progress_key: String::new(),
            source: name.clone(),
            name,
            state: RUNNING.into(),
            error: None,
            statement: None,
        };
        let pipeline = Pipeline {
            entry,
            recipe: self.recipe,
            sink: Box::new(Collector::new(&collected)),
            is_durable: false,
            definition: Default::default(),
            checkpoint_interval: Duration::from_secs(3600),
            goal: Goal::CatchUp,
            warehouse: self.warehouse,
        };
        Run::aside(pipeline, &self.memory, CancellationToken::new()).await?;
        collected.lock().take_rows()
    }
}

impl PartitionStream for NettedScan {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let rows =
            stream::once(self.clone().rows()).map_ok(|batches| stream::iter(batches.into_iter().map(Ok))).try_flatten();
        let rows = rows.map_err(|error: Error| DataFusionError::External(error.into()));
        Box::pin(RecordBatchStreamAdapter::new(Arc::clone(&self.schema), rows))
    }
}

impl std::fmt::Debug for NettedScan {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str(&self.recipe.input.origin.name)
    }
}
