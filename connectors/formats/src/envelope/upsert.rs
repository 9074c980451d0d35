//! Upserts: a message's key names a row, and its value is that row, or nothing for a delete.

use freshet_api::{
    change::{ChangeKind, Heading},
    types::render::quote,
};

use super::opened::{Label, Message, Opened};
use crate::{Format, FormatKind, avro::Schema, json::outline};

pub struct Keys {
    pub format: Format,
    pub prefix: String,
    pub declared: Vec<String>,
}

impl Keys {
    /// The key as an object of columns.
    fn object(&self, message: &Message) -> Result<String, String> {
        let mut key = message.key_text()?.ok_or("the record has no key")?;
        if self.format.kind == FormatKind::Raw {
            let text = String::from_utf8_lossy(message.key.unwrap_or_default());
            let mut quoted = String::new();
            quote(&text, &mut quoted);
            key =
                if text.parse::<i128>().is_ok_and(|number| number.to_string() == text) { text } else { quoted.into() };
        }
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
            Ok((
                Heading { key, has_sparse_images: true, ..Heading::default() },
                message.schema.map(Schema::row).transpose()?,
            ))
        };
        let Some(heading) = opened.heading(Label::of(message), make)? else { return Ok(()) };
        match message.label.is_tombstone || message.text.trim_ascii() == outline::NULL {
            true => opened.push(message, heading, ChangeKind::Delete, key),
            false => opened.push(message, heading, ChangeKind::Upsert, outline::overlay(message.text, &key)?),
        }
    }
}
