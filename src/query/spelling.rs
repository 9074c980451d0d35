//! Expressions that Flink or Hive spell one way and DataFusion another.

use std::ops::ControlFlow;

use arrow::datatypes::DataType;
use datafusion::sql::sqlparser::{
    ast::{
        self, AccessExpr, CeilFloorKind, DateTimeField, Expr, Function, FunctionArg, FunctionArgExpr,
        FunctionArgumentClause, FunctionArgumentList, FunctionArguments, Ident, Subscript, Value,
        visit_expressions_mut,
    },
    dialect::GenericDialect,
    parser::Parser,
};

use super::parameters::FUNCTION as PARAMETERS;
use crate::sql::from_placeholder;

/// A function, its number of arguments, and what it stands for.
const SHORTHANDS: &[(&str, usize, &str)] = &[
    // A CASE evaluates only the branch that it takes.
    ("if", 3, "CASE WHEN $1 THEN $2 ELSE $3 END"),
    ("mod", 2, "($1) % ($2)"),
    ("startswith", 2, "starts_with($1, $2)"),
    ("endswith", 2, "ends_with($1, $2)"),
    ("map_from_arrays", 2, "map($1, $2)"),
    // With other numbers of arguments, these are DataFusion's.
    ("regexp_replace", 3, "regexp_replace_all($1, $2, $3)"),
    ("instr", 3, "instr_nth($1, $2, $3, 1)"),
    ("instr", 4, "instr_nth($1, $2, $3, $4)"),
    ("is_digit", 1, r"regexp(CAST($1 AS STRING), '^\p{Nd}+$') IS TRUE"),
    ("is_alpha", 1, r"regexp(CAST($1 AS STRING), '^\p{L}+$') IS TRUE"),
    // Whatever Java reads as a number.
    (
        "is_decimal",
        1,
        r"regexp(CAST($1 AS STRING),
            '^([+-]?\p{Nd}+|\s*[+-]?(NaN|Infinity|(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?[dDfF]?)\s*)$') IS TRUE",
    ),
    ("datediff", 2, "CAST(to_date($1) AS INT) - CAST(to_date($2) AS INT)"),
    ("date_add", 2, "CAST(CAST(to_date($1) AS INT) + CAST($2 AS INT) AS DATE)"),
    ("date_sub", 2, "CAST(CAST(to_date($1) AS INT) - CAST($2 AS INT) AS DATE)"),
];

/// A `DOUBLE` keeps this many digits.
const SAFE_DIGITS: usize = 15;

pub fn respell(expr: &mut Expr) {
    let replacement = match expr {
        Expr::Function(function) => match &*function.name.to_string().to_lowercase() {
            "timestampadd" | "timestampdiff" => return quote_unit(function),
            "listagg" => return as_string_agg(function),
            "count" => return count_as_rows(function),
            name => expand_shorthand(name, function),
        },
        Expr::RLike { negated, expr, pattern, .. } => {
            fill(if *negated { "NOT regexp($1, $2)" } else { "regexp($1, $2)" }, &[*expr.clone(), *pattern.clone()])
        }
        Expr::Floor { expr, field: CeilFloorKind::DateTimeField(unit) } if *unit != DateTimeField::NoDateTime => {
            fill("floor_time($1, $2)", &[text(unit.to_string()), *expr.clone()])
        }
        Expr::Ceil { expr, field: CeilFloorKind::DateTimeField(unit) } if *unit != DateTimeField::NoDateTime => {
            fill("ceil_time($1, $2)", &[text(unit.to_string()), *expr.clone()])
        }
        Expr::Cast { expr, data_type: ast::DataType::Custom(name, _), .. } => {
            let target = name.0.first().and_then(|part| from_placeholder(&part.as_ident()?.value));
            return target.map_or((), |target| name_fields(expr, &target));
        }
        // How `IS JSON` gets through the parser.
        Expr::InList { expr, list, negated }
            if let [Expr::Function(function)] = &list[..]
                && function.name.to_string().eq_ignore_ascii_case("is_json")
                && let Some([kind]) = plain_arguments(function).as_deref() =>
        {
            fill(if *negated { "NOT is_json($1, $2)" } else { "is_json($1, $2)" }, &[*expr.clone(), Expr::clone(kind)])
        }
        Expr::CompoundFieldAccess { root, access_chain }
            if let [AccessExpr::Subscript(Subscript::Index { index })] = &access_chain[..]
                && matches!(**root, Expr::Function(_))
                && root.to_string().eq_ignore_ascii_case(&format!("{PARAMETERS}()")) =>
        {
            fill(&format!("{PARAMETERS}($1)"), std::slice::from_ref(index))
        }
        Expr::CompoundFieldAccess { access_chain, .. } => return dots_after_index(access_chain),
        Expr::Value(literal) if let Value::Number(digits, _) = &literal.value => exact_literal(digits),
        _ => None,
    };
    if let Some(replacement) = replacement {
        *expr = replacement;
    }
}

fn text(value: String) -> Expr {
    Expr::value(Value::SingleQuotedString(value))
}

/// `None` if the call has anything besides, which DataFusion then refuses.
fn plain_arguments(function: &Function) -> Option<Vec<&Expr>> {
    let Function { args: FunctionArguments::List(list), filter: None, over: None, .. } = function else { return None };
    let values = list.args.iter().map(|argument| match argument {
        FunctionArg::Unnamed(FunctionArgExpr::Expr(value)) => Some(value),
        _ => None,
    });
    values.collect::<Option<_>>().filter(|_| list.duplicate_treatment.is_none() && list.clauses.is_empty())
}

fn expand_shorthand(name: &str, function: &Function) -> Option<Expr> {
    let arguments = plain_arguments(function)?;
    let (.., template) = SHORTHANDS.iter().find(|(known, count, _)| *known == name && *count == arguments.len())?;
    fill(template, &arguments.into_iter().cloned().collect::<Vec<_>>())
}

/// The `DAY` of `TIMESTAMPADD(DAY, ..)` is no column.
fn quote_unit(function: &mut Function) {
    if let FunctionArguments::List(list) = &mut function.args
        && let Some(FunctionArg::Unnamed(FunctionArgExpr::Expr(unit))) = list.args.first_mut()
        && let Expr::Identifier(name) = unit
    {
        *unit = text(name.value.to_uppercase());
    }
}

/// `CAST(ROW(1, 'x') AS ROW<a INT, b STRING>)` goes by position, where DataFusion casts rows by name.
fn name_fields(value: &mut Expr, target: &DataType) {
    let (Expr::Function(function), DataType::Struct(fields)) = (value, target) else { return };
    let is_row = function.name.to_string().eq_ignore_ascii_case("row");
    let Some(values) = plain_arguments(function).filter(|values| is_row && values.len() == fields.len()) else {
        return;
    };
    let named = fields.iter().zip(values).flat_map(|(field, value)| {
        let mut value = value.clone();
        name_fields(&mut value, field.data_type());
        [text(field.name().clone()), value].map(|part| FunctionArg::Unnamed(FunctionArgExpr::Expr(part)))
    });
    let args = named.collect();
    function.name = Ident::new("named_struct").into();
    function.args =
        FunctionArguments::List(FunctionArgumentList { duplicate_treatment: None, args, clauses: Vec::new() });
}

fn as_string_agg(function: &mut Function) {
    let FunctionArguments::List(list) = &mut function.args else { return };
    function.name = Ident::new("string_agg").into();
    if list.args.len() == 1 {
        list.args.push(FunctionArg::Unnamed(FunctionArgExpr::Expr(text(",".into()))));
    }
    if !function.within_group.is_empty() {
        list.clauses.push(FunctionArgumentClause::OrderBy(std::mem::take(&mut function.within_group)));
    }
}

/// `count(DISTINCT a, b)` counts the combinations that have no NULL.
fn count_as_rows(function: &mut Function) {
    let FunctionArguments::List(list) = &mut function.args else { return };
    let value = |argument: &FunctionArg| match argument {
        FunctionArg::Unnamed(FunctionArgExpr::Expr(value)) => Some(value.clone()),
        _ => None,
    };
    let Some(values) = list.args.iter().map(value).collect::<Option<Vec<_>>>().filter(|values| values.len() > 1) else {
        return;
    };
    let each = |form: &str, joint| {
        (1..=values.len()).map(|number| form.replace('$', &format!("${number}"))).collect::<Vec<_>>().join(joint)
    };
    let row = format!("CASE WHEN {} THEN struct({}) END", each("($) IS NOT NULL", " AND "), each("$", ", "));
    if let Some(row) = fill(&row, &values) {
        list.args = vec![FunctionArg::Unnamed(FunctionArgExpr::Expr(row))];
    }
}

pub(super) fn fill(template: &str, arguments: &[Expr]) -> Option<Expr> {
    let mut expr = Parser::new(&GenericDialect).try_with_sql(template).ok()?.parse_expr().ok()?;
    let _ = visit_expressions_mut(&mut expr, |part| {
        if let Expr::Value(literal) = part
            && let Value::Placeholder(number) = &literal.value
            && let Some(argument) = number[1..].parse().ok().and_then(|number: usize| arguments.get(number - 1))
        {
            *part = argument.clone();
        }
        ControlFlow::<()>::Continue(())
    });
    Some(Expr::Nested(Box::new(expr)))
}

/// `items[1].sku` as `items[1]['sku']`.
fn dots_after_index(chain: &mut [AccessExpr]) {
    for access in chain.iter_mut().skip_while(|access| matches!(access, AccessExpr::Dot(_))) {
        if let AccessExpr::Dot(Expr::Identifier(name)) = access {
            *access = AccessExpr::Subscript(Subscript::Index { index: text(name.value.clone()) });
        }
    }
}

/// A number with more digits than a `DOUBLE` keeps is a `DECIMAL`.
fn exact_literal(digits: &str) -> Option<Expr> {
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    let precision = whole.trim_start_matches('0').len() + fraction.len();
    if digits.contains(['e', 'E']) || digits.parse::<u64>().is_ok() || !(SAFE_DIGITS + 1..=38).contains(&precision) {
        return None;
    }
    fill(&format!("CAST('{digits}' AS DECIMAL({precision}, {}))", fraction.len()), &[])
}
