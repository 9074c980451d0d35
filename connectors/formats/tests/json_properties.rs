//! The JSON decoder against `serde_json`.
#![allow(clippy::unwrap_used)]

use std::sync::Arc;

use arrow::datatypes::Fields;
use freshet_api::{
    Options,
    shape::{Limits, Rules, Shape},
    source::Decoded,
    types::{Zone, convert, render::json_rows},
};
use freshet_formats::{Format, FormatKind, Frame, Framer, Input, Spans};
use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::{Map, Value};

fn json() -> Format {
    Format::new(FormatKind::Json, &Options::default()).unwrap()
}

fn empty_shape() -> Arc<Shape> {
    let rules = Rules::open(Limits::from_options(&Options::default()).unwrap(), Zone::parse("UTC").unwrap());
    Arc::new(Shape::new(&Fields::empty(), Arc::new(rules)))
}

fn decode(shape: &Arc<Shape>, records: &[Vec<u8>]) -> Decoded {
    let (mut spans, mut bytes) = (Spans::new(1 << 20), Vec::new());
    for record in records {
        spans.push(bytes.len(), record.len());
        bytes.extend(record);
    }
    let numbers: Vec<_> = (0..records.len() as u32).collect();
    json().decoder(&[], &Framer::default()).unwrap().decode(shape, &spans.over(bytes.into()), &numbers).unwrap()
}

fn object_of(values: impl Strategy<Value = Value>) -> impl Strategy<Value = Value> {
    let keys = prop::sample::select(vec!["a", "b", "ü\"\n", "a_key_longer_than_sixteen_bytes"]);
    prop::collection::vec((keys, values), 0..4).prop_map(|members| {
        members.into_iter().map(|(key, value)| (key.to_owned(), value)).collect::<Map<_, _>>().into()
    })
}

fn record() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        3 => Just(Value::Null),
        1 => any::<bool>().prop_map(Value::from),
        4 => (any::<i64>(), 0..64u32).prop_map(|(value, shift)| Value::from(value >> shift)),
        1 => any::<u64>().prop_map(Value::from),
        1 => prop::num::f64::NORMAL.prop_map(Value::from),
        2 => (any::<i64>(), 8..60u32, 1..9).prop_map(|(digits, shift, places)| Value::from((digits >> shift) as f64 / 10f64.powi(places))),
        2 => "(?s).{0,40}".prop_map(Value::from),
    ];
    object_of(leaf.prop_recursive(3, 16, 3, |inner| {
        prop_oneof![prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from), object_of(inner)]
    }))
}

fn is_empty(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().all(is_empty),
        Value::Object(members) => members.values().all(is_empty),
        other => other.is_null(),
    }
}

/// Whether `stored` says the same as `sent`, given that it may have widened to a string.
fn holds(stored: &Value, sent: &Value) -> bool {
    match (stored, sent) {
        (Value::Null, _) => is_empty(sent),
        (Value::String(text), sent) if !sent.is_string() => serde_json::from_str(text).is_ok_and(|v| holds(&v, sent)),
        (Value::Number(a), Value::Number(b)) if a.is_f64() && !b.is_f64() => {
            a.as_f64().map(|a| a as i128) == b.as_i128()
        }
        (Value::Array(a), Value::Array(b)) => a.len() == b.len() && a.iter().zip(b).all(|(a, b)| holds(a, b)),
        (Value::Object(a), Value::Object(b)) => a.keys().chain(b.keys()).all(|key| holds(&stored[key], &sent[key])),
        _ => stored == sent,
    }
}

fn rows(decoded: &Decoded) -> Vec<Value> {
    json_rows(&decoded.rows).unwrap().iter().map(|row| serde_json::from_str(row).unwrap()).collect()
}

fn texts(records: &[Value], pretty: bool) -> Vec<Vec<u8>> {
    records.iter().map(|record| if pretty { format!("{record:#}") } else { record.to_string() }.into()).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 500, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn every_value_arrives(records in prop::collection::vec(record(), 1..8), pretty in any::<bool>()) {
        let decoded = decode(&empty_shape(), &texts(&records, pretty));
        prop_assert_eq!(&decoded.rejected, &[]);
        prop_assert_eq!(decoded.rows.num_rows(), records.len());
        for (stored, sent) in rows(&decoded).iter().zip(&records) {
            prop_assert!(holds(stored, sent), "{stored} for {sent}");
        }
    }

    #[test]
    fn where_chunks_end_changes_neither_schema_nor_values(records in prop::collection::vec(record(), 2..8)) {
        let texts = texts(&records, false);
        let (mut shape, mut batches) = (empty_shape(), Vec::<arrow::array::RecordBatch>::new());
        for text in texts.chunks(1) {
            // A table answers this from its stored rows.
            let mut known = Shape::clone(&shape);
            for batch in &batches {
                let row = arrow::array::StructArray::from(batch.clone());
                freshet_api::types::widen::find_wide_integers(&row, &mut Vec::new(), &mut known.wide_integers);
            }
            let decoded = decode(&Arc::new(known), text);
            shape = decoded.shape;
            batches.push(decoded.rows);
            batches = batches.iter().map(|rows| convert::batch(rows, &shape.columns, &shape.rules.zone).unwrap()).collect();
        }
        prop_assert_eq!(&shape.columns, &decode(&empty_shape(), &texts).shape.columns);
        for (batch, sent) in batches.iter().zip(&records) {
            let stored: Value = serde_json::from_str(&json_rows(batch).unwrap()[0]).unwrap();
            prop_assert!(holds(&stored, sent), "{stored} for {sent}");
        }
    }

    #[test]
    fn a_damaged_record_is_judged_as_serde_does_and_harms_no_other(
        record in record(),
        at in any::<prop::sample::Index>(),
        byte in prop_oneof![any::<u8>(), prop::sample::select(&b"\"\\{}[],:0-.eu "[..])],
        insert in any::<bool>(),
    ) {
        let sound = record.to_string().into_bytes();
        let (mut damaged, at) = (sound.clone(), at.index(sound.len()));
        damaged.splice(at..at + usize::from(!insert), [byte]);
        let decoded = decode(&empty_shape(), &[sound.clone(), damaged.clone(), sound]);
        let stored = rows(&decoded);
        prop_assert!(holds(&stored[0], &record) && holds(stored.last().unwrap(), &record));
        match (serde_json::from_slice::<Map<_, _>>(&damaged), &decoded.rejected[..]) {
            (Ok(_), []) => prop_assert_eq!(stored.len(), 3),
            // Where serde keeps the last of two fields, we refuse to choose.
            (Ok(_), [(1, fault)]) => prop_assert!(fault.reason.contains("occurs twice"), "{}", fault.reason),
            (Err(_), [(1, _)]) => prop_assert_eq!(stored.len(), 2),
            // Where serde refuses a number past DOUBLE, we keep its text.
            (Err(cause), []) => prop_assert!(cause.to_string().contains("out of range"), "{cause}"),
            (_, other) => prop_assert!(false, "{other:?}"),
        }
    }

    #[test]
    fn a_file_gives_the_same_records_in_every_layout_however_it_arrives(
        records in prop::collection::vec(record(), 1..6),
        layout in 0..4,
        step in 1..200usize,
    ) {
        let (all, lines) = (Value::from(records.clone()), |pretty| texts(&records, pretty).join(&b"\r\n"[..]));
        let file = match layout {
            0 | 1 => lines(layout == 1),
            _ => texts(&[all], layout == 3).concat(),
        };
        let (mut framer, mut at, mut end, mut found) = (Framer::default(), 0, 0, Vec::new());
        loop {
            let input = if end == file.len() { Input::Ended } else { Input::Growing };
            match framer.next(&json(), &[], "file", &file[at..end], input).unwrap() {
                Frame::Record { size, taken } => {
                    found.push(serde_json::from_slice::<Value>(&file[at..at + size]).unwrap());
                    at += taken;
                }
                Frame::Skip(size) => at += size,
                Frame::Incomplete if end == file.len() => break,
                Frame::Incomplete => end = file.len().min(end + step),
            }
        }
        prop_assert_eq!(found, records);
    }
}
