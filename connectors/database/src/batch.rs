//! A stretch of the log, sorted by table.

use std::{collections::HashMap, sync::Arc};

use freshet_api::{
    Error, Result,
    source::{CHUNK_BYTES, CHUNK_RECORDS, TableFilter, TableName},
};

use crate::{Dialect, Layout, Rows, RowsBuilder};

/// The tables that something happens to.
#[derive(Clone, PartialEq)]
pub enum Subject {
    Table(TableName),
    Database(String),
    /// Those whose name is one of these words, in any case.
    Named(Vec<String>),
    All,
}

impl Subject {
    pub(crate) fn includes(&self, table: &TableName) -> bool {
        match self {
            Self::Table(own) => own == table,
            Self::Database(database) => *database == table.database,
            Self::Named(words) => freshet_api::types::has_name(words, &table.table),
            Self::All => true,
        }
    }
}

pub enum Happening<Alteration> {
    Rows(Arc<Rows>),
    Altered(Alteration),
    Truncated,
    Dropped,
    /// Its rows have changed in a way that the log does not show. This says how.
    Replaced(String),
    /// The pipelines that follow it must stop here.
    Undecodable(Error),
}

pub(crate) struct Part<D: Dialect> {
    pub subject: Subject,
    pub happening: Happening<D::Alteration>,
    /// The place in the batch of each row, or of the one happening.
    pub places: Vec<u32>,
}

/// Each end of a transaction: how many places come before it, and the position there.
pub(crate) type Cuts<Position> = Vec<(u32, Position)>;

pub(crate) struct Batch<D: Dialect> {
    pub parts: Vec<Part<D>>,
    pub cuts: Cuts<D::Position>,
    pub length: u32,
    pub size: usize,
}

struct Open {
    rows: RowsBuilder,
    places: Vec<u32>,
}

/// Takes what a log decodes.
pub struct Collector<D: Dialect> {
    filters: Vec<TableFilter>,
    /// The indexes of the filters that want each table that has come.
    takers: HashMap<TableName, Vec<usize>>,
    open: HashMap<TableName, Open>,
    batch: Batch<D>,
    /// Where the last whole transaction ended.
    pub(crate) position: D::Position,
    is_inside: bool,
    /// Whether a table was changed as a whole. All before that is then sent on at once.
    is_due: bool,
}

impl<D: Dialect> Batch<D> {
    fn empty() -> Self {
        Self { parts: Vec::new(), cuts: Vec::new(), length: 0, size: 0 }
    }
}

impl<D: Dialect> Collector<D> {
    pub(crate) fn new(position: D::Position) -> Self {
        let (filters, takers, open) = Default::default();
        Self { filters, takers, open, batch: Batch::empty(), position, is_inside: false, is_due: false }
    }

    pub(crate) fn set_filters(&mut self, filters: Vec<TableFilter>) {
        (self.filters, self.takers) = (filters, HashMap::new());
    }

    pub(crate) fn takers(&mut self, table: &TableName) -> &[usize] {
        if !self.takers.contains_key(table) {
            let takers = (0..self.filters.len()).filter(|index| self.filters[*index](table)).collect();
            self.takers.insert(table.clone(), takers);
        }
        &self.takers[table]
    }

    pub fn wants(&mut self, table: &TableName) -> bool {
        self.open.contains_key(table) || !self.takers(table).is_empty()
    }

    /// Has `decode` add whole rows to a table. If it fails, the table's pipelines stop after the rows before.
    pub fn rows(
        &mut self,
        table: &TableName,
        layout: &Arc<Layout>,
        decode: impl FnOnce(&mut RowsBuilder) -> Result<()>,
    ) -> Result<()> {
        self.is_inside = true;
        if self.open.get(table).is_none_or(|open| !Arc::ptr_eq(&open.rows.layout, layout)) {
            if self.open.contains_key(table) {
                self.close_all()?;
            }
            self.open.insert(table.clone(), Open { rows: RowsBuilder::new(layout), places: Vec::new() });
        }
        let Some(open) = self.open.get_mut(table) else { return Ok(()) };
        let before = open.rows.extent();
        let decoded = decode(&mut open.rows);
        let (count, size) = open.rows.extent();
        let end = self.batch.length + (count - before.0) as u32;
        open.places.extend(self.batch.length..end);
        (self.batch.length, self.batch.size) = (end, self.batch.size + size - before.1);
        match decoded {
            Ok(()) => Ok(()),
            Err(error) => self.add(Subject::Table(table.clone()), Happening::Undecodable(error)),
        }
    }

    pub fn add(&mut self, subject: Subject, happening: Happening<D::Alteration>) -> Result<()> {
        self.close_all()?;
        self.batch.parts.push(Part { subject, happening, places: vec![self.batch.length] });
        (self.batch.length, self.is_inside, self.is_due) = (self.batch.length + 1, true, true);
        Ok(())
    }

    /// Says that all up to `position` has been given, and nothing beyond it.
    pub fn reach(&mut self, position: D::Position) {
        self.batch.cuts.push((self.batch.length, position.clone()));
        (self.position, self.is_inside) = (position, false);
    }

    /// Says that a transaction has begun, so that no pipeline joins in the middle of it.
    pub fn begin(&mut self) {
        self.is_inside = true;
    }

    fn close_all(&mut self) -> Result<()> {
        let start = self.batch.parts.len();
        for (table, Open { mut rows, places }) in self.open.drain().filter(|(_, open)| !open.places.is_empty()) {
            let happening = Happening::Rows(Arc::new(rows.finish()?));
            self.batch.parts.push(Part { subject: Subject::Table(table), happening, places });
        }
        self.batch.parts[start..].sort_by_key(|part| part.places[0]);
        Ok(())
    }

    pub(crate) fn is_inside_transaction(&self) -> bool {
        self.is_inside
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.batch.length == 0 && self.batch.cuts.is_empty()
    }

    /// A batch grows with the number of its tables, so that each gets more than a few rows. It ends within a
    /// transaction only if that is large.
    pub(crate) fn is_full(&self) -> bool {
        let room = self.open.len().clamp(2, 16) * if self.is_inside { 2 } else { 1 };
        let count = self.batch.cuts.len().max(self.batch.length as usize);
        (self.is_due && !self.is_inside) || count >= room * CHUNK_RECORDS || self.batch.size >= room * CHUNK_BYTES
    }

    pub(crate) fn take(&mut self) -> Result<Batch<D>> {
        self.close_all()?;
        self.is_due = false;
        Ok(std::mem::replace(&mut self.batch, Batch::empty()))
    }
}
