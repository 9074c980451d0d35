//! What our parsers must do with any input. Each check panics if they do not.

mod databases;
mod records;
// By its path, since the crate that it belongs to would bring DataFusion along.
#[allow(dead_code, unused_imports)]
#[path = "../../src/sql/mod.rs"]
mod sql;
mod statements;

pub type Check = fn(&[u8]);

/// Each has a folder of inputs in `cases/`.
pub const CHECKS: [(&str, Check); 6] = [
    ("statements", statements::check),
    ("json", records::json),
    ("csv", records::csv),
    ("envelopes", records::envelopes),
    ("pgoutput", databases::pgoutput),
    ("ddl", databases::ddl),
];

/// Bad input may be refused, but never as a fault of ours.
fn blameless<T>(result: freshet_api::Result<T>) -> Option<T> {
    result.inspect_err(|error| assert!(!error.message().starts_with("internal error"), "{error}")).ok()
}
