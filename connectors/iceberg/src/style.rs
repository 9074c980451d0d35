//! Data files: their names, their field ids, and their statistics.

use std::{collections::BTreeMap, sync::Arc};

use arrow::{
    array::RecordBatch,
    datatypes::{Fields, Schema, SchemaRef},
};
use async_trait::async_trait;
use freshet_api::{Result, sink::StagedFile, types};
use freshet_storage::{
    avro::{Record, Value},
    partition::{self, Values},
    style::{Style, file_name},
};
use parking_lot::Mutex;
use parquet::{
    arrow::ArrowSchemaConverter,
    basic::{LogicalType, Type as Physical},
    file::metadata::{KeyValue, ParquetMetaData},
    schema::types::{SchemaDescriptor, Type},
};
use serde::{Deserialize, Serialize};

use crate::{
    bounds::{self, id_map},
    field_ids::FieldIds,
    metadata::Metadata,
    partitioning,
};

/// Each of our files has its table's id in its name, since another table may share the location.
pub fn own_file_name(metadata: &Metadata, ending: &str) -> String {
    file_name().replace(".parquet", &format!("-{}{ending}", mark(metadata)))
}

pub fn mark(metadata: &Metadata) -> &str {
    &metadata.stored.table_uuid[..8]
}

/// A staged file's `stats`.
#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Stats {
    num_records: i64,
    /// The path that each field id has in the file.
    ids: BTreeMap<i32, String>,
    columns: BTreeMap<i32, ColumnStats>,
}

#[derive(Serialize, Deserialize)]
struct ColumnStats {
    size: i64,
    nulls: Option<i64>,
    /// In hexadecimal.
    bounds: Option<[String; 2]>,
}

fn ids_in(group: &Type, path: &str, ids: &mut BTreeMap<i32, String>) {
    for field in group.get_fields() {
        let path = crate::schema::path_of(path, field.name());
        if field.is_group() {
            ids_in(field, &path, ids);
        }
        ids.extend(field.get_basic_info().has_id().then(|| (field.get_basic_info().id(), path)));
    }
}

/// Whether each id in `files` stands for the same field among `columns`. Someone else may have taken it meanwhile.
pub fn have_ids_of(files: &[StagedFile], columns: &Fields) -> bool {
    let mut ids = BTreeMap::new();
    ArrowSchemaConverter::new()
        .convert(&types::schema(columns))
        .iter()
        .for_each(|schema| ids_in(schema.root_schema(), "", &mut ids));
    files.iter().all(|file| Stats::of(file).ids.iter().all(|(id, path)| ids.get(id) == Some(path)))
}

impl Stats {
    pub fn of(file: &StagedFile) -> Self {
        file.stats.as_deref().and_then(|stats| serde_json::from_str(stats).ok()).unwrap_or_default()
    }

    /// As the fields of a manifest's entry.
    pub fn record(&self) -> Record {
        let each = |value: &dyn Fn(&ColumnStats) -> Option<Value>| {
            id_map(self.columns.iter().filter_map(|(id, column)| Some((*id, value(column)?))))
        };
        let bound = |side: usize| each(&|column| hex::decode(&column.bounds.as_ref()?[side]).ok().map(Value::Bytes));
        Record::default()
            .with("column_sizes", each(&|column| Some(column.size.into())))
            .with("value_counts", each(&|_| Some(self.num_records.into())))
            .with("null_value_counts", each(&|column| column.nulls.map(Value::Long)))
            .with("lower_bounds", bound(0))
            .with("upper_bounds", bound(1))
    }
}

pub struct DataStyle {
    metadata: Arc<Metadata>,
    ids: Arc<Mutex<FieldIds>>,
}

impl DataStyle {
    pub fn new(metadata: &Arc<Metadata>, ids: &Arc<Mutex<FieldIds>>) -> Self {
        Self { metadata: Arc::clone(metadata), ids: Arc::clone(ids) }
    }
}

#[async_trait]
impl Style for DataStyle {
    fn partition_by(&self) -> &[String] {
        &self.metadata.definition.partition_by
    }

    fn split(&self, rows: &RecordBatch) -> Result<Vec<(Values, RecordBatch)>> {
        let keys = self.partition_by().iter().map(|partition| partitioning::values_of(rows, partition));
        partition::split_by(rows, &keys.collect::<Result<Vec<_>>>()?)
    }

    /// Readers disagree on whether a path's `%` is an escape, and none goes by a folder's name.
    async fn begin(&self, values: &Values) -> Result<String> {
        let names: Vec<_> = self.metadata.spec.fields.iter().map(|field| field.name.clone()).collect();
        Ok(format!(
            "data/{}{}",
            partition::folder(&names, values).replace('%', "~"),
            own_file_name(&self.metadata, ".parquet")
        ))
    }

    fn describe(&self, schema: &Schema) -> parquet::errors::Result<(SchemaDescriptor, Vec<KeyValue>)> {
        let columns = self.ids.lock().assign(schema.fields(), &|name| Some(name.into()));
        Ok((ArrowSchemaConverter::new().convert(&types::schema(&columns))?, Vec::new()))
    }

    fn stats(&self, file: &ParquetMetaData, _: &SchemaRef) -> Option<String> {
        let (about, mut stats) = (file.file_metadata(), Stats::default());
        stats.num_records = about.num_rows();
        ids_in(about.schema(), "", &mut stats.ids);
        let columns = about.schema_descr().columns().iter().enumerate();
        for (index, column) in columns.filter(|(_, column)| column.path().parts().len() == 1) {
            let chunks = || file.row_groups().iter().map(|group| group.column(index));
            let groups: Vec<_> = chunks().map(|chunk| chunk.statistics()).collect();
            let is_plain = matches!(column.physical_type(), Physical::INT32 | Physical::INT64 | Physical::BYTE_ARRAY)
                && !matches!(column.logical_type_ref(), Some(LogicalType::Decimal { .. }));
            let own = ColumnStats {
                size: chunks().map(|chunk| chunk.compressed_size()).sum(),
                nulls: groups.iter().map(|group| Some((*group)?.null_count_opt()? as i64)).sum(),
                bounds: bounds::of_row_groups(&groups, column.physical_type())
                    .filter(|_| is_plain)
                    .map(|own| own.map(hex::encode)),
            };
            stats.columns.insert(column.self_type().get_basic_info().id(), own);
        }
        serde_json::to_string(&stats).ok()
    }
}
