//! Upserts: a message's key names a row, and its value is that row, or nothing for a delete.

use std::sync::Arc;

use arrow::datatypes::{DataType, Fields};
use base64::{Engine, prelude::BASE64_STANDARD};
use freshet_api::{
    change::{ChangeKind, Heading, SourceColumn},
    types::{self, render::quote},
};
use num_bigint::BigInt;

use super::opened::{Label, Message, Opened};
use crate::{
    Format, FormatKind,
    avro::Schema,
    json::outline,
    typing::{Spelling, Typing},
};

pub struct Keys {
    pub format: Format,
    pub prefix: String,
    pub declared: Vec<String>,
}

impl Keys {
    /// A raw key as JSON. As in Flink, an integer is big-endian, unless it is written in digits.
    fn raw(&self, key: &[u8], columns: &Fields) -> Result<String, String> {
        let data_type =
            self.declared.first().and_then(|name| types::find(columns, name)).map(|(_, column)| column.data_type());
        let (text, mut quoted) = (std::str::from_utf8(key), String::new());
        match (data_type, text) {
            (Some(DataType::Binary), _) => quote(&BASE64_STANDARD.encode(key), &mut quoted),
            (_, Ok(text)) if text.parse::<i128>().is_ok_and(|number| number.to_string() == text) => {
                return Ok(text.into());
            }
            (Some(integer), _) if integer.is_integer() && integer.primitive_width() == Some(key.len()) => {
                return Ok(BigInt::from_signed_bytes_be(key).to_string());
            }
            (_, text) => quote(text.map_err(|_| "its key is not UTF-8; declare its column as BYTES")?, &mut quoted),
        }
        Ok(quoted)
    }

    /// That of the value, with the columns of an Avro key.
    fn typing(&self, message: &Message) -> Result<Option<Arc<Typing>>, String> {
        let value = message.schema.map(Schema::row).transpose()?;
        let key = message.key_registry.zip(message.key).map(|(registry, key)| registry.decode(key)).transpose()?;
        let Some(Ok(key)) = key.map(|(_, schema)| schema.row()) else { return Ok(value) };
        let mut columns = value.as_ref().map_or(Vec::new(), |value| value.columns.to_vec());
        for SourceColumn { name, data_type, .. } in &*key.columns {
            let name = format!("{}{name}", self.prefix);
            if !columns.iter().any(|column| types::same_name(&column.name, &name)) {
                columns.push(SourceColumn::optional(name, data_type.clone()));
            }
        }
        let typing = Typing::new(columns.into_iter().map(|column| (column, Spelling::Plain)).collect())?;
        Ok(Some(Arc::new(Typing { is_whole: value.is_some(), ..Arc::unwrap_or_clone(typing) })))
    }

    /// The key as an object of columns.
    fn object(&self, message: &Message) -> Result<String, String> {
        let key = match message.key {
            Some(key) if self.format.kind == FormatKind::Raw => self.raw(key, message.columns)?.into(),
            _ => message.key_text()?.ok_or("the record has no key")?,
        };
        match &self.declared[..] {
            _ if key.trim_ascii_start().starts_with('{') => {
                let fields = outline::members(&key).map_err(|why| format!("its key: {why}"))?;
                Ok(outline::object(fields.into_iter().map(|(name, value)| (format!("{}{name}", self.prefix), value))))
            }
            [column] => match outline::items(&format!("[{key}]")).as_deref() {
                Ok([value]) => Ok(outline::object([(column, *value)])),
                _ => Err("its key is not JSON; for plain text, set 'key.format' = 'raw'".into()),
            },
            _ => Err("its key has no fields; declare the source with a PRIMARY KEY of one column for it".into()),
        }
    }

    pub fn open<'a>(&self, message: &Message<'a>, opened: &mut Opened<'a>) -> Result<(), String> {
        let key = self.object(message)?;
        let make = || {
            let key = outline::members(&key)?.into_iter().map(|(name, _)| name.into_owned()).collect();
            Ok((Heading { key, has_sparse_images: true, ..Heading::default() }, self.typing(message)?))
        };
        let Some(heading) = opened.heading(Label::of(message), make)? else { return Ok(()) };
        match message.label.is_tombstone || message.text.trim_ascii() == outline::NULL {
            true => opened.push(message, heading, ChangeKind::Delete, key),
            false => opened.push(message, heading, ChangeKind::Upsert, outline::overlay(message.text, &key)?),
        }
    }
}
