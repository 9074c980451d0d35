//! A Delta table as a pipeline's sink.

use arrow::datatypes::Fields;
use async_trait::async_trait;
use freshet_api::{
    Result,
    sink::{Checkpoint, Outcome, Restored, Sink, Writer},
    types::ColumnPath,
};
use freshet_storage::write::FileWriter;
use parquet::basic::Compression;

use crate::{Fence, Table, Transaction, manifest::Layers};

pub struct DeltaSink {
    table: Table,
    pipeline: String,
    compression: Compression,
    /// What was last restored or committed.
    layers: Layers,
    columns: Fields,
}

impl DeltaSink {
    /// `pipeline` is the key that its progress is stored under.
    pub fn new(table: Table, pipeline: &str, compression: Compression) -> Self {
        let columns = table.columns().clone();
        Self { table, pipeline: pipeline.into(), compression, layers: Layers::default(), columns }
    }

    pub fn table(&mut self) -> &mut Table {
        &mut self.table
    }

    fn app_id(&self) -> String {
        format!("freshet:pipeline:{}", self.pipeline)
    }
}

#[async_trait]
impl Sink for DeltaSink {
    async fn restore(&mut self) -> Result<Restored> {
        self.table.catch_up().await?;
        let (layers, note) = match self.table.txn(&self.app_id()).await? {
            Some(id) => {
                let (layers, note) =
                    Layers::load(self.table.store(), id).await.map_err(|error| self.table.about(error))?;
                (layers, Some(note))
            }
            None => (Layers::default(), None),
        };
        (self.layers, self.columns) = (layers, self.table.columns().clone());
        let (table_id, columns) = (self.table.id().into(), self.columns.clone());
        Ok(Restored { table_id, columns, progress: self.layers.progress(), note })
    }

    fn writer(&self, memory: usize) -> Box<dyn Writer> {
        Box::new(FileWriter::new(self.table.layout(self.compression), memory))
    }

    async fn holds_wide_integers(&mut self, path: &ColumnPath) -> Result<bool> {
        self.table.holds_wide_integers(path).await
    }

    async fn commit(&mut self, checkpoint: Checkpoint) -> Result<Outcome> {
        let Checkpoint { columns, files, advance, note } = checkpoint;
        let manifest = self.layers.write(self.table.store(), &self.pipeline, advance, &note).await?;
        let app_id = self.app_id();
        let transaction = Transaction {
            columns: &columns,
            files: &files,
            fence: Some(Fence { app_id: &app_id, from: self.layers.id(), to: manifest.id }),
            compression: self.compression,
            ..Transaction::new("STREAMING UPDATE", &self.columns)
        };
        let outcome = self.table.commit(transaction).await?;
        match outcome {
            Outcome::Committed => {
                self.layers.push(manifest);
                self.columns = self.table.columns().clone();
            }
            Outcome::Fenced => {
                manifest.discard(self.table.store()).await;
                self.table.discard(&files).await;
            }
        }
        Ok(outcome)
    }
}
