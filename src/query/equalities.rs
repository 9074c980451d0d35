//! What a query's equalities demand of its parameters, if one of its columns is to have a given value.

use datafusion::{
    common::{
        DFSchema,
        tree_node::{Transformed, TreeNode},
    },
    error::DataFusionError,
    logical_expr::{
        Between, BinaryExpr, Expr, ExprSchemable,
        JoinType::*,
        LogicalPlan, Operator, binary_expr, cast,
        expr::InList,
        lit,
        utils::{merge_schema, split_conjunction},
    },
};

use super::parameters::key_of;

type Pair<'a> = (&'a Expr, &'a Expr);

/// A condition on parameters alone. Unless it holds, no row of `plan`, which is not optimized, has the constant `value`
/// in the column at `position`.
pub fn demand(plan: &LogicalPlan, position: usize, value: &Expr) -> Option<Expr> {
    demand_of(plan, value, vec![Expr::Column(plan.schema().qualified_field(position).into())], &[])
}

fn sides(condition: &Expr) -> Option<Pair<'_>> {
    match condition {
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Eq | Operator::IsNotDistinctFrom, right }) => {
            Some((left, right))
        }
        Expr::InList(InList { expr, list, negated: false }) if let [only] = &list[..] => Some((expr, only)),
        Expr::Between(Between { expr, negated: false, low, high }) if low == high => Some((expr, low)),
        _ => None,
    }
}

/// Those that hold of all its rows.
fn equalities(plan: &LogicalPlan) -> Vec<Pair<'_>> {
    let (condition, keys) = match plan {
        LogicalPlan::Filter(filter) => (Some(&filter.predicate), &[][..]),
        LogicalPlan::Join(join) if matches!(join.join_type, Inner | LeftSemi | RightSemi) => {
            (join.filter.as_ref(), &join.on[..])
        }
        _ => return Vec::new(),
    };
    let pairs = condition.into_iter().flat_map(split_conjunction).filter_map(sides);
    pairs.chain(keys.iter().map(|(left, right)| (left, right))).flat_map(|(a, b)| [(a, b), (b, a)]).collect()
}

fn is_of_parameters(value: &Expr) -> bool {
    !value.any_column_refs() && value.exists(|part| Ok(key_of(part).is_some())).unwrap_or(false)
}

/// `value` with `new` in place of `old`, if it is `old` under any casts.
fn under_casts(value: &Expr, old: &Expr, new: &Expr) -> Option<Expr> {
    match value {
        _ if value == old => Some(new.clone()),
        Expr::Cast(own) => Some(cast(under_casts(&own.expr, old, new)?, own.field.data_type().clone())),
        _ => None,
    }
}

/// What follows if `own` has `value`, and `side` equals `given`.
fn consequence(own: &Expr, value: &Expr, (side, given): Pair, schema: &DFSchema) -> Option<Expr> {
    let value = &cast(value.clone(), own.get_type(schema).ok()?);
    let (left, right) = match under_casts(side, own, value) {
        Some(left) => (left, given.clone()),
        None => (value.clone(), under_casts(own, side, &cast(given.clone(), side.get_type(schema).ok()?))?),
    };
    Some(binary_expr(left, Operator::IsNotDistinctFrom, right))
}

/// What the column of `plan` at `position` is in terms of `input`.
fn origin(plan: &LogicalPlan, input: &LogicalPlan, position: usize) -> Option<Expr> {
    let column = |plan: &LogicalPlan, position: usize| plan.schema().columns().into_iter().nth(position);
    match plan {
        LogicalPlan::Projection(projection) => projection.expr.get(position).cloned(),
        LogicalPlan::Aggregate(groups) => groups.group_expr.get(position).cloned(),
        LogicalPlan::SubqueryAlias(_) | LogicalPlan::Union(_) => column(input, position).map(Expr::Column),
        LogicalPlan::Unnest(unnest) => {
            let own = column(input, *unnest.dependency_indices.get(position)?)?;
            unnest.exec_columns.iter().all(|unnested| unnested.name != own.name).then_some(Expr::Column(own))
        }
        _ => column(plan, position).filter(|own| input.schema().has_column(own)).map(Expr::Column),
    }
}

/// `equal` holds expressions on the columns of `plan` that all have the value, and `above` the equalities that later
/// conditions demand of these same columns.
fn demand_of(plan: &LogicalPlan, value: &Expr, mut equal: Vec<Expr>, above: &[Pair]) -> Option<Expr> {
    let pairs: Vec<_> = equalities(plan).into_iter().chain(above.iter().copied()).collect();
    let schema = merge_schema(&[&[plan], &plan.inputs()[..]].concat());
    // Equal values of two types can differ after a cast.
    let is_alike = |(a, b): Pair| match (a.get_type(&schema), b.get_type(&schema)) {
        (Ok(a), Ok(b)) => a == b || (a.is_integer() && b.is_integer()),
        _ => false,
    };
    let is_news = |equal: &[Expr], (own, other): Pair| {
        equal.contains(own) && !equal.contains(other) && other.any_column_refs() && is_alike((own, other))
    };
    while let Some((_, other)) = pairs.iter().find(|pair| is_news(&equal, **pair)) {
        equal.push(Expr::clone(other));
    }
    let mut demands = Vec::new();
    for own in &equal {
        demands.extend(
            is_of_parameters(own).then(|| binary_expr(value.clone(), Operator::IsNotDistinctFrom, own.clone())),
        );
        let given = pairs.iter().filter(|(_, given)| is_of_parameters(given));
        demands.extend(given.filter_map(|pair| consequence(own, value, *pair, &schema)));
    }
    let below = |input: &LogicalPlan| {
        let translate = |own: &Expr| {
            let translated = own.clone().transform_up(|part| match &part {
                Expr::Column(column) => origin(plan, input, plan.schema().index_of_column(column)?)
                    .map(|origin| Transformed::yes(origin.unalias()))
                    .ok_or_else(|| DataFusionError::Plan(String::new())),
                _ => Ok(Transformed::no(part)),
            });
            translated.ok().map(|own| own.data)
        };
        let keeps_columns = matches!(plan, LogicalPlan::Filter(_) | LogicalPlan::Join(_));
        demand_of(input, value, equal.iter().filter_map(translate).collect(), if keeps_columns { &pairs } else { &[] })
    };
    let each = plan.inputs().into_iter().map(below);
    match plan {
        LogicalPlan::Union(_) => demands.extend(each.map(|own| own.unwrap_or(lit(true))).reduce(Expr::or)),
        // It makes NULLs of its own.
        LogicalPlan::Join(join) if join.join_type.is_outer() && value.as_literal().is_some_and(|own| own.is_null()) => {
        }
        _ => demands.extend(each.flatten()),
    }
    demands.into_iter().reduce(Expr::and)
}
