//! Joins in a form that is right when each task sees one part of the plan.
//!
//! A task gets the whole of a join's left side or its own partition of it, and one partition of the right side.

use std::{fmt, sync::Arc};

use datafusion::{
    common::{
        JoinType, Result,
        config::ConfigOptions,
        tree_node::{Transformed, TransformedResult, TreeNode, TreeNodeRecursion},
    },
    execution::{SendableRecordBatchStream, TaskContext},
    physical_expr::OrderingRequirements,
    physical_optimizer::PhysicalOptimizerRule,
    physical_plan::{
        DisplayAs, DisplayFormatType, Distribution, ExecutionPlan, ExecutionPlanProperties,
        InputDistributionRequirements, PhysicalExpr, PlanProperties,
        coalesce_partitions::CoalescePartitionsExec,
        joins::{CrossJoinExec, HashJoinExec, NestedLoopJoinExec, PartitionMode},
        replace_children_if_necessary,
    },
};

type Plan = Arc<dyn ExecutionPlan>;

/// Whether a row of the left side can be judged only by one who has seen all of the right side.
fn needs_whole_right(plan: &Plan) -> bool {
    use JoinType::*;
    let is_about_left = |kind: &JoinType| !matches!(kind, Inner | Right | RightSemi | RightAnti | RightMark);
    if let Some(join) = plan.downcast_ref::<HashJoinExec>() {
        return *join.partition_mode() == PartitionMode::CollectLeft
            && (join.null_aware || is_about_left(join.join_type()));
    }
    plan.downcast_ref::<NestedLoopJoinExec>().is_some_and(|join| is_about_left(join.join_type()))
}

/// Partitions by their keys the joins that would otherwise have to run as one task.
#[derive(Debug)]
pub struct PartitionJoins;

impl PhysicalOptimizerRule for PartitionJoins {
    fn optimize(&self, plan: Plan, config: &ConfigOptions) -> Result<Plan> {
        let may_partition = config.execution.target_partitions > 1;
        let partition = |plan: Plan| match plan.downcast_ref::<HashJoinExec>() {
            Some(join) if may_partition && needs_whole_right(&plan) && !join.null_aware => {
                join.builder().with_partition_mode(PartitionMode::Partitioned).build_exec().map(Transformed::yes)
            }
            _ => Ok(Transformed::no(plan)),
        };
        plan.transform_up(partition).data()
    }

    fn name(&self) -> &str {
        "partition_joins"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

/// Hides a join from the scheduler. That would swap its sides or change its mode, after the nodes above it have come to
/// rely on the order and the partitions of its rows. It claims to keep no order, since a sort would be pushed through
/// an unknown node without regard to its projection.
#[derive(Debug)]
pub struct SettledJoin(pub Plan);

/// Settles `plan` if it is a join.
pub fn settle(plan: Plan) -> Result<Transformed<Plan>> {
    if !(plan.is::<HashJoinExec>() || plan.is::<NestedLoopJoinExec>() || plan.is::<CrossJoinExec>()) {
        return Ok(Transformed::no(plan));
    }
    let mut sides: Vec<_> = plan.children().into_iter().cloned().collect();
    // A stage of its own gives every task the same left rows, also where two runs could differ.
    let is_shared =
        plan.downcast_ref::<HashJoinExec>().is_none_or(|join| *join.partition_mode() == PartitionMode::CollectLeft);
    let is_stage = |left: &Plan| left.is::<CoalescePartitionsExec>() && left.fetch().is_none();
    if let Some(left) = sides.first_mut().filter(|left| is_shared && !is_stage(left)) {
        *left = Arc::new(CoalescePartitionsExec::new(Arc::clone(left)));
    }
    if needs_whole_right(&plan)
        && let Some(right) = sides.pop_if(|right| right.output_partitioning().partition_count() > 1)
    {
        sides.push(Arc::new(CoalescePartitionsExec::new(right)));
    }
    Ok(Transformed::yes(Arc::new(SettledJoin(replace_children_if_necessary(plan, sides)?))))
}

impl ExecutionPlan for SettledJoin {
    fn name(&self) -> &str {
        "SettledJoin"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.0.properties()
    }

    fn children(&self) -> Vec<&Plan> {
        self.0.children()
    }

    fn input_distribution_requirements(&self) -> InputDistributionRequirements {
        match needs_whole_right(&self.0) {
            true => InputDistributionRequirements::new(vec![Distribution::SinglePartition; 2]),
            false => self.0.input_distribution_requirements(),
        }
    }

    fn required_input_ordering(&self) -> Vec<Option<OrderingRequirements>> {
        self.0.required_input_ordering()
    }

    fn apply_expressions(
        &self,
        visit: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        self.0.apply_expressions(visit)
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Plan>) -> Result<Plan> {
        Ok(Arc::new(Self(replace_children_if_necessary(Arc::clone(&self.0), children)?)))
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        self.0.execute(partition, context)
    }
}

impl DisplayAs for SettledJoin {
    fn fmt_as(&self, form: DisplayFormatType, out: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt_as(form, out)
    }
}
