//! Arrays from one type into a stored type, exactly. A value that would change fails the conversion, with a reason.

use std::sync::Arc;

use arrow::{
    array::{
        Array, ArrayRef, AsArray, BooleanArray, ListArray, MapArray, PrimitiveArray, RecordBatch, StringArray,
        StructArray, new_null_array,
    },
    compute::{CastOptions, cast_with_options},
    datatypes::*,
    error::ArrowError,
};

use super::{Zone, find, map_parts, parse, render::Renderer};
use crate::error::excerpt;

/// `rows` with exactly `columns`, matched by name. A column that `rows` lacks is NULL.
pub fn batch(rows: &RecordBatch, columns: &Fields, zone: &Zone) -> Result<RecordBatch, String> {
    if rows.schema_ref().fields() == columns {
        return Ok(rows.clone());
    }
    let arrays = by_name(rows.schema_ref().fields(), rows.columns(), rows.num_rows(), columns, zone)?;
    match columns.iter().zip(&arrays).find(|(column, array)| !column.is_nullable() && array.null_count() > 0) {
        Some((column, _)) => Err(format!("`{}` is NOT NULL and has no value", column.name())),
        None => super::batch(columns, arrays, rows.num_rows()).map_err(reason),
    }
}

fn by_name(from: &Fields, arrays: &[ArrayRef], rows: usize, to: &Fields, zone: &Zone) -> Result<Vec<ArrayRef>, String> {
    let convert = |(position, field): (usize, &FieldRef)| {
        let in_place = from.get(position).is_some_and(|old| old.name() == field.name()).then_some(position);
        match in_place.or_else(|| find(from, field.name()).map(|(index, _)| index)) {
            Some(index) => {
                array(&arrays[index], field.data_type(), zone).map_err(|why| format!("`{}`: {why}", field.name()))
            }
            None => Ok(new_null_array(field.data_type(), rows)),
        }
    };
    to.iter().enumerate().map(convert).collect()
}

pub fn array(values: &ArrayRef, to: &DataType, zone: &Zone) -> Result<ArrayRef, String> {
    use DataType::*;
    match (values.data_type(), to) {
        (from, to) if from == to => Ok(Arc::clone(values)),
        _ if values.logical_null_count() == values.len() => Ok(new_null_array(to, values.len())),
        (Dictionary(_, plain), _) => array(&cast(values, plain)?, to, zone),
        (LargeList(element) | ListView(element) | LargeListView(element) | FixedSizeList(element, _), _) => {
            array(&cast(values, &List(Arc::clone(element)))?, to, zone)
        }
        (Struct(from), Struct(to)) => row(values.as_struct(), from, to, zone),
        (List(_), List(element)) => {
            let list = own_values(values)?;
            let list = list.as_list::<i32>();
            let items = array(list.values(), element.data_type(), zone)?;
            let list = ListArray::try_new(Arc::clone(element), list.offsets().clone(), items, list.nulls().cloned());
            Ok(Arc::new(list.map_err(reason)?))
        }
        (Map(..), Map(entry, sorted)) => map(own_values(values)?.as_map(), entry, *sorted, zone),
        (Timestamp(TimeUnit::Microsecond, _), Timestamp(TimeUnit::Microsecond, to)) if &*zone.name == "UTC" => {
            Ok(Arc::new(values.as_primitive::<TimestampMicrosecondType>().clone().with_timezone_opt(to.clone())))
        }
        (from, to) if casts_exactly(from, to) => cast(values, to),
        (from, to) if to.is_nested() || (is_bytes(from) != is_bytes(to)) => {
            Err(format!("a value of type {} does not fit {}", super::name(from), super::name(to)))
        }
        _ => through_text(values, to, zone),
    }
}

/// Why `text` cannot be stored as `to`.
pub fn misfit(text: &str, to: &DataType) -> String {
    let advice = match to {
        DataType::Timestamp(..) if text.parse::<f64>().is_ok() => {
            "; a number has no unit, so keep it as BIGINT and add a column with TO_TIMESTAMP_LTZ"
        }
        DataType::Timestamp(..) => {
            ", which takes '2025-03-09 10:00:00' or ISO 8601, down to microseconds; declared as STRING, the column takes anything"
        }
        _ => "",
    };
    format!("the value `{}` does not fit {}{advice}", excerpt(text), super::name(to))
}

fn is_bytes(data_type: &DataType) -> bool {
    use DataType::*;
    matches!(data_type, Binary | LargeBinary | BinaryView | FixedSizeBinary(_))
}

/// Whether Arrow's checked cast either keeps each value or fails.
fn casts_exactly(from: &DataType, to: &DataType) -> bool {
    use DataType::*;
    match (from, to) {
        (Utf8 | LargeUtf8 | Utf8View, Utf8 | Binary) => true,
        (from, Utf8 | Binary) if is_bytes(from) => true,
        (from, Utf8 | Decimal128(..)) if from.is_integer() => true,
        (Decimal128(_, from), Decimal128(_, to)) => from <= to,
        (Int8 | Int16 | Int32 | Float16, Float64) | (Float16, Float32) | (Date32, Timestamp(_, None)) => true,
        (Timestamp(unit, from), Timestamp(_, to)) => *unit != TimeUnit::Nanosecond && from.is_some() == to.is_some(),
        _ => from.is_integer() && to.is_integer(),
    }
}

fn cast(values: &ArrayRef, to: &DataType) -> Result<ArrayRef, String> {
    cast_with_options(values, to, &CastOptions { safe: false, ..CastOptions::default() })
        .map_err(|cause| format!("a value does not fit {} ({})", super::name(to), reason(cause)))
}

fn reason(cause: ArrowError) -> String {
    match cause {
        ArrowError::CastError(reason) | ArrowError::InvalidArgumentError(reason) => reason,
        other => other.to_string(),
    }
}

/// A slice of a list shares the items of its neighbours, whose misfits are not its own.
fn own_values(values: &ArrayRef) -> Result<ArrayRef, String> {
    let rows = arrow::array::UInt32Array::from_iter_values(0..values.len() as u32);
    arrow::compute::take(values, &rows, None).map_err(reason)
}

fn row(values: &StructArray, from: &Fields, to: &Fields, zone: &Zone) -> Result<ArrayRef, String> {
    // `ROW(1, 'a')` names its fields c0, c1 and so on.
    let unnamed = from.len() == to.len() && from.iter().enumerate().all(|(n, field)| *field.name() == format!("c{n}"));
    let by_position = unnamed && !from.iter().any(|field| find(to, field.name()).is_some());
    let arrays = by_name(if by_position { to } else { from }, values.columns(), values.len(), to, zone)?;
    Ok(Arc::new(StructArray::try_new(to.clone(), arrays, values.nulls().cloned()).map_err(reason)?))
}

fn map(values: &MapArray, entry: &FieldRef, sorted: bool, zone: &Zone) -> Result<ArrayRef, String> {
    let (key, value) = map_parts(entry).ok_or("a malformed map")?;
    let parts = vec![array(values.keys(), key.data_type(), zone)?, array(values.values(), value.data_type(), zone)?];
    let entries = StructArray::try_new(vec![Arc::clone(key), Arc::clone(value)].into(), parts, None).map_err(reason)?;
    let map = MapArray::try_new(Arc::clone(entry), values.offsets().clone(), entries, values.nulls().cloned(), sorted);
    Ok(Arc::new(map.map_err(reason)?))
}

/// Printing and parsing is slow, but it shares one definition of "fits" with the text formats.
fn through_text(values: &ArrayRef, to: &DataType, zone: &Zone) -> Result<ArrayRef, String> {
    fn parsed<T, A: FromIterator<Option<T>>>(
        texts: &StringArray,
        to: &DataType,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<A, String> {
        texts.iter().map(|text| text.map(|text| parse(text).ok_or_else(|| misfit(text, to))).transpose()).collect()
    }
    fn primitive<T: ArrowPrimitiveType>(
        texts: &StringArray,
        to: &DataType,
        parse: impl Fn(&str) -> Option<T::Native>,
    ) -> Result<ArrayRef, String> {
        let values: Vec<_> = parsed(texts, to, parse)?;
        Ok(Arc::new(values.iter().collect::<PrimitiveArray<T>>().with_data_type(to.clone())))
    }

    let renderer = Renderer::new(values).map_err(reason)?;
    let texts: StringArray =
        (0..values.len()).map(|row| renderer.text(row)).collect::<Result<_, _>>().map_err(reason)?;
    match to {
        DataType::Utf8 => Ok(Arc::new(texts)),
        DataType::Boolean => Ok(Arc::new(parsed::<_, BooleanArray>(&texts, to, parse::boolean)?)),
        DataType::Int8 => primitive::<Int8Type>(&texts, to, |text| parse::integer(text)?.try_into().ok()),
        DataType::Int16 => primitive::<Int16Type>(&texts, to, |text| parse::integer(text)?.try_into().ok()),
        DataType::Int32 => primitive::<Int32Type>(&texts, to, |text| parse::integer(text)?.try_into().ok()),
        DataType::Int64 => primitive::<Int64Type>(&texts, to, parse::integer),
        DataType::Float32 => primitive::<Float32Type>(&texts, to, parse::float),
        DataType::Float64 => primitive::<Float64Type>(&texts, to, parse::double),
        DataType::Decimal128(precision, scale) => {
            primitive::<Decimal128Type>(&texts, to, |text| parse::decimal(text, *precision, *scale))
        }
        DataType::Date32 => primitive::<Date32Type>(&texts, to, parse::date),
        DataType::Timestamp(TimeUnit::Microsecond, None) => {
            primitive::<TimestampMicrosecondType>(&texts, to, |text| parse::timestamp(text, zone))
        }
        DataType::Timestamp(TimeUnit::Microsecond, Some(_)) => {
            primitive::<TimestampMicrosecondType>(&texts, to, |text| parse::instant(text, zone))
        }
        other => Err(format!("values cannot be stored as {other}")),
    }
}
