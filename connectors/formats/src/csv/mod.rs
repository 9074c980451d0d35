//! CSV: rows of cells into columns, typed only where that changes no text.

pub mod dialect;
mod layout;

use std::borrow::Cow;

use arrow::array::{RecordBatch, new_null_array};
use freshet_api::{
    Result,
    shape::Shape,
    source::Fault,
    types::{self, widen::retyped},
};

use self::dialect::{Cell, RowEnd, is_empty_row};
pub use self::{dialect::Dialect, layout::Layout};
use crate::{
    driver::{RowBuilder, TextFormat},
    leaf::{Kind, Leaf, Scalar},
};

fn unnamed_column(index: usize) -> String {
    format!("column_{}", index + 1)
}

/// Whether `text` is a number that prints back as it is written. `007`, `+1`, `1e5` and `1.10` are not.
fn is_plain_number(text: &str) -> bool {
    let unsigned = text.strip_prefix('-').unwrap_or(text);
    let is_digits = |part: &str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit());
    let (whole, fraction) = unsigned.split_once('.').map_or((unsigned, None), |(whole, rest)| (whole, Some(rest)));
    if !is_digits(whole) || (whole.len() > 1 && whole.starts_with('0')) {
        return false;
    }
    match fraction {
        None => text != "-0",
        Some(fraction) if !is_digits(fraction) || (fraction.len() > 1 && fraction.ends_with('0')) => false,
        Some(_) => unsigned.len() <= 16 || text.parse::<f64>().is_ok_and(|value| value.to_string() == text),
    }
}

fn scalar(text: &str) -> Scalar<'_> {
    let kind = match text {
        "true" | "false" => Kind::Bool,
        _ if is_plain_number(text) => Kind::Number,
        _ => Kind::Text,
    };
    Scalar { kind, text }
}

pub struct Csv {
    dialect: Dialect,
    delimiter: u8,
    /// The names of the cells. Without any, rows may have any width.
    names: Vec<String>,
    has_header: bool,
}

impl Csv {
    pub fn new(dialect: Dialect, layout: &Layout, declared: &[String]) -> Self {
        let names = layout.header.clone().unwrap_or_else(|| declared.to_vec());
        Self { dialect, delimiter: layout.delimiter, names, has_header: layout.header.is_some() }
    }

    fn name(&self, index: usize) -> Cow<'_, str> {
        self.names.get(index).map_or_else(|| unnamed_column(index).into(), Cow::from)
    }

    /// Splits a record, and returns `false` if it holds no row.
    fn split(&self, record: &str, cells: &mut Vec<Cell>) -> Result<bool, String> {
        let bytes = record.as_bytes();
        if layout::is_comment(&self.dialect, bytes) {
            return Ok(false);
        }
        match self.dialect.split(self.delimiter, bytes, cells) {
            RowEnd::UnclosedQuote => return Err("a quote is never closed".into()),
            RowEnd::TextAfterQuote => {
                return Err("text follows a closing quote; double the quotes inside a cell".into());
            }
            RowEnd::Line(end) if !bytes[end..].trim_ascii().is_empty() => return Err("it holds several rows".into()),
            _ if is_empty_row(bytes, cells) => return Ok(false),
            _ => {}
        }
        let expected = self.names.len();
        if expected > 0 && cells.get(expected..).is_none_or(|extra| !is_empty_row(bytes, extra)) {
            let given_by = if self.has_header { "the header" } else { "the source" };
            return Err(format!("the row has {} cells, and {given_by} has {expected} columns", cells.len()));
        }
        if expected > 0 {
            cells.truncate(expected);
        }
        let is_name = |(cell, name): (&Cell, &String)| record[cell.range.clone()] == *name;
        if self.has_header && expected > 1 && cells.iter().zip(&self.names).all(is_name) {
            return Err("the row repeats the header".into());
        }
        Ok(true)
    }

    /// A cell's text, or `None` for NULL. `""` is an empty string only in a column of strings.
    fn value<'a>(&self, record: &'a str, cell: &Cell, holds_text: bool) -> Option<Cow<'a, str>> {
        let written = &record[cell.range.clone()];
        let is_literal = !cell.quoted && self.dialect.null.as_deref() == Some(written);
        let is_null = is_literal || (written.is_empty() && !(cell.quoted && holds_text));
        (!is_null).then(|| self.dialect.unescape(cell, written))
    }
}

impl TextFormat for Csv {
    type Builder<'a> = Rows<'a>;

    fn builder<'a>(&'a self, shape: &'a Shape, _capacity: usize) -> Result<Rows<'a>> {
        let rules = &shape.rules;
        let leaves = shape.columns.iter().map(|c| Leaf::new(c.data_type(), rules.is_fixed(c.name()), &rules.zone));
        Ok(Rows { csv: self, shape, leaves: leaves.collect(), targets: Vec::new(), cells: Vec::new(), rows: 0 })
    }

    fn study(&self, shape: &mut Cow<Shape>, record: &str) -> Result<(), Fault> {
        let mut cells = Vec::new();
        if !self.split(record, &mut cells)? {
            return Ok(());
        }
        let stored = shape.columns.clone();
        let mut columns = Cow::Borrowed(&stored[..]);
        for (index, cell) in cells.iter().enumerate() {
            let Some(text) = self.value(record, cell, false) else { continue };
            let (name, scalar) = (self.name(index), scalar(&text));
            let column = types::find(&stored, &name);
            if column.is_none() && !shape.rules.evolves {
                continue;
            }
            let path = vec![column.map_or(&*name, |(_, field)| field.name()).to_owned()];
            if scalar.is_wide_integer() && !shape.wide_integers.contains(&path) {
                shape.to_mut().wide_integers.insert(path.clone());
            }
            match (scalar.needs(shape, &path, column.map(|(_, field)| field.data_type()))?, column) {
                (None, _) => {}
                (Some(wider), Some((position, field))) => columns.to_mut()[position] = retyped(field, wider),
                (Some(data_type), None) => {
                    shape.rules.check_free(&name)?;
                    columns.to_mut().push(types::nullable(name, data_type));
                }
            }
        }
        if let Cow::Owned(columns) = columns {
            let columns = columns.into();
            shape.check_width(&columns, if self.has_header { 0 } else { cells.len() })?;
            shape.to_mut().columns = columns;
        }
        Ok(())
    }

    fn order_new_columns(&self, shape: &mut Shape, first_new: usize) {
        let mut columns = shape.columns.to_vec();
        columns[first_new..].sort_by_cached_key(|column| self.names.iter().position(|name| name == column.name()));
        shape.columns = columns.into();
    }
}

pub struct Rows<'a> {
    csv: &'a Csv,
    shape: &'a Shape,
    /// `None` for a nested column, which no cell fits.
    leaves: Vec<Option<Leaf>>,
    /// The column that each cell goes to.
    targets: Vec<Option<usize>>,
    cells: Vec<Cell>,
    rows: usize,
}

impl Rows<'_> {
    fn push_cells(&mut self, record: &str) -> Option<()> {
        for index in self.targets.len()..self.cells.len() {
            self.targets.push(types::find(&self.shape.columns, &self.csv.name(index)).map(|(column, _)| column));
        }
        for (cell, target) in self.cells.iter().zip(&self.targets) {
            let holds_text = target.is_some_and(|column| self.shape.columns[column].data_type().is_string());
            match (self.csv.value(record, cell, holds_text), target) {
                (Some(text), Some(column)) => self.leaves[*column].as_mut()?.push(scalar(&text))?,
                (Some(_), None) if self.shape.rules.evolves => return None,
                _ => {}
            }
        }
        self.rows += 1;
        self.leaves.iter_mut().flatten().filter(|leaf| leaf.len() < self.rows).for_each(Leaf::push_null);
        Some(())
    }
}

impl RowBuilder for Rows<'_> {
    fn push(&mut self, record: &str, _: &[u8]) -> Option<usize> {
        if self.csv.split(record, &mut self.cells).ok()? && self.push_cells(record).is_none() {
            self.leaves.iter_mut().flatten().for_each(|leaf| leaf.truncate(self.rows));
            return None;
        }
        Some(self.rows)
    }

    fn finish(self) -> Result<RecordBatch> {
        let arrays =
            self.leaves.into_iter().zip(&self.shape.columns).map(|(leaf, column)| {
                leaf.map_or_else(|| Ok(new_null_array(column.data_type(), self.rows)), Leaf::finish)
            });
        Ok(types::batch(&self.shape.columns, arrays.collect::<Result<_, _>>()?, self.rows)?)
    }
}
