//! Keeps a reader's partitions in step with the cluster's topics.

use std::{collections::HashMap, sync::Arc};

use freshet_api::{Error, Result, source::Start};
use rdkafka::consumer::Consumer;

use super::{Assignment, Cursor, Reader};
use crate::{
    chunk::Topic,
    link::{self, Client, Offsets},
    position::{Offset, Partition, TopicId},
    startup::{self, Extent},
    table_name,
};

impl Reader<'_> {
    /// Checks that the assigned topics are still the same ones, and if `grow`, assigns any new partitions.
    pub(super) fn discover(&mut self, consumer: &Client, grow: bool) -> Result<Assignment> {
        let mut topics = self.cluster.topics()?;
        topics.retain(|topic, _| (self.filter)(&table_name(topic)));
        let ids = self.cluster.topic_ids(&topics.keys().map(String::as_str).collect::<Vec<_>>())?;
        for (partition, cursor) in &self.cursors {
            match ids.get(&partition.topic) {
                Some(id) if !startup::is_recreated(cursor.topic.id, *id) => continue,
                Some(_) => {}
                None if cursor.next < cursor.end => {
                    let gone = Extent { first: cursor.end, end: cursor.end, topic_id: None };
                    startup::resume(partition, cursor.offset(), gone, self.cluster.settings.accepts_data_loss)?;
                }
                None => {}
            }
            return Ok(Assignment::Stale);
        }
        if !grow {
            return Ok(Assignment::Sound);
        }
        let described = topics.iter().filter(|(topic, _)| ids.contains_key(*topic));
        let partitions: Vec<_> = described
            .flat_map(|(topic, numbers)| {
                numbers.iter().map(|number| Partition { topic: topic.clone(), number: *number })
            })
            .collect();
        let ends = self.cluster.offsets(&partitions, rdkafka::Offset::End)?;
        self.cluster.first_ends.lock().get_or_insert_with(|| ends.clone());
        let is_others = |partition: &&Partition| {
            self.request.share.as_ref().is_some_and(|share| !share.contains(&partition.split(&self.cluster_id)))
        };
        self.others = partitions.iter().filter(is_others).cloned().collect();
        // Another member's partition has a cursor just long enough to report where it starts.
        let is_new = |partition: &Partition| match self.others.contains(partition) {
            true => self.start == Start::Configured && !self.stored.contains_key(partition),
            false => !self.cursors.contains_key(partition),
        };
        let new: Vec<_> = partitions.into_iter().filter(is_new).collect();
        for (partition, cursor) in &mut self.cursors {
            cursor.end = ends.get(partition).copied().unwrap_or(cursor.end);
        }
        self.assign(consumer, new, &ids, &ends)?;
        self.flush()?;
        self.cursors.retain(|partition, _| !self.others.contains(partition));
        self.report_lag();
        Ok(Assignment::Sound)
    }

    fn assign(
        &mut self,
        consumer: &Client,
        new: Vec<Partition>,
        ids: &HashMap<String, Option<TopicId>>,
        ends: &Offsets,
    ) -> Result<()> {
        let firsts = self.cluster.offsets(&new, rdkafka::Offset::Beginning)?;
        let is_new_topic = |partition: &&Partition| !self.stored.keys().any(|known| known.topic == partition.topic);
        let configurable: Vec<_> = match self.start {
            Start::Configured => new.iter().filter(is_new_topic).cloned().collect(),
            Start::Beginning | Start::Sample => Vec::new(),
        };
        let configured = startup::configured(self.cluster, &configurable, ends)?;
        let (mut topics, mut cursors) = (HashMap::new(), Vec::new());
        for partition in new {
            let (Some(first), Some(end)) = (firsts.get(&partition), ends.get(&partition)) else {
                return Err(Error::transient(format!("{partition} has no offsets yet")));
            };
            let id = ids.get(&partition.topic).copied().flatten();
            let extent = Extent { first: *first, end: *end, topic_id: id };
            let stored = self.stored.get(&partition).copied();
            let wanted = configured.get(&partition).filter(|_| configurable.contains(&partition));
            let next = match stored.or(wanted.map(|next| Offset { next: *next, topic_id: id, last: None })) {
                Some(offset) => startup::resume(&partition, offset, extent, self.accepts_loss())?,
                None => extent.first,
            };
            let topic = topics.entry(partition.topic.clone()).or_insert_with(|| {
                let (cluster_id, decoder) = (self.cluster_id.clone(), Arc::clone(&self.decoder));
                Arc::new(Topic { name: table_name(&partition.topic), id, cluster_id, decoder })
            });
            let stored = stored.filter(|stored| stored.topic_id == id);
            let last = stored.and_then(|own| own.last.filter(|last| own.next == next && last.offset >= extent.first));
            let reported = stored.map(|stored| stored.next);
            cursors.push((partition, Cursor { topic: Arc::clone(topic), next, last, reported, end: extent.end }));
        }
        let own = cursors.iter().filter(|(partition, _)| !self.others.contains(partition));
        let due = own.filter(|(_, cursor)| self.follow || cursor.next < cursor.end);
        let start = |cursor: &Cursor| rdkafka::Offset::Offset(cursor.last.map_or(cursor.next, |last| last.offset));
        let list = link::list(due.map(|(partition, cursor)| (partition, start(cursor))))?;
        if list.count() > 0 {
            consumer.incremental_assign(&list).map_err(Error::internal)?;
        }
        self.cursors.extend(cursors);
        self.start = Start::Beginning;
        Ok(())
    }

    /// Deleting a topic is routine under a pattern, and nothing tells whether it had more records.
    pub(super) fn report_deleted_topics(&self) -> Result<()> {
        let is_gone = |partition: &Partition| {
            let exists = self.cursors.contains_key(partition) || self.others.contains(partition);
            (self.filter)(&table_name(&partition.topic)) && !exists
        };
        for (partition, stored) in self.stored.iter().filter(|(partition, _)| is_gone(partition)) {
            let message =
                format!("{partition} was deleted, with any records that it had from offset {} on", stored.next);
            if self.cursors.is_empty() && self.others.is_empty() {
                return Err(Error::transient(message).hint("there is no other topic to read"));
            }
            tracing::warn!("{message}");
        }
        Ok(())
    }
}
