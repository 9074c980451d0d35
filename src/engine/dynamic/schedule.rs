//! When refreshes happen by themselves. A live engine has them in the background, and any other before it goes on.

use std::{
    collections::{HashMap, HashSet},
    time::{Duration, Instant, SystemTime},
};

use freshet_api::{Result, watch::Stamps};
use freshet_table::Post;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::{bind::Cut, graph::KnownGraph, status::RefreshCounts};
use crate::{
    catalog::{
        TableRef,
        refreshes::{RefreshRun, Trigger},
    },
    dynamic::{
        definition::{DynamicTable, Freshness},
        modes::Mode,
        now_micros,
    },
    engine::Session,
};

/// How many refreshes that no statement asked for run at one time, for each core.
const TURNS_PER_CORE: usize = 4;
/// In a table's folder. Its time is when a schedule last found that nothing had happened to the table or its sources.
pub(super) const CHECKED: &str = "_dynamic/checked";
const POST: &str = "(schedule)";
const LONGEST_BACKOFF: Duration = Duration::from_secs(600);

pub(in crate::engine) struct Triggers {
    pub(super) graph: KnownGraph,
    pub(super) turns: Semaphore,
    /// By their tables' ids.
    pub(super) counts: Mutex<HashMap<String, RefreshCounts>>,
    /// The ids of the tables that statements have activated before a daemon took up the rest.
    activated: Mutex<Option<HashSet<String>>>,
    /// The ids of the tables whose schedule runs in this process.
    scheduled: Mutex<HashSet<String>>,
    /// For each table whose cascade is running, by its key, the one that is to follow.
    cascades: Mutex<HashMap<String, Option<Cut>>>,
}

impl Default for Triggers {
    fn default() -> Self {
        let turns = Semaphore::new(TURNS_PER_CORE * crate::threads::cores());
        let (graph, counts, scheduled, cascades) = Default::default();
        Self { graph, turns, counts, activated: Mutex::new(Some(HashSet::new())), scheduled, cascades }
    }
}

impl Triggers {
    pub(super) fn count(&self, table: &DynamicTable, run: &RefreshRun, took: Duration) {
        self.counts
            .lock()
            .entry(table.table_id.clone())
            .or_insert_with(|| RefreshCounts::new(&run.name))
            .add(run, took);
    }
}

/// The wait after some failures in a row, which doubles from a second or the interval.
fn backoff(interval: Duration, failures: u32) -> Duration {
    let doubled = interval.max(Duration::from_secs(1)).saturating_mul(1 << failures.min(16));
    doubled.min(LONGEST_BACKOFF.max(interval))
}

impl Session {
    /// After a table has been created or changed, or with `is_new` false, named again.
    pub(super) async fn activate(&self, definition: DynamicTable, is_new: bool) -> Result<()> {
        let Some(freshness) = definition.settings()?.freshness else { return Ok(()) };
        let trigger = if is_new { Trigger::Create } else { Trigger::Schedule };
        let is_due =
            definition.trigger().is_some() && (is_new || self.time_until_due(&definition, freshness)?.is_zero());
        if !self.shared.live {
            return if is_due { self.refresh_and_cascade(&definition, trigger).await.map(drop) } else { Ok(()) };
        }
        self.shared.triggers.activated.lock().iter_mut().for_each(|ids| ids.extend([definition.table_id.clone()]));
        self.schedule(definition, freshness, is_due.then_some(trigger));
        Ok(())
    }

    /// Has a daemon run the schedules that it does not yet. `is_start` also refreshes what fell due while it was down.
    pub(in crate::engine) async fn adopt_schedules(&self, is_start: bool) -> Result<()> {
        let (tables, triggers) = (self.warehouse.store.dynamic_tables()?, &self.shared.triggers);
        triggers.counts.lock().retain(|id, _| tables.iter().any(|table| table.table_id == *id));
        let activated = triggers.activated.lock().take().unwrap_or_default();
        for table in tables.into_iter().filter(|table| !activated.contains(&table.table_id)) {
            match table.trigger() {
                Some(_) if is_start => self.activate(table, false).await?,
                Some(freshness) => self.schedule(table, freshness, None),
                None => {}
            }
        }
        Ok(())
    }

    /// Refreshes it for `trigger`, if there is one, and then keeps its schedule unless this process already does.
    fn schedule(&self, definition: DynamicTable, freshness: Freshness, trigger: Option<Trigger>) {
        let is_first = freshness != Freshness::Upstream
            && self.shared.triggers.scheduled.lock().insert(definition.table_id.clone());
        if !is_first && trigger.is_none() {
            return;
        }
        self.keep_watch();
        self.in_background(move |session| async move {
            if !is_first {
                session.refresh_for(&definition, trigger).await;
                return;
            }
            match session.shared.is_daemon {
                true => session.keep_schedule_or_stand_by(&definition, trigger).await,
                false => session.keep_schedule(&definition, trigger).await,
            }
            session.shared.triggers.scheduled.lock().remove(&definition.table_id);
        });
    }

    /// Returns `false` if it has failed.
    async fn refresh_for(&self, definition: &DynamicTable, trigger: Option<Trigger>) -> bool {
        let Some(trigger) = trigger else { return true };
        let outcome = self.refresh_and_cascade(definition, trigger).await;
        outcome.inspect_err(|error| tracing::warn!("{}", error.message())).is_ok()
    }

    /// Of the daemons that have a table, the one that holds its post keeps its schedule. Runs until it is dropped.
    async fn keep_schedule_or_stand_by(&self, first: &DynamicTable, mut trigger: Option<Trigger>) {
        let (name, mut post, mut stands_by, mut told) = (&first.name, None::<Post>, false, String::new());
        loop {
            let taken = async {
                let own = match post.take() {
                    Some(own) => own,
                    None => self.open_dynamic(first).await?.post(POST),
                };
                post.insert(own).try_take(false, async { self.open_dynamic(first).await.map(drop) }).await
            };
            match taken.await {
                Ok(Some(tenure)) => {
                    if std::mem::take(&mut stands_by) {
                        tracing::info!("{name}: taking over its schedule");
                        trigger = self.overdue(first);
                    }
                    if tenure.keep(self.keep_schedule(first, trigger.take())).await.is_some() {
                        return;
                    }
                    tracing::warn!("{name}: another daemon has taken over its schedule");
                }
                Ok(None) if !std::mem::replace(&mut stands_by, true) => {
                    tracing::info!("{name}: standing by, as another daemon keeps its schedule");
                }
                Ok(None) => {}
                // Its refreshes meet the same trouble and report it. Beside another daemon's they are safe.
                Err(error) if !error.is_transient() => return self.keep_schedule(first, trigger).await,
                Err(error) if std::mem::replace(&mut told, error.message()) != told => {
                    tracing::warn!("{name}: cannot take up its schedule: {told}; trying again");
                }
                Err(_) => {}
            }
            tokio::time::sleep(post.as_ref().map_or(Duration::from_secs(2), Post::pause)).await;
        }
    }

    fn overdue(&self, first: &DynamicTable) -> Option<Trigger> {
        let definition = self.current_definition(first).ok()?;
        self.time_until_due(&definition, definition.trigger()?).ok()?.is_zero().then_some(Trigger::Schedule)
    }

    /// The work ends when the engine stops. A refresh that is cut short changes nothing.
    fn in_background<Work: Future<Output = ()> + Send + 'static>(&self, work: impl FnOnce(Self) -> Work) {
        let session = Self { is_in_background: true, client: None, applied: None, ..self.clone() };
        let (work, stop) = (work(session), self.shared.supervisor.stop.clone());
        self.shared.supervisor.in_background(async move {
            stop.run_until_cancelled(work).await;
            Ok(())
        });
    }

    fn time_until_due(&self, definition: &DynamicTable, freshness: Freshness) -> Result<Duration> {
        let Freshness::Every(interval) = freshness else { return Ok(Duration::ZERO) };
        let runs = self.warehouse.store.last_refreshes(&definition.table_id)?;
        let last = runs.iter().find(|run| run.partition.is_none() && run.error.is_none());
        let age = last.map(|run| Duration::from_micros((now_micros() - run.started_at_micros).max(0) as u64));
        Ok(age.map_or(Duration::ZERO, |age| interval.saturating_sub(age)))
    }

    /// Returns whether any refresh ran.
    async fn refresh_and_cascade(&self, definition: &DynamicTable, trigger: Trigger) -> Result<bool> {
        let mut cut = Cut::default();
        match self.refresh_active(definition, trigger, &mut cut).await? {
            true => self.trigger_downstream(definition.name.clone(), cut).await.map(|()| true),
            false => Ok(false),
        }
    }

    /// The logs of a table and its sources, if they have been left alone from `since` on. While they are, an
    /// incremental refresh would change nothing.
    fn quiet_logs(&self, definition: &DynamicTable, since: SystemTime) -> Option<Stamps> {
        let tables = self.sources_of(definition).into_iter().chain([definition.name.clone()]);
        let logs = tables.map(|table| Some(self.warehouse.folder(&table).ok()?.join("_delta_log")));
        Stamps::settled(logs.collect::<Option<Vec<_>>>()?, since).filter(|_| definition.mode == Mode::Incremental)
    }

    fn mark_checked(&self, table: &TableRef) -> bool {
        let mark =
            self.warehouse.folder(table).ok().and_then(|folder| std::fs::File::create(folder.join(CHECKED)).ok());
        mark.is_some_and(|mark| mark.set_modified(SystemTime::now()).is_ok())
    }

    /// Refreshes it for `trigger`, if there is one, and runs until the table is dropped.
    async fn keep_schedule(&self, first: &DynamicTable, trigger: Option<Trigger>) {
        let mut failures = u32::from(!self.refresh_for(first, trigger).await);
        let mut last_start = Instant::now();
        if let Some(freshness @ Freshness::Every(interval)) = first.trigger()
            && let Ok(left) = self.time_until_due(first, freshness)
            && !left.is_zero()
        {
            last_start = last_start.checked_sub(interval - left).unwrap_or(last_start);
        }
        let mut changes = self.shared.keeper.definitions.subscribe();
        loop {
            changes.mark_unchanged();
            let Ok(found) = self.warehouse.store.dynamic_table(&first.name) else {
                tokio::time::sleep(Duration::from_secs(1)).await;
                continue;
            };
            let Some(definition) = found.filter(|found| found.table_id == first.table_id) else { return };
            let Some(Freshness::Every(interval)) = definition.trigger() else {
                let _ = changes.changed().await;
                continue;
            };
            let mut quiet = None;
            loop {
                let wait = if failures == 0 { interval } else { backoff(interval, failures) };
                tokio::select! {
                    biased;
                    _ = changes.changed() => break,
                    () = tokio::time::sleep(wait.saturating_sub(last_start.elapsed())) => last_start = Instant::now(),
                }
                if quiet.as_ref().is_some_and(Stamps::still_hold) && self.mark_checked(&definition.name) {
                    continue;
                }
                let started = SystemTime::now();
                (failures, quiet) = match self.refresh_and_cascade(&definition, Trigger::Schedule).await {
                    Ok(has_run) => (0, has_run.then(|| self.quiet_logs(&definition, started)).flatten()),
                    Err(_) if self.current_definition(&definition).is_err_and(|error| !error.is_transient()) => break,
                    Err(error) => {
                        tracing::warn!("{}; trying again in {:.0?}", error.message(), backoff(interval, failures + 1));
                        (failures + 1, None)
                    }
                };
            }
        }
    }

    pub(super) async fn trigger_downstream(&self, changed: TableRef, cut: Cut) -> Result<()> {
        match self.shared.live {
            true => self.cascade_in_background(changed, cut),
            false => self.cascade(&changed, cut).await?,
        }
        Ok(())
    }

    /// The triggers that come while a table's cascade runs become one more.
    fn cascade_in_background(&self, changed: TableRef, cut: Cut) {
        if self.shared.triggers.cascades.lock().insert(changed.key(), Some(cut)).is_some() {
            return;
        }
        self.in_background(move |session| async move {
            let next = || {
                let mut cascades = session.shared.triggers.cascades.lock();
                cascades.get_mut(&changed.key())?.take().or_else(|| cascades.remove(&changed.key()).flatten())
            };
            let mut failures = 0;
            while let Some(cut) = next() {
                let Err(error) = session.cascade(&changed, cut).await else {
                    failures = 0;
                    continue;
                };
                tracing::warn!("{}", error.message());
                // After an outage, no further trigger may ever come.
                if error.is_transient() {
                    tokio::time::sleep(backoff(Duration::ZERO, failures.min(5))).await;
                    session.shared.triggers.cascades.lock().insert(changed.key(), Some(Cut::default()));
                    failures += 1;
                }
            }
        });
    }

    /// What a pipeline that follows its source calls after each checkpoint.
    pub(in crate::engine) fn checkpoint_listener(&self, sink: &TableRef) -> Box<dyn Fn() + Send + Sync> {
        let (session, sink) = (self.clone(), sink.clone());
        Box::new(move || session.cascade_in_background(sink.clone(), Cut::default()))
    }

    /// After a pipeline has caught up with its source and ended.
    pub(in crate::engine) async fn pipeline_ended(&self, sink: &TableRef) -> Result<()> {
        self.trigger_downstream(sink.clone(), Cut::default()).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn failures_back_off_up_to_a_bound() {
        let seconds = |interval, failures| backoff(Duration::from_millis(interval), failures).as_secs();
        assert_eq!([1, 2, 3, 40].map(|failures| seconds(100, failures)), [2, 4, 8, 600]);
        assert_eq!([1, 40].map(|failures| seconds(3_600_000, failures)), [3600, 3600]);
    }
}
