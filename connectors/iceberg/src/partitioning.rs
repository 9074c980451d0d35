//! Partition specs, and partition values in rows, in manifests and as text.

use std::{collections::BTreeMap, sync::Arc};

use arrow::{
    array::{Array, ArrayRef, AsArray, BooleanArray, PrimitiveArray, RecordBatch, StringArray},
    compute::{DatePart, binary, date_part},
    datatypes::*,
};
use freshet_api::{Error, Result, types};
use freshet_storage::{
    avro::{Decimal, Value, decimal_size},
    partition::{self, TIME_UNITS},
};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::schema::{self, id_of};

const FIRST_FIELD_ID: i32 = 1000;
const MICROS_PER_HOUR: i64 = 3_600_000_000;

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Spec {
    pub spec_id: i32,
    pub fields: Vec<SpecField>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct SpecField {
    pub source_id: i32,
    pub field_id: i32,
    pub name: String,
    pub transform: String,
}

impl SpecField {
    fn column<'a>(&self, columns: &'a Fields) -> Option<&'a FieldRef> {
        columns.iter().find(|column| id_of(column) == self.source_id)
    }

    /// That of its values.
    fn data_type(&self, columns: &Fields) -> DataType {
        let mut source = DataType::Int32;
        schema::walk(columns, "", &mut |_, field| {
            if id_of(field) == self.source_id {
                source = field.data_type().clone();
            }
        });
        match self.transform.split('[').next().unwrap_or_default() {
            "day" => DataType::Date32,
            "year" | "month" | "hour" | "bucket" => DataType::Int32,
            _ => source,
        }
    }
}

/// The values that `rows` have for a partition such as `id` or `day(ts)`.
pub fn values_of(rows: &RecordBatch, partition: &str) -> Result<ArrayRef> {
    let column = |name: &str| types::find(rows.schema_ref().fields(), name).map(|(index, _)| rows.column(index));
    let (unit, values) = match (column(partition), partition::by_time(partition)) {
        (Some(values), _) => return Ok(Arc::clone(values)),
        (None, Some((unit, name))) if let Some(values) = column(name) => (unit, values),
        _ => return Err(Error::internal("no partition column")),
    };
    let days: PrimitiveArray<Date32Type> = match (values.as_primitive_opt::<TimestampMicrosecondType>(), unit) {
        (Some(micros), "hour") => {
            return Ok(Arc::new(micros.unary::<_, Int32Type>(|at| at.div_euclid(MICROS_PER_HOUR) as i32)));
        }
        (Some(micros), _) => micros.unary(|at| at.div_euclid(24 * MICROS_PER_HOUR) as i32),
        (None, _) => values.as_primitive_opt().cloned().ok_or_else(|| Error::internal("no time to partition by"))?,
    };
    if unit == "day" {
        return Ok(Arc::new(days));
    }
    let (years, months) = (date_part(&days, DatePart::Year)?, date_part(&days, DatePart::Month)?);
    let since = |year: i32, month: i32| if unit == "year" { year - 1970 } else { (year - 1970) * 12 + month - 1 };
    Ok(Arc::new(binary::<Int32Type, Int32Type, _, Int32Type>(years.as_primitive(), months.as_primitive(), since)?))
}

fn to_avro(one: &ArrayRef) -> Value {
    match one.data_type() {
        _ if one.is_null(0) => Value::Null,
        DataType::Boolean => Value::Boolean(one.as_boolean().value(0)),
        DataType::Int32 => Value::Int(one.as_primitive::<Int32Type>().value(0)),
        DataType::Int64 => Value::Long(one.as_primitive::<Int64Type>().value(0)),
        DataType::Float32 => Value::Float(one.as_primitive::<Float32Type>().value(0)),
        DataType::Float64 => Value::Double(one.as_primitive::<Float64Type>().value(0)),
        DataType::Date32 => Value::Date(one.as_primitive::<Date32Type>().value(0)),
        DataType::Timestamp(..) => Value::TimestampMicros(one.as_primitive::<TimestampMicrosecondType>().value(0)),
        DataType::Decimal128(precision, _) => {
            let bytes = one.as_primitive::<Decimal128Type>().value(0).to_be_bytes();
            Decimal::new(&bytes[16 - decimal_size(*precision)..]).map_or(Value::Null, Value::Decimal)
        }
        _ => one.as_string_opt::<i32>().map_or(Value::Null, |texts| texts.value(0).into()),
    }
}

/// A manifest's value as an array of one, or `None` if it is not of that type.
fn from_avro(value: &Value, data_type: &DataType) -> Option<ArrayRef> {
    fn one<T: ArrowPrimitiveType>(value: T::Native, data_type: &DataType) -> Option<ArrayRef> {
        Some(Arc::new(PrimitiveArray::<T>::from_value(value, 1).with_data_type(data_type.clone())))
    }
    match (value, data_type) {
        (Value::Null, _) => Some(arrow::array::new_null_array(data_type, 1)),
        (Value::Boolean(flag), DataType::Boolean) => Some(Arc::new(BooleanArray::from(vec![*flag]))),
        (Value::Int(number), DataType::Int32) => one::<Int32Type>(*number, data_type),
        (Value::Int(number), DataType::Int64) => one::<Int64Type>((*number).into(), data_type),
        (Value::Long(number), DataType::Int64) => one::<Int64Type>(*number, data_type),
        (Value::Float(number), DataType::Float32) => one::<Float32Type>(*number, data_type),
        (Value::Float(number), DataType::Float64) => one::<Float64Type>((*number).into(), data_type),
        (Value::Double(number), DataType::Float64) => one::<Float64Type>(*number, data_type),
        (Value::Int(days) | Value::Date(days), DataType::Date32) => one::<Date32Type>(*days, data_type),
        (Value::Long(at) | Value::TimestampMicros(at) | Value::LocalTimestampMicros(at), DataType::Timestamp(..)) => {
            one::<TimestampMicrosecondType>(*at, data_type)
        }
        (Value::Decimal(decimal), DataType::Decimal128(..)) => {
            let bytes = Vec::<u8>::try_from(decimal).ok()?;
            let sign = if *bytes.first()? >= 0x80 { -1 } else { 0 };
            one::<Decimal128Type>(
                bytes.iter().fold(sign, |number: i128, byte| number << 8 | i128::from(*byte)),
                data_type,
            )
        }
        (Value::String(text), DataType::Utf8) => Some(Arc::new(StringArray::from(vec![text.as_str()]))),
        _ => None,
    }
}

/// A value in the form that its type has today, so that equal ones compare equal.
pub fn normalized(value: Value, data_type: &DataType) -> Value {
    from_avro(&value, data_type).map_or(value, |one| to_avro(&one))
}

impl Spec {
    pub fn new(partition_by: &[String], columns: &Fields) -> Result<Self> {
        let field = |(partition, field_id): (&String, i32)| {
            let by_time = partition::by_time(partition).filter(|_| types::find(columns, partition).is_none());
            let (transform, source) = by_time.unwrap_or(("identity", partition));
            let (_, column) = types::find(columns, source).ok_or_else(|| Error::internal("no partition column"))?;
            let mut name =
                by_time.map_or_else(|| column.name().clone(), |(unit, _)| format!("{}_{unit}", column.name()));
            while by_time.is_some() && types::find(columns, &name).is_some() {
                name.push('_');
            }
            Ok(SpecField { source_id: id_of(column), field_id, name, transform: transform.into() })
        };
        Ok(Self { spec_id: 0, fields: partition_by.iter().zip(FIRST_FIELD_ID..).map(field).collect::<Result<_>>()? })
    }

    /// As they are written after `PARTITIONED BY`.
    pub fn names(&self, columns: &Fields) -> Vec<String> {
        let name = |field: &SpecField| match (field.column(columns), &*field.transform) {
            (Some(column), "identity") => column.name().clone(),
            (column, transform) => format!("{transform}({})", column.map_or(&field.name, |column| column.name())),
        };
        self.fields.iter().map(name).collect()
    }

    pub fn check_writable(&self, columns: &Fields) -> Result<()> {
        let is_known = |field: &SpecField| {
            let is_plain = field.column(columns).is_some_and(|column| partition::can_partition_by(column.data_type()));
            is_plain && (field.transform == "identity" || TIME_UNITS.contains(&&*field.transform))
        };
        match self.fields.iter().zip(self.names(columns)).find(|(field, _)| !is_known(field)) {
            Some((_, name)) => {
                Err(Error::new(format!("writing to a table that is partitioned by {name} is not supported"))
                    .hint("Freshet partitions by columns, and by year, month, day or hour"))
            }
            None => Ok(()),
        }
    }

    pub fn data_types(&self, columns: &Fields) -> Vec<DataType> {
        self.fields.iter().map(|field| field.data_type(columns)).collect()
    }

    /// A staged file's values for its manifest.
    pub fn parse(&self, texts: &BTreeMap<String, Option<String>>, columns: &Fields) -> Result<Vec<Value>> {
        let value = |(name, data_type): (String, DataType)| {
            Ok(to_avro(&partition::parse(texts.get(&name).and_then(Option::as_deref), &data_type, 1)?))
        };
        self.names(columns).into_iter().zip(self.data_types(columns)).map(value).collect()
    }

    /// The opposite of [`Spec::parse`], where that is possible.
    pub fn texts(&self, values: &[Value], columns: &Fields) -> Option<BTreeMap<String, Option<String>>> {
        let text = |(field, value): (&SpecField, &Value)| {
            partition::text(&from_avro(value, &field.data_type(columns))?, 0).ok()
        };
        self.names(columns)
            .into_iter()
            .zip(self.fields.iter().zip(values).map(text))
            .map(|(name, text)| Some((name, text?)))
            .collect()
    }

    /// The name of each field in Avro, which allows fewer.
    pub fn avro_names(&self) -> impl Iterator<Item = String> {
        self.fields.iter().map(|field| {
            let is_plain = field.name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
                && field.name.starts_with(|c: char| !c.is_ascii_digit());
            if is_plain { field.name.clone() } else { format!("_field_{}", field.field_id) }
        })
    }

    pub fn avro_type(&self, columns: &Fields) -> serde_json::Value {
        let describe = |(field, name): (&SpecField, String)| {
            let own = match field.data_type(columns) {
                DataType::Boolean => json!("boolean"),
                DataType::Int32 => json!("int"),
                DataType::Int64 => json!("long"),
                DataType::Float32 => json!("float"),
                DataType::Float64 => json!("double"),
                DataType::Binary => json!("bytes"),
                DataType::Date32 => json!({"type": "int", "logicalType": "date"}),
                DataType::Timestamp(_, zone) => {
                    json!({"type": "long", "logicalType": "timestamp-micros", "adjust-to-utc": zone.is_some()})
                }
                DataType::Decimal128(precision, scale) => json!({
                    "type": "fixed", "name": format!("decimal_{}", field.field_id), "size": decimal_size(precision),
                    "logicalType": "decimal", "precision": precision, "scale": scale,
                }),
                _ => json!("string"),
            };
            json!({"name": name, "type": ["null", own], "default": null, "field-id": field.field_id})
        };
        json!({"type": "record", "name": "r102", "fields": self.fields.iter().zip(self.avro_names()).map(describe).collect::<Vec<_>>()})
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_before_1970_round_down() {
        let times = PrimitiveArray::<TimestampMicrosecondType>::from(vec![Some(-1), Some(1_510_871_468_000_000), None]);
        let rows = RecordBatch::try_from_iter([("ts", Arc::new(times) as ArrayRef)]).unwrap();
        for (unit, later) in [("year", 47), ("month", 574), ("day", 17_486), ("hour", 419_686)] {
            let values =
                arrow::compute::cast(&values_of(&rows, &format!("{unit}(ts)")).unwrap(), &DataType::Int32).unwrap();
            assert_eq!(values.as_primitive::<Int32Type>().iter().collect::<Vec<_>>(), [Some(-1), Some(later), None]);
        }
    }
}
