//! How a request to a catalog says who sends it.

use std::time::{Duration, Instant};

use freshet_api::{Error, Result};
use freshet_storage::network;
use http::{HeaderValue, Method, header};
use object_store::{
    aws::{AwsAuthorizer, AwsCredential},
    client::HttpRequest,
};
use tokio::sync::Mutex;

use crate::rest::{request, send};

pub enum Auth {
    None,
    Bearer(String),
    /// The token comes with the time from which a new one is fetched.
    OAuth2 {
        server: String,
        form: String,
        token: Mutex<Option<(String, Instant)>>,
    },
    SigV4 {
        keys: AwsCredential,
        region: String,
        service: String,
    },
}

async fn fetch_token(server: &str, form: &str) -> Result<(String, Instant)> {
    let body = Some(("application/x-www-form-urlencoded", form.to_owned()));
    let reply = send(request(&Method::POST, server, body)?, server).await?;
    let token = reply.body["access_token"].as_str().and_then(|token| network::header_text(token).ok());
    let Some(token) = token.filter(|_| reply.status.is_success()) else {
        return Err(Error::new(format!("the OAuth2 server at {server} refuses the credentials: {}", reply.reason()))
            .hint("check 'credential', 'scope' and 'oauth2-server-uri'"));
    };
    let life = Duration::from_secs(reply.body["expires_in"].as_u64().unwrap_or(3600).min(86_400));
    Ok((token, Instant::now() + life * 4 / 5))
}

impl Auth {
    pub async fn sign(&self, request: &mut HttpRequest) -> Result<()> {
        let token = match self {
            Self::None => return Ok(()),
            Self::SigV4 { keys, region, service } => {
                AwsAuthorizer::new(keys, service, region).authorize(request, None);
                return Ok(());
            }
            Self::Bearer(token) => token.clone(),
            Self::OAuth2 { server, form, token } => {
                let mut slot = token.lock().await;
                match slot.as_ref().filter(|(_, until)| Instant::now() < *until) {
                    Some((token, _)) => token.clone(),
                    None => slot.insert(fetch_token(server, form).await?).0.clone(),
                }
            }
        };
        let mut value = HeaderValue::try_from(format!("Bearer {token}")).map_err(Error::internal)?;
        value.set_sensitive(true);
        request.headers_mut().insert(header::AUTHORIZATION, value);
        Ok(())
    }

    /// Forgets a token that was refused. Returns whether another try could then succeed.
    pub async fn renew(&self) -> bool {
        if let Self::OAuth2 { token, .. } = self { token.lock().await.take().is_some() } else { false }
    }

    pub fn cure(&self) -> &'static str {
        match self {
            Self::None => "give the catalog a 'token' or a 'credential'",
            Self::Bearer(_) => "check 'token', and what it is allowed to do",
            Self::OAuth2 { .. } => "check 'credential' and 'scope', and what they are allowed to do",
            Self::SigV4 { .. } => "check 'accessKey', 'secretKey' and 'region', and this machine's clock",
        }
    }
}
