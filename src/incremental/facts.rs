//! What can be told of a node's rows from what is known of the sources.

use arrow::datatypes::DataType;
use datafusion::logical_expr::{Expr, JoinType};
use freshet_api::types;

use super::{Join, Kind, Node, Rule, Step};

/// What is known of a source.
#[derive(Clone, Default)]
pub struct Nature {
    pub only_grows: bool,
    pub key: Vec<String>,
    /// A column whose value is higher in each new row.
    pub rising: Option<&'static str>,
}

/// The column that a value is, at most in another form.
fn carried(value: &Expr) -> Option<&String> {
    match value {
        Expr::Column(column) => Some(&column.name),
        Expr::Alias(alias) => carried(&alias.expr),
        _ => None,
    }
}

fn name_of(value: &Expr) -> String {
    value.qualified_name().1
}

impl Node {
    pub(super) fn reads_growing_source(&self, sources: &[Nature]) -> bool {
        self.bottom_up().iter().any(|node| matches!(&node.kind, Kind::Scan(scan) if sources[scan.source].only_grows))
    }

    /// Whether its change, once it is netted, never removes a row.
    pub(super) fn only_grows(&self, sources: &[Nature]) -> bool {
        let inputs_grow = |node: &Node| node.inputs().iter().all(|input| input.only_grows(sources));
        match &self.kind {
            Kind::Scan(scan) => sources[scan.source].only_grows,
            // Groups come and stay, whatever becomes of their values.
            Kind::Step(groups, Step::Project(values))
                if let Kind::Stored { keys, rule: Rule::Merge(_), .. } = &groups.kind =>
            {
                values.iter().flat_map(Expr::column_refs).all(|column| keys.contains(&column.name))
                    && inputs_grow(groups)
            }
            Kind::Join(join) => matches!(join.kind, JoinType::Inner | JoinType::LeftSemi) && inputs_grow(self),
            Kind::Twofold { .. } | Kind::Stored { rule: Rule::Merge(_) | Rule::Regroup(_), .. } => false,
            Kind::Stored { input, rule: Rule::Best(steps), .. } => {
                let first = match &steps[0] {
                    Step::Window(values) if let Expr::WindowFunction(call) = values[0].clone().unalias() => {
                        call.params.order_by.first().cloned()
                    }
                    Step::Limit(order, ..) => order.first().cloned(),
                    _ => None,
                };
                first.is_some_and(|order| order.asc && input.rises(&order.expr, sources))
            }
            Kind::Constant(_) | Kind::Step(..) | Kind::Union(_) | Kind::Stored { .. } => inputs_grow(self),
        }
    }

    /// Whether each new row has a higher `value` than all before it.
    fn rises(&self, value: &Expr, sources: &[Nature]) -> bool {
        match (value, &self.kind) {
            (Expr::Alias(alias), _) => self.rises(&alias.expr, sources),
            (Expr::Cast(cast), _)
                if let DataType::Timestamp(arrow::datatypes::TimeUnit::Microsecond, Some(_)) =
                    cast.field.data_type() =>
            {
                self.rises(&cast.expr, sources)
            }
            (Expr::Column(column), Kind::Scan(scan)) => self
                .columns
                .find(&column.name)
                .is_some_and(|(index, _)| sources[scan.source].rising == Some(scan.columns[index].name())),
            (Expr::Column(column), Kind::Step(input, Step::Project(values))) => {
                values.iter().any(|value| name_of(value) == column.name && input.rises(value, sources))
            }
            (Expr::Column(_), Kind::Step(input, Step::Filter(_))) => input.rises(value, sources),
            _ => false,
        }
    }

    /// Whether no two of its rows can be equal in `columns`. It may fail to see that.
    pub(super) fn is_unique_by(&self, columns: &[String], sources: &[Nature]) -> bool {
        let covers = |keys: &[String]| keys.iter().all(|key| columns.contains(key));
        match &self.kind {
            Kind::Scan(scan) => {
                let stored = self.columns.iter().zip(&scan.columns).filter(|(own, _)| columns.contains(own.name()));
                let (stored, key) =
                    (stored.map(|(_, stored)| stored.name().clone()).collect::<Vec<_>>(), &sources[scan.source].key);
                !key.is_empty() && key.iter().all(|name| types::has_name(&stored, name))
            }
            Kind::Step(input, Step::Project(values)) => {
                let origins = values.iter().filter(|value| columns.contains(&name_of(value))).filter_map(carried);
                input.is_unique_by(&origins.cloned().collect::<Vec<_>>(), sources)
            }
            Kind::Step(input, Step::Filter(_))
            | Kind::Twofold { rows: input, .. }
            | Kind::Stored { input, rule: Rule::Copy | Rule::Once(_), .. } => input.is_unique_by(columns, sources),
            Kind::Stored { keys, rule: Rule::Merge(_), .. } => covers(keys),
            Kind::Stored { input, keys, rule: Rule::Regroup(steps) | Rule::Best(steps) } => match &steps[..] {
                [Step::Aggregate(..), ..] => covers(keys),
                [Step::Window(values), filters @ ..] if covers(keys) && is_told_apart(values, filters, columns) => true,
                _ => input.is_unique_by(columns, sources),
            },
            Kind::Join(join) => {
                join.keeps_left_unique(columns, sources)
                    || (join.kind == JoinType::Inner && join.clone().swapped().keeps_left_unique(columns, sources))
            }
            Kind::Constant(_) | Kind::Step(..) | Kind::Union(_) => false,
        }
    }
}

impl Join {
    fn keeps_left_unique(&self, columns: &[String], sources: &[Nature]) -> bool {
        let known: Vec<_> = self.on.iter().map(|(_, right)| right).chain(columns).cloned().collect();
        self.left.is_unique_by(columns, sources)
            && (!matches!(self.kind, JoinType::Inner | JoinType::Left) || self.right.is_unique_by(&known, sources))
    }
}

/// Whether a row number is among `columns`, or the filters leave only the first row.
fn is_told_apart(windows: &[Expr], filters: &[Step], columns: &[String]) -> bool {
    windows.iter().filter(|value| ranking(value) == Some("row_number")).map(name_of).any(|number| {
        let leaves_one =
            |step: &Step| matches!(step, Step::Filter(condition) if highest_rank(condition, &number) == Some(1));
        columns.contains(&number) || filters.iter().any(leaves_one)
    })
}

/// The name of a window function that depends only on the rows before its own.
pub(super) fn ranking(value: &Expr) -> Option<&'static str> {
    let Expr::WindowFunction(call) = value.clone().unalias() else { return None };
    ["row_number", "rank", "dense_rank"].into_iter().find(|name| *name == call.fun.name())
}

/// The bound of a condition that lets just the first ranks pass.
pub(super) fn highest_rank(condition: &Expr, rank: &str) -> Option<i64> {
    use datafusion::logical_expr::Operator::{Eq, Lt, LtEq};
    let Expr::BinaryExpr(both) = condition else { return None };
    let (value, op, bound) = match (&*both.left, &*both.right) {
        (value, Expr::Literal(bound, _)) => (value, both.op, bound),
        (Expr::Literal(bound, _), value) => (value, both.op.swap()?, bound),
        _ => return None,
    };
    let bound: i64 = bound.to_string().parse().ok().filter(|_| carried(value).is_some_and(|name| name == rank))?;
    match op {
        LtEq => Some(bound),
        Lt => Some(bound.saturating_sub(1)),
        Eq if bound == 1 => Some(1),
        _ => None,
    }
}
