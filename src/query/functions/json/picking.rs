//! Picking values out of JSON.
//!
//! `.. ON EMPTY` and `.. ON ERROR` each arrive as two arguments: whether to fail, and what to give otherwise.

use arrow::{
    array::ArrayRef,
    datatypes::DataType::{self, Utf8},
};
use freshet_api::{error::excerpt, types};

use super::{
    document::{Json, write_array},
    path::{Found, Path},
};
use crate::query::functions::{
    call::{
        Call, Cell,
        Lack::{self, Null},
        append_text,
    },
    compiled::Compiled,
    function::{Function, Parameter::*},
};

pub fn functions() -> Vec<Function> {
    vec![
        Function::new("json_value", &[&[Text, Text]], Utf8, value).with_clauses(&[Boolean, Text, Boolean, Text]),
        Function::new("json_query", &[&[Text, Text]], Utf8, query).with_clauses(&[Boolean, Text, Boolean, Text, Text]),
        Function::new("json_exists", &[&[Text, Text]], DataType::Boolean, exists).with_clauses(&[Boolean, Boolean]),
        Function::new("json_elements", &[&[Text]], types::array_of(Utf8), elements),
        Function::new("get_json_object", &[&[Text, Text]], Utf8, get_json_object),
        Function::new("is_json", &[&[Text, Text]], DataType::Boolean, is_json),
    ]
}

fn nothing_at(what: &str, path: &str, text: &str) -> Lack {
    format!("there is no {what} at `{}` in `{}`", excerpt(path), excerpt(text)).into()
}

/// Calls `write` with what each row's path finds. If that returns `false`, the call's clauses decide.
fn pick(
    call: &Call,
    wanted: &str,
    write: impl Fn(usize, Found, &mut String) -> Cell<bool>,
) -> Result<ArrayRef, String> {
    let (text, path, mut compiled) = (call.text(0), call.text(1), Compiled::<Path>::new());
    let [on_empty, on_error] = [2, 4].map(|index| (call.boolean_or(index, false), call.text(index + 1)));
    call.write_texts(|row, out| {
        let (text, written_path) = (text(row)?, path(row)?);
        let path = compiled.get(written_path)?;
        if !path.follow(text).map_or(Ok(false), |found| write(row, found, out))? {
            let (fails, default) = if path.is_lax { &on_empty } else { &on_error };
            out.push_str(if fails(row)? { return Err(nothing_at(wanted, written_path, text)) } else { default(row)? });
        }
        Ok(())
    })
}

fn value(call: &Call) -> Result<ArrayRef, String> {
    pick(call, "scalar", |_, found, out| match found {
        Found::One(value) if value.is_scalar() => Ok(value.unquoted().map(|text| out.push_str(&text)).is_some()),
        _ => Ok(false),
    })
}

fn query(call: &Call) -> Result<ArrayRef, String> {
    let wrapper = call.text_or(6, "WITHOUT");
    let write = |found: Found, out: &mut String| match found {
        Found::One(value) => value.write(out),
        Found::Many(values) => write_array(values, out, Json::write),
    };
    pick(call, "object or array", |row, found, out| {
        match (wrapper(row)?, &found) {
            ("WITHOUT", Found::One(value)) if value.is_scalar() => return Ok(false),
            ("CONDITIONAL", Found::One(value)) if !value.is_array() => write_array([found], out, write)?,
            ("UNCONDITIONAL", _) => write_array([found], out, write)?,
            _ => write(found, out)?,
        }
        Ok(true)
    })
}

/// Hive's, which gives objects and arrays as they are written, and a wildcard's only match without an array.
fn get_json_object(call: &Call) -> Result<ArrayRef, String> {
    let write = |value: Json, out: &mut String| Ok(value.unquoted().map(|text| out.push_str(&text)).is_some());
    pick(call, "value", |_, found, out| match found {
        Found::One(value) => write(value, out),
        Found::Many(values) if values.len() < 2 => write(*values.first().ok_or(Null)?, out),
        Found::Many(values) => {
            let texts: Vec<_> = values.into_iter().map(Json::text).collect();
            out.extend(["[", &texts.join(","), "]"]);
            Ok(true)
        }
    })
}

fn exists(call: &Call) -> Result<ArrayRef, String> {
    let (text, path, mut compiled) = (call.text(0), call.text(1), Compiled::<Path>::new());
    let (fails, default) = (call.boolean_or(2, false), call.boolean_or(3, false));
    call.give_booleans(|row| {
        let (text, written_path) = (text(row)?, path(row)?);
        let path = compiled.get(written_path)?;
        match path.follow(text) {
            Some(_) => Ok(true),
            None if path.is_lax => Ok(false),
            None if fails(row)? => Err(nothing_at("value", written_path, text)),
            None => default(row),
        }
    })
}

/// For `RETURNING ARRAY<STRING>`.
fn elements(call: &Call) -> Result<ArrayRef, String> {
    let text = call.text(0);
    call.write_text_arrays(|row, elements| {
        let array = Json::parse(text(row)?).filter(|value| value.is_array()).ok_or(Null)?;
        array.elements().try_for_each(|element| append_text(elements, element.unquoted().as_deref()))
    })
}

fn is_json(call: &Call) -> Result<ArrayRef, String> {
    let (text, kind) = (call.text(0), call.text(1));
    call.give_booleans(|row| {
        let Some(value) = text(row).ok().and_then(Json::parse) else { return Ok(false) };
        match kind(row)? {
            "VALUE" => Ok(true),
            "OBJECT" => Ok(value.is_object()),
            "ARRAY" => Ok(value.is_array()),
            "SCALAR" => Ok(value.is_scalar()),
            _ => Err("write it as `text IS JSON [VALUE | OBJECT | ARRAY | SCALAR]`".to_owned().into()),
        }
    })
}
