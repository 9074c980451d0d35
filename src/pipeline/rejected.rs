//! The table of a sink's rejected records, and reading them back.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use arrow::{
    array::{ArrayRef, AsArray, RecordBatch, StringArray, TimestampMicrosecondArray},
    datatypes::{DataType, Fields, TimestampMicrosecondType},
};
use freshet_api::{
    Error, Result,
    progress::{Advance, Progress},
    shape::Shape,
    source::{Chunk, Decoded, Event, Rejected, Revived, Start, TableName},
    types,
};
use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use serde::{Deserialize, Serialize};

use super::{
    input::Events,
    note::{Reread, digest},
    supervisor::Pipeline,
};
use crate::catalog::{TableRef, warehouse::Warehouse};

pub fn columns() -> Fields {
    let texts = ["source", "position", "payload", "error"].map(|name| types::nullable(name, DataType::Utf8));
    texts.into_iter().chain([types::nullable("rejected_at", types::timestamp_ltz())]).collect()
}

/// What tells one rejected row from all others.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RowId {
    source: Option<String>,
    position: Option<String>,
    rejected_at: Option<i64>,
}

impl RowId {
    pub const COLUMNS: [&str; 3] = ["source", "position", "rejected_at"];

    pub fn batch(ids: &[Self]) -> Result<RecordBatch> {
        let instants: TimestampMicrosecondArray = ids.iter().map(|id| id.rejected_at).collect();
        let arrays: [ArrayRef; 3] = [
            Arc::new(ids.iter().map(|id| id.source.as_ref()).collect::<StringArray>()),
            Arc::new(ids.iter().map(|id| id.position.as_ref()).collect::<StringArray>()),
            Arc::new(instants.with_data_type(types::timestamp_ltz())),
        ];
        Ok(RecordBatch::try_from_iter(Self::COLUMNS.into_iter().zip(arrays))?)
    }
}

/// Each rejected row of `sink`, with its payload.
async fn rows(warehouse: &Warehouse, sink: &TableRef) -> Result<BoxStream<'static, Result<(RowId, String)>>> {
    let Some(mut table) = warehouse.open_table(&sink.rejected()).await?.and_then(|stored| stored.table) else {
        return Ok(stream::empty().boxed());
    };
    table.hold().await?;
    let (files, table) = (table.files().await?, Arc::new(table));
    let batches = stream::iter(files).then(move |file| {
        let table = Arc::clone(&table);
        async move { table.rows(&table.live(&file).await?, &columns(), 0).await }
    });
    let unpack = |rows: RecordBatch| {
        let text = |column: usize| rows.column(column).as_string::<i32>().iter().map(|text| text.map(String::from));
        let cells = text(0).zip(text(1)).zip(rows.column(4).as_primitive::<TimestampMicrosecondType>()).zip(text(2));
        let row = |(((source, position), rejected_at), payload): (_, Option<String>)| {
            Ok((RowId { source, position, rejected_at }, payload.unwrap_or_default()))
        };
        stream::iter(cells.map(row).collect::<Vec<_>>())
    };
    Ok(batches.try_flatten().map_ok(unpack).try_flatten().boxed())
}

pub async fn table_id(warehouse: &Warehouse, sink: &TableRef) -> Result<Option<String>> {
    Ok(warehouse.open_table(&sink.rejected()).await?.and_then(|stored| Some(stored.table?.id().into())))
}

/// Refuses to replay what another warehouse's resnapshot has since committed, or rejected for itself.
pub async fn check_current(warehouse: &Warehouse, sink: &TableRef, reread: &Reread) -> Result<()> {
    let is_older =
        |(id, _): (RowId, _)| std::future::ready(id.rejected_at.is_some_and(|at| at < reread.began_at_micros));
    if table_id(warehouse, sink).await? == reread.rejected_table
        || !rows(warehouse, sink).await?.try_any(is_older).await?
    {
        return Ok(());
    }
    Err(Error::new(format!("`{}` has records that a RESNAPSHOT in another warehouse has read again", sink.rejected()))
        .hint(format!(
            "replay them there, and delete those here whose rejected_at is before to_timestamp_micros({})",
            reread.began_at_micros
        )))
}

/// Records that have been rejected already, by their positions, each with a digest of its payload.
#[derive(Default)]
pub struct Known(HashMap<String, Vec<(String, RowId)>>);

impl Known {
    pub async fn read(warehouse: &Warehouse, sink: &TableRef) -> Result<Self> {
        let (mut known, mut rows) = (Self::default(), rows(warehouse, sink).await?);
        while let Some((id, payload)) = rows.try_next().await? {
            known.0.entry(id.position.clone().unwrap_or_default()).or_default().push((digest(&payload), id));
        }
        Ok(known)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn rows_of(&self, chunk: &dyn Chunk, record: u32) -> impl Iterator<Item = &RowId> {
        let rows = (!self.is_empty()).then(|| self.0.get(&chunk.position(record))).flatten();
        let payload = rows.map(|_| digest(&chunk.payload(record)));
        rows.into_iter().flatten().filter(move |(own, _)| payload.as_ref() == Some(own)).map(|(_, id)| id)
    }

    pub fn has(&self, chunk: &dyn Chunk, record: u32) -> bool {
        self.rows_of(chunk, record).next().is_some()
    }
}

/// A chunk for each rejected row that came from one of the pipeline's tables.
pub async fn replay(pipeline: &Pipeline, progress: Arc<Progress>) -> Result<Events> {
    let input = Arc::clone(&pipeline.recipe.input);
    let split = |name: &str| {
        name.split_once('.').map(|(database, table)| TableName { database: database.into(), table: table.into() })
    };
    let mut tables = Vec::new();
    for member in &input.origin.members {
        tables.extend(member.source.tables().await?);
    }
    tables.extend(progress.values().filter_map(|position| split(&position.table)).collect::<HashSet<_>>());
    let request = input.request(progress, Start::Beginning, false);
    let revive = move |(id, payload): (RowId, String)| {
        let source = id.source.as_deref().unwrap_or_default();
        let Some((catalog, table)) =
            tables.iter().find_map(|table| Some((source.strip_suffix(&format!(".{table}"))?, table)))
        else {
            return Ok(None);
        };
        let member = input.origin.members.iter().position(|member| member.catalog == catalog).unwrap_or(0);
        let record = Rejected { table: table.clone(), position: id.position.clone().unwrap_or_default(), payload };
        let decode = input.origin.members[member].source.revive(&request, &record)?;
        let id = serde_json::to_string(&id).map_err(Error::internal)?;
        Ok(Some((member, Event::Records(Arc::new(Replayed { record, id, decode })))))
    };
    Ok(rows(&pipeline.warehouse, &pipeline.entry.sink)
        .await?
        .try_filter_map(move |row| std::future::ready(revive(row)))
        .boxed())
}

struct Replayed {
    record: Rejected,
    id: String,
    decode: Revived,
}

impl Chunk for Replayed {
    fn origin(&self) -> &TableName {
        &self.record.table
    }

    fn record_count(&self) -> u32 {
        1
    }

    fn byte_size(&self) -> usize {
        self.record.payload.len()
    }

    fn decode(&self, shape: &Arc<Shape>, records: &[u32]) -> Result<Decoded> {
        (self.decode)(shape, records)
    }

    fn metadata(&self, key: &str, _: &[u32]) -> Result<ArrayRef> {
        Err(Error::new(format!("the metadata '{key}' of a rejected record is not kept; RESNAPSHOT reads it again")))
    }

    fn position(&self, _: u32) -> String {
        self.record.position.clone()
    }

    /// Its [`RowId`] as JSON, since the payload itself is stored already.
    fn payload(&self, _: u32) -> String {
        self.id.clone()
    }

    fn advance(&self, _: u32) -> Result<Advance> {
        Ok(Advance::new())
    }
}
