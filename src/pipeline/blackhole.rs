//! A sink that keeps nothing, for trying a source or timing it. Its positions last as long as the process.

use arrow::{array::RecordBatch, datatypes::Fields};
use async_trait::async_trait;
use freshet_api::{
    Result,
    change::ChangeRows,
    progress::{self, Advance, Progress},
    sink::{Checkpoint, Merging, Outcome, Restored, RowFilter, Sink, StagedFile, Writer},
    types::ColumnPath,
};

pub struct Blackhole {
    columns: Fields,
    progress: Progress,
    note: Option<serde_json::Value>,
}

impl Blackhole {
    pub fn new(columns: Fields) -> Self {
        Self { columns, progress: Progress::new(), note: None }
    }
}

#[async_trait]
impl Sink for Blackhole {
    async fn restore(&mut self) -> Result<Restored> {
        let (columns, progress, note) = (self.columns.clone(), self.progress.clone(), self.note.clone());
        Ok(Restored { table_id: String::new(), columns, progress, note })
    }

    fn writer(&self, _: usize) -> Box<dyn Writer> {
        Box::new(Discard)
    }

    async fn holds_wide_integers(&mut self, _: &ColumnPath) -> Result<bool> {
        Ok(false)
    }

    async fn apply(&mut self, _: ChangeRows, _: &Fields, _: &Merging) -> Result<bool> {
        Ok(false)
    }

    fn clear(&mut self, _: RowFilter) {}

    async fn bookmark(&mut self, advance: &Advance) -> Result<Outcome> {
        progress::apply(&mut self.progress, advance);
        Ok(Outcome::Committed)
    }

    async fn commit(&mut self, checkpoint: Checkpoint) -> Result<Outcome> {
        progress::apply(&mut self.progress, &checkpoint.advance);
        (self.columns, self.note) = (checkpoint.columns, Some(checkpoint.note));
        Ok(Outcome::Committed)
    }
}

struct Discard;

#[async_trait]
impl Writer for Discard {
    async fn write(&mut self, _: RecordBatch) -> Result<()> {
        Ok(())
    }

    fn file_count(&self) -> usize {
        0
    }

    async fn finish(&mut self) -> Result<Vec<StagedFile>> {
        Ok(Vec::new())
    }
}
