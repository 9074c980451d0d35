//! Whether a checkpoint can go on from the last one, and what expires in it.

use freshet_api::{Error, Result};

use super::{Compiled, Entry, START_ANEW, Stateful, checkpoint::Committed, entry::Written, input::Pinned};
use crate::{dynamic::now_micros, incremental::Source, sql::ast::SqlType};

/// What a checkpoint is to do.
pub(super) struct Step {
    pub sources: Vec<Source>,
    /// The next entry, but for its state.
    pub entry: Entry,
    /// Whether the result is computed from all rows, and not from their changes.
    pub is_whole: bool,
    /// The last epoch that expires now.
    pub expires: Option<u64>,
    pub names_failures: bool,
}

impl Stateful {
    pub(super) async fn decide(&self, compiled: &Compiled, last: &Committed, pinned: &[Pinned]) -> Result<Step> {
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
            .hint(match self.is_guest {
                true => START_ANEW,
                false => "ALTER PIPELINE .. RESNAPSHOT replaces it by the result of what the sources still have",
            })),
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

    pub(super) fn warn_of_recomputing(&self, reason: &str) {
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
                None => Some(format!("`{}` was replaced", input.outline.name)),
            };
            if reason.is_some() {
                return Ok(reason);
            }
        }
        Ok((earlier.plan != step.entry.plan).then(|| "the plan of its query has changed".into()))
    }
}
