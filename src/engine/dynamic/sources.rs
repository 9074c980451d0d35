//! Opens the tables that a refresh has read, and keeps their history for the next one.

use freshet_api::Result;
use freshet_table::Table;

use super::bind::Cut;
use crate::{
    catalog::TableRef,
    dynamic::{
        ledger::Ledger,
        origins::{SourceVersion, reader_name},
    },
    engine::Session,
};

impl Session {
    /// `None` if the table is gone, or another has its name.
    pub(in crate::engine) async fn open_same(&self, name: &TableRef, id: &str) -> Result<Option<Table>> {
        let table = self.warehouse.open_table(name).await?.and_then(|stored| stored.table);
        Ok(table.filter(|table| table.id() == id))
    }

    pub(super) async fn open_version(&self, source: &SourceVersion) -> Result<Option<Table>> {
        match self.open_same(&source.name, &source.id).await? {
            Some(table) => table.at_version(source.version).await,
            None => Ok(None),
        }
    }

    /// After a commit, from the oldest versions that one ledger needs to those of the next. `cut` has the sources.
    pub(super) async fn move_pins(&self, table: &Table, ledgers: [&Ledger; 2], cut: &Cut) -> Result<()> {
        let ([before, after], reader) = (ledgers.map(Ledger::oldest_versions), reader_name(table.id()));
        let moved = cut.0.values().filter_map(|source| {
            let oldest = after.get(source.table.id()).filter(|oldest| before.get(&oldest.id) != Some(oldest))?;
            Some(source.table.pin(&reader, oldest.version))
        });
        futures::future::try_join_all(moved.collect::<Vec<_>>()).await?;
        let unread: Vec<_> = before.into_values().filter(|source| !after.contains_key(&source.id)).collect();
        self.unpin(&unread, &reader).await
    }

    pub(super) async fn unpin(&self, sources: &[SourceVersion], reader: &str) -> Result<()> {
        for source in sources {
            if let Ok(Some(table)) = self.open_same(&source.name, &source.id).await {
                table.unpin(reader).await?;
            }
        }
        Ok(())
    }
}
