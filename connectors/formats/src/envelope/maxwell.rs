//! Maxwell's message: one row in `data`, and in `old` the former values of the columns that changed.

use freshet_api::change::{ChangeKind, Heading, TableChange};

use super::opened::{Label, Message, Opened, table_name, unknown_operation};
use crate::{
    json::outline::{self, NULL},
    typing::ddl,
};

pub fn open<'a>(message: &Message<'a>, opened: &mut Opened<'a>) -> Result<(), String> {
    let [data, old, operation, database, table, key, sql] =
        outline::pick(message.text, ["data", "old", "type", "database", "table", "primary_key_columns", "sql"])?;
    let name = || table_name(database, table);
    let mut notify = |changes| {
        opened.notify(message, name(), changes);
        Ok(())
    };
    let kind = match &*outline::string(operation).unwrap_or_default() {
        "insert" | "bootstrap-insert" => ChangeKind::Insert,
        "update" => ChangeKind::UpdateAfter,
        "delete" => ChangeKind::Delete,
        "table-alter" => return notify(ddl::changes(&outline::string(sql).unwrap_or_default(), false)),
        "table-drop" => return notify(vec![TableChange::DropTable]),
        "bootstrap-start" | "bootstrap-complete" | "heartbeat" | "table-create" | "database-create"
        | "database-alter" => return Ok(()),
        "database-drop" => {
            tracing::warn!("the source has dropped the database {database}, whose rows stay");
            return Ok(());
        }
        _ => return Err(unknown_operation("type", operation, "Maxwell")),
    };
    let mut label = Label::of(message);
    (label.table, label.key) = ([database, NULL, table], key);
    let make = || {
        let key = if key == NULL { message.key_columns(data)? } else { outline::strings(key)? };
        Ok((Heading { table: name(), key, ..Heading::default() }, None))
    };
    match (opened.heading(label, make)?, kind) {
        (None, _) => Ok(()),
        (Some(heading), ChangeKind::UpdateAfter) => opened.push_partial_update(message, heading, old, data),
        (Some(heading), _) => opened.push(message, heading, kind, data),
    }
}
