//! Views: stored queries, which take the place of their name wherever a query uses it.

use std::sync::Arc;

use datafusion::logical_expr::LogicalPlan;
use freshet_api::{Error, Options, Result, error::some_of};

use super::{Session, resolve::Existing, select::Reading, session::Place};
use crate::{
    catalog::{TableRef, store::StoredStatement, warehouse::check_name},
    query::Planner,
    sql::{
        Query, View,
        ast::{CreateView, IfExists, Name, Statement},
    },
};

const MOST_NESTED: usize = 32;
const MOST_TABLES: usize = 4096;

impl Session {
    pub(super) async fn create_view(&self, statement: CreateView, place: &Place) -> Result<()> {
        let CreateView { name: written, if_exists, columns, query } = statement;
        let name = self.table_ref(&written)?;
        check_name(&name.table).map_err(|error| error.at(written.span()))?;
        if columns.is_empty() {
            query.check_column_names()?;
        }
        let view = View { name: name.to_string(), columns, query: self.bind(query)? };
        match (self.existing(&name).await?, if_exists) {
            (None, _) => self.check_unclaimed(&name)?,
            (Some(Existing::View), IfExists::Replace) => {}
            (Some(Existing::View), IfExists::Keep) => {
                let text = |view: &View| {
                    (
                        view.columns.iter().map(|name| name.text.to_lowercase()).collect::<Vec<_>>(),
                        view.query.normalized(),
                    )
                };
                if self.view_named(&written, 0)?.is_some_and(|stored| text(&stored) != text(&view)) {
                    tracing::warn!(
                        "the view `{name}` exists with another query, which stays; CREATE OR REPLACE VIEW would change it"
                    );
                }
                return Ok(());
            }
            (Some(Existing::View), IfExists::Fail) => {
                return Err(Error::new(format!("the view `{name}` already exists"))
                    .hint("write CREATE VIEW IF NOT EXISTS to keep it, or CREATE OR REPLACE VIEW to change it")
                    .at(written.span()));
            }
            (Some(_), _) => {
                return Err(Error::new(format!("`{name}` is a table")).hint("choose another name").at(written.span()));
            }
        }
        if self.uses(&view.query, &name) {
            return Err(Error::new(format!("the view `{name}` would read itself"))
                .hint("give the new view another name")
                .at(written.span()));
        }
        self.plan_view(&mut self.planner()?, &view).await?;
        let statement = self.store_statement(place);
        self.check_view_for_cycle(&name, &statement).map_err(|error| error.at(written.span()))?;
        self.warehouse.store.put_view(&name, &statement)
    }

    /// Whether a bound query reads a table or view of the warehouse, through any views.
    pub(super) fn uses(&self, query: &Query, wanted: &TableRef) -> bool {
        query.tables.iter().any(|table| {
            self.table_ref_of_use(table).is_ok_and(|name| name.key() == wanted.key())
                || table.view.as_ref().is_some_and(|view| self.uses(&view.query, wanted))
        })
    }

    pub(super) fn warn_of_views_over(&self, dropped: &TableRef) -> Result<()> {
        let reads = |(name, stored): &(TableRef, StoredStatement)| {
            name.key() != dropped.key()
                && self.parsed_view(name, stored, 0).is_ok_and(|view| self.uses(&view.query, dropped))
        };
        let readers: Vec<_> = self.warehouse.store.views()?.into_iter().filter(reads).map(|(name, _)| name).collect();
        if !readers.is_empty() {
            tracing::warn!("`{dropped}` is read by the views {}, which fail until it exists again", some_of(readers));
        }
        Ok(())
    }

    pub(super) async fn plan_view(&self, planner: &mut Planner, view: &View) -> Result<LogicalPlan> {
        let (relations, none) = (self.resolve_tables(&view.query).await?, Options::default());
        let tables = self.views(planner, &view.query, relations, Reading::lenient(&none)).await?;
        planner.plan_view(view, tables).await
    }

    pub(super) fn stored_view(&self, name: &Name) -> Result<Option<(TableRef, StoredStatement)>> {
        let views = self.warehouse.store.views()?;
        let name = (!views.is_empty()).then(|| self.table_ref(name).ok()).flatten();
        Ok(name.and_then(|name| views.into_iter().find(|(view, _)| view.key() == name.key())))
    }

    /// `depth` is the number of views that it stands within.
    pub(super) fn view_named(&self, name: &Name, depth: usize) -> Result<Option<View>> {
        self.stored_view(name)?.map(|(name, stored)| self.parsed_view(&name, &stored, depth)).transpose()
    }

    fn parsed_view(&self, name: &TableRef, stored: &StoredStatement, depth: usize) -> Result<View> {
        if depth >= MOST_NESTED {
            return Err(Error::new(format!("views are nested more than {MOST_NESTED} deep at `{name}`")));
        }
        let (session, Statement::CreateView(view), _) = self.recall(stored, &format!("view {name}"))? else {
            return Err(Error::internal("a view that is none"));
        };
        let mut query = session.bind_within(view.query, depth + 1).map_err(Error::without_span)?;
        query.tables.iter_mut().for_each(|table| table.scope = Some((stored.catalog.clone(), stored.database.clone())));
        Ok(View { name: name.to_string(), columns: view.columns, query })
    }

    /// Finds the views among a query's tables.
    pub(super) fn bind(&self, query: Query) -> Result<Query> {
        self.bind_within(query, 0)
    }

    fn bind_within(&self, mut query: Query, depth: usize) -> Result<Query> {
        let mut within_views = 0;
        for table in &mut query.tables {
            table.view =
                self.view_named(&table.name, depth).map_err(|error| error.at(table.name.span()))?.map(Arc::new);
            within_views += table.view.as_ref().map_or(0, |view| view.query.leaves().len().max(1));
            if within_views > MOST_TABLES {
                return Err(
                    Error::new(format!("the query's views read more than {MOST_TABLES} tables")).at(table.name.span())
                );
            }
            if let Some(lookup) = table.as_of.as_ref().filter(|_| table.view.is_some()) {
                return Err(Error::new(format!("the view `{}` cannot be looked up", table.name))
                    .hint("look up its table, or keep its rows in a dynamic table")
                    .at(lookup.span));
            }
            if let Some(entry) = table.hint.iter().next().filter(|_| table.view.is_some()) {
                return Err(Error::new(format!("the view `{}` takes no options", table.name))
                    .hint("a hint is for a source")
                    .at(entry.span));
            }
        }
        Ok(query)
    }
}
