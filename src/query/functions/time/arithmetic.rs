//! Adding, counting and rounding by units of time. The unit is each function's first argument, as text.

use arrow::{
    array::ArrayRef,
    datatypes::{
        DataType, Date32Type, Int64Type, IntervalMonthDayNano, IntervalMonthDayNanoType, IntervalUnit,
        TimestampMicrosecondType,
    },
};
use chrono::{Datelike, Months, NaiveDate, NaiveTime};
use datafusion::logical_expr::ReturnFieldArgs;
use freshet_api::types::{self, Zone};

use super::{
    in_zone,
    moment::{DAY, HOUR, MINUTE, Moment, Offsets, SECOND, calendar, days, in_range, micros},
};
use crate::query::functions::{
    call::{Call, Cell, nullable},
    function::{Function, Parameter::*, Returns},
};

const FIRST_SUNDAY: i64 = 3 * DAY;

#[derive(Clone, Copy)]
enum Unit {
    Micros(i64),
    Months(i64),
}

impl Unit {
    fn named(name: &str) -> Result<Self, String> {
        let name = name.to_uppercase();
        Ok(match name.strip_prefix("SQL_TSI_").unwrap_or(&name) {
            "MICROSECOND" => Self::Micros(1),
            "MILLISECOND" => Self::Micros(1000),
            "SECOND" => Self::Micros(SECOND),
            "MINUTE" => Self::Micros(MINUTE),
            "HOUR" => Self::Micros(HOUR),
            "DAY" => Self::Micros(DAY),
            "WEEK" => Self::Micros(7 * DAY),
            "MONTH" => Self::Months(1),
            "QUARTER" => Self::Months(3),
            "YEAR" => Self::Months(12),
            _ => {
                let known = "MICROSECOND, MILLISECOND, SECOND, MINUTE, HOUR, DAY, WEEK, MONTH, QUARTER and YEAR";
                return Err(format!("the unit `{name}` is not supported; the units are {known}"));
            }
        })
    }

    fn planned(call: &ReturnFieldArgs) -> Result<Self, String> {
        let name = call.scalar_arguments.first().copied().flatten().and_then(|name| name.try_as_str().flatten());
        Self::named(name.ok_or("the unit is a word, such as DAY")?)
    }

    fn of(call: &Call) -> Result<Self, String> {
        Self::named(nullable(call.text(0)(0))?.unwrap_or_default())
    }

    fn is_within_a_day(self) -> bool {
        matches!(self, Self::Micros(..DAY))
    }

    fn add(self, count: i64, time: i64) -> Option<i64> {
        match self {
            Self::Micros(length) => time.checked_add(count.checked_mul(length)?),
            Self::Months(length) => {
                let (months, time) =
                    (Months::new(count.checked_mul(length)?.unsigned_abs().try_into().ok()?), calendar(time));
                if count < 0 { time.checked_sub_months(months) } else { time.checked_add_months(months) }.map(micros)
            }
        }
    }

    /// How many whole units fit between the two.
    fn count(self, from: i64, to: i64) -> i64 {
        match self {
            _ if to < from => -self.count(to, from),
            Self::Micros(length) => (to - from) / length,
            Self::Months(length) => {
                let begun = month_number(to) - month_number(from);
                (begun - i64::from(Self::Months(1).add(begun, from) > Some(to))) / length
            }
        }
    }

    /// Weeks start on Sunday.
    fn floor(self, local: i64) -> Option<i64> {
        match self {
            Self::Micros(length) => Some(local - (local - FIRST_SUNDAY).rem_euclid(length)),
            Self::Months(length) => {
                let month = month_number(local).div_euclid(length) * length;
                let first = NaiveDate::from_ymd_opt(month.div_euclid(12) as i32, month.rem_euclid(12) as u32 + 1, 1)?;
                Some(micros(first.and_time(NaiveTime::MIN)))
            }
        }
    }

    fn ceiling(self, local: i64) -> Option<i64> {
        self.floor(local).and_then(|floor| self.add((floor < local).into(), floor))
    }
}

fn month_number(time: i64) -> i64 {
    let time = calendar(time);
    i64::from(time.year()) * 12 + i64::from(time.month0())
}

pub fn functions(zone: &Zone) -> Vec<Function> {
    let whole_units = Returns::Depending(|call| Unit::planned(call).map(|_| DataType::Int64));
    let rounding = |name, to_unit| {
        in_zone(zone, name, &[&[Text, Time]], Returns::Depending(like_time), move |call, offsets| {
            round(call, offsets, to_unit)
        })
    };
    vec![
        in_zone(zone, "timestampadd", &[&[Text, Integer, Time]], Returns::Depending(like_time), add),
        in_zone(zone, "timestampdiff", &[&[Text, Time, Time]], whole_units, difference),
        rounding("floor_time", Unit::floor as Rounding),
        rounding("ceil_time", Unit::ceiling),
        multiply_interval(),
    ]
}

pub fn multiply_interval() -> Function {
    let interval = Returns::Depending(|call| match call.arg_fields[0].data_type() {
        interval @ DataType::Interval(IntervalUnit::MonthDayNano) => Ok(interval.clone()),
        _ => Err("its first argument is an interval".into()),
    });
    let times = |interval: IntervalMonthDayNano, factor: i64| {
        let part = |count: i32| i32::try_from(factor.checked_mul(count.into())?).ok();
        let nanoseconds = interval.nanoseconds.checked_mul(factor)?;
        Some(IntervalMonthDayNano::new(part(interval.months)?, part(interval.days)?, nanoseconds))
    };
    Function::new("multiply_interval", &[&[Any, Integer]], interval, move |call| {
        let (interval, factor) = (call.primitive::<IntervalMonthDayNanoType>(0), call.integer(1));
        call.give::<IntervalMonthDayNanoType>(|row| {
            let (interval, factor) = (interval(row)?, factor(row)?);
            Ok(times(interval, factor)
                .ok_or_else(|| format!("{factor} times the interval is too long; use TIMESTAMPADD"))?)
        })
    })
}

/// The type of the last argument, unless that is text, or a date that cannot hold the unit.
fn like_time(call: &ReturnFieldArgs) -> Result<DataType, String> {
    Ok(match (Unit::planned(call)?, call.arg_fields.last().map(|field| field.data_type())) {
        (unit, Some(DataType::Date32)) if !unit.is_within_a_day() => DataType::Date32,
        (_, Some(timestamp @ DataType::Timestamp(..))) => timestamp.clone(),
        _ => types::TIMESTAMP,
    })
}

fn give_times(call: &Call, time: impl Fn(usize) -> Cell<Option<i64>>) -> Result<ArrayRef, String> {
    match call.result_type() {
        DataType::Date32 => call.give::<Date32Type>(|row| Ok(days(in_range(time(row)?)?))),
        _ => call.give::<TimestampMicrosecondType>(|row| Ok(in_range(time(row)?)?)),
    }
}

fn is_instant(data_type: &DataType) -> bool {
    matches!(data_type, DataType::Timestamp(_, Some(_)))
}

/// As in Flink, an instant moves by UTC's calendar.
fn add(call: &Call, offsets: &Offsets) -> Result<ArrayRef, String> {
    let (unit, count, time) = (Unit::of(call)?, call.integer(1), offsets.reader(call, 2));
    let on_scale = if is_instant(call.type_of(2)) { Offsets::instant } else { Offsets::local };
    give_times(call, |row| Ok(unit.add(count(row)?, on_scale(offsets, time(row)?))))
}

fn difference(call: &Call, offsets: &Offsets) -> Result<ArrayRef, String> {
    let (unit, from, to) = (Unit::of(call)?, offsets.reader(call, 1), offsets.reader(call, 2));
    let has_instant = is_instant(call.type_of(1)) || is_instant(call.type_of(2));
    let on_scale = if has_instant { Offsets::instant } else { Offsets::local };
    call.give::<Int64Type>(|row| Ok(unit.count(on_scale(offsets, from(row)?), on_scale(offsets, to(row)?))))
}

type Rounding = fn(Unit, i64) -> Option<i64>;

fn round(call: &Call, offsets: &Offsets, to_unit: Rounding) -> Result<ArrayRef, String> {
    let (unit, time, gives_instants) = (Unit::of(call)?, offsets.reader(call, 1), is_instant(call.type_of(1)));
    give_times(call, |row| {
        let moment = time(row)?;
        let local = offsets.local(moment);
        Ok(to_unit(unit, local).map(|rounded| match moment {
            // Its own offset tells which of two repeated hours it is in.
            Moment::Instant(instant) if gives_instants && unit.is_within_a_day() => instant + (rounded - local),
            _ if gives_instants => offsets.instant(Moment::Local(rounded)),
            _ => rounded,
        }))
    })
}
