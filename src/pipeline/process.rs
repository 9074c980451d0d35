//! Records of one chunk into the table's rows. It is pure, so chunks are processed side by side and again if need be.

use std::{collections::HashMap, ops::Range, sync::Arc};

use arrow::array::RecordBatch;
use freshet_api::{
    Error, Result,
    change::{ChangeRows, Heading, Notice},
    shape::Shape,
    source::{Chunk, Decoded, Fault},
    types::{self, widen},
};

use super::{
    options::{BEHAVIOR, Behavior},
    recipe::{Recipe, Stage},
};

pub enum Output {
    Appended(RecordBatch),
    Changes(ChangeRows),
}

/// What a record says about its source table.
#[derive(Clone)]
pub enum Sighting {
    Heading(Arc<Heading>),
    Notice(Notice),
}

/// Why a pipeline cannot go past a record.
#[derive(Clone)]
pub enum Halt {
    BadRecord(Fault),
    /// The record is sound, and the table must not follow it.
    Refused(Error),
}

pub struct Processed {
    /// The stage that `output` fits: the one that was given, unless the schema changed.
    pub stage: Arc<Stage>,
    pub output: Output,
    /// How many rows the source gave, before any filter.
    pub rows_in: usize,
    pub rejected: Vec<(u32, Fault)>,
    /// By record. A heading is left out where it is the same as the last one of its table and sequence.
    pub sightings: Vec<(u32, Sighting)>,
    /// The record at which the pipeline has to stop. Nothing from it on is in the result.
    pub halt: Option<(u32, Halt)>,
}

/// A bad record is left out and the rest decoded again, so that it leaves no trace in the schema either.
pub async fn process(
    recipe: &Recipe,
    stage: &Arc<Stage>,
    source: (usize, &dyn Chunk),
    records: Range<u32>,
) -> Result<Processed> {
    let (chunk, mut records): (_, Vec<_>) = (source.1, records.collect());
    let (mut rejected, mut halt) = (Vec::<(u32, Fault)>::new(), None);
    if let Some(transform) = &stage.transform {
        crate::lookup::Lookups::follow(&transform.caches).await?;
    }
    loop {
        let mut decoded = chunk.decode(&stage.shape, &records)?;
        if recipe.input.options.behavior == Behavior::Exception && decoded.shape.columns != stage.shape.columns {
            let (count, grown) =
                shortest_start(chunk, &stage.shape, &records, |decoded| decoded.shape.columns != stage.shape.columns)?;
            let record = records[count - 1];
            halt = Some((record, Halt::Refused(refused_growth(&stage.shape, &grown.shape))));
            records.truncate(count - 1);
            rejected.retain(|(bad, _)| *bad < record);
            continue;
        }
        let next = match Arc::ptr_eq(&decoded.shape, &stage.shape) {
            true => Arc::clone(stage),
            false => Arc::new(recipe.stage_after(stage, Arc::clone(&decoded.shape)).await?),
        };
        rejected.append(&mut decoded.rejected);
        let output = recipe.finish(&next, source, &decoded, 0..decoded.records.len()).await;
        if let Err(reason) = &output {
            let faults = isolate(recipe, &next, source, &decoded).await;
            if faults.is_empty() {
                return Err(Error::new(format!("cannot process the records: {reason}")).place(chunk.position(0)));
            }
            rejected.extend(faults);
        }
        rejected.sort_by_key(|(record, _)| *record);
        rejected.dedup_by_key(|(record, _)| *record);
        match (rejected.iter().position(|(_, fault)| recipe.halts_at(fault)), output) {
            (None, Ok(output)) => {
                let (rows_in, sightings) = (rows_in(&decoded), sightings(decoded));
                return Ok(Processed { stage: next, output, rows_in, rejected, sightings, halt });
            }
            (Some(first), _) => {
                halt = rejected.drain(first..).next().map(|(record, fault)| (record, Halt::BadRecord(fault)))
            }
            (None, Err(_)) => {}
        }
        let end = halt.as_ref().map_or(u32::MAX, |(record, _)| *record);
        records.retain(|record| *record < end && rejected.binary_search_by_key(record, |(bad, _)| *bad).is_err());
    }
}

/// How many of `records` it takes to be `enough`, as all of them are, and what those decode to.
pub fn shortest_start(
    chunk: &dyn Chunk,
    shape: &Arc<Shape>,
    records: &[u32],
    enough: impl Fn(&Decoded) -> bool,
) -> Result<(usize, Decoded)> {
    let (mut too_few, mut count) = (0, records.len());
    while too_few + 1 < count {
        let middle = too_few.midpoint(count).min(2 * too_few + 1);
        if enough(&chunk.decode(shape, &records[..middle])?) { count = middle } else { too_few = middle }
    }
    Ok((count, chunk.decode(shape, &records[..count])?))
}

fn refused_growth(before: &Shape, after: &Shape) -> Error {
    let describe = |change: &widen::Change| {
        let (column, to) = (change.path.join("."), types::name(&change.to));
        match &change.from {
            None => format!("the new column `{column}` {to}"),
            Some(from) => format!("`{column}` as {to} in place of {}", types::name(from)),
        }
    };
    let changes: Vec<_> = widen::changes(&before.columns, &after.columns).iter().map(describe).collect();
    Error::new(format!(
        "the source's schema has changed, and '{}' is 'exception': it has {}",
        BEHAVIOR.key,
        changes.join(", ")
    ))
    .hint("ALTER TABLE to match, or set the option to 'lenient'")
}

/// An update counts once.
fn rows_in(decoded: &Decoded) -> usize {
    let kinds = decoded.changes.iter().flat_map(|changes| &changes.kinds);
    decoded.records.len() - kinds.filter(|kind| **kind == freshet_api::change::ChangeKind::UpdateBefore).count()
}

fn sightings(decoded: Decoded) -> Vec<(u32, Sighting)> {
    let Some(changes) = decoded.changes else { return Vec::new() };
    let mut lanes = HashMap::new();
    let mut lane = |heading: &Arc<Heading>| {
        let next = lanes.len();
        *lanes.entry((heading.table.clone(), heading.sequence)).or_insert(next)
    };
    let lane_of: Vec<_> = changes.headings.iter().map(&mut lane).collect();
    let (mut last, mut sightings) = (vec![None; lane_of.len()], Vec::new());
    for (record, heading) in decoded.records.iter().zip(&changes.heading_of) {
        if last[lane_of[*heading as usize]].replace(heading) != Some(heading) {
            sightings.push((*record, Sighting::Heading(Arc::clone(&changes.headings[*heading as usize]))));
        }
    }
    sightings.extend(changes.notices.into_iter().map(|notice| (notice.record, Sighting::Notice(notice))));
    sightings.sort_by_key(|(record, _)| *record);
    sightings
}

/// Finds the rows that fail, by halving.
async fn isolate(recipe: &Recipe, stage: &Stage, source: (usize, &dyn Chunk), decoded: &Decoded) -> Vec<(u32, Fault)> {
    let (mut suspects, mut faults) = (Vec::from([Range { start: 0, end: decoded.records.len() }]), Vec::new());
    while let Some(rows) = suspects.pop() {
        let middle = rows.start.midpoint(rows.end);
        match (recipe.finish(stage, source, decoded, rows.clone()).await, &decoded.records[rows.clone()]) {
            (Ok(_), _) | (_, []) => {}
            (Err(reason), [record]) => faults.push((*record, reason.into())),
            (Err(_), _) => suspects.extend([rows.start..middle, middle..rows.end]),
        }
    }
    faults
}
