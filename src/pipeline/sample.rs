//! Learns a source's columns by reading from its beginning.

use std::sync::Arc;

use arrow::datatypes::Fields;
use freshet_api::{
    Error, Result,
    options::units::show_size,
    shape::Shape,
    source::{Event, Start},
};
use futures::TryStreamExt;

use super::{input::Input, options::SAMPLE_SIZE};

pub struct Sample {
    pub columns: Fields,
    /// Whether any record gave a row.
    pub has_rows: bool,
    /// Whether it stopped at the size limit.
    is_partial: bool,
    first_fault: Option<(String, String)>,
}

/// Grows `shape` until its columns are `enough`, the source ends, or the size limit is reached.
pub async fn sample(input: &Input, shape: Shape, enough: impl Fn(&Fields) -> bool) -> Result<Sample> {
    let (mut shape, mut events) = (Arc::new(shape), input.events(Arc::default(), Start::Sample, false));
    let (mut size, mut has_rows, mut first_fault) = (0, false, None);
    let is_partial = loop {
        let chunk = match events.try_next().await {
            Ok(Some((_, Event::Records(chunk)))) => chunk,
            Ok(Some(_)) => continue,
            Ok(None) => break false,
            // The read itself will fail at the same place, once all before it is committed.
            Err(error) if has_rows && !error.is_transient() => break false,
            Err(error) => return Err(error),
        };
        if size >= input.options.sample_size {
            break true;
        }
        size += chunk.byte_size();
        let decoded = chunk.decode(&shape, &(0..chunk.record_count()).collect::<Vec<_>>())?;
        first_fault = first_fault
            .or(decoded.rejected.first().map(|(record, fault)| (chunk.position(*record), fault.reason.clone())));
        (shape, has_rows) = (decoded.shape, has_rows || !decoded.records.is_empty());
        if has_rows && enough(&shape.columns) {
            break false;
        }
    };
    Ok(Sample { columns: shape.columns.clone(), has_rows, is_partial, first_fault })
}

impl Sample {
    /// The error is transient, since a live run waits for a record.
    pub fn no_schema(&self, input: &Input) -> Error {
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
    let rules = freshet_api::shape::Rules { reserved: Default::default(), ..input.open_rules() };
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
    match input.generated_names().find(|name| freshet_api::types::find(&sample.columns, name).is_some()) {
        Some(name) => Err(input.name_taken(name)),
        None => Ok(sample.columns),
    }
}
