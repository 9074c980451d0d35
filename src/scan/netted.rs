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
    catalog::{DEFAULT_DATABASE, TableRef, pipelines::PipelineEntry, warehouse::Warehouse},
    pipeline::{
        collect::{Collected, Collector},
        memory::Memory,
        recipe::{Recipe, Stage},
        supervisor::{Goal, Pipeline, Run, presence::RUNNING},
    },
    query::explain,
};

/// The rows that `recipe` would leave in a table with `columns`, or in a new one if there are none.
pub async fn netted_table(
    recipe: Recipe,
    columns: &Fields,
    warehouse: &Arc<Warehouse>,
    (memory, pool): (Arc<Memory>, Arc<dyn MemoryPool>),
) -> Result<Arc<dyn TableProvider>> {
    let (stage, recipe) = (recipe.first_stage(columns).await?, Arc::new(recipe));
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
        let source = name.clone();
        let reservation = MemoryConsumer::new(&name).register(&self.pool);
        let collected = Arc::new(Mutex::new(Collected::new(
            self.stage.columns.clone(),
            self.stage.matching(&self.recipe)?,
            reservation,
        )));
        let entry = PipelineEntry {
            is_suspended: false,
            epoch: 0,
            sink: TableRef { catalog: None, database: DEFAULT_DATABASE.into(), table: name.clone() },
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
            after_checkpoint: None,
        };
        Run::aside(pipeline, &self.memory, CancellationToken::new()).await?;
        let (rows, unmatched) = {
            let mut collected = collected.lock();
            (collected.take_rows()?, collected.unmatched)
        };
        if unmatched > 0 {
            tracing::warn!(
                "{source}: {unmatched} of the updates and deletes found no row equal to their old values; declare the source with a PRIMARY KEY"
            );
        }
        Ok(rows)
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
