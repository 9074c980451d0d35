//! The slow path: what one record needs of the shape, or what is wrong with it.

use std::{borrow::Cow, collections::HashSet};

use arrow::datatypes::{DataType, FieldRef, Fields};
use freshet_api::{
    error::excerpt,
    shape::{MAX_DEPTH, Shape},
    source::Fault,
    types::{self, ColumnPath, MAX_TYPE_DEPTH, convert::misfit, widen::retyped},
};

use super::scan::{Scanner, Stop};
use crate::leaf::{Kind, Leaf, Scalar};

pub fn record(shape: &mut Cow<Shape>, text: &str) -> Result<(), Fault> {
    if !check_syntax(text, shape.rules.limits.depth)? {
        return Ok(());
    }
    let stored = shape.columns.clone();
    let mut study = Study { scanner: Scanner::new(text), shape, path: Vec::new(), new_fields: 0 };
    if let Some(columns) = study.rows(&stored)? {
        let from_this_record = study.new_fields;
        shape.check_width(&columns, from_this_record)?;
        shape.to_mut().columns = columns;
    }
    Ok(())
}

/// Returns `false` for a blank record.
pub(super) fn check_syntax(text: &str, depth: usize) -> Result<bool, String> {
    let mut scanner = Scanner::new(text);
    if scanner.peek().is_err() {
        return Ok(false);
    }
    let Err(stop) = scanner.skip_value(depth).and_then(|_| scanner.expect_end()) else { return Ok(true) };
    let place = scanner.at + 1;
    Err(match stop {
        Stop::Ended => "invalid JSON: it ends in the middle of a value".into(),
        Stop::TooDeep => format!("the record nests deeper than {depth} levels, which is '{}'", MAX_DEPTH.key),
        Stop::BadEscape => format!("invalid JSON: a wrong escape at byte {place}"),
        Stop::Unexpected | Stop::Misfit => {
            let found = text.get(scanner.at..).and_then(|rest| rest.chars().next()).unwrap_or_default();
            format!("invalid JSON: unexpected {found:?} at byte {place}")
        }
    })
}

/// The syntax has been checked by now, so the scanner cannot stop.
impl From<Stop> for String {
    fn from(stop: Stop) -> Self {
        format!("invalid JSON ({stop:?})")
    }
}

const ANY_DEPTH: usize = usize::MAX;

/// Each method takes one value, and returns the type it needs if that is not the stored one.
struct Study<'a, 's> {
    scanner: Scanner<'a>,
    shape: &'a mut Cow<'s, Shape>,
    path: ColumnPath,
    new_fields: usize,
}

impl Study<'_, '_> {
    fn rows(&mut self, stored: &Fields) -> Result<Option<Fields>, String> {
        let many = self.scanner.peek()? == b'[';
        let mut more = !many || self.scanner.open(b']', ANY_DEPTH)?;
        let mut wider = None;
        while more {
            if self.scanner.peek()? != b'{' {
                return Err("the record is not a JSON object; use 'format' = 'raw' for other text".into());
            }
            wider = self.object(wider.as_ref().unwrap_or(stored), 0)?.or(wider);
            more = many && self.scanner.more(b']')?;
        }
        Ok(wider)
    }

    fn is_fixed(&self) -> bool {
        self.path.first().map_or(!self.shape.rules.evolves, |column| self.shape.rules.is_fixed(column))
    }

    fn value(&mut self, stored: Option<&DataType>, depth: usize) -> Result<Option<DataType>, String> {
        match (self.scanner.peek()?, stored) {
            (b'n', _) | (b'{' | b'[', Some(DataType::Utf8)) => Ok(self.scanner.skip_value(ANY_DEPTH).map(|_| None)?),
            (b'{' | b'[', None) if depth >= MAX_TYPE_DEPTH => {
                Ok(self.scanner.skip_value(ANY_DEPTH)?.then_some(DataType::Utf8))
            }
            (b'{', None) => Ok(self.object(&Fields::empty(), depth + 1)?.map(DataType::Struct)),
            (b'{', Some(DataType::Struct(fields))) => Ok(self.object(fields, depth + 1)?.map(DataType::Struct)),
            (b'{', Some(DataType::Map(entry, _))) => self.map(entry, depth + 1),
            (b'[', None) => Ok(self.array(None, depth + 1)?.map(types::array_of)),
            (b'[', Some(DataType::List(element))) => {
                Ok(self.array(Some(element.data_type()), depth + 1)?.map(types::array_of))
            }
            (first @ (b'{' | b'['), Some(stored)) => self.mismatched_container(first, stored),
            (_, stored) => {
                let (shape, path) = (&mut *self.shape, &self.path);
                self.scanner.scalar(|scalar| {
                    if scalar.is_wide_integer() && !shape.wide_integers.contains(path) {
                        shape.to_mut().wide_integers.insert(path.clone());
                    }
                    scalar.needs(shape, path, stored)
                })?
            }
        }
    }

    fn mismatched_container(&mut self, first: u8, stored: &DataType) -> Result<Option<DataType>, String> {
        let start = self.scanner.at;
        let substance = self.scanner.skip_value(ANY_DEPTH)?;
        if self.is_fixed() {
            return Err(format!("`{}`: {}", self.path.join("."), misfit(self.scanner.since(start), stored)));
        }
        let outline = if first == b'{' { DataType::Struct(Fields::empty()) } else { types::array_of(DataType::Null) };
        substance.then(|| self.shape.meet(&self.path, stored, &outline)).transpose()
    }

    fn object(&mut self, stored: &Fields, depth: usize) -> Result<Option<Fields>, String> {
        let mut fields = Cow::Borrowed(&stored[..]);
        let mut names = HashSet::new();
        let closed = self.is_fixed();
        let mut more = self.scanner.open(b'}', ANY_DEPTH)?;
        while more {
            let name = self.scanner.key()?;
            // Past the limit the record is bad whatever follows, and searching on would take quadratic time.
            let hopeless = self.new_fields > self.shape.rules.limits.columns;
            let index = if hopeless { None } else { fields.iter().position(|old| types::same_name(old.name(), &name)) };
            if index.is_none() && (closed || hopeless) {
                self.scanner.skip_value(ANY_DEPTH)?;
            } else {
                self.path.push(index.map_or(&*name, |index| fields[index].name()).to_owned());
                if !names.insert(name.to_lowercase()) {
                    return Err(format!("the field `{}` occurs twice (names ignore case)", self.path.join(".")));
                }
                match (self.value(index.map(|index| fields[index].data_type()), depth)?, index) {
                    (None, _) => {}
                    (Some(wider), Some(index)) => fields.to_mut()[index] = retyped(&fields[index], wider),
                    (Some(data_type), None) => {
                        if depth == 0 {
                            self.shape.rules.check_free(&name)?;
                        }
                        self.new_fields += 1;
                        fields.to_mut().push(types::nullable(name, data_type));
                    }
                }
                self.path.pop();
            }
            more = self.scanner.more(b'}')?;
        }
        Ok(matches!(fields, Cow::Owned(_)).then(|| fields.into_owned().into()))
    }

    fn array(&mut self, stored: Option<&DataType>, depth: usize) -> Result<Option<DataType>, String> {
        let mut wider = None;
        let mut more = self.scanner.open(b']', ANY_DEPTH)?;
        while more {
            wider = self.value(wider.as_ref().or(stored), depth)?.or(wider);
            more = self.scanner.more(b']')?;
        }
        Ok(wider)
    }

    fn map(&mut self, entry: &FieldRef, depth: usize) -> Result<Option<DataType>, String> {
        let (key, value) = types::map_parts(entry).ok_or("a malformed map")?;
        let mut keys = Leaf::new(key.data_type(), true, &self.shape.rules.zone).ok_or("a map with nested keys")?;
        let (mut names, mut wider) = (HashSet::new(), None);
        let mut more = self.scanner.open(b'}', ANY_DEPTH)?;
        while more {
            let name = self.scanner.key()?;
            if keys.push(Scalar { kind: Kind::Text, text: &name }).is_none() {
                return Err(format!("a key of `{}`: {}", self.path.join("."), misfit(&name, key.data_type())));
            }
            if let Some(name) = names.replace(name) {
                return Err(format!("the key `{}` occurs twice in `{}`", excerpt(&name), self.path.join(".")));
            }
            wider = self.value(wider.as_ref().or(Some(value.data_type())), depth)?.or(wider);
            more = self.scanner.more(b'}')?;
        }
        Ok(wider.map(|value| types::map_of(key.data_type().clone(), value)))
    }
}
