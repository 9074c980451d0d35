//! The read loop. Partitions are assigned by hand, so no consumer group has a say in where reading starts.

mod assign;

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
    link::{self, Client},
    lookout::Sleeper,
    native::{Message, Queue},
    position::{Offset, Partition, RecordId},
    startup,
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
    last: Option<RecordId>,
    /// What the events sent so far say that `next` is.
    reported: Option<i64>,
    /// The partition's end when it was last asked for. A read with an end stops there.
    end: i64,
}

impl Cursor {
    fn offset(&self) -> Offset {
        Offset { next: self.next, topic_id: self.topic.id, last: self.last }
    }

    /// Goes on although the log has other records than were read, if that is accepted.
    fn diverge(&mut self, partition: &Partition, from: Option<i64>, accepts_loss: bool) -> Result<()> {
        startup::check_divergence(partition, from, self.next, accepts_loss)?;
        (self.last, self.reported) = (None, None);
        Ok(())
    }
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
            && let Some(cursor) = reader.cursors.get_mut(&partition)
        {
            cursor.diverge(&partition, Some(from), cluster.settings.accepts_data_loss)?;
        }
        // A new assignment checks every position, and so names whatever else was lost.
        let end = |(partition, cursor): (_, Cursor)| (partition, cursor.offset());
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

    fn accepts_loss(&self) -> bool {
        self.cluster.settings.accepts_data_loss || self.request.start == Start::Sample
    }

    fn longest_silence(&self) -> Duration {
        if self.follow { Duration::MAX } else { Duration::from_secs(2) }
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
                None if message.offset() < cursor.next => {
                    if cursor.last.is_some_and(|last| message.id().replaces(last))
                        && let Err(error) = cursor.diverge(&partition, None, self.accepts_loss())
                    {
                        outcome = Err(error);
                        break;
                    }
                }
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
                    (cursor.next, cursor.last) = (message.offset() + 1, Some(message.id()));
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
                advance.extend(cursor.topic.advance([(partition.number, cursor.next, cursor.last)])?);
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
