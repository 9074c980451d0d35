//! Commits what a flow has taken.

use std::sync::Arc;

use arrow::datatypes::Fields;
use freshet_api::{
    Result,
    progress::Advance,
    sink::{Checkpoint, ColumnEdits, Outcome, StagedFile},
};

use super::{Break, Flow, Pending};
use crate::pipeline::{
    outbox::Letters,
    supervisor::{Goal, Tally},
    writers::Writers,
};

/// What is staged for one commit.
pub(super) struct Parcel {
    pub files: Vec<StagedFile>,
    pub advance: Advance,
    pub letters: Letters,
    pub rows_in: u64,
    pub rejected: u64,
}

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
        let letters = match &mut self.outbox {
            Some(outbox) => outbox.collect().await?,
            None => Letters::default(),
        };
        let parcel = Parcel { files, advance, letters, rows_in, rejected };
        // Only change streams have edits, and they are not shared.
        let committed = match self.sharing {
            Some(_) => self.commit_share(&parcel).await?,
            None => self.commit_whole(&parcel, edits).await?,
        };
        let Some(columns) = committed else {
            self.run.activity.count_fenced();
            if let Some(outbox) = &mut self.outbox {
                outbox.withdraw(&parcel.letters).await;
            }
            return Err(Break::Fenced);
        };
        self.run.activity.commits.record(started.elapsed());
        *self.run.activity.tally.lock() = Some(Tally { lag: self.lag(), ..Tally::from(&self.note) });
        self.run.committed(parcel.advance, rows_out, rejected);
        if let Some(outbox) = &mut self.outbox {
            outbox.deliver(&self.note.outbox).await?;
        }
        // The next run decodes into the columns that other members have added too.
        if columns == self.stage.columns { Ok(()) } else { Err(Break::Fenced) }
    }

    /// Returns the table's columns after the commit, or `None` if anyone else has moved the pipeline.
    async fn commit_whole(&mut self, parcel: &Parcel, edits: ColumnEdits) -> Result<Option<Fields>> {
        if let Some(outbox) = &mut self.outbox {
            self.note.outbox = outbox.seal(parcel.letters.clone(), &self.note.outbox, false);
        }
        self.note.rows_in += parcel.rows_in;
        self.note.rows_rejected += parcel.rejected;
        self.note.lag = self.lag();
        if self.run.pipeline.goal != Goal::Replay {
            (self.note.shares, self.note.hold) = Default::default();
        }
        let (columns, files, advance) = (self.stage.columns.clone(), parcel.files.clone(), parcel.advance.clone());
        let checkpoint = Checkpoint { columns: columns.clone(), edits, files, advance, note: self.note.stamped()? };
        Ok((self.run.pipeline.sink.commit(checkpoint).await? == Outcome::Committed).then_some(columns))
    }
}
