//! Tells a client's statements apart, and has each performed: by the engine, by the catalog, or as a chore.

use freshet_api::{Error, Result, Span};
use pgwire::messages::{PgWireBackendMessage as Reply, response::EmptyQueryResponse};

use super::{
    answer::Answer,
    catalog::{self, Catalog},
    chores::{self, Chore},
    connection::Connection,
    failure::{Failure, Fallible, OVER_LIMIT},
    values::Form,
};
use crate::{
    Script,
    server::service::LARGEST_MESSAGE,
    sql::{Kind, ast::Statement, leaves_set_open, tokens},
};

pub(super) enum Command {
    Own(Span, Box<Statement>),
    Chore(Chore),
    Catalog(String),
}

impl Connection<'_> {
    pub(super) fn script(&self, text: &str) -> Script {
        self.directory
            .as_ref()
            .map_or_else(|| Script::new("<query>", text), |folder| Script::based("<query>", text, folder))
    }

    /// Whether `text` is one statement of a set whose end is yet to come.
    pub(super) fn is_part_of_set(&self, text: &str) -> bool {
        let is_single = tokens(text, 0).skip_while(|token| token.kind != Kind::Symbol(';')).nth(1).is_none();
        is_single
            && !self.is_native
            && if self.open_set.is_empty() {
                leaves_set_open(text)
            } else {
                !tokens(text, 0).next().is_some_and(|first| first.is("END"))
            }
    }

    /// `None` if it is kept for later.
    pub(super) fn gather(&mut self, text: &str) -> Fallible<Option<Script>> {
        let (is_kept, whole) = (self.is_part_of_set(text), std::mem::take(&mut self.open_set) + text);
        if !is_kept {
            return Ok(Some(self.script(&whole)));
        } else if whole.len() > LARGEST_MESSAGE {
            return Err(Failure::new(OVER_LIMIT, Error::new("the statement set is too long").hint("split it")));
        } else if whole.len() == text.len() {
            self.notices.add(true, "nothing of a statement set runs until its END");
        }
        self.open_set = whole + "\n;";
        Ok(None)
    }

    /// The first from the offset `at` on, with its end.
    pub(super) fn command(&self, script: &Script, at: usize) -> Result<Option<(usize, Command)>> {
        let is_end = |token: &crate::sql::Token| token.kind == Kind::Symbol(';');
        let statement: Vec<_> =
            tokens(script.text(), at).skip_while(is_end).take_while(|token| !is_end(token)).collect();
        let Some(span) = statement.first().zip(statement.last()).map(|(first, last)| first.span.to(last.span)) else {
            return Ok(None);
        };
        Ok(match chores::recognize(&statement).filter(|_| !self.is_native) {
            Some(chore) => Some((span.end, Command::Chore(chore))),
            None if catalog::is_asked(&statement) => {
                Some((span.end, Command::Catalog(script.text()[span.start..span.end].into())))
            }
            None => self
                .notices
                .within(|| self.session.parse(script, at))?
                .map(|(span, own)| (span.end, Command::Own(span, Box::new(own)))),
        })
    }

    pub(super) async fn simple(&mut self, text: &str) -> Fallible {
        let Some(script) = self.gather(text)? else { return self.complete("BEGIN") };
        let mut at = 0;
        while let Some((end, command)) = self.command(&script, at)? {
            if self.line.service.closing.is_cancelled() {
                return Err(Failure::shutdown());
            } else if at == 0 {
                self.start_clock();
            }
            let mut answer = self.perform(&script, command).await?;
            let form = if self.is_native { Form::Json } else { Form::Text };
            answer.columns.iter().try_for_each(|columns| self.describe(columns, &|_| form))?;
            self.send(&mut answer, &|_| form, usize::MAX).await?;
            self.restart_timeout();
            at = end;
        }
        if at == 0 { self.line.wire.queue(Reply::EmptyQueryResponse(EmptyQueryResponse::new())) } else { Ok(()) }
    }

    pub(super) async fn perform(&mut self, script: &Script, command: Command) -> Fallible<Answer> {
        let service = self.line.service;
        match command {
            Command::Chore(chore) => self.do_chore(chore),
            Command::Catalog(query) => {
                let catalog = self.catalog.take().map_or_else(Catalog::new, Ok)?;
                let asking = self.catalog.insert(catalog).clone().ask(self.session.clone(), query);
                Ok(Answer::new("", Some(self.line.attend(service.compute(asking)).await?)))
            }
            Command::Own(span, statement) => {
                let (writes, words) = (!statement.only_reads(), tokens(script.text(), span.start).take(3));
                let mut words: Vec<_> = words.map(|word| word.text.to_uppercase()).collect();
                let is_insert = matches!(*statement, Statement::Insert(_));
                writes.then(|| self.customs.check_writable()).transpose()?;
                let running = service.run(&mut self.session, script, (span, *statement), &self.notices);
                let outcome = self.line.attend(running).await?;
                self.customs.block.iter_mut().for_each(|count| *count += usize::from(writes));
                words.truncate(match &words[..] {
                    [_, kind, _] if kind == "DYNAMIC" => 3,
                    [verb, kind, ..] if ["CREATE", "DROP", "ALTER"].contains(&verb.as_str()) && kind != "OR" => 2,
                    _ => 1,
                });
                let tag = match words.join(" ") {
                    _ if is_insert => format!("INSERT 0 {}", outcome.changed_rows),
                    verb if verb == "UPDATE" || verb == "DELETE" => format!("{verb} {}", outcome.changed_rows),
                    other => other,
                };
                Ok(Answer::new(&tag, outcome.rows))
            }
        }
    }

    fn do_chore(&mut self, chore: Chore) -> Fallible<Answer> {
        let tag = match chore {
            Chore::Show(key) => return Ok(Answer::new("", Some(self.customs.show(&self.session, &key)))),
            Chore::Modes { begins, is_lasting, words } => {
                self.customs.set_modes(begins, is_lasting, &words).map(|()| if begins { "BEGIN" } else { "SET" })?
            }
            Chore::Commit => self.customs.end_block(false).map(|()| "COMMIT")?,
            Chore::Rollback => self.customs.end_block(true).map(|()| "ROLLBACK")?,
            Chore::Set(key, value) => self.customs.set(&mut self.session, &key, value.as_deref()).map(|()| "SET")?,
            Chore::Deallocate(name) => {
                self.extended.forget(name.as_deref());
                if name.is_some() { "DEALLOCATE" } else { "DEALLOCATE ALL" }
            }
            Chore::DiscardAll => {
                (self.session, self.customs, self.extended) =
                    (self.first_session.clone(), Default::default(), Default::default());
                "DISCARD ALL"
            }
        };
        Ok(Answer::new(tag, None))
    }
}
