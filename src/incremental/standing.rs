//! Lowers the query of a pipeline. It has no full refresh to fall back on, and it knows which sources only grow.

use std::{collections::HashMap, sync::Arc};

use arrow::datatypes::Fields;
use datafusion::logical_expr::{
    Expr, ExprSchemable, FetchType, LogicalPlan, SkipType, SortExpr, Volatility, lit,
    utils::{conjunction, split_conjunction},
};
use freshet_api::{Error, Result};

use super::{
    Kind, Nature, Node, Rule, Step,
    facts::{highest_rank, ranking},
    lower::{Lowered, Lowering},
    merge::Merge,
    narrow::narrow_scans,
    plans::{self, column},
};
use crate::query::explain;

pub struct Standing {
    /// Has all the other nodes below it.
    pub top: Arc<Node>,
    pub result: Arc<Node>,
    /// The keys that several rows of the result have, unless there can be none.
    pub repeated_keys: Option<Arc<Node>>,
    /// Counts that nothing reads. They keep a ranking from expiring while it gets rows that do not make it in.
    pub tallies: Vec<Arc<Node>>,
    pub(super) natures: Vec<Nature>,
    pub(super) families: HashMap<usize, usize>,
}

/// What a pipeline needs of its state, beside the change of its result.
#[derive(Clone, Copy)]
pub struct Keeping {
    pub can_expire: bool,
    /// Whether the result is stored too.
    pub has_result: bool,
}

impl Standing {
    /// The result has the types of `columns`, and `key` has positions among those.
    pub fn new(
        plan: &LogicalPlan,
        natures: Vec<Nature>,
        columns: &Fields,
        key: Option<&[usize]>,
        keeping: Keeping,
    ) -> Result<Self> {
        let mut lowering = Lowering::standing(natures.clone(), keeping.can_expire);
        let Lowered { node, names } = lowering.plan(&narrow_scans(plan.clone()).map_err(explain)?)?;
        let at = |key: &[usize], names: &[String]| key.iter().map(|index| names[*index].clone()).collect::<Vec<_>>();
        let doubtful = key.filter(|key| !node.is_unique_by(&at(key, &names), &natures));
        let own = plans::nothing(&node.columns)?;
        let typed = plans::named(&names).zip(columns).map(|(value, to)| value.cast_to(to.data_type(), own.schema()));
        let Lowered { node, names } = lowering.project(node, typed.collect::<Result<_, _>>().map_err(explain)?)?;
        let Lowered { node: mut result, names } = lowering.renamed(node, &names)?;
        if keeping.has_result {
            result = lowering.stored(result, &[], Rule::Copy)?;
        }
        let repeated_keys = doubtful.map(|key| lowering.repeated(Arc::clone(&result), &at(key, &names))).transpose()?;
        let (mut top, tallies) =
            (Arc::clone(repeated_keys.as_ref().unwrap_or(&result)), lowering.tallies.take().unwrap_or_default());
        if !tallies.is_empty() {
            top = lowering.node(Fields::empty(), Kind::Union([&[top], &tallies[..]].concat()));
        }
        Ok(Self { top, result, repeated_keys, tallies, natures, families: lowering.families })
    }

    pub fn only_grows(&self) -> bool {
        self.result.only_grows(&self.natures)
    }

    /// Whether computing it anew from the same rows could give another result.
    pub fn has_first_values(&self) -> bool {
        self.top.bottom_up().iter().any(|node| matches!(node.kind, Kind::Stored { rule: Rule::Once(_), .. }))
    }

    /// What [`super::State::rows_of`] needs to read the result, if that is stored.
    pub fn result_layout(&self) -> (usize, &Fields) {
        (self.result.id, &self.result.columns)
    }
}

/// The first function in `value` that gives another result each time.
pub(super) fn changing_call(value: &Expr) -> Option<String> {
    let mut name = None;
    let _ = datafusion::common::tree_node::TreeNode::exists(value, |part| {
        if let Expr::ScalarFunction(call) = part
            && call.func.signature().volatility == Volatility::Volatile
            // The clocks also convert the times that they are given.
            && (call.args.is_empty() || call.name() != "unix_timestamp")
        {
            name = Some(call.name().to_owned());
        }
        Ok(name.is_some())
    });
    name
}

impl Lowering {
    pub(super) fn only_grows(&self, node: &Node) -> bool {
        self.natures.as_ref().is_some_and(|natures| node.only_grows(natures))
    }

    fn repeated(&mut self, rows: Arc<Node>, key: &[String]) -> Result<Arc<Node>> {
        let counts = self.row_counts(rows, key)?;
        let repeated = self.step(counts.node, Step::Filter(column(&counts.names[0]).gt(lit(1i64))))?;
        self.step(repeated, Step::Project(plans::named(key).collect()))
    }

    /// As [`Lowering::project`], for values of which some change from one time to the next.
    pub(super) fn project_once(&mut self, input: Arc<Node>, values: Vec<Expr>) -> Result<Lowered> {
        let (mut first, mut rest) = (plans::each(&input.columns).collect::<Vec<_>>(), Vec::new());
        for value in values {
            rest.push(match changing_call(&value) {
                None => value,
                Some(_) => {
                    let name = self.fresh(&value.qualified_name().1);
                    first.push(value.unalias_nested().data.alias(&name));
                    column(&name)
                }
            });
        }
        let all = input.columns.iter().map(|field| field.name().clone());
        let keys: Vec<_> = if self.only_grows(&input) { Vec::new() } else { all.collect() };
        let stored = self.stored(input, &keys, Rule::Once(Step::Project(first)))?;
        self.project(stored, rest)
    }

    /// A filter on the first ranks of rows that never go.
    pub(super) fn best(&mut self, node: &Node, condition: &Expr) -> Result<Option<Arc<Node>>> {
        let (copy, keys, window) = match &node.kind {
            _ if self.natures.is_none() => return Ok(None),
            Kind::Step(input, step @ Step::Project(values))
                if values.iter().all(|value| value.try_as_col().is_some()) =>
            {
                return self.best(input, condition)?.map(|best| self.step(best, step.clone())).transpose();
            }
            Kind::Stored { input, keys, rule: Rule::Regroup(steps) }
                if let [Step::Window(values)] = &steps[..]
                    && let [window] = &values[..] =>
            {
                (input, keys, window)
            }
            _ => return Ok(None),
        };
        let (rank, input) = (window.qualified_name().1, copy.inputs()[0]);
        let (bounds, others): (Vec<_>, Vec<_>) =
            split_conjunction(condition).into_iter().cloned().partition(|part| highest_rank(part, &rank).is_some());
        let Some(bound) = conjunction(bounds).filter(|_| ranking(window).is_some()) else { return Ok(None) };
        let steps = vec![Step::Window(vec![window.clone()]), Step::Filter(bound)];
        let best = match self.only_grows(input) {
            true => self.tallied(input, keys, steps)?,
            false => self.regrouped(Arc::clone(copy), keys, steps)?,
        };
        conjunction(others).into_iter().try_fold(best, |node, rest| self.step(node, Step::Filter(rest))).map(Some)
    }

    fn tallied(&mut self, input: &Arc<Node>, keys: &[String], steps: Vec<Step>) -> Result<Arc<Node>> {
        let best = self.stored(Arc::clone(input), keys, Rule::Best(steps))?;
        if self.tallies.is_some() && !keys.is_empty() {
            let count = Rule::Merge(Merge::new(self.number()));
            let tally = self.stored(Arc::clone(input), keys, count)?;
            self.families.insert(tally.id, best.id);
            self.tallies.get_or_insert_default().push(tally);
        }
        Ok(best)
    }

    /// `LIMIT` and `OFFSET`, with the `ORDER BY` below them.
    pub(super) fn limit(&mut self, plan: &LogicalPlan) -> Result<Lowered> {
        let (mut skip, mut count, mut rows) = (0, None, plan);
        if let LogicalPlan::Limit(limit) = plan {
            let (Ok(SkipType::Literal(own)), Ok(FetchType::Literal(fetch))) =
                (limit.get_skip_type(), limit.get_fetch_type())
            else {
                return Err(Error::new("LIMIT and OFFSET must be numbers"));
            };
            (skip, count, rows) = (own, fetch, &limit.input);
        }
        let mut order = &[][..];
        if let LogicalPlan::Sort(sort) = rows {
            count = count.into_iter().chain(sort.fetch.map(|fetch| fetch.saturating_sub(skip))).min();
            (order, rows) = (&sort.expr, &sort.input);
        }
        let (mut input, mut keys) = (self.plan(rows)?, Vec::new());
        for key in order {
            keys.push(SortExpr { expr: self.steady_value(&mut input, rows.schema(), &key.expr)?, ..key.clone() });
        }
        let steps = vec![Step::Limit(keys, skip, count)];
        input.node = if skip == 0 && self.only_grows(&input.node) {
            self.stored(input.node, &[], Rule::Best(steps))?
        } else {
            let copy = self.stored(input.node, &[], Rule::Copy)?;
            self.regrouped(copy, &[], steps)?
        };
        Ok(input)
    }
}
