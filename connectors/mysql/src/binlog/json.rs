//! MySQL's binary JSON, as the very text that the server gives for it.

use base64::{Engine, prelude::BASE64_STANDARD};

use super::{
    bytes::Bytes,
    rows::{decimal_text, moment, time},
};
use crate::values::time_text;

/// The server allows 100.
const MAX_DEPTH: usize = 128;

pub fn text(document: &[u8]) -> Option<String> {
    let Some((kind, rest)) = document.split_first() else { return Some("null".into()) };
    let mut out = String::new();
    value(*kind, rest, 0, &mut out).map(|()| out)
}

fn string(bytes: &[u8], out: &mut String) -> Option<()> {
    out.push_str(&serde_json::to_string(std::str::from_utf8(bytes).ok()?).ok()?);
    Some(())
}

/// Bytes that follow their number, of which each byte has seven bits.
fn counted<'a>(bytes: &mut Bytes<'a>) -> Option<&'a [u8]> {
    let size = bytes.0.iter().take(5).position(|byte| byte & 0x80 == 0)? + 1;
    let length = bytes.take(size)?.iter().rfold(0, |length, byte| length << 7 | usize::from(byte & 0x7f));
    bytes.take(length)
}

/// The shortest digits, with an exponent only for very large and very small numbers.
fn double(value: f64) -> String {
    let scientific = format!("{value:e}");
    let (digits, exponent) = scientific.split_once('e').unwrap_or_default();
    let (count, point) = (digits.bytes().filter(u8::is_ascii_digit).count() as i32, exponent.parse().unwrap_or(0) + 1);
    match point > -15 && (point <= 15 || count > point) {
        true if count <= point => format!("{value}.0"),
        true => value.to_string(),
        false => scientific,
    }
}

fn container(bytes: &[u8], is_object: bool, size: usize, depth: usize, out: &mut String) -> Option<()> {
    let mut entries = Bytes(bytes);
    let (count, _) = (entries.little(size)? as usize, entries.little(size)?);
    let mut keys = Bytes(entries.take(if is_object { count.checked_mul(size + 2)? } else { 0 })?);
    out.push(if is_object { '{' } else { '[' });
    for index in 0..count {
        out.push_str(if index > 0 { ", " } else { "" });
        if is_object {
            let (offset, length) = (keys.little(size)? as usize, keys.little(2)? as usize);
            string(bytes.get(offset..offset + length)?, out)?;
            out.push_str(": ");
        }
        let (kind, slot) = (entries.little(1)? as u8, entries.take(size)?);
        let is_inline = matches!(kind, 4..=6) || (size == 4 && matches!(kind, 7 | 8));
        value(kind, if is_inline { slot } else { bytes.get(Bytes(slot).little(size)? as usize..)? }, depth + 1, out)?;
    }
    out.push(if is_object { '}' } else { ']' });
    Some(())
}

/// A value of one of the server's own types.
fn opaque(kind: u8, data: &[u8]) -> Option<String> {
    let mut bytes = Bytes(data);
    Some(match kind {
        246 => {
            let (precision, scale) = (bytes.little(1)? as usize, bytes.little(1)? as usize);
            decimal_text(&mut bytes, precision, scale)?
        }
        11 => format!("\"{}\"", time(bytes.little(8)? as i64, 6)),
        7 | 10 | 12 => {
            let packed = bytes.little(8)?;
            let own = moment(packed >> 24, packed as u32 & 0xff_ffff);
            let time =
                if kind == 10 { String::new() } else { format!(" {}", time_text(false, own.time, own.micros, 6)) };
            format!("\"{:04}-{:02}-{:02}{time}\"", own.date[0], own.date[1], own.date[2])
        }
        _ => {
            let lines: Vec<_> = data.chunks(57).map(|line| BASE64_STANDARD.encode(line)).collect();
            format!("\"base64:type{kind}:{}\"", lines.join("\\n"))
        }
    })
}

fn value(kind: u8, data: &[u8], depth: usize, out: &mut String) -> Option<()> {
    let mut bytes = Bytes(data);
    let text = match kind {
        _ if depth > MAX_DEPTH => return None,
        0..=3 => return container(data, kind < 2, if kind.is_multiple_of(2) { 2 } else { 4 }, depth, out),
        12 => return string(counted(&mut bytes)?, out),
        4 => (*["null", "true", "false"].get(bytes.little(1)? as usize)?).into(),
        5 => (bytes.little(2)? as i16).to_string(),
        7 => (bytes.little(4)? as i32).to_string(),
        9 => (bytes.little(8)? as i64).to_string(),
        6 | 8 | 10 => bytes.little(1 << (kind / 2 - 2))?.to_string(),
        11 => double(f64::from_bits(bytes.little(8)?)),
        15 => opaque(bytes.little(1)? as u8, counted(&mut bytes)?)?,
        _ => return None,
    };
    out.push_str(&text);
    Some(())
}
