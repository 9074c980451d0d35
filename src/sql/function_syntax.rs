//! Flink's syntax for functions that `sqlparser` cannot read, as plain calls.
//!
//! ```text
//! JSON_VALUE(j, '$.a' RETURNING INT ERROR ON ERROR)  ->  CAST(JSON_VALUE(j, '$.a', false, NULL, true, NULL) AS INT)
//! JSON_OBJECT('a' VALUE n)                           ->  JSON_OBJECT(true, 'a', json_string(n))
//! MAP['a', n]                                        ->  make_map('a', n)
//! j IS JSON ARRAY                                    ->  j IN (is_json('ARRAY'))
//! ```
//!
//! Where the operand of `IS JSON` starts is known only after parsing, so `query::spelling` completes that call.

use freshet_api::{Error, Result};
use sqlparser::{
    dialect::GenericDialect,
    tokenizer::{Span, Token, TokenWithSpan, Tokenizer},
};

use super::tokens::span_of;

type Tokens = Vec<TokenWithSpan>;

pub(super) fn as_plain_calls(tokens: Tokens) -> Result<Tokens> {
    let (mut kept, mut openings, mut rest) = (Tokens::new(), Vec::new(), &tokens[..]);
    while let Some((token, after)) = rest.split_first() {
        if let Some((predicate, after)) = json_predicate(rest) {
            kept.extend(predicate);
            rest = after;
            continue;
        }
        kept.push(token.clone());
        rest = after;
        match nesting(token) {
            1 => openings.push(kept.len() - 1),
            // Inner calls close first, so each call's arguments are plain by now.
            -1 if let Some(start) = openings.pop().and_then(|opening| opening.checked_sub(1))
                && !kept[..start].last().is_some_and(|before| before.token == Token::Period || is(before, "AS"))
                && let Some(call) = plain_call(&kept[start..])? =>
            {
                kept.splice(start.., call);
            }
            _ => {}
        }
    }
    Ok(kept)
}

fn is(token: &TokenWithSpan, keyword: &str) -> bool {
    matches!(&token.token, Token::Word(word) if word.quote_style.is_none() && word.value.eq_ignore_ascii_case(keyword))
}

fn nesting(token: &TokenWithSpan) -> isize {
    match token.token {
        Token::LParen | Token::LBracket | Token::LBrace => 1,
        Token::RParen | Token::RBracket | Token::RBrace => -1,
        _ => 0,
    }
}

/// The tokens outside any brackets, with their places.
fn outermost(tokens: &[TokenWithSpan]) -> impl Iterator<Item = (usize, &TokenWithSpan)> {
    let mut depth = 0;
    tokens.iter().enumerate().filter(move |(_, token)| {
        depth += nesting(token);
        depth == 0
    })
}

fn arguments(tokens: &[TokenWithSpan]) -> Vec<&[TokenWithSpan]> {
    let commas = outermost(tokens).filter(|(_, token)| token.token == Token::Comma).map(|(at, _)| at);
    let (ends, mut start) = (commas.chain((!tokens.is_empty()).then_some(tokens.len())), 0);
    ends.map(|end| &tokens[std::mem::replace(&mut start, end + 1)..end]).collect()
}

/// Drops these words from the end, if they stand there.
fn take_last(tokens: &mut &[TokenWithSpan], words: &str) -> bool {
    let mut words = words.rsplit(' ');
    let rest =
        words.try_fold(*tokens, |rest, word| rest.split_last().filter(|(last, _)| is(last, word)).map(|cut| cut.1));
    rest.map(|rest| *tokens = rest).is_some()
}

/// The tokens of `template`, with the next of `parts` for each `?`. Errors in its own tokens point at `span`.
fn fill(template: &str, parts: &[&[TokenWithSpan]], span: Span) -> Tokens {
    let (mut filled, mut parts) = (Tokens::new(), parts.iter());
    for token in Tokenizer::new(&GenericDialect, template).tokenize().unwrap_or_default() {
        match token {
            Token::Whitespace(_) => {}
            Token::Placeholder(_) | Token::Question => {
                filled.extend_from_slice(parts.next().copied().unwrap_or_default())
            }
            token => filled.push(TokenWithSpan::new(token, span)),
        }
    }
    filled
}

fn json_predicate(tokens: &[TokenWithSpan]) -> Option<(Tokens, &[TokenWithSpan])> {
    fn after<'a>(tokens: &'a [TokenWithSpan], word: &str) -> Option<&'a [TokenWithSpan]> {
        tokens.split_first().filter(|(first, _)| is(first, word)).map(|(_, rest)| rest)
    }
    let rest = after(tokens, "IS")?;
    let (not, rest) = after(rest, "NOT").map_or(("", rest), |rest| ("NOT", rest));
    let rest = after(rest, "JSON")?;
    let kind = ["VALUE", "OBJECT", "ARRAY", "SCALAR"].into_iter().find_map(|kind| Some((kind, after(rest, kind)?)));
    let (kind, rest) = kind.unwrap_or(("VALUE", rest));
    Some((fill(&format!("{not} IN (is_json('{kind}'))"), &[], tokens[0].span), rest))
}

/// `call` is a token, and then a pair of brackets with what they hold.
fn plain_call(call: &[TokenWithSpan]) -> Result<Option<Tokens>> {
    let [name, opening, inside @ .., closing] = call else { return Ok(None) };
    let (named, span) = (|function| is(name, function), name.span);
    Ok(match (&opening.token, &closing.token) {
        // With one argument, it is a subscript of a column named `map`.
        (Token::LBracket, Token::RBracket) if named("MAP") && arguments(inside).len() > 1 => {
            Some(fill("make_map( ? )", &[inside], span))
        }
        (Token::LParen, Token::RParen) if named("CEILING") => Some(fill("ceil( ? )", &[inside], span)),
        (Token::LParen, Token::RParen) if named("JSON_VALUE") => json_value(inside, span),
        (Token::LParen, Token::RParen) if named("JSON_QUERY") => json_query(inside, span)?,
        (Token::LParen, Token::RParen) if named("JSON_EXISTS") => json_exists(inside, span),
        (Token::LParen, Token::RParen) if named("JSON_OBJECT") => Some(json_object(inside, span)?),
        (Token::LParen, Token::RParen) if named("JSON_ARRAY") => Some(json_array(inside, span)),
        _ => None,
    })
}

/// Takes `.. ON event` off the end, as two arguments: whether to fail, and what to give otherwise.
///
/// A choice that is not among `choices` stays where it is, for the parser to point at.
fn take_behavior(tokens: &mut &[TokenWithSpan], event: &str, choices: &[(&str, &str)], span: Span) -> Tokens {
    let mut rest = *tokens;
    if take_last(&mut rest, event) {
        let keyword = outermost(rest).filter(|(_, token)| is(token, "DEFAULT") || is(token, "ON")).last();
        if let Some((at, _)) = keyword.filter(|(_, token)| is(token, "DEFAULT") && choices == VALUE_CHOICES) {
            *tokens = &rest[..at];
            return fill("false, CAST( ? AS STRING)", &[&rest[at + 1..]], span);
        }
        if let Some((_, meaning)) = choices.iter().find(|(words, _)| take_last(&mut rest, words)) {
            *tokens = rest;
            return fill(meaning, &[], span);
        }
    }
    fill(choices[0].1, &[], span)
}

// The first of each is the default.
const VALUE_CHOICES: &[(&str, &str)] = &[("NULL", "false, NULL"), ("ERROR", "true, NULL")];
const QUERY_CHOICES: &[(&str, &str)] =
    &[VALUE_CHOICES[0], VALUE_CHOICES[1], ("EMPTY ARRAY", "false, '[]'"), ("EMPTY OBJECT", "false, '{}'")];
const EXISTS_CHOICES: &[(&str, &str)] =
    &[("FALSE", "false, false"), ("TRUE", "false, true"), ("UNKNOWN", "false, NULL"), VALUE_CHOICES[1]];

/// Takes `RETURNING type` off the end, and returns the type.
fn take_returning<'a>(tokens: &mut &'a [TokenWithSpan]) -> Option<&'a [TokenWithSpan]> {
    let all = *tokens;
    let path = outermost(all).find(|(_, token)| token.token == Token::Comma)?.0 + 1;
    let (at, _) = outermost(all).find(|(at, token)| *at > path && is(token, "RETURNING"))?;
    *tokens = &all[..at];
    Some(&all[at + 1..])
}

fn json_value(inside: &[TokenWithSpan], span: Span) -> Option<Tokens> {
    let mut rest = inside;
    let [on_error, on_empty] =
        ["ON ERROR", "ON EMPTY"].map(|event| take_behavior(&mut rest, event, VALUE_CHOICES, span));
    let returning = take_returning(&mut rest);
    let call =
        (rest.len() < inside.len()).then(|| fill("json_value( ? , ? , ? )", &[rest, &on_empty, &on_error], span))?;
    Some(match returning {
        Some(data_type) => fill("CAST( ? AS ? )", &[&call, data_type], span),
        None => call,
    })
}

fn json_query(inside: &[TokenWithSpan], span: Span) -> Result<Option<Tokens>> {
    let mut rest = inside;
    let [on_error, on_empty] =
        ["ON ERROR", "ON EMPTY"].map(|event| take_behavior(&mut rest, event, QUERY_CHOICES, span));
    let wrappers = [
        ("WITHOUT", "WITHOUT"),
        ("WITH CONDITIONAL", "CONDITIONAL"),
        ("WITH UNCONDITIONAL", "UNCONDITIONAL"),
        ("WITH", "UNCONDITIONAL"),
    ];
    let wrapper = wrappers.into_iter().find(|(words, _)| {
        take_last(&mut rest, &format!("{words} ARRAY WRAPPER")) || take_last(&mut rest, &format!("{words} WRAPPER"))
    });
    let returning = take_returning(&mut rest).unwrap_or_default();
    let template = format!("json_query( ? , ? , ? , '{}')", wrapper.unwrap_or(wrappers[0]).1);
    let call = fill(&template, &[rest, &on_empty, &on_error], span);
    match &*returning.iter().map(|token| token.token.to_string().to_uppercase()).collect::<String>() {
        "" | "STRING" | "VARCHAR" => Ok((rest.len() < inside.len()).then_some(call)),
        "ARRAY<STRING>" | "ARRAY<VARCHAR>" => Ok(Some(fill("json_elements( ? )", &[&call], span))),
        other => Err(Error::new(format!("JSON_QUERY cannot return `{other}`"))
            .hint("it returns STRING or ARRAY<STRING>")
            .at(span_of(span))),
    }
}

fn json_exists(inside: &[TokenWithSpan], span: Span) -> Option<Tokens> {
    let mut rest = inside;
    let on_error = take_behavior(&mut rest, "ON ERROR", EXISTS_CHOICES, span);
    (rest.len() < inside.len()).then(|| fill("json_exists( ? , ? )", &[rest, &on_error], span))
}

/// Takes `NULL ON NULL` or `ABSENT ON NULL` off the end, as whether NULLs are kept.
fn take_null_clause(tokens: &mut &[TokenWithSpan], default: bool, span: Span) -> Tokens {
    let keeps_nulls = take_last(tokens, "NULL ON NULL") || (!take_last(tokens, "ABSENT ON NULL") && default);
    fill(&keeps_nulls.to_string(), &[], span)
}

/// A value that is built as JSON right here is nested, and any other text is a string.
fn as_json(value: &[TokenWithSpan], span: Span) -> Tokens {
    let is_built = matches!(value, [name, opening, ..] if opening.token == Token::LParen
        && ["JSON", "JSON_OBJECT", "JSON_ARRAY"].iter().any(|builder| is(name, builder))
        && outermost(value).count() == 2);
    if is_built { value.to_vec() } else { fill("json_string( ? )", &[value], span) }
}

fn json_array(mut inside: &[TokenWithSpan], span: Span) -> Tokens {
    let mut plain = take_null_clause(&mut inside, false, span);
    plain.extend(arguments(inside).into_iter().flat_map(|value| fill(", ?", &[&as_json(value, span)], span)));
    fill("json_array( ? )", &[&plain], span)
}

fn json_object(mut inside: &[TokenWithSpan], span: Span) -> Result<Tokens> {
    let mut plain = take_null_clause(&mut inside, true, span);
    for member in arguments(inside) {
        let separates = |token: &TokenWithSpan| is(token, "VALUE") || token.token == Token::Colon;
        // `key` and `value` may be columns as well.
        let member = match member {
            [first, second, ..] if is(first, "KEY") && !separates(second) => &member[1..],
            _ => member,
        };
        let separator =
            outermost(member).find(|(at, token)| *at > 0 && separates(token) && member[at - 1].token != Token::Period);
        let Some((at, _)) = separator else {
            let error =
                Error::new("JSON_OBJECT takes keys with values").hint("write JSON_OBJECT('key' VALUE value, ..)");
            return Err(error.at(span_of(member.first().map_or(span, |token| token.span))));
        };
        plain.extend(fill(", ? , ?", &[&member[..at], &as_json(&member[at + 1..], span)], span));
    }
    Ok(fill("json_object( ? )", &[&plain], span))
}
