//! The formats of a topic's values and keys.

use arrow::datatypes::DataType;
use freshet_api::{
    Error, OptionSpec, Options, Result,
    options::{self, Entry, units},
    source::{ReadRequest, Rejected, Revived},
};
use freshet_formats::{Decoder, FORMAT, Format, FormatKind, Framer, Spans};

const VALUE: OptionSpec =
    OptionSpec::new("value.*", "`value.format` and the like, as other names for the format's options.");
pub const VALUE_FIELDS: OptionSpec = OptionSpec::with_default(
    "value.fields-include",
    "ALL",
    "`ALL` or `EXCEPT_KEY`, with which only `upsert-kafka` can be read. Its key columns come from the key either way.",
);
const KEY_FORMAT: OptionSpec = OptionSpec::new(
    "key.format",
    "For `upsert-kafka`: `json`, `avro-confluent`, or `raw` for one column. By default that of the values.",
);
pub const KEY_PREFIX: OptionSpec =
    OptionSpec::new("key.fields-prefix", "What the names of the key's columns have in front of its fields.");
const KEY: OptionSpec = OptionSpec::new(
    "key.*",
    "The options of the key's format, as in `key.avro-confluent.url`. By default those of the values.",
);

pub const OPTIONS: &[&OptionSpec] = &[&VALUE_FIELDS, &VALUE, &KEY_FORMAT, &KEY_PREFIX, &KEY];

pub struct Formats {
    /// A catalog may leave it to each statement's hint, so it is asked for only on reading.
    value: Option<Format>,
    /// For upserts, with the prefix of its columns.
    key: Option<(Option<Format>, String)>,
}

/// The format options that start with `prefix`, without it.
pub fn under(options: &Options, prefix: &str, except: &OptionSpec) -> Result<Options> {
    let unprefixed = |entry: &Entry| Some(Entry { key: entry.key.strip_prefix(prefix)?.into(), ..entry.clone() });
    let found: Options = options.iter().filter(|entry| entry.key != except.key).filter_map(unprefixed).collect();
    found.check_known(&[freshet_formats::OPTIONS]).map(|()| found)
}

impl Formats {
    pub fn new(options: &Options, is_upsert: bool) -> Result<Self> {
        let choices = [("ALL", ()), ("EXCEPT_KEY", ())];
        options.optional(&VALUE_FIELDS, |text| units::choice(text, &choices[..if is_upsert { 2 } else { 1 }]))?;
        let for_values = options.overridden_by(&under(options, "value.", &VALUE_FIELDS)?);
        let value_kind = FormatKind::from_options(&for_values)?;
        let mut formats = Self { value: value_kind.map(|kind| Format::new(kind, &for_values)).transpose()?, key: None };
        if is_upsert {
            let for_keys = under(options, "key.", &KEY_PREFIX)?;
            let kind = FormatKind::from_options(&for_keys)?.or(value_kind);
            let format = kind.map(|kind| Format::new(kind, &for_values.overridden_by(&for_keys))).transpose()?;
            formats.key = Some((format, options.text(&KEY_PREFIX)?.unwrap_or_default()));
        } else if let Some(entry) = options.iter().find(|entry| KEY.covers(&entry.key))
            // These say how keys are written, and the values have all columns.
            && options.entry("key.fields").is_none()
        {
            return Err(Error::new(format!("option '{}' is for the connector 'upsert-kafka'", entry.key))
                .hint(
                    "leave it out: an envelope format reads the key by itself, and METADATA FROM 'key' gives its bytes",
                )
                .at(entry.span));
        }
        if formats.value.is_some() {
            formats.decoder_for(&[], &[]).map_err(|error| error.at(for_values.span_of(&FORMAT)))?;
        }
        Ok(formats)
    }

    pub fn is_upsert(&self) -> bool {
        self.key.is_some()
    }

    pub fn is_change_stream(&self) -> bool {
        self.is_upsert() || self.value.as_ref().is_some_and(|format| format.kind.is_envelope())
    }

    pub fn metadata_keys(&self) -> impl Iterator<Item = (&'static str, DataType)> {
        self.value.iter().flat_map(|format| format.kind.metadata_keys())
    }

    fn decoder_for(&self, columns: &[String], key: &[String]) -> Result<Decoder> {
        let value = self.value.as_ref().ok_or_else(|| options::missing(&FORMAT))?;
        match &self.key {
            Some((format, prefix)) => value.upsert_decoder(format.as_ref().unwrap_or(value), prefix, key),
            None => value.decoder(columns, &Framer::default()),
        }
    }

    pub fn decoder(&self, request: &ReadRequest) -> Result<Decoder> {
        self.decoder_for(&request.declared_columns, &request.declared_key)
    }

    pub fn revive(&self, request: &ReadRequest, record: &Rejected) -> Result<Revived> {
        if self.value.as_ref().is_some_and(|format| format.kind.is_avro()) {
            return Err(Error::new("an Avro record is kept as text, from which it cannot be replayed")
                .hint("RESNAPSHOT reads the topic again"));
        }
        let (decoder, records) = (self.decoder(request)?, Spans::revive(&record.payload, request.max_record_size));
        Ok(Box::new(move |shape, wanted| decoder.decode(shape, &records, wanted)))
    }
}
