//! One step of a stateful pipeline: from the changes of its inputs to one commit of its sink.

use std::{sync::atomic::Ordering, time::Instant};

use arrow::{array::RecordBatch, datatypes::Fields};
use freshet_api::{
    Error, Result,
    progress::{self, Progress},
    sink::{Checkpoint, ColumnEdits, Outcome, RowFilter, StagedFile},
    types::{self, render, widen},
};
use futures::TryStreamExt;

use super::{Compiled, Entry, Stateful, entry::Written, input::Pinned, output::Delivery};
use crate::{
    dynamic::now_micros,
    incremental::{Evaluation, Relation, Runner, Source, State, weights},
    lookup::Lookups,
    pipeline::{flow::Break, memory::Memory, note::Note},
    sql::ast::SqlType,
};

/// What the sink has, as it was last restored or committed.
pub(super) struct Committed {
    pub columns: Fields,
    pub progress: Progress,
    pub note: Note,
    pub entry: Option<Entry>,
}

/// What a checkpoint is to do.
struct Step {
    sources: Vec<Source>,
    /// The next entry, but for its state.
    entry: Entry,
    /// Whether the result is computed from all rows, and not from their changes.
    is_whole: bool,
    /// The last epoch that expires now.
    expires: Option<u64>,
    names_failures: bool,
}

struct Staged {
    entry: Entry,
    columns: Fields,
    files: Vec<StagedFile>,
    count: u64,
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
            pinned.push(input.pin(earlier).await?);
            let retyped = |column: &arrow::datatypes::FieldRef| {
                pinned.last().is_some_and(|own: &Pinned| {
                    types::find(&types::relaxed(own.table.columns()), column.name()).map(|(_, now)| now) != Some(column)
                })
            };
            if input.outline.columns.iter().any(retyped) {
                return Err(Break::Fenced);
            }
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

    async fn has_news(&mut self, compiled: &Compiled, last: &Committed) -> Result<bool> {
        let is_current = |entry: &&Entry| (&entry.query, &entry.plan) == (&self.definition.logic, &compiled.digest);
        let Some(entry) = last.entry.as_ref().filter(is_current).filter(|_| last.note.resnapshot.is_none()) else {
            return Ok(true);
        };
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
        note.lag = crate::pipeline::flow::total_lag(inputs.iter().map(|input| input.note.lag));
        note
    }

    async fn decide(&self, compiled: &Compiled, last: &Committed, pinned: &[Pinned]) -> Result<Step> {
        let mut sources = Vec::new();
        for input in pinned {
            sources.push(Source::new(input.table.clone()).await?);
        }
        let (node, columns) = compiled.plan.result_layout();
        let column = |(own, name): (&arrow::datatypes::FieldRef, &String)| {
            (own.name().clone(), name.clone(), SqlType(own.data_type().clone()))
        };
        let entry = Entry {
            query: self.definition.logic.clone(),
            plan: compiled.digest.clone(),
            inputs: pinned.iter().map(|input| input.read.clone()).collect(),
            is_guest: self.is_guest,
            written: self
                .blueprint
                .keeps_result
                .then(|| Written { node, columns: columns.iter().zip(&compiled.names).map(column).collect() }),
            ..last.entry.clone().unwrap_or_default()
        };
        let mut step = Step { sources, entry, is_whole: true, expires: None, names_failures: false };
        let reason = match &last.entry {
            _ if last.note.resnapshot.is_some() || last.progress.is_empty() => return Ok(step),
            Some(earlier) if earlier.query == step.entry.query => {
                self.find_changes(compiled, earlier, &mut step).await?
            }
            _ => Some("its query has changed".into()),
        };
        match reason {
            Some(reason) if step.entry.has_expired => Err(Error::new(format!(
                "the result has to be computed anew, since {reason}, and some of its inputs have expired"
            ))
            .hint("ALTER PIPELINE .. RESNAPSHOT replaces it by the result of what the sources still have")),
            Some(reason) => {
                self.warn_of_recomputing(&reason);
                Ok(step)
            }
            None => {
                let due = step.entry.due_epochs(self.lifetime, now_micros());
                if let Some(epoch) = step.entry.epochs.drain(..due).next_back() {
                    for read in &mut step.entry.inputs {
                        read.floor = epoch.arrivals.get(&read.table.id).copied().unwrap_or(read.floor);
                    }
                    (step.expires, step.entry.has_expired) = (Some(epoch.number), true);
                }
                Ok(Step { is_whole: false, ..step })
            }
        }
    }

    fn warn_of_recomputing(&self, reason: &str) {
        let whose = if self.is_guest { "the rows that it has written" } else { "all rows of its table" };
        tracing::warn!("{}: {reason}, so its result is recomputed, and replaces {whose}", self.entry.name);
    }

    /// Gives each source its changes, or returns why they do not lead from the last result to the next.
    async fn find_changes(&self, compiled: &Compiled, earlier: &Entry, step: &mut Step) -> Result<Option<String>> {
        for (number, (input, now)) in self.inputs.iter().zip(&step.entry.inputs).enumerate() {
            let then = earlier
                .inputs
                .get(number)
                .filter(|then| then.table.id == now.table.id && then.table.version <= now.table.version);
            let reason = match then {
                Some(then) => {
                    let read = compiled.plan.top.columns_read(number).into();
                    input.find_changes(&mut step.sources[number], now, then, &read).await?
                }
                None if input.landing.is_some()
                    && earlier.inputs.iter().any(|then| then.table.name == now.table.name) =>
                {
                    return Err(input.lost());
                }
                None => Some(format!("`{}` was replaced", input.outline.name)),
            };
            if reason.is_some() {
                return Ok(reason);
            }
        }
        Ok((earlier.plan != step.entry.plan).then(|| "the plan of its query has changed".into()))
    }

    /// Tries other ways where the first one fails.
    async fn stage_somehow(
        &mut self,
        compiled: &Compiled,
        last: &Committed,
        mut step: Step,
        memory: &Memory,
    ) -> Result<Staged, Break> {
        let can_recompute = !step.entry.has_expired
            && !compiled.plan.has_first_values()
            && (self.blueprint.keeps_result || !(self.is_guest || self.is_shared));
        let mut fell_back = None;
        loop {
            let error = match self.stage(compiled, last, &step, memory).await {
                Ok(staged) => {
                    fell_back
                        .iter()
                        .for_each(|why| self.warn_of_recomputing(&format!("following the change failed ({why})")));
                    return Ok(staged);
                }
                Err(error) if error.is_transient() && !error.is_missing_file() => return Err(error.into()),
                Err(error) => error,
            };
            // This drops what the sink was given. It also shows a rival, whose commit may have removed the state.
            if Entry::read(&self.sink.restore().await?.progress)? != last.entry {
                return Err(Break::Fenced);
            }
            // A join's condition meets rows that never stood together, so it can fail where the query would not.
            if !step.is_whole && can_recompute {
                (step.is_whole, fell_back) = (true, Some(error.message()));
            } else if error.is_out_of_memory() && compiled.planner.join_by_sorting() {
                continue;
            } else if step.names_failures || error.is_out_of_memory() {
                let cure = error.cure().unwrap_or("nothing of this checkpoint is written; mend the query, as with TRY_CAST or NULLIF, and run it again").to_owned();
                return Err(error.hint(cure).permanent().into());
            }
            step.names_failures = !error.is_out_of_memory();
        }
    }

    /// The columns that the sink is to have. A table that holds just the result takes those of an edited query.
    fn columns_for(&self, compiled: &Compiled, stored: &Fields, is_whole: bool) -> Fields {
        let (wanted, fits) =
            (&compiled.columns, |columns: &Fields| columns == stored || self.sink.check_columns(columns).is_ok());
        let same = |own: &arrow::datatypes::FieldRef| {
            types::find(stored, own.name())
                .map(|(_, old)| old)
                .filter(|old| old.data_type() == own.data_type())
                .unwrap_or(own)
                .clone()
        };
        let exact: Fields = wanted.iter().map(same).collect();
        if wanted.is_empty() || !is_whole {
            stored.clone()
        } else if !self.is_guest && fits(&exact) {
            exact
        } else {
            widen::fields(stored, wanted, &mut Vec::new(), &|_, own, _| Ok(own.clone()))
                .unwrap_or_else(|_| stored.clone())
        }
    }

    async fn stage(&mut self, compiled: &Compiled, last: &Committed, step: &Step, memory: &Memory) -> Result<Staged> {
        let (plan, mut entry) = (&compiled.plan, step.entry.clone());
        let mut runner = Runner::new(compiled.planner.context.state());
        runner.names_failures = step.names_failures;
        compiled.floors.iter().zip(&entry.inputs).for_each(|(floor, read)| floor.store(read.floor, Ordering::Relaxed));
        let mut state = State::new(self.internal.state()?, std::mem::take(&mut entry.state));
        let columns = self.columns_for(compiled, &last.columns, step.is_whole);
        let mut old = None;
        if step.is_whole {
            old = self.take_back(last, &state, &runner).await?;
            (state.files, entry.epochs, entry.has_expired) = Default::default();
        }
        if step.is_whole || step.sources.iter().any(|source| source.changed_rows() > 0) {
            entry.note_arrivals(self.lifetime, now_micros());
        }
        (state.epoch, state.has_expired) = (entry.epoch, entry.has_expired);
        if let Some(epoch) = step.expires {
            state.expire(plan, epoch, &runner).await?;
        }
        let (key, zone) = (&self.blueprint.key, &self.blueprint.zone);
        let mut delivery = Delivery {
            sink: &mut *self.sink,
            memory,
            output: self.output,
            columns: &columns,
            key,
            zone,
            files: Vec::new(),
            count: 0,
        };
        let mut evaluation = match step.is_whole {
            true => Evaluation::from_scratch(&plan.top, &step.sources, state, &runner).await?,
            false => Evaluation::resume(&plan.top, &step.sources, state, &mut runner),
        };
        let (rows, removes) = result_of(&mut evaluation, compiled, step.is_whole, key).await?;
        let (runner, names) = (evaluation.runner, &compiled.names);
        let delivered = async {
            match (rows, old) {
                (None, _) => Ok(()),
                (Some(rows), Some((old, old_names))) => {
                    let (old, new) =
                        (delivery.conform(&old, &old_names)?, delivery.conform(&rows.hold(runner).await?, names)?);
                    delivery.replace(&old, &new).await
                }
                (Some(change), None) if removes => {
                    let change = weights::net(change.hold(runner).await?)?;
                    let side = |weight| delivery.conform(&weights::side(&change, weight)?, names);
                    let (old, new) = (side(-1)?, side(1)?);
                    delivery.replace(&old, &new).await
                }
                (Some(rows), None) => delivery.add(rows.stream(runner).await?, names).await,
            }
        };
        let (delivered, stored) = futures::join!(delivered, evaluation.store(&plan.top));
        delivered.and(stored)?;
        evaluation.settle_indexes(self.indexing).await?;
        entry.state = evaluation.into_files();
        let Delivery { files, count, .. } = delivery;
        Ok(Staged { entry, columns, files, count })
    }

    /// Has the next commit empty the sink. A guest gets the rows that it has written instead, with their columns' names.
    async fn take_back(
        &mut self,
        last: &Committed,
        state: &State,
        runner: &Runner,
    ) -> Result<Option<(RecordBatch, Vec<String>)>> {
        let unknown = || {
            Error::new("its result has to be replaced, and it cannot tell which rows of the sink it has written").hint(
                "remove those rows, and give it another 'pipeline.name', under which it writes the whole result anew",
            )
        };
        match last.entry.as_ref().and_then(|entry| entry.written.as_ref()) {
            Some(Written { node, columns }) => {
                let stored = columns.iter().map(|(name, _, own)| types::nullable(name, own.0.clone())).collect();
                let rows = state.rows_of(*node, stored, runner).await;
                let rows = rows.map_err(|error| if error.is_missing_file() { unknown() } else { error })?;
                Ok(Some((rows, columns.iter().map(|(_, name, _)| name.clone()).collect())))
            }
            None if last.progress.is_empty() => Ok(None),
            None if self.is_guest || self.is_shared => Err(unknown()),
            None => {
                self.sink.clear(RowFilter::default());
                Ok(None)
            }
        }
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
            } else if self
                .owes_vacuum
                .extract_if(.., |(id, version)| *id == read.table.id && *version <= read.table.version)
                .count()
                > 0
            {
                input.vacuum().await?;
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
            (self.release_unused)().await?;
        }
        Ok(())
    }
}

/// All rows of the result, or else its change, and whether that can remove any.
async fn result_of(
    evaluation: &mut Evaluation<'_>,
    compiled: &Compiled,
    is_whole: bool,
    key: &[String],
) -> Result<(Option<Relation>, bool)> {
    let plan = &compiled.plan;
    if let Some(repeated) = &plan.repeated_keys {
        let keys = match is_whole {
            true => {
                evaluation
                    .result(repeated)
                    .await?
                    .stream(evaluation.runner)
                    .await?
                    .try_filter(|rows| std::future::ready(rows.num_rows() > 0))
                    .try_next()
                    .await?
            }
            false => {
                evaluation.netted_change(&plan.result).await?;
                evaluation.netted_change(repeated).await?.map(|change| weights::side(&change, 1)).transpose()?
            }
        };
        if let Some(keys) = keys.filter(|keys| keys.num_rows() > 0) {
            let key = render::json_row(&crate::query::relabel(&keys, key)?, 0);
            return Err(Error::new(format!(
                "the query gives several rows with the key {key}, and the sink can hold only one"
            ))
            .hint("choose one of them with ROW_NUMBER, or give the sink a key that tells them apart"));
        }
    }
    Ok(match is_whole {
        true => (Some(evaluation.result(&plan.result).await?), false),
        false => {
            evaluation.change(&plan.result).await?.map_or((None, false), |change| (Some(change.rows), change.removes))
        }
    })
}
