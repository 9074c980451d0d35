//! `raw`: each record is one value of one column.

use std::sync::Arc;

use arrow::{
    array::{ArrayRef, BinaryArray, RecordBatch, StringArray},
    datatypes::DataType,
};
use freshet_api::{Result, shape::Shape, source::Decoded, types};

use crate::Records;

pub const DEFAULT_COLUMN: &str = "value";

pub fn decode(column: &str, shape: &Arc<Shape>, all: &Records, records: &[u32]) -> Result<Decoded> {
    let as_bytes = types::find(&shape.columns, column).is_some_and(|(_, field)| *field.data_type() == DataType::Binary);
    let (mut values, mut kept, mut rejected) = (Vec::new(), Vec::new(), Vec::new());
    for record in records {
        match all.bytes(*record) {
            Ok(bytes) if as_bytes || simdutf8::basic::from_utf8(bytes).is_ok() => {
                values.push(bytes);
                kept.push(*record);
            }
            Ok(_) => rejected.push((*record, format!("the record is not UTF-8; declare `{column}` as BYTES").into())),
            Err(flaw) => rejected.push((*record, flaw.into())),
        }
    }
    let bytes = BinaryArray::from_vec(values);
    let values: ArrayRef = if as_bytes { Arc::new(bytes) } else { Arc::new(StringArray::try_from_binary(bytes)?) };
    let rows = RecordBatch::try_from_iter_with_nullable([(column, values, true)])?;
    let mut decoded =
        if kept.is_empty() { shape.admit(&rows.project(&[])?, &kept)? } else { shape.admit(&rows, &kept)? };
    decoded.rejected.extend(rejected);
    decoded.rejected.sort_by_key(|(record, _)| *record);
    Ok(decoded)
}
