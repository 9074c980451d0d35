//! Telling an outage of a store, which a pipeline waits out, from a failure that stays.

use std::{error::Error as Cause, fmt::Display, io};

use freshet_api::Error;

fn chain<'a>(cause: &'a (dyn Cause + 'static)) -> impl Iterator<Item = &'a (dyn Cause + 'static)> {
    std::iter::successors(Some(cause), |&cause| cause.source())
}

/// A failed store operation. `action` reads like "write a data file".
pub fn store_error(action: impl Display, cause: &object_store::Error) -> Error {
    if let Some(explained) = chain(cause).find_map(|cause| cause.downcast_ref::<Error>()) {
        return explained.clone().context(format_args!("cannot {action}"));
    }
    match (cause, chain(cause).find_map(|cause| cause.downcast_ref::<io::Error>())) {
        (object_store::Error::NotFound { path, .. }, _) => {
            Error::missing_file(format!("cannot {action}: `{path}` is missing"))
        }
        (_, Some(cause)) => Error::io(action, cause),
        _ => Error::transient(format!("cannot {action}: {cause}")),
    }
}

/// The failure of a store or a disk that is behind a library's error, if one is. Some libraries keep only its text.
pub fn relayed_error(action: impl Display, cause: &(dyn Cause + 'static)) -> Option<Error> {
    if let Some(cause) = chain(cause).find_map(|cause| cause.downcast_ref()) {
        return Some(store_error(action, cause));
    }
    let text = cause.to_string();
    let line = text.lines().next()?;
    let code = line.strip_suffix(')').and_then(|rest| rest.rsplit_once("(os error ")?.1.parse().ok());
    match code {
        Some(code) => Some(Error::io(action, &io::Error::from_raw_os_error(code))),
        None => line.contains(": Generic S3 error: ").then(|| Error::transient(format!("cannot {action}: {line}"))),
    }
}

#[cfg(test)]
mod tests {
    use parquet::errors::ParquetError;

    use super::*;

    #[test]
    fn an_outage_is_known_through_a_library_and_by_its_text() {
        let is_outage = |cause: ParquetError| relayed_error("read it", &cause).map(|error| error.is_transient());
        let told = |text: &str| is_outage(ParquetError::General(text.into()));
        let broken = object_store::Error::Generic { store: "disk", source: io::Error::other("broken").into() };
        assert_eq!(is_outage(ParquetError::External(broken.into())), Some(true));
        assert_eq!(told("Io error: Input/output error (os error 5)"), Some(true));
        assert_eq!(told("Generic S3 error: timed out"), Some(true));
        assert_eq!(told("Permission denied (os error 13)"), Some(false));
        assert_eq!(told("cannot cast '(os error 5)' to INT"), None);
    }
}
