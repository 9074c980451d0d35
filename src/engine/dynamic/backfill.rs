//! Statements that are made for plain tables, on a dynamic one.

use freshet_api::{Error, Result};

use crate::{
    catalog::TableRef,
    dynamic::{commit::keep_marks, ledger::Ledger},
    engine::Session,
    sql::ast::Name,
};

impl Session {
    /// After a statement has changed a table's rows. The log already shows that, so a failure here loses nothing.
    pub(in crate::engine) async fn note_backfill(&self, name: &Name) {
        let noted = async {
            let Some(definition) = self.warehouse.store.dynamic_table(&self.table_ref(name)?)? else { return Ok(()) };
            if self.warehouse.is_rehearsal() {
                return Ok(());
            }
            let Ok(mut table) = self.open_dynamic(&definition).await else { return Ok(()) };
            if !Ledger::read(&mut table).await?.scopes().any(|entry| entry.is_held) {
                return Ok(());
            }
            let what =
                if table.definition().partition_by.is_empty() { "it" } else { "each partition that was touched" };
            tracing::warn!(
                "`{name}` is a dynamic table: {what} is now held off the schedule until its next REFRESH, which will be full and will replace these rows"
            );
            keep_marks(&mut table).await
        };
        noted.await.unwrap_or_else(|error: Error| tracing::warn!("{name}: {}", error.message()));
    }

    /// `refused` reads like "a pipeline cannot write to it".
    pub(in crate::engine) async fn refuse_if_dynamic(&self, name: &TableRef, refused: &str, cure: &str) -> Result<()> {
        match self.warehouse.open_table(name).await? {
            Some(stored) if self.dynamic_definition(name, stored.table.as_ref())?.is_some() => {
                Err(Error::new(format!("`{name}` is a dynamic table, so {refused}")).hint(cure))
            }
            _ => Ok(()),
        }
    }
}
