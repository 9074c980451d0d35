//! The change of each node, and its rows for some keys.

use std::{collections::HashMap, sync::Arc};

use arrow::{array::RecordBatch, datatypes::DataType};
use datafusion::logical_expr::{Cast, Expr, LogicalPlan};
use freshet_api::Result;
use freshet_table::Batches;
use futures::{FutureExt, StreamExt, future::BoxFuture};
use parking_lot::Mutex;

use super::{
    Kind, MANY_ROWS, Node, Rule, Runner, Scan, Source, State, StateFiles, Step,
    ahead::ReadAhead,
    indexes::Index,
    plans,
    runs::{Appending, Shelf},
    weights,
};
use crate::scan::Keys;

/// The most changed rows for which plans run on one core.
const SMALL_CHANGE: u64 = 200_000;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum When {
    Before,
    After,
}

#[derive(Clone)]
pub enum Relation {
    Held(RecordBatch),
    Planned(LogicalPlan),
}

#[derive(Clone)]
pub struct Change {
    pub rows: Relation,
    /// Whether any weight can be negative.
    pub removes: bool,
}

/// One refresh of one query.
pub struct Evaluation<'a> {
    pub runner: &'a Runner,
    pub(super) sources: &'a [Source],
    pub(super) state: State,
    /// All that the plan could have. The state has those that are kept.
    pub(super) indexes: Vec<Index>,
    pub(super) is_resumed: bool,
    /// The changes that are held, without what cancels out.
    netted: HashMap<usize, Option<RecordBatch>>,
    /// What was looked up in each scan. The two terms of a join often ask a third table for the same keys.
    found: Mutex<Vec<(usize, When, Keys, Relation)>>,
    /// The stored nodes that are not being written yet, each by the node whose change it takes.
    unwritten: Vec<(usize, Shelf)>,
    appending: Vec<(usize, Appending)>,
    ahead: ReadAhead,
}

impl Relation {
    pub fn plan(self) -> Result<LogicalPlan> {
        match self {
            Self::Held(rows) => plans::of_rows(&rows),
            Self::Planned(plan) => Ok(plan),
        }
    }

    pub async fn hold(self, runner: &Runner) -> Result<RecordBatch> {
        match self {
            Self::Held(rows) => Ok(rows),
            Self::Planned(plan) => runner.hold(&plan).await,
        }
    }

    pub async fn stream(self, runner: &Runner) -> Result<Batches> {
        match self {
            Self::Held(rows) => Ok(futures::stream::iter([Ok(rows)]).boxed()),
            Self::Planned(plan) => runner.stream(&plan).await,
        }
    }
}

impl Change {
    pub(super) fn held(rows: RecordBatch) -> Self {
        Self { removes: weights::removes(&rows), rows: Relation::Held(rows) }
    }

    pub(super) fn sum(terms: Vec<Self>) -> Result<Option<Self>> {
        let removes = terms.iter().any(|term| term.removes);
        let terms = terms.into_iter().map(|term| term.rows.plan()).collect::<Result<Vec<_>>>()?;
        (!terms.is_empty()).then(|| Ok(Self { rows: Relation::Planned(plans::union(terms)?), removes })).transpose()
    }
}

impl Node {
    /// The node whose change a stored one takes in.
    fn followed(&self) -> &Self {
        match &self.kind {
            Kind::Stored { input, rule: Rule::Copy, .. } => input,
            _ => self,
        }
    }
}

impl Rule {
    /// The stored rows, from all the rows of some groups.
    pub(super) fn apply(&self, rows: LogicalPlan, keys: &[String]) -> Result<LogicalPlan> {
        match self {
            Self::Copy => Ok(rows),
            Self::Merge(merge) => merge.parts_of(rows, keys),
            Self::Regroup(steps) | Self::Best(steps) => steps.iter().try_fold(rows, |rows, step| step.apply(rows)),
            Self::Once(step) => step.apply(rows),
        }
    }
}

impl Step {
    /// The keys that the input is to be asked for, as far as they pass through unchanged.
    pub(super) fn keys_of_input(&self, input: &Node, keys: Keys) -> Option<Keys> {
        keys.translate(|name| {
            let origin = match self {
                Self::Project(values) => {
                    values.iter().find(|value| value.qualified_name().1 == name)?.clone().unalias()
                }
                Self::Unnest(unnested, _) if unnested.iter().any(|other| other == name) => return None,
                _ => plans::column(name),
            };
            let (origin, cast_to) = match &origin {
                Expr::Cast(Cast { expr, field }) => (&**expr, Some(field.data_type())),
                other => (other, None),
            };
            let (_, field) = input.columns.find(&origin.try_as_col()?.name)?;
            let is_reversible = |to: &DataType| match (field.data_type(), to) {
                (DataType::Timestamp(from, Some(_)), DataType::Timestamp(to, Some(_))) => from == to,
                (DataType::Utf8, DataType::Utf8View | DataType::LargeUtf8) => true,
                (from, to) => from.is_integer() && (to.is_integer() || *to == DataType::Utf8),
            };
            cast_to.is_none_or(is_reversible).then(|| Arc::clone(field))
        })
    }
}

impl<'a> Evaluation<'a> {
    fn new(root: &Node, sources: &'a [Source], state: State, runner: &'a Runner) -> Self {
        let indexes = root.possible_indexes();
        let kept = indexes.iter().map(|index| &*index.copy).filter(|copy| state.files.has(copy));
        let shelf = |node: &Node| match &node.kind {
            Kind::Stored { keys, .. } => Some((node.followed().id, Shelf::of(node, keys))),
            _ => None,
        };
        let unwritten = root.bottom_up().into_iter().chain(kept).filter_map(shelf).collect();
        let (netted, found, appending, ahead) = Default::default();
        Self { runner, sources, state, indexes, is_resumed: false, netted, found, unwritten, appending, ahead }
    }

    /// Builds all state from the sources as they are. `store` is that of an empty state.
    pub async fn from_scratch(root: &Node, sources: &'a [Source], state: State, runner: &'a Runner) -> Result<Self> {
        let mut this = Self::new(root, sources, state, runner);
        for node in root.bottom_up() {
            if let Kind::Stored { input, keys, rule } = &node.kind {
                let rows = rule.apply(this.rows(input, When::After, None).await?.plan()?, keys)?;
                this.state.fill(node, keys, rows, runner).await?;
            }
        }
        Ok(this)
    }

    /// Goes on from `state`, which was built from the earlier version of each source.
    pub fn resume(root: &Node, sources: &'a [Source], state: State, runner: &'a mut Runner) -> Self {
        if sources.iter().map(Source::changed_rows).sum::<u64>() <= SMALL_CHANGE {
            runner.run_plans_on_one_core();
        }
        Self {
            is_resumed: true,
            ahead: ReadAhead::start(root, sources, runner),
            ..Self::new(root, sources, state, runner)
        }
    }

    /// All rows of the result. After [`Evaluation::resume`], its change must have been asked for.
    pub async fn result(&self, root: &Node) -> Result<Relation> {
        self.rows(root, When::After, None).await
    }

    fn change_of_state(&self, node: &Node) -> Option<&RecordBatch> {
        self.netted.get(&node.followed().id)?.as_ref()
    }

    /// The rows of the sources that a run from scratch would read, if they are many, and this one was resumed and has
    /// read nearly all of them even so.
    pub async fn rescanned(&self, root: &Node) -> Result<Option<u64>> {
        let (read, mut reach) = (self.read_beside_the_change(), vec![0; self.sources.len()]);
        if !self.is_resumed || read <= MANY_ROWS {
            return Ok(None);
        }
        for node in root.bottom_up() {
            if let Kind::Scan(scan) = &node.kind {
                let own = self.sources[scan.source].lookup_cost(scan, &node.columns, None, self.runner).await?;
                reach[scan.source] = own.of.max(reach[scan.source]);
            }
        }
        Ok(Some(reach.iter().sum()).filter(|all| self.runner.rows_read() >= all / 10 * 9))
    }

    pub(super) fn read_beside_the_change(&self) -> u64 {
        self.runner.rows_read().saturating_sub(self.sources.iter().map(Source::changed_rows).sum())
    }

    /// Writes what has changed in the state.
    pub async fn store(&mut self) -> Result<()> {
        for (followed, shelf) in std::mem::take(&mut self.unwritten) {
            // One at a time, since each may need all the memory that is left.
            if let Some(Some(change)) = self.netted.get(&followed) {
                let (id, runs) = (shelf.id, self.state.append(shelf, change.clone(), self.runner).await??);
                self.state.files.0.insert(id, runs);
            }
        }
        for (id, appending) in std::mem::take(&mut self.appending) {
            self.state.files.0.insert(id, appending.await??);
        }
        self.netted.clear();
        Ok(())
    }

    pub fn into_files(self) -> StateFiles {
        self.state.files
    }

    /// `None` if nothing changed.
    pub fn change<'b>(&'b mut self, node: &'b Node) -> BoxFuture<'b, Result<Option<Change>>> {
        async move {
            if self.netted.contains_key(&node.id) {
                return Ok(self.netted[&node.id].clone().map(Change::held));
            }
            match &node.kind {
                Kind::Scan(scan) => match self.ahead.take(node.id, &node.columns).await {
                    Some(rows) => Ok(Some(Change::held(rows))),
                    None => self.sources[scan.source].change(scan, &node.columns, self.runner),
                },
                Kind::Constant(_) => Ok(None),
                Kind::Step(input, step) => {
                    let Some(Change { rows, removes }) = self.change(input).await? else { return Ok(None) };
                    Ok(Some(Change { rows: Relation::Planned(step.apply(rows.plan()?)?), removes }))
                }
                Kind::Union(inputs) => {
                    let mut terms = Vec::new();
                    for input in inputs {
                        terms.extend(self.change(input).await?);
                    }
                    Change::sum(terms)
                }
                Kind::Twofold { change, .. } => self.change(change).await,
                Kind::Join(join) => self.change_of_join(join, &node.columns).await,
                Kind::Stored { input, keys, rule } => {
                    let change = match rule {
                        Rule::Copy => self.netted_change(input).await?,
                        Rule::Merge(merge) => self.merge(node, input, keys, merge).await?,
                        Rule::Regroup(_) => self.regroup(node, input, keys, rule).await?,
                        Rule::Best(_) => self.rerank(node, input, keys, rule).await?,
                        Rule::Once(step) => self.first_values(node, input, keys, step).await?,
                    };
                    Ok(self.remember(node, change).map(Change::held))
                }
            }
        }
        .boxed()
    }

    fn remember(&mut self, node: &Node, change: Option<RecordBatch>) -> Option<RecordBatch> {
        let change = change.filter(|change| change.num_rows() > 0);
        self.netted.insert(node.id, change.clone());
        if let Some(change) = &change {
            let (state, runner) = (&self.state, self.runner);
            let is_due =
                |(followed, shelf): &mut (usize, Shelf)| *followed == node.id && state.is_light(shelf, change, runner);
            let due = self.unwritten.extract_if(.., is_due);
            self.appending.extend(due.map(|(_, shelf)| (shelf.id, state.append(shelf, change.clone(), runner))));
        }
        change
    }

    /// The change, held, and remembered for whoever asks next.
    pub async fn netted_change(&mut self, node: &Node) -> Result<Option<RecordBatch>> {
        let change = self.change(node).await?;
        if let Some(known) = self.netted.get(&node.id) {
            return Ok(known.clone());
        }
        let Some(change) = change else { return Ok(self.remember(node, None)) };
        let change = self.net(node, change).await?;
        Ok(self.remember(node, Some(change)))
    }

    pub(super) async fn net(&self, node: &Node, change: Change) -> Result<RecordBatch> {
        weights::net(weights::recast(&change.rows.hold(self.runner).await?, &plans::with_weight(&node.columns))?)
    }

    /// The rows that have one of `keys`. A stored node gives just those. Any other may add rows of other keys, even
    /// untrue ones, so its rows have to be joined on the keys.
    pub(super) fn rows<'b>(
        &'b self,
        node: &'b Node,
        when: When,
        keys: Option<Keys>,
    ) -> BoxFuture<'b, Result<Relation>> {
        async move {
            if keys.as_ref().is_some_and(Keys::is_empty) {
                return weights::concat(&node.columns, &[]).map(Relation::Held);
            }
            let plan = match &node.kind {
                Kind::Scan(scan) => return self.scanned_rows(node, scan, when, keys).await,
                Kind::Constant(plan) => plan.clone(),
                Kind::Step(input, step) => {
                    let keys = keys.and_then(|keys| step.keys_of_input(input, keys));
                    step.apply(self.rows(input, when, keys).await?.plan()?)?
                }
                Kind::Union(inputs) => {
                    let mut plans = Vec::new();
                    for input in inputs {
                        plans.push(self.rows(input, when, keys.clone()).await?.plan()?);
                    }
                    plans::union(plans)?
                }
                Kind::Join(join) => self.rows_of_join(join, &node.columns, when, keys).await?,
                Kind::Twofold { rows, .. } => return self.rows(rows, when, keys).await,
                Kind::Stored { .. } => return self.stored_rows(node, when, keys).await,
            };
            Ok(Relation::Planned(plan))
        }
        .boxed()
    }

    async fn scanned_rows(&self, node: &Node, scan: &Scan, when: When, keys: Option<Keys>) -> Result<Relation> {
        let source = &self.sources[scan.source];
        let when = if source.changed_rows() == 0 { When::After } else { when };
        for (id, then, earlier, rows) in self.found.lock().iter() {
            if let Some(keys) = keys.as_ref().filter(|_| (*id, *then) == (node.id, when))
                && earlier.cover(keys)?
            {
                return Ok(rows.clone());
            }
        }
        let rows = source.rows(scan, &node.columns, when, keys.clone(), self.runner).await?;
        self.found.lock().extend(keys.map(|keys| (node.id, when, keys, rows.clone())));
        Ok(rows)
    }

    /// Roughly how many rows a node has, and whether any come from state, of whose size DataFusion knows nothing.
    pub(super) fn size(&self, node: &Node) -> (u64, bool) {
        let mut sizes = HashMap::<usize, (u64, bool)>::new();
        for node in node.bottom_up() {
            let inputs = node.inputs().into_iter().map(|input| sizes[&input.id]);
            let (rows, has_state) = inputs.fold((0, false), |all, own| (all.0.max(own.0), all.1 || own.1));
            let size = match &node.kind {
                Kind::Scan(scan) => (self.sources[scan.source].row_count, false),
                Kind::Stored { .. } => (self.state.row_count(node), true),
                Kind::Twofold { rows, .. } => sizes[&rows.id],
                Kind::Step(_, Step::Filter(_)) => (rows / 5, has_state),
                _ => (rows, has_state),
            };
            sizes.insert(node.id, size);
        }
        sizes[&node.id]
    }

    pub(super) async fn stored_rows(&self, node: &Node, when: When, keys: Option<Keys>) -> Result<Relation> {
        let change = self.change_of_state(node).filter(|_| when == When::After);
        if let (None, None, Some(plan)) = (&keys, change, self.state.plain_rows(node)?) {
            return Ok(Relation::Planned(plan));
        }
        let is_copy = matches!(node.kind, Kind::Stored { rule: Rule::Copy, .. });
        let rows = self.state.rows(node, keys.as_ref(), is_copy, self.runner).await?;
        Ok(Relation::Held(match (change, keys) {
            (None, _) => rows,
            (Some(change), None) => weights::apply(&rows, change, false)?,
            (Some(change), Some(keys)) => weights::apply(&rows, &keys.select(change)?, false)?,
        }))
    }
}
