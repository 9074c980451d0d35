//! An executor reads pieces of data files.

use std::{collections::BTreeMap, sync::Arc};

use arrow::{array::RecordBatch, datatypes::Fields};
use datafusion::{logical_expr::Expr, physical_plan::metrics::Count};
use datafusion_proto::bytes::Serializeable;
use freshet_api::{Error, Result};
use freshet_storage::{
    Store,
    address::SentAddress,
    read::{Pick, Reader, damaged},
    stored_file::{FieldNames, StoredFile},
};
use freshet_table::{Batches, completed};
use futures::StreamExt;
use roaring::RoaringBitmap;
use serde::{Deserialize, Serialize};

use super::{
    Part,
    wire::{Blob, Columns, from_json, unpack},
};
use crate::{
    incremental::weights,
    query::explain,
    scan::{Keys, Lookup, PageFilter},
};

/// What all pieces of a scan share. [`super::Files`] describes the fields.
#[derive(Serialize, Deserialize)]
pub struct Reading {
    pub address: SentAddress,
    pub table: Option<String>,
    pub field_names: Option<FieldNames>,
    pub stored: Columns,
    pub filters: Vec<Blob>,
    pub keys: Option<Blob>,
}

/// The rows of a [`Part`] whose numbers lie in a range.
#[derive(Serialize, Deserialize)]
pub struct Piece {
    path: String,
    size: u64,
    offset: u64,
    values_in_log: BTreeMap<String, Option<String>>,
    named_rows: Blob,
    takes_named: bool,
    start: u32,
    end: Option<u32>,
    weight: Option<i64>,
}

impl Piece {
    pub fn new(part: &Part, start: u32, end: Option<u32>) -> Result<Self> {
        let (Pick::Only(named) | Pick::Except(named), mut bytes) = (&part.pick, Vec::new());
        let mut own = RoaringBitmap::clone(named);
        keep_range(&mut own, start, end);
        own.serialize_into(&mut bytes).map_err(Error::internal)?;
        Ok(Self {
            path: part.path.clone(),
            size: part.size,
            offset: part.offset,
            values_in_log: part.values_in_log.clone(),
            named_rows: Blob(bytes),
            takes_named: matches!(part.pick, Pick::Only(_)),
            start,
            end,
            weight: part.weight,
        })
    }

    fn rows(&self, total: u64) -> Result<RoaringBitmap> {
        let named = Arc::new(RoaringBitmap::deserialize_from(&self.named_rows.0[..]).map_err(Error::internal)?);
        if named.max().is_some_and(|last| u64::from(last) >= total) {
            return Err(damaged(&self.path, "it has fewer rows than its deletion vector"));
        }
        let mut rows = if self.takes_named { Pick::Only(named) } else { Pick::Except(named) }.rows(total);
        keep_range(&mut rows, self.start, self.end);
        Ok(rows)
    }
}

fn keep_range(rows: &mut RoaringBitmap, start: u32, end: Option<u32>) {
    rows.remove_range(..start);
    end.map(|end| rows.remove_range(end..));
}

pub struct PieceReader {
    reading: Arc<Reading>,
    store: Store,
    columns: Fields,
    filters: Vec<PageFilter>,
    lookup: Option<Lookup>,
    decoded: Count,
}

impl Reading {
    pub fn begin(self: Arc<Self>, columns: Fields, decoded: Count) -> Result<PieceReader> {
        let filters = self.filters.iter().map(|filter| Expr::from_bytes(&filter.0).map_err(explain));
        let filters = filters.collect::<Result<Vec<_>>>()?;
        let filters = filters.into_iter().filter_map(|filter| PageFilter::new(filter, &self.stored.0)).collect();
        let lookup = self.keys.as_ref().map(|keys| Lookup::new(&Keys::from_rows(&unpack(&keys.0)?), &columns, 1));
        Ok(PieceReader {
            store: self.address.open()?,
            filters,
            lookup: lookup.transpose()?,
            columns,
            decoded,
            reading: self,
        })
    }
}

impl PieceReader {
    pub async fn read(self: Arc<Self>, piece: Vec<u8>) -> Result<Batches> {
        let (piece, Reading { table, field_names, stored: Columns(stored), .. }) =
            (from_json::<Piece>(&piece)?, &*self.reading);
        let file = StoredFile::new(&self.store, &piece.path, piece.size)?.at_offset(piece.offset);
        let reader = Reader::open_indexed(file.with_names(field_names.clone())).await?;
        let mut rows = piece.rows(reader.row_count())?;
        // A file may have a column of the same name as a partition's, which the log's value overrides.
        let is_in_file =
            |name: &str| !piece.values_in_log.keys().any(|other| freshet_api::types::same_name(name, other));
        for filter in self.filters.iter().filter(|filter| is_in_file(filter.column())) {
            filter.rule_out(&reader, &mut rows);
        }
        self.lookup.iter().for_each(|lookup| lookup.rule_out(&reader, stored, &mut rows));
        if rows.is_empty() {
            return Ok(futures::stream::empty().boxed());
        }
        let mut batches = reader.rows(stored, &Pick::Only(Arc::new(rows)), 0)?.boxed();
        if let Some(table) = table {
            batches = completed(batches, &piece.values_in_log, stored, table)?;
        }
        Ok(batches.map(move |rows| self.present(rows?, piece.weight)).boxed())
    }

    fn present(&self, mut rows: RecordBatch, weight: Option<i64>) -> Result<RecordBatch> {
        self.reading.table.iter().for_each(|_| self.decoded.add(rows.num_rows()));
        if let Some(weight) = weight {
            rows = weights::weigh(&rows, weight)?;
        }
        let rows = weights::recast(&rows, &self.columns)?;
        match &self.lookup {
            Some(lookup) => lookup.matches_among(&rows),
            None => Ok(rows),
        }
    }
}
