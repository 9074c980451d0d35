//! Durations and sizes as people write them. Each error describes the expected form.

use std::time::Duration;

fn split_unit(text: &str) -> Option<(f64, String)> {
    let text = text.trim();
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    Some((number.parse().ok()?, unit.trim().to_ascii_lowercase()))
}

/// A bare number is milliseconds, as in Flink.
pub fn duration(text: &str) -> Result<Duration, String> {
    const CENTURY: f64 = 100.0 * 365.0 * 86_400.0;
    let seconds = split_unit(text).and_then(|(number, unit)| {
        let unit = match unit.as_str() {
            "" | "ms" | "milli" | "millis" | "millisecond" | "milliseconds" => 0.001,
            "s" | "sec" | "secs" | "second" | "seconds" => 1.0,
            "m" | "min" | "mins" | "minute" | "minutes" => 60.0,
            "h" | "hour" | "hours" => 3_600.0,
            "d" | "day" | "days" => 86_400.0,
            _ => return None,
        };
        Some(number * unit)
    });
    seconds
        .filter(|seconds| (0.001..=CENTURY).contains(seconds))
        .map(Duration::from_secs_f64)
        .ok_or_else(|| "a duration above zero, such as '500ms', '5s' or '2 minutes'".into())
}

/// Every unit is a power of 1024, as in Flink.
pub fn size(text: &str) -> Result<usize, String> {
    let bytes = split_unit(text).and_then(|(number, unit)| {
        let power = match unit.as_str() {
            "" | "b" | "byte" | "bytes" => 0,
            "k" | "kb" | "kib" => 1,
            "m" | "mb" | "mib" => 2,
            "g" | "gb" | "gib" => 3,
            "t" | "tb" | "tib" => 4,
            _ => return None,
        };
        Some((number * 1024f64.powi(power)) as usize)
    });
    bytes.filter(|bytes| *bytes > 0).ok_or_else(|| "a size above zero, such as '512 KiB' or '16 MiB'".into())
}

pub fn show_size(bytes: usize) -> String {
    match [(30, "GiB"), (20, "MiB"), (10, "KiB")].into_iter().find(|(shift, _)| bytes.is_multiple_of(1 << shift)) {
        Some((shift, unit)) if bytes > 0 => format!("{} {unit}", bytes >> shift),
        _ => format!("{bytes} bytes"),
    }
}

pub fn flag(text: &str) -> Result<bool, String> {
    text.trim().to_ascii_lowercase().parse().map_err(|_| "'true' or 'false'".into())
}

/// The value that `text` names among `choices`, ignoring case.
pub fn choice<T: Copy>(text: &str, choices: &[(&str, T)]) -> Result<T, String> {
    match choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text.trim())) {
        Some((_, value)) => Ok(*value),
        None => {
            let names: Vec<_> = choices.iter().map(|(name, _)| format!("'{name}'")).collect();
            Err(format!("one of {}", names.join(", ")))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_take_flink_units() {
        assert_eq!(duration("100ms"), Ok(Duration::from_millis(100)));
        assert_eq!(duration("250"), Ok(Duration::from_millis(250)));
        assert_eq!(duration(" 2 Minutes "), Ok(Duration::from_secs(120)));
        for wrong in ["", "0s", "-1s", "5 parsecs", "1.2.3s", "99999999999999999999999d"] {
            assert!(duration(wrong).is_err(), "{wrong}");
        }
    }

    #[test]
    fn sizes_are_binary_and_print_back() {
        assert_eq!(size("16mb").map(show_size), Ok("16 MiB".into()));
        assert_eq!(size("1.5 KiB").map(show_size), Ok("1536 bytes".into()));
        assert!(size("0").is_err());
    }
}
