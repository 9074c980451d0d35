//! Removes what no one needs any more: files that commits have replaced, old log entries, and files that were
//! never committed.

use std::{
    collections::{BTreeMap, HashSet},
    time::{Duration, SystemTime},
};

use freshet_api::{Result, sink::StagedFile};
use freshet_storage::{exact_path, list_all, store_error, style::begun_at};
use object_store::{ObjectMeta, ObjectStoreExt, path::Path};

use super::{
    actions::Line,
    vectors::{Vector, is_vector_file},
};
use crate::{ORPHAN_AGE, Table, Vacuum, manifest, policy::SHORTEST_TOMBSTONE_MINUTES};

pub(super) const VERSIONS_IN_GRACE: u64 = 1000;

/// Where a dynamic table keeps its locks and state, which its refreshes clean up themselves.
pub const REFRESH_FOLDER: &str = "_dynamic";

pub(crate) fn age(file: &ObjectMeta) -> Duration {
    SystemTime::from(file.last_modified).elapsed().unwrap_or_default()
}

/// Whether it is named as our data files or deletion vectors are.
pub fn is_own_file(path: &str) -> bool {
    begun_at(path).is_some() || is_vector_file(path)
}

fn with_vector(path: &str, vector: Option<&Vector>) -> impl Iterator<Item = String> + use<> {
    [path.to_owned()].into_iter().chain(vector.and_then(Vector::path))
}

fn removed_paths(lines: &[Line]) -> impl Iterator<Item = String> {
    lines.iter().flat_map(|line| &line.remove).flat_map(|file| with_vector(&file.path, file.deletion_vector.as_ref()))
}

impl Table {
    /// Whether a vacuum has taken one of these files while it waited for its commit.
    pub(crate) async fn has_lost_any(&self, staged: &[StagedFile]) -> Result<bool> {
        let is_old = |age: Duration| age.as_secs() > SHORTEST_TOMBSTONE_MINUTES * 30;
        for file in
            staged.iter().filter(|file| begun_at(&file.path).and_then(|at| at.elapsed().ok()).is_some_and(is_old))
        {
            match self.store().head(&exact_path(&file.path)?).await {
                Ok(_) => {}
                Err(object_store::Error::NotFound { .. }) => return Ok(true),
                Err(cause) => return Err(store_error("look for a data file", &cause)),
            }
        }
        Ok(false)
    }

    /// Returns whether it was there.
    async fn remove_file(&self, path: &Path) -> Result<bool> {
        match self.store().delete(path).await {
            Ok(()) => Ok(true),
            Err(object_store::Error::NotFound { .. }) => Ok(false),
            Err(cause) => Err(store_error(format_args!("remove an old file of `{}`", self.name()), &cause)),
        }
    }

    /// Returns how many files it removed, not counting the log's.
    pub async fn vacuum(&mut self, how: &mut Vacuum) -> Result<usize> {
        self.catch_up().await?;
        self.check_writable()?;
        if let Some(format) = self.format.clone() {
            return self.clean_with(format, how).await;
        }
        let (policy, latest) = (self.policy()?, self.version);
        // In this order, because a reader gives up its lease only once it has a pin.
        let (leased, pinned) = (self.oldest_leased(), self.oldest_pinned().await?);
        let numbered = |file: ObjectMeta| {
            let (version, kind) =
                file.location.filename().filter(|_| file.location.parts().count() == 2)?.split_once('.')?;
            Some(((version.parse::<u64>().ok()?, kind.to_owned()), file))
        };
        let log: BTreeMap<_, _> =
            list_all(self.store(), Some("_delta_log")).await?.into_iter().filter_map(numbered).collect();
        let entries = log.iter().filter(|((version, kind), _)| kind == "json" && *version <= latest);
        let entries: Vec<_> = entries.map(|((version, _), file)| (*version, age(file))).collect();

        // What an entry removed is needed only to read the versions before it.
        let is_free = |(version, age): &&(u64, Duration)| {
            leased.is_none_or(|leased| *version <= leased)
                && (pinned.is_none_or(|pinned| *version <= pinned) || *age >= policy.retention)
        };
        let is_past_grace = |(version, age): &&(u64, Duration)| {
            *age >= policy.grace || latest - version >= policy.versions_in_grace.unwrap_or(VERSIONS_IN_GRACE)
        };
        let free = entries.iter().take_while(is_free);
        let expired = free.clone().take_while(is_past_grace).last().map(|(version, _)| *version);
        let horizon = if how.at_once { free.last().map(|(version, _)| *version) } else { expired };

        let versions = entries.iter().map(|(version, _)| *version).filter(|version| Some(*version) > how.swept);
        let (old, recent): (Vec<_>, Vec<_>) = versions.partition(|version| Some(*version) <= horizon);
        let Some(mut unused) = self.removed_by(&old).await? else { return Ok(0) };
        if how.removes_orphans {
            unused.extend(self.old_files().await?);
        }
        let mut count = 0;
        if !unused.is_empty() {
            let Some(mut needed) = self.removed_by(&recent).await? else { return Ok(0) };
            needed.extend(
                self.files_by_path()
                    .await?
                    .values()
                    .flat_map(|file| with_vector(&file.path, file.deletion_vector.as_ref())),
            );
            // A path outside the table's folder is not ours to remove.
            let is_inside = |path: &&String| !path.starts_with('/') && !path.contains("://");
            for path in unused.difference(&needed).filter(is_inside) {
                count += usize::from(self.remove_file(&exact_path(path)?).await?);
            }
        }
        how.swept = how.swept.max(horizon);

        let is_base = |(version, kind): &&(u64, String)| kind == "checkpoint.parquet" && Some(*version) <= expired;
        let cleans_log = self.metadata.is_cleaned_by_us();
        if let Some((base, _)) = log.keys().rfind(is_base).filter(|_| cleans_log) {
            // One by one from the oldest, so that a writer who finds its own last entry also finds the next.
            for (_, file) in log.iter().take_while(|((version, _), _)| version < base) {
                self.remove_file(&file.location).await?;
            }
        }
        Ok(count)
    }

    /// `None` if another vacuum has taken one of the entries meanwhile.
    async fn removed_by(&self, versions: &[u64]) -> Result<Option<HashSet<String>>> {
        let mut paths = HashSet::new();
        for version in versions {
            let Some((lines, _)) = self.read_entry(*version).await? else { return Ok(None) };
            paths.extend(removed_paths(&lines));
        }
        Ok(Some(paths))
    }

    /// The old files of the kinds that we write, except for manifests that are in use.
    async fn old_files(&mut self) -> Result<Vec<String>> {
        let mut paths = Vec::new();
        for file in list_all(self.store(), None).await?.iter().filter(|file| age(file) > ORPHAN_AGE) {
            let name = file.location.filename().unwrap_or_default();
            let is_draft = name.starts_with('.') && name.ends_with(".tmp");
            let is_state = file.location.prefix_matches(&REFRESH_FOLDER.into());
            let is_data = !is_state && is_own_file(name);
            if is_draft || is_data || manifest::is_superseded(self, &file.location).await? {
                paths.push(file.location.to_string());
            }
        }
        Ok(paths)
    }
}
