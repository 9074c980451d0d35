//! Numbers. Each result is of the kind of its argument.

use std::fmt::Write;

use arrow::{
    array::ArrayRef,
    datatypes::{DataType, Decimal128Type, Float64Type, Int64Type},
};

use super::{
    call::Call,
    function::{Function, Parameter::*, Returns},
};

pub fn functions() -> Vec<Function> {
    vec![
        Function::new(
            "truncate",
            &[&[Decimal], &[Decimal, Integer], &[Number], &[Number, Integer]],
            Returns::LIKE_FIRST,
            truncate,
        ),
        Function::new("sign", &[&[Number]], Returns::LIKE_FIRST, sign),
    ]
}

fn sign(call: &Call) -> Result<ArrayRef, String> {
    let (whole, double) = (call.integer(0), call.primitive::<Float64Type>(0));
    match call.type_of(0) {
        DataType::Int64 => call.give::<Int64Type>(|row| Ok(whole(row)?.signum())),
        _ => call.give::<Float64Type>(|row| double(row).map(|value| if value == 0.0 { value } else { value.signum() })),
    }
}

fn truncate(call: &Call) -> Result<ArrayRef, String> {
    let given = call.integer_or(1, 0);
    // Beyond this, every digit of any number is kept, or none.
    let places = |row| given(row).map(|places| places.clamp(-1000, 1000));
    match call.type_of(0) {
        DataType::Int64 => {
            let value = call.integer(0);
            call.give::<Int64Type>(|row| Ok(zero_last_digits(value(row)?.into(), -places(row)?) as i64))
        }
        DataType::Decimal128(_, scale) => {
            let value = call.primitive::<Decimal128Type>(0);
            call.give::<Decimal128Type>(|row| Ok(zero_last_digits(value(row)?, i64::from(*scale) - places(row)?)))
        }
        _ => {
            let (value, mut digits) = (call.primitive::<Float64Type>(0), String::new());
            call.give::<Float64Type>(|row| {
                let value = value(row)?;
                Ok(cut_digits(value, places(row)?, &mut digits).unwrap_or(value))
            })
        }
    }
}

fn zero_last_digits(value: i128, count: i64) -> i128 {
    10i128.checked_pow(count.max(0) as u32).map_or(0, |unit| value - value % unit)
}

/// Cuts the digits as they print, since `0.29 * 100` is below 29. `None` if there are none to cut.
fn cut_digits(value: f64, places: i64, digits: &mut String) -> Option<f64> {
    digits.clear();
    write!(digits, "{:e}", value.abs()).ok()?;
    let mantissa_end = digits.find('e')?;
    let kept = digits[mantissa_end + 1..].parse::<i64>().ok()? + 1 + places;
    if kept <= 0 {
        return Some(0.0);
    }
    // The point follows the first digit.
    let cut = Some(kept as usize + 1).filter(|cut| *cut < mantissa_end)?;
    digits.replace_range(cut..mantissa_end, "");
    Some(digits.parse::<f64>().ok()?.copysign(value))
}
