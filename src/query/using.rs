//! The key of an outer join with `USING` is that of whichever side has a row. DataFusion always takes one side's: for a
//! bare name the left, and for `*` that of the table whose name comes first. In a subquery, it even takes a bare key for
//! the outer query's column of that name.

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{
    self, Expr, Ident, JoinConstraint, JoinOperator, ReplaceSelectElement, ReplaceSelectItem, SelectItem, TableFactor,
    TableWithJoins, VisitMut, VisitorMut,
};
use freshet_api::{Error, Result};

use super::spelling::fill;

struct Key {
    name: Ident,
    /// In it, the bare name is the left side's column.
    value: Expr,
    is_outer: bool,
    /// Whether it is always the column that a further `USING` would take.
    is_leftmost: bool,
}

#[derive(Default)]
struct MergedKeys {
    keys: Vec<Key>,
    has_wildcard: bool,
    /// Of subqueries, whose names are their own.
    depth: usize,
}

fn unsupported(what: &str) -> Error {
    Error::new(format!("{what} is not supported")).hint("write the join's condition with ON")
}

fn name_of(table: &TableFactor) -> Option<Ident> {
    match table {
        TableFactor::Table { alias: Some(alias), .. } | TableFactor::Derived { alias: Some(alias), .. } => {
            Some(alias.name.clone())
        }
        TableFactor::Table { name, .. } => name.0.last()?.as_ident().cloned(),
        _ => None,
    }
}

impl MergedKeys {
    fn value(&self, name: &Ident) -> Option<&Expr> {
        self.keys.iter().find(|key| key.name.value == name.value).map(|key| &key.value)
    }

    fn collect(&mut self, from: &TableWithJoins) -> Result<()> {
        for table in [&from.relation].into_iter().chain(from.joins.iter().map(|join| &join.relation)) {
            if let TableFactor::NestedJoin { table_with_joins, .. } = table {
                self.collect(table_with_joins)?;
            }
        }
        for (position, join) in from.joins.iter().enumerate() {
            let (constraint, template) = match &join.join_operator {
                JoinOperator::Join(constraint) | JoinOperator::Inner(constraint) => (constraint, None),
                JoinOperator::Left(constraint) | JoinOperator::LeftOuter(constraint) => (constraint, Some("$1")),
                JoinOperator::Right(constraint) | JoinOperator::RightOuter(constraint) => (constraint, Some("$2")),
                JoinOperator::FullOuter(constraint) => (constraint, Some("coalesce($1, $2)")),
                _ => continue,
            };
            let names = match constraint {
                JoinConstraint::Using(names) => names,
                JoinConstraint::Natural if template.is_some_and(|template| template != "$1" || self.has_wildcard) => {
                    return Err(unsupported("this NATURAL outer join"));
                }
                _ => continue,
            };
            for name in names.iter().filter_map(|name| name.0.last()?.as_ident()) {
                let column = |table| Some(Expr::CompoundIdentifier(vec![name_of(table)?, name.clone()]));
                let earlier = self.keys.extract_if(.., |key| key.name.value == name.value).next();
                if earlier.as_ref().is_some_and(|key| !key.is_leftmost) {
                    return Err(unsupported(&format!("USING ({name}) after a RIGHT or FULL JOIN on that column")));
                }
                let is_outer = template.is_some() || earlier.as_ref().is_some_and(|key| key.is_outer);
                let left = column(&from.relation).filter(|_| position == 0).or(earlier.map(|key| key.value));
                let (left, is_leftmost) =
                    (left.unwrap_or(Expr::Identifier(name.clone())), matches!(template, None | Some("$1")));
                let value = match template.filter(|_| !is_leftmost) {
                    None => Some(left),
                    Some(template) => column(&join.relation).and_then(|right| fill(template, &[left, right])),
                };
                let value = value.ok_or_else(|| unsupported("USING with a side that has no name"))?;
                self.keys.push(Key { name: name.clone(), value, is_outer, is_leftmost });
            }
        }
        Ok(())
    }
}

impl VisitorMut for MergedKeys {
    type Break = ();

    fn pre_visit_query(&mut self, _: &mut ast::Query) -> ControlFlow<()> {
        self.depth += 1;
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, _: &mut ast::Query) -> ControlFlow<()> {
        self.depth -= 1;
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<()> {
        if let (0, Expr::Identifier(name)) = (self.depth, &*expr)
            && let Some(value) = self.value(name)
        {
            *expr = value.clone();
        }
        ControlFlow::Continue(())
    }
}

pub fn merge_keys(select: &mut ast::Select) -> Result<()> {
    let has_wildcard = select.projection.iter().any(|item| matches!(item, SelectItem::Wildcard(_)));
    let mut merged = MergedKeys { has_wildcard, ..MergedKeys::default() };
    select.from.iter().try_for_each(|from| merged.collect(from))?;
    if merged.keys.is_empty() {
        return Ok(());
    }
    for item in &mut select.projection {
        match item {
            SelectItem::UnnamedExpr(Expr::Identifier(name)) if matches!(merged.value(name), Some(Expr::Nested(_))) => {
                *item = SelectItem::ExprWithAlias { expr: Expr::Identifier(name.clone()), alias: name.clone() };
            }
            SelectItem::Wildcard(options) if merged.keys.iter().any(|key| key.is_outer) => {
                let replaced = &mut options.opt_replace.get_or_insert(ReplaceSelectItem { items: Vec::new() }).items;
                for key in merged.keys.iter().filter(|key| key.is_outer).map(|key| &key.name) {
                    if replaced.iter().all(|element| element.column_name.value != key.value) {
                        let (expr, column_name) = (Expr::Identifier(key.clone()), key.clone());
                        replaced.push(Box::new(ReplaceSelectElement { expr, column_name, as_keyword: true }));
                    }
                }
            }
            _ => {}
        }
    }
    let _ = select.visit(&mut merged);
    Ok(())
}
