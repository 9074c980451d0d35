//! What a daemon's clients may reach on its machine.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use freshet_api::{
    Error, Options, Result,
    options::{
        Entry,
        secrets::{self, Reference},
        units::show_size,
    },
};

use super::{Session, settings::Settings};
use crate::{
    catalog::{
        lakes::{self, ROOT},
        warehouse::resolve,
    },
    sql::{Censor, ast::Ident},
};

/// How the keys end whose value names a file.
const FILE_KEYS: [&str; 5] = ["path", ".location", ".file", ".keytab", "sslrootcert"];
/// How the keys end whose value says where a login is sent.
const ADDRESS_KEYS: [&str; 6] = ["hostname", "port", "instance", ".servers", ".broker.list", ".url"];
/// These have Kafka's client load a library or run a command.
const CODE_KEYS: [&str; 4] = ["plugin.library", "ssl.engine", "ssl.providers", "kinit.cmd"];

pub(crate) struct Access {
    folders: Vec<PathBuf>,
    secrets: Vec<Reference>,
    /// It has the catalog, and so passwords.
    own_folder: PathBuf,
    statement_size: usize,
}

/// One connection or request.
pub(super) struct Client(Arc<Access>);

/// For a client's statement that was checked before it was stored.
pub(super) struct Marker;

fn real_path(path: &Path) -> std::io::Result<PathBuf> {
    std::path::absolute(path).and_then(|path| resolve(&path))
}

impl Session {
    /// A secret is the name of a variable, or the path of a file or folder. `env:` or `file:` may say which.
    pub(crate) fn access(&self, paths: &[PathBuf], secrets: &[String]) -> Result<Arc<Access>> {
        let real =
            |path: &Path| real_path(path).map_err(|cause| Error::io(format_args!("open `{}`", path.display()), &cause));
        let mut allowed = Vec::new();
        for secret in secrets {
            if !secret.starts_with("file:") {
                allowed.push(Reference::Variable(secret.strip_prefix("env:").unwrap_or(secret).into()));
            }
            if !secret.starts_with("env:") {
                allowed.push(Reference::File(real(secret.strip_prefix("file:").unwrap_or(secret).as_ref())?));
            }
        }
        let folders = paths.iter().map(|path| real(path)).chain([Ok(self.warehouse.root().into())]);
        Ok(Arc::new(Access {
            folders: folders.collect::<Result<_>>()?,
            secrets: allowed,
            own_folder: real(&self.warehouse.own_folder())?,
            statement_size: self.settings.statement_size()?.1,
        }))
    }

    /// A session like this one, for someone who is held to `access`.
    pub(crate) fn for_client(&self, access: &Arc<Access>) -> Self {
        Self { client: Some(Arc::new(Client(Arc::clone(access)))), is_from_client: true, ..self.clone() }
    }
}

impl Client {
    fn check_references(&self, value: &str, base_dir: &Path) -> Result<()> {
        let check = |reference: Reference| {
            let (name, is_allowed) = match &reference {
                Reference::Variable(name) => (name.clone(), self.0.secrets.contains(&reference)),
                Reference::File(path) => {
                    let covers = |real: PathBuf| {
                        self.0.secrets.iter().any(|own| matches!(own, Reference::File(own) if real.starts_with(own)))
                    };
                    (path.display().to_string(), real_path(path).is_ok_and(covers))
                }
            };
            if is_allowed {
                return Ok(String::new());
            }
            Err(Error::new(format!("a client may not use the secret `{name}`"))
                .hint("start the daemon with --allow-secret for it, or put the statement in a pipeline file"))
        };
        secrets::replace(value, base_dir, check).map(drop)
    }

    fn check_path(&self, entry: &Entry) -> Result<()> {
        let is_allowed = |real: PathBuf| {
            self.0.folders.iter().any(|folder| real.starts_with(folder)) && !real.starts_with(&self.0.own_folder)
        };
        if real_path(&entry.resolved_path()?).is_ok_and(is_allowed) {
            return Ok(());
        }
        Err(Error::new(format!("a client may not reach `{}`", entry.shown())).hint(
            "start the daemon with --allow-path for a folder that holds it, or put the statement in a pipeline file",
        ))
    }

    /// A folder that a reference will name only later cannot be checked.
    pub fn check_lake(&self, options: &Options) -> Result<()> {
        options
            .iter()
            .filter(|entry| ["type", ROOT.key].contains(&&*entry.key))
            .try_for_each(|entry| entry.resolved().map(drop))?;
        lakes::local_root(options).map_or(Ok(()), |root| self.check_path(&root).map_err(|error| error.at(root.span)))
    }

    pub fn check_setting(&self, key: &Ident, value: &str) -> Result<()> {
        // A parameter is plain text, in which nothing is resolved.
        let is_parameter = key.text.to_lowercase().starts_with("dt.args.");
        if is_parameter {
            Ok(())
        } else {
            self.check_references(value, Path::new("")).map_err(|error| error.at(key.span))
        }
    }

    /// The stacks are sized for the deepest expression that the daemon's own limit lets through.
    pub fn check_statement_size(&self, settings: &Settings, key: &Ident) -> Result<()> {
        if settings.statement_size()?.1 <= self.0.statement_size {
            return Ok(());
        }
        Err(Error::new(format!("a client may not raise '{key}' above {}", show_size(self.0.statement_size)))
            .hint("raise it with --set when starting the daemon")
            .at(key.span))
    }

    /// For `LIKE`, which could send an inherited password elsewhere.
    pub fn check_inherited(&self, merged: &Options) -> Result<()> {
        let (own, inherited): (Vec<_>, Vec<_>) = merged.iter().cloned().partition(|entry| entry.span.is_some());
        let has_secret = inherited.iter().any(|entry| secrets::is_secret(&entry.key) || entry.value.contains("${"));
        if has_secret { self.check_hint(&own.into_iter().collect()) } else { Ok(()) }
    }
}

impl Censor for Client {
    fn pass(&self, entry: Entry) -> Result<Entry> {
        if CODE_KEYS.iter().any(|part| entry.key.contains(part)) {
            return Err(Error::new(format!("a client may not set '{}', which runs code", entry.key))
                .hint("put the statement in a pipeline file"));
        }
        self.check_references(&entry.value, &entry.base_dir)?;
        let probes = entry.key == "properties.ssl.ca.location" && entry.value == "probe";
        if FILE_KEYS.iter().any(|end| entry.key.ends_with(end)) && !probes {
            self.check_path(&entry)?;
        }
        Ok(Entry { is_from_client: true, ..entry })
    }

    fn check_hint(&self, hint: &Options) -> Result<()> {
        match hint.iter().find(|entry| ADDRESS_KEYS.iter().any(|end| entry.key.ends_with(end))) {
            Some(entry) => {
                Err(Error::new(format!("a client may not override '{}', where a stored login would go", entry.key))
                    .hint("create a catalog or a source of your own")
                    .at(entry.span))
            }
            None => Ok(()),
        }
    }
}

impl Censor for Marker {
    fn pass(&self, entry: Entry) -> Result<Entry> {
        entry.remember_secret();
        Ok(Entry { is_from_client: true, ..entry })
    }

    fn check_hint(&self, _: &Options) -> Result<()> {
        Ok(())
    }
}
