//! `CREATE TABLE .. LIKE`, with Flink's rules.

use freshet_api::{Error, Result};

use crate::{
    engine::{Session, resolve::Existing},
    sql::ast::{Column, ColumnKind, LikePart, LikeRule, Name, TableSpec},
};

impl Session {
    /// `own` merged into the definition of `source`.
    pub(in crate::engine) async fn like(
        &self,
        own: TableSpec,
        source: &Name,
        rules: &[(LikeRule, LikePart)],
    ) -> Result<TableSpec> {
        let merged = merge(self.spec_named(source).await?, own, rules).map_err(|error| error.at(source.span()))?;
        self.client.iter().try_for_each(|client| client.check_inherited(&merged.options)).map(|()| merged)
    }

    /// A warehouse table's definition, or just the columns of anything else.
    pub(in crate::engine) async fn spec_named(&self, name: &Name) -> Result<TableSpec> {
        let existing = match self.table_ref(name) {
            Ok(table) => self.existing(&table).await?,
            Err(_) => None,
        };
        Ok(match existing {
            Some(Existing::Declared(spec)) => spec,
            Some(Existing::Stored(stored)) => crate::engine::inspect::show::spec_of(&stored.definition),
            Some(Existing::View) | None => TableSpec {
                columns: crate::engine::inspect::show::columns_of(&self.columns_named(name).await?),
                ..TableSpec::default()
            },
        })
    }
}

fn part_of(column: &Column) -> Option<LikePart> {
    match column.kind {
        ColumnKind::Physical { .. } => None,
        ColumnKind::Metadata { .. } => Some(LikePart::Metadata),
        ColumnKind::Computed(_) => Some(LikePart::Generated),
    }
}

fn merge(mut base: TableSpec, own: TableSpec, rules: &[(LikeRule, LikePart)]) -> Result<TableSpec> {
    use {LikePart::*, LikeRule::*};
    // The default is INCLUDING ALL OVERWRITING OPTIONS, and a rule for one part outranks one for all.
    let given = |part| rules.iter().find(|(_, other)| *other == part).map(|(rule, _)| *rule);
    let rule = |part| given(part).or(given(All)).unwrap_or(if part == Options { Overwriting } else { Including });
    let clash = |what: String, part: &str| {
        Error::new(format!("{what} stands both in the statement and in the table that it is like"))
            .hint(format!("leave it out, or add (EXCLUDING {part})"))
    };

    base.columns.retain(|column| part_of(column).is_none_or(|part| rule(part) != Excluding));
    for column in own.columns {
        match base.columns.iter_mut().find(|old| old.name.is(&column.name.text)) {
            None => base.columns.push(column),
            Some(old)
                if part_of(old) == part_of(&column) && part_of(old).is_some_and(|part| rule(part) == Overwriting) =>
            {
                *old = column
            }
            Some(_) => {
                return Err(Error::new(format!(
                    "the column `{}` is already in the table that this one is like",
                    column.name
                ))
                .hint("only computed and metadata columns can be replaced, with OVERWRITING GENERATED or METADATA")
                .at(column.name.span));
            }
        }
    }
    for (inherited, own, part, what, keyword) in [
        (&mut base.primary_key, own.primary_key, Constraints, "a PRIMARY KEY", "CONSTRAINTS"),
        (&mut base.partition_by, own.partition_by, Partitions, "PARTITIONED BY", "PARTITIONS"),
    ] {
        if rule(part) == Excluding || inherited.is_empty() {
            *inherited = own;
        } else if !own.is_empty() {
            return Err(clash(what.into(), keyword));
        }
    }
    base.watermark = match (base.watermark.filter(|_| rule(Watermarks) != Excluding), own.watermark) {
        (Some(_), Some(_)) if rule(Watermarks) == Including => return Err(clash("a WATERMARK".into(), "WATERMARKS")),
        (inherited, own) => own.or(inherited),
    };
    base.options = match (rule(Options), own.options.iter().find(|entry| base.options.entry(&entry.key).is_some())) {
        (Excluding, _) => own.options.clone(),
        (Including, Some(entry)) => return Err(clash(format!("option '{}'", entry.key), "OPTIONS").at(entry.span)),
        _ => base.options.overridden_by(&own.options),
    };
    Ok(TableSpec { comment: own.comment, ..base })
}
