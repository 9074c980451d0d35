//! Making JSON of values.
//!
//! `JSON_OBJECT` and `JSON_ARRAY` take whether to keep NULLs, and then values that are JSON already.

use std::fmt::Write;

use arrow::{array::ArrayRef, datatypes::DataType::Utf8};
use freshet_api::{error::excerpt, types::render::Renderer};

use super::document::{Json, short_escape, write_array, write_object};
use crate::query::functions::{
    call::{Call, Cell, Lack::Null},
    function::{Function, Parameter::*},
};

pub fn functions() -> Vec<Function> {
    vec![
        Function::new("json_object", &[&[Boolean]], Utf8, object).with_clauses(&[Text, Text]),
        Function::new("json_array", &[&[Boolean]], Utf8, array).with_clauses(&[Text]),
        Function::new("json_string", &[&[Any]], Utf8, string),
        Function::new("json", &[&[Text]], Utf8, normalize),
        Function::new("json_quote", &[&[Text]], Utf8, quote),
        Function::new("json_unquote", &[&[Text]], Utf8, unquote),
    ]
}

fn or_null(value: Cell<&str>, keeps_nulls: bool) -> Option<&str> {
    value.ok().or(keeps_nulls.then_some("null"))
}

fn copy(json: &str, out: &mut String) -> Result<(), String> {
    out.push_str(json);
    Ok(())
}

fn object(call: &Call) -> Result<ArrayRef, String> {
    let (keeps_nulls, mut members) = (call.boolean(0), Vec::new());
    let pairs: Vec<_> = (1..call.arguments.len()).step_by(2).map(|at| (call.text(at), call.text(at + 1))).collect();
    call.write_texts(|row, out| {
        let keeps_nulls = keeps_nulls(row)?;
        for (key, value) in &pairs {
            let key = key(row).map_err(|_| "a key is NULL".to_owned())?;
            members.extend(or_null(value(row), keeps_nulls).map(|value| (key, value)));
        }
        Ok(write_object(members.drain(..), out, copy)?)
    })
}

fn array(call: &Call) -> Result<ArrayRef, String> {
    let (keeps_nulls, values) = (call.boolean(0), Vec::from_iter((1..call.arguments.len()).map(|at| call.text(at))));
    call.write_texts(|row, out| {
        let keeps_nulls = keeps_nulls(row)?;
        Ok(write_array(values.iter().filter_map(|value| or_null(value(row), keeps_nulls)), out, copy)?)
    })
}

fn write_normalized(text: &str, out: &mut String) -> Cell<()> {
    Ok(Json::parse(text).ok_or_else(|| format!("`{}` is not JSON", excerpt(text)))?.write(out)?)
}

fn string(call: &Call) -> Result<ArrayRef, String> {
    let (argument, mut rendered) = (&call.arguments[0], String::new());
    let renderer = Renderer::new(&argument.values).map_err(|cause| cause.to_string())?;
    call.write_texts(|row, out| {
        let place = Some(argument.place_of(row)).filter(|place| !renderer.is_null(*place)).ok_or(Null)?;
        rendered.clear();
        renderer.json(place, &mut rendered).map_err(|cause| cause.to_string())?;
        write_normalized(&rendered, out)
    })
}

fn normalize(call: &Call) -> Result<ArrayRef, String> {
    let text = call.text(0);
    call.write_texts(|row, out| {
        write_normalized(Some(text(row)?).filter(|text| !text.trim().is_empty()).ok_or(Null)?, out)
    })
}

/// Unlike the other functions, Flink's escapes slashes and all that is not ASCII.
fn quote(call: &Call) -> Result<ArrayRef, String> {
    let text = call.text(0);
    call.write_texts(|row, out| {
        out.push('"');
        for character in text(row)?.chars() {
            match short_escape(character).or((character == '/').then_some('/')) {
                Some(letter) => out.extend(['\\', letter]),
                None if (' '..='\u{7f}').contains(&character) => out.push(character),
                None => character.encode_utf16(&mut [0; 2]).iter().for_each(|unit| _ = write!(out, "\\u{unit:04x}")),
            }
        }
        out.push('"');
        Ok(())
    })
}

fn unquote(call: &Call) -> Result<ArrayRef, String> {
    let text = call.text(0);
    call.give_texts(|row| text(row).map(|text| Json::parse(text).and_then(Json::string).unwrap_or(text.into())))
}
