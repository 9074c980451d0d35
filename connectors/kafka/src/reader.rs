//! The read loop. Partitions are assigned by hand, so no consumer group has a say in where reading starts.

use std::{
    borrow::Cow,
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use freshet_api::{
    Error, Result,
    progress::Advance,
    source::{Event, Lag, Outlet, ReadRequest, Start, TableFilter},
};
use freshet_formats::Decoder;
use rdkafka::{consumer::Consumer, error::RDKafkaErrorCode};

use crate::{
    chunk::{ChunkBuilder, Topic},
    cluster::Cluster,
    link::{self, Client, Offsets},
    lookout::Sleeper,
    native::{Message, Queue},
    position::{Offset, Partition},
    startup::{self, Extent},
    table_name,
};

const BATCH: usize = 512;
const BATCH_WAIT: Duration = Duration::from_millis(20);
/// The longest that a trickle of messages is gathered before it is handed on.
const LINGER: Duration = Duration::from_millis(50);
/// How long a read with an end may get nothing from a cluster that answers.
const STALL: Duration = Duration::from_secs(25);
/// After this long without a record, a reader closes its consumer and leaves the watching to the lookout.
const REST_AFTER: Duration = Duration::from_secs(10);

struct Cursor {
    topic: Arc<Topic>,
    next: i64,
    /// What the events sent so far say that `next` is.
    reported: Option<i64>,
    /// The partition's end when it was last asked for. A read with an end stops there.
    end: i64,
}

struct Reader<'a> {
    cluster: &'a Cluster,
    cluster_id: String,
    filter: &'a TableFilter,
    request: &'a ReadRequest,
    outlet: &'a Outlet,
    decoder: Arc<Decoder>,
    follow: bool,
    /// The positions of partitions that are not assigned.
    stored: HashMap<Partition, Offset>,
    cursors: BTreeMap<Partition, Cursor>,
    /// The partitions that are left to other members of the group.
    others: HashSet<Partition>,
    start: Start,
    chunk: Option<(ChunkBuilder<'a>, Instant)>,
    last_complaint: Option<String>,
    /// A partition whose new leader has other records than the old one had, from this offset on.
    diverged: Option<(Partition, i64)>,
}

/// Whether the assignment is still good.
#[derive(PartialEq, Eq)]
enum Assignment {
    Sound,
    Stale,
    /// It is read to its end, and nothing has come for a while.
    Quiet,
}

/// Where a reader that rests is to go on.
pub struct Place {
    cluster_id: String,
    decoder: Arc<Decoder>,
    stored: HashMap<Partition, Offset>,
}

impl Place {
    fn first(cluster: &Cluster, request: &ReadRequest) -> Result<Self> {
        let decoder = Arc::new(cluster.settings.formats.decoder(request)?);
        cluster.topics()?;
        let (cluster_id, mut stored) = (cluster.id()?, HashMap::new());
        for (split, position) in request.progress.iter() {
            if let Some(partition) = Partition::from_split(split, &cluster_id) {
                stored.insert(partition, Offset::read(position)?);
            }
        }
        Ok(Self { cluster_id, decoder, stored })
    }
}

/// Returns at the read's end, or else when it is time to rest.
pub fn read(
    cluster: &Cluster,
    filter: &TableFilter,
    request: &ReadRequest,
    outlet: &Outlet,
    rested: Option<Place>,
) -> Result<Option<(Sleeper, Place)>> {
    cluster.set_resting(false);
    let start = if rested.is_some() { Start::Beginning } else { request.start };
    let Place { cluster_id, decoder, stored } = rested.map_or_else(|| Place::first(cluster, request), Ok)?;
    let mut reader = Reader {
        cluster,
        cluster_id,
        filter,
        request,
        outlet,
        decoder,
        follow: request.follow && !cluster.settings.bounded,
        stored,
        cursors: BTreeMap::new(),
        others: HashSet::new(),
        start,
        chunk: None,
        last_complaint: None,
        diverged: None,
    };
    let started = Instant::now();
    loop {
        let result = reader.consume();
        reader.flush()?;
        let assignment = result?;
        if assignment == Assignment::Sound {
            return Ok(None);
        }
        let known: Vec<_> =
            reader.cursors.iter().map(|(partition, cursor)| (partition.topic.as_str(), cursor.topic.id)).collect();
        if let Some(topic) = cluster.first_recreated(&known)? {
            // Only the last commit tells which offsets were the old topic's.
            return Err(
                Error::transient(format!("the topic `{topic}` was replaced while it was being read")).hint("run again")
            );
        }
        if let Some((partition, from)) = reader.diverged.take()
            && let Some(cursor) = reader.cursors.get(&partition)
        {
            startup::check_divergence(&partition, from, cursor.next, cluster.settings.accepts_data_loss)?;
        }
        // A new assignment checks every position, and so names whatever else was lost.
        let end =
            |(partition, cursor): (_, Cursor)| (partition, Offset { next: cursor.next, topic_id: cursor.topic.id });
        let ends: BTreeMap<_, _> = std::mem::take(&mut reader.cursors).into_iter().map(end).collect();
        reader.stored.extend(ends.clone());
        if assignment == Assignment::Quiet {
            cluster.set_resting(true);
            let (filter, discovery_interval) = (Arc::clone(filter), cluster.settings.discovery_interval);
            let Reader { cluster_id, decoder, stored, others, .. } = reader;
            let sleeper = Sleeper { filter, ends, others: others.len(), discovery_interval };
            return Ok(Some((sleeper, Place { cluster_id, decoder, stored })));
        }
        outlet.pause_blocking(Duration::from_millis(200).max(started.elapsed().min(STALL) / 25));
    }
}

impl<'a> Reader<'a> {
    fn consume(&mut self) -> Result<Assignment> {
        // One fetch is unpacked whole, so it must be well below the limit of the queue.
        let defaults = [
            ("group.id", "freshet-reader".to_owned()),
            ("queued.max.messages.kbytes", (self.request.read_ahead / 2048).max(1024).to_string()),
            ("queued.min.messages", (self.request.read_ahead / 1024).max(1000).to_string()),
            ("fetch.max.bytes", (self.request.read_ahead / 8).max(1 << 20).to_string()),
            ("receive.message.max.bytes", (1u32 << 30).to_string()),
            ("fetch.queue.backoff.ms", "5".into()),
            ("fetch.wait.max.ms", "200".into()),
            // A pipeline that is held up may leave its messages waiting for long.
            ("max.poll.interval.ms", "86400000".into()),
        ];
        let consumer = link::connect(&self.cluster.settings.properties.consumer_config(&defaults))?;
        let mut queue = Queue::of(consumer.client()).ok_or_else(|| Error::internal("a consumer without a queue"))?;
        self.discover(&consumer, true)?;
        self.report_deleted_topics()?;
        let (mut discovered, mut heard) = (Instant::now(), Instant::now());
        while !self.outlet.is_closed() && (self.follow || self.cursors.values().any(|cursor| cursor.next < cursor.end))
        {
            let messages = queue.take(BATCH, BATCH_WAIT);
            for run in messages.chunk_by(Message::shares_partition_with) {
                if self.take(&consumer, run)? == Assignment::Stale {
                    return Ok(Assignment::Stale);
                }
            }
            if messages.iter().any(|message| message.error().is_none()) {
                heard = Instant::now();
            }
            if messages.len() < BATCH && self.chunk.as_ref().is_none_or(|(_, begun)| begun.elapsed() >= LINGER) {
                self.flush()?;
            }
            let waiting = self.follow || heard.elapsed() > Duration::from_secs(2);
            if waiting && discovered.elapsed() >= self.cluster.settings.discovery_interval.min(self.longest_silence()) {
                self.flush()?;
                if self.discover(&consumer, self.follow)? == Assignment::Stale {
                    return Ok(Assignment::Stale);
                }
                discovered = Instant::now();
            }
            if self.follow && heard.elapsed() > REST_AFTER && self.cursors.values().all(|own| own.next >= own.end) {
                return Ok(Assignment::Quiet);
            }
            if !self.follow && heard.elapsed() > STALL {
                let cause = self.last_complaint.as_deref().unwrap_or("the partition's leader does not answer");
                return Err(Error::transient(format!("Kafka sent no record for {} seconds: {cause}", STALL.as_secs()))
                    .hint("check that every broker can be reached at the address that it advertises"));
            }
        }
        Ok(Assignment::Sound)
    }

    /// Deleting a topic is routine under a pattern, and nothing tells whether it had more records.
    fn report_deleted_topics(&self) -> Result<()> {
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

    fn longest_silence(&self) -> Duration {
        if self.follow { Duration::MAX } else { Duration::from_secs(2) }
    }

    /// Checks that the assigned topics are still the same ones, and if `grow`, assigns any new partitions.
    fn discover(&mut self, consumer: &Client, grow: bool) -> Result<Assignment> {
        let mut topics = self.cluster.topics()?;
        topics.retain(|topic, _| (self.filter)(&table_name(topic)));
        let ids = self.cluster.topic_ids(&topics.keys().map(String::as_str).collect::<Vec<_>>())?;
        for (partition, cursor) in &self.cursors {
            match ids.get(&partition.topic) {
                Some(id) if !startup::is_recreated(cursor.topic.id, *id) => continue,
                Some(_) => {}
                None if cursor.next < cursor.end => {
                    let gone = Extent { first: cursor.end, end: cursor.end, topic_id: None };
                    let stored = Offset { next: cursor.next, topic_id: None };
                    startup::resume(partition, stored, gone, self.cluster.settings.accepts_data_loss)?;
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
        ids: &HashMap<String, Option<crate::position::TopicId>>,
        ends: &Offsets,
    ) -> Result<()> {
        let firsts = self.cluster.offsets(&new, rdkafka::Offset::Beginning)?;
        let is_new_topic = |partition: &&Partition| !self.stored.keys().any(|known| known.topic == partition.topic);
        let configurable: Vec<_> = match self.start {
            Start::Configured => new.iter().filter(is_new_topic).cloned().collect(),
            Start::Beginning | Start::Sample => Vec::new(),
        };
        let configured = startup::configured(self.cluster, &configurable, ends)?;
        let accepts_loss = self.cluster.settings.accepts_data_loss || self.request.start == Start::Sample;
        let (mut topics, mut cursors) = (HashMap::new(), Vec::new());
        for partition in new {
            let (Some(first), Some(end)) = (firsts.get(&partition), ends.get(&partition)) else {
                return Err(Error::transient(format!("{partition} has no offsets yet")));
            };
            let id = ids.get(&partition.topic).copied().flatten();
            let extent = Extent { first: *first, end: *end, topic_id: id };
            let stored = self.stored.get(&partition).copied();
            let wanted = configured.get(&partition).filter(|_| configurable.contains(&partition));
            let next = match stored.or(wanted.map(|next| Offset { next: *next, topic_id: id })) {
                Some(offset) => startup::resume(&partition, offset, extent, accepts_loss)?,
                None => extent.first,
            };
            let topic = topics.entry(partition.topic.clone()).or_insert_with(|| {
                let (cluster_id, decoder) = (self.cluster_id.clone(), Arc::clone(&self.decoder));
                Arc::new(Topic { name: table_name(&partition.topic), id, cluster_id, decoder })
            });
            let reported = stored.filter(|stored| stored.topic_id == id).map(|stored| stored.next);
            cursors.push((partition, Cursor { topic: Arc::clone(topic), next, reported, end: extent.end }));
        }
        let own = cursors.iter().filter(|(partition, _)| !self.others.contains(partition));
        let due = own.filter(|(_, cursor)| self.follow || cursor.next < cursor.end);
        let list = link::list(due.map(|(partition, cursor)| (partition, rdkafka::Offset::Offset(cursor.next))))?;
        if list.count() > 0 {
            consumer.incremental_assign(&list).map_err(Error::internal)?;
        }
        self.cursors.extend(cursors);
        self.start = Start::Beginning;
        Ok(())
    }

    /// Takes messages that all belong to one partition.
    fn take(&mut self, consumer: &Client, run: &[Message]) -> Result<Assignment> {
        let Some(first) = run.first() else { return Ok(Assignment::Sound) };
        let partition = Partition { topic: first.topic().into(), number: first.partition() };
        // The cursor is taken out meanwhile, because adding to a chunk borrows the whole reader.
        let Some(mut cursor) = self.cursors.remove(&partition) else {
            let errors = run.iter().filter_map(Message::error);
            return errors.map(|error| self.complain(&partition, error)).next_back().unwrap_or(Ok(Assignment::Sound));
        };
        let end = if self.follow { i64::MAX } else { cursor.end };
        let was_open = cursor.next < end;
        let mut outcome = Ok(Assignment::Sound);
        for message in run.iter().take_while(|_| was_open) {
            match message.error() {
                // Transaction markers and compaction leave offsets without a message, so this may be past the last.
                Some((RDKafkaErrorCode::PartitionEOF, _)) => cursor.next = cursor.next.max(message.offset().min(end)),
                Some(error) => {
                    outcome = self.complain(&partition, error);
                    if !matches!(outcome, Ok(Assignment::Sound)) {
                        break;
                    }
                }
                None if message.offset() < cursor.next => {}
                None if message.offset() >= end => cursor.next = end,
                None => {
                    let is_upsert = self.cluster.settings.formats.is_upsert();
                    if let Some(value) = message.value().or(is_upsert.then_some(&[])) {
                        if let Err(error) = self.decoder.prepare(message.key(), value) {
                            outcome = Err(error);
                            break;
                        }
                        self.chunk_for(&cursor.topic, value).push(message, value);
                        cursor.reported = Some(message.offset() + 1);
                    }
                    cursor.next = message.offset() + 1;
                }
            }
        }
        if was_open && cursor.next >= end {
            let done = link::list([(&partition, rdkafka::Offset::Invalid)].into_iter())?;
            consumer.pause(&done).map_err(Error::internal)?;
        }
        self.cursors.insert(partition, cursor);
        outcome
    }

    fn complain(&mut self, partition: &Partition, (code, reason): (RDKafkaErrorCode, Cow<str>)) -> Result<Assignment> {
        use RDKafkaErrorCode::*;
        let error = || Error::new(format!("cannot read {partition}: {reason}"));
        match code {
            // This stands for an offset that is out of range, and also for a log that was truncated.
            AutoOffsetReset => {
                self.diverged = startup::divergence(&reason).map(|from| (partition.clone(), from));
                Ok(Assignment::Stale)
            }
            TopicAuthorizationFailed => Err(error().hint("grant the user Read on the topic")),
            BadMessage | BadCompression | InvalidMessage | NotImplemented | MessageSizeTooLarge => {
                Err(error().hint("a batch is damaged or too large; check the broker's log"))
            }
            Fatal => Err(Error::transient(error().message())),
            // The client retries everything else by itself.
            _ => {
                self.last_complaint = Some(reason.into());
                Ok(Assignment::Sound)
            }
        }
    }

    fn chunk_for(&mut self, topic: &Arc<Topic>, value: &[u8]) -> &mut ChunkBuilder<'a> {
        let fits = |(chunk, _): &(ChunkBuilder, Instant)| Arc::ptr_eq(&chunk.topic, topic) && chunk.has_room_for(value);
        if !self.chunk.as_ref().is_some_and(fits) {
            self.send_chunk();
        }
        &mut self.chunk.get_or_insert_with(|| (ChunkBuilder::new(Arc::clone(topic), self.request), Instant::now())).0
    }

    fn send_chunk(&mut self) -> bool {
        let chunk = self.chunk.take();
        chunk.map(|(chunk, _)| self.outlet.send_blocking(Event::Records(chunk.finish()))).is_some()
    }

    /// Sends the messages gathered so far, and then the positions that moved without one.
    fn flush(&mut self) -> Result<()> {
        let sent = self.send_chunk();
        let mut advance = Advance::new();
        for (partition, cursor) in &mut self.cursors {
            if cursor.reported.replace(cursor.next) != Some(cursor.next) {
                advance.extend(cursor.topic.advance([(partition.number, cursor.next)])?);
            }
        }
        if sent || !advance.is_empty() {
            self.outlet.send_blocking(Event::Progress(advance));
            self.report_lag();
        }
        Ok(())
    }

    fn report_lag(&self) {
        let own = self.cursors.iter().filter(|(partition, _)| !self.others.contains(partition));
        let behind = own.map(|(_, cursor)| (cursor.end - cursor.next).max(0) as u64).sum();
        self.outlet.send_blocking(Event::Lag(Lag::Records(behind)));
    }
}
