//! What a pipeline stores of a database: one split for the log, and one for each table.

use std::{collections::BTreeMap, sync::Arc};

use freshet_api::{
    Result,
    progress::{Advance, Position, Progress, SplitId},
    source::TableName,
};
use serde::{Deserialize, Serialize};

use crate::Dialect;

const VERSION: u32 = 1;
const LOG: &str = "/log";

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Cursor<P> {
    /// The slot, or where there are none, just the name of those who share a reader.
    pub slot: String,
    pub position: P,
    /// How many rows and statements of each table it has taken beyond the position. Only a commit that cannot wait for
    /// the end of a transaction has any.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub beyond: Vec<(TableName, u64)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Phase {
    /// The pipeline has the rows up to this key, and their changes.
    Copying(Vec<String>),
    Followed,
    /// What the pipeline has of it cannot be trusted, and is to be replaced.
    Stale,
    Gone,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct TableState<Info> {
    pub name: TableName,
    pub phase: Phase,
    pub info: Arc<Info>,
    /// It is stale, but was dropped or is no longer matched, so there is no copy to wait for.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_set_aside: bool,
}

impl<Info> TableState<Info> {
    pub fn new(name: TableName, phase: Phase, info: Arc<Info>) -> Self {
        Self { name, phase, info, is_set_aside: false }
    }

    pub fn set_aside(self) -> Self {
        Self { phase: Phase::Stale, is_set_aside: true, ..self }
    }
}

/// Names the splits of one server.
#[derive(Clone)]
pub(crate) struct Splits(Arc<str>);

impl Splits {
    /// A pipeline that reads one server goes on wherever that has moved to.
    pub fn new<D: Dialect>(address: &str, progress: &Progress, is_sole: bool) -> Self {
        let own = format!("{}:{address}", D::NAMES[0]);
        let stored: Vec<_> = progress.keys().filter_map(|split| split.strip_suffix(LOG)).collect();
        match stored[..] {
            [stored] if is_sole && stored.split(':').next() == Some(D::NAMES[0]) => Self(stored.into()),
            _ => Self(own.into()),
        }
    }

    pub fn log(&self) -> SplitId {
        format!("{}{LOG}", self.0)
    }

    pub fn is_log(split: &str) -> bool {
        split.ends_with(LOG)
    }

    /// The server's address when the pipeline first read it.
    pub fn server(&self) -> String {
        self.0.to_string()
    }

    fn table_prefix(&self) -> String {
        format!("{}/table/", self.0)
    }

    pub fn cursor<D: Dialect>(&self, progress: &Progress) -> Result<Option<Cursor<D::Position>>> {
        progress.get(&self.log()).map(|position| read_cursor::<D>(position)).transpose()
    }

    pub fn tables<D: Dialect>(&self, progress: &Progress) -> Result<BTreeMap<TableName, TableState<D::Info>>> {
        let prefix = self.table_prefix();
        let own = progress.iter().filter(|(split, _)| split.starts_with(&prefix));
        own.map(|(_, position)| read_table::<D>(position).map(|table| (table.name.clone(), table))).collect()
    }

    pub fn of_cursor<P: Serialize + std::fmt::Display>(&self, cursor: &Cursor<P>) -> Result<Advance> {
        Ok([(self.log(), Some(Position::new("(log)".into(), cursor.position.to_string(), VERSION, cursor)?))].into())
    }

    pub fn of_table<Info: Serialize>(&self, table: &TableState<Info>) -> Result<Advance> {
        let label = match &table.phase {
            Phase::Copying(key) => format!("copied through ({})", key.join(", ")),
            Phase::Followed => "following the log".into(),
            Phase::Stale => "to be copied".into(),
            Phase::Gone => "dropped".into(),
        };
        let split = format!("{}{}", self.table_prefix(), serde_json::json!([table.name.database, table.name.table]));
        let position = Position::new(table.name.to_string(), label, VERSION, table)?;
        let is_partial = matches!(table.phase, Phase::Copying(_) | Phase::Stale) && !table.is_set_aside;
        Ok([(split, Some(position.partial(is_partial)))].into())
    }
}

pub(crate) fn read_cursor<D: Dialect>(position: &Position) -> Result<Cursor<D::Position>> {
    position.state(VERSION)
}

pub(crate) fn read_table<D: Dialect>(position: &Position) -> Result<TableState<D::Info>> {
    position.state(VERSION)
}
