//! Changes: what a source says about its rows besides their values, and what a sink is asked to do with them.

use std::sync::Arc;

use arrow::{
    array::{ArrayRef, BinaryArray, RecordBatch, StringArray},
    datatypes::{DataType, Fields},
};
use base64::{Engine, prelude::BASE64_STANDARD};

use crate::{
    source::TableName,
    types::{self, Zone, convert},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChangeKind {
    Insert,
    /// The old values of an update. The next row is its [`ChangeKind::UpdateAfter`].
    UpdateBefore,
    UpdateAfter,
    /// The new values of a row whose old ones, if it had any, are not given.
    Upsert,
    Delete,
}

impl ChangeKind {
    pub fn removes(self) -> bool {
        matches!(self, Self::UpdateBefore | Self::Delete)
    }
}

/// What decoded rows mean.
#[derive(Default)]
pub struct Changes {
    /// One for each row.
    pub kinds: Vec<ChangeKind>,
    /// For each row, an index into `headings`.
    pub heading_of: Vec<u32>,
    pub headings: Vec<Arc<Heading>>,
    /// The cells that are NULL only because the record leaves them out, which in new values means that they keep the
    /// stored ones: a row and a column, with rows rising.
    pub unchanged: Vec<(u32, String)>,
    pub notices: Vec<Notice>,
}

/// What a record says about the table that its rows belong to.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Heading {
    /// `None` stands for the chunk's own table.
    pub table: Option<TableName>,
    /// Order holds among the records of one sequence, such as a Kafka partition.
    pub sequence: i32,
    pub key: Vec<String>,
    /// If the record comes with a schema.
    pub columns: Option<Arc<[SourceColumn]>>,
    pub absence: Absence,
    /// Whether old values may be just the key, with NULLs or zeros for the rest.
    pub has_sparse_images: bool,
}

/// What it means when a schema lacks a column that the one before had.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Absence {
    /// Writers of several versions may take turns.
    #[default]
    Nothing,
    DroppedOrRenamed,
    /// The column is gone. If it was renamed, all rows come again.
    Dropped,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SourceColumn {
    pub name: String,
    pub data_type: DataType,
    /// `NOT NULL`, and without a default of any kind.
    pub is_required: bool,
    /// A constant default, as [`constant`] reads it.
    pub default: Option<String>,
}

impl SourceColumn {
    pub fn optional(name: impl Into<String>, data_type: DataType) -> Self {
        Self { name: name.into(), data_type, is_required: false, default: None }
    }
}

/// A value from its text, as an array of one. Bytes are Base64.
pub fn constant(text: &str, data_type: &DataType, zone: &Zone) -> Result<ArrayRef, String> {
    match (data_type, text) {
        (DataType::Binary, _) => {
            let bytes = BASE64_STANDARD.decode(text).map_err(|_| convert::misfit(text, data_type))?;
            Ok(Arc::new(BinaryArray::from_vec(vec![&bytes])))
        }
        (DataType::Boolean, "0" | "1") => constant(if text == "1" { "true" } else { "false" }, data_type, zone),
        _ => convert::array(&(Arc::new(StringArray::from(vec![text])) as ArrayRef), data_type, zone),
    }
}

/// A record that changes a table as a whole, and gives no row.
#[derive(Clone, Debug)]
pub struct Notice {
    pub record: u32,
    /// `None` stands for the chunk's own table.
    pub table: Option<TableName>,
    pub changes: Vec<TableChange>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum TableChange {
    AddColumn(SourceColumn),
    DropColumn(String),
    RenameColumn {
        from: String,
        to: String,
    },
    Truncate,
    DropTable,
    /// The table has been given another name, or another table its name.
    RenameTable,
    /// All its rows come again, in place of those that have come, and with this key.
    Reload(Vec<String>),
    /// A statement that alters the table in a way that could not be made out.
    Unreadable(String),
}

impl TableChange {
    /// Orders changes that all speak of the table as it was, so that they can be made in turn. `None` if columns
    /// trade names.
    pub fn one_by_one(mut changes: Vec<Self>) -> Option<Vec<Self>> {
        let mut ordered: Vec<_> = changes.extract_if(.., |change| matches!(change, Self::DropColumn(_))).collect();
        let mut renames: Vec<_> =
            changes.extract_if(.., |change| matches!(change, Self::RenameColumn { .. })).collect();
        while !renames.is_empty() {
            let waits_for = |a: &Self, b: &Self| matches!((a, b), (Self::RenameColumn { to, .. }, Self::RenameColumn { from, .. }) if types::same_name(to, from));
            let free = renames.iter().position(|rename| !renames.iter().any(|other| waits_for(rename, other)))?;
            ordered.push(renames.remove(free));
        }
        ordered.extend(changes);
        Some(ordered)
    }
}

/// How a change finds the stored rows that it is about.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Matching {
    /// A row replaces all those with its key, and a removal takes them.
    Key(Vec<String>),
    /// A row is added, and a removal takes one that is equal in all but the `ignored` columns.
    Row { ignored: Vec<String> },
}

impl Matching {
    pub fn is_keyed(&self) -> bool {
        matches!(self, Self::Key(_))
    }

    /// Those of a table's columns that are compared.
    pub fn columns(&self, table: &Fields) -> Fields {
        let is_compared = |name: &str| match self {
            Self::Key(key) => types::has_name(key, name),
            Self::Row { ignored } => !types::has_name(ignored, name),
        };
        types::relaxed(&table.iter().filter(|column| is_compared(column.name())).cloned().collect())
    }
}

/// Changes for a sink.
pub struct ChangeRows {
    /// With the table's columns, all nullable.
    pub inserted: RecordBatch,
    /// With the columns that are compared.
    pub removed: RecordBatch,
    /// For each change in turn, whether it is the next row of `inserted` or else of `removed`.
    pub inserts: Vec<bool>,
    /// With rows rising.
    pub unchanged: Vec<Unchanged>,
}

/// A cell of [`ChangeRows::inserted`] that keeps the value of the row that it replaces.
pub struct Unchanged {
    pub row: u32,
    pub column: String,
    /// The row of [`ChangeRows::removed`] with its former key, which is otherwise its own.
    pub former_key: Option<u32>,
}

impl ChangeRows {
    pub fn inserting(rows: RecordBatch) -> Self {
        let removed = RecordBatch::new_empty(rows.schema());
        Self { inserts: vec![true; rows.num_rows()], inserted: rows, removed, unchanged: Vec::new() }
    }
}

/// Says which key column has a NULL, if one does.
pub fn check_key(rows: &RecordBatch, key: &[String]) -> Result<(), String> {
    let has_null = |name: &&String| {
        let column = types::find(rows.schema_ref().fields(), name);
        column.map_or(rows.num_rows(), |(index, _)| rows.column(index).logical_null_count()) > 0
    };
    key.iter().find(has_null).map_or(Ok(()), |name| Err(format!("the key column `{name}` is NULL or missing")))
}
