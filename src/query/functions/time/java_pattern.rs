//! Java's date patterns, such as `yyyy-MM-dd HH:mm`.

use std::fmt::Write;

use chrono::{
    Datelike, FixedOffset, NaiveDateTime, NaiveTime, Timelike,
    format::{DelayedFormat, Fixed, Item, Parsed, StrftimeItems, parse_and_remainder},
};

use super::moment::{DAY, MINUTE, Moment, Offsets, SECOND, calendar, micros, take_fraction, take_number};
use crate::query::functions::compiled::Pattern;

pub struct DatePattern(Vec<Piece>);

enum Piece {
    Literal(char),
    /// With its least number of digits.
    Number(Field, usize),
    Fraction(usize),
    Offset {
        separator: &'static str,
        zero_is_z: bool,
        always_minutes: bool,
    },
    /// Names, and the whole of a pattern in chrono's own syntax.
    Chrono(Vec<Item<'static>>),
}

#[derive(Clone, Copy)]
enum Field {
    Year,
    YearOfCentury,
    Quarter,
    Month,
    Day,
    DayOfYear,
    Hour0To23,
    Hour1To24,
    Hour0To11,
    Hour1To12,
    Minute,
    Second,
}

impl Pattern for DatePattern {
    /// A pattern with directives such as `%Y` is chrono's, as DataFusion's functions have it.
    fn compile(pattern: &str) -> Result<Self, String> {
        let has_directive = |text: &str| text.contains('%');
        let strftime = StrftimeItems::new(pattern).parse_to_owned().ok().filter(|_| has_directive(pattern));
        match strftime {
            Some(items) => Ok(Self(vec![Piece::Chrono(items)])),
            None if pattern.split('\'').step_by(2).any(has_directive) => {
                Err(format!("`{pattern}` is not a date pattern"))
            }
            None => pieces(pattern).map(Self),
        }
    }
}

fn pieces(pattern: &str) -> Result<Vec<Piece>, String> {
    let (mut pieces, mut characters, mut quoted) = (Vec::new(), pattern.chars().peekable(), false);
    while let Some(letter) = characters.next() {
        if letter == '\'' && characters.next_if_eq(&'\'').is_none() {
            quoted = !quoted;
            continue;
        }
        if quoted || !letter.is_ascii_alphabetic() {
            pieces.push(Piece::Literal(letter));
            continue;
        }
        let count = 1 + std::iter::from_fn(|| characters.next_if_eq(&letter)).count();
        let (number, name) = (|field| Piece::Number(field, count), |name| Piece::Chrono(vec![Item::Fixed(name)]));
        pieces.push(match (letter, count) {
            ('y' | 'u', 2) => number(Field::YearOfCentury),
            ('y' | 'u', _) => number(Field::Year),
            ('Q', 1..=2) => number(Field::Quarter),
            ('M' | 'L', 1..=2) => number(Field::Month),
            ('M' | 'L', 3) => name(Fixed::ShortMonthName),
            ('M' | 'L', 4) => name(Fixed::LongMonthName),
            ('d', 1..=2) => number(Field::Day),
            ('D', 1..=3) => number(Field::DayOfYear),
            ('E', 1..=3) => name(Fixed::ShortWeekdayName),
            ('E', 4) => name(Fixed::LongWeekdayName),
            ('a', 1) => name(Fixed::UpperAmPm),
            ('H', 1..=2) => number(Field::Hour0To23),
            ('k', 1..=2) => number(Field::Hour1To24),
            ('K', 1..=2) => number(Field::Hour0To11),
            ('h', 1..=2) => number(Field::Hour1To12),
            ('m', 1..=2) => number(Field::Minute),
            ('s', 1..=2) => number(Field::Second),
            ('S', 1..=9) => Piece::Fraction(count),
            ('Z' | 'x' | 'X', 1..=3) => Piece::Offset {
                separator: if letter != 'Z' && count == 3 { ":" } else { "" },
                zero_is_z: letter == 'X',
                always_minutes: letter == 'Z' || count > 1,
            },
            ('Y', _) => return Err(format!("`Y` in `{pattern}` is the year of the week; write `yyyy` for the year")),
            _ => return Err(format!("`{}` in `{pattern}` is not supported", letter.to_string().repeat(count))),
        });
    }
    Ok(pieces)
}

impl Field {
    #[inline]
    fn of(self, time: NaiveDateTime) -> u32 {
        match self {
            Self::Year => time.year().unsigned_abs(),
            Self::YearOfCentury => time.year().unsigned_abs() % 100,
            Self::Quarter => time.quarter(),
            Self::Month => time.month(),
            Self::Day => time.day(),
            Self::DayOfYear => time.ordinal(),
            Self::Hour0To23 => time.hour(),
            Self::Hour1To24 => (time.hour() + 23) % 24 + 1,
            Self::Hour0To11 => time.hour() % 12,
            Self::Hour1To12 => time.hour12().1,
            Self::Minute => time.minute(),
            Self::Second => time.second(),
        }
    }

    fn most_digits(self) -> usize {
        match self {
            Self::Year => 4,
            Self::DayOfYear => 3,
            _ => 2,
        }
    }

    fn set(self, parsed: &mut Parsed, value: i64) -> Option<()> {
        let outcome = match self {
            Self::Year => parsed.set_year(value),
            Self::YearOfCentury => parsed.set_year_mod_100(value),
            Self::Quarter => parsed.set_quarter(value),
            Self::Month => parsed.set_month(value),
            Self::Day => parsed.set_day(value),
            Self::DayOfYear => parsed.set_ordinal(value),
            Self::Hour0To23 | Self::Hour1To24 => parsed.set_hour(if value == 24 { 0 } else { value }),
            Self::Hour0To11 => parsed.set_hour12(if value == 0 { 12 } else { value }),
            Self::Hour1To12 => parsed.set_hour12(value),
            Self::Minute => parsed.set_minute(value),
            Self::Second => parsed.set_second(value),
        };
        outcome.ok()
    }
}

#[inline]
fn write_number(value: u32, least_digits: usize, out: &mut String) {
    let mut pair = |value: u32| [value / 10, value % 10].into_iter().for_each(|digit| out.push(digit_sign(digit)));
    match (least_digits, value) {
        (2, ..100) => pair(value),
        (4, ..10_000) => [value / 100, value % 100].into_iter().for_each(pair),
        _ => {
            let digits = value.checked_ilog10().unwrap_or(0) as usize + 1;
            out.extend(std::iter::repeat_n('0', least_digits.saturating_sub(digits)));
            let _ = write!(out, "{value}");
        }
    }
}

#[inline]
fn digit_sign(digit: u32) -> char {
    char::from(b'0' | (digit as u8 & 15))
}

impl DatePattern {
    #[inline]
    pub fn write(&self, moment: Moment, offsets: &Offsets, out: &mut String) -> Result<(), String> {
        let local = offsets.local(moment);
        let (time, offset) = (calendar(local), || local - offsets.instant(moment));
        for piece in &self.0 {
            match piece {
                Piece::Literal(character) => out.push(*character),
                Piece::Number(field, digits) => write_number(field.of(time), *digits, out),
                Piece::Fraction(digits) => {
                    write_number(time.nanosecond() / 10u32.pow(9 - *digits as u32), *digits, out)
                }
                Piece::Offset { zero_is_z: true, .. } if offset() == 0 => out.push('Z'),
                Piece::Offset { separator, always_minutes, .. } => {
                    let minutes = (offset() / MINUTE).unsigned_abs() as u32;
                    out.push(if offset() < 0 { '-' } else { '+' });
                    write_number(minutes / 60, 2, out);
                    if *always_minutes || !minutes.is_multiple_of(60) {
                        out.push_str(separator);
                        write_number(minutes % 60, 2, out);
                    }
                }
                Piece::Chrono(items) => {
                    let (date, clock) = (Some(time.date()), Some(time.time()));
                    let offset = FixedOffset::east_opt((offset() / SECOND) as i32);
                    let written = offset.and_then(|offset| {
                        DelayedFormat::new_with_offset(date, clock, &offset, items.iter()).write_to(out).ok()
                    });
                    written.ok_or_else(|| format!("{time} cannot be written in this pattern"))?;
                }
            }
        }
        Ok(())
    }

    /// Also returns what is left of `text` after the pattern.
    pub fn read<'a>(&self, mut text: &'a str) -> Option<(Moment, &'a str)> {
        let (mut parsed, mut is_end_of_day) = (Parsed::new(), false);
        for piece in &self.0 {
            match piece {
                Piece::Literal(space) if space.is_whitespace() => text = text.trim_start(),
                Piece::Literal(character) => text = text.strip_prefix(*character)?,
                Piece::Number(field, _) => {
                    text = text.trim_start();
                    let value = take_number(&mut text, field.most_digits())?;
                    is_end_of_day |= matches!((field, value), (Field::Hour0To23, 24));
                    field.set(&mut parsed, value.into())?;
                }
                Piece::Fraction(digits) => parsed.set_nanosecond(take_fraction(&mut text, *digits)?.into()).ok()?,
                Piece::Offset { .. } => parsed.set_offset(take_offset(&mut text)?).ok()?,
                Piece::Chrono(items) => text = parse_and_remainder(&mut parsed, text, items.iter()).ok()?,
            }
        }
        let offset = parsed.offset();
        let time = complete(parsed).filter(|time| (0..=9999).contains(&time.year()))?;
        let local = match is_end_of_day {
            true => (time.time() == NaiveTime::MIN).then(|| micros(time) + DAY)?,
            false => micros(time),
        };
        Some((offset.map_or(Moment::Local(local), |offset| Moment::Instant(local - i64::from(offset) * SECOND)), text))
    }
}

/// Takes `Z`, `+08`, `+0800` or `+08:00` off the front, as seconds.
fn take_offset(text: &mut &str) -> Option<i64> {
    let (sign, rest) = text.trim_start().split_at_checked(1)?;
    *text = rest;
    let sign = match sign {
        "Z" => return Some(0),
        "+" => 1,
        "-" => -1,
        _ => return None,
    };
    let hours = take_number(text, 2).filter(|hours| *hours < 24)?;
    *text = text.strip_prefix(':').unwrap_or(text);
    let minutes = Some(take_number(text, 2).unwrap_or(0)).filter(|minutes| *minutes < 60)?;
    Some(sign * i64::from(hours * 60 + minutes) * 60)
}

/// Fills in what a pattern leaves out, such as the day or the minutes. A field that is set already refuses.
fn complete(mut parsed: Parsed) -> Option<NaiveDateTime> {
    if parsed.year().or(parsed.year_mod_100()).or(parsed.isoyear()).is_none() && parsed.timestamp().is_none() {
        let _ = parsed.set_year(1970);
    }
    if parsed.ordinal().is_none() {
        let first_month = parsed.quarter().map_or(1, |quarter| quarter * 3 - 2);
        let _ = (parsed.set_month(first_month.into()), parsed.set_day(1));
    }
    let _ = (parsed.set_minute(0), parsed.set_ampm(false));
    let time = if parsed.hour_mod_12().is_some() { parsed.to_naive_time().ok()? } else { NaiveTime::MIN };
    Some(parsed.to_naive_date().ok()?.and_time(time))
}
