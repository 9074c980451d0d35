//! A dynamic table's entry in the catalog, and its options.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use arrow::datatypes::{DataType, Fields};
use freshet_api::{Error, OptionSpec, Options, Result, options::units, types};
use serde::{Deserialize, Serialize};

use super::{modes::Mode, resource::SERVERLESS};
use crate::{
    catalog::{TableRef, store::StoredStatement},
    incremental::Indexing,
};

pub const FRESHNESS: OptionSpec = OptionSpec::new(
    "freshness",
    "How often it refreshes, such as `5 minutes`. With `upstream`, it refreshes after the dynamic tables and pipelines that it reads. Without one, only `REFRESH` does.",
);
pub const MODE: OptionSpec = OptionSpec::with_default(
    "auto_refresh_mode",
    "auto",
    "`incremental` refuses a query that cannot be, `full` always recomputes, and `auto` is incremental where it can be.",
);
const ENABLED: OptionSpec =
    OptionSpec::with_default("auto_refresh_enable", "true", "With `false`, the freshness triggers nothing.");
const ACTIVE_TIME: OptionSpec = OptionSpec::new(
    "auto_refresh_partition_active_time",
    "How long a partition stays on the schedule after its creation or last manual refresh. By default it always does.",
);
pub const RESOURCE: OptionSpec = OptionSpec::new(
    "computing_resource",
    "`serverless` is a memory pool for the one refresh, and `local` the pool that queries share. Any other name is from `CREATE WAREHOUSE`. The default is that of `USE WAREHOUSE`, or else `serverless`.",
);
const JOIN_INDEXES: OptionSpec = OptionSpec::with_default(
    "join_indexes",
    "auto",
    "Which inputs of joins are kept as sorted copies: `always`, `never`, or with `auto` those that a refresh would otherwise scan.",
);
pub const REFRESH_MODE: OptionSpec =
    OptionSpec::new("refresh_mode", "`full` or `incremental`. Naming it fixes a partition's mode.");
pub const CASCADING: OptionSpec =
    OptionSpec::with_default("cascading", "true", "Whether the `upstream` tables that read it refresh next.");

pub const TABLE_OPTIONS: &[&OptionSpec] = &[&FRESHNESS, &MODE, &ENABLED, &ACTIVE_TIME, &RESOURCE, &JOIN_INDEXES];
pub const REFRESH_OPTIONS: &[&OptionSpec] = &[&REFRESH_MODE, &CASCADING, &RESOURCE];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DynamicTable {
    #[serde(skip)]
    pub name: TableRef,
    /// That of its Delta table.
    pub table_id: String,
    /// The `CREATE` or `ALTER` that holds its query.
    pub statement: StoredStatement,
    /// Other names for the query's columns.
    pub column_names: Vec<String>,
    /// The columns that each source had when the query was given, which is what `*` stands for.
    pub source_columns: BTreeMap<String, Vec<String>>,
    /// The table's columns that the last change of its query did away with.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub released_columns: Vec<String>,
    pub parameters: BTreeSet<String>,
    pub options: Options,
    /// That of `USE WAREHOUSE` at its creation.
    pub default_resource: Option<String>,
    pub mode: Mode,
    /// Why `auto` came to full.
    pub reason: Option<String>,
    /// Goes up whenever the mode is set, which undoes the modes that statements have fixed.
    pub epoch: u64,
    /// Goes up with each `OR REPLACE` that changes something, after which a refresh is full.
    pub revision: u64,
    pub is_suspended: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Freshness {
    Every(Duration),
    Upstream,
}

pub struct TableOptions {
    pub freshness: Option<Freshness>,
    /// `None` is `auto`.
    pub mode: Option<Mode>,
    pub is_enabled: bool,
    pub active_time: Option<Duration>,
    pub resource: Option<String>,
    pub indexing: Indexing,
}

impl TableOptions {
    pub fn new(options: &Options) -> Result<Self> {
        let freshness = |text: &str| match text.trim() {
            word if word.eq_ignore_ascii_case("upstream") => Ok(Freshness::Upstream),
            span => span_of_time(span).map(Freshness::Every).map_err(|expected| format!("'upstream', or {expected}")),
        };
        let modes = [("auto", None), ("incremental", Some(Mode::Incremental)), ("full", Some(Mode::Full))];
        Ok(Self {
            freshness: options.optional(&FRESHNESS, freshness)?,
            mode: options.required(&MODE, |text| units::choice(text, &modes))?,
            is_enabled: options.required(&ENABLED, units::flag)?,
            active_time: options.optional(&ACTIVE_TIME, span_of_time)?,
            resource: options.text(&RESOURCE)?,
            indexing: options.required(&JOIN_INDEXES, |text| units::choice(text, &Indexing::CHOICES))?,
        })
    }
}

/// A bare number would be milliseconds, which no one means here.
fn span_of_time(text: &str) -> Result<Duration, String> {
    units::duration(if text.trim().parse::<f64>().is_ok() { "" } else { text })
}

impl DynamicTable {
    /// Differs whenever anything does that its plan could depend on, apart from views and sources. `columns` are the table's.
    pub fn digest(&self, source_columns: &BTreeMap<String, Vec<String>>, columns: &Fields) -> Result<String> {
        let (columns, release) = (types::name(&DataType::Struct(types::relaxed(columns))), env!("CARGO_PKG_VERSION"));
        let parts = (&self.statement, &self.column_names, source_columns, self.epoch, self.revision, columns, release);
        serde_json::to_string(&parts).map(|text| crate::pipeline::note::digest(&text)).map_err(Error::internal)
    }

    pub fn settings(&self) -> Result<TableOptions> {
        TableOptions::new(&self.options)
    }

    /// The name of what its scheduled refreshes run on.
    pub fn scheduled_resource(&self) -> Result<String> {
        Ok(self.settings()?.resource.or(self.default_resource.clone()).unwrap_or(SERVERLESS.into()))
    }

    /// Its freshness, unless that is switched off.
    pub fn trigger(&self) -> Option<Freshness> {
        self.settings().ok().filter(|settings| settings.is_enabled && !self.is_suspended)?.freshness
    }
}
