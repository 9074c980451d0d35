//! Decodes the images of opened records: by their writer's types where they have some, and otherwise as plain JSON.

use std::{collections::BTreeMap, sync::Arc};

use arrow::{
    array::RecordBatch,
    compute::interleave_record_batch,
    datatypes::{DataType, FieldRef, Fields},
};
use freshet_api::{
    Error, Result,
    change::{ChangeKind, Changes},
    shape::{Rules, Shape},
    source::{Decoded, Fault},
    types::{self, convert},
};

use super::opened::{Image, Opened};
use crate::{
    Format, FormatKind,
    driver::{self, Texts},
    json::{Json, outline},
    typing::{Spelling, Typing},
};

struct Images<'a> {
    images: &'a [Image<'a>],
    /// The one that most of them lie in.
    buffer: &'a [u8],
}

impl Texts for Images<'_> {
    #[inline]
    fn get(&self, image: u32) -> Result<(&str, &[u8]), String> {
        let text = &*self.images[image as usize].text;
        let start = text.as_ptr().addr().wrapping_sub(self.buffer.as_ptr().addr());
        Ok((text, self.buffer.get(start..).filter(|padded| padded.len() >= text.len()).unwrap_or(text.as_bytes())))
    }
}

pub fn decode(format: &Format, shape: &Arc<Shape>, mut opened: Opened, buffer: &[u8]) -> Result<Decoded> {
    let declared = match format.kind {
        FormatKind::Debezium => Spelling::declared(shape, format.decimals),
        FormatKind::Maxwell | FormatKind::Canal => Spelling::with_zero_dates(&shape.columns),
        _ => Spelling::Plain,
    };
    let mut rejected = BTreeMap::<u32, Fault>::new();
    for image in &mut opened.images {
        let spelling = opened.typings[image.heading as usize].as_ref().map_or(&declared, |typing| &typing.spelling);
        if !matches!(spelling, Spelling::Plain) {
            match spelling.respelled(&image.text) {
                Ok(text) => image.text = text.into(),
                Err(why) => drop(rejected.entry(image.record).or_insert(why.into())),
            }
        }
    }
    let texts = Images { images: &opened.images, buffer };
    // A record with one bad image must leave no trace, in the rows or in the shape.
    let (decoded, sound) = loop {
        let is_sound = |number: &u32| !rejected.contains_key(&opened.images[*number as usize].record);
        let sound: Vec<_> = (0..opened.images.len() as u32).filter(is_sound).collect();
        let decoded = by_typing(&opened, shape, &texts, &sound)?;
        if decoded.rejected.is_empty() {
            break (decoded, sound);
        }
        for (number, fault) in decoded.rejected {
            rejected.entry(opened.images[number as usize].record).or_insert(fault);
        }
    };
    let images = || sound.iter().map(|number| &opened.images[*number as usize]);
    let row_of = |(image, column): (u32, String)| Some((sound.binary_search(&image).ok()? as u32, column));
    let mut unchanged: Vec<_> = std::mem::take(&mut opened.unchanged).into_iter().filter_map(row_of).collect();
    if format.kind == FormatKind::Ogg {
        unchanged = left_out(images(), &decoded.shape.columns);
    }
    let changes = Changes {
        kinds: images().map(|image| image.kind).collect(),
        heading_of: images().map(|image| image.heading).collect(),
        headings: opened.headings,
        unchanged,
        notices: opened.notices,
    };
    let records = images().map(|image| image.record).collect();
    Ok(Decoded { records, rejected: rejected.into_iter().collect(), changes: Some(changes), ..decoded })
}

/// The columns that updates and deletes do not mention.
fn left_out<'a>(images: impl Iterator<Item = &'a Image<'a>>, columns: &Fields) -> Vec<(u32, String)> {
    let mut cells = Vec::new();
    for (row, image) in (0..).zip(images).filter(|(_, image)| image.kind != ChangeKind::Insert) {
        let members = outline::members(&image.text).unwrap_or_default();
        let is_absent = |(index, column): &(usize, &FieldRef)| {
            !members.get(*index).into_iter().chain(&members).any(|(name, _)| types::same_name(name, column.name()))
        };
        cells.extend(columns.iter().enumerate().filter(is_absent).map(|(_, column)| (row, column.name().clone())));
    }
    cells
}

/// Decodes the images of each typing together. Unless some are rejected, the rows are in the order of `images`.
fn by_typing(opened: &Opened, shape: &Arc<Shape>, texts: &Images, images: &[u32]) -> Result<Decoded> {
    if opened.typings.iter().all(Option::is_none) || images.is_empty() {
        return driver::decode(&Json, shape, texts, images);
    }
    let (mut groups, mut group_of) = (Vec::<(Option<&Typing>, Vec<u32>)>::new(), vec![None; opened.typings.len()]);
    let mut places = Vec::with_capacity(images.len());
    for image in images {
        let heading = opened.images[*image as usize].heading as usize;
        let group = *group_of[heading].get_or_insert_with(|| {
            let typing = opened.typings[heading].as_deref();
            let is_alike = |(other, _): &(Option<&Typing>, _)| {
                other.map(|other| &other.fields) == typing.map(|typing| &typing.fields)
            };
            groups.iter().position(is_alike).unwrap_or_else(|| {
                groups.push((typing, Vec::new()));
                groups.len() - 1
            })
        });
        places.push((group, groups[group].1.len()));
        groups[group].1.push(*image);
    }
    let (mut shape, mut batches, mut rejected) = (Arc::clone(shape), Vec::new(), Vec::new());
    for (typing, images) in groups {
        let decoded = match typing {
            Some(typing) => typed(typing, &shape, texts, &images)?,
            None => driver::decode(&Json, &shape, texts, &images)?,
        };
        shape = decoded.shape;
        batches.push(decoded.rows);
        rejected.extend(decoded.rejected);
    }
    let rows = match &batches[..] {
        _ if !rejected.is_empty() || shape.columns.is_empty() => {
            types::batch(&Fields::empty(), Vec::new(), images.len())?
        }
        [only] => only.clone(),
        _ => {
            let widened = batches.iter().map(|rows| convert::batch(rows, &shape.columns, &shape.rules.zone));
            let widened: Vec<RecordBatch> = widened.collect::<Result<_, _>>().map_err(Error::internal)?;
            interleave_record_batch(&widened.iter().collect::<Vec<_>>(), &places)?
        }
    };
    Ok(Decoded { shape, rows, records: images.to_vec(), rejected, changes: None })
}

fn typed(typing: &Typing, shape: &Arc<Shape>, texts: &Images, images: &[u32]) -> Result<Decoded> {
    let rules = &shape.rules;
    let target = |field: &FieldRef| match types::find(&shape.columns, field.name()) {
        Some((_, stored)) if rules.is_fixed(field.name()) => Some(Arc::clone(stored)),
        _ => rules.evolves.then(|| Arc::clone(field)),
    };
    let mut columns: Vec<_> = typing.fields.iter().filter_map(target).collect();
    let is_typed = |column: &&FieldRef| types::find(&typing.fields, column.name()).is_some();
    let typed_count = columns.len();
    // A record can have fields that its schema lacks.
    columns.extend(shape.columns.iter().filter(|column| !is_typed(column)).cloned());
    let declared = columns.iter().filter(|column| is_typed(column) || rules.is_fixed(column.name()));
    let own_rules = Arc::new(Rules { declared: declared.map(|column| column.name()).collect(), ..Rules::clone(rules) });
    let decode = |columns: &[FieldRef], rules: &Arc<Rules>, images: &[u32]| {
        let own = Shape { columns: columns.into(), rules: Arc::clone(rules), ..Shape::clone(shape) };
        driver::decode(&Json, &Arc::new(own), texts, images)
    };
    let mut decoded = decode(&columns, &own_rules, images)?;
    if !decoded.rejected.is_empty() && rules.evolves {
        // A value that no column of its own type can hold, such as an infinite timestamp, is kept as text.
        let bad: Vec<_> = decoded.rejected.iter().map(|(image, _)| *image).collect();
        let closed = Arc::new(Rules { evolves: false, ..Rules::clone(rules) });
        for column in columns[..typed_count].iter_mut().filter(|column| !rules.is_fixed(column.name())) {
            if shape.meet(&[column.name().clone()], column.data_type(), &DataType::Utf8) == Ok(DataType::Utf8)
                && !decode(std::slice::from_ref(column), &closed, &bad)?.rejected.is_empty()
            {
                *column = types::nullable(column.name(), DataType::Utf8);
            }
        }
        decoded = decode(&columns, &own_rules, images)?;
    }
    if !decoded.rejected.is_empty() {
        return Ok(Decoded { shape: Arc::clone(shape), ..decoded });
    }
    shape.admit(&decoded.rows, &decoded.records)
}
