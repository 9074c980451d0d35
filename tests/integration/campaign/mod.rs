//! Kafka and MySQL flow through mirrors into dynamic tables, while the daemon, the servers and the disk fail.
//!
//! `FRESHET_TEST_FAULTS` is how many faults, and `FRESHET_TEST_SEED` picks them and the rows. Threads are not seeded.
#![cfg(all(target_os = "linux", target_env = "gnu"))]

mod disk;
#[path = "../../faulty_disk/platter.rs"]
mod platter;
mod workload;

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use serde_json::{Value, json};

use self::{
    Fault::*,
    disk::Disk,
    workload::{DERIVED, Workload},
};
use crate::{daemon::harness::Daemon, databases::server::Server, readers::python, services::Private, support::*};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    Kill,
    PowerLoss,
    FullDisk,
    FailingDisk,
    SlowDisk,
    KafkaCrash,
    MySqlCrash,
}

/// Each round has these, shuffled. A server takes long to come back.
const ROUND: [(Fault, usize); 7] =
    [(Kill, 3), (PowerLoss, 5), (FullDisk, 3), (FailingDisk, 4), (SlowDisk, 3), (KafkaCrash, 1), (MySqlCrash, 1)];
const FAULTS_BETWEEN_AUDITS: usize = 50;
const WAREHOUSE: &str = "disk/warehouse";

fn faults(seed: u64) -> impl Iterator<Item = Fault> {
    let mut dice = Dice(seed);
    let round = move || {
        let mut round: Vec<_> = ROUND.iter().flat_map(|(fault, count)| [*fault].repeat(*count)).collect();
        round.sort_by_cached_key(|_| dice.below(1 << 30));
        round
    };
    std::iter::repeat_with(round).flatten()
}

struct Campaign<'a> {
    project: &'a Project,
    disk: Disk,
    daemon: Option<Daemon>,
    dice: Dice,
    kafka: &'a Private,
    mysql: &'a Server,
    workload: &'a Mutex<Workload<'a>>,
    /// The rows of `receipts` that the daemon has said are stored.
    receipts: Vec<usize>,
    undone_writes: u64,
}

impl Campaign<'_> {
    fn daemon(&self) -> &Daemon {
        self.daemon.as_ref().unwrap()
    }

    fn start(&mut self) {
        self.disk.set_condition("");
        let mut command = self.project.serve_command(&[]);
        self.disk.put_under(command.env("FRESHET_WAREHOUSE", WAREHOUSE), self.dice.below(1 << 30));
        self.daemon = Some(self.project.serve_by(&mut command));
    }

    fn kill(&mut self) {
        let log = self.daemon.take().unwrap().live.log();
        assert!(!log.contains("panicked") && !log.contains("internal error"), "{log}");
    }

    /// It leaves a disk as it has made it, for the next fault to meet.
    fn inflict(&mut self, fault: Fault) {
        match fault {
            Kill | PowerLoss => {
                self.kill();
                if fault == PowerLoss {
                    self.undone_writes += self.disk.lose_power(&mut self.dice);
                }
                self.start();
            }
            FullDisk | FailingDisk | SlowDisk => {
                let before = self.disk.harmed_calls();
                self.disk.set_condition(match fault {
                    FullDisk => "full",
                    FailingDisk => "failing",
                    _ => "slow",
                });
                eventually(|| self.disk.harmed_calls() > before);
            }
            KafkaCrash => self.kafka.crash(),
            MySqlCrash => self.mysql.crash(),
        }
        std::thread::sleep(Duration::from_millis(self.dice.below(1000)));
    }

    fn ask_for_receipt(&mut self, number: usize) {
        let (status, _) = self.daemon().post(json!({"sql": format!("INSERT INTO receipts VALUES ({number})")}));
        self.receipts.extend((status == 200).then_some(number));
    }

    /// Fails with the first row that differs, unless the daemon comes to give `expected`.
    fn awaits(&self, sql: &str, expected: &Value) {
        let began = Instant::now();
        loop {
            let (_, answer) = self.daemon().post(json!({"sql": sql}));
            if answer["rows"] == *expected {
                return;
            } else if began.elapsed() > Duration::from_secs(120) {
                let at = (0..).find(|at| answer["rows"][at] != expected[at] || expected[at].is_null()).unwrap();
                let (found, error, log) = (&answer["rows"][at], &answer["error"], self.daemon().live.log());
                panic!("{sql}: row {at} is {found} and not {} ({error})\n{log}", expected[at]);
            }
            std::thread::sleep(Duration::from_millis(200));
        }
    }

    /// With no help from anyone, rows must flow from both servers again.
    fn awaits_recovery(&self) {
        self.disk.set_condition("");
        let steps = self.workload.lock().unwrap().steps;
        let has_more = |table| format!("(SELECT max(id) > {steps} FROM {table}) AS {table}");
        self.awaits(&format!("SELECT {}, {}", has_more("clicks"), has_more("entries")), &json!([[true, true]]));
    }

    /// Returns what the tables hold. Nothing is written for as long as `workload` is borrowed.
    fn audit(&self, workload: &Workload) -> Vec<(&'static str, &'static str, Value)> {
        self.disk.set_condition("");
        let expected = workload.expected();
        for (table, columns, rows) in &expected {
            self.awaits(&format!("SELECT {columns} FROM {table} ORDER BY 1"), rows);
        }
        self.awaits("VERIFY TABLE accounts", &json!([["ok", 0, 0]]));
        let stored: Vec<[usize; 1]> =
            serde_json::from_value(self.daemon().rows("SELECT id FROM receipts ORDER BY 1")).unwrap();
        assert!(
            stored.is_sorted_by(|a, b| a < b) && self.receipts.iter().all(|id| stored.contains(&[*id])),
            "{stored:?}"
        );
        expected
    }

    fn run(&mut self, faults: impl Iterator<Item = Fault>) {
        self.start();
        self.awaits_recovery();
        self.awaits("SELECT count(*) > 0 FROM accounts, items", &json!([[true]]));
        self.daemon().rows(DERIVED);
        let mut counts = BTreeMap::new();
        for (number, fault) in (1..).zip(faults) {
            println!("fault {number}: {fault:?}");
            *counts.entry(fault).or_insert(0) += 1;
            self.ask_for_receipt(number);
            self.inflict(fault);
            if number % FAULTS_BETWEEN_AUDITS == 0 {
                self.audit(&self.workload.lock().unwrap());
            } else if self.dice.below(2) == 0 {
                self.awaits_recovery();
            }
        }

        let workload = self.workload.lock().unwrap();
        let expected = self.audit(&workload);
        let refreshes = self
            .daemon()
            .rows("SELECT mode, count(*) FROM system.refresh_history WHERE error IS NULL GROUP BY 1 ORDER BY 1");
        self.kill();
        for (table, columns, rows) in expected.iter().filter(|(_, columns, _)| columns.starts_with("id")) {
            let path = self.project.path(&format!("{WAREHOUSE}/default/{table}"));
            let read: Value = serde_json::from_str(&python("read_table.py", &[&path])).unwrap();
            let cells = |row: &Value| columns.split(", ").map(|name| row[name].clone()).collect::<Value>();
            assert!(read["deltalake"].as_array().unwrap().iter().map(cells).collect::<Value>() == *rows, "{table}");
        }
        let (harmed, undone) = (self.disk.harmed_calls(), self.undone_writes);
        println!(
            "{counts:?}\n{} steps, {harmed} calls failed or delayed, {undone} writes undone, refreshes {refreshes}",
            workload.steps
        );
    }
}

#[test]
#[ignore = "needs Kafka and MySQL; run scripts/test"]
fn no_row_is_lost_repeated_or_altered() {
    let setting = |name, default| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let (count, seed) = (setting("FRESHET_TEST_FAULTS", 20), setting("FRESHET_TEST_SEED", 1));
    let (kafka, mysql) = (Private::start("kafka"), Server::new("mysql").private());
    let (project, broker) = (Project::new().kept_on_failure(), &kafka.variables()["FRESHET_TEST_KAFKA"]);
    project.pipeline_file("all", &workload::pipelines(&mysql, broker));
    let workload = &Mutex::new(Workload::new(&mysql, broker, seed));
    std::thread::scope(|scope| {
        // The writer ends when this is dropped, also by a panic.
        let going = Arc::new(());
        let watched = Arc::downgrade(&going);
        scope.spawn(move || {
            while watched.strong_count() > 0 && workload.lock().map(|mut own| own.step()).is_ok() {
                std::thread::sleep(Duration::from_millis(50));
            }
        });
        let (disk, dice, receipts) = (Disk::new(project.path("disk")), Dice(!seed), Vec::new());
        Campaign {
            project: &project,
            disk,
            daemon: None,
            dice,
            kafka: &kafka,
            mysql: &mysql,
            workload,
            receipts,
            undone_writes: 0,
        }
        .run(faults(seed).take(count as usize));
    });
}
