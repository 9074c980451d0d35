//! What snapshots and the log both do to a value, so that it is the same from either.

use chrono::NaiveDate;
use freshet_database::{Cell, RowsBuilder};

use crate::charset::Charset;

/// A date and a time of day, as MySQL has them.
pub struct Moment {
    pub date: [u32; 3],
    pub time: [u32; 3],
    pub micros: u32,
}

impl Moment {
    /// A date with a zero for its month or day is none. One such as February 30 is kept as text.
    #[inline]
    pub fn push(&self, out: &mut RowsBuilder, column: usize, has_time: bool) {
        let Self { date: [year, month, day], time: [hour, minute, second], micros } = *self;
        let days = NaiveDate::from_ymd_opt(year as i32, month, day).map(|date| i64::from(date.to_epoch_days()));
        let seconds = i64::from(hour * 3600 + minute * 60 + second);
        match days {
            _ if month == 0 || day == 0 => out.push(column, &Cell::Null),
            Some(days) if has_time => {
                out.push(column, &Cell::Integer((days * 86_400 + seconds) * 1_000_000 + i64::from(micros)))
            }
            Some(days) => out.push(column, &Cell::Integer(days)),
            None => {
                let time =
                    if has_time { format!(" {}", time_text(false, self.time, micros, 6)) } else { String::new() };
                out.push(column, &Cell::Misfit(&format!("{year:04}-{month:02}-{day:02}{time}")));
            }
        }
    }
}

/// A `TIME`, with `digits` after the point.
pub fn time_text(is_negative: bool, [hours, minutes, seconds]: [u32; 3], micros: u32, digits: usize) -> String {
    let text = format!("{}{hours:02}:{minutes:02}:{seconds:02}.{micros:06}", if is_negative { "-" } else { "" });
    text[..text.len() - if digits == 0 { 7 } else { 6 - digits.min(6) }].into()
}

#[inline]
pub fn push_text(out: &mut RowsBuilder, column: usize, bytes: &[u8], charset: Charset) {
    match charset.decode(bytes) {
        Some(text) => out.push(column, &Cell::Text(&text)),
        None => out.push_fault(column, "the text is not valid in the column's character set"),
    }
}

pub fn big_endian(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |value, byte| value << 8 | u64::from(*byte))
}
