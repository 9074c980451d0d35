//! The layout of one CSV file: its delimiter and header, found from its head, and the ends of its rows.

use freshet_api::{Error, Result, error::excerpt, types};
use memchr::{memchr, memchr2};
use serde::{Deserialize, Serialize};

use super::{
    dialect::{self, Cell, Dialect, RowEnd, is_empty_row},
    is_plain_number, unnamed_column,
};
use crate::framing::{Frame, Input};

const SAMPLED_ROWS: usize = 40;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout {
    pub delimiter: u8,
    pub header: Option<Vec<String>>,
    /// The usual number of cells in a row.
    width: usize,
}

struct Row {
    start: usize,
    end: usize,
    cells: Vec<Vec<u8>>,
    before_gap: bool,
}

impl Layout {
    pub fn without_header(dialect: &Dialect) -> Self {
        Self { delimiter: dialect.delimiter.unwrap_or(b','), header: None, width: 0 }
    }

    /// The layout and the size of what comes before the data, or `None` until there is enough to tell.
    pub fn detect(
        dialect: &Dialect,
        declared: &[String],
        file: &str,
        bytes: &[u8],
        input: Input,
    ) -> Result<Option<(Self, usize)>> {
        // Excel may name the delimiter on a line of its own.
        let (named, from) = match bytes {
            [b's', b'e', b'p', b'=', delimiter, b'\r' | b'\n', ..] => (Some(*delimiter), 5),
            _ => (None, 0),
        };
        let candidates = dialect.delimiter.or(named).map_or(b"|\t;,".to_vec(), |delimiter| vec![delimiter]);
        let readings = candidates.into_iter().map(|delimiter| {
            let rows = sample(dialect, delimiter, bytes, from, input);
            let (agreeing, width) = usual_width(&rows);
            ((width > 1, agreeing, width), delimiter, rows)
        });
        let Some(((_, _, width), delimiter, rows)) = readings.max_by_key(|(score, ..)| *score) else { return Ok(None) };
        if rows.is_empty() {
            return Ok(None);
        }
        let first = (0..rows.len()).position(|row| !is_title(&rows[row..], width)).unwrap_or(0);
        // Until a row follows, the header may yet turn out to be a title.
        if first + 1 == rows.len() && input == Input::Growing && declared.is_empty() && dialect.header != Some(false) {
            return Ok(None);
        }
        let cells = &rows[first].cells;
        if !has_header(dialect, declared, cells).map_err(|error| error.place(file))? {
            return Ok(Some((Self { delimiter, header: None, width }, from)));
        }
        if first > 0 && dialect.delimiter.or(named).is_none() && !is_surely_title(&rows[first - 1..]) {
            return Err(Error::new("the first line may be a title, or the header of a single column")
                .place(file)
                .hint(format!(
                    "set '{}' to '{}' if it is a title, or else to a character that the file lacks",
                    dialect::DELIMITER.key,
                    delimiter.escape_ascii()
                )));
        }
        if names_numbers(&rows[first + 1..]) && rows.len() > first + 2 {
            tracing::warn!(
                "{file}: the row after the header has only text where later rows have numbers; it is read as data"
            );
        }
        let header = names(dialect, cells).map_err(|error| error.place(file))?;
        for column in declared.iter().filter(|column| !header.iter().any(|name| types::same_name(name, column))) {
            tracing::warn!("{file}: its header has no `{column}`, which reads NULL");
        }
        for title in &rows[..first] {
            let text = String::from_utf8_lossy(bytes[title.start..title.end].trim_ascii());
            tracing::warn!("{file}: took `{}` for a title above the header, and skipped it", excerpt(&text));
        }
        let layout = Self { delimiter, width: header.len(), header: Some(header) };
        Ok(Some((layout, rows[first].end)))
    }

    pub fn next(&self, dialect: &Dialect, bytes: &[u8], input: Input) -> Frame {
        let line_end = memchr(b'\n', bytes);
        if let Some(end) = line_end {
            let special = memchr2(dialect.quote.unwrap_or(b'\n'), dialect.escape.unwrap_or(b'\n'), &bytes[..end]);
            if special.is_none() || is_comment(dialect, bytes) {
                return Frame::line(bytes, end);
            }
        }
        let mut cells = Vec::new();
        let last = |complete: bool| {
            if complete && input == Input::Ended { Frame::whole(bytes.len()) } else { Frame::Incomplete }
        };
        match (dialect.split(self.delimiter, bytes, &mut cells), line_end) {
            (RowEnd::Line(end), _) => Frame::line(bytes, end),
            (RowEnd::Input, _) => last(!bytes.is_empty() && (cells.len() >= self.width || is_empty_row(bytes, &cells))),
            (RowEnd::TextAfterQuote, Some(end)) => Frame::line(bytes, end),
            (RowEnd::TextAfterQuote, None) => last(true),
            (RowEnd::UnclosedQuote, Some(end)) if self.are_rows(dialect, &bytes[end + 1..], input) => {
                Frame::line(bytes, end)
            }
            (RowEnd::UnclosedQuote, _) => Frame::Incomplete,
        }
    }

    /// Whether the lines after an unclosed quote are rows of their own, so that the quote was a stray one.
    fn are_rows(&self, dialect: &Dialect, bytes: &[u8], input: Input) -> bool {
        const CONVINCING: usize = 1000;
        let mut cells = Vec::new();
        let lines = bytes.split_inclusive(|byte| *byte == b'\n').filter(|line| !line.trim_ascii().is_empty());
        let lines: Vec<_> = lines.filter(|line| line.ends_with(b"\n")).take(CONVINCING).collect();
        let is_row = |line: &&&[u8]| {
            dialect.split(self.delimiter, line, &mut cells);
            cells.len() == self.width
        };
        let rows = lines.iter().filter(is_row).count();
        self.width > 1 && (input != Input::Partial || lines.len() == CONVINCING) && rows >= 2 && 2 * rows > lines.len()
    }
}

pub fn is_comment(dialect: &Dialect, bytes: &[u8]) -> bool {
    dialect.comments && bytes.starts_with(b"#")
}

/// The first complete rows that hold anything.
fn sample(dialect: &Dialect, delimiter: u8, bytes: &[u8], mut start: usize, input: Input) -> Vec<Row> {
    let (mut rows, mut cells) = (Vec::<Row>::new(), Vec::<Cell>::new());
    while rows.len() < SAMPLED_ROWS && start < bytes.len() {
        let rest = &bytes[start..];
        let size = match (dialect.split(delimiter, rest, &mut cells), memchr(b'\n', rest)) {
            (_, Some(end)) if is_comment(dialect, rest) => end + 1,
            (RowEnd::Line(end), _) | (RowEnd::TextAfterQuote | RowEnd::UnclosedQuote, Some(end)) => end + 1,
            _ if input == Input::Ended => rest.len(),
            _ => break,
        };
        if is_comment(dialect, rest) || (!cells.is_empty() && is_empty_row(rest, &cells)) {
            rows.last_mut().into_iter().for_each(|row| row.before_gap = true);
        } else {
            let text = |cell: &Cell| match std::str::from_utf8(&rest[cell.range.clone()]) {
                Ok(written) => dialect.unescape(cell, written).as_bytes().to_vec(),
                Err(_) => rest[cell.range.clone()].to_vec(),
            };
            rows.push(Row { start, end: start + size, cells: cells.iter().map(text).collect(), before_gap: false });
        }
        start += size;
    }
    rows
}

/// How many rows have the commonest number of cells, and that number.
fn usual_width(rows: &[Row]) -> (usize, usize) {
    let agreeing = |width| rows.iter().filter(|row| row.cells.len() == width).count();
    let widths = rows.iter().map(|row| (agreeing(row.cells.len()), row.cells.len()));
    // Several lines of title may outnumber the rows of a short table.
    widths
        .max_by_key(|(agreeing, width)| (*width > 1 && (*agreeing > 1 || rows.len() <= 2), *agreeing, *width))
        .unwrap_or_default()
}

fn is_number(cell: &[u8]) -> bool {
    std::str::from_utf8(cell).is_ok_and(is_plain_number)
}

/// Whether the first of `rows` has no number, and stands above a column that has nothing else.
fn names_numbers(rows: &[Row]) -> bool {
    let [first, later @ ..] = rows else { return false };
    let is_numeric = |column: usize| later.iter().all(|row| row.cells.get(column).is_some_and(|cell| is_number(cell)));
    !later.is_empty() && !first.cells.iter().any(|cell| is_number(cell)) && (0..first.cells.len()).any(is_numeric)
}

/// Whether the first of `rows` comes before the header.
fn is_title(rows: &[Row], width: usize) -> bool {
    let row = &rows[0];
    let only_first_cell = row.cells.iter().skip(1).all(|cell| cell.trim_ascii().is_empty());
    let signs = [row.cells.len() < width, row.before_gap, names_numbers(&rows[1..])];
    (width > 1 && only_first_cell) || signs.into_iter().filter(|sign| *sign).count() >= 2
}

/// A lone cell above wider rows could also head one column whose values hold the delimiter.
fn is_surely_title(rows: &[Row]) -> bool {
    let (title, header) = (&rows[0], &rows[1]);
    let looks_like_name = |cell: &Vec<u8>| cell.first().is_some_and(|first| *first != b' ' && !first.is_ascii_digit());
    let is_prose =
        title.cells.first().is_some_and(|cell| cell.contains(&b' ')) && header.cells.iter().all(looks_like_name);
    title.cells.len() > 1 || title.before_gap || is_prose || names_numbers(&rows[1..])
}

fn has_header(dialect: &Dialect, declared: &[String], cells: &[Vec<u8>]) -> Result<bool> {
    let is_declared =
        |cell: &&Vec<u8>| declared.iter().any(|name| types::same_name(name, String::from_utf8_lossy(cell).trim()));
    match (dialect.header, cells.iter().filter(is_declared).count()) {
        (Some(header), _) => Ok(header),
        (None, named) if named >= cells.len().min(declared.len()) => Ok(true),
        (None, 0) => Ok(false),
        (None, _) => {
            Err(Error::new("the first row has some of the declared columns' names, so it may or may not be a header")
                .hint(format!("set '{}' to 'true' or 'false'", dialect::HEADER.key)))
        }
    }
}

fn names(dialect: &Dialect, cells: &[Vec<u8>]) -> Result<Vec<String>> {
    let name = |(index, cell): (usize, &Vec<u8>)| match std::str::from_utf8(cell).map(str::trim) {
        Ok("") => Ok(unnamed_column(index)),
        Ok(name) if is_plain_number(name) && dialect.header.is_none() => Err(Error::new(format!(
            "the first row has the number `{name}` where a column name should be"
        ))
        .hint(format!(
            "set '{key}' = 'false' if the file has no header, or '{key}' = 'true' if that is a name",
            key = dialect::HEADER.key
        ))),
        Ok(name) => Ok(name.to_owned()),
        Err(_) => Err(Error::new("the header is not valid UTF-8")
            .hint("name the file's encoding, as in 'encoding' = 'windows-1252'")),
    };
    let names = cells.iter().enumerate().map(name).collect::<Result<Vec<_>>>()?;
    match types::repeated_name(names.iter().map(String::as_str)) {
        Some(name) => Err(Error::new(format!("the header has two columns named `{name}`")).hint("rename one of them")),
        None => Ok(names),
    }
}
