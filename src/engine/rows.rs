//! A statement's result.

use std::sync::Arc;

use arrow::{
    array::{ArrayRef, RecordBatch, StringArray},
    datatypes::Fields,
};
use freshet_api::{
    Error, Result,
    types::{self, render::Renderer},
};
use futures::{StreamExt, TryStreamExt, stream::BoxStream};

/// The rows of a query, which are computed as they are taken.
pub struct Rows {
    columns: Vec<String>,
    fields: Fields,
    batches: BoxStream<'static, Result<RecordBatch>>,
}

impl Rows {
    pub(crate) fn new(fields: Fields, batches: BoxStream<'static, Result<RecordBatch>>) -> Self {
        Self { columns: fields.iter().map(|field| field.name().clone()).collect(), fields, batches }
    }

    pub(crate) fn of_batch(rows: RecordBatch) -> Self {
        Self::new(rows.schema_ref().fields().clone(), futures::stream::iter([Ok(rows)]).boxed())
    }

    /// One after the other. All have the same columns.
    pub(crate) fn concatenated(all: Vec<Self>) -> Option<Self> {
        all.into_iter().reduce(|first, next| Self { batches: first.batches.chain(next.batches).boxed(), ..first })
    }

    /// Fails after its last row, if `outcome` is a failure.
    pub(crate) fn followed_by(self, outcome: Result<()>) -> Self {
        let failure = futures::stream::iter(outcome.err().map(Err));
        Self { batches: self.batches.chain(failure).boxed(), ..self }
    }

    /// Rows whose cells are all text.
    pub(crate) fn of_text<const N: usize>(
        columns: [&str; N],
        rows: impl IntoIterator<Item = [Option<String>; N]>,
    ) -> Self {
        let rows: Vec<_> = rows.into_iter().collect();
        let arrays = (0..N)
            .map(|index| Arc::new(rows.iter().map(|row| row[index].as_deref()).collect::<StringArray>()) as ArrayRef);
        let fields = columns.iter().map(|name| types::nullable(*name, arrow::datatypes::DataType::Utf8)).collect();
        let batch = types::batch(&fields, arrays.collect(), rows.len()).map_err(Error::from);
        Self::new(fields, futures::stream::iter([batch]).boxed())
    }

    pub(crate) fn map_errors(self, map: impl Fn(Error) -> Error + Send + 'static) -> Self {
        Self { batches: self.batches.map_err(map).boxed(), ..self }
    }

    pub(crate) fn fields(&self) -> &Fields {
        &self.fields
    }

    pub fn columns(&self) -> &[String] {
        &self.columns
    }

    /// Some more rows, or `None` at the end. Each cell is its value as text, or `None` for NULL. Nested values are
    /// JSON, and bytes are Base64.
    pub async fn next(&mut self) -> Result<Option<Vec<Vec<Option<String>>>>> {
        let Some(batch) = self.next_batch().await? else { return Ok(None) };
        let renderers = batch.columns().iter().map(|column| Renderer::new(column)).collect::<Result<Vec<_>, _>>()?;
        let row = |row| renderers.iter().map(|renderer| renderer.text(row)).collect();
        Ok(Some((0..batch.num_rows()).map(row).collect::<Result<_, _>>()?))
    }

    pub(crate) async fn next_batch(&mut self) -> Result<Option<RecordBatch>> {
        self.batches.try_next().await
    }
}
