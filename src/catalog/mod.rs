//! Names, definitions and history.

pub mod connectors;
pub mod history;
pub mod pipelines;
pub mod refreshes;
pub mod store;
pub mod warehouse;

use std::fmt;

/// The built-in catalog.
pub const WAREHOUSE: &str = "warehouse";
pub const DEFAULT_DATABASE: &str = "default";
pub const SYSTEM_DATABASE: &str = "system";

const REJECTED: &str = "__rejected";

/// A table of the built-in catalog.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct TableRef {
    pub database: String,
    pub table: String,
}

impl TableRef {
    /// Equal for names that differ only in case. No name holds a slash.
    pub fn key(&self) -> String {
        format!("{}/{}", self.database, self.table).to_lowercase()
    }

    pub fn holds_rejected_rows(&self) -> bool {
        self.table.ends_with(REJECTED)
    }

    pub fn rejected(&self) -> Self {
        Self { database: self.database.clone(), table: format!("{}{REJECTED}", self.table) }
    }
}

impl fmt::Display for TableRef {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.database != DEFAULT_DATABASE {
            write!(out, "{}.", self.database)?;
        }
        out.write_str(&self.table)
    }
}
