//! A plan for people. State is valid only for the plan whose text it was built under.

use std::{collections::HashSet, fmt};

use super::{Join, Kind, Node, Rule, StateFiles, Step};

fn list(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

impl fmt::Display for Step {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Filter(condition) => write!(out, "filter {condition}"),
            Self::Project(values) => write!(out, "project {}", list(values)),
            Self::Unnest(columns, _) => write!(out, "unnest {}", list(columns)),
            Self::Aggregate(_, values) => write!(out, "aggregate {}", list(values)),
            Self::Window(values) => write!(out, "window {}", list(values)),
            Self::Limit(order, skip, None) => write!(out, "skip {skip} by ({})", list(order)),
            Self::Limit(order, skip, Some(count)) => write!(out, "take {count} after {skip} by ({})", list(order)),
        }
    }
}

impl fmt::Display for Join {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let equals = if self.matches_nulls() { "<=>" } else { "=" };
        let keys = self.on.iter().map(|(left, right)| format!("{left} {equals} {right}"));
        let conditions = list(keys.chain(self.filter.iter().map(ToString::to_string)));
        let kind = self.kind.to_string().to_lowercase();
        write!(
            out,
            "{} join ({conditions})",
            kind.strip_prefix("left").filter(|rest| !rest.is_empty()).unwrap_or(&kind)
        )
    }
}

impl Node {
    /// `sources` names the tables.
    pub fn describe(&self, sources: &[String]) -> String {
        let (mut lines, mut seen, mut pending) = (Vec::new(), HashSet::new(), vec![(0, self)]);
        while let Some((depth, node)) = pending.pop() {
            let columns = list(node.columns.iter().map(|field| field.name()));
            let is_new = seen.insert(node.id);
            let line = match &node.kind {
                _ if !is_new => format!("as above: {columns}"),
                Kind::Scan(scan) => format!("changes of {}: {columns}", sources[scan.source]),
                Kind::Constant(_) => format!("constant {columns}"),
                Kind::Step(_, step) => step.to_string(),
                Kind::Union(_) => "union".into(),
                Kind::Join(join) => join.to_string(),
                Kind::Twofold { .. } => "follow the first, and read the second".into(),
                Kind::Stored { keys, rule, .. } => match rule {
                    Rule::Copy => format!("keep a copy by ({})", list(keys)),
                    Rule::Merge(merge) => format!("merge by ({}): {}", list(keys), list(merge.values())),
                    Rule::Regroup(steps) => format!("recompute by ({}): {}", list(keys), list(steps)),
                    Rule::Best(steps) => format!("keep the best by ({}): {}", list(keys), list(steps)),
                    Rule::Once(step) => format!("keep what each row is first given: {step}"),
                },
            };
            lines.push(format!("{}{}", "  ".repeat(depth), line.trim_end()));
            pending.extend(node.inputs().into_iter().rev().filter(|_| is_new).map(|input| (depth + 1, &**input)));
        }
        lines.join("\n")
    }

    /// All that the meaning of stored state depends on, beside the query's text.
    pub fn signature(&self, sources: &[String]) -> String {
        let indexes = self.possible_indexes();
        let stored = self.bottom_up().into_iter().filter(|node| matches!(node.kind, Kind::Stored { .. }));
        let stored = stored.chain(indexes.iter().map(|index| &*index.copy));
        let layout = |node: &Node| format!("{} {}", node.id, list(node.columns.iter().map(|field| field.data_type())));
        let orders = list(indexes.iter().map(|index| index.keys.join(" ")));
        format!("{}\n{}\n{orders}", self.describe(sources), list(stored.map(layout)))
    }

    /// The indexes that `state` has for the joins.
    pub fn describe_indexes(&self, state: &StateFiles) -> Vec<String> {
        let kept = self.possible_indexes().into_iter().filter(|index| state.has(&index.copy));
        let columns = |node: &Node| list(node.columns.iter().map(|field| field.name()));
        kept.map(|index| format!("({}) by ({})", columns(&index.input), list(&index.keys))).collect()
    }
}
