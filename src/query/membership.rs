//! `IN (subquery)` where its NULLs matter. DataFusion gets them right only for a whole condition of a `WHERE`, and
//! for `NOT IN` only if the subquery stands alone. It takes neither `IN` nor `EXISTS` in a select list.

use std::sync::Arc;

use datafusion::{
    common::{
        Result, ScalarValue,
        tree_node::{Transformed, TransformedResult, TreeNode},
    },
    functions_aggregate::count::count,
    logical_expr::{
        Expr, ExprSchemable, Filter, LogicalPlan, LogicalPlanBuilder, Projection, Subquery,
        expr::{Exists, InSubquery},
        expr_rewriter::NamePreserver,
        lit,
        utils::{conjunction, split_conjunction_owned},
    },
};

use super::column;

const CANDIDATE: &str = "#candidate";

pub fn spell_out(plan: LogicalPlan) -> Result<LogicalPlan> {
    let rewritten = plan.transform_up_with_subqueries(|plan| match &plan {
        LogicalPlan::Filter(Filter { predicate, input, .. }) if has_test(predicate)? => {
            let conditions = split_conjunction_owned(predicate.clone()).into_iter().map(|part| condition(part, input));
            let all = conjunction(conditions.collect::<Result<Vec<_>>>()?).unwrap_or(lit(true));
            Filter::try_new(all, Arc::clone(input)).map(LogicalPlan::Filter).map(Transformed::yes)
        }
        LogicalPlan::Projection(Projection { expr: values, input, .. })
            if values.iter().any(|value| has_test(value).unwrap_or(false)) =>
        {
            let names = NamePreserver::new_for_projection();
            let value = |value: &Expr| Ok(names.save(value).restore(counted(with_nulls(value.clone(), input)?)?));
            let values = values.iter().map(value).collect::<Result<_>>()?;
            Projection::try_new(values, Arc::clone(input)).map(LogicalPlan::Projection).map(Transformed::yes)
        }
        _ => Ok(Transformed::no(plan)),
    });
    rewritten.data()
}

fn has_test(value: &Expr) -> Result<bool> {
    value.exists(|part| Ok(matches!(part, Expr::InSubquery(_) | Expr::Exists(_))))
}

fn condition(condition: Expr, outer: &LogicalPlan) -> Result<Expr> {
    match &condition {
        Expr::InSubquery(test) if !test.negated => Ok(condition),
        Expr::InSubquery(test) if test.subquery.outer_ref_columns.is_empty() && test.expr.any_column_refs() => {
            Ok(condition)
        }
        Expr::InSubquery(test) => cases(test, outer).map(|[is_in, is_unknown]| (!is_in).and(!is_unknown)),
        _ => with_nulls(condition, outer),
    }
}

fn with_nulls(value: Expr, outer: &LogicalPlan) -> Result<Expr> {
    let spelled = value.transform_up(|part| {
        let Expr::InSubquery(test) = &part else { return Ok(Transformed::no(part)) };
        let [is_in, is_unknown] = cases(test, outer)?;
        let is_in = is_in.or(is_unknown.and(lit(ScalarValue::Boolean(None))));
        Ok(Transformed::yes(if test.negated { !is_in } else { is_in }))
    });
    spelled.data()
}

/// Only a scalar subquery can stand in a select list.
fn counted(value: Expr) -> Result<Expr> {
    let spelled = value.transform_up(|part| {
        let Expr::Exists(Exists { subquery, negated }) = part else { return Ok(Transformed::no(part)) };
        let rows = LogicalPlanBuilder::from(subquery.subquery).aggregate(Vec::<Expr>::new(), [count(lit(1i64))])?;
        let rows = Expr::ScalarSubquery(Subquery { subquery: Arc::new(rows.build()?), ..subquery });
        Ok(Transformed::yes(if negated { rows.eq(lit(0i64)) } else { rows.gt(lit(0i64)) }))
    });
    spelled.data()
}

/// Whether the value is among the candidates, and whether a NULL on either side leaves that open.
fn cases(InSubquery { expr: value, subquery, .. }: &InSubquery, outer: &LogicalPlan) -> Result<[Expr; 2]> {
    let from_outside = Expr::clone(value).transform_up(|part| match &part {
        Expr::Column(own) => {
            Ok(Transformed::yes(Expr::OuterReferenceColumn(part.to_field(outer.schema())?.1, own.clone())))
        }
        _ => Ok(Transformed::no(part)),
    });
    let candidate = Expr::Column(subquery.subquery.schema().qualified_field(0).into()).alias(CANDIDATE);
    let candidates = LogicalPlanBuilder::from(Arc::clone(&subquery.subquery)).project([candidate])?;
    let exists = |condition: Expr| -> Result<Expr> {
        let rows = candidates.clone().filter(condition)?.build()?;
        let (outer_ref_columns, spans) = (rows.all_out_ref_exprs(), subquery.spans.clone());
        Ok(Expr::Exists(Exists::new(Subquery { subquery: Arc::new(rows), outer_ref_columns, spans }, false)))
    };
    let is_unknown = exists(column(CANDIDATE).is_null())?.or(value.clone().is_null().and(exists(lit(true))?));
    Ok([exists(column(CANDIDATE).eq(from_outside.data()?))?, is_unknown])
}
