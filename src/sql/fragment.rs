//! Takes the text of a query or an expression out of a statement.

use std::path::Path;

use freshet_api::{Options, Result, Span};

use super::{
    Expression, Query,
    cursor::{self, Cursor, Kind},
};

/// A stretch of a script, with its comments and hints blanked out.
#[derive(Clone, Debug)]
pub struct Fragment {
    pub(super) text: String,
    pub(super) offset: usize,
    /// Each with the end of the token before it.
    pub(super) hints: Vec<(usize, Span, Options)>,
}

impl Cursor<'_> {
    /// Takes text up to the end of the statement, or to where `ends` says so outside any brackets.
    pub(super) fn fragment(&mut self, ends: impl Fn(&Cursor) -> bool) -> Result<Fragment> {
        let offset = self.peek().span.start;
        let (mut fragment, mut depth) = (Fragment { text: String::new(), offset, hints: Vec::new() }, 0usize);
        while !self.at_statement_end() && (depth > 0 || !ends(self)) {
            let (token, before) = (self.peek(), self.at);
            match token.kind {
                Kind::Unclosed => return Err(cursor::unclosed(token)),
                Kind::Hint => {
                    fragment.hints.push((before, token.span, self.hint()?));
                    continue;
                }
                Kind::Symbol('(' | '[') => depth += 1,
                Kind::Symbol(')' | ']') => depth = depth.saturating_sub(1),
                _ => {}
            }
            fragment.append(token.span.start, self.next().text);
        }
        Ok(fragment)
    }

    pub(super) fn query(&mut self) -> Result<Query> {
        Query::new(self.query_text(None)?)
    }

    /// `with` holds the common table expressions that stood before an `INSERT`.
    pub(super) fn query_text(&mut self, with: Option<Fragment>) -> Result<Fragment> {
        if self.at_statement_end() {
            return Err(self.expected("a query"));
        }
        let mut fragment = self.fragment(|_| false)?;
        if let Some(mut with) = with {
            with.append(fragment.offset, &fragment.text);
            with.hints.append(&mut fragment.hints);
            fragment = with;
        }
        Ok(fragment)
    }

    pub(super) fn expression(&mut self, ends: impl Fn(&Cursor) -> bool) -> Result<Expression> {
        Expression::new(self.fragment(ends)?)
    }
}

impl Fragment {
    pub(super) fn append(&mut self, offset: usize, text: &str) {
        self.text.extend(std::iter::repeat_n(' ', offset - self.offset - self.text.len()));
        self.text.push_str(text);
    }

    pub(super) fn span(&self) -> Span {
        Span { start: self.offset, end: self.offset + self.text.len() }
    }

    /// The text with each gap between tokens as one space.
    pub(super) fn normalized(&self) -> String {
        normalize(&self.text)
    }
}

pub(super) fn normalize(text: &str) -> String {
    let (mut cursor, mut normal) = (Cursor::new(text, Path::new("")), String::new());
    while cursor.peek().kind != Kind::End {
        if !normal.is_empty() && cursor.peek().span.start > cursor.at {
            normal.push(' ');
        }
        normal += cursor.next().text;
    }
    normal
}
