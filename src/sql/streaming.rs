//! Flink's syntax for streams, turned into tokens that `sqlparser` takes.

use freshet_api::{Error, Result, Span};
use sqlparser::tokenizer::{Token, TokenWithSpan};

use super::tokens::span_of;

/// Starts the name of the table function that stands for a window, in `(t CROSS JOIN "#hop"(time, slide, size))`.
pub const WINDOW_MARK: char = '#';

/// Each window function with the names of its intervals, which an offset may follow.
const WINDOWS: [(&str, &[&str]); 3] =
    [("tumble", &["size"]), ("hop", &["slide", "size"]), ("cumulate", &["step", "size"])];

/// What follows the kind of window in the names of Flink's functions.
const WINDOW_SUFFIXES: [&str; 5] = ["", "_start", "_end", "_rowtime", "_proctime"];

/// A `FOR SYSTEM_TIME AS OF`.
#[derive(Clone, Debug)]
pub struct AsOf {
    /// The end of the token before it.
    pub(super) after: usize,
    pub span: Span,
    /// The column that it names. `None` for a function, such as `PROCTIME()`.
    pub column: Option<String>,
}

type Tokens<'a> = &'a [TokenWithSpan];

fn word(token: &TokenWithSpan) -> Option<String> {
    let Token::Word(word) = &token.token else { return None };
    word.quote_style.is_none().then(|| word.value.to_lowercase())
}

/// Whether `tokens` start with these words and signs.
fn starts_with(tokens: Tokens, wanted: &[&str]) -> bool {
    let is = |(token, wanted): (&TokenWithSpan, &&str)| token.token.to_string().eq_ignore_ascii_case(wanted);
    tokens.len() >= wanted.len() && tokens.iter().zip(wanted).all(is)
}

/// The arguments in the brackets that `tokens` start with, and the tokens after those.
fn arguments(tokens: Tokens<'_>) -> Option<(Vec<Tokens<'_>>, Tokens<'_>)> {
    let (mut depth, mut start, mut found) = (0, 1, Vec::new());
    tokens.first().filter(|token| token.token == Token::LParen)?;
    for (at, token) in tokens.iter().enumerate() {
        match token.token {
            Token::LParen | Token::LBracket => depth += 1,
            Token::Comma if depth == 1 => found.push(&tokens[std::mem::replace(&mut start, at + 1)..at]),
            Token::RParen if depth == 1 => {
                found.push(&tokens[start..at]);
                return Some((found, &tokens[at + 1..]));
            }
            Token::RParen | Token::RBracket => depth -= 1,
            _ => {}
        }
    }
    None
}

/// Returns the tokens, and each `FOR SYSTEM_TIME AS OF` that was taken out of them.
pub(super) fn rewrite(tokens: Tokens) -> Result<(Vec<TokenWithSpan>, Vec<AsOf>)> {
    let mut rewriter = Rewriter::default();
    rewriter.take(tokens, 0).map(|()| (rewriter.tokens, rewriter.lookups))
}

#[derive(Default)]
struct Rewriter {
    tokens: Vec<TokenWithSpan>,
    lookups: Vec<AsOf>,
}

impl Rewriter {
    fn take(&mut self, mut tokens: Tokens, depth: usize) -> Result<()> {
        while let [first, rest @ ..] = tokens {
            let (name, span) = (word(first).unwrap_or_default(), span_of(first.span));
            let is_call = starts_with(rest, &["("]) && self.tokens.last().and_then(word).as_deref() != Some("as");
            tokens = match name.split('_').next().unwrap_or_default() {
                "for" if starts_with(rest, &["system_time", "as", "of"]) => self.lookup(span, &rest[3..])?,
                "match" if name == "match_recognize" && is_call => {
                    return Err(Error::new("MATCH_RECOGNIZE is not supported")
                        .hint("LAG and LEAD compare a row with its neighbours")
                        .at(span));
                }
                kind @ ("tumble" | "hop" | "cumulate" | "session")
                    if is_call
                        && WINDOW_SUFFIXES.contains(&&name[kind.len()..])
                        && let Some((arguments, rest)) = arguments(rest) =>
                {
                    self.window(first, &name, arguments, rest, depth)?
                }
                _ => {
                    self.tokens.push(first.clone());
                    rest
                }
            };
        }
        Ok(())
    }

    fn lookup<'a>(&mut self, span: Span, time: Tokens<'a>) -> Result<Tokens<'a>> {
        let is_in_name = |token: &&TokenWithSpan| {
            matches!(token.token, Token::Word(_) | Token::Period)
                && !matches!(word(token).as_deref(), Some("join" | "from"))
        };
        let is_joined = self.tokens.iter().rfind(|token| !is_in_name(token)).and_then(word).as_deref() == Some("join");
        let mut path = time;
        while path.get(1).is_some_and(|token| token.token == Token::Period) {
            path = &path[2..];
        }
        let (column, rest) = match path {
            [_, rest @ ..] if starts_with(rest, &["(", ")"]) => (None, Some(&rest[2..])),
            [TokenWithSpan { token: Token::Word(name), .. }, rest @ ..] => (Some(name.value.clone()), Some(rest)),
            _ => (None, None),
        };
        let ends = |rest: &Tokens| rest.first().is_none_or(|next| matches!(next.token, Token::Word(_)));
        let Some(rest) = rest.filter(|rest| is_joined && ends(rest)) else {
            return Err(Error::new("FOR SYSTEM_TIME AS OF is supported only to look up a table as it is now")
                .hint("write JOIN name FOR SYSTEM_TIME AS OF PROCTIME() ON ..")
                .at(span));
        };
        self.lookups.push(AsOf { after: self.tokens.last().map_or(0, |token| span_of(token.span).end), span, column });
        Ok(rest)
    }

    fn window<'a>(
        &mut self,
        call: &TokenWithSpan,
        name: &str,
        given: Vec<Tokens<'a>>,
        mut rest: Tokens<'a>,
        depth: usize,
    ) -> Result<Tokens<'a>> {
        let (shown, span) = (name.to_uppercase(), span_of(call.span));
        if name.starts_with("session") {
            return Err(Error::new("SESSION windows are not supported").hint("TUMBLE, HOP and CUMULATE are").at(span));
        } else if depth > 16 {
            return Err(Error::new("the windows nest too deeply").hint("split the query with WITH").at(span));
        }
        let has_descriptor = given.iter().copied().flatten().any(|token| word(token).as_deref() == Some("descriptor"));
        let Some((_, intervals)) = WINDOWS.iter().find(|(known, _)| *known == name && has_descriptor) else {
            return Err(Error::new(format!("the group window function {shown} is not supported"))
                .hint("select FROM TABLE(TUMBLE(TABLE t, DESCRIPTOR(time), INTERVAL ..)), and GROUP BY window_start, window_end")
                .at(span));
        };
        let misused = || {
            Error::new(format!("{shown} takes (TABLE name, DESCRIPTOR(column), {}[, offset])", intervals.join(", ")))
                .at(span)
        };
        let given = in_order(given, &[&["data", "timecol"], *intervals, &["offset"]].concat()).ok_or_else(misused)?;
        let [table, descriptor, lengths @ ..] = &given[..] else { return Err(misused()) };
        let time =
            arguments(descriptor.get(1..).unwrap_or_default()).filter(|_| starts_with(descriptor, &["descriptor"]));
        let (Some(([time], [])), true) =
            (time.as_ref().map(|(all, rest)| (&all[..], *rest)), lengths.len() >= intervals.len())
        else {
            return Err(misused());
        };
        let start = self.tokens.len().saturating_sub(2);
        if starts_with(&self.tokens[start..], &["table", "("]) && starts_with(rest, &[")"]) {
            self.tokens.truncate(start);
            rest = &rest[1..];
        }
        let own = |token| TokenWithSpan::new(token, call.span);
        self.tokens.push(own(Token::LParen));
        self.take(&table[usize::from(starts_with(table, &["table"]))..], depth + 1)?;
        let function = Token::make_word(&format!("{WINDOW_MARK}{name}"), Some('"'));
        self.tokens
            .extend([Token::make_keyword("CROSS"), Token::make_keyword("JOIN"), function, Token::LParen].map(own));
        self.tokens.extend_from_slice(time);
        for length in lengths {
            self.tokens.push(own(Token::Comma));
            self.tokens.extend_from_slice(length);
        }
        self.tokens.extend([Token::RParen, Token::RParen].map(own));
        Ok(rest)
    }
}

/// Arguments in the order of `names`, without the `name =>` that any of them has.
fn in_order<'a>(given: Vec<Tokens<'a>>, names: &[&str]) -> Option<Vec<Tokens<'a>>> {
    let mut ordered = vec![None; given.len().min(names.len())];
    for (position, argument) in given.into_iter().enumerate() {
        let (position, value) = match argument {
            [TokenWithSpan { token: Token::Word(name), .. }, arrow, value @ ..] if arrow.token == Token::RArrow => {
                (names.iter().position(|known| known.eq_ignore_ascii_case(&name.value))?, value)
            }
            _ => (position, argument),
        };
        *ordered.get_mut(position)? = Some(value);
    }
    ordered.into_iter().collect()
}
