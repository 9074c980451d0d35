//! Text to statements. Nothing here does I/O.
//!
//! Statements are parsed by hand, because options and `SET` take raw text that no SQL tokenizer would leave alone.
//! Queries and expressions within them go to `sqlparser`.

pub mod ast;
mod create_table;
mod cursor;
mod parser;
mod query;
mod script;
mod types;

pub use self::{
    cursor::ends_statement,
    parser::Parser,
    query::{Expression, Query, Spellings, TableUse},
    script::Script,
    types::{from_placeholder, parse_type},
};
