//! A table as a pipeline's sink.

use std::collections::BTreeMap;

use arrow::datatypes::Fields;
use async_trait::async_trait;
use freshet_api::{
    Result,
    change::ChangeRows,
    progress::{self, Advance},
    sink::{Checkpoint, Merging, Offer, Outcome, Restored, RowFilter, Sink, StagedFile, Writer},
    types::ColumnPath,
};
use freshet_storage::{partition, write::FileWriter};
use parquet::basic::Compression;

use crate::{
    Fence, Finder, Merger, Table, Transaction, Upkeep, bookmark,
    manifest::{self, Layers},
    removal::Filtered,
    rewrite::Rewritten,
};

pub struct TableSink {
    table: Table,
    pipeline: String,
    compression: Compression,
    /// What was last restored or committed.
    layers: Layers,
    /// What the bookmark adds to it.
    bookmarked: Advance,
    columns: Fields,
    merger: Option<Merger>,
    cleared: Option<Filtered>,
    /// What a commit that was overtaken has written again for a wider type.
    rewritten: Rewritten,
    upkeep: Upkeep,
    does_upkeep: bool,
    options: Option<BTreeMap<String, String>>,
}

impl TableSink {
    /// `pipeline` is the key that its progress is stored under.
    pub fn new(table: Table, pipeline: &str, compression: Compression) -> Self {
        let (columns, upkeep, layers) =
            (table.columns().clone(), Upkeep::new(table.version(), false), Layers::default());
        let ((bookmarked, merger, cleared, rewritten, options), pipeline) = (Default::default(), pipeline.into());
        Self {
            table,
            pipeline,
            compression,
            layers,
            bookmarked,
            columns,
            merger,
            cleared,
            rewritten,
            upkeep,
            does_upkeep: true,
            options,
        }
    }

    /// Gives the table these options. Where there is only one writer, that waits until this sink is it.
    pub async fn set_options(&mut self, options: &BTreeMap<String, String>) -> Result<()> {
        self.options = Some(options.clone());
        if self.table.kind == crate::Kind::Hudi { Ok(()) } else { self.store_options().await }
    }

    async fn store_options(&mut self) -> Result<()> {
        if let Some(options) = self.options.as_ref().filter(|options| self.table.metadata.options() != **options) {
            let columns = self.table.columns().clone();
            self.table
                .commit(Transaction { options: Some(options), ..Transaction::new("SET TBLPROPERTIES", &columns) })
                .await?;
        }
        self.options = None;
        Ok(())
    }

    /// If it is fenced, it returns the files that were staged.
    async fn publish(&mut self, checkpoint: Checkpoint) -> Result<Option<Vec<StagedFile>>> {
        let Checkpoint { columns, edits, mut files, advance, note } = checkpoint;
        let advance = std::mem::take(&mut self.bookmarked).into_iter().chain(advance).collect();
        let (mut cleared, mut removes) = (self.cleared.take(), Vec::<&mut dyn Finder>::new());
        removes.extend(cleared.as_mut().map(|cleared| cleared as &mut dyn Finder));
        if let Some(merger) = self.merger.as_mut().filter(|merger| !merger.is_empty()) {
            if *self.table.columns() != self.columns {
                merger.spoil();
            }
            files.extend(merger.flush(&mut self.table, &columns).await?);
            removes.extend(merger.reads_table().then_some(merger as &mut dyn Finder));
        }
        partition::warn_about(self.table.name(), &files);
        let manifest = self.layers.write(&self.table.side_store(), &self.pipeline, advance, &note).await?;
        let app_id = manifest::app_id(&self.pipeline);
        let transaction = Transaction {
            columns: &columns,
            edits: &edits,
            removes,
            files: &files,
            fence: Some(Fence { app_id: &app_id, from: self.layers.id(), to: manifest.id }),
            compression: self.compression,
            ..Transaction::new("STREAMING UPDATE", &self.columns)
        };
        if self.table.commit_with(transaction, &mut self.rewritten).await? == Outcome::Fenced {
            manifest.discard(&self.table.side_store()).await;
            return Ok(Some(files));
        }
        self.layers.push(&self.table.side_store(), manifest).await;
        self.columns = self.table.columns().clone();
        self.merger.iter_mut().for_each(|merger| merger.committed(&self.table));
        if self.does_upkeep {
            self.upkeep.after_commit(&mut self.table).await;
        }
        Ok(None)
    }
}

#[async_trait]
impl Sink for TableSink {
    async fn claim(&mut self) -> Result<()> {
        self.table.claim().await?;
        self.store_options().await
    }

    async fn restore(&mut self) -> Result<Restored> {
        self.merger.iter_mut().for_each(Merger::reset);
        let (layers, note) = Layers::latest(&mut self.table, &self.pipeline).await?;
        (self.layers, self.columns, self.cleared) = (layers, self.table.columns().clone(), None);
        let (table_id, columns) = (self.table.id().into(), self.columns.clone());
        let mut progress = self.layers.progress();
        self.bookmarked = bookmark::read(&self.table, &self.pipeline, &progress).await?;
        progress::apply(&mut progress, &self.bookmarked);
        Ok(Restored { table_id, columns, progress, note })
    }

    fn writer(&self, memory: usize) -> Box<dyn Writer> {
        Box::new(FileWriter::new(self.table.layout(self.compression), memory))
    }

    fn check_columns(&self, columns: &Fields) -> Result<()> {
        let change = Transaction { columns, ..Transaction::new("", self.table.columns()) };
        self.table.format.iter().try_for_each(|format| format.keeps_files(&change).map(drop))
    }

    async fn holds_wide_integers(&mut self, path: &ColumnPath) -> Result<bool> {
        self.table.holds_wide_integers(path).await
    }

    async fn apply(&mut self, changes: ChangeRows, columns: &Fields, how: &Merging) -> Result<bool> {
        let merger = self.merger.get_or_insert_with(|| Merger::new(how.clone(), self.compression));
        merger.how = how.clone();
        if self.cleared.as_ref().is_some_and(|cleared| cleared.filter.is_all()) {
            merger.start_empty();
        }
        if *self.table.columns() != self.columns {
            merger.spoil();
        }
        merger.apply(&mut self.table, changes, columns).await
    }

    fn clear(&mut self, rows: RowFilter) {
        self.cleared = Some(Filtered::new(rows));
    }

    async fn commit(&mut self, checkpoint: Checkpoint) -> Result<Outcome> {
        self.does_upkeep = true;
        let Some(files) = self.publish(checkpoint).await? else { return Ok(Outcome::Committed) };
        self.withdraw(&files).await;
        Ok(Outcome::Fenced)
    }

    async fn offer(&mut self, checkpoint: Checkpoint, does_upkeep: bool) -> Result<Offer> {
        self.does_upkeep = does_upkeep;
        // Copies for a wider type outlast a commit that only asks the others to wait for them.
        let kept = checkpoint.advance.is_empty().then(|| std::mem::take(&mut self.rewritten));
        let fenced = self.publish(checkpoint).await?;
        if let Some(kept) = kept {
            let dropped = std::mem::replace(&mut self.rewritten, kept);
            self.table.discard_paths(&dropped.paths).await;
        }
        if fenced.is_none() {
            return Ok(Offer::Committed);
        }
        let has_moved = self.table.txn(&manifest::app_id(&self.pipeline)).await? != self.layers.id();
        Ok(if has_moved || *self.table.columns() != self.columns { Offer::Overtaken } else { Offer::Refused })
    }

    async fn withdraw(&mut self, files: &[StagedFile]) {
        self.table.discard_paths(&std::mem::take(&mut self.rewritten).paths).await;
        self.table.discard(files).await;
    }

    async fn bookmark(&mut self, advance: &Advance) -> Result<Outcome> {
        if Layers::latest(&mut self.table, &self.pipeline).await?.0.id() != self.layers.id() {
            return Ok(Outcome::Fenced);
        }
        if !advance.is_empty() {
            self.bookmarked.extend(advance.clone());
            bookmark::write(&self.table, &self.pipeline, &self.layers.progress(), &self.bookmarked).await?;
        }
        Ok(Outcome::Committed)
    }

    async fn settle(&mut self) {
        if !self.does_upkeep {
            return self.upkeep.wait().await;
        }
        self.upkeep.settle(&mut self.table).await;
        // The next run then starts with an index that lacks little. No change waits now, so it has their memory.
        if let Some(merger) = self.merger.as_mut().filter(|merger| merger.how.matching.is_keyed())
            && let Ok(_lease) = self.table.catch_up_leased().await
            && let Err(error) = merger.catch_up_index(&mut self.table, merger.how.memory / 2).await
        {
            tracing::warn!("{}: {}", self.table.name(), error.message());
        }
    }
}
