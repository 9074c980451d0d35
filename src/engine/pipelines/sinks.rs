//! Opens and creates what a pipeline writes to: a table, a Kafka topic or a blackhole.

use arrow::datatypes::Fields;
use freshet_api::{
    Error, Result,
    progress::Progress,
    sink::{Restored, Sink},
    types::Zone,
};
use freshet_kafka::{KafkaSink, SinkSettings, Takes};
use freshet_storage::Compression;
use freshet_table::{Definition, TableSink};

use crate::{
    catalog::pipelines::PipelineEntry,
    engine::{
        Session,
        fill::{Fill, Target},
        inspect::show::spec_of,
        tables::create::definition,
    },
    pipeline::{blackhole::Blackhole, note::Note, options::SinkKind},
    sql::ast::TableSpec,
    stateful::{Internal, Stamped},
};

/// What a sink has of a pipeline's earlier runs.
#[derive(Default)]
pub(in crate::engine) struct Earlier {
    pub note: Option<Note>,
    pub progress: Progress,
}

impl Target {
    /// `None` for a sink that is no topic.
    pub fn topic(&self) -> Result<Option<SinkSettings>> {
        (self.write.sink == SinkKind::Kafka).then(|| SinkSettings::new(&self.options)).transpose()
    }

    /// The key by which the sink replaces rows, where the statement has `key`. It is refused if it can only append, and
    /// `changing` says why rows can change.
    pub fn matching_key(&self, fill: &Fill, key: &[String], changing: Option<&str>) -> Result<Vec<String>> {
        match (self.topic()?.map(|topic| topic.takes()), changing) {
            (Some(Takes::Appends), Some(why)) => {
                Err(Error::new(format!("the topic of `{}` takes only new rows, and {why}", fill.sink))
                    .hint("write 'format' = 'debezium-json', or use 'connector' = 'upsert-kafka' with a PRIMARY KEY")
                    .at(fill.name.span()))
            }
            (Some(Takes::Appends | Takes::Retractions), _) => Ok(Vec::new()),
            (Some(Takes::Upserts) | None, _) => Ok(key.to_vec()),
        }
    }

    /// Whether a change reaches it only with the whole row that it replaces.
    pub fn needs_old_rows(&self) -> Result<bool> {
        Ok(self.topic()?.is_some_and(|topic| topic.takes() == Takes::Retractions))
    }

    /// For people.
    pub fn describe(&self) -> Result<String> {
        let age = if self.stored.is_some() { "existing" } else { "new" };
        Ok(match (self.kind(), self.topic()?) {
            (Some(kind), _) => format!("{age} {kind} table"),
            (None, Some(settings)) => format!("Kafka topic {}", settings.topic()),
            (None, None) => "blackhole".into(),
        })
    }
}

fn keeps_no_positions(entry: &PipelineEntry) -> Error {
    Error::new(format!("the pipeline `{}` has no table that keeps its positions", entry.name))
}

impl Session {
    /// It also gives `target` the columns that the sink has now.
    pub(in crate::engine) async fn earlier_runs(&self, target: &mut Target, entry: &PipelineEntry) -> Result<Earlier> {
        if let Some(topic) =
            target.topic()?.filter(|topic| topic.transaction_timeout() < 2 * target.write.checkpoint_interval)
        {
            let timeout = topic.transaction_timeout();
            return Err(Error::new(format!(
                "a checkpoint is one Kafka transaction, which times out after {timeout:?}"
            ))
            .hint("keep 'checkpoint.interval' within half of 'properties.transaction.timeout.ms'"));
        }
        let restored = match (target.stored.as_ref().and_then(|stored| stored.table.clone()), target.topic()?) {
            (Some(table), _) => {
                table.check_writable()?;
                TableSink::new(table, &entry.progress_key, target.write.compression).restore().await?
            }
            (None, Some(topic)) => {
                KafkaSink::new(topic, target.columns.clone(), Vec::new(), &entry.name, Zone::utc()?).restore().await?
            }
            (None, None) => return Ok(Earlier::default()),
        };
        let Restored { columns, progress, note, .. } = restored;
        if target.stored.is_some() || target.filled.is_none() {
            target.columns = columns;
        }
        Ok(Earlier { note: Note::read(note)?, progress })
    }

    /// Has the warehouse remember a sink that is no table.
    pub(in crate::engine) fn declare_sink(&self, fill: &Fill, wanted: &Definition) -> Result<()> {
        let options = fill.spec().map(|spec| spec.options.clone()).unwrap_or_default();
        self.warehouse.store.put_declared_table(&fill.sink, &TableSpec { options, ..spec_of(wanted) })
    }

    /// Creates the sink if the statement does, and gives `target` its table. `None` if another process was first.
    pub(in crate::engine) async fn open_sink(
        &self,
        (fill, target, entry): (&Fill, &mut Target, &PipelineEntry),
        columns: &Fields,
        key: &[String],
        zone: &Zone,
    ) -> Result<Option<Box<dyn Sink>>> {
        let (wanted, topic) =
            (fill.spec().map(|spec| definition(spec, columns.clone(), key)).transpose()?, target.topic()?);
        topic.iter().try_for_each(|topic| topic.check(columns, key).map_err(|error| error.at(fill.name.span())))?;
        match (&wanted, &target.stored, target.write.sink) {
            (None, ..) => {}
            (Some(wanted), Some(stored), _) if stored.table.is_none() => {
                self.warehouse.rehearse_table(&fill.sink, Some(wanted));
            }
            (Some(_), Some(_), _) => {}
            (Some(wanted), None, SinkKind::Table(_)) => match self.warehouse.create_table(&fill.sink, wanted).await? {
                Some(created) => target.stored = Some(created),
                None => return Ok(None),
            },
            (Some(wanted), None, _) => self.declare_sink(fill, wanted)?,
        }
        Ok(Some(match (target.stored.as_ref().and_then(|stored| stored.table.clone()), topic) {
            (Some(table), _) => {
                let mut sink = TableSink::new(table, &entry.progress_key, target.write.compression);
                if let Some(wanted) = wanted {
                    // Changed options apply, and `SHOW CREATE TABLE` should say so.
                    if !self.warehouse.rehearse_table(&fill.sink, Some(&wanted)) {
                        sink.set_options(&wanted.options).await?;
                    }
                }
                Box::new(sink)
            }
            (None, Some(topic)) => {
                Box::new(KafkaSink::new(topic, columns.clone(), key.to_vec(), &entry.name, zone.clone()))
            }
            (None, None) => Box::new(Blackhole::new(columns.clone())),
        }))
    }

    /// The topic that a registered pipeline writes to, if it does.
    pub(in crate::engine) async fn topic_of(&self, entry: &PipelineEntry) -> Result<Option<KafkaSink>> {
        let is_topic = |spec: &TableSpec| matches!(SinkKind::of(&spec.options), Ok(SinkKind::Kafka));
        let Some(declared) = self.warehouse.store.declared_table(&entry.sink)?.filter(is_topic) else {
            return Ok(None);
        };
        let key = declared.primary_key.into_iter().map(|name| name.text).collect();
        let (session, fill, place) = self.recall_fill(entry)?;
        let target = session.target(&fill).await.map_err(|error| place.locate(error))?;
        let topic = target.topic().map_err(|error| place.locate(error))?;
        Ok(topic
            .zip(Some(Zone::utc()?))
            .map(|(topic, zone)| KafkaSink::new(topic, target.columns, key, &entry.name, zone)))
    }

    /// The sink of a registered pipeline, unless it keeps nothing or is yet to be created.
    pub(in crate::engine) async fn sink_if_any(&self, entry: &PipelineEntry) -> Result<Option<Box<dyn Sink>>> {
        Ok(match self.warehouse.open_table(&entry.sink).await?.and_then(|stored| stored.table) {
            Some(table) => Some(Box::new(TableSink::new(table, &entry.progress_key, Compression::SNAPPY))),
            None => self.topic_of(entry).await?.map(|topic| Box::new(topic) as _),
        })
    }

    pub(in crate::engine) async fn sink_of(&self, entry: &PipelineEntry) -> Result<Box<dyn Sink>> {
        self.sink_if_any(entry).await?.ok_or_else(|| keeps_no_positions(entry))
    }

    /// Where a pipeline has its internal tables, if it is stateful. `table` is its sink.
    pub(in crate::engine) fn internal(&self, entry: &PipelineEntry, table: Option<&freshet_table::Table>) -> Internal {
        Internal::new(
            &self.warehouse,
            &table.map_or_else(|| entry.sink.key(), |table| table.id().into()),
            &entry.progress_key,
        )
    }

    pub(in crate::engine) async fn internal_of(&self, entry: &PipelineEntry) -> Result<Internal> {
        Ok(self.internal(entry, self.warehouse.open_table(&entry.sink).await?.and_then(|stored| stored.table).as_ref()))
    }

    /// What keeps the positions in a pipeline's sources: its internal tables, or else its sink.
    pub(in crate::engine) async fn position_keepers(&self, entry: &PipelineEntry) -> Result<Vec<Box<dyn Sink>>> {
        let internal = self.internal_of(entry).await?;
        Ok(match internal.exists() {
            true => internal.inputs().await?.into_iter().map(|(_, table)| Box::new(Stamped::new(table)) as _).collect(),
            false => self.sink_if_any(entry).await?.into_iter().collect(),
        })
    }

    pub(in crate::engine) async fn source_positions(&self, entry: &PipelineEntry) -> Result<Vec<Progress>> {
        let mut positions = Vec::new();
        for mut keeper in self.position_keepers(entry).await? {
            positions.push(keeper.restore().await?.progress);
        }
        Ok(positions)
    }
}
