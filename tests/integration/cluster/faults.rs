//! Processes of a cluster die and stall while a refresh runs.

use std::{
    fs::File,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use serde_json::{Value, json};

use super::Cluster;
use crate::support::*;

const ROWS: u64 = 600_000;
const JOIN: &str = "SELECT a.id, md5(b.s) AS s FROM l a JOIN l b ON a.id = b.id";
const REFRESH: &str = "USE WAREHOUSE far; REFRESH DYNAMIC TABLE t";

fn prepared(cluster: &Cluster, query: &str) -> Project {
    let project = Project::new();
    project.run(&format!(
        "SET 'execution.runtime-mode' = 'batch';
         CREATE TABLE l AS SELECT value AS id, md5(CAST(value AS STRING)) AS s FROM generate_series(1, {ROWS});
         {} CREATE DYNAMIC TABLE t WITH (auto_refresh_mode = full) AS {query}",
        cluster.use_it(8)
    ));
    project
}

fn files_under(folder: &Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    entries.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}

fn data_files(project: &Project) -> Vec<PathBuf> {
    let mut files = files_under(&project.path("warehouse/default/t"));
    files.retain(|path| path.file_name().unwrap().to_string_lossy().contains("part-"));
    files
}

/// Starts a refresh, and returns as soon as it `has_got_there`.
fn refresh_until(project: &Project, has_got_there: impl Fn() -> bool) -> Live {
    let (refresh, started) = (project.spawn(&mut project.command(&["sql", "-e", REFRESH])), Instant::now());
    while !has_got_there() {
        assert!(started.elapsed() < Duration::from_secs(90), "{}", refresh.log());
        std::thread::sleep(Duration::from_millis(1));
    }
    refresh
}

impl Cluster {
    /// Of how many stages an executor holds results, which lie in `<its folder>/<job>/<stage>`.
    fn stages_held(&self, executor: usize) -> usize {
        let folder = self.home.path(&format!("work-{executor}"));
        let stage = |path: &PathBuf| path.strip_prefix(&folder).unwrap().iter().nth(2).map(ToOwned::to_owned);
        files_under(&folder).iter().filter_map(stage).collect::<std::collections::HashSet<_>>().len()
    }
}

fn census(project: &Project) -> Value {
    project.rows("SELECT count(*) AS n, count(DISTINCT id) AS ids FROM t")[0].clone()
}

#[test]
fn the_tasks_of_a_killed_executor_go_to_another() {
    let cluster = Cluster::with_timeout(2, "10s");
    let project = prepared(&cluster, JOIN);
    let mut refresh = refresh_until(&project, || cluster.stages_held(0) > 0);
    cluster.executors[0].signal("KILL");
    assert_eq!(refresh.exit_code(), Some(0), "{}", refresh.log());
    assert!(!refresh.log().contains("sent again"), "{}", refresh.log());
    cluster.scheduler.says("has left; the cluster has 1");
    assert_eq!(census(&project), json!([ROWS, ROWS]));
    project.run("VERIFY TABLE t");
}

#[test]
fn a_job_starts_again_when_an_executor_is_lost_after_others_have_finished_part_of_a_join() {
    let cluster = Cluster::with_timeout(2, "10s");
    let project = prepared(&cluster, JOIN);
    // Two stages scan, and the third joins and writes.
    let mut refresh = refresh_until(&project, || cluster.stages_held(1) > 2 && data_files(&project).len() > 2);
    cluster.executors[0].signal("KILL");
    // One executor does the whole job again, while other tests have the cores.
    assert_eq!(refresh.exit_code_within(Duration::from_secs(240)), Some(0), "{}", refresh.log());
    assert_mentions(&refresh.log(), &["an executor was lost", "the job is sent again"]);
    assert_eq!(census(&project), json!([ROWS, ROWS]));
}

#[test]
fn a_stalled_executor_is_given_up() {
    let mut cluster = Cluster::with_timeout(2, "10s");
    let project = prepared(&cluster, JOIN);
    let mut refresh = refresh_until(&project, || cluster.stages_held(0) > 0);
    cluster.executors[0].signal("STOP");
    assert_eq!(refresh.exit_code(), Some(0), "{}", refresh.log());
    cluster.executors[0].signal("CONT");
    eventually(|| cluster.scheduler.log().matches("has joined").count() > 2);
    assert_eq!(census(&project), json!([ROWS, ROWS]));
    cluster.executors.pop().unwrap().stop();
    assert_eq!(files_under(&cluster.home.path("work-1")), [] as [PathBuf; 0]);
}

#[test]
fn the_files_of_a_lost_attempt_are_never_committed_and_are_vacuumed() {
    let mut cluster = Cluster::with_timeout(1, "10s");
    let project = prepared(&cluster, JOIN);
    let mut refresh = refresh_until(&project, || data_files(&project).len() > 1);
    cluster.executors[0].signal("KILL");
    cluster.executors[0].exit_code();
    let lost = data_files(&project);
    cluster.add_executor(&[]);
    assert_eq!(refresh.exit_code(), Some(0), "{}", refresh.log());
    assert!(lost.iter().all(|path| path.exists()));
    for path in data_files(&project) {
        File::options().write(true).open(path).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    }
    project.run("VACUUM t");
    assert!(!lost.iter().any(|path| path.exists()), "{lost:?}");
    assert_eq!(census(&project), json!([ROWS, ROWS]));
}

#[test]
fn without_its_scheduler_a_refresh_fails_and_changes_nothing() {
    let cluster = Cluster::start(2);
    let project = prepared(&cluster, JOIN);
    project.run("INSERT INTO t VALUES (0, 'old')");
    let mut refresh = refresh_until(&project, || cluster.stages_held(0) > 0);
    cluster.scheduler.signal("KILL");
    assert_eq!(refresh.exit_code(), Some(1));
    for error in [refresh.log(), project.fails(REFRESH)] {
        assert_mentions(&error, &["cannot reach the scheduler at", &cluster.address, "nothing has changed"]);
    }
    assert_eq!(project.rows("SELECT * FROM t"), json!([[0, "old"]]));
    let history = project.rows("SELECT status, computing_resource FROM system.refresh_history");
    assert_eq!(history, json!([["failed", "far"], ["failed", "far"]]));
}

#[test]
fn executors_return_to_a_restarted_scheduler_and_without_any_a_refresh_fails() {
    let (project, mut cluster) = (Project::new(), Cluster::with_timeout(0, "3s"));
    project.run(&format!(
        "{} CREATE TABLE l (id INT); INSERT INTO l VALUES (1); CREATE DYNAMIC TABLE t AS SELECT id FROM l",
        cluster.use_it(2)
    ));
    assert_mentions(&project.fails(REFRESH), &["has no executor", "freshet cluster executor"]);
    cluster.add_executor(&[]);
    cluster.scheduler.signal("TERM");
    assert_eq!(cluster.scheduler.exit_code(), Some(0));
    cluster.executors[0].says("joins it anew");
    let arguments = ["cluster", "scheduler", "--listen", &cluster.address["df://".len()..]];
    cluster.scheduler = project.spawn(&mut project.command(&arguments));
    cluster.scheduler.says("has joined");
    project.run(REFRESH);
    assert_eq!(project.ids(), json!([1]));
}
