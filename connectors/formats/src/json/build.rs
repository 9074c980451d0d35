//! The hot path: JSON text straight into Arrow buffers, in one pass and without a value tree.
//!
//! Anything that the shape does not hold fails the record, whose values are then taken back out.

use std::sync::Arc;

use arrow::{
    array::{ArrayRef, ListArray, MapArray, RecordBatch, StructArray},
    buffer::OffsetBuffer,
    datatypes::{DataType, FieldRef, Fields},
    error::ArrowError,
};
use freshet_api::{
    Error, Result,
    shape::Shape,
    types::{self, Zone, parse},
};

use super::{
    keys::{Keys, START},
    scan::{Scan, Scanner, Stop},
};
use crate::{
    driver::RowBuilder,
    leaf::{Kind, Leaf, Nulls, Scalar, Values},
};

pub struct Rows<'a> {
    shape: &'a Shape,
    root: Object,
}

impl<'a> Rows<'a> {
    pub fn new(shape: &'a Shape, capacity: usize) -> Result<Self> {
        let rules = &shape.rules;
        let column = |field: &FieldRef| Column::new(field, rules.is_fixed(field.name()), &rules.zone, capacity);
        let children = shape.columns.iter().map(column).collect::<Result<_>>()?;
        Ok(Self { shape, root: Object::new(&shape.columns, children, !rules.evolves) })
    }

    fn record(&mut self, scanner: &mut Scanner) -> Scan<()> {
        let depth = self.shape.rules.limits.depth;
        match scanner.peek() {
            Err(_) => return Ok(()),
            Ok(b'{') => self.root.push(scanner, depth)?,
            Ok(b'[') => {
                let mut more = scanner.open(b']', depth)?;
                while more {
                    if scanner.peek()? != b'{' {
                        return Err(Stop::Misfit);
                    }
                    self.root.push(scanner, depth - 1)?;
                    more = scanner.more(b']')?;
                }
            }
            Ok(_) => return Err(Stop::Misfit),
        }
        scanner.expect_end()
    }
}

impl RowBuilder for Rows<'_> {
    fn push(&mut self, record: &str, padded: &[u8]) -> Option<usize> {
        let before = self.root.rows;
        if self.record(&mut Scanner::padded(record, padded)).is_err() {
            self.root.truncate(before);
            return None;
        }
        Some(self.root.rows)
    }

    fn finish(mut self) -> Result<RecordBatch> {
        let arrays = self.root.finish_children()?;
        Ok(types::batch(&self.shape.columns, arrays, self.root.rows)?)
    }
}

struct Column {
    data: Data,
    fixed: bool,
}

enum Data {
    Leaf(Leaf),
    Object(Box<Object>),
    Items(Box<Items>),
}

impl Column {
    fn new(field: &FieldRef, fixed: bool, zone: &Zone, capacity: usize) -> Result<Self> {
        let unsupported = || Error::new(format!("JSON cannot be read into the type {}", field.data_type()));
        let items = |field: &FieldRef, keys, values| -> Result<Data> {
            let values = Column::new(values, fixed, zone, capacity)?;
            let (field, offsets, nulls) = (Arc::clone(field), vec![0], Nulls::default());
            Ok(Data::Items(Box::new(Items { field, keys, values, offsets, nulls })))
        };
        let data = match field.data_type() {
            DataType::Struct(fields) => {
                let children = fields.iter().map(|field| Column::new(field, fixed, zone, capacity));
                Data::Object(Box::new(Object::new(fields, children.collect::<Result<_>>()?, fixed)))
            }
            DataType::List(element) => items(element, None, element)?,
            DataType::Map(entry, _) => {
                let (key, value) = types::map_parts(entry).ok_or_else(unsupported)?;
                items(entry, Some(Leaf::new(key.data_type(), true, zone).ok_or_else(unsupported)?), value)?
            }
            scalar => {
                let mut leaf = Leaf::new(scalar, fixed, zone).ok_or_else(unsupported)?;
                leaf.reserve(capacity);
                Data::Leaf(leaf)
            }
        };
        Ok(Self { data, fixed })
    }

    #[inline(always)]
    fn push(&mut self, scanner: &mut Scanner, depth: usize) -> Scan<()> {
        let first = scanner.peek()?;
        match &mut self.data {
            Data::Leaf(leaf) => match (&mut leaf.values, first) {
                (Values::Text(packed), b'"') => {
                    scanner.string_into(&mut packed.bytes)?;
                    packed.close();
                    return Ok(());
                }
                (Values::BigInt(values), _) => {
                    if let Some(value) = scanner.short_integer() {
                        values.push(value);
                        return Ok(());
                    }
                }
                (Values::Double(values), b'-' | b'0'..=b'9') => {
                    values.push(match scanner.short_fraction() {
                        Some(value) => value,
                        None => double(scanner.number()?).ok_or(Stop::Misfit)?,
                    });
                    return Ok(());
                }
                (Values::Bool(values), b't' | b'f') => {
                    values.push(first == b't');
                    return if first == b't' { scanner.word(b"true") } else { scanner.word(b"false") };
                }
                _ => {}
            },
            Data::Object(object) if first == b'{' => return object.push(scanner, depth),
            Data::Items(items) if first == items.brackets()[0] => return items.push(scanner, depth),
            _ => {}
        }
        self.push_uncommon(scanner, first, depth)
    }

    fn push_uncommon(&mut self, scanner: &mut Scanner, first: u8, depth: usize) -> Scan<()> {
        if first == b'n' {
            self.push_nulls(1);
            return scanner.word(b"null");
        }
        if !matches!(first, b'{' | b'[') {
            let Data::Leaf(leaf) = &mut self.data else { return Err(Stop::Misfit) };
            return scanner.scalar(|scalar| leaf.push(scalar))?.ok_or(Stop::Misfit);
        }
        let start = scanner.at;
        let substance = scanner.skip_value(depth)?;
        match &mut self.data {
            Data::Leaf(leaf) if matches!(leaf.values, Values::Text(_)) => {
                leaf.push(Scalar { kind: Kind::Text, text: scanner.since(start) }).ok_or(Stop::Misfit)
            }
            _ if substance || self.fixed => Err(Stop::Misfit),
            _ => {
                self.push_nulls(1);
                Ok(())
            }
        }
    }

    fn push_nulls(&mut self, count: usize) {
        match &mut self.data {
            Data::Leaf(leaf) => leaf.push_nulls(count),
            Data::Object(object) => {
                object.nulls.mark(object.rows, count);
                object.rows += count;
            }
            Data::Items(items) => {
                items.nulls.mark(items.offsets.len() - 1, count);
                items.offsets.resize(items.offsets.len() + count, items.end());
            }
        }
    }

    fn truncate(&mut self, rows: usize) {
        match &mut self.data {
            Data::Leaf(leaf) => leaf.truncate(rows),
            Data::Object(object) => object.truncate(rows),
            Data::Items(items) => {
                items.nulls.truncate(rows);
                items.offsets.truncate(rows + 1);
                let end = items.end() as usize;
                items.keys.iter_mut().for_each(|keys| keys.truncate(end));
                items.values.truncate(end);
            }
        }
    }

    fn finish(self) -> Result<ArrayRef, ArrowError> {
        match self.data {
            Data::Leaf(leaf) => leaf.finish(),
            Data::Object(mut object) => {
                let arrays = object.finish_children()?;
                let nulls = object.nulls.finish(object.rows);
                Ok(Arc::new(StructArray::try_new_with_length(object.fields, arrays, nulls, object.rows)?))
            }
            Data::Items(items) => items.finish(),
        }
    }
}

/// Within these bounds no number can have changed, so the exact check is needed only outside them.
#[inline(always)]
fn double(text: &str) -> Option<f64> {
    let value: f64 = fast_float2::parse(text).ok()?;
    if value != 0.0 && value.abs() < parse::EXACT_IN_DOUBLE as f64 { Some(value) } else { parse::double(text) }
}

/// An `ARRAY`, or with `keys` a `MAP`.
struct Items {
    field: FieldRef,
    keys: Option<Leaf>,
    values: Column,
    offsets: Vec<i32>,
    nulls: Nulls,
}

impl Items {
    fn brackets(&self) -> [u8; 2] {
        if self.keys.is_some() { *b"{}" } else { *b"[]" }
    }

    fn end(&self) -> i32 {
        self.offsets.last().copied().unwrap_or_default()
    }

    fn push(&mut self, scanner: &mut Scanner, depth: usize) -> Scan<()> {
        let (close, mut end) = (self.brackets()[1], self.end());
        let mut names = Vec::new();
        let mut more = scanner.open(close, depth)?;
        while more {
            if let Some(keys) = &mut self.keys {
                let name = scanner.key()?;
                keys.push(Scalar { kind: Kind::Text, text: &name }).ok_or(Stop::Misfit)?;
                names.push(name);
            }
            self.values.push(scanner, depth - 1)?;
            end += 1;
            more = scanner.more(close)?;
        }
        self.offsets.push(end);
        if names.len() > 1 && has_repeats(names) { Err(Stop::Misfit) } else { Ok(()) }
    }

    fn finish(self) -> Result<ArrayRef, ArrowError> {
        let nulls = self.nulls.finish(self.offsets.len() - 1);
        let (offsets, values) = (OffsetBuffer::new(self.offsets.into()), self.values.finish()?);
        Ok(match (self.keys, self.field.data_type()) {
            (Some(keys), DataType::Struct(parts)) => {
                let entries = StructArray::try_new(parts.clone(), vec![keys.finish()?, values], None)?;
                Arc::new(MapArray::try_new(self.field, offsets, entries, nulls, false)?)
            }
            _ => Arc::new(ListArray::try_new(self.field, offsets, values, nulls)?),
        })
    }
}

fn has_repeats(mut names: Vec<std::borrow::Cow<str>>) -> bool {
    names.sort_unstable();
    names.windows(2).any(|pair| pair[0] == pair[1])
}

/// A `ROW`, or the record itself.
struct Object {
    fields: Fields,
    children: Vec<Column>,
    rows: usize,
    nulls: Nulls,
    /// Whether members without a column are passed over. Otherwise only empty ones are.
    closed: bool,
    keys: Keys,
    /// The rows that each child has. It gets its NULLs only before its next value, so that an absent member costs little.
    lengths: Vec<usize>,
}

impl Object {
    fn new(fields: &Fields, children: Vec<Column>, closed: bool) -> Self {
        Self {
            fields: fields.clone(),
            lengths: vec![0; children.len()],
            children,
            rows: 0,
            nulls: Nulls::default(),
            closed,
            keys: Keys::new(),
        }
    }

    fn push(&mut self, scanner: &mut Scanner, depth: usize) -> Scan<()> {
        let mut previous = START;
        let mut more = scanner.open(b'}', depth)?;
        while more {
            let predicted = self.keys.all[previous].next;
            let key = &self.keys.all[predicted];
            let column = if key.leads(scanner.rest()) || (scanner.peek().is_ok() && key.leads(scanner.rest())) {
                scanner.at += key.token.len();
                previous = predicted;
                key.column
            } else {
                let found = self.keys.look_up(scanner, &self.fields)?;
                self.keys.all[std::mem::replace(&mut previous, found)].next = found;
                self.keys.all[found].column
            };
            match column {
                Some(column) => {
                    let length = std::mem::replace(&mut self.lengths[column], self.rows + 1);
                    if length != self.rows {
                        // One that is ahead has come twice.
                        self.children[column].push_nulls(self.rows.checked_sub(length).ok_or(Stop::Misfit)?);
                    }
                    self.children[column].push(scanner, depth - 1)?;
                }
                None if scanner.skip_value(depth - 1)? && !self.closed => return Err(Stop::Misfit),
                None => {}
            }
            more = scanner.more(b'}')?;
        }
        self.rows += 1;
        Ok(())
    }

    fn truncate(&mut self, rows: usize) {
        self.rows = self.rows.min(rows);
        self.nulls.truncate(rows);
        for (child, length) in self.children.iter_mut().zip(&mut self.lengths) {
            if *length > self.rows {
                *length = self.rows;
                child.truncate(self.rows);
            }
        }
    }

    fn finish_children(&mut self) -> Result<Vec<ArrayRef>, ArrowError> {
        let finish = |(mut child, length): (Column, &usize)| {
            child.push_nulls(self.rows - length);
            child.finish()
        };
        self.children.drain(..).zip(&self.lengths).map(finish).collect()
    }
}
