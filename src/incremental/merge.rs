//! Aggregates whose stored parts take in a change, without a look at the rest of the group.

use arrow::datatypes::{DataType, Fields};
use datafusion::{
    common::ScalarValue,
    functions_aggregate::{
        count::{count, count_udaf},
        sum::{sum, sum_udaf},
    },
    logical_expr::{AggregateUDF, Case, Expr, LogicalPlan, cast, expr::AggregateFunction, lit},
};
use freshet_api::Result;

use super::{
    float_sum,
    plans::{self, WEIGHT, column},
};
use crate::query::extremes;

/// Whether a group has lost its least or greatest value, so that its parts cannot tell the next one.
pub const IS_LOST: &str = "#lost";

#[derive(Clone, Copy, PartialEq)]
enum Merging {
    Add,
    AddExactly,
    Least,
    Greatest,
}

struct Part {
    name: String,
    value: Expr,
    merging: Merging,
}

/// The first part counts the group's rows.
pub struct Merge {
    parts: Vec<Part>,
    /// Ends each part's name.
    suffix: usize,
}

pub fn when(condition: Expr, then: Expr, otherwise: Option<Expr>) -> Expr {
    Expr::Case(Case::new(None, vec![(Box::new(condition), Box::new(then))], otherwise.map(Box::new)))
}

/// Whether `call`, on a first argument of this type, can be made of parts, leaving its DISTINCT aside.
pub fn is_mergeable(call: &AggregateFunction, argument: &DataType) -> bool {
    match call.func.name() {
        "count" => !call.params.distinct || call.params.args.len() == 1,
        "sum" => matches!(argument, DataType::Int64 | DataType::UInt64 | DataType::Float64 | DataType::Decimal128(..)),
        "avg" => matches!(argument, DataType::Float64 | DataType::Decimal128(..)),
        "min" | "max" | "bool_and" | "bool_or" => !argument.is_nested() && !argument.is_null(),
        _ => false,
    }
}

impl Merge {
    pub fn new(suffix: usize) -> Self {
        let mut merge = Self { parts: Vec::new(), suffix };
        merge.part(count(lit(1i64)), Merging::Add);
        merge
    }

    fn part(&mut self, value: Expr, merging: Merging) -> Expr {
        if let Some(part) = self.parts.iter().find(|part| part.value == value) {
            return column(&part.name);
        }
        let name = format!("part{}#{}", self.parts.len(), self.suffix);
        self.parts.push(Part { name: name.clone(), value, merging });
        column(&name)
    }

    /// Adds the parts of a mergeable call, and returns its result in terms of them.
    pub fn add(&mut self, call: &AggregateFunction, argument: &DataType, result: &DataType) -> Expr {
        if call.func.name() == "sum" && *argument == DataType::UInt64 {
            let mut signed = call.clone();
            signed.params.args = call.params.args.iter().map(|value| cast(value.clone(), DataType::Int64)).collect();
            return cast(self.add(&signed, &DataType::Int64, &DataType::Int64), result.clone());
        }
        let with = |function: &AggregateUDF| {
            let (arguments, filter) = (call.params.args.clone(), call.params.filter.clone());
            let function = function.clone().into();
            Expr::AggregateFunction(AggregateFunction::new_udf(function, arguments, false, filter, Vec::new(), None))
        };
        match call.func.name() {
            "min" | "bool_and" => return self.part(with(&call.func), Merging::Least),
            "max" | "bool_or" => return self.part(with(&call.func), Merging::Greatest),
            _ => {}
        }
        let values = self.part(with(&count_udaf()), Merging::Add);
        let total = match argument {
            _ if call.func.name() == "count" => return values,
            DataType::Float64 => float_sum::rounded(self.part(with(&float_sum::of_floats()), Merging::AddExactly)),
            _ => self.part(with(&sum_udaf()), Merging::Add),
        };
        let value = match argument {
            _ if call.func.name() == "sum" => total,
            // Dividing first adds four digits, for which 128 bits may have no room.
            DataType::Decimal128(_, scale) => {
                let mean =
                    cast(total, DataType::Decimal256(60, *scale)) / cast(values.clone(), DataType::Decimal256(20, 0));
                cast(mean, result.clone())
            }
            _ => total / cast(values.clone(), DataType::Float64),
        };
        when(values.gt(lit(0i64)), value, None)
    }

    pub fn has_extremes(&self) -> bool {
        self.parts.iter().any(|part| matches!(part.merging, Merging::Least | Merging::Greatest))
    }

    pub fn values(&self) -> Vec<Expr> {
        self.parts.iter().map(|part| part.value.clone().alias(&part.name)).collect()
    }

    /// The parts of each group. Of a change, those of the added rows and of the removed ones come apart, as a change.
    pub fn parts_of(&self, rows: LogicalPlan, keys: &[String]) -> Result<LogicalPlan> {
        let weight = plans::weight_of(&rows);
        let grouped = plans::aggregate(rows, plans::named(keys).chain(weight.clone()).collect(), self.values())?;
        plans::project(
            grouped,
            plans::named(keys).chain(self.parts.iter().map(|part| column(&part.name))).chain(weight),
        )
    }

    /// Merges weighted parts into the `columns` of each group that still has rows, followed by [`IS_LOST`].
    pub fn merged(&self, parts: LogicalPlan, keys: &[String], columns: &Fields) -> Result<LogicalPlan> {
        let (is_added, is_removed) = (column(WEIGHT).gt(lit(0i64)), column(WEIGHT).lt(lit(0i64)));
        let (mut values, mut is_lost) = (Vec::new(), lit(ScalarValue::Boolean(Some(false))));
        for Part { name, merging, .. } in &self.parts {
            let part = column(name);
            let merged = match merging {
                Merging::Add => sum(when(is_added.clone(), part.clone(), Some(-part))),
                Merging::AddExactly => float_sum::of_sums(part, column(WEIGHT)),
                Merging::Least | Merging::Greatest => {
                    let (is_least, removed) = (*merging == Merging::Least, format!("removed {name}"));
                    let extreme = |value| if is_least { extremes::min() } else { extremes::max() }.call(vec![value]);
                    values.push(extreme(when(is_removed.clone(), part.clone(), None)).alias(&removed));
                    let compare = if is_least { Expr::lt_eq } else { Expr::gt_eq };
                    is_lost = is_lost.or(compare(column(&removed), part.clone()).is_true());
                    extreme(when(is_added.clone(), part, None))
                }
            };
            values.push(merged.alias(name));
        }
        let mut groups = plans::aggregate(parts, plans::named(keys).collect(), values)?;
        if !keys.is_empty() {
            groups = plans::filter(groups, column(&self.parts[0].name).gt(lit(0i64)))?;
        }
        let typed =
            columns.iter().map(|field| cast(column(field.name()), field.data_type().clone()).alias(field.name()));
        plans::project(groups, typed.chain([is_lost.alias(IS_LOST)]))
    }
}
