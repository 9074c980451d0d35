//! One step of a stateful pipeline: from the changes of its inputs to one commit of its sink.

use std::{sync::atomic::Ordering, time::Instant};

use arrow::datatypes::Fields;
use freshet_api::{
    Result,
    progress::{self, Progress},
    sink::{Checkpoint, ColumnEdits, Outcome},
};

use super::{Compiled, Entry, Stateful, input::Pinned, stage::Staged};
use crate::{
    dynamic::now_micros,
    lookup::Lookups,
    pipeline::{
        flow::{Break, total_lag},
        memory::Memory,
        note::Note,
    },
};

/// What the sink has, as it was last restored or committed.
pub(super) struct Committed {
    pub columns: Fields,
    pub progress: Progress,
    pub note: Note,
    pub entry: Option<Entry>,
}

impl Stateful {
    /// Returns whether it has committed.
    pub(super) async fn checkpoint(
        &mut self,
        compiled: &Compiled,
        last: &mut Committed,
        memory: &Memory,
    ) -> Result<bool, Break> {
        if !self.has_news(compiled, last).await? {
            return Ok(false);
        }
        let (started, mut pinned) = (Instant::now(), Vec::new());
        for input in &mut self.inputs {
            let earlier = last.entry.as_ref().and_then(|entry| entry.input(input.table.id()));
            let own = input.pin(earlier).await?;
            if input.outline.columns_in(&own.table) != input.outline.columns {
                // The next run plans the query again.
                return Err(Break::Fenced);
            }
            pinned.push(own);
        }
        if !pinned.iter().all(|input| input.is_whole) {
            return Ok(false);
        }
        Lookups::follow(&compiled.caches).await?;
        let step = self.decide(compiled, last, &pinned).await?;
        let Staged { entry, columns, files, count } = self.stage_somehow(compiled, last, step, memory).await?;

        let store = self.internal.state()?;
        // Whatever is there before the commit, and not part of it, belongs to runs that the commit fences.
        let mut garbage: Vec<_> =
            freshet_storage::list_all(&store, None).await?.into_iter().map(|file| file.location.to_string()).collect();
        let listed = entry.state.paths();
        garbage.retain(|path| !listed.contains(&**path));
        let (advance, mut note) = (entry.advance(&last.progress)?, self.note_for(&pinned));
        let checkpoint = Checkpoint {
            columns: columns.clone(),
            edits: ColumnEdits::default(),
            files,
            advance: advance.clone(),
            note: note.stamped()?,
        };
        if self.sink.commit(checkpoint).await? == Outcome::Fenced {
            self.activity.count_fenced();
            return Err(Break::Fenced);
        }
        self.activity.commits.record(started.elapsed());
        self.activity.rows_committed.fetch_add(count, Ordering::Relaxed);
        *self.activity.tally.lock() = Some((&note).into());
        progress::apply(&mut last.progress, &advance);
        let earlier = last.entry.replace(entry.clone());
        (last.columns, last.note) = (columns, note);
        self.after_checkpoint.iter().for_each(|listener| listener());

        let _ = freshet_storage::remove_all(&store, &garbage).await;
        if let Err(error) = self.tidy_up(earlier.as_ref(), &entry, pinned).await {
            tracing::warn!("{}: upkeep is put off: {}", self.entry.name, error.message());
        }
        Ok(true)
    }

    /// The last entry, unless the result is to be computed anew.
    pub(super) fn current<'a>(&self, compiled: &Compiled, last: &'a Committed) -> Option<&'a Entry> {
        let is_current = |entry: &&Entry| (&entry.query, &entry.plan) == (&self.definition.logic, &compiled.digest);
        last.entry.as_ref().filter(is_current).filter(|_| last.note.resnapshot.is_none())
    }

    async fn has_news(&mut self, compiled: &Compiled, last: &Committed) -> Result<bool> {
        let Some(entry) = self.current(compiled, last) else { return Ok(true) };
        for input in &mut self.inputs {
            input.table.catch_up().await?;
            if entry.input(input.table.id()).is_none_or(|read| read.table.version != input.table.version()) {
                return Ok(true);
            }
        }
        Ok(entry.due_epochs(self.lifetime, now_micros()) > 0)
    }

    fn note_for(&self, inputs: &[Pinned]) -> Note {
        let mut note = Note::default();
        note.definition = self.definition.clone();
        for input in inputs {
            note.rows_in += input.note.rows_in;
            note.rows_rejected += input.note.rows_rejected;
        }
        note.lag = total_lag(inputs.iter().map(|input| input.note.lag));
        note
    }

    /// Lets go of what the new entry no longer needs.
    async fn tidy_up(&mut self, earlier: Option<&Entry>, entry: &Entry, pinned: Vec<Pinned>) -> Result<()> {
        for (Pinned { table, read, .. }, input) in pinned.into_iter().zip(&mut self.inputs) {
            let then = earlier.and_then(|earlier| earlier.input(table.id()));
            if then.is_none_or(|then| then.table.version != read.table.version) {
                table.pin(&self.reader, read.table.version).await?;
            }
            drop(table);
            let floor = entry.input(&read.table.id).map_or(0, |read| read.floor);
            if input.outline.nature.only_grows && floor > read.floor {
                input.remove_expired(floor).await?;
                self.owes_vacuum.push((read.table.id, input.table.version()));
            } else {
                let is_free =
                    |(id, version): &mut (String, u64)| *id == read.table.id && *version <= read.table.version;
                if self.owes_vacuum.extract_if(.., is_free).count() > 0 {
                    input.vacuum().await?;
                }
            }
        }
        for gone in
            earlier.iter().flat_map(|earlier| &earlier.inputs).filter(|read| entry.input(&read.table.id).is_none())
        {
            if let Some(table) = self.warehouse.open_table(&gone.table.name).await?.and_then(|stored| stored.table) {
                table.unpin(&self.reader).await?;
            }
        }
        if earlier.is_none_or(|earlier| earlier.query != entry.query) {
            let kept: Vec<_> = self.inputs.iter().map(|input| input.name.clone()).collect();
            self.internal.release(&self.identity, &kept).await?;
        }
        Ok(())
    }
}
