//! Sets up topics and records.

use std::{
    sync::atomic::{AtomicUsize, Ordering},
    time::Duration,
};

use futures::executor::block_on;
use rdkafka::{
    ClientConfig, Offset, TopicPartitionList,
    admin::{AdminClient, AdminOptions, NewPartitions, NewTopic, TopicReplication},
    client::DefaultClientContext,
    producer::{BaseProducer, BaseRecord, Producer},
};

use crate::support::eventually;

pub const PATIENCE: Duration = Duration::from_secs(60);

pub fn variable(suffix: &str) -> String {
    std::env::var(format!("FRESHET_TEST_KAFKA{suffix}")).expect("run this through scripts/test")
}

pub fn config() -> ClientConfig {
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", variable(""));
    config
}

pub fn catalog() -> String {
    format!(
        "CREATE CATALOG IF NOT EXISTS k WITH (type = kafka, 'properties.bootstrap.servers' = '{}', format = json);",
        variable("")
    )
}

fn admin() -> AdminClient<DefaultClientContext> {
    config().create().unwrap()
}

pub struct Topic {
    pub name: String,
    pub producer: BaseProducer,
}

impl Topic {
    /// A topic with a name that no other test has.
    pub fn new(partitions: i32) -> Self {
        static CREATED: AtomicUsize = AtomicUsize::new(0);
        Self::named(&format!("t{}_{}_", std::process::id(), CREATED.fetch_add(1, Ordering::Relaxed)), partitions, &[])
    }

    pub fn named(name: &str, partitions: i32, settings: &[(&str, &str)]) -> Self {
        Self::on(&config(), name, partitions, settings)
    }

    pub fn on(broker: &ClientConfig, name: &str, partitions: i32, settings: &[(&str, &str)]) -> Self {
        let admin: AdminClient<_> = broker.create().unwrap();
        let topic =
            settings.iter().fold(NewTopic::new(name, partitions, TopicReplication::Fixed(1)), |topic, (key, value)| {
                topic.set(key, value)
            });
        eventually(|| block_on(admin.create_topics([&topic], &AdminOptions::new())).unwrap()[0].is_ok());
        Self { name: name.into(), producer: broker.create().unwrap() }.with_leaders(partitions)
    }

    pub fn with_leaders(self, partitions: i32) -> Self {
        let client = self.producer.client();
        eventually(|| {
            (0..partitions).all(|number| client.fetch_watermarks(&self.name, number, Duration::from_secs(2)).is_ok())
        });
        self
    }

    pub fn produced_with(&self, key: &str, value: &str) -> Self {
        Self { name: self.name.clone(), producer: config().set(key, value).create().unwrap() }
    }

    /// Follows this topic into `t`, with `hint` as the source's options.
    pub fn sync(&self, hint: &str) -> String {
        let table = "CREATE TABLE IF NOT EXISTS t WITH ('checkpoint.interval' = '50ms')";
        format!("{} {table} AS TABLE k.default.`{}` /*+ OPTIONS({hint}) */;", catalog(), self.name)
    }

    pub fn send_record(&self, record: BaseRecord<str, [u8]>) {
        self.producer.send(record).map_err(|(error, _)| error).unwrap();
        self.producer.flush(PATIENCE).unwrap();
    }

    pub fn send(&self, partition: i32, records: impl IntoIterator<Item = impl AsRef<[u8]>>) {
        for record in records {
            self.producer
                .send(BaseRecord::<(), _>::to(&self.name).partition(partition).payload(record.as_ref()))
                .unwrap();
        }
        self.producer.flush(PATIENCE).unwrap();
    }

    pub fn send_ids(&self, partition: i32, ids: std::ops::Range<usize>) {
        self.send(partition, crate::support::numbered(ids).lines());
    }

    pub fn grow(self, partitions: i32) -> Self {
        let request = NewPartitions::new(&self.name, partitions as usize);
        block_on(admin().create_partitions([&request], &AdminOptions::new())).unwrap().remove(0).unwrap();
        Self { producer: config().create().unwrap(), ..self }.with_leaders(partitions)
    }

    pub fn expire_before(&self, offset: i64) {
        let mut offsets = TopicPartitionList::new();
        offsets.add_partition_offset(&self.name, 0, Offset::Offset(offset)).unwrap();
        block_on(admin().delete_records(&offsets, &AdminOptions::new().operation_timeout(Some(PATIENCE)))).unwrap();
    }

    pub fn delete(&self) {
        block_on(admin().delete_topics(&[&self.name], &AdminOptions::new())).unwrap().remove(0).unwrap();
    }

    pub fn recreate(self, settings: &[(&str, &str)]) -> Self {
        self.delete();
        Self::named(&self.name, 1, settings)
    }
}
