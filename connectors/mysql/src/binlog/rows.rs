//! The values in a rows event.

use freshet_api::{Error, Result, change::ChangeKind};
use freshet_database::{Cell, RowsBuilder};

use super::{bytes::Bytes, json, table_map::TableMap};
use crate::{
    charset::Charset,
    values::{Moment, push_text, time_text},
};

/// A `prefix` is the size of a value's length, and a temporal type has its digits after the point.
pub enum Codec {
    Integer { size: usize, is_unsigned: bool },
    Year,
    Float,
    Double,
    Decimal { precision: usize, scale: usize },
    Bits(usize),
    Date,
    DateTime(usize),
    Timestamp(usize),
    Time(usize),
    Text { prefix: usize, charset: Charset },
    Bytes { prefix: usize, padded_to: usize },
    Json { prefix: usize },
    Enum { size: usize, labels: Vec<String> },
    Set { size: usize, labels: Vec<String> },
}

/// Gives each group of a decimal's digits with how many it has, and returns whether the decimal is negative.
fn decimal_groups(bytes: &mut Bytes, precision: usize, scale: usize, mut take: impl FnMut(u64, usize)) -> Option<bool> {
    let (whole, is_negative) = (precision.checked_sub(scale)?, *bytes.0.first()? & 0x80 == 0);
    let groups = [whole % 9].into_iter().chain(std::iter::repeat_n(9, whole / 9 + scale / 9)).chain([scale % 9]);
    for (index, digits) in groups.filter(|digits| *digits > 0).enumerate() {
        let size = [0, 1, 1, 2, 2, 3, 3, 4, 4, 4][digits];
        let sign = if index == 0 { 0x80 << (8 * (size - 1)) } else { 0 };
        take(bytes.big(size)? ^ sign ^ if is_negative { (1 << (8 * size)) - 1 } else { 0 }, digits);
    }
    Some(is_negative)
}

pub fn decimal_text(bytes: &mut Bytes, precision: usize, scale: usize) -> Option<String> {
    let mut digits = String::new();
    let is_negative = decimal_groups(bytes, precision, scale, |group, count| digits += &format!("{group:0count$}"))?;
    let (whole, fraction) = digits.split_at_checked(precision - scale)?;
    let whole = Some(whole.trim_start_matches('0')).filter(|whole| !whole.is_empty()).unwrap_or("0");
    Some(format!("{}{whole}{}{fraction}", if is_negative { "-" } else { "" }, if scale > 0 { "." } else { "" }))
}

fn micros(bytes: &mut Bytes, digits: usize) -> Option<u32> {
    let size = digits.div_ceil(2).min(3);
    Some(bytes.big(size)? as u32 * 100u32.pow(3 - size as u32))
}

/// From the bits of a `DATETIME`, without its fraction.
pub fn moment(packed: u64, micros: u32) -> Moment {
    let field = |shift: u32, bits: u32| (packed >> shift) as u32 & ((1 << bits) - 1);
    let months = field(22, 17);
    Moment { date: [months / 13, months % 13, field(17, 5)], time: [field(12, 5), field(6, 6), field(0, 6)], micros }
}

/// From the bits of a `TIME`, with 24 for its fraction.
pub fn time(packed: i64, digits: usize) -> String {
    let field = |shift: u32, bits: u32| (packed.unsigned_abs() >> shift) as u32 & ((1 << bits) - 1);
    time_text(packed < 0, [field(36, 10), field(30, 6), field(24, 6)], field(0, 24), digits)
}

impl Codec {
    #[inline]
    fn push(&self, bytes: &mut Bytes, out: &mut RowsBuilder, column: usize) -> Option<()> {
        match self {
            Self::Integer { size: 8, is_unsigned: true } => out.push(column, &Cell::Decimal(bytes.little(8)?.into())),
            Self::Integer { size, is_unsigned: true } => out.push(column, &Cell::Integer(bytes.little(*size)? as i64)),
            Self::Integer { size, .. } => {
                let unused = 64 - 8 * size;
                out.push(column, &Cell::Integer((bytes.little(*size)? as i64) << unused >> unused));
            }
            Self::Year => out.push(
                column,
                &Cell::Integer(Some(bytes.little(1)? as i64).filter(|year| *year > 0).map_or(0, |year| year + 1900)),
            ),
            Self::Float => out.push(column, &Cell::Float(f32::from_bits(bytes.little(4)? as u32))),
            Self::Double => out.push(column, &Cell::Double(f64::from_bits(bytes.little(8)?))),
            Self::Decimal { precision: precision @ ..=38, scale } => {
                let mut value = 0i128;
                let add = |group, digits| {
                    value = value.saturating_mul(10i128.pow(digits as u32)).saturating_add(i128::from(group))
                };
                let is_negative = decimal_groups(bytes, *precision, *scale, add)?;
                out.push(column, &Cell::Decimal(if is_negative { -value } else { value }));
            }
            Self::Decimal { precision, scale } => {
                out.push(column, &Cell::Text(&decimal_text(bytes, *precision, *scale)?))
            }
            Self::Bits(64) => out.push(column, &Cell::Decimal(bytes.big(8)?.into())),
            Self::Bits(count) => out.push(column, &Cell::Integer(bytes.big(count.div_ceil(8))? as i64)),
            Self::Date => {
                let packed = bytes.little(3)? as u32;
                Moment { date: [packed >> 9, packed >> 5 & 15, packed & 31], time: [0; 3], micros: 0 }
                    .push(out, column, false);
            }
            Self::DateTime(digits) => moment(bytes.big(5)?, micros(bytes, *digits)?).push(out, column, true),
            Self::Timestamp(digits) => match bytes.big(4)? as i64 * 1_000_000 + i64::from(micros(bytes, *digits)?) {
                0 => out.push(column, &Cell::Null),
                instant => out.push(column, &Cell::Integer(instant)),
            },
            // All its bytes are one number, with half its range added.
            Self::Time(digits) => {
                let size = digits.div_ceil(2).min(3);
                let signed = bytes.big(3 + size)? as i64 - (1 << (23 + 8 * size));
                let (seconds, fraction) = (signed.abs() >> (8 * size), signed.abs() & ((1 << (8 * size)) - 1));
                let packed = seconds << 24 | (fraction * 100i64.pow(3 - size as u32));
                out.push(column, &Cell::Text(&time(packed * signed.signum(), *digits)));
            }
            Self::Text { prefix, charset } => push_text(out, column, bytes.counted(*prefix)?, *charset),
            Self::Bytes { prefix, padded_to } => match bytes.counted(*prefix)? {
                short if short.len() < *padded_to => {
                    out.push(column, &Cell::Bytes(&[short, &vec![0; padded_to - short.len()]].concat()))
                }
                whole => out.push(column, &Cell::Bytes(whole)),
            },
            Self::Json { prefix } => match json::text(bytes.counted(*prefix)?) {
                Some(text) => out.push(column, &Cell::Text(&text)),
                None => out.push_fault(column, "the JSON value cannot be decoded"),
            },
            // Zero is what the server stores for a value that is not in the list.
            Self::Enum { size, labels } => match bytes.little(*size)?.checked_sub(1) {
                Some(index) => out.push(column, &Cell::Text(labels.get(index as usize)?)),
                None => out.push(column, &Cell::Text("")),
            },
            Self::Set { size, labels } => {
                let bits = bytes.little(*size)?;
                let members = labels.iter().take(64).enumerate().filter(|(bit, _)| bits >> bit & 1 == 1);
                out.push(column, &Cell::Text(&members.map(|(_, label)| &**label).collect::<Vec<_>>().join(",")));
            }
        }
        Some(())
    }
}

impl TableMap {
    fn push_image(&self, bytes: &mut Bytes, out: &mut RowsBuilder) -> Option<()> {
        let nulls = bytes.take(self.codecs.len().div_ceil(8))?;
        for (index, (codec, column)) in self.codecs.iter().enumerate() {
            match (column, nulls[index / 8] >> (index % 8) & 1 == 1) {
                (Some(column), true) => out.push(*column, &Cell::Null),
                (Some(column), false) => codec.push(bytes, out, *column)?,
                (None, true) => {}
                (None, false) => {
                    _ = bytes.take(if let Codec::Integer { size, .. } = codec { *size } else { return None })?
                }
            }
        }
        Some(())
    }

    /// Each record has an image of each of `kinds`. `event` starts at the number of columns.
    pub fn push_rows(
        &self,
        event: &[u8],
        kinds: &[ChangeKind],
        is_compressed: bool,
        at_micros: i64,
        out: &mut RowsBuilder,
    ) -> Result<()> {
        let (mut bytes, damaged) = (Bytes(event), || Error::new("its rows in the log cannot be decoded"));
        let count = bytes.packed().filter(|count| *count == self.codecs.len() as u64).ok_or_else(damaged)? as usize;
        for _ in kinds {
            let present = bytes.take(count.div_ceil(8)).ok_or_else(damaged)?;
            if !(0..count).all(|index| present[index / 8] >> (index % 8) & 1 == 1) {
                return Err(Error::new("the log leaves some of its columns out")
                    .hint("set binlog_row_image to FULL, in every session"));
            }
        }
        let inflated = is_compressed.then(|| Bytes(bytes.0).inflated().ok_or_else(damaged)).transpose()?;
        let mut bytes = inflated.as_deref().map_or(bytes, Bytes);
        while !bytes.0.is_empty() {
            for kind in kinds {
                self.push_image(&mut bytes, out).ok_or_else(damaged)?;
                out.end_row(*kind, at_micros);
            }
        }
        Ok(())
    }
}
