//! Decoding with evolution, for any text format.
//!
//! Records go straight into builders for the given shape. Only when one does not fit is it studied. If it needs a
//! wider shape, the chunk's records are studied in order, and then decoded once more into the shape that results.
//! That shape therefore depends on the order of the records alone, and not on where chunks end.

use std::{borrow::Cow, sync::Arc};

use arrow::array::RecordBatch;
use freshet_api::{
    Result,
    shape::Shape,
    source::{Decoded, Fault},
};

/// Numbered texts.
pub trait Texts {
    /// A text, and the same with any bytes that follow it in its buffer.
    fn get(&self, record: u32) -> Result<(&str, &[u8]), String>;
}

pub trait TextFormat {
    type Builder<'a>: RowBuilder
    where
        Self: 'a;

    fn builder<'a>(&'a self, shape: &'a Shape, capacity: usize) -> Result<Self::Builder<'a>>;

    /// Widens `shape` to hold `record`, or says why that cannot be. It is slow and exact.
    fn study(&self, shape: &mut Cow<Shape>, record: &str) -> Result<(), Fault>;

    /// Puts the columns that were learned together in their natural order.
    fn order_new_columns(&self, _shape: &mut Shape, _first_new: usize) {}
}

pub trait RowBuilder {
    /// Adds a record's rows and returns how many there are now, or adds nothing and returns `None`. `padded` is the
    /// record and any bytes after it.
    fn push(&mut self, record: &str, padded: &[u8]) -> Option<usize>;

    fn finish(self) -> Result<RecordBatch>;
}

pub fn decode(format: &impl TextFormat, shape: &Arc<Shape>, all: &impl Texts, records: &[u32]) -> Result<Decoded> {
    if let Some(decoded) = fill(format, shape, all, records, true)? {
        return Ok(decoded);
    }
    let mut wider = Shape::clone(shape);
    let (mut sound, mut rejected) = (Vec::new(), Vec::new());
    for record in records {
        match study(format, &wider, all, *record) {
            Ok(changed) => {
                wider = changed.unwrap_or(wider);
                sound.push(*record);
            }
            Err(fault) => rejected.push((*record, fault)),
        }
    }
    format.order_new_columns(&mut wider, shape.columns.len());
    let shape = if wider.columns == shape.columns { Arc::clone(shape) } else { Arc::new(wider) };
    let filled = fill(format, &shape, all, &sound, false)?;
    let mut decoded = filled.ok_or_else(|| freshet_api::Error::internal("a studied chunk asked for more study"))?;
    decoded.rejected.extend(rejected);
    decoded.rejected.sort_by_key(|(record, _)| *record);
    Ok(decoded)
}

fn study(format: &impl TextFormat, shape: &Shape, all: &impl Texts, record: u32) -> Result<Option<Shape>, Fault> {
    let mut studied = Cow::Borrowed(shape);
    format.study(&mut studied, all.get(record)?.0)?;
    Ok(match studied {
        Cow::Borrowed(_) => None,
        Cow::Owned(mut changed) => {
            changed.note_strings(&shape.columns);
            Some(changed)
        }
    })
}

/// Returns `None` at the first record that a wider shape would hold, if the shape `may_widen`.
fn fill(
    format: &impl TextFormat,
    shape: &Arc<Shape>,
    all: &impl Texts,
    records: &[u32],
    may_widen: bool,
) -> Result<Option<Decoded>> {
    let mut builder = format.builder(shape, records.len())?;
    let (mut origins, mut rejected) = (Vec::with_capacity(records.len()), Vec::new());
    for record in records {
        match all.get(*record).ok().and_then(|(text, padded)| builder.push(text, padded)) {
            Some(rows) => origins.resize(rows, *record),
            None => match study(format, shape, all, *record) {
                Err(fault) => rejected.push((*record, fault)),
                Ok(_) if may_widen => return Ok(None),
                Ok(_) => rejected.push((*record, "the record does not fit the table's columns".to_owned().into())),
            },
        }
    }
    Ok(Some(Decoded { shape: Arc::clone(shape), rows: builder.finish()?, records: origins, rejected, changes: None }))
}
