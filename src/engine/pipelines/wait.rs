//! `WAIT FOR PIPELINE`, which works from any process, since it goes by what the pipeline's table has stored.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use freshet_api::{
    Error, Options, Result,
    progress::Progress,
    sink::Sink,
    source::{Source, Start},
};

use super::{
    feeds::{Feeds, Followed},
    follow,
};
use crate::{
    catalog::pipelines::PipelineEntry,
    engine::Session,
    pipeline::{input::Origin, note::Note, supervisor::presence},
    sql::ast::Name,
    stateful::{Entry, Internal, Stamped},
};

const POLL: Duration = Duration::from_millis(100);
/// How long a daemon may need to take up a pipeline that another process has left.
const TAKEOVER: Duration = Duration::from_secs(5);

impl Session {
    pub(in crate::engine) async fn wait_for_pipeline(&self, name: &Name, timeout: Option<Duration>) -> Result<()> {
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

    /// The sources that a pipeline follows, as they are now, each with its name there.
    async fn followed_by(&self, entry: &PipelineEntry) -> Result<Vec<(String, Followed, Origin)>> {
        let (session, fill, place) = Self { resumes: true, ..self.clone() }.recall_fill(entry)?;
        let relations = session.relations_of(&fill).await.map_err(|error| place.locate(error))?;
        let (feeds, target) = (Feeds::new(&fill, relations)?, session.target(&fill).await?);
        let with_origin =
            |(name, followed)| follow::origin_of(&fill, &target, &followed).map(|origin| (name, followed, origin));
        feeds.followed.into_iter().map(with_origin).collect()
    }

    /// The source of a pipeline, as it is now. Of several, it is a database if one is.
    pub(in crate::engine) async fn origin_of(&self, entry: &PipelineEntry) -> Result<Origin> {
        let origins = self.followed_by(entry).await?.into_iter().map(|(.., origin)| origin);
        origins
            .max_by_key(|origin| origin.current_rows().is_some())
            .ok_or_else(|| Error::internal("a pipeline without a source"))
    }

    pub(in crate::engine) async fn reads_database(&self, entry: &PipelineEntry) -> bool {
        self.origin_of(entry).await.is_ok_and(|origin| origin.current_rows().is_some())
    }

    /// Returns once it has stored all that its sources hold now.
    pub(in crate::engine) async fn wait_for(&self, entry: &PipelineEntry) -> Result<()> {
        let (mut sink, internal) = (self.sink_of(entry).await?, self.internal_of(entry).await?);
        self.check_running(entry, true)?;
        match internal.exists() {
            true => self.wait_for_result(entry, &mut *sink, &internal).await,
            false => self.wait_for_source(entry, &mut *sink, self.origin_of(entry).await?).await,
        }
    }

    /// Waits for each input of a stateful pipeline, and then for a checkpoint that has read them all.
    async fn wait_for_result(&self, entry: &PipelineEntry, sink: &mut dyn Sink, internal: &Internal) -> Result<()> {
        // A request to read them again reaches the inputs from the sink.
        self.wait_until(entry, sink, |_, note| Ok(note.resnapshot.as_ref().is_none_or(|request| request.has_begun)))
            .await?;
        let (mut sources, mut tables, mut landings) = (Vec::new(), Vec::new(), Vec::new());
        for (name, followed, origin) in self.followed_by(entry).await? {
            match followed {
                Followed::Stored(_, stored) => tables.extend(stored.table),
                Followed::Outside(_) => sources.push((name, origin)),
            }
        }
        let named: Vec<_> = sources.iter().map(|(name, origin)| (name.as_str(), origin)).collect();
        let shares = internal.share_out(&named).await?;
        for ((name, origin), (_, landed)) in sources.into_iter().zip(shares) {
            let unread = || Error::new(format!("the pipeline `{}` has yet to read `{name}`", entry.name));
            let mut table = landed.ok_or_else(unread)?.table;
            landings.push(async move {
                self.wait_for_source(entry, &mut Stamped::new(table.clone()), origin).await?;
                table.catch_up().await.map(|()| table)
            });
        }
        tables.extend(futures::future::try_join_all(landings).await?);
        let has_read_all = |progress: &Progress, note: &Note| {
            let last =
                Entry::read(progress)?.filter(|last| note.resnapshot.is_none() && last.query == note.definition.logic);
            Ok(last.is_some_and(|last| {
                tables
                    .iter()
                    .all(|table| last.input(table.id()).is_some_and(|read| read.table.version >= table.version()))
            }))
        };
        self.wait_until(entry, sink, has_read_all).await
    }

    async fn wait_for_source(&self, entry: &PipelineEntry, sink: &mut dyn Sink, origin: Origin) -> Result<()> {
        let input = self.input(origin, &Options::default(), &[], &self.settings.zone()?)?;
        let (progress, mut wanted) = (Arc::new(sink.restore().await?.progress), Vec::<(&dyn Source, _, _)>::new());
        let start = if progress.is_empty() { Start::Configured } else { Start::Beginning };
        for member in &input.origin.members {
            let horizon =
                Arc::clone(&member.source).horizon(input.request(Arc::clone(&progress), start, false)).await?;
            wanted.extend(horizon.into_iter().map(|(split, position)| (&*member.source, split, position)));
        }
        let has_all = |progress: &Progress, note: &Note| {
            let mut has_all = note.resnapshot.is_none();
            for (source, split, wanted) in &wanted {
                has_all &= progress.get(split).map_or(Ok(false), |own| source.has_reached(split, own, wanted))?;
            }
            Ok(has_all)
        };
        self.wait_until(entry, sink, has_all).await
    }

    /// Fails if the pipeline stops before `is_enough` holds of what `sink` has.
    async fn wait_until(
        &self,
        entry: &PipelineEntry,
        sink: &mut dyn Sink,
        is_enough: impl Fn(&Progress, &Note) -> Result<bool>,
    ) -> Result<()> {
        let since = Instant::now();
        loop {
            let is_lenient = since.elapsed() < TAKEOVER && presence::has_daemon(&self.warehouse);
            let (stopped, restored) = (self.check_running(entry, is_lenient), sink.restore().await?);
            if is_enough(&restored.progress, &Note::read(restored.note)?.unwrap_or_default())? {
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
        let gone = || Error::new(format!("the pipeline `{}` has been dropped", entry.name));
        let entry = self.warehouse.store.pipeline(&entry.name)?.ok_or_else(gone)?;
        match presence::state(&self.warehouse, &entry) {
            _ if presence::is_running(&self.warehouse, &entry) => Ok(()),
            (presence::SUSPENDED, _) => Err(Error::new(format!("the pipeline `{}` is suspended", entry.name))
                .hint("ALTER PIPELINE .. RESUME starts it")),
            (_, None) if is_lenient => Ok(()),
            (_, None) => {
                Err(Error::new(format!("the pipeline `{}` is stopped", entry.name)).hint("run its statement again"))
            }
            (_, Some(error)) => Err(Error::new(format!("the pipeline `{}` has stopped: {error}", entry.name))),
        }
    }
}
