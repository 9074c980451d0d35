//! Splitting, searching and padding text. Positions count characters, from 1.

use arrow::{
    array::ArrayRef,
    datatypes::{
        DataType::{Int32, Utf8},
        Int32Type,
    },
};
use freshet_api::types;

use super::{
    call::{Call, Lack::Null, append_text, too_long},
    function::{Forms, Function, Parameter::*},
};

pub fn functions() -> Vec<Function> {
    const PADDING: Forms = &[&[Printable, Integer], &[Printable, Integer, Printable]];
    vec![
        Function::new("split", &[&[Text, Text]], types::array_of(Utf8), split),
        Function::new("split_index", &[&[Text, Text, Integer], &[Text, Integer, Integer]], Utf8, split_index),
        Function::new("locate", &[&[Text, Text], &[Text, Text, Integer]], Int32, locate),
        Function::new("instr_nth", &[&[Text, Text, Integer, Integer]], Int32, instr_nth),
        // With DataFusion's meaning. Its own panic on a column with a negative length.
        Function::new("lpad", PADDING, Utf8, |call| pad(call, Side::Left)),
        Function::new("rpad", PADDING, Utf8, |call| pad(call, Side::Right)),
    ]
}

fn split(call: &Call) -> Result<ArrayRef, String> {
    let (text, delimiter) = (call.text(0), call.text(1));
    call.write_text_arrays(|row, parts| {
        let append = |part| append_text(parts, Some(part));
        match (text(row)?, delimiter(row)?) {
            ("", _) => Ok(()),
            (text, "") => text.split_inclusive(|_| true).try_for_each(append),
            (text, delimiter) => text.split(delimiter).try_for_each(append),
        }
    })
}

fn split_index(call: &Call) -> Result<ArrayRef, String> {
    let (text, delimiter, code, index) = (call.text(0), call.text(1), call.integer(1), call.integer(2));
    call.give_texts(|row| {
        let text = Some(text(row)?).filter(|text| !text.is_empty()).ok_or(Null)?;
        let index = usize::try_from(index(row)?).map_err(|_| Null)?;
        let part = match delimiter(row) {
            Ok("") => text.split(char::is_whitespace).nth(index),
            Ok(delimiter) if let [byte] = delimiter.as_bytes() => between_bytes(text, *byte, index),
            Ok(delimiter) => text.split(delimiter).nth(index),
            Err(_) => {
                let code = u8::try_from(code(row)?).ok().filter(|code| *code > 0).ok_or(Null)?;
                text.split(char::from(code)).nth(index)
            }
        };
        part.ok_or(Null)
    })
}

/// Spares each row the setting up of a substring searcher.
fn between_bytes(text: &str, delimiter: u8, index: usize) -> Option<&str> {
    let mut ends = memchr::memchr_iter(delimiter, text.as_bytes());
    let start = if index == 0 { 0 } else { ends.nth(index - 1)? + 1 };
    text.get(start..ends.next().unwrap_or(text.len()))
}

/// Where each character starts, and then the end.
fn boundaries(text: &str) -> impl DoubleEndedIterator<Item = usize> {
    text.char_indices().map(|(at, _)| at).chain([text.len()])
}

fn position(text: &str, found: Option<usize>) -> i32 {
    found.map_or(0, |at| text[..at].chars().count() as i32 + 1)
}

fn locate(call: &Call) -> Result<ArrayRef, String> {
    let (wanted, text, from) = (call.text(0), call.text(1), call.integer_or(2, 1));
    call.give::<Int32Type>(|row| {
        let (wanted, text, from) = (wanted(row)?, text(row)?, from(row)?);
        let start = boundaries(text).nth(if wanted.is_empty() { 0 } else { from.max(1) as usize - 1 });
        Ok(position(text, start.and_then(|start| Some(start + text[start..].find(wanted)?))))
    })
}

/// A negative start counts from the end, and searches backwards for a match that ends by then.
fn instr_nth(call: &Call) -> Result<ArrayRef, String> {
    let (text, wanted, from, nth) = (call.text(0), call.text(1), call.integer(2), call.integer(3));
    call.give::<Int32Type>(|row| {
        let (text, wanted, from, nth) = (text(row)?, wanted(row)?, from(row)?, nth(row)?);
        if nth < 1 {
            return Err(format!("occurrences count from 1, so there is none numbered {nth}").into());
        }
        let (skipped, earlier) = ((from.unsigned_abs() as usize).saturating_sub(1), nth as usize - 1);
        let found = match from {
            0 => None,
            1.. => boundaries(text).skip(skipped).filter(|at| text[*at..].starts_with(wanted)).nth(earlier),
            _ => {
                let mut ends = boundaries(text).rev().skip(skipped).filter(|at| text[..*at].ends_with(wanted));
                ends.nth(earlier).map(|end| end - wanted.len())
            }
        };
        Ok(position(text, found))
    })
}

enum Side {
    Left,
    Right,
}

fn pad(call: &Call, side: Side) -> Result<ArrayRef, String> {
    let (text, length, filler) = (call.text(0), call.integer(1), call.text_or(2, " "));
    call.write_texts(|row, out| {
        let (text, length, filler) = (text(row)?, length(row)?.max(0) as usize, filler(row)?);
        i32::try_from(out.len() + length).map_err(|_| too_long())?;
        let kept = &text[..boundaries(text).nth(length).unwrap_or(text.len())];
        let padding = filler.chars().cycle().take(length - kept.chars().count());
        match side {
            Side::Left => out.extend(padding.chain(kept.chars())),
            Side::Right => out.extend(kept.chars().chain(padding)),
        }
        Ok(())
    })
}
