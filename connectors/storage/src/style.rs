//! What a table format asks of its data files.

use arrow::{
    array::RecordBatch,
    datatypes::{Schema, SchemaRef},
};
use async_trait::async_trait;
use freshet_api::Result;
use parquet::{
    arrow::ArrowSchemaConverter,
    file::metadata::{KeyValue, ParquetMetaData},
    schema::types::SchemaDescriptor,
};

use crate::partition::{self, Values};

/// The defaults suit files that are no part of a table's rows.
#[async_trait]
pub trait Style: Send + Sync {
    /// What rows are partitioned by: columns, or expressions over them.
    fn partition_by(&self) -> &[String] {
        &[]
    }

    /// The rows of each partition, with the columns that its files hold.
    fn split(&self, rows: &RecordBatch) -> Result<Vec<(Values, RecordBatch)>> {
        partition::split(rows, self.partition_by())
    }

    /// The path of a new file.
    async fn begin(&self, values: &Values) -> Result<String> {
        Ok(partition::folder(self.partition_by(), values) + &file_name())
    }

    /// `rows` as they are stored in the file at `path`, which has `before` rows so far.
    fn dress(&self, rows: RecordBatch, _path: &str, _before: u64) -> Result<RecordBatch> {
        Ok(rows)
    }

    /// For a file of dressed rows: its Parquet schema, and what its footer says besides.
    fn describe(&self, schema: &Schema) -> parquet::errors::Result<(SchemaDescriptor, Vec<KeyValue>)> {
        Ok((ArrowSchemaConverter::new().convert(schema)?, Vec::new()))
    }

    /// Whether anyone skips by the bounds of this column.
    fn needs_bounds(&self, _column: &str) -> bool {
        true
    }

    /// Gives a staged file's `stats`.
    fn stats(&self, _file: &ParquetMetaData, _schema: &SchemaRef) -> Option<String> {
        None
    }
}

pub struct Plain;

impl Style for Plain {}

/// Names that sort by time let a scan return rows in about the order in which they came.
pub fn file_name() -> String {
    let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros();
    format!("part-{now}-{}.parquet", uuid::Uuid::new_v4())
}

/// When a data file was begun, if it has a [`file_name`].
pub fn begun_at(path: &str) -> Option<std::time::SystemTime> {
    let (micros, _) = path.rsplit('/').next()?.strip_prefix("part-")?.split_once('-')?;
    let micros = micros.parse().ok().filter(|_| micros.len() == 16)?;
    Some(std::time::UNIX_EPOCH + std::time::Duration::from_micros(micros))
}
