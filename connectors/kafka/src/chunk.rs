//! A run of messages from one topic.

use std::sync::Arc;

use arrow::{
    array::{
        ArrayRef, BinaryArray, BinaryBuilder, Int32Array, Int64Array, MapBuilder, StringArray, StringBuilder,
        TimestampMicrosecondArray,
    },
    datatypes::DataType,
};
use freshet_api::{
    Result,
    progress::Advance,
    shape::Shape,
    source::{CHUNK_BYTES, CHUNK_RECORDS, Chunk, Decoded, ReadRequest, TableName},
    types,
};
use freshet_formats::{Decoder, Labels, Records, Spans};

use crate::{
    native::Message,
    position::{Offset, Partition, RecordId, TopicId},
};

pub fn metadata_keys() -> Vec<(&'static str, DataType)> {
    vec![
        ("topic", DataType::Utf8),
        ("partition", DataType::Int32),
        ("offset", DataType::Int64),
        ("timestamp", types::timestamp_ltz()),
        ("timestamp-type", DataType::Utf8),
        ("leader-epoch", DataType::Int32),
        ("headers", types::map_of(DataType::Utf8, DataType::Binary)),
        ("key", DataType::Binary),
    ]
}

/// What all of a topic's chunks share.
pub struct Topic {
    pub name: TableName,
    pub id: Option<TopicId>,
    pub cluster_id: String,
    pub decoder: Arc<Decoder>,
}

impl Topic {
    fn partition(&self, number: i32) -> Partition {
        Partition { topic: self.name.table.clone(), number }
    }

    /// The positions for partition numbers, each with its next offset and its last record.
    pub fn advance(&self, offsets: impl IntoIterator<Item = (i32, i64, Option<RecordId>)>) -> Result<Advance> {
        let entry = |(number, next, last)| {
            let position = Offset { next, topic_id: self.id, last }.position(&self.name.table)?;
            Ok((self.partition(number).split(&self.cluster_id), Some(position)))
        };
        offsets.into_iter().map(entry).collect()
    }
}

/// The parts of a message that are kept only if a metadata column asks for them.
#[derive(Default)]
struct Details {
    timestamp: (Option<i64>, &'static str),
    key: Option<Vec<u8>>,
    headers: Vec<(String, Option<Vec<u8>>)>,
}

pub struct ChunkBuilder<'a> {
    pub topic: Arc<Topic>,
    request: &'a ReadRequest,
    wants_details: bool,
    bytes: Vec<u8>,
    spans: Spans,
    labels: Labels,
    places: Vec<(i32, RecordId)>,
    details: Vec<Details>,
}

impl<'a> ChunkBuilder<'a> {
    pub fn new(topic: Arc<Topic>, request: &'a ReadRequest) -> Self {
        let wants_details =
            request.metadata_keys.iter().any(|key| ["timestamp", "timestamp-type", "headers", "key"].contains(&&**key));
        let (bytes, spans) = (Vec::with_capacity(CHUNK_BYTES), Spans::new(request.max_record_size));
        Self {
            topic,
            request,
            wants_details,
            bytes,
            spans,
            labels: Labels::default(),
            places: Vec::new(),
            details: Vec::new(),
        }
    }

    pub fn has_room_for(&self, value: &[u8]) -> bool {
        self.places.len() < CHUNK_RECORDS && self.bytes.len() + self.labels.byte_size() + value.len() <= CHUNK_BYTES
    }

    pub fn push(&mut self, message: &Message, value: &[u8]) {
        self.spans.push(self.bytes.len(), value.len());
        self.bytes.extend_from_slice(&value[..self.spans.kept(value.len())]);
        self.places.push((message.partition(), message.id()));
        if self.topic.decoder.reads_labels() {
            self.labels.push(message.key(), message.partition(), message.value().is_none());
        }
        if self.wants_details {
            let wants = |key: &str| self.request.metadata_keys.iter().any(|wanted| wanted == key);
            let headers = if wants("headers") { message.headers() } else { Vec::new() };
            self.details.push(Details {
                timestamp: message.timestamp(),
                key: message.key().filter(|_| wants("key")).map(Vec::from),
                headers: headers.into_iter().map(|(name, value)| (name.into(), value.map(Vec::from))).collect(),
            });
        }
    }

    pub fn finish(self) -> Arc<dyn Chunk> {
        let records = self.spans.over(self.bytes.into()).with_labels(self.labels);
        Arc::new(Messages { topic: self.topic, records, places: self.places, details: self.details })
    }
}

struct Messages {
    topic: Arc<Topic>,
    records: Records,
    /// Each record with its partition.
    places: Vec<(i32, RecordId)>,
    details: Vec<Details>,
}

impl Chunk for Messages {
    fn origin(&self) -> &TableName {
        &self.topic.name
    }

    fn record_count(&self) -> u32 {
        self.records.count()
    }

    fn byte_size(&self) -> usize {
        self.records.buffer().len()
    }

    fn decode(&self, shape: &Arc<Shape>, records: &[u32]) -> Result<Decoded> {
        self.topic.decoder.decode(shape, &self.records, records)
    }

    fn metadata(&self, key: &str, records: &[u32]) -> Result<ArrayRef> {
        let places = records.iter().map(|record| self.places[*record as usize]);
        let details = records.iter().filter_map(|record| self.details.get(*record as usize));
        Ok(match key {
            "topic" => Arc::new(StringArray::new_repeated(&self.topic.name.table, records.len())),
            "partition" => Arc::new(Int32Array::from_iter_values(places.map(|(partition, _)| partition))),
            "offset" => Arc::new(Int64Array::from_iter_values(places.map(|(_, id)| id.offset))),
            "timestamp" => {
                let micros = details.map(|details| details.timestamp.0.and_then(|millis| millis.checked_mul(1000)));
                Arc::new(micros.collect::<TimestampMicrosecondArray>().with_data_type(types::timestamp_ltz()))
            }
            "timestamp-type" => Arc::new(details.map(|details| Some(details.timestamp.1)).collect::<StringArray>()),
            "leader-epoch" => Arc::new(places.map(|(_, id)| id.epoch).collect::<Int32Array>()),
            "key" => Arc::new(details.map(|details| details.key.as_ref()).collect::<BinaryArray>()),
            "headers" => headers(details)?,
            _ => self.topic.decoder.metadata(key, &self.records, records)?,
        })
    }

    fn position(&self, record: u32) -> String {
        let (number, RecordId { offset, .. }) = self.places[record as usize];
        format!("{}, offset {offset}", self.topic.partition(number))
    }

    fn payload(&self, record: u32) -> String {
        self.records.payload(record)
    }

    fn advance(&self, taken: u32) -> Result<Advance> {
        let runs = self.places[..taken as usize].chunk_by(|a, b| a.0 == b.0);
        self.topic.advance(runs.filter_map(<[_]>::last).map(|(number, id)| (*number, id.offset + 1, Some(*id))))
    }
}

/// Of headers that share a name, the last one counts, as it does in Kafka's own clients.
fn headers<'a>(messages: impl Iterator<Item = &'a Details>) -> Result<ArrayRef> {
    let mut maps = MapBuilder::new(None, StringBuilder::new(), BinaryBuilder::new());
    for Details { headers, .. } in messages {
        for (index, (name, value)) in headers.iter().enumerate() {
            if !headers[index + 1..].iter().any(|(later, _)| later == name) {
                maps.keys().append_value(name);
                maps.values().append_option(value.as_ref());
            }
        }
        maps.append(true)?;
    }
    Ok(Arc::new(maps.finish()))
}
