//! The values of some columns that rows are looked up by. NULL matches NULL.

use std::sync::Arc;

use arrow::{
    array::{Array, ArrayRef, AsArray, BooleanArray, Int64Array, RecordBatch, UInt32Array},
    buffer::BooleanBuffer,
    compute::{cast, filter, filter_record_batch, sort, take},
    datatypes::{DataType, FieldRef, Fields, Float64Type, Int64Type},
    row::{RowConverter, SortField},
};
use datafusion::common::HashSet;
use freshet_api::{Error, Result};
use freshet_storage::read::Bounds;

/// Never without a column.
#[derive(Clone)]
pub struct Keys(Vec<(String, ArrayRef)>);

impl Keys {
    /// `None` without `names`, which stands for all rows.
    pub fn of(rows: &RecordBatch, names: &[String]) -> Result<Option<Self>> {
        let column = |name: &String| Ok((name.clone(), Arc::clone(rows.column(rows.schema_ref().index_of(name)?))));
        (!names.is_empty()).then(|| names.iter().map(column).collect::<Result<_>>().map(Self)).transpose()
    }

    /// A column for each of `rows`, which has some.
    pub fn from_rows(rows: &RecordBatch) -> Self {
        Self(rows.schema_ref().fields().iter().map(|field| field.name().clone()).zip(rows.columns().to_vec()).collect())
    }

    pub fn to_rows(&self) -> Result<RecordBatch> {
        Ok(RecordBatch::try_from_iter(self.0.iter().cloned())?)
    }

    pub fn is_empty(&self) -> bool {
        self.0.iter().all(|(_, values)| values.is_empty())
    }

    pub fn names(&self) -> Vec<String> {
        self.0.iter().map(|(name, _)| name.clone()).collect()
    }

    pub fn width(&self) -> usize {
        self.0.len()
    }

    pub fn has_nulls(&self) -> bool {
        self.0.iter().any(|(_, values)| values.logical_null_count() > 0)
    }

    pub fn without_nulls(self) -> Result<Self> {
        let present = self.0.iter().filter_map(|(_, values)| Some(values.logical_nulls()?.into_inner()));
        let Some(present) = present.reduce(|a, b| &a & &b).map(BooleanArray::from) else { return Ok(self) };
        self.0.into_iter().map(|(name, values)| Ok((name, filter(&values, &present)?))).collect::<Result<_>>().map(Self)
    }

    pub fn renamed(self, names: Vec<String>) -> Self {
        Self(names.into_iter().zip(self.0).map(|(name, (_, values))| (name, values)).collect())
    }

    /// Keeps the columns that have an `origin`, under its name and type, which can only match more rows.
    pub fn translate(self, origin: impl Fn(&str) -> Option<FieldRef>) -> Option<Self> {
        let column = |(name, values): (String, ArrayRef)| {
            let field = origin(&name)?;
            Some((field.name().clone(), cast(&values, field.data_type()).ok()?))
        };
        Some(Self(self.0.into_iter().filter_map(column).collect())).filter(|keys| keys.width() > 0)
    }

    /// Whether each of `other` is one of these, in the same columns.
    pub fn cover(&self, other: &Self) -> Result<bool> {
        if !self.0.iter().map(|(name, _)| name).eq(other.0.iter().map(|(name, _)| name)) {
            return Ok(false);
        }
        let rows = other.to_rows()?;
        Ok(self.select(&rows)?.num_rows() == rows.num_rows())
    }

    pub fn select(&self, rows: &RecordBatch) -> Result<RecordBatch> {
        Ok(filter_record_batch(rows, &Matcher::new(self, rows.schema_ref().fields())?.matches(rows)?)?)
    }
}

/// Queries take both zeros for one value, and all NaNs too.
pub fn canonical(values: &ArrayRef) -> Result<ArrayRef> {
    if !values.data_type().is_floating() {
        return Ok(Arc::clone(values));
    }
    let one = |value: f64| if value.is_nan() { f64::NAN } else { value + 0.0 };
    Ok(Arc::new(cast(values, &DataType::Float64)?.as_primitive::<Float64Type>().unary::<_, Float64Type>(one)))
}

fn integers(values: &ArrayRef) -> Result<Int64Array> {
    Ok(cast(values, &DataType::Int64)?.as_primitive::<Int64Type>().clone())
}

/// Turns away most rows by one integer column, at a bit test each.
struct Sieve {
    column: usize,
    bits: Vec<u64>,
    shift: u32,
}

impl Sieve {
    fn new(column: usize, values: &ArrayRef) -> Result<Self> {
        let size = (values.len() * 32).next_power_of_two().max(1 << 12);
        let mut sieve = Self { column, bits: vec![0; size / 64], shift: 64 - size.ilog2() };
        for value in integers(values)?.values() {
            let slot = sieve.slot(*value);
            sieve.bits[slot / 64] |= 1 << (slot % 64);
        }
        Ok(sieve)
    }

    fn slot(&self, value: i64) -> usize {
        ((value as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> self.shift) as usize
    }

    fn passed(&self, rows: &RecordBatch) -> Result<UInt32Array> {
        let values = integers(rows.column(self.column))?;
        let slots = values.values().iter().map(|value| self.slot(*value));
        let passed = (0..).zip(slots).filter(|(_, slot)| self.bits[slot / 64] >> (slot % 64) & 1 == 1);
        Ok(UInt32Array::from_iter_values(passed.map(|(row, _)| row)))
    }
}

enum KeySet {
    /// Of one column, without NULL.
    Integers(HashSet<i64>),
    Encoded(RowConverter, HashSet<Box<[u8]>>),
}

impl KeySet {
    fn new(columns: &[ArrayRef]) -> Result<Self> {
        if let [values] = columns
            && is_sievable(values)
        {
            return Ok(Self::Integers(integers(values)?.values().iter().copied().collect()));
        }
        let converter =
            RowConverter::new(columns.iter().map(|values| SortField::new(values.data_type().clone())).collect())?;
        let keys = converter.convert_columns(columns)?.iter().map(|key| key.data().into()).collect();
        Ok(Self::Encoded(converter, keys))
    }

    fn has_each(&self, columns: &[ArrayRef]) -> Result<Vec<bool>> {
        Ok(match self {
            Self::Integers(keys) => {
                integers(&columns[0])?.iter().map(|value| value.is_some_and(|value| keys.contains(&value))).collect()
            }
            Self::Encoded(converter, keys) => {
                converter.convert_columns(columns)?.iter().map(|key| keys.contains(key.data())).collect()
            }
        })
    }
}

fn is_sievable(values: &ArrayRef) -> bool {
    values.data_type().is_signed_integer() && values.null_count() == 0
}

/// Tests rows with certain columns for the keys.
pub(super) struct Matcher {
    /// Each key column's place among them, and its values.
    columns: Vec<(usize, ArrayRef)>,
    keys: KeySet,
    sieve: Option<Sieve>,
}

impl Matcher {
    pub fn new(keys: &Keys, fields: &Fields) -> Result<Self> {
        let place = |(name, values): &(String, ArrayRef)| {
            let (index, field) = fields.find(name).ok_or_else(|| Error::internal("a key without its column"))?;
            Ok((index, cast(values, field.data_type())?))
        };
        let columns = keys.0.iter().map(place).collect::<Result<Vec<_>>>()?;
        let keys = KeySet::new(&columns.iter().map(|(_, values)| canonical(values)).collect::<Result<Vec<_>>>()?)?;
        let sieved = columns.iter().find(|(_, values)| is_sievable(values));
        let sieve = sieved.map(|(index, values)| Sieve::new(*index, values)).transpose()?;
        Ok(Self { columns, keys, sieve })
    }

    /// The place of each key column whose bounds can be trusted, and its values in order.
    pub fn ordered(&self) -> Vec<(usize, ArrayRef)> {
        let bounded = self.columns.iter().filter(|(_, values)| freshet_storage::has_statistics(values.data_type()));
        bounded.filter_map(|(index, values)| Some((*index, sort(values, None).ok()?))).collect()
    }

    pub fn matches(&self, rows: &RecordBatch) -> Result<BooleanArray> {
        let passed = self.sieve.as_ref().map(|sieve| sieve.passed(rows)).transpose()?;
        let values = |(index, _): &(usize, _)| match &passed {
            Some(passed) => canonical(&take(rows.column(*index), passed, None)?),
            None => canonical(rows.column(*index)),
        };
        let is_key = self.keys.has_each(&self.columns.iter().map(values).collect::<Result<Vec<_>>>()?)?;
        let mut matches = arrow::array::BooleanBufferBuilder::new(rows.num_rows());
        matches.append_n(rows.num_rows(), false);
        for (index, _) in is_key.iter().enumerate().filter(|(_, is_key)| **is_key) {
            matches.set_bit(passed.as_ref().map_or(index, |passed| passed.value(index) as usize), true);
        }
        Ok(BooleanBuffer::from(matches).into())
    }
}

/// For each run of rows, whether it may hold one of some values, which are in order with their NULLs first.
pub(super) fn may_hold(ordered: &ArrayRef, bounds: &Bounds) -> Option<Vec<bool>> {
    let is_comparable = match (bounds.least.data_type(), ordered.data_type()) {
        (DataType::Timestamp(own, Some(_)), DataType::Timestamp(other, Some(_))) => own == other,
        (own, other) => own == other || (own.is_string() && other.is_string()),
    };
    let compare = |bound: &ArrayRef| {
        let bound = cast(bound, ordered.data_type()).ok().filter(|_| is_comparable)?;
        arrow::array::make_comparator(ordered, &bound, Default::default()).ok()
    };
    let (to_least, to_greatest) = (compare(&bounds.least)?, compare(&bounds.greatest)?);
    let may_hold = |run: usize| {
        let may_hold_null = ordered.null_count() > 0 && (bounds.nulls.is_null(run) || bounds.nulls.value(run) > 0);
        let (mut first, mut end) = (ordered.null_count(), ordered.len());
        while first < end && bounds.least.is_valid(run) {
            let middle = (first + end) / 2;
            if to_least(middle, run).is_lt() { first = middle + 1 } else { end = middle }
        }
        may_hold_null || (first < ordered.len() && (bounds.greatest.is_null(run) || to_greatest(first, run).is_le()))
    };
    Some((0..bounds.least.len()).map(may_hold).collect())
}
