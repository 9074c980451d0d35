//! Where a lake or a table lies: in a folder, or under a prefix of a bucket.

use std::{fmt, path::PathBuf, sync::Arc};

use freshet_api::{Error, Result};
use object_store::prefix::PrefixStore;
use serde::{Deserialize, Serialize};

use crate::{Store, durable::DurableStore, exact_path, s3};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Place {
    Folder(PathBuf),
    /// The prefix has no slash at either end.
    Bucket {
        name: String,
        prefix: String,
    },
}

impl Place {
    /// The error describes the expected form. A path may be relative.
    pub fn parse(text: &str) -> Result<Self, String> {
        let expected = || "a folder, or 's3://bucket/prefix'".to_owned();
        match text.split_once("://") {
            Some(("s3" | "s3a" | "s3n" | "oss", rest)) => {
                let (name, prefix) = rest.split_once('/').unwrap_or((rest, ""));
                let is_name = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
                let prefix = prefix.trim_matches('/');
                let is_sound = name.starts_with(|c: char| c.is_ascii_alphanumeric())
                    && name.chars().all(is_name)
                    && exact_path(prefix).is_ok();
                is_sound.then(|| Self::Bucket { name: name.into(), prefix: prefix.into() }).ok_or_else(expected)
            }
            Some(("file", path)) if path.starts_with('/') => Ok(Self::Folder(path.into())),
            None if !text.is_empty() => Ok(Self::Folder(text.strip_prefix("file:").unwrap_or(text).into())),
            _ => Err(expected()),
        }
    }

    /// Refuses an OSS address that would be sent to Amazon.
    pub fn check_endpoint(text: &str, s3: &s3::Settings) -> Result<()> {
        match text.starts_with("oss://") && !s3.has_endpoint() {
            true => {
                Err(Error::new(format!("`{text}` needs the address of its store"))
                    .hint("give the catalog 's3.endpoint'"))
            }
            false => Ok(()),
        }
    }

    pub fn join(&self, part: &str) -> Self {
        match self {
            Self::Folder(folder) => Self::Folder(folder.join(part)),
            Self::Bucket { name, prefix } => {
                Self::Bucket { name: name.clone(), prefix: format!("{prefix}/{part}").trim_start_matches('/').into() }
            }
        }
    }

    /// The way from here to `inner`, if that lies below.
    pub fn path_to(&self, inner: &Self) -> Option<String> {
        let path = match (self, inner) {
            (Self::Folder(outer), Self::Folder(inner)) => inner.strip_prefix(outer).ok()?.to_str()?,
            (Self::Bucket { name, prefix }, Self::Bucket { name: other, prefix: inner }) if name == other => {
                if prefix.is_empty() { inner } else { inner.strip_prefix(prefix)?.strip_prefix('/')? }
            }
            _ => return None,
        };
        exact_path(path).is_ok().then(|| path.into())
    }

    pub fn folder(&self) -> Option<&std::path::Path> {
        if let Self::Folder(folder) = self { Some(folder) } else { None }
    }

    pub fn open(&self, s3: &s3::Settings) -> Result<Store> {
        Ok(match self {
            Self::Folder(folder) => Arc::new(
                DurableStore::new(folder)
                    .map_err(|cause| Error::new(format!("the path `{self}` cannot be used: {cause}")))?,
            ),
            Self::Bucket { name, prefix } => Arc::new(PrefixStore::new(s3.bucket(name)?, exact_path(prefix)?)),
        })
    }
}

impl fmt::Display for Place {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Folder(folder) => folder.display().fmt(out),
            Self::Bucket { name, prefix } if prefix.is_empty() => write!(out, "s3://{name}"),
            Self::Bucket { name, prefix } => write!(out, "s3://{name}/{prefix}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_is_inside_only_by_whole_steps() {
        let path = |outer, inner| Place::parse(outer).unwrap().path_to(&Place::parse(inner).unwrap());
        assert_eq!(path("s3://b/t/", "s3a://b/t/data/x").as_deref(), Some("data/x"));
        assert_eq!(path("file:///w/t", "file:/w/t/a%20b").as_deref(), Some("a%20b"));
        for (outer, inner) in [("s3://b/t", "s3://b/t2/x"), ("s3://b/t", "s3://c/t/x"), ("/w/t", "/w/t/../u")] {
            assert_eq!(path(outer, inner), None);
        }
        for text in ["gs://b", "s3://", "s3://b@host/x", "s3://b/a/../c", "file://host/x", ""] {
            assert!(Place::parse(text).is_err(), "{text}");
        }
    }
}
