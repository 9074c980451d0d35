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
    lineage::{Lineage, ROW_NUMBER, with_row_numbers},
};
use crate::{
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

impl Transform {
    /// Plans `query`, or else just the input's computed columns, over rows with the `raw` columns. If it
    /// `is_numbered`, it is for [`Transform::run_numbered`].
    pub async fn new(
        input: &Input,
        raw: &Fields,
        query: Option<&Query>,
        for_insert: bool,
        is_numbered: bool,
    ) -> Result<Self> {
        let number = is_numbered.then(|| types::nullable(ROW_NUMBER, DataType::UInt32));
        let raw = &raw.iter().cloned().chain(number).collect();
        let mut planner = Planner::new(&input.zone, Purpose::EachChunk)?;
        let feed =
            StreamingTable::try_new(types::schema(raw), vec![Arc::new(Feed(types::schema(raw)))]).map_err(explain)?;
        let view = input.view(&mut planner, Arc::new(feed))?;
        let Planned { plan, columns } = match query {
            Some(query) => planner.plan(query, vec![view; query.leaves().len()], for_insert).await?,
            None => Planned::new(view, &[]),
        };
        check_stateless(&plan).map_err(|error| error.at(query.map(Query::span)))?;
        let lineage = Lineage::of(&plan);
        let plan = if is_numbered { with_row_numbers(plan).map_err(explain)? } else { plan };
        let (plan, physical) = planner.compile(&plan, query).await?;
        Ok(Self {
            plan: physical,
            config: planner.context.copied_config(),
            runtime: planner.context.runtime_env(),
            output: columns,
            reads: scanned_columns(&plan).iter().collect(),
            lineage,
            description: plan.display_indent().to_string().replace(ROW_NUMBER, "#row"),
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

/// Refuses whatever would give another result when the input is cut into chunks.
fn check_stateless(plan: &LogicalPlan) -> Result<()> {
    let mut refused = None;
    let _ = plan.apply_with_subqueries(|node| {
        refused = match node {
            LogicalPlan::Projection(_)
            | LogicalPlan::Filter(_)
            | LogicalPlan::Unnest(_)
            | LogicalPlan::SubqueryAlias(_)
            | LogicalPlan::Union(_) => None,
            LogicalPlan::TableScan(scan) if scan.table_name.table().ends_with("()") => Some("a table function"),
            LogicalPlan::TableScan(_) => None,
            LogicalPlan::Aggregate(_) => Some("an aggregate"),
            LogicalPlan::Join(_) => Some("a join"),
            LogicalPlan::Window(_) => Some("a window function"),
            LogicalPlan::Distinct(_) => Some("DISTINCT"),
            LogicalPlan::Sort(_) => Some("ORDER BY"),
            LogicalPlan::Limit(_) => Some("LIMIT"),
            LogicalPlan::Subquery(_) => Some("a subquery in an expression"),
            _ => Some("rows that do not come from the source"),
        };
        Ok(if refused.is_some() { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue })
    });
    refused.map_or(Ok(()), |construct| Err(not_stateless(construct)))
}

pub fn not_stateless(construct: &str) -> Error {
    Error::new(format!("a pipeline's query cannot have {construct}")).hint(
        "a pipeline filters, projects and unnests one source; for a one-time result, \
         first SET 'execution.runtime-mode' = 'batch'",
    )
}
