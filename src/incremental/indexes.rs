//! Sorted copies of the inputs of joins, for those in which a lookup would read most of a large table.
//!
//! They change what a refresh costs and never what it gives, so the data decides which ones are kept.

use std::{collections::HashSet, sync::Arc};

use arrow::array::RecordBatch;
use freshet_api::{Result, types};
use futures::{FutureExt, future::BoxFuture};

use super::{
    Evaluation, Kind, Node, Relation, Rule, Step,
    evaluate::When,
    lower::check_storable,
    plans,
    source::{LookupCost, MANY_ROWS},
    weights,
};
use crate::scan::Keys;

/// A copy also pays where filters leave at most one row in this many.
const SELECTIVE: u64 = 10;

#[derive(Clone, Copy, PartialEq)]
pub enum Indexing {
    Auto,
    Always,
    Never,
}

impl Indexing {
    pub const CHOICES: [(&str, Self); 3] = [("auto", Self::Auto), ("always", Self::Always), ("never", Self::Never)];
}

/// An index that a plan could have.
#[derive(Clone)]
pub(super) struct Index {
    /// Stands for it in the state.
    pub copy: Arc<Node>,
    pub input: Arc<Node>,
    pub keys: Vec<String>,
}

/// Keys without values, to see where they lead.
fn trial_keys(node: &Node, names: &[String]) -> Option<Keys> {
    Keys::of(&RecordBatch::new_empty(types::schema(&node.columns)), names).ok()?
}

/// The inputs of further joins that a lookup in `node` is passed on to.
fn passed_on(node: &Node, keys: Keys) -> Vec<(Arc<Node>, Keys)> {
    match &node.kind {
        Kind::Step(input, step) => step.keys_of_input(input, keys).map_or(Vec::new(), |keys| passed_on(input, keys)),
        Kind::Union(inputs) => inputs.iter().flat_map(|input| passed_on(input, keys.clone())).collect(),
        Kind::Twofold { rows, .. } => passed_on(rows, keys),
        Kind::Join(join) => {
            let (join, keys) = join.entered_by(Some(keys));
            keys.map(|keys| (join.left, keys)).into_iter().collect()
        }
        Kind::Scan(_) | Kind::Constant(_) | Kind::Stored { .. } => Vec::new(),
    }
}

impl Node {
    /// One for each set of columns that the input of a join is looked up by, the narrowest first.
    pub(super) fn possible_indexes(&self) -> Vec<Index> {
        let mut pending = Vec::new();
        for node in self.bottom_up() {
            if let Kind::Join(join) = &node.kind {
                let (left, right): (Vec<_>, Vec<_>) = join.on.iter().cloned().unzip();
                for (side, names) in [(&join.left, left), (&join.right, right)] {
                    pending.extend(trial_keys(side, &names).map(|keys| (Arc::clone(side), keys)));
                }
            }
        }
        let (mut seen, mut wanted) = (HashSet::new(), Vec::new());
        while let Some((input, keys)) = pending.pop() {
            if seen.insert((input.id, keys.names())) {
                wanted.push((keys.names(), Arc::clone(&input)));
                pending.extend(passed_on(&input, keys));
            }
        }
        wanted.retain(|(_, input)| input.columns.iter().all(|field| check_storable(field.data_type()).is_ok()));
        wanted.sort_by_key(|(keys, input)| (input.id, keys.len(), keys.clone()));
        let index = |(id, (keys, input)): (usize, (Vec<String>, Arc<Node>))| {
            let kind = Kind::Stored { input: Arc::clone(&input), keys: keys.clone(), rule: Rule::Copy };
            Index { copy: Arc::new(Node { id, columns: input.columns.clone(), kind }), input, keys }
        };
        (self.id + 1..).zip(wanted).map(index).collect()
    }
}

impl Evaluation<'_> {
    pub(super) fn kept_indexes(&self) -> impl Iterator<Item = &Index> {
        self.indexes.iter().filter(|index| self.state.files.has(&index.copy))
    }

    /// Of the indexes that start with one of `keys`, the one that has most of them.
    fn index_for(&self, input: &Node, keys: &[String]) -> Option<&Index> {
        let usable = self.kept_indexes().filter(|index| index.input.id == input.id && keys.contains(&index.keys[0]));
        usable.max_by_key(|index| index.keys.iter().take_while(|key| keys.contains(key)).count())
    }

    /// As [`Evaluation::rows`], for the input of a join.
    pub(super) async fn rows_of_side(&self, side: &Node, when: When, keys: Option<Keys>) -> Result<Relation> {
        match keys.as_ref().filter(|keys| !keys.is_empty()).and_then(|keys| self.index_for(side, &keys.names())) {
            Some(index) => self.stored_rows(&index.copy, when, keys).await,
            None => self.rows(side, when, keys).await,
        }
    }

    /// Leaves out what further joins look up, since their inputs have indexes of their own.
    fn lookup_cost<'b>(&'b self, node: &'b Node, keys: Option<Keys>) -> BoxFuture<'b, Result<LookupCost>> {
        async move {
            let everything = || LookupCost::whole(self.size(node).0);
            Ok(match &node.kind {
                Kind::Scan(scan) => {
                    self.sources[scan.source].lookup_cost(scan, &node.columns, keys, self.runner).await?
                }
                Kind::Step(input, step) => {
                    self.lookup_cost(input, keys.and_then(|keys| step.keys_of_input(input, keys))).await?
                }
                Kind::Union(inputs) => {
                    let mut sum = LookupCost::default();
                    for input in inputs {
                        let own = self.lookup_cost(input, keys.clone()).await?;
                        sum = LookupCost { read: sum.read + own.read, of: sum.of + own.of };
                    }
                    sum
                }
                Kind::Twofold { rows, .. } => self.lookup_cost(rows, keys).await?,
                Kind::Join(join) if join.entered_by(keys.clone()).1.is_none() => everything(),
                Kind::Stored { keys: order, .. }
                    if keys.zip(order.first()).is_none_or(|(keys, first)| !keys.names().contains(first)) =>
                {
                    everything()
                }
                Kind::Join(_) | Kind::Stored { .. } | Kind::Constant(_) => LookupCost::default(),
            })
        }
        .boxed()
    }

    /// Whether `input` keeps few of the `scanned` rows.
    async fn is_selective(&self, input: &Node, scanned: u64) -> Result<bool> {
        let has_filter = input.bottom_up().iter().any(|node| matches!(node.kind, Kind::Step(_, Step::Filter(_))));
        if !has_filter || scanned <= MANY_ROWS {
            return Ok(false);
        }
        let limit = (scanned / SELECTIVE) as usize;
        let marks = plans::weigh(plans::project(self.rows(input, When::After, None).await?.plan()?, [])?, 1)?;
        Ok(weights::weights(&self.runner.hold(&plans::limit(marks, limit + 1)?).await?).len() <= limit)
    }

    async fn pays(&self, index: &Index) -> Result<bool> {
        let cost = self.lookup_cost(&index.input, trial_keys(&index.input, &index.keys)).await?;
        Ok(cost.read > MANY_ROWS.max(cost.of / 2)
            || (!self.is_resumed && self.is_selective(&index.input, cost.of).await?))
    }

    /// After [`Evaluation::store`], builds the indexes that are missing. A run that has read little lacked none.
    pub async fn settle_indexes(&mut self, indexing: Indexing) -> Result<()> {
        let all: u64 = self.sources.iter().map(|source| source.row_count).sum();
        if indexing == Indexing::Auto && self.is_resumed && self.read_beside_the_change() <= MANY_ROWS.max(all / 4) {
            return Ok(());
        }
        for index in self.indexes.clone() {
            if indexing == Indexing::Never {
                self.state.files.forget(&index.copy);
            } else if self.index_for(&index.input, &index.keys).is_none() {
                match self.build(&index, indexing).await {
                    Err(error) if error.is_out_of_memory() => {
                        tracing::warn!("a join goes without its index, so refreshes may scan: {error}");
                    }
                    built => built?,
                }
            }
        }
        Ok(())
    }

    async fn build(&mut self, index: &Index, indexing: Indexing) -> Result<()> {
        if indexing == Indexing::Always || self.pays(index).await? {
            let rows = self.rows(&index.input, When::After, None).await?.plan()?;
            self.state.fill(&index.copy, &index.keys, rows, self.runner).await?;
        }
        Ok(())
    }
}
