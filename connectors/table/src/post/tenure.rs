//! Holding a post: the heartbeat, and work that goes on only while the post is held.

use std::{
    future::poll_fn,
    pin::pin,
    sync::{Arc, LazyLock, Weak},
    task::Poll,
    time::Duration,
};

use freshet_api::Result;
use freshet_storage::network;
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};

use super::{bucket::HeldObject, folder::HeldFile};

const HEARTBEAT: Duration = Duration::from_secs(2);
const LONGEST_BEAT: Duration = Duration::from_secs(4);
/// A holder that has not looked at its post for this long was paused, and may be about to lose it.
const TRUST: Duration = Duration::from_secs(7);

pub(super) enum Seat {
    Folder(HeldFile),
    Bucket { term: HeldObject, _sign_of_life: Option<HeldFile> },
}

/// Dropping it gives the post up.
pub struct Tenure {
    /// Whether the holder before may still be alive, and have something to commit.
    pub is_seized: bool,
    seat: Arc<Seat>,
    /// When the post was last looked at, or `None` once it is lost.
    looked_at: watch::Receiver<Option<Instant>>,
    heartbeat: tokio::task::AbortHandle,
}

/// All posts beat at the same moments, so that an idle daemon wakes seldom.
fn until_next_beat() -> Duration {
    static FIRST: LazyLock<Instant> = LazyLock::new(Instant::now);
    HEARTBEAT - Duration::from_nanos((FIRST.elapsed().as_nanos() % HEARTBEAT.as_nanos()) as u64)
}

async fn keep_beating(seat: Weak<Seat>, looked_at: watch::Sender<Option<Instant>>) {
    for count in 1.. {
        if looked_at.borrow().is_some_and(|at| at.elapsed() < TRUST) {
            sleep(until_next_beat()).await;
        }
        let (Some(seat), began) = (seat.upgrade(), Instant::now()) else { return };
        let is_ours = match &*seat {
            Seat::Folder(file) => file.beat().ok(),
            Seat::Bucket { term, .. } => timeout(LONGEST_BEAT, term.beat(Some(count))).await.ok().and_then(Result::ok),
        };
        if is_ours == Some(false) {
            looked_at.send_replace(None);
            return;
        }
        // In an outage the work goes on, to meet it and report it. Only work that was held up needs waking.
        looked_at.send_if_modified(|at| at.replace(began).is_some_and(|earlier| earlier.elapsed() >= TRUST));
    }
}

impl Tenure {
    pub(super) fn new(seat: Seat, is_seized: bool) -> Result<Self> {
        let (seat, (sender, looked_at)) = (Arc::new(seat), watch::channel(Some(Instant::now())));
        // On threads of its own, so that a busy holder is not taken for a silent one.
        let heartbeat = network::runtime()?.spawn(keep_beating(Arc::downgrade(&seat), sender)).abort_handle();
        Ok(Self { is_seized, seat, looked_at, heartbeat })
    }

    pub(super) fn is_lost(&self) -> bool {
        self.looked_at.borrow().is_none()
    }

    /// Does `work`, unless the post is lost first. After a pause, it makes sure of the post before it goes on.
    pub async fn keep<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let (mut work, mut news) = (pin!(work), self.looked_at.clone());
        while !self.is_lost() {
            let is_trusted = || self.looked_at.borrow().is_some_and(|at| at.elapsed() < TRUST);
            let step = poll_fn(|context| if is_trusted() { work.as_mut().poll(context) } else { Poll::Pending });
            tokio::select! {
                biased;
                changed = news.changed() => changed.ok()?,
                done = step => return Some(done),
            }
        }
        None
    }
}

impl Drop for Tenure {
    fn drop(&mut self) {
        self.heartbeat.abort();
        if matches!(*self.seat, Seat::Bucket { .. }) && !self.is_lost() {
            let seat = Arc::clone(&self.seat);
            // That spares the next holder the wait.
            let _ = network::wait(async move {
                let Seat::Bucket { term, .. } = &*seat else { return Ok(()) };
                let _ = timeout(HEARTBEAT, term.beat(None)).await;
                Ok(())
            });
        }
    }
}
