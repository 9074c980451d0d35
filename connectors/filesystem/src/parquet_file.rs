//! Reads a Parquet file in chunks of rows.

use std::{
    fs::File,
    io::{Read, Seek, SeekFrom},
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use arrow::{array::RecordBatch, datatypes::DataType};
use freshet_api::{
    Error, Result,
    shape::Shape,
    source::{CHUNK_BYTES, CHUNK_RECORDS, Decoded},
    types::{self, render},
};
use freshet_storage::read::with_int96_as_micros;
use parquet::{
    arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder},
    errors::ParquetError,
};

use crate::{
    chunk::Content,
    listing::SourceFile,
    position::{FINGERPRINTED, Fingerprint, Place},
    source::Visit,
};

/// The fingerprint of the file's end, or `None` until it has a footer.
pub fn footer(file: &SourceFile, mut handle: &File) -> Result<Option<Fingerprint>> {
    let mut end = Vec::new();
    handle
        .seek(SeekFrom::Start(file.stamp.size.saturating_sub(FINGERPRINTED as u64)))
        .and_then(|_| handle.take(FINGERPRINTED as u64).read_to_end(&mut end))
        .map_err(|cause| file.read_error(&cause))?;
    Ok((end.len() > 4 && end.ends_with(b"PAR1")).then(|| Fingerprint::of(&end)))
}

/// Sends the rows after the first `done`.
pub fn read(visit: &mut Visit, handle: File, footer: Fingerprint, done: u64) -> Result<()> {
    let name = visit.file.name.clone();
    let damaged = |cause: &dyn std::fmt::Display| {
        Error::new(format!("cannot read the Parquet file `{name}`: {cause}")).hint("replace it with a sound copy")
    };
    // The Parquet reader panics on some damaged pages.
    match catch_unwind(AssertUnwindSafe(|| send_rows(visit, handle, footer, done))) {
        Ok(result) => result.map_err(|cause| damaged(&cause)),
        Err(_) => Err(damaged(&"it is damaged")),
    }
}

fn send_rows(visit: &mut Visit, handle: File, footer: Fingerprint, mut done: u64) -> Result<(), ParquetError> {
    let metadata = with_int96_as_micros(ArrowReaderMetadata::load(&handle, ArrowReaderOptions::new())?)?;
    if let Some(name) = repeated_field(&DataType::Struct(metadata.schema().fields().clone())) {
        return Err(ParquetError::General(format!("it has two columns named `{name}` (names ignore case)")));
    }
    let groups = metadata.metadata().row_groups();
    let total: u64 = groups.iter().map(|group| group.num_rows() as u64).sum();
    let widest_row = groups.iter().map(|group| group.total_byte_size() / group.num_rows().max(1)).max();
    let batch_size = (CHUNK_BYTES / widest_row.unwrap_or(1).max(1) as usize).clamp(1, CHUNK_RECORDS);
    let reader = ParquetRecordBatchReaderBuilder::new_with_metadata(handle, metadata);
    for rows in reader.with_batch_size(batch_size).with_offset(done as usize).build()? {
        let rows = Rows { rows: rows?, first: done, footer };
        done += u64::from(rows.record_count());
        let bytes_done = (visit.file.stamp.size as f64 * done as f64 / total as f64) as u64;
        visit.send(rows, Place::Parquet { rows: done, footer }, done == total, bytes_done);
        if visit.is_closed() {
            break;
        }
    }
    Ok(())
}

fn repeated_field(data_type: &DataType) -> Option<String> {
    match data_type {
        DataType::Struct(fields) => types::repeated_name(fields.iter().map(|field| field.name().as_str()))
            .map(String::from)
            .or_else(|| fields.iter().find_map(|field| repeated_field(field.data_type()))),
        DataType::List(inner)
        | DataType::LargeList(inner)
        | DataType::FixedSizeList(inner, _)
        | DataType::Map(inner, _) => repeated_field(inner.data_type()),
        _ => None,
    }
}

struct Rows {
    rows: RecordBatch,
    first: u64,
    footer: Fingerprint,
}

impl Content for Rows {
    fn record_count(&self) -> u32 {
        self.rows.num_rows() as u32
    }

    fn byte_size(&self) -> usize {
        self.rows.get_array_memory_size()
    }

    fn decode(&self, shape: &Arc<Shape>, records: &[u32]) -> Result<Decoded> {
        shape.admit_some(&self.rows, records)
    }

    fn position(&self, record: u32) -> String {
        format!("row {}", self.first + u64::from(record) + 1)
    }

    fn payload(&self, record: u32) -> String {
        render::json_row(&self.rows, record as usize)
    }

    fn place_after(&self, record: u32) -> Place {
        Place::Parquet { rows: self.first + u64::from(record) + 1, footer: self.footer }
    }
}
