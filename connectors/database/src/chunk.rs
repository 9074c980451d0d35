//! Rows and notices of one table, as the engine takes them.

use std::{ops::Range, sync::Arc};

use arrow::{
    array::{ArrayRef, AsArray, RecordBatch, StringArray, TimestampMicrosecondArray, UInt32Array},
    compute::{cast, take_record_batch},
    datatypes::{DataType, Int64Type},
};
use freshet_api::{
    Error, Result,
    change::{Absence, ChangeKind, Changes, Heading, Notice, SourceColumn, TableChange},
    progress::Advance,
    shape::Shape,
    source::{Chunk, Decoded, TableName},
    types::{self, render},
};

use crate::Rows;

pub(crate) fn metadata_keys() -> Vec<(&'static str, DataType)> {
    let texts = ["database_name", "schema_name", "table_name", "row_kind"].map(|key| (key, DataType::Utf8));
    texts.into_iter().chain([("op_ts", types::timestamp_ltz())]).collect()
}

/// The positions once some rows, counted from the first of the chunk, have been taken.
pub(crate) type Advancer = Box<dyn Fn(usize) -> Result<Advance> + Send + Sync>;

pub(crate) struct RowsChunk {
    table: TableName,
    rows: Arc<Rows>,
    /// The first row of each record, and the end of the last.
    starts: Vec<u32>,
    key: Vec<String>,
    pub advancer: Advancer,
    pub is_inside_transaction: bool,
    pub is_from_log: bool,
    /// Whether it is of a read that no log follows.
    pub is_plain: bool,
    /// Names a record by its first row, counted from the first of the chunk.
    pub place: Box<dyn Fn(usize) -> String + Send + Sync>,
}

impl RowsChunk {
    pub fn new(table: &TableName, key: &[String], rows: Arc<Rows>, range: Range<usize>) -> Self {
        let starts = range.clone().filter(|row| rows.kinds[*row] != ChangeKind::UpdateAfter).chain([range.end]);
        let (starts, name) = (starts.map(|row| row as u32).collect(), table.to_string());
        let (own, columns) = (Arc::clone(&rows), key.to_vec());
        let place = move |row| match own.key_of(range.start + row, &columns) {
            Ok(key) if !key.is_empty() => format!("{name}, key ({})", key.join(", ")),
            _ => format!("{name}, row {}", crate::digest(&render::json_row(&own.values, range.start + row))),
        };
        Self {
            table: table.clone(),
            rows,
            starts,
            key: key.to_vec(),
            advancer: Box::new(|_| Ok(Advance::new())),
            is_inside_transaction: false,
            is_from_log: false,
            is_plain: false,
            place: Box::new(place),
        }
    }

    fn rows_of(&self, record: u32) -> Range<u32> {
        self.starts[record as usize]..self.starts[record as usize + 1]
    }

    fn heading(&self) -> Heading {
        let layout = &self.rows.layout;
        let columns =
            layout.columns.iter().map(|column| SourceColumn::optional(column.name(), column.data_type().clone()));
        Heading {
            key: self.key.clone(),
            columns: Some(columns.collect()),
            absence: Absence::Dropped,
            has_sparse_images: layout.has_sparse_images,
            ..Heading::default()
        }
    }
}

/// MySQL's `BOOLEAN` is an integer, which a declared `BOOLEAN` takes as long as it is 0 or 1.
fn with_flags(rows: RecordBatch, shape: &Shape) -> Result<RecordBatch> {
    let (mut fields, mut arrays) = (rows.schema_ref().fields().to_vec(), rows.columns().to_vec());
    for (field, values) in fields.iter_mut().zip(&mut arrays).filter(|(field, _)| field.data_type().is_integer()) {
        let is_flag =
            types::find(&shape.columns, field.name()).is_some_and(|(_, own)| *own.data_type() == DataType::Boolean);
        if is_flag && shape.rules.is_fixed(field.name()) {
            let word = |value: i64| {
                ["false", "true"].get(value as usize).map_or_else(|| value.to_string(), |word| (*word).into())
            };
            let numbers = cast(values, &DataType::Int64)?;
            *values = Arc::new(
                numbers.as_primitive::<Int64Type>().iter().map(|value| value.map(word)).collect::<StringArray>(),
            );
            *field = types::nullable(field.name(), DataType::Utf8);
        }
    }
    Ok(types::batch(&fields.into(), arrays, rows.num_rows())?)
}

impl Chunk for RowsChunk {
    fn origin(&self) -> &TableName {
        &self.table
    }

    fn record_count(&self) -> u32 {
        self.starts.len() as u32 - 1
    }

    fn byte_size(&self) -> usize {
        self.rows.size * (self.starts[self.starts.len() - 1] - self.starts[0]) as usize / self.rows.len().max(1)
    }

    fn decode(&self, shape: &Arc<Shape>, records: &[u32]) -> Result<Decoded> {
        let fault_of = |record: &u32| {
            let (_, why) = self.rows.faults.iter().find(|(row, _)| self.rows_of(*record).contains(row))?;
            Some((*record, why.clone().into()))
        };
        let mut rejected: Vec<_> = records.iter().filter_map(fault_of).collect();
        loop {
            let sound = records.iter().filter(|record| rejected.iter().all(|(bad, _)| bad != *record));
            let (rows, owners): (Vec<_>, Vec<_>) =
                sound.flat_map(|record| self.rows_of(*record).map(|row| (row, *record))).unzip();
            let values = match (rows.first(), rows.last()) {
                (Some(first), Some(last)) if (last - first) as usize == rows.len() - 1 => {
                    self.rows.values.slice(*first as usize, rows.len())
                }
                _ => take_record_batch(&self.rows.values, &UInt32Array::from(rows.clone()))?,
            };
            let mut decoded = shape.admit(&with_flags(values, shape)?, &owners)?;
            // Both rows of an update go if one does.
            if !decoded.rejected.is_empty() {
                rejected.append(&mut decoded.rejected);
                continue;
            }
            let name = |column: usize| self.rows.layout.columns[column].name().clone();
            let unchanged = self.rows.unchanged.iter();
            let changes = Changes {
                kinds: rows.iter().map(|row| self.rows.kinds[*row as usize]).collect(),
                heading_of: vec![0; rows.len()],
                headings: vec![Arc::new(self.heading())],
                unchanged: unchanged
                    .filter_map(|(row, at)| Some((rows.binary_search(row).ok()? as u32, name(*at))))
                    .collect(),
                notices: Vec::new(),
            };
            rejected.sort_by_key(|(record, _)| *record);
            rejected.dedup_by_key(|(record, _)| *record);
            return Ok(Decoded { rejected, changes: (!self.is_plain).then_some(changes), ..decoded });
        }
    }

    fn metadata(&self, key: &str, records: &[u32]) -> Result<ArrayRef> {
        let rows = records.iter().map(|record| self.rows_of(*record).end as usize - 1);
        let kind = |row: usize| match self.rows.kinds[row] {
            ChangeKind::Insert => "+I",
            ChangeKind::Delete => "-D",
            _ => "+U",
        };
        Ok(match key {
            "database_name" | "schema_name" => Arc::new(StringArray::new_repeated(&self.table.database, records.len())),
            "table_name" => Arc::new(StringArray::new_repeated(&self.table.table, records.len())),
            "row_kind" => Arc::new(StringArray::from_iter_values(rows.map(kind))),
            "op_ts" => {
                let times = TimestampMicrosecondArray::from_iter_values(rows.map(|row| self.rows.times[row]));
                Arc::new(times.with_data_type(types::timestamp_ltz()))
            }
            _ => return Err(Error::internal("unknown metadata")),
        })
    }

    fn position(&self, record: u32) -> String {
        (self.place)((self.starts[record as usize] - self.starts[0]) as usize)
    }

    fn payload(&self, record: u32) -> String {
        render::json_row(&self.rows.values, self.rows_of(record).end as usize - 1)
    }

    fn advance(&self, taken: u32) -> Result<Advance> {
        (self.advancer)((self.starts[taken as usize] - self.starts[0]) as usize)
    }

    fn is_inside_transaction(&self) -> bool {
        self.is_inside_transaction
    }

    fn insists_on_transaction(&self) -> bool {
        self.is_from_log
    }
}

/// One record, which changes a table as a whole.
pub(crate) struct NoticeChunk {
    pub table: TableName,
    pub changes: Vec<TableChange>,
    pub place: String,
    /// The positions before it, and after.
    pub advances: [Advance; 2],
}

impl Chunk for NoticeChunk {
    fn origin(&self) -> &TableName {
        &self.table
    }

    fn record_count(&self) -> u32 {
        1
    }

    fn byte_size(&self) -> usize {
        0
    }

    fn decode(&self, shape: &Arc<Shape>, records: &[u32]) -> Result<Decoded> {
        let notices =
            records.iter().map(|record| Notice { record: *record, table: None, changes: self.changes.clone() });
        Ok(Decoded {
            shape: Arc::clone(shape),
            rows: RecordBatch::new_empty(types::schema(&shape.columns)),
            records: Vec::new(),
            rejected: Vec::new(),
            changes: Some(Changes { notices: notices.collect(), ..Changes::default() }),
        })
    }

    fn metadata(&self, key: &str, _: &[u32]) -> Result<ArrayRef> {
        let (_, data_type) = metadata_keys().into_iter().find(|(own, _)| *own == key).unwrap_or((key, DataType::Null));
        Ok(arrow::array::new_empty_array(&data_type))
    }

    fn position(&self, _: u32) -> String {
        self.place.clone()
    }

    fn payload(&self, _: u32) -> String {
        format!("{:?}", self.changes)
    }

    fn advance(&self, taken: u32) -> Result<Advance> {
        Ok(self.advances[taken as usize].clone())
    }

    fn is_inside_transaction(&self) -> bool {
        true
    }
}
