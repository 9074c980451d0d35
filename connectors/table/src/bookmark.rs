//! Positions that a pipeline has moved on to with nothing to commit, as when a database's log is all of other tables.
//!
//! Each says which committed position it goes on from, and holds only while that is the committed one.

use std::{collections::BTreeMap, sync::Arc};

use freshet_api::{
    Error, Result,
    progress::{Advance, Position, Progress, SplitId},
};
use freshet_storage::{digest, lookup::may_exist, store_error};
use object_store::{ObjectStoreExt, path::Path};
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

fn path(pipeline: &str) -> Path {
    format!("_bookmarks/{:016x}.json", digest::of_name(pipeline)).into()
}

/// What the bookmark adds to `committed`.
pub async fn read(table: &Table, pipeline: &str, committed: &Progress) -> Result<Advance> {
    if !table.is_remote() && table.format.is_none() && !may_exist(&table.folder().join("_bookmarks")) {
        return Ok(Advance::new());
    }
    let what = format!("the bookmark of `{}`", table.name());
    let bytes = match async { table.side_store().get(&path(pipeline)).await?.bytes().await }.await {
        Err(object_store::Error::NotFound { .. }) => return Ok(Advance::new()),
        bytes => bytes.map_err(|cause| store_error(format_args!("read {what}"), &cause))?,
    };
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
    let written =
        table.side_store().put(&path(pipeline), serde_json::to_vec(&stored).map_err(Error::internal)?.into()).await;
    written.map(drop).map_err(|cause| store_error(format_args!("write the bookmark of `{}`", table.name()), &cause))
}
