//! Standard error: warnings, counts, and on a terminal a live progress line.

use std::{
    collections::HashMap,
    io::Write,
    sync::{LazyLock, atomic::Ordering},
    time::{Duration, Instant},
};

use freshet_api::options::secrets;
use indicatif::{HumanCount, ProgressBar, ProgressFinish};
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;
use tracing::{Event, Level, Subscriber, field::Field};
use tracing_subscriber::{Layer, filter::Targets, layer::Context, prelude::*};

use crate::Engine;

/// A warning that stays true, such as one of an outage, is repeated no more often than this.
const QUIET_PERIOD: Duration = Duration::from_secs(60);

/// It draws only on a terminal.
static PROGRESS: Mutex<Option<ProgressBar>> = Mutex::new(None);

static WARNED: LazyLock<Mutex<HashMap<String, Instant>>> = LazyLock::new(Mutex::default);

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    /// One object per line, with time, level and message
    Json,
}

pub fn install(format: LogFormat) {
    let ours = Targets::new().with_target("freshet", Level::INFO);
    tracing_subscriber::registry().with(ours).with(Lines(format)).init();
    // Whoever runs the work that panicked reports it as an error, with what was being done.
    std::panic::set_hook(Box::new(|panic| {
        if let Some(place) = panic.location().filter(|_| std::env::var_os("FRESHET_BACKTRACE").is_some()) {
            tracing::error!("internal error at {place}\n{}", std::backtrace::Backtrace::force_capture());
        }
    }));
}

/// Data must not steer the terminal, so control characters are spelled out. Line feeds stay.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() && character != '\n' {
            shown.extend(character.escape_debug())
        } else {
            shown.push(character)
        }
    }
    shown
}

pub fn above_progress<T>(print: impl FnOnce() -> T) -> T {
    let progress = PROGRESS.lock().clone();
    match progress {
        Some(progress) => progress.suspend(print),
        None => print(),
    }
}

pub fn clear_progress() {
    PROGRESS.lock().take().iter().for_each(ProgressBar::finish_and_clear);
}

/// Lets every warning be given again, as for a new statement in the shell.
pub fn forget_warnings() {
    WARNED.lock().clear();
}

/// Keeps the progress line up to date until the result is dropped.
pub fn show_progress(engine: &Engine) -> AbortOnDropHandle<()> {
    let engine = engine.clone();
    AbortOnDropHandle::new(tokio::spawn(async move {
        while std::io::IsTerminal::is_terminal(&std::io::stderr()) {
            tokio::time::sleep(Duration::from_millis(200)).await;
            let activity = engine.activity();
            let sum = |counter: fn(&crate::pipeline::supervisor::Activity) -> &std::sync::atomic::AtomicU64| {
                HumanCount(activity.iter().map(|(_, activity)| counter(activity).load(Ordering::Relaxed)).sum())
            };
            let subject = match &activity[..] {
                [] => {
                    clear_progress();
                    continue;
                }
                [(name, _)] => printable(name),
                all => format!("{} pipelines", all.len()),
            };
            let (read, committed, rejected) =
                (sum(|a| &a.rows_read), sum(|a| &a.rows_committed), sum(|a| &a.rows_rejected));
            let progress = PROGRESS
                .lock()
                .get_or_insert_with(|| ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear))
                .clone();
            progress.set_message(format!("{subject}: {read} rows read, {committed} committed, {rejected} rejected"));
            progress.tick();
        }
    }))
}

struct Lines(LogFormat);

impl<S: Subscriber> Layer<S> for Lines {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut message = String::new();
        event.record(&mut |_: &Field, value: &dyn std::fmt::Debug| message = format!("{value:?}"));
        let (level, message) = (*event.metadata().level(), secrets::mask(&message));
        crate::server::notices::forward(level <= Level::WARN, &message);
        let level = match level {
            Level::ERROR => "error",
            Level::WARN if is_repeated(&message) => return,
            Level::WARN => "warning",
            _ => "info",
        };
        let line = match self.0 {
            LogFormat::Json => {
                let time = chrono::Utc::now().to_rfc3339_opts(chrono::SecondsFormat::Millis, true);
                format!("{}\n", serde_json::json!({"time": time, "level": level, "message": message}))
            }
            LogFormat::Text if level == "info" => format!("{}\n", printable(&message)),
            LogFormat::Text => format!("{level}: {}\n", printable(&message)),
        };
        let _ = above_progress(|| std::io::stderr().write_all(line.as_bytes()));
    }
}

fn is_repeated(warning: &str) -> bool {
    let mut warned = WARNED.lock();
    if warned.len() > 1000 {
        warned.clear();
    }
    let is_recent = warned.get(warning).is_some_and(|at| at.elapsed() < QUIET_PERIOD);
    if !is_recent {
        warned.insert(warning.into(), Instant::now());
    }
    is_recent
}
