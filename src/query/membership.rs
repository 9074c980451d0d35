//! `IN (subquery)` where its NULLs matter. DataFusion gets them right only for a whole condition of a `WHERE`, and
//! for `NOT IN` only if the subquery stands alone.

use std::sync::Arc;

use datafusion::{
    common::{
        Result, ScalarValue,
        tree_node::{Transformed, TransformedResult, TreeNode},
    },
    logical_expr::{
        Expr, ExprSchemable, Filter, LogicalPlan, LogicalPlanBuilder, Subquery,
        expr::{Exists, InSubquery},
        lit,
        utils::{conjunction, split_conjunction_owned},
    },
};

use super::column;

const CANDIDATE: &str = "#candidate";

pub fn spell_out(plan: LogicalPlan) -> Result<LogicalPlan> {
    let rewritten = plan.transform_up_with_subqueries(|plan| {
        let LogicalPlan::Filter(filter) = &plan else { return Ok(Transformed::no(plan)) };
        let condition = |condition: Expr| match &condition {
            Expr::InSubquery(test) if !test.negated || test.subquery.outer_ref_columns.is_empty() => {
                Ok(Transformed::no(condition))
            }
            Expr::InSubquery(test) => {
                cases(test, &filter.input).map(|[is_in, is_unknown]| Transformed::yes((!is_in).and(!is_unknown)))
            }
            _ => condition.transform_up(|part| match &part {
                Expr::InSubquery(test) => {
                    let [is_in, is_unknown] = cases(test, &filter.input)?;
                    let is_in = is_in.or(is_unknown.and(lit(ScalarValue::Boolean(None))));
                    Ok(Transformed::yes(if test.negated { !is_in } else { is_in }))
                }
                _ => Ok(Transformed::no(part)),
            }),
        };
        let conditions =
            split_conjunction_owned(filter.predicate.clone()).into_iter().map(condition).collect::<Result<Vec<_>>>()?;
        let is_changed = conditions.iter().any(|condition| condition.transformed);
        match conjunction(conditions.into_iter().map(|condition| condition.data)).filter(|_| is_changed) {
            Some(all) => Filter::try_new(all, Arc::clone(&filter.input)).map(LogicalPlan::Filter).map(Transformed::yes),
            None => Ok(Transformed::no(plan)),
        }
    });
    rewritten.data()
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
