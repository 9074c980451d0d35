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
    let (mut framer, mut at, mut end, mut records) = (Framer::default(), 0, step.min(file.len()), Vec::new());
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
    assert_eq!(cut(format, file, 7 + file.len() / 8).map(|(_, records)| records).as_ref(), Some(&records));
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
        assert!(!decoded.records.contains(record) && !fault.reason.contains("internal error"), "{}", fault.reason);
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
    assert_eq!(decoded.records.len() + decoded.rejected.len(), records.len());
    for (row, record) in json_rows(&decoded.rows).unwrap().iter().zip(&decoded.records) {
        let record = records[*record as usize];
        match serde_json::from_slice::<Map<_, _>>(record.strip_prefix("\u{feff}".as_bytes()).unwrap_or(record)) {
            Ok(sent) => {
                let sent = sent.into();
                assert!(holds(&serde_json::from_str(row).unwrap(), &sent), "{row} for {sent}");
            }
            // Where serde refuses a number past DOUBLE, we keep its text.
            Err(cause) => assert!(cause.to_string().contains("out of range"), "{row}: {cause}"),
        }
    }
}

pub fn csv(input: &[u8]) {
    let dialects: [&[_]; 2] = [&[], &[("csv.field-delimiter", ";"), ("csv.escape-character", "\\")]];
    for (records, decoded) in dialects.iter().filter_map(|options| read(&format(FormatKind::Csv, options), input)) {
        assert_eq!(decoded.records.len() + decoded.rejected.len(), records.len());
    }
}

pub fn envelopes(input: &[u8]) {
    for kind in [FormatKind::Debezium, FormatKind::Canal, FormatKind::Maxwell, FormatKind::Ogg] {
        if let Some((_, decoded)) = read(&format(kind, &[]), input) {
            json_rows(&decoded.rows).unwrap();
        }
    }
}
