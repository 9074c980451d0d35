//! Positions in the write-ahead log, and the slots and publications through which it is read.

use std::{fmt, time::Duration};

use freshet_api::{
    Error, Result,
    source::{Lag, Problem, TableName},
};
use freshet_database::{LogPosition, RESNAPSHOT};
use pgwire_replication::Lsn;
use serde::{Deserialize, Serialize};

use crate::{
    connection::{Server, quote, text_literal},
    table::sql_name,
};

/// How long a slot may stay in use by a reader that has just ended.
pub const HANDOVER: Duration = Duration::from_secs(5);

/// It has the transactions whose commit record starts before it.
#[derive(Clone, Copy, PartialEq, PartialOrd, Serialize, Deserialize)]
pub struct Position(pub u64);

impl Position {
    pub fn parse(text: &str) -> Result<Self> {
        let unreadable = |_| Error::new(format!("the server gives a position that cannot be read: `{text}`"));
        Lsn::parse(text).map(|lsn| Self(lsn.as_u64())).map_err(unreadable)
    }
}

impl fmt::Display for Position {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        Lsn(self.0).fmt(out)
    }
}

impl LogPosition for Position {
    fn covers(&self, other: &Self) -> bool {
        self >= other
    }

    fn is_linear(&self) -> bool {
        true
    }

    fn lag_behind(&self, head: &Self) -> Lag {
        Lag::Bytes(head.0.saturating_sub(self.0))
    }
}

/// Only what is on disk is sent, so a commit that has not waited for that is flushed by one that does.
pub async fn head(server: &Server) -> Result<Position> {
    let sql = "SELECT pg_logical_emit_message(true, 'freshet', '') WHERE pg_current_wal_insert_lsn() - pg_current_wal_flush_lsn() > 40
               OR (pg_current_wal_insert_lsn() > pg_current_wal_flush_lsn() AND (pg_current_wal_flush_lsn() - '0/0') % 8192 > 0)";
    server.ask(sql).await?;
    Position::parse(&server.ask("SELECT pg_current_wal_flush_lsn()").await?.concat().concat())
}

/// How far it has been acknowledged, unless it is of no more use, and whether it is being read.
async fn state(server: &Server, slot: &str) -> Result<Option<(Option<Position>, bool)>> {
    let sql = format!(
        "SELECT confirmed_flush_lsn, wal_status, active, plugin = 'pgoutput' AND database = current_database()
         FROM pg_replication_slots WHERE slot_name = {}",
        text_literal(slot)
    );
    match &server.ask(&sql).await?.concat()[..] {
        [confirmed, status, active, fits] if fits == "t" => {
            Ok(Some((Position::parse(confirmed).ok().filter(|_| status != "lost"), active == "t")))
        }
        [] => Ok(None),
        _ => Err(Error::new(format!("the slot `{slot}` is of another database or plugin"))
            .hint("choose another 'slot.name'")),
    }
}

/// Waits for a reader that is on its way out. Returns `None` if there is no such slot, and else whether it is free.
async fn released(server: &Server, slot: &str, patience: Duration) -> Result<Option<bool>> {
    let began = tokio::time::Instant::now();
    loop {
        match state(server, slot).await? {
            Some((_, true)) if began.elapsed() < patience => tokio::time::sleep(Duration::from_millis(20)).await,
            state => return Ok(state.map(|(_, is_active)| !is_active)),
        }
    }
}

pub async fn check(server: &Server, slot: &str, position: &Position) -> Result<()> {
    let what = match state(server, slot).await? {
        None => "is gone".into(),
        Some((None, _)) => "has lost its log".into(),
        Some((Some(confirmed), _)) if confirmed > *position => format!("has moved on to {confirmed}"),
        Some(_) if head(server).await? < *position => "is of a log that ends earlier".into(),
        Some(_) => return Ok(()),
    };
    Err(Error::new(format!("the replication slot `{slot}` {what}, so the changes since {position} are lost"))
        .hint(RESNAPSHOT))
}

pub async fn create(server: &Server, slot: &str, publication: &str) -> Result<()> {
    // The log is decoded under the catalog of its own time, so the publication has to be older than the slot.
    if server
        .ask(&format!("SELECT 1 FROM pg_publication WHERE pubname = {}", text_literal(publication)))
        .await?
        .is_empty()
    {
        if state(server, slot).await?.is_some() {
            return Err(Error::new(format!("the slot `{slot}` exists, and the publication `{publication}` does not"))
                .hint("name the one that it was read with in 'publication.name', choose another 'slot.name', or drop the slot"));
        }
        server
            .ask(&format!("CREATE PUBLICATION {} WITH (publish_via_partition_root = true)", quote(publication)))
            .await?;
    }
    match state(server, slot).await? {
        Some((Some(_), _)) => return Ok(()),
        // One that a killed process was still creating, or one that has lost its log.
        Some((None, _)) => remove(server, slot, false).await?,
        None => {}
    }
    // It waits for the transactions that are running, which would hold up the shared connection.
    let sql = format!("SELECT pg_create_logical_replication_slot({}, 'pgoutput')", text_literal(slot));
    server.after_transactions(server.ask_on(&server.connect().await?, &sql)).await.map(drop)
}

pub async fn publish(server: &Server, publication: &str, tables: &[TableName]) -> Result<()> {
    let sql = format!(
        "SELECT schemaname, tablename FROM pg_publication_tables WHERE pubname = {}",
        text_literal(publication)
    );
    let published = server.ask(&sql).await?;
    let lacks = |name: &&TableName| !published.iter().any(|row| row[0] == name.database && row[1] == name.table);
    let lacking: Vec<_> = tables.iter().filter(lacks).map(|name| format!("ONLY {}", sql_name(name))).collect();
    if lacking.is_empty() {
        return Ok(());
    }
    let sql = format!("ALTER PUBLICATION {} ADD TABLE {}", quote(publication), lacking.join(", "));
    server.ask_on(&server.connect().await?, &sql).await.map(drop)
}

pub async fn advance(server: &Server, slot: &str, position: &Position) -> Result<()> {
    let sql = format!(
        "SELECT pg_replication_slot_advance(slot_name, '{position}') FROM pg_replication_slots
         WHERE slot_name = {} AND confirmed_flush_lsn < '{position}' AND NOT active AND wal_status <> 'lost'",
        text_literal(slot)
    );
    released(server, slot, HANDOVER / 10).await?;
    server.ask(&sql).await.map(drop)
}

/// A reader that still has it is of a pipeline that has been dropped, and is ended.
pub async fn remove(server: &Server, slot: &str, with_publication: bool) -> Result<()> {
    let own = format!("FROM pg_replication_slots WHERE slot_name = {}", text_literal(slot));
    if released(server, slot, HANDOVER / 5).await? == Some(false) {
        server.ask(&format!("SELECT pg_terminate_backend(active_pid) {own}")).await?;
        released(server, slot, HANDOVER).await?;
    }
    server.ask(&format!("SELECT pg_drop_replication_slot(slot_name) {own}")).await?;
    if with_publication {
        server.ask(&format!("DROP PUBLICATION IF EXISTS {}", quote(slot))).await?;
    }
    Ok(())
}

pub async fn problems(server: &Server) -> Result<Vec<Problem>> {
    let publication = server.publication.as_deref();
    let sql = format!(
        "SELECT current_setting('server_version_num')::int < 140000, pg_is_in_recovery(), current_setting('wal_level') <> 'logical',
           NOT (rolsuper OR rolreplication OR EXISTS (SELECT FROM pg_roles WHERE rolname = 'rds_replication' AND pg_has_role(oid, 'MEMBER'))),
           pubname IS NULL AND NOT has_database_privilege(current_database(), 'CREATE'),
           NOT (pubinsert AND pubupdate AND pubdelete AND pubtruncate)
         FROM pg_roles LEFT JOIN pg_publication ON pubname = {} WHERE rolname = current_user",
        publication.map_or("NULL".into(), text_literal)
    );
    let (user, database, publication) =
        (quote(&server.settings.user), quote(&server.database), quote(publication.unwrap_or_default()));
    let problems = [
        Problem::fatal("its version is too old", "upgrade to PostgreSQL 14"),
        Problem::fatal("it is a standby", "connect to the primary"),
        Problem::fatal("wal_level is not logical", "ALTER SYSTEM SET wal_level = logical; -- and restart it"),
        Problem::fatal("the role may not replicate", format!("ALTER ROLE {user} REPLICATION;")),
        Problem::fatal(
            "the role may not create a publication",
            format!("GRANT CREATE ON DATABASE {database} TO {user};"),
        ),
        Problem::fatal(
            "the publication leaves some kinds of change out",
            format!("ALTER PUBLICATION {publication} SET (publish = 'insert, update, delete, truncate');"),
        ),
    ];
    Ok(problems
        .into_iter()
        .zip(server.ask(&sql).await?.concat())
        .filter_map(|(problem, holds)| (holds == "t").then_some(problem))
        .collect())
}
