//! Chooses the version of each source, so that an `upstream` table never mixes two versions of one table.

use freshet_api::{Error, Result};

use super::Job;
use crate::{
    catalog::refreshes::Status,
    dynamic::{definition::Freshness, ledger::Entry, origins::SourceVersion},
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
        let origins = sources.iter().flat_map(|branch| branch.origins.values().map(move |origin| (branch, origin)));
        for (branch, origin) in origins.collect::<Vec<_>>() {
            for other in &sources {
                if let Some(theirs) = other.origins.get(&origin.id).filter(|theirs| theirs.version > origin.version)
                    && !self.has_same_rows(origin, theirs.version).await?
                {
                    return Err(self.wait_for(branch, other, origin));
                }
                // A table that is also read directly is read as the branch saw it.
                if other.table.id() == origin.id && other.table.version() != origin.version {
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
        let table = self.session.warehouse.open_table(&origin.name).await?.and_then(|stored| stored.table);
        let Some(table) = table.filter(|table| table.id() == origin.id) else { return Ok(false) };
        let Some(then) = table.at_version(origin.version).await? else { return Ok(false) };
        Ok(then.changes_until(later).await?.is_some_and(|changes| changes.row_count() == 0))
    }

    fn wait_for(&mut self, behind: &Pinned, ahead: &Pinned, origin: &SourceVersion) -> Error {
        self.run.status = Status::Waiting;
        let (behind, ahead, origin) = (&behind.name, &ahead.name, &origin.name);
        Error::new(format!(
            "`{behind}` rests on an older version of `{origin}` than `{ahead}`, and the two are never mixed"
        ))
        .hint(format!("REFRESH DYNAMIC TABLE {behind}, or give both the freshness 'upstream'"))
    }
}
