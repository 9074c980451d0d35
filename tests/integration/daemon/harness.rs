//! A daemon on free ports, and the plainest of HTTP clients.

use std::{
    fs::File,
    io::{Read, Write},
    net::TcpStream,
    path::Path,
    process::Command,
    time::{Duration, SystemTime},
};

use serde_json::{Value, json};

use crate::support::*;

pub struct Daemon {
    pub live: Live,
    pub sql_address: String,
    pub http_address: String,
}

pub fn connect(address: &str) -> TcpStream {
    let stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(Duration::from_secs(90))).unwrap();
    stream
}

/// Keeps a table's writers from committing, with their files staged.
pub fn hold_up(table: &Path) -> File {
    std::fs::create_dir_all(table.join("_leases")).unwrap();
    let turn = File::create(table.join("_leases/turn")).unwrap();
    turn.lock().unwrap();
    turn.set_modified(SystemTime::now() + Duration::from_secs(3600)).unwrap();
    turn
}

impl Project {
    /// Its pipeline files are in `files`, and clients may read `src`.
    pub fn serve_command(&self, flags: &[&str]) -> Command {
        std::fs::create_dir_all(self.path("files")).unwrap();
        let mut command = self.command(&["serve", "--pg-listen", "127.0.0.1:0", "--http-listen", "127.0.0.1:0"]);
        command.args(["--pipelines", "files", "--allow-path", "src"]).args(flags).env_remove("FRESHET_PASSWORD");
        command
    }

    pub fn serve(&self) -> Daemon {
        self.serve_by(&mut self.serve_command(&[]))
    }

    /// With its warehouse in the project's folder of that name.
    pub fn serve_on(&self, warehouse: &str) -> Daemon {
        self.serve_by(self.serve_command(&[]).env("FRESHET_WAREHOUSE", warehouse))
    }

    pub fn serve_by(&self, command: &mut Command) -> Daemon {
        let live = self.spawn(command);
        eventually(|| live.log().lines().any(|line| line == "ready" || line.ends_with(r#""ready"}"#)));
        let log = live.log();
        let mut addresses =
            log.split("://").skip(1).map(|rest| rest.split([',', '"', '\n']).next().unwrap().to_owned());
        Daemon { sql_address: addresses.next().unwrap(), http_address: addresses.next().unwrap(), live }
    }

    /// A pipeline file, in which `src` is the project's folder of that name.
    pub fn pipeline_file(&self, name: &str, sql: &str) {
        self.write(&format!("files/{name}.sql"), sql.replace("path = 'src'", "path = '../src'"));
    }
}

impl Daemon {
    pub fn url(&self) -> String {
        format!("postgres://{}", self.sql_address)
    }

    /// `start` is a method and a path. Returns the status and the body.
    pub fn request(&self, start: &str, headers: &[&str], body: &str) -> (u16, String) {
        let host = format!("Host: {}", self.http_address);
        let host = (!headers.iter().any(|header| header.starts_with("Host:"))).then_some(&*host);
        let headers: String = headers.iter().copied().chain(host).map(|header| format!("{header}\r\n")).collect();
        let (mut stream, mut answer) = (connect(&self.http_address), String::new());
        write!(
            stream,
            "{start} HTTP/1.1\r\n{headers}Connection: close\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        )
        .unwrap();
        stream.read_to_string(&mut answer).unwrap();
        assert!(!answer.contains("internal error"), "{answer}");
        (answer[9..12].parse().unwrap(), answer.split_once("\r\n\r\n").unwrap().1.into())
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> String {
        let (status, body) = self.request(&format!("GET {path}"), &[], "");
        assert_eq!(status, 200, "{body}");
        body
    }

    /// The value of a metric that has one series, or zero while it has none.
    pub fn metric(&self, name: &str) -> u64 {
        let (all, start) = (self.get("/metrics"), format!("freshet_{name}{{"));
        all.lines()
            .find(|line| line.starts_with(&start))
            .map_or(0, |line| line.rsplit(' ').next().unwrap().parse().unwrap())
    }

    /// Stops it at a moment when it does not hold the lock of its warehouse's catalog, which would stop the others too.
    pub fn pause(&self, warehouse: &Path) {
        let catalog = rusqlite::Connection::open(warehouse.join("_freshet/catalog.db")).unwrap();
        catalog.execute_batch("BEGIN EXCLUSIVE").unwrap();
        self.live.signal("STOP");
        // Its threads stop a moment after the signal is sent.
        std::thread::sleep(Duration::from_millis(200));
    }

    pub fn list(&self, what: &str) -> Value {
        serde_json::from_str(&self.get(&format!("/api/v1/{what}"))).unwrap()
    }

    pub fn post(&self, request: Value) -> (u16, Value) {
        let (status, body) = self.request("POST /api/v1/sql", &[], &request.to_string());
        (status, serde_json::from_str(&body).unwrap())
    }

    #[track_caller]
    pub fn rows(&self, sql: &str) -> Value {
        let (status, answer) = self.post(json!({"sql": sql}));
        assert_eq!(status, 200, "{answer}");
        answer["rows"].clone()
    }

    #[track_caller]
    pub fn fails(&self, sql: &str) -> String {
        let (status, answer) = self.post(json!({"sql": sql}));
        assert_eq!(status, 400, "{sql}: {answer}");
        answer["error"].as_str().unwrap().into()
    }

    #[track_caller]
    pub fn comes_to(&self, sql: &str, rows: Value) {
        eventually(|| self.post(json!({"sql": sql})).1["rows"] == rows);
    }

    #[track_caller]
    pub fn counts(&self, table: &str, count: usize) {
        self.comes_to(&format!("SELECT count(*) FROM {table}"), json!([[count]]));
    }

    #[track_caller]
    pub fn reaches(&self, pipeline: &str, state: &str) {
        self.comes_to(&format!("SELECT state FROM system.pipelines WHERE name = '{pipeline}'"), json!([[state]]));
    }

    /// Returns once `last`, its last file, has been applied again.
    pub fn reload(&self, last: &str) {
        let times = || self.live.log().matches(&format!("{last}.sql: ")).count();
        let before = times();
        self.live.signal("HUP");
        eventually(|| times() > before);
    }
}
