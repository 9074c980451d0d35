//! Valid JSON, walked as text without building a tree.

use std::{borrow::Cow, collections::BTreeMap, fmt::Write};

use serde_json::{Deserializer, value::RawValue};

/// Writing recurses, and scans each level again.
const MAX_DEPTH: usize = 500;

/// One value, with no space around it.
#[derive(Clone, Copy)]
pub struct Json<'a>(&'a str);

impl<'a> Json<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        serde_json::from_str::<&RawValue>(text).ok().map(|value| Self(value.get()))
    }

    pub fn text(self) -> &'a str {
        self.0
    }

    pub fn is_null(self) -> bool {
        self.0 == "null"
    }

    pub fn is_object(self) -> bool {
        self.0.starts_with('{')
    }

    pub fn is_array(self) -> bool {
        self.0.starts_with('[')
    }

    pub fn is_scalar(self) -> bool {
        !self.is_object() && !self.is_array()
    }

    /// A string's content. `None` for other values, and for half a surrogate pair.
    pub fn string(self) -> Option<Cow<'a, str>> {
        let content = self.0.strip_prefix('"')?.strip_suffix('"')?;
        if content.contains('\\') { serde_json::from_str(self.0).ok().map(Cow::Owned) } else { Some(content.into()) }
    }

    /// A string's content, or any other value's text. `None` for null.
    pub fn unquoted(self) -> Option<Cow<'a, str>> {
        if self.0.starts_with('"') { self.string() } else { (!self.is_null()).then_some(self.0.into()) }
    }

    /// The values of an array, or the keys and values of an object in turn.
    fn contents(self) -> impl Iterator<Item = Self> {
        let mut rest = if self.is_scalar() { "" } else { &self.0[1..] };
        std::iter::from_fn(move || {
            rest = rest.trim_start_matches([' ', '\t', '\r', '\n', ',', ':']);
            if rest.starts_with([']', '}']) {
                return None;
            }
            let value = Deserializer::from_str(rest).into_iter::<&RawValue>().next()?.ok()?.get();
            rest = &rest[value.len()..];
            Some(Self(value))
        })
    }

    pub fn elements(self) -> impl Iterator<Item = Self> {
        self.is_array().then(|| self.contents()).into_iter().flatten()
    }

    pub fn members(self) -> impl Iterator<Item = (Cow<'a, str>, Self)> {
        let mut contents = self.is_object().then(|| self.contents()).into_iter().flatten();
        std::iter::from_fn(move || {
            let key = contents.next()?;
            Some((key.string().unwrap_or(key.0.into()), contents.next()?))
        })
    }

    /// As Flink writes JSON: without space, and with keys in order.
    pub fn write(self, out: &mut String) -> Result<(), String> {
        self.write_at(0, out)
    }

    fn write_at(self, depth: usize, out: &mut String) -> Result<(), String> {
        if depth > MAX_DEPTH {
            return Err(format!("the JSON nests more than {MAX_DEPTH} levels deep"));
        }
        let write_value = |value: Self, out: &mut String| value.write_at(depth + 1, out);
        if self.is_object() {
            return write_object(self.members(), out, write_value);
        } else if self.is_array() {
            return write_array(self.elements(), out, write_value);
        }
        match self.string() {
            Some(text) => quote(&text, out),
            None => out.push_str(self.0),
        }
        Ok(())
    }
}

pub fn write_array<T>(
    elements: impl IntoIterator<Item = T>,
    out: &mut String,
    write_value: impl Fn(T, &mut String) -> Result<(), String>,
) -> Result<(), String> {
    enclose(['[', ']'], elements, out, write_value)
}

/// The last value of a repeated key counts.
pub fn write_object<K: AsRef<str> + Ord, T>(
    members: impl IntoIterator<Item = (K, T)>,
    out: &mut String,
    write_value: impl Fn(T, &mut String) -> Result<(), String>,
) -> Result<(), String> {
    let mut sorted = BTreeMap::new();
    sorted.extend(members);
    enclose(['{', '}'], sorted, out, |(key, value), out| {
        quote(key.as_ref(), out);
        out.push(':');
        write_value(value, out)
    })
}

fn enclose<T>(
    [open, close]: [char; 2],
    items: impl IntoIterator<Item = T>,
    out: &mut String,
    write_item: impl Fn(T, &mut String) -> Result<(), String>,
) -> Result<(), String> {
    out.push(open);
    for (index, item) in items.into_iter().enumerate() {
        out.extend((index > 0).then_some(','));
        write_item(item, out)?;
    }
    out.push(close);
    Ok(())
}

fn quote(text: &str, out: &mut String) {
    out.push('"');
    for character in text.chars() {
        match short_escape(character) {
            Some(letter) => out.extend(['\\', letter]),
            None if character < ' ' => _ = write!(out, "\\u{:04X}", u32::from(character)),
            None => out.push(character),
        }
    }
    out.push('"');
}

pub fn short_escape(character: char) -> Option<char> {
    Some(match character {
        '"' | '\\' => character,
        '\u{8}' => 'b',
        '\u{c}' => 'f',
        '\n' => 'n',
        '\r' => 'r',
        '\t' => 't',
        _ => return None,
    })
}
