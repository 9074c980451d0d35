//! The values of the page that is being filled.

use arrow::{
    array::{Array, ArrayRef, AsArray},
    buffer::Buffer,
    datatypes::{DataType, Decimal128Type},
};
use parquet::basic::{Encoding, Type};

use super::{
    bounds::{self, Bounds},
    dictionary::{self, Dictionary},
    runs,
};

/// How values are stored.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Boolean,
    FourBytes,
    EightBytes,
    Binary,
    Text,
}

impl Kind {
    /// `None` for a type that is left to the library.
    pub fn of(values: &DataType, stored: Type) -> Option<Self> {
        Some(match (stored, values) {
            (Type::BOOLEAN, DataType::Boolean) => Self::Boolean,
            (Type::INT32, DataType::Int32 | DataType::Date32 | DataType::Decimal128(..))
            | (Type::FLOAT, DataType::Float32) => Self::FourBytes,
            (Type::INT64, DataType::Int64 | DataType::Timestamp(..) | DataType::Decimal128(..))
            | (Type::DOUBLE, DataType::Float64) => Self::EightBytes,
            (Type::BYTE_ARRAY, DataType::Binary) => Self::Binary,
            (Type::BYTE_ARRAY, DataType::Utf8) => Self::Text,
            _ => return None,
        })
    }
}

pub struct Values {
    kind: Kind,
    /// A boolean takes a byte here.
    plain: Vec<u8>,
    keys: Vec<u32>,
    /// While there is one, values go to `keys`.
    pub dictionary: Option<Dictionary>,
    /// Whether the dictionary can still be dropped, since no page refers to it.
    is_on_trial: bool,
}

impl Values {
    pub fn new(kind: Kind, with_dictionary: bool) -> Self {
        let dictionary = with_dictionary.then(Dictionary::default);
        Self { kind, plain: Vec::new(), keys: Vec::new(), dictionary, is_on_trial: with_dictionary }
    }

    /// `values` has no nulls, and the type that gave its [`Kind`].
    pub fn push(&mut self, values: &ArrayRef) {
        let missing = dictionary::SAMPLE.saturating_sub(self.keys.len());
        if self.is_on_trial && values.len() >= missing {
            self.push_all(&values.slice(0, missing));
            self.end_trial();
            self.push_all(&values.slice(missing, values.len() - missing));
        } else {
            self.push_all(values);
        }
    }

    /// Makes the values plain if their dictionary does not pay. It must come before the first page ends.
    pub fn end_trial(&mut self) {
        let (is_due, count) = (std::mem::take(&mut self.is_on_trial), self.keys.len());
        let Some(dictionary) = self.dictionary.take_if(|own| is_due && dictionary::is_futile(own.count(), count))
        else {
            return;
        };
        for key in std::mem::take(&mut self.keys) {
            let value = dictionary.value(key);
            if matches!(self.kind, Kind::Binary | Kind::Text) {
                self.plain.extend((value.len() as u32).to_le_bytes());
            }
            self.plain.extend_from_slice(value);
        }
    }

    fn push_all(&mut self, values: &ArrayRef) {
        let decimals = values.as_primitive_opt::<Decimal128Type>().map(|decimals| decimals.values().iter());
        let numbers = || values.to_data().buffers()[0].clone();
        match (self.kind, decimals) {
            (Kind::Boolean, _) => self.plain.extend(values.as_boolean().values().iter().map(u8::from)),
            (Kind::FourBytes, Some(all)) => self.push_numbers::<4>(&all.map(|one| *one as i32).collect()),
            (Kind::EightBytes, Some(all)) => self.push_numbers::<8>(&all.map(|one| *one as i64).collect()),
            (Kind::FourBytes, None) => self.push_numbers::<4>(&numbers()),
            (Kind::EightBytes, None) => self.push_numbers::<8>(&numbers()),
            (Kind::Binary, _) => {
                self.push_sized(values.as_binary().value_offsets(), values.as_binary::<i32>().values())
            }
            (Kind::Text, _) => self.push_sized(values.as_string().value_offsets(), values.as_string::<i32>().values()),
        }
    }

    fn push_numbers<const WIDTH: usize>(&mut self, numbers: &Buffer) {
        let Some(dictionary) = &mut self.dictionary else { return self.plain.extend_from_slice(numbers) };
        self.keys.extend(numbers.as_chunks::<WIDTH>().0.iter().map(|number| dictionary.key(number, WIDTH, false)));
    }

    fn push_sized(&mut self, offsets: &[i32], bytes: &[u8]) {
        let values = offsets.windows(2).map(|ends| (&bytes[ends[0] as usize..], (ends[1] - ends[0]) as usize));
        if let Some(dictionary) = &mut self.dictionary {
            return self.keys.extend(values.map(|(rest, length)| dictionary.key(rest, length, true)));
        }
        // Copying too much at a fixed size, and cutting it off, is quicker than a call to copy just enough.
        const AT_ONCE: usize = 48;
        let mut plain = std::mem::take(&mut self.plain);
        plain.reserve((offsets[offsets.len() - 1] - offsets[0]) as usize + size_of_val(offsets) + AT_ONCE);
        for (rest, length) in values {
            plain.extend_from_slice(&(length as u32).to_le_bytes());
            let end = plain.len() + length;
            match rest.first_chunk::<AT_ONCE>() {
                Some(more) if length <= AT_ONCE => plain.extend_from_slice(more),
                _ => plain.extend_from_slice(&rest[..length]),
            }
            plain.truncate(end);
        }
        self.plain = plain;
    }

    pub fn size(&self) -> usize {
        self.plain.len() + self.keys.len() * size_of::<u16>()
    }

    pub fn memory(&self) -> usize {
        let dictionary = self.dictionary.as_ref().map_or(0, Dictionary::memory);
        self.plain.capacity() + self.keys.capacity() * size_of::<u32>() + dictionary
    }

    /// `None` without values. Numbers compare as signed integers, so floats must not be asked.
    pub fn bounds(&self) -> Option<Bounds> {
        if let Some(dictionary) = &self.dictionary {
            let mut is_seen = vec![false; dictionary.count()];
            let distinct = self.keys.iter().filter(|key| !std::mem::replace(&mut is_seen[**key as usize], true));
            return bounds::of(self.kind, distinct.map(|key| dictionary.value(*key)));
        }
        match self.kind {
            Kind::Boolean => Some([vec![*self.plain.iter().min()?], vec![*self.plain.iter().max()?]]),
            Kind::FourBytes => bounds::of(self.kind, self.plain.chunks_exact(4)),
            Kind::EightBytes => bounds::of(self.kind, self.plain.chunks_exact(8)),
            Kind::Binary | Kind::Text => {
                let mut rest = &self.plain[..];
                let next = || {
                    let (length, after) = rest.split_first_chunk()?;
                    rest = after;
                    rest.split_off(..u32::from_le_bytes(*length) as usize)
                };
                bounds::of(self.kind, std::iter::from_fn(next))
            }
        }
    }

    pub fn encoding(&self) -> Encoding {
        if self.dictionary.is_some() { Encoding::RLE_DICTIONARY } else { Encoding::PLAIN }
    }

    /// Adds the values to a page, or returns them if they are encoded already.
    pub fn encode(&self, page: &mut Vec<u8>) -> &[u8] {
        match (&self.dictionary, self.kind) {
            (Some(dictionary), _) => {
                let width = runs::width((dictionary.count() as u32).saturating_sub(1));
                page.push(width as u8);
                runs::encode(&self.keys, width, page);
            }
            (None, Kind::Boolean) => runs::pack(&self.plain, 1, page),
            (None, _) => return &self.plain,
        }
        &[]
    }

    pub fn clear(&mut self) {
        self.keys.clear();
        self.plain.clear();
    }
}
