//! Expressions that Flink or Hive spell one way and DataFusion another.

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::{
    ast::{AccessExpr, Expr, FunctionArg, FunctionArgExpr, FunctionArguments, Subscript, Value, visit_expressions_mut},
    dialect::GenericDialect,
    parser::Parser,
};

use super::parameters::FUNCTION as PARAMETERS;

/// A function, its number of arguments, and what it stands for.
const SHORTHANDS: [(&str, usize, &str); 9] = [
    // A CASE evaluates only the branch that it takes.
    ("if", 3, "CASE WHEN $1 THEN $2 ELSE $3 END"),
    ("mod", 2, "($1) % ($2)"),
    ("split", 2, "string_to_array($1, $2)"),
    ("locate", 2, "strpos($2, $1)"),
    ("regexp", 2, "regexp_like($1, $2)"),
    // Flink replaces every match, and reads `$1x` as a group and a letter.
    ("regexp_replace", 3, r"regexp_replace($1, $2, regexp_replace($3, '\$(\d)', '$${$1}', 'g'), 'g')"),
    ("datediff", 2, "CAST(to_date($1) AS INT) - CAST(to_date($2) AS INT)"),
    ("date_add", 2, "CAST(CAST(to_date($1) AS INT) + CAST($2 AS INT) AS DATE)"),
    ("date_sub", 2, "CAST(CAST(to_date($1) AS INT) - CAST($2 AS INT) AS DATE)"),
];

/// A `DOUBLE` keeps this many digits.
const SAFE_DIGITS: usize = 15;

pub fn respell(expr: &mut Expr) {
    let replacement = match expr {
        Expr::Function(function) => {
            let FunctionArguments::List(list) = &function.args else { return };
            let plain = |argument: &'_ FunctionArg| match argument {
                FunctionArg::Unnamed(FunctionArgExpr::Expr(value)) => Some(value.clone()),
                _ => None,
            };
            let name = function.name.to_string().to_lowercase();
            let shorthand = SHORTHANDS.iter().find(|(known, count, _)| *known == name && *count == list.args.len());
            shorthand
                .and_then(|(.., template)| fill(template, &list.args.iter().map(plain).collect::<Option<Vec<_>>>()?))
        }
        Expr::RLike { negated, expr, pattern, .. } => {
            let template = if *negated { "NOT regexp_like($1, $2)" } else { "regexp_like($1, $2)" };
            fill(template, &[Expr::clone(expr), Expr::clone(pattern)])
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
            *access = AccessExpr::Subscript(Subscript::Index {
                index: Expr::value(Value::SingleQuotedString(name.value.clone())),
            });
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
