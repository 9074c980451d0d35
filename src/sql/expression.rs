//! The expression of a computed column.

use std::fmt;

use freshet_api::{Result, Span};
use serde::{Deserialize, Serialize};
use sqlparser::{
    ast,
    tokenizer::{Token, TokenWithSpan},
};

use super::{
    fragment::{Fragment, normalize},
    tokens::{Spellings, parse, tokenize},
};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Expression {
    text: String,
    /// `None` once it has been stored, and so is no part of the script at hand.
    #[serde(skip)]
    offset: Option<usize>,
}

impl Expression {
    pub(super) fn new(fragment: Fragment) -> Result<Self> {
        let expression = Self { text: fragment.text, offset: Some(fragment.offset) };
        expression.parse(&mut Spellings::default()).map(|_| expression)
    }

    pub fn parse(&self, spellings: &mut Spellings) -> Result<ast::Expr> {
        let offset = self.offset.unwrap_or_default();
        let whole = Span { start: offset, end: offset + self.text.len() };
        parse(spellings.apply(&tokenize(&self.text, offset)?), whole, |parser| parser.parse_expr())
    }

    pub fn span(&self) -> Option<Span> {
        self.offset.map(|start| Span { start, end: start + self.text.len() })
    }

    /// Every word in it, and so every column that it may read.
    pub fn words(&self) -> Vec<String> {
        let word = |token: TokenWithSpan| if let Token::Word(word) = token.token { Some(word.value) } else { None };
        tokenize(&self.text, 0).unwrap_or_default().into_iter().filter_map(word).collect()
    }
}

impl fmt::Display for Expression {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&normalize(&self.text))
    }
}
