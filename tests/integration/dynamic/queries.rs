//! Random queries and changes, in SQL that DuckDB reads too. Every relation has the columns `k`, `v` and `s`.

use crate::support::Dice;

pub const TABLES: [&str; 3] = ["l", "r", "m"];

/// `$a` and `$b` stand for relations.
const SHAPES: [&str; 45] = [
    "SELECT k, v + 1 AS v, s FROM $a a WHERE v > 1 OR s = 'x'",
    "SELECT v AS k, coalesce(k, 0) AS v, upper(s) AS s FROM $a a",
    "SELECT k, v, s FROM $a a UNION ALL SELECT k, v, s FROM $b b",
    "SELECT k, v, s FROM $a a UNION SELECT v, k, s FROM $b b",
    "SELECT k, v, s FROM $a a EXCEPT SELECT k, v, s FROM $b b",
    "SELECT k, k AS v, 'x' AS s FROM (SELECT k FROM $a a EXCEPT ALL SELECT k FROM $b b) x",
    "SELECT k, k AS v, s FROM (SELECT k, s FROM $a a INTERSECT ALL SELECT k, s FROM $b b) x",
    "SELECT DISTINCT k, v, s FROM $a a",
    "WITH c AS (SELECT * FROM $a a) SELECT x.k, y.v, x.s FROM c x JOIN c y ON x.v = y.k",
    "SELECT a.k, b.v, a.s FROM $a a JOIN $b b ON a.k = b.k AND a.s = b.s",
    "SELECT b.k, a.v, b.s FROM $a a JOIN $b b ON a.k + 1 = b.v AND a.v <= b.k",
    "SELECT a.k, b.v, b.s FROM $a a LEFT JOIN $b b ON a.k = b.k",
    "SELECT b.k, a.v, a.s FROM $a a LEFT JOIN $b b ON a.v = b.v AND a.k < b.k",
    "SELECT a.k, b.v, a.s FROM $a a RIGHT JOIN $b b ON a.s = b.s AND a.v > 3",
    "SELECT a.k, b.k AS v, coalesce(a.s, b.s) AS s FROM $a a FULL JOIN $b b ON a.v = b.v",
    "SELECT b.k, a.v, a.s FROM $a a FULL JOIN $b b ON a.k = b.k AND a.s <> b.s",
    "SELECT a.k, b.v, a.s FROM $a a JOIN $b b ON a.v IS NOT DISTINCT FROM b.v",
    "SELECT a.k, b.v, a.s FROM $a a LEFT JOIN $b b ON a.k > b.v + 1",
    "SELECT * FROM $a a WHERE EXISTS (SELECT 1 FROM $b b WHERE b.k = a.k)",
    "SELECT * FROM $a a WHERE NOT EXISTS (SELECT 1 FROM $b b WHERE b.v = a.v AND b.s <> a.s)",
    "SELECT * FROM $a a WHERE k = 1 OR EXISTS (SELECT 1 FROM $b b WHERE b.v = a.v)",
    "SELECT * FROM $a a WHERE v IN (SELECT k FROM $b b)",
    "SELECT * FROM $a a WHERE v NOT IN (SELECT v FROM $b b WHERE k = 1)",
    "SELECT * FROM $a a WHERE v NOT IN (SELECT v FROM $b b WHERE b.k = a.k)",
    "SELECT * FROM $a a WHERE s = 'x' OR v NOT IN (SELECT v FROM $b b WHERE k = 2)",
    "SELECT * FROM $a a WHERE v >= (SELECT max(k) FROM $b b)",
    "SELECT k, (SELECT count(*) FROM $b b WHERE b.k = a.k) AS v, s FROM $a a",
    "SELECT k, CAST(sum(v) AS BIGINT) AS v, max(s) AS s FROM $a a GROUP BY k",
    "SELECT count(*) AS k, min(v) AS v, s FROM $a a GROUP BY s HAVING count(v) > 1",
    "SELECT count(v) AS k, CAST(sum(v) FILTER (WHERE k > 1) AS BIGINT) AS v, min(s) AS s FROM $a a",
    "SELECT count(DISTINCT k) AS k, count(*) + count(DISTINCT v) FILTER (WHERE k > 0) AS v, s FROM $a a GROUP BY s",
    "SELECT count(DISTINCT v) FILTER (WHERE k > 1) + 10 * count(DISTINCT k) + 100 * count(DISTINCT v) AS k, CAST(sum(DISTINCT v) FILTER (WHERE k < 3) AS BIGINT) AS v, s FROM $a a GROUP BY s",
    "SELECT count(DISTINCT v % 3) FILTER (WHERE v > 0) AS k, count(*) + count(DISTINCT v % 3) FILTER (WHERE v > 2) AS v, 'y' AS s FROM $a a",
    "SELECT count(DISTINCT s) AS k, CAST(sum(DISTINCT v) AS BIGINT) AS v, 'y' AS s FROM $a a",
    "SELECT k % 2 AS k, CAST(floor(avg(v) * 8) AS BIGINT) AS v, s FROM $a a GROUP BY k % 2, s",
    "SELECT k, bit_or(v) AS v, string_agg(s, '' ORDER BY s) AS s FROM $a a GROUP BY k",
    "SELECT k, v, s FROM (SELECT *, row_number() OVER (PARTITION BY k ORDER BY v DESC NULLS LAST, s NULLS LAST) AS n FROM $a a) x WHERE n <= 2",
    "SELECT CAST(rank() OVER (PARTITION BY s ORDER BY v NULLS LAST) AS BIGINT) AS k, CAST(sum(v) OVER (PARTITION BY k % 2) AS BIGINT) AS v, s FROM $a a",
    "SELECT k, v, s FROM (SELECT * FROM (SELECT k, v FROM $a a) z LEFT JOIN (SELECT k, s FROM $b b) y USING (k)) x",
    "SELECT k, a.v, b.s FROM $a a RIGHT JOIN $b b USING (k) WHERE k IS DISTINCT FROM 2",
    "SELECT k, count(a.k) AS v, max(b.s) AS s FROM $a a FULL JOIN $b b USING (k) GROUP BY k",
    "SELECT * FROM $a a WHERE 1 NOT IN (SELECT k FROM $b b WHERE v = 1)",
    "SELECT k, CASE WHEN EXISTS (SELECT 1 FROM $b b WHERE b.k = a.v) THEN v ELSE 9 END AS v, s FROM $a a",
    "SELECT k, CAST(v IN (SELECT k FROM $b b WHERE v > 3) AS BIGINT) AS v, s FROM $a a",
    "SELECT k, unnest([v, k]) AS v, s FROM $a a",
];

fn pick<'a>(dice: &mut Dice, choices: &[&'a str]) -> &'a str {
    choices[dice.below(choices.len() as u64) as usize]
}

fn fill(dice: &mut Dice, shape: &str, depth: usize) -> String {
    let mut relation = || match depth > 0 && dice.below(3) > 0 {
        true => {
            let shape = pick(dice, &SHAPES);
            format!("({})", fill(dice, shape, depth - 1))
        }
        false => pick(dice, &TABLES).into(),
    };
    shape.replace("$a", &relation()).replace("$b", &relation())
}

/// The first queries are each shape alone, and the later ones nest them.
pub fn query(dice: &mut Dice, number: usize) -> String {
    fill(dice, SHAPES[number % SHAPES.len()], (number / SHAPES.len()).min(2))
}

pub const SHAPE_COUNT: usize = SHAPES.len();

fn number(dice: &mut Dice, bound: u64) -> String {
    Some(dice.below(bound + 1)).filter(|number| *number < bound).map_or("NULL".into(), |number| number.to_string())
}

pub fn insert(dice: &mut Dice, table: &str) -> String {
    let mut row =
        || format!("({}, {}, {})", number(dice, 4), number(dice, 6), pick(dice, &["'x'", "'y'", "'z'", "NULL"]));
    let twice = row();
    format!("INSERT INTO {table} VALUES {twice}, {}, {}, {twice};", row(), row())
}

pub fn change(dice: &mut Dice) -> String {
    let table = pick(dice, &TABLES);
    match dice.below(12) {
        0..5 => insert(dice, table),
        5 | 6 => format!("UPDATE {table} SET v = {} WHERE v = {};", number(dice, 6), dice.below(6)),
        7 => format!("UPDATE {table} SET k = {} WHERE s = 'x' AND v > 2;", number(dice, 4)),
        8 | 9 => format!("DELETE FROM {table} WHERE k = {};", dice.below(4)),
        10 => format!("DELETE FROM {table} WHERE v IS NULL OR k IS NULL;"),
        _ => format!("DELETE FROM {table} WHERE k IS DISTINCT FROM {};", dice.below(4)),
    }
}
