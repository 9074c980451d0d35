//! Picking values out of JSON text. Numbers keep their spelling.

use std::{collections::HashMap, sync::Arc};

use arrow::{
    array::{ArrayRef, AsArray, StringArray},
    datatypes::DataType,
};
use datafusion::logical_expr::ScalarUDF;
use serde_json::value::RawValue;

use super::{Compiled, Function, Parameter::*};

pub fn functions() -> Vec<ScalarUDF> {
    let function = |name, takes_containers| {
        Function::new(name, &[&[Text, Text]], DataType::Utf8, move |arguments, _| extract(arguments, takes_containers))
            .into()
    };
    vec![function("json_value", false), function("get_json_object", true)]
}

enum Step {
    Key(String),
    Index(usize),
}

fn parse_path(path: &str) -> Result<Vec<Step>, String> {
    let parse = || {
        let mode_free = ["lax ", "strict "].iter().find_map(|mode| path.strip_prefix(mode)).unwrap_or(path);
        let (mut rest, mut steps) = (mode_free.trim().strip_prefix('$')?, Vec::new());
        while !rest.is_empty() {
            let (step, after) = match rest.as_bytes() {
                [b'[', quote @ (b'\'' | b'"'), ..] => {
                    let (key, after) = rest[2..].split_once(&format!("{}]", char::from(*quote)))?;
                    (Step::Key(key.into()), after)
                }
                [b'[', ..] => rest[1..]
                    .split_once(']')
                    .and_then(|(index, after)| Some((Step::Index(index.parse().ok()?), after)))?,
                _ => {
                    let name = rest.strip_prefix('.')?;
                    let (key, after) = name.split_at(name.find(['.', '[']).unwrap_or(name.len()));
                    (Step::Key(Some(key).filter(|key| !matches!(*key, "" | "*"))?.into()), after)
                }
            };
            steps.push(step);
            rest = after;
        }
        Some(steps)
    };
    parse().ok_or_else(|| format!("`{path}` is not a path of names and indexes, such as `$.items[0].name`"))
}

fn follow<'a>(text: &'a str, steps: &[Step]) -> Option<&'a str> {
    let whole: &RawValue = serde_json::from_str(text).ok()?;
    let found = steps.iter().try_fold(whole, |value, step| match step {
        Step::Key(key) => serde_json::from_str::<HashMap<String, &RawValue>>(value.get()).ok()?.remove(key),
        Step::Index(index) => serde_json::from_str::<Vec<&RawValue>>(value.get()).ok()?.get(*index).copied(),
    });
    Some(found?.get())
}

fn extract(arguments: &[ArrayRef], takes_containers: bool) -> Result<ArrayRef, String> {
    let (mut compiled, mut values) = (Compiled::new(parse_path), Vec::new());
    for (text, path) in arguments[0].as_string::<i32>().iter().zip(arguments[1].as_string::<i32>()) {
        let found = match text.zip(path) {
            Some((text, path)) => follow(text, compiled.get(path)?),
            None => None,
        };
        values.push(found.and_then(|json| match json.as_bytes().first() {
            Some(b'"') => serde_json::from_str::<String>(json).ok(),
            Some(b'n') => None,
            Some(b'{' | b'[') if !takes_containers => None,
            _ => Some(json.into()),
        }));
    }
    Ok(Arc::new(StringArray::from(values)))
}
