//! MySQL and MariaDB as a source. Internal: nothing here is a stable API.

mod alter;
mod binlog;
mod charset;
mod connection;
mod inspect;
mod position;
mod snapshot;
mod table;
mod values;

use std::sync::Arc;

use async_trait::async_trait;
use freshet_api::{
    OptionSpec, Options, Result, options,
    source::{Problem, TableName},
    types::same_names,
};
use freshet_database::{
    Database, Dialect, Layout, Listed, Snapshot, Verdict,
    settings::{DATABASE_NAME, DB, Settings},
};

pub use self::binlog::offline;
use self::{connection::Server, position::Position, table::Table};

pub static MYSQL: Database<MySql> = Database::CONNECTOR;

const SERVER_ID: OptionSpec = OptionSpec::new(
    "server-id",
    "The id that the log is read under, or a range such as `5400-5499`. No two readers of a server may have the same. By default it is random.",
);

pub struct MySql {
    server: Server,
    default_database: Option<String>,
    server_ids: Option<std::ops::RangeInclusive<u32>>,
}

#[async_trait]
impl Dialect for MySql {
    const NAMES: [&'static str; 2] = ["mysql", "mysql-cdc"];
    const DEFAULT_PORT: u16 = 3306;
    const HAS_SLOTS: bool = false;

    type Position = Position;
    type Info = Table;
    type Alteration = alter::Alteration;
    type Reader = snapshot::Reader;
    type Log = binlog::Binlog;

    fn options() -> Vec<&'static OptionSpec> {
        vec![&SERVER_ID]
    }

    fn new(settings: &Settings, options: &Options) -> Result<Self> {
        let range = |text: &str| {
            let (first, last) = text.split_once('-').unwrap_or((text, text));
            let ids = first.trim().parse().ok().zip(last.trim().parse().ok()).map(|(first, last)| first..=last);
            ids.filter(|ids| *ids.start() > 0 && !ids.is_empty())
                .ok_or("a number, or a range such as '5400-5499'".into())
        };
        Ok(Self {
            server: Server::new(settings),
            default_database: options.text(&DB)?.or(options.text(&DATABASE_NAME)?),
            server_ids: options.optional(&SERVER_ID, range)?,
        })
    }

    fn address(&self) -> String {
        self.server.settings.address()
    }

    fn stands_for(&self, database: &str) -> Option<String> {
        self.default_database.clone().filter(|_| database.eq_ignore_ascii_case("default"))
    }

    fn database_pattern(options: &Options) -> Result<String> {
        let named = options.text(&DB)?.map(|name| regex::escape(&name));
        options.text(&DATABASE_NAME)?.or(named).ok_or_else(|| options::missing(&DATABASE_NAME))
    }

    async fn databases(&self) -> Result<Vec<String>> {
        table::databases(&self.server).await
    }

    async fn tables(&self) -> Result<Vec<Listed>> {
        table::list(&self.server).await
    }

    async fn describe(&self, tables: &[TableName]) -> Result<Vec<(TableName, Table)>> {
        table::describe(&self.server, tables).await
    }

    async fn problems(&self) -> Result<Vec<Problem>> {
        inspect::problems(&self.server).await
    }

    async fn head(&self) -> Result<Position> {
        position::head(&self.server).await
    }

    async fn check_position(&self, _: &str, position: &Position) -> Result<()> {
        position::check(&self.server, position).await
    }

    async fn open_log(self: Arc<Self>, _: &str, from: &Position) -> Result<binlog::Binlog> {
        let ids = self.server_ids.clone().unwrap_or(1 << 30..=i32::MAX as u32);
        binlog::Binlog::open(&self.server, ids, from).await
    }

    async fn open_snapshot(&self, tables: &[TableName], readers: usize, is_followed: bool) -> Result<Snapshot<Self>> {
        snapshot::open(&self.server, tables, readers, is_followed).await
    }

    async fn are_in_order(&self, pairs: &[[String; 2]]) -> Result<Vec<bool>> {
        let tests: Vec<_> = pairs.iter().map(|[a, b]| format!("IF(({a}) <= ({b}), 'y', 'n')")).collect();
        let answer = self.server.ask(&format!("SELECT CONCAT({})", tests.join(", "))).await?.concat().concat();
        Ok(answer.chars().map(|letter| letter == 'y').collect())
    }

    fn alter(table: &Table, alteration: &alter::Alteration) -> Verdict<Table> {
        alteration.apply(table)
    }

    /// A key can go by many a statement, and the log shows it with the next rows.
    async fn compare(&self, _: &TableName, table: &Table, layout: Option<&Layout>) -> Result<Verdict<Table>> {
        Ok(match layout.is_some_and(|layout| !table.key.is_empty() && !same_names(&layout.marks, &table.key)) {
            true => Verdict::CopyAgain("has had its key changed".into()),
            false => Verdict::Follow(table.clone(), Vec::new()),
        })
    }
}
