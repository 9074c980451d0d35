//! A pipeline's progress, stored beside its table.
//!
//! A commit holds one integer for it, as a Delta `txn` does. That integer names an immutable manifest under `_progress/`, which is made
//! durable first. A manifest holds the positions that moved, and lists the older manifests that hold the rest.
//! Those layers are merged like the digits of a binary counter: there are few of them, and what a commit writes does
//! not grow with the number of finished files or idle partitions.

use std::{borrow::Cow, collections::BTreeSet};

use freshet_api::{
    Error, Result,
    progress::{self, Advance, Progress},
};
use freshet_storage::{Store, store_error};
use object_store::{ObjectStoreExt, PutMode, path::Path};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Table;

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Manifest<'a> {
    version: u32,
    pipeline: Cow<'a, str>,
    /// Oldest first. Only their positions count.
    layers: Vec<i64>,
    positions: Cow<'a, Advance>,
    note: Cow<'a, Value>,
}

#[derive(Deserialize)]
struct Versioned {
    version: u32,
}

fn path(id: i64) -> Path {
    Path::from(format!("_progress/{id}.json"))
}

fn id_of(location: &Path) -> Option<i64> {
    location.filename()?.strip_suffix(".json")?.parse().ok().filter(|id| path(*id) == *location)
}

async fn read(store: &Store, id: i64) -> Result<Manifest<'static>> {
    let bytes = async { store.get(&path(id)).await?.bytes().await };
    let bytes = bytes.await.map_err(|cause| store_error("read the pipeline's progress", &cause))?;
    let what = format!("the progress file `{}`", path(id));
    let damaged = |cause| Error::new(format!("{what} is damaged: {cause}")).hint("restore it from a backup");
    match serde_json::from_slice(&bytes).map_err(damaged)? {
        Versioned { version } if version > VERSION => Err(Error::newer_format(&what, version, VERSION)),
        _ => serde_json::from_slice(&bytes).map_err(damaged),
    }
}

pub fn app_id(pipeline: &str) -> String {
    format!("freshet:pipeline:{pipeline}")
}

/// Whether the file at `location` is a manifest that its pipeline's latest commit does not need.
pub async fn is_superseded(table: &mut Table, location: &Path) -> Result<bool> {
    let Some(id) = id_of(location) else { return Ok(false) };
    let pipeline = read(&table.side_store(), id).await?.pipeline;
    Ok(match table.txn(&app_id(&pipeline)).await? {
        Some(top) => top != id && !read(&table.side_store(), top).await?.layers.contains(&id),
        None => true,
    })
}

impl Table {
    /// The keys of the pipelines that have positions in it.
    pub async fn progress_keys(&mut self) -> Result<BTreeSet<String>> {
        let (store, mut keys) = (self.side_store(), BTreeSet::new());
        for file in freshet_storage::list_all(&store, Some("_progress")).await? {
            let Some(id) = id_of(&file.location) else { continue };
            match read(&store, id).await {
                Ok(own) if self.txn(&app_id(&own.pipeline)).await?.is_some() => drop(keys.insert(own.pipeline.into())),
                Err(error) if !error.is_missing_file() => return Err(error),
                _ => {}
            }
        }
        Ok(keys)
    }

    /// Those that a crash has left behind.
    pub(crate) async fn remove_superseded_manifests(&mut self) -> Result<()> {
        let store = self.side_store();
        for file in freshet_storage::list_all(&store, Some("_progress")).await? {
            if crate::delta::vacuum::age(&file) > crate::ORPHAN_AGE && is_superseded(self, &file.location).await? {
                freshet_storage::remove_all(&store, [file.location]).await?;
            }
        }
        Ok(())
    }
}

/// The layers of a pipeline's latest manifest, itself included.
#[derive(Default)]
pub struct Layers(Vec<(i64, Advance)>);

/// A manifest that is durable, and that no commit names yet.
pub struct Written {
    pub id: i64,
    layers_below: usize,
    positions: Advance,
}

impl Layers {
    /// Catches up with the table, and returns a pipeline's last commit with its note.
    pub async fn latest(table: &mut Table, pipeline: &str) -> Result<(Self, Option<Value>)> {
        let (app_id, mut failure) = (app_id(pipeline), None);
        loop {
            table.catch_up().await?;
            let Some(id) = table.txn(&app_id).await? else { return Ok((Self::default(), None)) };
            match (failure.take(), Self::load(&table.side_store(), id).await) {
                (_, Ok((layers, note))) => return Ok((layers, Some(note))),
                (Some(failed), Err(error)) if failed == id => return Err(table.about(error)),
                // A writer may have just replaced it.
                (_, Err(_)) => failure = Some(id),
            }
        }
    }

    async fn load(store: &Store, id: i64) -> Result<(Self, Value)> {
        let (top, mut layers) = (read(store, id).await?, Vec::new());
        for id in top.layers {
            layers.push((id, read(store, id).await?.positions.into_owned()));
        }
        layers.push((id, top.positions.into_owned()));
        Ok((Self(layers), top.note.into_owned()))
    }

    pub fn id(&self) -> Option<i64> {
        self.0.last().map(|(id, _)| *id)
    }

    pub fn progress(&self) -> Progress {
        let mut progress = Progress::new();
        self.0.iter().for_each(|(_, positions)| progress::apply(&mut progress, positions));
        progress
    }

    pub async fn write(&self, store: &Store, pipeline: &str, mut positions: Advance, note: &Value) -> Result<Written> {
        let mut below = &self.0[..];
        while let Some(((_, older), rest)) =
            below.split_last().filter(|((_, older), _)| older.len() <= 2 * positions.len())
        {
            for (split, position) in older {
                positions.entry(split.clone()).or_insert_with(|| position.clone());
            }
            below = rest;
        }
        if below.is_empty() {
            positions.retain(|_, position| position.is_some());
        }
        let manifest = Manifest {
            version: VERSION,
            pipeline: pipeline.into(),
            layers: below.iter().map(|(id, _)| *id).collect(),
            positions: Cow::Borrowed(&positions),
            note: Cow::Borrowed(note),
        };
        let bytes = serde_json::to_vec(&manifest).map_err(Error::internal)?;
        // Random, so that two writers never pick the same, and small enough for any JSON reader.
        let id = (uuid::Uuid::new_v4().as_u64_pair().1 & ((1 << 53) - 1)) as i64;
        let put = store.put_opts(&path(id), bytes.into(), PutMode::Create.into()).await;
        put.map_err(|cause| store_error("write the pipeline's progress", &cause))?;
        Ok(Written { id, layers_below: below.len(), positions })
    }

    /// Takes on a manifest that has been committed, and removes those that it replaces.
    pub async fn push(&mut self, store: &Store, committed: Written) {
        for (id, _) in self.0.split_off(committed.layers_below) {
            let _ = store.delete(&path(id)).await;
        }
        self.0.push((committed.id, committed.positions));
    }
}

impl Written {
    pub async fn discard(self, store: &Store) {
        let _ = store.delete(&path(self.id)).await;
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use freshet_api::progress::Position;
    use object_store::memory::InMemory;

    use super::*;

    #[tokio::test]
    async fn a_commit_writes_little_however_many_splits_are_finished() {
        let store: Store = Arc::new(InMemory::new());
        let (mut layers, mut model, mut written) = (Layers::default(), Progress::new(), 0);
        for commit in 0..2000 {
            let position = Position::new("t".into(), String::new(), 1, &commit).unwrap();
            let mut advance = Advance::from([(format!("file {commit}"), Some(position))]);
            if commit % 7 == 6 {
                advance.insert(format!("file {}", commit / 2), None);
            }
            progress::apply(&mut model, &advance);
            let manifest = layers.write(&store, "p", advance, &commit.into()).await.unwrap();
            written += manifest.positions.len();
            layers.push(&store, manifest).await;
            assert!(layers.0.len() <= 12);
        }
        assert!(written < 2000 * 12, "{written} positions written");
        assert_eq!(futures::StreamExt::count(store.list(None)).await, layers.0.len());
        let (loaded, note) = Layers::load(&store, layers.id().unwrap()).await.unwrap();
        assert_eq!((loaded.progress(), note), (model, 1999.into()));
    }

    #[tokio::test]
    async fn a_manifest_from_a_later_release_is_refused() {
        let store: Store = Arc::new(InMemory::new());
        store.put(&path(1), r#"{"version": 2, "something": "else"}"#.into()).await.unwrap();
        assert!(Layers::load(&store, 1).await.err().unwrap().to_string().contains("upgrade Freshet"));
    }
}
