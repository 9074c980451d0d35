//! The channel from a source to its pipeline.

use std::time::Duration;

use tokio::sync::mpsc;

use super::{CHUNK_BYTES, Event};

/// Where a source sends its events. It is bounded, which is the pipeline's back-pressure.
#[derive(Clone)]
pub struct Outlet(mpsc::Sender<Event>);

impl Outlet {
    pub fn channel(capacity: usize) -> (Self, mpsc::Receiver<Event>) {
        let (sender, receiver) = mpsc::channel(capacity);
        (Self(sender), receiver)
    }

    /// An event for a closed outlet is dropped.
    pub async fn send(&self, event: Event) {
        if let Ok(Some(place)) = self.0.reserve_many(self.room_for(&event)).await.map(|mut room| room.next()) {
            place.send(event);
        }
    }

    /// Sends from a thread outside the async runtime. An event for a closed outlet is dropped.
    pub fn send_blocking(&self, event: Event) {
        match self.room_for(&event) {
            1 => drop(self.0.blocking_send(event)),
            _ => futures::executor::block_on(self.send(event)),
        }
    }

    /// A chunk of huge records waits until the others have been taken.
    fn room_for(&self, event: &Event) -> usize {
        let chunks = if let Event::Records(chunk) = event { chunk.byte_size() / CHUNK_BYTES } else { 0 };
        chunks.clamp(1, self.0.max_capacity())
    }

    pub async fn closed(&self) {
        self.0.closed().await;
    }

    pub fn is_closed(&self) -> bool {
        self.0.is_closed()
    }

    /// Waits for `interval`, or with `stamps` until they change, and wakes early if the outlet closes.
    pub async fn rest(&self, stamps: Option<crate::watch::Stamps>, interval: Duration) {
        // Some mounted file systems do not mark a folder that has changed.
        const LONGEST_REST: Duration = Duration::from_secs(30);
        let rest = async {
            match stamps {
                Some(stamps) => drop(tokio::time::timeout(LONGEST_REST.max(interval), stamps.changed(interval)).await),
                None => tokio::time::sleep(interval).await,
            }
        };
        tokio::select! {
            () = rest => {}
            () = self.closed() => {}
        }
    }

    /// Sleeps on a thread outside the async runtime, waking early if the outlet closes.
    pub fn pause_blocking(&self, duration: Duration) {
        tokio::runtime::Handle::current().block_on(async {
            let _ = tokio::time::timeout(duration, self.0.closed()).await;
        });
    }
}
