//! Takes nested values apart into leaves, with the levels that say where each value belongs.

use std::sync::Arc;

use arrow::{
    array::{Array, ArrayRef, AsArray, BooleanArray},
    buffer::{NullBuffer, OffsetBuffer},
    compute::filter,
    datatypes::{DataType, Field},
};
use parquet::errors::Result;

use super::mismatch;

/// One slot for each value, and for each null or empty list on the way to the values.
#[derive(Clone)]
pub struct Levels {
    pub definition: Vec<u8>,
    /// Empty outside of lists.
    pub repetition: Vec<u8>,
    /// The definition level of the slots that have a value.
    pub present: u8,
    pub lists: u8,
}

type OnLeaf<'a> = dyn FnMut(&ArrayRef, &Levels) -> Result<()> + 'a;

/// Gives each leaf in turn, without its nulls.
pub fn shred(field: &Field, rows: &ArrayRef, on_leaf: &mut OnLeaf) -> Result<()> {
    descend(
        field,
        rows,
        Levels { definition: vec![0; rows.len()], repetition: Vec::new(), present: 0, lists: 0 },
        on_leaf,
    )
}

/// `values` has one entry for each slot that is present.
fn descend(field: &Field, values: &ArrayRef, mut levels: Levels, on_leaf: &mut OnLeaf) -> Result<()> {
    let nulls = values.logical_nulls().filter(|nulls| nulls.null_count() > 0);
    if field.is_nullable() {
        levels.enter_optional(nulls.as_ref());
    }
    let values = match nulls {
        None => Arc::clone(values),
        Some(nulls) if field.is_nullable() => filter(values, &BooleanArray::new(nulls.into_inner(), None))?,
        Some(_) => return Err(mismatch()),
    };
    let (item, offsets, items): (_, _, &dyn Array) = match field.data_type() {
        DataType::Struct(fields) => {
            let row = values.as_struct_opt().filter(|row| row.num_columns() == fields.len()).ok_or_else(mismatch)?;
            let mut parts = fields.iter().zip(row.columns());
            return parts.try_for_each(|(field, values)| descend(field, values, levels.clone(), on_leaf));
        }
        DataType::List(item) => {
            let list = values.as_list_opt::<i32>().ok_or_else(mismatch)?;
            (item, list.offsets(), list.values())
        }
        DataType::Map(entry, _) => {
            let map = values.as_map_opt().ok_or_else(mismatch)?;
            (entry, map.offsets(), map.entries())
        }
        leaf if leaf == values.data_type() => return on_leaf(&values, &levels),
        _ => return Err(mismatch()),
    };
    let (first, end) = (offsets[0] as usize, offsets[offsets.len() - 1] as usize);
    descend(item, &items.slice(first, end - first), levels.enter_lists(offsets, end - first), on_leaf)
}

impl Levels {
    fn enter_optional(&mut self, nulls: Option<&NullBuffer>) {
        let present = self.present;
        match nulls {
            None => self.definition.iter_mut().for_each(|level| *level += u8::from(*level == present)),
            Some(nulls) => {
                let levels = self.definition.iter_mut().filter(|level| **level == present);
                levels.zip(nulls).for_each(|(level, is_valid)| *level += u8::from(is_valid));
            }
        }
        self.present += 1;
    }

    /// Every slot starts out as a later item of its list, so only the first of each list needs a visit.
    fn enter_lists(&self, offsets: &OffsetBuffer<i32>, items: usize) -> Self {
        let (present, lists, most) = (self.present + 1, self.lists + 1, self.definition.len() + items);
        let (mut definition, mut repetition) = (vec![present; most], vec![lists; most]);
        let (mut lengths, mut slots) = (offsets.lengths(), 0);
        for (outer, level) in self.definition.iter().enumerate() {
            let length = if *level == self.present { lengths.next().unwrap_or(0) } else { 0 };
            definition[slots] = level + u8::from(length > 0);
            repetition[slots] = self.repetition.get(outer).copied().unwrap_or(0);
            slots += length.max(1);
        }
        definition.truncate(slots);
        repetition.truncate(slots);
        Self { definition, repetition, present, lists }
    }
}
