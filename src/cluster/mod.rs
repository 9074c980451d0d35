//! Refreshes on Apache DataFusion Ballista.
//!
//! The caller plans, and sends physical plans. Executors read and write the data files, and the caller commits.

mod chore;
mod client;
mod codec;
pub mod executor;
mod failure;
mod files;
mod functions;
mod joins;
mod prepare;
mod process;
mod reading;
mod remote;
pub mod scheduler;
mod windows;
mod wire;
mod writing;

use std::fmt;

pub use self::{
    files::{Files, Part},
    remote::Remote,
    writing::{Destination, Shape},
};

/// The most that protobuf takes. A plan carries the rows that its caller holds.
const LARGEST_MESSAGE: u32 = i32::MAX as u32;

#[derive(Clone, Debug, PartialEq)]
pub struct Cluster {
    pub scheduler: Endpoint,
    pub is_named_by_client: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Endpoint {
    /// An IPv6 address has its brackets.
    host: String,
    port: u16,
}

impl Endpoint {
    /// The error describes the expected form.
    pub fn parse(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let url = url::Url::parse(&if text.contains("://") { text.into() } else { format!("df://{text}") }).ok();
        let endpoint = url.and_then(|url| {
            let own = Self { host: url.host_str()?.into(), port: url.port().filter(|port| *port > 0)? };
            let is_plain = own.host.chars().all(|c| c.is_ascii_alphanumeric() || "-._:[]".contains(c));
            (is_plain && url.as_str().trim_end_matches('/') == own.to_string()).then_some(own)
        });
        endpoint.ok_or("an address such as 'df://host:50050'".into())
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "df://{}:{}", self.host, self.port)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_a_host_and_a_port() {
        for (text, shown) in
            [("df://a.b:1/", "df://a.b:1"), (" 10.0.0.1:80", "df://10.0.0.1:80"), ("[::1]:9", "df://[::1]:9")]
        {
            assert_eq!(Endpoint::parse(text).unwrap().to_string(), shown);
        }
        for text in ["", "df://a", "http://a:1", "df://a:0", "df://a:1/x", "df://u@a:1", "df://a:1?b", "df://a%2f:1"] {
            assert!(Endpoint::parse(text).is_err(), "{text}");
        }
    }
}
