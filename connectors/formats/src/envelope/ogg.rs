//! Oracle GoldenGate's message. An update may leave out the columns that it did not change.

use freshet_api::{
    change::{ChangeKind, Heading, TableChange},
    source::TableName,
};

use super::opened::{Label, Message, Opened, unknown_operation};
use crate::json::outline::{self, NULL};

pub fn open<'a>(message: &Message<'a>, opened: &mut Opened<'a>) -> Result<(), String> {
    const MEMBERS: [&str; 6] = ["before", "after", "op_type", "table", "primary_keys", "payload"];
    let [before, after, operation, table, key, _] = match outline::pick(message.text, MEMBERS)? {
        members @ [.., NULL] => members,
        [.., payload] => outline::pick(payload, MEMBERS)?,
    };
    let name = || {
        let name = outline::string(table)?;
        let (database, table) = name.rsplit_once('.').unwrap_or(("", &name));
        Some(TableName { database: database.into(), table: table.into() })
    };
    let (kind, image) = match operation {
        r#""I""# => (ChangeKind::Insert, after),
        r#""U""# | r#""K""# => (ChangeKind::UpdateAfter, after),
        r#""D""# => (ChangeKind::Delete, before),
        r#""T""# => {
            opened.notify(message, name(), vec![TableChange::Truncate]);
            return Ok(());
        }
        _ => return Err(unknown_operation("op_type", operation, "GoldenGate")),
    };
    let mut label = Label::of(message);
    (label.table, label.key) = ([NULL, NULL, table], key);
    let make = || {
        let key = if key == NULL { message.key_columns(image)? } else { outline::strings(key)? };
        Ok((Heading { table: name(), key, has_sparse_images: true, ..Heading::default() }, None))
    };
    match (opened.heading(label, make)?, kind) {
        (None, _) => Ok(()),
        (Some(heading), ChangeKind::UpdateAfter) if before != NULL && after != NULL => {
            opened.push_update(message, heading, before, outline::overlay(before, after)?)
        }
        (Some(heading), ChangeKind::UpdateAfter) => opened.push_update(message, heading, NULL, after),
        (Some(heading), _) => opened.push(message, heading, kind, image),
    }
}
