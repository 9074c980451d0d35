//! `properties.*`: the Java client's settings, as Flink users have them, turned into librdkafka's.

use std::collections::BTreeMap;

use freshet_api::{
    Error, OptionSpec, Options, Result,
    options::{self, Entry, secrets, units},
};
use rdkafka::{ClientConfig, config::RDKafkaLogLevel, error::KafkaError};
use regex::Regex;

pub const SERVERS: OptionSpec = OptionSpec::new("properties.bootstrap.servers", "The brokers, as `host:port,..`.");
pub const GROUP: OptionSpec = OptionSpec::new(
    "properties.group.id",
    "The group whose offsets are committed for lag monitors. By default `freshet-<pipeline>`.",
);
pub const ANY: OptionSpec =
    OptionSpec::new("properties.*", "Any librdkafka setting, and the Java client's for SASL and for PEM files.");

/// Java's name, and librdkafka's for the same thing.
const RENAMED: [(&str, &str); 10] = [
    ("fetch.max.wait.ms", "fetch.wait.max.ms"),
    ("max.request.size", "message.max.bytes"),
    ("receive.buffer.bytes", "socket.receive.buffer.bytes"),
    ("send.buffer.bytes", "socket.send.buffer.bytes"),
    ("request.timeout.ms", "socket.timeout.ms"),
    ("ssl.truststore.location", "ssl.ca.location"),
    ("ssl.truststore.certificates", "ssl.ca.pem"),
    ("ssl.keystore.certificate.chain", "ssl.certificate.pem"),
    ("ssl.keystore.key", "ssl.key.pem"),
    ("sasl.mechanism", "sasl.mechanisms"),
];

/// Settings that tune the Java client's own workings, that ask for reports which no one reads, or that Freshet's
/// guarantees overrule.
const WITHOUT_EFFECT: [&str; 15] = [
    "allow.auto.create.topics",
    "auto.commit.interval.ms",
    "debug",
    "default.api.timeout.ms",
    "enable.auto.commit",
    "enable.auto.offset.store",
    "enable.partition.eof",
    "key.deserializer",
    "log_level",
    "max.poll.records",
    "partition.assignment.strategy",
    "ssl.enabled.protocols",
    "ssl.protocol",
    "statistics.interval.ms",
    "value.deserializer",
];

#[derive(Clone)]
pub struct Properties {
    pub servers: String,
    pub group: Option<String>,
    /// `auto.offset.reset`, which counts only for a group that has no offsets.
    pub reset: String,
    pub commits_offsets: bool,
    native: BTreeMap<String, String>,
}

impl Properties {
    pub fn new(options: &Options) -> Result<Self> {
        let servers = options.text(&SERVERS)?.filter(|servers| !servers.trim().is_empty());
        let servers = servers.ok_or_else(|| options::missing(&SERVERS))?;
        let mut properties =
            Self { servers, group: None, reset: "earliest".into(), commits_offsets: true, native: BTreeMap::new() };
        for entry in options.iter() {
            if let Some(key) = entry.key.strip_prefix("properties.") {
                properties.take(key, entry).map_err(|error| error.at(entry.span))?;
            }
        }
        Ok(properties)
    }

    fn take(&mut self, key: &str, entry: &Entry) -> Result<()> {
        let value = entry.resolved()?;
        let wrong = |expected: String| {
            Error::new(format!("option '{}' cannot be '{}'", entry.key, entry.shown())).hint(format!("give {expected}"))
        };
        match key {
            "group.id" => self.group = Some(value),
            // librdkafka takes both names, and either could overrule the other.
            "auto.offset.reset" | "topic.auto.offset.reset" => {
                let choices = ["earliest", "latest", "none"].map(|choice| (choice, choice));
                self.reset = units::choice(&value, &choices).map_err(wrong)?.into();
            }
            "commit.offsets.on.checkpoint" => self.commits_offsets = units::flag(&value).map_err(wrong)?,
            "sasl.jaas.config" => self.take_login(&value)?,
            "ssl.endpoint.identification.algorithm" if value.is_empty() => self.set(key, "none")?,
            "receive.buffer.bytes" | "send.buffer.bytes" if value == "-1" => self.set(key, "0")?,
            "ssl.truststore.type" if value.eq_ignore_ascii_case("PEM") => {}
            "ssl.keystore.type" if ["PEM", "PKCS12"].contains(&value.to_uppercase().as_str()) => {}
            "ssl.truststore.type" | "ssl.truststore.password" | "ssl.keystore.type" => return Err(java_store()),
            _ if key.ends_with(".location") => self.take_file(key, entry)?,
            _ if WITHOUT_EFFECT.contains(&key) => tracing::warn!("option '{}' has no effect in Freshet", entry.key),
            _ => self.set(key, &value)?,
        }
        Ok(())
    }

    fn take_file(&mut self, key: &str, entry: &Entry) -> Result<()> {
        if entry.value == "probe" {
            return self.set(key, "probe");
        }
        let path = entry.resolved_path()?;
        let content = match path.is_dir() {
            true => Vec::new(),
            false => {
                std::fs::read(&path).map_err(|cause| Error::io(format_args!("read `{}`", path.display()), &cause))?
            }
        };
        let path = path.to_string_lossy();
        match (key, content.windows(10).any(|window| window == b"-----BEGIN")) {
            _ if content.starts_with(b"\xfe\xed\xfe\xed") => Err(java_store()),
            ("ssl.truststore.location", false) => Err(java_store()),
            ("ssl.keystore.location", true) => {
                self.set("ssl.certificate.location", &path)?;
                self.set("ssl.key.location", &path)
            }
            _ => self.set(key, &path),
        }
    }

    fn take_login(&mut self, jaas: &str) -> Result<()> {
        for name in ["username", "password"] {
            let setting = Regex::new(&format!(r#"\b{name}\s*=\s*(?:"((?:[^"\\]|\\.)*)"|'([^']*)'|([^\s;]+))"#));
            let found = setting
                .map_err(Error::internal)?
                .captures(jaas)
                .and_then(|found| found.iter().skip(1).flatten().next());
            let Some(value) = found else {
                return Err(Error::new(format!("'sasl.jaas.config' has no {name}"))
                    .hint("give a PlainLoginModule or ScramLoginModule line with username and password"));
            };
            let value = value.as_str().replace("\\\"", "\"").replace("\\\\", "\\");
            if name == "password" {
                secrets::remember(&value);
            }
            self.set(&format!("sasl.{name}"), &value)?;
        }
        Ok(())
    }

    fn set(&mut self, key: &str, value: &str) -> Result<()> {
        let native = RENAMED.iter().find(|(java, _)| *java == key).map_or(key, |(_, native)| native);
        match ClientConfig::new().set(native, value).create_native_config() {
            Ok(_) => drop(self.native.insert(native.into(), value.into())),
            Err(KafkaError::ClientConfig(_, reason, ..)) if !reason.starts_with("No such") => {
                return Err(Error::new(format!("option 'properties.{key}' is refused: {reason}")));
            }
            Err(_) => {
                let common = ["bootstrap.servers", "group.id", "security.protocol", "sasl.username", "sasl.password"];
                let known = common.into_iter().chain(["sasl.jaas.config", "isolation.level", "auto.offset.reset"]);
                let nearest = freshet_api::error::nearest(key, known.chain(RENAMED.iter().map(|(java, _)| *java)));
                return Err(Error::new(format!("unknown option 'properties.{key}'")).hint(format!(
                    "the nearest common option is 'properties.{}'; any librdkafka setting can be given",
                    nearest.unwrap_or_default()
                )));
            }
        }
        Ok(())
    }

    /// Their configurations cannot tell, since those hide passwords.
    pub fn can_share_client_with(&self, other: &Self) -> bool {
        self.native == other.native
    }

    /// A client's configuration: `defaults`, then the user's settings, then what correctness demands.
    pub fn config(&self, defaults: &[(&str, String)]) -> ClientConfig {
        let mut config = ClientConfig::new();
        config.set("client.id", "freshet").set("isolation.level", "read_committed").set("check.crcs", "true");
        let first_backoff = self.native.get("reconnect.backoff.ms").and_then(|millis| millis.parse().ok());
        config.set("reconnect.backoff.max.ms", first_backoff.unwrap_or(0).max(2000).to_string());
        config.set("enable.metrics.push", "false");
        for (key, value) in defaults.iter().map(|(k, v)| (*k, v)).chain(self.native.iter().map(|(k, v)| (&**k, v))) {
            config.set(key, value);
        }
        config.set("enable.auto.commit", "false").set("enable.auto.offset.store", "false");
        config.set("auto.offset.reset", "error").set("enable.partition.eof", "true");
        // Failures reach the user as errors, so the library's own log would only repeat them.
        config.set("log_level", "0").set_log_level(RDKafkaLogLevel::Emerg);
        config
    }

    /// librdkafka refuses a consumer over two limits that Java's does not tie to its other settings, so those yield.
    pub fn consumer_config(&self, defaults: &[(&str, String)]) -> ClientConfig {
        let mut config = self.config(defaults);
        let number = |key, default: u32| config.get(key).and_then(|value| value.parse().ok()).unwrap_or(default);
        let request = number("message.max.bytes", 1_000_000).min(number("fetch.max.bytes", u32::MAX)).max(1000);
        let pause = number("max.poll.interval.ms", 300_000).max(number("session.timeout.ms", 45_000));
        config.set("message.max.bytes", request.to_string()).set("max.poll.interval.ms", pause.to_string());
        config
    }
}

fn java_store() -> Error {
    Error::new("Java key and trust stores cannot be read").hint(
        "export the certificates with `keytool -exportcert -rfc`, and give the PEM file as 'properties.ssl.ca.location'",
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn properties(pairs: &[(&str, &str)]) -> Result<Properties> {
        let pairs = [("bootstrap.servers", "127.0.0.1:1")].iter().chain(pairs);
        Properties::new(&pairs.map(|(k, v)| Entry::new(&format!("properties.{k}"), *v, ".".as_ref())).collect())
    }

    #[test]
    fn a_jaas_line_gives_the_login() {
        let jaas =
            r#"org.apache.kafka.common.security.plain.PlainLoginModule required username="u" password="a\"b c";"#;
        let config = properties(&[("sasl.jaas.config", jaas)]).unwrap().config(&[]);
        assert_eq!((config.get("sasl.username"), config.get("sasl.password")), (Some("u"), Some("a\"b c")));
    }

    #[test]
    fn no_setting_makes_offsets_reset_in_silence() {
        let config = properties(&[("auto.offset.reset", "latest")]).unwrap().config(&[]);
        assert_eq!(config.get("auto.offset.reset"), Some("error"));
        let config = properties(&[("topic.auto.offset.reset", "latest")]).unwrap().config(&[]);
        assert_eq!(config.get("topic.auto.offset.reset"), None);
    }

    #[test]
    fn another_password_gets_another_link() {
        let link = |password| crate::link::Link::shared(&properties(&[("sasl.password", password)]).unwrap());
        let first = link("one");
        assert!(std::sync::Arc::ptr_eq(&first, &link("one")) && !std::sync::Arc::ptr_eq(&first, &link("two")));
    }

    #[test]
    fn a_setting_that_java_takes_clashes_with_no_default() {
        for setting in [
            ("max.request.size", "104857600"),
            ("fetch.max.bytes", "500000"),
            ("reconnect.backoff.ms", "5000"),
            ("max.poll.interval.ms", "30000"),
            ("session.timeout.ms", "600000"),
            ("receive.buffer.bytes", "-1"),
        ] {
            let mut config = properties(&[setting]).unwrap().consumer_config(&[("fetch.max.bytes", "2000000".into())]);
            assert!(crate::link::connect(config.remove("bootstrap.servers")).is_ok(), "{setting:?}");
        }
    }

    #[test]
    fn unknown_and_unreadable_settings_are_refused() {
        let error = |key, value| properties(&[(key, value)]).err().unwrap().to_string();
        assert!(error("security.protocl", "SSL").contains("'properties.security.protocol'"));
        assert!(error("security.protocol", "pigeon").contains("pigeon"));
        assert!(error("ssl.truststore.type", "JKS").contains("keytool"));
    }
}
