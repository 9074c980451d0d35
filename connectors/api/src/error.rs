//! One error type: what is wrong, where, what to do, and whether a retry can help.

use std::{fmt, io};

use crate::options::secrets;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A range of bytes in the script that is being executed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    pub start: usize,
    pub end: usize,
}

impl Span {
    pub fn to(self, last: Span) -> Span {
        Span { start: self.start, end: last.end }
    }
}

/// A failure, worded for the user. Its `Display` is the full report, with secrets masked.
#[derive(Clone)]
pub struct Error(Box<Report>);

#[derive(Clone, Default)]
struct Report {
    message: String,
    hint: Option<String>,
    span: Option<Span>,
    place: Option<String>,
    transient: bool,
    missing_file: bool,
    out_of_memory: bool,
}

impl Error {
    /// A failure that stays until someone acts.
    pub fn new(message: impl Into<String>) -> Self {
        Self(Box::new(Report { message: message.into(), ..Report::default() }))
    }

    /// An outage: a live pipeline tries again.
    pub fn transient(message: impl Into<String>) -> Self {
        let mut error = Self::new(message);
        error.0.transient = true;
        error
    }

    /// A file of a table that is not there.
    pub fn missing_file(message: impl Into<String>) -> Self {
        let mut error = Self::new(message).hint("restore it from a backup");
        error.0.missing_file = true;
        error
    }

    /// Work that does not fit in its memory, and might in another form.
    pub fn out_of_memory(message: impl Into<String>) -> Self {
        let mut error = Self::new(message);
        error.0.out_of_memory = true;
        error
    }

    /// A broken assumption of our own.
    pub fn internal(cause: impl fmt::Display) -> Self {
        Self::new(format!("internal error: {cause}")).hint("this is a fault in Freshet; please report it")
    }

    /// A failed file operation. `action` reads like "read `a.json`".
    pub fn io(action: impl fmt::Display, cause: &io::Error) -> Self {
        use io::ErrorKind::*;
        let message = format!("cannot {action}: {cause}");
        match cause.kind() {
            NotFound | NotADirectory | IsADirectory | InvalidFilename => Self::new(message).hint("check the path"),
            PermissionDenied | ReadOnlyFilesystem => Self::new(message).hint("check the permissions"),
            InvalidData | InvalidInput => Self::new(message),
            StorageFull | QuotaExceeded => Self::transient(message).hint("free some disk space"),
            _ => Self::transient(message),
        }
    }

    /// A stored format from a later release.
    pub fn newer_format(what: impl fmt::Display, found: u32, known: u32) -> Self {
        Self::new(format!("{what} has format version {found}, and this Freshet reads up to version {known}"))
            .hint("upgrade Freshet")
    }

    /// Rules out a retry, where one could do harm.
    pub fn permanent(mut self) -> Self {
        self.0.transient = false;
        self
    }

    /// Says what to do about it.
    pub fn hint(mut self, hint: impl Into<String>) -> Self {
        self.0.hint = Some(hint.into());
        self
    }

    /// Points into the script, unless the error already points somewhere more exact.
    pub fn at(mut self, span: impl Into<Option<Span>>) -> Self {
        self.0.span = self.0.span.or(span.into());
        self
    }

    /// For an error in stored text, whose span would point into the wrong script.
    pub fn without_span(mut self) -> Self {
        self.0.span = None;
        self
    }

    /// Names the place, such as a file and line or a topic and offset. The first place given stays.
    pub fn place(mut self, place: impl Into<String>) -> Self {
        self.0.place.get_or_insert(place.into());
        self
    }

    /// Puts what was being done in front of the message.
    pub fn context(mut self, context: impl fmt::Display) -> Self {
        self.0.message = format!("{context}: {}", self.0.message);
        self
    }

    pub fn message(&self) -> String {
        secrets::mask(&self.0.message)
    }

    pub fn cure(&self) -> Option<&str> {
        self.0.hint.as_deref()
    }

    pub fn location(&self) -> Option<String> {
        self.0.place.as_deref().map(secrets::mask)
    }

    pub fn span(&self) -> Option<Span> {
        self.0.span
    }

    pub fn is_missing_file(&self) -> bool {
        self.0.missing_file
    }

    pub fn is_out_of_memory(&self) -> bool {
        self.0.out_of_memory
    }

    pub fn is_transient(&self) -> bool {
        self.0.transient
    }
}

impl fmt::Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut report = self.0.message.clone();
        if let Some(place) = &self.0.place {
            report += &format!("\n  --> {place}");
        }
        if let Some(hint) = &self.0.hint {
            report += &format!("\nhint: {hint}");
        }
        out.write_str(&secrets::mask(&report))
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, out)
    }
}

impl std::error::Error for Error {}

impl From<arrow::error::ArrowError> for Error {
    fn from(cause: arrow::error::ArrowError) -> Self {
        Self::internal(cause)
    }
}

impl From<tokio::task::JoinError> for Error {
    fn from(cause: tokio::task::JoinError) -> Self {
        Self::internal(cause)
    }
}

/// The candidate that `name` is most likely a misspelling of.
pub fn nearest<'a>(name: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let name = name.to_lowercase();
    let likeness = |candidate: &str| {
        let candidate = candidate.to_lowercase();
        let bonus = if candidate.contains(&name) { 0.5 } else { 0.0 };
        strsim::normalized_damerau_levenshtein(&name, &candidate) + bonus
    };
    candidates.into_iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
}

/// The first few of `names` in backticks, for a hint.
pub fn some_of(names: impl IntoIterator<Item = impl fmt::Display>) -> String {
    const SHOWN: usize = 12;
    let mut names = names.into_iter();
    let shown: Vec<_> = names.by_ref().take(SHOWN).map(|name| format!("`{name}`")).collect();
    match (shown.is_empty(), names.count()) {
        (true, _) => "none".into(),
        (_, 0) => shown.join(", "),
        (_, more) => format!("{} and {more} more", shown.join(", ")),
    }
}

/// The start of a value that may be long, for a message.
pub fn excerpt(text: &str) -> String {
    match text.char_indices().nth(60) {
        Some((cut, _)) => format!("{}...", &text[..cut]),
        None => text.to_owned(),
    }
}
