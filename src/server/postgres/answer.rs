//! Sends what a statement has come to, as fast as its client takes it.

use arrow::{array::RecordBatch, datatypes::Fields};
use bytes::BytesMut;
use freshet_api::Error;
use pgwire::messages::{
    PgWireBackendMessage as Reply,
    data::{DataRow, FieldDescription, RowDescription},
    response::CommandComplete,
};

use super::{
    connection::Connection,
    failure::{self, Failure, Fallible, OVER_LIMIT},
    values::{self, Encoder, Form},
};
use crate::Rows;

/// A statement that has run, with the rows that are still to be sent.
pub(super) struct Answer {
    pub columns: Option<Fields>,
    tag: String,
    rows: Option<Rows>,
    unsent: Option<RecordBatch>,
}

impl Answer {
    pub fn new(tag: &str, rows: Option<Rows>) -> Self {
        Self { columns: rows.as_ref().map(|rows| rows.fields().clone()), tag: tag.into(), rows, unsent: None }
    }
}

impl Connection<'_> {
    pub(super) fn describe(&mut self, columns: &Fields, form: &(dyn Fn(usize) -> Form + Sync)) -> Fallible {
        let describe = |(index, column): (usize, &arrow::datatypes::FieldRef)| {
            let (name, own) = (failure::terminable(column.name()), values::postgres_type(column.data_type()).0);
            FieldDescription::new(name, 0, 0, own.oid(), -1, -1, (form(index) == Form::Binary).into())
        };
        if columns.len() > i16::MAX as usize {
            return Err(Failure::new(OVER_LIMIT, Error::new("the result has more columns than the protocol can send")));
        }
        self.line
            .wire
            .queue(Reply::RowDescription(RowDescription::new(columns.iter().enumerate().map(describe).collect())))
    }

    pub(super) fn complete(&mut self, tag: &str) -> Fallible {
        self.send_notices()?;
        self.line.wire.queue(Reply::CommandComplete(CommandComplete::new(tag.into())))
    }

    /// Sends up to `limit` rows. Returns whether that was all, and then has completed the command.
    pub(super) async fn send(
        &mut self,
        answer: &mut Answer,
        form: &(dyn Fn(usize) -> Form + Sync),
        limit: usize,
    ) -> Fallible<bool> {
        let Some(columns) = answer.columns.clone() else { return self.complete(&answer.tag).map(|()| true) };
        let (service, mut sent) = (self.line.service, 0);
        while sent < limit {
            let batch = match answer.unsent.take() {
                Some(batch) => Some(batch),
                None => self.line.attend(service.fetch(&mut answer.rows, &self.notices)).await?,
            };
            let Some(batch) = batch else { return self.complete(&format!("SELECT {sent}")).map(|()| true) };
            let count = batch.num_rows().min(limit - sent);
            answer.unsent = (count < batch.num_rows()).then(|| batch.slice(count, batch.num_rows() - count));
            self.queue_rows(&batch.slice(0, count), &columns, form)?;
            self.line.wire.flush_if_full().await?;
            sent += count;
        }
        Ok(false)
    }

    fn queue_rows(&mut self, rows: &RecordBatch, columns: &Fields, form: &dyn Fn(usize) -> Form) -> Fallible {
        let prepared = (0..columns.len())
            .map(|index| values::prepare(rows.column(index), columns[index].data_type(), form(index)));
        let prepared = prepared.collect::<Result<Vec<_>, _>>()?;
        let encoders = prepared.iter().enumerate().map(|(index, values)| Encoder::new(values, form(index)));
        let (encoders, mut cells) = (encoders.collect::<Result<Vec<_>, _>>()?, BytesMut::new());
        for row in 0..rows.num_rows() {
            encoders.iter().try_for_each(|encoder| encoder.put(row, &mut cells))?;
            self.line.wire.queue(Reply::DataRow(DataRow::new(cells.split(), encoders.len() as i16)))?;
        }
        Ok(())
    }
}
