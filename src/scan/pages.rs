//! Rules out the pages of a file by their bounds.

use std::collections::HashSet;

use arrow::{
    array::{ArrayRef, BooleanArray, UInt64Array},
    datatypes::{FieldRef, Fields},
};
use datafusion::{
    common::{Column, DFSchema, ScalarValue, pruning::PruningStatistics},
    execution::SessionStateBuilder,
    logical_expr::Expr,
    physical_optimizer::pruning::{PruningPredicate, PruningPredicateBuilder},
};
use freshet_api::types;
use freshet_storage::read::{Bounds, Reader};
use roaring::RoaringBitmap;

/// Removes from `rows` each run, given by its length, that does not pass.
pub(super) fn remove_runs(rows: &mut RoaringBitmap, lengths: &[u64], passes: &[bool]) {
    let (mut failed, mut start) = (0..0, 0);
    for (length, passes) in lengths.iter().zip(passes) {
        start += *length as u32;
        if !passes {
            failed.end = start;
        } else {
            rows.remove_range(std::mem::replace(&mut failed, start..start));
        }
    }
    rows.remove_range(failed);
}

/// A filter on one column.
pub struct PageFilter {
    column: FieldRef,
    predicate: PruningPredicate,
}

impl PageFilter {
    /// `None` if bounds are of no use to it.
    pub fn new(filter: Expr, columns: &Fields) -> Option<Self> {
        let [named] = filter.column_refs().into_iter().collect::<Vec<_>>()[..] else { return None };
        let column = columns.find(&named.name)?.1.clone();
        let schema = types::schema(&vec![column.clone()].into());
        let session = SessionStateBuilder::new().build();
        let filter = session.create_physical_expr(filter, &DFSchema::try_from(schema.clone()).ok()?).ok()?;
        Some(Self {
            column,
            predicate: PruningPredicateBuilder::new().with_file_schema(schema).try_build(filter).ok()?,
        })
    }

    pub fn column(&self) -> &str {
        self.column.name()
    }

    pub fn rule_out(&self, reader: &Reader, rows: &mut RoaringBitmap) {
        let Some((bounds, lengths)) = reader.bounds(self.column()) else { return };
        if bounds.least.data_type() == self.column.data_type() {
            remove_runs(rows, &lengths, &self.predicate.prune(&Pages(&bounds, &lengths)).unwrap_or_default());
        }
    }
}

struct Pages<'a>(&'a Bounds, &'a [u64]);

impl PruningStatistics for Pages<'_> {
    fn min_values(&self, _: &Column) -> Option<ArrayRef> {
        Some(self.0.least.clone())
    }

    fn max_values(&self, _: &Column) -> Option<ArrayRef> {
        Some(self.0.greatest.clone())
    }

    fn num_containers(&self) -> usize {
        self.1.len()
    }

    fn null_counts(&self, _: &Column) -> Option<ArrayRef> {
        Some(std::sync::Arc::new(self.0.nulls.clone()))
    }

    fn row_counts(&self) -> Option<ArrayRef> {
        Some(std::sync::Arc::new(UInt64Array::from(self.1.to_vec())))
    }

    fn contained(&self, _: &Column, _: &HashSet<ScalarValue>) -> Option<BooleanArray> {
        None
    }
}
