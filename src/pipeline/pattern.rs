//! Patterns for catalog, database and table names.

use std::{collections::BTreeSet, fmt};

use freshet_api::{Error, Result, error::some_of};
use regex::{Regex, RegexBuilder};

use crate::{catalog::warehouse::pick, sql::ast::Ident};

/// One part of a source's name.
#[derive(Clone, Debug)]
pub enum Matcher {
    Literal(String),
    Pattern { regex: Regex, read_as: String },
}

impl Matcher {
    /// A quoted part is a pattern if it is none of `existing` and has a character that means something in one.
    pub fn new<'a>(part: &Ident, existing: impl IntoIterator<Item = &'a String>) -> Result<Self> {
        let spellings: BTreeSet<_> = existing.into_iter().filter(|name| part.is(name)).collect();
        let literal = pick(spellings.iter().copied(), &part.text);
        if spellings.len() > 1 && literal != Some(&part.text) {
            return Err(Error::new(format!("`{part}` could be any of {}", some_of(spellings)))
                .hint("write it in the case of the one that is meant")
                .at(part.span));
        }
        if literal.is_some() || !part.quoted || !part.text.contains(|c| r"\.+*?()|[]{}^$".contains(c)) {
            return Ok(Self::Literal(literal.unwrap_or(&part.text).clone()));
        }
        let read_as = with_any_rest(&part.text);
        let compile = |text: &str| RegexBuilder::new(text).case_insensitive(true).build();
        // Checked on its own first, so that a stray bracket cannot escape the anchors.
        let regex = compile(&read_as).and_then(|_| compile(&format!("^(?:{read_as})$"))).map_err(|cause| {
            let cause = cause.to_string();
            let reason = cause.lines().last().unwrap_or_default().trim_start_matches("error: ");
            Error::new(format!("`{part}` is not a valid pattern: {reason}"))
                .hint("patterns are regular expressions; `.*` matches any name")
                .at(part.span)
        })?;
        Ok(Self::Pattern { regex, read_as })
    }

    /// A pattern even if it is a plain name, so that it ignores case whichever tables exist.
    pub fn of_names(pattern: &Ident) -> Result<Self> {
        Self::new(pattern, [])?;
        Self::new(&Ident { text: format!("({})", pattern.text), ..pattern.clone() }, [])
    }

    pub fn matches(&self, name: &str) -> bool {
        match self {
            Self::Literal(literal) => literal == name,
            Self::Pattern { regex, .. } => regex.is_match(name),
        }
    }

    pub fn is_pattern(&self) -> bool {
        matches!(self, Self::Pattern { .. })
    }
}

impl fmt::Display for Matcher {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Literal(name) => write!(out, "`{name}`"),
            Self::Pattern { read_as, .. } => write!(out, "matching `{read_as}`"),
        }
    }
}

/// Each character with its offset, and whether it is plain: neither escaped nor within square brackets.
fn characters(text: &str) -> impl Iterator<Item = (usize, char, bool)> {
    let (mut escaped, mut classes) = (false, 0usize);
    text.char_indices().map(move |(at, character)| {
        let plain = !escaped && classes == 0;
        match character {
            _ if std::mem::take(&mut escaped) => {}
            '\\' => escaped = true,
            '[' => classes += 1,
            ']' => classes = classes.saturating_sub(1),
            _ => {}
        }
        (at, character, plain)
    })
}

/// Turns a `*` after a plain letter, digit or underscore into `.*`.
fn with_any_rest(pattern: &str) -> String {
    let (mut regex, mut after_word) = (String::new(), false);
    for (_, character, plain) in characters(pattern) {
        if character == '*' && after_word {
            regex.push('.');
        }
        regex.push(character);
        after_word = plain && (character.is_alphanumeric() || character == '_');
    }
    regex
}

/// Splits a whole name that stands in one pair of backticks. A fourth part and any after it stay with the third,
/// since topics have dots in their names.
pub fn split(name: &Ident) -> Vec<Ident> {
    let (mut cuts, mut depth) = (Vec::new(), 0usize);
    for (at, character, _) in characters(&name.text).filter(|(.., plain)| *plain) {
        match character {
            '(' | '{' => depth += 1,
            ')' | '}' => depth = depth.saturating_sub(1),
            '.' if depth == 0 && cuts.len() < 2 && !name.text[at + 1..].starts_with(['*', '+', '?', '{']) => {
                cuts.push(at)
            }
            _ => {}
        }
    }
    let starts = [0].into_iter().chain(cuts.iter().map(|cut| cut + 1));
    let ends = cuts.iter().copied().chain([name.text.len()]);
    starts.zip(ends).map(|(start, end)| Ident { text: name.text[start..end].into(), ..name.clone() }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn quoted(text: &str) -> Ident {
        Ident { quoted: true, ..Ident::plain(text) }
    }

    fn matches(pattern: &str, name: &str) -> bool {
        Matcher::new(&quoted(pattern), []).unwrap().matches(name)
    }

    #[test]
    fn a_star_after_a_plain_character_is_any_rest() {
        assert!(matches("user_*", "user_01") && !matches("user_*", "users"));
        assert!(matches(r"t\d*", "t12") && matches(r"t\d*", "t") && !matches(r"t\d*", "t1x"));
        assert!(matches("t[a*]", "t*") && !matches("t[a*]", "t."));
    }

    #[test]
    fn patterns_match_whole_names() {
        assert!(matches("a|b", "B") && !matches("a|b", "ab"));
        assert!(Matcher::new(&quoted("a)|(b"), []).is_err());
    }

    #[test]
    fn a_name_that_exists_is_no_pattern() {
        let matcher = Matcher::new(&quoted("a.b"), [&"A.b".to_owned()]).unwrap();
        assert!(matcher.matches("A.b") && !matcher.matches("axb"));
    }

    #[test]
    fn of_names_that_differ_in_case_only_the_exact_one_is_taken() {
        let existing = ["Ord".to_owned(), "ord".to_owned()];
        assert!(Matcher::new(&quoted("ord"), &existing).unwrap().matches("ord"));
        assert!(Matcher::new(&quoted("ORD"), &existing).is_err());
    }

    #[test]
    fn a_whole_name_splits_at_its_plain_dots() {
        let parts = |text| split(&quoted(text)).into_iter().map(|part| part.text).collect::<Vec<_>>();
        assert_eq!(parts("src.db1.*.user_*"), ["src", "db1.*", "user_*"]);
        assert_eq!(parts(r"k.default.shop\.[a.b]+.(x.y)"), ["k", "default", r"shop\.[a.b]+.(x.y)"]);
        assert_eq!(parts("db..+"), ["db", ".+"]);
    }
}
