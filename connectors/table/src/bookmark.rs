//! Positions that a pipeline has moved on to with nothing to commit, as when a database's log is all of other tables.
//!
//! Each says which committed position it goes on from, and holds only while that is the committed one.

use std::{collections::BTreeMap, sync::Arc};

use freshet_api::{
    Error, Result,
    progress::{Advance, Position, Progress, SplitId},
};
use freshet_storage::{digest, fetch, lookup::may_exist, save};
use serde::{Deserialize, Serialize};

use crate::Table;

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    /// From where, and to where.
    #[serde(default)]
    moves: BTreeMap<SplitId, [Arc<Position>; 2]>,
}

fn path(pipeline: &str) -> String {
    format!("_bookmarks/{:016x}.json", digest::of_name(pipeline))
}

/// What the bookmark adds to `committed`.
pub async fn read(table: &Table, pipeline: &str, committed: &Progress) -> Result<Advance> {
    if !table.is_remote() && table.format.is_none() && !may_exist(&table.folder().join("_bookmarks")) {
        return Ok(Advance::new());
    }
    let bytes = fetch(&table.side_store(), &path(pipeline)).await.map_err(|error| table.about(error))?;
    let Some(bytes) = bytes else { return Ok(Advance::new()) };
    let what = format!("the bookmark of `{}`", table.name());
    let damaged =
        |cause| Error::new(format!("{what} is damaged: {cause}")).hint("delete the table's `_bookmarks` folder");
    let stored: serde_json::Value = serde_json::from_slice(&bytes).map_err(damaged)?;
    if let Some(version) = stored["version"].as_u64().filter(|version| *version > VERSION.into()) {
        return Err(Error::newer_format(&what, version as u32, VERSION));
    }
    let moves = serde_json::from_value::<Stored>(stored).map_err(damaged)?.moves.into_iter();
    Ok(moves
        .filter(|(split, [from, _])| committed.get(split) == Some(from))
        .map(|(split, [_, to])| (split, Some(to)))
        .collect())
}

pub async fn write(table: &Table, pipeline: &str, committed: &Progress, advance: &Advance) -> Result<()> {
    let moved =
        |(split, to): (&SplitId, &Option<_>)| Some((split.clone(), [Arc::clone(committed.get(split)?), to.clone()?]));
    let stored = Stored { version: VERSION, moves: advance.iter().filter_map(moved).collect() };
    let bytes = serde_json::to_vec(&stored).map_err(Error::internal)?;
    save(&table.side_store(), &path(pipeline), bytes).await.map_err(|error| table.about(error))
}
