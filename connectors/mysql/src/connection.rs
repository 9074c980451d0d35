//! Connections, and their errors in our words.

use std::time::Duration;

use freshet_api::{Error, Result};
use freshet_database::{
    RESNAPSHOT,
    settings::{Settings, TlsMode},
};
use mysql_async::{Conn, DriverError, IoError, OptsBuilder, Row, SslOpts, Value, prelude::Queryable};
use tokio::sync::Mutex;

/// Values come as they are stored, whatever the server's own settings, and a slow pipeline is not hung up on.
const SESSION: &str =
    "SET NAMES utf8mb4, time_zone = '+00:00', sql_mode = '', autocommit = 1, net_write_timeout = 3600";
/// How long a question about the server may take.
const PATIENCE: Duration = Duration::from_secs(120);

pub struct Server {
    pub settings: Settings,
    /// For short questions.
    idle: Mutex<Option<Conn>>,
}

pub fn quote(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}

/// Text that no mode of the server can read as anything else.
pub fn text_literal(text: &str) -> String {
    format!("_utf8mb4 X'{}'", freshet_database::hex(text.as_bytes()))
}

pub fn explain(address: &str, cause: &mysql_async::Error) -> Error {
    use mysql_async::Error::{Driver, Io, Server};
    match cause {
        Server(own) => {
            let message = format!("MySQL at `{address}` says: {}", own.message);
            match own.code {
                1045 | 1698 | 1130 => Error::new(message).hint("check 'username' and 'password'"),
                1044 | 1142 | 1143 | 1227 => Error::new(message)
                    .hint("GRANT SELECT, REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO the account"),
                3159 => Error::new(message).hint("set 'ssl.mode' = 'require'"),
                1236 | 4052 if own.message.contains("same server_") => {
                    Error::transient(message).hint("give each statement a 'server-id' of its own, or none")
                }
                1236 => Error::new(message).hint(RESNAPSHOT),
                // It is full, busy or going down, or has ended the query.
                1040 | 1053 | 1152..=1161 | 1203 | 1205 | 1213 | 1226 | 1317 | 1927 | 3024 | 3169 | 4031 => {
                    Error::transient(message)
                }
                _ => Error::new(message),
            }
        }
        Driver(DriverError::NoClientSslFlagFromServer) => Error::new(format!("MySQL at `{address}` has no TLS"))
            .hint("turn it on there, or set 'ssl.mode' = 'prefer'"),
        Io(own) if matches!(own, IoError::Tls(_)) || own.to_string().contains("certificate") => {
            Error::new(format!("cannot trust MySQL at `{address}`: {own}"))
                .hint("check 'ssl.ca.location' and 'hostname'")
        }
        Io(IoError::Io(own)) => Error::transient(format!("cannot reach MySQL at `{address}`: {own}")),
        Driver(DriverError::ConnectionClosed | DriverError::PacketOutOfOrder) => {
            Error::transient(format!("MySQL at `{address}` has closed the connection"))
        }
        _ => Error::new(format!("cannot talk to MySQL at `{address}`: {cause}")),
    }
}

/// Each value as text, and NULL as none at all.
pub async fn texts(connection: &mut Conn, sql: &str) -> mysql_async::Result<Vec<Vec<String>>> {
    let text =
        |value| if let Value::Bytes(bytes) = value { String::from_utf8_lossy(&bytes).into() } else { String::new() };
    let rows: Vec<Row> = connection.query(sql).await?;
    Ok(rows.into_iter().map(|row| Row::unwrap(row).into_iter().map(text).collect()).collect())
}

impl Server {
    pub fn new(settings: &Settings) -> Self {
        Self { settings: settings.clone(), idle: Mutex::default() }
    }

    pub fn explain(&self, cause: mysql_async::Error) -> Error {
        explain(&self.settings.address(), &cause)
    }

    pub async fn connect(&self) -> Result<Conn> {
        let own = &self.settings;
        let authorities = own.read_authorities()?;
        let tls = SslOpts::default()
            .with_danger_accept_invalid_certs(own.tls < TlsMode::VerifyCa)
            .with_danger_skip_domain_validation(own.tls < TlsMode::VerifyFull)
            .with_disable_built_in_roots(authorities.is_some())
            .with_root_certs(authorities.into_iter().map(Into::into).collect());
        let options = OptsBuilder::default()
            .ip_or_hostname(&own.host)
            .tcp_port(own.port)
            .user(Some(&own.user))
            .pass(Some(&own.password))
            .prefer_socket(false)
            .tcp_keepalive(Some(Duration::from_secs(30)))
            .max_allowed_packet(Some(1 << 30))
            .wait_timeout(Some(28_800))
            .init(vec![SESSION]);
        let connecting = async {
            let secure = Conn::new(options.clone().ssl_opts((own.tls > TlsMode::Disable).then_some(tls))).await;
            match secure {
                Err(mysql_async::Error::Driver(DriverError::NoClientSslFlagFromServer))
                    if own.tls == TlsMode::Prefer =>
                {
                    Conn::new(options).await
                }
                secure => secure,
            }
            .map_err(|cause| self.explain(cause))
        };
        own.in_time(connecting).await
    }

    /// A connection that has gone while it was idle is made again.
    pub async fn ask(&self, sql: &str) -> Result<Vec<Vec<String>>> {
        let mut idle = self.idle.lock().await;
        loop {
            let was_idle = idle.is_some();
            let mut connection = match idle.take() {
                Some(connection) => connection,
                None => self.connect().await?,
            };
            let silent = |_| Error::transient(format!("MySQL at `{}` does not answer", self.settings.address()));
            let answer = tokio::time::timeout(PATIENCE, texts(&mut connection, sql)).await.map_err(silent)?;
            match answer.map_err(|cause| self.explain(cause)) {
                Err(error) if error.is_transient() && was_idle => {}
                Err(error) if error.is_transient() => return Err(error),
                answer => {
                    *idle = Some(connection);
                    return answer;
                }
            }
        }
    }

    /// Those of some global variables that the server has.
    pub async fn variables(&self, names: &[&str]) -> Result<Variables> {
        let sql = format!("SHOW GLOBAL VARIABLES WHERE Variable_name IN ('version', '{}')", names.join("', '"));
        Ok(Variables(self.ask(&sql).await?))
    }
}

pub struct Variables(Vec<Vec<String>>);

impl Variables {
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().find(|row| row[0] == name).map(|row| &*row[1])
    }

    pub fn is_mariadb(&self) -> bool {
        self.get("version").is_some_and(|version| version.contains("MariaDB"))
    }
}
