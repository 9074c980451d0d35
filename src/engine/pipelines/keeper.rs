//! Keeps a live engine in step with the catalog, which other processes change too. Any live engine stops what has been
//! suspended or dropped. A daemon also runs whatever is registered, unless a process that is no daemon does.

use std::{
    collections::{HashMap, HashSet},
    sync::{
        Once,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use freshet_api::Result;
use tokio::{runtime::Handle, sync::watch};

use crate::{
    catalog::{pipelines::PipelineEntry, store::Revisions},
    engine::{Engine, Session},
    pipeline::supervisor::{
        Errand, Goal, Started,
        presence::{self, FAILED, UNPLANNED},
    },
};

const POLL: Duration = Duration::from_millis(250);
/// For what no revision shows, such as a statement that was cancelled between stopping a pipeline and starting it.
const FULL_LOOK: Duration = Duration::from_secs(10);

pub(in crate::engine) struct Keeper {
    started: Once,
    adopts: AtomicBool,
    /// The revision of the definitions.
    pub definitions: watch::Sender<i64>,
}

impl Default for Keeper {
    fn default() -> Self {
        Self { started: Once::new(), adopts: AtomicBool::new(false), definitions: watch::Sender::new(0) }
    }
}

impl Engine {
    /// Has this daemon's pipelines run on the caller's threads, and shows other processes that it is there.
    pub(crate) fn settle_in(&self) -> Result<std::fs::File> {
        self.shared.supervisor.home.get_or_init(Handle::current);
        presence::announce_daemon(&self.warehouse)
    }

    /// From now on, runs all that the warehouse has registered.
    pub(crate) async fn resume_all(&self) -> Result<()> {
        let session = self.session();
        let outcome = async {
            session.adopt_pipelines()?;
            session.adopt_schedules(true).await
        };
        let outcome = outcome.await;
        self.shared.keeper.adopts.store(true, Ordering::Relaxed);
        session.keep_watch();
        outcome
    }
}

impl Session {
    pub(in crate::engine) fn keep_watch(&self) {
        self.shared.keeper.started.call_once(|| {
            let engine = Engine { shared: self.shared.clone(), warehouse: self.warehouse.clone() };
            // It is not among the work that a run waits for.
            let stop = self.shared.supervisor.stop.clone();
            self.shared.supervisor.threads().spawn(stop.run_until_cancelled_owned(engine.session().watch_catalog()));
        });
    }

    async fn watch_catalog(self) {
        let (mut seen, mut looked, mut left_to_others) = (Revisions::default(), Instant::now(), Vec::<String>::new());
        loop {
            tokio::time::sleep(POLL).await;
            let step = async {
                let (now, adopts) =
                    (self.warehouse.store.revisions()?, self.shared.keeper.adopts.load(Ordering::Relaxed));
                let is_due = looked.elapsed() > FULL_LOOK;
                let is_any_free = self.shared.supervisor.has_yielded.swap(false, Ordering::Relaxed)
                    || left_to_others.iter().any(|name| self.can_adopt(name));
                if now.pipelines != seen.pipelines || is_due || is_any_free {
                    looked = Instant::now();
                    self.stop_unwanted()?;
                    left_to_others = if adopts { self.adopt_pipelines()? } else { Vec::new() };
                }
                if now.definitions != seen.definitions {
                    self.shared.keeper.definitions.send_replace(now.definitions);
                }
                if adopts && (now.definitions != seen.definitions || is_due) {
                    self.adopt_schedules(false).await?;
                }
                Ok::<_, freshet_api::Error>(now)
            };
            match step.await {
                Ok(now) => seen = now,
                Err(error) => tracing::warn!("{}", error.message()),
            }
        }
    }

    fn stop_unwanted(&self) -> Result<()> {
        // Work starts after its entry is written, so what is listed here first has its entry in what is read next.
        let (supervisor, store) = (&self.shared.supervisor, &self.warehouse.store);
        let (started, errands) = (supervisor.all_started(), supervisor.errands());
        let entries: HashMap<_, _> = store.pipelines()?.into_iter().map(|own| (own.name.to_lowercase(), own)).collect();
        for (key, own) in started.iter().filter(|(_, own)| own.goal == Goal::Follow) {
            let is_redefined = |entry: &PipelineEntry| {
                entry.statement.as_ref().zip(own.entry.statement.as_ref()).is_some_and(|(a, b)| !a.means_the_same(b))
            };
            let why = match entries.get(key) {
                None if own.is_done() => {
                    supervisor.forget(key);
                    continue;
                }
                None => "dropped",
                Some(entry) if entry.is_suspended => "suspended or dropped",
                Some(entry) if self.shared.is_daemon && is_redefined(entry) => "defined anew",
                Some(_) => continue,
            };
            if own.is_going_on() {
                tracing::info!("{}: stopping, as it has been {why}", own.entry.name);
                own.stop.cancel();
            }
        }
        let mirrors = store.mirrors()?;
        for (errand, (epoch, stop)) in errands.into_iter().filter(|(_, (epoch, _))| epoch.is_some()) {
            let registered = match &errand {
                Errand::Start(key) | Errand::Examine(key) => {
                    entries.get(key).filter(|entry| !entry.is_suspended).map(|entry| entry.epoch)
                }
                Errand::Mirror(key) => mirrors.iter().find(|entry| entry.key == *key).map(|entry| entry.epoch),
            };
            if registered.is_none() || (self.shared.is_daemon && registered != epoch) {
                stop.cancel();
            }
        }
        Ok(())
    }

    /// One that has ended by itself would only do so again, unless it is its source that cannot be opened now.
    fn examine(&self, own: &Started, entry: PipelineEntry) {
        if entry.state != FAILED || own.is_examined.swap(true, Ordering::Relaxed) {
            return;
        }
        let session = self.clone();
        self.shared.supervisor.send_on(Errand::Examine(entry.name.to_lowercase()), Some(entry.epoch), async move {
            if let Err(error) = session.origin_of(&entry).await {
                session.shared.supervisor.forget(&entry.name.to_lowercase());
                session.warehouse.store.update_pipeline(&PipelineEntry {
                    state: UNPLANNED.into(),
                    error: Some(error.to_string()),
                    ..entry
                })?;
            }
            Ok(())
        });
    }

    /// Beside another daemon, this one stands by or takes a share.
    fn can_adopt(&self, name: &str) -> bool {
        let is_here = self.shared.supervisor.started(name).is_some_and(|own| !own.is_done());
        !presence::is_held(&self.warehouse, name) || (!is_here && presence::is_served(&self.warehouse, name))
    }

    /// Returns the names of those that something else holds for now.
    fn adopt_pipelines(&self) -> Result<Vec<String>> {
        let (supervisor, store, mut held) = (&self.shared.supervisor, &self.warehouse.store, Vec::new());
        let (entries, started, errands) = (store.pipelines()?, supervisor.all_started(), supervisor.errands());
        for entry in entries.into_iter().filter(|entry| !entry.is_suspended) {
            let key = entry.name.to_lowercase();
            if let Some(own) = started.get(&key).filter(|own| own.goal == Goal::Follow && !own.stop.is_cancelled()) {
                if !own.is_done() {
                    // Its state is stored a moment before it is done.
                    held.extend((entry.state == FAILED).then_some(entry.name));
                    continue;
                } else if own.entry.epoch == entry.epoch {
                    self.examine(own, entry);
                    continue;
                }
            }
            if errands.contains_key(&Errand::Start(key)) {
                continue;
            }
            if !self.can_adopt(&entry.name) {
                held.push(entry.name);
                continue;
            }
            // Whoever suspends or drops it from here on waits for this lock.
            let lock = presence::hold_lock(&self.warehouse, &entry.name)?;
            if let Some(entry) = store.pipeline(&entry.name)?.filter(|now| now.epoch == entry.epoch)
                && let Err(error) = self.resume_pipeline(&entry, lock)
            {
                self.note_state(&entry.name, FAILED, &error);
            }
        }
        let databases: HashSet<_> =
            self.warehouse.databases(crate::catalog::WAREHOUSE)?.iter().map(|name| name.to_lowercase()).collect();
        // A mirror into a lake sees for itself whether its database is still there.
        let is_in_lake = |database: &str| crate::catalog::DatabaseRef::from_stored(database).catalog.is_some();
        for mirror in
            store.mirrors()?.into_iter().filter(|own| databases.contains(&own.database) || is_in_lake(&own.database))
        {
            if !supervisor.errands().contains_key(&Errand::Mirror(mirror.key.clone())) {
                self.resume_mirror(mirror);
            }
        }
        Ok(held)
    }
}
