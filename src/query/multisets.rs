//! `EXCEPT ALL` and `INTERSECT ALL`, which DataFusion plans as if each row stood only once.

use std::sync::Arc;

use datafusion::{
    common::{
        Column, NullEquality, Result,
        tree_node::{Transformed, TransformedResult},
    },
    functions_window::expr_fn::row_number,
    logical_expr::{Expr, ExprFunctionExt, Join, JoinType, LogicalPlan, LogicalPlanBuilder},
};

/// Numbers the copies of each row on both sides, and matches them by that number too.
pub fn count_copies(plan: LogicalPlan) -> Result<LogicalPlan> {
    let rewritten = plan.transform_up_with_subqueries(|plan| match plan {
        LogicalPlan::Join(mut join) if is_multiset_operation(&join) => {
            let output = join.schema.columns().into_iter().map(Expr::Column);
            let (left, right) = (numbered(&join.left, "#left copy")?, numbered(&join.right, "#right copy")?);
            join.on.push((Column::new_unqualified("#left copy").into(), Column::new_unqualified("#right copy").into()));
            let (kind, constraint, nulls) = (join.join_type, join.join_constraint, join.null_equality);
            let join = Join::try_new(left, right, join.on, None, kind, constraint, nulls, false)?;
            LogicalPlanBuilder::from(LogicalPlan::Join(join)).project(output)?.build().map(Transformed::yes)
        }
        other => Ok(Transformed::no(other)),
    });
    rewritten.data()
}

/// Before optimizing, nothing else is a join in which NULLs are equal.
fn is_multiset_operation(join: &Join) -> bool {
    matches!(join.join_type, JoinType::LeftSemi | JoinType::LeftAnti)
        && join.null_equality == NullEquality::NullEqualsNull
        && !matches!(*join.left, LogicalPlan::Distinct(_))
}

fn numbered(rows: &Arc<LogicalPlan>, name: &str) -> Result<Arc<LogicalPlan>> {
    let columns = rows.schema().columns().into_iter().map(Expr::Column).collect();
    let number = row_number().partition_by(columns).build()?.alias(name);
    LogicalPlanBuilder::from(Arc::clone(rows)).window([number])?.build().map(Arc::new)
}
