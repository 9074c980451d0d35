//! Queries and expressions, handed to `sqlparser` as tokens whose columns are offsets in the script.

use std::{collections::HashMap, fmt, ops::ControlFlow, path::Path};

use datafusion::sql::sqlparser::{
    ast::{self, SelectItem, SetExpr, TableFactor, Visit, Visitor},
    dialect::GenericDialect,
    keywords::Keyword,
    parser::{Parser, ParserError},
    tokenizer::{self, Location, Token, TokenWithSpan, Tokenizer},
};
use freshet_api::{Error, Options, Result, Span, error::excerpt, types};
use serde::{Deserialize, Serialize};

use super::{
    ast::{Ident, Name},
    cursor::{self, Cursor, Kind},
};

/// A stretch of a script, with its comments and hints blanked out.
#[derive(Clone, Debug)]
pub struct Fragment {
    text: String,
    offset: usize,
    /// Each with the end of the token before it.
    hints: Vec<(usize, Span, Options)>,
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

    /// `with` holds the common table expressions that stood before an `INSERT`.
    pub(super) fn query(&mut self, with: Option<Fragment>) -> Result<Query> {
        if self.at_statement_end() {
            return Err(self.expected("a query"));
        }
        let mut fragment = self.fragment(|_| false)?;
        if let Some(mut with) = with {
            with.append(fragment.offset, &fragment.text);
            with.hints.append(&mut fragment.hints);
            fragment = with;
        }
        Query::new(fragment)
    }

    pub(super) fn expression(&mut self, ends: impl Fn(&Cursor) -> bool) -> Result<Expression> {
        let fragment = self.fragment(ends)?;
        let expression = Expression { text: fragment.text, offset: Some(fragment.offset) };
        expression.parse(&mut Spellings::default()).map(|_| expression)
    }
}

impl Fragment {
    fn append(&mut self, offset: usize, text: &str) {
        self.text.extend(std::iter::repeat_n(' ', offset - self.offset - self.text.len()));
        self.text.push_str(text);
    }

    fn span(&self) -> Span {
        Span { start: self.offset, end: self.offset + self.text.len() }
    }

    /// The text with each gap between tokens as one space.
    pub(super) fn normalized(&self) -> String {
        normalize(&self.text)
    }
}

fn normalize(text: &str) -> String {
    let (mut cursor, mut normal) = (Cursor::new(text, Path::new("")), String::new());
    while cursor.peek().kind != Kind::End {
        if !normal.is_empty() && cursor.peek().span.start > cursor.at {
            normal.push(' ');
        }
        normal += cursor.next().text;
    }
    normal
}

fn span_of(span: tokenizer::Span) -> Span {
    Span { start: span.start.column.saturating_sub(1) as usize, end: span.end.column.saturating_sub(1) as usize }
}

fn tokenize(text: &str, offset: usize) -> Result<Vec<TokenWithSpan>> {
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
    Ok(with_type_placeholders(tokens, text, offset))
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

fn parse<T>(
    tokens: Vec<TokenWithSpan>,
    whole: Span,
    rule: impl FnOnce(&mut Parser) -> Result<T, ParserError>,
) -> Result<T> {
    let spans: Vec<_> = tokens.iter().map(|token| span_of(token.span)).collect();
    let mut parser = Parser::new(&GenericDialect).with_tokens_with_locations(tokens);
    let parsed = rule(&mut parser).and_then(|parsed| match parser.peek_token() {
        end if end.token == Token::EOF => Ok(parsed),
        other => parser.expected("the end of the statement", other),
    });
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

    fn apply(&mut self, tokens: &[TokenWithSpan]) -> Vec<TokenWithSpan> {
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

fn find_word(tokens: &[TokenWithSpan], name: &str) -> Option<Span> {
    let is_name =
        |token: &&TokenWithSpan| matches!(&token.token, Token::Word(word) if types::same_name(&word.value, name));
    tokens.iter().find(is_name).map(|token| span_of(token.span))
}

/// The expression of a computed column.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Expression {
    text: String,
    /// `None` once it has been stored, and so is no part of the script at hand.
    #[serde(skip)]
    offset: Option<usize>,
}

impl Expression {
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

/// A table that a query reads.
#[derive(Clone, Debug)]
pub struct TableUse {
    pub name: Name,
    pub hint: Options,
}

impl TableUse {
    /// Whether `factor`, of the same query in any spelling, is this use.
    pub fn is(&self, factor: &ast::ObjectName) -> bool {
        factor.0.last().and_then(|part| part.as_ident()).map(|last| span_of(last.span)) == self.name.last.span
    }
}

#[derive(Clone, Debug)]
pub struct Query {
    fragment: Fragment,
    tokens: Vec<TokenWithSpan>,
    written: Box<ast::Query>,
    pub tables: Vec<TableUse>,
}

impl Query {
    fn new(fragment: Fragment) -> Result<Self> {
        let tokens = tokenize(&fragment.text, fragment.offset)?;
        let written = parse(tokens.clone(), fragment.span(), |parser| parser.parse_query())?;
        let mut finder = TableFinder { scopes: Vec::new(), hints: fragment.hints.clone(), tables: Vec::new() };
        let _ = written.visit(&mut finder);
        if let Some((_, span, _)) = finder.hints.first() {
            return Err(Error::new("this hint follows no table").hint("put it right after a source's name").at(*span));
        }
        Ok(Self { fragment, tokens, written, tables: finder.tables })
    }

    pub fn respelled(&self, spellings: &mut Spellings) -> Result<Box<ast::Query>> {
        parse(spellings.apply(&self.tokens), self.span(), |parser| parser.parse_query())
    }

    pub fn span(&self) -> Span {
        self.fragment.span()
    }

    /// Where a name first stands.
    pub fn find(&self, name: &str) -> Option<Span> {
        find_word(&self.tokens, name)
    }

    /// The text without comments, hints, layout and case, to tell an edited query from the same one.
    pub fn normalized(&self) -> String {
        let spell = |token: &TokenWithSpan| match &token.token {
            Token::Word(word) => word.value.to_lowercase(),
            other => other.to_string(),
        };
        self.tokens.iter().map(spell).collect::<Vec<_>>().join(" ")
    }

    /// The aliases of the result's columns, as they were written.
    pub fn aliases(&self) -> Vec<&str> {
        let items = first_select(&self.written).into_iter().flat_map(|select| &select.projection);
        items
            .filter_map(
                |item| if let SelectItem::ExprWithAlias { alias, .. } = item { Some(&*alias.value) } else { None },
            )
            .collect()
    }

    /// Refuses a result column that would have no name of the user's choosing, or the name of another.
    pub fn check_column_names(&self) -> Result<()> {
        self.check_names_of(&self.written)
    }

    fn check_names_of(&self, query: &ast::Query) -> Result<()> {
        let Some(select) = first_select(query) else { return Ok(()) };
        let mut names = std::collections::HashSet::new();
        for (item, span) in select.projection.iter().zip(self.item_spans(select)) {
            let name = match item {
                SelectItem::ExprWithAlias { alias, .. } => alias,
                SelectItem::UnnamedExpr(ast::Expr::Identifier(name)) => name,
                SelectItem::UnnamedExpr(ast::Expr::CompoundIdentifier(parts)) if let Some(name) = parts.last() => name,
                SelectItem::UnnamedExpr(_) => {
                    let text = &self.fragment.text[span.start - self.fragment.offset..span.end - self.fragment.offset];
                    let text = normalize(text);
                    return Err(Error::new(format!("the expression `{text}` has no name"))
                        .hint(format!("give it one, as in `{} AS name`", excerpt(&text)))
                        .at(span));
                }
                // A star passes on the names of the queries under it.
                _ => {
                    let named_by_query = |alias: &ast::TableAlias| alias.columns.is_empty();
                    let ctes =
                        query.with.iter().flat_map(|with| &with.cte_tables).filter(|cte| named_by_query(&cte.alias));
                    let derived = select.from.iter().filter_map(|from| match &from.relation {
                        TableFactor::Derived { subquery, alias, .. } if alias.iter().all(named_by_query) => {
                            Some(subquery)
                        }
                        _ => None,
                    });
                    ctes.map(|cte| &cte.query).chain(derived).try_for_each(|inner| self.check_names_of(inner))?;
                    continue;
                }
            };
            if !names.insert(name.value.to_lowercase()) {
                return Err(repeated_column(&name.value).at(span));
            }
        }
        Ok(())
    }

    /// `sqlparser`'s own spans leave out closing brackets, so the items are found among the tokens.
    fn item_spans(&self, select: &ast::Select) -> Vec<Span> {
        let (mut spans, mut current, mut depth) = (Vec::new(), None::<Span>, 0);
        let mut previous = Keyword::SELECT;
        for token in self.tokens.iter().skip_while(|token| token.span != select.select_token.0.span).skip(1) {
            let keyword = if let Token::Word(word) = &token.token { word.keyword } else { Keyword::NoKeyword };
            let ends_list = matches!(keyword, Keyword::FROM | Keyword::UNION) && previous != Keyword::DISTINCT;
            match token.token {
                Token::LParen | Token::LBracket => depth += 1,
                Token::RParen | Token::RBracket if depth > 0 => depth -= 1,
                Token::Comma if depth == 0 => {
                    spans.extend(current.take());
                    continue;
                }
                _ if depth == 0 && (ends_list || token.token == Token::RParen) => break,
                _ => {}
            }
            current = Some(current.unwrap_or(span_of(token.span)).to(span_of(token.span)));
            previous = keyword;
        }
        spans.into_iter().chain(current).chain(std::iter::repeat(self.span())).take(select.projection.len()).collect()
    }

    pub fn repeated_column(&self, name: &str) -> Error {
        repeated_column(name).at(self.find(name))
    }
}

fn repeated_column(name: &str) -> Error {
    Error::new(format!("the query has two columns named `{name}`")).hint("give one of them another name with AS")
}

/// The `SELECT` that names a query's columns.
fn first_select(query: &ast::Query) -> Option<&ast::Select> {
    let mut body = &*query.body;
    loop {
        body = match body {
            SetExpr::Select(select) => return Some(select),
            SetExpr::Query(inner) => &inner.body,
            SetExpr::SetOperation { left, .. } => left,
            _ => return None,
        };
    }
}

struct TableFinder {
    /// For each enclosing query, its common table expressions: a name and the offset from which it is in scope.
    scopes: Vec<Vec<(String, usize)>>,
    hints: Vec<(usize, Span, Options)>,
    tables: Vec<TableUse>,
}

impl Visitor for TableFinder {
    type Break = ();

    fn pre_visit_query(&mut self, query: &ast::Query) -> ControlFlow<()> {
        let scope = |with: &ast::With| {
            let from = |cte: &ast::Cte| if with.recursive { 0 } else { span_of(cte.closing_paren_token.0.span).start };
            with.cte_tables.iter().map(|cte| (cte.alias.name.value.clone(), from(cte))).collect::<Vec<_>>()
        };
        self.scopes.push(query.with.as_ref().map(scope).unwrap_or_default());
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, _: &ast::Query) -> ControlFlow<()> {
        self.scopes.pop();
        ControlFlow::Continue(())
    }

    fn pre_visit_table_factor(&mut self, factor: &TableFactor) -> ControlFlow<()> {
        let TableFactor::Table { name, alias, args: None, .. } = factor else { return ControlFlow::Continue(()) };
        let ident = |part: &ast::Ident| Ident {
            text: part.value.clone(),
            quoted: part.quote_style.is_some(),
            span: Some(span_of(part.span)),
        };
        let mut qualifiers: Vec<_> = name.0.iter().filter_map(|part| part.as_ident()).map(ident).collect();
        let Some(last) = qualifiers.pop() else { return ControlFlow::Continue(()) };
        let end = last.span.unwrap_or_default().end;
        if !qualifiers.is_empty() || !self.scopes.iter().flatten().any(|(cte, from)| last.is(cte) && *from < end) {
            let follows = |after: usize| {
                after == end || alias.as_ref().is_some_and(|alias| span_of(alias.name.span).end == after)
            };
            let hint =
                self.hints.iter().position(|(after, ..)| follows(*after)).map(|index| self.hints.remove(index).2);
            self.tables.push(TableUse { name: Name { qualifiers, last }, hint: hint.unwrap_or_default() });
        }
        ControlFlow::Continue(())
    }
}
