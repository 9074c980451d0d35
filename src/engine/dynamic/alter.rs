//! `ALTER` and `DROP DYNAMIC TABLE`.

use std::collections::BTreeMap;

use arrow::datatypes::Fields;
use freshet_api::{Error, Result, error::some_of, sink::Outcome, types};
use freshet_table::{Definition, Transaction};

use super::{DEFINITION_LOCK, create::split_options};
use crate::{
    catalog::{TableRef, store::StoredStatement, warehouse::Stored},
    dynamic::{
        definition::{DynamicTable, MODE, RESOURCE},
        ledger::Ledger,
        origins::reader_name,
        scope::{self, Partitioning},
    },
    engine::{Session, inspect::show::spec_of, session::Place, settings::Settings, tables::create},
    sql::ast::{DynamicAction, Name, TableSpec},
};

/// For a table whose query is to give these `columns` from now on. Returns those that it loses.
pub(super) fn check_new_columns(name: &TableRef, table: &Definition, columns: &Fields) -> Result<Vec<String>> {
    Partitioning::under(table, columns)?;
    let lost: Vec<_> =
        table.columns.iter().map(|old| old.name().clone()).filter(|old| types::find(columns, old).is_none()).collect();
    if !lost.is_empty() && !table.partition_by.is_empty() {
        tracing::warn!(
            "the next refresh of any partition of `{name}` removes {} from all its partitions",
            some_of(&lost)
        );
    }
    Ok(lost)
}

impl Session {
    /// Gives the Delta table the options and the comment of `spec`. Its columns change with the next refresh.
    pub(super) async fn redefine_table(&self, stored: Stored, spec: &TableSpec) -> Result<()> {
        let options = spec.options.iter().map(|entry| (entry.key.clone(), entry.value.clone())).collect();
        let differs = stored.definition.options != options || stored.definition.comment != spec.comment;
        let Some(mut table) = stored.table.filter(|_| differs && !self.warehouse.is_rehearsal()) else { return Ok(()) };
        loop {
            let (columns, options, comment) = (table.columns().clone(), Some(&options), Some(&spec.comment));
            let change = Transaction { options, comment, ..Transaction::new("SET TBLPROPERTIES", &columns) };
            if table.commit(change).await? == Outcome::Committed {
                return Ok(());
            }
        }
    }

    pub(super) async fn alter_dynamic(&self, name: &Name, action: DynamicAction, place: &Place) -> Result<()> {
        let (definition, stored) = self.dynamic_named(name).await?;
        let lock = match stored.table.as_ref().filter(|_| !self.warehouse.is_rehearsal()) {
            Some(table) => Some(scope::lock_firmly(table, DEFINITION_LOCK).await?),
            None => None,
        };
        let (mut definition, is_new) =
            (self.current_definition(&definition)?, matches!(action, DynamicAction::Redefine(_)));
        match action {
            DynamicAction::Suspend(is_suspended) => definition.is_suspended = is_suspended,
            DynamicAction::Set(options) => {
                let ((own, delta), mut spec) = (split_options(&options)?, spec_of(&stored.definition));
                definition.options = definition.options.overridden_by(&own);
                if let Some(resource) = definition.settings()?.resource {
                    self.resource_named(&resource).map_err(|error| error.at(own.span_of(&RESOURCE)))?;
                }
                if own.entry(MODE.key).is_some() {
                    let (session, query) = self.recall_query(&definition)?;
                    session.settle(&mut definition, &query).await.map_err(Error::without_span)?;
                    definition.epoch += 1;
                }
                spec.options = spec.options.overridden_by(&delta);
                self.redefine_table(stored, &spec).await?;
            }
            DynamicAction::Redefine(query) => {
                // The time zone stays that of its creation.
                let settings = definition.statement.settings.clone();
                let session = Self { settings: Settings(settings.clone()), ..self.clone() };
                definition.statement = StoredStatement { settings, ..self.store_statement(place) };
                definition.source_columns = BTreeMap::new();
                let (bound, _) = session.settle(&mut definition, &self.bind(*query)?).await?;
                definition.released_columns = check_new_columns(&definition.name, &stored.definition, &bound.columns)?;
                create::definition(&spec_of(&stored.definition), bound.columns, &[])?;
            }
        }
        self.warehouse.store.put_dynamic_table(&definition)?;
        drop(lock);
        if self.warehouse.is_rehearsal() || !(is_new || self.shared.live) {
            return Ok(());
        }
        self.activate(definition, is_new).await
    }

    /// Before any table or view is dropped.
    pub(in crate::engine) async fn forget_dynamic(&self, dropped: &TableRef) -> Result<()> {
        let (own, others): (Vec<_>, Vec<_>) =
            self.warehouse.store.dynamic_tables()?.into_iter().partition(|table| table.name.key() == dropped.key());
        let reads = |table: &&DynamicTable| {
            self.recall_query(table).is_ok_and(|(session, query)| session.uses(&query, dropped))
        };
        let readers: Vec<_> = others.iter().filter(reads).map(|table| &table.name).collect();
        if !readers.is_empty() {
            tracing::warn!(
                "`{dropped}` is read by the dynamic tables {}, which keep their rows and cannot refresh until it exists again",
                some_of(readers)
            );
        }
        for definition in own {
            // A damaged table can still be dropped, and its pins then end with their sources' retention.
            if !self.warehouse.is_rehearsal()
                && let Ok(mut table) = self.open_dynamic(&definition).await
                && let Ok(ledger) = Ledger::read(&mut table).await
            {
                let sources: Vec<_> = ledger.oldest_versions().into_values().collect();
                self.unpin(&sources, &reader_name(table.id())).await?;
            }
            self.warehouse.store.remove_dynamic_table(dropped)?;
        }
        Ok(())
    }
}
