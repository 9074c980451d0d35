//! Kafka topics as a source and as a sink. Internal: nothing here is a stable API.

mod chunk;
mod cluster;
mod formats;
mod group;
mod link;
mod lookout;
mod native;
mod position;
mod properties;
mod reader;
mod settings;
mod sink;
mod startup;

use std::sync::Arc;

use arrow::datatypes::DataType;
use async_trait::async_trait;
use freshet_api::{
    Error, OptionSpec, Options, Result,
    error::some_of,
    group::Membership,
    progress::{Advance, Position},
    source::{Catalog, Connector, Outlet, ReadRequest, Rejected, Revived, Source, TableFilter, TableName},
};
use regex::Regex;
use tokio::task::spawn_blocking;

pub use self::sink::{KafkaSink, SinkSettings, Takes, sink_options};
use self::{cluster::Cluster, settings::Settings};

const DATABASE: &str = "default";

const TOPIC: OptionSpec = OptionSpec::new("topic", "A topic, or several separated by `;`.");
const TOPIC_PATTERN: OptionSpec =
    OptionSpec::new("topic-pattern", "A regular expression for whole topic names, in place of `topic`.");

/// Topics of records or of envelopes.
pub const KAFKA: Kafka = Kafka { is_upsert: false };
/// Topics in which a key's last value is its row.
pub const UPSERT_KAFKA: Kafka = Kafka { is_upsert: true };

pub struct Kafka {
    is_upsert: bool,
}

impl Connector for Kafka {
    fn name(&self) -> &'static str {
        if self.is_upsert { "upsert-kafka" } else { "kafka" }
    }

    fn catalog_options(&self) -> Vec<&'static OptionSpec> {
        [settings::OPTIONS, formats::OPTIONS, freshet_formats::OPTIONS].concat()
    }

    fn table_options(&self) -> Vec<&'static OptionSpec> {
        [vec![&TOPIC, &TOPIC_PATTERN], self.catalog_options()].concat()
    }

    fn open_catalog(&self, options: &Options) -> Result<Arc<dyn Catalog>> {
        Ok(Arc::new(KafkaCatalog(Arc::new(Cluster::new(Settings::new(options, self.is_upsert)?)))))
    }

    fn open_table(&self, options: &Options) -> Result<Arc<dyn Source>> {
        let pattern = options.optional(&TOPIC_PATTERN, |text| {
            Regex::new(&format!("^(?:{text})$")).map_err(|_| "a valid regular expression".into())
        })?;
        let list = options.text(&TOPIC)?.unwrap_or_default();
        let named: Vec<_> =
            list.split(';').map(str::trim).filter(|topic| !topic.is_empty()).map(String::from).collect();
        let filter: TableFilter = match (pattern, named.clone()) {
            (Some(pattern), named) if named.is_empty() => Arc::new(move |name| pattern.is_match(&name.table)),
            (None, named) if !named.is_empty() => Arc::new(move |name| named.contains(&name.table)),
            _ => {
                return Err(
                    Error::new("a Kafka source needs either 'topic' or 'topic-pattern'").hint("give one of them")
                );
            }
        };
        Ok(Arc::new(KafkaSource {
            cluster: Arc::new(Cluster::new(Settings::new(options, self.is_upsert)?)),
            filter,
            named,
        }))
    }
}

fn table_name(topic: &str) -> TableName {
    TableName { database: DATABASE.into(), table: topic.into() }
}

fn default_group(pipeline: &str) -> String {
    format!("freshet-{pipeline}")
}

struct KafkaCatalog(Arc<Cluster>);

#[async_trait]
impl Catalog for KafkaCatalog {
    async fn databases(&self) -> Result<Vec<String>> {
        Ok(vec![DATABASE.into()])
    }

    async fn tables(&self) -> Result<Vec<TableName>> {
        let cluster = Arc::clone(&self.0);
        Ok(spawn_blocking(move || cluster.topics()).await??.keys().map(|topic| table_name(topic)).collect())
    }

    fn source(self: Arc<Self>, filter: TableFilter) -> Arc<dyn Source> {
        Arc::new(KafkaSource { cluster: Arc::clone(&self.0), filter, named: Vec::new() })
    }
}

struct KafkaSource {
    cluster: Arc<Cluster>,
    filter: TableFilter,
    /// Topics that were asked for by name, and so must exist.
    named: Vec<String>,
}

#[async_trait]
impl Source for KafkaSource {
    fn metadata_keys(&self) -> Vec<(&'static str, DataType)> {
        chunk::metadata_keys().into_iter().chain(self.cluster.settings.formats.metadata_keys()).collect()
    }

    fn is_change_stream(&self) -> bool {
        self.cluster.settings.formats.is_change_stream()
    }

    fn revive(&self, request: &ReadRequest, record: &Rejected) -> Result<Revived> {
        self.cluster.settings.formats.revive(request, record)
    }

    async fn tables(&self) -> Result<Vec<TableName>> {
        let all = KafkaCatalog(Arc::clone(&self.cluster)).tables().await?;
        let existing = || format!("the topics are {}", some_of(all.iter().map(|name| &name.table)));
        if let Some(topic) = self.named.iter().find(|topic| !all.contains(&table_name(topic))) {
            return Err(Error::new(format!("the topic `{topic}` does not exist")).hint(existing()));
        }
        let matched: Vec<_> = all.iter().filter(|name| (self.filter)(name)).cloned().collect();
        if matched.is_empty() {
            return Err(Error::new("no topic matches the pattern, which must cover a whole name").hint(existing()));
        }
        Ok(matched)
    }

    fn has_groups(&self) -> bool {
        !self.cluster.settings.bounded
    }

    fn join(self: Arc<Self>, pipeline: &str, mark: &str) -> Result<Box<dyn Membership>> {
        // In a group with anyone who writes another table, each would get only some of the partitions.
        let stem = self.cluster.settings.properties.group.clone().unwrap_or_else(|| default_group(pipeline));
        let name = format!("{stem}-members-{mark}");
        Ok(Box::new(group::Member::join(Arc::clone(&self.cluster), Arc::clone(&self.filter), name)?))
    }

    async fn read(self: Arc<Self>, request: ReadRequest, outlet: Outlet) -> Result<()> {
        let mut rested = None;
        loop {
            let (source, request, sent) = (Arc::clone(&self), request.clone(), outlet.clone());
            let read = spawn_blocking(move || reader::read(&source.cluster, &source.filter, &request, &sent, rested));
            let Some((sleeper, place)) = read.await?? else { return Ok(()) };
            tokio::select! {
                () = lookout::rest(&self.cluster.link, sleeper) => rested = Some(place),
                () = outlet.closed() => return Ok(()),
            }
        }
    }

    fn has_reached(&self, _: &str, committed: &Position, wanted: &Position) -> Result<bool> {
        Ok(position::Offset::read(committed)?.next >= position::Offset::read(wanted)?.next)
    }

    async fn disowns(self: Arc<Self>, advance: &Advance) -> bool {
        let advance = advance.clone();
        let asked = spawn_blocking(move || self.cluster.has_recreated(&advance));
        // An outage must not hold up the commit of what was read before it.
        matches!(tokio::time::timeout(std::time::Duration::from_secs(2), asked).await, Ok(Ok(Ok(true))))
    }

    async fn acknowledge(self: Arc<Self>, pipeline: &str, committed: &Advance) -> Result<()> {
        let (group, committed) = (default_group(pipeline), committed.clone());
        spawn_blocking(move || self.cluster.commit_group_offsets(&group, &committed)).await?
    }
}
