//! Parses a script one statement at a time, so that those before a faulty one still run.

use freshet_api::{Error, Result, Span, error::nearest, options::units::show_size};

use super::{
    Script,
    ast::{CreateView, IfExists, Name, ObjectKind, PipelineAction, Show, Statement},
    cursor::{Censor, Cursor, Kind},
};

const FIRST_WORDS: [&str; 23] = [
    "ALTER", "BEGIN", "CREATE", "DELETE", "DESCRIBE", "DROP", "EXECUTE", "EXPLAIN", "INSERT", "OPTIMIZE", "REFRESH",
    "RESET", "SELECT", "SET", "SHOW", "TRUNCATE", "UPDATE", "USE", "VACUUM", "VALUES", "VERIFY", "WAIT", "WITH",
];

/// Statements of the language's wider family, which are refused by name.
const UNSUPPORTED: [&str; 7] =
    ["ADD JAR", "ALTER VIEW", "CALL", "CREATE FUNCTION", "CREATE TEMPORARY", "MERGE", "STOP JOB"];

pub struct Parser<'a>(Cursor<'a>);

impl<'a> Parser<'a> {
    /// Starts at the offset `at`.
    pub fn new(script: &'a Script, at: usize, censor: Option<&'a dyn Censor>) -> Self {
        let mut cursor = Cursor::new(script.text(), script.base_dir());
        (cursor.at, cursor.censor) = (at, censor);
        Self(cursor)
    }

    /// The next statement with its place, or `None` at the end. `size_limit` is an option's key and value.
    pub fn next(&mut self, size_limit: (&str, usize)) -> Option<(Span, Result<Statement>)> {
        while self.0.eat(";") {}
        let first = Some(self.0.peek()).filter(|token| token.kind != Kind::End)?.span;
        let statement = self.check_size(first, size_limit).and_then(|()| self.0.statement()).and_then(|statement| {
            match self.0.at_statement_end() {
                true => Ok(statement),
                false if FIRST_WORDS.iter().any(|word| self.0.sees(word)) => {
                    Err(self.0.expected("`;`").hint("end the statement before it with a semicolon"))
                }
                false => Err(self.0.expected("the end of the statement")),
            }
        });
        Some((Span { start: first.start, end: self.0.at.max(first.end) }, statement))
    }

    fn check_size(&self, first: Span, (key, limit): (&str, usize)) -> Result<()> {
        let mut ahead = self.0.clone();
        // An apostrophe in raw text, as `SET` allows, must not make the rest of the script count.
        while !(ahead.at_statement_end() || (ahead.peek().kind == Kind::Unclosed && self.0.sees("SET"))) {
            if ahead.next().span.end - first.start > limit {
                return Err(Error::new(format!("the statement is longer than {}, which is '{key}'", show_size(limit)))
                    .hint(format!("split it, or first SET '{key}' to a larger size"))
                    .at(first));
            }
        }
        Ok(())
    }
}

pub fn unsupported(what: &str, span: Span) -> Error {
    Error::new(format!("{what} is not supported")).hint("docs/sql.md lists the statements that are").at(span)
}

impl Cursor<'_> {
    pub(super) fn statement(&mut self) -> Result<Statement> {
        let first = self.peek();
        if let Some(words) = UNSUPPORTED.iter().find(|words| self.eat(words)) {
            return Err(unsupported(words, Span { start: first.span.start, end: self.at }));
        }
        if let Some(statement) = self.dynamic_statement()? {
            return Ok(statement);
        }
        if self.sees("WITH") {
            return self.after_with();
        }
        if ["SELECT", "VALUES", "("].iter().any(|word| self.sees(word)) {
            return Ok(Statement::Query(self.query()?));
        }
        self.next();
        match first.text.to_uppercase().as_str() {
            "CREATE" => self.create(),
            "DROP" => self.drop(),
            "ALTER" => self.alter(),
            "INSERT" => self.insert(None),
            "UPDATE" => self.update(),
            "DELETE" => self.delete(),
            "TRUNCATE" => self.table_name().map(Statement::Truncate),
            "OPTIMIZE" => self.table_name().map(Statement::Optimize),
            "VACUUM" => self.table_name().map(Statement::Vacuum),
            "SHOW" => self.show(),
            "DESCRIBE" | "DESC" => self.table_name().map(Statement::Describe),
            "EXPLAIN" if self.sees("EXPLAIN") => Err(self.expected("a statement to explain")),
            "EXPLAIN" => {
                self.eat("PLAN FOR");
                Ok(Statement::Explain(Box::new(self.statement()?)))
            }
            "BEGIN" => self.expect("STATEMENT SET").and_then(|_| self.statement_set()),
            "EXECUTE" => self.expect("STATEMENT SET BEGIN").and_then(|_| self.statement_set()),
            "WAIT" => self.wait_for_pipeline(),
            "VERIFY" => Err(self.expected("TABLE")),
            "USE" if self.eat_before_name("CATALOG") => Ok(Statement::UseCatalog(self.ident()?)),
            "USE" => Ok(Statement::UseDatabase(self.name()?)),
            "SET" if self.at_statement_end() => Ok(Statement::Show(Show::Settings)),
            "SET" => {
                let key = self.key()?;
                if !self.eat("TO") {
                    self.expect("=")?;
                }
                Ok(Statement::Set { key, value: self.raw_value()? })
            }
            "RESET" => Ok(Statement::Reset((!self.at_statement_end()).then(|| self.key()).transpose()?)),
            _ => {
                self.at = first.span.start;
                let hint = match nearest(first.text, FIRST_WORDS).filter(|_| first.kind == Kind::Word) {
                    Some(word) => format!("the nearest statement is {word}"),
                    None => format!("a statement starts with one of {}", FIRST_WORDS.join(", ")),
                };
                Err(self.expected("a statement").hint(hint))
            }
        }
    }

    fn table_name(&mut self) -> Result<Name> {
        self.eat_before_name("TABLE");
        self.name()
    }

    /// Takes `word` unless it is itself the name that has to follow.
    pub(super) fn eat_before_name(&mut self, word: &str) -> bool {
        let mut ahead = self.clone();
        ahead.eat(word) && !ahead.at_statement_end() && !ahead.sees(".") && self.eat(word)
    }

    /// Common table expressions lead either a query or an `INSERT`.
    fn after_with(&mut self) -> Result<Statement> {
        let mut ahead = self.clone();
        let with = ahead.fragment(|cursor| cursor.sees("INSERT INTO") || cursor.sees("INSERT OVERWRITE"))?;
        if !ahead.sees("INSERT") {
            return Ok(Statement::Query(self.query()?));
        }
        *self = ahead;
        self.next();
        self.insert(Some(with))
    }

    pub(super) fn if_not_exists(&mut self, otherwise: IfExists) -> Result<IfExists> {
        let span = self.peek().span;
        match (self.eat("IF NOT EXISTS"), otherwise) {
            (true, IfExists::Replace) => {
                Err(Error::new("OR REPLACE and IF NOT EXISTS exclude each other").hint("keep one").at(span))
            }
            (true, _) => Ok(IfExists::Keep),
            (false, _) => Ok(otherwise),
        }
    }

    fn create(&mut self) -> Result<Statement> {
        let if_exists = if self.eat("OR REPLACE") { IfExists::Replace } else { IfExists::Fail };
        if self.eat("TABLE") {
            let if_exists = self.if_not_exists(if_exists)?;
            return Ok(Statement::CreateTable(Box::new(self.create_table(if_exists)?)));
        }
        if self.eat("VIEW") {
            let (if_exists, name) = (self.if_not_exists(if_exists)?, self.name()?);
            let columns = if self.sees("(") { self.list(Self::ident)? } else { Vec::new() };
            self.eat("COMMENT").then(|| self.string()).transpose()?;
            self.expect("AS")?;
            return Ok(Statement::CreateView(Box::new(CreateView { name, if_exists, columns, query: self.query()? })));
        }
        if self.eat("CATALOG") {
            let (if_exists, name) = (self.if_not_exists(if_exists)?, self.ident()?);
            self.expect("WITH")?;
            return Ok(Statement::CreateCatalog { name, if_exists, options: self.options()? });
        }
        if if_exists == IfExists::Fail && (self.eat("DATABASE") || self.eat("SCHEMA")) {
            let (if_exists, name) = (self.if_not_exists(if_exists)?, self.name()?);
            if self.sees("AS") || self.sees("WITH") {
                return self.mirror_database(name, if_exists);
            }
            return Ok(Statement::CreateDatabase { name, if_exists });
        }
        Err(self.expected("TABLE, DYNAMIC TABLE, VIEW, CATALOG, DATABASE or WAREHOUSE"))
    }

    fn drop(&mut self) -> Result<Statement> {
        use ObjectKind::*;
        let kinds = [
            ("TABLE", Table),
            ("VIEW", View),
            ("CATALOG", Catalog),
            ("DATABASE", Database),
            ("SCHEMA", Database),
            ("PIPELINE", Pipeline),
        ];
        let kind = self
            .pick(&kinds)
            .ok_or_else(|| self.expected("TABLE, DYNAMIC TABLE, VIEW, CATALOG, DATABASE, PIPELINE or WAREHOUSE"))?;
        let (may_be_absent, name) = (self.eat("IF EXISTS"), self.name()?);
        let cascade = kind == Database && self.pick(&[("CASCADE", true), ("RESTRICT", false)]) == Some(true);
        Ok(Statement::Drop { kind, name, may_be_absent, cascade })
    }

    fn pipeline_action(&mut self) -> Result<PipelineAction> {
        if self.eat("SUSPEND") {
            Ok(PipelineAction::Suspend)
        } else if self.eat("RESUME") {
            Ok(PipelineAction::Resume)
        } else if self.eat("RESNAPSHOT") {
            self.eat("TABLE").then(|| self.string()).transpose().map(PipelineAction::Resnapshot)
        } else if self.eat("SKIP") {
            self.string().map(PipelineAction::Skip)
        } else if self.eat("REPLAY REJECTED") {
            Ok(PipelineAction::ReplayRejected)
        } else {
            Err(self.expected("SUSPEND, RESUME, RESNAPSHOT, SKIP or REPLAY REJECTED"))
        }
    }

    fn alter(&mut self) -> Result<Statement> {
        if self.eat("PIPELINE") {
            return Ok(Statement::AlterPipeline { name: self.name()?, action: self.pipeline_action()? });
        }
        if !self.eat("TABLE") {
            return Err(self.expected("TABLE, DYNAMIC TABLE or PIPELINE"));
        }
        let table = self.name()?;
        if self.eat("DROP") {
            self.eat_before_name("COLUMN");
            return Ok(Statement::DropColumn { table, may_be_absent: self.eat("IF EXISTS"), column: self.ident()? });
        }
        if !self.sees("RENAME TO") && self.eat("RENAME") {
            self.eat("COLUMN");
            let column = self.ident()?;
            self.expect("TO")?;
            return Ok(Statement::RenameColumn { table, column, to: self.ident()? });
        }
        if !self.eat("ADD") {
            return Err(self.expected("ADD COLUMN, DROP COLUMN or RENAME COLUMN"));
        }
        self.pick(&[("COLUMNS", ()), ("COLUMN", ())]);
        let if_exists = self.if_not_exists(IfExists::Fail)?;
        let columns = if self.sees("(") { self.list(Self::column)? } else { vec![self.column()?] };
        Ok(Statement::AddColumns { table, columns, if_exists })
    }

    fn show(&mut self) -> Result<Statement> {
        let within = |cursor: &mut Self| cursor.eat("FROM") || cursor.eat("IN");
        Ok(Statement::Show(if self.eat("CREATE TABLE") || self.eat("CREATE VIEW") {
            return Ok(Statement::ShowCreateTable(self.name()?));
        } else if self.eat("CATALOGS") {
            Show::Catalogs
        } else if self.eat("PIPELINES") {
            Show::Pipelines
        } else if self.eat("DATABASES") || self.eat("SCHEMAS") {
            Show::Databases(within(self).then(|| self.ident()).transpose()?)
        } else if self.eat("VIEWS") {
            Show::Views(within(self).then(|| self.name()).transpose()?)
        } else if self.eat("TABLES") {
            Show::Tables(within(self).then(|| self.name()).transpose()?)
        } else {
            return Err(self.expected(
                "CATALOGS, DATABASES, TABLES, DYNAMIC TABLES, VIEWS, PIPELINES, WAREHOUSES or CREATE TABLE",
            ));
        }))
    }
}
