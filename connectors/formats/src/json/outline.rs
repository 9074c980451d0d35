//! The members of a JSON object as pieces of its text, for envelopes. What is nested in them is not checked.

use std::borrow::Cow;

use freshet_api::{
    error::excerpt,
    types::{render::quote, same_name},
};

use super::{
    scan::{Scan, Scanner},
    study::check_syntax,
};

pub const NULL: &str = "null";
/// Only scalars are checked at this level, so any depth will do.
const DEPTH: usize = 300;

#[inline]
fn value<'a>(scanner: &mut Scanner<'a>) -> Scan<&'a str> {
    let first = scanner.peek()?;
    let start = scanner.at;
    match first {
        b'{' | b'[' => scanner.skip_container()?,
        b'"' => drop(scanner.string()?),
        _ => drop(scanner.skip_value(DEPTH)?),
    }
    Ok(scanner.since(start))
}

#[cold]
fn complaint(text: &str, expected: &str) -> String {
    check_syntax(text, DEPTH).err().unwrap_or_else(|| format!("`{}` is not a JSON {expected}", excerpt(text)))
}

#[inline]
fn walk<'a>(text: &'a str, [open, close]: [u8; 2], mut item: impl FnMut(&mut Scanner<'a>) -> Scan<()>) -> Option<()> {
    let mut scanner = Scanner::new(text);
    let mut more = (scanner.peek().ok()? == open).then(|| scanner.open(close, DEPTH))?.ok()?;
    while more {
        more = item(&mut scanner).and_then(|()| scanner.more(close)).ok()?;
    }
    scanner.expect_end().ok()
}

/// Calls `visit` with the name and the text of each member.
#[inline]
pub fn each_member<'a>(object: &'a str, mut visit: impl FnMut(Cow<'a, str>, &'a str)) -> Result<(), String> {
    let member = |scanner: &mut Scanner<'a>| {
        visit(scanner.key()?, value(scanner)?);
        Ok(())
    };
    walk(object, *b"{}", member).ok_or_else(|| complaint(object, "object"))
}

pub fn members(object: &str) -> Result<Vec<(Cow<'_, str>, &str)>, String> {
    let mut members = Vec::new();
    each_member(object, |name, value| members.push((name, value))).map(|()| members)
}

/// The members with these names. One that is missing reads [`NULL`].
#[inline]
pub fn pick<'a, const N: usize>(object: &'a str, names: [&str; N]) -> Result<[&'a str; N], String> {
    let mut values = [NULL; N];
    let take = |name: Cow<str>, value| {
        if let Some(index) = names.iter().position(|wanted| **wanted == *name) {
            values[index] = value;
        }
    };
    each_member(object, take).map(|()| values)
}

/// `null` counts as an empty array.
pub fn items(array: &str) -> Result<Vec<&str>, String> {
    let mut items = Vec::new();
    let walked = if array == NULL {
        Some(())
    } else {
        walk(array, *b"[]", |scanner| value(scanner).map(|item| items.push(item)))
    };
    walked.map(|()| items).ok_or_else(|| complaint(array, "array"))
}

/// The value of a JSON string.
pub fn string(value: &str) -> Option<Cow<'_, str>> {
    value.starts_with('"').then(|| Scanner::new(value).string().ok())?
}

pub fn strings(array: &str) -> Result<Vec<String>, String> {
    let text = |item| string(item).map(Cow::into_owned).ok_or_else(|| complaint(array, "array of strings"));
    items(array)?.into_iter().map(text).collect()
}

pub fn object<'a>(members: impl IntoIterator<Item = (impl AsRef<str>, &'a str)>) -> String {
    let mut text = String::from("{");
    for (name, value) in members {
        text.extend((text.len() > 1).then_some(','));
        quote(name.as_ref(), &mut text);
        text.extend([":", value]);
    }
    text + "}"
}

/// The members of `base` and of `top`, whose values win.
pub fn overlay(base: &str, top: &str) -> Result<String, String> {
    let mut all = members(base)?;
    for (name, value) in members(top)? {
        match all.iter_mut().find(|(other, _)| same_name(other, &name)) {
            Some(member) => member.1 = value,
            None => all.push((name, value)),
        }
    }
    Ok(object(all))
}

#[cfg(test)]
mod tests {
    use proptest::{
        prelude::*,
        test_runner::{Config, RngSeed},
    };
    use serde_json::Value;

    use super::*;

    fn values() -> impl Strategy<Value = Value> {
        let text = || r#"[a{}\[\]"\\é\n]{0,20}"#;
        prop_oneof![Just(Value::Null), any::<i64>().prop_map(Value::from), text().prop_map(Value::from)].prop_recursive(
            4,
            40,
            5,
            move |inner| {
                let object = prop::collection::vec((text(), inner.clone()), 0..5).prop_map(Value::from_iter);
                prop_oneof![object, prop::collection::vec(inner, 0..5).prop_map(Value::from)]
            },
        )
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn members_end_where_a_full_parser_says(first in values(), second in values(), cut in any::<prop::sample::Index>()) {
            let text = format!("{{\"a\":{first}, \"b\" : {second:#}}}");
            let found = pick(&text, ["a", "b", "c"]).unwrap().map(|value| serde_json::from_str::<Value>(value).unwrap());
            prop_assert_eq!(found, [first, second, Value::Null]);
            prop_assert!(members(&text[..text.floor_char_boundary(cut.index(text.len()))]).is_err());
        }
    }
}
