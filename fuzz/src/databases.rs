//! The logs of databases.

use freshet_api::{
    change::{TableChange, constant},
    types::{Zone, render::json_rows},
};

/// No text has this byte, so it can stand between messages.
const BETWEEN: u8 = 0xfe;

const TABLE: &str = r#"{"key": ["id"], "has_prefix_key": false, "columns": [
    {"name": "id", "spelling": "int unsigned", "charset": "", "collation": "", "is_counted": true},
    {"name": "n", "spelling": "decimal(6,2)", "charset": "", "collation": "", "is_counted": false},
    {"name": "e", "spelling": "enum('a','b')", "charset": "utf8mb4", "collation": "utf8mb4_bin", "is_counted": false},
    {"name": "s", "spelling": "varchar(9)", "charset": "latin1", "collation": "latin1_bin", "is_counted": false}]}"#;

/// A relation's message, and then those of its changes.
pub fn pgoutput(input: &[u8]) {
    let mut messages = input.split(|byte| *byte == BETWEEN);
    let relation = messages.next().unwrap_or_default();
    let Some(rows) = freshet_postgres::offline::decode(relation, messages).and_then(crate::blameless) else { return };
    assert_eq!(json_rows(&rows.values).unwrap().len(), rows.kinds.len());
}

/// A statement of MySQL's. A default that is followed has to be one that the earlier rows can be given.
pub fn ddl(input: &[u8]) {
    for change in freshet_mysql::offline::column_changes(TABLE, &String::from_utf8_lossy(input)).unwrap() {
        if let TableChange::AddColumn(column) = change
            && let Some(text) = column.default
        {
            constant(&text, &column.data_type, &Zone::utc().unwrap()).unwrap();
        }
    }
}
