//! Which versions of which tables a refresh has read.

use std::collections::BTreeMap;

use freshet_delta::Table;
use serde::{Deserialize, Serialize};

use crate::catalog::TableRef;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SourceVersion {
    pub name: TableRef,
    pub id: String,
    pub version: u64,
}

/// The tables that rows come from, directly or through other dynamic tables, by their ids.
pub type Origins = BTreeMap<String, SourceVersion>;

impl SourceVersion {
    pub fn of(name: &TableRef, table: &Table) -> Self {
        Self { name: name.clone(), id: table.id().into(), version: table.version() }
    }
}

/// What a dynamic table's pins on its sources are called.
pub fn reader_name(table_id: &str) -> String {
    format!("dynamic:{table_id}")
}
