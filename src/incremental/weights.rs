//! Changes that are held in memory.

use std::sync::Arc;

use arrow::{
    array::{ArrayRef, AsArray, BooleanArray, Int64Array, RecordBatch},
    compute::{cast, concat_batches, filter_record_batch},
    datatypes::{Fields, Int64Type},
    row::{RowConverter, Rows, SortField},
};
use datafusion::common::HashMap;
use freshet_api::{Result, types};

use super::plans::with_weight;

/// `rows` under the names and types of `columns`, by position.
pub fn recast(rows: &RecordBatch, columns: &Fields) -> Result<RecordBatch> {
    let arrays = rows.columns().iter().zip(columns).map(|(values, column)| cast(values, column.data_type()));
    Ok(types::batch(columns, arrays.collect::<Result<_, _>>()?, rows.num_rows())?)
}

pub fn concat(columns: &Fields, batches: &[RecordBatch]) -> Result<RecordBatch> {
    let batches = batches.iter().map(|rows| recast(rows, columns)).collect::<Result<Vec<_>>>()?;
    Ok(concat_batches(&types::schema(columns), &batches)?)
}

pub fn weigh(rows: &RecordBatch, weight: i64) -> Result<RecordBatch> {
    let weights: ArrayRef = Arc::new(Int64Array::from_value(weight, rows.num_rows()));
    let arrays = rows.columns().iter().cloned().chain([weights]).collect();
    Ok(types::batch(&with_weight(rows.schema_ref().fields()), arrays, rows.num_rows())?)
}

pub fn weights(change: &RecordBatch) -> &[i64] {
    change.column(change.num_columns() - 1).as_primitive::<Int64Type>().values()
}

pub fn removes(change: &RecordBatch) -> bool {
    weights(change).iter().any(|weight| *weight < 0)
}

pub fn without_weights(change: &RecordBatch) -> Result<RecordBatch> {
    Ok(change.project(&(0..change.num_columns() - 1).collect::<Vec<_>>())?)
}

/// The rows that a change adds, with a weight of 1, or removes, with -1.
pub fn side(change: &RecordBatch, weight: i64) -> Result<RecordBatch> {
    let is_wanted: BooleanArray = weights(change).iter().map(|own| Some(*own == weight)).collect();
    without_weights(&filter_record_batch(change, &is_wanted)?)
}

/// Each row as bytes that are equal where the values are identical.
pub fn encode(columns: &[ArrayRef]) -> Result<Rows> {
    let fields = columns.iter().map(|values| SortField::new(values.data_type().clone())).collect();
    Ok(RowConverter::new(fields)?.convert_columns(columns)?)
}

/// A change without the rows that cancel each other out.
pub fn net(change: RecordBatch) -> Result<RecordBatch> {
    let weights = weights(&change);
    if weights.iter().all(|weight| *weight > 0) || weights.iter().all(|weight| *weight < 0) {
        return Ok(change);
    }
    let columns = &change.columns()[..change.num_columns() - 1];
    let encoded = (!columns.is_empty()).then(|| encode(columns)).transpose()?;
    let key = |row: usize| encoded.as_ref().map_or(&[][..], |encoded| encoded.row(row).data());
    let mut sums = HashMap::<&[u8], i64>::with_capacity(weights.len());
    weights.iter().enumerate().for_each(|(row, weight)| *sums.entry(key(row)).or_default() += weight);
    let stays = |(row, weight): (usize, &i64)| {
        let left = sums.get_mut(key(row)).filter(|sum| sum.signum() == *weight);
        Some(left.map(|sum| *sum -= weight).is_some())
    };
    Ok(filter_record_batch(&change, &weights.iter().enumerate().map(stays).collect())?)
}

/// The change that replaces `old` by `new`.
pub fn difference(new: &RecordBatch, old: &RecordBatch) -> Result<RecordBatch> {
    net(concat(&with_weight(old.schema_ref().fields()), &[weigh(new, 1)?, weigh(old, -1)?])?)
}

/// `rows` after a change, or with `undo`, before it. The removal of a row that they lack is passed over.
pub fn apply(rows: &RecordBatch, change: &RecordBatch, undo: bool) -> Result<RecordBatch> {
    let weight = if undo { -1 } else { 1 };
    side(&net(concat(change.schema_ref().fields(), &[weigh(rows, weight)?, change.clone()])?)?, weight)
}
