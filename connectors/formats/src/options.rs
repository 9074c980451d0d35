//! The options of the formats, under Flink's names.

use freshet_api::OptionSpec;

use crate::csv::dialect;

pub const FORMAT: OptionSpec = OptionSpec::new(
    "format",
    "How records are written: `json`, `csv`, `raw`, `debezium-json`, `canal-json`, `maxwell-json` or `ogg-json`; for files also `parquet`; for Kafka also `avro-confluent` or `debezium-avro-confluent`.",
);

pub const JSON_MISSING_FIELD: OptionSpec =
    OptionSpec::with_default("json.fail-on-missing-field", "false", "Only `false`: a missing field is NULL.");
pub const SCHEMA_INCLUDE: OptionSpec =
    OptionSpec::new("debezium-json.schema-include", "`true` or `false`. Each message is read as it comes, either way.");
pub const DECIMAL_ENCODING: OptionSpec = OptionSpec::new(
    "debezium-json.decimal-encoding",
    "`base64` or `text`: how to read a string such as `1234` that could be both, for a declared `DECIMAL` without a schema. By default it is a bad record.",
);

/// The endings of the options that several formats have.
pub const IGNORE_ERRORS: &str = "ignore-parse-errors";
pub const TIMESTAMPS: &str = "timestamp-format.standard";
pub const DATABASES: &str = "database.include";
pub const TABLES: &str = "table.include";
pub const URL: &str = "url";
pub const OLD_URL: &str = "schema-registry.url";
pub const BASIC_SOURCE: &str = "basic-auth.credentials-source";
pub const USER_INFO: &str = "basic-auth.user-info";
pub const BEARER_SOURCE: &str = "bearer-auth.credentials-source";
pub const TOKEN: &str = "bearer-auth.token";
pub const TRUSTSTORE: &str = "ssl.truststore.location";

macro_rules! options {
    (envelopes: $($envelope:literal),*; json: $($json:literal),*; avro: $($avro:literal),*; $($other:expr),*) => {
        &[
            $($other,)*
            $(
                &OptionSpec::new(concat!($json, ".ignore-parse-errors"), "As `json.ignore-parse-errors`."),
                &OptionSpec::new(concat!($json, ".timestamp-format.standard"), "As `json.timestamp-format.standard`."),
            )*
            $(
                &OptionSpec::new(concat!($envelope, ".database.include"), "Reads only the databases whose whole name matches this regular expression."),
                &OptionSpec::new(concat!($envelope, ".table.include"), "The same for tables."),
            )*
            $(
                &OptionSpec::new(concat!($avro, ".url"), "The schema registry, or several separated by commas."),
                &OptionSpec::new(concat!($avro, ".schema-registry.url"), "An older name for the same."),
                &OptionSpec::new(concat!($avro, ".subject"), "Has no effect, since each message names its schema."),
                &OptionSpec::new(concat!($avro, ".basic-auth.credentials-source"), "Only `USER_INFO`."),
                &OptionSpec::new(concat!($avro, ".basic-auth.user-info"), "`user:password`."),
                &OptionSpec::new(concat!($avro, ".bearer-auth.credentials-source"), "Only `STATIC_TOKEN`."),
                &OptionSpec::new(concat!($avro, ".bearer-auth.token"), "In place of a user and password."),
                &OptionSpec::new(concat!($avro, ".ssl.truststore.location"), "A PEM file with the certificates to trust, in place of the system's."),
            )*
        ]
    };
}

pub const OPTIONS: &[&OptionSpec] = options!(
    envelopes: "debezium-json", "canal-json", "maxwell-json", "ogg-json", "debezium-avro-confluent";
    json: "debezium-json", "canal-json", "maxwell-json", "ogg-json";
    avro: "avro-confluent", "debezium-avro-confluent";
    &FORMAT,
    &OptionSpec::new(
        "json.ignore-parse-errors",
        "Unless `errors.mode` is set, `false` stops at a record that cannot be decoded, and `true` rejects it.",
    ),
    &JSON_MISSING_FIELD,
    &OptionSpec::new("json.timestamp-format.standard", "`SQL` or `ISO-8601`. Both spellings are read either way."),
    &dialect::DELIMITER,
    &dialect::HEADER,
    &dialect::QUOTE,
    &dialect::NO_QUOTE,
    &dialect::ESCAPE,
    &dialect::COMMENTS,
    &dialect::NULL,
    &OptionSpec::new("csv.ignore-parse-errors", "As `json.ignore-parse-errors`."),
    &SCHEMA_INCLUDE,
    &DECIMAL_ENCODING
);

/// The option of `format` with this ending, if it has one.
pub fn of_format(format: &str, ending: &str) -> Option<&'static OptionSpec> {
    let is_it = |spec: &&OptionSpec| spec.key.split_once('.') == Some((format, ending));
    OPTIONS.iter().copied().find(is_it)
}

/// The value of the option of `format` with this ending, as `parse` reads it.
pub fn value<T>(
    options: &freshet_api::Options,
    (format, ending): (&str, &str),
    parse: impl FnOnce(&str) -> Result<T, String>,
) -> freshet_api::Result<Option<T>> {
    of_format(format, ending).map_or(Ok(None), |spec| options.optional(spec, parse))
}
