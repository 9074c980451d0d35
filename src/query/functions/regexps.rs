//! Functions that take regular expressions.

use std::sync::Arc;

use arrow::{
    array::{ArrayRef, MapBuilder, MapFieldNames, StringBuilder},
    datatypes::DataType::{self, Utf8},
};
use freshet_api::types;

use super::{
    call::{Call, Cell, Lack::Null, append_text, nullable, too_long},
    compiled::Compiled,
    function::{Forms, Function, Parameter::*},
    java_regex::JavaRegex,
};

pub fn functions() -> Vec<Function> {
    const WITH_GROUP: Forms = &[&[Text, Text], &[Text, Text, Integer]];
    vec![
        Function::new("regexp", &[&[Text, Text]], DataType::Boolean, is_match),
        Function::new("regexp_extract", WITH_GROUP, Utf8, extract),
        Function::new("regexp_substr", &[&[Text, Text]], Utf8, extract),
        Function::new("regexp_extract_all", WITH_GROUP, types::array_of(Utf8), extract_all),
        Function::new("regexp_replace_all", &[&[Text, Text, Text]], Utf8, replace_all),
        Function::new("str_to_map", &[&[Text], &[Text, Text, Text]], types::map_of(Utf8, Utf8), str_to_map),
    ]
}

fn is_match(call: &Call) -> Result<ArrayRef, String> {
    let (text, pattern, mut compiled) = (call.text(0), call.text(1), Compiled::<JavaRegex>::new());
    call.give_booleans(|row| {
        let text = text(row)?;
        Ok(compiled.get(pattern(row)?)?.regex.is_match(text))
    })
}

fn extract(call: &Call) -> Result<ArrayRef, String> {
    let (text, pattern, group) = (call.text(0), call.text(1), call.integer_or(2, 0));
    let mut compiled = Compiled::<JavaRegex>::new();
    call.give_texts(|row| {
        let (text, group) = (text(row)?, group(row)?);
        let pattern = compiled.get(pattern(row)?)?;
        let found = match usize::try_from(group).map_err(|_| Null)? {
            0 => pattern.regex.find(text).map(|found| found.as_str()),
            group => pattern.capture_at(text, 0).and_then(|_| pattern.captured(text, group)),
        };
        found.ok_or(Null)
    })
}

fn extract_all(call: &Call) -> Result<ArrayRef, String> {
    let (text, pattern, group) = (call.text(0), call.text(1), call.integer_or(2, 1));
    let mut compiled = Compiled::<JavaRegex>::new();
    call.write_text_arrays(|row, elements| {
        let (text, group) = (text(row)?, group(row)?);
        let pattern = compiled.get(pattern(row)?)?;
        let group = usize::try_from(group).ok().filter(|group| *group < pattern.regex.captures_len()).ok_or(Null)?;
        pattern.matches(text, true).try_for_each(|_| append_text(elements, pattern.captured(text, group)))
    })
}

fn replace_all(call: &Call) -> Result<ArrayRef, String> {
    let (text, pattern, replacement) = (call.text(0), call.text(1), call.text(2));
    let mut compiled = Compiled::<JavaRegex>::new();
    call.write_texts(|row, out| {
        let (text, replacement) = (text(row)?, replacement(row)?);
        let (pattern, mut copied) = (compiled.get(pattern(row)?)?, 0);
        for found in pattern.matches(text, replacement.contains(['$', '\\'])) {
            out.push_str(&text[copied..found.start]);
            expand(replacement, pattern, text, out);
            i32::try_from(out.len()).map_err(|_| too_long())?;
            copied = found.end;
        }
        out.push_str(&text[copied..]);
        Ok(())
    })
}

/// Writes `replacement` with the groups of the last match. What names no group stands for itself.
fn expand(mut replacement: &str, pattern: &JavaRegex, text: &str, out: &mut String) {
    while let Some(at) = replacement.find(['$', '\\']) {
        let (sign, after) = replacement[at..].split_at(1);
        out.push_str(&replacement[..at]);
        let (piece, rest) = match group_reference(sign, after, pattern) {
            Some((group, rest)) => (pattern.captured(text, group).unwrap_or_default(), rest),
            None => after.strip_prefix('$').map_or((sign, after), |rest| ("$", rest)),
        };
        out.push_str(piece);
        replacement = rest;
    }
    out.push_str(replacement);
}

/// Reads `$1`, `${12}`, `${name}`, `$name` or `\12`.
fn group_reference<'a>(sign: &str, after: &'a str, pattern: &JavaRegex) -> Option<(usize, &'a str)> {
    let run = |belongs: fn(char) -> bool| after.split_at(after.find(|next| !belongs(next)).unwrap_or(after.len()));
    let (name, rest) = match (sign, after.as_bytes().first()?) {
        ("$", b'{') => after[1..].split_once('}')?,
        ("$", b'0'..=b'9') => after.split_at(1),
        ("$", _) => run(|next| next.is_ascii_alphanumeric() || next == '_'),
        _ => run(|next| next.is_ascii_digit()),
    };
    let group = name.parse().ok().or_else(|| pattern.regex.capture_names().position(|known| known == Some(name)))?;
    (group < pattern.regex.captures_len()).then_some((group, rest))
}

fn str_to_map(call: &Call) -> Result<ArrayRef, String> {
    let (text, between_entries, within_entry) = (call.text(0), call.text_or(1, ","), call.text_or(2, "="));
    let (mut between, mut within) = (Compiled::<JavaRegex>::new(), Compiled::<JavaRegex>::new());
    let names = MapFieldNames { entry: "key_value".into(), key: "key".into(), value: "value".into() };
    let mut maps = MapBuilder::new(Some(names), StringBuilder::new(), StringBuilder::new());
    let (mut entries, mut places) = (Vec::new(), std::collections::HashMap::new());
    let mut append = |row, maps: &mut MapBuilder<StringBuilder, StringBuilder>| -> Cell<()> {
        let (text, between_entries, within_entry) = (text(row)?, between_entries(row)?, within_entry(row)?);
        let (between, within) = (between.get(between_entries)?, within.get(within_entry)?);
        let (mut start, mut has_empty_key) = (0, false);
        places.clear();
        for separator in between.separators(text).chain(std::iter::once(text.len()..text.len())) {
            let entry = &text[std::mem::replace(&mut start, separator.end)..separator.start];
            // An empty entry counts only if another follows.
            if entry.is_empty() {
                has_empty_key = true;
                continue;
            }
            let cut = within.separators(entry).next();
            let pair = cut.map_or((entry, None), |cut| (&entry[..cut.start], Some(&entry[cut.end..])));
            for (key, value) in std::mem::take(&mut has_empty_key).then_some(("", None)).into_iter().chain([pair]) {
                let place = *places.entry(key).or_insert(entries.len());
                entries.resize(entries.len().max(place + 1), (key, value));
                entries[place].1 = value;
            }
        }
        entries.drain(..).try_for_each(|(key, value)| {
            append_text(maps.keys(), Some(key))?;
            append_text(maps.values(), value)
        })
    };
    for row in 0..call.rows {
        let is_valid = nullable(append(row, &mut maps))?.is_some();
        maps.append(is_valid).map_err(|cause| cause.to_string())?;
    }
    Ok(Arc::new(maps.finish()))
}
