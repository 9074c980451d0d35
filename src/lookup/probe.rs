//! Finds the partners of some rows.

use std::sync::Arc;

use arrow::{
    array::{Array, ArrayRef, AsArray, ListArray, RecordBatch, StructArray, UInt32Array},
    buffer::{NullBuffer, OffsetBuffer},
    compute::{filter_record_batch, prep_null_mask_filter, take},
    datatypes::{DataType, Fields},
};
use datafusion::physical_plan::PhysicalExpr;
use freshet_api::{Error, Result, types};

use super::Cache;
use crate::query::explain;

pub(super) struct Probe {
    pub cache: Arc<Cache>,
    /// The arguments start with the keys. Any others are columns of the rows.
    pub key_count: usize,
    /// What else a pair must meet, on those columns and then the cached ones.
    pub rest: Option<Arc<dyn PhysicalExpr>>,
    pub both: Fields,
    /// Whether a row has one partner at most, which then stands in no list.
    pub is_single: bool,
}

impl Probe {
    pub fn run(&self, arguments: &[ArrayRef]) -> Result<ArrayRef> {
        let (keys, passed) = arguments.split_at(self.key_count);
        let (mut owners, mut partners) = self.cache.find(keys)?;
        if let Some(rest) = &self.rest {
            let numbers = UInt32Array::from(owners.clone());
            let own = passed.iter().map(|values| take(values, &numbers, None)).collect::<Result<Vec<_>, _>>()?;
            let pairs = types::batch(&self.both, [&own, partners.columns()].concat(), owners.len())?;
            let meets = rest.evaluate(&pairs).and_then(|meets| meets.into_array(owners.len())).map_err(explain)?;
            let meets = meets.as_boolean_opt().ok_or_else(|| Error::new("the condition of a lookup is not BOOLEAN"))?;
            let meets = if meets.nulls().is_some() { prep_null_mask_filter(meets) } else { meets.clone() };
            owners = meets.values().set_indices().map(|pair| owners[pair]).collect();
            partners = filter_record_batch(&partners, &meets)?;
        }
        let mut counts = vec![0; keys[0].len()];
        owners.iter().for_each(|row| counts[*row as usize] += 1);
        if self.is_single { Self::one_each(&partners, &counts) } else { Self::lists(partners, counts) }
    }

    fn one_each(partners: &RecordBatch, counts: &[usize]) -> Result<ArrayRef> {
        if counts.iter().any(|count| *count > 1) {
            return Err(Error::new("the table that is looked up has two rows with one PRIMARY KEY"));
        }
        let (mut next, is_found) = (0.., NullBuffer::from_iter(counts.iter().map(|count| *count > 0)));
        let places: UInt32Array = counts.iter().map(|count| (*count > 0).then(|| next.next()).flatten()).collect();
        let values = partners.columns().iter().map(|values| take(values, &places, None)).collect::<Result<_, _>>()?;
        Ok(Arc::new(StructArray::try_new(partners.schema_ref().fields().clone(), values, Some(is_found))?))
    }

    fn lists(partners: RecordBatch, counts: Vec<usize>) -> Result<ArrayRef> {
        let element = types::nullable("item", DataType::Struct(partners.schema_ref().fields().clone()));
        let partners = Arc::new(StructArray::from(partners));
        Ok(Arc::new(ListArray::try_new(element, OffsetBuffer::from_lengths(counts), partners, None)?))
    }
}
