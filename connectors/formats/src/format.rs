//! The formats, as options choose and adjust them.

use std::sync::Arc;

use freshet_api::{Error, Options, Result, options::units};
use regex::Regex;

use crate::{
    avro::Registry,
    csv,
    envelope::Include,
    options::{self, DECIMAL_ENCODING, FORMAT, JSON_MISSING_FIELD, SCHEMA_INCLUDE},
    typing::DecimalEncoding,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FormatKind {
    Json,
    Csv,
    Raw,
    Parquet,
    Avro,
    Debezium,
    DebeziumAvro,
    Canal,
    Maxwell,
    Ogg,
}

const KINDS: [(&str, FormatKind); 10] = [
    ("json", FormatKind::Json),
    ("csv", FormatKind::Csv),
    ("raw", FormatKind::Raw),
    ("parquet", FormatKind::Parquet),
    ("avro-confluent", FormatKind::Avro),
    ("debezium-json", FormatKind::Debezium),
    ("debezium-avro-confluent", FormatKind::DebeziumAvro),
    ("canal-json", FormatKind::Canal),
    ("maxwell-json", FormatKind::Maxwell),
    ("ogg-json", FormatKind::Ogg),
];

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

    pub fn name(self) -> &'static str {
        KINDS.iter().find(|(_, kind)| *kind == self).map_or("", |(name, _)| name)
    }

    pub fn is_json(self) -> bool {
        matches!(self, Self::Json | Self::Debezium | Self::Canal | Self::Maxwell | Self::Ogg)
    }

    pub fn is_avro(self) -> bool {
        matches!(self, Self::Avro | Self::DebeziumAvro)
    }

    /// Whether each record wraps changes of a database's rows.
    pub fn is_envelope(self) -> bool {
        matches!(self, Self::Debezium | Self::DebeziumAvro | Self::Canal | Self::Maxwell | Self::Ogg)
    }
}

#[derive(Clone)]
pub struct Format {
    pub kind: FormatKind,
    pub(crate) csv: csv::Dialect,
    pub(crate) stops_at_faults: bool,
    pub(crate) include: Include,
    pub(crate) decimals: Option<DecimalEncoding>,
    pub(crate) registry: Option<Arc<Registry>>,
}

impl Format {
    pub fn new(kind: FormatKind, options: &Options) -> Result<Self> {
        let name = kind.name();
        options::value(options, (name, options::TIMESTAMPS), |text| {
            units::choice(text, &[("SQL", ()), ("ISO-8601", ())])
        })?;
        options.optional(&SCHEMA_INCLUDE, units::flag)?;
        options.required(&JSON_MISSING_FIELD, |text| match units::flag(text)? {
            true => Err("'false', and declare the columns that must have a value as NOT NULL".into()),
            false => Ok(()),
        })?;
        let whole_name = |ending| {
            let compile = |text: &str| Regex::new(text).and_then(|_| Regex::new(&format!("^(?:{text})$")));
            options::value(options, (name, ending), |text| {
                compile(text).map_err(|_| "a valid regular expression".into())
            })
        };
        let encodings = [("base64", DecimalEncoding::Base64), ("text", DecimalEncoding::Text)];
        Ok(Self {
            kind,
            csv: csv::Dialect::from_options(options)?,
            stops_at_faults: options::value(options, (name, options::IGNORE_ERRORS), units::flag)? == Some(false),
            include: Include { databases: whole_name(options::DATABASES)?, tables: whole_name(options::TABLES)? },
            decimals: options.optional(&DECIMAL_ENCODING, |text| units::choice(text, &encodings))?,
            registry: kind.is_avro().then(|| Registry::new(name, options).map(Arc::new)).transpose()?,
        })
    }

    /// The option that picks a table out of a stream, if `options` name a format that carries several.
    pub fn table_option(options: &Options) -> Option<String> {
        let names = ["format", "value.format"].into_iter().filter_map(|key| options.entry(key)?.resolved().ok());
        let mut keys = names.map(|name| format!("{}.{}", name.trim().to_lowercase(), options::TABLES));
        keys.find(|key| options::OPTIONS.iter().any(|spec| spec.key == key))
    }

    /// Whether `options` pick some of the tables that a stream carries.
    pub fn picks_tables(options: &Options) -> bool {
        options.iter().any(|entry| entry.key.ends_with(options::DATABASES) || entry.key.ends_with(options::TABLES))
    }

    /// Whether `options` ask for records that cannot be decoded to be passed over.
    pub fn ignores_errors(options: &Options) -> bool {
        let mut entries = options
            .iter()
            .filter(|entry| entry.key.ends_with(options::IGNORE_ERRORS) && !entry.key.starts_with("key."));
        entries.any(|entry| entry.resolved().is_ok_and(|text| units::flag(&text) == Ok(true)))
    }
}
