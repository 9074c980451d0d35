//! Times as microseconds since 1970, and the step between instants and local times.

use std::{ops::Range, sync::Arc};

use arrow::datatypes::{DataType, Date32Type, TimeUnit, TimestampMicrosecondType};
use chrono::{DateTime, NaiveDate, NaiveDateTime, Offset, TimeZone};
use freshet_api::{
    error::excerpt,
    types::{Zone, parse},
};

use crate::query::functions::{
    call::{Call, Cell},
    compiled::Pattern,
};

pub const SECOND: i64 = 1_000_000;
pub const MINUTE: i64 = 60 * SECOND;
pub const HOUR: i64 = 60 * MINUTE;
pub const DAY: i64 = 24 * HOUR;

const YEARS_0_TO_9999: Range<i64> = -719_528 * DAY..2_932_897 * DAY;

#[derive(Clone, Copy)]
pub enum Moment {
    Local(i64),
    Instant(i64),
}

/// Takes `None` for an overflow.
#[inline]
pub fn in_range(micros: Option<i64>) -> Result<i64, String> {
    let micros = micros.filter(|micros| YEARS_0_TO_9999.contains(micros));
    micros.ok_or_else(|| "the time is outside the years 0 to 9999; check the unit".into())
}

/// For a time that is about [`in_range`].
#[inline]
pub fn calendar(micros: i64) -> NaiveDateTime {
    DateTime::from_timestamp_micros(micros).unwrap_or_default().naive_utc()
}

pub fn micros(time: NaiveDateTime) -> i64 {
    time.and_utc().timestamp_micros()
}

pub fn days(micros: i64) -> i32 {
    micros.div_euclid(DAY) as i32
}

pub fn instant_type(zone: &Zone) -> DataType {
    DataType::Timestamp(TimeUnit::Microsecond, Some(Arc::clone(&zone.name)))
}

/// A zone's offsets from UTC.
pub struct Offsets {
    zone: Zone,
    is_utc: bool,
    /// The second that was last looked up, and its offset. Rows tend to come in the order of time.
    last: std::cell::Cell<Option<(i64, i64)>>,
}

impl Offsets {
    pub fn new(zone: Zone) -> Self {
        Self { is_utc: &*zone.name == "UTC", zone, last: None.into() }
    }

    #[inline]
    pub fn at(&self, instant: i64) -> i64 {
        if self.is_utc { 0 } else { self.look_up(instant.div_euclid(SECOND)) }
    }

    fn look_up(&self, second: i64) -> i64 {
        let known = self.last.get().filter(|(last, _)| *last == second).map(|(_, offset)| offset);
        let offset = known.unwrap_or_else(|| {
            let offset = self.zone.rules.offset_from_utc_datetime(&calendar(second * SECOND));
            i64::from(offset.fix().local_minus_utc()) * SECOND
        });
        self.last.set(Some((second, offset)));
        offset
    }

    #[inline]
    pub fn local(&self, moment: Moment) -> i64 {
        match moment {
            Moment::Local(local) => local,
            Moment::Instant(instant) => instant + self.at(instant),
        }
    }

    /// A local time that the clocks skip or repeat has the offset from before the change, as in `java.time`.
    pub fn instant(&self, moment: Moment) -> i64 {
        match moment {
            Moment::Local(local) if !self.is_utc => {
                let earliest = self.zone.rules.from_local_datetime(&calendar(local)).earliest();
                earliest.map_or_else(|| local - self.at(local - DAY), |at| at.timestamp_micros())
            }
            Moment::Local(instant) | Moment::Instant(instant) => instant,
        }
    }

    /// Reads text that no pattern describes.
    pub fn parse(&self, text: &str) -> Result<Moment, String> {
        let moment = plain_time(text)
            .map(Moment::Local)
            .or_else(|| parse::instant(text, &self.zone).map(Moment::Instant))
            .or_else(|| parse::timestamp(text, &self.zone).map(Moment::Local));
        moment.ok_or_else(|| unreadable(text))
    }

    /// Reads an argument of the kind `Time`.
    pub fn reader(&self, call: &Call, index: usize) -> impl Fn(usize) -> Cell<Moment> {
        let (stamp, date) = (call.primitive::<TimestampMicrosecondType>(index), call.primitive::<Date32Type>(index));
        let (text, data_type) = (call.text(index), call.type_of(index));
        move |row| {
            Ok(match data_type {
                DataType::Timestamp(_, None) => Moment::Local(in_range(Some(stamp(row)?))?),
                DataType::Timestamp(..) => Moment::Instant(in_range(Some(stamp(row)?))?),
                DataType::Date32 => Moment::Local(in_range(i64::from(date(row)?).checked_mul(DAY))?),
                _ => self.parse(text(row)?)?,
            })
        }
    }
}

impl Pattern for Offsets {
    fn compile(name: &str) -> Result<Self, String> {
        // Java lets the hour of `GMT+8` have one digit.
        let padded = || Zone::parse(&name.replacen('+', "+0", 1).replacen('-', "-0", 1));
        let zone = Zone::parse(name).or_else(|_| padded());
        zone.map(Self::new).map_err(|wanted| format!("`{}` is not {wanted}", excerpt(name)))
    }
}

pub fn unreadable(text: &str) -> String {
    format!("`{}` is not a time in the expected form", excerpt(text))
}

/// Takes from one to `most` digits off the front.
pub fn take_number(text: &mut &str, most: usize) -> Option<u32> {
    let (digits, rest) = text.split_at(text.bytes().take(most).take_while(u8::is_ascii_digit).count());
    *text = rest;
    digits.parse().ok()
}

/// Takes the digits after a decimal point off the front, as nanoseconds.
pub fn take_fraction(text: &mut &str, most: usize) -> Option<u32> {
    let before = text.len();
    let digits = take_number(text, most.min(9))?;
    Some(digits * 10u32.pow(9 - (before - text.len()) as u32))
}

/// `2025-3-9 1:02:03.5`, of which all after the month may be missing.
pub fn plain_time(mut text: &str) -> Option<i64> {
    (text.find('-')? == 4).then_some(())?;
    let mut fields = [take_number(&mut text, 4)?, 1, 1, 0, 0, 0];
    for (field, separator) in fields[1..].iter_mut().zip(['-', '-', ' ', ':', ':']) {
        if !text.is_empty() {
            text = text.strip_prefix(separator)?;
            *field = take_number(&mut text, 2)?;
        }
    }
    let mut nanos = 0;
    if let Some(fraction) = text.strip_prefix('.') {
        text = fraction;
        nanos = take_fraction(&mut text, 9)?;
    }
    let [year, month, day, hour, minute, second] = fields;
    let time = NaiveDate::from_ymd_opt(year as i32, month, day)?.and_hms_nano_opt(hour, minute, second, nanos)?;
    text.is_empty().then(|| micros(time))
}
