//! An error as Postgres clients take it.

use freshet_api::{Error, options::secrets};

pub const PROTOCOL: &str = "08P01";
pub const UNSUPPORTED: &str = "0A000";
pub const BAD_VALUE: &str = "22P02";
pub const READ_ONLY: &str = "25006";
pub const NO_STATEMENT: &str = "26000";
pub const NEEDS_TLS: &str = "28000";
pub const WRONG_PASSWORD: &str = "28P01";
pub const NO_PORTAL: &str = "34000";
pub const TOO_MANY: &str = "53300";
pub const OVER_LIMIT: &str = "54000";
pub const CANCELLED: &str = "57014";
pub const SHUTDOWN: &str = "57P01";

pub struct Failure {
    /// The SQLSTATE.
    pub code: &'static str,
    pub error: Error,
    /// Whether the connection ends.
    pub is_fatal: bool,
}

pub type Fallible<T = ()> = Result<T, Failure>;

impl Failure {
    pub fn new(code: &'static str, error: Error) -> Self {
        Self { code, error, is_fatal: false }
    }

    pub fn fatal(code: &'static str, error: Error) -> Self {
        Self { code, error, is_fatal: true }
    }

    pub fn malformed(cause: impl std::fmt::Display) -> Self {
        Self::fatal(PROTOCOL, Error::new(format!("the client does not keep to the Postgres protocol: {cause}")))
    }

    pub fn shutdown() -> Self {
        Self::fatal(SHUTDOWN, Error::new("Freshet is stopping"))
    }

    pub fn fields(&self) -> Vec<(u8, String)> {
        let (detail, hint) = (self.error.location(), self.error.cure().map(secrets::mask));
        let mut fields = fields(if self.is_fatal { "FATAL" } else { "ERROR" }, self.code, &self.error.message());
        fields.extend(
            [(b'D', detail), (b'H', hint)].into_iter().filter_map(|(kind, text)| Some((kind, terminable(&text?)))),
        );
        // The JDBC driver prepares a statement again when it sees this.
        fields.extend(self.error.message().starts_with(RETYPED).then(|| (b'R', "RevalidateCachedQuery".into())));
        fields
    }
}

pub const RETYPED: &str = "the columns of the prepared statement have changed";

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let code = match error.span() {
            _ if error.is_out_of_memory() => "53200",
            _ if error.is_transient() => "58000",
            Some(_) => "42000",
            None => "22000",
        };
        Self::new(code, error)
    }
}

impl From<arrow::error::ArrowError> for Failure {
    fn from(cause: arrow::error::ArrowError) -> Self {
        Error::new(format!("cannot send a value: {cause}")).hint("cast it to STRING").into()
    }
}

pub fn fields(severity: &str, code: &str, message: &str) -> Vec<(u8, String)> {
    [(b'S', severity), (b'V', severity), (b'C', code), (b'M', message)]
        .map(|(kind, text)| (kind, terminable(text)))
        .into()
}

/// The protocol ends its strings with a zero byte.
pub fn terminable(text: &str) -> String {
    text.replace('\0', "\\0")
}
