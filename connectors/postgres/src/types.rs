//! Postgres's types, and their values from the text that snapshots and the log both have.

use arrow::datatypes::DataType;
use chrono::NaiveDate;
use freshet_api::{
    Result,
    types::{self, parse},
};
use freshet_database::{Cell, RowsBuilder};
use serde::{Deserialize, Serialize};

use crate::connection::Server;

const DAY: i64 = 86_400_000_000;
/// The days since 1970 of the first and the last date that all readers of a table can take.
const DAYS: [i64; 2] = [-719_162, 2_932_896];

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Boolean,
    Integer { bytes: u8 },
    Float,
    Double,
    Decimal { precision: u8, scale: i8 },
    Date,
    Timestamp,
    Instant,
    Bytes,
    Text,
    Array(Box<Kind>),
}

impl Kind {
    pub fn built_in(oid: u32, modifier: i32) -> Option<Self> {
        Some(match oid {
            16 => Self::Boolean,
            17 => Self::Bytes,
            21 => Self::Integer { bytes: 2 },
            23 => Self::Integer { bytes: 4 },
            20 | 26 => Self::Integer { bytes: 8 },
            700 => Self::Float,
            701 => Self::Double,
            1082 => Self::Date,
            1114 => Self::Timestamp,
            1184 => Self::Instant,
            25 | 114 | 1042 | 1043 | 2950 | 3802 => Self::Text,
            1700 if modifier < 4 => Self::Text,
            1700 => {
                // The scale has eleven bits and a sign.
                let (precision, scale) = ((modifier - 4) >> 16, (((modifier - 4) & 0x7ff) ^ 1024) - 1024);
                match (precision - scale.min(0)).max(scale) {
                    precision @ 1..=38 => Self::Decimal { precision: precision as u8, scale: scale.max(0) as i8 },
                    _ => Self::Text,
                }
            }
            _ => return None,
        })
    }

    /// Looks through domains. A type that has been dropped since is text.
    pub async fn of(server: &Server, oid: u32, modifier: i32) -> Result<Self> {
        if let Some(known) =
            Self::built_in(oid, modifier).or_else(|| server.kinds.lock().get(&(oid, modifier)).cloned())
        {
            return Ok(known);
        }
        let sql = format!(
            "SELECT own.typbasetype, own.typtypmod, element.oid FROM pg_type own
             LEFT JOIN pg_type element ON element.typarray = own.oid AND element.typdelim = ',' WHERE own.oid = {oid}"
        );
        let row = server.ask(&sql).await?.concat();
        let kind = match row.iter().map(|number| number.parse::<i64>().unwrap_or(0)).collect::<Vec<_>>()[..] {
            [base, modifier, _] if base > 0 => Box::pin(Self::of(server, base as u32, modifier as i32)).await?,
            [_, _, element] if element > 0 => match Box::pin(Self::of(server, element as u32, modifier)).await? {
                Self::Array(_) => Self::Text,
                element => Self::Array(Box::new(element)),
            },
            _ => Self::Text,
        };
        server.kinds.lock().insert((oid, modifier), kind.clone());
        Ok(kind)
    }

    pub fn data_type(&self) -> DataType {
        match self {
            Self::Boolean => DataType::Boolean,
            Self::Integer { bytes: 2 } => DataType::Int16,
            Self::Integer { bytes: 4 } => DataType::Int32,
            Self::Integer { .. } => DataType::Int64,
            Self::Float => DataType::Float32,
            Self::Double => DataType::Float64,
            Self::Decimal { precision, scale } => DataType::Decimal128(*precision, *scale),
            Self::Date => DataType::Date32,
            Self::Timestamp => types::TIMESTAMP,
            Self::Instant => types::timestamp_ltz(),
            Self::Bytes => DataType::Binary,
            Self::Text => DataType::Utf8,
            Self::Array(element) => types::array_of(element.data_type()),
        }
    }

    /// `None` for a value that the type cannot hold.
    #[inline]
    fn cell<'a>(&self, text: &'a str) -> Option<Cell<'a>> {
        Some(match self {
            Self::Text => Cell::Text(text),
            Self::Boolean => Cell::Flag(text == "t"),
            Self::Integer { .. } => Cell::Integer(text.parse().ok()?),
            Self::Float => Cell::Float(text.parse().ok()?),
            Self::Double => Cell::Double(text.parse().ok()?),
            Self::Decimal { precision, scale } => Cell::Decimal(parse::decimal(text, *precision, *scale)?),
            Self::Date => Cell::Integer(micros(text)?.div_euclid(DAY)),
            Self::Timestamp | Self::Instant => Cell::Integer(micros(text.strip_suffix("+00").unwrap_or(text))?),
            Self::Bytes | Self::Array(_) => return None,
        })
    }

    #[inline]
    pub fn push(&self, text: &str, out: &mut RowsBuilder, column: usize) {
        let pushed = match self {
            // Other bytes need not be text, so their column cannot become a STRING.
            Self::Bytes => {
                return match bytes(text) {
                    Some(bytes) => out.push(column, &Cell::Bytes(&bytes)),
                    None => out.push_fault(column, "the bytes are not in the hex format"),
                };
            }
            Self::Array(element) => items(text).and_then(|items| element.push_list(&items, out, column)),
            _ => self.cell(text).map(|cell| out.push(column, &cell)),
        };
        pushed.unwrap_or_else(|| out.push(column, &Cell::Misfit(text)));
    }

    fn push_list(&self, items: &[Option<String>], out: &mut RowsBuilder, column: usize) -> Option<()> {
        let decoded: Vec<_> =
            items.iter().map(|item| item.as_deref().filter(|_| *self == Self::Bytes).and_then(bytes)).collect();
        let cells = items.iter().zip(&decoded).map(|pair| match pair {
            (None, _) => Some(Cell::Null),
            (_, Some(bytes)) => Some(Cell::Bytes(bytes)),
            (Some(text), None) => self.cell(text),
        });
        out.push(column, &Cell::List(&cells.collect::<Option<Vec<_>>>()?));
        Some(())
    }
}

/// Of a date, with or without a time. The infinities are the first and the last moment of [`DAYS`].
#[inline]
fn micros(text: &str) -> Option<i64> {
    let number = |start: usize, length: usize| {
        let digits = text.as_bytes().get(start..start + length)?.iter();
        digits
            .map(|byte| byte.wrapping_sub(b'0'))
            .try_fold(0, |sum, digit| (digit < 10).then(|| sum * 10 + u32::from(digit)))
    };
    match text {
        "-infinity" => return Some(DAYS[0] * DAY),
        "infinity" => return Some((DAYS[1] + 1) * DAY - 1),
        _ if text.as_bytes().get(4) != Some(&b'-') => return None,
        _ => {}
    }
    let date = NaiveDate::from_ymd_opt(number(0, 4)? as i32, number(5, 2)?, number(8, 2)?)?;
    let seconds = if text.len() == 10 { 0 } else { number(11, 2)? * 3600 + number(14, 2)? * 60 + number(17, 2)? };
    let fraction = match text.len().checked_sub(20) {
        Some(digits @ 1..=6) => number(20, digits)? * 10u32.pow(6 - digits as u32),
        Some(_) => return None,
        None => 0,
    };
    Some(i64::from(date.to_epoch_days()) * DAY + i64::from(seconds) * 1_000_000 + i64::from(fraction))
}

fn bytes(text: &str) -> Option<Vec<u8>> {
    let digit = |byte: u8| char::from(byte).to_digit(16).map(|digit| digit as u8);
    text.strip_prefix("\\x")?
        .as_bytes()
        .chunks_exact(2)
        .map(|pair| Some(digit(pair[0])? << 4 | digit(pair[1])?))
        .collect()
}

/// `None` for an array of several dimensions, or one that does not start at 1.
pub fn items(text: &str) -> Option<Vec<Option<String>>> {
    let (mut rest, mut items) = (text.strip_prefix('{')?.strip_suffix('}')?.chars().peekable(), Vec::new());
    while let Some(first) = rest.next() {
        let mut item = String::new();
        if first == '"' {
            while let Some(next) = rest.next().filter(|next| *next != '"') {
                item.push(if next == '\\' { rest.next()? } else { next });
            }
        } else {
            item.push(Some(first).filter(|first| *first != '{')?);
            item.extend(std::iter::from_fn(|| rest.next_if(|next| *next != ',')));
        }
        items.push(Some(item).filter(|item| first == '"' || item != "NULL"));
        rest.next();
    }
    Some(items)
}
