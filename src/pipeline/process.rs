//! One chunk into the table's rows. It is pure, so chunks are processed side by side and again if need be.

use std::sync::Arc;

use arrow::array::RecordBatch;
use freshet_api::{
    Error, Result,
    source::{Chunk, Decoded, Fault},
};

use super::{
    options::ErrorMode,
    recipe::{Recipe, Stage},
};

pub struct Processed {
    /// The stage that `rows` fit: the one that was given, unless the schema changed.
    pub stage: Arc<Stage>,
    pub rows: RecordBatch,
    /// How many rows the source gave, before any filter.
    pub rows_in: usize,
    pub rejected: Vec<(u32, Fault)>,
    /// The record at which the pipeline has to stop. Nothing from it on is in the result.
    pub halt: Option<(u32, Fault)>,
}

/// A bad record is left out and the rest decoded again, so that it leaves no trace in the schema either.
pub async fn process(recipe: &Recipe, stage: &Arc<Stage>, member: usize, chunk: &dyn Chunk) -> Result<Processed> {
    let halts = |fault: &Fault| recipe.input.options.error_mode.map_or(fault.stops, |mode| mode == ErrorMode::Fail);
    let mut records: Vec<_> = (0..chunk.record_count()).collect();
    let (mut rejected, mut halt) = (Vec::new(), None);
    loop {
        let mut decoded = chunk.decode(&stage.shape, &records)?;
        let next = match Arc::ptr_eq(&decoded.shape, &stage.shape) {
            true => Arc::clone(stage),
            false => Arc::new(recipe.stage(Arc::clone(&decoded.shape), &stage.columns).await?),
        };
        rejected.append(&mut decoded.rejected);
        let rows = recipe.finish(&next, (member, chunk), &decoded.rows, &decoded.records).await;
        if let Err(reason) = &rows {
            let faults = isolate(recipe, &next, (member, chunk), &decoded).await;
            if faults.is_empty() {
                return Err(Error::new(format!("cannot process the records: {reason}")).place(chunk.position(0)));
            }
            rejected.extend(faults);
        }
        rejected.sort_by_key(|(record, _)| *record);
        rejected.dedup_by_key(|(record, _)| *record);
        match (rejected.iter().position(|(_, fault)| halts(fault)), rows) {
            (None, Ok(rows)) => {
                return Ok(Processed { stage: next, rows, rows_in: decoded.records.len(), rejected, halt });
            }
            (Some(first), _) => halt = rejected.drain(first..).next(),
            (None, Err(_)) => {}
        }
        let end = halt.as_ref().map_or(u32::MAX, |(record, _)| *record);
        records.retain(|record| *record < end && rejected.binary_search_by_key(record, |(bad, _)| *bad).is_err());
    }
}

/// Finds the rows that fail, by halving.
async fn isolate(recipe: &Recipe, stage: &Stage, source: (usize, &dyn Chunk), decoded: &Decoded) -> Vec<(u32, Fault)> {
    let (mut suspects, mut faults) = (vec![(0, decoded.records.len())], Vec::new());
    while let Some((start, length)) = suspects.pop() {
        let records = &decoded.records[start..start + length];
        match (recipe.finish(stage, source, &decoded.rows.slice(start, length), records).await, records) {
            (Ok(_), _) | (_, []) => {}
            (Err(reason), [record]) => faults.push((*record, reason.into())),
            (Err(_), _) => suspects.extend([(start, length / 2), (start + length / 2, length - length / 2)]),
        }
    }
    faults
}
