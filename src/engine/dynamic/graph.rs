//! Which tables each dynamic table reads. Finding that out parses every query, and each checkpoint asks.

use std::{
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use freshet_api::Result;
use parking_lot::Mutex;

use crate::{catalog::TableRef, dynamic::definition::DynamicTable, engine::Session};

/// What a name stands for also depends on which databases exist, which no revision shows.
const LONGEST_USE: Duration = Duration::from_secs(60);

type Graph = Arc<Vec<Reader>>;

pub(super) struct Reader {
    pub table: DynamicTable,
    sources: OnceLock<Vec<TableRef>>,
}

impl Reader {
    pub fn sources(&self, session: &Session) -> &[TableRef] {
        self.sources.get_or_init(|| session.sources_of(&self.table))
    }
}

/// With the revision of the definitions that it was made at, and the time.
#[derive(Default)]
pub(super) struct KnownGraph(Mutex<Option<(i64, Instant, Graph)>>);

impl Session {
    pub(super) fn sources_of(&self, definition: &DynamicTable) -> Vec<TableRef> {
        self.recall_query(definition).map(|(session, query)| session.tables_read(&query)).unwrap_or_default()
    }

    pub(super) fn graph(&self) -> Result<Graph> {
        let (store, known) = (&self.warehouse.store, &self.shared.triggers.graph.0);
        let revision = store.revisions()?.definitions;
        let current = known.lock().clone().filter(|(own, made, _)| *own == revision && made.elapsed() < LONGEST_USE);
        if let Some((.., graph)) = current {
            return Ok(graph);
        }
        let reader = |table| Reader { table, sources: OnceLock::new() };
        let graph: Graph = Arc::new(store.dynamic_tables()?.into_iter().map(reader).collect());
        *known.lock() = Some((revision, Instant::now(), Arc::clone(&graph)));
        Ok(graph)
    }
}
