//! Takes a chunk's records in order. One that changes the table or stops the pipeline cuts the chunk in two.

use std::{
    collections::HashSet,
    ops::Range,
    sync::{Arc, atomic::Ordering},
};

use arrow::datatypes::Fields;
use freshet_api::{
    Error, Result,
    shape::Shape,
    source::{Chunk, Fault},
    types::count_fields,
};

use super::{Break, Flow, Next};
use crate::{
    pipeline::{
        options::ERRORS_MODE,
        process::{Halt, Output, Processed, Sighting, process},
        source_tables::{Carrier, SourceTables},
        supervisor::Goal,
    },
    sql::ast::quote_string,
};

/// A commit comes early when it would otherwise list more files than this.
const MAX_FILES_PER_COMMIT: usize = 4096;
const MAX_REPLAYS_PER_COMMIT: usize = 10_000;
const MAX_CELLS: usize = 1 << 20;
const REJECTS_WARNED_OF_PER_COMMIT: u64 = 5;

/// A chunk, and the name of its source for people.
#[derive(Clone, Copy)]
struct Records<'a> {
    chunk: &'a dyn Chunk,
    source: &'a str,
}

impl Flow<'_> {
    /// How many are decoded at a time. A record takes room in every column, however few of them it fills.
    pub(super) fn most_records(&self) -> u32 {
        (MAX_CELLS / count_fields(&self.stage.shape.columns).max(1)).max(1) as u32
    }

    /// `result` is that of processing all its records under the current stage, if that has been done.
    pub(super) async fn take_chunk(
        &mut self,
        member: usize,
        chunk: &dyn Chunk,
        mut result: Option<Result<Processed>>,
    ) -> Result<Next, Break> {
        let recipe = Arc::clone(&self.run.pipeline.recipe);
        let source = format!("{}.{}", recipe.input.origin.members[member].catalog, chunk.origin());
        let (records, carrier) = (Records { chunk, source: &source }, Carrier { member, name: chunk.origin() });
        let (mut start, mut cut) = (0, None::<(u32, Sighting)>);
        self.is_inside_transaction = chunk.is_inside_transaction();
        // Halved until it ends at the first record whose columns the sink refuses.
        let mut limit = None;
        loop {
            let end = cut.as_ref().map_or(chunk.record_count(), |(record, _)| *record);
            let limited = Some(limit.take().unwrap_or(start + self.most_records())).filter(|limit| *limit < end);
            let end = limited.unwrap_or(end);
            let processed = match result.take().filter(|_| limited.is_none()) {
                Some(result) => result,
                None => process(&recipe, &self.stage, (member, chunk), start..end).await,
            };
            let mut processed = match processed {
                Ok(processed) => processed,
                Err(error) => return Ok(Next::Fail(error)),
            };
            let tables = match self.look_ahead(carrier, &processed) {
                Ok(tables) => tables,
                Err(eventful) => {
                    cut = Some(eventful);
                    continue;
                }
            };
            if let Err(error) = self.check_columns(&processed.stage.columns) {
                if self.pending.is_reloading || end == start {
                    return Err(error.into());
                } else if end - start > 1 {
                    limit = Some(start + (end - start) / 2);
                    continue;
                }
                match self.stop_at(records, start, Halt::Refused(error)).await? {
                    Next::GoOn => start += 1,
                    next => return Ok(next),
                }
                continue;
            }
            if !self.adopt(&processed.stage, Some(&source)).await? {
                continue;
            }
            self.tables = tables;
            let halt = processed.halt.take();
            let taken = start..halt.as_ref().map_or(end, |(record, _)| *record);
            self.withdraw_rejections(chunk, taken.clone(), &processed.rejected);
            self.take_rows(records, processed, taken.end).await?;
            let (record, halt) = match (halt, cut.take()) {
                (Some(halt), _) => halt,
                (None, later) if limited.is_some() => {
                    (start, cut) = (end, later);
                    continue;
                }
                (None, None) => return Ok(Next::GoOn),
                (None, Some((record, sighting))) => match self.decide(carrier, &sighting) {
                    Err(error) => (record, Halt::Refused(error)),
                    Ok(evolved) => {
                        start = record + u32::from(matches!(sighting, Sighting::Notice(_)));
                        if let Some(evolved) = evolved {
                            self.follow(evolved, &source, chunk.advance(start)?).await?;
                        }
                        continue;
                    }
                },
            };
            let halt = self.deeper_cause(carrier, chunk, record).map_or(halt, Halt::Refused);
            match self.stop_at(records, record, halt).await? {
                Next::GoOn => start = record + 1,
                next => return Ok(next),
            }
        }
    }

    /// What is known of the source's tables after these records, or else the first one that needs a decision.
    fn look_ahead(&self, carrier: Carrier, processed: &Processed) -> Result<SourceTables, (u32, Sighting)> {
        let mut tables = self.tables.clone();
        for (record, sighting) in &processed.sightings {
            match self.consider(&tables, carrier, sighting) {
                Ok(None) => {}
                Ok(Some((table, changes))) if changes.is_empty() => tables.put(table),
                _ => return Err((*record, sighting.clone())),
            }
        }
        Ok(tables)
    }

    /// A record often fails because it is of another table, with other columns and another key.
    fn deeper_cause(&self, carrier: Carrier, chunk: &dyn Chunk, record: u32) -> Option<Error> {
        let recipe = &self.run.pipeline.recipe;
        let open = Arc::new(Shape::new(&Fields::empty(), Arc::new(recipe.input.open_rules())));
        let changes = chunk.decode(&open, &[record]).ok()?.changes?;
        self.tables.meet(recipe, carrier, &changes.headings[*changes.heading_of.first()? as usize]).err()
    }

    /// A record that a resnapshot accepts must no longer be there to be replayed.
    fn withdraw_rejections(&mut self, chunk: &dyn Chunk, taken: Range<u32>, still_bad: &[(u32, Fault)]) {
        let Some(outbox) = self.outbox.as_mut().filter(|_| !self.rejected_before.is_empty()) else { return };
        let still_bad: HashSet<_> = still_bad.iter().map(|(record, _)| *record).collect();
        for record in taken.filter(|record| !still_bad.contains(record)) {
            outbox.replayed.extend(self.rejected_before.rows_of(chunk, record).cloned());
        }
    }

    /// Takes what became of the records before `end`.
    async fn take_rows(&mut self, records: Records<'_>, processed: Processed, end: u32) -> Result<(), Break> {
        let Processed { stage, output, rows_in, rejected, .. } = processed;
        let is_replayed =
            self.run.pipeline.goal == Goal::Replay && rejected.is_empty() && end == records.chunk.record_count();
        self.reject(records, rejected).await?;
        self.pending.rows_in += rows_in as u64;
        self.run.activity.rows_read.fetch_add(rows_in as u64, Ordering::Relaxed);
        let mut is_due = match output {
            Output::Appended(rows) => {
                self.pending.rows_out += rows.num_rows() as u64;
                self.writers.write(self.run.pipeline.sink.admit(rows)?).await?;
                self.writers.file_count() > MAX_FILES_PER_COMMIT
            }
            Output::Changes(changes) if changes.inserts.is_empty() => false,
            Output::Changes(changes) => {
                self.pending.rows_out += rows_in as u64;
                let matching = stage.matching(&self.run.pipeline.recipe)?;
                self.run.pipeline.sink.apply(changes, &stage.columns, &self.run.memory.merging(matching)).await?
            }
        };
        if let Some(outbox) = self.outbox.as_mut().filter(|_| is_replayed) {
            outbox.replayed.push(serde_json::from_str(&records.chunk.payload(0)).map_err(Error::internal)?);
            is_due |= outbox.replayed.len() >= MAX_REPLAYS_PER_COMMIT;
            self.touch();
        }
        let remembered = self.tables.save()?;
        self.advance(remembered.into_iter().chain(records.chunk.advance(end)?).collect());
        if is_due && self.is_inside_transaction && records.chunk.insists_on_transaction() {
            self.pending.due = Some(tokio::time::Instant::now());
        } else if is_due {
            self.checkpoint().await?;
        }
        Ok(())
    }

    async fn reject(&mut self, Records { chunk, source }: Records<'_>, mut faults: Vec<(u32, Fault)>) -> Result<()> {
        faults.retain(|(record, _)| !self.rejected_before.has(chunk, *record));
        let (name, is_replay) = (&self.run.pipeline.entry.name, self.run.pipeline.goal == Goal::Replay);
        let so_far = if is_replay {
            self.run.activity.rows_still_bad.fetch_add(faults.len() as u64, Ordering::Relaxed)
        } else {
            self.pending.rejected
        };
        for (record, fault) in faults.iter().take(REJECTS_WARNED_OF_PER_COMMIT.saturating_sub(so_far) as usize) {
            let verdict = if is_replay { "still bad:" } else { "rejected" };
            tracing::warn!("{name}: {verdict} {}: {}", chunk.position(*record), fault.reason);
        }
        if is_replay || faults.is_empty() {
            return Ok(());
        }
        self.pending.rejected += faults.len() as u64;
        match &mut self.outbox {
            Some(outbox) => outbox.reject(source, chunk, &faults).await,
            None => Ok(()),
        }
    }

    /// Stops at a record, unless the user has had it set aside.
    async fn stop_at(&mut self, records: Records<'_>, record: u32, halt: Halt) -> Result<Next, Break> {
        let (chunk, goal) = (records.chunk, self.run.pipeline.goal);
        let (position, reason) = (
            chunk.position(record),
            match &halt {
                Halt::BadRecord(fault) => fault.reason.clone(),
                Halt::Refused(error) => error.message(),
            },
        );
        let is_skipped = goal != Goal::Replay && self.note.take_skip(&position);
        if is_skipped || goal == Goal::Replay || self.rejected_before.has(chunk, record) {
            self.reject(records, vec![(record, reason.into())]).await?;
            self.advance(chunk.advance(record + 1)?);
            return Ok(if is_skipped && goal == Goal::Skip && self.note.resnapshot.is_none() {
                Next::End
            } else {
                Next::GoOn
            });
        }
        // The source has reported how far its reader is, which is past this point.
        self.lags.fill(None);
        let kept = if self.pending.is_snapshot {
            "the table keeps its rows until the RESNAPSHOT is through"
        } else {
            "all before it is committed"
        };
        if self.pending.is_snapshot {
            self.give_up_snapshot().await?;
        }
        if self.note.halt_at(&position) {
            self.touch();
        }
        let name = freshet_api::types::quote_name(&self.run.pipeline.entry.name);
        let error = match halt {
            Halt::Refused(error) => error,
            Halt::BadRecord(_) if self.outbox.is_none() => Error::new(format!("bad record: {reason}")).hint(format!(
                "mend the record, or pass over it with /*+ OPTIONS('{}' = 'reject') */",
                ERRORS_MODE.key
            )),
            Halt::BadRecord(_) => Error::new(format!("bad record: {reason}")).hint(format!(
                "{kept}; mend the cause, or set the record aside with ALTER PIPELINE {name} SKIP {}, \
                 or all such records with '{}' = 'reject'",
                quote_string(&position),
                ERRORS_MODE.key
            )),
        };
        Ok(Next::Fail(error.place(position)))
    }
}
