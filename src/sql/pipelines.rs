//! The grammar of statements that start several pipelines, or wait for one.

use freshet_api::{Error, Options, Result, Span, options::units};

use super::{
    ast::{Body, Ident, IfExists, MirrorDatabase, Name, Statement},
    cursor::{Cursor, Kind},
};

impl Cursor<'_> {
    pub(super) fn statement_set(&mut self) -> Result<Statement> {
        let mut members = Vec::new();
        loop {
            while self.eat(";") {}
            if self.peek().kind == Kind::End {
                return Err(self.expected("END"));
            } else if !members.is_empty() && self.eat("END") {
                return Ok(Statement::Group(members));
            }
            let first = self.peek().span;
            let refusal = || {
                Error::new(
                    "a statement set holds only INSERT INTO, CREATE TABLE .. AS and CREATE DATABASE .. AS DATABASE",
                )
                .hint("put anything else before it")
                .at(first)
            };
            if !["INSERT", "WITH", "CREATE"].iter().any(|word| self.sees(word)) {
                return Err(refusal());
            }
            let statement = self.statement()?;
            match &statement {
                Statement::CreateTable(own) if matches!(own.body, Body::AsTable { .. } | Body::AsQuery(_)) => {}
                Statement::Insert(_) | Statement::MirrorDatabase(_) => {}
                _ => return Err(refusal()),
            }
            members.push((Span { start: first.start, end: self.at }, statement));
            self.expect(";")?;
        }
    }

    /// After its name.
    pub(super) fn mirror_database(&mut self, name: Name, if_exists: IfExists) -> Result<Statement> {
        let options = if self.eat("WITH") { self.options()? } else { Options::default() };
        self.expect("AS DATABASE")?;
        let (source, mut hint) = (self.name()?, self.hint()?);
        let pattern = |cursor: &mut Self, words| {
            let span = |cursor: &Self| Some(cursor.peek().span);
            cursor
                .eat(words)
                .then(|| Ok::<_, Error>(Ident { span: span(cursor), text: cursor.string()?, quoted: true }))
                .transpose()
        };
        let including = if self.eat("INCLUDING ALL TABLES") { None } else { pattern(self, "INCLUDING TABLE")? };
        let excluding = pattern(self, "EXCLUDING TABLE")?;
        hint = hint.overridden_by(&self.hint()?);
        Ok(Statement::MirrorDatabase(Box::new(MirrorDatabase {
            name,
            if_exists,
            options,
            source,
            hint,
            including,
            excluding,
        })))
    }

    pub(super) fn wait_for_pipeline(&mut self) -> Result<Statement> {
        self.expect("FOR PIPELINE")?;
        let (name, mut timeout) = (self.name()?, None);
        if self.eat("TIMEOUT") {
            let span = self.peek().span;
            let duration = units::duration(&self.string()?);
            timeout = Some(duration.map_err(|expected| Error::new(format!("TIMEOUT takes {expected}")).at(span))?);
        }
        Ok(Statement::WaitForPipeline { name, timeout })
    }
}
