//! Rows of one table, from cell by cell to Arrow.

use std::sync::Arc;

use arrow::{
    array::{
        ArrayRef, AsArray, BinaryBuilder, BooleanBuilder, Decimal128Array, Float32Builder, Float64Builder, Int64Array,
        ListArray, NullBufferBuilder, RecordBatch, StringArray, StringBuilder,
    },
    buffer::OffsetBuffer,
    compute::{CastOptions, cast_with_options},
    datatypes::{DataType, Fields},
};
use freshet_api::{
    Error, Result,
    change::ChangeKind,
    source::{CHUNK_BYTES, CHUNK_RECORDS},
    types::{self, Zone, convert},
};

/// The columns of some rows. A log makes a new one whenever they may have changed.
pub struct Layout {
    pub columns: Fields,
    /// What a dialect compares with what it knows of the table, in its own terms.
    pub marks: Vec<String>,
    /// Whether old values are just the key.
    pub has_sparse_images: bool,
}

pub enum Cell<'a> {
    Null,
    Flag(bool),
    /// Also days, or microseconds, since 1970.
    Integer(i64),
    /// Unscaled.
    Decimal(i128),
    Float(f32),
    Double(f64),
    Text(&'a str),
    Bytes(&'a [u8]),
    List(&'a [Cell<'a>]),
    /// A value that the column's type cannot hold, which makes the column a `STRING`.
    Misfit(&'a str),
}

enum Values {
    Flags(BooleanBuilder),
    Integers(Vec<i64>, NullBufferBuilder),
    Decimals(Vec<i128>, NullBufferBuilder),
    Floats(Float32Builder),
    Doubles(Float64Builder),
    Texts(StringBuilder),
    Bytes(BinaryBuilder),
    Lists(Box<Values>, Vec<usize>, NullBufferBuilder),
}

impl Values {
    /// A reader may have hundreds of tables at once, so each starts without room.
    fn new(data_type: &DataType) -> Self {
        let nulls = NullBufferBuilder::new(0);
        match data_type {
            DataType::Boolean => Self::Flags(BooleanBuilder::with_capacity(0)),
            DataType::Decimal128(..) => Self::Decimals(Vec::new(), nulls),
            DataType::Float32 => Self::Floats(Float32Builder::with_capacity(0)),
            DataType::Float64 => Self::Doubles(Float64Builder::with_capacity(0)),
            DataType::Utf8 => Self::Texts(StringBuilder::with_capacity(0, 0)),
            DataType::Binary => Self::Bytes(BinaryBuilder::with_capacity(0, 0)),
            DataType::List(element) => Self::Lists(Box::new(Self::new(element.data_type())), Vec::new(), nulls),
            _ => Self::Integers(Vec::new(), nulls),
        }
    }

    /// For a little more than `earlier` has.
    fn make_room(&mut self, earlier: &ArrayRef) {
        let room = |count: usize| count + count / 16;
        match (self, earlier.as_string_opt::<i32>()) {
            (Self::Integers(values, _), _) => values.reserve(room(earlier.len())),
            (Self::Decimals(values, _), _) => values.reserve(room(earlier.len())),
            (Self::Texts(values), Some(texts)) => {
                *values = StringBuilder::with_capacity(room(earlier.len()), room(texts.values().len()));
            }
            _ => {}
        }
    }

    /// Returns its size, or `None` for a cell of another type, which is stored as NULL.
    #[inline(always)]
    fn push(&mut self, cell: &Cell) -> Option<usize> {
        match (&mut *self, cell) {
            (Self::Flags(values), Cell::Flag(value)) => values.append_value(*value),
            (Self::Floats(values), Cell::Float(value)) => values.append_value(*value),
            (Self::Doubles(values), Cell::Double(value)) => values.append_value(*value),
            (Self::Integers(values, nulls), Cell::Integer(value)) => {
                values.push(*value);
                nulls.append_non_null();
            }
            (Self::Decimals(values, nulls), Cell::Decimal(value)) => {
                values.push(*value);
                nulls.append_non_null();
            }
            (Self::Texts(values), Cell::Text(value)) => {
                values.append_value(value);
                return Some(value.len() + 4);
            }
            (Self::Bytes(values), Cell::Bytes(value)) => {
                values.append_value(value);
                return Some(value.len() + 4);
            }
            (Self::Lists(values, lengths, nulls), Cell::List(items)) => {
                lengths.push(items.len());
                nulls.append_non_null();
                return values.push_items(items);
            }
            _ => {
                self.push_null();
                return matches!(cell, Cell::Null | Cell::Misfit(_)).then_some(4);
            }
        }
        Some(8)
    }

    fn push_items(&mut self, items: &[Cell]) -> Option<usize> {
        items.iter().map(|item| self.push(item)).collect::<Vec<_>>().into_iter().sum()
    }

    fn push_null(&mut self) {
        match self {
            Self::Flags(values) => values.append_null(),
            Self::Floats(values) => values.append_null(),
            Self::Doubles(values) => values.append_null(),
            Self::Texts(values) => values.append_null(),
            Self::Bytes(values) => values.append_null(),
            Self::Integers(values, nulls) => {
                values.push(0);
                nulls.append_null();
            }
            Self::Decimals(values, nulls) => {
                values.push(0);
                nulls.append_null();
            }
            Self::Lists(_, lengths, nulls) => {
                lengths.push(0);
                nulls.append_null();
            }
        }
    }

    fn finish(self, data_type: &DataType) -> Result<ArrayRef> {
        Ok(match (self, data_type) {
            (Self::Flags(mut values), _) => Arc::new(values.finish()),
            (Self::Floats(mut values), _) => Arc::new(values.finish()),
            (Self::Doubles(mut values), _) => Arc::new(values.finish()),
            (Self::Texts(mut values), _) => Arc::new(values.finish()),
            (Self::Bytes(mut values), _) => Arc::new(values.finish()),
            (Self::Decimals(values, mut nulls), _) => {
                Arc::new(Decimal128Array::new(values.into(), nulls.finish()).with_data_type(data_type.clone()))
            }
            (Self::Integers(values, mut nulls), _) => {
                let exactly = CastOptions { safe: false, ..CastOptions::default() };
                cast_with_options(&Int64Array::new(values.into(), nulls.finish()), data_type, &exactly)?
            }
            (Self::Lists(values, lengths, mut nulls), DataType::List(element)) => {
                let (offsets, values) = (OffsetBuffer::from_lengths(lengths), values.finish(element.data_type())?);
                Arc::new(ListArray::try_new(Arc::clone(element), offsets, values, nulls.finish())?)
            }
            (Self::Lists(..), _) => return Err(Error::internal("a list of another type")),
        })
    }
}

/// Rows, each of which is one record but for an update, which is two.
pub struct Rows {
    pub layout: Arc<Layout>,
    pub values: RecordBatch,
    pub kinds: Vec<ChangeKind>,
    /// When each was committed, in microseconds. Zero in a snapshot.
    pub times: Vec<i64>,
    /// A row and a column each, with rows rising.
    pub unchanged: Vec<(u32, usize)>,
    /// The rows that cannot be stored, rising.
    pub faults: Vec<(u32, String)>,
    pub size: usize,
}

pub struct RowsBuilder {
    pub(crate) layout: Arc<Layout>,
    columns: Vec<Values>,
    kinds: Vec<ChangeKind>,
    times: Vec<i64>,
    unchanged: Vec<(u32, usize)>,
    faults: Vec<(u32, String)>,
    /// A column, a row and its text.
    misfits: Vec<(usize, usize, String)>,
    size: usize,
}

impl RowsBuilder {
    pub fn new(layout: &Arc<Layout>) -> Self {
        let columns = layout.columns.iter().map(|column| Values::new(column.data_type())).collect();
        let (kinds, times, unchanged, faults, misfits) = Default::default();
        Self { layout: Arc::clone(layout), columns, kinds, times, unchanged, faults, misfits, size: 0 }
    }

    /// Each column takes one cell in each row.
    #[inline(always)]
    pub fn push(&mut self, column: usize, cell: &Cell) {
        if let Cell::Misfit(text) = cell {
            self.misfits.push((column, self.kinds.len(), (*text).into()));
        }
        match self.columns[column].push(cell) {
            Some(size) => self.size += size,
            None => self.note_fault(column, "the value is of another type than the column"),
        }
    }

    /// In place of a cell that cannot be decoded.
    pub fn push_fault(&mut self, column: usize, why: &str) {
        self.columns[column].push_null();
        self.note_fault(column, why);
    }

    fn note_fault(&mut self, column: usize, why: &str) {
        self.faults.push((self.kinds.len() as u32, format!("`{}`: {why}", self.layout.columns[column].name())));
    }

    /// In place of a cell that an update leaves out.
    pub fn push_unchanged(&mut self, column: usize) {
        self.columns[column].push_null();
        self.unchanged.push((self.kinds.len() as u32, column));
    }

    #[inline]
    pub fn end_row(&mut self, kind: ChangeKind, committed_at_micros: i64) {
        self.kinds.push(kind);
        self.times.push(committed_at_micros);
    }

    pub(crate) fn extent(&self) -> (usize, usize) {
        (self.kinds.len(), self.size)
    }

    pub fn is_full(&self) -> bool {
        self.kinds.len() >= CHUNK_RECORDS || self.size >= CHUNK_BYTES
    }

    /// Hands over the rows that it has, if any. It fails once no one takes them.
    pub async fn send(&mut self, out: &tokio::sync::mpsc::Sender<Rows>) -> Result<()> {
        if self.kinds.is_empty() {
            return Ok(());
        }
        let (expects_more, rows) = (self.is_full(), self.finish()?);
        if expects_more {
            self.columns.iter_mut().zip(rows.values.columns()).for_each(|(next, earlier)| next.make_room(earlier));
        }
        out.send(rows).await.map_err(|_| Error::transient("the snapshot was given up"))
    }

    /// Leaves it empty.
    pub fn finish(&mut self) -> Result<Rows> {
        let fresh = Self::new(&self.layout);
        let Self { layout, columns, kinds, times, unchanged, faults, misfits, size } = std::mem::replace(self, fresh);
        let (mut fields, mut arrays) = (Vec::new(), Vec::new());
        for (index, (values, field)) in columns.into_iter().zip(&layout.columns).enumerate() {
            // A row that was given up halfway has left cells behind.
            let mut values = values.finish(field.data_type())?.slice(0, kinds.len());
            let mut own = misfits.iter().filter(|(column, row, _)| *column == index && *row < kinds.len()).peekable();
            if own.peek().is_some() {
                let texts = convert::array(&values, &DataType::Utf8, &Zone::utc()?).map_err(Error::internal)?;
                let mut texts: Vec<_> = texts.as_string::<i32>().iter().collect();
                own.for_each(|(_, row, text)| texts[*row] = Some(text));
                values = Arc::new(StringArray::from(texts));
            }
            fields.push(types::nullable(field.name(), values.data_type().clone()));
            arrays.push(values);
        }
        let values = types::batch(&fields.into(), arrays, kinds.len())?;
        Ok(Rows { layout, values, kinds, times, unchanged, faults, size })
    }
}

impl Rows {
    pub(crate) fn len(&self) -> usize {
        self.kinds.len()
    }

    /// The values of a row's key as text, with bytes in hex.
    pub(crate) fn key_of(&self, row: usize, key: &[String]) -> Result<Vec<String>> {
        let value = |name: &String| {
            let (index, _) = types::find(self.values.schema_ref().fields(), name)
                .ok_or_else(|| Error::new(format!("the source's rows lack its key column `{name}`")))?;
            let value = self.values.column(index).slice(row, 1);
            match value.as_binary_opt::<i32>() {
                Some(bytes) => Ok(crate::hex(bytes.value(0))),
                None => Ok(types::render::Renderer::new(&value)?.text(0)?.unwrap_or_default()),
            }
        };
        key.iter().map(value).collect()
    }

    /// Those with these numbers, which rise, each with the kind that it is to have.
    pub(crate) fn select(&self, taken: &[(u32, ChangeKind)]) -> Result<Self> {
        let numbers = arrow::array::UInt32Array::from_iter_values(taken.iter().map(|(row, _)| *row));
        let renumbered = |row: &u32| Some(taken.binary_search_by_key(row, |(row, _)| *row).ok()? as u32);
        Ok(Self {
            layout: Arc::clone(&self.layout),
            values: arrow::compute::take_record_batch(&self.values, &numbers)?,
            kinds: taken.iter().map(|(_, kind)| *kind).collect(),
            times: taken.iter().map(|(row, _)| self.times[*row as usize]).collect(),
            unchanged: self.unchanged.iter().filter_map(|(row, column)| Some((renumbered(row)?, *column))).collect(),
            faults: self.faults.iter().filter_map(|(row, why)| Some((renumbered(row)?, why.clone()))).collect(),
            size: self.size * taken.len() / self.len().max(1),
        })
    }
}
