//! A stateless query, planned once and run on each chunk's rows.

use std::{collections::HashMap, sync::Arc};

use arrow::{
    array::{ArrayRef, RecordBatch},
    compute::concat_batches,
    datatypes::{DataType, Fields, SchemaRef},
};
use datafusion::{
    catalog::streaming::StreamingTable,
    common::tree_node::TreeNodeRecursion,
    execution::{SendableRecordBatchStream, TaskContext, runtime_env::RuntimeEnv},
    logical_expr::LogicalPlan,
    physical_plan::{
        ExecutionPlan, common::collect, execution_plan::reset_plan_states, stream::RecordBatchStreamAdapter,
        streaming::PartitionStream,
    },
    prelude::SessionConfig,
};
use freshet_api::{Error, Result, shape::Names, types};

use super::{
    input::Input,
    lineage::{Lineage, ROW_NUMBER, carrying},
};
use crate::{
    lookup::{Cache, Dimension, Lookups},
    query::{Planned, Planner, Purpose, explain},
    sql::Query,
};

pub struct Transform {
    plan: Arc<dyn ExecutionPlan>,
    config: SessionConfig,
    runtime: Arc<RuntimeEnv>,
    pub output: Fields,
    /// The input columns that it reads.
    pub reads: Names,
    pub lineage: Lineage,
    /// The plan, for people.
    pub description: String,
    pub caches: Vec<Arc<Cache>>,
}

/// The plan's only table: the rows that its task was given.
#[derive(Debug)]
struct Feed(SchemaRef);

impl PartitionStream for Feed {
    fn schema(&self) -> &SchemaRef {
        &self.0
    }

    fn execute(&self, task: Arc<TaskContext>) -> SendableRecordBatchStream {
        let rows = task.session_config().get_extension::<RecordBatch>().map(|rows| Ok(RecordBatch::clone(&rows)));
        Box::pin(RecordBatchStreamAdapter::new(Arc::clone(&self.0), futures::stream::iter(rows)))
    }
}

/// A query over one source.
#[derive(Clone, Copy)]
pub struct Selection<'a> {
    pub query: &'a Query,
    /// The tables that it looks up, in their order.
    pub dimensions: &'a [Dimension],
    /// Whether its columns count by position.
    pub for_insert: bool,
}

async fn plan(input: &Input, raw: &Fields, selection: Option<Selection<'_>>) -> Result<(Planner, Planned, Lookups)> {
    let (mut planner, mut lookups) = (Planner::new(&input.zone, Purpose::EachChunk)?, Lookups::default());
    let feed =
        StreamingTable::try_new(types::schema(raw), vec![Arc::new(Feed(types::schema(raw)))]).map_err(explain)?;
    let view = input.view(&mut planner, Arc::new(feed))?;
    let Some(Selection { query, dimensions, for_insert }) = selection else {
        return Ok((planner, Planned::new(view, &[]), lookups));
    };
    let (mut dimensions, mut views) = (dimensions.iter(), Vec::new());
    for leaf in query.leaves() {
        views.push(match leaf.as_of.as_ref().and_then(|_| dimensions.next()) {
            Some(dimension) => lookups.view(&mut planner, dimension).await?,
            None => view.clone(),
        });
    }
    let Planned { plan, columns } = planner.plan(query, views, for_insert).await?;
    let plan = lookups.rewrite(plan, &planner).map_err(|error| error.at(query.span()))?;
    Ok((planner, Planned { plan, columns }, lookups))
}

impl Transform {
    /// Whether a query gives the same result however its input is cut into chunks.
    pub async fn can_run(input: &Input, raw: &Fields, selection: Selection<'_>) -> Result<bool> {
        Ok(is_stateless(&plan(input, raw, Some(selection)).await?.1.plan))
    }

    /// Plans a query, or else just the input's computed columns, over rows with the `raw` columns. If it
    /// `is_numbered`, it is for [`Transform::run_numbered`].
    pub async fn new(input: &Input, raw: &Fields, selection: Option<Selection<'_>>, is_numbered: bool) -> Result<Self> {
        let number = is_numbered.then(|| types::nullable(ROW_NUMBER, DataType::UInt32));
        let (planner, Planned { plan, columns }, lookups) =
            plan(input, &raw.iter().cloned().chain(number).collect(), selection).await?;
        if !is_stateless(&plan) {
            return Err(Error::internal("a stateful query in a transform"));
        }
        let query = selection.map(|selection| selection.query);
        let lineage = Lineage::of(&plan);
        let plan = if is_numbered { carrying(plan, ROW_NUMBER).map_err(explain)? } else { plan };
        let (plan, physical) = planner.compile(&plan, query).await?;
        Ok(Self {
            plan: physical,
            config: planner.context.copied_config(),
            runtime: planner.context.runtime_env(),
            output: columns,
            reads: scanned_columns(&plan).iter().collect(),
            lineage,
            description: plan.display_indent().to_string().replace(ROW_NUMBER, "#row").replace('\0', "#"),
            caches: lookups.caches,
        })
    }

    /// As [`Transform::run`], with one more column at the end: the number of the row that each came from.
    pub async fn run_numbered(&self, rows: &RecordBatch, numbers: ArrayRef) -> Result<RecordBatch, String> {
        let columns = rows.schema_ref().fields().iter().cloned().chain([types::nullable(ROW_NUMBER, DataType::UInt32)]);
        let numbered = types::batch(&columns.collect(), [rows.columns(), &[numbers]].concat(), rows.num_rows());
        self.run(numbered.map_err(|cause| cause.to_string())?).await
    }

    /// Fails with the reason if any row does.
    pub async fn run(&self, rows: RecordBatch) -> Result<RecordBatch, String> {
        let run = async {
            let config = self.config.clone().with_extension(Arc::new(rows));
            let (functions, higher_order, aggregates, windows) =
                (HashMap::new(), HashMap::new(), HashMap::new(), HashMap::new());
            let task = TaskContext::new(
                None,
                String::new(),
                config,
                functions,
                higher_order,
                aggregates,
                windows,
                Arc::clone(&self.runtime),
            );
            // Fresh operators, or their metrics would pile up for as long as the pipeline runs.
            let (plan, task, mut batches) = (reset_plan_states(Arc::clone(&self.plan))?, Arc::new(task), Vec::new());
            for partition in 0..plan.properties().partitioning.partition_count() {
                batches.extend(collect(plan.execute(partition, Arc::clone(&task))?).await?);
            }
            Ok(concat_batches(&batches.first().map_or_else(|| plan.schema(), RecordBatch::schema), &batches)?)
        };
        run.await.map_err(|cause| explain(cause).message())
    }
}

fn scanned_columns(plan: &LogicalPlan) -> Vec<String> {
    match plan {
        LogicalPlan::TableScan(scan) => {
            scan.projected_schema.fields().iter().map(|field| field.name().clone()).collect()
        }
        _ => plan.inputs().into_iter().flat_map(scanned_columns).collect(),
    }
}

/// Whether it works on each row alone.
pub fn is_stateless(plan: &LogicalPlan) -> bool {
    let mut is_stateless = true;
    let _ = plan.apply_with_subqueries(|node| {
        is_stateless &= match node {
            LogicalPlan::TableScan(scan) => !scan.table_name.table().ends_with("()"),
            LogicalPlan::Projection(_) | LogicalPlan::Filter(_) | LogicalPlan::Unnest(_) => true,
            other => matches!(other, LogicalPlan::SubqueryAlias(_) | LogicalPlan::Union(_)),
        };
        Ok(TreeNodeRecursion::Continue)
    });
    is_stateless
}
