//! Canal's flat message: several rows in `data`, all values as strings, and their types in `mysqlType`.

use std::sync::Arc;

use freshet_api::change::{Absence, ChangeKind, Heading, SourceColumn, TableChange};

use super::opened::{Label, Message, Opened, table_name, unknown_operation};
use crate::{
    json::outline::{self, NULL},
    typing::{Typing, ddl, mysql},
};

fn typing(types: &str) -> Result<Arc<Typing>, String> {
    let column = |(name, written): (_, &str)| {
        let (data_type, spelling) = mysql::column_type(&outline::string(written).unwrap_or_default());
        (SourceColumn::optional(name, data_type), spelling)
    };
    Typing::new(outline::members(types)?.into_iter().map(column).collect())
}

pub fn open<'a>(message: &Message<'a>, opened: &mut Opened<'a>) -> Result<(), String> {
    let [data, old, operation, database, table, key, types, is_ddl, sql] = outline::pick(
        message.text,
        ["data", "old", "type", "database", "table", "pkNames", "mysqlType", "isDdl", "sql"],
    )?;
    let name = || table_name(database, table);
    let mut notify = |changes| {
        opened.notify(message, name(), changes);
        Ok(())
    };
    let kind = match &*outline::string(operation).unwrap_or_default() {
        "INSERT" | "INIT" => ChangeKind::Insert,
        "UPDATE" => ChangeKind::UpdateAfter,
        "DELETE" => ChangeKind::Delete,
        "TRUNCATE" => return notify(vec![TableChange::Truncate]),
        "ERASE" => return notify(vec![TableChange::DropTable]),
        // The text of a statement whose rows follow, and TiCDC's heartbeat.
        "QUERY" | "TIDB_WATERMARK" => return Ok(()),
        other if is_ddl == "true" || other == "ALTER" => {
            return notify(ddl::changes(&outline::string(sql).unwrap_or_default(), true));
        }
        "CREATE" | "RENAME" | "CINDEX" | "DINDEX" => return Ok(()),
        _ => return Err(unknown_operation("type", operation, "Canal")),
    };
    let rows = if data == NULL { vec![NULL] } else { outline::items(data)? };
    let mut label = Label::of(message);
    (label.table, label.types, label.key) = ([database, NULL, table], types, key);
    let make = || {
        let key = match outline::strings(key)? {
            none if none.is_empty() => message.key_columns(rows.first().unwrap_or(&"{}"))?,
            key => key,
        };
        let heading = Heading { table: name(), key, absence: Absence::DroppedOrRenamed, ..Heading::default() };
        Ok((heading, (types != NULL).then(|| typing(types)).transpose()?))
    };
    let Some(heading) = opened.heading(label, make)? else { return Ok(()) };
    let olds = if kind == ChangeKind::UpdateAfter { outline::items(old)? } else { Vec::new() };
    if !olds.is_empty() && olds.len() != rows.len() {
        return Err(format!("`data` has {} rows, and `old` has {}", rows.len(), olds.len()));
    }
    for (index, row) in rows.into_iter().enumerate() {
        match kind {
            ChangeKind::UpdateAfter => {
                opened.push_partial_update(message, heading, olds.get(index).unwrap_or(&NULL), row)?
            }
            _ => opened.push(message, heading, kind, row)?,
        }
    }
    Ok(())
}
