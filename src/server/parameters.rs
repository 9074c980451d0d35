//! Binds `$1`, `$2` and so on. Each becomes one literal token, so a parameter works wherever a literal does, as in
//! `SET` and `PARTITION`, and its text stays text.

use freshet_api::{Error, Result, Span};

use crate::sql::{Kind, Token, ast::quote_string, tokens};

#[derive(Clone, Copy, PartialEq)]
pub enum ParameterType {
    Text,
    Bytes,
    Decimal,
    /// One that a string can be cast to.
    Named(&'static str),
}

/// Bytes are given in hexadecimal, and `None` is NULL.
pub struct Parameter(pub ParameterType, pub Option<String>);

/// Where a parameter stands.
pub struct Slot {
    /// From 1 on.
    pub number: usize,
    span: Span,
    /// Whether only a plain literal can stand there, and no expression.
    is_plain: bool,
    /// Whether it is all of a value, as it has to be there: bare text runs on to any semicolon or comma in it.
    stands_alone: bool,
    pub is_row_count: bool,
}

pub fn slots(text: &str) -> Vec<Slot> {
    let tokens: Vec<_> = tokens(text, 0).collect();
    let mut slots = Vec::new();
    for statement in tokens.split(|token| token.kind == Kind::Symbol(';')) {
        let takes_no_query =
            statement.first().is_some_and(|first| ["SET", "REFRESH", "WAIT"].iter().any(|word| first.is(word)));
        let is_set = statement.first().is_some_and(|first| first.is("SET"));
        let (mut is_in_clause, mut assignments) = (false, 0);
        for (index, token) in statement.iter().enumerate() {
            let follows = |words: &[&str]| index > 0 && words.iter().any(|word| statement[index - 1].is(word));
            let touches = |next: &&Token| next.kind == Kind::Word && next.span.start == token.span.end;
            if !is_set && token.is("(") && !is_in_clause {
                assignments = 0;
            }
            match token.kind {
                Kind::Symbol('(') => {
                    is_in_clause |= follows(&["PARTITION", "WITH", "SET"]) && !statement[0].is("UPDATE")
                }
                Kind::Symbol(')') => is_in_clause = false,
                _ if token.is("=") || (is_set && token.is("TO") && !follows(&["."])) => assignments += 1,
                _ if !is_set && token.is(",") => assignments = 0,
                Kind::Symbol('$') => {
                    let next = statement.get(index + 1).filter(touches);
                    let ends = statement.get(index + 2).is_none_or(|after| !is_set && (after.is(",") || after.is(")")));
                    slots.extend(next.and_then(|next| {
                        Some(Slot {
                            number: next.text.parse::<u16>().ok().filter(|number| *number > 0)?.into(),
                            span: token.span.to(next.span),
                            is_plain: takes_no_query || is_in_clause,
                            stands_alone: ends
                                && ((assignments == 1 && follows(&["=", "TO"]))
                                    || (assignments == 0 && follows(&["TIMEOUT"]))),
                            is_row_count: follows(&["LIMIT", "OFFSET"]),
                        })
                    }));
                }
                _ => {}
            }
        }
    }
    slots
}

pub fn bind(text: &str, parameters: &[Parameter]) -> Result<String> {
    let (mut bound, mut at) = (String::new(), 0);
    for Slot { number, span, is_plain, stands_alone, .. } in slots(text) {
        let parameter = parameters.get(number - 1).ok_or_else(|| {
            Error::new(format!("there is no value for ${number}")).hint("bind one for each parameter")
        })?;
        if is_plain && !stands_alone {
            return Err(
                Error::new(format!("${number} must be the whole value here")).hint("put the rest into the parameter")
            );
        }
        let literal = parameter.literal(is_plain).map_err(|error| error.context(format_args!("${number}")))?;
        bound += &format!("{} {literal} ", &text[at..span.start]);
        at = span.end;
        if bound.len() > 2 * super::service::LARGEST_MESSAGE {
            return Err(Error::new("the statement is too long with its parameters").hint("split it"));
        }
    }
    bound += &text[at..];
    Ok(bound)
}

impl Parameter {
    fn literal(&self, is_plain: bool) -> Result<String> {
        let quoted = self.1.as_deref().map_or("NULL".into(), quote_string);
        Ok(match (self.0, &self.1) {
            _ if is_plain => quoted,
            (ParameterType::Text, _) => quoted,
            (ParameterType::Bytes, Some(_)) => format!("X{quoted}"),
            (ParameterType::Bytes, None) => "CAST(NULL AS BYTES)".into(),
            (ParameterType::Decimal, None) => "CAST(NULL AS DECIMAL(1, 0))".into(),
            (ParameterType::Decimal, Some(number)) => decimal(number)?,
            (ParameterType::Named(name), _) => format!("CAST({quoted} AS {name})"),
        })
    }
}

/// With just the precision and the scale that keep every digit.
fn decimal(number: &str) -> Result<String> {
    const MOST_DIGITS: i64 = 38;
    let exact = || {
        let (mantissa, exponent) = number.trim().split_once(['e', 'E']).unwrap_or((number.trim(), "0"));
        let (sign, mantissa) =
            mantissa.strip_prefix('-').map_or(("", mantissa.trim_start_matches('+')), |rest| ("-", rest));
        let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
        let scale = fraction.len() as i64 - i64::from(exponent.parse::<i16>().ok()?);
        let mut digits = format!("{whole}{fraction}");
        if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) || scale.abs() > MOST_DIGITS {
            return None;
        }
        digits += &"0".repeat(scale.min(0).unsigned_abs() as usize);
        let scale = scale.max(0) as usize;
        let digits = format!("{:0>scale$}", digits.trim_start_matches('0'));
        let (whole, fraction) = digits.split_at(digits.len() - scale);
        let literal = format!("CAST('{sign}0{whole}.{fraction}0' AS DECIMAL({}, {scale}))", digits.len().max(1));
        Some(literal).filter(|_| digits.len() as i64 <= MOST_DIGITS)
    };
    exact().ok_or_else(|| Error::new("it is no decimal of at most 38 digits").hint("send it as a double or as text"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bound(text: &str, value: &str) -> Result<String> {
        bind(text, &[Parameter(ParameterType::Text, Some(value.into()))])
    }

    #[test]
    fn a_value_stays_one_token() {
        assert_eq!(bound("SELECT '$1', E$1 -- $1", "a'; --").unwrap(), "SELECT '$1', E 'a''; --'  -- $1");
        assert_eq!(bound("SET a = $1", "x; DROP TABLE t").unwrap(), "SET a =  'x; DROP TABLE t' ");
        for text in [
            "SET a = x$1",
            "SET a = $1 x",
            "SET a = b = $1",
            "SET a = $1, b",
            "SELECT $2",
            "CREATE TABLE t WITH (a = b = $1)",
        ] {
            assert!(bound(text, "x; DROP TABLE t").is_err(), "{text}");
        }
    }

    #[test]
    fn a_decimal_keeps_its_digits() {
        assert_eq!(decimal("-1.50").unwrap(), "CAST('-01.500' AS DECIMAL(3, 2))");
        assert_eq!(decimal("1E+2").unwrap(), "CAST('0100.0' AS DECIMAL(3, 0))");
        assert_eq!(decimal("1e-3").unwrap(), "CAST('0.0010' AS DECIMAL(3, 3))");
        assert!(["NaN", "1e38", "", "1'"].iter().all(|number| decimal(number).is_err()));
    }
}
