//! Commits what a flow has taken.

use std::{collections::HashSet, sync::Arc};

use freshet_api::sink::{Checkpoint, ColumnEdits, Outcome, StagedFile};

use super::{Break, Flow, Pending};
use crate::pipeline::writers::Writers;

const MANY_PARTITIONS: usize = 100;

impl Flow<'_> {
    pub(super) async fn checkpoint(&mut self) -> Result<(), Break> {
        self.checkpoint_with(ColumnEdits::default()).await
    }

    pub(super) async fn checkpoint_with(&mut self, edits: ColumnEdits) -> Result<(), Break> {
        if self.pending.due.is_none() {
            return Ok(());
        }
        let Pending { advance, rows_in, rows_out, rejected, .. } = std::mem::take(&mut self.pending);
        for member in &self.run.pipeline.recipe.input.origin.members {
            if Arc::clone(&member.source).disowns(&advance).await {
                return Err(Break::Fenced);
            }
        }
        let writers = std::mem::replace(&mut self.writers, Writers::new(&*self.run.pipeline.sink, &self.run.memory));
        let files = writers.finish().await?;
        self.warn_about_partitions(&files);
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
        self.run.committed(advance, rows_out, rejected);
        if let Some(outbox) = &mut self.outbox {
            outbox.deliver(&self.note.outbox).await?;
        }
        Ok(())
    }

    fn warn_about_partitions(&self, files: &[StagedFile]) {
        let name = &self.run.pipeline.entry.name;
        if files.iter().map(|file| &file.partition).collect::<HashSet<_>>().len() > MANY_PARTITIONS {
            tracing::warn!(
                "{name}: one commit writes to more than {MANY_PARTITIONS} partitions, which makes many small files; \
                 partition by something coarser, such as a day"
            );
        }
        if let Some((column, _)) =
            files.iter().flat_map(|file| &file.partition).find(|(_, value)| value.as_deref() == Some(""))
        {
            tracing::warn!(
                "{name}: the partition column `{column}` has an empty string, which Spark and some other readers take for NULL"
            );
        }
    }
}
