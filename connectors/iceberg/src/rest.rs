//! Requests to a REST catalog.

use std::time::Duration;

use freshet_api::{Error, Result};
use freshet_storage::network;
use http::{Method, StatusCode, header};
use object_store::client::{HttpRequest, HttpRequestBody};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use tokio::sync::OnceCell;

use crate::auth::Auth;

const TRIES: u32 = 6;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

pub struct Rest {
    pub address: String,
    warehouse: Option<String>,
    auth: Auth,
    config: OnceCell<Value>,
}

pub struct Reply {
    pub status: StatusCode,
    pub body: Value,
    /// Whether the same request was sent before, and may have been carried out then.
    pub was_repeated: bool,
}

impl Reply {
    pub fn reason(&self) -> String {
        let said = [
            &self.body["error"]["message"],
            &self.body["error_description"],
            &self.body["error"],
            &self.body["message"],
        ];
        match said.into_iter().find_map(Value::as_str) {
            Some(text) => format!(
                "{} ({})",
                text.lines().next().unwrap_or_default().chars().take(300).collect::<String>(),
                self.status.as_u16()
            ),
            None => self.status.to_string(),
        }
    }
}

/// `body` is a content type and a text.
pub fn request(method: &Method, url: &str, body: Option<(&str, String)>) -> Result<HttpRequest> {
    let request =
        http::Request::builder().method(method).uri(url).header("x-iceberg-access-delegation", "vended-credentials");
    let built = match body {
        Some((kind, text)) => request.header(header::CONTENT_TYPE, kind).body(text.into()),
        None => request.body(HttpRequestBody::empty()),
    };
    built.map_err(|cause| Error::new(format!("`{url}` cannot be requested: {cause}")))
}

/// One try. Throttling and a server's failure are transient errors.
pub async fn send(request: HttpRequest, server: &str) -> Result<Reply> {
    let client = network::client()?;
    let exchange = async {
        let response = client.execute(request).await?;
        Ok::<_, object_store::client::HttpError>((response.status(), response.into_body().bytes().await?))
    };
    let away = |why: String| Error::transient(format!("the catalog at {server} does not answer: {why}"));
    let (status, bytes) = exchange.await.map_err(|cause| away(network::root_cause(&cause)))?;
    let reply = Reply { status, body: serde_json::from_slice(&bytes).unwrap_or_default(), was_repeated: false };
    match status.as_u16() {
        408 | 429 | 500 | 502.. => Err(away(reply.reason())),
        _ => Ok(reply),
    }
}

fn escaped(text: &str) -> String {
    utf8_percent_encode(text, ESCAPED).to_string()
}

impl Rest {
    pub fn new(address: String, warehouse: Option<String>, auth: Auth) -> Self {
        Self { address, warehouse, auth, config: OnceCell::new() }
    }

    /// Every request of ours is safe to repeat: it reads, or it asserts the state that it changes.
    async fn exchange(
        &self,
        method: &Method,
        path: &str,
        query: &[(&str, &str)],
        body: Option<&Value>,
    ) -> Result<Reply> {
        let pairs: Vec<_> = query.iter().map(|(key, value)| format!("{key}={}", escaped(value))).collect();
        let url = format!("{}/v1/{path}{}{}", self.address, if pairs.is_empty() { "" } else { "?" }, pairs.join("&"));
        let (mut failures, mut is_renewed) = (0, false);
        loop {
            let mut request = request(method, &url, body.map(|body| ("application/json", body.to_string())))?;
            let outcome = async {
                self.auth.sign(&mut request).await?;
                send(request, &self.address).await
            };
            match outcome.await {
                Ok(reply) if [401, 419].contains(&reply.status.as_u16()) && !is_renewed && self.auth.renew().await => {
                    is_renewed = true
                }
                Ok(reply) if [401, 403, 419].contains(&reply.status.as_u16()) => {
                    let message =
                        format!("the catalog at {} refuses the credentials: {}", self.address, reply.reason());
                    return Err(Error::new(message).hint(self.auth.cure()));
                }
                Ok(reply) => return Ok(Reply { was_repeated: failures > 0, ..reply }),
                Err(error) if error.is_transient() && failures + 1 < TRIES => {
                    tokio::time::sleep(Duration::from_millis(50 << failures)).await;
                    failures += 1;
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// The catalog's `defaults` and `overrides`.
    pub async fn config(&self) -> Result<&Value> {
        let fetch = async || {
            let query: Vec<_> = self.warehouse.iter().map(|name| ("warehouse", &**name)).collect();
            match self.exchange(&Method::GET, "config", &query, None).await? {
                reply if reply.status.is_success() && reply.body.is_object() => Ok(reply.body),
                reply => {
                    Err(Error::new(format!("there is no such Iceberg catalog at {}: {}", self.address, reply.reason()))
                        .hint("check 'uri' and 'warehouse'"))
                }
            }
        };
        self.config.get_or_try_init(fetch).await
    }

    /// `route` has the steps of the path after the catalog's prefix. The reply may be a refusal.
    pub async fn call(
        &self,
        method: Method,
        route: &[String],
        query: &[(&str, &str)],
        body: Option<&Value>,
    ) -> Result<Reply> {
        let config = self.config().await?;
        let prefix = config["overrides"]["prefix"].as_str().or(config["defaults"]["prefix"].as_str());
        let steps = prefix.map(String::from).into_iter().chain(route.iter().map(|step| escaped(step)));
        self.exchange(&method, &steps.collect::<Vec<_>>().join("/"), query, body).await
    }

    /// `action` reads like "create the table".
    pub fn accepted(&self, action: &str, reply: Reply) -> Result<Value> {
        match reply.status.is_success() {
            true => Ok(reply.body),
            false => {
                Err(Error::new(format!("the catalog at {} refuses to {action}: {}", self.address, reply.reason())))
            }
        }
    }

    /// `None` if there is no such thing.
    pub async fn get(&self, route: &[String]) -> Result<Option<Value>> {
        let reply = self.call(Method::GET, route, &[], None).await?;
        let action = format!("load `{}`", route.last().map_or("", String::as_str));
        (reply.status != StatusCode::NOT_FOUND).then(|| self.accepted(&action, reply)).transpose()
    }

    /// The items under `key`, from all pages.
    pub async fn list(&self, route: &[String], key: &str) -> Result<Vec<Value>> {
        let (mut items, mut token) = (Vec::new(), None::<String>);
        loop {
            let query: Vec<_> = token.iter().map(|token| ("pageToken", &**token)).collect();
            let reply = self.call(Method::GET, route, &query, None).await?;
            if reply.status == StatusCode::NOT_FOUND {
                return Ok(items);
            }
            let page = self.accepted("list its contents", reply)?;
            items.extend(page[key].as_array().into_iter().flatten().cloned());
            let next =
                page["next-page-token"].as_str().filter(|next| !next.is_empty() && Some(*next) != token.as_deref());
            let Some(next) = next else { return Ok(items) };
            token = Some(next.into());
        }
    }
}
