//! Whether a pipeline runs in any process of this machine. A shared lock shows that, and goes away with a killed one.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    time::SystemTime,
};

use freshet_api::{Error, Result};

use crate::{
    catalog::{pipelines::PipelineEntry, warehouse::Warehouse},
    pipeline::note::digest,
};

pub const RUNNING: &str = "running";
pub const RETRYING: &str = "retrying";
/// For a source that it has yet to reach, or that has no record.
pub const WAITING: &str = "waiting";
/// Another daemon runs it.
pub const STANDBY: &str = "standby";
pub const SUSPENDED: &str = "suspended";
pub const STOPPED: &str = "stopped";
pub const FAILED: &str = "failed";
/// Its statement cannot be planned now, and a daemon keeps trying. It is shown as failed.
pub const UNPLANNED: &str = "unplanned";

pub const STATES: [&str; 7] = [RUNNING, RETRYING, WAITING, STANDBY, SUSPENDED, STOPPED, FAILED];

fn lock_path(warehouse: &Warehouse, name: &str) -> PathBuf {
    warehouse.own_folder().join("running").join(digest(&name.to_lowercase()))
}

fn daemon_path(warehouse: &Warehouse) -> PathBuf {
    warehouse.own_folder().join("running/daemon")
}

fn hold(path: &Path) -> Result<File> {
    let lock = path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| File::create(path));
    lock.and_then(|lock| lock.lock_shared().map(|()| lock))
        .map_err(|cause| Error::io(format_args!("lock `{}`", path.display()), &cause))
}

fn is_locked(path: &Path) -> bool {
    // Whoever looks holds it for a moment, which another would take for a run.
    static LOOKING: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
    let _turn = LOOKING.lock();
    File::open(path).is_ok_and(|lock| lock.try_lock().is_err())
}

/// No daemon takes the pipeline up while this is held, unless it is another daemon's.
pub fn hold_lock(warehouse: &Warehouse, name: &str) -> Result<File> {
    hold(&lock_path(warehouse, name))
}

pub fn is_held(warehouse: &Warehouse, name: &str) -> bool {
    is_locked(&lock_path(warehouse, name))
}

/// For a daemon that is at work on the pipeline.
pub fn announce_active(warehouse: &Warehouse, name: &str) -> Result<File> {
    hold(&lock_path(warehouse, name).with_extension(RUNNING))
}

pub fn announce_standby(warehouse: &Warehouse, name: &str) -> Result<File> {
    hold(&lock_path(warehouse, name).with_extension(STANDBY))
}

fn is_announced(warehouse: &Warehouse, name: &str, state: &str) -> bool {
    is_locked(&lock_path(warehouse, name).with_extension(state))
}

/// Whether a daemon runs it or stands by for it, so that another can join in.
pub fn is_served(warehouse: &Warehouse, name: &str) -> bool {
    is_announced(warehouse, name, RUNNING) || is_announced(warehouse, name, STANDBY)
}

pub fn announce_daemon(warehouse: &Warehouse) -> Result<File> {
    hold(&daemon_path(warehouse))
}

pub fn has_daemon(warehouse: &Warehouse) -> bool {
    is_locked(&daemon_path(warehouse))
}

/// Has an idle pipeline store its positions and look for requests.
pub fn nudge(warehouse: &Warehouse, name: &str) {
    let _ =
        File::options().append(true).open(lock_path(warehouse, name)).map(|lock| lock.set_modified(SystemTime::now()));
}

pub fn last_nudge(warehouse: &Warehouse, name: &str) -> Option<SystemTime> {
    fs::metadata(lock_path(warehouse, name)).and_then(|lock| lock.modified()).ok()
}

pub fn is_running(warehouse: &Warehouse, pipeline: &PipelineEntry) -> bool {
    matches!(state(warehouse, pipeline).0, RUNNING | RETRYING | WAITING | STANDBY)
}

/// One of [`STATES`], with its error.
pub fn state<'a>(warehouse: &Warehouse, pipeline: &'a PipelineEntry) -> (&'static str, Option<&'a str>) {
    let error = pipeline.error.as_deref();
    let name = &pipeline.name;
    let only_stands_by = || is_announced(warehouse, name, STANDBY) && !is_announced(warehouse, name, RUNNING);
    match (is_held(warehouse, name), pipeline.state.as_str()) {
        _ if pipeline.is_suspended => (SUSPENDED, None),
        (_, UNPLANNED) | (false, FAILED) => (FAILED, error),
        (true, FAILED) if only_stands_by() => (FAILED, error),
        (true, _) if only_stands_by() => (STANDBY, None),
        (true, RETRYING) => (RETRYING, error),
        (true, WAITING) => (WAITING, error),
        (true, _) => (RUNNING, None),
        (false, _) => (STOPPED, None),
    }
}
