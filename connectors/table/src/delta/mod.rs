//! The Delta log.
//!
//! delta-rs and its kernel replay the log. Commits are our own: a table follows the log's tail and creates the next
//! entry, so a commit costs the same however long the table's history is.

pub(crate) mod actions;
mod checkpoint;
pub(crate) mod history;
pub(crate) mod log;
pub(crate) mod protocol;
mod publish;
pub(crate) mod recent;
mod replay;
pub(crate) mod schema;
pub(crate) mod source;
mod synced;
pub(crate) mod vacuum;
pub(crate) mod vectors;

use arrow::{array::RecordBatch, datatypes::SchemaRef};
use freshet_api::{
    Error, Result,
    types::{self, Zone, convert},
};
use freshet_storage::style::Style;
use parquet::file::metadata::ParquetMetaData;

/// For a table with these partition columns.
pub struct DeltaStyle(pub Vec<String>);

impl Style for DeltaStyle {
    fn partition_by(&self) -> &[String] {
        &self.0
    }

    /// Void columns must be left out.
    fn dress(&self, rows: RecordBatch, _: &str, _: u64) -> Result<RecordBatch> {
        let columns = rows.schema_ref().fields();
        if !protocol::any_field(columns, &protocol::is_void) {
            return Ok(rows);
        }
        convert::batch(&rows, &types::relaxed(columns), &Zone::utc()?).map_err(Error::internal)
    }

    fn stats(&self, file: &ParquetMetaData, schema: &SchemaRef) -> Option<String> {
        crate::stats::of_file(file, schema)
    }
}
