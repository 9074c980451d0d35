//! Expires old snapshots, and removes the files that no other snapshot has.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use freshet_api::Result;
use freshet_storage::{list_all, remove_all, style::begun_at};
use freshet_table::{Limits, ORPHAN_AGE};
use futures::{StreamExt, TryStreamExt};
use serde_json::json;

use crate::{
    Iceberg,
    files::READS_AT_ONCE,
    manifest::Manifest,
    metadata::{Metadata, Snapshot},
    style::mark,
};

/// Bounds the work of one round.
const MOST_AT_ONCE: usize = 500;
/// A writer's commits move main all the time.
const TRIES: usize = 5;

fn age(snapshot: &Snapshot) -> Duration {
    Duration::from_millis((chrono::Utc::now().timestamp_millis() - snapshot.timestamp_ms).max(0) as u64)
}

/// The ids of the snapshots that tags and branches stand on, and of those that a branch's retention policy keeps.
fn retained(metadata: &Metadata) -> HashSet<i64> {
    let mut ids = HashSet::new();
    for reference in metadata.stored.refs.values() {
        let setting = |name: &str| -> u64 {
            let default = metadata.stored.properties.get(&format!("history.expire.{name}"));
            // One that cannot be read keeps everything.
            let value = reference[name].as_u64().or(default.map(|text| text.parse().unwrap_or(u64::MAX)));
            value.filter(|_| reference["type"] == "branch").unwrap_or(0)
        };
        let (fewest, longest) =
            (setting("min-snapshots-to-keep").max(1), Duration::from_millis(setting("max-snapshot-age-ms")));
        let ancestry = metadata.ancestry(reference["snapshot-id"].as_i64()).zip(0..);
        let kept = ancestry.take_while(|(snapshot, newer)| *newer < fewest || age(snapshot) < longest);
        ids.extend(kept.map(|(snapshot, _)| snapshot.snapshot_id));
    }
    ids
}

/// The oldest of main's history, as far as the limits and the table's own policy allow.
fn expirable(metadata: &Metadata, limits: Limits) -> Vec<&Snapshot> {
    let mut history: Vec<_> = metadata.history().collect();
    history.reverse();
    // Our last snapshot says how far the pipelines are.
    let last_own = metadata.last_own().map(|own| own.snapshot_id);
    let free = history.windows(2).take_while(|pair| {
        Some(pair[0].snapshot_id) != last_own && limits.frees(pair[1].sequence_number, age(pair[1]))
    });
    let retained = retained(metadata);
    free.map(|pair| pair[0]).filter(|snapshot| !retained.contains(&snapshot.snapshot_id)).take(MOST_AT_ONCE).collect()
}

impl Iceberg {
    /// By their paths.
    async fn manifests_of(&self, snapshots: &[&Snapshot]) -> Result<HashMap<String, Manifest>> {
        let reads: Vec<_> = snapshots.iter().map(|snapshot| self.home.read_list(&snapshot.manifest_list)).collect();
        let lists: Vec<_> = futures::stream::iter(reads).buffered(READS_AT_ONCE).try_collect().await?;
        Ok(lists.into_iter().flatten().map(|manifest| (manifest.path.clone(), manifest)).collect())
    }

    async fn files_of(&self, manifests: &HashMap<String, Manifest>) -> Result<HashSet<String>> {
        let entries = self.entries(manifests.values()).await?;
        Ok(entries.iter().flat_map(|entries| entries.iter()).map(|entry| entry.path.clone()).collect())
    }

    /// Returns whether they are gone. A catalog drops a tag or a branch along with its snapshot, even main after a
    /// rollback, so none may have moved.
    async fn remove_snapshots(&mut self, ids: &[i64], limits: Limits) -> Result<bool> {
        let are_gone = |now: &Metadata| ids.iter().all(|id| now.snapshot(Some(*id)).is_none());
        for _ in 0..TRIES {
            let free: HashSet<_> = expirable(&self.metadata, limits).iter().map(|own| own.snapshot_id).collect();
            if !ids.iter().all(|id| free.contains(id)) {
                break;
            }
            let unmoved: Vec<_> = (self.metadata.stored.refs.iter())
                .map(|(name, own)| json!({"type": "assert-ref-snapshot-id", "ref": name, "snapshot-id": own["snapshot-id"]}))
                .collect();
            if self.commit(&unmoved, &[json!({"action": "remove-snapshots", "snapshot-ids": ids})], are_gone).await? {
                return Ok(are_gone(&self.metadata));
            }
        }
        Ok(false)
    }

    /// Returns the number of data files that it removed.
    pub(crate) async fn expire(&mut self, limits: Limits) -> Result<usize> {
        let before = Arc::clone(&self.metadata);
        let expired = expirable(&before, limits);
        if expired.is_empty() {
            return Ok(0);
        }
        let mut manifests = self.manifests_of(&expired).await?;
        let ids: Vec<_> = expired.iter().map(|snapshot| snapshot.snapshot_id).collect();
        if !self.remove_snapshots(&ids, limits).await? {
            return Ok(0);
        }
        // A later snapshot that Freshet has made has no old file that its parent lacks.
        let is_covered = |snapshot: &Snapshot| {
            expired.iter().all(|old| old.sequence_number < snapshot.sequence_number)
                && snapshot.is_ours()
                && self.metadata.snapshot(snapshot.parent_snapshot_id).is_some()
        };
        let kept: Vec<_> = self.metadata.stored.snapshots.iter().filter(|snapshot| !is_covered(snapshot)).collect();
        let needed = self.manifests_of(&kept).await?;
        manifests.retain(|path, _| !needed.contains_key(path));
        let mut files = self.files_of(&manifests).await?;
        if !files.is_empty() {
            files = &files - &self.files_of(&needed).await?;
        }
        let paths = files.iter().chain(manifests.keys()).chain(expired.iter().map(|snapshot| &snapshot.manifest_list));
        // A file outside the table's location is not ours to remove.
        let paths: Vec<_> = paths.filter_map(|path| self.home.relative(path).ok()).collect();
        remove_all(&self.home.store, paths).await.map(|()| files.len())
    }

    /// Removes the old files that we wrote for this table, and that no snapshot has.
    pub(crate) async fn remove_orphans(&self) -> Result<usize> {
        let (mark, listed) = (format!("-{}", mark(&self.metadata)), list_all(&self.home.store, None).await?);
        let is_old = |path: &&str| {
            let is_ours = [".parquet", "-deletes.parquet", ".avro", "-list.avro"]
                .iter()
                .any(|end| path.ends_with(&format!("{mark}{end}")));
            is_ours && begun_at(path).and_then(|at| at.elapsed().ok()).is_some_and(|age| age > ORPHAN_AGE)
        };
        let mut orphans: HashSet<_> = listed.iter().map(|file| file.location.as_ref()).filter(is_old).collect();
        if orphans.is_empty() {
            return Ok(0);
        }
        let snapshots: Vec<_> = self.metadata.stored.snapshots.iter().collect();
        let manifests = self.manifests_of(&snapshots).await?;
        let files = self.files_of(&manifests).await?;
        for path in files.iter().chain(manifests.keys()).chain(snapshots.iter().map(|snapshot| &snapshot.manifest_list))
        {
            orphans.remove(&*self.home.relative(path)?);
        }
        remove_all(&self.home.store, &orphans).await.map(|()| orphans.len())
    }
}
