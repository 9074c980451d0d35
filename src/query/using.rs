//! The key of an outer join with `USING` is that of whichever side has a row. DataFusion always takes one side's: for a
//! bare name the left, and for `*` that of the table whose name comes first.

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{
    self, Expr, Ident, JoinConstraint, JoinOperator, ReplaceSelectElement, ReplaceSelectItem, SelectItem, TableFactor,
    TableWithJoins, VisitMut, VisitorMut,
};
use freshet_api::{Error, Result};

use super::spelling::fill;

#[derive(Default)]
struct MergedKeys {
    /// Each with its value, in which the bare name is the left side's column.
    keys: Vec<(Ident, Expr)>,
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
        self.keys.iter().find(|(key, _)| key.value == name.value).map(|(_, value)| value)
    }

    fn collect(&mut self, from: &TableWithJoins) -> Result<()> {
        for table in [&from.relation].into_iter().chain(from.joins.iter().map(|join| &join.relation)) {
            if let TableFactor::NestedJoin { table_with_joins, .. } = table {
                self.collect(table_with_joins)?;
            }
        }
        for join in &from.joins {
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
            for key in names.iter().filter_map(|name| name.0.last()?.as_ident()) {
                let left = Expr::Identifier(key.clone());
                if self.value(key).is_some_and(|value| *value != left) {
                    return Err(unsupported(&format!("USING ({key}) after a RIGHT or FULL JOIN on that column")));
                }
                let value = match template {
                    None => continue,
                    Some("$1") => Some(left),
                    Some(template) => name_of(&join.relation)
                        .and_then(|table| fill(template, &[left, Expr::CompoundIdentifier(vec![table, key.clone()])])),
                };
                self.keys.retain(|(other, _)| other.value != key.value);
                self.keys.push((key.clone(), value.ok_or_else(|| unsupported("USING with a side that has no name"))?));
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
            SelectItem::UnnamedExpr(Expr::Identifier(name)) if merged.value(name).is_some() => {
                *item = SelectItem::ExprWithAlias { expr: Expr::Identifier(name.clone()), alias: name.clone() };
            }
            SelectItem::Wildcard(options) => {
                let replaced = &mut options.opt_replace.get_or_insert(ReplaceSelectItem { items: Vec::new() }).items;
                for (key, _) in &merged.keys {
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
