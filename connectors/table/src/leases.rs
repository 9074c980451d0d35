//! How those who use a table at the same time make room for each other. Correct results never depend on it.
//!
//! - A *lease* keeps the files of a version, and of all later ones, for as long as its process holds it.
//! - A *pin* does the same for a pipeline, also while that is stopped, up to the table's retention.
//! - A *turn* has other writers wait, so that a slow change is not overtaken for ever.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

use freshet_api::{Error, Result};
use freshet_storage::{digest, fetch, list_all, lookup::found, remove_all, save};
use serde::{Deserialize, Serialize};

use crate::Table;

const LEASES: &str = "_leases";
const PINS: &str = "_pins";
const PIN_VERSION: u32 = 1;
const TURN: &str = "turn";
const HEARTBEAT: Duration = Duration::from_secs(1);
/// A holder that has been silent for this long is paused, and is not waited for.
const SILENCE: Duration = Duration::from_secs(10);

/// A locked file whose name starts with the version.
#[derive(Debug)]
pub struct Lease(Option<(PathBuf, File)>);

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.iter().for_each(|(path, _)| drop(fs::remove_file(path)));
    }
}

pub struct Turn {
    heartbeat: tokio::task::AbortHandle,
    file: Arc<File>,
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.heartbeat.abort();
        let _ = self.file.unlock();
    }
}

#[derive(Serialize, Deserialize)]
struct Pin {
    version: u32,
    reader: String,
    table_version: u64,
}

fn is_silent(file: &File) -> bool {
    file.metadata().and_then(|about| about.modified()).is_ok_and(|at| at.elapsed().is_ok_and(|age| age > SILENCE))
}

fn create(path: &Path) -> Option<File> {
    // The table's own folder is not made, so that a dropped table stays gone.
    let open = || File::options().write(true).create(true).truncate(false).open(path).ok();
    open().or_else(|| path.parent().map(fs::create_dir).and_then(|_| open()))
}

fn pin_path(reader: &str) -> String {
    format!("{PINS}/{:016x}.json", digest::of_name(reader))
}

impl Table {
    /// Catches up, and keeps the files of that version until the result is dropped. In a read-only folder it keeps
    /// nothing, and a reader that is overtaken fails.
    pub async fn catch_up_leased(&mut self) -> Result<Arc<Lease>> {
        let path =
            self.location.folder.join(LEASES).join(format!("{}-{}", self.version, uuid::Uuid::new_v4().simple()));
        let lease = Lease(create(&path).filter(|file| file.lock().is_ok()).map(|file| (path, file)));
        // A vacuum that has missed the lease removes nothing of the version that we get to now.
        self.catch_up().await.map(|()| Arc::new(lease))
    }

    /// As [`Table::catch_up_leased`], for as long as this table or a clone of it lives.
    pub async fn hold(&mut self) -> Result<()> {
        self.lease = Some(self.catch_up_leased().await?);
        Ok(())
    }

    /// For one who keeps it long, and must not keep its files.
    pub fn released(self) -> Self {
        Self { lease: None, ..self }
    }

    pub fn lease(&self) -> Option<Arc<Lease>> {
        self.lease.clone()
    }

    /// If the disk cannot tell, every version counts as leased.
    pub(crate) fn oldest_leased(&self) -> Option<u64> {
        let leased = |entry: fs::DirEntry| {
            let version = entry.file_name().to_str()?.split_once('-')?.0.parse().ok()?;
            match found(File::open(entry.path())).transpose()? {
                Ok(file) if file.try_lock_shared().is_ok() => {
                    is_silent(&file).then(|| fs::remove_file(entry.path()));
                    None
                }
                _ => Some(version),
            }
        };
        let Ok(entries) = found(fs::read_dir(self.location.folder.join(LEASES))) else { return Some(0) };
        entries?.filter_map(|entry| entry.map_or(Some(0), leased)).min()
    }

    /// Keeps `table_version` and all later ones for `reader`, in place of what it had pinned before.
    pub async fn pin(&self, reader: &str, table_version: u64) -> Result<()> {
        if self.format.is_some() {
            // No reader follows its changes.
            return Ok(());
        }
        let pin = Pin { version: PIN_VERSION, reader: reader.into(), table_version };
        let bytes = serde_json::to_vec(&pin).map_err(Error::internal)?;
        save(self.store(), &pin_path(reader), bytes).await.map_err(|error| self.about(error))
    }

    pub async fn unpin(&self, reader: &str) -> Result<()> {
        remove_all(self.store(), [pin_path(reader)]).await.map_err(|error| self.about(error))
    }

    pub(crate) async fn oldest_pinned(&self) -> Result<Option<u64>> {
        let (listed, mut versions) = (list_all(self.store(), Some(PINS)).await?, Vec::new());
        for file in listed.iter().filter(|file| file.location.extension() == Some("json")) {
            let Some(bytes) = fetch(self.store(), file.location.as_ref()).await? else { continue };
            // One that we cannot read may need anything.
            let pin = serde_json::from_slice::<Pin>(&bytes).ok().filter(|pin| pin.version <= PIN_VERSION);
            versions.push(pin.map_or(0, |pin| pin.table_version));
        }
        Ok(versions.into_iter().min())
    }

    fn turn_path(&self) -> PathBuf {
        self.location.folder.join(LEASES).join(TURN)
    }

    pub(crate) async fn wait_for_turn(&self) {
        let Some(file) = self.turn.is_none().then(|| File::open(self.turn_path()).ok()).flatten() else { return };
        while file.try_lock_shared().is_err() && !is_silent(&file) {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    }

    /// Has other writers wait until the result is dropped. To commit meanwhile, a table must be given it.
    pub async fn take_turn(&self) -> Option<Arc<Turn>> {
        if self.turn.is_some() {
            return self.turn.clone();
        }
        let (file, started) = (Arc::new(create(&self.turn_path())?), SystemTime::now());
        while file.try_lock().is_err() {
            if is_silent(&file) && started.elapsed().is_ok_and(|waited| waited > HEARTBEAT) {
                return None;
            }
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        let (beating, _) = (Arc::clone(&file), file.set_modified(SystemTime::now()));
        let heartbeat = tokio::spawn(async move {
            while beating.set_modified(SystemTime::now()).is_ok() {
                tokio::time::sleep(HEARTBEAT).await;
            }
        });
        Some(Arc::new(Turn { heartbeat: heartbeat.abort_handle(), file }))
    }

    pub fn give_turn(&mut self, turn: Option<Arc<Turn>>) {
        self.turn = turn;
    }
}
