//! `--connect`: statements go to a daemon, and their rows print just as they would from this process.

use std::{path::Path, pin::Pin, sync::Arc};

use freshet_api::{Error, Result, options::secrets, types::render::quote};
use futures::{StreamExt, TryStreamExt};
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, pem::PemObject},
};
use tokio_postgres::{AsyncMessage, Client, SimpleQueryMessage, SimpleQueryRow, SimpleQueryStream, config::SslMode};
use tokio_postgres_rustls::MakeRustlsConnect;
use url::{Host, Url};

use super::{
    Signals,
    output::{self, Format, Printable},
};
use crate::{
    Script,
    server::postgres::{CELLS_AS_JSON, DIRECTORY},
};

const DEFAULT_PORT: u16 = 5480;
const ROWS_AT_ONCE: usize = 1024;

pub struct Remote {
    client: Client,
    tls: MakeRustlsConnect,
}

fn bad_url(what: &str) -> Error {
    Error::new(format!("cannot use the URL of --connect: {what}"))
        .hint("give it as postgres://HOST:PORT/DATABASE, with sslmode and sslrootcert after a `?` if need be")
}

/// The daemon's certificate is always checked: against `authorities`, or else the system's.
fn tls(authorities: Option<&str>) -> Result<MakeRustlsConnect> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match authorities {
        Some(path) => {
            let pem = std::fs::read(path).map_err(|cause| Error::io(format_args!("read `{path}`"), &cause))?;
            CertificateDer::pem_slice_iter(&pem).flatten().collect()
        }
        None => rustls_native_certs::load_native_certs().certs,
    });
    let builder = ClientConfig::builder_with_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()));
    let builder = builder.with_safe_default_protocol_versions().map_err(Error::internal)?;
    Ok(MakeRustlsConnect::new(builder.with_root_certificates(roots).with_no_client_auth()))
}

/// `script` is the name for the daemon's "<query>".
fn explain(cause: &tokio_postgres::Error, script: &str) -> Error {
    let Some(theirs) = cause.as_db_error() else {
        let causes = std::iter::successors(Some(cause as &dyn std::error::Error), |cause| cause.source());
        let causes = causes.map(ToString::to_string).collect::<Vec<_>>().join(": ");
        return Error::new(format!("cannot talk to the daemon: {causes}")).hint(match &causes {
            text if text.contains("password") => "set FRESHET_PASSWORD",
            text if text.contains("CaUsedAsEndEntity") => {
                "give the daemon a certificate with basicConstraints CA:FALSE"
            }
            text if text.contains("certificate") => "give its authority's PEM file as sslrootcert in the URL",
            _ => "check that `freshet serve` runs there; a statement that was cut off may have taken effect",
        });
    };
    let error = theirs
        .detail()
        .into_iter()
        .fold(Error::new(theirs.message()), |own, place| own.place(place.replacen("<query>", script, 1)));
    theirs.hint().into_iter().fold(error, Error::hint)
}

impl Remote {
    /// Relative paths start from `directory` if the daemon is on this machine.
    pub async fn connect(url: &str, settings: &[(String, String)], directory: &Path) -> Result<Self> {
        let url = Url::parse(url).ok().filter(|url| ["postgres", "postgresql"].contains(&url.scheme()));
        let url = url.ok_or_else(|| bad_url("it is no postgres:// URL"))?;
        let decoded = |text: &str| percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned();
        let host = match url.host().ok_or_else(|| bad_url("it has no host"))? {
            Host::Ipv6(address) => address.to_string(),
            other => other.to_string(),
        };
        let (mut config, mut authorities) = (tokio_postgres::Config::new(), None);
        config.host(&host).port(url.port().unwrap_or(DEFAULT_PORT)).dbname(decoded(url.path().trim_start_matches('/')));
        config.user("freshet").connect_timeout(std::time::Duration::from_secs(10));
        if let Some(password) = url.password().map(decoded).or(crate::server::password()?) {
            secrets::remember(&password);
            config.password(password);
        }
        for (key, value) in url.query_pairs() {
            match (&*key, &*value) {
                ("sslmode", "disable") => drop(config.ssl_mode(SslMode::Disable)),
                ("sslmode", "prefer" | "allow") => {}
                ("sslmode", "require" | "verify-ca" | "verify-full") => drop(config.ssl_mode(SslMode::Require)),
                ("sslrootcert", path) => authorities = Some(path.to_owned()),
                _ => return Err(bad_url(&format!("`{key}` is unknown, or has an unknown value"))),
            }
        }
        let is_here =
            host == "localhost" || host.parse::<std::net::IpAddr>().is_ok_and(|address| address.is_loopback());
        let own = [(CELLS_AS_JSON, "on"), (DIRECTORY, directory.to_str().unwrap_or_default())]
            .into_iter()
            .take(1 + usize::from(is_here));
        let escaped = |text: String| {
            text.chars()
                .flat_map(|own| (own.is_whitespace() || own == '\\').then_some('\\').into_iter().chain([own]))
                .collect::<String>()
        };
        let options = own.chain(settings.iter().map(|(key, value)| (&**key, &**value)));
        config.options(
            options.map(|(key, value)| format!("-c {} ", escaped(format!("{key}={value}")))).collect::<String>(),
        );
        let tls = tls(authorities.as_deref())?;
        let (client, mut connection) = config.connect(tls.clone()).await.map_err(|cause| explain(&cause, "--set"))?;
        tokio::spawn(futures::stream::poll_fn(move |context| connection.poll_message(context)).try_for_each(
            async |message| {
                match message {
                    AsyncMessage::Notice(notice) if notice.severity() == "WARNING" => {
                        tracing::warn!("{}", notice.message())
                    }
                    AsyncMessage::Notice(notice) => tracing::info!("{}", notice.message()),
                    _ => {}
                }
                Ok(())
            },
        ));
        Ok(Self { client, tls })
    }

    pub fn is_closed(&self) -> bool {
        self.client.is_closed()
    }

    /// A signal cancels the statement, and a second one gives up on it.
    pub async fn execute(&self, script: &Script, format: Format) -> Result<()> {
        if script.text().contains('\0') {
            return Err(Error::new("a statement for a daemon cannot hold a zero byte").hint("write chr(0)"));
        }
        let mut signals = Signals::new()?;
        let cancelling = async {
            signals.next().await;
            let _ = self.client.cancel_token().cancel_query(self.tls.clone()).await;
            signals.next().await;
        };
        tokio::select! {
            outcome = self.print_results(script, format) => outcome,
            () = cancelling => Err(Error::new("interrupted before the daemon answered")),
        }
    }

    async fn print_results(&self, script: &Script, format: Format) -> Result<()> {
        let messages =
            self.client.simple_query_raw(script.text()).await.map_err(|cause| explain(&cause, script.name()))?;
        let mut results = Results {
            messages: Box::pin(messages),
            script: script.name(),
            columns: Vec::new(),
            has_rows: false,
            failure: None,
        };
        while let Some(message) = results.next_message().await? {
            if let SimpleQueryMessage::RowDescription(columns) = message {
                (results.columns, results.has_rows) =
                    (columns.iter().map(|column| column.name().into()).collect(), true);
                output::print(&mut results, format).await?;
                // No one reads any more, as after `head`, and the rest of the result could be endless.
                if results.has_rows {
                    break;
                }
            }
        }
        Ok(())
    }
}

struct Results<'a> {
    messages: Pin<Box<SimpleQueryStream>>,
    script: &'a str,
    columns: Vec<String>,
    /// Whether the result at hand goes on.
    has_rows: bool,
    /// One that is due after the rows before it.
    failure: Option<Error>,
}

impl Results<'_> {
    async fn next_message(&mut self) -> Result<Option<SimpleQueryMessage>> {
        self.failure.take().map_or(Ok(()), Err)?;
        self.messages.next().await.transpose().map_err(|cause| explain(&cause, self.script))
    }

    async fn next_rows<T>(&mut self, convert: impl Fn(&[String], &SimpleQueryRow) -> T) -> Result<Option<Vec<T>>> {
        let mut rows = Vec::new();
        while self.has_rows && rows.len() < ROWS_AT_ONCE && (self.failure.is_none() || rows.is_empty()) {
            match self.next_message().await {
                Ok(Some(SimpleQueryMessage::Row(row))) => rows.push(convert(&self.columns, &row)),
                Ok(_) => self.has_rows = false,
                Err(error) if rows.is_empty() => return Err(error),
                Err(error) => self.failure = Some(error),
            }
        }
        Ok(Some(rows).filter(|rows| !rows.is_empty()))
    }
}

impl Printable for Results<'_> {
    fn columns(&self) -> &[String] {
        &self.columns
    }

    async fn cells(&mut self) -> Result<Option<Vec<Vec<Option<String>>>>> {
        let text = |json: &str| serde_json::from_str(json).unwrap_or_else(|_| json.to_owned());
        self.next_rows(|_, row| (0..row.len()).map(|index| row.get(index).map(text)).collect()).await
    }

    async fn objects(&mut self) -> Result<Option<Vec<String>>> {
        self.next_rows(|columns, row| {
            let member = |(index, name): (usize, &String)| {
                let mut text = String::new();
                quote(name, &mut text);
                text + ":" + row.get(index).unwrap_or("null")
            };
            format!("{{{}}}", columns.iter().enumerate().map(member).collect::<Vec<_>>().join(","))
        })
        .await
    }
}
