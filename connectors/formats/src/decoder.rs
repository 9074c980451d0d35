//! The decoder for each format.

use std::sync::Arc;

use arrow::array::ArrayRef;
use freshet_api::{Error, Result, shape::Shape, source::Decoded};

use crate::{
    Format, FormatKind, Framer, Records, csv, driver,
    envelope::{Envelopes, Keys},
    json::Json,
    raw,
};

pub struct Decoder {
    records: RecordKind,
    stops_at_faults: bool,
}

enum RecordKind {
    Json,
    Csv(csv::Csv),
    Raw(String),
    Envelopes(Box<Envelopes>),
}

impl Format {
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
            _ => RecordKind::Envelopes(Box::new(Envelopes::new(self, None))),
        };
        Ok(Decoder { records, stops_at_faults: self.stops_at_faults })
    }

    /// A decoder for messages whose key names a row, and whose value is that row or nothing. The key's fields, with
    /// `prefix` in front, are columns. A key without fields is the value of the one `declared_key` column.
    pub fn upsert_decoder(&self, key: &Format, prefix: &str, declared_key: &[String]) -> Result<Decoder> {
        let refuse = |which: &str, kind: FormatKind, hint: &str| {
            Err(Error::new(format!("the {which} of an upsert cannot have the format '{}'", kind.name())).hint(hint))
        };
        if !matches!(self.kind, FormatKind::Json | FormatKind::Avro) {
            return refuse("value", self.kind, "use 'json' or 'avro-confluent', or the connector 'kafka'");
        }
        if !matches!(key.kind, FormatKind::Json | FormatKind::Avro | FormatKind::Raw) {
            return refuse("key", key.kind, "use 'json', 'avro-confluent' or 'raw'");
        }
        let keys = Keys { format: key.clone(), prefix: prefix.into(), declared: declared_key.to_vec() };
        let records = RecordKind::Envelopes(Box::new(Envelopes::new(self, Some(keys))));
        Ok(Decoder { records, stops_at_faults: self.stops_at_faults })
    }
}

impl Decoder {
    fn envelopes(&self) -> Option<&Envelopes> {
        if let RecordKind::Envelopes(envelopes) = &self.records { Some(envelopes) } else { None }
    }

    /// Whether it has use for [`crate::Labels`].
    pub fn reads_labels(&self) -> bool {
        self.envelopes().is_some()
    }

    /// Fetches the schemas that decoding a message will need. It blocks.
    pub fn prepare(&self, key: Option<&[u8]>, value: &[u8]) -> Result<()> {
        self.envelopes().map_or(Ok(()), |envelopes| envelopes.prepare(key, value))
    }

    /// Decodes `records` out of `all`, as [`freshet_api::source::Chunk::decode`] lays down.
    pub fn decode(&self, shape: &Arc<Shape>, all: &Records, records: &[u32]) -> Result<Decoded> {
        let mut decoded = match &self.records {
            RecordKind::Json => driver::decode(&Json, shape, &all.checked(), records),
            RecordKind::Csv(csv) => driver::decode(csv, shape, &all.checked(), records),
            RecordKind::Raw(column) => raw::decode(column, shape, all, records),
            RecordKind::Envelopes(envelopes) => envelopes.decode(shape, all, records),
        }?;
        decoded.rejected.iter_mut().for_each(|(_, fault)| fault.stops |= self.stops_at_faults);
        Ok(decoded)
    }

    /// A value for each of `records`, for one of [`FormatKind::metadata_keys`].
    pub fn metadata(&self, key: &str, all: &Records, records: &[u32]) -> Result<ArrayRef> {
        let values = self.envelopes().and_then(|envelopes| envelopes.metadata(key, all, records));
        values.ok_or_else(|| Error::internal(format!("no metadata `{key}`")))
    }
}
