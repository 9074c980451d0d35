//! The options of the `iceberg` and `dlf` catalogs.

use freshet_api::{
    Error, OptionSpec, Options, Result,
    options::{missing, units},
};
use freshet_storage::{network, s3};
use object_store::aws::AwsCredential;

use crate::auth::Auth;

const URI: OptionSpec = OptionSpec::new("uri", "The catalog's address, without `/v1`.");
const ENDPOINT: OptionSpec = OptionSpec::new("endpoint", "Another name for `uri`.");
pub const WAREHOUSE: OptionSpec =
    OptionSpec::new("warehouse", "The warehouse to ask the catalog for, if it has several.");
const CATALOG_TYPE: OptionSpec = OptionSpec::with_default("catalog-type", "rest", "Only `rest` is supported.");
const TOKEN: OptionSpec = OptionSpec::new("token", "A bearer token.");
const CREDENTIAL: OptionSpec =
    OptionSpec::new("credential", "`client-id:secret`, for which OAuth2 tokens are fetched and renewed.");
const OAUTH_SERVER: OptionSpec =
    OptionSpec::new("oauth2-server-uri", "Where tokens come from. By default the catalog's `/v1/oauth/tokens`.");
const SCOPE: OptionSpec = OptionSpec::with_default("scope", "catalog", "The scope of OAuth2 tokens.");
pub const ACCESS_KEY: OptionSpec = OptionSpec::new("accesskey", "The id of the key that signs each request.");
pub const SECRET_KEY: OptionSpec = OptionSpec::new("secretkey", "Its secret.");
pub const SECURITY_TOKEN: OptionSpec = OptionSpec::new("securitytoken", "For a temporary key.");
pub const REGION: OptionSpec = OptionSpec::new("region", "The catalog's region, such as `cn-hangzhou`.");
const SIGNING_NAME: OptionSpec =
    OptionSpec::with_default("signing-name", "DlfNext", "The service's name in signatures.");

pub const ICEBERG_OPTIONS: &[&OptionSpec] =
    &[&URI, &ENDPOINT, &WAREHOUSE, &CATALOG_TYPE, &TOKEN, &CREDENTIAL, &OAUTH_SERVER, &SCOPE];
pub const DLF_OPTIONS: &[&OptionSpec] =
    &[&URI, &ENDPOINT, &WAREHOUSE, &ACCESS_KEY, &SECRET_KEY, &SECURITY_TOKEN, &REGION, &SIGNING_NAME];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signing {
    None,
    SigV4,
}

pub fn address(options: &Options) -> Result<String> {
    options.required(&CATALOG_TYPE, |text| units::choice(text, &[("rest", ())]))?;
    match (options.optional(&URI, network::address)?, options.optional(&ENDPOINT, network::address)?) {
        (Some(_), Some(_)) => Err(both(&URI, &ENDPOINT, options)),
        (uri, endpoint) => uri.or(endpoint).ok_or_else(|| missing(&URI)),
    }
}

fn both(first: &OptionSpec, second: &OptionSpec, options: &Options) -> Error {
    Error::new(format!("'{}' and '{}' are both given", first.key, second.key))
        .hint("keep one")
        .at(options.span_of(second))
}

pub fn auth(options: &Options, signing: Signing, address: &str) -> Result<Auth> {
    if signing == Signing::SigV4 {
        let keys = AwsCredential {
            key_id: options.required(&ACCESS_KEY, network::header_text)?,
            secret_key: options.required(&SECRET_KEY, |text| Ok(text.to_owned()))?,
            token: options.optional(&SECURITY_TOKEN, network::header_text)?,
        };
        let (region, service) =
            (options.required(&REGION, s3::region)?, options.required(&SIGNING_NAME, network::header_text)?);
        return Ok(Auth::SigV4 { keys, region, service });
    }
    Ok(match (options.optional(&TOKEN, network::header_text)?, options.text(&CREDENTIAL)?) {
        (Some(_), Some(_)) => return Err(both(&TOKEN, &CREDENTIAL, options)),
        (Some(token), None) => Auth::Bearer(token),
        (None, None) => Auth::None,
        (None, Some(credential)) => {
            let (id, secret) =
                credential.split_once(':').map_or((None, &*credential), |(id, secret)| (Some(id), secret));
            freshet_api::options::secrets::remember(secret);
            let mut form = url::form_urlencoded::Serializer::new(String::new());
            form.append_pair("grant_type", "client_credentials").extend_pairs(id.map(|id| ("client_id", id)));
            form.append_pair("client_secret", secret).extend_pairs(options.text(&SCOPE)?.map(|scope| ("scope", scope)));
            let server = options.optional(&OAUTH_SERVER, network::address)?;
            let server = server.unwrap_or_else(|| format!("{address}/v1/oauth/tokens"));
            Auth::OAuth2 { server, form: form.finish(), token: Default::default() }
        }
    })
}
