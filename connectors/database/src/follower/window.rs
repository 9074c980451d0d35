//! What the log says while a snapshot begins, where the server cannot tell which of it the snapshot has.
//!
//! The last change of each key in that window stands in for the snapshot's row, which makes the snapshot exact.

use std::{
    collections::{BTreeMap, HashMap},
    ops::Range,
    sync::Arc,
};

use arrow::{
    array::ArrayRef,
    compute::cast,
    row::{RowConverter, SortField},
};
use freshet_api::{Error, Result, change::ChangeKind, source::TableName, types};

use crate::{Happening, Rows};

/// With more rows than this, a new snapshot is cheaper.
const MOST_ROWS: usize = 100_000;

type Changes = Vec<(Arc<Rows>, Range<usize>)>;

/// `None` for a table that the snapshot is of no use for.
pub(super) struct Window {
    changes: BTreeMap<TableName, Option<Changes>>,
    /// Until then, the snapshot has all the rows that come.
    pub is_open: bool,
    row_count: usize,
}

impl Window {
    pub fn new(tables: impl Iterator<Item = TableName>) -> Self {
        Self { changes: tables.map(|name| (name, Some(Vec::new()))).collect(), is_open: false, row_count: 0 }
    }

    pub fn tables(&self) -> impl Iterator<Item = &TableName> {
        self.changes.keys()
    }

    pub fn note<A>(&mut self, table: &TableName, what: &Happening<A>, range: Range<usize>) {
        let Some(own) = self.changes.get_mut(table).filter(|_| self.is_open) else { return };
        self.row_count += range.len();
        match (what, own.as_mut()) {
            (Happening::Rows(rows), Some(changes)) if self.row_count <= MOST_ROWS => {
                changes.push((Arc::clone(rows), range))
            }
            _ => *own = None,
        }
    }

    /// `None` if the table cannot be copied from this snapshot.
    pub fn corrections(&mut self, table: &TableName, key: &[String]) -> Result<Option<Corrections>> {
        let changes = self.changes.remove(table).flatten().filter(|changes| changes.is_empty() || !key.is_empty());
        changes.map(|changes| Corrections::new(changes, key)).transpose()
    }
}

/// The keys that have changed within a window.
pub(super) struct Corrections {
    key: Vec<String>,
    /// With the types of the key's columns. `None` without a change.
    converter: Option<(RowConverter, Vec<ArrayRef>)>,
    touched: std::collections::HashSet<Box<[u8]>>,
    /// The rows that those keys have at its end, and which are yet to be sent, each with its key as text.
    pub rows: Vec<(Arc<Rows>, usize, Vec<String>)>,
}

fn key_columns(rows: &Rows, key: &[String]) -> Result<Vec<ArrayRef>> {
    let column =
        |name: &String| Some(Arc::clone(rows.values.column(types::find(rows.values.schema_ref().fields(), name)?.0)));
    key.iter().map(column).collect::<Option<_>>().ok_or_else(|| Error::internal("rows without their key"))
}

impl Corrections {
    fn new(changes: Changes, key: &[String]) -> Result<Self> {
        let mut this = Self { key: key.to_vec(), converter: None, touched: Default::default(), rows: Vec::new() };
        if let Some((rows, _)) = changes.first() {
            let columns = key_columns(rows, key)?;
            let fields = columns.iter().map(|values| SortField::new(values.data_type().clone()));
            this.converter = Some((RowConverter::new(fields.collect())?, columns));
        }
        let mut last = HashMap::new();
        for (rows, range) in &changes {
            let Some(keys) = this.encode(rows)? else { break };
            for row in range.clone() {
                last.insert(keys.row(row).data().into(), (!rows.kinds[row].removes()).then_some((rows, row)));
            }
        }
        for (encoded, stands) in last {
            this.touched.insert(encoded);
            if let Some((rows, row)) = stands {
                this.rows.push((Arc::clone(rows), row, rows.key_of(row, key)?));
            }
        }
        Ok(this)
    }

    fn encode(&self, rows: &Rows) -> Result<Option<arrow::row::Rows>> {
        let Some((converter, like)) = &self.converter else { return Ok(None) };
        let columns = key_columns(rows, &self.key)?;
        let columns = columns.iter().zip(like).map(|(values, like)| cast(values, like.data_type()));
        Ok(Some(converter.convert_columns(&columns.collect::<Result<Vec<_>, _>>()?)?))
    }

    /// A snapshot's rows without those that have changed.
    pub fn untouched(&self, rows: Rows) -> Result<Rows> {
        let Some(keys) = self.encode(&rows)? else { return Ok(rows) };
        let kept = (0..rows.len()).filter(|row| !self.touched.contains(keys.row(*row).data()));
        let kept: Vec<_> = kept.map(|row| (row as u32, ChangeKind::Insert)).collect();
        if kept.len() == rows.len() { Ok(rows) } else { rows.select(&kept) }
    }
}
