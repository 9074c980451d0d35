//! The options of a `WITH (..)` clause, and the specifications that they are checked against.

pub mod secrets;
pub mod units;

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::{Error, Result, Span, error::nearest};

/// An option that something understands. The reference manual is generated from these.
#[derive(Debug)]
pub struct OptionSpec {
    /// A trailing `*` stands for any rest.
    pub key: &'static str,
    pub default: Option<&'static str>,
    pub doc: &'static str,
}

impl OptionSpec {
    pub const fn new(key: &'static str, doc: &'static str) -> Self {
        Self { key, default: None, doc }
    }

    pub const fn with_default(key: &'static str, default: &'static str, doc: &'static str) -> Self {
        Self { key, default: Some(default), doc }
    }

    pub fn covers(&self, key: &str) -> bool {
        self.key.strip_suffix('*').map_or(self.key == key, |prefix| key.starts_with(prefix))
    }
}

/// One option as it was written: references in its value are unresolved.
#[derive(Clone, Serialize, Deserialize)]
pub struct Entry {
    /// In lower case.
    pub key: String,
    pub value: String,
    /// What a relative path in the value is relative to.
    pub base_dir: PathBuf,
    /// Whether a daemon's client wrote it, who may not reach every file.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_from_client: bool,
    #[serde(skip)]
    pub span: Option<Span>,
}

impl Entry {
    pub fn new(key: &str, value: impl Into<String>, base_dir: &Path) -> Self {
        Self {
            key: key.to_lowercase(),
            value: value.into(),
            base_dir: base_dir.to_owned(),
            is_from_client: false,
            span: None,
        }
    }

    pub fn resolved(&self) -> Result<String> {
        let value = secrets::resolve(&self.value, &self.base_dir)
            .map_err(|error| error.context(format_args!("option '{}'", self.key)).at(self.span))?;
        if secrets::is_secret(&self.key) {
            secrets::remember(&value);
        }
        Ok(value)
    }

    /// Has its value masked from now on, if that is a password as it stands.
    pub fn remember_secret(&self) {
        if secrets::is_secret(&self.key) && !secrets::is_reference(&self.value) {
            secrets::remember(&self.value);
        }
    }

    pub fn resolved_path(&self) -> Result<PathBuf> {
        let value = self.resolved()?;
        Ok(self.base_dir.join(value.strip_prefix("file://").unwrap_or(&value)))
    }

    /// The value as it may be printed.
    pub fn shown(&self) -> &str {
        if secrets::is_secret(&self.key) && !secrets::is_reference(&self.value) { secrets::MASK } else { &self.value }
    }
}

impl std::fmt::Debug for Entry {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "'{}' = '{}'", self.key, self.shown())
    }
}

/// Options in the order they were written.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Options(Vec<Entry>);

impl Options {
    /// Adds an entry, or replaces the one with its key.
    pub fn set(&mut self, entry: Entry) {
        match self.0.iter_mut().find(|old| old.key == entry.key) {
            Some(old) => *old = entry,
            None => self.0.push(entry),
        }
    }

    pub fn overridden_by(&self, overrides: &Options) -> Options {
        self.iter().chain(overrides.iter()).cloned().collect()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Entry> {
        self.0.iter()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn entry(&self, key: &str) -> Option<&Entry> {
        self.iter().find(|entry| entry.key == key)
    }

    pub fn span_of(&self, spec: &OptionSpec) -> Option<Span> {
        self.entry(spec.key).and_then(|entry| entry.span)
    }

    /// Whether both were written with the same keys and values, in any order.
    pub fn reads_like(&self, other: &Options) -> bool {
        self.0.len() == other.0.len()
            && self.iter().all(|entry| other.entry(&entry.key).is_some_and(|twin| twin.value == entry.value))
    }

    /// Refuses an option that none of `groups` covers.
    pub fn check_known(&self, groups: &[&[&OptionSpec]]) -> Result<()> {
        let specs = || groups.iter().copied().flatten();
        let Some(unknown) = self.iter().find(|entry| !specs().any(|spec| spec.covers(&entry.key))) else {
            return Ok(());
        };
        let error = Error::new(format!("unknown option '{}'", unknown.key)).at(unknown.span);
        Err(match nearest(&unknown.key, specs().map(|spec| spec.key)) {
            Some(known) => error.hint(format!("the nearest known option is '{known}'")),
            None => error.hint("no option applies here"),
        })
    }

    /// The resolved value, or else the default.
    pub fn text(&self, spec: &OptionSpec) -> Result<Option<String>> {
        self.entry(spec.key).map_or(Ok(spec.default.map(str::to_owned)), |entry| entry.resolved().map(Some))
    }

    /// The value read by `parse`, whose error describes the expected form.
    pub fn optional<T>(&self, spec: &OptionSpec, parse: impl FnOnce(&str) -> Result<T, String>) -> Result<Option<T>> {
        let Some(text) = self.text(spec)? else { return Ok(None) };
        parse(&text).map(Some).map_err(|expected| {
            let shown = self.entry(spec.key).map_or(text.as_str(), Entry::shown);
            Error::new(format!("option '{}' cannot be '{shown}'", spec.key))
                .hint(format!("give {expected}"))
                .at(self.span_of(spec))
        })
    }

    pub fn required<T>(&self, spec: &OptionSpec, parse: impl FnOnce(&str) -> Result<T, String>) -> Result<T> {
        self.optional(spec, parse)?.ok_or_else(|| missing(spec))
    }
}

pub fn missing(spec: &OptionSpec) -> Error {
    Error::new(format!("option '{}' is missing", spec.key))
        .hint(format!("add '{}' = '..' to WITH. {}", spec.key, spec.doc))
}

impl FromIterator<Entry> for Options {
    fn from_iter<I: IntoIterator<Item = Entry>>(entries: I) -> Self {
        let mut options = Self::default();
        entries.into_iter().for_each(|entry| options.set(entry));
        options
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const INTERVAL: OptionSpec = OptionSpec::with_default("checkpoint.interval", "5s", "");
    const PROPERTIES: OptionSpec = OptionSpec::new("properties.*", "");

    fn options(key: &str, value: &str) -> Options {
        [Entry::new(key, value, Path::new(env!("CARGO_MANIFEST_DIR")))].into_iter().collect()
    }

    #[test]
    fn an_unknown_option_names_the_nearest() {
        let known: &[&OptionSpec] = &[&INTERVAL, &PROPERTIES];
        options("Properties.group.id", "g").check_known(&[known]).unwrap();
        let error = options("checkpoint.intervall", "1s").check_known(&[known]).unwrap_err();
        assert!(error.to_string().ends_with("is 'checkpoint.interval'"), "{error}");
    }

    #[test]
    fn references_resolve_on_use() {
        let text = |value| options(INTERVAL.key, value).text(&INTERVAL);
        assert_eq!(text("<${env:CARGO_PKG_NAME}> ${x}").unwrap().unwrap(), "<freshet-api> ${x}");
        assert!(text("${file:Cargo.toml}").unwrap().unwrap().starts_with("[package]"));
        assert!(text("${env:FRESHET_UNSET}").unwrap_err().message().contains("`FRESHET_UNSET` is not set"));
        assert!(text("${env:OPEN").is_err());
    }

    #[test]
    fn a_used_password_is_masked_in_errors() {
        let options = options("properties.sasl.password", "tr0ub4dor");
        let entry = options.iter().next().unwrap();
        let error = Error::new(format!("refused {}", entry.resolved().unwrap()));
        assert_eq!(error.to_string(), "refused ******");
        assert_eq!(entry.shown(), secrets::MASK);
    }
}
