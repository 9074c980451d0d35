//! `${env:..}` and `${file:..}` references, and keeping secrets out of everything that is printed.

use std::{
    path::{Path, PathBuf},
    sync::{PoisonError, RwLock},
};

use crate::{Error, Result};

pub const MASK: &str = "******";

/// A shorter secret would mask ordinary words in messages.
const SHORTEST_MASKED: usize = 4;

static KNOWN: RwLock<Vec<String>> = RwLock::new(Vec::new());

/// Whether an option of this name holds a password or a key.
pub fn is_secret(key: &str) -> bool {
    let key: String = key.chars().filter(char::is_ascii_alphabetic).map(|c| c.to_ascii_lowercase()).collect();
    ["passw", "secret", "token", "credential", "jaas", "accesskey", "privatekey", "keypem", "keystorekey", "userinfo"]
        .iter()
        .any(|word| key.contains(word))
}

/// Has [`mask`] hide `secret` from now on, in case a library repeats it in a message.
pub fn remember(secret: &str) {
    let mut known = KNOWN.write().unwrap_or_else(PoisonError::into_inner);
    if secret.len() >= SHORTEST_MASKED && !known.iter().any(|other| other == secret) {
        known.push(secret.to_owned());
        known.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
    }
}

pub fn mask(text: &str) -> String {
    let known = KNOWN.read().unwrap_or_else(PoisonError::into_inner);
    known.iter().fold(text.to_owned(), |text, secret| text.replace(secret, MASK))
}

/// Whether the whole of `value` is one reference, which is safe to show.
pub fn is_reference(value: &str) -> bool {
    (value.starts_with("${env:") || value.starts_with("${file:")) && value.find('}') == Some(value.len() - 1)
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reference {
    Variable(String),
    File(PathBuf),
}

/// Replaces each reference in `value` by what `read` makes of it, which is not searched again.
pub fn replace(value: &str, base_dir: &Path, read: impl Fn(Reference) -> Result<String>) -> Result<String> {
    let (mut resolved, mut rest) = (String::new(), value);
    while let Some(start) = ["${env:", "${file:"].iter().filter_map(|opening| rest.find(opening)).min() {
        resolved += &rest[..start];
        let Some((reference, after)) = rest[start + 2..].split_once('}') else {
            return Err(Error::new("a `${` reference is not closed").hint("end it with `}`"));
        };
        resolved += &read(match reference.split_once(':') {
            Some(("file", path)) => Reference::File(base_dir.join(path)),
            _ => Reference::Variable(reference.trim_start_matches("env:").into()),
        })?;
        rest = after;
    }
    Ok(resolved + rest)
}

pub(super) fn resolve(value: &str, base_dir: &Path) -> Result<String> {
    replace(value, base_dir, |reference| match reference {
        Reference::File(path) => read_file(&path),
        Reference::Variable(name) => read_variable(&name),
    })
}

fn read_variable(name: &str) -> Result<String> {
    std::env::var(name).map_err(|_| {
        Error::new(format!("the environment variable `{name}` is not set")).hint("set it before starting Freshet")
    })
}

fn read_file(path: &Path) -> Result<String> {
    let text =
        std::fs::read_to_string(path).map_err(|cause| Error::io(format_args!("read `{}`", path.display()), &cause))?;
    Ok(text.trim_end_matches(['\r', '\n']).to_owned())
}
