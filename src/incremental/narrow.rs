//! Has scans read only those fields of a `ROW` column that the query takes out of it.

use std::{collections::BTreeSet, sync::Arc};

use arrow::datatypes::{DataType, FieldRef};
use datafusion::{
    common::{
        DFSchema, Result,
        tree_node::{Transformed, TreeNode, TreeNodeRecursion},
    },
    logical_expr::{Expr, LogicalPlan},
};
use freshet_api::types;

/// The fields that are taken out of a column, or `None` if it is used as a whole.
type Need = Option<BTreeSet<String>>;

/// Only the scans get the narrower types, so the result is fit for lowering and not for running.
pub(super) fn narrow_scans(plan: LogicalPlan) -> Result<LogicalPlan> {
    let whole = vec![None; plan.schema().fields().len()];
    narrow(plan, whole)
}

fn narrow(plan: LogicalPlan, needs: Vec<Need>) -> Result<LogicalPlan> {
    let unused = |input: &LogicalPlan| vec![Some(BTreeSet::new()); input.schema().fields().len()];
    let below = match &plan {
        LogicalPlan::TableScan(scan) => {
            let columns = scan.projected_schema.iter().zip(&needs);
            let columns = columns.map(|((table, column), need)| (table.cloned(), narrowed(column, need))).collect();
            let mut scan = scan.clone();
            scan.projected_schema = Arc::new(DFSchema::new_with_metadata(columns, Default::default())?);
            return Ok(LogicalPlan::TableScan(scan));
        }
        LogicalPlan::SubqueryAlias(_) => needs,
        LogicalPlan::Filter(filter) => {
            let mut below = needs;
            note(&filter.predicate, None, filter.input.schema(), &mut below)?;
            below
        }
        LogicalPlan::Projection(projection) => {
            let mut below = unused(&projection.input);
            for (value, need) in projection.expr.iter().zip(needs) {
                note(value, need, projection.input.schema(), &mut below)?;
            }
            below
        }
        LogicalPlan::Aggregate(groups) => {
            let mut below = unused(&groups.input);
            for value in groups.group_expr.iter().chain(&groups.aggr_expr) {
                note(value, None, groups.input.schema(), &mut below)?;
            }
            below
        }
        _ => return Ok(plan.map_children(|input| narrow_scans(input).map(Transformed::yes))?.data),
    };
    Ok(plan.map_children(|input| narrow(input, below.clone()).map(Transformed::yes))?.data)
}

/// Adds what `value` asks of the columns of `schema`, where `need` is what is asked of `value`.
fn note(value: &Expr, need: Need, schema: &DFSchema, needs: &mut [Need]) -> Result<()> {
    match value {
        Expr::Alias(alias) => note(&alias.expr, need, schema, needs),
        Expr::Column(column) => {
            let known = &mut needs[schema.index_of_column(column)?];
            *known = known.take().zip(need).map(|(known, more)| &known | &more);
            Ok(())
        }
        Expr::ScalarFunction(call)
            if call.name() == "get_field"
                && let [row, path @ ..] = &call.args[..]
                && path.iter().all(|step| step.as_literal().is_some())
                && let Some(name) = path.first().and_then(|step| step.as_literal()?.try_as_str()?) =>
        {
            note(row, Some([name.to_owned()].into()), schema, needs)
        }
        _ => {
            value.apply_children(|part| note(part, None, schema, needs).map(|()| TreeNodeRecursion::Continue)).map(drop)
        }
    }
}

fn narrowed(column: &FieldRef, need: &Need) -> FieldRef {
    match (column.data_type(), need) {
        (DataType::Struct(fields), Some(names)) if fields.iter().any(|field| names.contains(field.name())) => {
            let kept = fields.iter().filter(|field| names.contains(field.name())).cloned().collect();
            types::nullable(column.name(), DataType::Struct(kept))
        }
        _ => Arc::clone(column),
    }
}
