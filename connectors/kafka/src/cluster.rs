//! What is asked of a cluster besides records: its topics, their offsets, and a group's offsets.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::{
        Arc,
        atomic::{AtomicI32, Ordering},
    },
    time::Duration,
};

use freshet_api::{Error, Result, progress::Advance};
use parking_lot::Mutex;
use rdkafka::{
    ClientConfig, ClientContext, TopicPartitionList,
    consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext},
    error::{KafkaError, RDKafkaErrorCode},
};

use crate::{
    native,
    position::{Offset, Partition, TopicId},
    settings::Settings,
    startup::is_recreated,
};

const INTERNAL_TOPICS: [&str; 3] = ["__consumer_offsets", "__share_group_state", "__transaction_state"];

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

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
    config.create_with_context(Complaints::default()).map_err(|cause| {
        Error::new(format!("cannot set up the Kafka client: {cause}")).hint("check the 'properties.*' options")
    })
}

pub type Offsets = HashMap<Partition, i64>;

pub struct Cluster {
    pub settings: Settings,
    client: Mutex<Option<Arc<Client>>>,
    group_client: Mutex<Option<Arc<Client>>>,
    /// A broker that was listed in the last answer.
    broker: AtomicI32,
    /// The end offsets when the source was first looked at, which is what `latest-offset` means even if the
    /// pipeline then has to wait for a first record.
    pub first_ends: Mutex<Option<Offsets>>,
}

impl Cluster {
    pub fn new(settings: Settings) -> Self {
        Self {
            settings,
            client: Mutex::default(),
            group_client: Mutex::default(),
            broker: AtomicI32::new(0),
            first_ends: Mutex::default(),
        }
    }

    fn cached(&self, slot: &Mutex<Option<Arc<Client>>>, defaults: &[(&str, String)]) -> Result<Arc<Client>> {
        let mut slot = slot.lock();
        let client = match &*slot {
            Some(client) => Arc::clone(client),
            None => Arc::new(connect(&self.settings.properties.config(defaults))?),
        };
        Ok(Arc::clone(slot.insert(client)))
    }

    fn client(&self) -> Result<Arc<Client>> {
        self.cached(&self.client, &[])
    }

    fn group_client(&self, default_group: &str) -> Result<Arc<Client>> {
        let group = self.settings.properties.group.as_deref().unwrap_or(default_group);
        self.cached(&self.group_client, &[("group.id", group.into())])
    }

    fn unreachable(&self, cause: impl std::fmt::Display) -> Error {
        Error::transient(format!("cannot reach Kafka at {}: {cause}", self.settings.properties.servers)).hint(
            "check that the brokers are up, and 'properties.bootstrap.servers' and 'properties.security.protocol'",
        )
    }

    /// Each topic with its partitions, Kafka's own topics aside.
    pub fn topics(&self) -> Result<BTreeMap<String, Vec<i32>>> {
        let client = self.client()?;
        let mut reason = "it did not answer".to_owned();
        for seconds in PATIENCE {
            let metadata = client.fetch_metadata(None, Duration::from_secs(seconds));
            while client.poll(Duration::ZERO).is_some() {}
            match (metadata, client.context().0.lock().take()) {
                (Ok(metadata), _) => {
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
        self.client()?
            .client()
            .fetch_cluster_id(REQUEST_TIMEOUT)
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

    pub fn group_offsets(&self, partitions: &[Partition]) -> Result<Offsets> {
        let wanted = list(partitions.iter().map(|partition| (partition, rdkafka::Offset::Invalid)))?;
        self.read_list(self.group_client("")?.committed_offsets(wanted, REQUEST_TIMEOUT))
    }

    fn read_list(&self, answer: Result<TopicPartitionList, KafkaError>) -> Result<Offsets> {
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

    /// This cluster's share of `advance`.
    fn own_offsets(&self, advance: &Advance) -> Result<Vec<(Partition, Offset)>> {
        let (cluster, mut offsets) = (self.id()?, Vec::new());
        for (split, position) in advance {
            if let (Some(partition), Some(position)) = (Partition::from_split(split, &cluster), position) {
                offsets.push((partition, Offset::read(position)?));
            }
        }
        Ok(offsets)
    }

    /// Whether a topic is no longer the one that these positions belong to. The client goes on fetching under its
    /// name without a word, so some of what was read may be from the new one.
    pub fn has_recreated(&self, advance: &Advance) -> Result<bool> {
        let offsets = self.own_offsets(advance)?;
        let known: Vec<_> =
            offsets.iter().map(|(partition, offset)| (partition.topic.as_str(), offset.topic_id)).collect();
        Ok(self.first_recreated(&known)?.is_some())
    }

    /// The first of these topics that now has another id.
    pub fn first_recreated<'a>(&self, known: &[(&'a str, Option<TopicId>)]) -> Result<Option<&'a str>> {
        let topics: BTreeSet<_> = known.iter().map(|(topic, _)| *topic).collect();
        let ids = self.topic_ids(&topics.into_iter().collect::<Vec<_>>())?;
        let recreated = known.iter().find(|(topic, id)| is_recreated(*id, ids.get(*topic).copied().flatten()));
        Ok(recreated.map(|(topic, _)| *topic))
    }

    pub fn commit_group_offsets(&self, default_group: &str, committed: &Advance) -> Result<()> {
        let offsets = self.own_offsets(committed)?;
        if offsets.is_empty() || !self.settings.properties.commits_offsets {
            return Ok(());
        }
        let client = self.group_client(default_group)?;
        let result = client.commit(
            &list(offsets.iter().map(|(partition, at)| (partition, rdkafka::Offset::Offset(at.next))))?,
            CommitMode::Sync,
        );
        while client.poll(Duration::ZERO).is_some() {}
        result.map_err(|cause| Error::transient(format!("cannot commit the group's offsets for lag monitors: {cause}")))
    }
}

pub fn list<'a>(offsets: impl Iterator<Item = (&'a Partition, rdkafka::Offset)>) -> Result<TopicPartitionList> {
    let mut list = TopicPartitionList::new();
    for (partition, offset) in offsets {
        list.add_partition(&partition.topic, partition.number).set_offset(offset).map_err(Error::internal)?;
    }
    Ok(list)
}
