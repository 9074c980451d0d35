//! `YEAR`, `HOUR` and the like.

use arrow::datatypes::{DataType, Int64Type};
use chrono::Datelike;
use freshet_api::types::Zone;

use super::{
    in_zone,
    moment::{DAY, HOUR, MINUTE, SECOND, calendar},
};
use crate::query::functions::function::{Function, Parameter::Time};

pub fn functions(zone: &Zone) -> Vec<Function> {
    vec![
        part(zone, "year", |at| calendar(at).year().into()),
        part(zone, "quarter", |at| calendar(at).quarter().into()),
        part(zone, "month", |at| calendar(at).month().into()),
        part(zone, "week", iso_week),
        part(zone, "weekofyear", iso_week),
        part(zone, "day", day_of_month),
        part(zone, "dayofmonth", day_of_month),
        part(zone, "dayofweek", |at| calendar(at).weekday().number_from_sunday().into()),
        part(zone, "dayofyear", |at| calendar(at).ordinal().into()),
        part(zone, "hour", |at| at.rem_euclid(DAY) / HOUR),
        part(zone, "minute", |at| at.rem_euclid(HOUR) / MINUTE),
        part(zone, "second", |at| at.rem_euclid(MINUTE) / SECOND),
    ]
}

fn iso_week(local: i64) -> i64 {
    calendar(local).iso_week().week().into()
}

fn day_of_month(local: i64) -> i64 {
    calendar(local).day().into()
}

fn part(zone: &Zone, name: &'static str, of_local: fn(i64) -> i64) -> Function {
    in_zone(zone, name, &[&[Time]], DataType::Int64, move |call, offsets| {
        let time = offsets.reader(call, 0);
        call.give::<Int64Type>(|row| Ok(of_local(offsets.local(time(row)?))))
    })
}
