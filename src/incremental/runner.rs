//! Runs the plans of one refresh within its memory, and counts what they read.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicU64, Ordering},
};

use arrow::{
    array::RecordBatch,
    datatypes::{Fields, SchemaRef},
};
use datafusion::{
    catalog::streaming::StreamingTable,
    datasource::{physical_plan::FileScanConfig, source::DataSourceExec},
    error::DataFusionError,
    execution::{
        SendableRecordBatchStream, SessionState, TaskContext,
        memory_pool::{MemoryConsumer, MemoryReservation},
    },
    logical_expr::LogicalPlan,
    physical_plan::{ExecutionPlan, execute_stream, stream::RecordBatchStreamAdapter, streaming::PartitionStream},
};
use freshet_api::{Error, Result, sink::StagedFile, types};
use freshet_table::Batches;
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;

use super::{plans, weights};
use crate::{
    cluster::{Destination, Remote},
    query::{explain, name_failures},
};

/// About how much larger rows are in memory than in a file.
pub(super) const EXPANSION: usize = 4;
/// The memory of rows that may be read or written beside a refresh's plans.
pub(super) const LIGHT: usize = 8 << 20;

pub struct Runner {
    pub(super) session: SessionState,
    /// Rows that were held count until the refresh ends.
    pub(super) memory: Holdings,
    /// Making one copies the session's functions.
    context: OnceLock<Arc<TaskContext>>,
    started: Mutex<Vec<Arc<dyn ExecutionPlan>>>,
    pub(super) read_outside_plans: Arc<AtomicU64>,
    /// How many pieces of a lookup are read at once.
    pub parallelism: usize,
    /// Whether an error is to say which expression has failed.
    pub names_failures: bool,
    /// Where plans run, if not here.
    pub cluster: Option<Remote>,
}

fn rows_scanned(plan: &Arc<dyn ExecutionPlan>) -> u64 {
    let scan = plan.downcast_ref::<DataSourceExec>().filter(|scan| scan.data_source().is::<FileScanConfig>());
    let own = scan.and_then(|scan| scan.metrics()?.output_rows()).unwrap_or_default();
    own as u64 + plan.children().into_iter().map(rows_scanned).sum::<u64>()
}

impl Runner {
    pub fn new(mut session: SessionState) -> Self {
        // Rows that were held or stored are all nullable, whatever the plan that gave them knew.
        session.config_mut().options_mut().execution.skip_physical_aggregate_schema_check = true;
        let memory = MemoryConsumer::new("refresh").register(&session.runtime_env().memory_pool);
        let parallelism = session.config().target_partitions();
        Self {
            session,
            memory: Holdings(memory),
            context: OnceLock::new(),
            started: Mutex::default(),
            read_outside_plans: Arc::default(),
            parallelism,
            names_failures: false,
            cluster: None,
        }
    }

    /// Spreading a few rows over the cores costs more than it saves.
    pub(super) fn run_plans_on_one_core(&mut self) {
        self.session.config_mut().options_mut().execution.target_partitions = 1;
        self.context.take();
    }

    /// The rows that were decoded from the sources, and from copies of them.
    pub fn rows_read(&self) -> u64 {
        self.read_outside_plans.load(Ordering::Relaxed)
            + self.started.lock().iter().map(rows_scanned).sum::<u64>()
            + self.cluster.as_ref().map_or(0, Remote::rows_read)
    }

    /// Has the cluster write the rows of `plan`.
    pub async fn write_there(&self, plan: &LogicalPlan, to: Destination) -> Result<Vec<StagedFile>> {
        let cluster = self.cluster.as_ref().ok_or_else(|| Error::internal("a write without its cluster"))?;
        cluster.write(plan, &self.session, to).await
    }

    pub async fn stream(&self, plan: &LogicalPlan) -> Result<Batches> {
        if let Some(cluster) = &self.cluster {
            return cluster.rows(plan, &self.session).await;
        }
        let named =
            self.names_failures.then(|| name_failures(plan.clone(), &self.session)).transpose().map_err(explain)?;
        let plan = named.as_ref().unwrap_or(plan);
        let physical = self.session.query_planner().create_physical_plan(plan, &self.session).await.map_err(explain)?;
        self.started.lock().push(Arc::clone(&physical));
        let context = Arc::clone(self.context.get_or_init(|| self.session.task_ctx()));
        Ok(execute_stream(physical, context).map_err(explain)?.map_err(explain).boxed())
    }

    pub(super) fn has_room_for(&self, bytes: usize) -> bool {
        self.memory.apart().reserve(bytes).is_ok()
    }

    /// Whether its plans would not miss the memory of work that is [`LIGHT`].
    pub(super) fn has_ample_room(&self) -> bool {
        self.has_room_for(4 * LIGHT)
    }

    pub async fn collect(&self, batches: Batches, columns: &Fields) -> Result<RecordBatch> {
        self.memory.collect(batches, columns).await
    }

    pub async fn hold(&self, plan: &LogicalPlan) -> Result<RecordBatch> {
        self.collect(self.stream(plan).await?, &plans::columns_of(plan)).await
    }
}

/// Counts rows that are held against a refresh's memory, until it is dropped.
pub(super) struct Holdings(MemoryReservation);

impl Holdings {
    pub fn apart(&self) -> Self {
        Self(self.0.new_empty())
    }

    /// Joining the batches, and netting them, takes as much again each.
    fn reserve(&self, bytes: usize) -> Result<()> {
        self.0.try_grow(bytes * 3).map_err(explain)
    }

    pub async fn collect(&self, mut batches: Batches, columns: &Fields) -> Result<RecordBatch> {
        let (mut held, mut size) = (Vec::new(), 0);
        while let Some(rows) = batches.try_next().await? {
            let bytes = weights::size_of_rows(&rows)?;
            self.reserve(bytes)?;
            size += bytes;
            held.push(rows);
        }
        self.0.shrink(size * 2);
        weights::concat(columns, &held)
    }
}

pub(super) type Opener = Arc<dyn Fn() -> Batches + Send + Sync>;

struct Piece(SchemaRef, Opener);

/// A plan that reads each of `pieces` whenever it runs.
pub(super) fn streamed(columns: &Fields, pieces: Vec<Opener>) -> Result<LogicalPlan> {
    if pieces.is_empty() {
        return plans::nothing(columns);
    }
    let schema = types::schema(columns);
    let pieces = pieces.into_iter().map(|open| Arc::new(Piece(Arc::clone(&schema), open)) as _).collect();
    plans::scan(Arc::new(StreamingTable::try_new(schema, pieces).map_err(explain)?), None, Vec::new())
}

impl PartitionStream for Piece {
    fn schema(&self) -> &SchemaRef {
        &self.0
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let columns = self.0.fields().clone();
        let batches = self.1().map(move |rows| weights::recast(&rows?, &columns));
        let batches = batches.map_err(|error| DataFusionError::External(error.into()));
        Box::pin(RecordBatchStreamAdapter::new(Arc::clone(&self.0), batches))
    }
}

impl std::fmt::Debug for Piece {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str("piece")
    }
}
