//! What a statement in the log does, and to which tables.

use freshet_api::{Error, error::excerpt, source::TableName};
use freshet_database::{Happening, Subject};
use freshet_formats::mysql::{Tokens, tokenize};
use sqlparser::tokenizer::Token;

use super::bytes::Bytes;
use crate::alter::Alteration;

type Effects = Vec<(Subject, Happening<Alteration>)>;

/// Bits of `sql_mode`.
const NO_BACKSLASH_ESCAPES: u64 = 1 << 20;
const STRICT: u64 = 3 << 21;
/// MariaDB's.
const EMPTY_STRING_IS_NULL: u64 = 1 << 32;

/// The words of any text, among which are the names of its tables.
fn words(sql: &str) -> Subject {
    let plain = sql.split(|c: char| !c.is_alphanumeric() && c != '_' && c != '$');
    Subject::Named(plain.chain(sql.split(['`', '"'])).filter(|word| !word.is_empty()).map(String::from).collect())
}

/// The collation of the client's character set, in which a statement is logged.
pub fn client_collation(settings: &[u8]) -> Option<u64> {
    let mut bytes = Bytes(settings);
    loop {
        // The flags, the steps of counters, the mode and the catalog can come before it.
        match bytes.little(1)? {
            0 | 3 => bytes.take(4)?,
            1 => bytes.take(8)?,
            6 => bytes.counted(1)?,
            4 => return bytes.little(2),
            _ => return None,
        };
    }
}

/// What a statement ran under.
pub struct Context {
    database: String,
    mode: u64,
    /// Whether the server keeps names in lower case.
    folds_case: bool,
}

impl Context {
    /// `settings` start with the session's flags, and then its mode, each after a byte that says so.
    pub fn new(database: String, settings: &[u8], folds_case: bool) -> Self {
        let mode = match settings {
            [0, _, _, _, _, 1, mode @ ..] | [1, mode @ ..] => Bytes(mode).little(8),
            _ => None,
        };
        Self { database, mode: mode.unwrap_or_default(), folds_case }
    }

    pub fn effects(&self, sql: &str) -> Effects {
        let has_other_escapes = self.mode & NO_BACKSLASH_ESCAPES != 0 && sql.contains('\\');
        let has_other_nulls = self.mode & EMPTY_STRING_IS_NULL != 0 && (sql.contains("''") || sql.contains("\"\""));
        let is_doubtful = has_other_escapes || has_other_nulls || sql.contains(char::REPLACEMENT_CHARACTER);
        let tokens = tokenize(sql).filter(|_| !sql.contains("/*M!"));
        let tokens = tokens.filter(|tokens| !(is_doubtful && Tokens(tokens).eat("ALTER")));
        let unknown = || Happening::Replaced(format!("may have been changed by `{}`", excerpt(sql)));
        tokens.and_then(|tokens| self.understood(Tokens(&tokens), sql)).unwrap_or_else(|| vec![(words(sql), unknown())])
    }

    /// The tables that a statement which writes rows may write to.
    fn written(&self, mut tokens: Tokens) -> Option<Vec<Subject>> {
        if tokens.eat_any(&["INSERT", "REPLACE"]) {
            while tokens.eat_any(&["LOW_PRIORITY", "DELAYED", "HIGH_PRIORITY", "IGNORE", "INTO"]) {}
            return Some(vec![self.table(&mut tokens)?]);
        } else if tokens.eat_any(&["SELECT", "DO"]) {
            // It is in the log because it calls a function that writes.
            return Some(vec![Subject::All]);
        }
        let mut tables = Vec::new();
        while !tokens.0.is_empty() && !tokens.eat_any(&["SET", "WHERE"]) {
            tables.extend(self.table(&mut tokens));
        }
        Some(tables)
    }

    fn fold(&self, name: String) -> String {
        if self.folds_case { name.to_lowercase() } else { name }
    }

    fn table(&self, tokens: &mut Tokens) -> Option<Subject> {
        let (database, table) = tokens.qualified_name()?;
        let database = self.fold(database.unwrap_or_else(|| self.database.clone()));
        Some(Subject::Table(TableName { database, table: self.fold(table) }))
    }

    /// A name that is given away and taken again, as in an online schema change, is not dropped.
    fn renames(pairs: Vec<(Subject, Subject)>) -> Effects {
        let mut effects = Effects::new();
        for (from, to) in pairs {
            effects.retain(|(subject, _)| *subject != from && *subject != to);
            effects.extend([
                (from, Happening::Dropped),
                (to, Happening::Replaced("has had another table take its name".into())),
            ]);
        }
        effects
    }

    fn alter(&self, mut tokens: Tokens) -> Option<Effects> {
        tokens.eat("IF EXISTS");
        let table = self.table(&mut tokens)?;
        let _ = tokens.eat("NOWAIT") || (tokens.eat("WAIT") && tokens.0.split_off_first().is_some());
        let mut effects = vec![(table.clone(), Happening::Altered(Alteration::parse(tokens, self.mode & STRICT != 0)))];
        for mut clause in tokens.split(Token::Comma) {
            if let Some(mut other) = clause.after("WITH TABLE").filter(|_| clause.eat("EXCHANGE")) {
                effects.push((self.table(&mut other)?, Happening::Replaced("was exchanged with a partition".into())));
            } else if clause.eat("CONVERT TABLE") {
                effects.push((self.table(&mut clause)?, Happening::Dropped));
            } else if clause.eat("RENAME") && !clause.eat_any(&["COLUMN", "INDEX", "KEY"]) {
                clause.eat_any(&["TO", "AS"]);
                effects.extend(Self::renames(vec![(table.clone(), self.table(&mut clause)?)]));
            }
        }
        Some(effects)
    }

    /// `None` if it is not understood.
    fn understood(&self, mut tokens: Tokens, sql: &str) -> Option<Effects> {
        if tokens.eat("SET STATEMENT") {
            tokens = tokens.after("FOR")?;
        }
        // MariaDB runs the statement that it analyzes.
        if tokens.eat("ANALYZE") && tokens.eat("FORMAT") {
            tokens = tokens.after("JSON").or_else(|| tokens.after("TRADITIONAL"))?;
        }
        Some(if tokens.eat_any(&["ALTER TABLE", "ALTER ONLINE TABLE"]) {
            self.alter(tokens)?
        } else if tokens.eat_any(&["ALTER IGNORE", "ALTER ONLINE IGNORE"]) {
            return None;
        } else if tokens.eat_any(&["TRUNCATE TABLE", "TRUNCATE"]) {
            vec![(self.table(&mut tokens)?, Happening::Truncated)]
        } else if tokens.eat_any(&["DROP TABLE", "DROP TABLES"]) {
            tokens.eat("IF EXISTS");
            tokens
                .split(Token::Comma)
                .map(|mut name| Some((self.table(&mut name)?, Happening::Dropped)))
                .collect::<Option<_>>()?
        } else if tokens.eat("CREATE OR REPLACE TABLE") {
            vec![(self.table(&mut tokens)?, Happening::Dropped)]
        } else if tokens.eat_any(&[
            "DROP DATABASE",
            "DROP SCHEMA",
            "CREATE OR REPLACE DATABASE",
            "CREATE OR REPLACE SCHEMA",
        ]) {
            tokens.eat("IF EXISTS");
            vec![(Subject::Database(self.fold(tokens.name()?)), Happening::Dropped)]
        } else if tokens.eat_any(&["RENAME TABLE", "RENAME TABLES"]) {
            tokens.eat("IF EXISTS");
            let pair = |mut own: Tokens| Some((self.table(&mut own)?, self.table(&mut own.after("TO")?)?));
            Self::renames(tokens.split(Token::Comma).map(pair).collect::<Option<_>>()?)
        } else if tokens.clone().eat_any(&["INSERT", "REPLACE", "UPDATE", "DELETE", "WITH", "SELECT", "DO"]) {
            let error = Error::new(format!("the log has the statement `{}` in place of its rows", excerpt(sql)));
            let stop = |subject| {
                (subject, Happening::Undecodable(error.clone().hint("set binlog_format to ROW, in every session")))
            };
            self.written(tokens)?.into_iter().map(stop).collect()
        } else {
            Vec::new()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mariadb_has_more_statements_that_change_rows() {
        let users = Subject::Table(TableName { database: "d".into(), table: "users".into() });
        let effect = |sql| Context::new("d".into(), &[], false).effects(sql).into_iter().find(|(own, _)| *own == users);
        for sql in ["ANALYZE UPDATE users SET a = 1", "ANALYZE FORMAT = JSON DELETE FROM users"] {
            assert!(matches!(effect(sql), Some((_, Happening::Undecodable(_)))), "{sql}");
        }
        assert!(effect("ANALYZE TABLE users").is_none());
        let converted = effect("ALTER TABLE parted CONVERT TABLE users TO PARTITION p VALUES LESS THAN (9)");
        assert!(matches!(converted, Some((_, Happening::Dropped))));
    }
}
