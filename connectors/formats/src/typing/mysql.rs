//! MySQL's types and `ALTER TABLE` statements, as Canal, Maxwell and Debezium pass them on.

use arrow::datatypes::DataType;
use freshet_api::{
    change::{SourceColumn, TableChange},
    types::{TIMESTAMP, same_name},
};
use sqlparser::{
    ast::{AlterTableOperation, ColumnDef, ColumnOption, Expr, ObjectType, Statement, Value},
    dialect::MySqlDialect,
    parser::Parser,
};

use super::{Spelling, decimal};

/// What a type such as `int(10) unsigned` is stored as, and how Canal writes it.
pub fn column_type(text: &str) -> (DataType, Spelling) {
    let text = text.to_ascii_lowercase();
    let name = text.split(['(', ' ']).next().unwrap_or_default();
    let is_unsigned = text.contains("unsigned") || text.contains("zerofill");
    let sizes = text.split(['(', ')']).nth(1).into_iter().flat_map(|sizes| sizes.split(','));
    let sizes: Vec<i64> = sizes.filter_map(|size| size.trim().parse().ok()).collect();
    let plain = match (name, is_unsigned, &sizes[..]) {
        ("tinyint" | "bool" | "boolean", false, _) => DataType::Int8,
        ("tinyint", ..) | ("smallint", false, _) => DataType::Int16,
        ("smallint" | "mediumint" | "year", ..) | ("int" | "integer", false, _) => DataType::Int32,
        ("int" | "integer", ..) | ("bigint", false, _) | ("bit", _, [] | [..64]) => DataType::Int64,
        ("bigint" | "serial" | "bit", ..) => DataType::Decimal128(20, 0),
        ("float", _, [25..=53]) | ("double" | "real", ..) => DataType::Float64,
        ("float", ..) => DataType::Float32,
        ("decimal" | "numeric" | "dec", _, [precision, scale @ ..]) => {
            decimal(Some(*precision), scale.first().copied().unwrap_or(0))
        }
        ("date", ..) => return (DataType::Date32, Spelling::MaybeZeroDate),
        // Canal gives a TIMESTAMP in its own zone, without saying which.
        ("datetime" | "timestamp", ..) => return (TIMESTAMP, Spelling::MaybeZeroDate),
        _ if name.ends_with("blob") || name.ends_with("binary") => return (DataType::Binary, Spelling::Latin1),
        _ => DataType::Utf8,
    };
    (plain, Spelling::Plain)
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

fn literal(expression: &Expr) -> Option<String> {
    match expression {
        Expr::Value(value) => match &value.value {
            Value::Number(digits, _) => Some(digits.clone()),
            Value::Boolean(value) => Some(u8::from(*value).to_string()),
            Value::SingleQuotedString(text) | Value::DoubleQuotedString(text) => Some(text.clone()),
            _ => None,
        },
        Expr::UnaryOp { op, expr } if ["-", "+"].contains(&&*op.to_string()) => Some(format!("{op}{}", literal(expr)?)),
        Expr::Nested(inner) => literal(inner),
        _ => None,
    }
}

fn added(column: &ColumnDef, is_typed: bool) -> SourceColumn {
    let (data_type, _) = column_type(&column.data_type.to_string());
    let options = || column.options.iter().map(|option| &option.option);
    let default =
        options().find_map(|option| if let ColumnOption::Default(value) = option { Some(value) } else { None });
    let is_constant = |text: &String| data_type != DataType::Binary && !text.starts_with("0000-00-00");
    SourceColumn {
        name: column.name.value.clone(),
        is_required: default.is_none() && options().any(|option| *option == ColumnOption::NotNull),
        default: default.and_then(literal).filter(is_constant),
        data_type: if is_typed { data_type } else { inferred(&data_type) },
    }
}

/// What a statement does to the columns and rows of its table. `is_typed` says that rows will come with types.
pub fn changes(sql: &str, is_typed: bool) -> Vec<TableChange> {
    let renamed = |from: &sqlparser::ast::Ident, to: &sqlparser::ast::Ident| {
        let change = TableChange::RenameColumn { from: from.value.clone(), to: to.value.clone() };
        (!same_name(&from.value, &to.value)).then_some(change).into_iter().collect()
    };
    let of_operation = |operation: &AlterTableOperation| match operation {
        AlterTableOperation::AddColumn { column_def, .. } => vec![TableChange::AddColumn(added(column_def, is_typed))],
        AlterTableOperation::DropColumn { column_names, .. } => {
            column_names.iter().map(|name| TableChange::DropColumn(name.value.clone())).collect()
        }
        AlterTableOperation::RenameColumn { old_column_name: from, new_column_name: to }
        | AlterTableOperation::ChangeColumn { old_name: from, new_name: to, .. } => renamed(from, to),
        _ => Vec::new(),
    };
    let of_statement = |statement: &Statement| match statement {
        Statement::AlterTable(alter) => alter.operations.iter().flat_map(of_operation).collect(),
        Statement::Truncate(_) => vec![TableChange::Truncate],
        Statement::Drop { object_type: ObjectType::Table, .. } => vec![TableChange::DropTable],
        _ => Vec::new(),
    };
    match Parser::parse_sql(&MySqlDialect {}, sql) {
        Ok(statements) => statements.iter().flat_map(of_statement).collect(),
        Err(_) if may_change_columns(sql) => vec![TableChange::Unreadable(sql.into())],
        Err(_) => Vec::new(),
    }
}

/// For a statement that the parser does not know, most of which are about indexes and storage.
fn may_change_columns(sql: &str) -> bool {
    const VERBS: [&str; 5] = ["ADD", "DROP", "RENAME", "CHANGE", "TRUNCATE"];
    const HARMLESS: [&str; 10] =
        ["INDEX", "KEY", "UNIQUE", "FULLTEXT", "SPATIAL", "FOREIGN", "CONSTRAINT", "CHECK", "DEFAULT", "TO"];
    let sql = sql.to_uppercase();
    let words: Vec<_> =
        sql.split(|c: char| c.is_whitespace() || "(),".contains(c)).filter(|word| !word.is_empty()).collect();
    words.contains(&"TABLE") && words.windows(2).any(|pair| VERBS.contains(&pair[0]) && !HARMLESS.contains(&pair[1]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_alter_gives_its_column_changes_in_order() {
        let sql = "/* gh */ ALTER TABLE `d`.`t` ADD COLUMN `n` int(10) unsigned NOT NULL DEFAULT -1 COMMENT 'x' AFTER a, \
                   CHANGE a b varchar(9), CHANGE c C int, MODIFY d bigint, DROP e, ADD INDEX i (b), ADD f date NOT NULL";
        let number = SourceColumn { default: Some("-1".into()), ..SourceColumn::optional("n", DataType::Int64) };
        let date = SourceColumn { is_required: true, ..SourceColumn::optional("f", DataType::Date32) };
        let renamed = TableChange::RenameColumn { from: "a".into(), to: "b".into() };
        let expected = [
            TableChange::AddColumn(number),
            renamed,
            TableChange::DropColumn("e".into()),
            TableChange::AddColumn(date),
        ];
        assert_eq!(changes(sql, true), expected);
    }

    #[test]
    fn a_statement_that_cannot_be_parsed_is_not_taken_for_harmless() {
        for harmless in
            ["ALTER TABLE t DROP KEY k", "ALTER TABLE t RENAME INDEX a TO b", "ALTER TABLE t ENGINE = InnoDB FORCE"]
        {
            assert_eq!(changes(harmless, true), [], "{harmless}");
        }
        let sql = "ALTER TABLE t DROP PARTITION p0, p1 ???";
        assert_eq!(changes(sql, true), [TableChange::Unreadable(sql.into())]);
    }
}
