//! Membership of a consumer group. Its client fetches nothing: the reader assigns the member's partitions by hand, at
//! the table's positions. So a reader can start again without a rebalance.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use async_trait::async_trait;
use freshet_api::{
    Error, Result,
    group::{Ending, Membership, Share, Splits},
    progress::SplitId,
    source::TableFilter,
};
use parking_lot::Mutex;
use rdkafka::{
    ClientContext, TopicPartitionList,
    consumer::{BaseConsumer, Consumer, ConsumerContext},
    error::{KafkaError, RDKafkaErrorCode},
    types::RDKafkaRespErr,
};
use tokio::sync::{oneshot, watch};

use crate::{cluster::Cluster, link, position::Partition, table_name};

const POLL: Duration = Duration::from_millis(200);
/// How long a partition is held back for the commit of what was read from it.
const LAST_COMMIT: Duration = Duration::from_secs(30);
const FAREWELL: Duration = Duration::from_secs(3);

struct Standing {
    splits: Result<Splits>,
    /// Each share that has been handed out has a receiver.
    ending: watch::Sender<Option<Ending>>,
}

impl Standing {
    fn new(splits: Result<Splits>) -> Self {
        Self { splits, ending: watch::Sender::new(None) }
    }

    /// Returns what tells whether the old share is still held.
    fn replace(&mut self, splits: Result<Splits>, how: Ending) -> watch::Sender<Option<Ending>> {
        let Self { ending, .. } = std::mem::replace(self, Self::new(splits));
        ending.send_replace(Some(how));
        ending
    }
}

pub struct Member {
    standing: Arc<Mutex<Standing>>,
    /// Dropping it has the client leave.
    staying: oneshot::Sender<()>,
    has_left: oneshot::Receiver<()>,
}

impl Member {
    pub fn join(cluster: Arc<Cluster>, filter: TableFilter, group: String) -> Result<Self> {
        let standing = Arc::new(Mutex::new(Standing::new(Ok(Splits::default()))));
        let ((staying, mut leaving), (left, has_left)) = (oneshot::channel(), oneshot::channel());
        let shared = Arc::clone(&standing);
        let attend = move || {
            let is_wanted = || leaving.try_recv() == Err(oneshot::error::TryRecvError::Empty);
            if let Err(error) = attend(&cluster, &filter, &group, &shared, is_wanted) {
                shared.lock().replace(Err(error), Ending::Changed);
            }
            let _ = left.send(());
        };
        let started = std::thread::Builder::new().name("kafka-group".into()).spawn(attend);
        started.map(|_| Self { standing, staying, has_left }).map_err(|cause| Error::io("start a thread", &cause))
    }
}

#[async_trait]
impl Membership for Member {
    fn share(&self) -> Result<Share> {
        let standing = self.standing.lock();
        Ok(Share::new(standing.splits.clone()?, standing.ending.subscribe()))
    }

    async fn leave(self: Box<Self>) {
        let Self { staying, has_left, .. } = *self;
        drop(staying);
        let _ = tokio::time::timeout(FAREWELL, has_left).await;
    }
}

struct Rebalancer {
    cluster_id: String,
    standing: Arc<Mutex<Standing>>,
}

impl Rebalancer {
    fn change_share(&self, how: Ending, change: impl FnOnce(&BTreeSet<SplitId>) -> BTreeSet<SplitId>) {
        let mut standing = self.standing.lock();
        let Ok(old) = standing.splits.clone() else { return };
        let new = change(&old);
        if new == *old {
            return;
        }
        let (waits, since) = (how == Ending::Changed && !old.is_subset(&new), Instant::now());
        let holders = standing.replace(Ok(Arc::new(new)), how);
        drop(standing);
        while waits && !holders.is_closed() && since.elapsed() < LAST_COMMIT {
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}

impl ClientContext for Rebalancer {}

impl ConsumerContext for Rebalancer {
    fn rebalance(&self, consumer: &BaseConsumer<Self>, event: RDKafkaRespErr, moved: &mut TopicPartitionList) {
        let split = |topic: &str, number| Partition { topic: topic.into(), number }.split(&self.cluster_id);
        let moved: BTreeSet<_> = moved.elements().iter().map(|own| split(own.topic(), own.partition())).collect();
        // The client keeps the group's assignment apart from what it is told to fetch.
        let nothing = TopicPartitionList::new();
        let answered = if event == RDKafkaRespErr::RD_KAFKA_RESP_ERR__ASSIGN_PARTITIONS {
            self.change_share(Ending::Changed, |own| own | &moved);
            consumer.incremental_assign(&nothing)
        } else {
            let how = if consumer.assignment_lost() { Ending::Lost } else { Ending::Changed };
            self.change_share(how, |own| own - &moved);
            consumer.incremental_unassign(&nothing)
        };
        if let Err(cause) = answered {
            let error = Error::transient(format!("cannot follow a rebalance of the consumer group: {cause}"));
            self.standing.lock().replace(Err(error), Ending::Changed);
        }
    }
}

/// Stays in the group, subscribed to the topics that `filter` takes, for as long as it `is_wanted`.
fn attend(
    cluster: &Cluster,
    filter: &TableFilter,
    group: &str,
    standing: &Arc<Mutex<Standing>>,
    mut is_wanted: impl FnMut() -> bool,
) -> Result<()> {
    let interval = cluster.settings.discovery_interval;
    let defaults = [
        ("session.timeout.ms", "10000".to_owned()),
        ("heartbeat.interval.ms", "500".into()),
        // That is how the group's leader learns of new partitions.
        ("topic.metadata.refresh.interval.ms", interval.as_millis().clamp(1000, 3_600_000).to_string()),
    ];
    let mut config = cluster.settings.properties.consumer_config(&defaults);
    if config.get("group.instance.id").is_some() {
        let refusal =
            "daemons that share 'properties.group.instance.id' would put each other out of the consumer group";
        return Err(Error::new(refusal).hint("remove the option"));
    }
    config.set("group.id", group).set("group.protocol", "classic");
    config.set("partition.assignment.strategy", "cooperative-sticky");
    // This says why a cluster cannot be reached, where asking for its id would only time out.
    cluster.topics()?;
    let rebalancer = Rebalancer { cluster_id: cluster.id()?, standing: Arc::clone(standing) };
    let consumer: BaseConsumer<_> = config.create_with_context(rebalancer).map_err(link::unusable)?;
    let (mut subscribed, mut discovered) = (Vec::new(), None::<Instant>);
    while is_wanted() {
        if discovered.is_none_or(|at| at.elapsed() >= interval) {
            let topics: Vec<_> = cluster.topics()?.into_keys().filter(|topic| filter(&table_name(topic))).collect();
            if topics != subscribed && !topics.is_empty() {
                consumer.subscribe(&topics.iter().map(String::as_str).collect::<Vec<_>>()).map_err(link::unusable)?;
                subscribed = topics;
            }
            discovered = Some(Instant::now());
        }
        if let Some(Err(cause)) = consumer.poll(POLL) {
            check_admitted(group, &cause)?;
        }
    }
    Ok(())
}

/// The client gets over any other error by itself.
fn check_admitted(group: &str, cause: &KafkaError) -> Result<()> {
    use RDKafkaErrorCode::*;
    let refusal = format!("cannot join the consumer group `{group}`: {cause}");
    let cure = match (cause, cause.rdkafka_error_code()) {
        (KafkaError::MessageConsumptionFatal(_), _) => return Err(Error::transient(refusal)),
        (_, Some(GroupAuthorizationFailed)) => "grant the user Read on the groups whose names start like this",
        (_, Some(InvalidSessionTimeout)) => {
            "keep 'properties.session.timeout.ms' within the broker's group.min.session.timeout.ms and its maximum"
        }
        (_, Some(GroupMaxSizeReached)) => "run fewer daemons, or raise the broker's group.max.size",
        (_, Some(InvalidGroupId | InconsistentGroupProtocol)) => "give another 'properties.group.id'",
        _ => return Ok(()),
    };
    Err(Error::new(refusal).hint(cure))
}
