//! Names, definitions and history.

pub mod connectors;
pub mod history;
pub mod lakes;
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

/// A database of the built-in catalog, or of a lake.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DatabaseRef {
    /// `None` is the built-in one.
    pub catalog: Option<String>,
    pub name: String,
}

impl DatabaseRef {
    pub fn new(catalog: &str, name: &str) -> Self {
        Self { catalog: (catalog != WAREHOUSE).then(|| catalog.into()), name: name.into() }
    }

    pub fn catalog(&self) -> &str {
        self.catalog.as_deref().unwrap_or(WAREHOUSE)
    }

    /// As the catalog's file has it. No database's name holds a slash.
    pub fn stored(&self) -> String {
        self.catalog.iter().map(|catalog| format!("{catalog}/")).chain([self.name.clone()]).collect()
    }

    pub fn from_stored(text: &str) -> Self {
        let (catalog, name) = text.rsplit_once('/').unwrap_or((WAREHOUSE, text));
        Self::new(catalog, name)
    }

    pub fn table(&self, table: impl Into<String>) -> TableRef {
        TableRef { catalog: self.catalog.clone(), database: self.name.clone(), table: table.into() }
    }
}

impl fmt::Display for DatabaseRef {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.catalog.iter().try_for_each(|catalog| write!(out, "{catalog}."))?;
        out.write_str(&self.name)
    }
}

/// A table of the built-in catalog, or of a lake.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct TableRef {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub catalog: Option<String>,
    pub database: String,
    pub table: String,
}

impl TableRef {
    pub fn from_stored(database: String, table: String) -> Self {
        DatabaseRef::from_stored(&database).table(table)
    }

    pub fn parent(&self) -> DatabaseRef {
        DatabaseRef { catalog: self.catalog.clone(), name: self.database.clone() }
    }

    /// Equal for names that differ only in case.
    pub fn key(&self) -> String {
        format!("{}/{}", self.parent().stored(), self.table).to_lowercase()
    }

    pub fn holds_rejected_rows(&self) -> bool {
        self.table.ends_with(REJECTED)
    }

    /// It is always in the built-in catalog, since not every lake takes a Delta table.
    pub fn rejected(&self) -> Self {
        match &self.catalog {
            None => self.parent().table(format!("{}{REJECTED}", self.table)),
            Some(_) => DatabaseRef::new(WAREHOUSE, DEFAULT_DATABASE)
                .table(format!("{self}{REJECTED}").replace(['/', '\\', '#'], "_")),
        }
    }

    /// The table whose rejected rows this name would stand for.
    pub fn rejected_from(&self) -> Option<Self> {
        self.table.strip_suffix(REJECTED).map(|table| self.parent().table(table))
    }
}

impl fmt::Display for TableRef {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.catalog.is_some() || self.database != DEFAULT_DATABASE {
            write!(out, "{}.", self.parent())?;
        }
        out.write_str(&self.table)
    }
}
