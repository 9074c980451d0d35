//! What a MySQL statement does to its table, as Canal, Maxwell and Debezium pass it on. Only tokens are needed, so
//! a clause about indexes or storage is passed over however it is written.

use arrow::datatypes::DataType;
use freshet_api::{
    change::{SourceColumn, TableChange},
    types::same_name,
};
use sqlparser::tokenizer::Token;

use super::{
    mysql::column_type,
    tokens::{Tokens, tokenize},
};

/// After `ADD` or `DROP`, these do not name a column.
pub const NOT_COLUMNS: [&str; 11] = [
    "INDEX",
    "KEY",
    "UNIQUE",
    "PRIMARY",
    "FULLTEXT",
    "SPATIAL",
    "FOREIGN",
    "CONSTRAINT",
    "CHECK",
    "PARTITION",
    "PERIOD FOR",
];
/// These remove or bring rows without a change for each.
pub const MOVING_ROWS: [&str; 5] = ["DROP PARTITION", "TRUNCATE", "EXCHANGE", "DISCARD", "IMPORT"];

/// The constant that `tokens` start with.
pub fn literal(tokens: &[Token]) -> Option<String> {
    match tokens {
        [
            Token::Number(text, _)
            | Token::SingleQuotedString(text)
            | Token::DoubleQuotedString(text)
            | Token::NationalStringLiteral(text),
            ..,
        ] => Some(text.clone()),
        [Token::SingleQuotedByteStringLiteral(bits), ..] => {
            u64::from_str_radix(bits, 2).ok().map(|value| value.to_string())
        }
        [sign @ (Token::Minus | Token::Plus), Token::Number(digits, _), ..] => Some(format!("{sign}{digits}")),
        [Token::LParen, value, Token::RParen, ..] => literal(std::slice::from_ref(value)),
        // A character set in front of a string.
        [Token::Word(word), rest @ ..] if word.value.starts_with('_') => literal(rest),
        [Token::Word(word), ..] => {
            word.value.to_lowercase().parse::<bool>().ok().map(|value| u8::from(value).to_string())
        }
        _ => None,
    }
}

/// The type that a column's values will be inferred as, in JSON without a schema.
fn inferred(data_type: &DataType) -> DataType {
    match data_type {
        DataType::Decimal128(_, 0) => DataType::Int64,
        _ if data_type.is_integer() => DataType::Int64,
        _ if data_type.is_numeric() => DataType::Float64,
        _ => DataType::Utf8,
    }
}

/// The type that a column's definition starts with, as in `int(5) unsigned`.
pub fn type_of(definition: Tokens) -> Option<String> {
    let size = match definition.0.get(1) {
        Some(Token::LParen) => definition.0.iter().position(|token| *token == Token::RParen)?,
        _ => 0,
    };
    let written: String = definition.0.get(..=size)?.iter().map(Token::to_string).collect();
    let is_unsigned = ["UNSIGNED", "ZEROFILL"].iter().any(|word| definition.after(word).is_some());
    Some(written + if is_unsigned { " unsigned" } else { "" })
}

fn added(mut definition: Tokens, is_typed: bool) -> Option<TableChange> {
    let name = definition.name()?;
    let has = |words| definition.after(words).is_some();
    let (data_type, _) = column_type(&type_of(definition)?);
    let default = definition.after("DEFAULT");
    let is_constant = |text: &String| data_type != DataType::Binary && !text.starts_with("0000-00-00");
    Some(TableChange::AddColumn(SourceColumn {
        name,
        is_required: default.is_none() && has("NOT NULL"),
        default: default.and_then(|value| literal(value.0)).filter(is_constant),
        data_type: if is_typed { data_type } else { inferred(&data_type) },
    }))
}

/// `None` if it is not understood.
fn of_clause(mut clause: Tokens, is_typed: bool) -> Option<Vec<TableChange>> {
    let renamed = |from: String, to: String| (!same_name(&from, &to)).then_some(TableChange::RenameColumn { from, to });
    let is_column = |clause: &mut Tokens| {
        let is_column = clause.eat("COLUMN") || !clause.eat_any(&NOT_COLUMNS);
        clause.eat_any(&["IF NOT EXISTS", "IF EXISTS"]);
        is_column
    };
    let change = if clause.eat_any(&MOVING_ROWS) {
        return None;
    } else if clause.eat("ADD") {
        return match (is_column(&mut clause), clause.0) {
            (false, _) => Some(Vec::new()),
            (true, [Token::LParen, definitions @ .., Token::RParen]) => {
                let columns = Tokens(definitions)
                    .split(Token::Comma)
                    .filter(|definition| !definition.clone().eat_any(&NOT_COLUMNS));
                columns.map(|definition| added(definition, is_typed)).collect()
            }
            (true, _) => Some(vec![added(clause, is_typed)?]),
        };
    } else if clause.eat("DROP") {
        if is_column(&mut clause) { Some(TableChange::DropColumn(clause.name()?)) } else { None }
    } else if clause.eat("CHANGE") {
        is_column(&mut clause);
        renamed(clause.name()?, clause.name()?)
    } else if clause.eat("RENAME COLUMN") {
        let from = clause.name()?;
        renamed(from, clause.eat("TO").then(|| clause.name())??)
    } else {
        (clause.eat("RENAME") && !clause.eat_any(&["INDEX", "KEY"])).then_some(TableChange::RenameTable)
    };
    Some(change.into_iter().collect())
}

fn of_statement(mut statement: Tokens, is_typed: bool) -> Option<Vec<TableChange>> {
    let whole = [
        ("TRUNCATE", TableChange::Truncate),
        ("DROP TABLE", TableChange::DropTable),
        ("RENAME TABLE", TableChange::RenameTable),
    ];
    if let Some((_, change)) = whole.into_iter().find(|(words, _)| statement.eat(words)) {
        return Some(vec![change]);
    }
    if !statement.eat_any(&["ALTER TABLE", "ALTER IGNORE TABLE", "ALTER ONLINE TABLE"]) {
        return Some(Vec::new());
    }
    statement.eat("IF EXISTS");
    statement.name()?;
    let clauses = statement.split(Token::Comma).map(|clause| of_clause(clause, is_typed));
    TableChange::one_by_one(clauses.collect::<Option<Vec<_>>>()?.concat())
}

/// `is_typed` says that rows will come with types.
pub fn changes(sql: &str, is_typed: bool) -> Vec<TableChange> {
    let understood = || {
        let tokens = tokenize(sql)?;
        let statements = Tokens(&tokens).split(Token::SemiColon).map(|statement| of_statement(statement, is_typed));
        Some(statements.collect::<Option<Vec<_>>>()?.concat())
    };
    understood().unwrap_or_else(|| vec![TableChange::Unreadable(sql.into())])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outline(sql: &str) -> Vec<String> {
        let text = |change| match change {
            TableChange::AddColumn(column) => {
                format!("+{} {} {} {:?}", column.name, column.data_type, column.is_required, column.default)
            }
            TableChange::DropColumn(name) => format!("-{name}"),
            TableChange::RenameColumn { from, to } => format!("{from}>{to}"),
            TableChange::Unreadable(_) => "?".into(),
            other => format!("{other:?}"),
        };
        changes(sql, true).into_iter().map(text).collect()
    }

    #[test]
    fn the_clauses_of_one_statement_all_speak_of_the_table_before_it() {
        let sql = "/* x */ ALTER TABLE `d`.`t` ADD `key` date NOT NULL, CHANGE a b varchar(9), CHANGE b c int, CHANGE x X int, DROP `key`";
        assert_eq!(outline(sql), ["-key", "b>c", "a>b", "+key Date32 true None"]);
        assert_eq!(outline("ALTER TABLE t RENAME COLUMN a TO b, RENAME COLUMN b TO a"), ["?"]);
    }

    #[test]
    fn only_a_constant_default_is_taken() {
        let sql = "alter table t add column (a int(5) unsigned zerofill not null default -1 comment 'default 2', b bit(1) default b'1', \
                   key (a), c enum('x,y') default _utf8mb4'x,y', d datetime not null default now())";
        let timestamp = format!("+d {} false None", freshet_api::types::TIMESTAMP);
        let expected =
            [r#"+a Int64 false Some("-1")"#, r#"+b Int64 false Some("1")"#, r#"+c Utf8 false Some("x,y")"#, &timestamp];
        assert_eq!(outline(sql), expected);
    }

    #[test]
    fn what_moves_rows_unseen_is_not_taken_for_harmless() {
        assert_eq!(
            outline("ALTER TABLE t DROP KEY k, RENAME INDEX a TO b, ENGINE = InnoDB, ALTER c DROP DEFAULT"),
            [""; 0]
        );
        assert_eq!([outline("ALTER TABLE t DROP PARTITION p0, p1"), outline("ALTER TABLE t ADD 'x")], [["?"]; 2]);
        assert_eq!(outline("RENAME TABLE t TO old, new TO t"), ["RenameTable"]);
    }
}
