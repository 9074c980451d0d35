//! The system tables. Counts and positions are read from the sinks, so they are those of the last commit.

use std::sync::{Arc, atomic::Ordering};

use arrow::array::{ArrayRef, Int64Array, RecordBatch, StringArray, TimestampMicrosecondArray};
use freshet_api::{Error, Result, error::some_of, progress::Progress, types};

use crate::{
    catalog::pipelines::PipelineEntry,
    engine::Session,
    pipeline::{
        note::Note,
        outbox::Outbox,
        source_tables,
        supervisor::{Tally, presence},
    },
    sql::ast::Ident,
    stateful::Entry,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::engine) enum SystemTable {
    Pipelines,
    PipelineSources,
    SchemaHistory,
    DynamicTables,
    DynamicPartitions,
    RefreshHistory,
}

impl SystemTable {
    pub const ALL: [Self; 6] = [
        Self::DynamicPartitions,
        Self::DynamicTables,
        Self::PipelineSources,
        Self::Pipelines,
        Self::RefreshHistory,
        Self::SchemaHistory,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Pipelines => "pipelines",
            Self::PipelineSources => "pipeline_sources",
            Self::SchemaHistory => "schema_history",
            Self::DynamicTables => "dynamic_tables",
            Self::DynamicPartitions => "dynamic_partitions",
            Self::RefreshHistory => "refresh_history",
        }
    }

    pub fn named(name: &Ident) -> Result<Self> {
        Self::ALL.into_iter().find(|table| name.is(table.name())).ok_or_else(|| {
            Error::new(format!("the table `system.{name}` does not exist"))
                .hint(format!("the system tables are {}", some_of(Self::ALL.map(Self::name))))
        })
    }
}

pub(in crate::engine) struct Status {
    pub entry: PipelineEntry,
    pub state: &'static str,
    pub error: Option<String>,
    progress: Vec<Progress>,
    pub tally: Option<Tally>,
}

pub(in crate::engine) fn texts<T, S: AsRef<str>>(rows: &[T], cell: impl Fn(&T) -> Option<S>) -> ArrayRef {
    Arc::new(rows.iter().map(cell).collect::<StringArray>())
}

pub(in crate::engine) fn numbers<T>(rows: &[T], cell: impl Fn(&T) -> Option<u64>) -> ArrayRef {
    Arc::new(rows.iter().map(|row| cell(row).map(|number| number as i64)).collect::<Int64Array>())
}

pub(in crate::engine) fn instants<T>(rows: &[T], micros: impl Fn(&T) -> Option<i64>) -> ArrayRef {
    Arc::new(rows.iter().map(micros).collect::<TimestampMicrosecondArray>().with_data_type(types::timestamp_ltz()))
}

pub(in crate::engine) fn table<const N: usize>(columns: [(&str, ArrayRef); N]) -> Result<RecordBatch> {
    Ok(RecordBatch::try_from_iter_with_nullable(columns.map(|(name, values)| (name, values, true)))?)
}

impl Session {
    /// With a `tally`, its table is not opened, and it has no positions.
    pub(in crate::engine) async fn pipeline_status(&self, entry: PipelineEntry, tally: Option<Tally>) -> Status {
        let own = self.shared.supervisor.started(&entry.name).filter(|own| own.is_going_on());
        let stands_by = own.is_some_and(|own| own.activity.is_standby.load(Ordering::Relaxed));
        let (state, error) = match presence::state(&self.warehouse, &entry) {
            (presence::RUNNING | presence::RETRYING, _) if stands_by => (presence::STANDBY, None),
            other => other,
        };
        let mut status = Status { state, error: error.map(String::from), entry, progress: Vec::new(), tally };
        // One damaged table must not hide the others.
        if tally.is_none()
            && let Err(error) = self.read_last_commit(&mut status).await
        {
            status.error = Some(error.to_string());
        }
        status
    }

    async fn pipeline_statuses(&self) -> Result<Vec<Status>> {
        let mut pipelines = Vec::new();
        for entry in self.warehouse.store.pipelines()? {
            pipelines.push(self.pipeline_status(entry, None).await);
        }
        Ok(pipelines)
    }

    pub(in crate::engine) async fn system_rows(&self, which: SystemTable) -> Result<RecordBatch> {
        match which {
            SystemTable::DynamicTables => self.dynamic_tables_rows().await,
            SystemTable::DynamicPartitions => self.dynamic_partitions_rows().await,
            SystemTable::RefreshHistory => crate::engine::dynamic::runs_table(&self.warehouse.store.refreshes()?),
            SystemTable::Pipelines => pipelines_table(&self.pipeline_statuses().await?),
            SystemTable::PipelineSources => {
                let pipelines = self.pipeline_statuses().await?;
                let rows: Vec<_> = pipelines
                    .iter()
                    .flat_map(|status| status.progress.iter().flatten().map(|split| (&status.entry.name, split)))
                    .filter(|(_, (split, _))| {
                        !split.starts_with(source_tables::SPLIT_PREFIX) && !Entry::is_its_split(split)
                    })
                    .collect();
                table([
                    ("pipeline", texts(&rows, |(name, _)| Some(*name))),
                    ("source_table", texts(&rows, |(_, (_, position))| Some(&position.table))),
                    ("split", texts(&rows, |(_, (split, _))| Some(*split))),
                    ("position", texts(&rows, |(_, (_, position))| Some(&position.label))),
                ])
            }
            SystemTable::SchemaHistory => {
                // Reading the pipelines hands over the history that they still hold.
                self.pipeline_statuses().await?;
                let rows = self.warehouse.store.history()?;
                table([
                    ("id", numbers(&rows, |row| Some(row.id as u64))),
                    ("table_name", texts(&rows, |row| Some(row.table.clone()))),
                    ("pipeline", texts(&rows, |row| row.pipeline.clone())),
                    ("change", texts(&rows, |row| Some(row.change.kind.clone()))),
                    (
                        "column_name",
                        texts(&rows, |row| Some(row.change.column.clone()).filter(|name| !name.is_empty())),
                    ),
                    ("old_type", texts(&rows, |row| row.change.old_type.clone())),
                    ("new_type", texts(&rows, |row| row.change.new_type.clone())),
                    ("source", texts(&rows, |row| row.change.source.clone())),
                    ("changed_at", instants(&rows, |row| Some(row.change.at_micros))),
                ])
            }
        }
    }

    async fn read_last_commit(&self, status: &mut Status) -> Result<()> {
        let Some(mut sink) = self.sink_if_any(&status.entry).await? else { return Ok(()) };
        let restored = sink.restore().await?;
        let note = Note::read(restored.note)?.unwrap_or_default();
        status.tally = Some(Tally::from(&note));
        status.progress = match self.internal_of(&status.entry).await?.exists() {
            true => self.source_positions(&status.entry).await?,
            false => vec![restored.progress],
        };
        // A pipeline that was killed right after a commit has yet to hand over that commit's history.
        let outbox = Outbox::new(&self.warehouse, &status.entry, &restored.table_id)?;
        outbox.deliver_history(&note.outbox)
    }
}

fn pipelines_table(rows: &[Status]) -> Result<RecordBatch> {
    let lag = |status: &Status| status.tally?.lag_with_unit();
    table([
        ("name", texts(rows, |status| Some(status.entry.name.clone()))),
        ("sink", texts(rows, |status| Some(status.entry.sink.to_string()))),
        ("source", texts(rows, |status| Some(status.entry.source.clone()))),
        ("state", texts(rows, |status| Some(status.state))),
        ("error", texts(rows, |status| status.error.clone())),
        ("rows_in", numbers(rows, |status| Some(status.tally?.rows_in))),
        ("rows_rejected", numbers(rows, |status| Some(status.tally?.rows_rejected))),
        ("lag", numbers(rows, |status| lag(status).map(|(count, _)| count))),
        ("lag_unit", texts(rows, |status| lag(status).map(|(_, unit)| unit))),
        ("last_commit", instants(rows, |status| status.tally?.committed_at_micros)),
    ])
}
