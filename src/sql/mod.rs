//! Text to statements. Nothing here does I/O.
//!
//! Statements are parsed by hand, because options and `SET` take raw text that no SQL tokenizer would leave alone.
//! Queries and expressions within them go to `sqlparser`.

pub mod ast;
mod column_names;
mod create_table;
mod cursor;
mod depth;
mod dml;
mod dynamic;
mod expression;
mod fragment;
mod function_syntax;
mod literal_rows;
mod parser;
mod pipelines;
mod query;
mod script;
mod streaming;
mod tokens;
mod types;

pub use self::{
    cursor::{Censor, Kind, Token, ends_statement, leaves_set_open, tokens},
    expression::Expression,
    parser::Parser,
    query::{Query, TableUse, View},
    script::{Script, has_secret},
    streaming::WINDOW_MARK,
    tokens::Spellings,
    types::{from_placeholder, parse_type},
};
