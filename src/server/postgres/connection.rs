//! One client's conversation: its welcome, its messages in turn, and what can interrupt a statement.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use freshet_api::{Error, Result};
use pgwire::messages::{
    PgWireBackendMessage as Reply, PgWireFrontendMessage as Request,
    response::{ErrorResponse, NoticeResponse, ReadyForQuery, TransactionStatus},
    startup::{Authentication, BackendKeyData, ParameterStatus, SecretKey},
};
use tokio::time::Instant;

use super::{
    catalog::Catalog,
    chores::{Customs, FIXED},
    extended::Extended,
    failure::{self, CANCELLED, Failure, Fallible},
    login::{CELLS_AS_JSON, Canceller, DIRECTORY, Registry},
    wire::Wire,
};
use crate::{
    Session,
    server::{
        notices::Notices,
        service::{LARGEST_MESSAGE, Service},
    },
};

pub struct Connection<'a> {
    pub(super) line: Line<'a>,
    pub(super) session: Session,
    /// What `DISCARD ALL` goes back to.
    pub(super) first_session: Session,
    pub(super) customs: Customs,
    pub(super) extended: Extended,
    pub(super) catalog: Option<Catalog>,
    pub(super) notices: Notices,
    /// `psql` sends a statement set one statement at a time.
    pub(super) open_set: String,
    pub(super) directory: Option<PathBuf>,
    /// Whether the client is Freshet's own.
    pub(super) is_native: bool,
}

/// The client, and all that can end the wait for a statement.
pub(super) struct Line<'a> {
    pub service: &'a Service,
    pub wire: Wire,
    canceller: Canceller,
    deadline: Option<Instant>,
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
        self.restart_timeout();
    }

    pub(super) fn restart_timeout(&mut self) {
        self.line.deadline = self.customs.timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    }

    pub(super) fn send_notices(&mut self) -> Fallible {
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
}
