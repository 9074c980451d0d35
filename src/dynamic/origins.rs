//! Which versions of which tables a refresh has read.

use std::collections::BTreeMap;

use freshet_table::Table;
use serde::{Deserialize, Serialize};

use crate::catalog::TableRef;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SourceVersion {
    pub name: TableRef,
    pub id: String,
    pub version: u64,
}

/// The versions of one table that some rows come from. Partitions, or several ways to it, can make them differ.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    #[serde(flatten)]
    pub oldest: SourceVersion,
    #[serde(default)]
    pub newest: u64,
    /// Where they differ, the id of the table that first held them all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub met_in: Option<String>,
}

/// The tables that rows come from, directly or through other dynamic tables, by their ids.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Origins(pub BTreeMap<String, Origin>);

impl SourceVersion {
    pub fn of(name: &TableRef, table: &Table) -> Self {
        Self { name: name.clone(), id: table.id().into(), version: table.version() }
    }
}

impl From<SourceVersion> for Origin {
    fn from(oldest: SourceVersion) -> Self {
        Self { newest: oldest.version, oldest, met_in: None }
    }
}

impl FromIterator<Origin> for Origins {
    fn from_iter<All: IntoIterator<Item = Origin>>(all: All) -> Self {
        let mut origins = BTreeMap::<String, Origin>::new();
        for next in all {
            let own = origins.entry(next.oldest.id.clone()).or_insert_with(|| next.clone());
            if *own != next {
                own.oldest.version = own.oldest.version.min(next.oldest.version);
                (own.newest, own.met_in) = (own.newest.max(next.newest), None);
            }
        }
        Self(origins)
    }
}

/// What a dynamic table's pins on its sources are called.
pub fn reader_name(table_id: &str) -> String {
    format!("dynamic:{table_id}")
}
