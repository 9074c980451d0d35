//! Scalar values from text into a column: which fit, how they are stored, and what to widen to when they do not.

use std::sync::Arc;

use arrow::{
    array::{
        ArrayRef, BinaryArray, BooleanArray, BooleanBufferBuilder, Date32Array, Decimal128Array, Float32Array,
        Float64Array, Int64Array, StringArray,
    },
    buffer::{BooleanBuffer, NullBuffer, OffsetBuffer},
    datatypes::DataType,
    error::ArrowError,
};
use base64::{Engine, prelude::BASE64_STANDARD};
use freshet_api::{
    shape::Shape,
    types::{self, Zone, convert::misfit, parse},
};

/// A value as it was spelled, with the type that its format gives it.
#[derive(Clone, Copy)]
pub struct Scalar<'a> {
    pub kind: Kind,
    pub text: &'a str,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Bool,
    Number,
    Text,
}

impl Scalar<'_> {
    fn is_whole(self) -> bool {
        self.kind == Kind::Number && !self.text.contains(['.', 'e', 'E'])
    }

    pub fn is_wide_integer(self) -> bool {
        self.text.len() > 15 && self.is_whole() && parse::double(self.text).is_none()
    }

    fn own_type(self) -> DataType {
        match self.kind {
            Kind::Bool => DataType::Boolean,
            Kind::Number if self.text.parse::<i64>().is_ok() => DataType::Int64,
            Kind::Number if self.is_whole() && parse::decimal(self.text, 38, 0).is_some() => {
                DataType::Decimal128(38, 0)
            }
            Kind::Number if parse::double(self.text).is_some() => DataType::Float64,
            Kind::Number | Kind::Text => DataType::Utf8,
        }
    }

    /// The type that the column at `path` needs for this value, if it is not `stored` already.
    pub fn needs(self, shape: &Shape, path: &[String], stored: Option<&DataType>) -> Result<Option<DataType>, String> {
        let Some(stored) = stored else { return Ok(Some(self.own_type())) };
        let (fixed, zone) = (shape.rules.is_fixed(&path[0]), &shape.rules.zone);
        let fits = |data_type| Leaf::new(data_type, fixed, zone).is_some_and(|mut leaf| leaf.push(self).is_some());
        if fits(stored) {
            return Ok(None);
        }
        if fixed {
            return Err(format!("`{}`: {}", path.join("."), misfit(self.text, stored)));
        }
        let later_in_the_day = *stored == DataType::Date32 && parse::timestamp(self.text, zone).is_some();
        let wider = shape.meet(path, stored, &if later_in_the_day { types::TIMESTAMP } else { self.own_type() })?;
        if fits(&wider) { Ok(Some(wider)) } else { Err(format!("`{}`: {}", path.join("."), misfit(self.text, stored))) }
    }
}

/// The rows of a column that are NULL. Listing them makes a value that is present cost nothing.
#[derive(Default)]
pub struct Nulls(Vec<u32>);

impl Nulls {
    pub fn mark(&mut self, first: usize, count: usize) {
        self.0.extend(first as u32..(first + count) as u32);
    }

    pub fn truncate(&mut self, rows: usize) {
        self.0.truncate(self.0.partition_point(|row| (*row as usize) < rows));
    }

    pub fn finish(self, rows: usize) -> Option<NullBuffer> {
        if self.0.is_empty() {
            return None;
        }
        let mut valid = BooleanBufferBuilder::new(rows);
        valid.append_n(rows, true);
        self.0.iter().for_each(|row| valid.set_bit(*row as usize, false));
        Some(valid.finish().into())
    }
}

/// Variable-length values, end to end.
pub struct Packed {
    pub bytes: Vec<u8>,
    offsets: Vec<i32>,
}

impl Packed {
    fn new() -> Self {
        Self { bytes: Vec::new(), offsets: vec![0] }
    }

    /// Ends the value that has been added to `bytes`.
    #[inline]
    pub fn close(&mut self) {
        self.offsets.push(self.bytes.len() as i32);
    }
}

pub enum Values {
    Bool(Vec<bool>),
    BigInt(Vec<i64>),
    /// With the largest value that the type holds.
    SmallInt(Vec<i64>, i64),
    Float(Vec<f32>),
    Double(Vec<f64>),
    Decimal(Vec<i128>, u8, i8),
    Date(Vec<i32>),
    Timestamp(Vec<i64>),
    Instant(Vec<i64>),
    Text(Packed),
    Bytes(Packed),
}

/// Applies `$vector` to fixed-width values, or `$packed` to the others.
macro_rules! either {
    ($values:expr, $v:ident => $vector:expr, $p:ident => $packed:expr) => {
        match $values {
            Values::Bool($v) => $vector,
            Values::BigInt($v) | Values::SmallInt($v, _) | Values::Timestamp($v) | Values::Instant($v) => $vector,
            Values::Float($v) => $vector,
            Values::Double($v) => $vector,
            Values::Decimal($v, ..) => $vector,
            Values::Date($v) => $vector,
            Values::Text($p) | Values::Bytes($p) => $packed,
        }
    };
}

/// A column of scalars being built.
pub struct Leaf {
    pub values: Values,
    nulls: Nulls,
    data_type: DataType,
    /// A column of a fixed type converts what it can, such as `"7"` to 7. Others would rather widen.
    fixed: bool,
    zone: Zone,
}

impl Leaf {
    /// `None` for a nested type.
    pub fn new(data_type: &DataType, fixed: bool, zone: &Zone) -> Option<Self> {
        let values = match data_type {
            DataType::Boolean => Values::Bool(Vec::new()),
            DataType::Int8 => Values::SmallInt(Vec::new(), i8::MAX.into()),
            DataType::Int16 => Values::SmallInt(Vec::new(), i16::MAX.into()),
            DataType::Int32 => Values::SmallInt(Vec::new(), i32::MAX.into()),
            DataType::Int64 => Values::BigInt(Vec::new()),
            DataType::Float32 => Values::Float(Vec::new()),
            DataType::Float64 => Values::Double(Vec::new()),
            DataType::Decimal128(precision, scale) => Values::Decimal(Vec::new(), *precision, *scale),
            DataType::Date32 => Values::Date(Vec::new()),
            DataType::Timestamp(_, None) => Values::Timestamp(Vec::new()),
            DataType::Timestamp(_, Some(_)) => Values::Instant(Vec::new()),
            DataType::Utf8 => Values::Text(Packed::new()),
            DataType::Binary => Values::Bytes(Packed::new()),
            _ => return None,
        };
        Some(Self { values, nulls: Nulls::default(), data_type: data_type.clone(), fixed, zone: zone.clone() })
    }

    pub fn reserve(&mut self, rows: usize) {
        either!(&mut self.values, values => values.reserve(rows), packed => {
            packed.offsets.reserve(rows);
            packed.bytes.reserve(rows * 24);
        });
    }

    pub fn len(&self) -> usize {
        either!(&self.values, values => values.len(), packed => packed.offsets.len() - 1)
    }

    /// `None` if the value does not fit.
    pub fn push(&mut self, scalar: Scalar) -> Option<()> {
        let fixed = self.fixed;
        let trimmed = scalar.text.trim_ascii();
        let number = (fixed || scalar.kind == Kind::Number).then_some(trimmed);
        let integer = || if fixed { parse::integer(trimmed) } else { number?.parse().ok() };
        let time = (scalar.kind == Kind::Text).then_some(trimmed);
        match &mut self.values {
            Values::Bool(values) => values.push(match trimmed {
                "0" | "1" if fixed => trimmed == "1",
                _ => parse::boolean(trimmed).filter(|_| fixed || scalar.kind == Kind::Bool)?,
            }),
            Values::BigInt(values) => values.push(integer()?),
            Values::SmallInt(values, most) => {
                values.push(integer().filter(|value| (-*most - 1..=*most).contains(value))?)
            }
            Values::Float(values) => {
                let prints_back = |value: &f32| value.to_string().parse().ok() == parse::double(trimmed);
                values.push(parse::float(number?).filter(|value| fixed || prints_back(value))?);
            }
            Values::Double(values) => values.push(parse::double(number?)?),
            Values::Decimal(values, precision, scale) => values.push(parse::decimal(number?, *precision, *scale)?),
            Values::Date(values) => values.push(parse::date(time?)?),
            Values::Timestamp(values) => values.push(parse::timestamp(time?, &self.zone)?),
            Values::Instant(values) => values.push(parse::instant(time?, &self.zone)?),
            Values::Text(packed) => {
                packed.bytes.extend_from_slice(scalar.text.as_bytes());
                packed.close();
            }
            Values::Bytes(packed) => {
                packed.bytes.extend(BASE64_STANDARD.decode(time?).ok()?);
                packed.close();
            }
        }
        Some(())
    }

    pub fn push_null(&mut self) {
        self.push_nulls(1);
    }

    #[inline]
    pub fn push_nulls(&mut self, count: usize) {
        self.nulls.mark(self.len(), count);
        either!(&mut self.values, values => values.resize(values.len() + count, Default::default()), packed => {
            packed.offsets.resize(packed.offsets.len() + count, packed.bytes.len() as i32);
        });
    }

    /// Drops the rows from `rows` on, and any value that was left half written.
    pub fn truncate(&mut self, rows: usize) {
        self.nulls.truncate(rows);
        either!(&mut self.values, values => values.truncate(rows), packed => {
            packed.offsets.truncate(rows + 1);
            packed.bytes.truncate(packed.offsets.last().map_or(0, |end| *end as usize));
        });
    }

    pub fn finish(self) -> Result<ArrayRef, ArrowError> {
        let rows = self.len();
        let nulls = self.nulls.finish(rows);
        Ok(match self.values {
            Values::Bool(values) => {
                Arc::new(BooleanArray::new(BooleanBuffer::collect_bool(rows, |row| values[row]), nulls))
            }
            Values::BigInt(values) | Values::SmallInt(values, _) => {
                arrow::compute::cast(&Int64Array::new(values.into(), nulls), &self.data_type)?
            }
            Values::Timestamp(values) | Values::Instant(values) => Arc::new(
                arrow::array::TimestampMicrosecondArray::new(values.into(), nulls).with_data_type(self.data_type),
            ),
            Values::Float(values) => Arc::new(Float32Array::new(values.into(), nulls)),
            Values::Double(values) => Arc::new(Float64Array::new(values.into(), nulls)),
            Values::Decimal(values, ..) => {
                Arc::new(Decimal128Array::new(values.into(), nulls).with_data_type(self.data_type))
            }
            Values::Date(values) => Arc::new(Date32Array::new(values.into(), nulls)),
            Values::Text(Packed { bytes, offsets }) => {
                Arc::new(StringArray::try_new(OffsetBuffer::new(offsets.into()), bytes.into(), nulls)?)
            }
            Values::Bytes(Packed { bytes, offsets }) => {
                Arc::new(BinaryArray::try_new(OffsetBuffer::new(offsets.into()), bytes.into(), nulls)?)
            }
        })
    }
}
