//! A database of its own for each test.

use std::{
    collections::HashMap,
    sync::atomic::{AtomicUsize, Ordering},
};

use mysql_async::prelude::Queryable;
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use crate::{services::Private, support::*};

enum Client {
    MySql(mysql_async::Conn),
    Postgres(tokio_postgres::Client),
}

pub struct Connection {
    client: Client,
    runtime: Runtime,
    prefix: String,
}

impl Connection {
    /// `@` in front of a name stands for what makes it the test's own. Returns the first column.
    pub fn try_run(&mut self, sql: &str) -> Result<Vec<String>, String> {
        let sql = sql.replace("@@", "\0").replace('@', &self.prefix).replace('\0', "@");
        match &mut self.client {
            Client::MySql(client) => self
                .runtime
                .block_on(async {
                    let (mut result, mut values) = (client.query_iter(sql).await?, Vec::new());
                    while !result.is_empty() {
                        values.extend(
                            result.map(|row| row.get::<Option<String>, _>(0).flatten().unwrap_or_default()).await?,
                        );
                    }
                    result.drop_result().await.map(|()| values)
                })
                .map_err(|error: mysql_async::Error| error.to_string()),
            Client::Postgres(client) => {
                let messages =
                    self.runtime.block_on(client.simple_query(&sql)).map_err(|error| format!("{error:?}"))?;
                let first = |message| match message {
                    tokio_postgres::SimpleQueryMessage::Row(row) => Some(row.get(0).unwrap_or_default().to_owned()),
                    _ => None,
                };
                Ok(messages.into_iter().filter_map(first).collect())
            }
        }
    }

    #[track_caller]
    pub fn run(&mut self, sql: &str) -> Vec<String> {
        self.try_run(sql).unwrap_or_else(|error| panic!("{error}\n{}", freshet_api::error::excerpt(sql)))
    }
}

/// It has the database, or in Postgres the schema, `@app`, which is the default one.
pub struct Server {
    pub kind: &'static str,
    pub prefix: String,
    variables: HashMap<String, String>,
    private: Option<Private>,
}

impl Server {
    pub fn new(kind: &'static str) -> Self {
        Self::with(kind, std::env::vars().collect(), None)
    }

    pub fn private(&self) -> Self {
        let private = Private::start(self.kind);
        Self::with(self.kind, private.variables(), Some(private))
    }

    fn with(kind: &'static str, variables: HashMap<String, String>, private: Option<Private>) -> Self {
        static CREATED: AtomicUsize = AtomicUsize::new(0);
        let prefix = format!("t{}_{}_", std::process::id(), CREATED.fetch_add(1, Ordering::Relaxed));
        let server = Self { kind, prefix, variables, private };
        let mut first = server.connect_to(server.is_postgres().then(|| "postgres".into())).unwrap();
        first.run("CREATE DATABASE @app");
        if server.is_postgres() {
            server.run("CREATE SCHEMA @app");
        }
        server
    }

    pub fn is_postgres(&self) -> bool {
        self.kind == "postgres"
    }

    /// The first for MySQL and MariaDB.
    pub fn either<T>(&self, mysql: T, postgres: T) -> T {
        if self.is_postgres() { postgres } else { mysql }
    }

    pub fn variable(&self, suffix: &str) -> &str {
        self.variables
            .get(&format!("FRESHET_TEST_{}_{suffix}", self.kind.to_uppercase()))
            .expect("run this through scripts/test")
    }

    fn connect_to(&self, database: Option<String>) -> Result<Connection, String> {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let (port, password) = (self.variable("PORT"), self.variable("PASSWORD"));
        let url = format!("://freshet:{password}@127.0.0.1:{port}/{}", database.unwrap_or_default());
        let client = runtime.block_on(async {
            if !self.is_postgres() {
                let connection = mysql_async::Conn::from_url(format!("mysql{url}?prefer_socket=false")).await;
                return connection.map(Client::MySql).map_err(|error| error.to_string());
            }
            let url = format!("postgres{url}?options=-c%20search_path%3D{}app", self.prefix);
            let (client, connection) =
                tokio_postgres::connect(&url, tokio_postgres::NoTls).await.map_err(|error| error.to_string())?;
            tokio::spawn(connection);
            Ok(Client::Postgres(client))
        })?;
        Ok(Connection { client, runtime, prefix: self.prefix.clone() })
    }

    pub fn try_connect(&self) -> Result<Connection, String> {
        self.connect_to(Some(format!("{}app", self.prefix)))
    }

    pub fn connect(&self) -> Connection {
        self.try_connect().unwrap()
    }

    #[track_caller]
    pub fn run(&self, sql: &str) -> Vec<String> {
        self.connect().run(sql)
    }

    pub fn restart(&self) {
        self.private.as_ref().unwrap().restart();
        eventually(|| self.try_connect().is_ok());
    }

    pub fn crash(&self) {
        self.private.as_ref().unwrap().crash();
        eventually(|| self.try_connect().is_ok());
    }

    /// Restarts MySQL or MariaDB with more lines in its configuration.
    pub fn restart_with(&self, lines: &str) {
        let path = self.private.as_ref().unwrap().folder().join("my.cnf");
        std::fs::write(&path, std::fs::read_to_string(&path).unwrap() + lines).unwrap();
        self.restart();
    }

    /// The numbers from 1 to `count`, as the column `n` of a table.
    pub fn numbers(&self, count: u32) -> String {
        let digits = "(SELECT 0 d UNION SELECT 1 UNION SELECT 2 UNION SELECT 3 UNION SELECT 4 UNION SELECT 5 UNION SELECT 6 UNION SELECT 7 UNION SELECT 8 UNION SELECT 9)";
        let places = 0..=count.ilog10();
        let sum: String = places.clone().map(|place| format!(" + t{place}.d * {}", 10u32.pow(place))).collect();
        let tables: Vec<_> = places.map(|place| format!("{digits} t{place}")).collect();
        format!("(SELECT 1{sum} AS n FROM {} WHERE 1{sum} <= {count}) numbers", tables.join(", "))
    }

    pub fn options(&self) -> String {
        let (port, password) = (self.variable("PORT"), self.variable("PASSWORD"));
        format!(
            "hostname = '127.0.0.1', port = {port}, username = freshet, password = '{password}', 'database-name' = {}app",
            self.prefix
        )
    }

    /// Creates the catalog `src`, with more `options` if any.
    pub fn catalog(&self, options: &str) -> String {
        let (kind, own) = (self.either("mysql", "postgres"), self.options());
        let schema = self.either(String::new(), format!("'schema-name' = {}app,", self.prefix));
        format!("CREATE OR REPLACE CATALOG src WITH (type = {kind}, {own}, {schema} {options});")
    }

    /// Mirrors `source` into `t`, with more `options` for the catalog if any.
    pub fn mirror(&self, source: &str, options: &str) -> String {
        let source = source.replace('@', &self.prefix);
        format!(
            "{} CREATE TABLE IF NOT EXISTS t WITH ('checkpoint.interval' = '50ms') AS TABLE src.{source};",
            self.catalog(options)
        )
    }

    pub fn slots(&self) -> Vec<String> {
        self.run("SELECT slot_name FROM pg_replication_slots WHERE database = current_database() AND NOT temporary")
    }
}

/// Other tests need the slots.
impl Drop for Server {
    fn drop(&mut self) {
        if self.is_postgres()
            && self.private.is_none()
            && let Ok(mut connection) = self.try_connect()
        {
            let idle = "FROM pg_replication_slots WHERE database = current_database() AND NOT active";
            let _ = connection.try_run(&format!("SELECT pg_drop_replication_slot(slot_name) {idle}"));
        }
    }
}

#[track_caller]
pub fn assert_verifies(project: &Project, table: &str) {
    assert_eq!(project.rows(&format!("VERIFY TABLE {table}")), json!([["ok", 0, 0]]));
}

pub fn all_rows(project: &Project) -> Value {
    project.rows("SELECT * FROM t ORDER BY id")
}
