//! Arrow's values in Postgres's text and binary forms. Nested values are `json`, and what has no counterpart is `text`.

use std::fmt::Write;

use arrow::{
    array::{Array, ArrayRef, AsArray, timezone::Tz},
    compute::{CastOptions, cast_with_options},
    datatypes::{
        DataType, Date32Type, Float32Type, Float64Type, Int16Type, Int32Type, Int64Type, Time64MicrosecondType,
        TimeUnit::Microsecond, TimestampMicrosecondType,
    },
    error::ArrowError,
};
use bytes::{BufMut, BytesMut};
use freshet_api::types::render::Renderer;
use pgwire::api::Type;

/// Postgres counts from the year 2000.
pub const EPOCH_DAYS: i32 = 10_957;
pub const EPOCH_MICROS: i64 = EPOCH_DAYS as i64 * 86_400_000_000;

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Text,
    Binary,
    /// For Freshet's own client.
    Json,
}

/// With the Arrow type that its values are first cast to.
pub fn postgres_type(data_type: &DataType) -> (Type, DataType) {
    use DataType::*;
    match data_type {
        Boolean => (Type::BOOL, Boolean),
        Int8 | Int16 | UInt8 => (Type::INT2, Int16),
        Int32 | UInt16 => (Type::INT4, Int32),
        Int64 | UInt32 => (Type::INT8, Int64),
        Float16 | Float32 => (Type::FLOAT4, Float32),
        Float64 => (Type::FLOAT8, Float64),
        Binary | LargeBinary | BinaryView | FixedSizeBinary(_) => (Type::BYTEA, LargeBinary),
        Date32 | Date64 => (Type::DATE, Date32),
        Time32(_) | Time64(_) => (Type::TIME, Time64(Microsecond)),
        Timestamp(_, None) => (Type::TIMESTAMP, Timestamp(Microsecond, None)),
        Timestamp(_, zone) => (Type::TIMESTAMPTZ, Timestamp(Microsecond, zone.clone())),
        Dictionary(_, values) => postgres_type(values),
        own if own.is_numeric() => (Type::NUMERIC, own.clone()),
        own if own.is_nested() => (Type::JSON, own.clone()),
        own => (Type::TEXT, own.clone()),
    }
}

/// `values` as [`Encoder`] takes them.
pub fn prepare(values: &ArrayRef, declared: &DataType, form: Form) -> Result<ArrayRef, ArrowError> {
    let wanted = if form == Form::Json { values.data_type().clone() } else { postgres_type(declared).1 };
    let is_rendered = wanted.is_nested() || wanted.is_null();
    cast_with_options(
        values,
        if is_rendered { values.data_type() } else { &wanted },
        &CastOptions { safe: false, ..Default::default() },
    )
}

pub struct Encoder<'a> {
    values: &'a dyn Array,
    renderer: Renderer<'a>,
    zone: Option<Tz>,
    form: Form,
}

impl<'a> Encoder<'a> {
    pub fn new(values: &'a dyn Array, form: Form) -> Result<Self, ArrowError> {
        let zone = match values.data_type() {
            DataType::Timestamp(_, Some(zone)) => Some(zone.parse()?),
            _ => None,
        };
        Ok(Self { values, renderer: Renderer::new(values)?, zone, form })
    }

    /// Appends one cell with its length.
    pub fn put(&self, row: usize, out: &mut BytesMut) -> Result<(), ArrowError> {
        let start = out.len();
        out.put_i32(-1);
        if self.renderer.is_null(row) {
            return Ok(());
        }
        match self.form {
            Form::Text => out.put_slice(self.text(row)?.as_bytes()),
            Form::Binary => self.put_binary(row, out)?,
            Form::Json => {
                let mut json = String::new();
                self.renderer.json(row, &mut json)?;
                out.put_slice(json.as_bytes());
            }
        }
        let size = (out.len() - start - 4) as u32;
        out[start..start + 4].copy_from_slice(&size.to_be_bytes());
        Ok(())
    }

    fn text(&self, row: usize) -> Result<String, ArrowError> {
        let (values, rendered) = (self.values, || self.renderer.text(row).map(Option::unwrap_or_default));
        Ok(match values.data_type() {
            DataType::Boolean => if values.as_boolean().value(row) { "t" } else { "f" }.into(),
            DataType::Float32 | DataType::Float64 => rendered()?.replace("inf", "Infinity"),
            DataType::LargeBinary => format!("\\x{}", hexadecimal(values.as_binary::<i64>().value(row))),
            DataType::Timestamp(..) => {
                let micros = values.as_primitive::<TimestampMicrosecondType>().value(row);
                let instant = chrono::DateTime::from_timestamp_micros(micros);
                let instant = instant.ok_or_else(|| ArrowError::CastError("a timestamp is out of range".into()))?;
                match &self.zone {
                    Some(zone) => {
                        let local = instant.with_timezone(zone).format("%Y-%m-%d %H:%M:%S%.f%::z").to_string();
                        // An offset's minutes and seconds are left out where they are zero.
                        (0..2).fold(&*local, |text, _| text.strip_suffix(":00").unwrap_or(text)).into()
                    }
                    None => instant.format("%Y-%m-%d %H:%M:%S%.f").to_string(),
                }
            }
            _ => rendered()?,
        })
    }

    fn put_binary(&self, row: usize, out: &mut BytesMut) -> Result<(), ArrowError> {
        let values = self.values;
        match values.data_type() {
            DataType::Boolean => out.put_u8(values.as_boolean().value(row).into()),
            DataType::Int16 => out.put_i16(values.as_primitive::<Int16Type>().value(row)),
            DataType::Int32 => out.put_i32(values.as_primitive::<Int32Type>().value(row)),
            DataType::Int64 => out.put_i64(values.as_primitive::<Int64Type>().value(row)),
            DataType::Float32 => out.put_f32(values.as_primitive::<Float32Type>().value(row)),
            DataType::Float64 => out.put_f64(values.as_primitive::<Float64Type>().value(row)),
            DataType::LargeBinary => out.put_slice(values.as_binary::<i64>().value(row)),
            DataType::Date32 => out.put_i32(values.as_primitive::<Date32Type>().value(row).saturating_sub(EPOCH_DAYS)),
            DataType::Time64(_) => out.put_i64(values.as_primitive::<Time64MicrosecondType>().value(row)),
            DataType::Timestamp(..) => {
                out.put_i64(values.as_primitive::<TimestampMicrosecondType>().value(row).saturating_sub(EPOCH_MICROS))
            }
            own if own.is_numeric() => put_numeric(&self.text(row)?, out),
            _ => out.put_slice(self.text(row)?.as_bytes()),
        }
        Ok(())
    }
}

pub fn hexadecimal(bytes: &[u8]) -> String {
    bytes.iter().fold(String::with_capacity(2 * bytes.len()), |mut text, byte| {
        let _ = write!(text, "{byte:02x}");
        text
    })
}

/// Digits to the base 10,000, after their count, the power of the first, the sign and the scale.
fn put_numeric(number: &str, out: &mut BytesMut) {
    let digits = number.trim_start_matches('-');
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    let (before, after) = (whole.len().next_multiple_of(4), fraction.len().next_multiple_of(4));
    let padded = format!("{whole:0>before$}{fraction:0<after$}");
    let group = |digits: &[u8]| digits.iter().fold(0, |sum, digit| sum * 10 + u16::from(digit & 15));
    let groups: Vec<_> = padded.as_bytes().chunks(4).map(group).collect();
    let first = groups.iter().position(|group| *group != 0);
    let kept =
        first.zip(groups.iter().rposition(|group| *group != 0)).map_or(&[][..], |(first, last)| &groups[first..=last]);
    out.put_u16(kept.len() as u16);
    out.put_i16(first.map_or(0, |first| (before / 4) as i16 - 1 - first as i16));
    out.put_u16(if number.starts_with('-') { 0x4000 } else { 0 });
    out.put_u16(fraction.len() as u16);
    kept.iter().for_each(|group| out.put_u16(*group));
}
