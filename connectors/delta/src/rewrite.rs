//! Rewrites a table's files for changed columns. Few readers widen by themselves, and the values of a dropped
//! column would come back if it were added again.

use std::collections::{BTreeSet, HashMap};

use arrow::{
    array::RecordBatch,
    datatypes::{FieldRef, Fields},
};
use freshet_api::{
    Error, Result,
    sink::{StagedFile, Writer},
    types::{self, ColumnPath, Zone, convert, widen},
};
use freshet_storage::{partition, read, write::FileWriter};
use futures::{Stream, TryStreamExt};
use serde_json::Value;

use crate::{
    actions::{self, DataFile},
    commit::Transaction,
    table::Table,
};

const WRITER_MEMORY: usize = 16 << 20;

pub struct Rewrite {
    columns: Fields,
    renames: Option<(String, String)>,
    writer: FileWriter,
    replaced: HashMap<String, DataFile>,
    pub written: Vec<StagedFile>,
}

impl Rewrite {
    pub fn new(table: &Table, change: &Transaction) -> Result<Self> {
        table.check_replaceable().map_err(|error| error.context("a column must change, which rewrites files"))?;
        let writer = FileWriter::new(table.layout(change.compression), WRITER_MEMORY);
        let renames = change.renames.map(|(old, new)| (old.to_owned(), new.to_owned()));
        Ok(Self { columns: change.columns.clone(), renames, writer, replaced: HashMap::new(), written: Vec::new() })
    }

    fn renamed(&self, rows: RecordBatch) -> Result<RecordBatch> {
        let Some((old, new)) = &self.renames else { return Ok(rows) };
        let name =
            |field: &FieldRef| if types::same_name(field.name(), old) { new.clone() } else { field.name().clone() };
        let fields =
            rows.schema_ref().fields().iter().map(|field| types::nullable(name(field), field.data_type().clone()));
        Ok(types::batch(&fields.collect(), rows.columns().to_vec(), rows.num_rows())?)
    }

    /// Rewrites the files that have come since the last call, and returns the actions that swap them all.
    /// `None` means that someone else's commit has spoiled the rewrite.
    pub async fn actions(&mut self, table: &mut Table) -> Result<Option<Vec<Value>>> {
        let files = table.files().await?;
        if files.iter().filter(|file| self.replaced.contains_key(&file.path)).count() < self.replaced.len() {
            return Ok(None);
        }
        let to_double = widen::changes(table.columns(), &self.columns).into_iter();
        let to_double: Vec<_> =
            to_double.filter(widen::Change::needs_exact_integers).map(|change| change.path).collect();
        let utc = Zone::parse("UTC").map_err(Error::internal)?;
        for file in files {
            if self.replaced.contains_key(&file.path) {
                continue;
            }
            let mut batches = Box::pin(table.rows(&file, None).await?);
            while let Some(rows) = batches.try_next().await? {
                // It was checked before the type was chosen, so another writer has just added this value.
                if to_double.iter().any(|path| has_wide_integer(&rows, path)) {
                    return Ok(None);
                }
                let rows = convert::batch(&self.renamed(rows)?, &self.columns, &utc)
                    .map_err(|why| table.about(Error::new(format!("its rows cannot be widened: {why}"))))?;
                self.writer.write(rows).await?;
            }
            self.replaced.insert(file.path.clone(), file);
        }
        self.written.extend(self.writer.finish().await?);
        Ok(Some(self.replaced.values().map(actions::remove).chain(self.written.iter().map(actions::add)).collect()))
    }
}

fn has_wide_integer(rows: &RecordBatch, path: &ColumnPath) -> bool {
    let mut found = BTreeSet::new();
    if let Some((index, _)) = types::find(rows.schema_ref().fields(), &path[0]) {
        widen::find_wide_integers(rows.column(index), &mut path[..1].to_vec(), &mut found);
    }
    found.contains(path)
}

impl Table {
    /// A file's rows with its partition values, and of its other columns just `column` if one is named.
    pub async fn rows(
        &self,
        file: &DataFile,
        column: Option<&str>,
    ) -> Result<impl Stream<Item = Result<RecordBatch>> + use<>> {
        let partition: Vec<_> = (file.partition_values.iter())
            .filter_map(|(name, value)| Some((types::find(self.columns(), name)?.1.clone(), value.clone())))
            .collect();
        let with_partition = move |rows: RecordBatch| {
            let (mut fields, mut arrays) = (Vec::new(), Vec::new());
            for (field, value) in &partition {
                fields.push(types::nullable(field.name(), field.data_type().clone()));
                arrays.push(partition::parse(value.as_deref(), field.data_type(), rows.num_rows())?);
            }
            fields.extend(rows.schema_ref().fields().iter().cloned());
            arrays.extend(rows.columns().iter().cloned());
            Ok(types::batch(&fields.into(), arrays, rows.num_rows())?)
        };
        let batches = read::rows(&self.store, &file.path, file.size, column).await?;
        Ok(batches.and_then(move |rows| std::future::ready(with_partition(rows))))
    }

    pub(crate) async fn holds_wide_integers(&mut self, path: &ColumnPath) -> Result<bool> {
        self.catch_up().await?;
        for file in self.files().await? {
            let mut batches = Box::pin(self.rows(&file, Some(&path[0])).await?);
            while let Some(rows) = batches.try_next().await? {
                if has_wide_integer(&rows, path) {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }
}
