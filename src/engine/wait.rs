//! `WAIT FOR PIPELINE`, which works from any process, since it goes by what the pipeline's table has stored.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use freshet_api::{
    Error, Options, Result,
    sink::Sink,
    source::{Source, Start},
};
use freshet_storage::Compression;
use freshet_table::TableSink;

use super::{Session, fill::Feed, follow::table_origin, resolve::Relation};
use crate::{
    catalog::pipelines::PipelineEntry,
    pipeline::{input::Origin, note::Note, supervisor::presence},
    sql::ast::Name,
};

const POLL: Duration = Duration::from_millis(100);
/// How long a daemon may need to take up a pipeline that another process has left.
const TAKEOVER: Duration = Duration::from_secs(5);

impl Session {
    pub(super) async fn wait_for_pipeline(&self, name: &Name, timeout: Option<Duration>) -> Result<()> {
        let waiting = async {
            // In a live run, its statement may still be waiting for its source.
            let registered = self.pipeline_named(name).map(|entry| entry.sink);
            if let Ok(table) = registered.or_else(|_| self.table_ref(name)) {
                self.await_creation(&table, true).await?;
            }
            let entry = self.pipeline_named(name)?;
            if self.warehouse.is_rehearsal() { Ok(()) } else { self.wait_for(&entry).await }
        };
        let late = || {
            Error::new(format!("the pipeline `{name}` has not caught up in time"))
                .hint("SHOW PIPELINES has its lag; give a longer TIMEOUT")
        };
        let outcome = tokio::time::timeout(timeout.unwrap_or(Duration::MAX), waiting).await;
        outcome.unwrap_or_else(|_| Err(late())).map_err(|error| error.at(name.span()))
    }

    /// The source of a pipeline, as it is now.
    pub(super) async fn origin_of(&self, entry: &PipelineEntry) -> Result<Origin> {
        let (session, fill, place) = Self { resumes: true, ..self.clone() }.recall_fill(entry)?;
        let relation = match &fill.from {
            Feed::Table { name, hint, .. } => session.resolve_source(name, hint, &fill.sink).await.map(Some),
            Feed::Query(query) => session.resolve_tables(query).await.map(|mut all| all.pop()),
        };
        match relation.map_err(|error| place.locate(error))? {
            Some(Relation::Outside(origin)) => Ok(origin),
            Some(Relation::Stored(name, stored)) => table_origin(&fill, &session.target(&fill).await?, &name, *stored),
            _ => Err(Error::internal("a pipeline without a source")),
        }
    }

    pub(super) async fn reads_database(&self, entry: &PipelineEntry) -> bool {
        self.origin_of(entry).await.is_ok_and(|origin| origin.current_rows().is_some())
    }

    /// Returns once it has stored all that its source holds now.
    pub(super) async fn wait_for(&self, entry: &PipelineEntry) -> Result<()> {
        let Some(table) = self.warehouse.open_table(&entry.sink).await?.and_then(|stored| stored.table) else {
            return Err(Error::new(format!("the pipeline `{}` has no table that keeps its positions", entry.name)));
        };
        self.check_running(entry, true)?;
        let mut sink = TableSink::new(table, &entry.progress_key, Compression::SNAPPY);
        let input = self.input(self.origin_of(entry).await?, &Options::default(), &[], &self.settings.zone()?)?;
        let (progress, mut wanted) = (Arc::new(sink.restore().await?.progress), Vec::<(&dyn Source, _, _)>::new());
        let start = if progress.is_empty() { Start::Configured } else { Start::Beginning };
        for member in &input.origin.members {
            let horizon =
                Arc::clone(&member.source).horizon(input.request(Arc::clone(&progress), start, false)).await?;
            wanted.extend(horizon.into_iter().map(|(split, position)| (&*member.source, split, position)));
        }
        let since = Instant::now();
        loop {
            let is_lenient = since.elapsed() < TAKEOVER && presence::has_daemon(&self.warehouse);
            let (stopped, restored) = (self.check_running(entry, is_lenient), sink.restore().await?);
            let mut has_all = Note::read(restored.note)?.is_none_or(|note| note.resnapshot.is_none());
            for (source, split, wanted) in &wanted {
                has_all &=
                    restored.progress.get(split).map_or(Ok(false), |own| source.has_reached(split, own, wanted))?;
            }
            if has_all {
                return Ok(());
            }
            stopped?;
            presence::nudge(&self.warehouse, &entry.name);
            if self.shared.supervisor.stop.run_until_cancelled(tokio::time::sleep(POLL)).await.is_none() {
                return Err(Error::new("Freshet is stopping"));
            }
        }
    }

    /// With `is_lenient`, one that has merely ended may still turn out to have everything.
    fn check_running(&self, entry: &PipelineEntry, is_lenient: bool) -> Result<()> {
        let entry =
            self.pipeline_named(&Name { qualifiers: Vec::new(), last: crate::sql::ast::Ident::plain(&entry.name) })?;
        match presence::state(&self.warehouse, &entry) {
            _ if presence::is_running(&self.warehouse, &entry) => Ok(()),
            (_, None) if is_lenient => Ok(()),
            (presence::SUSPENDED, _) => Err(Error::new(format!("the pipeline `{}` is suspended", entry.name))
                .hint("ALTER PIPELINE .. RESUME starts it")),
            (_, None) => {
                Err(Error::new(format!("the pipeline `{}` is stopped", entry.name)).hint("run its statement again"))
            }
            (_, Some(error)) => Err(Error::new(format!("the pipeline `{}` has stopped: {error}", entry.name))),
        }
    }
}
