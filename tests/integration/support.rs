//! A scratch project that drives the real binary.

use std::{
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::atomic::{AtomicUsize, Ordering},
    time::{Duration, Instant},
};

use serde_json::Value;

pub const CATALOG: &str = "CREATE CATALOG IF NOT EXISTS src WITH (type = filesystem, path = 'src');";
/// The table `src.app.events`.
pub const EVENTS: &str = "src/app/events/a.json";

/// Follows `src.app.events` into `t`, with more `options` if any.
pub fn sync(options: &str) -> String {
    format!(
        "{CATALOG} CREATE TABLE IF NOT EXISTS t WITH ('checkpoint.interval' = '50ms', {options}) AS TABLE src.app.events;"
    )
}

pub const KEY: &str = "(PRIMARY KEY (id) NOT ENFORCED)";

/// Mirrors the Debezium changes in `src.app.events` into `t`, with `clauses` before its options.
pub fn mirror(clauses: &str, options: &str) -> String {
    let sync = sync(options).replace("t WITH", &format!("t {clauses} WITH"));
    sync.replace("src.app.events;", "src.app.events /*+ OPTIONS(format = 'debezium-json') */;")
}

/// One line of Debezium's. A NULL image makes it an insert or a delete.
pub fn change(before: Value, after: Value) -> String {
    let op = if before.is_null() {
        "c"
    } else if after.is_null() {
        "d"
    } else {
        "u"
    };
    format!("{}\n", serde_json::json!({"before": before, "after": after, "op": op}))
}

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

pub fn utf16(text: &str) -> Vec<u8> {
    "\u{feff}".encode_utf16().chain(text.encode_utf16()).flat_map(u16::to_le_bytes).collect()
}

pub fn numbered(ids: std::ops::Range<usize>) -> String {
    ids.map(|id| format!("{{\"id\":{id}}}\n")).collect()
}

const PATIENCE: Duration = Duration::from_secs(90);

#[track_caller]
pub fn eventually(holds: impl FnMut() -> bool) {
    assert!(comes_true(PATIENCE, holds), "timed out");
}

fn comes_true(patience: Duration, mut holds: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + patience;
    while !holds() {
        if Instant::now() >= deadline {
            return false;
        }
        std::thread::sleep(Duration::from_millis(50));
    }
    true
}

#[track_caller]
pub fn assert_mentions(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "`{part}` is not in:\n{text}");
    }
}

/// Seeded random numbers.
pub struct Dice(pub u64);

impl Dice {
    pub fn below(&mut self, bound: u64) -> u64 {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1);
        (self.0 >> 33) % bound
    }
}

/// Seeded waits, for killing a process at all sorts of moments.
pub fn pauses(longest_millis: u64) -> impl Iterator<Item = Duration> {
    let mut dice = Dice(1);
    std::iter::repeat_with(move || Duration::from_millis(dice.below(longest_millis)))
}

pub struct Outcome {
    pub code: Option<i32>,
    pub out: String,
    pub err: String,
}

pub struct Project {
    folder: tempfile::TempDir,
    is_kept_on_failure: bool,
}

impl Drop for Project {
    fn drop(&mut self) {
        if self.is_kept_on_failure && std::thread::panicking() {
            self.folder.disable_cleanup(true);
            println!("the project is kept in {}", self.folder.path().display());
        }
    }
}

impl Project {
    pub fn new() -> Self {
        Self { folder: tempfile::tempdir().unwrap(), is_kept_on_failure: false }
    }

    /// For a test whose failures cannot be had again.
    pub fn kept_on_failure(mut self) -> Self {
        self.is_kept_on_failure = true;
        self
    }

    pub fn path(&self, relative: &str) -> PathBuf {
        self.folder.path().join(relative)
    }

    pub fn write(&self, relative: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(relative).parent().unwrap()).unwrap();
        fs::write(self.path(relative), content).unwrap();
    }

    pub fn append(&self, relative: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(relative).parent().unwrap()).unwrap();
        File::options()
            .create(true)
            .append(true)
            .open(self.path(relative))
            .unwrap()
            .write_all(content.as_ref())
            .unwrap();
    }

    /// The names in a folder of the table `t` that end with `ending`.
    pub fn table_files(&self, folder: &str, ending: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path("warehouse/default/t").join(folder)).into_iter().flatten().flatten();
        entries.map(|entry| entry.file_name().into_string().unwrap()).filter(|name| name.ends_with(ending)).collect()
    }

    pub fn rename(&self, from: &str, to: &str) {
        fs::rename(self.path(from), self.path(to)).unwrap();
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_freshet"));
        command.args(arguments).current_dir(self.folder.path()).env_remove("FRESHET_WAREHOUSE").stdin(Stdio::null());
        // The user's own AWS settings would send requests elsewhere.
        for (name, _) in std::env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("AWS_")) {
            command.env_remove(name);
        }
        command
    }

    pub fn finish(command: &mut Command) -> Outcome {
        let output = command.output().unwrap();
        let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert!(!err.contains("internal error") && !err.contains("panicked"), "{err}");
        Outcome { code: output.status.code(), out, err }
    }

    pub fn call(&self, arguments: &[&str]) -> Outcome {
        Self::finish(&mut self.command(arguments))
    }

    fn script(&self, sql: &str) -> Outcome {
        self.call(&["sql", "--format", "json", "-e", sql])
    }

    /// Returns what it wrote to standard error.
    #[track_caller]
    pub fn run(&self, sql: &str) -> String {
        let outcome = self.script(sql);
        assert_eq!(outcome.code, Some(0), "{}", outcome.err);
        outcome.err
    }

    #[track_caller]
    pub fn fails(&self, sql: &str) -> String {
        let outcome = self.script(sql);
        assert_eq!(outcome.code, Some(1), "{}", outcome.err);
        outcome.err
    }

    /// An array with an array of values for each row.
    #[track_caller]
    pub fn rows(&self, sql: &str) -> Value {
        let outcome = self.script(sql);
        assert_eq!(outcome.code, Some(0), "{}", outcome.err);
        let row = |line| serde_json::from_str::<serde_json::Map<_, _>>(line).unwrap().into_values().collect::<Value>();
        outcome.out.lines().map(row).collect()
    }

    #[track_caller]
    pub fn column(&self, sql: &str) -> Value {
        self.rows(sql).as_array().unwrap().iter().map(|row| row[0].clone()).collect()
    }

    #[track_caller]
    pub fn ids(&self) -> Value {
        self.column("SELECT id FROM t ORDER BY id")
    }

    /// Zero for a table that does not exist yet.
    pub fn count(&self, table: &str) -> u64 {
        let outcome = self.script(&format!("SELECT count(*) AS n FROM {table}"));
        assert!(outcome.code == Some(0) || outcome.err.contains("does not exist"), "{}", outcome.err);
        serde_json::from_str::<Value>(&outcome.out).map_or(0, |row| row["n"].as_u64().unwrap())
    }

    pub fn start(&self, sql: &str) -> Live {
        let file = format!("live-{}.sql", next_number());
        self.write(&file, sql);
        self.spawn(&mut self.command(&["run", &file]))
    }

    pub fn spawn(&self, command: &mut Command) -> Live {
        let log = self.path(&format!("live-{}.log", next_number()));
        Live { child: command.stderr(File::create(&log).unwrap()).spawn().unwrap(), log }
    }
}

fn next_number() -> usize {
    static STARTED: AtomicUsize = AtomicUsize::new(0);
    STARTED.fetch_add(1, Ordering::Relaxed)
}

/// A `freshet run` or `serve`, which gets SIGKILL when this is dropped.
pub struct Live {
    child: Child,
    log: PathBuf,
}

impl Live {
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    #[track_caller]
    pub fn says(&self, text: &str) {
        eventually(|| self.log().contains(text));
    }

    pub fn signal(&self, name: &str) {
        let kill = format!("kill -s {name} {}", self.child.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }

    #[track_caller]
    pub fn exit_code(&mut self) -> Option<i32> {
        self.exit_code_within(PATIENCE)
    }

    #[track_caller]
    pub fn exit_code_within(&mut self, patience: Duration) -> Option<i32> {
        let has_ended = comes_true(patience, || self.child.try_wait().unwrap().is_some());
        assert!(has_ended, "it is still running, after: {}", self.log());
        self.child.wait().unwrap().code()
    }

    #[track_caller]
    pub fn stop(mut self) {
        self.signal("TERM");
        assert_eq!(self.exit_code(), Some(0), "{}", self.log());
    }
}

impl Drop for Live {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
