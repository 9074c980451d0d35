//! Reads a table's rows outside of any query.

use std::collections::{BTreeMap, BTreeSet};

use arrow::{array::RecordBatch, datatypes::Fields};
use freshet_api::{
    Error, Result,
    types::{self, ColumnPath, Zone, convert, widen},
};
use freshet_storage::{
    partition,
    read::{Pick, Reader},
    stored_file::StoredFile,
};
use futures::{StreamExt, TryStreamExt, stream::BoxStream};

use crate::{DataFile, Slice, Table};

pub type Batches = BoxStream<'static, Result<RecordBatch>>;

pub fn has_wide_integer(rows: &RecordBatch, path: &ColumnPath) -> bool {
    let mut found = BTreeSet::new();
    if let Some((index, _)) = types::find(rows.schema_ref().fields(), &path[0]) {
        widen::find_wide_integers(rows.column(index), &mut path[..1].to_vec(), &mut found);
    }
    found.contains(path)
}

/// The rows of one file of `table` with exactly `columns`, all nullable, given its [`Table::values_in_log`].
pub fn completed(
    batches: Batches,
    values: &BTreeMap<String, Option<String>>,
    columns: &Fields,
    table: &str,
) -> Result<Batches> {
    let (columns, utc, name) = (types::relaxed(columns), Zone::utc()?, table.to_owned());
    let partition: Vec<_> = values
        .iter()
        .filter_map(|(name, value)| Some((types::find(&columns, name)?.1.clone(), value.clone())))
        .collect();
    let complete = move |rows: RecordBatch| {
        let (mut fields, mut arrays) = (Vec::new(), Vec::new());
        for (field, value) in &partition {
            fields.push(field.clone());
            arrays.push(partition::parse(value.as_deref(), field.data_type(), rows.num_rows())?);
        }
        fields.extend(rows.schema_ref().fields().iter().cloned());
        arrays.extend(rows.columns().iter().cloned());
        convert::batch(&types::batch(&fields.into(), arrays, rows.num_rows())?, &columns, &utc)
            .map_err(|why| Error::new(format!("a stored row of `{name}` does not fit its columns: {why}")))
    };
    Ok(batches.and_then(move |rows| std::future::ready(complete(rows))).boxed())
}

impl Table {
    pub fn stored_file(&self, file: &DataFile) -> Result<StoredFile> {
        Ok(StoredFile::new(self.store(), &file.path, file.size)?
            .at_offset(file.offset)
            .with_names(self.field_names.clone()))
    }

    /// The rows of a file that are not deleted.
    pub async fn live(&self, file: &DataFile) -> Result<Slice> {
        Ok(Slice { file: file.clone(), pick: Pick::Except(self.deleted_rows(file).await?) })
    }

    /// With the deleted ones.
    pub async fn row_count(&self, file: &DataFile) -> Result<u64> {
        match file.row_count() {
            Some(count) => Ok(count),
            None => Ok(Reader::open(self.stored_file(file)?).await?.row_count()),
        }
    }

    /// Without the deleted ones.
    pub async fn live_count(&self, files: &[DataFile]) -> Result<u64> {
        let mut count = 0;
        for file in files {
            count += self.row_count(file).await?.saturating_sub(file.deleted_count());
        }
        Ok(count)
    }

    /// A slice's rows after the first `skipped`, with exactly `columns`, all nullable.
    pub async fn rows(&self, slice: &Slice, columns: &Fields, skipped: u64) -> Result<Batches> {
        self.rows_in(Reader::open(self.stored_file(&slice.file)?).await?, slice, columns, skipped)
    }

    /// As [`Table::rows`], for a slice that may be a small part of its file.
    pub async fn few_rows(&self, slice: &Slice, columns: &Fields) -> Result<Batches> {
        self.rows_in(Reader::open_indexed(self.stored_file(&slice.file)?).await?, slice, columns, 0)
    }

    /// As [`Table::rows`], with the slice's file open.
    pub fn rows_in(&self, reader: Reader, slice: &Slice, columns: &Fields, skipped: u64) -> Result<Batches> {
        let batches = reader.rows(&types::relaxed(columns), &slice.pick, skipped)?;
        completed(batches.boxed(), &self.values_in_log(&slice.file), columns, self.name())
    }

    /// The values of a file's partition that it does not hold itself.
    pub fn values_in_log(&self, file: &DataFile) -> BTreeMap<String, Option<String>> {
        if self.format.is_none() { file.partition_values.clone() } else { BTreeMap::new() }
    }

    pub(crate) async fn holds_wide_integers(&mut self, path: &ColumnPath) -> Result<bool> {
        let _lease = self.catch_up_leased().await?;
        let column = types::find(self.columns(), &path[0]).map(|(_, column)| column.clone()).into_iter().collect();
        for file in self.files().await? {
            let mut batches = self.rows(&self.live(&file).await?, &column, 0).await?;
            while let Some(rows) = batches.try_next().await? {
                if has_wide_integer(&rows, path) {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }
}
