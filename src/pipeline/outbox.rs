//! Rejected records and schema history, which belong to a commit but are kept outside its table.
//!
//! They ride in the commit's note as numbered letters, and are delivered after it and again at every start.
//! The number fences each delivery, so that a crash in between neither loses nor repeats one.
//!
//! Daemons with warehouses of their own may write one table. Only the warehouse that staged a letter's rows can
//! deliver them, so the others pass that letter on from commit to commit.

use std::{collections::HashSet, sync::Arc, time::Duration};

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
use crate::{
    catalog::{history::SchemaChange, pipelines::PipelineEntry, warehouse::Warehouse},
    dynamic::now_micros,
};

const WRITER_MEMORY: usize = 4 << 20;
const INDEX_MEMORY: usize = 64 << 20;
/// How long a letter waits for the warehouse that has its rows.
const ROWS_PASSED_ON: Duration = freshet_table::ORPHAN_AGE;
/// How long the members of a group have to copy each other's schema history.
const HISTORY_PASSED_ON: Duration = Duration::from_secs(600);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Letters {
    /// Rises with each commit that has anything to deliver.
    number: i64,
    /// Files in the folder of the table of rejected records.
    rejected: Vec<StagedFile>,
    pub changes: Vec<SchemaChange>,
    /// Rejected rows that are in the table now.
    #[serde(default)]
    replayed: Vec<RowId>,
    /// The id of the table that has those.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    replayed_from: Option<String>,
    #[serde(default)]
    sealed_at_micros: i64,
    /// Those of earlier commits that are passed on, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    earlier: Vec<Letters>,
}

impl Letters {
    fn has_rows(&self) -> bool {
        !self.rejected.is_empty() || !self.replayed.is_empty()
    }

    fn is_empty(&self) -> bool {
        !self.has_rows() && self.changes.is_empty()
    }

    fn with_earlier(&self) -> impl Iterator<Item = &Self> {
        self.earlier.iter().chain([self])
    }
}

pub struct Outbox {
    warehouse: Arc<Warehouse>,
    pipeline: PipelineEntry,
    /// Names this pipeline of this very table.
    sender: String,
    writer: FileWriter,
    pub changes: Vec<SchemaChange>,
    pub replayed: Vec<RowId>,
    /// The number of the last letter whose history this warehouse has.
    heard: i64,
    /// The numbers of the letters whose rows have been delivered here since the last seal.
    delivered: HashSet<i64>,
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
            heard: 0,
            delivered: HashSet::new(),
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

    /// Takes what has come since the last call, which is yet to be sealed.
    pub async fn collect(&mut self) -> Result<Letters> {
        let (rejected, changes) = (self.writer.finish().await?, std::mem::take(&mut self.changes));
        let replayed = std::mem::take(&mut self.replayed);
        let replayed_from = if replayed.is_empty() { None } else { self.rejected_table_id().await? };
        Ok(Letters { rejected, changes, replayed, replayed_from, ..Letters::default() })
    }

    /// Numbers `letters` for the commit after the one that has `last`, which must have been through [`Self::deliver`].
    pub fn seal(&mut self, letters: Letters, last: &Letters, is_shared: bool) -> Letters {
        let now = now_micros();
        self.delivered.retain(|number| last.with_earlier().any(|own| own.number == *number));
        let rest = |own: &Letters| {
            let age = Duration::from_micros((now - own.sealed_at_micros).max(0) as u64);
            let mut rest = Letters { earlier: Vec::new(), ..own.clone() };
            if self.delivered.contains(&own.number) || age > ROWS_PASSED_ON {
                (rest.rejected, rest.replayed) = Default::default();
            }
            if !is_shared || age > HISTORY_PASSED_ON {
                rest.changes.clear();
            }
            Some(rest).filter(|rest| !rest.is_empty())
        };
        let (number, earlier) = (last.number + i64::from(!letters.is_empty()), last.with_earlier().filter_map(rest));
        Letters { number, sealed_at_micros: now, earlier: earlier.collect(), ..letters }
    }

    /// Removes the files of letters whose commit was refused.
    pub async fn withdraw(&mut self, letters: &Letters) {
        let paths: Vec<_> = letters.rejected.iter().map(|file| file.path.clone()).collect();
        if let Ok(store) = self.warehouse.files(&self.pipeline.sink.rejected()) {
            let _ = freshet_storage::remove_all(&store, paths).await;
        }
    }

    pub async fn deliver(&mut self, letters: &Letters) -> Result<()> {
        self.deliver_history(letters)?;
        self.heard = letters.number;
        for own in letters.earlier.iter().chain([letters]) {
            if own.has_rows() && !self.delivered.contains(&own.number) && self.has_rows_of(own).await? {
                self.deliver_rejected(own).await?;
                self.delivered.insert(own.number);
            }
        }
        Ok(())
    }

    pub fn deliver_history(&self, letters: &Letters) -> Result<()> {
        for own in letters.with_earlier().filter(|own| own.number > self.heard && !own.changes.is_empty()) {
            let (delivery, pipeline) = (format!("{}:{}", self.sender, own.number), &self.pipeline);
            self.warehouse.store.add_history(Some(&delivery), &pipeline.sink, Some(&pipeline.name), &own.changes)?;
        }
        Ok(())
    }

    async fn rejected_table_id(&mut self) -> Result<Option<String>> {
        rejected::table_id(&self.warehouse, &self.pipeline.sink).await
    }

    /// If not, they are in another warehouse, or were delivered and compacted, or the user has dropped the table.
    async fn has_rows_of(&mut self, letters: &Letters) -> Result<bool> {
        let name = self.pipeline.sink.rejected();
        let store = self.warehouse.files(&name)?;
        for file in &letters.rejected {
            match store.head(&exact_path(&file.path)?).await {
                Err(object_store::Error::NotFound { .. }) => return Ok(false),
                found => drop(found.map_err(|cause| store_error(format_args!("read `{name}`"), &cause))?),
            }
        }
        Ok(letters.replayed_from.is_none() || letters.replayed_from == self.rejected_table_id().await?)
    }

    async fn deliver_rejected(&mut self, letters: &Letters) -> Result<()> {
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
