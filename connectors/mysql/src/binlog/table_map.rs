//! The event that says which columns the next rows of a table have.

use std::{collections::HashMap, sync::Arc};

use arrow::datatypes::DataType;
use freshet_api::{Error, Result, source::TableName, types};
use freshet_database::Layout;

use super::{bytes::Bytes, rows::Codec};
use crate::{charset::Charset, table::stored_type};

/// The kinds of optional metadata.
const SIGNEDNESS: u64 = 1;
const DEFAULT_CHARSET: u64 = 2;
const COLUMN_CHARSET: u64 = 3;
const COLUMN_NAME: u64 = 4;
const SET_LABELS: u64 = 5;
const ENUM_LABELS: u64 = 6;
const KEY: u64 = 8;
const PREFIX_KEY: u64 = 9;
const LABEL_DEFAULT_CHARSET: u64 = 10;
const LABEL_COLUMN_CHARSET: u64 = 11;

/// What reading a table map needs to know of the server.
pub struct Collations {
    /// The character set of each collation.
    pub charsets: HashMap<u64, String>,
    pub is_mariadb: bool,
}

pub struct TableMap {
    /// Its marks are the columns of the key.
    pub layout: Arc<Layout>,
    /// Each with its place in the layout, unless the server keeps the column to itself.
    pub codecs: Vec<(Codec, Option<usize>)>,
}

/// The table's name, and what follows it. `event` starts after the table's id.
pub fn split(event: &[u8]) -> Option<(TableName, &[u8])> {
    let mut bytes = Bytes(event.get(2..)?);
    let mut name = || Some(String::from_utf8_lossy(bytes.counted(1)?).into_owned()).filter(|_| bytes.take(1).is_some());
    Some((TableName { database: name()?, table: name()? }, bytes.0))
}

/// The collation of each column of some kind, in turn.
struct Charsets {
    each: std::vec::IntoIter<u64>,
    default: Option<u64>,
    exceptions: HashMap<u64, u64>,
    next: u64,
}

impl Charsets {
    fn new(default: Option<&&[u8]>, each: Option<&&[u8]>) -> Option<Self> {
        let numbers = |field: Option<&&[u8]>| Bytes(field.copied().unwrap_or_default()).all(Bytes::packed);
        let (default, each) = (numbers(default)?, numbers(each)?.into_iter());
        let exceptions = default.get(1..).unwrap_or_default().chunks_exact(2).map(|pair| (pair[0], pair[1])).collect();
        Some(Self { each, default: default.first().copied(), exceptions, next: 0 })
    }

    fn next(&mut self) -> Option<u64> {
        self.next += 1;
        self.exceptions.get(&(self.next - 1)).copied().or(self.default).or_else(|| self.each.next())
    }
}

/// Hands each column its share of the metadata.
struct Columns<'a> {
    sizes: Bytes<'a>,
    signs: std::vec::IntoIter<bool>,
    charsets: [Charsets; 2],
    /// Of sets, and of enums.
    labels: [Bytes<'a>; 2],
    server: &'a Collations,
    unsupported: Option<String>,
}

impl Columns<'_> {
    /// `Some(None)` for bytes.
    fn charset(&mut self, is_of_labels: bool) -> Option<Option<Charset>> {
        let name = self.server.charsets.get(&self.charsets[usize::from(is_of_labels)].next()?)?;
        let charset = Charset::named(name);
        self.unsupported = (charset.is_none() && name != "binary").then(|| format!("the character set {name}"));
        self.unsupported.is_none().then_some(charset)
    }

    fn integer(&mut self, name: &str, size: usize) -> Option<(Codec, DataType)> {
        let is_unsigned = self.signs.next()?;
        let data_type = stored_type(&format!("{name}{}", if is_unsigned { " unsigned" } else { "" }));
        Some((Codec::Integer { size, is_unsigned }, data_type))
    }

    fn string(&mut self, prefix: usize, padded_to: usize) -> Option<(Codec, DataType)> {
        Some(match self.charset(false)? {
            Some(charset) => (Codec::Text { prefix, charset }, DataType::Utf8),
            None => (Codec::Bytes { prefix, padded_to }, DataType::Binary),
        })
    }

    fn labelled(&mut self, is_enum: bool, size: usize) -> Option<(Codec, DataType)> {
        let (charset, all) = (self.charset(true)?.unwrap_or(Charset::Utf8), &mut self.labels[usize::from(is_enum)]);
        let labels = (0..all.packed()?)
            .map(|_| Some(charset.decode(all.packed_bytes()?)?.into_owned()))
            .collect::<Option<_>>()?;
        Some((if is_enum { Codec::Enum { size, labels } } else { Codec::Set { size, labels } }, DataType::Utf8))
    }

    fn next(&mut self, kind: u8) -> Option<(Codec, DataType)> {
        let count = match kind {
            4 | 5 | 17..=19 | 242 | 245 | 252 | 255 => 1,
            15 | 16 | 246 | 254 => 2,
            _ => 0,
        };
        let sizes = self.sizes.little(count)? as usize;
        let (first, second) = (sizes & 0xff, sizes >> 8);
        Some(match kind {
            1 => self.integer("tinyint", 1)?,
            2 => self.integer("smallint", 2)?,
            9 => self.integer("mediumint", 3)?,
            3 => self.integer("int", 4)?,
            8 => self.integer("bigint", 8)?,
            13 => self.signs.next().map(|_| (Codec::Year, DataType::Int32))?,
            4 => self.signs.next().map(|_| (Codec::Float, DataType::Float32))?,
            5 => self.signs.next().map(|_| (Codec::Double, DataType::Float64))?,
            246 => {
                self.signs.next()?;
                (Codec::Decimal { precision: first, scale: second }, stored_type(&format!("decimal({first},{second})")))
            }
            10 | 14 => (Codec::Date, DataType::Date32),
            17 => (Codec::Timestamp(first), types::timestamp_ltz()),
            18 => (Codec::DateTime(first), types::TIMESTAMP),
            19 => (Codec::Time(first), DataType::Utf8),
            16 => (Codec::Bits(second * 8 + first), stored_type(&format!("bit({})", second * 8 + first))),
            245 => (Codec::Json { prefix: first }, DataType::Utf8),
            15 => self.string(if sizes > 255 { 2 } else { 1 }, 0)?,
            252 | 242 => self.string(first, 0)?,
            255 if self.server.is_mariadb => self.string(first, 0)?,
            255 => (Codec::Bytes { prefix: first, padded_to: 0 }, DataType::Binary),
            254 if matches!(first, 247 | 248) => self.labelled(first == 247, second)?,
            // Two bits of a long string's length are hidden in its type.
            254 => {
                let length = second | ((first & 0x30) ^ 0x30) << 4;
                self.string(if length > 255 { 2 } else { 1 }, length)?
            }
            _ => {
                self.unsupported = Some(format!("the type number {kind}"));
                return None;
            }
        })
    }
}

impl TableMap {
    /// From what [`split`] leaves.
    pub fn parse(event: &[u8], server: &Collations) -> Result<Self> {
        let damaged = || Error::new("its table map in the log cannot be read");
        let mut bytes = Bytes(event);
        let (kinds, sizes) = bytes.packed_bytes().zip(bytes.packed_bytes()).ok_or_else(damaged)?;
        bytes.take(kinds.len().div_ceil(8)).ok_or_else(damaged)?;
        let fields = bytes.all(|bytes| bytes.little(1).zip(bytes.packed_bytes())).ok_or_else(damaged)?;
        let fields: HashMap<_, _> = fields.into_iter().collect();
        let field = |kind| Bytes(fields.get(&kind).copied().unwrap_or_default());
        let names = field(COLUMN_NAME).all(Bytes::packed_bytes).filter(|names| names.len() == kinds.len());
        let names = names
            .ok_or_else(|| Error::new("the log does not name its columns").hint("set binlog_row_metadata to FULL"))?;
        let charsets = |default, each| Charsets::new(fields.get(&default), fields.get(&each)).ok_or_else(damaged);
        let signs = field(SIGNEDNESS).0.iter().flat_map(|byte| (0..8).map(move |bit| byte << bit & 0x80 != 0));
        let mut columns = Columns {
            sizes: Bytes(sizes),
            signs: signs.collect::<Vec<_>>().into_iter(),
            charsets: [
                charsets(DEFAULT_CHARSET, COLUMN_CHARSET)?,
                charsets(LABEL_DEFAULT_CHARSET, LABEL_COLUMN_CHARSET)?,
            ],
            labels: [field(SET_LABELS), field(ENUM_LABELS)],
            server,
            unsupported: None,
        };
        let numbers = |kind| field(kind).all(Bytes::packed).unwrap_or_default();
        let key = numbers(KEY).into_iter().chain(numbers(PREFIX_KEY).into_iter().step_by(2));
        let key = key.filter_map(|index| Some(String::from_utf8_lossy(names.get(index as usize)?).into())).collect();
        let (mut fields, mut codecs) = (Vec::new(), Vec::new());
        for (kind, name) in kinds.iter().zip(names.into_iter().map(String::from_utf8_lossy)) {
            let Some((codec, data_type)) = columns.next(*kind) else {
                let refusal = |what| {
                    Error::new(format!("the column `{name}` has {what}, which is not supported"))
                        .hint("change its type")
                };
                return Err(columns.unsupported.map_or_else(damaged, refusal));
            };
            let is_shown = !name.starts_with(if server.is_mariadb { "DB_ROW_HASH_" } else { "!hidden!" });
            codecs.push((codec, is_shown.then_some(fields.len())));
            fields.extend(is_shown.then(|| types::nullable(name, data_type)));
        }
        Ok(Self { layout: Arc::new(Layout { columns: fields.into(), marks: key, has_sparse_images: false }), codecs })
    }
}
