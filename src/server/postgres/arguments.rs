//! The values that a client binds to a statement.

use chrono::{DateTime, NaiveDate, NaiveTime};
use freshet_api::{Error, Result, types};
use pgwire::api::Type;

use super::{
    failure::{BAD_VALUE, Failure, Fallible, UNSUPPORTED},
    values::{EPOCH_DAYS, EPOCH_MICROS, hexadecimal, postgres_type},
};
use crate::{
    Script, Session,
    server::parameters::{self, Parameter, ParameterType, Role},
    sql::ast::Statement,
};

/// A parameter of no stated type gets that of the column which it is compared with or goes into, or else is text.
pub async fn infer_types(session: Session, script: Script, mut stated: Vec<Type>) -> Result<Vec<Type>> {
    let (planned, columns) = match session.parse(&script, 0) {
        Ok(Some((_, Statement::Query(query)))) => {
            (session.parameter_types(query).await.unwrap_or_default(), Default::default())
        }
        Ok(Some((_, other))) => (Default::default(), session.changed_columns(&other).await.unwrap_or_default()),
        _ => Default::default(),
    };
    for slot in parameters::slots(script.text()) {
        let found = match &slot.role {
            Role::RowCount => Some(&arrow::datatypes::DataType::Int64),
            Role::Item(item) => columns.get(*item).map(|column| column.data_type()),
            Role::Beside(name) => types::find(&columns, name).map(|(_, column)| column.data_type()),
            _ => None,
        };
        let found = found.or(planned.get(&format!("${}", slot.number)).and_then(Option::as_ref));
        if let Some((own, found)) = stated.get_mut(slot.number - 1).filter(|own| **own == Type::UNKNOWN).zip(found) {
            *own = postgres_type(found).0;
        }
    }
    Ok(stated.into_iter().map(|own| if own == Type::UNKNOWN { Type::TEXT } else { own }).collect())
}

/// Whether it looks like a date or a time with an offset. The JDBC driver sends those with no type, and only their
/// column tells whether the offset counts.
pub fn has_offset(value: &[u8]) -> bool {
    matches!(value, [b'0'..=b'9', _, _, _, b'-', _, _, b'-', _, _, b' ', rest @ ..] if rest.len() < 32 && rest.iter().any(|own| b"+-".contains(own)))
}

/// Integers of any size become BIGINT, like literals: drivers send the smallest type that holds a value.
pub fn parameter_type(own: &Type) -> Fallible<ParameterType> {
    Ok(match *own {
        Type::BOOL => ParameterType::Named("BOOLEAN"),
        Type::INT2 | Type::INT4 | Type::INT8 | Type::OID => ParameterType::Named("BIGINT"),
        Type::FLOAT4 => ParameterType::Named("FLOAT"),
        Type::FLOAT8 => ParameterType::Named("DOUBLE"),
        Type::DATE => ParameterType::Named("DATE"),
        Type::TIME => ParameterType::Named("TIME"),
        Type::TIMESTAMP => ParameterType::Named("TIMESTAMP"),
        Type::TIMESTAMPTZ => ParameterType::Named("TIMESTAMP_LTZ"),
        Type::INTERVAL => ParameterType::Named("INTERVAL"),
        Type::NUMERIC => ParameterType::Decimal,
        Type::BYTEA => ParameterType::Bytes,
        Type::TEXT
        | Type::VARCHAR
        | Type::BPCHAR
        | Type::NAME
        | Type::UNKNOWN
        | Type::JSON
        | Type::JSONB
        | Type::UUID => ParameterType::Text,
        _ => {
            let error = Error::new(format!("a parameter of the type {own} is not supported"))
                .hint("bind each value by itself, or send it as text");
            return Err(Failure::new(UNSUPPORTED, error));
        }
    })
}

pub fn decode(own: &Type, value: Option<&[u8]>, is_binary: bool) -> Fallible<Parameter> {
    let kind = parameter_type(own)?;
    let Some(value) = value else { return Ok(Parameter(kind, None)) };
    let text = if is_binary {
        from_binary(own, value)
    } else {
        str::from_utf8(value).ok().and_then(|text| from_text(own, text))
    };
    let bad = || {
        Failure::new(
            BAD_VALUE,
            Error::new(format!("a parameter is no valid {own}")).hint("text must be UTF-8, and dates finite"),
        )
    };
    Ok(Parameter(kind, Some(text.ok_or_else(bad)?)))
}

/// As in Postgres, a date or a local time takes no notice of an offset, which the JDBC driver adds.
fn from_text(own: &Type, text: &str) -> Option<String> {
    let without_offset = |time: usize| {
        &text[..text.get(time..).and_then(|rest| rest.find(['+', '-'])).map_or(text.len(), |at| time + at)]
    };
    Some(match *own {
        Type::BYTEA => text
            .strip_prefix("\\x")
            .filter(|hex| hex.len() % 2 == 0 && hex.bytes().all(|digit| digit.is_ascii_hexdigit()))?
            .into(),
        Type::DATE | Type::TIMESTAMP => without_offset("0000-00-00".len()).trim_end().into(),
        _ => text.into(),
    })
}

fn from_binary(own: &Type, value: &[u8]) -> Option<String> {
    let int = || value.try_into().ok().map(i32::from_be_bytes);
    let long = || value.try_into().ok().map(i64::from_be_bytes);
    let instant = || DateTime::from_timestamp_micros(long()?.checked_add(EPOCH_MICROS)?);
    Some(match *own {
        Type::BOOL => (<[u8; 1]>::try_from(value).ok()? != [0]).to_string(),
        Type::INT2 => i16::from_be_bytes(value.try_into().ok()?).to_string(),
        Type::INT4 => int()?.to_string(),
        Type::OID => int()?.cast_unsigned().to_string(),
        Type::INT8 => long()?.to_string(),
        Type::FLOAT4 => format!("{:?}", f32::from_be_bytes(value.try_into().ok()?)),
        Type::FLOAT8 => format!("{:?}", f64::from_be_bytes(value.try_into().ok()?)),
        Type::NUMERIC => numeric(value)?,
        Type::BYTEA => hexadecimal(value),
        Type::DATE => NaiveDate::from_epoch_days(int()?.checked_add(EPOCH_DAYS)?)?.to_string(),
        Type::TIME => (NaiveTime::MIN + chrono::TimeDelta::microseconds(long()?)).to_string(),
        Type::TIMESTAMP => instant()?.naive_utc().to_string(),
        Type::TIMESTAMPTZ => instant()?.to_rfc3339(),
        Type::INTERVAL => {
            let (micros, rest) = value.split_first_chunk()?;
            let (days, months) = rest.split_first_chunk()?;
            let months = i32::from_be_bytes(months.try_into().ok()?);
            format!("{months} months {} days {} microseconds", i32::from_be_bytes(*days), i64::from_be_bytes(*micros))
        }
        Type::UUID => uuid::Uuid::from_slice(value).ok()?.to_string(),
        Type::JSONB => str::from_utf8(value.strip_prefix(&[1])?).ok()?.into(),
        _ => str::from_utf8(value).ok()?.into(),
    })
}

fn numeric(value: &[u8]) -> Option<String> {
    let (words, []) = value.as_chunks() else { return None };
    let words: Vec<_> = words.iter().copied().map(i16::from_be_bytes).collect();
    let [count, weight @ -64..=64, sign @ (0 | 0x4000), scale @ 0..=256, ref groups @ ..] = words[..] else {
        return None;
    };
    if groups.len() != usize::try_from(count).ok()? || groups.iter().any(|group| !(0..10_000).contains(group)) {
        return None;
    }
    let group =
        |power: i16| format!("{:04}", usize::try_from(weight - power).ok().and_then(|at| groups.get(at)).unwrap_or(&0));
    let whole: String = (0..=weight).rev().map(group).collect();
    let fraction: String = (1..=(scale + 3) / 4).map(|power| group(-power)).collect();
    let number = format!("{:0>1}.{}", whole.trim_start_matches('0'), &fraction[..scale as usize]);
    Some(format!("{}{}", if sign == 0 { "" } else { "-" }, number.trim_end_matches('.')))
}
