//! Finds the records of a JSON file, which may hold lines, arrays of objects, or pretty-printed objects.

use memchr::memchr;
use serde::{Deserialize, Serialize};

use super::scan::{Scanner, Stop};
use crate::framing::{Frame, Input, Skipper};

/// Deep enough for any record that can be stored, and shallow enough for the stack.
const FRAMING_DEPTH: usize = 300;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Place {
    /// At the start, or after an array: a `[` here opens an array of records.
    #[default]
    Start,
    InArray,
    AfterObject,
}

impl Place {
    pub fn next(&mut self, bytes: &[u8], input: Input) -> Frame {
        let is_gap = |byte: &&u8| byte.is_ascii_whitespace() || (*self == Place::InArray && **byte == b',');
        match (*self, bytes.first(), bytes.iter().take_while(is_gap).count()) {
            (_, None, _) => Frame::Incomplete,
            (_, _, gap @ 1..) => Frame::Skip(gap),
            (Place::InArray, Some(b']'), _) => {
                *self = Place::Start;
                Frame::Skip(1)
            }
            (Place::InArray, ..) => element(bytes),
            (Place::Start, Some(b'['), _) if matches!(bytes[1..].trim_ascii_start(), [] | [b'{' | b']', ..]) => {
                if bytes[1..].trim_ascii_start().is_empty() {
                    return Frame::Incomplete;
                }
                *self = Place::InArray;
                Frame::Skip(1)
            }
            _ => {
                let frame = top_level(bytes, input);
                if frame != Frame::Incomplete {
                    *self = Place::AfterObject;
                }
                frame
            }
        }
    }

    pub fn skipper(self, bytes: &[u8]) -> Skipper {
        let is_one_line = memchr(b'\n', bytes).is_none_or(|end| end > 4096);
        if self != Place::InArray && is_one_line { Skipper::Line } else { Skipper::value() }
    }
}

fn looks_whole(line: &[u8]) -> bool {
    line.first() == Some(&b'{') && line.trim_ascii_end().last() == Some(&b'}')
}

/// An element ends where its brackets close. If a fault in it keeps them from closing, it ends with its line.
fn element(bytes: &[u8]) -> Frame {
    let end = Skipper::value().feed(bytes);
    match memchr(b'\n', &bytes[..end.unwrap_or(bytes.len())]) {
        Some(line_end)
            if bytes[..line_end].trim_ascii() != b"{" && scan(bytes).is_err_and(|stop| stop != Stop::Ended) =>
        {
            Frame::line(bytes, line_end)
        }
        _ => end.map_or(Frame::Incomplete, Frame::whole),
    }
}

fn top_level(bytes: &[u8], input: Input) -> Frame {
    let Some(line_end) = memchr(b'\n', bytes) else {
        let complete = input == Input::Ended && scan(bytes) != Err(Stop::Ended);
        return if complete { Frame::whole(bytes.len()) } else { Frame::Incomplete };
    };
    let first_line = Frame::line(bytes, line_end);
    let may_run_on = matches!(bytes[line_end..].trim_ascii_start(), [] | [b',' | b']' | b'}', ..]);
    if (looks_whole(&bytes[..line_end]) && !may_run_on) || bytes[0] != b'{' {
        return first_line;
    }
    let mut later_lines = bytes[line_end + 1..].split_inclusive(|byte| *byte == b'\n');
    let is_pretty = bytes[..line_end].trim_ascii() == b"{";
    match scan(bytes) {
        Ok(end) if end > line_end => Frame::whole(end),
        // A pretty-printed object runs on until a line starts another, whether it is broken or not.
        Err(stop) if is_pretty && !later_lines.clone().next().is_some_and(looks_whole) => {
            let mut end = line_end + 1;
            for line in later_lines {
                match line.first() {
                    _ if stop == Stop::Ended => break,
                    Some(b'{') => return Frame::whole(end),
                    Some(b'}') => return Frame::whole(end + 1),
                    _ => end += line.len(),
                }
            }
            Frame::Incomplete
        }
        // Otherwise it is one broken line, unless it may be the start of an object that is still being written.
        Err(Stop::Ended) if !later_lines.any(looks_whole) => {
            let nothing_follows = bytes[line_end..].trim_ascii().is_empty();
            if nothing_follows && input != Input::Partial { first_line } else { Frame::Incomplete }
        }
        _ => first_line,
    }
}

/// The end of the value that `bytes` starts with.
fn scan(bytes: &[u8]) -> Result<usize, Stop> {
    // Growing the window keeps a run of broken lines from costing a pass over the buffer each.
    let mut window = 4096;
    loop {
        let part = &bytes[..window.min(bytes.len())];
        let (text, cut_short) = match simdutf8::compat::from_utf8(part) {
            Ok(text) => (text, true),
            Err(cause) => {
                (std::str::from_utf8(&part[..cause.valid_up_to()]).unwrap_or_default(), cause.error_len().is_none())
            }
        };
        let mut scanner = Scanner::new(text);
        match scanner.skip_value(FRAMING_DEPTH) {
            Err(Stop::Ended) if !cut_short => return Err(Stop::Unexpected),
            Err(Stop::Ended) if part.len() < bytes.len() => window *= 8,
            result => return result.map(|_| scanner.at),
        }
    }
}
