//! Commits what a flow has taken.

use std::sync::Arc;

use freshet_api::{
    progress::Advance,
    sink::{Checkpoint, ColumnEdits, Outcome},
};

use super::{Break, Flow, Pending};
use crate::pipeline::writers::Writers;

impl Flow<'_> {
    pub(super) async fn checkpoint(&mut self) -> Result<(), Break> {
        self.checkpoint_with(ColumnEdits::default()).await
    }

    pub(super) async fn checkpoint_with(&mut self, edits: ColumnEdits) -> Result<(), Break> {
        if self.pending.due.is_none() {
            return Ok(());
        }
        let started = std::time::Instant::now();
        let Pending { advance, rows_in, rows_out, rejected, .. } = std::mem::take(&mut self.pending);
        let advance: Advance = std::mem::take(&mut self.idle.advance).into_iter().chain(advance).collect();
        for member in &self.run.pipeline.recipe.input.origin.members {
            if Arc::clone(&member.source).disowns(&advance).await {
                return Err(Break::Fenced);
            }
        }
        let writers = std::mem::replace(&mut self.writers, Writers::new(&*self.run.pipeline.sink, &self.run.memory));
        let files = writers.finish().await?;
        if let Some(outbox) = &mut self.outbox {
            self.note.outbox = outbox.seal(&self.note.outbox).await?;
        }
        self.note.rows_in += rows_in;
        self.note.rows_rejected += rejected;
        self.note.lag = self.lag();
        let (columns, note) = (self.stage.columns.clone(), self.note.stamped()?);
        let checkpoint = Checkpoint { columns, edits, files, advance: advance.clone(), note };
        if self.run.pipeline.sink.commit(checkpoint).await? == Outcome::Fenced {
            return Err(Break::Fenced);
        }
        self.run.activity.commits.record(started.elapsed());
        *self.run.activity.tally.lock() = Some((&self.note).into());
        self.run.committed(advance, rows_out, rejected);
        if let Some(outbox) = &mut self.outbox {
            outbox.deliver(&self.note.outbox).await?;
        }
        Ok(())
    }
}
