//! Our one plan node for what executors do with files and sent rows.
//!
//! Ballista divides only DataFusion's own leaves among tasks. So a scan is a chore over rows in memory, each of which
//! describes a piece to read.

use std::{fmt, sync::Arc};

use arrow::{
    array::{ArrayRef, AsArray, LargeBinaryArray, RecordBatch},
    datatypes::{DataType, Fields},
};
use datafusion::{
    common::{Statistics, stats::Precision, tree_node::TreeNodeRecursion},
    datasource::memory::MemorySourceConfig,
    execution::{SendableRecordBatchStream, TaskContext},
    physical_expr::EquivalenceProperties,
    physical_plan::{
        DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, Partitioning, PhysicalExpr,
        PlanProperties, StatisticsArgs,
        empty::EmptyExec,
        execution_plan::{Boundedness, EmissionType},
        metrics::{ExecutionPlanMetricsSet, MetricBuilder, MetricsSet},
        stream::RecordBatchStreamAdapter,
    },
};
use freshet_api::{Result, types};
use freshet_table::Batches;
use futures::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use super::{
    failure::external,
    reading::Reading,
    wire::{Columns, unpack},
    writing::Writing,
};
use crate::{incremental::weights::recast, query::explain};

/// The metric of the rows that were decoded from the sources.
pub const ROWS_READ: &str = "freshet_rows_read";

#[derive(Serialize, Deserialize)]
pub struct Chore {
    /// Those of its result.
    pub columns: Columns,
    pub kind: Kind,
}

#[derive(Serialize, Deserialize)]
pub enum Kind {
    /// Each piece is rows that the caller held.
    Unpack,
    Read(Arc<Reading>),
    Write(Arc<Writing>),
}

/// About how much a leaf gives. By this, a join picks the side that it holds in memory.
#[derive(Clone, Copy, Default)]
pub struct Volume {
    pub rows: u64,
    pub bytes: u64,
}

pub struct ChoreExec {
    pub chore: Arc<Chore>,
    input: Arc<dyn ExecutionPlan>,
    volume: Option<Volume>,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
}

pub fn piece_columns() -> Fields {
    vec![types::nullable("piece", DataType::LargeBinary)].into()
}

pub fn of_pieces(pieces: &[Vec<u8>]) -> Result<RecordBatch> {
    let values: ArrayRef = Arc::new(LargeBinaryArray::from_iter_values(pieces));
    Ok(types::batch(&piece_columns(), vec![values], pieces.len())?)
}

pub fn pieces_in(rows: &RecordBatch) -> impl Iterator<Item = &[u8]> {
    rows.columns().iter().filter_map(|values| values.as_binary_opt::<i64>()).flatten().flatten()
}

impl Chore {
    /// A leaf with a partition for each group of pieces.
    pub fn over(self, groups: &[Vec<Vec<u8>>], volume: Volume) -> Result<Arc<dyn ExecutionPlan>> {
        let groups = groups.iter().filter(|pieces| !pieces.is_empty());
        let groups = groups.map(|pieces| Ok(vec![of_pieces(pieces)?])).collect::<Result<Vec<_>>>()?;
        if groups.is_empty() {
            return Ok(Arc::new(EmptyExec::new(types::schema(&self.columns.0))));
        }
        let pieces =
            MemorySourceConfig::try_new_exec(&groups, types::schema(&piece_columns()), None).map_err(explain)?;
        Ok(Arc::new(ChoreExec { volume: Some(volume), ..ChoreExec::new(Arc::new(self), pieces) }))
    }
}

impl ChoreExec {
    pub fn new(chore: Arc<Chore>, input: Arc<dyn ExecutionPlan>) -> Self {
        let properties = PlanProperties::new(
            EquivalenceProperties::new(types::schema(&chore.columns.0)),
            Partitioning::UnknownPartitioning(input.output_partitioning().partition_count()),
            EmissionType::Incremental,
            Boundedness::Bounded,
        );
        Self { chore, input, volume: None, properties: Arc::new(properties), metrics: ExecutionPlanMetricsSet::new() }
    }

    fn run(&self, partition: usize, input: Batches, context: &TaskContext) -> Result<Batches> {
        let pieces = |input: Batches| {
            let own = |rows| stream::iter(pieces_in(&rows).map(|piece| Ok(piece.to_vec())).collect::<Vec<Result<_>>>());
            input.map_ok(own).try_flatten()
        };
        let columns = self.chore.columns.0.clone();
        Ok(match &self.chore.kind {
            Kind::Unpack => pieces(input).map(move |piece| recast(&unpack(&piece?)?, &columns)).boxed(),
            Kind::Read(reading) => {
                let counter = MetricBuilder::new(&self.metrics).counter(ROWS_READ, partition);
                let reader = Arc::new(Arc::clone(reading).begin(columns, counter)?);
                pieces(input).and_then(move |piece| Arc::clone(&reader).read(piece)).try_flatten().boxed()
            }
            Kind::Write(writing) => {
                stream::once(Arc::clone(writing).write(input, context.memory_pool().memory_limit())).boxed()
            }
        })
    }
}

impl ExecutionPlan for ChoreExec {
    fn name(&self) -> &str {
        match self.chore.kind {
            Kind::Unpack => "SentRows",
            Kind::Read(_) => "ReadFiles",
            Kind::Write(_) => "WriteFiles",
        }
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.input]
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> datafusion::common::Result<TreeNodeRecursion>,
    ) -> datafusion::common::Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(
        self: Arc<Self>,
        mut children: Vec<Arc<dyn ExecutionPlan>>,
    ) -> datafusion::common::Result<Arc<dyn ExecutionPlan>> {
        let input = children.pop().unwrap_or_else(|| Arc::clone(&self.input));
        Ok(Arc::new(Self { volume: self.volume, ..Self::new(Arc::clone(&self.chore), input) }))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> datafusion::common::Result<SendableRecordBatchStream> {
        // The input's own error passes through as it is, since Ballista recovers from some.
        let (input, failure) = super::failure::set_aside(self.input.execute(partition, Arc::clone(&context))?);
        let rows = self.run(partition, input, &context).map_err(external)?;
        let rows = rows.map_err(move |error| failure.lock().take().unwrap_or_else(|| external(error)));
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), rows)))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }

    fn statistics_from_inputs(
        &self,
        _: &[Arc<Statistics>],
        asked: &StatisticsArgs,
    ) -> datafusion::common::Result<Arc<Statistics>> {
        let mut statistics = Statistics::new_unknown(&self.schema());
        let shares = asked.partition().map_or(1, |_| self.properties.partitioning.partition_count().max(1));
        if let Some(Volume { rows, bytes }) = self.volume {
            statistics.num_rows = Precision::Inexact(rows as usize / shares);
            statistics.total_byte_size = Precision::Inexact(bytes as usize / shares);
        }
        Ok(Arc::new(statistics))
    }
}

impl DisplayAs for ChoreExec {
    fn fmt_as(&self, _: DisplayFormatType, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(self.name())
    }
}

/// A chore may hold keys, which must not reach a log.
impl fmt::Debug for ChoreExec {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(self.name())
    }
}
