//! Learns a source's columns by reading from its beginning.

use std::sync::Arc;

use arrow::datatypes::Fields;
use freshet_api::{
    Error, Result,
    options::units::show_size,
    shape::{Rules, Shape},
    source::{Chunk, Event, Start},
    types,
};
use futures::TryStreamExt;

use super::{
    input::Input,
    options::SAMPLE_SIZE,
    process::process,
    recipe::{Recipe, Stage},
};

struct Sample {
    columns: Fields,
    /// Whether it stopped at the size limit.
    is_partial: bool,
    first_fault: Option<(String, String)>,
    /// The first chunk that gave a row, with its member.
    first_chunk: Option<(usize, Arc<dyn Chunk>)>,
}

/// Grows `shape` until its columns are `enough`, the source ends, or the size limit is reached.
async fn sample(input: &Input, shape: Shape, enough: impl Fn(&Fields) -> bool) -> Result<Sample> {
    let (mut shape, mut events) = (Arc::new(shape), input.events(Arc::default(), Start::Sample, false));
    let (mut size, mut first_chunk, mut first_fault) = (0, None, None);
    let is_partial = loop {
        let (member, chunk) = match events.try_next().await {
            Ok(Some((member, Event::Records(chunk)))) => (member, chunk),
            Ok(Some(_)) => continue,
            Ok(None) => break false,
            // The read itself will fail at the same place, once all before it is committed.
            Err(error) if first_chunk.is_some() && !error.is_transient() => break false,
            Err(error) => return Err(error),
        };
        if size >= input.options.sample_size {
            break true;
        }
        size += chunk.byte_size();
        let decoded = chunk.decode(&shape, &(0..chunk.record_count()).collect::<Vec<_>>())?;
        first_fault = first_fault
            .or(decoded.rejected.first().map(|(record, fault)| (chunk.position(*record), fault.reason.clone())));
        first_chunk = first_chunk.or((!decoded.records.is_empty()).then_some((member, chunk)));
        shape = decoded.shape;
        if first_chunk.is_some() && enough(&shape.columns) {
            break false;
        }
    };
    Ok(Sample { columns: shape.columns.clone(), is_partial, first_fault, first_chunk })
}

impl Sample {
    /// The error is transient, since a live run waits for a record.
    fn no_schema(&self, input: &Input) -> Error {
        let name = &input.origin.name;
        match &self.first_fault {
            Some((position, reason)) => Error::transient(format!(
                "`{name}` has no sound record yet, and so no schema; the first is bad: {reason}"
            ))
            .place(position)
            .hint("check 'format', or declare the columns"),
            None => Error::transient(format!("`{name}` has no record with a value yet, and so no schema"))
                .hint("run again once it has one, or declare the columns"),
        }
    }
}

/// The columns that a query sees: the declared ones, or else `known` and all that a sample adds to them.
pub async fn columns_for_query(input: &Input, known: &Fields) -> Result<Fields> {
    if let Some(declared) = input.declared_columns() {
        return Ok(declared);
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
    match input.generated_names().find(|name| types::find(&sample.columns, name).is_some()) {
        Some(name) => Err(input.name_taken(name)),
        None => Ok(sample.columns),
    }
}

/// The first stage of a recipe that follows its source, into a table with the `stored` columns. Unless it is to be
/// `thorough`, it reads only as much as it needs to start, since later columns arrive by themselves.
pub async fn stage_for_following(recipe: &mut Recipe, stored: &Fields, thorough: bool) -> Result<Stage> {
    if !thorough {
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
    let (input, mut rules, partition_by) = (Arc::clone(&recipe.input), recipe.rules(), recipe.partition_by.clone());
    let generated = std::mem::take(&mut rules.reserved);
    let known = stored.iter().filter(|column| !generated.contains(column.name()));
    let known = known.chain(recipe.declared.iter().filter(|column| types::find(stored, column.name()).is_none()));
    let start = Shape::new(&known.cloned().collect(), Arc::new(rules));
    let can_start = |columns: &Fields| {
        let has = |name: &String| generated.contains(name) || types::find(columns, name).is_some();
        !columns.is_empty() && partition_by.iter().all(has)
    };
    let sample = sample(&input, start.clone(), |columns| !thorough && can_start(columns)).await?;
    if let Some(clash) = sample.columns.iter().find(|column| generated.contains(column.name())) {
        return Err(input.name_taken(clash.name()));
    }
    recipe.source_columns = sample.columns.clone();
    let Some((member, chunk)) = sample.first_chunk.as_ref().filter(|_| !sample.columns.is_empty()) else {
        let stage = recipe.first_stage(stored).await.ok().filter(|_| can_start(&sample.columns));
        return stage.ok_or_else(|| sample.no_schema(&input));
    };
    let stage = Arc::new(recipe.first_stage(stored).await?);
    // A record that proves bad only after decoding must leave no trace in the new table either.
    let processed = process(recipe, &stage, *member, &**chunk).await?;
    let end = processed.halt.map_or(chunk.record_count(), |(record, _)| record);
    let is_sound = |record: &u32| processed.rejected.binary_search_by_key(record, |(bad, _)| *bad).is_err();
    let sound: Vec<_> = (0..end).filter(is_sound).collect();
    if !thorough && sound.len() < chunk.record_count() as usize {
        recipe.source_columns = chunk.decode(&Arc::new(start), &sound)?.shape.columns.clone();
        match recipe.first_stage(stored).await {
            Ok(narrower) if can_start(&recipe.source_columns) => return Ok(narrower),
            _ => recipe.source_columns = sample.columns,
        }
    }
    Ok(Arc::unwrap_or_clone(stage))
}
