//! The grammar of `CREATE TABLE`.

use freshet_api::{Error, Result, Span};

use super::{
    ast::{Body, Column, ColumnKind, CreateTable, Ident, IfExists, LikePart, LikeRule, SqlType, TableSpec},
    cursor::Cursor,
};

impl Cursor<'_> {
    pub(super) fn create_table(&mut self, if_exists: IfExists) -> Result<CreateTable> {
        let (name, mut table) = (self.name()?, TableSpec::default());
        if self.sees("(") {
            self.list(|cursor| cursor.table_element(&mut table))?;
        }
        loop {
            if table.comment.is_none() && self.eat("COMMENT") {
                table.comment = Some(self.string()?);
            } else if table.partition_by.is_empty() && self.eat("PARTITIONED BY") {
                table.partition_by = self.list(Self::partition_column)?;
            } else if table.options.is_empty() && self.eat("WITH") {
                table.options = self.options()?;
            } else {
                break;
            }
        }
        self.refuse_partition_by()?;
        let body = self.body()?;
        if self.sees("LIKE") || (self.sees("AS") && matches!(body, Body::Like { .. })) {
            return Err(Error::new("LIKE and AS cannot stand in one statement")
                .hint("AS takes its columns from its source; LIKE only copies a definition")
                .at(self.peek().span));
        }
        let added = if let Body::AsTable { added, .. } = &body { &added[..] } else { &[] };
        check_distinct(table.columns.iter().chain(added).map(|column| &column.name))?;
        check_distinct(&table.partition_by)?;
        Ok(CreateTable { name, if_exists, table, body })
    }

    /// As Hologres and Postgres write it.
    pub(super) fn refuse_partition_by(&self) -> Result<()> {
        match self.sees("PARTITION BY") || self.sees("LOGICAL PARTITION BY") {
            true => Err(self.expected("PARTITIONED BY").hint("write PARTITIONED BY (column, ..)")),
            false => Ok(()),
        }
    }

    pub(super) fn partition_column(&mut self) -> Result<Ident> {
        let column = self.ident()?;
        let unit = column.text.to_lowercase();
        if let Some(unit) = freshet_api::sink::TIME_UNITS.iter().find(|own| **own == unit.trim_end_matches('s')) {
            let mut ahead = self.clone();
            if let Some([of]) = ahead.sees("(").then(|| ahead.list(Self::ident).ok()).flatten().as_deref() {
                *self = ahead;
                return Ok(Ident { text: format!("{unit}({})", of.text), quoted: false, ..column });
            }
        }
        if self.sees("(") {
            return Err(Error::new("PARTITIONED BY takes column names, not expressions")
                .hint("compute the column with ADD COLUMN (name AS ..) or in the query, and name it here")
                .at(column.span));
        }
        Ok(column)
    }

    fn table_element(&mut self, table: &mut TableSpec) -> Result<()> {
        if self.sees("WATERMARK FOR") {
            self.next();
            table.watermark = Some(self.fragment(|cursor| cursor.sees(",") || cursor.sees(")"))?.normalized());
            return Ok(());
        }
        let mut ahead = self.clone();
        if ahead.eat("CONSTRAINT") && ahead.ident().is_ok() && ahead.sees("PRIMARY KEY") {
            *self = ahead;
        }
        if self.eat("PRIMARY KEY") {
            table.primary_key = self.list(Self::ident)?;
        } else {
            let column = self.column()?;
            if self.eat("PRIMARY KEY") {
                table.primary_key = vec![column.name.clone()];
            }
            table.columns.push(column);
        }
        if !table.primary_key.is_empty() {
            self.eat("NOT ENFORCED");
        }
        Ok(())
    }

    pub(super) fn column(&mut self) -> Result<Column> {
        let name = self.ident()?;
        let mut ahead = self.clone();
        while ahead.eat("ARRAY <") {}
        let has_digits = ahead.eat("TIMESTAMP (") || ahead.eat("TIMESTAMP_LTZ (");
        let timestamp_digits = has_digits.then(|| ahead.number().ok()).flatten();
        let kind = if self.eat("AS") {
            let start = self.peek().span.start;
            let ends = |cursor: &Cursor| {
                let mut ahead = cursor.clone();
                let is_comment = cursor.peek().span.start > start && ahead.eat("COMMENT") && ahead.string().is_ok();
                is_comment || cursor.sees(",") || cursor.sees(")")
            };
            ColumnKind::Computed(self.expression(ends)?)
        } else {
            let data_type = SqlType(self.data_type()?);
            let not_null = self.pick(&[("NOT NULL", true), ("NULL", false)]) == Some(true);
            if self.eat("METADATA") {
                let key = if self.eat("FROM") { self.string()? } else { name.text.clone() };
                self.eat("VIRTUAL");
                ColumnKind::Metadata { data_type, key }
            } else {
                ColumnKind::Physical { data_type, not_null }
            }
        };
        let comment = self.eat("COMMENT").then(|| self.string()).transpose()?;
        Ok(Column { name, kind, timestamp_digits, comment })
    }

    fn body(&mut self) -> Result<Body> {
        if self.eat("LIKE") {
            return Ok(Body::Like { source: self.name()?, rules: self.like_rules()? });
        }
        if self.eat("AS TABLE") {
            let (source, hint, mut added) = (self.name()?, self.hint()?, Vec::new());
            if self.eat("ADD COLUMN") || self.eat("ADD COLUMNS") {
                added = if self.sees("(") { self.list(Self::column)? } else { vec![self.column()?] };
            }
            if let Some(column) = added.iter().find(|column| matches!(column.kind, ColumnKind::Physical { .. })) {
                return Err(Error::new(format!("the added column `{}` has nothing to fill it", column.name))
                    .hint("write `name AS expression` or `name TYPE METADATA`; declare a type after the table's name")
                    .at(column.name.span));
            }
            return Ok(Body::AsTable { source, hint, added });
        }
        if self.eat("AS") { Ok(Body::AsQuery(self.query()?)) } else { Ok(Body::Empty) }
    }

    fn like_rules(&mut self) -> Result<Vec<(LikeRule, LikePart)>> {
        use {LikePart::*, LikeRule::*};
        let mut rules = Vec::new();
        if !self.eat("(") {
            return Ok(rules);
        }
        while !self.eat(")") {
            let start = self.peek().span.start;
            let rule = self.pick(&[("INCLUDING", Including), ("EXCLUDING", Excluding), ("OVERWRITING", Overwriting)]);
            let rule = rule.ok_or_else(|| self.expected("INCLUDING, EXCLUDING or OVERWRITING"))?;
            let part = self.pick(&[
                ("ALL", All),
                ("CONSTRAINTS", Constraints),
                ("DISTRIBUTION", Distribution),
                ("GENERATED", Generated),
                ("METADATA", Metadata),
                ("OPTIONS", Options),
                ("PARTITIONS", Partitions),
                ("WATERMARKS", Watermarks),
            ]);
            let part = part.ok_or_else(|| {
                self.expected("ALL, CONSTRAINTS, GENERATED, METADATA, OPTIONS, PARTITIONS or WATERMARKS")
            })?;
            let span = Span { start, end: self.at };
            if rule == Overwriting && matches!(part, All | Constraints | Distribution | Partitions) {
                return Err(
                    Error::new("OVERWRITING applies only to GENERATED, METADATA, OPTIONS and WATERMARKS").at(span)
                );
            }
            if rules.iter().any(|(_, earlier)| *earlier == part) {
                return Err(Error::new("LIKE has two rules for the same part").hint("keep one").at(span));
            }
            rules.push((rule, part));
            self.eat(",");
        }
        Ok(rules)
    }
}

pub(super) fn check_distinct<'a>(names: impl IntoIterator<Item = &'a Ident>) -> Result<()> {
    let mut seen = std::collections::HashSet::new();
    match names.into_iter().find(|name| !seen.insert(name.text.to_lowercase())) {
        Some(name) => {
            Err(Error::new(format!("the column `{name}` is named twice")).hint("names ignore case").at(name.span))
        }
        None => Ok(()),
    }
}
