//! Avro files, in which Hudi and Iceberg keep their metadata.

use std::collections::HashMap;

pub use apache_avro::{Decimal, types::Value};
use apache_avro::{Reader, writer::datum::GenericDatumWriter};
use freshet_api::{Error, Result};

/// A schema with its text. The library would write it without the attributes that it does not know, such as field ids.
pub struct Schema {
    pub text: String,
    parsed: apache_avro::Schema,
}

/// The bytes of a `fixed` that holds a decimal.
pub fn decimal_size(precision: u8) -> usize {
    (1..16).find(|size| 10u128.pow(precision.min(38).into()) <= 1 << (8 * size - 1)).unwrap_or(16)
}

pub fn put_long(value: i64, out: &mut Vec<u8>) {
    let mut rest = ((value << 1) ^ (value >> 63)) as u64;
    while rest >= 0x80 {
        out.push(rest as u8 | 0x80);
        rest >>= 7;
    }
    out.push(rest as u8);
}

pub fn put_bytes(bytes: &[u8], out: &mut Vec<u8>) {
    put_long(bytes.len() as i64, out);
    out.extend_from_slice(bytes);
}

impl Schema {
    pub fn new(json: &serde_json::Value) -> Result<Self> {
        Ok(Self { text: json.to_string(), parsed: apache_avro::Schema::parse(json.clone()).map_err(Error::internal)? })
    }

    /// A map may stand for a record, a value needs no union around it, and a field with a default may be absent.
    pub fn datum(&self, value: Value) -> Result<Vec<u8>> {
        let writer = GenericDatumWriter::builder(&self.parsed).validate(false).build().map_err(Error::internal)?;
        writer.write_value_to_vec(value.resolve(&self.parsed).map_err(Error::internal)?).map_err(Error::internal)
    }

    /// A container file of records that [`Schema::datum`] has encoded.
    pub fn file(&self, metadata: &[(&str, String)], records: &[impl AsRef<[u8]>]) -> Vec<u8> {
        let (mut file, marker) = (b"Obj\x01".to_vec(), uuid::Uuid::new_v4().into_bytes());
        let own = [("avro.schema", self.text.as_str()), ("avro.codec", "null")];
        put_long((own.len() + metadata.len()) as i64, &mut file);
        for (key, value) in own.into_iter().chain(metadata.iter().map(|(key, value)| (*key, value.as_str()))) {
            put_bytes(key.as_bytes(), &mut file);
            put_bytes(value.as_bytes(), &mut file);
        }
        file.push(0);
        file.extend(marker);
        for block in records.chunks(1000) {
            put_long(block.len() as i64, &mut file);
            put_bytes(&block.iter().map(AsRef::as_ref).collect::<Vec<_>>().concat(), &mut file);
            file.extend(marker);
        }
        file
    }
}

pub fn from_json(json: serde_json::Value) -> Value {
    use serde_json::Value as Json;
    match json {
        Json::Null => Value::Null,
        Json::Bool(flag) => Value::Boolean(flag),
        Json::Number(number) => number.as_i64().map_or(Value::Null, Value::Long),
        Json::String(text) => Value::String(text),
        Json::Array(items) => Value::Array(items.into_iter().map(from_json).collect()),
        Json::Object(fields) => Value::Map(fields.into_iter().map(|(name, value)| (name, from_json(value))).collect()),
    }
}

/// `value` without its unions, at any depth.
fn bare(value: Value) -> Value {
    match value {
        Value::Union(_, inner) => bare(*inner),
        Value::Array(items) => Value::Array(items.into_iter().map(bare).collect()),
        Value::Record(fields) => Value::Record(fields.into_iter().map(|(name, value)| (name, bare(value))).collect()),
        other => other,
    }
}

/// The fields of a record, by name.
#[derive(Clone, Debug, Default)]
pub struct Record(pub HashMap<String, Value>);

impl Record {
    pub fn of(value: Value) -> Self {
        match value {
            Value::Record(fields) => Self(fields.into_iter().collect()),
            Value::Map(fields) => Self(fields),
            _ => Self::default(),
        }
    }

    pub fn with(mut self, name: &str, value: impl Into<Value>) -> Self {
        self.0.insert(name.into(), value.into());
        self
    }

    pub fn number(&self, name: &str) -> Option<i64> {
        match self.0.get(name)? {
            Value::Int(number) => Some((*number).into()),
            Value::Long(number) => Some(*number),
            _ => None,
        }
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        if let Value::String(text) = self.0.get(name)? { Some(text) } else { None }
    }
}

impl From<Record> for Value {
    fn from(record: Record) -> Self {
        Self::Map(record.0)
    }
}

/// The records of the container file at `path`, which has `bytes`.
pub fn records(path: &str, bytes: &[u8]) -> Result<Vec<Record>> {
    let read = || Reader::new(bytes)?.map(|value| value.map(bare).map(Record::of)).collect::<Result<_, _>>();
    read().map_err(|cause: apache_avro::Error| {
        Error::new(format!("the file `{path}` is damaged: {cause}")).hint("restore it from a backup")
    })
}
