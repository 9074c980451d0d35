//! Reading the log's statements without a server, for the fuzzer.

use freshet_api::{Result, change::TableChange};
use freshet_database::{Happening, Verdict};

use super::statements::Context;
use crate::table::Table;

/// What `sql` does to the columns of `table`, which is given as a pipeline stores it.
pub fn column_changes(table: &str, sql: &str) -> Result<Vec<TableChange>> {
    let table: Table = serde_json::from_str(table).map_err(freshet_api::Error::internal)?;
    // The session's mode, with STRICT_TRANS_TABLES.
    let context = Context::new("app".into(), &[1, 0, 0, 0x20, 0, 0, 0, 0, 0], false);
    let mut all = Vec::new();
    for (_, happening) in context.effects(sql) {
        if let Happening::Altered(alteration) = happening
            && let Verdict::Follow(_, changes) = alteration.apply(&table)
        {
            all.extend(changes);
        }
    }
    Ok(all)
}
