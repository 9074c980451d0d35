//! The options that all databases have, under the names of Flink CDC where it has them.

use std::{path::PathBuf, time::Duration};

use freshet_api::{
    Error, OptionSpec, Options, Result,
    options::{self, units},
};

const HOSTNAME: OptionSpec = OptionSpec::new("hostname", "The server's name or address.");
const PORT: OptionSpec = OptionSpec::new("port", "By default 3306 for MySQL, and 5432 for Postgres.");
const INSTANCE: OptionSpec = OptionSpec::new(
    "instance",
    "A label that can stand for the catalog in a source's name. Without a `hostname`, it is also `host[:port]`.",
);
const USERNAME: OptionSpec = OptionSpec::new("username", "The account to log in as.");
const PASSWORD: OptionSpec = OptionSpec::new("password", "Its password.");
pub const DB: OptionSpec = OptionSpec::new("db", "The database that `default` stands for.");
pub const DATABASE_NAME: OptionSpec = OptionSpec::new(
    "database-name",
    "In Postgres, the database to connect to. In MySQL, the same as `db`, or for a declared source a regular expression.",
);
pub const TABLE_NAME: OptionSpec =
    OptionSpec::new("table-name", "For a declared source, a regular expression for its tables.");
const SSL_MODE: OptionSpec = OptionSpec::with_default(
    "ssl.mode",
    "prefer",
    "`disable`, `prefer`, `require`, `verify-ca` or `verify-full`. Only the last two check the server's certificate.",
);
const SSL_CA: OptionSpec =
    OptionSpec::new("ssl.ca.location", "A PEM file with the authorities to trust, in place of the public ones.");
const SSL_MODE_ALIASES: [OptionSpec; 3] = [
    OptionSpec::new("jdbc.properties.sslmode", "Stands for `ssl.mode`, and takes MySQL's words too."),
    OptionSpec::new("debezium.database.ssl.mode", "Likewise."),
    OptionSpec::new("debezium.database.sslmode", "Likewise."),
];
const SSL_CA_ALIAS: OptionSpec = OptionSpec::new("debezium.database.sslrootcert", "Stands for `ssl.ca.location`.");
const CONNECT_TIMEOUT: OptionSpec =
    OptionSpec::with_default("connect.timeout", "30s", "How long a server may take to accept a connection.");
const STARTUP_MODE: OptionSpec = OptionSpec::with_default(
    "scan.startup.mode",
    "initial",
    "`initial` copies the tables and then follows the log. `latest-offset` only follows the log.",
);
const CHUNK_SIZE: OptionSpec = OptionSpec::with_default(
    "scan.incremental.snapshot.chunk.size",
    "20000",
    "How many rows one query of a snapshot reads.",
);
const PARALLELISM: OptionSpec =
    OptionSpec::with_default("scan.snapshot.parallelism", "2", "How many connections a snapshot reads through.");
const INCREMENTAL: OptionSpec = OptionSpec::with_default(
    "scan.incremental.snapshot.enabled",
    "true",
    "Snapshots are always read in chunks and without locks, so `false` is refused.",
);
const SERVER_TIME_ZONE: OptionSpec =
    OptionSpec::new("server-time-zone", "Not needed: instants are read in UTC whatever the server's zone.");

pub(crate) fn common_options() -> Vec<&'static OptionSpec> {
    let connection = [&HOSTNAME, &PORT, &INSTANCE, &USERNAME, &PASSWORD, &DB, &DATABASE_NAME, &SSL_MODE, &SSL_CA];
    let reading = [&CONNECT_TIMEOUT, &STARTUP_MODE, &CHUNK_SIZE, &PARALLELISM, &INCREMENTAL, &SERVER_TIME_ZONE];
    connection.into_iter().chain(&SSL_MODE_ALIASES).chain([&SSL_CA_ALIAS]).chain(reading).collect()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TlsMode {
    Disable,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

#[derive(Clone)]
pub struct Settings {
    pub host: String,
    pub port: u16,
    pub user: String,
    pub password: String,
    pub tls: TlsMode,
    pub authorities: Option<PathBuf>,
    pub connect_timeout: Duration,
    pub(crate) skips_snapshot: bool,
    pub(crate) chunk_rows: u64,
    pub(crate) parallelism: usize,
}

fn tls_mode(text: &str) -> Result<TlsMode, String> {
    use TlsMode::*;
    let modes = [
        ("disable", Disable),
        ("prefer", Prefer),
        ("require", Require),
        ("verify-ca", VerifyCa),
        ("verify-full", VerifyFull),
    ];
    let of_mysql =
        [("disabled", Disable), ("preferred", Prefer), ("required", Require), ("verify-identity", VerifyFull)];
    let text = text.replace('_', "-");
    units::choice(&text, &of_mysql).or_else(|_| units::choice(&text, &modes))
}

fn up_to(most: u64) -> impl Fn(&str) -> Result<u64, String> {
    move |text| {
        let number = text.trim().parse().ok().filter(|number| (1..=most).contains(number));
        number.ok_or_else(|| format!("a whole number from 1 to {most}"))
    }
}

fn host_and_port(text: &str) -> Result<(String, Option<u16>), String> {
    let (host, port) = match text.rsplit_once(':').filter(|(host, _)| !host.contains(':') || host.ends_with(']')) {
        Some((host, port)) => (host, Some(port.parse().map_err(|_| "`host` or `host:port`")?)),
        None => (text, None),
    };
    Ok((host.trim_matches(['[', ']']).into(), port))
}

impl Settings {
    pub(crate) fn new(options: &Options, default_port: u16) -> Result<Self> {
        // With two providers linked in, rustls wants to be told which one to use.
        let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        let (host, own_port) = match options.text(&HOSTNAME)? {
            Some(host) => (host, None),
            None => options.optional(&INSTANCE, host_and_port)?.ok_or_else(|| options::missing(&HOSTNAME))?,
        };
        if !options.required(&INCREMENTAL, units::flag)? {
            return Err(Error::new("a snapshot is always incremental")
                .hint(format!("leave '{}' out", INCREMENTAL.key))
                .at(options.span_of(&INCREMENTAL)));
        }
        let is_given = |spec: &&OptionSpec| options.entry(spec.key).is_some();
        let authorities = [&SSL_CA, &SSL_CA_ALIAS].iter().find_map(|spec| options.entry(spec.key));
        let modes = [("initial", false), ("latest-offset", true)];
        Ok(Self {
            host,
            port: options.optional(&PORT, up_to(65_535))?.map(|port| port as u16).or(own_port).unwrap_or(default_port),
            user: options.text(&USERNAME)?.ok_or_else(|| options::missing(&USERNAME))?,
            password: options.text(&PASSWORD)?.unwrap_or_default(),
            tls: options.required(SSL_MODE_ALIASES.iter().find(is_given).unwrap_or(&SSL_MODE), tls_mode)?,
            authorities: authorities.map(|entry| entry.resolved_path()).transpose()?,
            connect_timeout: options.required(&CONNECT_TIMEOUT, units::duration)?,
            skips_snapshot: options.required(&STARTUP_MODE, |text| units::choice(text, &modes))?,
            chunk_rows: options.required(&CHUNK_SIZE, up_to(1 << 30))?,
            parallelism: options.required(&PARALLELISM, up_to(64))? as usize,
        })
    }

    pub fn address(&self) -> String {
        format!("{}:{}", self.host, self.port)
    }

    /// The file of `ssl.ca.location`, if the mode checks certificates.
    pub fn read_authorities(&self) -> Result<Option<Vec<u8>>> {
        let read = |path: &PathBuf| {
            std::fs::read(path).map_err(|cause| Error::io(format_args!("read `{}`", path.display()), &cause))
        };
        self.authorities.as_ref().filter(|_| self.tls >= TlsMode::VerifyCa).map(read).transpose()
    }

    /// Fails where a server keeps a connection waiting.
    pub async fn in_time<T>(&self, connecting: impl Future<Output = Result<T>>) -> Result<T> {
        let late =
            || Error::transient(format!("`{}` does not answer", self.address())).hint("check 'hostname' and 'port'");
        tokio::time::timeout(self.connect_timeout, connecting).await.map_err(|_| late())?
    }
}
