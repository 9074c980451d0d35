//! One client's conversation: its messages in turn, its statements, and their rows.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use arrow::{array::RecordBatch, datatypes::Fields};
use bytes::BytesMut;
use freshet_api::{Error, Result, Span};
use pgwire::messages::{
    PgWireBackendMessage as Reply, PgWireFrontendMessage as Request,
    data::{DataRow, FieldDescription, RowDescription},
    response::{CommandComplete, EmptyQueryResponse, ErrorResponse, NoticeResponse, ReadyForQuery, TransactionStatus},
    startup::{Authentication, BackendKeyData, ParameterStatus, SecretKey},
};
use tokio::time::Instant;

use super::{
    catalog::{self, Catalog},
    chores::{self, Chore, Customs, FIXED},
    extended::Extended,
    failure::{self, CANCELLED, Failure, Fallible, OVER_LIMIT},
    login::{CELLS_AS_JSON, Canceller, DIRECTORY, Registry},
    values::{self, Encoder, Form},
    wire::Wire,
};
use crate::{
    Rows, Script, Session,
    server::{
        notices::Notices,
        service::{LARGEST_MESSAGE, Service},
    },
    sql::{Kind, ast::Statement, leaves_set_open, tokens},
};

pub struct Connection<'a> {
    pub(super) line: Line<'a>,
    pub(super) session: Session,
    /// What `DISCARD ALL` goes back to.
    first_session: Session,
    customs: Customs,
    pub(super) extended: Extended,
    catalog: Option<Catalog>,
    notices: Notices,
    /// `psql` sends a statement set one statement at a time.
    pub(super) open_set: String,
    directory: Option<PathBuf>,
    is_native: bool,
}

/// The client, and all that can end the wait for a statement.
pub(super) struct Line<'a> {
    pub service: &'a Service,
    pub wire: Wire,
    canceller: Canceller,
    deadline: Option<Instant>,
}

pub(super) enum Command {
    Own(Span, Box<Statement>),
    Chore(Chore),
    Catalog(String),
}

/// A statement that has run, with the rows that are still to be sent.
pub(super) struct Answer {
    pub columns: Option<Fields>,
    tag: String,
    rows: Option<Rows>,
    unsent: Option<RecordBatch>,
}

impl Answer {
    pub fn new(tag: &str, rows: Option<Rows>) -> Self {
        Self { columns: rows.as_ref().map(|rows| rows.fields().clone()), tag: tag.into(), rows, unsent: None }
    }
}

impl Line<'_> {
    pub async fn attend<T>(&mut self, work: impl Future<Output = Result<T>>) -> Fallible<T> {
        let (cancelled, deadline) = (self.canceller.lock().clone(), self.deadline);
        let ended = |why| Failure::new(CANCELLED, Error::new(format!("canceling statement due to {why}")));
        tokio::select! {
            biased;
            () = cancelled.cancelled() => Err(ended("user request")),
            () = self.service.closed.cancelled() => Err(Failure::shutdown()),
            () = tokio::time::sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() => Err(ended("statement timeout")),
            done = work => Ok(done?),
            failure = self.wire.vanished() => Err(failure),
        }
    }
}

/// `-c key=value` or `--key=value`, with spaces between them, and a backslash before any space within.
fn startup_options(text: &str) -> Vec<(String, String)> {
    let (mut words, mut characters) = (vec![String::new()], text.chars());
    while let Some(character) = characters.next() {
        let own =
            if character == '\\' { characters.next() } else { Some(character).filter(|own| !own.is_whitespace()) };
        match own.zip(words.last_mut()) {
            Some((own, word)) => word.push(own),
            None => words.push(String::new()),
        }
    }
    let settings =
        words.iter().filter_map(|word| word.trim_start_matches("--").trim_start_matches("-c").split_once('='));
    settings.map(|(key, value)| (key.into(), value.into())).collect()
}

impl<'a> Connection<'a> {
    pub fn new(service: &'a Service, wire: Wire) -> Self {
        let (line, session) =
            (Line { service, wire, canceller: Arc::default(), deadline: None }, service.client_session());
        let (customs, extended, catalog, notices, open_set, directory) = Default::default();
        Self {
            line,
            first_session: session.clone(),
            session,
            customs,
            extended,
            catalog,
            notices,
            open_set,
            directory,
            is_native: false,
        }
    }

    /// The zone that a driver names by itself is its machine's, and so does not count.
    fn welcome(&mut self, parameters: &BTreeMap<String, String>, key: [u8; 8]) -> Fallible {
        self.line.wire.queue(Reply::Authentication(Authentication::Ok))?;
        parameters.get("database").map(|name| self.session.enter_database(name)).transpose()?;
        let is_heeded = |key: &str| {
            ["application_name", "client_encoding", "search_path", "statement_timeout"].contains(&key)
                || key.starts_with("dt.")
        };
        let direct = parameters.clone().into_iter().filter(|(key, _)| is_heeded(key));
        for (key, value) in direct.chain(startup_options(parameters.get("options").map_or("", String::as_str))) {
            match &*key {
                CELLS_AS_JSON => self.is_native = true,
                DIRECTORY => self.directory = Some(value.into()),
                _ => self.notices.within(|| self.customs.set_any(&mut self.session, &key, &value))?,
            }
        }
        self.first_session = self.session.clone();
        for (name, value) in FIXED.into_iter().chain([("TimeZone", &*self.session.zone()?.name)]) {
            self.line.wire.queue(Reply::ParameterStatus(ParameterStatus::new(name.into(), value.into())))?;
        }
        let key = u64::from_be_bytes(key);
        self.line.wire.queue(Reply::BackendKeyData(BackendKeyData::new((key >> 32) as i32, SecretKey::I32(key as i32))))
    }

    pub async fn converse(&mut self, parameters: &BTreeMap<String, String>, registry: &Registry) -> Fallible {
        let (enrolment, service) = (registry.enrol(&self.line.canceller), self.line.service);
        self.welcome(parameters, enrolment.1)?;
        self.ready().await?;
        // After a failure in the extended protocol, all up to the next Sync is passed over.
        let mut is_skipping = false;
        loop {
            let received = service.closing.run_until_cancelled(self.line.wire.receive(LARGEST_MESSAGE)).await;
            let request = received.ok_or_else(Failure::shutdown)??;
            let ends_turn = matches!(request, Ok(Request::Sync(_)))
                || (!is_skipping && matches!(request, Ok(Request::Query(_)) | Err((b'Q', _))));
            let outcome = match request {
                Ok(Request::Terminate(_)) => return Ok(()),
                Ok(Request::Sync(_)) => Ok(()),
                Ok(Request::Flush(_)) => self.line.wire.flush().await,
                _ if is_skipping => Ok(()),
                Ok(Request::Query(query)) => self.simple(&query.query).await,
                Ok(request) => self.take_extended(request).await,
                Err((_, error)) => Err(error.into()),
            };
            match outcome {
                Err(failure) if failure.is_fatal => return Err(failure),
                Err(failure) => {
                    self.send_notices()?;
                    self.line.wire.queue(Reply::ErrorResponse(ErrorResponse::new(failure.fields())))?;
                    is_skipping = true;
                }
                Ok(()) => {}
            }
            is_skipping &= !ends_turn;
            if ends_turn { self.ready().await? } else { self.line.wire.flush_if_full().await? }
        }
    }

    pub async fn close(self, ending: Fallible) {
        drop(self.extended);
        self.line.wire.close(ending.err()).await;
    }

    async fn ready(&mut self) -> Fallible {
        if self.customs.block.is_none() {
            self.extended.close_portals();
        }
        let status =
            if self.customs.block.is_some() { TransactionStatus::Transaction } else { TransactionStatus::Idle };
        self.send_notices()?;
        self.line.wire.queue(Reply::ReadyForQuery(ReadyForQuery::new(status)))?;
        self.line.wire.flush().await
    }

    /// A cancellation that came while nothing ran is void.
    pub(super) fn start_clock(&mut self) {
        *self.line.canceller.lock() = Default::default();
        self.line.deadline = self.customs.timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    }

    fn send_notices(&mut self) -> Fallible {
        for notice in self.notices.take().into_iter().filter(|notice| notice.is_warning || self.is_native) {
            let (severity, code) = if notice.is_warning { ("WARNING", "01000") } else { ("NOTICE", "00000") };
            self.line.wire.queue(Reply::NoticeResponse(NoticeResponse::new(failure::fields(
                severity,
                code,
                &notice.text,
            ))))?;
        }
        Ok(())
    }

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

    async fn simple(&mut self, text: &str) -> Fallible {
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
            self.line.deadline = self.customs.timeout.and_then(|timeout| Instant::now().checked_add(timeout));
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

    pub(super) fn describe(&mut self, columns: &Fields, form: &(dyn Fn(usize) -> Form + Sync)) -> Fallible {
        let describe = |(index, column): (usize, &arrow::datatypes::FieldRef)| {
            let (name, own) = (failure::terminable(column.name()), values::postgres_type(column.data_type()).0);
            FieldDescription::new(name, 0, 0, own.oid(), -1, -1, (form(index) == Form::Binary).into())
        };
        if columns.len() > i16::MAX as usize {
            return Err(Failure::new(OVER_LIMIT, Error::new("the result has more columns than the protocol can send")));
        }
        self.line
            .wire
            .queue(Reply::RowDescription(RowDescription::new(columns.iter().enumerate().map(describe).collect())))
    }

    pub(super) fn complete(&mut self, tag: &str) -> Fallible {
        self.send_notices()?;
        self.line.wire.queue(Reply::CommandComplete(CommandComplete::new(tag.into())))
    }

    /// Sends up to `limit` rows. Returns whether that was all, and then has completed the command.
    pub(super) async fn send(
        &mut self,
        answer: &mut Answer,
        form: &(dyn Fn(usize) -> Form + Sync),
        limit: usize,
    ) -> Fallible<bool> {
        let Some(columns) = answer.columns.clone() else { return self.complete(&answer.tag).map(|()| true) };
        let (service, mut sent) = (self.line.service, 0);
        while sent < limit {
            let batch = match answer.unsent.take() {
                Some(batch) => Some(batch),
                None => self.line.attend(service.fetch(&mut answer.rows, &self.notices)).await?,
            };
            let Some(batch) = batch else { return self.complete(&format!("SELECT {sent}")).map(|()| true) };
            let count = batch.num_rows().min(limit - sent);
            answer.unsent = (count < batch.num_rows()).then(|| batch.slice(count, batch.num_rows() - count));
            self.queue_rows(&batch.slice(0, count), &columns, form)?;
            self.line.wire.flush_if_full().await?;
            sent += count;
        }
        Ok(false)
    }

    fn queue_rows(&mut self, rows: &RecordBatch, columns: &Fields, form: &dyn Fn(usize) -> Form) -> Fallible {
        let prepared = (0..columns.len())
            .map(|index| values::prepare(rows.column(index), columns[index].data_type(), form(index)));
        let prepared = prepared.collect::<Result<Vec<_>, _>>()?;
        let encoders = prepared.iter().enumerate().map(|(index, values)| Encoder::new(values, form(index)));
        let (encoders, mut cells) = (encoders.collect::<Result<Vec<_>, _>>()?, BytesMut::new());
        for row in 0..rows.num_rows() {
            encoders.iter().try_for_each(|encoder| encoder.put(row, &mut cells))?;
            self.line.wire.queue(Reply::DataRow(DataRow::new(cells.split(), encoders.len() as i16)))?;
        }
        Ok(())
    }
}
