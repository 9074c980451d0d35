//! Chooses the version of each source, so that an `upstream` table never mixes two versions of one table.

use freshet_api::{Error, Result};

use super::Job;
use crate::{
    catalog::refreshes::Status,
    dynamic::{
        definition::Freshness,
        ledger::Entry,
        origins::{Origin, SourceVersion},
    },
    engine::{
        Session,
        dynamic::bind::{Cut, Pinned},
    },
    sql::Query,
};

impl Job {
    /// Adds the sources to the cut that the cascade shares, and returns the one that this job reads.
    pub(super) async fn pin_sources(
        &mut self,
        session: &Session,
        query: &Query,
        earlier: Option<&Entry>,
    ) -> Result<Cut> {
        let read_before = earlier.map_or(&[][..], |entry| &entry.sources);
        let is_behind = |id: &str, version: u64| read_before.iter().any(|then| then.id == id && then.version > version);
        // Another process may have taken this scope past the cut.
        self.cut.0.retain(|_, pinned| !is_behind(pinned.table.id(), pinned.table.version()));
        let mut sources = Vec::new();
        for used in query.leaves() {
            sources.extend(session.source(used, &mut self.cut).await?.ok());
        }
        let mut own = self.cut.clone();
        if self.definition.settings()?.freshness != Some(Freshness::Upstream) {
            return Ok(own);
        }
        let origins = sources.iter().flat_map(|branch| branch.origins.0.values().map(move |origin| (branch, origin)));
        for (branch, span @ Origin { oldest: origin, newest, .. }) in origins.collect::<Vec<_>>() {
            for other in sources.iter().filter(|other| other.table.id() != branch.table.id()) {
                let is_direct = other.table.id() == origin.id;
                if !is_direct && other.has_namesake_of(origin) && self.session.open_version(origin).await?.is_none() {
                    return Err(self.wait_for(branch, other, origin));
                }
                // Both may have the same versions from a table between, whose own version is then compared.
                let theirs = other.origins.0.get(&origin.id).filter(|theirs| *theirs != span);
                let theirs = theirs.map(|theirs| theirs.newest).or(is_direct.then_some(*newest));
                if let Some(theirs) = theirs.filter(|theirs| *theirs > origin.version)
                    && !self.has_same_rows(origin, theirs).await?
                {
                    return Err(self.wait_for(branch, other, origin));
                }
                // A table that is also read directly is read as the branch saw it.
                if is_direct && other.table.version() != origin.version {
                    let mut table = other.table.clone();
                    table.catch_up().await?;
                    match table.at_version(origin.version).await?.filter(|_| !is_behind(&origin.id, origin.version)) {
                        Some(table) => {
                            // Its own origins are then among those of the branch.
                            let pinned = Pinned { table, origins: Default::default(), name: other.name.clone() };
                            own.0.insert(other.name.key(), pinned);
                        }
                        None if self.has_same_rows(origin, other.table.version()).await? => {}
                        None => return Err(self.wait_for(branch, other, origin)),
                    }
                }
            }
        }
        Ok(own)
    }

    async fn has_same_rows(&self, origin: &SourceVersion, later: u64) -> Result<bool> {
        let Some(then) = self.session.open_version(origin).await? else { return Ok(false) };
        Ok(then.changes_until(later).await?.is_some_and(|changes| changes.row_count() == 0))
    }

    fn wait_for(&mut self, behind: &Pinned, ahead: &Pinned, origin: &SourceVersion) -> Error {
        self.run.status = Status::Waiting;
        let cure = match behind.table.definition().partition_by.is_empty() {
            true => format!("REFRESH DYNAMIC TABLE {}", behind.name),
            false => "REFRESH the partitions that system.dynamic_partitions shows to be behind".into(),
        };
        let (behind, ahead, origin) = (&behind.name, &ahead.name, &origin.name);
        Error::new(format!(
            "`{behind}` rests on an older version of `{origin}` than `{ahead}`, and the two are never mixed"
        ))
        .hint(format!("{cure}, or give both the freshness 'upstream'"))
    }
}
