//! The formats and their options.

use std::sync::Arc;

use freshet_api::{Error, OptionSpec, Options, Result, options::units, shape::Shape, source::Decoded};

use crate::{Framer, Records, csv, driver, json::Json, raw};

pub const FORMAT: OptionSpec =
    OptionSpec::new("format", "How records are written: `json`, `csv`, `raw` or, for files, `parquet`.");
const JSON_IGNORE_ERRORS: OptionSpec = OptionSpec::new(
    "json.ignore-parse-errors",
    "`false` stops at a record that cannot be decoded, unless `errors.mode` is set. With `true` it is rejected.",
);
const JSON_MISSING_FIELD: OptionSpec =
    OptionSpec::with_default("json.fail-on-missing-field", "false", "Only `false`: a missing field is NULL.");
const JSON_TIMESTAMPS: OptionSpec =
    OptionSpec::new("json.timestamp-format.standard", "`SQL` or `ISO-8601`. Both spellings are read either way.");
const CSV_IGNORE_ERRORS: OptionSpec = OptionSpec::new("csv.ignore-parse-errors", "As `json.ignore-parse-errors`.");

pub const OPTIONS: &[&OptionSpec] = &[
    &FORMAT,
    &JSON_IGNORE_ERRORS,
    &JSON_MISSING_FIELD,
    &JSON_TIMESTAMPS,
    &csv::dialect::DELIMITER,
    &csv::dialect::HEADER,
    &csv::dialect::QUOTE,
    &csv::dialect::NO_QUOTE,
    &csv::dialect::ESCAPE,
    &csv::dialect::COMMENTS,
    &csv::dialect::NULL,
    &CSV_IGNORE_ERRORS,
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FormatKind {
    Json,
    Csv,
    Raw,
    Parquet,
}

const KINDS: [(&str, FormatKind); 4] =
    [("json", FormatKind::Json), ("csv", FormatKind::Csv), ("raw", FormatKind::Raw), ("parquet", FormatKind::Parquet)];

impl FormatKind {
    /// The kind that `format` names, if it is set.
    pub fn from_options(options: &Options) -> Result<Option<Self>> {
        let kind = options.optional(&FORMAT, |text| units::choice(text, &KINDS))?;
        let others = KINDS.iter().filter(|(_, other)| kind.is_some_and(|kind| kind != *other));
        for (name, _) in others {
            if let Some(entry) = options.iter().find(|entry| entry.key.split('.').next() == Some(name)) {
                let message = format!("option '{}' is for the format '{name}', which is not the one in use", entry.key);
                return Err(Error::new(message).hint("remove it, or change 'format'").at(entry.span));
            }
        }
        Ok(kind)
    }
}

#[derive(Clone, Debug)]
pub struct Format {
    pub kind: FormatKind,
    pub(crate) csv: csv::Dialect,
    stops_at_faults: bool,
}

impl Format {
    pub fn new(kind: FormatKind, options: &Options) -> Result<Self> {
        options.optional(&JSON_TIMESTAMPS, |text| units::choice(text, &[("SQL", ()), ("ISO-8601", ())]))?;
        options.required(&JSON_MISSING_FIELD, |text| match units::flag(text)? {
            true => Err("'false', and declare the columns that must have a value as NOT NULL".into()),
            false => Ok(()),
        })?;
        let ignore_errors = if kind == FormatKind::Csv { &CSV_IGNORE_ERRORS } else { &JSON_IGNORE_ERRORS };
        let stops_at_faults = options.optional(ignore_errors, units::flag)? == Some(false);
        Ok(Self { kind, csv: csv::Dialect::from_options(options)?, stops_at_faults })
    }

    /// A decoder for records that `framer` cut, or with a default framer, for messages.
    pub fn decoder(&self, declared_columns: &[String], framer: &Framer) -> Result<Decoder> {
        let records = match (self.kind, declared_columns) {
            (FormatKind::Json, _) => RecordKind::Json,
            (FormatKind::Csv, declared) => {
                let layout = framer.csv.clone().unwrap_or_else(|| csv::Layout::without_header(&self.csv).into());
                RecordKind::Csv(csv::Csv::new(self.csv.clone(), &layout, declared))
            }
            (FormatKind::Raw, []) => RecordKind::Raw(raw::DEFAULT_COLUMN.into()),
            (FormatKind::Raw, [column]) => RecordKind::Raw(column.clone()),
            (FormatKind::Raw, _) => {
                return Err(Error::new("the format 'raw' fills one column, and the source declares several")
                    .hint("declare one STRING or BYTES column, besides any metadata and computed ones"));
            }
            (FormatKind::Parquet, _) => {
                return Err(Error::new("the format 'parquet' is for files only").hint("use 'json', 'csv' or 'raw'"));
            }
        };
        Ok(Decoder { records, stops_at_faults: self.stops_at_faults })
    }
}

pub struct Decoder {
    records: RecordKind,
    stops_at_faults: bool,
}

enum RecordKind {
    Json,
    Csv(csv::Csv),
    Raw(String),
}

impl Decoder {
    /// Decodes `records` out of `all`, as [`freshet_api::source::Chunk::decode`] lays down.
    pub fn decode(&self, shape: &Arc<Shape>, all: &Records, records: &[u32]) -> Result<Decoded> {
        let mut decoded = match &self.records {
            RecordKind::Json => driver::decode(&Json, shape, all, records),
            RecordKind::Csv(csv) => driver::decode(csv, shape, all, records),
            RecordKind::Raw(column) => raw::decode(column, shape, all, records),
        }?;
        decoded.rejected.iter_mut().for_each(|(_, fault)| fault.stops |= self.stops_at_faults);
        Ok(decoded)
    }
}
