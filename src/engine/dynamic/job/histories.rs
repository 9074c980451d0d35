//! Reads how the sources have changed, on another core, while the query is being planned.

use std::collections::HashMap;

use freshet_api::Result;
use freshet_storage::read::Reader;
use freshet_table::{Changes, Table};
use tokio_util::task::AbortOnDropHandle;

use crate::{dynamic::ledger::Entry, engine::dynamic::bind::Cut, threads::spawn_beside};

const FOOTERS_AHEAD: usize = 2;

type History = Result<Option<(Table, Changes)>>;

/// By a table's id, and the two versions.
pub(super) struct Histories(HashMap<(String, u64, u64), AbortOnDropHandle<History>>);

async fn read(table: Table, version: u64) -> History {
    let history = table.history_since(version).await?;
    // Rows mostly go from old and large files, whose parsed footers the process then keeps.
    for slice in history.iter().flat_map(|(_, changes)| &changes.removed).take(FOOTERS_AHEAD).collect::<Vec<_>>() {
        let _ = Reader::open_indexed(table.stored_file(&slice.file)?).await;
    }
    Ok(history)
}

impl Histories {
    pub fn start(cut: &Cut, earlier: Option<&Entry>) -> Self {
        let started = earlier.iter().flat_map(|entry| &entry.sources).filter_map(|then| {
            let table = &cut.0.get(&then.name.key())?.table;
            let key = (then.id.clone(), then.version, table.version());
            (table.id() == then.id && then.version < table.version())
                .then(|| (key, spawn_beside(read(table.clone(), then.version))))
        });
        Self(started.collect())
    }

    /// As [`Table::history_since`].
    pub async fn since(&mut self, table: &Table, version: u64) -> History {
        match self.0.remove(&(table.id().into(), version, table.version())) {
            Some(started) => started.await?,
            None => table.history_since(version).await,
        }
    }
}
