//! Java's date patterns, such as `yyyy-MM-dd HH:mm`, as chrono's.

use chrono::format::{Item, StrftimeItems};

/// A pattern with a `%` in it is taken to be chrono's already, as DataFusion's functions have it.
pub fn compile(pattern: &str) -> Result<Vec<Item<'static>>, String> {
    let format = if pattern.contains('%') { pattern.to_owned() } else { translate(pattern)? };
    StrftimeItems::new(&format).parse_to_owned().map_err(|_| format!("`{pattern}` is not a date pattern"))
}

fn translate(pattern: &str) -> Result<String, String> {
    let (mut format, mut characters, mut quoted) = (String::new(), pattern.chars().peekable(), false);
    while let Some(letter) = characters.next() {
        if letter == '\'' && characters.next_if_eq(&'\'').is_none() {
            quoted = !quoted;
            continue;
        }
        if quoted || !letter.is_ascii_alphabetic() {
            format.push(letter);
            continue;
        }
        let count = 1 + std::iter::from_fn(|| characters.next_if_eq(&letter)).count();
        format += match (letter, count) {
            ('y' | 'u', 2) => "%y",
            ('y' | 'u', _) => "%Y",
            ('M', 1) => "%-m",
            ('M', 2) => "%m",
            ('M', 3) => "%b",
            ('M', 4) => "%B",
            ('d', 1) => "%-d",
            ('d', 2) => "%d",
            ('D', 1) => "%-j",
            ('D', 3) => "%j",
            ('E', 1..=3) => "%a",
            ('E', 4) => "%A",
            ('a', 1) => "%p",
            ('H', 1) => "%-H",
            ('H', 2) => "%H",
            ('h', 1) => "%-I",
            ('h', 2) => "%I",
            ('m', 1) => "%-M",
            ('m', 2) => "%M",
            ('s', 1) => "%-S",
            ('s', 2) => "%S",
            ('S', 3) => "%3f",
            ('S', 6) => "%6f",
            ('S', 9) => "%9f",
            ('Z', 1..=3) | ('x' | 'X', 2) => "%z",
            ('x' | 'X', 3) => "%:z",
            ('Y', _) => return Err(format!("`Y` in `{pattern}` is the year of the week; write `yyyy` for the year")),
            _ => return Err(format!("`{}` in `{pattern}` is not supported", letter.to_string().repeat(count))),
        };
    }
    Ok(format)
}
