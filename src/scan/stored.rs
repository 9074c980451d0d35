//! A table at one version: the Parquet files that a filter leaves, each with its partition values and without
//! its deleted rows.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, Fields, SchemaRef};
use async_trait::async_trait;
use datafusion::{
    catalog::{Session, TableProvider},
    common::{ScalarValue, Statistics, config::TableParquetOptions, stats::Precision},
    datasource::{
        TableType,
        listing::PartitionedFile,
        physical_plan::{
            FileGroup, FileScanConfigBuilder, ParquetFileReaderFactory, ParquetSource, parquet::ParquetRowSelection,
        },
        source::DataSourceExec,
        table_schema::TableSchema,
    },
    error::DataFusionError,
    execution::object_store::ObjectStoreUrl,
    logical_expr::{Expr, TableProviderFilterPushDown},
    parquet::arrow::{RowNumber, async_reader::AsyncFileReader},
    physical_plan::{ExecutionPlan, metrics::ExecutionPlanMetricsSet},
};
use freshet_api::{Error, Result, types};
use freshet_storage::{exact_path, partition, read::damaged, stored_file::StoredFile};
use freshet_table::{DataFile, Kind, Table};
use object_store::ObjectMeta;

use super::pruning::candidates;
use crate::{
    cluster::{Cluster, Files},
    sql::ast::Modify,
};

/// Reads a block of a Hudi log as a file of its own, and an Iceberg file under its fields' present names.
#[derive(Debug)]
struct StoredFiles;

impl ParquetFileReaderFactory for StoredFiles {
    fn create_reader(
        &self,
        _: usize,
        file: PartitionedFile,
        _: Option<usize>,
        _: &ExecutionPlanMetricsSet,
    ) -> datafusion::common::Result<Box<dyn AsyncFileReader + Send>> {
        let stored =
            file.extension::<StoredFile>().ok_or_else(|| DataFusionError::Internal("a file without a store".into()))?;
        Ok(Box::new(stored.clone()))
    }
}

pub struct StoredScan {
    table: Table,
    files: Vec<DataFile>,
    row_ids: bool,
    columns: Fields,
    partition_by: Vec<String>,
    /// DataFusion wants the partition columns last.
    layout: TableSchema,
}

impl StoredScan {
    /// With `row_ids`, two columns come first: the index of a row's file in [`Table::files`], and its number there.
    pub async fn new(mut table: Table, row_ids: bool) -> Result<Self> {
        let (mut columns, partition_by) = (types::relaxed(table.columns()), table.columns_in_log().to_vec());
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
        let scanned = PartitionedFile::new_from_meta(meta)
            .with_partition_values(values)
            .with_extension(self.table.lease())
            .with_extension(self.table.stored_file(file)?);
        if file.deleted_count() == 0 {
            return Ok(scanned);
        }
        let selection = self.table.live(file).await?.pick.selection(self.table.row_count(file).await?);
        let selection = selection.ok_or_else(|| damaged(&file.path, "it has fewer rows than its deletion vector"))?;
        Ok(scanned.with_extension(ParquetRowSelection::new(selection)))
    }
}

#[async_trait]
impl TableProvider for StoredScan {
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
        let wanted = projection.cloned().unwrap_or_else(|| (0..self.columns.len()).collect());
        let candidates = candidates(session, &self.table, &self.files, filters);
        if let Some(cluster) = session.config().get_extension::<Cluster>() {
            let columns = wanted.into_iter().map(|index| Arc::clone(&self.columns[index])).collect();
            let leaf = async {
                let files = Files::live(&self.table, &columns, &self.files, &candidates).await?;
                Files { filters: filters.to_vec(), ..files }.leaf(&cluster, session.config().target_partitions()).await
            };
            return leaf.await.map_err(|error| DataFusionError::External(error.into()));
        }
        let id: String = self.table.name().bytes().map(|byte| format!("{byte:02x}")).collect();
        let url = ObjectStoreUrl::parse(format!("table://{id}"))?;
        session.runtime_env().register_object_store(url.as_ref(), Arc::clone(self.table.store()));
        let (mut files, mut rows, mut bytes) = (Vec::new(), Some(0), 0);
        for (number, file) in self.files.iter().enumerate() {
            if candidates[number] {
                rows = rows.zip(file.row_count()).map(|(sum, own)| sum + own.saturating_sub(file.deleted_count()));
                bytes += file.size;
                files.push(self.to_scan(number, file).await.map_err(|error| DataFusionError::External(error.into()))?);
            }
        }
        let in_layout = wanted.into_iter().map(|index| self.layout.table_schema().index_of(self.columns[index].name()));
        // Other writers' files have bounds for floats, which leave out NaN.
        let is_float =
            |name: &str| types::find(&self.columns, name).is_some_and(|(_, column)| column.data_type().is_floating());
        let mut options = TableParquetOptions::default();
        if filters.iter().flat_map(Expr::column_refs).any(|column| is_float(&column.name)) {
            (options.global.pruning, options.global.enable_page_index) = (false, false);
        }
        // Spark writes timestamps as INT96, which as nanoseconds would wrap around after the year 2262.
        options.global.coerce_int96 = Some("us".into());
        let mut source = ParquetSource::new(self.layout.clone()).with_table_parquet_options(options);
        if self.table.kind() != Kind::Delta {
            source = source.with_parquet_file_reader_factory(Arc::new(StoredFiles));
        }
        // By these, a join picks the side that it holds in memory.
        let mut statistics = Statistics::new_unknown(self.layout.table_schema());
        statistics.num_rows = rows.map_or(Precision::Absent, |rows| Precision::Inexact(rows as usize));
        statistics.total_byte_size = Precision::Inexact(bytes as usize);
        let config = FileScanConfigBuilder::new(url, Arc::new(source))
            .with_expr_adapter(Some(Arc::new(super::any_case::AnyCase)))
            .with_statistics(statistics)
            .with_file_group(FileGroup::new(files))
            .with_projection_indices(Some(in_layout.collect::<Result<_, _>>()?))?
            .with_limit(limit);
        Ok(DataSourceExec::from_data_source(config.build()))
    }
}

impl std::fmt::Debug for StoredScan {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str(self.table.name())
    }
}
