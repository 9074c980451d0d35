//! Rejected records and schema history, which belong to a commit but are kept outside its table.
//!
//! They ride in the commit's note as numbered letters, and are delivered after it and again at every start.
//! The number fences each delivery, so that a crash in between neither loses nor repeats one.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringArray, TimestampMicrosecondArray};
use freshet_api::{
    Error, Result,
    change::{ChangeRows, Matching},
    sink::{Merging, Outcome, StagedFile, Writer},
    source::{Chunk, Fault},
    types,
};
use freshet_storage::{
    Compression, exact_path, store_error,
    write::{FileWriter, Layout},
};
use freshet_table::{Definition, Fence, Finder, Merger, Table, Transaction, Upkeep};
use object_store::ObjectStoreExt;
use serde::{Deserialize, Serialize};

use super::rejected::{self, RowId};
use crate::catalog::{history::SchemaChange, pipelines::PipelineEntry, warehouse::Warehouse};

const WRITER_MEMORY: usize = 4 << 20;
const INDEX_MEMORY: usize = 64 << 20;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Letters {
    /// Rises with each commit that has anything to deliver.
    number: i64,
    /// Files in the folder of the table of rejected records.
    rejected: Vec<StagedFile>,
    changes: Vec<SchemaChange>,
    /// Rejected rows that are in the table now.
    #[serde(default)]
    replayed: Vec<RowId>,
}

pub struct Outbox {
    warehouse: Arc<Warehouse>,
    pipeline: PipelineEntry,
    /// Names this pipeline of this very table.
    sender: String,
    writer: FileWriter,
    pub changes: Vec<SchemaChange>,
    pub replayed: Vec<RowId>,
    rejected_table: Option<Table>,
    upkeep: Option<Upkeep>,
}

impl Outbox {
    pub fn new(warehouse: &Arc<Warehouse>, pipeline: &PipelineEntry, table_id: &str) -> Result<Self> {
        let store = warehouse.files(&pipeline.sink.rejected())?;
        let style = Arc::new(freshet_table::DeltaStyle(Vec::new()));
        let layout = Layout { least_part: 0, ..Layout::new(store, style, Compression::SNAPPY) };
        Ok(Self {
            warehouse: Arc::clone(warehouse),
            pipeline: pipeline.clone(),
            sender: format!("{table_id}:{}", pipeline.progress_key),
            writer: FileWriter::new(layout, WRITER_MEMORY),
            changes: Vec::new(),
            replayed: Vec::new(),
            rejected_table: None,
            upkeep: None,
        })
    }

    pub async fn reject(&mut self, source: &str, chunk: &dyn Chunk, faults: &[(u32, Fault)]) -> Result<()> {
        let texts = |text: &dyn Fn(&(u32, Fault)) -> String| -> ArrayRef {
            Arc::new(StringArray::from_iter_values(faults.iter().map(text)))
        };
        let now = TimestampMicrosecondArray::from_value(chrono::Utc::now().timestamp_micros(), faults.len());
        let arrays = vec![
            texts(&|_| source.to_owned()),
            texts(&|(record, _)| chunk.position(*record)),
            texts(&|(record, _)| chunk.payload(*record)),
            texts(&|(_, fault)| fault.reason.clone()),
            Arc::new(now.with_data_type(types::timestamp_ltz())),
        ];
        self.writer.write(types::batch(&rejected::columns(), arrays, faults.len())?).await
    }

    /// The letters for the next commit, given those of the last, which must have been delivered.
    pub async fn seal(&mut self, last: &Letters) -> Result<Letters> {
        let (rejected, changes) = (self.writer.finish().await?, std::mem::take(&mut self.changes));
        let replayed = std::mem::take(&mut self.replayed);
        let number = last.number + i64::from(!rejected.is_empty() || !changes.is_empty() || !replayed.is_empty());
        Ok(Letters { number, rejected, changes, replayed })
    }

    pub async fn deliver(&mut self, letters: &Letters) -> Result<()> {
        self.deliver_history(letters)?;
        if letters.rejected.is_empty() && letters.replayed.is_empty() {
            Ok(())
        } else {
            self.deliver_rejected(letters).await
        }
    }

    pub fn deliver_history(&self, letters: &Letters) -> Result<()> {
        if letters.changes.is_empty() {
            return Ok(());
        }
        let (delivery, pipeline) = (format!("{}:{}", self.sender, letters.number), &self.pipeline);
        self.warehouse.store.add_history(Some(&delivery), &pipeline.sink, Some(&pipeline.name), &letters.changes)
    }

    async fn deliver_rejected(&mut self, letters: &Letters) -> Result<()> {
        let name = self.pipeline.sink.rejected();
        let store = self.warehouse.files(&name)?;
        for file in &letters.rejected {
            match store.head(&exact_path(&file.path)?).await {
                // They were delivered and compacted, or the user has dropped the table.
                Err(object_store::Error::NotFound { .. }) => return Ok(()),
                found => drop(found.map_err(|cause| store_error(format_args!("read `{name}`"), &cause))?),
            }
        }
        let app_id = format!("freshet:rejected:{}", self.sender);
        loop {
            let Some(table) = self.open_rejected_table().await? else { continue };
            let (delivered, columns) = (table.txn(&app_id).await?, table.columns().clone());
            if delivered >= Some(letters.number) {
                return Ok(());
            }
            let mut replayed = remover(table, &letters.replayed).await?;
            let transaction = Transaction {
                files: &letters.rejected,
                removes: replayed.iter_mut().map(|merger| merger as &mut dyn Finder).collect(),
                fence: Some(Fence { app_id: &app_id, from: delivered, to: letters.number }),
                ..Transaction::new("STREAMING UPDATE", &columns)
            };
            if table.commit(transaction).await? == Outcome::Committed {
                if let Some(table) = &mut self.rejected_table {
                    // Files that wait for their delivery look like orphans.
                    let upkeep = self.upkeep.get_or_insert_with(|| Upkeep::new(table.version() - 1, true));
                    upkeep.after_commit(table).await;
                    upkeep.wait().await;
                }
                return Ok(());
            }
        }
    }

    /// `None` if another process has just created it.
    async fn open_rejected_table(&mut self) -> Result<Option<&mut Table>> {
        let (name, columns) = (self.pipeline.sink.rejected(), rejected::columns());
        let is_open = match &mut self.rejected_table {
            Some(table) => table.catch_up().await.is_ok(),
            None => false,
        };
        if !is_open {
            let stored = match self.warehouse.open_table(&name).await? {
                Some(stored) => Some(stored),
                None => {
                    self.warehouse
                        .create_table(&name, &Definition { columns: columns.clone(), ..Definition::default() })
                        .await?
                }
            };
            self.rejected_table = stored.and_then(|stored| stored.table);
        }
        let is_ours =
            |table: &Table| table.columns().starts_with(&columns) && table.definition().partition_by.is_empty();
        if self.rejected_table.as_ref().is_some_and(|table| !is_ours(table)) {
            return Err(Error::new(format!("`{name}` is needed for rejected records, and has other columns"))
                .hint("move that table's log and data files away, or give the pipeline's table another name"));
        }
        Ok(self.rejected_table.as_mut())
    }
}

/// Finds the rejected rows with these ids.
async fn remover(table: &mut Table, ids: &[RowId]) -> Result<Option<Merger>> {
    if ids.is_empty() {
        return Ok(None);
    }
    let matching = Matching::Key(RowId::COLUMNS.map(String::from).into());
    let how = Merging { matching, memory: INDEX_MEMORY, writer_memory: WRITER_MEMORY, parallelism: 1 };
    let (mut merger, columns) = (Merger::new(how, Compression::SNAPPY), table.columns().clone());
    merger.is_frequent = false;
    let inserted = RecordBatch::new_empty(types::schema(&columns));
    let changes =
        ChangeRows { inserted, removed: RowId::batch(ids)?, inserts: vec![false; ids.len()], unchanged: Vec::new() };
    merger.apply(table, changes, &columns).await?;
    merger.flush(table, &columns).await.map(|_| Some(merger))
}
