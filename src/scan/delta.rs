//! A Delta table at one version, as Parquet files with partition values.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Fields, SchemaRef};
use async_trait::async_trait;
use datafusion::{
    catalog::{Session, TableProvider},
    common::ScalarValue,
    datasource::{
        TableType,
        listing::PartitionedFile,
        physical_plan::{FileGroup, FileScanConfigBuilder, ParquetSource},
        source::DataSourceExec,
        table_schema::TableSchema,
    },
    execution::object_store::ObjectStoreUrl,
    logical_expr::Expr,
    parquet::arrow::RowNumber,
    physical_plan::ExecutionPlan,
};
use freshet_api::{Error, Result, types};
use freshet_delta::Table;
use freshet_storage::{Store, exact_path, partition};
use object_store::ObjectMeta;

use crate::sql::ast::Modify;

#[derive(Debug)]
pub struct DeltaScan {
    id: String,
    store: Store,
    columns: Fields,
    /// DataFusion wants the partition columns last.
    layout: TableSchema,
    files: Vec<PartitionedFile>,
}

impl DeltaScan {
    /// With `row_ids`, two columns come first: the index of a row's file in [`Table::files`], and its number there.
    pub async fn new(table: &mut Table, row_ids: bool) -> Result<Self> {
        let definition = table.definition();
        let mut columns = types::relaxed(&definition.columns);
        let is_partition = |name: &str| definition.partition_by.iter().any(|column| types::same_name(column, name));
        let (mut partition_columns, stored): (Vec<_>, Vec<_>) =
            columns.iter().cloned().partition(|column| is_partition(column.name()));
        let mut files = Vec::new();
        for (number, file) in (0i64..).zip(table.files().await?) {
            let value = |column: &arrow::datatypes::FieldRef| {
                let value = partition::value_of(&file.partition_values, column)?;
                ScalarValue::try_from_array(&value, 0).map_err(Error::internal)
            };
            let mut values: Vec<_> = partition_columns.iter().map(value).collect::<Result<_>>()?;
            values.extend(row_ids.then(|| number.into()));
            let last_modified = chrono::DateTime::from_timestamp_millis(file.modification_time).unwrap_or_default();
            let meta = ObjectMeta {
                location: exact_path(&file.path)?,
                last_modified,
                size: file.size,
                e_tag: None,
                version: None,
            };
            files.push(PartitionedFile::new_from_meta(meta).with_partition_values(values));
        }
        let mut layout = TableSchema::builder(types::schema(&stored.into()));
        if row_ids {
            let file = types::nullable(Modify::FILE, DataType::Int64);
            let row = Arc::new(Field::new(Modify::ROW, DataType::Int64, false).with_extension_type(RowNumber));
            partition_columns.push(Arc::clone(&file));
            layout = layout.with_virtual_columns(vec![Arc::clone(&row)]);
            columns = [file, row].into_iter().chain(columns.iter().cloned()).collect();
        }
        let layout = layout.with_table_partition_cols(partition_columns).build();
        let id = table.name().bytes().map(|byte| format!("{byte:02x}")).collect();
        Ok(Self { id, store: Arc::clone(table.store()), columns, layout, files })
    }
}

#[async_trait]
impl TableProvider for DeltaScan {
    fn schema(&self) -> SchemaRef {
        types::schema(&self.columns)
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        limit: Option<usize>,
    ) -> datafusion::common::Result<Arc<dyn ExecutionPlan>> {
        let url = ObjectStoreUrl::parse(format!("table://{}", self.id))?;
        session.runtime_env().register_object_store(url.as_ref(), Arc::clone(&self.store));
        let wanted = projection.cloned().unwrap_or_else(|| (0..self.columns.len()).collect());
        let in_layout = wanted.into_iter().map(|index| self.layout.table_schema().index_of(self.columns[index].name()));
        let config = FileScanConfigBuilder::new(url, Arc::new(ParquetSource::new(self.layout.clone())))
            .with_file_group(FileGroup::new(self.files.clone()))
            .with_projection_indices(Some(in_layout.collect::<Result<_, _>>()?))?
            .with_limit(limit);
        Ok(DataSourceExec::from_data_source(config.build()))
    }
}
