//! When refreshes happen by themselves. A live engine has them in the background, and any other before it goes on.

use std::{
    collections::{HashMap, HashSet},
    time::{Duration, Instant},
};

use freshet_api::Result;
use parking_lot::Mutex;

use super::bind::Cut;
use crate::{
    catalog::{TableRef, refreshes::Trigger},
    dynamic::{
        definition::{DynamicTable, Freshness},
        now_micros,
    },
    engine::Session,
};

/// How soon a schedule sees that another statement or process has changed its table.
const POLL: Duration = Duration::from_secs(1);
const LONGEST_BACKOFF: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(in crate::engine) struct Triggers {
    /// The ids of the tables whose schedule runs in this process.
    scheduled: Mutex<HashSet<String>>,
    /// For each table whose cascade is running, by its key, the one that is to follow.
    cascades: Mutex<HashMap<String, Option<Cut>>>,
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
            return if is_due { self.refresh_and_cascade(&definition, trigger).await } else { Ok(()) };
        }
        let is_first = freshness != Freshness::Upstream
            && self.shared.triggers.scheduled.lock().insert(definition.table_id.clone());
        self.in_background(move |session| async move {
            let mut failures = 0;
            if is_due && let Err(error) = session.refresh_and_cascade(&definition, trigger).await {
                tracing::warn!("{}", error.message());
                failures = 1;
            }
            if is_first {
                session.keep_schedule(&definition, failures).await;
                session.shared.triggers.scheduled.lock().remove(&definition.table_id);
            }
        });
        Ok(())
    }

    /// The work ends when the engine stops. A refresh that is cut short changes nothing.
    fn in_background<Work: Future<Output = ()> + Send + 'static>(&self, work: impl FnOnce(Self) -> Work) {
        let (work, stop) = (work(self.clone()), self.shared.supervisor.stop.clone());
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

    async fn refresh_and_cascade(&self, definition: &DynamicTable, trigger: Trigger) -> Result<()> {
        let mut cut = Cut::default();
        match self.refresh_active(definition, trigger, &mut cut).await? {
            true => self.trigger_downstream(definition.name.clone(), cut).await,
            false => Ok(()),
        }
    }

    /// Runs until the table is dropped.
    async fn keep_schedule(&self, first: &DynamicTable, mut failures: u32) {
        let mut last_start = Instant::now();
        if let Some(freshness @ Freshness::Every(interval)) = first.trigger()
            && let Ok(left) = self.time_until_due(first, freshness)
            && !left.is_zero()
        {
            last_start = last_start.checked_sub(interval - left).unwrap_or(last_start);
        }
        loop {
            let Ok(found) = self.warehouse.store.dynamic_table(&first.name) else {
                tokio::time::sleep(POLL).await;
                continue;
            };
            let Some(definition) = found.filter(|found| found.table_id == first.table_id) else { return };
            let Some(Freshness::Every(interval)) = definition.trigger() else {
                tokio::time::sleep(POLL).await;
                continue;
            };
            let wait =
                if failures == 0 { interval } else { backoff(interval, failures) }.saturating_sub(last_start.elapsed());
            if !wait.is_zero() {
                tokio::time::sleep(wait.min(POLL)).await;
                continue;
            }
            last_start = Instant::now();
            match self.refresh_and_cascade(&definition, Trigger::Schedule).await {
                Ok(()) => failures = 0,
                Err(error) => {
                    failures += 1;
                    tracing::warn!("{}; trying again in {:.0?}", error.message(), backoff(interval, failures));
                }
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
            while let Some(cut) = next() {
                if let Err(error) = session.cascade(&changed, cut).await {
                    tracing::warn!("{}", error.message());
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
