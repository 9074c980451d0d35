//! Rewrites of a parsed query, from what Flink users write to what DataFusion plans.

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{
    self, Expr, Ident, ObjectName, SelectItem, SetExpr, TableAlias, TableFactor, UnaryOperator, Value, VisitMut,
    VisitorMut,
};
use freshet_api::{Error, Result};

use super::unnest;
use crate::sql::TableUse;

/// `tables` pairs each table of the query with the name that it is registered under.
pub fn query(query: &mut ast::Query, tables: &[(&TableUse, String)], for_insert: bool) -> Result<()> {
    match &mut *query.body {
        SetExpr::Values(values) if for_insert => quote_literals(values),
        SetExpr::Select(select) if for_insert => name_by_position(select),
        _ => {}
    }
    query.visit(&mut Rewriter { tables }).break_value().map_or(Ok(()), Err)
}

pub fn expression(expression: &mut Expr) -> Result<()> {
    expression.visit(&mut Rewriter { tables: &[] }).break_value().map_or(Ok(()), Err)
}

/// DataFusion wants distinct names, which `SELECT id, NULL, NULL` lacks.
fn name_by_position(select: &mut ast::Select) {
    for (position, item) in select.projection.iter_mut().enumerate() {
        if let SelectItem::UnnamedExpr(expr) = item {
            let alias = Ident::with_quote('"', format!("#{}", position + 1));
            *item = SelectItem::ExprWithAlias { expr: expr.clone(), alias };
        }
    }
}

/// Keeps numbers as they are written, so that they reach their columns without passing through a float.
fn quote_literals(values: &mut ast::Values) {
    let as_text = |cell: &Expr| match cell {
        Expr::Value(literal) => match &literal.value {
            Value::Number(digits, _) => Some(Value::SingleQuotedString(digits.clone())),
            value @ (Value::SingleQuotedString(_) | Value::Null) => Some(value.clone()),
            _ => None,
        },
        Expr::UnaryOp { op: UnaryOperator::Minus, expr } => match &**expr {
            Expr::Value(literal) if let Value::Number(digits, _) = &literal.value => {
                Some(Value::SingleQuotedString(format!("-{digits}")))
            }
            _ => None,
        },
        _ => None,
    };
    for column in 0..values.rows.first().map_or(0, |row| row.len()) {
        let texts: Option<Vec<_>> = values.rows.iter().map(|row| as_text(row.get(column)?)).collect();
        for (row, text) in values.rows.iter_mut().zip(texts.unwrap_or_default()) {
            row[column] = Expr::value(text);
        }
    }
}

struct Rewriter<'a> {
    tables: &'a [(&'a TableUse, String)],
}

fn refuse(what: &str) -> ControlFlow<Error> {
    ControlFlow::Break(Error::new(format!("{what} is not supported")))
}

impl VisitorMut for Rewriter<'_> {
    type Break = Error;

    fn pre_visit_statement(&mut self, _: &mut ast::Statement) -> ControlFlow<Error> {
        refuse("a statement inside a query")
    }

    fn pre_visit_select(&mut self, select: &mut ast::Select) -> ControlFlow<Error> {
        if select.into.is_some() {
            return refuse("SELECT INTO");
        }
        name_nested_fields(select);
        super::using::merge_keys(select).map_or_else(ControlFlow::Break, ControlFlow::Continue)?;
        unnest::nest_joins(&mut select.from);
        ControlFlow::Continue(())
    }

    fn pre_visit_table_factor(&mut self, factor: &mut TableFactor) -> ControlFlow<Error> {
        let TableFactor::Table { name, alias, version, sample, with_hints, partitions, .. } = factor else {
            return ControlFlow::Continue(());
        };
        if version.is_some() || sample.is_some() || !with_hints.is_empty() || !partitions.is_empty() {
            return refuse("a version, sample or partition after a table's name");
        }
        if let Some((_, registered)) = self.tables.iter().find(|(table, _)| table.is(name))
            && let Some(own_name) = name.0.last().and_then(|part| part.as_ident())
        {
            alias.get_or_insert(TableAlias { explicit: true, name: own_name.clone(), columns: Vec::new(), at: None });
            *name = ObjectName::from(vec![Ident::with_quote('"', registered)]);
        }
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Error> {
        super::spelling::respell(expr);
        ControlFlow::Continue(())
    }
}

/// Names the column of `SELECT geo.city` `city`, as Flink does.
fn name_nested_fields(select: &mut ast::Select) {
    let factors = select
        .from
        .iter()
        .flat_map(|from| [&from.relation].into_iter().chain(from.joins.iter().map(|join| &join.relation)));
    let tables: Vec<_> = factors
        .filter_map(|factor| match factor {
            TableFactor::Table { alias: Some(alias), .. }
            | TableFactor::Derived { alias: Some(alias), .. }
            | TableFactor::UNNEST { alias: Some(alias), .. } => Some(&alias.name.value),
            TableFactor::Table { name, .. } => Some(&name.0.last()?.as_ident()?.value),
            _ => None,
        })
        .collect();
    let own_name = |item: &SelectItem| match item {
        SelectItem::ExprWithAlias { alias: name, .. } | SelectItem::UnnamedExpr(Expr::Identifier(name)) => {
            Some(name.value.clone())
        }
        SelectItem::UnnamedExpr(Expr::CompoundIdentifier(parts)) => Some(parts.last()?.value.clone()),
        _ => None,
    };
    let names: Vec<_> = select.projection.iter().filter_map(own_name).collect();
    for item in &mut select.projection {
        if let SelectItem::UnnamedExpr(expr @ Expr::CompoundIdentifier(parts)) = &*item
            && let [first, .., last] = &parts[..]
            && (parts.len() > 2 || !tables.contains(&&first.value))
            && names.iter().filter(|name| **name == last.value).count() == 1
        {
            *item = SelectItem::ExprWithAlias { expr: expr.clone(), alias: last.clone() };
        }
    }
}
