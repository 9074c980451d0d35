//! What reading a source again has to forget and to remove.

use std::collections::BTreeSet;

use arrow::datatypes::Fields;
use freshet_api::{
    Error, Result,
    error::some_of,
    progress::{Advance, Progress},
    sink::RowFilter,
    types,
};

use super::{
    input::{DATABASE_COLUMN, TABLE_COLUMN},
    note::Definition,
    pattern::Matcher,
    source_tables::SourceTables,
};
use crate::sql::ast::Ident;

pub struct Reset {
    pub forgotten: Advance,
    pub rows: RowFilter,
}

impl Reset {
    /// For the source tables that match `pattern`, with or without their database, or else for all.
    pub fn new(pattern: Option<&str>, progress: &Progress, definition: &Definition, columns: &Fields) -> Result<Self> {
        let forget = |carriers: Option<&BTreeSet<String>>| {
            let positions = progress
                .iter()
                .filter(|(_, position)| carriers.is_none_or(|carriers| carriers.contains(&position.table)));
            positions.map(|(split, _)| (split.clone(), None)).collect::<Advance>()
        };
        let Some(pattern) = pattern else { return Ok(Self { forgotten: forget(None), rows: RowFilter::default() }) };

        // Each topic or folder, with each table whose name its rows have.
        let tables = SourceTables::read(progress)?;
        let mut carried: BTreeSet<_> = tables
            .iter()
            .map(|table| (table.carrier.to_string(), [table.name.database.clone(), table.name.table.clone()]))
            .collect();
        for carrier in progress
            .values()
            .map(|position| &position.table)
            .filter(|carrier| tables.iter().all(|table| table.carrier.to_string() != **carrier))
        {
            // A name with several dots could be split at any of them.
            carried.extend(
                carrier
                    .match_indices('.')
                    .map(|(at, _)| (carrier.clone(), [carrier[..at].into(), carrier[at + 1..].into()])),
            );
        }
        let names = |(carrier, [database, table]): &(String, [String; 2])| {
            [
                carrier.clone(),
                carrier.split_once('.').map_or("", |(_, table)| table).into(),
                format!("{database}.{table}"),
                table.clone(),
            ]
        };
        let known: BTreeSet<_> = carried.iter().flat_map(names).collect();
        let matcher = Matcher::new(&Ident { quoted: true, ..Ident::plain(pattern) }, &known)?;
        let mut chosen: BTreeSet<_> =
            carried.iter().filter(|pair| names(pair).iter().any(|name| matcher.matches(name))).cloned().collect();
        if chosen.is_empty() {
            let tables = carried.iter().map(|(_, name)| name.join(".")).collect::<BTreeSet<_>>();
            return Err(Error::new(format!("the pipeline has read no table {matcher}"))
                .hint(format!("it has read {}", some_of(tables))));
        }
        // A topic is read whole, and a table's rows are replaced whichever topic they came through.
        while let Some(linked) = carried
            .difference(&chosen)
            .find(|(carrier, name)| chosen.iter().any(|other| other.0 == *carrier || other.1 == *name))
        {
            chosen.insert(linked.clone());
        }
        if chosen == carried {
            return Self::new(None, progress, definition, columns);
        }
        let origin = [DATABASE_COLUMN, TABLE_COLUMN].map(String::from);
        if !definition.source_columns.is_empty() || origin.iter().any(|name| types::find(columns, name).is_none()) {
            return Err(Error::new("nothing in the table tells which source table a row came from")
                .hint("RESNAPSHOT all of them"));
        }
        let (carriers, values): (BTreeSet<_>, _) =
            chosen.into_iter().map(|(carrier, name)| (carrier, name.to_vec())).unzip();
        Ok(Self { forgotten: forget(Some(&carriers)), rows: RowFilter { columns: origin.into(), values } })
    }
}
