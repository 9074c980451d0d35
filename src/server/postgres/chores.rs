//! The statements of Postgres's own that its drivers send: transaction blocks, and its settings.

use std::{collections::BTreeMap, time::Duration};

use freshet_api::{Error, Result, options::units};

use super::failure::{Failure, Fallible, READ_ONLY, UNSUPPORTED};
use crate::{
    Rows, Session,
    sql::{Kind, Token},
};

const TIME_ZONE: &str = "table.local-time-zone";

/// What clients are told at the start, and cannot change.
pub const FIXED: [(&str, &str); 7] = [
    ("server_version", concat!("15.0 (Freshet ", env!("CARGO_PKG_VERSION"), ")")),
    ("server_encoding", "UTF8"),
    ("client_encoding", "UTF8"),
    ("DateStyle", "ISO, MDY"),
    ("IntervalStyle", "postgres"),
    ("integer_datetimes", "on"),
    ("standard_conforming_strings", "on"),
];
/// These are only shown back.
const FREE: [(&str, &str); 6] = [
    ("application_name", ""),
    ("extra_float_digits", "1"),
    ("client_min_messages", "notice"),
    ("bytea_output", "hex"),
    ("server_version_num", "150000"),
    ("transaction_isolation", "read committed"),
];
const OTHERS: [&str; 3] = ["timezone", "search_path", "statement_timeout"];

pub enum Chore {
    /// With `is_lasting`, for all blocks and the statements between them.
    Modes {
        begins: bool,
        is_lasting: bool,
        words: String,
    },
    Commit,
    Rollback,
    /// `None` is the default.
    Set(String, Option<String>),
    Show(String),
    /// `None` is all.
    Deallocate(Option<String>),
    DiscardAll,
}

fn is_postgres_setting(key: &str) -> bool {
    FIXED.iter().chain(&FREE).map(|(key, _)| *key).chain(OTHERS).any(|own| own.eq_ignore_ascii_case(key))
}

/// `None` for a statement that is not one.
pub fn recognize(statement: &[Token]) -> Option<Chore> {
    let upper: Vec<_> = statement.iter().take(24).map(|token| token.text.to_uppercase()).collect();
    let words: Vec<_> = upper.iter().map(String::as_str).collect();
    let tail = |rest: &[&str]| statement[words.len() - rest.len()..].iter().map(Token::unquoted).collect::<String>();
    let modes = |begins, is_lasting, rest: &[&str]| Chore::Modes { begins, is_lasting, words: rest.join(" ") };
    let set = |key: &str, value: &[&str]| Chore::Set(key.to_lowercase(), (value != ["DEFAULT"]).then(|| tail(value)));
    Some(match &words[..] {
        ["BEGIN", "STATEMENT", ..] => return None,
        ["BEGIN", rest @ ..] | ["START", "TRANSACTION", rest @ ..] => modes(true, false, rest),
        ["SET", "TRANSACTION", rest @ ..] => modes(false, false, rest),
        ["SET", "SESSION", "CHARACTERISTICS", rest @ ..] => modes(false, true, rest),
        ["COMMIT" | "END"] | ["COMMIT" | "END", "WORK" | "TRANSACTION"] => Chore::Commit,
        ["ROLLBACK" | "ABORT"] | ["ROLLBACK" | "ABORT", "WORK" | "TRANSACTION"] => Chore::Rollback,
        ["SET", "TIME", "ZONE", value @ ..] => set("timezone", value),
        ["SET", key, "=" | "TO", value @ ..] | ["SET", "SESSION", key, "=" | "TO", value @ ..]
            if is_postgres_setting(key) =>
        {
            set(key, value)
        }
        ["RESET", key] if is_postgres_setting(key) => Chore::Set(key.to_lowercase(), None),
        ["SHOW", "TRANSACTION", "ISOLATION", "LEVEL"] => Chore::Show("transaction_isolation".into()),
        ["SELECT", "CURRENT_CATALOG"] => Chore::Show("current_catalog".into()),
        ["SHOW", "TIME", "ZONE"] => Chore::Show("timezone".into()),
        ["SHOW", key] if is_postgres_setting(key) => Chore::Show(key.to_lowercase()),
        ["DEALLOCATE", "ALL"] | ["DEALLOCATE", "PREPARE", "ALL"] => Chore::Deallocate(None),
        ["DEALLOCATE", _] | ["DEALLOCATE", "PREPARE", _] => Chore::Deallocate(
            statement
                .last()
                .map(|name| if name.kind == Kind::Word { name.text.to_lowercase() } else { name.unquoted() }),
        ),
        ["DISCARD", "ALL"] => Chore::DiscardAll,
        _ => return None,
    })
}

/// What a connection keeps beside its session.
#[derive(Default)]
pub struct Customs {
    /// Within a transaction block, how many of its statements have written. Each has committed by itself.
    pub block: Option<usize>,
    is_block_read_only: bool,
    is_read_only: bool,
    pub timeout: Option<Duration>,
    shown: BTreeMap<String, String>,
}

impl Customs {
    pub fn check_writable(&self) -> Fallible {
        match self.is_read_only || self.is_block_read_only {
            true => Err(Failure::new(READ_ONLY, Error::new("the transaction is read-only, and this statement writes"))),
            false => Ok(()),
        }
    }

    pub fn set_modes(&mut self, begins: bool, is_lasting: bool, words: &str) -> Fallible {
        if words.contains("SERIALIZABLE") || words.contains("REPEATABLE") {
            let error =
                Error::new("each statement reads the tables as they are when it starts").hint("ask for READ COMMITTED");
            return Err(Failure::new(UNSUPPORTED, error));
        }
        self.block = self.block.or(begins.then_some(0));
        let is_in_block = self.block.is_some();
        let mode = if is_lasting { &mut self.is_read_only } else { &mut self.is_block_read_only };
        *mode =
            (is_lasting || is_in_block) && (words.contains("READ ONLY") || (*mode && !words.contains("READ WRITE")));
        Ok(())
    }

    pub fn end_block(&mut self, rolls_back: bool) -> Fallible {
        self.is_block_read_only = false;
        match self.block.take() {
            Some(writes @ 1..) if rolls_back => {
                let error = Error::new(format!(
                    "cannot roll back: each statement commits by itself, and {writes} of this block have"
                ));
                Err(Failure::new(UNSUPPORTED, error.hint("undo them with other statements, and use autocommit")))
            }
            _ => Ok(()),
        }
    }

    pub fn set(&mut self, session: &mut Session, key: &str, value: Option<&str>) -> Result<()> {
        let refusal = |hint: &str| Error::new(format!("'{key}' cannot be '{}'", value.unwrap_or_default())).hint(hint);
        match (key, value.map(str::to_lowercase).as_deref()) {
            ("timezone", _) => session.set(TIME_ZONE, value.unwrap_or("UTC"))?,
            ("search_path", _) => {
                let mut names = value.unwrap_or("public").split(',').map(str::trim);
                if !names.any(|name| {
                    session.enter_database(if name == "public" { "default" } else { name }).unwrap_or(false)
                }) {
                    return Err(refusal("name a database of the warehouse"));
                }
            }
            ("statement_timeout", None | Some("0")) => self.timeout = None,
            ("statement_timeout", Some(text)) => {
                self.timeout = Some(units::duration(text).map_err(|form| refusal(&format!("give {form}")))?)
            }
            (_, None)
            | ("client_encoding", Some("utf8" | "utf-8" | "unicode" | "sql_ascii"))
            | ("intervalstyle", _) => {}
            ("datestyle", Some(style)) if style.contains("iso") => {}
            (_, Some(text)) => {
                if let Some((_, own)) =
                    FIXED.iter().find(|(own, fixed)| own.eq_ignore_ascii_case(key) && *fixed != text)
                {
                    return Err(refusal(&format!("it is always '{own}'")));
                }
            }
        }
        self.shown.remove(key);
        self.shown.extend(value.map(|value| (key.into(), value.into())));
        Ok(())
    }

    pub fn show(&self, session: &Session, key: &str) -> Rows {
        let among = |settings: &[(&str, &str)]| {
            settings.iter().find(|(own, _)| own.eq_ignore_ascii_case(key)).map(|(_, value)| (*value).into())
        };
        let value = match key {
            "timezone" => session.setting(TIME_ZONE),
            "current_catalog" => Some(crate::catalog::WAREHOUSE.into()),
            "search_path" => Some(session.current_database().into()),
            _ => among(&FIXED).or(self.shown.get(key).cloned()).or(among(&FREE)).or(Some("0".into())),
        };
        Rows::of_text([key], [[value]])
    }

    /// For the options that a client starts with.
    pub fn set_any(&mut self, session: &mut Session, key: &str, value: &str) -> Result<()> {
        if is_postgres_setting(key) {
            self.set(session, &key.to_lowercase(), Some(value))
        } else {
            session.set(key, value)
        }
    }
}
