//! Logical types, whose values are written as something else: a date as a count of days, a decimal as Base64.
//! Such a value is spelled out as plain JSON, and then decoded like any other.

use std::fmt::Write;

use arrow::datatypes::{DataType, Fields};
use base64::{Engine, prelude::BASE64_STANDARD};
use chrono::{DateTime, NaiveDate};
use freshet_api::{
    error::excerpt,
    shape::Shape,
    types::{self, parse, render::quote},
};
use num_bigint::BigInt;

use crate::{
    json::outline::{self, NULL},
    options::DECIMAL_ENCODING,
};

/// Postgres allows 16,383 digits after the point, and 131,072 before it.
const MOST_DIGITS: usize = 150_000;
/// From these microseconds on, Debezium means Postgres's infinity.
const INFINITY: u64 = 9_223_372_036_825_200_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DecimalEncoding {
    Base64,
    Text,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Spelling {
    Plain,
    Days,
    /// Since 1970, with this many digits of a second.
    Epoch {
        digits: u32,
        is_instant: bool,
    },
    /// A timestamp that is declared without a precision.
    UnstatedEpoch {
        is_instant: bool,
    },
    TimeOfDay {
        digits: u32,
    },
    /// Base64 of the unscaled value, or that together with a scale of its own.
    Decimal {
        scale: i64,
    },
    /// As `Decimal`, or perhaps as text.
    DeclaredDecimal {
        precision: u8,
        scale: i8,
        encoding: Option<DecimalEncoding>,
    },
    /// A local date or time with a `Z` after it.
    NeedlessZone,
    /// MySQL's dates, of which `0000-00-00` is none.
    MaybeZeroDate,
    /// Bytes as one character each.
    Latin1,
    Items(Box<Spelling>),
    Values(Box<Spelling>),
    Fields(Vec<(String, Spelling)>),
}

impl Spelling {
    pub fn of_fields(fields: impl IntoIterator<Item = (String, Self)>) -> Self {
        let special: Vec<_> = fields.into_iter().filter(|(_, spelling)| *spelling != Self::Plain).collect();
        if special.is_empty() { Self::Plain } else { Self::Fields(special) }
    }

    /// `container` is [`Spelling::Items`] or [`Spelling::Values`].
    pub fn within(self, container: fn(Box<Self>) -> Self) -> Self {
        if self == Self::Plain { self } else { container(Box::new(self)) }
    }

    /// How Debezium writes a row without a schema, going by the types that its columns have in the table.
    pub fn declared(shape: &Shape, encoding: Option<DecimalEncoding>) -> Self {
        fn of(data_type: &DataType, digits: Option<u8>, is_fixed: bool, encoding: Option<DecimalEncoding>) -> Spelling {
            let nested = |data_type| of(data_type, digits, is_fixed, encoding);
            match (data_type, digits) {
                (DataType::Date32, _) => Spelling::Days,
                (DataType::Timestamp(_, zone), None) => Spelling::UnstatedEpoch { is_instant: zone.is_some() },
                (DataType::Timestamp(_, zone), Some(digits)) => Spelling::Epoch {
                    digits: u32::from(digits.clamp(1, 9)).next_multiple_of(3),
                    is_instant: zone.is_some(),
                },
                // Without a scale or a declaration, the type was inferred from a large whole number.
                (&DataType::Decimal128(precision, scale), _) if is_fixed || scale > 0 => {
                    Spelling::DeclaredDecimal { precision, scale, encoding }
                }
                (DataType::List(element), _) => nested(element.data_type()).within(Spelling::Items),
                (DataType::Struct(fields), _) => {
                    Spelling::of_fields(fields.iter().map(|field| (field.name().clone(), nested(field.data_type()))))
                }
                _ => Spelling::Plain,
            }
        }
        Self::of_fields(shape.columns.iter().map(|column| {
            let digits = shape.rules.timestamp_digits.get(&column.name().to_lowercase()).copied();
            (column.name().clone(), of(column.data_type(), digits, shape.rules.is_fixed(column.name()), encoding))
        }))
    }

    /// How MySQL's own text is read into `columns`.
    pub fn with_zero_dates(columns: &Fields) -> Self {
        let dates = columns.iter().filter(|column| column.data_type().is_temporal());
        Self::of_fields(dates.map(|column| (column.name().clone(), Self::MaybeZeroDate)))
    }

    pub fn respelled(&self, value: &str) -> Result<String, String> {
        let mut plain = String::with_capacity(value.len() + 32);
        self.respell(value, &mut plain).map(|()| plain)
    }

    /// Appends the plain form of a JSON value. One that is not written as expected stays as it is.
    pub fn respell(&self, value: &str, out: &mut String) -> Result<(), String> {
        let (text, number) = (|| outline::string(value), || value.parse::<i64>().ok());
        match self {
            Self::Days if let Some(date) = number().and_then(date) => quote(&date.to_string(), out),
            Self::Epoch { digits, is_instant }
                if let Some(time) = number().and_then(|n| timestamp(n, *digits, *is_instant)) =>
            {
                quote(&time, out);
            }
            Self::UnstatedEpoch { is_instant } if let Some(count) = number() => {
                // Read in another unit, such a count lies in the 1970s or after the year 5000.
                if !(10u64.pow(14)..10u64.pow(17)).contains(&count.unsigned_abs()) {
                    return Err(format!(
                        "the unit of {count} is not stated; declare TIMESTAMP(3), (6) or (9) for milli-, micro- or nanoseconds"
                    ));
                }
                Self::Epoch { digits: 6, is_instant: *is_instant }.respell(value, out)?;
            }
            Self::TimeOfDay { digits } if let Some(count) = number() => time_of_day(count, *digits, out),
            Self::Decimal { .. } | Self::DeclaredDecimal { .. } if value.starts_with('{') => {
                let [scale, unscaled] = outline::pick(value, ["scale", "value"])?;
                let digits = scale.parse().ok().and_then(|scale| from_base64(&outline::string(unscaled)?, scale));
                out.push_str(digits.as_deref().unwrap_or(value));
            }
            Self::Decimal { scale } if let Some(digits) = text().and_then(|text| from_base64(&text, *scale)) => {
                out.push_str(&digits)
            }
            Self::DeclaredDecimal { precision, scale, encoding } if let Some(text) = text() => {
                out.push_str(declared_decimal(&text, *precision, *scale, *encoding)?.as_deref().unwrap_or(value));
            }
            Self::NeedlessZone if let Some(text) = text() => quote(text.trim_end_matches('Z'), out),
            Self::MaybeZeroDate if value.starts_with("\"0000-00-00") => out.push_str(NULL),
            Self::Latin1 if let Some(text) = text() => {
                let bytes: Result<Vec<_>, _> = text.chars().map(u8::try_from).collect();
                let bytes = bytes.map_err(|_| format!("`{}` is not one character for each byte", excerpt(&text)))?;
                quote(&BASE64_STANDARD.encode(bytes), out);
            }
            Self::Items(spelling) if value.starts_with('[') => {
                let items = outline::items(value)?.into_iter().map(|item| spelling.respelled(item));
                let _ = write!(out, "[{}]", items.collect::<Result<Vec<_>, _>>()?.join(","));
            }
            Self::Values(spelling) if value.starts_with('{') => respell_members(value, |_| Some(spelling), out)?,
            Self::Fields(fields) if value.starts_with('{') => {
                let of = |name: &str| {
                    fields.iter().find(|(field, _)| types::same_name(field, name)).map(|(_, spelling)| spelling)
                };
                respell_members(value, of, out)?;
            }
            _ => out.push_str(value),
        }
        Ok(())
    }
}

fn respell_members<'a>(
    object: &str,
    of: impl Fn(&str) -> Option<&'a Spelling>,
    out: &mut String,
) -> Result<(), String> {
    let (mut copied, mut outcome) = (0, Ok(()));
    outline::each_member(object, |name, value| {
        if let Some(spelling) = of(&name).filter(|_| outcome.is_ok()) {
            let start = value.as_ptr().addr() - object.as_ptr().addr();
            out.push_str(&object[copied..start]);
            outcome = spelling.respell(value, out).map_err(|why| format!("`{name}`: {why}"));
            copied = start + value.len();
        }
    })?;
    out.push_str(&object[copied..]);
    outcome
}

fn date(days: i64) -> Option<NaiveDate> {
    NaiveDate::default().checked_add_signed(chrono::TimeDelta::try_days(days)?)
}

fn timestamp(count: i64, digits: u32, is_instant: bool) -> Option<String> {
    if count.unsigned_abs() >= INFINITY {
        return Some(if count < 0 { "-infinity" } else { "infinity" }.into());
    }
    let per_second = 10i64.pow(digits);
    let at = DateTime::from_timestamp(
        count.div_euclid(per_second),
        count.rem_euclid(per_second) as u32 * 10u32.pow(9 - digits),
    )?;
    Some(format!("{:?}{}", at.naive_utc(), if is_instant { "Z" } else { "" }))
}

/// MySQL's times can be negative, and longer than a day.
fn time_of_day(count: i64, digits: u32, out: &mut String) {
    let (seconds, fraction) = (count.unsigned_abs() / 10u64.pow(digits), count.unsigned_abs() % 10u64.pow(digits));
    let sign = if count < 0 { "-" } else { "" };
    let fraction = format!(".{fraction:0width$}", width = digits as usize);
    let fraction = fraction.trim_end_matches('0').trim_end_matches('.');
    let _ = write!(out, "\"{sign}{:02}:{:02}:{:02}{fraction}\"", seconds / 3600, seconds / 60 % 60, seconds % 60);
}

fn from_base64(text: &str, scale: i64) -> Option<String> {
    let bytes = BASE64_STANDARD.decode(text).ok().filter(|bytes| (1..MOST_DIGITS / 2).contains(&bytes.len()))?;
    let places = usize::try_from(scale.unsigned_abs()).ok().filter(|places| *places <= MOST_DIGITS)?;
    let unscaled = BigInt::from_signed_bytes_be(&bytes).to_string();
    let (sign, digits) = unscaled.split_at(usize::from(unscaled.starts_with('-')));
    if scale <= 0 {
        return Some(format!("{unscaled}{}", "0".repeat(if digits == "0" { 0 } else { places })));
    }
    let padded = "0".repeat((places + 1).saturating_sub(digits.len())) + digits;
    let (whole, fraction) = padded.split_at(padded.len() - places);
    Some(format!("{sign}{whole}.{fraction}"))
}

/// `None` if the string is to be read as text.
fn declared_decimal(
    text: &str,
    precision: u8,
    scale: i8,
    encoding: Option<DecimalEncoding>,
) -> Result<Option<String>, String> {
    let fits = |digits: &str| parse::decimal(digits, precision, scale).is_some();
    let is_number = text.parse::<f64>().is_ok() || text.eq_ignore_ascii_case("null");
    match (from_base64(text, scale.into()), encoding) {
        (_, Some(DecimalEncoding::Text)) => Ok(None),
        (Some(digits), None) if is_number && fits(&digits) => Err(format!(
            "`{text}` could be text, or {digits} as Base64; set '{}' to 'text' or 'base64'",
            DECIMAL_ENCODING.key
        )),
        (Some(_), None) if is_number => Ok(None),
        (digits, _) => Ok(digits),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decimals_keep_their_sign_and_scale() {
        let digits = [("AxY=", 2), ("/w==", 3), ("AA==", -2), ("AP//////////", 0), ("BQ==", -2)]
            .map(|(text, scale)| from_base64(text, scale));
        assert_eq!(digits.map(Option::unwrap), ["7.90", "-0.001", "0", "18446744073709551615", "500"]);
        assert_eq!([from_base64("", 0), from_base64("AQ==", i64::MAX)], [None, None]);
    }

    #[test]
    fn counts_before_1970_round_down() {
        let spelled = |spelling: Spelling, value: &str| spelling.respelled(value).unwrap();
        assert_eq!(spelled(Spelling::Epoch { digits: 3, is_instant: false }, "-1"), "\"1969-12-31T23:59:59.999\"");
        assert_eq!(spelled(Spelling::Days, "-1"), "\"1969-12-31\"");
        assert_eq!(spelled(Spelling::Days, &i64::MAX.to_string()), i64::MAX.to_string());
        assert_eq!(spelled(Spelling::TimeOfDay { digits: 6 }, "-3020399500000"), "\"-838:59:59.5\"");
    }
}
