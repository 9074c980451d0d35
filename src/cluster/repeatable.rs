//! Whether a part of a job may be run again by itself.
//!
//! When an executor is lost, Ballista computes its share of earlier stages again, and keeps what others made of the
//! first result. Where a second run could give other rows, as with a tie in `ROW_NUMBER`, that mix could lose or repeat
//! one. Such a job fails at the first repeated stage instead, and its caller sends it again.

use std::sync::Arc;

use ballista_core::{config::BALLISTA_JOB_NAME, extension::SessionConfigExt};
use datafusion::{
    common::tree_node::{TreeNode, TreeNodeRecursion},
    execution::TaskContext,
    physical_expr_common::physical_expr::is_volatile,
    physical_plan::{
        ExecutionPlan,
        aggregates::AggregateExec,
        limit::GlobalLimitExec,
        udaf::AggregateFunctionExpr,
        windows::{BoundedWindowAggExec, WindowAggExec},
    },
};

use super::joins::SettledJoin;

const IN_ONE_GO: &str = "freshet, in one go";
pub const BROKEN_OFF: &str = "an executor was lost, and the query cannot be resumed halfway";

fn is_exact(call: &AggregateFunctionExpr) -> bool {
    match call.fun().name() {
        "count" | "min" | "max" | "bool_and" | "bool_or" | "exact_sum" | "exact_sum_of_sums" => true,
        "sum" | "avg" => !call.field().data_type().is_floating(),
        _ => false,
    }
}

fn may_differ(node: &Arc<dyn ExecutionPlan>) -> datafusion::common::Result<bool> {
    let (node, mut has_volatile) = (node.downcast_ref().map_or(node, |SettledJoin(join)| join), false);
    node.apply_expressions(&mut |expression| {
        has_volatile |= is_volatile(expression);
        Ok(TreeNodeRecursion::Continue)
    })?;
    let is_inexact =
        |own: &AggregateExec| own.limit_options().is_some() || !own.aggr_expr().iter().all(|call| is_exact(call));
    Ok(has_volatile
        || node.fetch().is_some()
        || node.is::<GlobalLimitExec>()
        || node.is::<BoundedWindowAggExec>()
        || node.is::<WindowAggExec>()
        || node.name().contains("TopK")
        || node.downcast_ref().is_some_and(is_inexact))
}

/// The name of a job tells executors which kind it is.
pub fn job_name(plan: &Arc<dyn ExecutionPlan>) -> &'static str {
    if plan.exists(may_differ).unwrap_or(true) { IN_ONE_GO } else { "freshet" }
}

/// Ballista calls a task `TID job/stage.attempt/task.attempt`.
pub fn is_forbidden_repeat(context: &TaskContext) -> bool {
    let settings = context.session_config().ballista_config();
    let is_first = |id: String| id.rsplit('/').nth(1).is_some_and(|stage| stage.ends_with(".0"));
    settings.settings().get(BALLISTA_JOB_NAME).is_some_and(|name| name == IN_ONE_GO)
        && !context.task_id().is_some_and(is_first)
}
