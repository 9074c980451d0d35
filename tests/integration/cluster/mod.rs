//! Refreshes on a scheduler and executors of their own, on loopback.

mod answers;
mod faults;

use crate::support::*;

pub struct Cluster {
    /// The processes run elsewhere than the warehouse, as on other machines.
    home: Project,
    pub address: String,
    pub scheduler: Live,
    pub executors: Vec<Live>,
}

impl Cluster {
    pub fn start(executors: usize) -> Self {
        // A test that waits for this timeout sets a shorter one. Others must not meet it on a busy machine.
        Self::with_timeout(executors, "60s")
    }

    pub fn with_timeout(executors: usize, timeout: &str) -> Self {
        let home = Project::new();
        let arguments = ["cluster", "scheduler", "--listen", "127.0.0.1:0", "--executor-timeout", timeout];
        let scheduler = home.spawn(&mut home.command(&arguments));
        eventually(|| scheduler.log().ends_with('\n'));
        let address = scheduler.log().split_whitespace().find(|word| word.starts_with("df://")).unwrap().to_owned();
        let mut cluster = Self { home, address, scheduler, executors: Vec::new() };
        (0..executors).for_each(|_| cluster.add_executor(&[]));
        cluster
    }

    pub fn add_executor(&mut self, flags: &[&str]) {
        let (folder, joined) =
            (format!("work-{}", self.executors.len()), self.scheduler.log().matches("joined").count());
        std::fs::create_dir(self.home.path(&folder)).unwrap();
        let arguments = ["cluster", "executor", "--scheduler", &self.address, "--cores", "1", "--work-dir", &folder];
        self.executors.push(self.home.spawn(self.home.command(&arguments).args(flags)));
        eventually(|| self.scheduler.log().matches("joined").count() > joined);
    }

    /// Makes the warehouse `far` the session's.
    pub fn use_it(&self, parallelism: usize) -> String {
        format!(
            "CREATE OR REPLACE WAREHOUSE far WITH (scheduler = '{}', parallelism = {parallelism}); USE WAREHOUSE far;",
            self.address
        )
    }
}
