//! A source's view of a cluster: what the shared link knows, and the offsets of its own group.

use std::{
    collections::BTreeSet,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use freshet_api::{Error, Result, progress::Advance};
use parking_lot::Mutex;
use rdkafka::consumer::{CommitMode, Consumer};

use crate::{
    link::{Client, Link, Offsets, REQUEST_TIMEOUT, connect, list},
    position::{Offset, Partition, TopicId},
    settings::Settings,
    startup::is_recreated,
};

pub struct Cluster {
    pub settings: Settings,
    pub link: Arc<Link>,
    group_client: Mutex<Option<Arc<Client>>>,
    is_resting: AtomicBool,
    /// The end offsets when the source was first looked at, which is what `latest-offset` means even if the
    /// pipeline then has to wait for a first record.
    pub first_ends: Mutex<Option<Offsets>>,
}

impl std::ops::Deref for Cluster {
    type Target = Link;

    fn deref(&self) -> &Link {
        &self.link
    }
}

impl Cluster {
    pub fn new(settings: Settings) -> Self {
        let (group_client, is_resting, first_ends) = Default::default();
        Self { link: Link::shared(&settings.properties), settings, group_client, is_resting, first_ends }
    }

    /// While its reader rests, it keeps no connection of its own.
    pub fn set_resting(&self, is_resting: bool) {
        self.is_resting.store(is_resting, Ordering::Relaxed);
        self.group_client.lock().take_if(|_| is_resting);
    }

    fn group_client(&self, default_group: &str) -> Result<Arc<Client>> {
        let (mut slot, properties) = (self.group_client.lock(), &self.settings.properties);
        let group = properties.group.as_deref().unwrap_or(default_group);
        let client = match slot.take() {
            Some(client) => client,
            None => Arc::new(connect(&properties.consumer_config(&[("group.id", group.into())]))?),
        };
        *slot = (!self.is_resting.load(Ordering::Relaxed)).then(|| Arc::clone(&client));
        Ok(client)
    }

    pub fn group_offsets(&self, partitions: &[Partition]) -> Result<Offsets> {
        let wanted = list(partitions.iter().map(|partition| (partition, rdkafka::Offset::Invalid)))?;
        self.read_list(self.group_client("")?.committed_offsets(wanted, REQUEST_TIMEOUT))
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
