//! Times to and from text and numbers.

use arrow::{
    array::ArrayRef,
    datatypes::{DataType, Date32Type, Float64Type, TimestampMicrosecondType},
};
use freshet_api::types::{self, Zone};

use super::{
    in_zone,
    java_pattern::DatePattern,
    moment::{Moment, Offsets, days, in_range, instant_type, plain_time, unreadable},
};
use crate::query::functions::{
    call::{Call, Cell},
    compiled::Compiled,
    function::{Function, Parameter::*},
};

const DEFAULT_PATTERN: &str = "yyyy-MM-dd HH:mm:ss";

pub fn functions(zone: &Zone) -> Vec<Function> {
    vec![
        to_timestamp(zone),
        to_timestamp_ltz(zone),
        in_zone(zone, "to_date", &[&[Time], &[Text, Text]], DataType::Date32, |call, offsets| {
            let mut time = time_by_pattern(call, offsets, Leeway::TrailingText);
            call.give::<Date32Type>(|row| Ok(days(offsets.local(time(row)?))))
        }),
        in_zone(zone, "date_format", &[&[Time, Text]], DataType::Utf8, |call, offsets| {
            format(call, offsets, offsets.reader(call, 0))
        }),
        in_zone(zone, "from_unixtime", &[&[Number], &[Number, Text]], DataType::Utf8, |call, offsets| {
            format(call, offsets, since_1970(call, 0))
        }),
        Function::new("convert_tz", &[&[Text, Text, Text]], DataType::Utf8, convert_tz),
    ]
}

pub fn to_timestamp(zone: &Zone) -> Function {
    in_zone(zone, "to_timestamp", &[&[Time], &[Number], &[Text, Text]], types::TIMESTAMP, |call, offsets| {
        let mut time = time_or_number(call, offsets, 0);
        call.give::<TimestampMicrosecondType>(|row| Ok(offsets.local(time(row)?)))
    })
}

pub fn to_timestamp_ltz(zone: &Zone) -> Function {
    let forms: &[&[_]] = &[&[Number], &[Number, Integer], &[Time], &[Text, Text], &[Text, Text, Text]];
    in_zone(zone, "to_timestamp_ltz", forms, instant_type(zone), |call, offsets| {
        let (mut time, zone, mut named) = (time_or_number(call, offsets, 3), call.text(2), Compiled::new());
        call.give::<TimestampMicrosecondType>(|row| {
            let offsets = if call.arguments.len() == 3 { named.get(zone(row)?)? } else { offsets };
            Ok(offsets.instant(time(row)?))
        })
    })
}

/// What Flink's function lets pass when text does not fit its pattern.
#[derive(Clone, Copy)]
pub enum Leeway {
    TrailingText,
    PlainTime,
}

/// Reads the first argument, by the pattern in the second if there is one.
pub fn time_by_pattern(call: &Call, offsets: &Offsets, leeway: Leeway) -> impl FnMut(usize) -> Cell<Moment> {
    let (time, text, pattern) = (offsets.reader(call, 0), call.text(0), call.text(1));
    let mut compiled = Compiled::<DatePattern>::new();
    move |row| {
        if call.arguments.len() == 1 {
            return time(row);
        }
        let text = text(row)?;
        let moment = match (compiled.get(pattern(row)?)?.read(text), leeway) {
            (Some((moment, "")), _) => Some(moment),
            (Some((moment, rest)), Leeway::TrailingText) if !rest.starts_with(char::is_numeric) => Some(moment),
            (_, Leeway::TrailingText) => None,
            (_, Leeway::PlainTime) => plain_time(text).map(Moment::Local),
        };
        Ok(moment.ok_or_else(|| unreadable(text))?)
    }
}

fn time_or_number(call: &Call, offsets: &Offsets, precision: i64) -> impl FnMut(usize) -> Cell<Moment> {
    let (number, mut time) = (since_1970(call, precision), time_by_pattern(call, offsets, Leeway::PlainTime));
    let is_number = call.type_of(0).is_numeric();
    move |row| if is_number { number(row) } else { time(row) }
}

/// Reads numbers that count seconds, with as many decimal places as the second argument or else `precision` says.
fn since_1970(call: &Call, precision: i64) -> impl Fn(usize) -> Cell<Moment> {
    let (whole, double) = (call.integer(0), call.primitive::<Float64Type>(0));
    let precision = call.integer_or(1, precision);
    move |row| {
        let factor = || match precision(row)? {
            precision @ 0..=6 => Cell::Ok(10i64.pow(6 - precision as u32)),
            _ => Err("the precision is 0 for seconds, 3 for milliseconds or 6 for microseconds".to_owned().into()),
        };
        let micros = match whole(row) {
            Ok(whole) => whole.checked_mul(factor()?),
            Err(_) => Some(double(row)? * factor()? as f64).filter(|at| at.is_finite()).map(|at| at.round() as i64),
        };
        Ok(Moment::Instant(in_range(micros)?))
    }
}

fn format(call: &Call, offsets: &Offsets, time: impl Fn(usize) -> Cell<Moment>) -> Result<ArrayRef, String> {
    let (pattern, mut compiled) = (call.text_or(1, DEFAULT_PATTERN), Compiled::<DatePattern>::new());
    call.write_texts(|row, out| {
        let moment = time(row)?;
        Ok(compiled.get(pattern(row)?)?.write(moment, offsets, out)?)
    })
}

fn convert_tz(call: &Call) -> Result<ArrayRef, String> {
    let (text, from, to) = (call.text(0), call.text(1), call.text(2));
    let (mut sources, mut targets) = (Compiled::<Offsets>::new(), Compiled::<Offsets>::new());
    let mut pattern = Compiled::<DatePattern>::new();
    call.write_texts(|row, out| {
        let (text, from, to) = (text(row)?, from(row)?, to(row)?);
        let source = sources.get(from)?;
        let instant = Moment::Instant(source.instant(source.parse(text)?));
        Ok(pattern.get(DEFAULT_PATTERN)?.write(instant, targets.get(to)?, out)?)
    })
}
