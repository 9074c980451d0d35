//! Writes files again: without some rows, or for changed columns. Few readers widen by themselves, and the values of
//! a dropped column would come back if it were added again.

use std::{collections::HashMap, sync::Arc};

use arrow::{
    array::{RecordBatch, Scalar, new_null_array},
    compute::{and, is_null, kernels::zip::zip, nullif},
    datatypes::{FieldRef, Fields},
};
use freshet_api::{
    Error, Result,
    sink::{ColumnEdits, Filling, StagedFile, Writer},
    types::{self, Zone, convert, widen},
};
use freshet_storage::{Compression, read::Pick, write::FileWriter};
use futures::TryStreamExt;
use roaring::RoaringBitmap;

use crate::{DataFile, Slice, Table, read::has_wide_integer};

const WRITER_MEMORY: usize = 16 << 20;

/// The work that is kept from one try at a commit to the next.
#[derive(Default)]
pub struct Rewritten {
    /// Those that the copies were last made for.
    columns: Fields,
    /// By the path of the original, with the rows that were left out.
    copies: HashMap<String, (Arc<RoaringBitmap>, Vec<StagedFile>)>,
    /// That of each file that has been written.
    pub paths: Vec<String>,
}

pub struct Rewriter<'a> {
    columns: &'a Fields,
    edits: &'a ColumnEdits,
    compression: Compression,
    done: &'a mut Rewritten,
}

impl<'a> Rewriter<'a> {
    pub fn new(columns: &'a Fields, edits: &'a ColumnEdits, compression: Compression, done: &'a mut Rewritten) -> Self {
        let earlier = std::mem::replace(&mut done.columns, columns.clone());
        if !done.copies.is_empty() && !crate::only_adds(&earlier, columns) {
            done.copies.clear();
        }
        Self { columns, edits, compression, done }
    }

    /// The files that take the place of `file`, which was written for `old_columns`. `None` means that someone else
    /// has stored a value that rules the new columns out.
    pub async fn copy(
        &mut self,
        table: &Table,
        file: &DataFile,
        old_columns: &Fields,
        without: Arc<RoaringBitmap>,
    ) -> Result<Option<Vec<StagedFile>>> {
        if let Some((_, copies)) = self.done.copies.get(&file.path).filter(|(left_out, _)| *left_out == without) {
            return Ok(Some(copies.clone()));
        }
        let to_double =
            widen::changes(old_columns, self.columns).into_iter().filter(widen::Change::needs_exact_integers);
        let to_double: Vec<_> = to_double.map(|change| change.path).collect();
        let (mut writer, utc) = (FileWriter::new(table.layout(self.compression), WRITER_MEMORY), Zone::utc()?);
        let slice = Slice { file: file.clone(), pick: Pick::Except(Arc::clone(&without)) };
        let mut batches = table.rows(&slice, old_columns, 0).await?;
        while let Some(rows) = batches.try_next().await? {
            if to_double.iter().any(|path| has_wide_integer(&rows, path)) {
                return Ok(None);
            }
            let unfit = |why| table.about(Error::new(format!("its rows do not fit its new columns: {why}")));
            let moved = convert::batch(&self.moved(&rows)?, self.columns, &utc).map_err(unfit)?;
            writer.write(self.backfilled(moved, &rows, &utc).map_err(unfit)?).await?;
        }
        let copies = writer.finish().await?;
        self.done.paths.extend(copies.iter().map(|copy| copy.path.clone()));
        self.done.copies.insert(file.path.clone(), (without, copies.clone()));
        Ok(Some(copies))
    }

    fn moved(&self, rows: &RecordBatch) -> Result<RecordBatch> {
        let column = |column: &FieldRef| {
            let moved = self.edits.moves.iter().find(|(to, _)| types::same_name(to, column.name()));
            let from = moved.map_or(Some(column.name()), |(_, from)| from.as_ref());
            let values = match from.and_then(|from| types::find(rows.schema_ref().fields(), from)) {
                Some((index, _)) => Arc::clone(rows.column(index)),
                None => new_null_array(column.data_type(), rows.num_rows()),
            };
            (types::nullable(column.name(), values.data_type().clone()), values)
        };
        let (fields, arrays): (Vec<_>, _) = self.columns.iter().map(column).unzip();
        Ok(types::batch(&fields.into(), arrays, rows.num_rows())?)
    }

    fn backfilled(&self, rows: RecordBatch, old: &RecordBatch, utc: &Zone) -> Result<RecordBatch, String> {
        let mut arrays = rows.columns().to_vec();
        for backfill in &self.edits.backfills {
            let Some((index, column)) = types::find(self.columns, &backfill.column) else { continue };
            let is_due = is_null(&arrays[index]).and_then(|is_null| and(&backfill.rows.test(&rows), &is_null));
            let filled = match &backfill.value {
                Filling::Null => nullif(&arrays[index], &backfill.rows.test(&rows)),
                Filling::Constant(value) => is_due.and_then(|is_due| zip(&is_due, &Scalar::new(value), &arrays[index])),
                Filling::Column(name) => {
                    let Some((from, _)) = types::find(old.schema_ref().fields(), name) else { continue };
                    let values = convert::array(old.column(from), column.data_type(), utc)?;
                    is_due.and_then(|is_due| zip(&is_due, &values, &arrays[index]))
                }
            };
            arrays[index] = filled.map_err(|cause| cause.to_string())?;
        }
        types::batch(self.columns, arrays, rows.num_rows()).map_err(|cause| cause.to_string())
    }
}
