//! One pipeline's read of one server.
//!
//! At the end of each transaction, the pipeline has exactly the rows that it has copied so far, as they are at that
//! position of the log. Changes of rows that it has not copied yet are passed over, since the copy will have them.

mod copy;
mod log;
mod window;

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use freshet_api::{
    Error, Result,
    change::TableChange,
    progress::Advance,
    source::{Event, Lag, Outlet, ReadRequest, Start, TableFilter, TableName},
};
use tokio::time::Instant;

use self::{log::Reception, window::Window};
use crate::{
    Dialect, Layout, TableInfo, Verdict,
    chunk::NoticeChunk,
    hub::Hub,
    server::{Server, Survey},
    state::{Cursor, Phase, Splits, TableState},
};

/// How often the server's tables are listed.
const POLL: Duration = Duration::from_secs(1);
/// After this many snapshots in a row that copied nothing, the read fails.
const MOST_TRIES: u32 = 200;

pub(crate) struct Follower<D: Dialect> {
    server: Arc<Server<D>>,
    hub: Arc<Hub<D>>,
    filter: TableFilter,
    outlet: Outlet,
    splits: Splits,
    needs_total_order: bool,
    cursor: Cursor<D::Position>,
    tables: BTreeMap<TableName, TableState<D::Info>>,
    reception: Reception<D>,
    /// The layout of each table's last rows in the log.
    layouts: HashMap<TableName, Arc<Layout>>,
    /// While a snapshot waits for the log to reach it.
    window: Option<Window>,
    /// Whether anything has been sent since the position last was.
    has_sent: bool,
    /// When what it knows of its tables last changed. An older listing could contradict that.
    changed_at: Instant,
}

/// Where a read starts.
pub(crate) struct Beginning<D: Dialect> {
    pub hub: Arc<Hub<D>>,
    pub splits: Splits,
    pub position: D::Position,
    /// `None` for a pipeline that is new to the server.
    pub beyond: Option<Vec<(TableName, u64)>>,
}

impl<D: Dialect> Follower<D> {
    pub async fn run(
        server: Arc<Server<D>>,
        filter: TableFilter,
        beginning: Beginning<D>,
        request: ReadRequest,
        outlet: Outlet,
    ) -> Result<()> {
        let Beginning { hub, splits, position, beyond } = beginning;
        let skips_snapshot = beyond.is_none() && request.start == Start::Configured && server.settings.skips_snapshot;
        let mut this = Self {
            cursor: Cursor { slot: hub.slot.clone(), position, beyond: beyond.unwrap_or_default() },
            tables: splits.tables::<D>(&request.progress)?,
            needs_total_order: request.needs_total_order,
            reception: Reception::default(),
            layouts: HashMap::new(),
            window: None,
            has_sent: false,
            changed_at: Instant::now(),
            server,
            hub,
            filter,
            outlet,
            splits,
        };
        // A table that the pattern no longer matches misses its changes, which matters if it matches again.
        let unmatched = this.tables.values().filter(|table| !(this.filter)(&table.name) && !table.is_set_aside);
        for table in unmatched.cloned().collect::<Vec<_>>() {
            this.put(table.set_aside(), Vec::new()).await?;
        }
        if skips_snapshot {
            this.start_at_the_end().await?;
        }
        this.follow(request.follow).await
    }

    async fn start_at_the_end(&mut self) -> Result<()> {
        let wanted = self.wanted(&*self.server.survey(Instant::now(), false).await?);
        self.hub.publish(&wanted).await?;
        let mut advance = Advance::new();
        for (name, info) in self.server.dialect.describe(&wanted).await? {
            let table = TableState::new(name, Phase::Followed, Arc::new(info));
            advance.extend(self.splits.of_table(&table)?);
            self.tables.insert(table.name.clone(), table);
        }
        self.cursor.position = self.server.dialect.head().await?;
        advance.extend(self.splits.of_cursor(&self.cursor)?);
        self.outlet.send(Event::Progress(advance)).await;
        Ok(())
    }

    async fn follow(&mut self, has_no_end: bool) -> Result<()> {
        let (mut not_before, mut tries) = (Instant::now(), 0);
        loop {
            let survey =
                self.server.survey(not_before.max(self.changed_at), not_before > self.changed_at + POLL).await?;
            self.advance_to(&survey.head).await?;
            if survey.taken_at >= self.changed_at {
                self.compare_with(&survey).await?;
            }
            let wanted = self.wanted(&survey);
            if let Some(first) = wanted.first() {
                tries = if self.copy(&wanted).await? { 0 } else { tries + 1 };
                self.changed_at = Instant::now();
                if tries == MOST_TRIES {
                    return Err(Error::transient(format!(
                        "`{first}` is locked, or changes at every moment at which a snapshot begins"
                    ))
                    .hint(
                        "end what locks it; if it has no primary key, give it one or pause its writers for a moment",
                    ));
                }
            } else if has_no_end || survey.taken_at >= self.changed_at {
                self.outlet.send(Event::Lag(Lag::Records(0))).await;
                if !has_no_end {
                    return Ok(());
                }
                not_before = Instant::now();
                self.follow_until(not_before + POLL).await?;
            }
        }
    }

    /// The tables that are still to be copied. One that is half done comes first.
    fn wanted(&self, survey: &Survey<D>) -> Vec<TableName> {
        let phase = |name: &TableName| self.tables.get(name).map(|table| &table.phase);
        let names = survey.tables.iter().map(|table| &table.name);
        let mut wanted: Vec<_> =
            names.filter(|name| phase(name) != Some(&Phase::Followed) && (self.filter)(name)).cloned().collect();
        wanted.sort_by_key(|name| !matches!(phase(name), Some(Phase::Copying(_))));
        wanted
    }

    /// Finds the DDL that a log does not carry, even where no row has followed it.
    async fn compare_with(&mut self, survey: &Survey<D>) -> Result<()> {
        let is_watched = |table: &&TableState<D::Info>| table.info.stamp().is_some() && table.phase != Phase::Gone;
        let mut unseen: BTreeMap<_, _> =
            self.tables.values().filter(is_watched).map(|table| (&table.name, table)).collect();
        let mut altered = Vec::new();
        for listed in survey.tables.iter() {
            let known = unseen.remove(&listed.name).filter(|table| table.phase != Phase::Stale);
            altered.extend(known.filter(|table| table.info.stamp() != listed.stamp.as_deref()).cloned());
        }
        let gone: Vec<_> = unseen.into_values().filter(|table| (self.filter)(&table.name)).cloned().collect();
        for table in gone {
            self.note_drop(table).await?;
        }
        for table in altered {
            let verdict = self.server.dialect.compare(&table.name, &table.info, None).await?;
            self.advance_to(&self.server.dialect.head().await?).await?;
            // Otherwise rows have shown the change meanwhile, or a later one.
            if self.tables.get(&table.name) == Some(&table) {
                self.carry_out(table, verdict).await?;
            }
        }
        self.send_position().await
    }

    async fn carry_out(&mut self, table: TableState<D::Info>, verdict: Verdict<D::Info>) -> Result<()> {
        match verdict {
            Verdict::Follow(info, changes) if changes.is_empty() && info == *table.info => Ok(()),
            Verdict::Follow(info, changes) if changes.is_empty() || table.phase == Phase::Followed => {
                self.put(TableState { info: Arc::new(info), ..table }, changes).await
            }
            Verdict::Follow(..) => self.note_stale(table, "was altered while it was being copied").await,
            Verdict::CopyAgain(what) => self.note_stale(table, &what).await,
        }
    }

    async fn note_stale(&mut self, table: TableState<D::Info>, what: &str) -> Result<()> {
        if table.phase != Phase::Stale {
            tracing::info!("`{}` {what}, so it is copied again", table.name);
        }
        self.put(TableState { phase: Phase::Stale, ..table }, Vec::new()).await
    }

    async fn note_drop(&mut self, table: TableState<D::Info>) -> Result<()> {
        let changes = if table.phase == Phase::Gone { Vec::new() } else { vec![TableChange::DropTable] };
        // The rows of a stale table must still go if another takes its name.
        let is_news = !(table.phase == Phase::Gone || table.is_set_aside) || table.info.stamp().is_none();
        let table = match table.phase {
            Phase::Stale => table.set_aside(),
            _ => TableState { phase: Phase::Gone, ..table },
        };
        if is_news { self.put(table, changes).await } else { Ok(()) }
    }

    /// Sends a table's new state, with what that means for its rows.
    async fn put(&mut self, table: TableState<D::Info>, changes: Vec<TableChange>) -> Result<()> {
        let mut after = self.splits.of_cursor(&self.cursor)?;
        after.extend(self.splits.of_table(&table)?);
        let place = format!("{} after {}", table.name, self.cursor.position);
        let notice = NoticeChunk { table: table.name.clone(), changes, place, advances: [Advance::new(), after] };
        self.tables.insert(table.name.clone(), table);
        self.changed_at = Instant::now();
        self.send(notice).await;
        Ok(())
    }

    async fn send(&mut self, chunk: impl freshet_api::source::Chunk + 'static) {
        self.has_sent = true;
        self.outlet.send(Event::Records(Arc::new(chunk))).await;
    }

    /// Marks the end of a transaction, at which the pipeline may commit.
    async fn send_position(&mut self) -> Result<()> {
        if self.cursor.beyond.is_empty() {
            let advance = self.splits.of_cursor(&self.cursor)?;
            let event = if std::mem::take(&mut self.has_sent) { Event::Progress } else { Event::Idle };
            self.outlet.send(event(advance)).await;
        }
        Ok(())
    }
}
