//! Waiting for local files to change. One thread looks for everyone, so a reader that rests costs a few `stat` calls.

use std::{
    collections::HashMap,
    ffi::OsStr,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{
        LazyLock,
        mpsc::{self, RecvTimeoutError},
    },
    time::{Duration, Instant, SystemTime, UNIX_EPOCH},
};

use tokio::sync::oneshot;

/// Two changes within one tick of a file system's clock look alike, and the coarsest clocks tick this slowly.
const COARSEST_TICK: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
struct Stamp {
    inode: u64,
    size: u64,
    changed: Duration,
}

fn stamp(path: &Path) -> Option<Stamp> {
    let about = path.metadata().ok()?;
    let changed = Duration::new(about.ctime().try_into().ok()?, about.ctime_nsec().try_into().ok()?);
    Some(Stamp { inode: about.ino(), size: about.size(), changed })
}

/// How some files and folders were at one time. A folder changes when it gains or loses an entry.
pub struct Stamps(Vec<(PathBuf, Stamp)>);

struct Sleeper {
    stamps: Stamps,
    interval: Duration,
    wake: oneshot::Sender<()>,
}

impl Stamps {
    /// `None` unless all of them exist, and are known not to have changed from `since` on.
    pub fn settled(paths: impl IntoIterator<Item = PathBuf>, since: SystemTime) -> Option<Self> {
        let latest = since.duration_since(UNIX_EPOCH).ok()?.checked_sub(COARSEST_TICK)?;
        let settled = |path: PathBuf| stamp(&path).filter(|stamp| stamp.changed < latest).map(|stamp| (path, stamp));
        paths.into_iter().map(settled).collect::<Option<_>>().map(Self)
    }

    pub fn still_hold(&self) -> bool {
        self.0.iter().all(|(path, earlier)| stamp(path) == Some(*earlier))
    }

    /// Returns within `interval` of a change, and now and then without one.
    pub async fn changed(self, interval: Duration) {
        static SLEEPERS: LazyLock<mpsc::Sender<Sleeper>> = LazyLock::new(|| {
            let (sender, receiver) = mpsc::channel();
            let _ = std::thread::Builder::new().name("file-watch".into()).spawn(move || keep_watch(&receiver));
            sender
        });
        let (wake, woken) = oneshot::channel();
        let _ = SLEEPERS.send(Sleeper { stamps: self, interval: interval.max(Duration::from_millis(1)), wake });
        if woken.await.is_err() {
            tokio::time::sleep(interval).await;
        }
    }
}

fn keep_watch(arrivals: &mpsc::Receiver<Sleeper>) {
    let (start, mut sleepers) = (Instant::now(), Vec::<(Duration, Sleeper)>::new());
    // All with one interval are due together.
    let next_look = |sleeper: &Sleeper| {
        let now = start.elapsed();
        let past_tick = Duration::from_nanos((now.as_nanos() % sleeper.interval.as_nanos()) as u64);
        now.saturating_add(sleeper.interval - past_tick)
    };
    loop {
        let earliest = sleepers.iter().map(|(due, _)| *due).min().unwrap_or(Duration::MAX);
        match arrivals.recv_timeout(earliest.saturating_sub(start.elapsed())) {
            Ok(sleeper) => sleepers.push((next_look(&sleeper), sleeper)),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
        let (now, mut seen) = (start.elapsed(), HashMap::<&OsStr, _>::new());
        let mut has_changed = Vec::new();
        for (due, sleeper) in &sleepers {
            let mut stamps = sleeper.stamps.0.iter().filter(|_| *due <= now);
            has_changed.push(
                stamps.any(|(path, earlier)| {
                    *seen.entry(path.as_os_str()).or_insert_with(|| stamp(path)) != Some(*earlier)
                }),
            );
        }
        for ((due, sleeper), has_changed) in std::mem::take(&mut sleepers).into_iter().zip(has_changed) {
            if has_changed {
                let _ = sleeper.wake.send(());
            } else if !sleeper.wake.is_closed() {
                sleepers.push((if due <= now { next_look(&sleeper) } else { due }, sleeper));
            }
        }
    }
}
