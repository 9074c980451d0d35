//! The decoder without a server, for the fuzzer.

use std::sync::Arc;

use freshet_api::{Result, types};
use freshet_database::{Layout, Rows, RowsBuilder};

use super::{Description, Fields, Relation};
use crate::types::Kind;

/// With no catalog to ask, a type whose id has this bit is an array of the one without it.
const ARRAY: u32 = 1 << 16;

/// The rows of `changes`, up to the first that cannot be decoded. Each is its letter and what follows the relation's id.
pub fn decode<'a>(relation: &[u8], changes: impl Iterator<Item = &'a [u8]>) -> Option<Result<Rows>> {
    let Description { name, columns, .. } = Fields(relation).description()?;
    let kind = |(_, oid, modifier): &(String, u32, i32)| match Kind::built_in(oid & !ARRAY, *modifier) {
        Some(element) if oid & ARRAY != 0 => Kind::Array(Box::new(element)),
        known => known.unwrap_or(Kind::Text),
    };
    let kinds: Vec<_> = columns.iter().map(kind).collect();
    let columns =
        columns.iter().zip(&kinds).map(|((name, ..), kind)| types::nullable(name, kind.data_type())).collect();
    let layout = Arc::new(Layout { columns, marks: Vec::new(), has_sparse_images: false });
    let mut rows = RowsBuilder::new(&layout);
    let relation = Relation { name, layout, kinds, message: bytes::Bytes::new() };
    for mut fields in changes.map(Fields) {
        if fields.letter().and_then(|action| relation.push_change(action, fields, 0, &mut rows)).is_none() {
            break;
        }
    }
    Some(rows.finish())
}
