//! Debezium's envelope: `{"before": .., "after": .., "source": .., "op": ..}`, perhaps as the `payload` of a `schema`.

use std::borrow::Cow;

use freshet_api::{
    change::{Absence, ChangeKind, Heading, TableChange},
    source::TableName,
};

use super::{
    opened::{Image, Label, Message, Opened, table_name, unknown_operation},
    toast,
};
use crate::{
    json::outline::{self, NULL},
    typing::{connect, ddl},
};

/// Tables in other schemas get the schema's name in front of their own, since two may be named alike.
const DEFAULT_SCHEMAS: [&str; 3] = ["public", "dbo", ""];

fn table([database, schema, table]: [&str; 3]) -> Option<TableName> {
    let mut name = table_name(database, table)?;
    if let Some(schema) = outline::string(schema).filter(|schema| !DEFAULT_SCHEMAS.contains(&&**schema)) {
        name.table = format!("{schema}.{}", name.table);
    }
    Some(name)
}

pub fn open<'a>(message: &Message<'a>, opened: &mut Opened<'a>) -> Result<(), String> {
    const MEMBERS: [&str; 7] = ["before", "after", "source", "op", "ddl", "schema", "payload"];
    let mut members = outline::pick(message.text, MEMBERS)?;
    let [.., schema, payload] = members;
    if payload != NULL {
        members = outline::pick(payload, MEMBERS)?;
    }
    let [before, after, source, operation, statement, ..] = members;
    let [database, namespace, name, connector] =
        if source == NULL { [NULL; 4] } else { outline::pick(source, ["db", "schema", "table", "connector"])? };
    let names = [database, namespace, name];
    let kind = match operation {
        r#""c""# | r#""r""# => ChangeKind::Insert,
        r#""u""# => ChangeKind::UpdateAfter,
        r#""d""# => ChangeKind::Delete,
        r#""t""# => {
            opened.notify(message, table(names), vec![TableChange::Truncate]);
            return Ok(());
        }
        // A message that an application wrote into Postgres's log.
        r#""m""# => return Ok(()),
        NULL if let Some(sql) = outline::string(statement) => {
            if let Some(table) = table(names) {
                opened.notify(message, Some(table), ddl::changes(&sql, schema != NULL || message.schema.is_some()));
            }
            return Ok(());
        }
        NULL if is_tombstone(message.text) => return Ok(()),
        _ => return Err(unknown_operation("op", operation, "Debezium")),
    };
    let mut label = Label::of(message);
    (label.table, label.types, label.connector) = (names, schema, connector);
    let make = || {
        let typing = match (message.schema, schema) {
            (Some(schema), _) => Some(schema.image()?),
            (None, NULL) => None,
            (None, schema) => connect::of_envelope(schema)?,
        };
        let heading = Heading {
            table: table(names),
            key: message.key_columns(if kind == ChangeKind::Delete { before } else { after })?,
            absence: Absence::DroppedOrRenamed,
            has_sparse_images: connector == r#""postgresql""#,
            ..Heading::default()
        };
        Ok((heading, typing))
    };
    let Some(heading) = opened.heading(label, make)? else { return Ok(()) };
    let last_source = std::mem::replace(&mut opened.last_source, source);
    let is_own_delete = |last: &Image| last.kind == ChangeKind::Delete && last.heading == heading;
    let follows_delete = opened.images.last().is_some_and(is_own_delete) && last_source == source;
    match kind {
        ChangeKind::UpdateAfter => opened.push_update(message, heading, before, after),
        ChangeKind::Delete if before == NULL && !opened.headings[heading as usize].key.is_empty() => {
            let key = message.key_text()?.unwrap_or(Cow::Borrowed(NULL));
            let columns = outline::members(&key)?.into_iter().filter(|(name, _)| !name.starts_with("__dbz__"));
            opened.push(message, heading, kind, outline::object(columns))
        }
        ChangeKind::Delete => opened.push(message, heading, kind, before),
        // A changed key comes as a delete and a create from one place in the log, and only the former has large values.
        _ if follows_delete && toast::has_marker(after) => {
            opened.push(message, heading, ChangeKind::UpdateAfter, after)
        }
        _ => opened.push(message, heading, kind, after),
    }
}

/// As older converters write one.
fn is_tombstone(text: &str) -> bool {
    outline::members(text).is_ok_and(|members| members.iter().any(|(name, value)| name == "payload" && *value == NULL))
}
