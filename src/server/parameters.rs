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
    pub role: Role,
    span: Span,
}

#[derive(PartialEq)]
pub enum Role {
    /// All of the value of an option, a partition or an interval, where only a plain literal can stand.
    Value,
    /// Likewise after `SET`, where it cannot be NULL.
    Setting,
    /// Part of such a value. Bare text there runs on to any semicolon or comma, so nothing can be put in safely.
    PartOfValue,
    RowCount,
    /// A whole item in brackets after `VALUES`, from 0 on.
    Item(usize),
    /// After this name and a comparison or an assignment.
    Beside(String),
    Other,
}

pub fn slots(text: &str) -> Vec<Slot> {
    let (tokens, mut slots): (Vec<_>, _) = (tokens(text, 0).collect(), Vec::new());
    for statement in tokens.split(|token| token.kind == Kind::Symbol(';')) {
        let starts = |word| statement.first().is_some_and(|first| first.is(word));
        // For each open bracket: where it stands, where its current item starts, and that item's number.
        let (mut brackets, mut has_values) = (Vec::<(usize, usize, usize)>::new(), false);
        for (index, token) in statement.iter().enumerate() {
            match (token.kind, brackets.last_mut()) {
                (Kind::Symbol('('), _) => brackets.push((index, index + 1, 0)),
                (Kind::Symbol(')'), _) => brackets.truncate(brackets.len().saturating_sub(1)),
                (Kind::Symbol(','), Some((_, start, item))) => (*start, *item) = (index + 1, *item + 1),
                _ => has_values |= token.is("VALUES"),
            }
            let digits = statement.get(index + 1).filter(|next| token.is("$") && next.span.start == token.span.end);
            let Some((digits, number @ 1..)) = digits.and_then(|own| Some((own, own.text.parse::<u16>().ok()?))) else {
                continue;
            };
            let (before, after) = (&statement[..index], statement.get(index + 2));
            let ends_item = after.is_some_and(|next| next.is(",") || next.is(")"));
            let opens_clause =
                |at: usize| at > 0 && ["PARTITION", "WITH", "SET"].iter().any(|word| statement[at - 1].is(word));
            let value = |key: &[Token], ends: bool| match key.split_last() {
                Some((sign, key)) if ends && is_sign(sign) && !key.iter().any(|own| own.is("=") || own.is("TO")) => {
                    Role::Value
                }
                _ => Role::PartOfValue,
            };
            let role = match (brackets.first(), before) {
                _ if starts("SET") && value(before, after.is_none()) == Role::Value => Role::Setting,
                _ if starts("SET") || starts("WAIT") => value(before, after.is_none()),
                (Some((at, start, _)), _) if opens_clause(*at) => {
                    value(&before[*start..], ends_item && brackets.len() == 1)
                }
                (Some((_, start, item)), _) if has_values && *start == index && ends_item => Role::Item(*item),
                (_, [.., last]) if last.is("INTERVAL") => Role::Value,
                (_, [.., last]) if last.is("LIMIT") || last.is("OFFSET") => Role::RowCount,
                _ => match before.iter().rposition(|own| !matches!(own.kind, Kind::Symbol('=' | '<' | '>' | '!'))) {
                    Some(name) if name + 1 < index => Role::Beside(before[name].unquoted()),
                    _ => Role::Other,
                },
            };
            slots.push(Slot { number: number.into(), role, span: token.span.to(digits.span) });
        }
    }
    slots
}

fn is_sign(token: &Token) -> bool {
    ["=", "TO", "TIMEOUT"].iter().any(|sign| token.is(sign))
}

pub fn bind(text: &str, parameters: &[Parameter]) -> Result<String> {
    let (mut bound, mut at) = (String::new(), 0);
    let (slots, tokens): (_, Vec<_>) = (slots(text), tokens(text, 0).collect());
    // A value could end such a string.
    let is_quote = |pair: &[Token]| pair[0].is("$") && !pair[1].text.starts_with(|first: char| first.is_ascii_digit());
    if !slots.is_empty() && tokens.windows(2).any(is_quote) {
        return Err(
            Error::new("a statement with parameters cannot have a dollar-quoted string").hint("use single quotes")
        );
    }
    for Slot { number, role, span } in slots {
        let parameter = parameters.get(number - 1).ok_or_else(|| {
            Error::new(format!("there is no value for ${number}")).hint("bind one for each parameter")
        })?;
        if role == Role::Setting && parameter.1.is_none() {
            return Err(Error::new(format!("${number} is NULL, which a setting cannot be")).hint("RESET clears one"));
        } else if role == Role::PartOfValue {
            return Err(
                Error::new(format!("${number} must be the whole value here")).hint("put the rest into the parameter")
            );
        }
        let literal = parameter
            .literal(matches!(role, Role::Value | Role::Setting))
            .map_err(|error| error.context(format_args!("${number}")))?;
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
            "SELECT $$ $1 $$",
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
