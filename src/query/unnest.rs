//! Flink's `FROM t CROSS JOIN UNNEST(t.items) AS i (a, b)`, which DataFusion would plan as a lateral join that it
//! cannot run. It becomes a projection and an unnest of the left side.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::{
    common::{NullHandling, Result, TableReference, UnnestOptions, plan_err},
    functions::core::expr_fn::get_field,
    functions_nested::expr_fn::{array_length, gen_series, map_entries},
    logical_expr::{
        Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, cast, lit,
        planner::{PlannedRelation, RelationPlanner, RelationPlannerContext, RelationPlanning},
    },
    sql::sqlparser::ast::{self, Join, JoinConstraint, JoinOperator, TableFactor, TableWithJoins},
};

use parking_lot::Mutex;

use super::column;
use crate::sql::Spellings;

const ITEM: &str = "\u{0}item";
const NUMBER: &str = "\u{0}number";

fn is_unnest(factor: &TableFactor) -> bool {
    matches!(factor, TableFactor::UNNEST { .. })
}

fn nested(table: TableWithJoins) -> TableFactor {
    match table.joins.is_empty() {
        true => table.relation,
        false => TableFactor::NestedJoin { table_with_joins: Box::new(table), alias: None },
    }
}

/// Puts each `UNNEST` in brackets with all that is to its left, so that the planner gets both sides at once.
pub fn nest_joins(from: &mut Vec<TableWithJoins>) {
    for TableWithJoins { relation, mut joins } in std::mem::take(from) {
        let mut left = match from.pop_if(|_| is_unnest(&relation)) {
            Some(left) => {
                joins.insert(
                    0,
                    Join { relation, global: false, join_operator: JoinOperator::CrossJoin(JoinConstraint::None) },
                );
                left
            }
            None => TableWithJoins { relation, joins: Vec::new() },
        };
        for join in joins {
            let ends_group = is_unnest(&join.relation);
            left.joins.push(join);
            if ends_group {
                left = TableWithJoins { relation: nested(left), joins: Vec::new() };
            }
        }
        from.push(left);
    }
}

#[derive(Debug)]
pub struct JoinWithUnnest(pub Arc<Mutex<Spellings>>);

impl RelationPlanner for JoinWithUnnest {
    fn plan_relation(
        &self,
        mut relation: TableFactor,
        context: &mut dyn RelationPlannerContext,
    ) -> Result<RelationPlanning> {
        let TableFactor::NestedJoin { table_with_joins: left, alias } = &mut relation else {
            return Ok(RelationPlanning::Original(Box::new(relation)));
        };
        let Some(join) = left.joins.pop_if(|join| is_unnest(&join.relation)) else {
            return Ok(RelationPlanning::Original(Box::new(relation)));
        };
        let left = context.plan(nested(TableWithJoins::clone(left)))?;
        Ok(RelationPlanning::Planned(Box::new(PlannedRelation::new(
            plan(left, join, context, &self.0)?,
            alias.clone(),
        ))))
    }
}

fn plan(
    left: LogicalPlan,
    join: Join,
    context: &mut dyn RelationPlannerContext,
    spellings: &Mutex<Spellings>,
) -> Result<LogicalPlan> {
    use JoinOperator::*;
    let always = |on: &JoinConstraint| match on {
        JoinConstraint::On(ast::Expr::Value(literal)) => literal.value == ast::Value::Boolean(true),
        other => *other == JoinConstraint::None,
    };
    let null_handling = match &join.join_operator {
        CrossJoin(on) | Join(on) | Inner(on) if always(on) => NullHandling::Drop,
        Left(on) | LeftOuter(on) if always(on) => NullHandling::PreserveAndExpandEmpty,
        _ => return plan_err!("UNNEST takes CROSS JOIN, or LEFT JOIN with ON TRUE; put any condition in WHERE"),
    };
    let TableFactor::UNNEST { alias, array_exprs, with_offset: false, with_ordinality, .. } = join.relation else {
        return plan_err!("UNNEST takes WITH ORDINALITY, not WITH OFFSET");
    };
    let Ok([items]) = <[_; 1]>::try_from(array_exprs) else { return plan_err!("UNNEST takes one ARRAY or MAP") };
    let mut items = context.sql_to_expr(items, left.schema())?;
    if matches!(items.get_type(left.schema())?, DataType::Map(..)) {
        items = map_entries(items);
    }
    let element = match items.get_type(left.schema())? {
        DataType::List(element) | DataType::LargeList(element) | DataType::FixedSizeList(element, _) => element,
        other => return plan_err!("UNNEST takes an ARRAY or a MAP, not {}", freshet_api::types::name(&other)),
    };

    let table = alias.as_ref().map_or("unnest", |alias| &alias.name.value);
    let given: Vec<_> = alias.iter().flat_map(|alias| &alias.columns).map(|column| column.name.value.clone()).collect();
    let mut values = match element.data_type() {
        DataType::Struct(fields) if fields.len() == 1 || given.len() != 1 + usize::from(with_ordinality) => {
            fields.iter().map(|field| (get_field(column(ITEM), field.name().as_str()), field.name().clone())).collect()
        }
        _ => vec![(column(ITEM), table.to_owned())],
    };
    let mut lists = vec![items.clone().alias(ITEM)];
    if with_ordinality {
        lists.push(gen_series(lit(1i64), cast(array_length(items), DataType::Int64), lit(1i64)).alias(NUMBER));
        values.push((column(NUMBER), "ordinality".into()));
    }
    if !given.is_empty() && given.len() != values.len() {
        return plan_err!("this UNNEST gives {} columns, and its alias names {}", values.len(), given.len());
    }
    let named = values.into_iter().enumerate().map(|(index, (value, name))| {
        value.alias_qualified(
            Some(TableReference::bare(table)),
            spellings.lock().settle(given.get(index).unwrap_or(&name)),
        )
    });
    let kept: Vec<_> = left.schema().columns().into_iter().map(Expr::Column).collect();
    let unnested =
        [ITEM, NUMBER][..lists.len()].iter().map(|name| datafusion::common::Column::new_unqualified(*name)).collect();
    LogicalPlanBuilder::from(left)
        .project(kept.iter().cloned().chain(lists))?
        .unnest_columns_with_options(unnested, UnnestOptions::new().with_null_handling(null_handling))?
        .project(kept.into_iter().chain(named))?
        .build()
}
