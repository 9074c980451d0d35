//! Who may write a pipeline's topic. Every call blocks.
//!
//! Kafka fences a producer when another takes its transactional id, and also when its transaction times out. So each
//! claim is recorded in the progress topic, where a fenced sink can see which of the two has happened.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use freshet_api::{Error, Result};
use uuid::Uuid;

use super::{
    blocking::{Caller, PATIENCE},
    ledger::{Edit, Ledger, Owner},
    messages::{Layout, Message},
    producer::{Failure, Producer},
    scan::{self, Scan},
    settings::{ID_PREFIX, PROGRESS_TOPIC, SinkSettings, TRANSACTION_TIMEOUT},
    topics::{self, Admin, Topic},
};
use crate::link::Link;

/// How long a look at the progress waits for open transactions, which there last only as long as a commit.
const GLANCE: Duration = Duration::from_secs(1);
/// How long a successor may take from fencing us to saying so.
const HANDOVER: Duration = Duration::from_secs(5);

/// One sink of one pipeline, across its claims.
pub struct Claimant {
    pub layout: Layout,
    pipeline: String,
    id: String,
    has_owned: AtomicBool,
}

/// What a claim gives.
pub struct Claim {
    pub rows: Producer,
    /// A bookmark may come while rows wait for their commit, so it needs a transaction of its own.
    pub bookmarks: Producer,
    /// With every commit that was made before.
    pub ledger: Ledger,
}

impl Claimant {
    pub fn new(layout: Layout, pipeline: &str) -> Self {
        Self { layout, pipeline: pipeline.into(), id: Uuid::new_v4().to_string(), has_owned: false.into() }
    }

    pub fn settings(&self) -> &SinkSettings {
        &self.layout.settings
    }

    /// The progress up to the first transaction that stays open. It disturbs no one and creates nothing.
    pub fn look(&self, caller: &Caller) -> Result<Ledger> {
        let settings = self.settings();
        if !Link::shared(&settings.properties).topics()?.contains_key(&settings.progress_topic) {
            return Ok(Ledger::new(settings.topic(), &self.pipeline));
        }
        let mut scan = Scan::new(settings, &self.pipeline)?;
        scan.catch_up(caller, GLANCE, |_| false)?;
        scan.ledger.owner()?;
        Ok(scan.ledger)
    }

    /// Reads the progress before anyone is fenced, and refuses a claim that must not be made.
    pub fn prepare(&self, caller: &Caller) -> Result<Scan> {
        let mut scan = Scan::new(self.settings(), &self.pipeline)?;
        scan.catch_up(caller, Duration::ZERO, |_| false)?;
        if self.has_owned.load(Ordering::Relaxed) {
            self.check_owner(&scan.ledger)?;
        }
        self.check_id_prefix(&scan.ledger).map(|()| scan)
    }

    pub fn claim(&self, caller: &Caller, scan: Scan, target: &Topic, progress: &Topic) -> Result<Claim> {
        let claim = self.take_over(caller, scan, &self.settings().id_prefix, [target, progress])?;
        self.has_owned.store(true, Ordering::Relaxed);
        self.check_id_prefix(&claim.ledger)?;
        claim.ledger.check_whole().map(|()| claim)
    }

    /// Stops whoever runs the pipeline, and removes its progress.
    pub fn forget(&self, caller: &Caller) -> Result<()> {
        let (settings, link) = (self.settings(), Link::shared(&self.settings().properties));
        if link.topics()?.contains_key(&settings.progress_topic) {
            let mut scan = Scan::new(settings, &self.pipeline)?;
            if !(scan.catch_up(caller, GLANCE, |ledger| !ledger.is_empty())? && scan.ledger.is_empty()) {
                let progress = Admin::new(settings, &link, caller)?.progress()?;
                let prefix = stored_id_prefix(&scan.ledger)?.unwrap_or_else(|| settings.id_prefix.clone());
                let Claim { mut rows, ledger, .. } = self.take_over(caller, scan, &prefix, [&progress; 2])?;
                self.record(caller, &mut rows, &ledger, &ledger.forget()).map_err(contested)?;
            }
        }
        self.has_owned.store(false, Ordering::Relaxed);
        Ok(())
    }

    /// Commits `edits`, with whatever the producer has sent before.
    pub fn record(
        &self,
        caller: &Caller,
        producer: &mut Producer,
        ledger: &Ledger,
        edits: &[Edit],
    ) -> Result<(), Failure> {
        for (part, value) in edits {
            let message =
                Message { key: Some(&ledger.key(part)), value: value.as_deref(), partition: Some(scan::PARTITION) };
            producer.send(caller, &self.settings().progress_topic, &message)?;
        }
        producer.commit(caller)
    }

    /// Finds out why a producer was fenced.
    pub fn explain(&self, caller: &Caller, failure: Failure) -> Error {
        if let Failure::Other(error) = failure {
            return error;
        }
        let watched = self.prepare(caller).and_then(|mut scan| {
            caller.retry(HANDOVER, || scan.take().and_then(|_| self.check_owner(&scan.ledger)).map(|()| None::<()>))
        });
        watched.err().unwrap_or_else(|| {
            Error::transient("Kafka has aborted the pipeline's transaction, which it does after a time-out")
                .hint(format!("keep '{}' well above 'checkpoint.interval'", TRANSACTION_TIMEOUT.key))
        })
    }

    fn take_over(
        &self,
        caller: &Caller,
        mut scan: Scan,
        prefix: &str,
        [target, progress]: [&Topic; 2],
    ) -> Result<Claim> {
        let settings = self.settings();
        let producer = |role: &str| {
            let id = format!("{prefix}-{}/{role}/{}", settings.topic(), self.pipeline);
            let mut producer =
                Producer::new(settings, id, target.limit.max(progress.limit), target.limit.min(progress.limit))?;
            producer.take_over(caller).map_err(contested).map(|()| producer)
        };
        let (rows, bookmarks) = std::thread::scope(|scope| {
            let bookmarks = std::thread::Builder::new().spawn_scoped(scope, || producer("bookmarks"));
            let bookmarks = bookmarks.map_err(|cause| Error::io("start a thread", &cause))?;
            Ok::<_, Error>((producer("rows")?, bookmarks.join().map_err(|_| Error::internal("a thread panicked"))??))
        })?;
        let (mut rows, claim) = (rows, Uuid::new_v4().to_string());
        let owner = Owner { sink: self.id.clone(), claim, id_prefix: prefix.into() };
        self.record(caller, &mut rows, &scan.ledger, &[Ledger::claim(&owner)?]).map_err(contested)?;

        // Every earlier commit lies before our own record, but so may a transaction that another pipeline left open.
        let is_ours = |ledger: &Ledger| ledger.owner().is_ok_and(|found| found.as_ref() == Some(&owner));
        if !scan.catch_up(caller, PATIENCE, is_ours)? {
            let topic = &settings.progress_topic;
            return Err(Error::transient(format!("an open transaction holds up the progress topic `{topic}`")).hint(
                format!(
                    "start the pipeline that was killed while it committed, or wait for its transaction to time out; \
                     '{}' keeps new pipelines apart",
                    PROGRESS_TOPIC.key
                ),
            ));
        }
        self.check_owner(&scan.ledger)?;
        Ok(Claim { rows, bookmarks, ledger: scan.ledger })
    }

    fn check_owner(&self, ledger: &Ledger) -> Result<()> {
        match ledger.owner()? {
            Some(owner) if owner.sink == self.id => Ok(()),
            Some(_) => Err(Error::new(format!(
                "another process has taken over writing `{}` to the topic `{}`",
                self.pipeline,
                self.settings().topic()
            ))
            .hint("run the pipeline in one process at a time; no row was lost or repeated")),
            None => Err(topics::lost_progress(&self.settings().progress_topic)),
        }
    }

    /// Producers with different ids would not fence each other.
    fn check_id_prefix(&self, ledger: &Ledger) -> Result<()> {
        match stored_id_prefix(ledger)? {
            Some(stored) if stored != self.settings().id_prefix => Err(Error::new(format!(
                "the pipeline has run with '{}' = '{stored}', which cannot change",
                ID_PREFIX.key
            ))
            .hint(format!("set it back, or else {}", super::START_OVER))),
            _ => Ok(()),
        }
    }
}

fn stored_id_prefix(ledger: &Ledger) -> Result<Option<String>> {
    Ok(ledger.head()?.map(|head| head.id_prefix).or(ledger.owner()?.map(|owner| owner.id_prefix)))
}

/// Of two sinks that claim at once, the first to complete its claim is the one that has to stop.
fn contested(failure: Failure) -> Error {
    match failure {
        Failure::Fenced => Error::transient("another process is taking over the pipeline at the same time")
            .hint("run the pipeline in one process at a time"),
        Failure::Other(error) => error,
    }
}
