//! Ties what a query says of processing time to the arrivals of its rows.

use std::sync::Arc;

use arrow::datatypes::{DataType, TimeUnit};
use datafusion::{
    common::{
        Result, plan_err,
        tree_node::{Transformed, TreeNode},
    },
    logical_expr::{Aggregate, Expr, LogicalPlan, cast, expr_rewriter::NamePreserver},
};
use freshet_api::types::Zone;

use super::arrivals::ARRIVAL;
use crate::{
    pipeline::{lineage::carrying, transform::is_stateless},
    query::explain,
    sql::Query,
};

/// The aggregates that pick a row by its place, and those that list rows.
const PICKING: [&str; 2] = ["first_value", "last_value"];
const LISTING: [&str; 2] = ["array_agg", "string_agg"];

pub(super) fn instant(arrival: Expr, zone: &Zone) -> Expr {
    let in_zone = |zone: &str| DataType::Timestamp(TimeUnit::Microsecond, Some(zone.into()));
    cast(cast(arrival, in_zone("UTC")), in_zone(&zone.name))
}

pub(super) fn by_arrival(mut plan: LogicalPlan, query: &Query, zone: &Zone) -> freshet_api::Result<LogicalPlan> {
    if query.mentions("proctime") {
        plan = plan.transform_up(|node| set_clocks(node, zone).map(Transformed::yes)).map_err(explain)?.data;
    }
    Ok(plan.transform_up_with_subqueries(order_aggregates).map_err(explain)?.data)
}

/// `rows` with the column of their arrivals, if each of them is a row of a landed input.
fn with_arrival(rows: &LogicalPlan) -> Option<(LogicalPlan, Expr)> {
    let rows = is_stateless(rows).then(|| carrying(rows.clone(), ARRIVAL).ok())??;
    let arrival = rows.schema().columns().into_iter().find(|own| own.name == ARRIVAL)?;
    Some((rows, Expr::Column(arrival)))
}

/// Has `PROCTIME()` give the arrival of its row.
fn set_clocks(node: LogicalPlan, zone: &Zone) -> Result<LogicalPlan> {
    let is_clock = |part: &Expr| matches!(part, Expr::ScalarFunction(call) if call.name() == "proctime");
    let asks = node.expressions().iter().any(|value| value.exists(|part| Ok(is_clock(part))).unwrap_or(false));
    let carried = match node.inputs()[..] {
        [input] if asks => with_arrival(input),
        _ => None,
    };
    let Some((input, arrival)) = carried else { return node.recompute_schema() };
    let (names, instant) = (NamePreserver::new(&node), instant(arrival, zone));
    let node = node.map_children(|_| Ok(Transformed::yes(input.clone())))?.data.map_expressions(|value| {
        let name = names.save(&value);
        let swap = |part| Ok(if is_clock(&part) { Transformed::yes(instant.clone()) } else { Transformed::no(part) });
        Ok(value.transform_up(swap)?.update_data(|value| name.restore(value)))
    });
    node?.data.recompute_schema()
}

/// The name of a call whose result depends on an order that it does not give.
fn unordered(value: &Expr) -> Option<&'static str> {
    match value {
        Expr::Alias(alias) => unordered(&alias.expr),
        Expr::AggregateFunction(call) if call.params.order_by.is_empty() && !call.params.distinct => {
            PICKING.into_iter().chain(LISTING).find(|name| *name == call.func.name())
        }
        _ => None,
    }
}

/// Stored rows have no order, so `LAST_VALUE` and its like are given that of arrival.
fn order_aggregates(node: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    let LogicalPlan::Aggregate(groups) = &node else { return Ok(Transformed::no(node)) };
    let calls: Vec<_> = groups.aggr_expr.iter().filter_map(unordered).collect();
    let Some((input, arrival)) = calls.first().and_then(|_| with_arrival(&groups.input)) else {
        return match calls.iter().find(|name| PICKING.contains(name)).map(|name| name.to_uppercase()) {
            Some(name) => {
                plan_err!("{name} needs an order, and these rows have none; write {name}(value ORDER BY time)")
            }
            None => Ok(Transformed::no(node)),
        };
    };
    let names = NamePreserver::new(&node);
    let ordered = |value: &Expr| match value.clone().unalias_nested().data {
        Expr::AggregateFunction(mut call) if unordered(value).is_some() => {
            call.params.order_by = vec![arrival.clone().sort(true, true)];
            names.save(value).restore(Expr::AggregateFunction(call))
        }
        _ => value.clone(),
    };
    let values = groups.aggr_expr.iter().map(ordered).collect();
    Ok(Transformed::yes(LogicalPlan::Aggregate(Aggregate::try_new(
        Arc::new(input),
        groups.group_expr.clone(),
        values,
    )?)))
}
