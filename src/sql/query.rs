//! A parsed query, and the tables that it reads.

use std::{ops::ControlFlow, sync::Arc};

use arrow::array::RecordBatch;
use freshet_api::{Error, Options, Result, Span};
use sqlparser::{
    ast::{self, TableFactor, Visit, Visitor},
    tokenizer::{Token, TokenWithSpan},
};

use super::{
    ast::{Ident, Name},
    fragment::Fragment,
    literal_rows,
    streaming::{self, AsOf},
    tokens::{Spellings, find_word, parse, span_of, tokenize},
};

/// A table that a query reads.
#[derive(Clone, Debug)]
pub struct TableUse {
    pub name: Name,
    pub hint: Options,
    /// Set where a join looks it up.
    pub as_of: Option<AsOf>,
    /// Set once the name has been found to be a view's.
    pub view: Option<Arc<View>>,
    /// Within a view: the catalog and the database that were current when that was created.
    pub scope: Option<(String, String)>,
}

#[derive(Debug)]
pub struct View {
    pub name: String,
    pub columns: Vec<Ident>,
    pub query: Query,
}

impl View {
    /// For an error within the view, which a query uses at `place`.
    pub fn blame(&self, error: Error, place: Option<Span>) -> Error {
        error.without_span().context(format_args!("view `{}`", self.name)).at(place)
    }
}

impl TableUse {
    /// Points an error at this use, which within a view lies in another text.
    pub fn blame(&self, error: Error) -> Error {
        if self.scope.is_some() { error.without_span().context("in a view") } else { error.at(self.name.span()) }
    }

    /// Whether `factor`, of the same query in any spelling, is this use.
    pub fn is(&self, factor: &ast::ObjectName) -> bool {
        factor.0.last().and_then(|part| part.as_ident()).map(|last| span_of(last.span)) == self.name.last.span
    }
}

pub(super) enum Part {
    Sql(String),
    Written(Fragment),
}

#[derive(Clone, Debug)]
pub struct Query {
    pub(super) fragment: Fragment,
    pub(super) tokens: Vec<TokenWithSpan>,
    pub(super) written: Box<ast::Query>,
    pub tables: Vec<TableUse>,
    /// Its result, if it just lists that. The tokens and the tree then have only the first row.
    pub literal_rows: Option<RecordBatch>,
    pub(super) names_columns: bool,
}

impl Query {
    pub(super) fn new(fragment: Fragment) -> Result<Self> {
        Self::from_tokens(tokenize(&fragment.text, fragment.offset)?, fragment)
    }

    pub(super) fn for_insert(fragment: Fragment) -> Result<Self> {
        let tokens = tokenize(&fragment.text, fragment.offset)?;
        let Some((rows, first_row)) = literal_rows::read(&tokens) else { return Self::from_tokens(tokens, fragment) };
        Ok(Self { literal_rows: Some(rows), ..Self::from_tokens(tokens[..first_row].to_vec(), fragment)? })
    }

    /// A query made of our own text and the user's, in which errors still point into the script.
    pub(super) fn compose(parts: Vec<Part>) -> Result<Self> {
        let (mut tokens, mut written) = (Vec::new(), Vec::new());
        for part in parts {
            match part {
                Part::Sql(text) => {
                    tokens.extend(tokenize(&text, 0)?.into_iter().map(|token| TokenWithSpan::wrap(token.token)))
                }
                Part::Written(fragment) => {
                    tokens.extend(tokenize(&fragment.text, fragment.offset)?);
                    written.push(fragment);
                }
            }
        }
        written.sort_by_key(|fragment| fragment.offset);
        let whole = written.into_iter().reduce(|mut whole, mut next| {
            whole.append(next.offset, &next.text);
            whole.hints.append(&mut next.hints);
            whole
        });
        Self::from_tokens(tokens, whole.ok_or_else(|| Error::internal("a query of no text"))?)
    }

    fn from_tokens(tokens: Vec<TokenWithSpan>, fragment: Fragment) -> Result<Self> {
        let (plain, lookups) = streaming::rewrite(&tokens)?;
        let written = parse(plain, fragment.span(), |parser| parser.parse_query())?;
        let mut finder = TableFinder { scopes: Vec::new(), hints: fragment.hints.clone(), lookups, tables: Vec::new() };
        let _ = written.visit(&mut finder);
        if let Some(lookup) = finder.lookups.first() {
            return Err(Error::new("FOR SYSTEM_TIME AS OF follows no table")
                .hint("only a table can be looked up")
                .at(lookup.span));
        }
        if let Some((_, span, _)) = finder.hints.first() {
            return Err(Error::new("this hint follows no table").hint("put it right after a source's name").at(*span));
        }
        Ok(Self { fragment, tokens, written, tables: finder.tables, literal_rows: None, names_columns: false })
    }

    /// The tables that it reads, in their order, with those of each view in that view's place.
    pub fn leaves(&self) -> Vec<&TableUse> {
        self.tables
            .iter()
            .flat_map(|table| table.view.as_ref().map_or_else(|| vec![table], |view| view.query.leaves()))
            .collect()
    }

    pub fn respelled(&self, spellings: &mut Spellings) -> Result<Box<ast::Query>> {
        parse(spellings.apply(&streaming::rewrite(&self.tokens)?.0), self.span(), |parser| parser.parse_query())
    }

    pub fn span(&self) -> Span {
        self.fragment.span()
    }

    /// On one line, without comments and hints.
    pub fn text(&self) -> String {
        self.fragment.normalized()
    }

    /// Whether a word stands in it, or in one of its views.
    pub fn mentions(&self, name: &str) -> bool {
        self.find(name).is_some()
            || self.tables.iter().flat_map(|table| &table.view).any(|view| view.query.mentions(name))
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
        let views = self.tables.iter().filter_map(|table| Some(table.view.as_ref()?.query.normalized()));
        self.tokens.iter().map(spell).chain(views).collect::<Vec<_>>().join(" ")
    }
}

struct TableFinder {
    /// For each enclosing query, its common table expressions: a name and the offset from which it is in scope.
    scopes: Vec<Vec<(String, usize)>>,
    hints: Vec<(usize, Span, Options)>,
    lookups: Vec<AsOf>,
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
            self.tables.push(TableUse {
                name: Name { qualifiers, last },
                hint: hint.unwrap_or_default(),
                as_of: self.lookups.extract_if(.., |lookup| follows(lookup.after)).next(),
                view: None,
                scope: None,
            });
        }
        ControlFlow::Continue(())
    }
}
