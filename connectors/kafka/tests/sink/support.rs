//! Sinks, and the topics that they write.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use arrow::{
    array::{Int64Array, RecordBatch, StringArray},
    datatypes::{DataType, Fields},
};
use freshet_api::{
    Result,
    change::{ChangeRows, Matching},
    options::Entry,
    progress::{Advance, Position},
    sink::{Checkpoint, Merging, Outcome, Restored, Sink},
    types::{self, Zone},
};
use freshet_kafka::{KafkaSink, SinkSettings};
use rdkafka::{
    ClientConfig, Message, Offset, TopicPartitionList,
    admin::{AdminClient, AdminOptions, NewTopic, TopicReplication},
    client::DefaultClientContext,
    consumer::{BaseConsumer, Consumer},
    error::KafkaError,
    producer::{BaseProducer, BaseRecord, Producer},
};

pub const PATIENCE: Duration = Duration::from_secs(60);

pub type Pairs<'a> = &'a [(&'a str, &'a str)];

pub fn settings(pairs: Pairs) -> Result<SinkSettings> {
    let usual =
        [("connector", "kafka"), ("topic", "t"), ("format", "json"), ("properties.bootstrap.servers", "unused")];
    SinkSettings::new(&usual.iter().chain(pairs).map(|(key, value)| Entry::new(key, *value, ".".as_ref())).collect())
}

pub fn columns() -> Fields {
    vec![types::nullable("id", DataType::Int64), types::nullable("v", DataType::Utf8)].into()
}

pub fn rows(rows: &[(i64, &str)]) -> RecordBatch {
    let ids = Int64Array::from_iter_values(rows.iter().map(|row| row.0));
    let values = StringArray::from_iter_values(rows.iter().map(|row| row.1));
    types::batch(&columns(), vec![Arc::new(ids), Arc::new(values)], rows.len()).unwrap()
}

pub fn json(id: i64, value: &str) -> String {
    format!(r#"{{"id":{id},"v":"{value}"}}"#)
}

pub fn at(split: &str, label: impl ToString) -> Advance {
    [(split.into(), Some(Position::new("t".into(), label.to_string(), 1, &()).unwrap()))].into()
}

pub fn checkpoint(advance: Advance) -> Checkpoint {
    Checkpoint { columns: columns(), edits: Default::default(), files: Vec::new(), advance, note: "note".into() }
}

pub async fn start(sink: &mut KafkaSink) -> Result<Restored> {
    sink.claim().await?;
    sink.restore().await
}

pub async fn write(sink: &KafkaSink, id: i64) -> Result<()> {
    sink.writer(0).write(rows(&[(id, "x")])).await
}

/// Commits the row `id`, with that as the position of the split `s`.
pub async fn publish(sink: &mut KafkaSink, id: i64) -> Result<Outcome> {
    write(sink, id).await?;
    sink.commit(checkpoint(at("s", id))).await
}

/// Each change is whether it inserts, and its row.
pub async fn apply(sink: &mut KafkaSink, matching: Matching, changes: &[(bool, i64, &str)]) -> Result<bool> {
    let side = |inserts| rows(&changes.iter().filter(|c| c.0 == inserts).map(|c| (c.1, c.2)).collect::<Vec<_>>());
    let removed = if matching.is_keyed() { side(false).project(&[0]).unwrap() } else { side(false) };
    let inserts = changes.iter().map(|change| change.0).collect();
    let changes = ChangeRows { inserted: side(true), removed, inserts, unchanged: Vec::new() };
    sink.apply(changes, &columns(), &Merging { matching, memory: 0, writer_memory: 0, parallelism: 1 }).await
}

#[track_caller]
pub fn assert_stops<T>(result: Result<T>, words: &str) {
    let error = result.err().expect("it should fail");
    assert!(!error.is_transient() && error.to_string().contains(words), "{error}");
}

#[derive(Debug, PartialEq)]
pub struct Record {
    pub partition: i32,
    pub key: Option<String>,
    pub value: Option<String>,
}

/// A topic and a progress topic that no other test has.
pub struct Topics {
    pub servers: String,
    pub target: String,
    pub progress: String,
}

impl Topics {
    pub fn new() -> Self {
        Self::on(std::env::var("FRESHET_TEST_KAFKA").expect("run this through scripts/test"))
    }

    pub fn on(servers: String) -> Self {
        let target = format!("sink_{}", uuid::Uuid::new_v4().simple());
        Self { servers, progress: format!("_{target}"), target }
    }

    pub fn sink(&self, pairs: Pairs, key: &[&str]) -> KafkaSink {
        let own = [
            ("properties.bootstrap.servers", &*self.servers),
            ("topic", &self.target),
            ("sink.progress-topic", &self.progress),
        ];
        let key = key.iter().map(|name| name.to_string()).collect();
        KafkaSink::new(settings(&[&own, pairs].concat()).unwrap(), columns(), key, "p", Zone::utc().unwrap())
    }

    pub async fn started(&self, pairs: Pairs<'_>, key: &[&str]) -> KafkaSink {
        let mut sink = self.sink(pairs, key);
        start(&mut sink).await.unwrap();
        sink
    }

    fn config(&self) -> ClientConfig {
        ClientConfig::new().set("bootstrap.servers", &self.servers).clone()
    }

    fn admin(&self) -> AdminClient<DefaultClientContext> {
        self.config().create().unwrap()
    }

    pub fn partitions(&self, topic: &str) -> usize {
        self.admin().inner().fetch_metadata(Some(topic), PATIENCE).unwrap().topics()[0].partitions().len()
    }

    pub async fn create(&self, name: &str, partitions: i32, settings: Pairs<'_>) {
        let topic = NewTopic { config: settings.into(), ..NewTopic::new(name, partitions, TopicReplication::Fixed(1)) };
        self.admin().create_topics([&topic], &AdminOptions::new()).await.unwrap().remove(0).unwrap();
        eventually(|| self.partitions(name) > 0);
    }

    pub async fn delete(&self, name: &str) {
        self.admin().delete_topics(&[name], &AdminOptions::new()).await.unwrap().remove(0).unwrap();
        eventually(|| self.partitions(name) == 0);
    }

    /// Writes to the progress topic, in a transaction that is left open.
    pub fn tamper(&self, key: &str, value: Option<&str>) -> BaseProducer {
        let producer: BaseProducer = self.config().set("transactional.id", &self.progress).create().unwrap();
        producer.init_transactions(PATIENCE).unwrap();
        producer.begin_transaction().unwrap();
        producer.send(BaseRecord { payload: value, ..BaseRecord::to(&self.progress).key(key) }).unwrap();
        producer.flush(PATIENCE).unwrap();
        producer
    }

    /// What a `read_committed` reader gets, once no transaction is open.
    pub fn read(&self, topic: &str) -> Vec<Record> {
        let client = |level| -> BaseConsumer {
            let mut config = self.config();
            config.set("group.id", topic).set("enable.partition.eof", "true").set("fetch.wait.max.ms", "10");
            config.set("isolation.level", level).create().unwrap()
        };
        let (reader, prober) = (client("read_committed"), client("read_uncommitted"));
        let mut partitions = TopicPartitionList::new();
        for number in 0..self.partitions(topic) as i32 {
            let end = |client: &BaseConsumer| client.fetch_watermarks(topic, number, PATIENCE).ok();
            eventually(|| end(&prober).is_some_and(|last| Some(last) == end(&reader)));
            partitions.add_partition_offset(topic, number, Offset::Beginning).unwrap();
        }
        reader.assign(&partitions).unwrap();
        let (mut records, mut ended) = (Vec::new(), std::collections::HashSet::new());
        let text = |bytes: Option<&[u8]>| bytes.map(|bytes| String::from_utf8_lossy(bytes).into_owned());
        while ended.len() < partitions.count() {
            match reader.poll(PATIENCE).unwrap() {
                Err(KafkaError::PartitionEOF(number)) => drop(ended.insert(number)),
                other => {
                    let message = other.unwrap();
                    let (key, value) = (text(message.key()), text(message.payload()));
                    records.push(Record { partition: message.partition(), key, value });
                }
            }
        }
        records
    }

    pub fn values(&self) -> Vec<String> {
        self.read(&self.target).into_iter().map(|record| record.value.unwrap()).collect()
    }
}

#[track_caller]
pub fn eventually(mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < PATIENCE, "it did not happen in time");
        std::thread::sleep(Duration::from_millis(50));
    }
}
