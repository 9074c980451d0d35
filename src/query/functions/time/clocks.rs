//! The present time.

use arrow::datatypes::{DataType, Date32Type, Int64Type, TimestampMicrosecondType};
use chrono::Utc;
use datafusion::logical_expr::Volatility;
use freshet_api::types::{self, Zone};

use super::{
    conversions::{Leeway, time_by_pattern},
    in_zone,
    moment::{Moment, SECOND, days, instant_type},
};
use crate::query::functions::function::{Function, Parameter::*};

/// Stands at the moment of planning, or else ticks from batch to batch.
#[derive(Clone, Copy)]
struct Clock(Option<i64>);

impl Clock {
    fn now(self) -> i64 {
        self.0.unwrap_or_else(|| Utc::now().timestamp_micros())
    }

    fn volatility(self) -> Volatility {
        if self.0.is_some() { Volatility::Stable } else { Volatility::Volatile }
    }

    fn function(self, zone: &Zone, name: &'static str, returns: DataType) -> Function {
        let function = in_zone(zone, name, &[&[]], returns, move |call, offsets| {
            let instant = self.now();
            let local = offsets.local(Moment::Instant(instant));
            match call.result_type() {
                DataType::Date32 => call.give::<Date32Type>(|_| Ok(days(local))),
                DataType::Timestamp(_, None) => call.give::<TimestampMicrosecondType>(|_| Ok(local)),
                _ => call.give::<TimestampMicrosecondType>(|_| Ok(instant)),
            }
        });
        function.with_volatility(self.volatility())
    }

    fn unix_timestamp(self, zone: &Zone) -> Function {
        let forms: &[&[_]] = &[&[], &[Time], &[Text, Text]];
        let function = in_zone(zone, "unix_timestamp", forms, DataType::Int64, move |call, offsets| {
            if call.arguments.is_empty() {
                let now = self.now();
                return call.give::<Int64Type>(|_| Ok(now / SECOND));
            }
            let mut time = time_by_pattern(call, offsets, Leeway::TrailingText);
            call.give::<Int64Type>(|row| Ok(offsets.instant(time(row)?).div_euclid(SECOND)))
        });
        function.with_volatility(self.volatility())
    }
}

pub fn functions(zone: &Zone, each_chunk: bool) -> Vec<Function> {
    let ticking = Clock(None);
    let clock = if each_chunk { ticking } else { Clock(Some(ticking.now())) };
    vec![
        clock.function(zone, "now", instant_type(zone)),
        clock.function(zone, "current_timestamp", instant_type(zone)),
        clock.function(zone, "localtimestamp", types::TIMESTAMP),
        clock.function(zone, "current_date", DataType::Date32),
        clock.function(zone, "today", DataType::Date32),
        clock.unix_timestamp(zone),
        ticking.function(zone, "proctime", instant_type(zone)),
        ticking.function(zone, "current_row_timestamp", instant_type(zone)),
    ]
}
