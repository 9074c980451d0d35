//! A Kafka sink's options, under Flink's names.

use std::time::Duration;

use arrow::datatypes::{DataType, Fields};
use freshet_api::{
    Error, OptionSpec, Options, Result,
    error::some_of,
    options::{self, units},
    source::Connector,
    types,
};
use freshet_formats::{Encoder, FORMAT, FormatKind};

use crate::{
    formats::{KEY_PREFIX, VALUE_FIELDS, under},
    properties::Properties,
};

const CONNECTOR: OptionSpec = OptionSpec::new("connector", "`kafka` or `upsert-kafka`.");
const TOPIC: OptionSpec = OptionSpec::new("topic", "The topic to write, which is created if it is missing.");
const KEY_FIELDS: OptionSpec = OptionSpec::new(
    "key.fields",
    "For `kafka`: the columns of a message's key, separated by `;`. With `debezium-json`, by default the primary key.",
);
const KEY_FORMAT: OptionSpec = OptionSpec::new("key.format", "`json`, or `raw` for one `STRING` or `BYTES` column.");
const GUARANTEE: OptionSpec =
    OptionSpec::with_default("sink.delivery-guarantee", "exactly-once", "Only `exactly-once`.");
const PARTITIONER: OptionSpec = OptionSpec::with_default(
    "sink.partitioner",
    "default",
    "`default` places keys as the Java client does, and `fixed` writes everything to the first partition.",
);
pub const ID_PREFIX: OptionSpec = OptionSpec::with_default(
    "sink.transactional-id-prefix",
    "freshet",
    "What the pipeline's transactional ids start with. It cannot change later.",
);
pub const PROGRESS_TOPIC: OptionSpec = OptionSpec::with_default(
    "sink.progress-topic",
    "_freshet_progress",
    "The compacted topic that keeps the pipeline's positions. Pipelines can share one.",
);
pub const TRANSACTION_TIMEOUT: OptionSpec = OptionSpec::with_default(
    "properties.transaction.timeout.ms",
    "600000",
    "How long a transaction may stay open. It has to be at least twice `checkpoint.interval`.",
);

/// Producer settings that the guarantees depend on, with the values that agree with them.
const DEMANDED: [(&str, &[&str]); 6] = [
    ("properties.acks", &["all", "-1"]),
    ("properties.request.required.acks", &["all", "-1"]),
    ("properties.enable.idempotence", &["true"]),
    ("properties.partitioner", &["murmur2_random"]),
    ("properties.topic.partitioner", &["murmur2_random"]),
    ("properties.transactional.id", &[]),
];

/// The sink's own options, and then those of a source, since one table may be both written and read.
pub fn sink_options() -> Vec<&'static OptionSpec> {
    let own =
        [&TOPIC, &KEY_FIELDS, &KEY_FORMAT, &GUARANTEE, &PARTITIONER, &ID_PREFIX, &PROGRESS_TOPIC, &TRANSACTION_TIMEOUT];
    let shared = crate::KAFKA.catalog_options().into_iter().filter(|spec| own.iter().all(|own| own.key != spec.key));
    own.into_iter().chain(shared).collect()
}

/// The changes that a topic's messages can express.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Takes {
    Appends,
    /// The new row of a key, or its removal.
    Upserts,
    /// Whole rows that come and go.
    Retractions,
}

#[derive(Clone)]
pub struct SinkSettings {
    takes: Takes,
    topic: String,
    transaction_timeout: Duration,
    key_fields: Vec<String>,
    /// Whether an option speaks of the messages' keys.
    expects_key: bool,
    pub(super) properties: Properties,
    pub(super) progress_topic: String,
    pub(super) id_prefix: String,
    pub(super) values: Encoder,
    /// `None` for raw keys.
    pub(super) keys: Option<Encoder>,
    pub(super) key_prefix: String,
    pub(super) values_have_key: bool,
    pub(super) has_fixed_partition: bool,
}

impl SinkSettings {
    pub fn new(options: &Options) -> Result<Self> {
        let is_upsert =
            options.required(&CONNECTOR, |text| units::choice(text, &[("kafka", false), ("upsert-kafka", true)]))?;
        let (topic, progress_topic) =
            (options.required(&TOPIC, topic_name)?, options.required(&PROGRESS_TOPIC, topic_name)?);
        if topic == progress_topic {
            return Err(Error::new(format!("the topic `{topic}` is the one that keeps the pipeline's progress"))
                .hint(format!("change 'topic' or '{}'", PROGRESS_TOPIC.key))
                .at(options.span_of(&TOPIC)));
        }
        options.required(&GUARANTEE, |text| units::choice(text, &[("exactly-once", ())]))?;
        check_producer(options)?;

        let for_values = options.overridden_by(&under(options, "value.", &VALUE_FIELDS)?);
        let kind = FormatKind::from_options(&for_values)?.ok_or_else(|| options::missing(&FORMAT))?;
        let values = Encoder::new(kind, &for_values)?;
        let takes = match (is_upsert, kind.is_envelope()) {
            (false, false) => Takes::Appends,
            (false, true) => Takes::Retractions,
            (true, false) => Takes::Upserts,
            (true, true) => {
                return Err(Error::new(format!("'upsert-kafka' cannot write the format '{}'", kind.name()))
                    .hint("use 'json', or the connector 'kafka'")
                    .at(for_values.span_of(&FORMAT)));
            }
        };

        let key_fields = options.optional(&KEY_FIELDS, |text| key_fields(text, is_upsert))?.unwrap_or_default();
        let is_raw = options.optional(&KEY_FORMAT, |text| units::choice(text, &[("json", false), ("raw", true)]))?;
        let others = options.iter().filter(|entry| entry.key != KEY_FIELDS.key).cloned().collect();
        let for_keys = under(&others, "key.", &KEY_PREFIX)?;
        FormatKind::from_options(&for_keys)?;
        let keys = Encoder::new(FormatKind::Json, &for_values.overridden_by(&for_keys))?;
        let values_have_key =
            options.required(&VALUE_FIELDS, |text| units::choice(text, &[("ALL", true), ("EXCEPT_KEY", false)]))?;
        Ok(Self {
            takes,
            topic,
            transaction_timeout: options.required(&TRANSACTION_TIMEOUT, |text| {
                let millis = text.trim().parse().ok().filter(|millis| *millis >= 1000);
                millis.map(Duration::from_millis).ok_or("at least 1000 milliseconds".into())
            })?,
            key_fields,
            expects_key: !values_have_key || options.iter().any(|entry| entry.key.starts_with("key.")),
            properties: Properties::new(options)?,
            progress_topic,
            id_prefix: options.text(&ID_PREFIX)?.unwrap_or_default(),
            values,
            keys: (is_raw != Some(true)).then_some(keys),
            key_prefix: options.text(&KEY_PREFIX)?.unwrap_or_default(),
            values_have_key,
            has_fixed_partition: options
                .required(&PARTITIONER, |text| units::choice(text, &[("default", false), ("fixed", true)]))?,
        })
    }

    pub fn takes(&self) -> Takes {
        self.takes
    }

    pub fn topic(&self) -> &str {
        &self.topic
    }

    /// Rows that wait longer for their commit are aborted by the broker.
    pub fn transaction_timeout(&self) -> Duration {
        self.transaction_timeout
    }

    /// Refuses a table that cannot be written. Without `columns`, which may not be known yet, it looks at the `key`.
    pub fn check(&self, columns: &Fields, key: &[String]) -> Result<()> {
        let names = self.message_key(key);
        if names.is_empty() && self.takes == Takes::Upserts {
            return Err(Error::new("the connector 'upsert-kafka' needs a key")
                .hint("declare PRIMARY KEY (..) NOT ENFORCED, or use 'kafka' with the format 'debezium-json'"));
        }
        if names.is_empty() && self.expects_key {
            return Err(Error::new("the options describe a key, and the messages have none")
                .hint("name its columns in 'key.fields'"));
        }
        if let Some(name) = names.iter().find(|name| !name.starts_with(&self.key_prefix)) {
            return Err(Error::new(format!("the key column `{name}` does not start with '{}'", self.key_prefix))
                .hint(format!("rename it, or change '{}'", KEY_PREFIX.key)));
        }
        let columns = types::relaxed(columns);
        for name in names.iter().filter(|_| !columns.is_empty()) {
            let Some((_, column)) = types::find(&columns, name) else {
                return Err(Error::new(format!("the key of the messages has `{name}`, which is not a column"))
                    .hint(format!("the columns are {}", some_of(columns.iter().map(|column| column.name())))));
            };
            let is_bytes = names.len() == 1 && matches!(column.data_type(), DataType::Utf8 | DataType::Binary);
            if self.keys.is_none() && !is_bytes {
                return Err(Error::new("a 'raw' key has to be one STRING or BYTES column")
                    .hint("set 'key.format' = 'json', or cast the column"));
            }
        }
        self.values.check(&columns)
    }

    /// The columns of a message's key, for a table with the primary `key`.
    pub(super) fn message_key<'a>(&'a self, key: &'a [String]) -> &'a [String] {
        if self.key_fields.is_empty() && self.takes != Takes::Appends { key } else { &self.key_fields }
    }
}

fn topic_name(text: &str) -> Result<String, String> {
    let name = text.trim();
    let is_legal = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
    match is_legal && name.len() < 250 && !["", ".", ".."].contains(&name) {
        true => Ok(name.into()),
        false => Err("one topic, whose name has up to 249 letters, digits, `.`, `_` and `-`".into()),
    }
}

fn key_fields(text: &str, is_upsert: bool) -> Result<Vec<String>, String> {
    let names = || text.split(';').map(str::trim);
    if is_upsert {
        Err("none: 'upsert-kafka' takes its key from PRIMARY KEY".into())
    } else if names().any(str::is_empty) || types::repeated_name(names()).is_some() {
        Err("different columns, separated by `;`".into())
    } else {
        Ok(names().map(String::from).collect())
    }
}

fn check_producer(options: &Options) -> Result<()> {
    for (entry, allowed) in DEMANDED.iter().filter_map(|(key, allowed)| Some((options.entry(key)?, allowed))) {
        if !allowed.contains(&entry.resolved()?.trim().to_lowercase().as_str()) {
            return Err(Error::new(format!("option '{}' cannot be '{}' in a sink", entry.key, entry.shown()))
                .hint("leave it out: Freshet sets it, to write each row once and in its place")
                .at(entry.span));
        }
    }
    Ok(())
}
