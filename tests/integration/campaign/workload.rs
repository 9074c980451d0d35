//! What is written to Kafka and MySQL, the tables that follow it, and what those must then hold.

use std::{collections::BTreeMap, time::Duration};

use rdkafka::{
    ClientConfig,
    admin::{AdminClient, AdminOptions, NewTopic, TopicReplication},
    producer::{BaseProducer, BaseRecord, Producer},
};
use serde_json::{Value, json};

use crate::{
    databases::server::{Connection, Server},
    support::*,
};

const TOPICS: [&str; 2] = ["clicks", "items"];
const PARTITIONS: u64 = 3;
const FIRST_ACCOUNTS: u64 = 2000;

/// A client creates these, so only the catalog remembers them.
pub const DERIVED: &str = "
    CREATE TABLE receipts (id INT);
    CREATE DYNAMIC TABLE balances WITH (freshness = upstream, auto_refresh_mode = incremental) AS
    SELECT region AS id, count(*) AS accounts, sum(cents) AS cents, max(cents) AS most FROM accounts GROUP BY region;
    CREATE DYNAMIC TABLE sales WITH (freshness = upstream, auto_refresh_mode = incremental) AS
    SELECT region AS id, count(*) AS clicks, sum(price) AS price
    FROM clicks JOIN accounts ON account = accounts.id JOIN items ON item = items.id GROUP BY region;
    CREATE DYNAMIC TABLE report WITH (freshness = '1 second', auto_refresh_mode = incremental) AS
    SELECT b.id, cents, price FROM balances b LEFT JOIN sales s ON b.id = s.id";

pub struct Workload<'a> {
    dice: Dice,
    mysql: &'a Server,
    connection: Option<Connection>,
    producer: BaseProducer,
    sent: i64,
    pub steps: u64,
    /// Each with its account and its item.
    clicks: Vec<[i64; 3]>,
    bad_clicks: Vec<String>,
    prices: BTreeMap<i64, i64>,
}

pub fn pipelines(mysql: &Server, broker: &str) -> String {
    let follow = |name: &str, key: &str, source: &str| {
        format!("CREATE TABLE IF NOT EXISTS {name} {key} WITH ('checkpoint.interval' = '200ms') AS TABLE {source};")
    };
    [
        mysql.catalog("'scan.incremental.snapshot.chunk.size' = 100"),
        format!("CREATE CATALOG IF NOT EXISTS k WITH (type = kafka, 'properties.bootstrap.servers' = '{broker}', format = json);"),
        follow("clicks", "", "k.default.clicks"),
        follow("items", KEY, "k.default.items /*+ OPTIONS(format = 'debezium-json') */"),
        follow("accounts", "", "src.default.accounts"),
        follow("entries", "", "src.default.entries"),
    ]
    .join("\n")
}

impl<'a> Workload<'a> {
    pub fn new(mysql: &'a Server, broker: &str, seed: u64) -> Self {
        // Without a key, a repeated row of `entries` would show.
        mysql.run(&format!(
            "CREATE TABLE accounts (id INT PRIMARY KEY, region INT, cents BIGINT); CREATE TABLE entries (id INT, cents INT);
             INSERT INTO accounts SELECT -n, n % 7, n FROM {}",
            mysql.numbers(FIRST_ACCOUNTS as u32)
        ));
        let mut config = ClientConfig::new();
        let admin: AdminClient<_> = config.set("bootstrap.servers", broker).create().unwrap();
        for name in TOPICS {
            let topic = NewTopic::new(name, PARTITIONS as i32, TopicReplication::Fixed(1));
            eventually(|| {
                futures::executor::block_on(admin.create_topics([&topic], &AdminOptions::new())).unwrap()[0].is_ok()
            });
        }
        config.set("enable.idempotence", "true").set("message.timeout.ms", "0").set("reconnect.backoff.max.ms", "500");
        let (producer, (clicks, bad_clicks, prices)) = (config.create().unwrap(), Default::default());
        Self { dice: Dice(seed), mysql, connection: None, producer, sent: 0, steps: 0, clicks, bad_clicks, prices }
    }

    fn send(&mut self, topic: &str, id: u64, text: &str) {
        self.producer.send(BaseRecord::<(), _>::to(topic).partition((id % PARTITIONS) as i32).payload(text)).unwrap();
        self.producer.poll(Duration::ZERO);
        self.sent += 1;
    }

    /// Most rows change only once or twice, so that a later change seldom hides a lost one.
    pub fn step(&mut self) {
        self.steps += 1;
        let (id, amount) = (self.steps, self.dice.below(10_000));
        let [account, other] = [(); 2].map(|()| self.dice.below(FIRST_ACCOUNTS + id) as i64 - FIRST_ACCOUNTS as i64);
        let item = self.dice.below(id);

        // A field that comes later changes the schema under the faults.
        self.send(
            "clicks",
            id,
            &json!({"id": id, "account": account, "item": item, format!("f{}", id.ilog2()): 1}).to_string(),
        );
        self.clicks.push([id as i64, account, item as i64]);
        if id % 40 == 1 {
            self.bad_clicks.push(format!("bad {id:09}"));
            self.send("clicks", id, &format!("bad {id:09}"));
        }
        for (id, price) in [(id, Some(amount as i64)), (item, (amount % 4 > 0).then_some(amount as i64 + 1))] {
            let row = |price: Option<i64>| price.map_or(Value::Null, |price| json!({"id": id, "price": price}));
            let before = match price {
                Some(price) => self.prices.insert(id as i64, price),
                None => self.prices.remove(&(id as i64)),
            };
            if before.or(price).is_some() {
                self.send("items", id, &change(row(before), row(price)));
            }
        }

        let more = match amount % 8 {
            0 => format!("DELETE FROM accounts WHERE id = {other}"),
            1 => format!("UPDATE accounts SET id = {} WHERE id = {other}", id + 1_000_000_000),
            2 => format!("DELETE FROM entries WHERE id = {item} LIMIT 1"),
            _ => format!("UPDATE accounts SET cents = cents - {amount}, region = {} WHERE id = {other}", amount % 7),
        };
        let alter = if id > 32 && id.is_power_of_two() {
            format!("; ALTER TABLE accounts ADD c{id} INT DEFAULT 7")
        } else {
            String::new()
        };
        let sql = format!(
            "BEGIN; INSERT INTO accounts (id, region, cents) VALUES ({id}, {id} % 7, {amount}); {more};
             INSERT INTO entries VALUES ({id}, {amount}); COMMIT{alter}"
        );
        // The server says later which of them it has kept.
        let connection = self.connection.take().or_else(|| self.mysql.try_connect().ok());
        self.connection = connection.and_then(|mut own| own.try_run(&sql).is_ok().then_some(own));
    }

    /// Each table with its columns and its rows, in the order of the first column.
    pub fn expected(&self) -> Vec<(&'static str, &'static str, Value)> {
        let patience = Duration::from_secs(90);
        self.producer.flush(patience).unwrap();
        let end = |topic, partition| {
            self.producer.client().fetch_watermarks(topic, partition, patience).map_or(0, |ends| ends.1)
        };
        eventually(|| {
            TOPICS.iter().flat_map(|topic| (0..PARTITIONS as i32).map(|n| end(topic, n))).sum::<i64>() == self.sent
        });
        let read = |table: &str, columns: &str| -> Vec<Vec<i64>> {
            let rows = self.mysql.run(&format!("SELECT JSON_ARRAY({columns}) FROM {table} ORDER BY id"));
            rows.iter().map(|row| serde_json::from_str(row).unwrap()).collect()
        };
        let accounts = read("accounts", "id, region, cents");

        let (mut balances, mut sales) = (BTreeMap::new(), BTreeMap::new());
        for account in &accounts {
            let [_, count, sum, most] = balances.entry(account[1]).or_insert([account[1], 0, 0, i64::MIN]);
            (*count, *sum, *most) = (*count + 1, *sum + account[2], account[2].max(*most));
        }
        for [_, account, item] in &self.clicks {
            if let (Ok(at), Some(price)) = (accounts.binary_search_by_key(account, |own| own[0]), self.prices.get(item))
            {
                let [_, count, sum] = sales.entry(accounts[at][1]).or_insert([accounts[at][1], 0, 0]);
                (*count, *sum) = (*count + 1, *sum + price);
            }
        }
        let report = balances.values().map(|own| json!([own[0], own[2], sales.get(&own[0]).map(|sold| sold[2])]));
        vec![
            ("clicks", "id, account, item", json!(self.clicks)),
            ("clicks__rejected", "payload", self.bad_clicks.iter().map(|text| json!([text])).collect()),
            ("items", "id, price", json!(self.prices.iter().collect::<Vec<_>>())),
            ("accounts", "id, region, cents", json!(accounts)),
            ("entries", "id, cents", json!(read("entries", "id, cents"))),
            ("balances", "id, accounts, cents, most", json!(balances.values().collect::<Vec<_>>())),
            ("sales", "id, clicks, price", json!(sales.values().collect::<Vec<_>>())),
            ("report", "id, cents, price", report.collect()),
        ]
    }
}
