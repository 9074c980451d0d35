//! Gets a statement's pipeline going: at once, or in a live run once its source lets it.

use std::{sync::Arc, time::Duration};

use freshet_api::{Error, Result, options::Entry};
use tokio_util::sync::CancellationToken;

use super::feeds::Opened;
use crate::{
    catalog::{TableRef, pipelines::PipelineEntry},
    engine::{
        Rows, Session,
        access::Client,
        fill::{Feed, Fill},
        session::Place,
    },
    pipeline::{
        note::digest,
        supervisor::{
            Backoff, Basis, Errand,
            presence::{self, UNPLANNED, WAITING},
        },
    },
    sql::Query,
};

/// A table whose statement waits for its source.
#[derive(Clone)]
pub(in crate::engine) struct Awaited {
    /// Cancelled once the wait has ended, one way or another.
    ended: CancellationToken,
    client: Option<Arc<Client>>,
}

impl Session {
    /// In a live run, a statement whose source is down or has no record yet goes on trying in the background, so
    /// that it holds up only the statements that need its table.
    pub(in crate::engine) async fn fill(&self, mut fill: Fill, place: &Place) -> Result<Option<Rows>> {
        let mut origin = Opened::default();
        let stays = self.shared.live && fill.goal.is_none() && !self.warehouse.is_rehearsal();
        // A client is to know whether its one-time write has happened.
        if !stays || (self.shared.is_daemon && !self.starts_pipeline(&fill)?) {
            return self.try_fill(&fill, &mut origin).await;
        }
        let target = self.target(&fill).await?;
        let (name, _) = target.pipeline_names(&fill.sink);
        self.applied.iter().for_each(|applied| applied.note(&name));
        if self.is_running_as(&name, &fill)? {
            return Ok(None);
        }
        let reason = match self.try_fill(&fill, &mut origin).await {
            Err(error) if error.is_transient() || (fill.is_unattended && self.shared.is_daemon) => error,
            result => return result,
        };
        if self.shared.is_daemon {
            let source = match &fill.from {
                Feed::Table { name, .. } => Some(name.to_string()),
                Feed::Query(query) => query.leaves().first().map(|used| used.name.to_string()),
            };
            let entry = self.pipeline_entry(&fill, &target, source.unwrap_or_default())?;
            let lock = presence::hold_lock(&self.warehouse, &name)?;
            let entry = PipelineEntry { state: WAITING.into(), error: Some(reason.to_string()), ..entry };
            self.warehouse.store.put_pipeline(&entry)?;
            if !self.warns_of_suspension(&name)? {
                fill.epoch = Some(entry.epoch);
                self.keep_trying(&name, fill, place, (origin, Some(reason)), Some(lock));
            }
        } else {
            self.keep_trying(&name, fill, place, (origin, Some(reason)), None);
        }
        Ok(None)
    }

    /// Starts a registered pipeline in the background. `lock` is its own.
    pub(in crate::engine) fn resume_pipeline(&self, entry: &PipelineEntry, lock: std::fs::File) -> Result<()> {
        let (session, fill, place) = Self { resumes: true, ..self.clone() }.recall_fill(entry)?;
        session.keep_trying(
            &entry.name,
            Fill { epoch: Some(entry.epoch), ..fill },
            &place,
            Default::default(),
            Some(lock),
        );
        Ok(())
    }

    /// `so_far` has the source and the error of a first try. With the `lock` of a registered pipeline, no error ends
    /// the tries, since what they lack may yet be put right from outside.
    fn keep_trying(
        &self,
        name: &str,
        fill: Fill,
        place: &Place,
        so_far: (Opened, Option<Error>),
        lock: Option<std::fs::File>,
    ) {
        let fill = Fill { is_in_background: true, ..fill };
        let (session, place, ended, own) = (self.clone(), place.clone(), CancellationToken::new(), name.to_owned());
        {
            let mut awaited = self.shared.awaited_tables.lock();
            awaited.retain(|_, other| !other.ended.is_cancelled());
            awaited.insert(fill.sink.key(), Awaited { ended: ended.clone(), client: self.client.clone() });
        }
        let (epoch, mut ended) = (fill.epoch, Some(ended.drop_guard()));
        let trying = async move {
            let ((mut origin, mut last), name, stop) = (so_far, own, &session.shared.supervisor.stop);
            let [mut outage, mut fault] = [2, 60].map(|seconds| Backoff::up_to(Duration::from_secs(seconds)));
            let (mut told, mut basis) = (String::new(), None);
            loop {
                match last {
                    Some(error) if error.is_transient() => {
                        tracing::warn!("{}: waiting: {}", fill.sink, error.message());
                        if lock.is_some() {
                            session.note_state(&name, WAITING, &error);
                        }
                        outage.wait(stop).await;
                    }
                    Some(error) if lock.is_none() => return Err(place.locate(error)),
                    Some(error) => {
                        if std::mem::replace(&mut told, error.message()) != told {
                            tracing::error!(
                                "{}",
                                place.locate(error.clone().context(format_args!("pipeline `{name}`")))
                            );
                        }
                        session.note_state(&name, UNPLANNED, &error);
                        (origin, _) = (Opened::default(), ended.take());
                        fault.wait(stop).await;
                    }
                    None => {}
                }
                // The source stays open between tries, unless its catalog has been changed.
                let now = (!origin.is_empty()).then(|| session.basis(&fill, origin.holder()).ok()).flatten();
                if basis.is_some() && basis != now {
                    origin = Opened::default();
                }
                basis = now.filter(|_| !origin.is_empty());
                let Err(error) = session.try_fill(&fill, &mut origin).await else { return Ok(()) };
                last = Some(error);
            }
        };
        self.shared.supervisor.send_on(Errand::Start(name.to_lowercase()), epoch, trying);
    }

    /// The state is only for people, so failing to store it stops nothing.
    pub(in crate::engine) fn note_state(&self, pipeline: &str, state: &str, error: &Error) {
        if let Err(error) = self.warehouse.store.set_pipeline_state(pipeline, state, Some(&error.to_string())) {
            tracing::warn!("{pipeline}: {}", error.message());
        }
    }

    /// Returns whether it is suspended.
    pub(in crate::engine) fn warns_of_suspension(&self, name: &str) -> Result<bool> {
        let is_suspended = self.warehouse.store.pipeline(name)?.is_some_and(|entry| entry.is_suspended);
        if is_suspended {
            tracing::warn!("{name}: it stays suspended; ALTER PIPELINE .. RESUME would start it");
        }
        Ok(is_suspended)
    }

    /// Waits while a statement that is to create the table waits for its source. Another client's could hold this
    /// one up for ever, and is not waited for unless `is_patient`. Nor does a scheduled refresh wait.
    pub(in crate::engine) async fn await_creation(&self, table: &TableRef, is_patient: bool) -> Result<()> {
        let awaited = self.shared.awaited_tables.lock().get(&table.key()).cloned();
        let Some(Awaited { ended, client }) = awaited.filter(|own| !own.ended.is_cancelled()) else { return Ok(()) };
        let is_stranger = self.client.as_ref().is_some_and(|own| !client.is_some_and(|other| Arc::ptr_eq(own, &other)));
        if !is_patient && (is_stranger || self.is_in_background) {
            return Err(Error::new(format!(
                "the table `{table}` does not exist yet: its pipeline waits for its source"
            ))
            .hint("SHOW PIPELINES says why"));
        }
        ended.cancelled().await;
        Ok(())
    }

    /// For a statement that is about to create `table` by other means.
    pub(in crate::engine) fn check_unclaimed(&self, table: &TableRef) -> Result<()> {
        let claims = |entry: &PipelineEntry| entry.sink.key() == table.key() && entry.state == WAITING;
        let Some(entry) = self.warehouse.store.pipelines()?.into_iter().find(claims) else { return Ok(()) };
        Err(Error::new(format!("the pipeline `{}` is to create `{table}`, and waits for its source", entry.name))
            .hint("choose another name, or first DROP PIPELINE it"))
    }

    /// Whether this very statement runs here already, or waits for its source.
    fn is_running_as(&self, name: &str, fill: &Fill) -> Result<bool> {
        let (supervisor, registered) = (&self.shared.supervisor, self.warehouse.store.pipeline(name)?);
        let is_same =
            |entry: &PipelineEntry| entry.statement.as_ref().is_some_and(|own| own.means_the_same(&fill.statement));
        let Some(entry) = registered.filter(|entry| !entry.is_suspended && is_same(entry)) else { return Ok(false) };
        match supervisor.started(name).filter(|own| own.is_going_on()) {
            Some(running) => Ok(self.basis(fill, running.basis.holder.clone())? == running.basis),
            None => {
                Ok(entry.state == WAITING && supervisor.errands().contains_key(&Errand::Start(name.to_lowercase())))
            }
        }
    }

    /// References count by what they stand for now, so that a new password restarts its pipelines.
    pub(in crate::engine) fn basis(&self, fill: &Fill, holder: Option<String>) -> Result<Basis> {
        let store = &self.warehouse.store;
        let catalogs = store.catalogs()?.into_iter().map(|(name, options)| (name, String::new(), options));
        let declared =
            store.declared_tables()?.into_iter().map(|(name, spec)| (name.to_string(), spec.to_sql(), spec.options));
        let mut text = fill.query().map(Query::normalized).unwrap_or_default();
        for (_, sql, options) in
            catalogs.chain(declared).filter(|(name, ..)| holder.as_ref().is_none_or(|own| own == name))
        {
            let value = |entry: &Entry| (entry.key.clone(), entry.resolved().ok(), entry.base_dir.clone());
            text += &format!("{sql} {:?}", options.iter().map(value).collect::<Vec<_>>());
        }
        text += &serde_json::to_string(&fill.statement).map_err(Error::internal)?;
        Ok(Basis { holder, digest: digest(&text) })
    }
}
