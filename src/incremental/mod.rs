//! Turns the changes of a query's tables into the change of its result.
//!
//! A query is lowered to a tree of [`Node`]s, in which no two columns share a name. A change is rows with a weight of
//! 1 or -1. Each node has a rule for its change, and a way to give the rows of some keys, before or after that change.

mod aggregates;
mod ahead;
mod display;
mod evaluate;
mod expiry;
mod facts;
pub mod float_sum;
mod groups;
mod indexes;
mod joins;
mod lower;
mod merge;
mod narrow;
pub mod plans;
mod runner;
mod runs;
mod source;
mod standing;
mod state;
pub mod weights;

use std::sync::Arc;

use arrow::datatypes::Fields;
use datafusion::{
    common::{NullEquality, UnnestOptions},
    logical_expr::{Expr, JoinType, LogicalPlan, SortExpr},
};

use self::merge::Merge;
pub use self::{
    evaluate::{Evaluation, Relation},
    facts::Nature,
    indexes::Indexing,
    lower::{check_repeatable, lower},
    runner::Runner,
    source::{MANY_ROWS, Source, source_label},
    standing::{Keeping, Standing},
    state::{State, StateFiles, state_layout},
};

pub struct Node {
    /// Names its state.
    id: usize,
    columns: Fields,
    kind: Kind,
}

enum Kind {
    Scan(Scan),
    Constant(LogicalPlan),
    /// Works on each row alone, so a change passes through.
    Step(Arc<Node>, Step),
    Union(Vec<Arc<Node>>),
    Join(Join),
    /// Two plans for the same rows. One is cheaper to read, and the other to follow.
    Twofold {
        rows: Arc<Node>,
        change: Arc<Node>,
    },
    /// Keeps its rows as state, in the order of `keys`.
    Stored {
        input: Arc<Node>,
        keys: Vec<String>,
        rule: Rule,
    },
}

struct Scan {
    source: usize,
    /// As the table names them.
    columns: Fields,
    /// They only rule files out.
    filters: Vec<Expr>,
}

#[derive(Clone)]
enum Step {
    Filter(Expr),
    Project(Vec<Expr>),
    Unnest(Vec<String>, UnnestOptions),
    /// This and those after it need whole groups, so they stand only in a [`Rule`].
    Aggregate(Vec<Expr>, Vec<Expr>),
    Window(Vec<Expr>),
    /// The order, how many rows are skipped, and how many taken.
    Limit(Vec<SortExpr>, usize, Option<usize>),
}

#[derive(Clone)]
struct Join {
    left: Arc<Node>,
    right: Arc<Node>,
    /// Inner, or one of the kinds that start with `Left`.
    kind: JoinType,
    on: Vec<(String, String)>,
    filter: Option<Expr>,
    nulls: NullEquality,
}

enum Rule {
    /// A copy of the input, in which the rows of one key lie together.
    Copy,
    Merge(Merge),
    /// Computes each group that changed again, from a copy.
    Regroup(Vec<Step>),
    /// Ranks the stored rows of a group with its new ones. It needs no copy, where rows never go: one that has dropped
    /// out cannot come back.
    Best(Vec<Step>),
    /// Adds values that could differ a second time. A row keeps those that it was first given.
    Once(Step),
}

impl Node {
    fn inputs(&self) -> Vec<&Arc<Node>> {
        match &self.kind {
            Kind::Scan(_) | Kind::Constant(_) => Vec::new(),
            Kind::Step(input, _) | Kind::Stored { input, .. } => vec![input],
            Kind::Union(inputs) => inputs.iter().collect(),
            Kind::Join(join) => vec![&join.left, &join.right],
            Kind::Twofold { rows, change } => vec![change, rows],
        }
    }

    /// Each node once, after its inputs.
    fn bottom_up(&self) -> Vec<&Node> {
        let (mut nodes, mut pending) = (std::collections::BTreeMap::new(), vec![self]);
        while let Some(node) = pending.pop() {
            if nodes.insert(node.id, node).is_none() {
                pending.extend(node.inputs().into_iter().map(|input| &**input));
            }
        }
        nodes.into_values().collect()
    }

    /// The columns that it reads of a source.
    pub fn columns_read(&self, source: usize) -> Vec<arrow::datatypes::FieldRef> {
        let scans = self.bottom_up().into_iter().filter_map(|node| match &node.kind {
            Kind::Scan(scan) if scan.source == source => Some(scan.columns.iter().cloned()),
            _ => None,
        });
        scans.flatten().collect()
    }
}
