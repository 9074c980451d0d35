//! Hands text to `sqlparser` as tokens whose columns are offsets in the script.

use std::{collections::HashMap, path::Path};

use freshet_api::{Error, Result, Span, types};
use sqlparser::{
    ast::Visit,
    dialect::GenericDialect,
    keywords::Keyword,
    parser::{Parser, ParserError},
    tokenizer::{self, Location, Token, TokenWithSpan, Tokenizer},
};

use super::{
    cursor::Cursor,
    depth::{LONGEST_CHAIN, has_too_many_brackets, is_too_deep},
};

pub(super) fn span_of(span: tokenizer::Span) -> Span {
    Span { start: span.start.column.saturating_sub(1) as usize, end: span.end.column.saturating_sub(1) as usize }
}

pub(super) fn tokenize(text: &str, offset: usize) -> Result<Vec<TokenWithSpan>> {
    // A line feed can only be inside a string here, so counting characters recovers each offset.
    let (mut characters, mut line, mut column) = (text.char_indices().peekable(), 1, 1);
    let mut locate = |wanted: Location| {
        while let Some((_, character)) = characters.next_if(|_| (line, column) < (wanted.line, wanted.column)) {
            (line, column) = if character == '\n' { (line + 1, 1) } else { (line, column + 1) };
        }
        offset + characters.peek().map_or(text.len(), |(at, _)| *at)
    };
    let mut tokens = match Tokenizer::new(&GenericDialect, text).tokenize_with_location() {
        Ok(tokens) => tokens,
        Err(cause) => {
            let start = locate(cause.location);
            return Err(Error::new(cause.message).at(Span { start, end: start + 1 }));
        }
    };
    tokens.retain(|token| !matches!(token.token, Token::Whitespace(_)));
    for token in &mut tokens {
        let [start, end] = [token.span.start, token.span.end].map(|at| Location::new(1, locate(at) as u64 + 1));
        token.span = tokenizer::Span::new(start, end);
    }
    super::function_syntax::as_plain_calls(with_type_placeholders(tokens, text, offset))
}

/// Replaces the type of each `CAST(.. AS type)` that is one of ours.
fn with_type_placeholders(tokens: Vec<TokenWithSpan>, text: &str, offset: usize) -> Vec<TokenWithSpan> {
    let keyword =
        |token: &TokenWithSpan| if let Token::Word(word) = &token.token { word.keyword } else { Keyword::NoKeyword };
    let (mut kept, mut in_cast, mut resume_at) = (Vec::<TokenWithSpan>::new(), Vec::new(), 0);
    for token in tokens {
        let span = span_of(token.span);
        if span.start < resume_at {
            continue;
        }
        let previous = kept.last().map(keyword);
        match token.token {
            Token::LParen => in_cast.push(matches!(previous, Some(Keyword::CAST | Keyword::TRY_CAST))),
            Token::RParen => drop(in_cast.pop()),
            _ if previous == Some(Keyword::AS) && in_cast.last() == Some(&true) => {
                let mut cursor = Cursor::new(&text[span.start - offset..], Path::new(""));
                if let Some(data_type) = cursor.data_type().ok().filter(|_| cursor.sees(")")) {
                    resume_at = span.start + cursor.at;
                    kept.push(TokenWithSpan::new(
                        Token::make_word(&super::types::placeholder(&data_type), Some('"')),
                        token.span,
                    ));
                    continue;
                }
            }
            _ => {}
        }
        kept.push(token);
    }
    kept
}

pub(super) fn parse<T: Visit>(
    tokens: Vec<TokenWithSpan>,
    whole: Span,
    rule: impl FnOnce(&mut Parser) -> Result<T, ParserError>,
) -> Result<T> {
    let spans: Vec<_> = tokens.iter().map(|token| span_of(token.span)).collect();
    let has_deep_type = has_too_many_brackets(&tokens);
    let mut parser = Parser::new(&GenericDialect).with_tokens_with_locations(tokens);
    let parsed = rule(&mut parser).and_then(|parsed| match parser.peek_token() {
        end if end.token == Token::EOF => Ok(parsed),
        other => parser.expected("the end of the statement", other),
    });
    if has_deep_type || parsed.as_ref().is_ok_and(is_too_deep) {
        return Err(Error::new(format!(
            "the query has a chain of more than {LONGEST_CHAIN} operators, unions or joins"
        ))
        .hint("use IN or VALUES for a long list, or put the values in a table")
        .at(whole));
    }
    parsed.map_err(|cause| {
        let (ParserError::ParserError(message) | ParserError::TokenizerError(message)) = cause else {
            return Error::new("the query nests too deeply").hint("split it with WITH").at(whole);
        };
        let (message, column) = message.rsplit_once(" at Line: 1, Column: ").unwrap_or((&message, ""));
        let span = column.parse::<usize>().ok().and_then(|column| spans.iter().find(|span| span.start + 1 == column));
        let message = message
            .replace("Expected: ", "expected ")
            .replace("found: EOF", "found the end")
            .replace("found: ", "found ");
        Error::new(message).at(span.copied().unwrap_or(Span { start: whole.end, end: whole.end }))
    })
}

/// One spelling for each name. DataFusion compares names exactly, so a query is respelled before it is planned.
#[derive(Clone, Debug, Default)]
pub struct Spellings(HashMap<String, String>);

impl Spellings {
    /// The spelling of `name`, which is its own if it is the first.
    pub fn settle(&mut self, name: &str) -> String {
        self.0.entry(name.to_lowercase()).or_insert_with(|| name.to_owned()).clone()
    }

    pub(super) fn apply(&mut self, tokens: &[TokenWithSpan]) -> Vec<TokenWithSpan> {
        let mut tokens = tokens.to_vec();
        for pair in tokens.windows(2) {
            if let (Token::Word(before), Token::Word(alias)) = (&pair[0].token, &pair[1].token)
                && before.keyword == Keyword::AS
            {
                self.settle(&alias.value);
            }
        }
        for token in &mut tokens {
            if let Token::Word(word) = &mut token.token {
                word.value = self.settle(&word.value);
                // Otherwise a column named `user` would be taken for a function.
                if word.keyword == Keyword::USER {
                    word.keyword = Keyword::NoKeyword;
                }
            }
        }
        tokens
    }
}

pub(super) fn find_word(tokens: &[TokenWithSpan], name: &str) -> Option<Span> {
    let is_name =
        |token: &&TokenWithSpan| matches!(&token.token, Token::Word(word) if types::same_name(&word.value, name));
    tokens.iter().find(is_name).map(|token| span_of(token.span))
}
