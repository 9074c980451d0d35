//! Postgres leaves a large value out of an update that did not change it, and Debezium puts a marker in its place.

use freshet_api::change::ChangeKind;
use memchr::memmem::Finder;

use super::opened::Opened;
use crate::json::outline::{self, NULL};

const MARKER: &str = "__debezium_unavailable_value";
const AS_BASE64: &str = "X19kZWJleml1bV91bmF2YWlsYWJsZV92YWx1ZQ==";
const AS_HEX: &str = "5f5f646562657a69756d5f756e617661696c61626c655f76616c7565";
const AS_UUID: &str = "b68a35a7-17ad-35b3-af2a-ae46edb4545a";
/// How it starts in an array of numbers.
const AS_NUMBERS: &str = "95,95,100,101,98";

const FORMS: [&str; 5] = [MARKER, AS_BASE64, AS_HEX, AS_UUID, AS_NUMBERS];

fn is_marker(value: &str) -> bool {
    let is_text = |value: &str| {
        outline::string(value).is_some_and(|text| [MARKER, AS_BASE64, AS_HEX].contains(&&*text) || is_marked_map(&text))
    };
    match outline::items(value).as_deref() {
        Ok([item]) => is_text(item) || outline::string(item).is_some_and(|text| text == AS_UUID),
        Ok(items) => items.iter().map(|item| item.parse().ok()).eq(MARKER.bytes().map(Some)),
        Err(_) => is_text(value) || is_marked_map(value),
    }
}

pub fn has_marker(image: &str) -> bool {
    let is_candidate = image.len() > MARKER.len() && FORMS.iter().any(|form| image.contains(form));
    is_candidate && outline::members(image).is_ok_and(|members| members.iter().any(|(_, value)| is_marker(value)))
}

/// An `hstore`.
fn is_marked_map(object: &str) -> bool {
    object.starts_with('{') && matches!(outline::members(object).as_deref(), Ok([(name, _)]) if name == MARKER)
}

/// Replaces each marker by the value in the update's old image, or else by NULL, which is noted as unchanged.
/// `buffer` holds all the images, if they have one.
pub fn take_out(opened: &mut Opened, buffer: Option<&[u8]>) {
    let is_postgres = opened.headings.iter().any(|heading| heading.has_sparse_images);

    let mut finders: Vec<_> = FORMS[..if is_postgres { FORMS.len() } else { 2 }].iter().map(Finder::new).collect();
    finders.retain(|finder| buffer.is_none_or(|buffer| finder.find(buffer).is_some()));
    for index in (0..opened.images.len()).take_while(|_| !finders.is_empty()) {
        let image = &opened.images[index];
        let is_suspect = finders.iter().any(|finder| finder.find(image.text.as_bytes()).is_some());
        let Some(Ok(mut members)) = is_suspect.then(|| outline::members(&image.text)) else { continue };
        let before = (image.kind == ChangeKind::UpdateAfter).then(|| &*opened.images[index - 1].text);
        let is_sparse = opened.headings[image.heading as usize].has_sparse_images;
        for (name, value) in members.iter_mut().filter(|(_, value)| value.len() > MARKER.len() && is_marker(value)) {
            let old = before.and_then(|before| outline::pick(before, [&**name]).ok()).map_or(NULL, |[old]| old);
            // An image of just the key has empty values for the columns that are NOT NULL.
            *value = if is_sparse && matches!(old, "\"\"" | "[]" | "{}" | "\"{}\"") { NULL } else { old };
            if *value == NULL {
                opened.unchanged.push((index as u32, name.to_string()));
            }
        }
        let text = outline::object(members);
        opened.images[index].text = text.into();
    }
}
