//! The least type that holds the values of two others.

use std::{collections::BTreeSet, sync::Arc};

use arrow::{
    array::{Array, AsArray},
    datatypes::{DataType, Decimal128Type, FieldRef, Fields, Int64Type},
};

use super::{ColumnPath, TIMESTAMP, map_parts, parse::EXACT_IN_DOUBLE};

/// Decides where two types meet at a path, when they are not both rows, arrays or maps.
pub type Meet<'a> = dyn Fn(&[String], &DataType, &DataType) -> Result<DataType, String> + 'a;

/// Where two types meet without looking inside them. `wide_integers` says that one side holds an integer that
/// would change as a `DOUBLE`. Only bytes, which need not be text, meet nothing.
pub fn scalars(a: &DataType, b: &DataType, wide_integers: bool) -> Option<DataType> {
    use DataType::*;
    Some(match (a, b) {
        _ if a == b => a.clone(),
        (Binary, Utf8) | (Utf8, Binary) => Binary,
        (Binary, _) | (_, Binary) => return None,
        (Date32, &TIMESTAMP) | (&TIMESTAMP, Date32) => TIMESTAMP,
        (Float32 | Float64, other) | (other, Float32 | Float64) => match digits(other) {
            _ if other.is_floating() => Float64,
            Some((_, 0)) if !wide_integers => Float64,
            // A DOUBLE prints back any decimal of 15 digits.
            Some((whole, scale)) if scale > 0 && whole + scale <= 15 => Float64,
            _ => Utf8,
        },
        _ if a.is_integer() && b.is_integer() => if a.primitive_width() > b.primitive_width() { a } else { b }.clone(),
        _ => match digits(a).zip(digits(b)).map(|(a, b)| (a.0.max(b.0), a.1.max(b.1))) {
            Some((whole, scale)) if whole + scale <= 38 => Decimal128(whole + scale, scale as i8),
            _ => Utf8,
        },
    })
}

/// The digits before and after the point of an exact number type.
fn digits(data_type: &DataType) -> Option<(u8, u8)> {
    match data_type {
        DataType::Int8 => Some((3, 0)),
        DataType::Int16 => Some((5, 0)),
        DataType::Int32 => Some((10, 0)),
        DataType::Int64 => Some((19, 0)),
        DataType::Decimal128(precision, scale) => {
            Some((precision.saturating_sub(scale.unsigned_abs()), scale.unsigned_abs()))
        }
        _ => None,
    }
}

/// `stored`, widened to hold `incoming`, and followed by the fields that only `incoming` has.
pub fn fields(stored: &Fields, incoming: &Fields, path: &mut ColumnPath, meet: &Meet) -> Result<Fields, String> {
    let mut merged = stored.to_vec();
    for field in incoming {
        match merged.iter_mut().find(|old| super::same_name(old.name(), field.name())) {
            Some(old) => {
                path.push(old.name().clone());
                let wider = widened(old, field.data_type(), path, meet);
                path.pop();
                *old = wider?;
            }
            None => merged.push(Arc::new(field.as_ref().clone().with_nullable(true))),
        }
    }
    Ok(merged.into())
}

/// The columns of both, in the least types that hold the values of both.
pub fn union(a: &Fields, b: &Fields) -> Result<Fields, String> {
    let meet = |path: &[String], a: &DataType, b: &DataType| {
        let refusal =
            || format!("`{}` is {} and {}, and no type holds both", path.join("."), super::name(a), super::name(b));
        scalars(a, b, true).ok_or_else(refusal)
    };
    fields(a, b, &mut Vec::new(), &meet)
}

fn widened(stored: &FieldRef, incoming: &DataType, path: &mut ColumnPath, meet: &Meet) -> Result<FieldRef, String> {
    use DataType::*;
    let wider = match (stored.data_type(), incoming) {
        (old, new) if old == new => return Ok(Arc::clone(stored)),
        (Struct(old), Struct(new)) => Struct(fields(old, new, path, meet)?),
        (List(old), List(new)) => List(widened(old, new.data_type(), path, meet)?),
        (Map(old, sorted), Map(new, _)) => {
            let ((old_key, old_value), (key, value)) = map_parts(old).zip(map_parts(new)).ok_or("a malformed map")?;
            let key = widened(old_key, key.data_type(), path, meet)?;
            let value = widened(old_value, value.data_type(), path, meet)?;
            Map(retyped(old, Struct(vec![key, value].into())), *sorted)
        }
        (old, new) => meet(path, old, new)?,
    };
    Ok(retyped(stored, wider))
}

pub fn retyped(field: &FieldRef, data_type: DataType) -> FieldRef {
    Arc::new(field.as_ref().clone().with_data_type(data_type))
}

/// One difference between a schema and a widening of it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change {
    pub path: ColumnPath,
    /// `None` for a new field.
    pub from: Option<DataType>,
    pub to: DataType,
}

impl Change {
    /// Whether it is sound only if the column holds no integer that a `DOUBLE` would change.
    pub fn needs_exact_integers(&self) -> bool {
        self.to == DataType::Float64 && matches!(self.from, Some(DataType::Int64 | DataType::Decimal128(_, 0)))
    }
}

pub fn changes(old: &Fields, new: &Fields) -> Vec<Change> {
    fn visit(old: Option<&DataType>, new: &DataType, path: ColumnPath, found: &mut Vec<Change>) {
        use DataType::*;
        match (old, new) {
            (Some(old), new) if old == new => {}
            (Some(Struct(old)), Struct(new)) => {
                for field in new {
                    let old = super::find(old, field.name()).map(|(_, old)| old.data_type());
                    visit(old, field.data_type(), [&path[..], &[field.name().clone()]].concat(), found);
                }
            }
            (Some(List(old)), List(new)) => visit(Some(old.data_type()), new.data_type(), path, found),
            (Some(Map(old, _)), Map(new, _)) => {
                if let Some(((old_key, old_value), (key, value))) = map_parts(old).zip(map_parts(new)) {
                    visit(Some(old_key.data_type()), key.data_type(), path.clone(), found);
                    visit(Some(old_value.data_type()), value.data_type(), path, found);
                }
            }
            (old, new) => found.push(Change { path, from: old.cloned(), to: new.clone() }),
        }
    }
    let mut found = Vec::new();
    visit(Some(&DataType::Struct(old.clone())), &DataType::Struct(new.clone()), Vec::new(), &mut found);
    found
}

/// Adds the paths under `path` at which `values` has an integer that would change as a `DOUBLE`.
pub fn find_wide_integers(values: &dyn Array, path: &mut ColumnPath, found: &mut BTreeSet<ColumnPath>) {
    let wide = |magnitude: u128| magnitude > EXACT_IN_DOUBLE;
    let holds_one = match values.data_type() {
        DataType::Int64 => values.as_primitive::<Int64Type>().iter().flatten().any(|v| wide(v.unsigned_abs().into())),
        DataType::UInt64 => {
            values.as_primitive::<arrow::datatypes::UInt64Type>().iter().flatten().any(|v| wide(v.into()))
        }
        DataType::Decimal128(_, 0) => {
            values.as_primitive::<Decimal128Type>().iter().flatten().any(|v| wide(v.unsigned_abs()))
        }
        DataType::Struct(fields) => {
            for (field, values) in fields.iter().zip(values.as_struct().columns()) {
                path.push(field.name().clone());
                find_wide_integers(values, path, found);
                path.pop();
            }
            false
        }
        DataType::List(_) => return find_wide_integers(values.as_list::<i32>().values(), path, found),
        DataType::Map(..) => return find_wide_integers(values.as_map().values(), path, found),
        _ => false,
    };
    if holds_one {
        found.insert(path.clone());
    }
}
