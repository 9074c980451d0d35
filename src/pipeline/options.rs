//! The options of pipelines, which no connector owns.

use std::time::Duration;

use freshet_api::{
    Error, OptionSpec, Options, Result,
    options::units,
    shape::{Limits, MAX_COLUMNS, MAX_DEPTH, MAX_RECORD_SIZE},
    source::Connector,
};
use freshet_formats::Format;
use freshet_storage::COMPRESSION;
use freshet_table::Kind;

pub const CONNECTOR: OptionSpec = OptionSpec::with_default(
    "connector",
    "delta",
    "The sink: `delta`, `hudi`, `iceberg`, `kafka`, `upsert-kafka` or `blackhole`. In an `iceberg` or `dlf` catalog the default is `iceberg`. Without `AS`, `filesystem`, `kafka`, `upsert-kafka`, `mysql-cdc` and `postgres-cdc` declare a source.",
);
pub const NAME: OptionSpec = OptionSpec::new(
    "pipeline.name",
    "By default a pipeline is named after its table. Each name has its own positions.",
);
pub const CHECKPOINT_INTERVAL: OptionSpec =
    OptionSpec::with_default("checkpoint.interval", "5s", "The longest that a record waits for its commit.");
pub const ERRORS_MODE: OptionSpec = OptionSpec::new(
    "errors.mode",
    "`reject` sets each bad record aside in `<table>__rejected`, and `fail` stops at it. By default a change stream stops, as does a table with a key unless its query keeps state. Others reject.",
);
pub const ASSIGNMENT: OptionSpec = OptionSpec::with_default(
    "scan.assignment",
    "manual",
    "With `group`, the daemons that append a Kafka source to one table share its partitions through a consumer group. With `manual`, one reads them all and the others stand by.",
);
const ORIGIN_COLUMNS: OptionSpec = OptionSpec::with_default(
    "merge.origin-columns",
    "true",
    "Whether a pattern's rows start with `_db_name` and `_table_name`.",
);
const WIDEN_TO_STRING: OptionSpec = OptionSpec::with_default(
    "schema.widen-to-string",
    "true",
    "Whether a column becomes `STRING` when nothing else holds its values. Otherwise the value is a bad record.",
);
pub const BEHAVIOR: OptionSpec = OptionSpec::with_default(
    "schema.change.behavior",
    "lenient",
    "What the table does when its source changes: `lenient`, `evolve`, `try_evolve`, `ignore` or `exception`.",
);
pub const SAMPLE_SIZE: OptionSpec = OptionSpec::with_default(
    "schema.sample-size",
    "256 MiB",
    "How much of a source is read to find the columns for a query.",
);

/// How records are read. These may also stand on a catalog, a declared source or a hint.
pub const READING: &[&OptionSpec] = &[
    &ERRORS_MODE,
    &ASSIGNMENT,
    &ORIGIN_COLUMNS,
    &BEHAVIOR,
    &WIDEN_TO_STRING,
    &SAMPLE_SIZE,
    &MAX_RECORD_SIZE,
    &MAX_DEPTH,
    &MAX_COLUMNS,
];

pub const WRITING: &[&OptionSpec] = &[&CONNECTOR, &NAME, &CHECKPOINT_INTERVAL, &COMPRESSION];

/// What a table on a Kafka topic takes for being written, beside its options as a source.
pub fn topic_options() -> Vec<&'static OptionSpec> {
    [vec![&CONNECTOR, &NAME, &CHECKPOINT_INTERVAL], freshet_kafka::sink_options()].concat()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorMode {
    Reject,
    Fail,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Behavior {
    Lenient,
    Evolve,
    TryEvolve,
    Ignore,
    Exception,
}

const BEHAVIORS: [(&str, Behavior); 5] = [
    ("lenient", Behavior::Lenient),
    ("evolve", Behavior::Evolve),
    ("try_evolve", Behavior::TryEvolve),
    ("ignore", Behavior::Ignore),
    ("exception", Behavior::Exception),
];

#[derive(Clone, Debug)]
pub struct ReadOptions {
    pub error_mode: Option<ErrorMode>,
    /// What the format's own options say about bad records, and about the tables of a stream.
    pub ignores_errors: bool,
    pub picks_tables: bool,
    /// Whether live processes share the source out among themselves.
    pub is_shared: bool,
    pub behavior: Behavior,
    pub origin_columns: bool,
    pub widen_to_string: bool,
    pub sample_size: usize,
    pub limits: Limits,
}

impl ReadOptions {
    pub fn new(options: &Options) -> Result<Self> {
        let modes = [("reject", ErrorMode::Reject), ("fail", ErrorMode::Fail)];
        Ok(Self {
            error_mode: options.optional(&ERRORS_MODE, |text| units::choice(text, &modes))?,
            ignores_errors: Format::ignores_errors(options),
            picks_tables: Format::picks_tables(options),
            is_shared: options
                .required(&ASSIGNMENT, |text| units::choice(text, &[("manual", false), ("group", true)]))?,
            behavior: options.required(&BEHAVIOR, |text| units::choice(text, &BEHAVIORS))?,
            origin_columns: options.required(&ORIGIN_COLUMNS, units::flag)?,
            widen_to_string: options.required(&WIDEN_TO_STRING, units::flag)?,
            sample_size: options.required(&SAMPLE_SIZE, units::size)?,
            limits: Limits::from_options(options)?,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SinkKind {
    Table(Kind),
    Kafka,
    Blackhole,
}

impl SinkKind {
    pub fn of(options: &Options) -> Result<Self> {
        let sinks = [
            ("delta", Self::Table(Kind::Delta)),
            ("hudi", Self::Table(Kind::Hudi)),
            ("iceberg", Self::Table(Kind::Iceberg)),
            ("kafka", Self::Kafka),
            ("upsert-kafka", Self::Kafka),
            ("blackhole", Self::Blackhole),
        ];
        options.required(&CONNECTOR, |text| units::choice(text, &sinks))
    }
}

#[derive(Clone, Debug)]
pub struct WriteOptions {
    pub sink: SinkKind,
    pub name: Option<String>,
    pub checkpoint_interval: Duration,
    pub compression: freshet_storage::Compression,
}

impl WriteOptions {
    /// Checks all the options of a table that is written to.
    pub fn new(options: &Options) -> Result<Self> {
        let sink = SinkKind::of(options)?;
        let is_hudi = sink == SinkKind::Table(Kind::Hudi);
        if let Some(entry) = freshet_hudi::OPTIONS.iter().find_map(|spec| options.entry(spec.key)).filter(|_| !is_hudi)
        {
            return Err(Error::new(format!("'{}' is an option of Hudi tables", entry.key))
                .hint("add 'connector' = 'hudi', or leave it out")
                .at(entry.span));
        }
        match sink {
            SinkKind::Kafka => options.check_known(&[&topic_options(), &freshet_kafka::KAFKA.table_options(), READING]),
            _ => options.check_known(&[
                WRITING,
                freshet_table::OPTIONS,
                if is_hudi { freshet_hudi::OPTIONS } else { &[] },
                READING,
            ]),
        }?;
        is_hudi.then(|| freshet_hudi::Settings::new(options)).transpose()?;
        freshet_table::Policy::new(options)?;
        ReadOptions::new(options)?;
        let name = |text: &str| Some(text.trim().to_owned()).filter(|name| !name.is_empty()).ok_or("a name".into());
        Ok(Self {
            sink,
            name: options.optional(&NAME, name)?,
            checkpoint_interval: options.required(&CHECKPOINT_INTERVAL, units::duration)?,
            compression: freshet_storage::compression(options)?,
        })
    }
}
