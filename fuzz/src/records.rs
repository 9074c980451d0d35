//! Files and messages: each record gives rows or is rejected, the same however it arrives.

use std::{path::Path, sync::Arc};

use arrow::datatypes::Fields;
use freshet_api::{
    Options,
    options::Entry,
    shape::{Limits, Rules, Shape},
    source::Decoded,
    types::{Zone, render::json_rows},
};
use freshet_formats::{Format, FormatKind, Frame, Framer, Input, Spans};
use serde_json::{Map, Value};

use crate::blameless;

/// Cuts a file that grows by `step` bytes at a time.
fn cut<'a>(format: &Format, file: &'a [u8], step: usize) -> Option<(Framer, Vec<&'a [u8]>)> {
    let (mut framer, mut at, mut records) = (Framer::default(), 0, Vec::new());
    // The layout of CSV is guessed from as much as there is.
    if format.kind == FormatKind::Csv
        && let Frame::Skip(head) = blameless(framer.next(format, &[], "file", file, Input::Ended))?
    {
        at = head;
    }
    let mut end = file.len().min(at + step);
    loop {
        let (input, mut next) = (if end == file.len() { Input::Ended } else { Input::Partial }, framer.clone());
        match blameless(next.next(format, &[], "file", &file[at..end], input))? {
            Frame::Record { size, taken } => {
                assert!(size <= taken && taken > 0);
                records.push(&file[at..at + size]);
                at += taken;
            }
            Frame::Skip(size) => {
                assert!(size > 0 || next != framer, "it would never end");
                at += size;
            }
            Frame::Incomplete if end == file.len() => return Some((framer, records)),
            Frame::Incomplete => {
                end = file.len().min(end + step);
                continue;
            }
        }
        framer = next;
    }
}

/// Decodes a file twice: while its columns are being found, and once they are known, which takes other code.
fn read<'a>(format: &Format, file: &'a [u8]) -> Option<(Vec<&'a [u8]>, Decoded)> {
    let (framer, records) = cut(format, file, file.len())?;
    // Where broken JSON ends is a guess, which more bytes can change.
    let is_sound = |record: &&[u8]| !format.kind.is_json() || serde_json::from_slice::<Map<_, _>>(record).is_ok();
    let sound =
        |all: &[&'a [u8]]| all.iter().copied().filter(is_sound).map(String::from_utf8_lossy).collect::<Vec<_>>();
    assert_eq!(sound(&cut(format, file, 7 + file.len() / 8).unwrap().1), sound(&records));
    let (mut spans, mut bytes) = (Spans::new(1 << 20), Vec::new());
    for record in &records {
        spans.push(bytes.len(), record.len());
        bytes.extend(*record);
    }
    let (all, numbers) = (spans.over(bytes.into()), (0..records.len() as u32).collect::<Vec<_>>());
    let rules = Rules::open(Limits::from_options(&Options::default()).unwrap(), Zone::utc().unwrap());
    let (decoder, empty) = (format.decoder(&[], &framer).unwrap(), Shape::new(&Fields::empty(), Arc::new(rules)));
    let decoded = blameless(decoder.decode(&Arc::new(empty), &all, &numbers))?;
    assert_eq!(decoded.records.len(), decoded.rows.num_rows());
    for (record, fault) in &decoded.rejected {
        assert!(!decoded.records.contains(record) && !fault.reason.starts_with("internal error"), "{}", fault.reason);
    }
    match &decoded.changes {
        Some(changes) => assert_eq!([changes.kinds.len(), changes.heading_of.len()], [decoded.records.len(); 2]),
        None => {
            let again = decoder.decode(&decoded.shape, &all, &decoded.records).unwrap();
            assert_eq!((&again.rows, &again.rejected[..]), (&decoded.rows, &[][..]));
        }
    }
    Some((records, decoded))
}

fn format(kind: FormatKind, options: &[(&str, &str)]) -> Format {
    Format::new(kind, &options.iter().map(|(key, value)| Entry::new(key, *value, Path::new(""))).collect()).unwrap()
}

fn is_empty(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().all(is_empty),
        Value::Object(members) => members.values().all(is_empty),
        other => other.is_null(),
    }
}

/// Whether `stored` says the same as `sent`, given that it may have widened, and that names ignore case.
fn holds(stored: &Value, sent: &Value) -> bool {
    match (stored, sent) {
        (Value::Null, _) => is_empty(sent),
        (Value::String(text), sent) if !sent.is_string() => serde_json::from_str(text).is_ok_and(|v| holds(&v, sent)),
        (Value::Number(a), Value::Number(b)) => match (a.as_i128(), b.as_i128()) {
            (Some(a), Some(b)) => a == b,
            (None, Some(b)) => a.as_f64().map(|a| a as i128) == Some(b),
            (_, None) => a.as_f64() == b.as_f64(),
        },
        (Value::Array(a), Value::Array(b)) => a.len() == b.len() && a.iter().zip(b).all(|(a, b)| holds(a, b)),
        (Value::Object(a), Value::Object(b)) => {
            let has = |name: &str, sent| {
                a.iter().any(|(own, stored)| freshet_api::types::same_name(own, name) && holds(stored, sent))
            };
            b.iter().all(|(name, sent)| is_empty(sent) || has(name, sent))
        }
        _ => stored == sent,
    }
}

/// Each stored row is also held against what `serde_json` makes of its record.
pub fn json(input: &[u8]) {
    let Some((records, decoded)) = read(&format(FormatKind::Json, &[]), input) else { return };
    let rows = json_rows(&decoded.rows).unwrap();
    for (number, record) in (0..).zip(records).filter(|(own, _)| decoded.rejected.iter().all(|(bad, _)| bad != own)) {
        let record = record.strip_prefix("\u{feff}".as_bytes()).unwrap_or(record);
        let sent = match serde_json::from_slice(record) {
            Ok(Value::Array(several)) => several,
            Ok(one) => vec![one],
            Err(_) if record.trim_ascii().is_empty() => Vec::new(),
            // Where serde refuses a number past DOUBLE, we keep its text.
            Err(cause) if cause.to_string().contains("out of range") => continue,
            Err(cause) => panic!("it was taken: {cause}"),
        };
        let stored: Vec<_> = rows.iter().zip(&decoded.records).filter(|(_, from)| **from == number).collect();
        assert_eq!(stored.len(), sent.len());
        for ((row, _), sent) in stored.into_iter().zip(sent) {
            assert!(sent.is_object() && holds(&serde_json::from_str(row).unwrap(), &sent), "{row} for {sent}");
        }
    }
}

pub fn csv(input: &[u8]) {
    let dialects: [&[_]; 2] = [&[], &[("csv.field-delimiter", ";"), ("csv.escape-character", "\\")]];
    for (records, decoded) in dialects.iter().filter_map(|options| read(&format(FormatKind::Csv, options), input)) {
        assert!(decoded.records.is_sorted_by(|a, b| a < b));
        for (number, record) in (0..).zip(records) {
            let is_rejected = decoded.rejected.iter().any(|(bad, _)| *bad == number);
            let text = record.strip_prefix("\u{feff}".as_bytes()).unwrap_or(record);
            let marks: Vec<_> = text.iter().filter(|byte| !byte.is_ascii_whitespace()).collect();
            let has_only_delimiters = marks.windows(2).all(|pair| pair[0] == pair[1]);
            assert!(decoded.records.contains(&number) || is_rejected || has_only_delimiters);
        }
    }
}

pub fn envelopes(input: &[u8]) {
    for kind in [FormatKind::Debezium, FormatKind::Canal, FormatKind::Maxwell, FormatKind::Ogg] {
        if let Some((_, decoded)) = read(&format(kind, &[]), input) {
            json_rows(&decoded.rows).unwrap();
        }
    }
}
