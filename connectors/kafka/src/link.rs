//! What is asked of a cluster besides records: its topics and their offsets. Sources with the same properties share
//! one client for that.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{
        Arc, Weak,
        atomic::{AtomicI32, Ordering},
    },
    time::Duration,
};

use freshet_api::{Error, Result};
use parking_lot::Mutex;
use rdkafka::{
    ClientConfig, ClientContext, TopicPartitionList,
    consumer::{BaseConsumer, Consumer, ConsumerContext},
    error::{KafkaError, RDKafkaErrorCode},
};

use crate::{
    lookout::Lookout,
    native,
    position::{Partition, TopicId},
    properties::Properties,
};

const INTERNAL_TOPICS: [&str; 3] = ["__consumer_offsets", "__share_group_state", "__transaction_state"];

pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// The waits for metadata, in seconds. Short ones come first so that a refused login is reported at once.
const PATIENCE: [u64; 4] = [1, 2, 4, 8];

/// Keeps the client's last complaint, which says more than the time-out that follows it.
#[derive(Default)]
pub struct Complaints(Mutex<Option<(Option<RDKafkaErrorCode>, String)>>);

impl ClientContext for Complaints {
    fn error(&self, error: KafkaError, reason: &str) {
        if error.rdkafka_error_code() != Some(RDKafkaErrorCode::AllBrokersDown) {
            *self.0.lock() = Some((error.rdkafka_error_code(), reason.into()));
        }
    }
}

impl ConsumerContext for Complaints {}

pub type Client = BaseConsumer<Complaints>;

pub fn connect(config: &ClientConfig) -> Result<Client> {
    config.create_with_context(Complaints::default()).map_err(unusable)
}

pub fn unusable(cause: KafkaError) -> Error {
    Error::new(format!("cannot set up the Kafka client: {cause}")).hint("check the 'properties.*' options")
}

pub type Offsets = HashMap<Partition, i64>;

pub struct Link {
    properties: Properties,
    client: Mutex<Option<Arc<Client>>>,
    /// A broker that was listed in the last answer.
    broker: AtomicI32,
    pub lookout: Lookout,
}

impl Link {
    pub fn shared(properties: &Properties) -> Arc<Self> {
        static LINKS: Mutex<Vec<Weak<Link>>> = Mutex::new(Vec::new());
        let mut links = LINKS.lock();
        links.retain(|link| link.strong_count() > 0);
        let found =
            links.iter().filter_map(Weak::upgrade).find(|link| link.properties.can_share_client_with(properties));
        found.unwrap_or_else(|| {
            let (client, broker, lookout) = Default::default();
            let link = Arc::new(Self { properties: properties.clone(), client, broker, lookout });
            links.push(Arc::downgrade(&link));
            link
        })
    }

    fn client(&self) -> Result<Arc<Client>> {
        let mut slot = self.client.lock();
        let client = slot.take().map_or_else(|| connect(&self.properties.consumer_config(&[])).map(Arc::new), Ok)?;
        Ok(Arc::clone(slot.insert(client)))
    }

    pub fn unreachable(&self, cause: impl std::fmt::Display) -> Error {
        Error::transient(format!("cannot reach Kafka at {}: {cause}", self.properties.servers)).hint(
            "check that the brokers are up, and 'properties.bootstrap.servers' and 'properties.security.protocol'",
        )
    }

    /// Each topic with its partitions, Kafka's own topics aside.
    pub fn topics(&self) -> Result<BTreeMap<String, Vec<i32>>> {
        // A new client reads its certificates again.
        self.ask_for_topics().inspect_err(|_| drop(self.client.lock().take()))
    }

    fn ask_for_topics(&self) -> Result<BTreeMap<String, Vec<i32>>> {
        let client = self.client()?;
        let mut reason = "it did not answer".to_owned();
        for seconds in PATIENCE {
            let metadata = client.fetch_metadata(None, Duration::from_secs(seconds));
            while client.poll(Duration::ZERO).is_some() {}
            let complaint = client.context().0.lock().clone();
            match (metadata, complaint) {
                (Ok(metadata), _) => {
                    client.context().0.lock().take();
                    let listed = metadata.brokers().iter().map(|broker| broker.id());
                    let broker = listed.max_by_key(|id| *id == metadata.orig_broker_id());
                    self.broker.store(broker.unwrap_or_default(), Ordering::Relaxed);
                    let topics = metadata.topics().iter().filter(|topic| !INTERNAL_TOPICS.contains(&topic.name()));
                    let entry = |topic: &rdkafka::metadata::MetadataTopic| {
                        (topic.name().to_owned(), topic.partitions().iter().map(|partition| partition.id()).collect())
                    };
                    return Ok(topics.map(entry).collect());
                }
                (_, Some((Some(RDKafkaErrorCode::Authentication), reason))) if !reason.contains("isconnect") => {
                    return Err(Error::new(format!("Kafka refused the login: {reason}"))
                        .hint("check the user name, the password and 'properties.sasl.mechanism'"));
                }
                (_, Some((_, reason))) if reason.contains("certificate verify failed") => {
                    return Err(Error::new(format!("the broker's certificate is not trusted: {reason}"))
                        .hint("give its authority's PEM file as 'properties.ssl.ca.location'"));
                }
                (_, Some((_, complaint))) => reason = complaint,
                (_, None) => {}
            }
        }
        Err(self.unreachable(reason))
    }

    pub fn id(&self) -> Result<String> {
        native::cluster_id(self.client()?.client(), REQUEST_TIMEOUT)
            .ok_or_else(|| self.unreachable("it gave no cluster id"))
    }

    pub fn topic_ids(&self, topics: &[&str]) -> Result<HashMap<String, Option<TopicId>>> {
        if topics.is_empty() {
            return Ok(HashMap::new());
        }
        native::topic_ids(self.client()?.client(), self.broker.load(Ordering::Relaxed), topics, REQUEST_TIMEOUT)
            .ok_or_else(|| self.unreachable("it did not describe the topics"))
    }

    /// Each partition's first offset, its end, or with `Offset(millis)` its first offset from that time on.
    /// A partition without such an offset is left out.
    pub fn offsets(&self, partitions: &[Partition], which: rdkafka::Offset) -> Result<Offsets> {
        if partitions.is_empty() {
            return Ok(Offsets::new());
        }
        let (client, wanted) = (self.client()?, list(partitions.iter().map(|partition| (partition, which)))?);
        self.read_list(client.offsets_for_times(wanted, REQUEST_TIMEOUT))
    }

    pub fn read_list(&self, answer: Result<TopicPartitionList, KafkaError>) -> Result<Offsets> {
        let failed = |cause: KafkaError| match cause.rdkafka_error_code() {
            Some(RDKafkaErrorCode::TopicAuthorizationFailed | RDKafkaErrorCode::GroupAuthorizationFailed) => {
                Error::new(format!("Kafka refused to list offsets: {cause}")).hint("grant the user Describe and Read")
            }
            _ => self.unreachable(cause),
        };
        let mut offsets = Offsets::new();
        for element in answer.map_err(failed)?.elements() {
            element.error().map_err(failed)?;
            if let rdkafka::Offset::Offset(offset) = element.offset() {
                offsets.insert(Partition { topic: element.topic().into(), number: element.partition() }, offset);
            }
        }
        Ok(offsets)
    }
}

pub fn list<'a>(offsets: impl Iterator<Item = (&'a Partition, rdkafka::Offset)>) -> Result<TopicPartitionList> {
    let mut list = TopicPartitionList::new();
    for (partition, offset) in offsets {
        list.add_partition(&partition.topic, partition.number).set_offset(offset).map_err(Error::internal)?;
    }
    Ok(list)
}
