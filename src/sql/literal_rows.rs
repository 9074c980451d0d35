//! The rows of an `INSERT .. VALUES` that has only literals. A syntax tree and a plan would take kilobytes for each.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanBuilder, RecordBatch, StringBuilder};
use sqlparser::{
    keywords::Keyword,
    tokenizer::{Token, TokenWithSpan},
};

/// Numbers stay as they are written, so that they reach their columns without passing through a float.
enum Column {
    Nulls(usize),
    Texts(StringBuilder),
    Flags(BooleanBuilder),
}

impl Column {
    fn push_null(&mut self) {
        match self {
            Self::Nulls(count) => *count += 1,
            Self::Texts(values) => values.append_null(),
            Self::Flags(values) => values.append_null(),
        }
    }

    fn push_text(&mut self, text: &str) -> Option<()> {
        if let Self::Nulls(count) = *self {
            *self = Self::Texts(StringBuilder::new());
            (0..count).for_each(|_| self.push_null());
        }
        let Self::Texts(values) = self else { return None };
        values.append_value(text);
        Some(())
    }

    fn push_flag(&mut self, flag: bool) -> Option<()> {
        if let Self::Nulls(count) = *self {
            *self = Self::Flags(BooleanBuilder::new());
            (0..count).for_each(|_| self.push_null());
        }
        let Self::Flags(values) = self else { return None };
        values.append_value(flag);
        Some(())
    }

    /// Takes one literal.
    fn push<'a>(&mut self, tokens: &mut impl Iterator<Item = &'a Token>) -> Option<()> {
        match tokens.next()? {
            Token::Number(text, _) | Token::SingleQuotedString(text) => self.push_text(text),
            Token::Minus if let Token::Number(digits, _) = tokens.next()? => self.push_text(&format!("-{digits}")),
            Token::Word(word) if word.keyword == Keyword::NULL => {
                self.push_null();
                Some(())
            }
            Token::Word(word) if matches!(word.keyword, Keyword::TRUE | Keyword::FALSE) => {
                self.push_flag(word.keyword == Keyword::TRUE)
            }
            _ => None,
        }
    }

    fn finish(self) -> ArrayRef {
        match self {
            Self::Nulls(count) => Arc::new(arrow::array::NullArray::new(count)),
            Self::Texts(mut values) => Arc::new(values.finish()),
            Self::Flags(mut values) => Arc::new(values.finish()),
        }
    }
}

/// The rows, and how many of the tokens lead up to the end of the first. `None` for any other query.
pub(super) fn read(all: &[TokenWithSpan]) -> Option<(RecordBatch, usize)> {
    let mut tokens = all.iter().map(|token| &token.token);
    tokens.next().filter(|first| matches!(first, Token::Word(word) if word.keyword == Keyword::VALUES))?;
    let first_row = &all[..=all.iter().position(|token| token.token == Token::RParen)?];
    let width = first_row.iter().filter(|token| token.token == Token::Comma).count() + 1;
    let mut columns: Vec<_> = (0..width).map(|_| Column::Nulls(0)).collect();
    loop {
        for (number, column) in columns.iter_mut().enumerate() {
            tokens.next().filter(|token| **token == if number == 0 { Token::LParen } else { Token::Comma })?;
            column.push(&mut tokens)?;
        }
        match [tokens.next()?, tokens.next().unwrap_or(&Token::EOF)] {
            [Token::RParen, Token::Comma] => {}
            [Token::RParen, Token::EOF] => break,
            _ => return None,
        }
    }
    let named = (1..).zip(columns).map(|(number, column)| (format!("column{number}"), column.finish(), true));
    Some((RecordBatch::try_from_iter_with_nullable(named).ok()?, first_row.len()))
}
