//! `SET` and `RESET`.

use std::{collections::BTreeMap, path::Path, time::Duration};

use freshet_api::{
    Error, OptionSpec, Options, Result,
    error::nearest,
    options::{Entry, units},
    types::Zone,
};

use crate::{
    pipeline::options::{CHECKPOINT_INTERVAL, NAME},
    query::parameters::Arguments,
    sql::ast::Ident,
};

const TIME_ZONE: OptionSpec = OptionSpec::with_default(
    "table.local-time-zone",
    "UTC",
    "The zone of local times. A pipeline keeps the one it was created with.",
);
const CHECKPOINTING: OptionSpec =
    OptionSpec::new("execution.checkpointing.interval", "The `checkpoint.interval` of the pipelines that follow.");
const RUNTIME_MODE: OptionSpec = OptionSpec::with_default(
    "execution.runtime-mode",
    "streaming",
    "With `batch`, `CREATE TABLE .. AS` and `INSERT` copy once and start no pipeline.",
);
const PIPELINE_NAME: OptionSpec = OptionSpec::new("pipeline.name", "The name of the pipelines that follow.");
pub const STATE_TTL: OptionSpec = OptionSpec::new(
    "table.exec.state.ttl",
    "How long the stateful pipelines that follow keep an appended row, and a group that gets no row. By default, and with `0`, for ever.",
);
const STATEMENT_SIZE: OptionSpec =
    OptionSpec::with_default("limits.statement-size", "1 MiB", "A longer statement is refused.");
const ARGUMENTS: OptionSpec =
    OptionSpec::new("dt.args.*", "A parameter, which queries read as `SESSION_CONFIGS()['dt.args.name']`.");

pub const SETTINGS: &[&OptionSpec] =
    &[&TIME_ZONE, &CHECKPOINTING, &RUNTIME_MODE, &PIPELINE_NAME, &STATE_TTL, &STATEMENT_SIZE, &ARGUMENTS];

/// How Flink's settings for its own runtime start.
const FLINK_ONLY: &[&str] = &[
    "classloader.",
    "cluster.",
    "env.java.",
    "execution.",
    "high-availability",
    "jobmanager.",
    "kubernetes.",
    "metrics.",
    "parallelism.",
    "pipeline.",
    "python.",
    "rest.",
    "restart-strategy",
    "sql-client.",
    "sql-gateway.",
    "state.",
    "table.builtin-",
    "table.display.",
    "table.dml-sync",
    "table.dynamic-table-options.",
    "table.exec.",
    "table.generated-code.",
    "table.optimizer.",
    "table.plan.",
    "table.resources.",
    "table.sql-dialect",
    "taskmanager.",
    "yarn.",
];

#[derive(Clone, Default)]
pub struct Settings(pub Options);

impl Settings {
    pub fn set(&mut self, key: &Ident, value: &str) -> Result<()> {
        let Some(key_text) = known_key(key)? else { return Ok(()) };
        let entry = Entry { span: key.span, ..Entry::new(&key_text, value, Path::new("")) };
        let mut changed = self.clone();
        changed.0.set(entry.clone());
        changed.zone()?;
        changed.is_batch()?;
        changed.state_lifetime()?;
        changed.statement_size()?;
        changed.0.optional(&CHECKPOINTING, units::duration)?;
        self.0.set(Entry { span: None, ..entry });
        Ok(())
    }

    pub fn reset(&mut self, key: Option<&Ident>) -> Result<()> {
        let key = key.map(known_key).transpose()?;
        self.0 = self
            .0
            .iter()
            .filter(|entry| key.as_ref().is_some_and(|key| key.as_ref() != Some(&entry.key)))
            .cloned()
            .collect();
        Ok(())
    }

    /// Each setting that is set or has a default.
    pub fn list(&self) -> BTreeMap<String, String> {
        let defaults = SETTINGS.iter().filter_map(|spec| Some((spec.key.to_owned(), spec.default?.to_owned())));
        defaults.chain(self.0.iter().map(|entry| (entry.key.clone(), entry.shown().to_owned()))).collect()
    }

    pub fn zone(&self) -> Result<Zone> {
        self.0.required(&TIME_ZONE, Zone::parse)
    }

    pub fn arguments(&self) -> Arguments {
        self.0
            .iter()
            .filter(|entry| ARGUMENTS.covers(&entry.key))
            .map(|entry| (entry.key.clone(), entry.value.clone()))
            .collect()
    }

    pub fn is_batch(&self) -> Result<bool> {
        self.0.required(&RUNTIME_MODE, |text| units::choice(text, &[("streaming", false), ("batch", true)]))
    }

    pub fn state_lifetime(&self) -> Result<Option<Duration>> {
        let is_zero = |text: &str| {
            text.trim()
                .strip_prefix('0')
                .is_some_and(|unit| units::duration(&format!("1{unit}")).is_ok() && !unit.contains(char::is_numeric))
        };
        Ok(self.0.optional(&STATE_TTL, |text| (!is_zero(text)).then(|| units::duration(text)).transpose())?.flatten())
    }

    /// The setting's key and value.
    pub fn statement_size(&self) -> Result<(&'static str, usize)> {
        let at_least_a_set =
            |text: &str| units::size(text).ok().filter(|size| *size >= 64).ok_or("a size such as '4 MiB'".into());
        Ok((STATEMENT_SIZE.key, self.0.required(&STATEMENT_SIZE, at_least_a_set)?))
    }

    /// The settings that stand for options of a pipeline.
    pub fn pipeline_options(&self) -> Options {
        let option = |(setting, option): (&OptionSpec, &OptionSpec)| {
            Some(Entry { key: option.key.into(), ..self.0.entry(setting.key)?.clone() })
        };
        [(&CHECKPOINTING, &CHECKPOINT_INTERVAL), (&PIPELINE_NAME, &NAME)].into_iter().filter_map(option).collect()
    }
}

/// The key to store under, or `None` for one that means nothing here.
fn known_key(key: &Ident) -> Result<Option<String>> {
    let lower = key.text.to_lowercase();
    if SETTINGS.iter().any(|spec| spec.covers(&lower)) {
        return Ok(Some(lower));
    }
    let nearest = nearest(&lower, SETTINGS.iter().map(|spec| spec.key)).unwrap_or_default();
    if FLINK_ONLY.iter().any(|start| lower.starts_with(start)) && strsim::damerau_levenshtein(&lower, nearest) > 2 {
        tracing::warn!("the setting '{key}' is Flink's own, and has no effect here");
        return Ok(None);
    }
    Err(Error::new(format!("unknown setting '{key}'"))
        .hint(format!("the nearest known setting is '{nearest}'"))
        .at(key.span))
}
