//! A client of Confluent's schema registry. A schema never changes, so each is fetched once.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, OnceLock},
    time::Duration,
};

use freshet_api::{
    Error, Options, Result,
    options::{self, secrets, units},
};
use parking_lot::RwLock;
use reqwest::{Certificate, Client, StatusCode, Url};
use serde::Deserialize;

use super::{Schema, transcode};
use crate::options::{BASIC_SOURCE, BEARER_SOURCE, OLD_URL, TOKEN, TRUSTSTORE, URL, USER_INFO, of_format, value};

const TIMEOUT: Duration = Duration::from_secs(10);
const MOST_REFERENCES: usize = 256;
/// Confluent's codes for a subject, a version or a schema that does not exist.
const NOT_FOUND: [u32; 3] = [40401, 40402, 40403];

pub struct Registry {
    format: &'static str,
    urls: Vec<Url>,
    user_info: Option<(String, String)>,
    token: Option<String>,
    truststore: Option<std::path::PathBuf>,
    client: OnceLock<Result<Client>>,
    /// With why not, for an id that is of no use.
    schemas: RwLock<HashMap<u32, Result<Arc<Schema>, String>>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Registered {
    schema: String,
    schema_type: Option<String>,
    #[serde(default)]
    references: Vec<Reference>,
}

#[derive(Clone, Deserialize, PartialEq, Eq, Hash)]
struct Reference {
    subject: String,
    version: i64,
}

#[derive(Deserialize)]
struct Refusal {
    error_code: u32,
}

fn split(message: &[u8]) -> Option<(u32, &[u8])> {
    let ([0, id @ ..], value) = message.split_first_chunk::<5>()? else { return None };
    Some((u32::from_be_bytes(*id), value))
}

impl Registry {
    pub fn new(format: &'static str, options: &Options) -> Result<Self> {
        let url = |text: &str| {
            let url = Url::parse(text.trim()).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
            url.iter().filter_map(Url::password).for_each(secrets::remember);
            url.filter(|url| url.username().is_empty() && url.password().is_none())
                .ok_or_else(|| format!("an http or https URL, and any user and password in '{format}.{USER_INFO}'"))
        };
        let old_spec = of_format(format, OLD_URL).filter(|spec| options.entry(spec.key).is_some());
        let spec = old_spec.or(of_format(format, URL)).ok_or_else(|| Error::internal("no registry option"))?;
        let urls =
            options.optional(spec, |text| text.split(',').map(url).collect())?.ok_or_else(|| options::missing(spec))?;
        value(options, (format, BASIC_SOURCE), |text| units::choice(text, &[("USER_INFO", ())]))?;
        value(options, (format, BEARER_SOURCE), |text| units::choice(text, &[("STATIC_TOKEN", ())]))?;
        let user_info = value(options, (format, USER_INFO), |text| {
            let (user, password) = text.split_once(':').ok_or("a user and a password with a colon between them")?;
            secrets::remember(password);
            Ok((user.to_owned(), password.to_owned()))
        })?;
        Ok(Self {
            format,
            urls,
            user_info,
            token: value(options, (format, TOKEN), |text| Ok(text.into()))?,
            truststore: options
                .entry(&format!("{format}.{TRUSTSTORE}"))
                .map(|entry| entry.resolved_path())
                .transpose()?,
            client: OnceLock::new(),
            schemas: RwLock::default(),
        })
    }

    /// A schema that was missing may have been registered since.
    pub fn forget_failures(&self) {
        self.schemas.write().retain(|_, schema| schema.is_ok());
    }

    /// Makes sure that [`Registry::decode`] needs no request for `message`. It blocks.
    pub fn prepare(&self, message: &[u8]) -> Result<()> {
        let Some((id, _)) = split(message).filter(|(id, _)| !self.schemas.read().contains_key(id)) else {
            return Ok(());
        };
        let texts = tokio::runtime::Handle::current().block_on(self.texts(id))?;
        let schema = texts
            .and_then(|texts| Schema::new(id, &texts).map_err(|why| format!("the schema {id} cannot be used: {why}")));
        self.schemas.write().insert(id, schema.map(Arc::new));
        Ok(())
    }

    /// A message as JSON, with its writer's schema.
    pub fn decode(&self, message: &[u8]) -> Result<(String, Arc<Schema>), String> {
        let (id, value) =
            split(message).ok_or("it does not start with a zero byte and a schema id, as Confluent's Avro does")?;
        let schema = self.schemas.read().get(&id).cloned().unwrap_or_else(|| Err(unknown(id)))?;
        Ok((transcode::to_json(&schema, value)?, schema))
    }

    /// The texts of a schema and, before it, of all that it refers to. The inner error is a fault of the message.
    async fn texts(&self, id: u32) -> Result<Result<Vec<String>, String>> {
        let Some(root) = self.get(&["schemas", "ids", &id.to_string()]).await? else { return Ok(Err(unknown(id))) };
        if let Some(kind) = root.schema_type.as_ref().filter(|kind| *kind != "AVRO") {
            return Ok(Err(format!("the schema {id} is {kind}, and not Avro")));
        }
        let (mut open, mut seen, mut texts) = (vec![root], HashSet::new(), Vec::new());
        while let Some(top) = open.last_mut() {
            let Some(reference) = top.references.pop() else {
                texts.extend(open.pop().map(|done| done.schema));
                continue;
            };
            if seen.insert(reference.clone()) {
                let Reference { subject, version } = reference;
                match self.get(&["subjects", &subject, "versions", &version.to_string()]).await? {
                    Some(_) if seen.len() > MOST_REFERENCES => {
                        return Ok(Err(format!("the schema {id} refers to too many others")));
                    }
                    Some(referred) => open.push(referred),
                    None => return Ok(Err(format!("the schema {id} refers to `{subject}`, which the registry lacks"))),
                }
            }
        }
        Ok(Ok(texts))
    }

    fn client(&self) -> Result<Client> {
        let mut builder = Client::builder().timeout(TIMEOUT);
        if let Some(path) = &self.truststore {
            let pem =
                std::fs::read(path).map_err(|cause| Error::io(format_args!("read `{}`", path.display()), &cause))?;
            let trusted = Certificate::from_pem_bundle(&pem).ok().filter(|trusted| !trusted.is_empty());
            let not_pem = || {
                Error::new(format!("`{}` holds no PEM certificate", path.display()))
                    .hint("export a Java truststore with keytool -rfc")
            };
            builder = builder.tls_certs_only(trusted.ok_or_else(not_pem)?);
        } else if self.urls.iter().all(|url| url.scheme() == "http") {
            // A machine without certificates can still do without TLS.
            builder = builder.tls_certs_only([]);
        }
        builder
            .build()
            .map_err(|cause| Error::new(format!("cannot set up the schema registry's client: {}", root_cause(&cause))))
    }

    /// Asks each URL in turn, until one is not down.
    async fn get(&self, path: &[&str]) -> Result<Option<Registered>> {
        let mut answer = Err(Error::internal("no registry"));
        for base in &self.urls {
            answer = self.get_from(base, path).await;
            if !answer.as_ref().is_err_and(Error::is_transient) {
                break;
            }
        }
        answer
    }

    async fn get_from(&self, base: &Url, path: &[&str]) -> Result<Option<Registered>> {
        let mut url = base.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().extend(path);
        }
        let mut request = self.client.get_or_init(|| self.client()).clone()?.get(url);
        request = match (&self.user_info, &self.token) {
            (Some((user, password)), _) => request.basic_auth(user, Some(password)),
            (None, Some(token)) => request.bearer_auth(token),
            (None, None) => request,
        };
        let down = |why: String| {
            Error::transient(format!("the schema registry at {base} is not available: {why}"))
                .hint(format!("check '{}.{URL}'", self.format))
        };
        let response = request.send().await.map_err(|cause| down(root_cause(&cause)))?;
        let (status, body) = (response.status(), response.bytes().await.map_err(|cause| down(root_cause(&cause)))?);
        let is_absent =
            || serde_json::from_slice(&body).is_ok_and(|Refusal { error_code }| NOT_FOUND.contains(&error_code));
        match status {
            StatusCode::OK if let Ok(registered) = serde_json::from_slice(&body) => Ok(Some(registered)),
            StatusCode::NOT_FOUND if is_absent() => Ok(None),
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                Err(Error::new(format!("the schema registry at {base} answers {status}"))
                    .hint(format!("check '{}.{USER_INFO}'", self.format)))
            }
            StatusCode::REQUEST_TIMEOUT | StatusCode::TOO_MANY_REQUESTS => Err(down(status.to_string())),
            _ if status.is_server_error() => Err(down(status.to_string())),
            _ => Err(Error::new(format!("{base} does not answer like a schema registry ({status})"))
                .hint(format!("check '{}.{URL}'", self.format))),
        }
    }
}

fn unknown(id: u32) -> String {
    format!("the schema registry has no schema with the id {id}")
}

fn root_cause(cause: &dyn std::error::Error) -> String {
    std::iter::successors(Some(cause), |cause| cause.source()).last().unwrap_or(cause).to_string()
}
