//! The names of a query's result columns.

use freshet_api::{Error, Result, Span, error::excerpt, types};
use sqlparser::{
    ast::{self, SelectItem, SetExpr, TableFactor},
    keywords::Keyword,
    tokenizer::Token,
};

use super::{Query, fragment::normalize, tokens::span_of};

impl Query {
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

    /// For a query whose result is to give a table the names of its columns.
    pub fn for_table(self) -> Result<Self> {
        self.check_column_names().map(|()| Self { names_columns: true, ..self })
    }

    /// What a `*` stands for is known only once it is planned.
    pub fn check_result_names<'a>(&self, names: impl Iterator<Item = &'a str>) -> Result<()> {
        let repeated = self.names_columns.then(|| types::repeated_name(names)).flatten();
        repeated.map_or(Ok(()), |name| Err(self.repeated_column(name).at(self.span())))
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
