//! Arrow values to JSON text as Flink spells it, straight from the arrays.

use std::{fmt::Debug, io::Write};

use arrow::{
    array::{Array, ArrayRef, AsArray, BinaryArray, BooleanArray, StringArray},
    buffer::NullBuffer,
    datatypes::*,
};
use base64::{Engine, prelude::BASE64_STANDARD};
use chrono::{Datelike, NaiveDate};
use freshet_api::types;

const MICROS_PER_DAY: i64 = 86_400_000_000;

pub struct Unwritable<'a> {
    pub column: &'a str,
    pub reason: &'static str,
}

/// The columns of a batch, or the fields of a `ROW`.
pub struct Members<'a>(Vec<Member<'a>>);

struct Member<'a> {
    name: &'a str,
    /// The name with its quotes and colon, and the comma before it.
    lead: Vec<u8>,
    column: Column<'a>,
}

impl<'a> Members<'a> {
    pub fn new(fields: &'a Fields, arrays: &'a [ArrayRef], separator: u8) -> Result<Self, Unwritable<'a>> {
        let member = |(index, (field, array)): (usize, (&'a FieldRef, &'a ArrayRef))| {
            let (name, mut lead) = (field.name().as_str(), if index == 0 { Vec::new() } else { vec![b','] });
            string(name, &mut lead);
            lead.push(b':');
            let column = Column::new(array, separator).map_err(|reason| Unwritable { column: name, reason })?;
            Ok(Member { name, lead, column })
        };
        fields.iter().zip(arrays).enumerate().map(member).collect::<Result<_, _>>().map(Self)
    }

    pub fn write(&self, row: usize, out: &mut Vec<u8>) -> Result<(), Unwritable<'a>> {
        out.push(b'{');
        for member in &self.0 {
            out.extend_from_slice(&member.lead);
            member.write(row, out)?;
        }
        out.push(b'}');
        Ok(())
    }

    /// The values that are not NULL at every level of `ROW`, end to end.
    pub fn write_values(&self, row: usize, out: &mut Vec<u8>) -> Result<(), Unwritable<'a>> {
        self.0.iter().filter(|member| !member.column.is_null(row)).try_for_each(|member| match &member.column.values {
            Values::Row(members) => members.write_values(row, out),
            _ => member.write(row, out),
        })
    }
}

impl<'a> Member<'a> {
    fn write(&self, row: usize, out: &mut Vec<u8>) -> Result<(), Unwritable<'a>> {
        self.column.write(row, out).map_err(|reason| Unwritable { column: self.name, reason })
    }
}

struct Column<'a> {
    nulls: Option<&'a NullBuffer>,
    values: Values<'a>,
}

enum Values<'a> {
    Bool(&'a BooleanArray),
    TinyInt(&'a [i8]),
    SmallInt(&'a [i16]),
    Int(&'a [i32]),
    BigInt(&'a [i64]),
    Float(&'a [f32]),
    Double(&'a [f64]),
    Decimal(&'a [i128], usize),
    Date(&'a [i32]),
    Timestamp { micros: &'a [i64], separator: u8, is_instant: bool },
    Text(&'a StringArray),
    Bytes(&'a BinaryArray),
    Row(Members<'a>),
    Array(&'a [i32], Box<Column<'a>>),
    Map(&'a [i32], Box<[Column<'a>; 2]>),
}

impl<'a> Column<'a> {
    fn new(array: &'a ArrayRef, separator: u8) -> Result<Self, &'static str> {
        let values = match array.data_type() {
            DataType::Boolean => Values::Bool(array.as_boolean()),
            DataType::Int8 => Values::TinyInt(array.as_primitive::<Int8Type>().values()),
            DataType::Int16 => Values::SmallInt(array.as_primitive::<Int16Type>().values()),
            DataType::Int32 => Values::Int(array.as_primitive::<Int32Type>().values()),
            DataType::Int64 => Values::BigInt(array.as_primitive::<Int64Type>().values()),
            DataType::Float32 => Values::Float(array.as_primitive::<Float32Type>().values()),
            DataType::Float64 => Values::Double(array.as_primitive::<Float64Type>().values()),
            DataType::Decimal128(_, scale @ 0..) => {
                Values::Decimal(array.as_primitive::<Decimal128Type>().values(), *scale as usize)
            }
            DataType::Date32 => Values::Date(array.as_primitive::<Date32Type>().values()),
            DataType::Timestamp(TimeUnit::Microsecond, zone) => {
                let micros = array.as_primitive::<TimestampMicrosecondType>().values();
                Values::Timestamp { micros, separator, is_instant: zone.is_some() }
            }
            DataType::Utf8 => Values::Text(array.as_string()),
            DataType::Binary => Values::Bytes(array.as_binary()),
            DataType::Struct(fields) => {
                Values::Row(Members::new(fields, array.as_struct().columns(), separator).map_err(|why| why.reason)?)
            }
            DataType::List(_) => {
                let list = array.as_list::<i32>();
                Values::Array(list.value_offsets(), Box::new(Self::new(list.values(), separator)?))
            }
            DataType::Map(entry, _) if types::map_parts(entry).is_some_and(|(key, _)| !key.data_type().is_nested()) => {
                let map = array.as_map();
                let parts = [Self::new(map.keys(), separator)?, Self::new(map.values(), separator)?];
                Values::Map(map.value_offsets(), Box::new(parts))
            }
            DataType::Map(..) => return Err("the keys of a MAP cannot be of a nested type"),
            _ => return Err("its type is not one that tables store"),
        };
        Ok(Self { nulls: array.nulls(), values })
    }

    fn is_null(&self, row: usize) -> bool {
        self.nulls.is_some_and(|nulls| nulls.is_null(row))
    }

    fn write(&self, row: usize, out: &mut Vec<u8>) -> Result<(), &'static str> {
        match &self.values {
            _ if self.is_null(row) => out.extend_from_slice(b"null"),
            Values::Bool(values) => out.extend_from_slice(if values.value(row) { b"true" } else { b"false" }),
            Values::TinyInt(values) => integer(values[row].into(), out),
            Values::SmallInt(values) => integer(values[row].into(), out),
            Values::Int(values) => integer(values[row].into(), out),
            Values::BigInt(values) => integer(values[row], out),
            Values::Float(values) => float(values[row], out),
            Values::Double(values) => float(values[row], out),
            Values::Decimal(values, scale) => decimal(values[row], *scale, out),
            Values::Date(values) => {
                out.push(b'"');
                date(values[row].into(), out)?;
                out.push(b'"');
            }
            Values::Timestamp { micros, separator, is_instant } => {
                out.push(b'"');
                date(micros[row].div_euclid(MICROS_PER_DAY), out)?;
                out.push(*separator);
                time(micros[row].rem_euclid(MICROS_PER_DAY) as u64, out);
                out.extend_from_slice(if *is_instant { b"Z\"" } else { b"\"" });
            }
            Values::Text(values) => string(values.value(row), out),
            Values::Bytes(values) => {
                out.push(b'"');
                out.extend_from_slice(BASE64_STANDARD.encode(values.value(row)).as_bytes());
                out.push(b'"');
            }
            Values::Row(members) => members.write(row, out).map_err(|why| why.reason)?,
            Values::Array(offsets, items) => enclose(b"[]", offsets, row, out, |item, out| items.write(item, out))?,
            Values::Map(offsets, parts) => enclose(b"{}", offsets, row, out, |entry, out| {
                let start = out.len();
                parts[0].write(entry, out)?;
                if out[start] != b'"' {
                    out.insert(start, b'"');
                    out.push(b'"');
                }
                out.push(b':');
                parts[1].write(entry, out)
            })?,
        }
        Ok(())
    }
}

fn enclose(
    brackets: &[u8; 2],
    offsets: &[i32],
    row: usize,
    out: &mut Vec<u8>,
    write: impl Fn(usize, &mut Vec<u8>) -> Result<(), &'static str>,
) -> Result<(), &'static str> {
    out.push(brackets[0]);
    for item in offsets[row]..offsets[row + 1] {
        if item > offsets[row] {
            out.push(b',');
        }
        write(item as usize, out)?;
    }
    out.push(brackets[1]);
    Ok(())
}

/// With zeros in front, up to a `width` of at most 20.
fn digits(mut value: u64, width: usize, out: &mut Vec<u8>) {
    let (mut text, mut start) = ([b'0'; 20], 20);
    while value > 0 {
        start -= 1;
        text[start] += (value % 10) as u8;
        value /= 10;
    }
    out.extend_from_slice(&text[start.min(20 - width)..]);
}

fn integer(value: i64, out: &mut Vec<u8>) {
    if value < 0 {
        out.push(b'-');
    }
    digits(value.unsigned_abs(), 1, out);
}

fn decimal(unscaled: i128, scale: usize, out: &mut Vec<u8>) {
    if unscaled < 0 {
        out.push(b'-');
    }
    match u64::try_from(unscaled.unsigned_abs()) {
        Ok(small) if scale < 20 => digits(small, scale + 1, out),
        _ => drop(write!(out, "{:01$}", unscaled.unsigned_abs(), scale + 1)),
    }
    if scale > 0 {
        out.insert(out.len() - scale, b'.');
    }
}

/// JSON has no NaN or infinity, so those are the strings that Java reads.
fn float(value: impl Into<f64> + Debug + Copy, out: &mut Vec<u8>) {
    match value.into() {
        wide if wide.is_finite() => drop(write!(out, "{value:?}")),
        f64::INFINITY => out.extend_from_slice(br#""Infinity""#),
        f64::NEG_INFINITY => out.extend_from_slice(br#""-Infinity""#),
        _ => out.extend_from_slice(br#""NaN""#),
    }
}

fn date(days: i64, out: &mut Vec<u8>) -> Result<(), &'static str> {
    let date = i32::try_from(days).ok().and_then(NaiveDate::from_epoch_days);
    let date = date.filter(|date| (0..=9999).contains(&date.year())).ok_or("a value's year is not from 0 to 9999")?;
    digits(date.year() as u64, 4, out);
    for part in [date.month(), date.day()] {
        out.push(b'-');
        digits(part.into(), 2, out);
    }
    Ok(())
}

fn time(micros: u64, out: &mut Vec<u8>) {
    let (seconds, fraction) = (micros / 1_000_000, micros % 1_000_000);
    digits(seconds / 3600, 2, out);
    for part in [seconds / 60 % 60, seconds % 60] {
        out.push(b':');
        digits(part, 2, out);
    }
    if fraction > 0 {
        out.push(b'.');
        digits(fraction, 6, out);
        while out.pop_if(|digit| *digit == b'0').is_some() {}
    }
}

fn string(text: &str, out: &mut Vec<u8>) {
    let is_special = |byte: &u8| (*byte < b' ') | (*byte == b'"') | (*byte == b'\\');
    out.push(b'"');
    // Without an early exit the test is vectorized, and most strings pass it.
    if !text.as_bytes().iter().fold(false, |found, byte| found | is_special(byte)) {
        out.extend_from_slice(text.as_bytes());
    } else {
        for byte in text.bytes() {
            match byte {
                b'"' | b'\\' => out.extend_from_slice(&[b'\\', byte]),
                b'\n' => out.extend_from_slice(br"\n"),
                b'\r' => out.extend_from_slice(br"\r"),
                b'\t' => out.extend_from_slice(br"\t"),
                ..b' ' => drop(write!(out, "\\u{byte:04x}")),
                _ => out.push(byte),
            }
        }
    }
    out.push(b'"');
}
