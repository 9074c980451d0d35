//! Turns a plan into one that can be sent, and that stays right when Ballista cuts it into stages and tasks.

use std::sync::{Arc, OnceLock};

use arrow::{
    array::{RecordBatch, RecordBatchOptions, new_empty_array},
    datatypes::Schema,
};
use datafusion::{
    common::{
        config::ConfigOptions,
        tree_node::{Transformed, TransformedResult, TreeNode, TreeNodeRecursion},
    },
    datasource::memory::MemorySourceConfig,
    execution::{SessionState, SessionStateBuilder},
    logical_expr::{Expr, LogicalPlan, expr_rewriter::NamePreserver},
    physical_optimizer::PhysicalOptimizerRule,
    physical_plan::{
        ExecutionPlan, ExecutionPlanProperties, PhysicalExpr,
        empty::EmptyExec,
        limit::GlobalLimitExec,
        placeholder_row::PlaceholderRowExec,
        recursive_query::RecursiveQueryExec,
        repartition::RepartitionExec,
        sorts::{sort::SortExec, sort_preserving_merge::SortPreservingMergeExec},
    },
    physical_planner::DefaultPhysicalPlanner,
};
use datafusion_proto::bytes::{
    physical_plan_from_bytes_with_extension_codec, physical_plan_to_bytes_with_extension_codec,
};
use freshet_api::{Error, Result, source::CHUNK_RECORDS};

use super::{
    Cluster, LARGEST_MESSAGE,
    chore::{Chore, ChoreExec, Kind, Volume},
    codec::Codec,
    joins::{self, PartitionJoins},
    process, windows,
    wire::{Columns, pack},
};
use crate::query::explain;

pub type Plan = Arc<dyn ExecutionPlan>;

/// Ballista runs tasks on threads with a small stack.
const DEEPEST_EXPRESSION: usize = 500;

pub fn refusal(what: impl std::fmt::Display) -> Error {
    Error::new(format!("a cluster cannot run {what}")).hint("refresh the table on a warehouse of this machine")
}

/// A plan that has yet to be optimized, and the session that is to do it.
pub struct Draft {
    pub plan: Plan,
    pub session: SessionState,
}

/// Takes the plan away from the planner, which would refuse one whose joins have no shuffles yet.
#[derive(Debug, Default)]
struct Intercept(OnceLock<Plan>);

impl PhysicalOptimizerRule for Intercept {
    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> datafusion::common::Result<Plan> {
        Ok(Arc::new(EmptyExec::new(self.0.get_or_init(|| plan).schema())))
    }

    fn name(&self) -> &str {
        "intercept"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

pub async fn draft(plan: &LogicalPlan, session: &SessionState, cluster: &Cluster) -> Result<Draft> {
    let config = session.config().clone().with_extension(Arc::new(cluster.clone()));
    // Such a filter is shared in memory between a join and its scan.
    let config = config.set_bool("datafusion.optimizer.enable_dynamic_filter_pushdown", false);
    let mut rules = session.physical_optimizers().to_vec();
    let selection = rules.iter().position(|rule| rule.name() == "join_selection");
    rules.insert(selection.map_or(0, |index| index + 1), Arc::new(PartitionJoins));
    let with = |rules| {
        let builder = SessionStateBuilder::new_from_existing(session.clone()).with_config(config.clone());
        builder.with_physical_optimizer_rules(rules).build()
    };
    let intercept = Arc::new(Intercept::default());
    let planning = with(vec![Arc::clone(&intercept) as _]);
    planning.query_planner().create_physical_plan(plan, &planning).await.map_err(explain)?;
    let plan = intercept.0.get().cloned().ok_or_else(|| Error::internal("the planner has run no rule"))?;
    Ok(Draft { plan, session: with(rules) })
}

/// Rewrites each part of each expression, and keeps the names of the columns.
pub fn rewrite(
    plan: LogicalPlan,
    mut part: impl FnMut(Expr) -> datafusion::common::Result<Transformed<Expr>>,
) -> Result<LogicalPlan> {
    let node = |node: LogicalPlan| {
        let names = NamePreserver::new(&node);
        node.map_expressions(|whole| {
            let name = names.save(&whole);
            Ok(whole.transform_up(&mut part)?.update_data(|whole| name.restore(whole)))
        })
    };
    plan.transform_up(node).data().map_err(explain)
}

pub fn reads_files(plan: &Plan) -> bool {
    plan.is::<ChoreExec>() || plan.children().into_iter().any(reads_files)
}

/// The leaves whose rows only this process can give.
pub fn local_leaves(plan: &Plan) -> Result<Vec<Plan>> {
    if plan.is::<RecursiveQueryExec>() {
        return Err(refusal("WITH RECURSIVE"));
    } else if plan.is::<ChoreExec>() || plan.is::<EmptyExec>() || plan.is::<PlaceholderRowExec>() {
        return Ok(Vec::new());
    } else if plan.children().is_empty() {
        return Ok(vec![Arc::clone(plan)]);
    }
    Ok(plan.children().into_iter().map(local_leaves).collect::<Result<Vec<_>>>()?.concat())
}

/// A leaf that carries `batches`, which `local` has given.
pub fn carrying(local: &Plan, batches: &[RecordBatch], partitions: usize) -> Result<Plan> {
    let (mut pieces, mut volume) = (Vec::new(), Volume::default());
    for rows in batches {
        for start in (0..rows.num_rows()).step_by(CHUNK_RECORDS) {
            pieces.push(pack(&rows.slice(start, CHUNK_RECORDS.min(rows.num_rows() - start)))?);
        }
        volume.rows += rows.num_rows() as u64;
    }
    volume.bytes = pieces.iter().map(|piece| piece.len() as u64).sum();
    let tasks = (volume.rows as usize / 100_000).clamp(1, partitions);
    let groups: Vec<_> = pieces.chunks(pieces.len().div_ceil(tasks).max(1)).map(<[_]>::to_vec).collect();
    Chore { columns: Columns(local.schema().fields().clone()), kind: Kind::Unpack }.over(&groups, volume)
}

pub fn optimize(plan: Plan, session: &SessionState) -> Result<Plan> {
    DefaultPhysicalPlanner::default().optimize_physical_plan(plan, session, |_, _| {}).map_err(explain)
}

/// The same as a leaf that gives no row, or one without values.
fn in_memory(leaf: &Plan) -> datafusion::common::Result<Plan> {
    let (mut schema, count) = (leaf.schema(), usize::from(leaf.is::<PlaceholderRowExec>()));
    if count > 0 {
        // Nothing reads the columns that a placeholder claims to have.
        schema = Arc::new(Schema::empty());
    }
    let columns = schema.fields().iter().map(|field| new_empty_array(field.data_type())).collect();
    let options = RecordBatchOptions::new().with_row_count(Some(count));
    let rows = RecordBatch::try_new_with_options(Arc::clone(&schema), columns, &options)?;
    let partitions = vec![vec![rows]; leaf.output_partitioning().partition_count()];
    Ok(MemorySourceConfig::try_new_exec(&partitions, schema, None)?)
}

/// For a plan that has been optimized.
pub fn settle(plan: Plan) -> Result<Plan> {
    let node = |node: Plan| match node.output_ordering().cloned() {
        // In a union, only some tasks would get such a leaf, and the scheduler could not add up their metrics.
        _ if node.is::<EmptyExec>() || node.is::<PlaceholderRowExec>() => in_memory(&node).map(Transformed::yes),
        // The scheduler optimizes a stage again unless it ends in a merge, and would drop the order that OFFSET counts in.
        Some(order) if node.is::<GlobalLimitExec>() => {
            Ok(Transformed::yes(Arc::new(SortPreservingMergeExec::new(order, node)) as _))
        }
        // A shuffle promises no order, even that of a single input.
        Some(order) if node.is::<RepartitionExec>() => {
            Ok(Transformed::yes(Arc::new(SortExec::new(order, node).with_preserve_partitioning(true)) as _))
        }
        _ => joins::settle(node),
    };
    plan.transform_up(node).data().map_err(explain)
}

fn depth(expression: &Arc<dyn PhysicalExpr>) -> usize {
    1 + expression.children().into_iter().map(depth).max().unwrap_or_default()
}

fn check(plan: &Plan) -> Result<()> {
    let mut deepest = 0;
    let measured = plan.apply_expressions(&mut |expression| {
        deepest = deepest.max(depth(expression));
        Ok(TreeNodeRecursion::Continue)
    });
    measured.map_err(explain)?;
    if deepest > DEEPEST_EXPRESSION {
        return Err(refusal(format_args!("an expression that is more than {DEEPEST_EXPRESSION} operators deep")));
    }
    windows::check_direction(plan)?;
    plan.children().into_iter().try_for_each(check)
}

/// Also decodes it, so that what cannot travel is refused here.
pub fn encode(plan: &Plan, session: &SessionState) -> Result<Vec<u8>> {
    check(plan)?;
    let codec = Codec::in_zone(session.config_options().execution.time_zone.clone().unwrap_or("UTC".into()));
    let refused = |cause: datafusion::error::DataFusionError| refusal(format_args!("this query: {}", cause.message()));
    let bytes = physical_plan_to_bytes_with_extension_codec(Arc::clone(plan), &codec).map_err(refused)?;
    if bytes.len() > LARGEST_MESSAGE as usize / 2 {
        return Err(refusal("a query that takes more than 1 GiB of rows from outside the lake's tables"));
    }
    physical_plan_from_bytes_with_extension_codec(&bytes, &process::built_ins().task_ctx(), &codec).map_err(refused)?;
    Ok(bytes.into())
}
