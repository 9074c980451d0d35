//! Reads a log once for all the pipelines that share it.
//!
//! It starts at the earliest of their positions, and each passes over what it has already. One that joins from further
//! back makes it start again, and one that does not keep up is let go, to join again when it can.

use std::{
    collections::VecDeque,
    sync::{Arc, Weak},
    time::Duration,
};

use freshet_api::{
    Error, Result,
    options::units::show_size,
    source::{Lag, TableFilter, TableName},
};
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, sleep, sleep_until, timeout},
};

use crate::{
    Collector, Dialect, Log, LogPosition, Subject,
    batch::{Batch, Cuts, Part},
    claims::Claims,
};

/// How long what has been decoded waits for more.
const LINGER: Duration = Duration::from_millis(10);
/// Pipelines come in crowds, so a start waits until none has come for this long, but not for ever.
const SETTLING: Duration = Duration::from_millis(30);
const LONGEST_SETTLING: Duration = Duration::from_secs(2);
/// How long one pipeline may hold up the others.
const PATIENCE: Duration = Duration::from_secs(5);
const ACKNOWLEDGE_EVERY: Duration = Duration::from_secs(1);
/// How much of the log a slot may keep for one pipeline, in bytes, before it is said.
const WORTH_A_WARNING: u64 = 1 << 30;
/// A pipeline's queue is full at either, in bytes and in batches.
const QUEUE_SIZE: usize = 8 << 20;
const QUEUE_LENGTH: usize = 64;

/// One pipeline's share of a batch.
pub(crate) struct Delivery<D: Dialect> {
    pub parts: Vec<Arc<Part<D>>>,
    pub cuts: Arc<Cuts<D::Position>>,
    pub length: u32,
    size: usize,
}

struct Queue<D: Dialect> {
    deliveries: VecDeque<Delivery<D>>,
    /// Why no more will come. Without an error, it is to join again.
    end: Option<Option<Error>>,
    /// Whether the log has reached the position that it joined at.
    is_joined: bool,
    /// Whether it waits for a position, and so wants to hear of batches without a row for it.
    is_waiting: bool,
}

pub(crate) struct Subscription<D: Dialect> {
    filter: TableFilter,
    position: D::Position,
    queue: Mutex<Queue<D>>,
    /// Whether the log is to start at its very position.
    insists: bool,
    has_news: Notify,
    hub: Arc<Hub<D>>,
}

struct Members<D: Dialect> {
    joining: Vec<Weak<Subscription<D>>>,
    count: usize,
    is_running: bool,
}

pub(crate) struct Hub<D: Dialect> {
    dialect: Arc<D>,
    pub slot: String,
    claims: Claims,
    members: Mutex<Members<D>>,
    /// Held while the slot, or what it carries, is changed.
    changing: tokio::sync::Mutex<()>,
    /// Someone has joined, left or made room.
    stirred: Notify,
}

impl<D: Dialect> Subscription<D> {
    /// `None` once it has been let go. It can be cancelled.
    pub async fn next(&self, is_joined: bool, is_waiting: bool) -> Result<Option<Delivery<D>>> {
        loop {
            {
                let mut queue = self.queue.lock();
                (queue.is_joined, queue.is_waiting) = (is_joined, is_waiting);
                if let Some(delivery) = queue.deliveries.pop_front() {
                    self.hub.stirred.notify_one();
                    return Ok(Some(delivery));
                }
                if let Some(end) = &queue.end {
                    return end.clone().map_or(Ok(None), Err);
                }
            }
            self.has_news.notified().await;
        }
    }

    fn end(&self, error: Option<Error>) {
        self.queue.lock().end.get_or_insert(error);
        self.has_news.notify_one();
    }

    fn is_full(&self) -> bool {
        let queue = self.queue.lock();
        queue.deliveries.len() >= QUEUE_LENGTH
            || queue.deliveries.iter().map(|own| own.size).sum::<usize>() >= QUEUE_SIZE
    }

    fn push(&self, delivery: Delivery<D>) {
        let mut queue = self.queue.lock();
        let is_idle = delivery.parts.is_empty();
        // Of two batches without a row, the second says all, unless the first has the position that it joins at.
        if is_idle && !delivery.cuts.is_empty() && queue.is_joined {
            queue.deliveries.pop_back_if(|last| last.parts.is_empty());
        }
        queue.deliveries.push_back(delivery);
        if !is_idle || queue.is_waiting || !queue.is_joined {
            self.has_news.notify_one();
        }
    }
}

impl<D: Dialect> Drop for Subscription<D> {
    fn drop(&mut self) {
        self.hub.members.lock().count -= 1;
        self.hub.stirred.notify_one();
    }
}

/// A subscription that the hub serves.
struct Member<D: Dialect> {
    subscription: Weak<Subscription<D>>,
    filter: TableFilter,
    /// It has been sent all up to here, or had that before.
    position: D::Position,
    insists: bool,
}

impl<D: Dialect> Hub<D> {
    pub fn new(dialect: Arc<D>, slot: String, claims: Claims) -> Self {
        let members = Mutex::new(Members { joining: Vec::new(), count: 0, is_running: false });
        Self { dialect, slot, claims, members, changing: Default::default(), stirred: Notify::new() }
    }

    pub async fn create_slot(&self) -> Result<()> {
        let _turn = self.changing.lock().await;
        self.dialect.create_slot(&self.slot).await
    }

    pub async fn publish(&self, tables: &[TableName]) -> Result<()> {
        let _turn = self.changing.lock().await;
        self.dialect.publish(&self.slot, tables).await
    }

    /// While it reads, the hub does this by itself.
    pub async fn advance_idle_slot(&self) -> Result<()> {
        let _turn = self.changing.lock().await;
        let is_idle = self.members.lock().count == 0;
        match is_idle.then(|| self.claims.earliest::<D>(&self.slot)).flatten() {
            Some((position, _)) => self.dialect.advance_slot(&self.slot, &position).await,
            None => Ok(()),
        }
    }

    fn acknowledge(&self, log: &mut D::Log, read: &D::Position, warn_at: &mut u64) {
        let Some((position, pipeline)) = self.claims.earliest::<D>(&self.slot) else { return };
        log.acknowledge(&position);
        if let Lag::Bytes(held) = position.lag_behind(read)
            && held >= *warn_at
        {
            let (slot, size) = (&self.slot, show_size((held >> 20 << 20) as usize));
            tracing::warn!(
                "the slot `{slot}` keeps {size} of the server's log for `{pipeline}`; if that is not to run again, DROP PIPELINE it"
            );
            *warn_at = 2 * held;
        }
    }

    pub fn subscribe(
        self: &Arc<Self>,
        filter: TableFilter,
        position: D::Position,
        insists: bool,
    ) -> Arc<Subscription<D>> {
        let queue = Mutex::new(Queue { deliveries: VecDeque::new(), end: None, is_joined: false, is_waiting: true });
        let subscription =
            Arc::new(Subscription { filter, position, queue, insists, has_news: Notify::new(), hub: Arc::clone(self) });
        let mut members = self.members.lock();
        members.joining.push(Arc::downgrade(&subscription));
        members.count += 1;
        if !std::mem::replace(&mut members.is_running, true) {
            tokio::spawn(Arc::clone(self).run());
        }
        self.stirred.notify_one();
        subscription
    }

    async fn run(self: Arc<Self>) {
        let mut served = Vec::new();
        loop {
            let began = Instant::now();
            while self.admit(&mut served) && began.elapsed() < LONGEST_SETTLING {
                sleep(SETTLING).await;
            }
            // A fault in decoding must not leave the pipelines waiting.
            let reading = std::panic::AssertUnwindSafe(self.read(&mut served));
            let outcome = futures::FutureExt::catch_unwind(reading).await;
            if let Err(error) = outcome.unwrap_or_else(|_| Err(Error::internal("the reader of the log has failed"))) {
                let waiting = served.drain(..).filter_map(|member| member.subscription.upgrade());
                waiting.for_each(|subscription| subscription.end(Some(error.clone())));
            }
            served.retain(|member| member.subscription.strong_count() > 0);
            let mut members = self.members.lock();
            if served.is_empty() && members.joining.is_empty() {
                members.is_running = false;
                return;
            }
        }
    }

    /// Returns whether anyone has joined.
    fn admit(&self, served: &mut Vec<Member<D>>) -> bool {
        let joining = std::mem::take(&mut self.members.lock().joining);
        for own in joining.iter().filter_map(Weak::upgrade) {
            let (position, filter) = (own.position.clone(), Arc::clone(&own.filter));
            served.push(Member { subscription: Arc::downgrade(&own), filter, position, insists: own.insists });
        }
        !joining.is_empty()
    }

    /// Returns when no one is left, or when it has to start again.
    async fn read(&self, served: &mut Vec<Member<D>>) -> Result<()> {
        served.retain(|member| member.subscription.strong_count() > 0);
        let earliest = served.iter().reduce(|a, b| if a.position.covers(&b.position) { b } else { a });
        let Some(first) = served.iter().find(|member| member.insists).or(earliest) else { return Ok(()) };
        let mut out = Collector::<D>::new(first.position.clone());
        served.iter_mut().for_each(|member| member.insists = false);
        let mut log = Arc::clone(&self.dialect).open_log(&self.slot, &out.position).await?;
        let (mut is_changed, mut acknowledge_at) = (true, Instant::now() + ACKNOWLEDGE_EVERY);
        let mut warn_at = WORTH_A_WARNING;
        loop {
            if std::mem::take(&mut is_changed) {
                out.set_filters(served.iter().map(|member| Arc::clone(&member.filter)).collect());
                out.reach(out.position.clone());
            }
            self.fill(&mut log, &mut out, acknowledge_at).await?;
            self.send(&mut out, served).await?;
            if Instant::now() >= acknowledge_at {
                self.acknowledge(&mut log, &out.position, &mut warn_at);
                acknowledge_at = Instant::now() + ACKNOWLEDGE_EVERY * (1 + served.len() as u32 / 50);
            }
            if served.iter().all(|member| member.subscription.strong_count() == 0) {
                return Ok(());
            }
            if !out.is_inside_transaction() {
                served.retain(|member| {
                    is_changed |= member.subscription.strong_count() == 0;
                    member.subscription.strong_count() > 0
                });
                let old = served.len();
                is_changed |= self.admit(served);
                if served[old..].iter().any(|member| member.insists || !member.position.covers(&out.position)) {
                    return Ok(());
                }
            }
        }
    }

    /// Decodes until a batch is full or has waited long enough. While it has nothing, it heeds who comes and goes.
    async fn fill(&self, log: &mut D::Log, out: &mut Collector<D>, latest: Instant) -> Result<()> {
        if out.is_empty() {
            let message = tokio::select! {
                message = log.receive() => message?,
                () = self.stirred.notified() => return Ok(()),
                () = sleep_until(latest) => return Ok(()),
            };
            log.decode(message, out).await?;
        }
        let mut linger = std::pin::pin!(sleep(LINGER));
        while !out.is_full() {
            let message = tokio::select! {
                biased;
                message = tokio::task::unconstrained(log.receive()) => message?,
                () = &mut linger => break,
            };
            log.decode(message, out).await?;
        }
        Ok(())
    }

    async fn send(&self, out: &mut Collector<D>, served: &mut [Member<D>]) -> Result<()> {
        if out.is_empty() {
            return Ok(());
        }
        let Batch { parts, cuts, length, size } = out.take()?;
        let (cuts, mut shares) = (Arc::new(cuts), vec![Vec::<Arc<Part<D>>>::new(); served.len()]);
        for part in parts.into_iter().map(Arc::new) {
            match &part.subject {
                Subject::Table(table) => out.takers(table).iter().for_each(|own| shares[*own].push(Arc::clone(&part))),
                _ => shares.iter_mut().for_each(|share| share.push(Arc::clone(&part))),
            }
        }
        let has_company = served.len() > 1;
        for (member, parts) in served.iter_mut().zip(shares) {
            let let_go_at = Instant::now() + PATIENCE;
            while let Some(own) = member.subscription.upgrade().filter(|own| own.is_full()) {
                if Instant::now() >= let_go_at && (has_company || !self.members.lock().joining.is_empty()) {
                    own.end(None);
                    member.subscription = Weak::new();
                }
                drop(own);
                let _ = timeout(PATIENCE / 10, self.stirred.notified()).await;
            }
            if out.position.covers(&member.position) {
                member.position = out.position.clone();
            }
            let size = if parts.is_empty() { 0 } else { size };
            let delivery = Delivery { parts, cuts: Arc::clone(&cuts), length, size };
            member.subscription.upgrade().into_iter().zip([delivery]).for_each(|(own, delivery)| own.push(delivery));
        }
        Ok(())
    }
}
