//! Settings on their way to another process.

use std::sync::Arc;

use freshet_api::{Options, Result};
use object_store::{StaticCredentialProvider, aws::AwsCredential};
use serde::{Deserialize, Serialize};

use super::{Credentials, Settings};
use crate::store_error;

#[derive(Default, Serialize, Deserialize)]
enum SentCredentials {
    #[default]
    Missing,
    Keys {
        id: String,
        secret: String,
        token: Option<String>,
    },
    /// The receiver's own.
    Role,
    /// The keys in the receiver's environment.
    Withheld,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct SentSettings {
    endpoint: Option<String>,
    region: Option<String>,
    is_path_style: Option<bool>,
    credentials: SentCredentials,
}

impl Settings {
    pub(crate) async fn send(&self, is_named_by_client: bool) -> Result<SentSettings> {
        let credentials = match &self.credentials {
            Credentials::Missing => SentCredentials::Missing,
            Credentials::Role => SentCredentials::Role,
            Credentials::Keys(_) if is_named_by_client && !self.is_from_client => SentCredentials::Withheld,
            Credentials::Keys(keys) => {
                let keys = keys.get_credential().await.map_err(|cause| store_error("get a store's keys", &cause))?;
                let AwsCredential { key_id, secret_key, token } = &*keys;
                SentCredentials::Keys { id: key_id.clone(), secret: secret_key.clone(), token: token.clone() }
            }
        };
        let Self { endpoint, region, is_path_style, .. } = self.clone();
        Ok(SentSettings { endpoint, region, is_path_style, credentials })
    }
}

impl SentSettings {
    pub(crate) fn receive(&self) -> Result<Settings> {
        let credentials = match &self.credentials {
            SentCredentials::Missing => Credentials::Missing,
            SentCredentials::Role => Credentials::Role,
            SentCredentials::Withheld => match Settings::new(&Options::default())?.credentials {
                Credentials::Missing => return Err(withheld()),
                own => own,
            },
            SentCredentials::Keys { id, secret, token } => {
                let keys = AwsCredential { key_id: id.clone(), secret_key: secret.clone(), token: token.clone() };
                Credentials::Keys(Arc::new(StaticCredentialProvider::new(keys)))
            }
        };
        let (endpoint, region, is_path_style) = (self.endpoint.clone(), self.region.clone(), self.is_path_style);
        Ok(Settings { endpoint, region, is_path_style, credentials, ..Settings::default() })
    }
}

fn withheld() -> freshet_api::Error {
    freshet_api::Error::new("a warehouse that a client has created does not get the keys of the daemon's catalogs")
        .hint("create it in a pipeline file, or give its executors AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
}

#[cfg(test)]
mod tests {
    use freshet_api::options::Entry;

    use super::*;

    #[tokio::test]
    async fn a_clients_receiver_gets_only_a_clients_keys() {
        for (is_clients_catalog, is_clients_receiver, is_sent) in
            [(false, false, true), (true, false, true), (true, true, true), (false, true, false)]
        {
            let entry =
                |(key, value)| Entry { is_from_client: is_clients_catalog, ..Entry::new(key, value, "".as_ref()) };
            let options = [("s3.access-key", "id"), ("s3.secret-key", "hush")].into_iter().map(entry).collect();
            let sent = Settings::new(&options).unwrap().send(is_clients_receiver).await.unwrap();
            assert_eq!(serde_json::to_string(&sent).unwrap().contains("hush"), is_sent);
        }
    }
}
