//! Changes that are held in memory.

use std::sync::Arc;

use arrow::{
    array::{ArrayRef, AsArray, BooleanArray, Int64Array, RecordBatch, UInt32Array},
    compute::{cast, concat_batches, filter_record_batch, take_arrays},
    datatypes::{Fields, Int64Type},
    row::{RowConverter, Rows, SortField},
};
use datafusion::common::{
    HashMap, HashSet,
    hash_utils::{RandomState, create_hashes},
};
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

pub fn size_of_rows(rows: &RecordBatch) -> Result<usize> {
    Ok(rows.columns().iter().map(|values| values.to_data().get_slice_memory_size()).sum::<Result<usize, _>>()?)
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
    let suspects = alike_on_both_sides(columns, weights);
    if suspects.is_empty() {
        return Ok(change);
    }
    let encoded = (!columns.is_empty()).then(|| encode(&take_arrays(columns, &suspects, None)?)).transpose()?;
    let key = |suspect: usize| encoded.as_ref().map_or(&[][..], |encoded| encoded.row(suspect).data());
    let rows = || suspects.values().iter().map(|row| *row as usize).enumerate();
    let mut sums = HashMap::<&[u8], i64>::with_capacity(suspects.len());
    rows().for_each(|(suspect, row)| *sums.entry(key(suspect)).or_default() += weights[row]);
    let mut stays = vec![true; weights.len()];
    for (suspect, row) in rows() {
        let left = sums.get_mut(key(suspect)).filter(|sum| sum.signum() == weights[row]);
        stays[row] = left.map(|sum| *sum -= weights[row]).is_some();
    }
    Ok(filter_record_batch(&change, &stays.into())?)
}

/// The rows whose hash is both added and removed. Few usually are, and hashing takes far less than encoding.
fn alike_on_both_sides(columns: &[ArrayRef], weights: &[i64]) -> UInt32Array {
    let mut hashes = vec![0; weights.len()];
    let flat = columns.iter().filter(|values| !values.data_type().is_nested());
    if create_hashes(flat, &RandomState::default(), &mut hashes).is_err() {
        hashes.fill(0);
    }
    let rarer = if weights.iter().sum::<i64>() > 0 { -1 } else { 1 };
    let of_side =
        |side: i64| hashes.iter().zip(weights).filter(move |(_, weight)| **weight == side).map(|(hash, _)| *hash);
    let mut of_rarer = HashSet::with_capacity(of_side(rarer).count());
    of_rarer.extend(of_side(rarer));
    let of_both: HashSet<_> = of_side(-rarer).filter(|hash| of_rarer.contains(hash)).collect();
    UInt32Array::from_iter_values((0..).zip(&hashes).filter(|(_, hash)| of_both.contains(*hash)).map(|(row, _)| row))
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

#[cfg(test)]
mod tests {
    use arrow::{array::ListArray, datatypes::Int32Type};

    use super::*;

    #[test]
    fn only_rows_that_are_equal_in_every_column_cancel_out() {
        let change = |rows: &[(Option<i64>, i32, i64)]| {
            let lists = ListArray::from_iter_primitive::<Int32Type, _, _>(rows.iter().map(|row| Some([Some(row.1)])));
            let numbers = |of: fn(&(_, _, _)) -> _| Arc::new(rows.iter().map(of).collect::<Int64Array>()) as ArrayRef;
            let columns = [("a", numbers(|row| row.0)), ("b", Arc::new(lists)), ("w", numbers(|row| Some(row.2)))];
            RecordBatch::try_from_iter_with_nullable(columns.map(|(name, values)| (name, values, true))).unwrap()
        };
        let left = [(Some(1), 1, 1), (Some(1), 2, -1), (Some(0), 3, -1), (Some(7), 7, 1)];
        let all = change(&[&left[..], &[(None, 3, 1), (Some(1), 1, 1), (None, 3, -1), (Some(1), 1, -1)]].concat());
        assert_eq!(net(all.clone()).unwrap(), change(&left));
        assert_eq!(weights(&net(all.project(&[1, 2]).unwrap()).unwrap()), [1, -1, -1, 1]);
        assert_eq!(net(all.project(&[2]).unwrap()).unwrap().num_rows(), 0);
    }
}
