//! What `INSERT OVERWRITE` replaces.

use std::{collections::HashSet, sync::Arc};

use arrow::{
    array::{ArrayRef, RecordBatch, UInt32Array},
    datatypes::FieldRef,
};
use freshet_api::{
    Error, Result,
    error::some_of,
    sink::StagedFile,
    types::{self, Zone},
};
use freshet_storage::partition;
use freshet_table::{DataFile, Definition};

use crate::{
    dynamic::scope::{Partitioning, typed},
    sql::ast::PartitionColumn,
};

pub(in crate::engine) struct Overwrite {
    /// The table's partition columns, each with its one value if the statement gives it.
    columns: Vec<(FieldRef, Option<ArrayRef>)>,
}

impl Overwrite {
    pub fn new(table: &Definition, clause: &[PartitionColumn], zone: &Zone) -> Result<Self> {
        if let Some(partition) = table.partition_by.iter().find(|name| types::find(&table.columns, name).is_none()) {
            return Err(Error::new(format!(
                "INSERT OVERWRITE is not supported for a table that is partitioned by {partition}"
            ))
            .hint("DELETE the rows, and INSERT the new ones"));
        }
        let mut columns: Vec<_> = Partitioning::of(table).0.into_iter().map(|field| (field, None)).collect();
        for PartitionColumn { name, value } in clause {
            let Some((field, slot @ None)) = columns.iter_mut().find(|(field, _)| name.is(field.name())) else {
                return Err(Error::new(format!("`{name}` is no partition column, or is given twice"))
                    .hint(format!("the partition columns are {}", some_of(&table.partition_by)))
                    .at(name.span));
            };
            let typed = |text: &Option<String>| typed(text.as_deref(), field.data_type(), zone);
            *slot = value.as_ref().map(typed).transpose().map_err(|why| Error::new(why).at(name.span))?;
        }
        Ok(Self { columns })
    }

    pub fn gives(&self, column: &str) -> bool {
        self.columns.iter().any(|(field, value)| value.is_some() && types::same_name(field.name(), column))
    }

    /// `rows` with the values that the statement gives.
    pub fn complete(&self, rows: &RecordBatch) -> Result<RecordBatch> {
        let (mut fields, mut arrays) = (rows.schema_ref().fields().to_vec(), rows.columns().to_vec());
        for (field, value) in self.columns.iter().filter_map(|(field, value)| Some((field, value.as_ref()?))) {
            fields.push(types::nullable(field.name(), field.data_type().clone()));
            arrays.push(arrow::compute::take(value, &UInt32Array::from_value(0, rows.num_rows()), None)?);
        }
        Ok(types::batch(&fields.into(), arrays, rows.num_rows())?)
    }

    /// Those of `files` that are in a partition that was `written`, or in the one that the statement names in full.
    /// A table without partitions is that one.
    pub fn replaced(&self, files: Vec<DataFile>, written: &[StagedFile]) -> Result<Vec<DataFile>> {
        let partitioning = Partitioning(self.columns.iter().map(|(field, _)| Arc::clone(field)).collect());
        let spelled = |values| partitioning.scope_of_file(values).map(|scope| scope.0);
        let mut partitions: HashSet<_> = written.iter().map(|file| spelled(&file.partition)).collect::<Result<_>>()?;
        let named = self
            .columns
            .iter()
            .map(|(_, value)| Some(partition::text(value.as_ref()?, 0)))
            .collect::<Option<Result<_>>>();
        partitions.extend(named.transpose()?);
        let mut replaced = Vec::new();
        for file in files {
            if !self
                .columns
                .iter()
                .all(|(field, _)| file.partition_values.keys().any(|name| types::same_name(name, field.name())))
            {
                return Err(Error::new(
                    "INSERT OVERWRITE is not supported for a table with files of an earlier partitioning",
                )
                .hint("DELETE the rows, and INSERT the new ones"));
            }
            replaced
                .extend(partitions.contains(&partitioning.scope_of_file(&file.partition_values)?.0).then_some(file));
        }
        Ok(replaced)
    }
}
