//! What a kind of server implements.

use std::{fmt::Display, sync::Arc};

use async_trait::async_trait;
use freshet_api::{
    OptionSpec, Options, Result,
    change::TableChange,
    source::{Lag, Problem, TableName},
};
use serde::{Serialize, de::DeserializeOwned};
use tokio::sync::mpsc;

use crate::{Collector, Layout, Rows, settings::Settings};

/// A set of committed transactions.
pub trait LogPosition: Clone + PartialEq + Display + Serialize + DeserializeOwned + Send + Sync + 'static {
    /// Whether it has every transaction that `other` has.
    fn covers(&self, other: &Self) -> bool;

    /// Whether a log can pass it without stopping at it, and yet have sent no transaction beyond it.
    fn is_linear(&self) -> bool;

    fn lag_behind(&self, head: &Self) -> Lag;
}

/// What the server's catalog says of a table. It is stored with the table's progress, and follows the log.
pub trait TableInfo: Clone + PartialEq + Serialize + DeserializeOwned + Send + Sync + 'static {
    fn layout(&self) -> Result<Arc<Layout>>;

    fn key(&self) -> &[String];

    /// Whether it can be read in ranges of its key.
    fn is_ordered(&self) -> bool;

    /// A value of a key column in SQL, such that the server compares it as it does the column. Bytes are in hex.
    fn literal(&self, column: &str, value: &str) -> Result<String>;

    /// As [`Listed::stamp`].
    fn stamp(&self) -> Option<&str> {
        None
    }

    /// Why its changes cannot be followed, or not all of them.
    fn problems(&self, name: &TableName) -> Vec<Problem>;
}

#[derive(Clone)]
pub struct Listed {
    pub name: TableName,
    /// Where the log has no DDL: something that differs once the table has been altered.
    pub stamp: Option<String>,
}

/// What a change of a table's definition means for its copy.
pub enum Verdict<Info> {
    Follow(Info, Vec<TableChange>),
    /// Its rows may have changed in a way that the log does not show. This says what happened to it.
    CopyAgain(String),
}

/// Some of a table's rows. Each bound has a value for each column of the key.
#[derive(Clone, Default)]
pub struct Selection {
    pub after: Option<Vec<String>>,
    pub through: Option<Vec<String>>,
    /// Only the key of the row that has this many before it.
    pub key_at: Option<u64>,
}

/// The database as of one moment. It has all transactions of `low`, and none beyond `high`.
pub struct Snapshot<D: Dialect> {
    pub readers: Vec<D::Reader>,
    /// `None` for one that no log follows.
    pub window: Option<[D::Position; 2]>,
    pub tables: Vec<(TableName, D::Info)>,
}

#[async_trait]
pub trait Reader<Info>: Send + 'static {
    /// Sends the rows, in the order of the key if the table has one that is ordered. Returns `false` if the table has
    /// been altered since the snapshot began, and so cannot be read in it.
    async fn read(
        &mut self,
        name: &TableName,
        table: &Info,
        rows: &Selection,
        out: &mpsc::Sender<Rows>,
    ) -> Result<bool>;
}

#[async_trait]
pub trait Log<D: Dialect>: Send {
    type Message: Send;

    /// It can be cancelled without losing a message.
    async fn receive(&mut self) -> Result<Self::Message>;

    async fn decode(&mut self, message: Self::Message, out: &mut Collector<D>) -> Result<()>;

    /// Lets the server forget what comes before.
    fn acknowledge(&mut self, _position: &D::Position) {}
}

/// One server. Making one touches nothing outside the process.
#[async_trait]
pub trait Dialect: Sized + Send + Sync + 'static {
    /// The `type` of a catalog, and the `connector` of a table.
    const NAMES: [&'static str; 2];
    const DEFAULT_PORT: u16;
    /// Whether the server keeps its log for named readers, each of which only one connection can be.
    const HAS_SLOTS: bool;

    type Position: LogPosition;
    type Info: TableInfo;
    /// A statement in the log that alters a table.
    type Alteration: Send + Sync + 'static;
    type Reader: Reader<Self::Info>;
    type Log: Log<Self>;

    fn options() -> Vec<&'static OptionSpec>;

    fn new(settings: &Settings, options: &Options) -> Result<Self>;

    /// Tells it from any other server that a pipeline could read beside it.
    fn address(&self) -> String;

    /// The database that a name stands for, where that is another.
    fn stands_for(&self, database: &str) -> Option<String>;

    /// The option that holds a pattern for the databases of a declared source.
    fn database_pattern(options: &Options) -> Result<String>;

    /// The slot that the options name.
    fn slot(&self) -> Option<&str> {
        None
    }

    async fn databases(&self) -> Result<Vec<String>>;

    async fn tables(&self) -> Result<Vec<Listed>>;

    /// Leaves out those that do not exist.
    async fn describe(&self, tables: &[TableName]) -> Result<Vec<(TableName, Self::Info)>>;

    /// What keeps its log from being followed, apart from the tables.
    async fn problems(&self) -> Result<Vec<Problem>>;

    /// Makes the server keep its log for `slot`, from now on if it does not yet.
    async fn create_slot(&self, _slot: &str) -> Result<()> {
        Ok(())
    }

    /// Makes the log of `slot` carry the changes of `tables`.
    async fn publish(&self, _slot: &str, _tables: &[TableName]) -> Result<()> {
        Ok(())
    }

    /// As [`Log::acknowledge`], while nothing reads the slot.
    async fn advance_slot(&self, _slot: &str, _position: &Self::Position) -> Result<()> {
        Ok(())
    }

    async fn drop_slot(&self, _slot: &str) -> Result<()> {
        Ok(())
    }

    /// A position with all that has been committed.
    async fn head(&self) -> Result<Self::Position>;

    /// Fails unless the log can still be read from `position`.
    async fn check_position(&self, slot: &str, position: &Self::Position) -> Result<()>;

    async fn open_log(self: Arc<Self>, slot: &str, from: &Self::Position) -> Result<Self::Log>;

    /// Unless it `is_followed`, all its readers see the same rows.
    async fn open_snapshot(&self, tables: &[TableName], readers: usize, is_followed: bool) -> Result<Snapshot<Self>>;

    /// For each pair of lists of literals, whether the first comes no later than the second.
    async fn are_in_order(&self, pairs: &[[String; 2]]) -> Result<Vec<bool>>;

    fn alter(table: &Self::Info, alteration: &Self::Alteration) -> Verdict<Self::Info>;

    /// What no statement in the log has said: how a table has changed by the time of rows with `layout`, or without one, by now.
    async fn compare(
        &self,
        name: &TableName,
        table: &Self::Info,
        layout: Option<&Layout>,
    ) -> Result<Verdict<Self::Info>>;
}
