//! A log entry can be read a moment before it is durable, or for good if its writer fails just then. Nothing may be
//! built on it so long: after a loss of power, another entry would take its version.

use std::{collections::BTreeMap, path::PathBuf, sync::Mutex};

use freshet_api::{Error, Result};
use freshet_storage::durable::{MOST_REMEMBERED, sync_others_folder};
use object_store::ObjectMeta;

use crate::Table;

/// By its table's folder, the last entry that this process knows to be durable.
static SYNCED: Mutex<BTreeMap<PathBuf, ObjectMeta>> = Mutex::new(BTreeMap::new());

impl Table {
    pub(crate) fn note_synced(&self) {
        if let (Ok(mut synced), Some(entry), false) = (SYNCED.lock(), &self.entry, self.is_remote()) {
            if synced.len() >= MOST_REMEMBERED {
                synced.clear();
            }
            synced.insert(self.folder().into(), entry.clone());
        }
    }

    pub(crate) async fn sync_log(&self) -> Result<()> {
        if self.is_remote() || SYNCED.lock().is_ok_and(|synced| synced.get(self.folder()) == self.entry.as_ref()) {
            return Ok(());
        }
        let log = self.folder().join("_delta_log");
        let synced = tokio::task::spawn_blocking(move || sync_others_folder(&log)).await?;
        synced.map_err(|cause| Error::io(format_args!("sync the log of `{}`", self.name()), &cause))?;
        self.note_synced();
        Ok(())
    }
}
