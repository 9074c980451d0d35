//! Keeps a table on S3 to one writer, across machines.
//!
//! The lease is one object that is only ever replaced on the condition that it has not changed. A commit goes into it
//! before it goes on the timeline. So a writer that has lost the lease cannot commit, and its successor finishes the
//! commit that it may be in the middle of.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use freshet_api::{Error, Result};
use freshet_storage::{Store, network, store_error};
use object_store::{ObjectStoreExt, PutMode, UpdateVersion};
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

use crate::properties::{FORMAT, check_format};

const PATH: &str = ".hoodie/.freshet/writer.json";
const HEARTBEAT: Duration = Duration::from_secs(4);
/// A holder that is seen to be silent for this long is gone. No two clocks are compared.
const SILENCE: Duration = Duration::from_secs(12);

/// The file that completes an instant.
#[derive(Clone, Serialize, Deserialize)]
pub struct Completion {
    pub instant: String,
    pub path: String,
    pub text: String,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
struct Note {
    format: u32,
    /// Names the local lock that its holder has, unless it is free.
    holder: Option<String>,
    term: String,
    beat: u64,
    completion: Option<Completion>,
}

struct Holding {
    store: Store,
    note: Note,
    stored: Option<UpdateVersion>,
}

pub struct Lease {
    holding: Arc<Mutex<Holding>>,
    heartbeat: tokio::task::AbortHandle,
}

async fn read(store: &Store) -> Result<(Note, Option<UpdateVersion>)> {
    let read = async {
        let found = store.get(&PATH.into()).await?;
        Ok((UpdateVersion { e_tag: found.meta.e_tag.clone(), version: None }, found.bytes().await?))
    };
    match read.await {
        Ok((version, text)) => {
            let note: Note = serde_json::from_slice(&text).map_err(|cause| {
                Error::new(format!("`{PATH}` is damaged: {cause}")).hint("stop its writer, and delete it")
            })?;
            check_format(&format!("`{PATH}`"), note.format).map(|()| (note, Some(version)))
        }
        Err(object_store::Error::NotFound { .. }) => Ok(Default::default()),
        Err(cause) => Err(store_error("read a Hudi table's lease", &cause)),
    }
}

impl Holding {
    /// Returns `false` if someone else has the lease.
    async fn renew(&mut self) -> Result<bool> {
        for _ in 0..3 {
            self.note.beat += 1;
            let mode = self.stored.clone().map_or(PutMode::Create, PutMode::Update);
            let text = serde_json::to_vec(&self.note).map_err(Error::internal)?;
            match self.store.put_opts(&PATH.into(), text.into(), mode.into()).await {
                Ok(written) => {
                    self.stored = Some(written.into());
                    return Ok(true);
                }
                Err(object_store::Error::Precondition { .. } | object_store::Error::AlreadyExists { .. }) => {}
                Err(cause) => return Err(store_error("renew a Hudi table's lease", &cause)),
            }
            // An earlier renewal may have landed without our knowing.
            match read(&self.store).await? {
                (found, stored) if found.term == self.note.term => self.stored = stored,
                _ => return Ok(false),
            }
        }
        Err(Error::transient("cannot renew a Hudi table's lease"))
    }
}

impl Lease {
    /// `None` if a living writer has it. A holder of the same local lock, which the caller now has, is known to be gone.
    pub async fn take(store: &Store, holder: &str) -> Result<Option<(Self, Option<Completion>)>> {
        let ((mut found, mut stored), since) = (read(store).await?, Instant::now());
        while found.holder.as_ref().is_some_and(|other| other != holder) && since.elapsed() < SILENCE {
            tokio::time::sleep(Duration::from_millis(500)).await;
            let earlier = stored;
            (found, stored) = read(store).await?;
            if stored != earlier && found.holder.is_some() {
                return Ok(None);
            }
        }
        let (term, completion) = (uuid::Uuid::new_v4().to_string(), found.completion);
        let note = Note { format: FORMAT, holder: Some(holder.into()), term, beat: 0, completion: completion.clone() };
        let mut holding = Holding { store: Arc::clone(store), note, stored };
        if !holding.renew().await? {
            return Ok(None);
        }
        let holding = Arc::new(Mutex::new(holding));
        let beating = Arc::clone(&holding);
        let heartbeat = network::runtime()?.spawn(async move {
            loop {
                tokio::time::sleep(HEARTBEAT).await;
                if beating.lock().await.renew().await.is_ok_and(|is_ours| !is_ours) {
                    break;
                }
            }
        });
        Ok(Some((Self { holding, heartbeat: heartbeat.abort_handle() }, completion)))
    }

    /// Returns `false` if the lease is lost. Otherwise `completion` is as good as on the timeline.
    pub async fn confirm(&self, completion: Option<&Completion>) -> Result<bool> {
        let mut holding = self.holding.lock().await;
        holding.note.completion = completion.cloned();
        holding.renew().await
    }

    /// Once the timeline has it.
    pub async fn forget_completion(&self) {
        self.holding.lock().await.note.completion = None;
    }
}

impl Drop for Lease {
    /// Spares the next writer the wait.
    fn drop(&mut self) {
        self.heartbeat.abort();
        let holding = Arc::clone(&self.holding);
        let release = async move {
            let mut holding = holding.lock().await;
            holding.note.holder = None;
            holding.renew().await
        };
        let _ = network::wait(async { Ok(tokio::time::timeout(Duration::from_secs(2), release).await) });
    }
}
