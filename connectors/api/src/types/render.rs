//! Values to text and to JSON.

use std::fmt::Write;

use arrow::{
    array::{Array, AsArray, RecordBatch, StructArray},
    datatypes::{DataType, Float32Type, Float64Type},
    error::ArrowError,
    util::display::{ArrayFormatter, FormatOptions},
};
use base64::{Engine, prelude::BASE64_STANDARD};

type Render<'a> = Box<dyn Fn(usize, &mut String) -> Result<(), ArrowError> + 'a>;

/// Renders the values of one array.
pub struct Renderer<'a> {
    nulls: Option<arrow::buffer::NullBuffer>,
    text: Render<'a>,
    /// Whether the text is JSON as it stands.
    bare: bool,
    floating: bool,
}

impl<'a> Renderer<'a> {
    pub fn new(array: &'a dyn Array) -> Result<Self, ArrowError> {
        use DataType::*;
        let data_type = array.data_type();
        let text: Render<'a> = match data_type {
            Struct(_) => object(array.as_struct())?,
            List(_) => sequence(array.as_list::<i32>().values(), ranges(array.as_list::<i32>().value_offsets()))?,
            LargeList(_) => sequence(array.as_list::<i64>().values(), ranges(array.as_list::<i64>().value_offsets()))?,
            FixedSizeList(_, size) => {
                let size = *size as usize;
                sequence(array.as_fixed_size_list().values(), move |row| row * size..(row + 1) * size)?
            }
            Map(..) => map(array.as_map())?,
            Binary => base64(|row| array.as_binary::<i32>().value(row)),
            LargeBinary => base64(|row| array.as_binary::<i64>().value(row)),
            BinaryView => base64(|row| array.as_binary_view().value(row)),
            FixedSizeBinary(_) => base64(|row| array.as_fixed_size_binary().value(row)),
            Float32 => debug(|row| array.as_primitive::<Float32Type>().value(row)),
            Float64 => debug(|row| array.as_primitive::<Float64Type>().value(row)),
            Dictionary(..) if !array.as_any_dictionary().values().is_empty() => {
                let dictionary = array.as_any_dictionary();
                let (keys, values) = (dictionary.normalized_keys(), Renderer::new(dictionary.values())?);
                let text: Render<'a> = Box::new(move |row, out| (values.text)(keys[row], out));
                return Ok(Self { nulls: array.logical_nulls(), text, bare: values.bare, floating: values.floating });
            }
            _ => {
                let formatter = ArrayFormatter::try_new(array, &FormatOptions::new())?;
                Box::new(move |row, out| formatter.value(row).write(out))
            }
        };
        let bare = data_type.is_numeric() || data_type.is_nested() || *data_type == Boolean;
        Ok(Self { nulls: array.logical_nulls(), text, bare, floating: data_type.is_floating() })
    }

    pub fn is_null(&self, row: usize) -> bool {
        self.nulls.as_ref().is_some_and(|nulls| nulls.is_null(row))
    }

    /// The value as plain text, or `None` for NULL. Nested values are JSON, and bytes are Base64.
    pub fn text(&self, row: usize) -> Result<Option<String>, ArrowError> {
        if self.is_null(row) {
            return Ok(None);
        }
        let mut text = String::new();
        (self.text)(row, &mut text)?;
        Ok(Some(text))
    }

    pub fn json(&self, row: usize, out: &mut String) -> Result<(), ArrowError> {
        match self.text(row)? {
            None => out.push_str("null"),
            // JSON has no NaN or infinity, so those are quoted.
            Some(text) if self.bare && !(self.floating && text.ends_with(char::is_alphabetic)) => out.push_str(&text),
            Some(text) => quote(&text, out),
        }
        Ok(())
    }
}

/// Each row as a JSON object.
pub fn json_rows(rows: &RecordBatch) -> Result<Vec<String>, ArrowError> {
    let objects = StructArray::from(rows.clone());
    let renderer = Renderer::new(&objects)?;
    (0..rows.num_rows()).map(|row| Ok(renderer.text(row)?.unwrap_or_default())).collect()
}

/// One row as a JSON object, or else why it cannot be one.
pub fn json_row(rows: &RecordBatch, row: usize) -> String {
    json_rows(&rows.slice(row, 1)).map_or_else(|cause| cause.to_string(), |row| row.concat())
}

/// Bytes as text, with `\xNN` for each byte that is not UTF-8.
pub fn escape_bytes(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for run in bytes.utf8_chunks() {
        text.push_str(run.valid());
        text.extend(run.invalid().iter().map(|byte| format!("\\x{byte:02x}")));
    }
    text
}

/// Whether `text` may stand for other bytes than its own, if [`escape_bytes`] made it.
pub fn has_escaped_bytes(text: &str) -> bool {
    let is_high = |digits: &[u8]| matches!(digits, [b'8' | b'9' | b'a'..=b'f', b'0'..=b'9' | b'a'..=b'f', ..]);
    text.match_indices("\\x").any(|(at, _)| is_high(&text.as_bytes()[at + 2..]))
}

/// Appends `text` as a JSON string.
pub fn quote(text: &str, out: &mut String) {
    let _ = write!(out, "{}", serde_json::Value::from(text));
}

fn ranges<O: arrow::array::OffsetSizeTrait>(offsets: &[O]) -> impl Fn(usize) -> std::ops::Range<usize> + '_ {
    move |row| offsets[row].as_usize()..offsets[row + 1].as_usize()
}

fn base64<'a>(value: impl Fn(usize) -> &'a [u8] + 'a) -> Render<'a> {
    Box::new(move |row, out| {
        BASE64_STANDARD.encode_string(value(row), out);
        Ok(())
    })
}

/// `Debug` gives a float's shortest exact form, with an exponent where that is shorter.
fn debug<'a, T: std::fmt::Debug>(value: impl Fn(usize) -> T + 'a) -> Render<'a> {
    Box::new(move |row, out| {
        let _ = write!(out, "{:?}", value(row));
        Ok(())
    })
}

fn enclose(
    brackets: [char; 2],
    items: std::ops::Range<usize>,
    out: &mut String,
    item: impl Fn(usize, &mut String) -> Result<(), ArrowError>,
) -> Result<(), ArrowError> {
    out.push(brackets[0]);
    for index in items.clone() {
        if index > items.start {
            out.push(',');
        }
        item(index, out)?;
    }
    out.push(brackets[1]);
    Ok(())
}

fn object(array: &StructArray) -> Result<Render<'_>, ArrowError> {
    let values = array.columns().iter().map(|column| Renderer::new(column)).collect::<Result<Vec<_>, _>>()?;
    Ok(Box::new(move |row, out| {
        enclose(['{', '}'], 0..values.len(), out, |index, out| {
            quote(array.fields()[index].name(), out);
            out.push(':');
            values[index].json(row, out)
        })
    }))
}

fn sequence<'a>(
    values: &'a dyn Array,
    range: impl Fn(usize) -> std::ops::Range<usize> + 'a,
) -> Result<Render<'a>, ArrowError> {
    let values = Renderer::new(values)?;
    Ok(Box::new(move |row, out| enclose(['[', ']'], range(row), out, |index, out| values.json(index, out))))
}

fn map(array: &arrow::array::MapArray) -> Result<Render<'_>, ArrowError> {
    let (keys, values) = (Renderer::new(array.keys())?, Renderer::new(array.values())?);
    let range = ranges(array.value_offsets());
    Ok(Box::new(move |row, out| {
        enclose(['{', '}'], range(row), out, |index, out| {
            quote(&keys.text(index)?.unwrap_or_default(), out);
            out.push(':');
            values.json(index, out)
        })
    }))
}
