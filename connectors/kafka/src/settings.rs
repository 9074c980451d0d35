//! A Kafka source's options, under Flink's names.

use std::{collections::HashMap, time::Duration};

use freshet_api::{
    Error, OptionSpec, Options, Result,
    options::{self, units},
    source::{ON_DATA_LOSS, accepts_data_loss},
};

use crate::{
    formats::Formats,
    properties::{self, Properties},
};

const STARTUP_MODE: OptionSpec = OptionSpec::with_default(
    "scan.startup.mode",
    "earliest-offset",
    "Where a new pipeline starts: `earliest-offset`, `latest-offset`, `group-offsets`, `timestamp` or `specific-offsets`.",
);
const STARTUP_TIMESTAMP: OptionSpec =
    OptionSpec::new("scan.startup.timestamp-millis", "For the mode `timestamp`: milliseconds since 1970.");
const STARTUP_OFFSETS: OptionSpec = OptionSpec::new(
    "scan.startup.specific-offsets",
    "For the mode `specific-offsets`, as in `partition:0,offset:42;partition:1,offset:300`. Other partitions start at their beginning.",
);
const BOUNDED_MODE: OptionSpec = OptionSpec::with_default(
    "scan.bounded.mode",
    "unbounded",
    "`latest-offset` ends even a live pipeline at the offsets that were last when it started.",
);
const DISCOVERY_INTERVAL: OptionSpec = OptionSpec::with_default(
    "scan.topic-partition-discovery.interval",
    "2s",
    "How often a live pipeline looks for new topics and partitions.",
);

pub const OPTIONS: &[&OptionSpec] = &[
    &properties::SERVERS,
    &properties::GROUP,
    &properties::ANY,
    &STARTUP_MODE,
    &STARTUP_TIMESTAMP,
    &STARTUP_OFFSETS,
    &BOUNDED_MODE,
    &DISCOVERY_INTERVAL,
    &ON_DATA_LOSS,
];

#[derive(PartialEq)]
pub enum Startup {
    Earliest,
    Latest,
    Group,
    Timestamp(i64),
    Specific(HashMap<i32, i64>),
}

pub struct Settings {
    pub properties: Properties,
    pub formats: Formats,
    pub startup: Startup,
    pub bounded: bool,
    pub discovery_interval: Duration,
    pub accepts_data_loss: bool,
}

impl Settings {
    pub fn new(options: &Options, is_upsert: bool) -> Result<Self> {
        let properties = Properties::new(options)?;
        let startup = startup(options)?;
        if startup == Startup::Group && properties.group.is_none() {
            return Err(options::missing(&properties::GROUP).at(options.span_of(&STARTUP_MODE)));
        }
        let bounds = [("unbounded", false), ("latest-offset", true)];
        Ok(Self {
            properties,
            formats: Formats::new(options, is_upsert)?,
            startup,
            bounded: options.required(&BOUNDED_MODE, |text| units::choice(text, &bounds))?,
            discovery_interval: options.required(&DISCOVERY_INTERVAL, units::duration)?,
            accepts_data_loss: accepts_data_loss(options)?,
        })
    }
}

fn startup(options: &Options) -> Result<Startup> {
    let modes = ["earliest-offset", "latest-offset", "group-offsets", "timestamp", "specific-offsets"].map(|m| (m, m));
    let mode = options.required(&STARTUP_MODE, |text| units::choice(text, &modes))?;
    for (spec, its_mode) in [(&STARTUP_TIMESTAMP, "timestamp"), (&STARTUP_OFFSETS, "specific-offsets")] {
        if options.entry(spec.key).is_some() && mode != its_mode {
            return Err(Error::new(format!("option '{}' has no effect in the startup mode '{mode}'", spec.key))
                .hint(format!("set '{}' = '{its_mode}'", STARTUP_MODE.key))
                .at(options.span_of(spec)));
        }
    }
    Ok(match mode {
        "latest-offset" => Startup::Latest,
        "group-offsets" => Startup::Group,
        "timestamp" => Startup::Timestamp(options.required(&STARTUP_TIMESTAMP, |text| {
            text.trim().parse().ok().filter(|millis| *millis >= 0).ok_or("milliseconds since 1970".into())
        })?),
        "specific-offsets" => Startup::Specific(options.required(&STARTUP_OFFSETS, |text| {
            specific_offsets(text).ok_or("a list such as 'partition:0,offset:42;partition:1,offset:300'".into())
        })?),
        _ => Startup::Earliest,
    })
}

fn specific_offsets(text: &str) -> Option<HashMap<i32, i64>> {
    let pair = |pair: &str| {
        let (partition, offset) = pair.split_once(',')?;
        let partition = partition.trim().strip_prefix("partition:")?.trim().parse().ok()?;
        Some((partition, offset.trim().strip_prefix("offset:")?.trim().parse().ok().filter(|offset| *offset >= 0)?))
    };
    text.trim().trim_end_matches(';').split(';').map(pair).collect()
}
