//! Scripts: each statement is parsed or refused with its place, and the parser moves on.

use crate::{
    blameless,
    sql::{Parser, Script, Spellings, ast::Statement, ends_statement, has_secret, leaves_set_open, tokens},
};

pub fn check(input: &[u8]) {
    let Some(script) = blameless(Script::from_bytes("script", input.into())) else { return };
    let text = script.text();
    // What the shell and the daemon ask before they parse.
    let _ = (ends_statement(text), leaves_set_open(text), has_secret(text));
    assert!(tokens(text, 0).all(|token| text.get(token.span.start..token.span.end) == Some(token.text)));

    let (mut parser, mut end) = (Parser::new(&script, 0, None), 0);
    while let Some((span, parsed)) = parser.next(("limit", 1 << 20)) {
        assert!(end <= span.start && span.start < span.end && text.get(span.start..span.end).is_some(), "{span:?}");
        end = span.end;
        match blameless(parsed.map_err(|error| script.locate(error, span))) {
            Some(Statement::Query(query)) => {
                assert!(!query.normalized().is_empty());
                blameless(query.respelled(&mut Spellings::default()).map_err(|error| script.locate(error, span)));
            }
            Some(_) => {}
            None => return,
        }
    }
}
