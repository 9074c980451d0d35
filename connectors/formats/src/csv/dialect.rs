//! CSV's options, and splitting one row into cells. Unlike lenient readers, this tells a quoted empty string from
//! NULL, and reports a stray quote where they would swallow the rows after it.

use std::{borrow::Cow, ops::Range};

use freshet_api::{OptionSpec, Options, Result, options::units};

pub const DELIMITER: OptionSpec = OptionSpec::new(
    "csv.field-delimiter",
    "One character, or `\\t`. By default a comma, semicolon, tab or bar is detected in each file; in messages it is a comma.",
);
pub const HEADER: OptionSpec = OptionSpec::new(
    "csv.header",
    "Whether files start with column names. By default they do, unless columns are declared and the row lacks their names.",
);
pub const QUOTE: OptionSpec = OptionSpec::with_default("csv.quote-character", "\"", "Encloses a cell.");
pub const NO_QUOTE: OptionSpec =
    OptionSpec::with_default("csv.disable-quote-character", "false", "Reads quotes as plain text.");
pub const ESCAPE: OptionSpec = OptionSpec::new("csv.escape-character", "Makes the next character plain text.");
pub const COMMENTS: OptionSpec =
    OptionSpec::with_default("csv.allow-comments", "false", "Skips lines that start with `#`.");
pub const NULL: OptionSpec = OptionSpec::new("csv.null-literal", "Text that means NULL, as an empty cell does.");

#[derive(Clone, Debug)]
pub struct Dialect {
    pub delimiter: Option<u8>,
    pub header: Option<bool>,
    pub quote: Option<u8>,
    pub escape: Option<u8>,
    pub comments: bool,
    pub null: Option<String>,
}

pub struct Cell {
    /// Within the quotes, if it has any.
    pub range: Range<usize>,
    pub quoted: bool,
    escaped: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RowEnd {
    /// At the line feed with this offset.
    Line(usize),
    /// With the input.
    Input,
    UnclosedQuote,
    TextAfterQuote,
}

fn character(text: &str) -> Result<u8, String> {
    let code = text.strip_prefix("\\u").and_then(|hex| u8::from_str_radix(hex, 16).ok());
    let byte = match text.as_bytes() {
        b"\\t" => Some(b'\t'),
        [byte] => Some(*byte),
        _ => code,
    };
    byte.filter(|byte| byte.is_ascii() && !b"\r\n".contains(byte))
        .ok_or_else(|| "one ASCII character, '\\t', or a code such as '\\u0001'".into())
}

impl Dialect {
    pub fn from_options(options: &Options) -> Result<Self> {
        let quote = options.required(&QUOTE, character)?;
        Ok(Self {
            delimiter: options.optional(&DELIMITER, character)?,
            header: options.optional(&HEADER, units::flag)?,
            quote: (!options.required(&NO_QUOTE, units::flag)?).then_some(quote),
            escape: options.optional(&ESCAPE, character)?.filter(|escape| *escape != quote),
            comments: options.required(&COMMENTS, units::flag)?,
            null: options.text(&NULL)?,
        })
    }

    /// Splits the row that `bytes` start with.
    pub fn split(&self, delimiter: u8, bytes: &[u8], cells: &mut Vec<Cell>) -> RowEnd {
        cells.clear();
        let mut at = 0;
        loop {
            let quoted = self.quote.is_some() && bytes.get(at).copied() == self.quote;
            at += usize::from(quoted);
            let (start, mut escaped) = (at, false);
            while let Some(byte) = bytes.get(at).copied() {
                let is_quote = quoted && Some(byte) == self.quote;
                if at + 1 < bytes.len() && (Some(byte) == self.escape || (is_quote && bytes[at + 1] == byte)) {
                    escaped = true;
                    at += 2;
                } else if is_quote || (!quoted && (byte == delimiter || byte == b'\n')) {
                    break;
                } else {
                    at += 1;
                }
            }
            let mut end = at;
            if quoted {
                if at == bytes.len() {
                    return RowEnd::UnclosedQuote;
                }
                at += 1 + usize::from(bytes.get(at + 1) == Some(&b'\r'));
            } else if bytes.get(at) != Some(&delimiter) && bytes[start..end].ends_with(b"\r") {
                end -= 1;
            }
            cells.push(Cell { range: start..end, quoted, escaped });
            match bytes.get(at) {
                None => return RowEnd::Input,
                Some(b'\n') => return RowEnd::Line(at),
                Some(byte) if *byte == delimiter => at += 1,
                Some(_) => return RowEnd::TextAfterQuote,
            }
        }
    }

    /// A cell's text, given what its range holds.
    pub fn unescape<'a>(&self, cell: &Cell, written: &'a str) -> Cow<'a, str> {
        if !cell.escaped {
            return Cow::Borrowed(written);
        }
        let marks = [self.escape, self.quote.filter(|_| cell.quoted)].map(|mark| mark.map(char::from));
        let (mut text, mut characters) = (String::new(), written.chars());
        while let Some(character) = characters.next() {
            text.push(if marks.contains(&Some(character)) {
                characters.next().unwrap_or(character)
            } else {
                character
            });
        }
        Cow::Owned(text)
    }
}

/// Whether a row holds nothing, as spreadsheets write their empty rows.
pub fn is_empty_row(bytes: &[u8], cells: &[Cell]) -> bool {
    cells.iter().all(|cell| !cell.quoted && bytes[cell.range.clone()].trim_ascii().is_empty())
}
