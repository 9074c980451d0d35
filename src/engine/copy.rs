//! A one-time fill: a query's rows go into a table in one commit.

use freshet_api::{
    Error, Result,
    sink::{Outcome, Writer},
    types::{convert, widen},
};
use freshet_delta::{Table, Transaction};
use freshet_storage::write::FileWriter;

use super::{
    Rows, Session,
    create_table::definition,
    fill::{Attempt, Fill, Target},
    resolve::Relation,
    select::{Reading, start},
    session::Report,
};
use crate::{
    pipeline::{
        options::SinkKind,
        recipe::{check_targets, new_table_columns},
        supervisor::count,
    },
    query::{Planned, relabel},
};

impl Session {
    pub(super) async fn copy(&self, fill: &Fill, mut target: Target, mut relations: Vec<Relation>) -> Result<Attempt> {
        let (mut planner, reading) = (self.planner()?, Reading { options: &target.options, strict: true });
        let planned = match fill.query() {
            Some(query) => {
                let views = self.views(&mut planner, query, relations, reading).await?;
                planner.plan(query, views, target.filled.is_some()).await?
            }
            None => Planned::new(self.view(&mut planner, relations.remove(0), fill.added(), reading).await?, &[]),
        };
        let output = planned.columns.clone();
        let (rows, plan) = start(&planner, planned, fill.query()).await?;
        if let Some(filled) = &target.filled {
            check_targets(filled, &output, fill.query())?;
        }
        if let Some(spec) = fill.spec() {
            let definition = definition(spec, new_table_columns(&output, &fill.declared(), fill.query())?)?;
            if target.stored.is_some() {
                tracing::info!("{}: the table exists, so nothing is copied", fill.sink);
                return Ok(Attempt::Done(None));
            }
            if target.write.sink == SinkKind::Delta {
                let Some(created) = self.warehouse.create_table(&fill.sink, &definition).await? else {
                    return Ok(Attempt::Raced);
                };
                target.stored = Some(created);
            }
            target.columns = definition.columns;
        }
        if self.warehouse.is_rehearsal() {
            let mut report = Report::default();
            report.add("one-time insert", &fill.sink);
            report.add_columns(&target.columns);
            report.add_plan(&plan);
            return Ok(Attempt::Done(Some(report.into_rows())));
        }
        // A failed commit may have landed, so nothing here may be tried again.
        let written = self.write_once(rows, target).await.map_err(Error::permanent)?;
        tracing::info!("{}: {} inserted", fill.sink, count(written, "row"));
        Ok(Attempt::Done(None))
    }

    async fn write_once(&self, mut rows: Rows, target: Target) -> Result<u64> {
        let (zone, mut table) = (self.settings.zone()?, target.stored.and_then(|stored| stored.table));
        table.iter().try_for_each(Table::check_writable)?;
        let memory = self.shared.supervisor.memory.per_writer();
        let mut writer = table.as_ref().map(|table| FileWriter::new(table.layout(target.write.compression), memory));
        let (names, mut written) = (target.filled.unwrap_or_else(|| rows.columns().to_vec()), 0);
        while let Some(batch) = rows.next_batch().await? {
            let batch = convert::batch(&relabel(&batch, &names)?, &target.columns, &zone).map_err(|why| {
                Error::new(why).hint("nothing was inserted; mend the value, or if it is to be rounded, CAST it")
            })?;
            written += batch.num_rows() as u64;
            if let Some(writer) = &mut writer {
                writer.write(batch).await?;
            }
        }
        let (Some(table), Some(writer), 1..) = (&mut table, &mut writer, written) else { return Ok(written) };
        let (files, mut columns) = (writer.finish().await?, target.columns);
        while table.commit(Transaction { files: &files, ..Transaction::new("WRITE", &columns) }).await?
            == Outcome::Fenced
        {
            // Columns that were added meanwhile read NULL in these files. Any other change spoils them.
            let only_grew = widen::changes(&columns, table.columns()).iter().all(|change| change.from.is_none());
            if !only_grew || table.columns().len() < columns.len() {
                table.discard(&files).await;
                return Err(Error::new("the table's columns changed meanwhile, and nothing was inserted")
                    .hint("run the statement again"));
            }
            columns = table.columns().clone();
        }
        Ok(written)
    }
}
