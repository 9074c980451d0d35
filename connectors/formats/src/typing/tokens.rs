//! A MySQL statement as tokens.

use sqlparser::{
    dialect::MySqlDialect,
    tokenizer::{Token, Tokenizer},
};

/// Without blanks and comments.
pub fn tokenize(sql: &str) -> Option<Vec<Token>> {
    let mut tokens = Tokenizer::new(&MySqlDialect {}, sql).tokenize().ok()?;
    tokens.retain(|token| !matches!(token, Token::Whitespace(_)));
    Some(tokens)
}

#[derive(Clone, Copy)]
pub struct Tokens<'a>(pub &'a [Token]);

impl<'a> Tokens<'a> {
    /// Takes `words`, if all of them come next and are not quoted.
    pub fn eat(&mut self, words: &str) -> bool {
        let mut rest = self.0.iter();
        let is_word = |word| matches!(rest.next(), Some(Token::Word(next)) if next.quote_style.is_none() && next.value.eq_ignore_ascii_case(word));
        let found = words.split(' ').all(is_word);
        if found {
            self.0 = rest.as_slice();
        }
        found
    }

    pub fn eat_any(&mut self, choices: &[&str]) -> bool {
        choices.iter().any(|words| self.eat(words))
    }

    /// The last part of a name.
    pub fn name(&mut self) -> Option<String> {
        let name = match self.0.split_off_first()? {
            Token::Word(word) => &word.value,
            Token::DoubleQuotedString(name) => name,
            _ => return None,
        };
        let Some(rest) = self.0.strip_prefix(&[Token::Period]) else { return Some(name.clone()) };
        self.0 = rest;
        self.name()
    }

    /// A name, with its database if it has one.
    pub fn qualified_name(&mut self) -> Option<(Option<String>, String)> {
        let database = (self.0.get(1) == Some(&Token::Period)).then(|| Tokens(&self.0[..1]).name()).flatten();
        Some((database, self.name()?))
    }

    /// The parts between each `separator` that is outside brackets.
    pub fn split(self, separator: Token) -> impl Iterator<Item = Tokens<'a>> {
        let mut depth = 0;
        let separates = move |token: &Token| {
            depth += i32::from(*token == Token::LParen) - i32::from(*token == Token::RParen);
            depth == 0 && *token == separator
        };
        self.0.split(separates).map(Tokens)
    }

    /// What follows the first `words` outside brackets.
    pub fn after(self, words: &str) -> Option<Self> {
        let mut depth = 0;
        (0..self.0.len()).find_map(|at| {
            depth += i32::from(self.0[at] == Token::LParen) - i32::from(self.0[at] == Token::RParen);
            let mut rest = Tokens(&self.0[at..]);
            (depth == 0 && rest.eat(words)).then_some(rest)
        })
    }
}
