//! `TUMBLE`, `HOP` and `CUMULATE`, which give each row once for each of its windows. They keep nothing, and wait for no
//! watermark: a window is whatever rows have its bounds.

use std::sync::Arc;

use arrow::{
    array::{Array, ArrayRef, AsArray, ListArray, TimestampMicrosecondArray},
    buffer::OffsetBuffer,
    datatypes::{DataType, TimestampMicrosecondType},
};
use datafusion::{
    common::{Column, DFSchema, Result, ScalarValue, plan_datafusion_err, plan_err},
    logical_expr::{
        Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, ScalarUDF, Volatility, cast, lit,
        planner::{PlannedRelation, RelationPlanner, RelationPlannerContext, RelationPlanning},
    },
    sql::sqlparser::ast::{FunctionArg, FunctionArgExpr, TableFactor},
};
use freshet_api::types;
use parking_lot::Mutex;

use super::{column, inline};
use crate::sql::{Spellings, WINDOW_MARK};

const COLUMNS: [&str; 3] = ["window_start", "window_end", "window_time"];
const BOUND: &str = "\u{0}bound";
const MOST_WINDOWS_OF_A_ROW: i64 = 10_000;

#[derive(Debug)]
pub struct Windows(pub Arc<Mutex<Spellings>>);

fn window_call(factor: &TableFactor) -> Option<(String, Vec<FunctionArg>)> {
    let TableFactor::Table { name, args: Some(arguments), .. } = factor else { return None };
    Some((name.0.first()?.as_ident()?.value.strip_prefix(WINDOW_MARK)?.to_uppercase(), arguments.args.clone()))
}

impl RelationPlanner for Windows {
    fn plan_relation(
        &self,
        relation: TableFactor,
        context: &mut dyn RelationPlannerContext,
    ) -> Result<RelationPlanning> {
        let TableFactor::NestedJoin { table_with_joins: table, alias } = &relation else {
            return Ok(RelationPlanning::Original(Box::new(relation)));
        };
        let Some((name, arguments)) = table.joins.last().and_then(|join| window_call(&join.relation)) else {
            return Ok(RelationPlanning::Original(Box::new(relation)));
        };
        if table.joins.len() > 1 {
            return plan_err!("{name} takes one table, or a query in brackets");
        }
        let rows = context.plan(table.relation.clone())?;
        let value = |argument| match argument {
            FunctionArg::Unnamed(FunctionArgExpr::Expr(value)) => context.sql_to_expr(value, rows.schema()),
            other => plan_err!("{name} cannot take `{other}`"),
        };
        let values = arguments.into_iter().map(value).collect::<Result<Vec<_>>>()?;
        let Some((time, lengths)) = values.split_first() else { return plan_err!("{name} lacks a time") };
        let lengths = lengths.iter().map(|value| micros(&name, value)).collect::<Result<Vec<_>>>()?;
        let names = COLUMNS.map(|name| self.0.lock().settle(name));
        let plan = plan(&name, rows, time.clone(), &lengths, names)?;
        Ok(RelationPlanning::Planned(Box::new(PlannedRelation::new(plan, alias.clone()))))
    }
}

fn micros(function: &str, length: &Expr) -> Result<i64> {
    match length {
        Expr::Negative(inner) => micros(function, inner).map(|length| -length),
        Expr::Literal(ScalarValue::IntervalMonthDayNano(Some(span)), _)
            if span.months == 0 && span.days.abs() < 100_000 =>
        {
            Ok(i64::from(span.days) * 86_400_000_000 + span.nanoseconds / 1000)
        }
        _ => plan_err!("{function} takes intervals of a fixed length, such as INTERVAL '10' MINUTE"),
    }
}

fn interval(micros: i64) -> Expr {
    const DAY: i64 = 86_400_000_000;
    lit(ScalarValue::new_interval_mdn(0, (micros / DAY) as i32, micros % DAY * 1000))
}

/// The last multiple of `step`, counted from `offset`, that is not after `time`.
fn floor(time: i64, step: i64, offset: i64) -> i64 {
    time.saturating_sub(time.saturating_sub(offset).rem_euclid(step))
}

fn start_of(size: i64, offset: i64) -> ScalarUDF {
    let floors = move |times: &[ArrayRef]| {
        let times = times[0].as_primitive::<TimestampMicrosecondType>();
        Ok(Arc::new(times.unary::<_, TimestampMicrosecondType>(|time| floor(time, size, offset))) as ArrayRef)
    };
    let name = format!("window_start_{size}_{offset}");
    inline::function(&name, vec![types::TIMESTAMP], types::TIMESTAMP, Volatility::Immutable, floors)
}

/// For each time, the moments `step` apart in the range that `span` gives.
fn series(name: String, step: i64, span: impl Fn(i64) -> [i64; 2] + Send + Sync + 'static) -> ScalarUDF {
    let element = types::nullable("item", types::TIMESTAMP);
    let returns = DataType::List(Arc::clone(&element));
    let lists = move |times: &[ArrayRef]| {
        let (times, mut moments) = (times[0].as_primitive::<TimestampMicrosecondType>(), Vec::new());
        let lengths = times.iter().map(|time| {
            let before = moments.len();
            moments.extend(time.map(&span).into_iter().flat_map(|[first, last]| (first..=last).step_by(step as usize)));
            moments.len() - before
        });
        let offsets = OffsetBuffer::from_lengths(lengths);
        let moments = Arc::new(TimestampMicrosecondArray::from(moments));
        Ok(Arc::new(ListArray::try_new(Arc::clone(&element), offsets, moments, times.nulls().cloned())?) as ArrayRef)
    };
    inline::function(&name, vec![types::TIMESTAMP], returns, Volatility::Immutable, lists)
}

fn hop_starts(step: i64, size: i64, offset: i64) -> ScalarUDF {
    let first = move |time: i64| floor(time.saturating_sub(size), step, offset).saturating_add(step);
    series(format!("hop_{step}_{size}_{offset}"), step, move |time| [first(time), time])
}

fn cumulate_ends(step: i64, size: i64, offset: i64) -> ScalarUDF {
    let end = move |time, length| floor(time, length, offset).saturating_add(length);
    series(format!("cumulate_{step}_{size}_{offset}"), step, move |time| [end(time, step), end(time, size)])
}

/// A function that computes the bounds of windows, from its name, which says all about it.
pub fn window_function(name: &str) -> Option<ScalarUDF> {
    let (kind, lengths) = name.strip_prefix("window_").unwrap_or(name).split_once('_')?;
    match (kind, &lengths.split('_').map(|length| length.parse().ok()).collect::<Option<Vec<i64>>>()?[..]) {
        ("start", &[size @ (1..), offset]) => Some(start_of(size, offset)),
        ("hop", &[step @ (1..), size @ (1..), offset]) => Some(hop_starts(step, size, offset)),
        ("cumulate", &[step @ (1..), size @ (1..), offset]) => Some(cumulate_ends(step, size, offset)),
        _ => None,
    }
}

/// The type of `window_time`.
fn time_type(function: &str, time: &Expr, schema: &DFSchema) -> Result<DataType> {
    match time.get_type(schema)? {
        DataType::Timestamp(_, zone) => Ok(DataType::Timestamp(arrow::datatypes::TimeUnit::Microsecond, zone)),
        text if text.is_string() => Ok(types::TIMESTAMP),
        other => Err(plan_datafusion_err!(
            "{function} needs a TIMESTAMP, and `{}` is {}; compute one, as with TO_TIMESTAMP_LTZ",
            time.qualified_name().1,
            types::name(&other)
        )),
    }
}

fn plan(function: &str, rows: LogicalPlan, time: Expr, lengths: &[i64], names: [String; 3]) -> Result<LogicalPlan> {
    if let Some(name) = names.iter().find(|name| rows.schema().has_column_with_unqualified_name(name)) {
        return plan_err!("{function} adds `{name}`, which its table has already; give that another name with AS");
    }
    let (step, size, offset) = match (function, lengths) {
        ("TUMBLE", [size, offset @ ..]) => (*size, *size, offset),
        (_, [step, size, offset @ ..]) => (*step, *size, offset),
        _ => return plan_err!("{function} lacks an interval"),
    };
    if step <= 0 || size <= 0 {
        return plan_err!("the intervals of {function} must be above zero");
    } else if size / step > MOST_WINDOWS_OF_A_ROW {
        return plan_err!(
            "{function} would put each row in more than {MOST_WINDOWS_OF_A_ROW} windows; take a longer step"
        );
    } else if function == "CUMULATE" && size % step != 0 {
        return plan_err!("the size of CUMULATE must be a multiple of its step");
    }
    let (offset, time_type) = (offset.first().copied().unwrap_or_default(), time_type(function, &time, rows.schema())?);
    let (bound, start, end) = match function {
        "TUMBLE" => (start_of(size, offset), column(BOUND), column(BOUND) + interval(size)),
        "HOP" => (hop_starts(step, size, offset), column(BOUND), column(BOUND) + interval(size)),
        _ => {
            let start = start_of(size, offset).call(vec![column(BOUND) - interval(step)]);
            (cumulate_ends(step, size, offset), start, column(BOUND))
        }
    };
    let bound = bound.call(vec![cast(time, types::TIMESTAMP)]);
    let kept: Vec<_> = rows.schema().columns().into_iter().map(Expr::Column).collect();
    let table = rows.schema().iter().next().and_then(|(table, _)| table.cloned());
    let mut plan = LogicalPlanBuilder::from(rows).project(kept.iter().cloned().chain([bound.alias(BOUND)]))?;
    if function != "TUMBLE" {
        plan = plan.unnest_column(Column::new_unqualified(BOUND))?;
    }
    let last_moment = cast(end.clone() - interval(1000), time_type);
    let added = [start, end, last_moment]
        .into_iter()
        .zip(names)
        .map(|(value, name)| value.alias_qualified(table.clone(), name));
    plan.project(kept.into_iter().chain(added))?.build()
}
