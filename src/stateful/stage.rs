//! Computes a checkpoint's rows and state, and hands them to the sink and the store.

use std::sync::atomic::Ordering;

use arrow::{array::RecordBatch, datatypes::Fields};
use freshet_api::{
    Error, Result,
    sink::{RowFilter, StagedFile},
    types::{self, render, widen},
};
use futures::TryStreamExt;

use super::{
    Compiled, Entry, Stateful, checkpoint::Committed, decide::Step, entry::Written, output::Delivery, unknown_rows,
};
use crate::{
    dynamic::now_micros,
    incremental::{Evaluation, Indexing, Relation, Runner, State, weights},
    pipeline::{flow::Break, memory::Memory},
    query::relabel,
};

const MEND: &str =
    "nothing of this checkpoint is written; mend the query, as with TRY_CAST or NULLIF, and run it again";

pub(super) struct Staged {
    pub entry: Entry,
    pub columns: Fields,
    pub files: Vec<StagedFile>,
    pub count: u64,
}

impl Stateful {
    /// Tries other ways where the first one fails.
    pub(super) async fn stage_somehow(
        &mut self,
        compiled: &Compiled,
        last: &Committed,
        mut step: Step,
        memory: &Memory,
    ) -> Result<Staged, Break> {
        let can_recompute = !step.entry.has_expired
            && !compiled.plan.has_first_values()
            && (self.blueprint.keeps_result || self.owns_sink()?);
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
                let cure = error.cure().unwrap_or(MEND).to_owned();
                return Err(error.hint(cure).permanent().into());
            }
            step.names_failures = !error.is_out_of_memory();
        }
    }

    /// Another pipeline can join at any time.
    fn owns_sink(&self) -> Result<bool> {
        Ok(!self.is_guest && self.warehouse.store.pipelines_beside(&self.entry)?.is_empty())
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
                // A table may have lost some of the old rows, as by TRUNCATE, so none is taken to be there still.
                (Some(rows), Some((old, old_names))) if !delivery.output.is_topic => {
                    let old = delivery.conform(&old, &old_names)?;
                    delivery.apply(&old, false).await?;
                    delivery.add(rows.stream(runner).await?, names).await
                }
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
        let (delivered, stored) = futures::join!(delivered, evaluation.store());
        delivered.and(stored)?;
        evaluation.settle_indexes(Indexing::Auto).await?;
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
        match last.entry.as_ref().and_then(|entry| entry.written.as_ref()) {
            Some(Written { node, columns }) => {
                let stored = columns.iter().map(|(name, _, own)| types::nullable(name, own.0.clone())).collect();
                let rows = state.rows_of(*node, stored, runner).await;
                let rows = rows.map_err(|error| if error.is_missing_file() { unknown_rows() } else { error })?;
                Ok(Some((rows, columns.iter().map(|(_, name, _)| name.clone()).collect())))
            }
            None if last.progress.is_empty() => Ok(None),
            None if !self.owns_sink()? => Err(unknown_rows()),
            None => {
                self.sink.clear(RowFilter::default());
                Ok(None)
            }
        }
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
            let key = render::json_row(&relabel(&keys, key)?, 0);
            return Err(Error::new(format!(
                "the query gives several rows with the key {key}, and the sink can hold only one"
            ))
            .hint("choose one of them with ROW_NUMBER, or give the sink a key that tells them apart"));
        }
    }
    if is_whole {
        return Ok((Some(evaluation.result(&plan.result).await?), false));
    }
    let change = evaluation.change(&plan.result).await?;
    for tally in &plan.tallies {
        evaluation.change(tally).await?;
    }
    Ok(change.map_or((None, false), |change| (Some(change.rows), change.removes)))
}
