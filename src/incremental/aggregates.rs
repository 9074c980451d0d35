//! Lowers aggregates and windows.

use std::{collections::BTreeMap, sync::Arc};

use arrow::datatypes::DataType;
use datafusion::{
    common::{DFSchema, NullEquality},
    functions_aggregate::count::count,
    logical_expr::{
        Aggregate, Expr, ExprFunctionExt, ExprSchemable, JoinType, Window, expr::AggregateFunction, lit,
        utils::disjunction,
    },
};
use freshet_api::{Error, Result};

use super::{
    Join, Node, Rule, Step,
    lower::{Lowered, Lowering},
    merge::{Merge, is_mergeable, when},
    plans::{self, column},
};
use crate::query::explain;

struct Call {
    function: AggregateFunction,
    argument: DataType,
    result: DataType,
}

impl Call {
    fn new(value: Expr, schema: &DFSchema) -> Result<Self> {
        let result = value.get_type(schema).map_err(explain)?;
        let Expr::AggregateFunction(function) = value.unalias_nested().data else {
            return Err(Error::internal("an aggregate that is none"));
        };
        let argument = function.params.args.first().map(|first| first.get_type(schema)).transpose().map_err(explain)?;
        Ok(Self { function, argument: argument.unwrap_or(DataType::Null), result })
    }
}

fn unique(names: &[String]) -> Vec<String> {
    let is_first = |(index, name): &(usize, &String)| !names[..*index].contains(name);
    names.iter().enumerate().filter(is_first).map(|(_, name)| name.clone()).collect()
}

impl Lowering {
    pub(super) fn aggregate(&mut self, plan: &Aggregate) -> Result<Lowered> {
        if plan.group_expr.iter().any(|key| matches!(key, Expr::GroupingSet(_))) {
            return Err(Error::new("the query has GROUPING SETS, ROLLUP or CUBE"));
        }
        let mut input = self.plan(&plan.input)?;
        let keys = self.values(&mut input, plan.input.schema(), &plan.group_expr)?;
        let values = self.values(&mut input, plan.input.schema(), &plan.aggr_expr)?;
        let Lowered { node: input, names: key_names } = self.extend(input.node, keys)?;
        let (keys, empty) = (unique(&key_names), plans::nothing(&input.columns)?);
        let calls = values.iter().map(|value| Call::new(value.clone(), empty.schema())).collect::<Result<Vec<_>>>()?;
        let groups = match calls.iter().find(|call| !is_mergeable(&call.function, &call.argument)) {
            None => self.mergeable(input, &keys, calls)?,
            Some(call) if keys.is_empty() && self.natures.is_none() => {
                return Err(Error::new(format!(
                    "`{}` without GROUP BY depends on all rows",
                    call.function.func.name()
                )));
            }
            Some(_) => {
                let step = |values| Step::Aggregate(plans::named(&keys).collect(), values);
                self.regroup(input, &keys, values, step)?
            }
        };
        Ok(Lowered { names: [key_names, groups.names].concat(), ..groups })
    }

    /// The names are those of the calls' results. Each DISTINCT call is a plain one over the distinct values.
    fn mergeable(&mut self, input: Arc<Node>, keys: &[String], calls: Vec<Call>) -> Result<Lowered> {
        let (mut distinct, plain): (Vec<_>, Vec<_>) =
            calls.into_iter().enumerate().partition(|(_, call)| call.function.params.distinct);
        let (first, (mut positions, plain)): (_, (Vec<_>, _)) = (self.last_number() + 1, plain.into_iter().unzip());
        let mut groups = self.merge(Arc::clone(&input), keys, plain)?;
        while let Some(arguments) = distinct.first().map(|(_, call)| call.function.params.args.clone()) {
            let (own_positions, alike): (Vec<_>, _) =
                distinct.extract_if(.., |(_, call)| call.function.params.args == arguments).unzip();
            let (own, own_keys) = self.over_distinct_values(Arc::clone(&input), keys, alike)?;
            let on = keys.iter().cloned().zip(own_keys).collect();
            let all = Join::every_pair(&groups.node, &own.node, JoinType::Inner);
            groups.node = self.join(Join { on, nulls: NullEquality::NullEqualsNull, ..all });
            groups.names.extend(own.names);
            positions.extend(own_positions);
        }
        self.families.extend((first..=self.last_number()).map(|id| (id, first)));
        let names: BTreeMap<_, _> = positions.into_iter().zip(groups.names).collect();
        Ok(Lowered { names: names.into_values().collect(), ..groups })
    }

    /// Calls on the same argument share its values, each of which counts its rows for each filter. Also gives the names
    /// that `keys` have in the result.
    fn over_distinct_values(
        &mut self,
        input: Arc<Node>,
        keys: &[String],
        mut calls: Vec<Call>,
    ) -> Result<(Lowered, Vec<String>)> {
        let mut filters: Vec<_> =
            calls.iter_mut().map(|call| call.function.params.filter.take().map(|own| *own)).collect();
        // The argument may fail on the rows that no call takes.
        let taken = filters.iter().cloned().collect::<Option<Vec<_>>>().and_then(disjunction);
        let argument = calls[0].function.params.args[0].clone();
        let argument = taken.into_iter().fold(argument, |value, taken| when(taken, value, None));
        if calls.len() == 1 {
            filters.clear();
        }
        let values = plans::named(keys).chain([argument]).chain(filters.iter().flatten().cloned());
        let rows = self.project(input, values.collect())?;
        let Lowered { node, mut names } = self.renamed(rows.node, &rows.names)?;
        let (conditions, empty) = (names.split_off(keys.len() + 1), plans::nothing(&node.columns)?);
        let counts = plans::named(&conditions)
            .map(|condition| Call::new(count(lit(1i64)).filter(condition).build().map_err(explain)?, empty.schema()));
        let values = self.merge(node, &names, counts.collect::<Result<_>>()?)?;
        let filtered = calls.iter_mut().zip(&filters).filter(|(_, filter)| filter.is_some());
        for ((call, _), rows) in filtered.zip(plans::named(&values.names)) {
            call.function.params.filter = Some(Box::new(rows.gt(lit(0i64))));
        }
        let argument: Vec<_> = plans::named(&names.split_off(keys.len())).collect();
        calls.iter_mut().for_each(|call| call.function.params.args = argument.clone());
        Ok((self.merge(values.node, &names, calls)?, names))
    }

    fn merge(&mut self, mut input: Arc<Node>, keys: &[String], calls: Vec<Call>) -> Result<Lowered> {
        let mut merge = Merge::new(self.number());
        let result =
            |call: &Call| merge.add(&call.function, &call.argument, &call.result).alias(call.function.func.name());
        let results: Vec<_> = calls.iter().map(result).collect();
        let mut copy = None;
        if merge.has_extremes() && !self.only_grows(&input) {
            input = self.stored(input, keys, Rule::Copy)?;
            copy = Some(input.id);
        }
        let groups = self.stored(input, keys, Rule::Merge(merge))?;
        self.families.extend(copy.map(|copy| (copy, groups.id)));
        let Lowered { node, mut names } = self.project(groups, plans::named(keys).chain(results).collect())?;
        Ok(Lowered { node, names: names.split_off(keys.len()) })
    }

    pub(super) fn distinct(&mut self, input: Arc<Node>, columns: Vec<String>) -> Result<Arc<Node>> {
        Ok(self.merge(input, &unique(&columns), Vec::new())?.node)
    }

    /// One row: how many rows there are, and how many of them have a value in `name`.
    pub(super) fn counts(&mut self, input: Arc<Node>, name: &str) -> Result<Lowered> {
        let empty = plans::nothing(&input.columns)?;
        let calls = [lit(1i64), column(name)].map(|value| Call::new(count(value), empty.schema()));
        self.merge(input, &[], calls.into_iter().collect::<Result<_>>()?)
    }

    /// How many rows each key has.
    pub(super) fn row_counts(&mut self, input: Arc<Node>, keys: &[String]) -> Result<Lowered> {
        let call = Call::new(count(lit(1i64)), plans::nothing(&input.columns)?.schema())?;
        self.merge(input, keys, vec![call])
    }

    fn regroup(
        &mut self,
        input: Arc<Node>,
        keys: &[String],
        values: Vec<Expr>,
        step: impl FnOnce(Vec<Expr>) -> Step,
    ) -> Result<Lowered> {
        let values: Vec<_> = values.into_iter().map(|value| value.unalias_nested().data).collect();
        let names: Vec<_> = values.iter().map(|value| self.fresh(&value.qualified_name().1)).collect();
        let step = step(values.into_iter().zip(&names).map(|(value, name)| value.alias(name)).collect());
        let copy = self.stored(input, keys, Rule::Copy)?;
        Ok(Lowered { node: self.regrouped(copy, keys, vec![step])?, names })
    }

    pub(super) fn regrouped(&mut self, copy: Arc<Node>, keys: &[String], steps: Vec<Step>) -> Result<Arc<Node>> {
        let (family, node) = (copy.id, self.stored(copy, keys, Rule::Regroup(steps))?);
        self.families.insert(node.id, family);
        Ok(node)
    }

    /// The windows of one node can differ, so each is a regrouping of its own unless they are partitioned alike.
    pub(super) fn window(&mut self, plan: &Window) -> Result<Lowered> {
        let mut input = self.plan(&plan.input)?;
        let values = self.values(&mut input, plan.input.schema(), &plan.window_expr)?;
        let partition_by = |value: &Expr| match value.clone().unalias_nested().data {
            Expr::WindowFunction(function) => function.params.partition_by,
            _ => Vec::new(),
        };
        for alike in values.chunk_by(|a, b| partition_by(a) == partition_by(b)) {
            let keys = partition_by(&alike[0]);
            if keys.iter().all(|key| !key.any_column_refs()) && self.natures.is_none() {
                return Err(Error::new("a window without PARTITION BY depends on all rows"));
            }
            let keyed = self.extend(input.node, keys)?;
            let windows = self.regroup(keyed.node, &unique(&keyed.names), alike.to_vec(), Step::Window)?;
            input = Lowered { node: windows.node, names: [input.names, windows.names].concat() };
        }
        Ok(input)
    }
}
