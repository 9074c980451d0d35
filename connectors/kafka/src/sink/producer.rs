//! A transactional producer, and what its failures mean. Every call blocks.

use std::time::{Duration, Instant};

use freshet_api::Error;
use parking_lot::Mutex;
use rdkafka::{
    ClientContext, Message as _,
    error::{KafkaError, KafkaResult, RDKafkaErrorCode},
    producer::{BaseProducer, BaseRecord, DeliveryResult, Producer as _, ProducerContext, PurgeConfig},
};

use super::{
    blocking::{Caller, PATIENCE},
    messages::Message,
    settings::{SinkSettings, TRANSACTION_TIMEOUT},
};
use crate::link;

/// What may wait to be sent, unless one message is larger.
const QUEUE_BYTES: usize = 16 << 20;
/// The longest that a call goes without looking at its caller.
const SLICE: Duration = Duration::from_secs(1);
const MOMENT: Duration = Duration::from_millis(2);

pub enum Failure {
    /// The broker has disowned the producer, which it does alike for a successor and after a time-out.
    Fenced,
    Other(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

/// Keeps the first message that was not delivered: why, its topic, and its size.
#[derive(Default)]
struct Undelivered(Mutex<Option<(KafkaError, String, usize)>>);

impl ClientContext for Undelivered {
    fn error(&self, _: KafkaError, _: &str) {}
}

impl ProducerContext for Undelivered {
    type DeliveryOpaque = ();

    fn delivery(&self, result: &DeliveryResult<'_>, (): ()) {
        // A transaction that fails for another reason purges its messages.
        if let Err((cause, message)) = result
            && cause.rdkafka_error_code() != Some(RDKafkaErrorCode::PurgeQueue)
        {
            let size = message.key_len() + message.payload_len();
            self.0.lock().get_or_insert_with(|| (cause.clone(), message.topic().into(), size));
        }
    }
}

pub struct Producer {
    client: BaseProducer<Undelivered>,
    id: String,
    servers: String,
    /// When the open transaction began.
    began: Option<Instant>,
}

impl Producer {
    /// For messages of up to `largest` bytes, in batches of up to `batch` bytes.
    pub fn new(settings: &SinkSettings, id: String, largest: usize, batch: usize) -> Result<Self, Error> {
        let timeout = settings.transaction_timeout();
        let largest = largest.clamp(1000, 1_000_000_000);
        let mut config = settings.properties.config(&[
            ("message.max.bytes", largest.to_string()),
            ("batch.size", batch.min(1_000_000).to_string()),
            ("queue.buffering.max.kbytes", (QUEUE_BYTES.max(largest + 1024) >> 10).to_string()),
        ]);
        config.set("transactional.id", &id).set("transaction.timeout.ms", timeout.as_millis().to_string());
        config.set("partitioner", "murmur2_random").set("allow.auto.create.topics", "false");
        // Delivered messages then leave the queue without a poll.
        config.set("delivery.report.only.error", "true");
        let client = config.create_with_context(Undelivered::default()).map_err(link::unusable)?;
        Ok(Self { client, id, servers: settings.properties.servers.clone(), began: None })
    }

    /// Fences the earlier producers with this id, and settles the transaction that they left.
    pub fn take_over(&mut self, caller: &Caller) -> Result<(), Failure> {
        self.persist(caller, || self.client.init_transactions(SLICE))
    }

    pub fn transaction_age(&self) -> Duration {
        self.began.map_or(Duration::ZERO, |began| began.elapsed())
    }

    /// Adds a message to the transaction, and waits while the queue is full.
    pub fn send(&mut self, caller: &Caller, topic: &str, message: &Message) -> Result<(), Failure> {
        if self.began.is_none() {
            self.client.begin_transaction().map_err(|cause| self.failure(cause))?;
            self.began = Some(Instant::now());
        }
        let send = || {
            let Message { key, value: payload, partition } = *message;
            self.client
                .send(BaseRecord { key, payload, partition, ..BaseRecord::to(topic) })
                .map_err(|(cause, _)| cause)
        };
        match send() {
            Err(cause) if is_passing(&cause) => self.persist(caller, send),
            Err(cause @ KafkaError::MessageProduction(RDKafkaErrorCode::MessageSizeTooLarge)) => {
                let size = [message.key, message.value].into_iter().flatten().map(<[u8]>::len).sum();
                self.client.context().0.lock().get_or_insert((cause.clone(), topic.into(), size));
                Err(self.failure(cause))
            }
            sent => sent.map_err(|cause| self.failure(cause)),
        }
    }

    pub fn flush(&self, caller: &Caller) -> Result<(), Failure> {
        self.persist(caller, || self.client.flush(Duration::ZERO))
    }

    pub fn commit(&mut self, caller: &Caller) -> Result<(), Failure> {
        self.flush(caller)?;
        self.persist(caller, || self.client.commit_transaction(SLICE))?;
        self.began = None;
        Ok(())
    }

    /// Lets readers go on at once. If it fails, the next claim or the time-out does the same.
    fn abort(&mut self) {
        if self.began.take().is_some() {
            self.client.purge(PurgeConfig::default().queue());
            let _ = self.client.flush(SLICE).and_then(|()| self.client.abort_transaction(2 * SLICE));
        }
    }

    /// Repeats `call` for as long as it only needs more time.
    fn persist(&self, caller: &Caller, call: impl Fn() -> KafkaResult<()>) -> Result<(), Failure> {
        let outcome = caller.retry(PATIENCE, || match call() {
            Err(cause) if is_passing(&cause) && self.client.client().fatal_error().is_none() => {
                self.client.poll(MOMENT);
                Ok(None)
            }
            outcome => Ok(Some(outcome)),
        })?;
        let outcome = outcome.unwrap_or(Err(KafkaError::Global(RDKafkaErrorCode::OperationTimedOut)));
        outcome.map_err(|cause| self.failure(cause))
    }

    /// Why the open transaction can only be aborted. The client says so when it is asked to begin another.
    fn abort_reason(&self) -> Option<KafkaError> {
        let refusal = self.began.and_then(|_| self.client.begin_transaction().err());
        refusal.filter(|refusal| matches!(refusal, KafkaError::Transaction(cause) if cause.txn_requires_abort()))
    }

    /// The first thing that went wrong, of which `cause` may be only the echo.
    fn failure(&self, cause: KafkaError) -> Failure {
        use RDKafkaErrorCode::*;
        self.client.poll(10 * MOMENT);
        let undelivered = self.client.context().0.lock().clone();
        let (cause, topic, size) =
            undelivered.unwrap_or_else(|| (self.abort_reason().unwrap_or(cause), String::new(), 0));
        let (code, reason) = match (self.client.client().fatal_error(), cause) {
            (Some((code, reason)), _) => (Some(code), reason),
            (None, KafkaError::Transaction(cause)) => (Some(cause.code()), cause.string()),
            (None, cause) => (cause.rdkafka_error_code(), cause.to_string()),
        };
        let refused = |hint: String| Error::new(format!("Kafka refused the pipeline's writes: {reason}")).hint(hint);
        Failure::Other(match code.unwrap_or(Unknown) {
            Fenced | ProducerFenced | InvalidProducerEpoch | InvalidTransactionalState => return Failure::Fenced,
            MessageSizeTooLarge | MessageBatchTooLarge => {
                Error::new(format!("a message of {size} bytes is too large for the topic `{topic}`"))
                    .hint("raise the topic's max.message.bytes, and 'properties.max.request.size' if it is set")
            }
            InvalidRecord => refused("a compacted topic needs keys: set 'key.fields', or use 'upsert-kafka'".into()),
            InvalidTransactionTimeout => {
                refused(format!("set '{}' within the brokers' transaction.max.timeout.ms", TRANSACTION_TIMEOUT.key))
            }
            TopicAuthorizationFailed | TransactionalIdAuthorizationFailed | ClusterAuthorizationFailed => {
                refused(format!("grant the user Write on both topics, and on the transactional id `{}`", self.id))
            }
            UnsupportedFeature | UnsupportedForMessageFormat | UnsupportedCompressionType | InvalidTimestamp => {
                refused("check the 'properties.*' options, and the version and the clock of the brokers".into())
            }
            _ => Error::transient(format!("cannot write to Kafka at {}: {reason}", self.servers))
                .hint("check that the brokers are up, and that there are as many as transactions need replicas"),
        })
    }
}

impl Drop for Producer {
    fn drop(&mut self) {
        self.abort();
    }
}

fn is_passing(cause: &KafkaError) -> bool {
    match cause {
        KafkaError::Transaction(cause) => cause.is_retriable(),
        KafkaError::MessageProduction(code) => *code == RDKafkaErrorCode::QueueFull,
        KafkaError::Flush(code) => *code == RDKafkaErrorCode::OperationTimedOut,
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use freshet_api::options::Entry;
    use rdkafka::{
        mocking::MockCluster,
        types::{RDKafkaApiKey, RDKafkaRespErr},
    };

    use super::*;

    #[tokio::test]
    async fn a_topic_that_may_not_be_written_is_no_outage() {
        let cluster = MockCluster::new(1).unwrap();
        cluster.create_topic("t", 1, 1).unwrap();
        let refusal = RDKafkaRespErr::RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED;
        cluster.request_errors(RDKafkaApiKey::AddPartitionsToTxn, &[refusal]);
        let servers = cluster.bootstrap_servers();
        let options =
            [("connector", "kafka"), ("topic", "t"), ("format", "json"), ("properties.bootstrap.servers", &servers)];
        let options = options.iter().map(|(key, value)| Entry::new(key, *value, ".".as_ref())).collect();
        let mut producer = Producer::new(&SinkSettings::new(&options).unwrap(), "id".into(), 1000, 1000).unwrap();
        let sent = crate::sink::blocking::run(move |caller| {
            let message = Message { key: None, value: Some(b"{}".as_slice()), partition: None };
            assert!(producer.take_over(caller).is_ok() && producer.send(caller, "t", &message).is_ok());
            Ok(producer.flush(caller).and_then(|()| producer.send(caller, "t", &message)))
        });
        let Err(Failure::Other(error)) = sent.await.unwrap() else { panic!("it should be refused") };
        assert!(!error.is_transient() && error.to_string().contains("grant the user Write"), "{error}");
    }
}
