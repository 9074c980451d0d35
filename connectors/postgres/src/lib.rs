//! PostgreSQL as a source. Internal: nothing here is a stable API.

mod compare;
mod connection;
mod pgoutput;
mod slot;
mod snapshot;
mod table;
mod types;

use std::{convert::Infallible, sync::Arc};

use async_trait::async_trait;
use freshet_api::{
    Error, OptionSpec, Options, Result,
    options::units,
    source::{Problem, TableName},
};
use freshet_database::{
    Database, Dialect, Layout, Listed, Snapshot, Verdict,
    settings::{DATABASE_NAME, DB, Settings},
};

pub use self::pgoutput::offline;
use self::{connection::Server, slot::Position, table::Table};

pub static POSTGRES: Database<Postgres> = Database::CONNECTOR;

const SCHEMA_NAME: OptionSpec = OptionSpec::with_default(
    "schema-name",
    "public",
    "The schema that `default` stands for, or for a declared source a regular expression.",
);
const SLOT_NAME: OptionSpec = OptionSpec::new(
    "slot.name",
    "A replication slot for all the pipelines that name it, which must then run in one process. By default each statement has its own.",
);
const PUBLICATION: OptionSpec = OptionSpec::new(
    "publication.name",
    "A publication, to which the tables that it lacks are added. By default one is created with the slot's name.",
);
const PUBLICATION_ALIAS: OptionSpec = OptionSpec::new("debezium.publication.name", "Stands for `publication.name`.");
const PLUGIN: OptionSpec = OptionSpec::with_default("decoding.plugin.name", "pgoutput", "Only `pgoutput`.");

pub struct Postgres {
    server: Server,
    default_schema: String,
    slot: Option<String>,
}

impl Postgres {
    fn publication<'a>(&'a self, slot: &'a str) -> &'a str {
        self.server.publication.as_deref().unwrap_or(slot)
    }
}

#[async_trait]
impl Dialect for Postgres {
    const NAMES: [&'static str; 2] = ["postgres", "postgres-cdc"];
    const DEFAULT_PORT: u16 = 5432;
    const HAS_SLOTS: bool = true;

    type Position = Position;
    type Info = Table;
    type Alteration = Infallible;
    type Reader = snapshot::Reader;
    type Log = pgoutput::Stream;

    fn options() -> Vec<&'static OptionSpec> {
        vec![&SCHEMA_NAME, &SLOT_NAME, &PUBLICATION, &PUBLICATION_ALIAS, &PLUGIN]
    }

    fn new(settings: &Settings, options: &Options) -> Result<Self> {
        options.required(&PLUGIN, |text| units::choice(text, &[("pgoutput", ())]))?;
        let slot = |text: &str| {
            let is_plain = text.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'_');
            let is_valid = is_plain && (1..64).contains(&text.len()) && !text.starts_with(|c: char| c.is_ascii_digit());
            is_valid.then(|| text.to_owned()).ok_or("up to 63 lower-case letters, digits and underscores".into())
        };
        // Beside a `database-name`, `db` can only be a schema.
        let (database, schema) = match (options.text(&DATABASE_NAME)?, options.text(&DB)?) {
            (Some(database), schema) => (database.clone(), schema.filter(|schema| *schema != database)),
            (None, database) => (database.unwrap_or_else(|| "postgres".into()), None),
        };
        Ok(Self {
            server: Server::new(settings, database, options.text(&PUBLICATION)?.or(options.text(&PUBLICATION_ALIAS)?)),
            default_schema: schema.map_or_else(|| Self::database_pattern(options), Ok)?,
            slot: options.optional(&SLOT_NAME, slot)?,
        })
    }

    fn address(&self) -> String {
        format!("{}/{}", self.server.settings.address(), self.server.database)
    }

    fn stands_for(&self, database: &str) -> Option<String> {
        let is_default = ["default", &self.server.database].iter().any(|name| name.eq_ignore_ascii_case(database));
        is_default.then(|| self.default_schema.clone())
    }

    fn database_pattern(options: &Options) -> Result<String> {
        options.required(&SCHEMA_NAME, |text| Ok(text.into()))
    }

    fn slot(&self) -> Option<&str> {
        self.slot.as_deref()
    }

    async fn databases(&self) -> Result<Vec<String>> {
        table::schemas(&self.server).await
    }

    async fn tables(&self) -> Result<Vec<Listed>> {
        table::list(&self.server).await
    }

    async fn describe(&self, tables: &[TableName]) -> Result<Vec<(TableName, Table)>> {
        table::describe(&self.server, &*self.server.shared().await?, tables).await
    }

    async fn problems(&self) -> Result<Vec<Problem>> {
        slot::problems(&self.server).await
    }

    async fn create_slot(&self, slot: &str) -> Result<()> {
        slot::create(&self.server, slot, self.publication(slot)).await
    }

    async fn publish(&self, slot: &str, tables: &[TableName]) -> Result<()> {
        slot::publish(&self.server, self.publication(slot), tables).await
    }

    async fn advance_slot(&self, slot: &str, position: &Position) -> Result<()> {
        slot::advance(&self.server, slot, position).await
    }

    async fn drop_slot(&self, slot: &str) -> Result<()> {
        slot::remove(&self.server, slot, self.server.publication.is_none()).await
    }

    async fn head(&self) -> Result<Position> {
        slot::head(&self.server).await
    }

    async fn check_position(&self, slot: &str, position: &Position) -> Result<()> {
        slot::check(&self.server, slot, position).await
    }

    async fn open_log(self: Arc<Self>, slot: &str, from: &Position) -> Result<pgoutput::Stream> {
        pgoutput::Stream::open(self, slot, from).await
    }

    async fn open_snapshot(&self, tables: &[TableName], readers: usize, is_followed: bool) -> Result<Snapshot<Self>> {
        snapshot::open(&self.server, tables, readers, is_followed).await
    }

    async fn are_in_order(&self, pairs: &[[String; 2]]) -> Result<Vec<bool>> {
        let tests: Vec<_> = pairs.iter().map(|[a, b]| format!("({a}) <= ({b})")).collect();
        let answers = self.server.ask(&format!("SELECT {}", tests.join(", "))).await?.concat();
        Some(answers.iter().map(|answer| answer == "t").collect::<Vec<_>>())
            .filter(|answers| answers.len() == pairs.len())
            .ok_or_else(|| Error::internal("a comparison without an answer"))
    }

    fn alter(_: &Table, alteration: &Infallible) -> Verdict<Table> {
        match *alteration {}
    }

    async fn compare(&self, name: &TableName, table: &Table, layout: Option<&Layout>) -> Result<Verdict<Table>> {
        let now = self.describe(std::slice::from_ref(name)).await?.pop();
        Ok(compare::verdict(table, now.map(|(_, now)| now), layout))
    }
}
