//! Dates and times. Instants are seen in the session's zone.

use std::{fmt::Write, sync::Arc};

use arrow::{
    array::{Array, ArrayRef, AsArray, Date32Array, Int64Array, StringArray, TimestampMicrosecondArray, timezone::Tz},
    datatypes::{DataType, Date32Type, Float64Type, Int64Type, TimeUnit, TimestampMicrosecondType},
};
use chrono::{
    DateTime, Datelike, NaiveDateTime, NaiveTime, TimeZone, Timelike, Utc,
    format::{Parsed, parse},
};
use datafusion::logical_expr::{ScalarUDF, Signature, Volatility};
use freshet_api::{
    error::excerpt,
    types::{self, Zone},
};

use super::{
    Compiled, Function,
    Parameter::{self, *},
    java_pattern,
};

const DEFAULT_PATTERN: &str = "yyyy-MM-dd HH:mm:ss";

/// A local time, with its instant unless the clocks skipped it.
#[derive(Clone, Copy)]
struct Moment {
    local: NaiveDateTime,
    instant: Option<DateTime<Tz>>,
}

type Moments = Vec<Option<Moment>>;

impl Moment {
    fn at(instant: DateTime<Utc>, zone: &Zone) -> Self {
        let instant = instant.with_timezone(&zone.rules);
        Self { local: instant.naive_local(), instant: Some(instant) }
    }

    fn local(local: NaiveDateTime, zone: &Zone) -> Self {
        Self { local, instant: zone.rules.from_local_datetime(&local).earliest() }
    }
}

fn from_micros(micros: Option<i64>) -> Result<DateTime<Utc>, String> {
    let is_a_year = |at: &DateTime<Utc>| (0..=9999).contains(&at.year());
    let at = micros.and_then(DateTime::from_timestamp_micros).filter(is_a_year);
    at.ok_or_else(|| "the time is outside the years 0 to 9999; check the unit".into())
}

fn each<T, U>(
    values: impl Iterator<Item = Option<T>>,
    mut convert: impl FnMut(T) -> Result<U, String>,
) -> Result<Vec<Option<U>>, String> {
    values.map(|value| value.map(&mut convert).transpose()).collect()
}

/// Reads a `Time` argument, or a `Number` of seconds, by `patterns` if it is text and there are any.
fn moments(values: &ArrayRef, patterns: Option<&ArrayRef>, zone: &Zone) -> Result<Moments, String> {
    let unreadable = |text: &str| format!("`{}` is not a time in the expected form", excerpt(text));
    match (values.data_type(), patterns) {
        (DataType::Utf8, Some(patterns)) => {
            let mut compiled = Compiled::new(java_pattern::compile);
            let pairs = values.as_string::<i32>().iter().zip(patterns.as_string::<i32>()).map(|(a, b)| a.zip(b));
            each(pairs, |(text, pattern)| {
                let mut parsed = Parsed::new();
                parse(&mut parsed, text, compiled.get(pattern)?.iter()).map_err(|_| unreadable(text))?;
                complete(parsed, zone).ok_or_else(|| unreadable(text))
            })
        }
        (DataType::Utf8, None) => each(values.as_string::<i32>().iter(), |text| {
            let local = types::parse::timestamp(text, zone).ok_or_else(|| unreadable(text))?;
            let instant = types::parse::instant(text, zone).and_then(DateTime::from_timestamp_micros);
            Ok(Moment {
                local: from_micros(Some(local))?.naive_utc(),
                instant: instant.map(|at| at.with_timezone(&zone.rules)),
            })
        }),
        (DataType::Timestamp(_, tagged), _) => {
            each(values.as_primitive::<TimestampMicrosecondType>().iter(), |micros| {
                let at = from_micros(Some(micros))?;
                Ok(if tagged.is_some() { Moment::at(at, zone) } else { Moment::local(at.naive_utc(), zone) })
            })
        }
        _ => since_1970(values, std::iter::repeat(Some(0)), zone),
    }
}

/// Fills in what a pattern leaves out, such as the day or the minutes.
fn complete(mut parsed: Parsed, zone: &Zone) -> Option<Moment> {
    if parsed.ordinal().is_none() {
        let _ = (parsed.set_month(1), parsed.set_day(1));
    }
    let _ = (parsed.set_minute(0), parsed.set_ampm(false));
    let time = if parsed.hour_mod_12().is_some() { parsed.to_naive_time().ok()? } else { NaiveTime::MIN };
    let local = parsed.to_naive_date().ok()?.and_time(time);
    Some(match parsed.to_fixed_offset() {
        Ok(offset) => Moment::at(offset.from_local_datetime(&local).single()?.to_utc(), zone),
        Err(_) => Moment::local(local, zone),
    })
}

/// Reads numbers that count seconds with so many decimal places.
fn since_1970(
    values: &ArrayRef,
    precisions: impl Iterator<Item = Option<i64>>,
    zone: &Zone,
) -> Result<Moments, String> {
    let micros = |row: usize, precision: i64| {
        let factor = match precision {
            0..=6 => 10i64.pow(6 - precision as u32),
            _ => return Err("the precision is 0 for seconds, 3 for milliseconds or 6 for microseconds".to_owned()),
        };
        from_micros(match values.as_primitive_opt::<Int64Type>() {
            Some(whole) => whole.value(row).checked_mul(factor),
            None => Some(values.as_primitive::<Float64Type>().value(row) * factor as f64)
                .filter(|at| at.is_finite())
                .map(|at| at.round() as i64),
        })
    };
    let rows = (0..values.len())
        .zip(precisions)
        .map(|(row, precision)| precision.filter(|_| values.is_valid(row)).map(|p| (row, p)));
    each(rows, |(row, precision)| Ok(Moment::at(micros(row, precision)?, zone)))
}

fn format(moments: Moments, patterns: Option<&ArrayRef>) -> Result<ArrayRef, String> {
    let mut compiled = Compiled::new(java_pattern::compile);
    let pattern = |row| {
        patterns.map_or(Some(DEFAULT_PATTERN), |all| all.is_valid(row).then(|| all.as_string::<i32>().value(row)))
    };
    let texts =
        each(moments.into_iter().enumerate().map(|(row, moment)| moment.zip(pattern(row))), |(moment, pattern)| {
            let (items, mut text) = (compiled.get(pattern)?.iter(), String::new());
            match moment.instant {
                Some(instant) => write!(text, "{}", instant.format_with_items(items)),
                None => write!(text, "{}", moment.local.format_with_items(items)),
            }
            .map_err(|_| format!("{} cannot be written as `{pattern}`", moment.local))?;
            Ok(text)
        })?;
    Ok(Arc::new(StringArray::from(texts)))
}

fn timestamps(moments: Moments) -> ArrayRef {
    Arc::new(
        moments
            .iter()
            .map(|moment| moment.map(|at| at.local.and_utc().timestamp_micros()))
            .collect::<TimestampMicrosecondArray>(),
    )
}

fn dates(moments: Moments) -> ArrayRef {
    Arc::new(
        moments
            .iter()
            .map(|moment| moment.map(|at| Date32Type::from_naive_date(at.local.date())))
            .collect::<Date32Array>(),
    )
}

fn instants(moments: Moments) -> Result<Vec<Option<i64>>, String> {
    let skipped = |moment: Moment| format!("the clocks skipped {} in this time zone", moment.local);
    each(moments.into_iter(), |moment| moment.instant.map(|at| at.timestamp_micros()).ok_or_else(|| skipped(moment)))
}

fn instant_type(zone: &Zone) -> DataType {
    DataType::Timestamp(TimeUnit::Microsecond, Some(Arc::clone(&zone.name)))
}

fn instant_array(moments: Moments, zone: &Zone) -> Result<ArrayRef, String> {
    Ok(Arc::new(TimestampMicrosecondArray::from(instants(moments)?).with_data_type(instant_type(zone))))
}

fn unix_seconds(moments: Moments) -> Result<ArrayRef, String> {
    Ok(Arc::new(
        instants(moments)?.iter().map(|micros| micros.map(|at| at.div_euclid(1_000_000))).collect::<Int64Array>(),
    ))
}

fn in_zone(
    zone: &Zone,
    name: &'static str,
    forms: &'static [&'static [Parameter]],
    returns: DataType,
    body: impl Fn(&[ArrayRef], &Zone) -> Result<ArrayRef, String> + Send + Sync + 'static,
) -> ScalarUDF {
    let zone = zone.clone();
    Function::new(name, forms, returns, move |arguments, _| body(arguments, &zone)).into()
}

pub fn local_time(zone: &Zone) -> ScalarUDF {
    in_zone(zone, "to_timestamp", &[&[Time], &[Number], &[Text, Text]], types::TIMESTAMP, |arguments, zone| {
        Ok(timestamps(moments(&arguments[0], arguments.get(1), zone)?))
    })
}

pub fn instant(zone: &Zone) -> ScalarUDF {
    in_zone(
        zone,
        "to_timestamp_ltz",
        &[&[Number], &[Number, Integer], &[Time], &[Text, Text]],
        instant_type(zone),
        |arguments, zone| {
            let moments = match arguments {
                [number] if number.data_type().is_numeric() => since_1970(number, std::iter::repeat(Some(3)), zone),
                [number, precision] if number.data_type().is_numeric() => {
                    since_1970(number, precision.as_primitive::<Int64Type>().iter(), zone)
                }
                _ => moments(&arguments[0], arguments.get(1), zone),
            };
            instant_array(moments?, zone)
        },
    )
}

pub fn functions(zone: &Zone) -> Vec<ScalarUDF> {
    type Part = fn(NaiveDateTime) -> i64;
    let parts: [(&str, Part); 12] = [
        ("year", |at| at.year().into()),
        ("quarter", |at| at.quarter().into()),
        ("month", |at| at.month().into()),
        ("week", |at| at.iso_week().week().into()),
        ("weekofyear", |at| at.iso_week().week().into()),
        ("day", |at| at.day().into()),
        ("dayofmonth", |at| at.day().into()),
        ("dayofweek", |at| at.weekday().number_from_sunday().into()),
        ("dayofyear", |at| at.ordinal().into()),
        ("hour", |at| at.hour().into()),
        ("minute", |at| at.minute().into()),
        ("second", |at| at.second().into()),
    ];
    let parts = parts.map(|(name, part)| {
        in_zone(zone, name, &[&[Time]], DataType::Int64, move |arguments, zone| {
            let moments = moments(&arguments[0], None, zone)?;
            Ok(Arc::new(moments.iter().map(|moment| moment.map(|at| part(at.local))).collect::<Int64Array>()))
        })
    });
    let others = [
        local_time(zone),
        in_zone(zone, "to_date", &[&[Time], &[Text, Text]], DataType::Date32, |arguments, zone| {
            Ok(dates(moments(&arguments[0], arguments.get(1), zone)?))
        }),
        in_zone(zone, "date_format", &[&[Time, Text]], DataType::Utf8, |arguments, zone| {
            format(moments(&arguments[0], None, zone)?, arguments.get(1))
        }),
        in_zone(zone, "from_unixtime", &[&[Number], &[Number, Text]], DataType::Utf8, |arguments, zone| {
            format(moments(&arguments[0], None, zone)?, arguments.get(1))
        }),
        instant(zone),
    ];
    parts.into_iter().chain(others).collect()
}

pub fn clocks(zone: &Zone, each_chunk: bool) -> Vec<ScalarUDF> {
    type Present = fn(Moments, &Zone) -> Result<ArrayRef, String>;
    let planned_at = Utc::now();
    let clock = |name, forms, returns, present: Present| {
        let zone = zone.clone();
        let mut function = Function::new(name, forms, returns, move |arguments, rows| match arguments.first() {
            Some(time) => present(moments(time, arguments.get(1), &zone)?, &zone),
            None => {
                present(vec![Some(Moment::at(if each_chunk { Utc::now() } else { planned_at }, &zone)); rows], &zone)
            }
        });
        function.signature =
            Signature::user_defined(if each_chunk { Volatility::Volatile } else { Volatility::Stable });
        ScalarUDF::from(function)
    };
    vec![
        clock("now", &[&[]], instant_type(zone), instant_array),
        clock("current_timestamp", &[&[]], instant_type(zone), instant_array),
        clock("proctime", &[&[]], instant_type(zone), instant_array),
        clock("localtimestamp", &[&[]], types::TIMESTAMP, |now, _| Ok(timestamps(now))),
        clock("current_date", &[&[]], DataType::Date32, |now, _| Ok(dates(now))),
        clock("today", &[&[]], DataType::Date32, |now, _| Ok(dates(now))),
        clock("unix_timestamp", &[&[], &[Time], &[Text, Text]], DataType::Int64, |at, _| unix_seconds(at)),
    ]
}
