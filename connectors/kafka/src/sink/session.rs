//! A sink's work from one claim until its first failure. Every call blocks.

use std::{sync::Arc, time::Duration};

use arrow::datatypes::Fields;
use freshet_api::{Error, Result, change::ChangeRows, progress::Advance};
use parking_lot::Mutex;

use super::{
    blocking::Caller,
    claim::{Claim, Claimant},
    ledger::{Head, Ledger},
    producer::Failure,
    topics::{self, Admin, Topic},
};
use crate::{link::Link, startup::is_recreated};

/// The most that one record of progress holds.
const PART_SIZE: usize = 256 << 10;

pub struct Session {
    claimant: Arc<Claimant>,
    link: Arc<Link>,
    target: Topic,
    progress: Topic,
    head: Head,
    /// After a failure the transaction may lack rows, so nothing more is committed.
    claim: Mutex<Result<Claim>>,
}

impl Session {
    /// `table_id` is for a pipeline that has none stored.
    pub fn open(caller: &Caller, claimant: Arc<Claimant>, table_id: String) -> Result<Self> {
        let (settings, link) = (claimant.settings(), Link::shared(&claimant.settings().properties));
        let (name, exists) = (settings.topic(), link.topics()?.contains_key(settings.topic()));
        let admin = Admin::new(settings, &link, caller)?;
        let progress = admin.progress()?;
        let scan = claimant.prepare(caller)?;
        if !exists && scan.ledger.head()?.is_some() && !link.topics()?.contains_key(name) {
            return Err(topics::lost_rows(name));
        }
        let target = admin.target()?;
        let claim = claimant.claim(caller, scan, &target, &progress)?;
        let convention = claimant.layout.convention();
        let new = || Head {
            table_id,
            topic_id: target.id,
            id_prefix: settings.id_prefix.clone(),
            convention: convention.clone(),
        };
        let head = claim.ledger.head()?.unwrap_or_else(new);
        if is_recreated(head.topic_id, target.id) {
            return Err(topics::lost_rows(name));
        } else if head.convention != convention {
            return Err(Error::new(format!(
                "the pipeline has written {} to the topic `{name}`, and would now write {convention}",
                head.convention
            ))
            .hint("undo the change, or write to another topic"));
        }
        drop(admin);
        Ok(Self { claimant, link, target, progress, head, claim: Mutex::new(Ok(claim)) })
    }

    pub fn with_ledger<T>(&self, read: impl FnOnce(&Ledger) -> Result<T>) -> Result<T> {
        read(&self.claim.lock().as_ref().map_err(Error::clone)?.ledger)
    }

    /// Returns the age of the transaction.
    pub fn send(&self, caller: &Caller, changes: &ChangeRows) -> Result<Duration> {
        let messages = self.claimant.layout.messages(changes, self.target.partitions);
        self.attempt(caller, |claim| {
            messages?.iter().try_for_each(|message| claim.rows.send(caller, &self.target.name, &message))?;
            Ok(claim.rows.transaction_age())
        })
    }

    /// Commits the rows with `advance` and `state`. Without a `state` it is a bookmark, and the rows go on waiting.
    pub fn commit(
        &self,
        caller: &Caller,
        advance: &Advance,
        state: Option<(&Fields, &serde_json::Value)>,
    ) -> Result<()> {
        self.attempt(caller, |claim| {
            self.check_topics()?;
            let producer = if state.is_some() { &mut claim.rows } else { &mut claim.bookmarks };
            // An open transaction holds up all readers of the progress topic, so it gets there as late as it can.
            producer.flush(caller)?;
            let edits =
                claim.ledger.commit(&self.head, advance, state, (self.progress.limit / 2).clamp(1, PART_SIZE))?;
            self.claimant.record(caller, producer, &claim.ledger, &edits)?;
            claim.ledger.apply(edits);
            Ok(())
        })
    }

    /// Aborts the transaction, and has all that follows fail.
    pub fn fail(&self, error: Error) -> Error {
        *self.claim.lock() = Err(error.clone());
        error
    }

    /// The client goes on writing under a topic's name without a word when that is deleted and created again.
    fn check_topics(&self) -> Result<()> {
        let ids = self.link.topic_ids(&[&self.target.name, &self.progress.name])?;
        match [&self.target, &self.progress].into_iter().find(|topic| !topic.is_among(&ids)) {
            // The next claim tells a real loss from a broker that has not heard of the topic yet.
            Some(topic) => Err(Error::transient(format!("the topic `{}` was deleted", topic.name))),
            None => Ok(()),
        }
    }

    fn attempt<T>(&self, caller: &Caller, work: impl FnOnce(&mut Claim) -> Result<T, Failure>) -> Result<T> {
        let mut claim = self.claim.lock();
        work(claim.as_mut().map_err(|error| error.clone())?).map_err(|failure| {
            let error = self.claimant.explain(caller, failure);
            *claim = Err(error.clone());
            error
        })
    }
}

/// A share in a session. Closing one blocks, so the last share does that off the runtime's workers.
#[derive(Clone, Default)]
pub struct Share(Option<Arc<Session>>);

impl Share {
    pub fn new(session: Session) -> Self {
        Self(Some(Arc::new(session)))
    }

    pub fn session(&self) -> Result<&Session> {
        self.0.as_deref().ok_or_else(|| Error::internal("a Kafka sink is written without a claim"))
    }

    /// Ends the session for all its shares.
    pub fn end(self) {
        if let Some(session) = &self.0 {
            session.fail(Error::transient("the pipeline has started again from its last commit"));
        }
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        if let (Some(last), Ok(runtime)) =
            (self.0.take().and_then(Arc::into_inner), tokio::runtime::Handle::try_current())
        {
            runtime.spawn_blocking(move || drop(last));
        }
    }
}
