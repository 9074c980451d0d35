//! Runs the client's blocking calls off the runtime's workers, and ends their waits once no one wants the answer.

use std::{
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use freshet_api::{Error, Result};

/// How long an outage is waited out before it is reported.
pub const PATIENCE: Duration = Duration::from_secs(30);

pub async fn run<T: Send + 'static>(work: impl FnOnce(&Caller) -> Result<T> + Send + 'static) -> Result<T> {
    let waiting = Arc::new(());
    let caller = Caller(Arc::downgrade(&waiting));
    tokio::task::spawn_blocking(move || work(&caller)).await?
}

/// The future that waits for some work.
pub struct Caller(Weak<()>);

impl Caller {
    /// Repeats `attempt`, which has to take a moment, until it gives something or `patience` runs out.
    pub fn retry<T>(&self, patience: Duration, mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<Option<T>> {
        let started = Instant::now();
        while self.0.strong_count() > 0 {
            match attempt()? {
                None if started.elapsed() < patience => {}
                outcome => return Ok(outcome),
            }
        }
        Err(Error::transient("the work for Kafka was given up"))
    }
}
