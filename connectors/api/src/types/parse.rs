//! Text to values, exactly: `None` rather than a rounded, wrapped or guessed value.

use arrow::compute::kernels::cast_utils::string_to_datetime;
use chrono::{DateTime, NaiveDate, NaiveDateTime, NaiveTime, TimeZone, Utc};

use super::Zone;

/// Up to this magnitude, every integer is a `DOUBLE` and prints back the same.
pub const EXACT_IN_DOUBLE: u128 = 1 << 53;

pub fn boolean(text: &str) -> Option<bool> {
    [("true", true), ("false", false)].into_iter().find(|(word, _)| text.eq_ignore_ascii_case(word)).map(|(_, v)| v)
}

/// Takes any spelling of a whole number, such as `7.0` or `1e3`.
pub fn integer(text: &str) -> Option<i64> {
    text.parse().ok().or_else(|| decimal(text, 38, 0)?.try_into().ok())
}

/// The unscaled value, if no digit is lost.
pub fn decimal(text: &str, precision: u8, scale: i8) -> Option<i128> {
    plain_decimal(text, precision, scale).or_else(|| any_decimal(text, precision, scale))
}

/// The quick way, for a short number with just the digits of its scale, as databases print it.
fn plain_decimal(text: &str, precision: u8, scale: i8) -> Option<i128> {
    let unsigned = text.strip_prefix('-').unwrap_or(text).as_bytes();
    let (whole, fraction) = unsigned.split_at(unsigned.len().checked_sub(usize::try_from(scale).ok()?)?);
    let whole = if scale == 0 { whole } else { whole.strip_suffix(b".")? };
    if whole.is_empty() || whole.len() + fraction.len() > usize::from(precision.min(18)) {
        return None;
    }
    let value = i128::from(append_digits(append_digits(0, whole)?, fraction)?);
    Some(if unsigned.len() < text.len() { -value } else { value })
}

/// For at most 18 digits in all.
fn append_digits(value: i64, digits: &[u8]) -> Option<i64> {
    digits.iter().try_fold(value, |value, digit| digit.is_ascii_digit().then(|| value * 10 + i64::from(digit - b'0')))
}

fn any_decimal(text: &str, precision: u8, scale: i8) -> Option<i128> {
    let (mantissa, exponent) = match text.split_once(['e', 'E']) {
        Some((mantissa, exponent)) => (mantissa, i64::from(exponent.parse::<i32>().ok()?)),
        None => (text, 0),
    };
    let unsigned = mantissa.strip_prefix(['-', '+']).unwrap_or(mantissa);
    let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
    let digits = || whole.bytes().chain(fraction.bytes());
    let count = whole.len() + fraction.len();
    if count == 0 || !digits().all(|digit| digit.is_ascii_digit()) {
        return None;
    }
    let zeros = digits().rev().take_while(|digit| *digit == b'0').count();
    if zeros == count {
        return Some(0);
    }
    let significant = digits()
        .take(count - zeros)
        .try_fold(0i128, |value, digit| value.checked_mul(10)?.checked_add(i128::from(digit - b'0')))?;
    let shift = u32::try_from(exponent + i64::from(scale) + zeros as i64 - fraction.len() as i64).ok()?;
    let value = significant.checked_mul(10i128.checked_pow(shift)?)?;
    (value < 10i128.checked_pow(precision.into())?).then_some(if mantissa.starts_with('-') { -value } else { value })
}

/// A fraction rounds to the nearest `DOUBLE`, as it does everywhere. A whole number must survive as it is,
/// and no number may turn into infinity or zero.
pub fn double(text: &str) -> Option<f64> {
    let value: f64 = text.parse().ok()?;
    keeps_its_value(text, value, EXACT_IN_DOUBLE).then_some(value)
}

pub fn float(text: &str) -> Option<f32> {
    let value: f32 = text.parse().ok()?;
    keeps_its_value(text, value.into(), 1 << 24).then_some(value)
}

fn keeps_its_value(text: &str, value: f64, largest_exact: u128) -> bool {
    let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text);
    if unsigned.bytes().all(|byte| byte.is_ascii_digit()) {
        return unsigned.parse::<u128>().is_ok_and(|whole| whole <= largest_exact);
    }
    if value == 0.0 {
        return !unsigned.bytes().take_while(|byte| !matches!(byte, b'e' | b'E')).any(|b| matches!(b, b'1'..=b'9'));
    }
    value.is_finite() || unsigned.starts_with(char::is_alphabetic)
}

/// Days since 1970. A time of day is taken only if it is midnight.
pub fn date(text: &str) -> Option<i32> {
    let Moment::Local(local) = moment(text)? else { return None };
    let days = local.date().signed_duration_since(NaiveDate::default()).num_days();
    (local.time() == NaiveTime::MIN).then_some(days.try_into().ok()?)
}

/// Microseconds of local time. Text with an offset is first moved into `zone`.
pub fn timestamp(text: &str, zone: &Zone) -> Option<i64> {
    whole_micros(match moment(text)? {
        Moment::Local(local) => local.and_utc(),
        Moment::Instant(instant) => instant.with_timezone(&zone.rules).naive_local().and_utc(),
    })
}

/// Microseconds since 1970 in UTC. Text without an offset is local time in `zone`.
pub fn instant(text: &str, zone: &Zone) -> Option<i64> {
    whole_micros(match moment(text)? {
        Moment::Local(local) => zone.rules.from_local_datetime(&local).earliest()?.to_utc(),
        Moment::Instant(instant) => instant,
    })
}

enum Moment {
    Local(NaiveDateTime),
    Instant(DateTime<Utc>),
}

fn moment(text: &str) -> Option<Moment> {
    extended_moment(text).or_else(|| extended_moment(&with_separators(text).filter(|other| other != text)?))
}

/// Respells ISO 8601's basic format, as in `20250309T100000Z`, and its decimal comma.
fn with_separators(text: &str) -> Option<String> {
    let (date, time) = text.split_once('T')?;
    let time = time.replacen(',', ".", 1);
    let digits = |text: &str| text.bytes().take_while(u8::is_ascii_digit).count();
    Some(match (date.len(), digits(date), digits(&time)) {
        (8, 8, 4 | 6) => {
            let seconds = if digits(&time) == 6 { ":" } else { "" };
            format!(
                "{}-{}-{}T{}:{}{seconds}{}",
                &date[..4],
                &date[4..6],
                &date[6..],
                &time[..2],
                &time[2..4],
                &time[4..]
            )
        }
        _ => format!("{date}T{time}"),
    })
}

fn extended_moment(text: &str) -> Option<Moment> {
    let has_offset = text.bytes().skip(11).any(|byte| matches!(byte, b'+' | b'-') || byte.is_ascii_alphabetic());
    let instant = string_to_datetime(&Utc, text).ok().or_else(|| {
        // ISO 8601 lets the seconds be left out.
        let (minutes, offset) = text.split_at_checked(16)?;
        string_to_datetime(&Utc, &format!("{minutes}:00{offset}")).ok()
    })?;
    Some(if has_offset { Moment::Instant(instant) } else { Moment::Local(instant.naive_utc()) })
}

fn whole_micros(at: DateTime<Utc>) -> Option<i64> {
    at.timestamp_subsec_nanos().is_multiple_of(1000).then(|| at.timestamp_micros())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decimals_keep_every_digit_or_are_refused() {
        assert_eq!(decimal("-12.50", 4, 2), Some(-1250));
        assert_eq!(decimal("1.25e1", 4, 1), Some(125));
        assert_eq!(decimal("0e999999", 4, 1), Some(0));
        for lossy in ["1.005", "100", "1e400", "1e-400", "", ".", "1.2.3", "--1", "NaN"] {
            assert_eq!(decimal(lossy, 4, 2), None, "{lossy}");
        }
    }

    #[test]
    fn the_quick_way_to_a_decimal_agrees_with_the_general_one() {
        let texts =
            ["0", "-0.00", "7", "-12.50", "12.5", "123.45", ".50", "5.", "-", "1-.50", "1.é", "999999999999999999"];
        for text in texts.into_iter().chain(["9999999999999999999", "00012.50", "+1.00", "1.e2"]) {
            for (precision, scale) in [(4, 2), (5, 2), (2, 2), (3, 1), (18, 0), (38, 0), (38, 2), (4, -1)] {
                assert_eq!(decimal(text, precision, scale), any_decimal(text, precision, scale), "{text}");
            }
        }
    }

    #[test]
    fn integers_take_any_whole_spelling() {
        assert_eq!(["7.0", "1e3", "1.5", "9223372036854775808"].map(integer), [Some(7), Some(1000), None, None]);
    }

    #[test]
    fn doubles_refuse_what_they_would_change() {
        assert_eq!(double("9007199254740992"), Some(9007199254740992.0));
        assert_eq!(["9007199254740993", "1e999", "1e-999"].map(double), [None; 3]);
        assert_eq!(double("-Infinity"), Some(f64::NEG_INFINITY));
        assert_eq!(double("0.0e5"), Some(0.0));
    }

    #[test]
    fn times_convert_through_the_zone() {
        let berlin = Zone::parse("Europe/Berlin").unwrap();
        let ten = 1_741_514_400_000_000;
        for text in ["2025-03-09 10:00:00", "2025-03-09T10:00", "2025-03-09T09:00:00Z", "2025-03-09T17:00:00+08:00"] {
            assert_eq!(timestamp(text, &berlin), Some(ten), "{text}");
        }
        for text in ["20250309T100000", "20250309T0900Z", "20250309T170000,0+0800", "2025-03-09T10:00:00,000"] {
            assert_eq!(timestamp(text, &berlin), Some(ten), "{text}");
        }
        assert_eq!(["20250309", "20250230T1000", "20250309T10é0"].map(|text| timestamp(text, &berlin)), [None; 3]);
        assert_eq!(instant("2025-03-09 11:00:00", &berlin), Some(ten));
        assert_eq!(timestamp("2025-03-09 10:00:00.000000001", &berlin), None);
        assert_eq!(["1970-01-02", "1970-01-02 00:00:01", "2025-02-30"].map(date), [Some(1), None, None]);
    }
}
