//! Reads the progress topic into a pipeline's ledger.

use std::time::Duration;

use freshet_api::{Error, Result};
use rdkafka::{Offset, consumer::Consumer, error::RDKafkaErrorCode};

use super::{
    blocking::{Caller, PATIENCE},
    ledger::Ledger,
    settings::SinkSettings,
};
use crate::{
    link::{self, Client},
    native::Queue,
    position::Partition,
};

/// All progress is in one partition, so that adding partitions moves nothing.
pub const PARTITION: i32 = 0;

pub struct Scan {
    pub ledger: Ledger,
    topic: String,
    reader: Client,
    /// It sees where the log ends, which a reader of committed records is not told.
    prober: Client,
    /// Where the reader last had to stop: at the end of the log, or at an open transaction.
    stable: Option<i64>,
}

impl Scan {
    pub fn new(settings: &SinkSettings, pipeline: &str) -> Result<Self> {
        let (properties, topic) = (&settings.properties, settings.progress_topic.clone());
        let mut config = properties.consumer_config(&[("queued.max.messages.kbytes", "4096".into())]);
        let prober = link::connect(config.set("isolation.level", "read_uncommitted"))?;
        // The client wants a group, which is never joined.
        config.set("group.id", properties.group.clone().unwrap_or_else(|| format!("freshet-{pipeline}")));
        config.set("fetch.wait.max.ms", "20").set("fetch.queue.backoff.ms", "5").set("fetch.error.backoff.ms", "50");
        let reader = link::connect(config.set("isolation.level", "read_committed"))?;
        let partition = Partition { topic: topic.clone(), number: PARTITION };
        reader.assign(&link::list([(&partition, Offset::Beginning)].into_iter())?).map_err(Error::internal)?;
        Ok(Self { ledger: Ledger::new(settings.topic(), pipeline), topic, reader, prober, stable: None })
    }

    /// Reads to where the log ends now, or until the ledger `suffices`. Returns `false` if an open transaction is
    /// still in the way after `wait`.
    pub fn catch_up(&mut self, caller: &Caller, wait: Duration, suffices: impl Fn(&Ledger) -> bool) -> Result<bool> {
        let end = caller.retry(PATIENCE, || {
            match self.prober.fetch_watermarks(&self.topic, PARTITION, Duration::from_secs(2)) {
                Ok((_, end)) => return Ok(Some(end)),
                Err(_) => std::thread::sleep(Duration::from_millis(50)),
            }
            Ok(None)
        })?;
        let end = end.ok_or_else(|| self.unanswered())?;
        while self.stable.is_none() {
            let heard = caller.retry(PATIENCE, || Ok(self.take()?.then_some(())))?;
            heard.ok_or_else(|| self.unanswered())?;
        }
        let reached = caller.retry(wait, || {
            self.take()?;
            Ok((self.stable >= Some(end) || suffices(&self.ledger)).then_some(()))
        })?;
        Ok(reached.is_some())
    }

    /// Takes what has been fetched, and says whether there was anything.
    pub fn take(&mut self) -> Result<bool> {
        use RDKafkaErrorCode::*;
        let mut queue = Queue::of(self.reader.client()).ok_or_else(|| Error::internal("a reader without a queue"))?;
        let mut has_moved = false;
        for message in queue.take(4096, Duration::from_millis(10)) {
            match message.error() {
                None => self.ledger.read(message.key().unwrap_or_default(), message.value()),
                Some((PartitionEOF, _)) => self.stable = Some(message.offset()),
                Some((TopicAuthorizationFailed, reason)) => {
                    return Err(Error::new(format!("cannot read the topic `{}`: {reason}", self.topic))
                        .hint("grant the user Read on it"));
                }
                // After these the client would go on with a gap, or never go on.
                Some((
                    BadMessage | BadCompression | NotImplemented | InvalidMessage | AutoOffsetReset | Fatal,
                    reason,
                )) => return Err(Error::transient(format!("cannot read the topic `{}`: {reason}", self.topic))),
                Some(_) => continue,
            }
            has_moved = true;
        }
        Ok(has_moved)
    }

    fn unanswered(&self) -> Error {
        Error::transient(format!("cannot read the topic `{}`: Kafka did not answer", self.topic))
            .hint("check that the brokers are up")
    }
}
