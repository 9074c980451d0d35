//! Bytes, rows and columns inside the JSON that describes an executor's work.

use arrow::{
    array::RecordBatch,
    datatypes::Fields,
    ipc::{reader::StreamReader, writer::StreamWriter},
};
use base64::prelude::{BASE64_STANDARD, Engine};
use freshet_api::{Error, Result, types};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

#[derive(Clone)]
pub struct Blob(pub Vec<u8>);

impl Serialize for Blob {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_str(&BASE64_STANDARD.encode(&self.0))
    }
}

impl<'de> Deserialize<'de> for Blob {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        BASE64_STANDARD.decode(String::deserialize(input)?).map(Self).map_err(de::Error::custom)
    }
}

pub fn pack(rows: &RecordBatch) -> Result<Vec<u8>> {
    let mut writer = StreamWriter::try_new(Vec::new(), rows.schema_ref())?;
    writer.write(rows)?;
    Ok(writer.into_inner()?)
}

pub fn unpack(bytes: &[u8]) -> Result<RecordBatch> {
    Ok(StreamReader::try_new(bytes, None)?.next().ok_or_else(|| Error::internal("packed rows without a batch"))??)
}

pub struct Columns(pub Fields);

impl Serialize for Columns {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let bytes = StreamWriter::try_new(Vec::new(), &types::schema(&self.0)).and_then(StreamWriter::into_inner);
        Blob(bytes.map_err(ser::Error::custom)?).serialize(out)
    }
}

impl<'de> Deserialize<'de> for Columns {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let Blob(bytes) = Blob::deserialize(input)?;
        Ok(Self(StreamReader::try_new(&bytes[..], None).map_err(de::Error::custom)?.schema().fields().clone()))
    }
}

pub fn to_json(value: &impl Serialize) -> Result<Vec<u8>> {
    serde_json::to_vec(value).map_err(Error::internal)
}

pub fn from_json<T: de::DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(bytes).map_err(Error::internal)
}
