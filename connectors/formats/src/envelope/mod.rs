//! Records that wrap rows: the envelopes of change streams, upserts, and Avro.
//!
//! A record is first *opened*, which only finds where its row images lie in its text. The images then go through the
//! JSON decoder like any other records. Avro is written out as JSON beforehand.

mod canal;
mod debezium;
mod images;
mod maxwell;
mod metadata;
mod ogg;
mod opened;
mod toast;
mod upsert;

use std::{borrow::Cow, sync::Arc};

use freshet_api::{
    Result,
    change::{ChangeKind, Heading},
    shape::Shape,
    source::{Decoded, Fault, TableName},
};
use regex::Regex;

use self::opened::{Label, Message, Opened};
pub use self::upsert::Keys;
use crate::{
    Format, FormatKind, Records,
    avro::{Registry, Schema},
    records::Checked,
};

/// The tables that are read, of those that a stream carries.
#[derive(Clone)]
pub struct Include {
    pub databases: Option<Regex>,
    pub tables: Option<Regex>,
}

impl Include {
    fn has(&self, name: &TableName) -> bool {
        let passes = |filter: &Option<Regex>, name: &str| filter.as_ref().is_none_or(|filter| filter.is_match(name));
        let without_schema = name.table.split_once('.').map_or(&*name.table, |(_, table)| table);
        passes(&self.databases, &name.database)
            && (passes(&self.tables, &name.table) || passes(&self.tables, without_schema))
    }
}

pub struct Envelopes {
    format: Format,
    /// For upserts.
    keys: Option<Keys>,
}

/// A record's value as JSON, with its schema if it was Avro.
type Text<'a> = Result<(Cow<'a, str>, Option<Arc<Schema>>), String>;

impl Envelopes {
    pub fn new(format: &Format, keys: Option<Keys>) -> Self {
        let envelopes = Self { format: format.clone(), keys };
        format.registry.as_deref().into_iter().chain(envelopes.key_registry()).for_each(Registry::forget_failures);
        envelopes
    }

    fn key_registry(&self) -> Option<&Registry> {
        match (&self.keys, self.format.kind) {
            (Some(keys), _) => keys.format.registry.as_deref(),
            (None, FormatKind::DebeziumAvro) => self.format.registry.as_deref(),
            _ => None,
        }
    }

    pub fn prepare(&self, key: Option<&[u8]>, value: &[u8]) -> Result<()> {
        self.format.registry.iter().try_for_each(|registry| registry.prepare(value))?;
        self.key_registry().zip(key).map_or(Ok(()), |(registry, key)| registry.prepare(key))
    }

    fn text<'a>(&self, all: &Records, checked: &Checked<'a>, record: u32) -> Text<'a> {
        match self.format.registry.as_ref().filter(|_| !all.label(record).is_tombstone) {
            Some(registry) => registry.decode(all.bytes(record)?).map(|(text, schema)| (text.into(), Some(schema))),
            None if all.bytes(record)?.first() == Some(&0) => {
                Err("it starts with a zero byte, as Confluent's Avro does; check 'format'".into())
            }
            None => Ok((checked.text(record)?.0.into(), None)),
        }
    }

    fn open<'a>(&self, message: &Message<'a>, opened: &mut Opened<'a>) -> Result<(), String> {
        match (&self.keys, self.format.kind) {
            (Some(keys), _) => keys.open(message, opened),
            _ if matches!(message.text.trim_ascii(), "" | "null") => Ok(()),
            (_, FormatKind::Debezium | FormatKind::DebeziumAvro) => debezium::open(message, opened),
            (_, FormatKind::Canal) => canal::open(message, opened),
            (_, FormatKind::Maxwell) => maxwell::open(message, opened),
            (_, FormatKind::Ogg) => ogg::open(message, opened),
            _ => {
                let typing = || message.schema.map(Schema::row).transpose();
                let heading = opened.heading(Label::of(message), || Ok((Heading::default(), typing()?)))?;
                heading.map_or(Ok(()), |heading| opened.push(message, heading, ChangeKind::Insert, message.text))
            }
        }
    }

    pub fn decode(&self, shape: &Arc<Shape>, all: &Records, records: &[u32]) -> Result<Decoded> {
        let checked = all.checked();
        let texts: Vec<_> = records.iter().map(|record| self.text(all, &checked, *record)).collect();
        let (mut opened, mut rejected) =
            (Opened::new(self.format.include.clone(), records.len()), Vec::<(u32, Fault)>::new());
        for (record, text) in records.iter().zip(&texts) {
            let (label, before) = (all.label(*record), opened.images.len());
            let outcome = text.as_ref().map_err(String::clone).and_then(|(text, schema)| {
                let (key, key_registry, schema) = (all.key(*record), self.key_registry(), schema.as_deref());
                self.open(
                    &Message { record: *record, text, schema, key, key_registry, label, columns: &shape.columns },
                    &mut opened,
                )
            });
            if let Err(reason) = outcome {
                opened.images.truncate(before);
                rejected.push((*record, reason.into()));
            }
        }
        if matches!(self.format.kind, FormatKind::Debezium | FormatKind::DebeziumAvro) {
            toast::take_out(&mut opened, Some(all.buffer()).filter(|_| self.format.kind.is_json()));
        }
        let mut decoded = images::decode(&self.format, shape, opened, all.buffer())?;
        decoded.rejected.append(&mut rejected);
        decoded.rejected.sort_by_key(|(record, _)| *record);
        Ok(decoded)
    }
}
