//! The last few states of the tables in use. A process that opens a table again and again then reads only the new entries
//! of its log, however long that is.

use std::{
    collections::{BTreeMap, HashMap},
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use crate::{Location, Table};

/// A refresh needs the version that the last one read, while queries go on adding later ones.
const STATES_PER_TABLE: usize = 6;
/// Beyond so many entries, the log's checkpoint is the shorter way.
const LONGEST_STEP: u64 = 100;
const MOST_FILES: usize = 10_000;
const UNUSED_FOR: Duration = Duration::from_secs(60);

/// By their versions, with the time that the table was last used.
type States = (BTreeMap<u64, Arc<Table>>, Instant);

#[derive(Default)]
pub struct Recent(Mutex<HashMap<PathBuf, States>>);

impl Recent {
    fn tables(&self) -> MutexGuard<'_, HashMap<PathBuf, States>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Table {
    /// `None` if no remembered state leads there. A dropped or replaced table shows as in [`Table::catch_up`].
    pub(crate) async fn recall(location: &Location, version: Option<u64>) -> Option<Self> {
        let (recent, wanted) = (location.recent.as_ref()?, version.unwrap_or(u64::MAX));
        let base = Arc::clone(recent.tables().get(&location.folder)?.0.range(..=wanted).next_back()?.1);
        let mut table = Self::clone(&base);
        table.location = location.clone();
        while table.version < wanted {
            let Some((lines, entry)) = table.next_entry().await.ok()? else { break };
            table.apply(lines, Some(entry)).ok().filter(|()| table.version - base.version <= LONGEST_STEP)?;
        }
        if !table.is_current().await.ok()? {
            recent.tables().remove(&location.folder);
            return None;
        }
        table.remember();
        version.is_none_or(|version| version == table.version).then_some(table)
    }

    pub(crate) fn remember(&self) {
        let is_small = self.files.as_ref().is_some_and(|files| files.len() <= MOST_FILES);
        let Some(recent) = self.location.recent.as_ref().filter(|_| is_small) else { return };
        let mut state = self.clone();
        (state.location.recent, state.lease, state.turn, state.vectors) = Default::default();
        let mut tables = recent.tables();
        tables.retain(|_, (_, used)| used.elapsed() < UNUSED_FOR);
        let (states, used) =
            tables.entry(self.location.folder.clone()).or_insert_with(|| (BTreeMap::new(), Instant::now()));
        *used = Instant::now();
        states.insert(self.version, Arc::new(state));
        let newest = states.keys().next_back().copied().unwrap_or_default();
        states.retain(|version, other| other.id() == self.id() && newest - version <= LONGEST_STEP);
        // The oldest stays, as the way to any version after it.
        if let Some(second) = states.keys().nth(1).copied().filter(|_| states.len() > STATES_PER_TABLE) {
            states.remove(&second);
        }
    }
}
