//! A Delta table at one version: the Parquet files that a filter leaves, each with its partition values and without
//! its deleted rows.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, Fields, SchemaRef};
use async_trait::async_trait;
use datafusion::{
    catalog::{Session, TableProvider},
    common::{DFSchema, ScalarValue, config::TableParquetOptions},
    datasource::{
        TableType,
        listing::PartitionedFile,
        physical_plan::{FileGroup, FileScanConfigBuilder, ParquetSource, parquet::ParquetRowSelection},
        source::DataSourceExec,
        table_schema::TableSchema,
    },
    error::DataFusionError,
    execution::object_store::ObjectStoreUrl,
    logical_expr::{Expr, TableProviderFilterPushDown, utils::conjunction},
    parquet::arrow::RowNumber,
    physical_optimizer::pruning::PruningPredicateBuilder,
    physical_plan::ExecutionPlan,
};
use freshet_api::{Error, Result, types};
use freshet_delta::{DataFile, Table};
use freshet_storage::{exact_path, partition, read::damaged};
use object_store::ObjectMeta;

use super::pruning::FileBounds;
use crate::sql::ast::Modify;

pub struct DeltaScan {
    table: Table,
    files: Vec<DataFile>,
    row_ids: bool,
    columns: Fields,
    partition_by: Vec<String>,
    /// DataFusion wants the partition columns last.
    layout: TableSchema,
}

impl DeltaScan {
    /// With `row_ids`, two columns come first: the index of a row's file in [`Table::files`], and its number there.
    pub async fn new(mut table: Table, row_ids: bool) -> Result<Self> {
        let (mut columns, partition_by) = (types::relaxed(table.columns()), table.definition().partition_by);
        let (mut partition_columns, stored): (Vec<_>, Vec<_>) =
            columns.iter().cloned().partition(|column| types::has_name(&partition_by, column.name()));
        let mut layout = TableSchema::builder(types::schema(&stored.into()));
        if row_ids {
            let file = types::nullable(Modify::FILE, DataType::Int64);
            let row = Arc::new(Field::new(Modify::ROW, DataType::Int64, false).with_extension_type(RowNumber));
            partition_columns.push(Arc::clone(&file));
            layout = layout.with_virtual_columns(vec![Arc::clone(&row)]);
            columns = [file, row].into_iter().chain(columns.iter().cloned()).collect();
        }
        let layout = layout.with_table_partition_cols(partition_columns).build();
        Ok(Self { files: table.files().await?, table, row_ids, columns, partition_by, layout })
    }

    /// For each file, whether it may hold a row that passes `filters`.
    fn candidates(&self, session: &dyn Session, filters: &[Expr]) -> Option<Vec<bool>> {
        let filter = conjunction(filters.iter().filter(|filter| !filter.is_volatile()).cloned())?;
        let filter = session.create_physical_expr(filter, &DFSchema::try_from(self.schema()).ok()?).ok()?;
        let predicate = PruningPredicateBuilder::new().with_file_schema(self.schema()).try_build(filter).ok()?;
        predicate.prune(&FileBounds::new(&self.columns, &self.partition_by, &self.files)).ok()
    }

    async fn to_scan(&self, number: usize, file: &DataFile) -> Result<PartitionedFile> {
        let is_partition = |column: &&FieldRef| types::has_name(&self.partition_by, column.name());
        let value = |column: &FieldRef| {
            ScalarValue::try_from_array(&partition::value_of(&file.partition_values, column)?, 0)
                .map_err(Error::internal)
        };
        let mut values: Vec<_> = self.columns.iter().filter(is_partition).map(value).collect::<Result<_>>()?;
        values.extend(self.row_ids.then(|| (number as i64).into()));
        let last_modified = chrono::DateTime::from_timestamp_millis(file.modification_time).unwrap_or_default();
        let meta = ObjectMeta {
            location: exact_path(&file.path)?,
            last_modified,
            size: file.size,
            e_tag: None,
            version: None,
        };
        // The plan outlives this provider, and needs the lease for as long as it runs.
        let scanned =
            PartitionedFile::new_from_meta(meta).with_partition_values(values).with_extension(self.table.lease());
        if file.deleted_count() == 0 {
            return Ok(scanned);
        }
        let selection = self.table.live(file).await?.pick.selection(self.table.row_count(file).await?);
        let selection = selection.ok_or_else(|| damaged(&file.path, "it has fewer rows than its deletion vector"))?;
        Ok(scanned.with_extension(ParquetRowSelection::new(selection)))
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

    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> datafusion::common::Result<Vec<TableProviderFilterPushDown>> {
        Ok(vec![TableProviderFilterPushDown::Inexact; filters.len()])
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> datafusion::common::Result<Arc<dyn ExecutionPlan>> {
        let id: String = self.table.name().bytes().map(|byte| format!("{byte:02x}")).collect();
        let url = ObjectStoreUrl::parse(format!("table://{id}"))?;
        session.runtime_env().register_object_store(url.as_ref(), Arc::clone(self.table.store()));
        let (candidates, mut files) = (self.candidates(session, filters), Vec::new());
        for (number, file) in self.files.iter().enumerate() {
            if candidates.as_ref().is_none_or(|candidates| candidates[number]) {
                files.push(self.to_scan(number, file).await.map_err(|error| DataFusionError::External(error.into()))?);
            }
        }
        let wanted = projection.cloned().unwrap_or_else(|| (0..self.columns.len()).collect());
        let in_layout = wanted.into_iter().map(|index| self.layout.table_schema().index_of(self.columns[index].name()));
        // Other writers' files have bounds for floats, which leave out NaN.
        let is_float =
            |name: &str| types::find(&self.columns, name).is_some_and(|(_, column)| column.data_type().is_floating());
        let mut options = TableParquetOptions::default();
        if filters.iter().flat_map(Expr::column_refs).any(|column| is_float(&column.name)) {
            (options.global.pruning, options.global.enable_page_index) = (false, false);
        }
        let source = ParquetSource::new(self.layout.clone()).with_table_parquet_options(options);
        let config = FileScanConfigBuilder::new(url, Arc::new(source))
            .with_file_group(FileGroup::new(files))
            .with_projection_indices(Some(in_layout.collect::<Result<_, _>>()?))?
            .with_limit(limit);
        Ok(DataSourceExec::from_data_source(config.build()))
    }
}

impl std::fmt::Debug for DeltaScan {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str(self.table.name())
    }
}
