//! Undoes the instants that a writer has begun and not completed.

use std::collections::HashSet;

use freshet_api::{Error, Result};
use freshet_storage::{list_all, remove_all, save};

use crate::{
    plans,
    state::State,
    style::Name,
    timeline::{self, CLEAN, ROLLBACK, Timeline},
    writer::Claim,
};

impl Claim {
    pub async fn recover(&mut self) -> Result<()> {
        self.pending = None;
        // Listed before the lease is confirmed, it cannot hold a later writer's instants.
        let timeline = Timeline::list(&self.store).await?;
        let timeline =
            timeline.ok_or_else(|| Error::new(format!("the table `{}` was dropped meanwhile", self.name)))?;
        self.confirm().await?;
        let last = timeline.instants.keys().rfind(|time| timeline::is_instant(time)).cloned().unwrap_or_default();
        (self.last_instant, self.last_commit) = (last.max(self.last_instant.clone()), timeline.last_commit());

        let mut pending: Vec<_> = timeline.pending().collect();
        let decided = self.completion.as_ref().map(|completion| completion.instant.clone());
        if pending.extract_if(.., |(time, _)| Some(*time) == decided.as_ref()).count() > 0 {
            self.finish_completion().await?;
        }
        self.forget_completion().await;
        let files = if pending.is_empty() { Vec::new() } else { list_all(&self.store, None).await? };
        for (time, instant) in pending {
            if [CLEAN, ROLLBACK].contains(&&*instant.action) {
                // What they were to remove is found again.
                remove_all(&self.store, &instant.earlier_states).await?;
                continue;
            }
            let paths = files.iter().map(|file| file.location.as_ref());
            let written: Vec<_> =
                paths.filter(|path| Name::of(path).is_some_and(|name| name.instant() == *time)).collect();
            let rollback = self.next_instant();
            let [requested, inflight, completed] = timeline::paths(&rollback, ROLLBACK);
            let [plan, outcome] = plans::rollback(&rollback, time, &instant.action, &written)?;
            save(&self.store, &requested, plan).await?;
            save(&self.store, &inflight, Vec::new()).await?;
            remove_all(&self.store, &written).await?;
            remove_all(&self.store, &instant.earlier_states).await?;
            save(&self.store, &completed, outcome).await?;
            tracing::debug!("{}: the unfinished instant {time} is rolled back", self.name);
            self.is_swept = false;
        }
        (self.last_inherited, self.needs_recovery) = (self.last_instant.clone(), false);
        Ok(())
    }

    /// Removes files that landed after their instant was rolled back. Readers would take them for committed as soon as
    /// the instants before theirs are archived.
    pub async fn sweep(&mut self, state: &State) -> Result<usize> {
        let live = state.groups.values().flat_map(|group| group.parts()).map(|part| &*part.path);
        let known: HashSet<_> =
            live.chain(state.retired.iter().flat_map(|own| &own.paths).map(|path| &**path)).collect();
        let files = list_all(&self.store, None).await?;
        let is_stray =
            |path: &&str| !known.contains(path) && Name::of(path).is_some_and(|name| name.instant() <= state.instant);
        let is_draft = |file: &&object_store::ObjectMeta| {
            let is_old =
                (chrono::Utc::now() - file.last_modified).to_std().is_ok_and(|age| age > freshet_table::ORPHAN_AGE);
            is_old && file.location.filename().is_some_and(|name| name.starts_with('.') && name.ends_with(".tmp"))
        };
        let mut strays: Vec<_> = files.iter().map(|file| file.location.as_ref()).filter(is_stray).collect();
        strays.extend(files.iter().filter(is_draft).map(|file| file.location.as_ref()));
        remove_all(&self.store, &strays).await?;
        self.is_swept = true;
        Ok(strays.len())
    }
}
