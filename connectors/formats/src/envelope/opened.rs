//! What opening a chunk's records yields.

use std::{borrow::Cow, collections::HashMap, sync::Arc};

use arrow::datatypes::Fields;
use freshet_api::{
    change::{ChangeKind, Heading, Notice, TableChange},
    error::excerpt,
    source::TableName,
    types::same_name,
};

use super::Include;
use crate::{
    avro::{Registry, Schema},
    json::outline::{self, NULL},
    records,
    typing::Typing,
};

pub struct Message<'a> {
    pub record: u32,
    pub text: &'a str,
    pub schema: Option<&'a Schema>,
    pub key: Option<&'a [u8]>,
    /// If the key is Avro.
    pub key_registry: Option<&'a Registry>,
    pub label: records::Label,
    /// The columns that it is decoded into.
    pub columns: &'a Fields,
}

impl<'a> Message<'a> {
    /// The key as JSON, without any schema around it.
    pub fn key_text(&self) -> Result<Option<Cow<'a, str>>, String> {
        let Some(key) = self.key else { return Ok(None) };
        if let Some(registry) = self.key_registry {
            return registry.decode(key).map(|(text, _)| Some(text.into())).map_err(|why| format!("its key: {why}"));
        }
        let text = std::str::from_utf8(key).map_err(|_| "its key is not UTF-8")?;
        Ok(Some(match outline::members(text).as_deref() {
            Ok([(first, _), (second, payload)] | [(second, payload), (first, _)])
                if first == "schema" && second == "payload" =>
            {
                (*payload).into()
            }
            _ => text.into(),
        }))
    }

    /// The fields of the key, if they are columns of `image`. Maxwell puts `pk.` in front of those that are.
    pub fn key_columns(&self, image: &str) -> Result<Vec<String>, String> {
        let is_avro = |key: &[u8]| self.key_registry.is_some() && key.first() == Some(&0);
        let key = match self.key_text() {
            Err(why) if self.key.is_some_and(is_avro) => return Err(why),
            key => key.ok().flatten().unwrap_or_default(),
        };
        let names = outline::members(&key).unwrap_or_default().into_iter().map(|(name, _)| name.into_owned());
        let mut names: Vec<_> = names.filter(|name| !name.starts_with("__dbz__")).collect();
        if names.iter().any(|name| name.starts_with("pk.")) {
            names = names.iter().filter_map(|name| name.strip_prefix("pk.")).map(String::from).collect();
        }
        let Ok(columns) = outline::members(image) else { return Ok(names) };
        let is_column = |name: &String| columns.iter().any(|(column, _)| same_name(column, name));
        Ok(if names.iter().all(is_column) { names } else { Vec::new() })
    }
}

/// The pieces of a record that its heading is made of. Comparing them spares making it again.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Label<'a> {
    pub table: [&'a str; 3],
    pub types: &'a str,
    pub key: &'a str,
    pub connector: &'a str,
    schema: Option<u32>,
    /// The start of an Avro key, which names its schema.
    key_schema: Option<[u8; 5]>,
    has_key: bool,
    partition: i32,
}

impl Label<'_> {
    pub fn of(message: &Message) -> Self {
        let (schema, has_key) = (message.schema.map(|schema| schema.id), message.key.is_some());
        let key_schema = message.key_registry.and(message.key).and_then(|key| key.first_chunk().copied());
        // Not empty strings, whose dangling pointers make `memcmp` take a slow path of the processor.
        let (table, [types, key, connector]) = ([NULL; 3], [NULL; 3]);
        Self { table, types, key, connector, schema, key_schema, has_key, partition: message.label.partition }
    }
}

/// A row's values as a JSON object.
pub struct Image<'a> {
    pub record: u32,
    pub heading: u32,
    pub kind: ChangeKind,
    pub text: Cow<'a, str>,
}

pub struct Opened<'a> {
    pub images: Vec<Image<'a>>,
    pub headings: Vec<Arc<Heading>>,
    /// One for each heading.
    pub typings: Vec<Option<Arc<Typing>>>,
    pub notices: Vec<Notice>,
    /// An image, and a column that it has no value for.
    pub unchanged: Vec<(u32, String)>,
    /// The `source` of the last Debezium change.
    pub last_source: &'a str,
    include: Include,
    known: HashMap<Label<'a>, Option<u32>>,
    last: Option<(Label<'a>, Option<u32>)>,
}

/// A table's name out of two JSON strings, if it has one.
pub fn table_name(database: &str, table: &str) -> Option<TableName> {
    Some(TableName {
        database: outline::string(database).unwrap_or_default().into(),
        table: outline::string(table)?.into(),
    })
}

pub fn unknown_operation(member: &str, value: &str, format: &str) -> String {
    match value {
        NULL => format!("the record has no `{member}`, so it is no {format} change; check 'format'"),
        _ => format!("unknown operation {} in `{member}`", excerpt(value)),
    }
}

impl<'a> Opened<'a> {
    pub fn new(include: Include, capacity: usize) -> Self {
        Self {
            images: Vec::with_capacity(2 * capacity),
            headings: Vec::new(),
            typings: Vec::new(),
            notices: Vec::new(),
            unchanged: Vec::new(),
            last_source: NULL,
            include,
            known: HashMap::new(),
            last: None,
        }
    }

    /// The number of a heading, or `None` if its table is not to be read.
    #[inline]
    pub fn heading(
        &mut self,
        label: Label<'a>,
        make: impl FnOnce() -> Result<(Heading, Option<Arc<Typing>>), String>,
    ) -> Result<Option<u32>, String> {
        let number = match &self.last {
            Some((last, number)) if *last == label => return Ok(*number),
            _ if let Some(number) = self.known.get(&label) => *number,
            _ => {
                let (heading, typing) = make()?;
                let is_read = heading.table.as_ref().is_none_or(|table| self.include.has(table));
                let number = is_read.then_some(self.headings.len() as u32);
                let columns =
                    typing.as_ref().filter(|typing| typing.is_whole).map(|typing| Arc::clone(&typing.columns));
                self.headings.push(Arc::new(Heading { sequence: label.partition, columns, ..heading }));
                self.typings.push(typing);
                self.known.insert(label, number);
                number
            }
        };
        self.last = Some((label, number));
        Ok(number)
    }

    #[inline]
    pub fn push(
        &mut self,
        message: &Message,
        heading: u32,
        kind: ChangeKind,
        text: impl Into<Cow<'a, str>>,
    ) -> Result<(), String> {
        let text = text.into();
        if !text.trim_ascii_start().starts_with('{') {
            return Err(match (kind, &*text) {
                (ChangeKind::Delete, NULL) => "the delete has neither old values nor a key".into(),
                (_, NULL) => "the change has no new values".into(),
                _ => format!("the row `{}` is not a JSON object", excerpt(&text)),
            });
        }
        self.images.push(Image { record: message.record, heading, kind, text });
        Ok(())
    }

    #[inline]
    pub fn push_update(
        &mut self,
        message: &Message,
        heading: u32,
        before: impl Into<Cow<'a, str>>,
        after: impl Into<Cow<'a, str>>,
    ) -> Result<(), String> {
        let before = before.into();
        if matches!(&*before, NULL | "{}") {
            return self.push(message, heading, ChangeKind::Upsert, after);
        }
        self.push(message, heading, ChangeKind::UpdateBefore, before)?;
        self.push(message, heading, ChangeKind::UpdateAfter, after)
    }

    /// An update whose `old` holds only the columns that changed.
    pub fn push_partial_update(
        &mut self,
        message: &Message,
        heading: u32,
        old: &str,
        after: &'a str,
    ) -> Result<(), String> {
        let before = if old == NULL || after == NULL { NULL.into() } else { outline::overlay(after, old)? };
        self.push_update(message, heading, before, after)
    }

    pub fn notify(&mut self, message: &Message, table: Option<TableName>, changes: Vec<TableChange>) {
        if !changes.is_empty() && table.as_ref().is_none_or(|table| self.include.has(table)) {
            self.notices.push(Notice { record: message.record, table, changes });
        }
    }
}
