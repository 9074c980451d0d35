//! Avro's binary encoding to JSON.

use std::fmt::Write;

use base64::{Engine, prelude::BASE64_STANDARD};
use freshet_api::types::render::quote;

use super::schema::{Encoding, Schema};
use crate::typing::Spelling;

/// Deeper than any limit on records, and shallow enough for the stack.
const DEPTH: usize = 600;
/// Nulls and empty records take no bytes, so a short message can describe a vast value.
const SMALL_ENOUGH: usize = 1 << 20;
const MOST_GROWTH: usize = 256;

struct Transcoder<'a> {
    schema: &'a Schema,
    input: &'a [u8],
    out: String,
    limit: usize,
}

pub fn to_json(schema: &Schema, value: &[u8]) -> Result<String, String> {
    let (out, limit) = (String::with_capacity(value.len() * 4), SMALL_ENOUGH + value.len() * MOST_GROWTH);
    let mut transcoder = Transcoder { schema, input: value, out, limit };
    let outcome = transcoder.value(schema.root, DEPTH);
    let outcome =
        outcome.and_then(|()| if transcoder.input.is_empty() { Ok(()) } else { Err("bytes follow the value".into()) });
    outcome
        .map(|()| transcoder.out)
        .map_err(|why| format!("the record does not fit its Avro schema {}: {why}", schema.id))
}

const CUT_SHORT: &str = "it ends in the middle of a value";

impl<'a> Transcoder<'a> {
    fn take(&mut self, count: usize) -> Result<&'a [u8], String> {
        Ok(self.input.split_off(..count).ok_or(CUT_SHORT)?)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], String> {
        Ok(*self.take(N)?.first_chunk().ok_or(CUT_SHORT)?)
    }

    fn long(&mut self) -> Result<i64, String> {
        let mut zigzag = 0u64;
        for shift in (0..64).step_by(7) {
            let [byte] = self.array()?;
            zigzag |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 && (shift < 63 || byte < 2) {
                return Ok((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64));
            }
        }
        Err("a number has more than 64 bits".into())
    }

    fn sized(&mut self) -> Result<&'a [u8], String> {
        let size = usize::try_from(self.long()?).map_err(|_| "a length is negative")?;
        self.take(size)
    }

    fn string(&mut self) -> Result<(), String> {
        quote(std::str::from_utf8(self.sized()?).map_err(|_| "a string is not UTF-8")?, &mut self.out);
        Ok(())
    }

    fn bytes(&mut self, bytes: &[u8]) {
        self.out.push('"');
        BASE64_STANDARD.encode_string(bytes, &mut self.out);
        self.out.push('"');
    }

    fn float(&mut self, value: impl std::fmt::Debug + Into<f64> + Copy) {
        let quote = if value.into().is_finite() { "" } else { "\"" };
        let _ = write!(self.out, "{quote}{value:?}{quote}");
    }

    fn one_of<'c, T>(&mut self, choices: &'c [T]) -> Result<&'c T, String> {
        let index = self.long()?;
        usize::try_from(index)
            .ok()
            .and_then(|index| choices.get(index))
            .ok_or_else(|| format!("there is no choice {index}"))
    }

    fn blocks(
        &mut self,
        [open, close]: [char; 2],
        mut item: impl FnMut(&mut Self) -> Result<(), String>,
    ) -> Result<(), String> {
        self.out.push(open);
        let start = self.out.len();
        while let Some(count) = Some(self.long()?).filter(|count| *count != 0) {
            if count < 0 {
                // The block's size in bytes.
                self.long()?;
            }
            for _ in 0..count.unsigned_abs() {
                self.out.extend((self.out.len() > start).then_some(','));
                item(self)?;
            }
        }
        self.out.push(close);
        Ok(())
    }

    fn value(&mut self, node: usize, depth: usize) -> Result<(), String> {
        let (node, start) = (&self.schema.nodes[node], self.out.len());
        let depth = depth.checked_sub(1).filter(|_| start <= self.limit).ok_or("it is too deep or too large")?;
        match &node.encoding {
            Encoding::Null => self.out.push_str("null"),
            Encoding::Boolean => match self.array()? {
                [byte @ (0 | 1)] => self.out.push_str(if byte == 1 { "true" } else { "false" }),
                _ => return Err("a boolean is neither 0 nor 1".into()),
            },
            Encoding::Long => {
                let value = self.long()?;
                let _ = write!(self.out, "{value}");
            }
            Encoding::Float => self.array().map(|bytes| self.float(f32::from_le_bytes(bytes)))?,
            Encoding::Double => self.array().map(|bytes| self.float(f64::from_le_bytes(bytes)))?,
            Encoding::Bytes => self.sized().map(|bytes| self.bytes(bytes))?,
            Encoding::Fixed(size) => self.take(*size).map(|bytes| self.bytes(bytes))?,
            Encoding::String => self.string()?,
            Encoding::Enum(symbols) => self.one_of(symbols).map(|symbol| self.out.push_str(symbol))?,
            Encoding::Union(branches) => self.one_of(branches).and_then(|branch| self.value(*branch, depth))?,
            Encoding::Array(items) => self.blocks(['[', ']'], |this| this.value(*items, depth))?,
            Encoding::Map(values) => self.blocks(['{', '}'], |this| {
                this.string()?;
                this.out.push(':');
                this.value(*values, depth)
            })?,
            Encoding::Record(fields) => {
                self.out.push('{');
                for (index, (name, field)) in fields.iter().enumerate() {
                    self.out.extend([if index > 0 { "," } else { "" }, name, ":"]);
                    self.value(*field, depth)?;
                }
                self.out.push('}');
            }
        }
        if !matches!(node.spelling, Spelling::Plain) {
            let written = self.out.split_off(start);
            node.spelling.respell(&written, &mut self.out)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn json(schema: &str, value: &[u8]) -> Result<String, String> {
        to_json(&Schema::new(1, &[schema.into()])?, value)
    }

    #[test]
    fn blocks_may_come_with_their_size() {
        assert_eq!(json(r#"{"type":"array","items":"long"}"#, &[3, 4, 2, 1, 2, 127, 0]).unwrap(), "[1,-1,-64]");
    }

    #[test]
    fn a_damaged_or_vast_value_is_refused() {
        let huge_count = [0xfe, 0xff, 0xff, 0xff, 0xff, 0xff, 0x7f, 0];
        let endless = r#"{"type":"record","name":"R","fields":[{"name":"r","type":"R"}]}"#;
        for (schema, value, why) in [
            (r#""string""#, &[4, b'a'][..], "ends in the middle"),
            (r#""string""#, &[1], "negative"),
            (r#""long""#, &[0xff; 11], "64 bits"),
            (r#""long""#, &[2, 2], "bytes follow"),
            (r#"["null","long"]"#, &[4], "no choice 2"),
            (r#"{"type":"array","items":"null"}"#, &huge_count, "too large"),
            (endless, &[], "too deep"),
        ] {
            assert!(json(schema, value).unwrap_err().contains(why), "{schema}");
        }
    }
}
