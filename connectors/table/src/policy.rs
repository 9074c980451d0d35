//! What we keep among a table's properties: its key and its options.

use std::{collections::BTreeMap, path::Path, time::Duration};

use freshet_api::{
    Error, OptionSpec, Options, Result,
    options::{Entry, units},
};
use freshet_storage::Compression;

use crate::{Table, delta::actions::Metadata};

pub const WRITE_MODE: OptionSpec = OptionSpec::new(
    "write.mode",
    "For Delta and Iceberg. `merge-on-read` marks removed rows in deletion vectors or delete files, and `copy-on-write` writes their files again. The first is the default for keys and change streams, and the second otherwise.",
);
const RETENTION: OptionSpec = OptionSpec::with_default(
    "history.retention",
    "7 days",
    "The longest that old files are kept for a pipeline that has yet to read them.",
);
const GRACE: OptionSpec = OptionSpec::with_default(
    "history.grace",
    "1 hour",
    "How long old files are kept for other engines' readers. Unless it is set, they also go after 1,000 commits, or 50 in Hudi and Iceberg.",
);

pub const OPTIONS: &[&OptionSpec] = &[&WRITE_MODE, &RETENTION, &GRACE];

/// The version of these properties, which also marks a table that Freshet created.
const FORMAT_PROPERTY: &str = "freshet.formatVersion";
const FORMAT: u32 = 1;
const KEY_PROPERTY: &str = "freshet.primaryKey";
const OPTION_PREFIX: &str = "freshet.option.";
/// How long checkpoints go on listing removed files, and the age from which other engines vacuum unlisted ones.
const TOMBSTONE_PROPERTY: &str = "delta.deletedFileRetentionDuration";
pub const SHORTEST_TOMBSTONE_MINUTES: u64 = 60;
pub const CHANGE_FEED_PROPERTY: &str = "delta.enableChangeDataFeed";
pub const VECTORS_PROPERTY: &str = "delta.enableDeletionVectors";

#[derive(Clone, Copy, Debug)]
pub struct Policy {
    pub(crate) uses_vectors: Option<bool>,
    pub(crate) retention: Duration,
    pub(crate) grace: Duration,
    /// How many versions the grace covers at most, unless that is up to the format.
    pub(crate) versions_in_grace: Option<u64>,
    pub compression: Compression,
}

impl Policy {
    pub fn new(options: &Options) -> Result<Self> {
        let span = |text: &str| {
            let unit = text.trim().strip_prefix('0').map(str::trim_start);
            let is_zero = unit.is_some_and(|unit| !unit.starts_with(|c: char| c.is_ascii_digit() || c == '.'));
            if is_zero {
                units::duration(&text.replacen('0', "1", 1)).map(|_| Duration::ZERO)
            } else {
                units::duration(text)
            }
        };
        let modes = [("merge-on-read", true), ("copy-on-write", false)];
        let retention = options.required(&RETENTION, span)?;
        Ok(Self {
            uses_vectors: options.optional(&WRITE_MODE, |text| units::choice(text, &modes))?,
            retention,
            grace: options.required(&GRACE, span)?.min(retention),
            versions_in_grace: options.entry(GRACE.key).map(|_| u64::MAX),
            compression: freshet_storage::compression(options)?,
        })
    }
}

pub fn first_properties(key: &[String]) -> BTreeMap<String, String> {
    let key = (!key.is_empty()).then(|| (KEY_PROPERTY.to_owned(), serde_json::json!(key).to_string()));
    [(FORMAT_PROPERTY.to_owned(), FORMAT.to_string())].into_iter().chain(key).collect()
}

impl Metadata {
    pub(crate) fn check_format(&self) -> Result<()> {
        match self.configuration.get(FORMAT_PROPERTY).map(|version| version.parse().unwrap_or(u32::MAX)) {
            Some(version) if version > FORMAT => Err(Error::newer_format("it", version, FORMAT)),
            _ => Ok(()),
        }
    }

    /// One of Delta's boolean properties, which Spark stores in whatever case it was given.
    pub(crate) fn flag(&self, key: &str) -> Option<bool> {
        self.configuration.get(key).map(|value| value.eq_ignore_ascii_case("true"))
    }

    pub(crate) fn set_ours(&mut self, is_ours: bool) {
        self.configuration.retain(|key, _| is_ours || key != FORMAT_PROPERTY);
    }

    pub(crate) fn key(&self) -> Vec<String> {
        self.configuration.get(KEY_PROPERTY).and_then(|key| serde_json::from_str(key).ok()).unwrap_or_default()
    }

    pub(crate) fn options(&self) -> BTreeMap<String, String> {
        let option =
            |(key, value): (&String, &String)| Some((key.strip_prefix(OPTION_PREFIX)?.to_owned(), value.clone()));
        self.configuration.iter().filter_map(option).collect()
    }

    pub(crate) fn set_options(&mut self, options: &BTreeMap<String, String>) -> Result<()> {
        self.configuration.retain(|key, _| !key.starts_with(OPTION_PREFIX));
        self.configuration.extend(options.iter().map(|(key, value)| (format!("{OPTION_PREFIX}{key}"), value.clone())));
        if self.is_cleaned_by_us() {
            let minutes = self.policy()?.grace.as_secs().div_ceil(60).max(SHORTEST_TOMBSTONE_MINUTES);
            self.configuration.insert(TOMBSTONE_PROPERTY.into(), format!("interval {minutes} minutes"));
        }
        Ok(())
    }

    /// Another engine's table keeps its history, unless the user says otherwise.
    pub(crate) fn is_cleaned_by_us(&self) -> bool {
        let is_set = |option: &&OptionSpec| self.configuration.contains_key(&format!("{OPTION_PREFIX}{}", option.key));
        self.configuration.contains_key(FORMAT_PROPERTY) || [&RETENTION, &GRACE].iter().any(is_set)
    }

    fn policy(&self) -> Result<Policy> {
        Policy::new(&self.options().iter().map(|(key, value)| Entry::new(key, value, Path::new(""))).collect())
    }
}

impl Table {
    pub fn policy(&self) -> Result<Policy> {
        self.metadata.policy().map_err(|error| self.about(error))
    }

    /// Whether removed rows are marked, for a writer that removes some all the time or for one that does not.
    pub(crate) fn uses_vectors(&self, is_frequent: bool) -> Result<bool> {
        if self.kind == crate::Kind::Hudi {
            // Its files keep their groups, so it decides for itself how rows go.
            return Ok(true);
        }
        let is_enabled = self.metadata.flag(VECTORS_PROPERTY);
        let is_keyed = self.metadata.configuration.contains_key(KEY_PROPERTY);
        Ok(self.policy()?.uses_vectors.or(is_enabled).unwrap_or(is_frequent || is_keyed))
    }
}
