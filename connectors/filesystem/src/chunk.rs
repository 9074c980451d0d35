//! A run of records from one file.

use std::sync::Arc;

use arrow::{
    array::{ArrayRef, Int64Array, StringArray, TimestampMicrosecondArray},
    compute::{is_not_null, kernels::zip::zip},
    datatypes::{DataType, Field},
};
use freshet_api::{
    Error, Result,
    progress::Advance,
    shape::Shape,
    source::{Chunk, Decoded, Fault, TableName},
    types::{self, convert},
};

use crate::{
    listing::SourceFile,
    position::{FileState, Place},
};

pub fn metadata_keys() -> Vec<(&'static str, DataType)> {
    vec![
        ("file.path", DataType::Utf8),
        ("file.name", DataType::Utf8),
        ("file.size", DataType::Int64),
        ("file.modification-time", types::timestamp_ltz()),
    ]
}

/// The part of a chunk that depends on the kind of file.
pub trait Content: Send + Sync {
    fn record_count(&self) -> u32;

    fn byte_size(&self) -> usize;

    fn decode(&self, shape: &Arc<Shape>, records: &[u32]) -> Result<Decoded>;

    /// The format's own.
    fn metadata(&self, key: &str, _records: &[u32]) -> Result<ArrayRef> {
        Err(Error::internal(format!("files have no metadata `{key}`")))
    }

    /// Such as "line 7".
    fn position(&self, record: u32) -> String;

    fn payload(&self, record: u32) -> String;

    fn place_after(&self, record: u32) -> Place;
}

pub struct FileChunk<C> {
    pub file: Arc<SourceFile>,
    pub content: C,
    /// The file's state after the last record.
    pub end: FileState,
}

impl<C: Content> Chunk for FileChunk<C> {
    fn origin(&self) -> &TableName {
        &self.file.table
    }

    fn record_count(&self) -> u32 {
        self.content.record_count()
    }

    fn byte_size(&self) -> usize {
        self.content.byte_size()
    }

    fn decode(&self, shape: &Arc<Shape>, records: &[u32]) -> Result<Decoded> {
        with_folder_values(&self.file.partition, records, |records| self.content.decode(shape, records))
    }

    fn metadata(&self, key: &str, records: &[u32]) -> Result<ArrayRef> {
        let (file, rows) = (&self.file, records.len());
        Ok(match key {
            "file.path" => Arc::new(StringArray::new_repeated(file.path.to_string_lossy().as_ref(), rows)),
            "file.name" => Arc::new(StringArray::new_repeated(file.file_name(), rows)),
            "file.size" => Arc::new(Int64Array::from_value(file.stamp.size as i64, rows)),
            "file.modification-time" => {
                let micros = (file.stamp.modified_ns / 1000) as i64;
                Arc::new(TimestampMicrosecondArray::from_value(micros, rows).with_data_type(types::timestamp_ltz()))
            }
            _ => self.content.metadata(key, records)?,
        })
    }

    fn position(&self, record: u32) -> String {
        format!("{}, {}", self.file.name, self.content.position(record))
    }

    fn payload(&self, record: u32) -> String {
        self.content.payload(record)
    }

    fn advance(&self, taken: u32) -> Result<Advance> {
        match taken.checked_sub(1) {
            None => Ok(Advance::new()),
            Some(_) if taken == self.record_count() => self.end.advance(&self.file),
            Some(last) => FileState::new(&self.file, self.content.place_after(last), false).advance(&self.file),
        }
    }
}

/// Decodes `records` of a file that lies in the `key=value` folders of `partition`.
pub fn with_folder_values(
    partition: &[(String, Option<String>)],
    records: &[u32],
    decode: impl Fn(&[u32]) -> Result<Decoded>,
) -> Result<Decoded> {
    let mut decoded = decode(records)?;
    for (column, value) in partition {
        if decoded.rows.num_rows() > 0
            && let Err(why) = fill_from_folder(&mut decoded, column, value.as_deref())
        {
            let fault = Fault::from(format!("`{column}`, from the file's folder: {why}"));
            let rejected = records.iter().map(|record| (*record, fault.clone())).collect();
            return Ok(Decoded { rejected, ..decode(&[])? });
        }
    }
    Ok(decoded)
}

/// Gives a `key=value` folder's value to the rows that have none of their own.
fn fill_from_folder(decoded: &mut Decoded, column: &str, value: Option<&str>) -> Result<(), String> {
    let Some(value) = value else { return Ok(()) };
    let shape = &mut decoded.shape;
    if shape.rules.evolves && types::find(&shape.columns, column).is_none() {
        let columns = shape.with_column(&Field::new(column, DataType::Utf8, true), 0).map_err(|fault| fault.reason)?;
        Arc::make_mut(shape).columns = columns;
        decoded.rows = convert::batch(&decoded.rows, &shape.columns, &shape.rules.zone)?;
    }
    let Some((index, field)) = types::find(&shape.columns, column) else { return Ok(()) };
    let repeated: ArrayRef = Arc::new(StringArray::new_repeated(value, decoded.rows.num_rows()));
    let from_folder = convert::array(&repeated, field.data_type(), &shape.rules.zone)?;
    let mut arrays = decoded.rows.columns().to_vec();
    let filled = is_not_null(&arrays[index]).and_then(|has_own| zip(&has_own, &arrays[index], &from_folder));
    arrays[index] = filled.map_err(|cause| cause.to_string())?;
    decoded.rows = types::batch(&shape.columns, arrays, repeated.len()).map_err(|cause| cause.to_string())?;
    Ok(())
}
