//! A piece of SQL with its origin, and errors that point into it.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, LazyLock},
};

use freshet_api::{Error, Result, Span, options::secrets};
use regex::Regex;

/// SQL statements, with the name that errors give as their place.
#[derive(Clone)]
pub struct Script {
    name: Arc<str>,
    text: Arc<str>,
    base_dir: PathBuf,
}

impl Script {
    /// Statements whose relative paths start from the working directory.
    pub fn new(name: &str, text: &str) -> Self {
        let text = text.strip_prefix('\u{feff}').unwrap_or(text);
        Self { name: name.into(), text: text.into(), base_dir: std::env::current_dir().unwrap_or_default() }
    }

    /// A file's statements, whose relative paths start from its folder.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let failed = |cause| Error::io(format_args!("read `{}`", path.display()), &cause);
        let script = Self::from_bytes(&path.display().to_string(), std::fs::read(path).map_err(failed)?)?;
        let folder = std::path::absolute(path).map_err(failed)?.parent().map(Path::canonicalize);
        Ok(Self { base_dir: folder.transpose().map_err(failed)?.unwrap_or_default(), ..script })
    }

    /// Statements whose relative paths start from `base_dir`.
    pub(crate) fn based(name: &str, text: &str, base_dir: &Path) -> Self {
        Self { base_dir: base_dir.into(), ..Self::new(name, text) }
    }

    pub(crate) fn from_bytes(name: &str, bytes: Vec<u8>) -> Result<Self> {
        let units = |unit: fn([u8; 2]) -> u16| bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>();
        let text = match bytes[..] {
            [0xff, 0xfe, ..] => String::from_utf16(&units(u16::from_le_bytes)).ok(),
            [0xfe, 0xff, ..] => String::from_utf16(&units(u16::from_be_bytes)).ok(),
            _ => std::str::from_utf8(&bytes).ok().map(String::from),
        };
        let text = text.ok_or_else(|| {
            let line = bytes.utf8_chunks().next().map_or(1, |sound| sound.valid().split('\n').count());
            Error::new(format!("`{name}` is not UTF-8 text, from line {line} on")).hint("save it as UTF-8")
        })?;
        Ok(Self::new(name, &text))
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn text(&self) -> &str {
        &self.text
    }

    pub(crate) fn base_dir(&self) -> &Path {
        &self.base_dir
    }

    /// The file, line and column of an offset, and the offset of that line.
    fn position(&self, offset: usize) -> (usize, usize, usize) {
        let before = &self.text[..self.text.floor_char_boundary(offset)];
        let line_start = before.rfind('\n').map_or(0, |end| end + 1);
        (before.matches('\n').count() + 1, before[line_start..].chars().count(), line_start)
    }

    /// Shows the line that `error` points at, or else the first line of its statement.
    pub(crate) fn locate(&self, error: Error, statement: Span) -> Error {
        const CONTEXT: usize = 80;
        let span = error.span().unwrap_or(statement);
        let (number, column, line_start) = self.position(span.start);
        let line = mask_secrets(self.text[line_start..].lines().next().unwrap_or_default());
        let indent = mask_secrets(&self.text[line_start..self.text.floor_char_boundary(span.start)]).chars().count();
        let skipped = indent.saturating_sub(CONTEXT);
        let shown: String =
            line.chars().skip(skipped).take(2 * CONTEXT).map(|c| if c.is_control() { ' ' } else { c }).collect();
        let mut place = format!("{}:{number}:{}\n {number} | {shown}", self.name, column + 1);
        if error.span().is_some() {
            let marked = self.text.get(span.start..span.end).and_then(|text| text.lines().next()).unwrap_or_default();
            let carets = "^".repeat(marked.chars().count().clamp(1, CONTEXT));
            place += &format!("\n {} | {}{carets}", " ".repeat(number.to_string().len()), " ".repeat(indent - skipped));
        }
        error.place(place)
    }
}

/// Whether a password or a key is written out in `text`.
pub fn has_secret(text: &str) -> bool {
    mask_secrets(text) != text
}

/// Hides the value after each key that names a secret. It has to work on lines that do not parse.
fn mask_secrets(line: &str) -> String {
    static VALUE: LazyLock<Option<Regex>> = LazyLock::new(|| {
        let quoted = r#"'(?:[^']|'')*'?|"(?:[^"]|"")*"?"#;
        Regex::new(&format!(r#"^['"`]?\s*(?:[=:]+\s*({quoted}|[^,)]+)|\s({quoted}))"#)).ok()
    });
    let (mut masked, mut rest) = (String::new(), line);
    while let Some(first) = rest.chars().next() {
        let size = rest.find(|c: char| !c.is_alphanumeric() && !"._-".contains(c)).unwrap_or(rest.len());
        let (word, after) = rest.split_at(size.max(first.len_utf8()));
        masked += word;
        let found = VALUE.as_ref().filter(|_| secrets::is_secret(word)).and_then(|value| value.captures(after));
        rest = match found.and_then(|found| found.get(1).or(found.get(2))) {
            Some(value) if !secrets::is_reference(value.as_str().trim_matches('\'')) => {
                masked += &format!("{}{}", &after[..value.start()], secrets::MASK);
                &after[value.end()..]
            }
            _ => after,
        };
    }
    masked
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_secret_is_masked_however_its_line_is_mistyped() {
        for line in ["'a.password' = 'x y'", "password=x y", "'password': 'x y'", "password 'x y'", "secretKey = 'x y"]
        {
            let masked = super::mask_secrets(&format!("WITH (b = 'c', {line}"));
            assert!(
                masked.starts_with("WITH (b = 'c', ") && !masked.contains('x') && !masked.ends_with('y'),
                "{masked}"
            );
        }
    }
}
