//! The grammar of dynamic tables and computing resources.

use std::path::Path;

use freshet_api::{Error, Options, Result, Span, options::Entry};

use super::{
    Query,
    ast::{CreateDynamic, DynamicAction, DynamicStatement as Dynamic, IfExists, Refresh, Statement, TableSpec},
    create_table::check_distinct,
    cursor::{Cursor, Kind},
    query::Part,
};

const RESOURCE_WORDS: [&str; 2] = ["WAREHOUSE", "VCLUSTER"];

impl Cursor<'_> {
    /// Takes the statement that comes next, if it is one of these.
    pub(super) fn dynamic_statement(&mut self) -> Result<Option<Statement>> {
        let creations =
            [("CREATE DYNAMIC TABLE", IfExists::Fail), ("CREATE OR REPLACE DYNAMIC TABLE", IfExists::Replace)];
        let statement = if let Some(if_exists) = self.pick(&creations) {
            Dynamic::Create(self.create_dynamic(if_exists)?)
        } else if self.eat("REFRESH") {
            Dynamic::Refresh(self.refresh()?)
        } else if self.eat("EXPLAIN REFRESH") {
            Dynamic::Explain(self.refresh()?)
        } else if self.eat("ALTER DYNAMIC TABLE") {
            Dynamic::Alter(self.name()?, self.dynamic_action()?)
        } else if self.eat("DROP DYNAMIC TABLE") {
            Dynamic::Drop { may_be_absent: self.eat("IF EXISTS"), name: self.name()? }
        } else if self.eat("SHOW DYNAMIC TABLES") {
            Dynamic::List
        } else if self.eat("SHOW DYNAMIC TABLE REFRESH HISTORY") {
            return self.refresh_history().map(Statement::Query).map(Some);
        } else if self.eat("SHOW CREATE DYNAMIC TABLE") {
            return self.name().map(Statement::ShowCreateTable).map(Some);
        } else if self.eat("DESCRIBE DYNAMIC TABLE") || self.eat("DESC DYNAMIC TABLE") {
            Dynamic::Describe(self.name()?)
        } else if self.eat("VERIFY TABLE") || self.eat("VERIFY DYNAMIC TABLE") {
            Dynamic::Verify(self.name()?)
        } else if let Some(statement) = self.resource_statement()? {
            statement
        } else {
            return Ok(None);
        };
        Ok(Some(Statement::Dynamic(Box::new(statement))))
    }

    fn resource_statement(&mut self) -> Result<Option<Dynamic>> {
        for word in RESOURCE_WORDS {
            let (create, replace) = (format!("CREATE {word}"), format!("CREATE OR REPLACE {word}"));
            if let Some(if_exists) = self.pick(&[(&create, IfExists::Fail), (&replace, IfExists::Replace)]) {
                let (if_exists, name) = (self.if_not_exists(if_exists)?, self.ident()?);
                let options = self.eat("WITH").then(|| self.options()).transpose()?.unwrap_or_default();
                return Ok(Some(Dynamic::CreateResource { name, if_exists, options }));
            }
            if self.eat(&format!("DROP {word}")) {
                return Ok(Some(Dynamic::DropResource { may_be_absent: self.eat("IF EXISTS"), name: self.ident()? }));
            }
            if self.eat(&format!("SHOW {word}S")) {
                return Ok(Some(Dynamic::ListResources));
            }
            // `USE warehouse.default` names the built-in catalog.
            let mut ahead = self.clone();
            if ahead.eat("USE") && ahead.eat_before_name(word) {
                *self = ahead;
                return Ok(Some(Dynamic::UseResource(self.ident()?)));
            }
        }
        Ok(None)
    }

    fn create_dynamic(&mut self, if_exists: IfExists) -> Result<CreateDynamic> {
        let (if_exists, name, mut table) = (self.if_not_exists(if_exists)?, self.name()?, TableSpec::default());
        let columns =
            if self.sees("(") && !self.sees_query_in_brackets() { self.list(Self::ident)? } else { Vec::new() };
        loop {
            if table.comment.is_none() && self.eat("COMMENT") {
                table.comment = Some(self.string()?);
            } else if table.partition_by.is_empty() && self.eat("PARTITIONED BY") {
                table.partition_by = self.list(Self::partition_column)?;
            } else if self.sees("WITH (") {
                self.next();
                self.options()?.iter().try_for_each(|entry| set_once(&mut table.options, entry.clone()))?;
            } else if self.eat("REFRESH") {
                self.refresh_clause(&mut table.options)?;
            } else {
                break;
            }
        }
        self.refuse_partition_by()?;
        check_distinct(&columns).and_then(|()| check_distinct(&table.partition_by))?;
        self.eat("AS");
        Ok(CreateDynamic { name, if_exists, columns, table, query: Box::new(self.query()?) })
    }

    /// `INTERVAL n unit` and `VCLUSTER name`, which stand for two options.
    fn refresh_clause(&mut self, options: &mut Options) -> Result<()> {
        let start = self.peek().span.start;
        let entry = |key, value: String, end| Entry {
            span: Some(Span { start, end }),
            ..Entry::new(key, value, Path::new(""))
        };
        if !self.sees("VCLUSTER") {
            self.expect("INTERVAL")?;
            let is_quoted = self.peek().kind == Kind::Quoted(b'\'');
            let number = if is_quoted { self.string()? } else { self.number::<u64>()?.to_string() };
            let interval = format!("{number} {}", self.ident()?.text.to_lowercase());
            set_once(options, entry("freshness", interval, self.at))?;
        }
        if self.eat("VCLUSTER") {
            set_once(options, entry("computing_resource", self.ident()?.text, self.at))?;
        }
        Ok(())
    }

    fn refresh(&mut self) -> Result<Refresh> {
        let overwrite = self.eat("OVERWRITE");
        self.expect("DYNAMIC TABLE")?;
        let name = self.name()?;
        let partition = self.eat("PARTITION").then(|| self.list(Self::partition_value)).transpose()?;
        if self.sees("PARTITION") || self.sees(",") {
            return Err(Error::new("a refresh takes one PARTITION clause")
                .hint("write a REFRESH for each partition")
                .at(self.peek().span));
        }
        let options = self.eat("WITH").then(|| self.options()).transpose()?.unwrap_or_default();
        Ok(Refresh { name, overwrite, partition, options })
    }

    fn dynamic_action(&mut self) -> Result<DynamicAction> {
        if self.eat("SET") {
            self.options().map(DynamicAction::Set)
        } else if self.eat("AS") {
            self.query().map(|query| DynamicAction::Redefine(Box::new(query)))
        } else {
            let suspends = self.pick(&[("SUSPEND", true), ("RESUME", false)]);
            suspends.map(DynamicAction::Suspend).ok_or_else(|| self.expected("SET, SUSPEND, RESUME or AS"))
        }
    }

    fn refresh_history(&mut self) -> Result<Query> {
        let no_text = Part::Written(self.fragment(|_| true)?);
        let mut parts = vec![Part::Sql("SELECT * FROM system.refresh_history".into()), no_text];
        if self.eat("WHERE") {
            parts.extend([Part::Sql("WHERE".into()), self.operand(|cursor| cursor.sees("LIMIT"))?]);
        }
        let limit = self.eat("LIMIT").then(|| self.number::<u32>()).transpose()?;
        parts.push(Part::Sql(format!(
            "ORDER BY id DESC{}",
            limit.map(|rows| format!(" LIMIT {rows}")).unwrap_or_default()
        )));
        Query::compose(parts)
    }
}

fn set_once(options: &mut Options, entry: Entry) -> Result<()> {
    if options.entry(&entry.key).is_some() {
        return Err(Error::new(format!("option '{}' is given twice", entry.key)).hint("keep one").at(entry.span));
    }
    options.set(entry);
    Ok(())
}
