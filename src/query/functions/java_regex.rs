//! Java's regular expressions, run by the `regex` crate.

use std::{cell::RefCell, ops::Range};

use freshet_api::error::excerpt;
use regex::{CaptureLocations, Regex, RegexBuilder};

use super::compiled::Pattern;

/// Java's `\p{..}` of these names take only ASCII.
const POSIX_CLASSES: [&str; 12] =
    ["Alnum", "Alpha", "Blank", "Cntrl", "Digit", "Graph", "Lower", "Print", "Punct", "Space", "Upper", "XDigit"];

pub struct JavaRegex {
    pub regex: Regex,
    /// The groups of the last [`Self::capture_at`].
    groups: RefCell<CaptureLocations>,
}

impl Pattern for JavaRegex {
    fn compile(text: &str) -> Result<Self, String> {
        // In CRLF mode a dot stops at a carriage return, as Java's does.
        let regex = RegexBuilder::new(&translate(text)).crlf(true).build().map_err(|cause| {
            let cause = cause.to_string();
            let why = cause.rsplit("error: ").next().unwrap_or_default();
            format!("cannot use the regular expression `{}`: {why}", excerpt(text))
        })?;
        Ok(Self { groups: regex.capture_locations().into(), regex })
    }
}

impl JavaRegex {
    pub fn capture_at(&self, text: &str, start: usize) -> Option<Range<usize>> {
        Some(self.regex.captures_read_at(&mut self.groups.borrow_mut(), text, start)?.range())
    }

    pub fn captured<'a>(&self, text: &'a str, group: usize) -> Option<&'a str> {
        (group < self.regex.captures_len()).then_some(())?;
        self.groups.borrow().get(group).and_then(|(start, end)| text.get(start..end))
    }

    /// Unlike the crate's, these include an empty match right after another match.
    pub fn matches(&self, text: &str, with_groups: bool) -> impl Iterator<Item = Range<usize>> {
        let mut next_start = Some(0);
        std::iter::from_fn(move || {
            let start = next_start.take()?;
            let found =
                if with_groups { self.capture_at(text, start)? } else { self.regex.find_at(text, start)?.range() };
            let step = if found.is_empty() { text[found.end..].chars().next().map(char::len_utf8) } else { Some(0) };
            next_start = step.map(|step| found.end + step);
            Some(found)
        })
    }

    /// The matches at which Java's `split` cuts.
    pub fn separators(&self, text: &str) -> impl Iterator<Item = Range<usize>> {
        self.matches(text, false).filter(|found| found.end > 0)
    }
}

fn translate(java: &str) -> String {
    let (mut rest, is_unicode) = java.strip_prefix("(?U)").map_or((java, false), |rest| (rest, true));
    let mut translated = String::new();
    while let Some((plain, escaped)) = rest.split_once('\\') {
        translated += &without_set_difference(plain);
        let mut characters = escaped.chars();
        let letter = characters.next();
        rest = characters.as_str();
        let class = |members: &str| {
            format!("[{}{members}]", if letter.is_some_and(|letter| letter.is_uppercase()) { "^" } else { "" })
        };
        translated += &match letter {
            Some('d' | 'D') if !is_unicode => class("0-9"),
            Some('w' | 'W') if !is_unicode => class("0-9A-Za-z_"),
            Some('s' | 'S') if !is_unicode => class("[:space:]"),
            Some('h' | 'H') => class(r"\t\p{Zs}"),
            Some('p' | 'P') if !is_unicode && let Some((name, after)) = posix_class(rest) => {
                rest = after;
                class(&format!("[:{}:]", name.to_lowercase()))
            }
            Some('Q') => {
                let (quoted, after) = rest.split_once(r"\E").unwrap_or((rest, ""));
                rest = after;
                regex::escape(quoted)
            }
            Some(literal) if !literal.is_ascii_alphanumeric() => format!(r"\x{{{:x}}}", u32::from(literal)),
            Some(letter) => format!(r"\{letter}"),
            None => r"\".into(),
        };
    }
    translated + &without_set_difference(rest)
}

fn posix_class(text: &str) -> Option<(&str, &str)> {
    text.strip_prefix('{')?.split_once('}').filter(|(name, _)| POSIX_CLASSES.contains(name))
}

/// To the crate, `~~` in a class is an operator.
fn without_set_difference(plain: &str) -> String {
    plain.replace('~', r"\~")
}
