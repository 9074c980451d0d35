//! A key, or a whole row, as 128 bits.
//!
//! The hash is SipHash under a secret that each table has for itself, so whoever writes the data cannot aim at a
//! collision. Among a thousand million keys, the chance of one is below 10^-20.

use arrow::{
    array::{Array, AsArray, RecordBatch},
    datatypes::{DataType, Fields},
};
use freshet_api::{
    Error, Result,
    types::{self, Zone, convert},
};
use siphasher::sip128::SipHasher13;

/// Rises whenever digests or the index's files change, which makes every index be built again.
const VERSION: u32 = 1;

pub type Digest = [u64; 2];

/// A short stand-in for a name, which never changes.
pub fn of_name(name: &str) -> u64 {
    SipHasher13::new().hash(name.as_bytes()).h1
}

#[derive(Clone)]
pub struct Digester {
    hasher: SipHasher13,
    columns: Fields,
}

impl Digester {
    pub fn new(secret: &str, columns: Fields) -> Self {
        let (first, second) = SipHasher13::new().hash(secret.as_bytes()).as_u64();
        Self { hasher: SipHasher13::new_with_keys(first, second), columns }
    }

    pub fn columns(&self) -> &Fields {
        &self.columns
    }

    /// Equal for digesters that give equal digests.
    pub fn signature(&self) -> u64 {
        let columns = types::name(&DataType::Struct(self.columns.clone()));
        self.hasher.hash(format!("{VERSION} {} {columns}", cfg!(target_endian = "little")).as_bytes()).h1
    }

    /// `rows` may have further columns, and narrower types.
    pub fn digests(&self, rows: &RecordBatch) -> Result<Vec<Digest>> {
        let rows = convert::batch(rows, &self.columns, &Zone::utc()?).map_err(Error::internal)?;
        let encoders = rows.columns().iter().map(|column| encoder(column)).collect::<Result<Vec<_>>>()?;
        let mut bytes = Vec::new();
        let digest = |row| {
            bytes.clear();
            encoders.iter().for_each(|encode| encode(row, &mut bytes));
            let hash = self.hasher.hash(&bytes);
            [hash.h1, hash.h2]
        };
        Ok((0..rows.num_rows()).map(digest).collect())
    }
}

/// Appends a row's value, such that no two lists of values give the same bytes.
type Encoder<'a> = Box<dyn Fn(usize, &mut Vec<u8>) + 'a>;

fn encoder(values: &dyn Array) -> Result<Encoder<'_>> {
    fn or_null<'a>(values: &'a dyn Array, encode: impl Fn(usize, &mut Vec<u8>) + 'a) -> Result<Encoder<'a>> {
        let nulls = values.nulls();
        Ok(Box::new(move |row, out| {
            let is_valid = nulls.is_none_or(|nulls| nulls.is_valid(row));
            out.push(is_valid.into());
            if is_valid {
                encode(row, out);
            }
        }))
    }
    fn sized(bytes: &[u8], out: &mut Vec<u8>) {
        out.extend_from_slice(&(bytes.len() as u32).to_le_bytes());
        out.extend_from_slice(bytes);
    }
    fn items<'a>(values: &'a dyn Array, offsets: &'a [i32], items: &'a dyn Array) -> Result<Encoder<'a>> {
        let item = encoder(items)?;
        or_null(values, move |row, out| {
            out.extend_from_slice(&(offsets[row + 1] - offsets[row]).to_le_bytes());
            (offsets[row]..offsets[row + 1]).for_each(|index| item(index as usize, out));
        })
    }
    match values.data_type() {
        DataType::Boolean => or_null(values, |row, out| out.push(values.as_boolean().value(row).into())),
        DataType::Utf8 => {
            let texts = values.as_string::<i32>();
            or_null(values, |row, out| sized(texts.value(row).as_bytes(), out))
        }
        DataType::Binary => or_null(values, |row, out| sized(values.as_binary::<i32>().value(row), out)),
        DataType::List(_) => items(values, values.as_list::<i32>().value_offsets(), values.as_list::<i32>().values()),
        DataType::Map(..) => items(values, values.as_map().value_offsets(), values.as_map().entries()),
        DataType::Struct(_) => {
            let fields = values.as_struct().columns().iter().map(|field| encoder(field)).collect::<Result<Vec<_>>>()?;
            or_null(values, move |row, out| fields.iter().for_each(|encode| encode(row, out)))
        }
        other => {
            let width = other.primitive_width().ok_or_else(|| Error::internal(format!("no digest for {other}")))?;
            let data = values.to_data();
            let bytes = data.buffers()[0].slice(data.offset() * width);
            or_null(values, move |row, out| out.extend_from_slice(&bytes[row * width..][..width]))
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{collections::HashSet, sync::Arc};

    use arrow::array::{ArrayRef, Int32Array, Int64Array, StringArray};

    use super::*;

    #[test]
    fn values_that_run_together_differ() {
        let a: ArrayRef = Arc::new(StringArray::from(vec![Some("ab"), Some("a"), Some(""), None, Some("ab")]));
        let b: ArrayRef = Arc::new(StringArray::from(vec![Some(""), Some("b"), Some("ab"), Some("ab"), None]));
        let rows = RecordBatch::try_from_iter([("a", a), ("b", b)]).unwrap();
        let digests = Digester::new("s", rows.schema().fields().clone()).digests(&rows).unwrap();
        assert_eq!(digests.iter().collect::<HashSet<_>>().len(), 5);
    }

    #[test]
    fn a_value_has_one_digest_in_any_width_and_place() {
        let batch = |values: ArrayRef| RecordBatch::try_from_iter([("id", values)]).unwrap();
        let (wide, narrow) =
            (batch(Arc::new(Int64Array::from(vec![1, 7]))), batch(Arc::new(Int32Array::from(vec![7]))));
        let digester = |secret| Digester::new(secret, wide.schema().fields().clone());
        assert_eq!(digester("s").digests(&wide.slice(1, 1)).unwrap(), digester("s").digests(&narrow).unwrap());
        assert_ne!(digester("s").digests(&narrow).unwrap(), digester("t").digests(&narrow).unwrap());
    }
}
