//! `SESSION_CONFIGS()['dt.args.x']`, which is planned as a call with the key for its argument.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use arrow::datatypes::DataType;
use datafusion::{
    common::{
        ScalarValue,
        tree_node::{Transformed, TreeNode},
    },
    error::DataFusionError,
    logical_expr::{
        BinaryExpr, ColumnarValue, Expr, LogicalPlan, Operator, ScalarUDF, Volatility, create_udf,
        utils::split_conjunction,
    },
};
use freshet_api::{Error, Result};

pub const FUNCTION: &str = "session_configs";
pub const PREFIX: &str = "dt.args.";

/// By their keys, which are in lower case.
pub type Arguments = BTreeMap<String, String>;

pub fn unset(key: &str) -> Error {
    Error::new(format!("the query reads the parameter '{key}', which is not set")).hint(format!("first SET {key} = .."))
}

pub fn function(arguments: Arguments) -> ScalarUDF {
    let value = move |given: &[ColumnarValue]| {
        let key = ScalarValue::try_from_array(&given[0].to_array(1)?, 0)?.to_string().to_lowercase();
        let value = arguments.get(&key).ok_or_else(|| DataFusionError::External(unset(&key).into()))?;
        Ok(ColumnarValue::Scalar(value.as_str().into()))
    };
    create_udf(FUNCTION, vec![DataType::Utf8], DataType::Utf8, Volatility::Immutable, Arc::new(value))
}

/// The key, if `value` reads a parameter. It is empty unless it is a literal.
pub fn key_of(value: &Expr) -> Option<String> {
    let Expr::ScalarFunction(call) = value else { return None };
    let key = || call.args.first()?.as_literal()?.try_as_str()?;
    (call.name() == FUNCTION).then(|| key().unwrap_or_default().to_lowercase())
}

/// The keys that a plan reads, before it is optimized.
pub fn read_by(plan: &LogicalPlan) -> Result<BTreeSet<String>> {
    let mut keys = BTreeSet::new();
    super::each_expression(plan, |value| keys.extend(key_of(value)))?;
    match keys.iter().find(|key| key.strip_prefix(PREFIX).is_none_or(str::is_empty)) {
        Some(key) => Err(Error::new(format!("SESSION_CONFIGS() has no key '{key}'"))
            .hint(format!("a key is a string that starts with '{PREFIX}', as in SESSION_CONFIGS()['{PREFIX}day']"))),
        None => Ok(keys),
    }
}

/// The parameters that a column of `plan` equals in all of its rows, before it is optimized.
pub fn equated_with(plan: &LogicalPlan, position: usize) -> Vec<String> {
    equated(plan, vec![Expr::Column(plan.schema().qualified_field(position).into())], &[])
}

fn without_casts(value: &Expr) -> &Expr {
    match value {
        Expr::Cast(cast) => without_casts(&cast.expr),
        Expr::TryCast(cast) => without_casts(&cast.expr),
        other => other,
    }
}

/// `equal` holds expressions on the columns of `plan` that all have the value in question, and `above` the
/// equalities that later conditions demand of these same columns.
fn equated(plan: &LogicalPlan, mut equal: Vec<Expr>, above: &[(&Expr, &Expr)]) -> Vec<String> {
    let condition = match plan {
        LogicalPlan::Filter(filter) => Some(&filter.predicate),
        LogicalPlan::Join(join) if !join.join_type.is_outer() => join.filter.as_ref(),
        _ => None,
    };
    let pairs = condition.into_iter().flat_map(split_conjunction).filter_map(|part| match part {
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Eq, right }) => Some([(&**left, &**right), (right, left)]),
        _ => None,
    });
    let pairs: Vec<_> = pairs.flatten().chain(above.iter().copied()).collect();
    while let Some((_, other)) = pairs.iter().find(|(own, other)| equal.contains(own) && !equal.contains(other)) {
        equal.push(Expr::clone(other));
    }
    let mut keys: Vec<_> = equal.iter().filter_map(|value| key_of(without_casts(value))).collect();
    let below = |input: &LogicalPlan| {
        // What each column of `plan` is in terms of `input`.
        let origin = |position: usize| match plan {
            LogicalPlan::Projection(projection) => projection.expr.get(position).cloned(),
            LogicalPlan::Aggregate(groups) => groups.group_expr.get(position).cloned(),
            LogicalPlan::SubqueryAlias(_) | LogicalPlan::Union(_) => {
                input.schema().columns().get(position).cloned().map(Expr::Column)
            }
            LogicalPlan::Unnest(_) => None,
            _ => plan
                .schema()
                .columns()
                .into_iter()
                .nth(position)
                .filter(|own| input.schema().has_column(own))
                .map(Expr::Column),
        };
        let translate = |value: &Expr| {
            let translated = value.clone().transform_up(|part| match &part {
                Expr::Column(own) => origin(plan.schema().index_of_column(own)?)
                    .map(|origin| Transformed::yes(origin.unalias()))
                    .ok_or_else(|| DataFusionError::Plan(String::new())),
                _ => Ok(Transformed::no(part)),
            });
            translated.ok().map(|value| value.data)
        };
        let keeps_columns = matches!(plan, LogicalPlan::Filter(_) | LogicalPlan::Join(_));
        equated(input, equal.iter().filter_map(translate).collect(), if keeps_columns { &pairs } else { &[] })
    };
    let each = plan.inputs().into_iter().map(below);
    match plan {
        LogicalPlan::Union(_) => keys.extend(
            each.reduce(|all, own| all.into_iter().filter(|key| own.contains(key)).collect()).unwrap_or_default(),
        ),
        _ => keys.extend(each.flatten()),
    }
    keys
}
