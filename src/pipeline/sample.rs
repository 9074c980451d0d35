//! Learns a source's columns and key by reading from its beginning.

use std::sync::Arc;

use arrow::datatypes::Fields;
use freshet_api::{
    Error, Result,
    options::units::show_size,
    shape::{Rules, Shape},
    source::{Chunk, Decoded, Event, Start},
    types::{self, widen},
};
use futures::TryStreamExt;

use super::{
    input::Input,
    options::{Behavior, SAMPLE_SIZE},
    process::{process, shortest_start},
    recipe::{Recipe, Stage},
};
use crate::catalog::history::SchemaChange;

#[derive(Default)]
struct Sample {
    columns: Fields,
    made_strings: Vec<widen::Change>,
    /// That of the first row, if there is one.
    key: Option<Vec<String>>,
    /// Whether it stopped at the size limit.
    is_partial: bool,
    /// Whether it took no more records than it had to.
    is_least: bool,
    first_fault: Option<(String, String)>,
    /// The first chunk that gave a row, with its member.
    first_chunk: Option<(usize, Arc<dyn Chunk>)>,
}

/// Grows `shape` until its columns are `enough`, the source ends, or the size limit is reached. Where a later record
/// could be a change of schema that has to be judged, it stops at the very record.
async fn sample(input: &Input, shape: Shape, enough: impl Fn(&Fields) -> bool) -> Result<Sample> {
    let (mut shape, mut events) = (Arc::new(shape), input.events(Arc::default(), Start::Sample, false));
    let (mut size, mut sample) = (0, Sample::default());
    loop {
        let (member, chunk) = match events.try_next().await {
            Ok(Some((member, Event::Records(chunk)))) => (member, chunk),
            Ok(Some(_)) => continue,
            Ok(None) => break,
            // The read itself will fail at the same place, once all before it is committed.
            Err(error) if sample.first_chunk.is_some() && !error.is_transient() => break,
            Err(error) => return Err(error),
        };
        if size >= input.options.sample_size {
            sample.is_partial = true;
            break;
        }
        size += chunk.byte_size();
        let records: Vec<_> = (0..chunk.record_count()).collect();
        let mut decoded = chunk.decode(&shape, &records)?;
        let has_row = sample.first_chunk.is_some();
        let is_enough = |decoded: &Decoded| (has_row || !decoded.records.is_empty()) && enough(&decoded.shape.columns);
        let is_last = is_enough(&decoded);
        if is_last
            && (decoded.changes.is_some() || matches!(input.options.behavior, Behavior::Ignore | Behavior::Exception))
        {
            (decoded, sample.is_least) = (shortest_start(&*chunk, &shape, &records, is_enough)?.1, true);
        }
        let first_fault =
            decoded.rejected.first().map(|(record, fault)| (chunk.position(*record), fault.reason.clone()));
        sample.first_fault = sample.first_fault.or(first_fault);
        if !has_row && !decoded.records.is_empty() {
            let heading = decoded.changes.as_ref().map(|changes| &changes.headings[changes.heading_of[0] as usize]);
            sample.key = Some(heading.map(|heading| heading.key.clone()).unwrap_or_default());
            sample.first_chunk = Some((member, chunk));
        }
        shape = decoded.shape;
        if is_last {
            break;
        }
    }
    Ok(Sample { columns: shape.columns.clone(), made_strings: shape.made_strings.clone(), ..sample })
}

impl Sample {
    /// The error is transient, since a live run waits for a record.
    fn no_schema(&self, input: &Input) -> Error {
        let name = &input.origin.name;
        let (what, cure) = match input.declared_columns() {
            Some(_) => ("key", "declare its PRIMARY KEY"),
            None => ("schema", "declare the columns"),
        };
        match &self.first_fault {
            Some((position, reason)) => Error::transient(format!(
                "`{name}` has no sound record yet, and so no {what}; the first is bad: {reason}"
            ))
            .place(position)
            .hint(format!("check 'format', or {cure}")),
            None => Error::transient(format!("`{name}` has no record with a value yet, and so no {what}"))
                .hint(format!("run again once it has one, or {cure}")),
        }
    }
}

/// The key of each of the source's tables: the declared one, or else that of its first record. The inner error says
/// that there is none to go by yet.
pub async fn source_key(input: &Input) -> Result<Result<Vec<String>>> {
    if !input.origin.key.is_empty() || !input.is_change_stream() {
        return Ok(Ok(input.origin.key.clone()));
    }
    if let Some((_, key)) = input.described() {
        return Ok(input.origin.members.iter().find_map(|member| member.source.key_conflict()).map_or(Ok(key), Err));
    }
    let rules = Rules { reserved: Default::default(), ..input.open_rules() };
    let sample = sample(input, Shape::new(&Fields::empty(), Arc::new(rules)), |_| true).await?;
    Ok(sample.key.clone().ok_or_else(|| sample.no_schema(input)))
}

/// The columns that a query sees: the declared ones, or else `known` and all that a sample adds to them.
pub async fn columns_for_query(input: &Input, known: &Fields) -> Result<Fields> {
    if let Some(columns) = input.declared_columns().or_else(|| Some(input.described()?.0)) {
        return Ok(columns);
    }
    // No name is reserved here, so that a clash shows now as an error and not later as bad records.
    let rules = Rules { reserved: Default::default(), ..input.open_rules() };
    let sample = sample(input, Shape::new(known, Arc::new(rules)), |_| false).await?;
    if sample.columns.is_empty() {
        return Err(sample.no_schema(input));
    }
    if sample.is_partial {
        let (name, size) = (&input.origin.name, show_size(input.options.sample_size));
        tracing::warn!(
            "the columns of `{name}` are those of its first {size}; '{}' sets how much is read",
            SAMPLE_SIZE.key
        );
    }
    check_generated_names(input, &sample.columns).map(|()| sample.columns)
}

fn check_generated_names(input: &Input, columns: &Fields) -> Result<()> {
    input
        .generated_names()
        .find(|name| types::find(columns, name).is_some())
        .map_or(Ok(()), |name| Err(input.name_taken(name)))
}

/// The first stage of a recipe that takes its source's columns, into a table with the `stored` columns. Unless it is
/// to be `thorough`, it reads only as much as it needs to start, since later columns arrive by themselves.
pub async fn stage_for_following(recipe: &mut Recipe, stored: &Fields, thorough: bool) -> Result<Stage> {
    if let Some((columns, _)) = recipe.input.described().filter(|_| stored.is_empty()) {
        check_generated_names(&recipe.input, &columns)?;
        let as_declared =
            |column| types::find(&recipe.declared, arrow::datatypes::Field::name(column)).map(|(_, declared)| declared);
        let columns = columns.iter().map(|column| Arc::clone(as_declared(column).unwrap_or(column))).collect();
        let declared = std::mem::replace(&mut recipe.source_columns, columns);
        let stage = recipe.first_stage(stored).await;
        recipe.source_columns = declared;
        return stage;
    }
    let thorough = thorough && recipe.input.described().is_none();
    if !thorough || matches!(recipe.input.options.behavior, Behavior::Ignore | Behavior::Exception) {
        let quick = match stored.is_empty() {
            true => sampled_stage(recipe, stored, false).await,
            false => recipe.first_stage(stored).await,
        };
        // An added column may read one that only a later record has.
        if quick.is_ok() || recipe.input.computed_columns().next().is_none() {
            return quick;
        }
    }
    sampled_stage(recipe, stored, true).await
}

async fn sampled_stage(recipe: &mut Recipe, stored: &Fields, thorough: bool) -> Result<Stage> {
    let (input, mut rules) = (Arc::clone(&recipe.input), Rules { evolves: true, ..recipe.rules() });
    let (generated, needed) =
        (std::mem::take(&mut rules.reserved), [&recipe.partition_by[..], &recipe.keys.table].concat());
    let known = stored.iter().filter(|column| !generated.contains(column.name()));
    let known = known.chain(recipe.declared.iter().filter(|column| types::find(stored, column.name()).is_none()));
    let start = Shape::new(&known.cloned().collect(), Arc::new(rules));
    let can_start = |columns: &Fields| {
        let has = |name: &String| generated.contains(name) || types::find(columns, name).is_some();
        !columns.is_empty() && needed.iter().all(has)
    };
    let sample = sample(&input, start.clone(), |columns| !thorough && can_start(columns)).await?;
    check_generated_names(&input, &sample.columns)?;
    for change in sample.made_strings.iter().filter(|_| stored.is_empty()) {
        let change = SchemaChange::new(change, None);
        tracing::warn!("{}: {change}, since no other type holds all its values", input.origin.name);
    }
    recipe.source_columns = sample.columns.clone();
    let Some((member, chunk)) = sample.first_chunk.as_ref().filter(|_| !sample.columns.is_empty()) else {
        let stage = recipe.first_stage(stored).await.ok().filter(|_| can_start(&sample.columns));
        return stage.ok_or_else(|| sample.no_schema(&input));
    };
    let stage = Arc::new(recipe.first_stage(stored).await?);
    if thorough || sample.is_least || !can_start(&sample.columns) {
        return Ok(Arc::unwrap_or_clone(stage));
    }
    // A record that proves bad only after decoding must leave no trace in the new table either.
    let processed = process(recipe, &stage, (*member, &**chunk), 0..chunk.record_count()).await?;
    let end = processed.halt.map_or(chunk.record_count(), |(record, _)| record);
    let is_sound = |record: &u32| processed.rejected.binary_search_by_key(record, |(bad, _)| *bad).is_err();
    let sound: Vec<_> = (0..end).filter(is_sound).collect();
    if sound.len() < chunk.record_count() as usize {
        recipe.source_columns = chunk.decode(&Arc::new(start), &sound)?.shape.columns.clone();
        match recipe.first_stage(stored).await {
            Ok(narrower) if can_start(&recipe.source_columns) => return Ok(narrower),
            _ => recipe.source_columns = sample.columns,
        }
    }
    Ok(Arc::unwrap_or_clone(stage))
}
