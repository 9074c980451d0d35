//! Each shape of query, with its input cut into checkpoints and restarts at random, against the same query on the whole
//! input, here and in DuckDB.
//!
//! `FRESHET_TEST_SEED` picks other queries, changes and cuts.

use serde_json::{Value, json};

use crate::{
    dynamic::queries::{self, SHAPE_COUNT, TABLES},
    readers::python,
    support::*,
};

const ROUNDS: usize = 4;
const COLUMNS: &str = "k BIGINT, v BIGINT, s STRING";

/// `$l` and `$r` stand for tables with a time `ts`, and `$name` for the windows of `$l` in `WINDOWS`.
const STREAMING_SHAPES: [&str; 15] = [
    "SELECT k, minute(window_start) AS v, max(s) AS s FROM $tumble GROUP BY k, window_start, window_end",
    "SELECT minute(window_end) AS k, CAST(sum(v) AS BIGINT) AS v, 'x' AS s FROM $hop GROUP BY window_start, window_end",
    "SELECT minute(window_start) * 100 + minute(window_end) AS k, count(DISTINCT k) AS v, s FROM $cumulate GROUP BY window_start, window_end, s",
    "SELECT a.k, b.v, a.s FROM (SELECT * FROM $tumble) a JOIN (SELECT * FROM $hop) b ON a.window_end = b.window_end AND a.k = b.k",
    "SELECT k, n AS v, 'x' AS s FROM (SELECT *, row_number() OVER (PARTITION BY window_end ORDER BY n DESC, k NULLS LAST) AS place FROM (SELECT k, window_end, count(*) AS n FROM $hop GROUP BY k, window_start, window_end) c) x WHERE place <= 2",
    "SELECT a.k, b.v, b.s FROM $l a JOIN $r b ON a.k = b.k AND b.ts BETWEEN a.ts - INTERVAL '1' MINUTE AND a.ts + INTERVAL '2' MINUTE",
    "SELECT a.k, b.v, a.s FROM $l a LEFT JOIN $r b ON a.k = b.k AND b.ts >= a.ts AND b.ts < a.ts + INTERVAL '2' MINUTE",
    "SELECT k, v, s FROM (SELECT *, row_number() OVER (PARTITION BY k ORDER BY ts DESC NULLS LAST, s NULLS LAST) AS n FROM $l a) x WHERE n = 1",
    "SELECT v AS k, v, s FROM (SELECT *, row_number() OVER (PARTITION BY k ORDER BY v NULLS LAST, s NULLS LAST) AS n FROM r) x WHERE n < 4 AND n > 1",
    "SELECT k, CAST(n AS BIGINT) AS v, s FROM (SELECT *, dense_rank() OVER (PARTITION BY s ORDER BY v DESC NULLS LAST) AS n FROM l) x WHERE n <= 2",
    "SELECT k, CAST(n AS BIGINT) AS v, s FROM (SELECT *, row_number() OVER (ORDER BY v DESC NULLS LAST, k NULLS LAST, s NULLS LAST) AS n FROM r) x WHERE n <= 3",
    "SELECT k, v, s FROM l ORDER BY v DESC NULLS LAST, k NULLS LAST, s NULLS LAST LIMIT 3",
    "SELECT k, v, s FROM r ORDER BY v NULLS LAST, k NULLS LAST, s NULLS LAST LIMIT 2 OFFSET 2",
    "SELECT k, count(*) AS v, 'x' AS s FROM l GROUP BY k ORDER BY v DESC, k NULLS LAST LIMIT 2",
    "SELECT count(*) AS k, bit_or(v) AS v, string_agg(s, '' ORDER BY s) AS s FROM r",
];

/// As we write them, and with the bounds that DuckDB is to try, in minutes.
const WINDOWS: [(&str, &str, &str); 3] = [
    (
        "$tumble",
        "TUMBLE(TABLE $l, DESCRIPTOR(ts), INTERVAL '2' MINUTE)",
        "SELECT i AS a, i + 2 AS b FROM range(0, 20, 2) t(i)",
    ),
    (
        "$hop",
        "HOP(TABLE $l, DESCRIPTOR(ts), INTERVAL '2' MINUTE, INTERVAL '4' MINUTE)",
        "SELECT i AS a, i + 4 AS b FROM range(0, 20, 2) t(i)",
    ),
    (
        "$cumulate",
        "CUMULATE(TABLE $l, DESCRIPTOR(ts), INTERVAL '1' MINUTE, INTERVAL '3' MINUTE)",
        "SELECT i AS a, i + j AS b FROM range(0, 21, 3) t(i), range(1, 4) u(j)",
    ),
];

/// A shape for Freshet, and for DuckDB.
fn spell(shape: &str) -> (String, String) {
    let (mut ours, mut theirs) = (shape.to_owned(), shape.to_owned());
    for (name, call, bounds) in WINDOWS {
        let moment = |minutes| format!("TIMESTAMP '2025-01-01 00:00:00' + to_minutes({minutes})");
        let windows = format!("SELECT {} AS window_start, {} AS window_end FROM ({bounds})", moment("a"), moment("b"));
        ours = ours.replace(name, &format!("TABLE({call})"));
        theirs = theirs.replace(
            name,
            &format!("(SELECT * FROM $l x LEFT JOIN ({windows}) w ON ts >= window_start AND ts < window_end)"),
        );
    }
    let timed = |sql: String, time: &str| {
        ["l", "r"].iter().fold(sql, |sql, table| {
            sql.replace(&format!("${table}"), &format!("(SELECT *, {time} AS ts FROM {table})"))
        })
    };
    let time = "CAST('2025-01-01 00:1' || CAST(v AS STRING) || ':00' AS TIMESTAMP)";
    (timed(ours, time), timed(theirs, time))
}

/// The rows of each of `queries`, as sorted text.
fn results(project: &Project, queries: impl Iterator<Item = String>) -> Vec<Vec<String>> {
    let tagged: Vec<_> =
        queries.enumerate().map(|(number, query)| format!("SELECT {number} AS number, * FROM ({query}) q;")).collect();
    let mut results = vec![Vec::new(); tagged.len()];
    for row in project.rows(&tagged.concat()).as_array().unwrap() {
        let text = |cell: &Value| if cell.is_null() { String::new() } else { cell.to_string().replace('"', "") };
        let cells: Vec<_> = row.as_array().unwrap()[1..].iter().map(text).collect();
        results[row[0].as_u64().unwrap() as usize].push(cells.join("|"));
    }
    results.iter_mut().for_each(|rows| rows.sort());
    results
}

/// Appends to a table's file what leads from the rows that it stands for to those of the model.
fn publish(project: &Project, model: &Project, table: &str, published: &mut Vec<Value>, as_changes: bool) {
    let rows = model.rows(&format!("SELECT * FROM {table}"));
    let rows: Vec<_> =
        rows.as_array().unwrap().iter().map(|row| json!({"k": row[0], "v": row[1], "s": row[2]})).collect();
    let (mut gone, mut lines) = (std::mem::replace(published, rows.clone()), String::new());
    for row in rows {
        match gone.iter().position(|old| *old == row) {
            Some(kept) => drop(gone.swap_remove(kept)),
            None if as_changes => lines += &change(Value::Null, row),
            None => lines += &format!("{row}\n"),
        }
    }
    lines.extend(gone.into_iter().map(|row| change(row, Value::Null)));
    project.append(&format!("{table}/a.json"), lines);
}

/// `l` only grows. Where rows can change, `r` is a change stream and `m` a table of the warehouse.
fn follow(dice: &mut Dice, queries: &[(String, String)], rows_change: bool) -> Vec<Value> {
    let (project, model, mut published) = (Project::new(), Project::new(), [const { Vec::new() }; 3]);
    let files = &TABLES[..if rows_change { 2 } else { 3 }];
    for table in TABLES {
        let format = if rows_change && table == "r" { "debezium-json" } else { "json" };
        let options = format!("WITH (connector = filesystem, path = '{table}', format = '{format}')");
        // A change stream needs a record to show that it has no key.
        let blip = change(Value::Null, json!({"k": 0})) + &change(json!({"k": 0}), Value::Null);
        project.append(&format!("{table}/a.json"), if format == "json" { "" } else { &blip });
        project
            .run(&format!("CREATE TABLE {table} ({COLUMNS}) {}", if files.contains(&table) { &options } else { "" }));
        model.run(&format!("CREATE TABLE {table} ({COLUMNS})"));
    }
    let mut steps = Vec::new();
    for round in 0..=ROUNDS {
        let growing = TABLES.iter().cycle().skip(round).take(1 + dice.below(3) as usize);
        let mut changes: Vec<_> = growing.map(|table| queries::insert(dice, table)).collect();
        changes.extend(
            (0..4).map(|_| queries::change(dice)).filter(|sql| rows_change && round > 0 && !sql.contains(" l ")),
        );
        model.run(&changes.concat());
        project.run(&changes.iter().filter(|sql| rows_change && sql.contains(" m ")).cloned().collect::<String>());
        for (table, published) in files.iter().zip(&mut published) {
            publish(&project, &model, table, published, rows_change && *table == "r");
        }
        // Some checkpoints span several rounds, and some pipelines start late.
        let due: Vec<_> = queries.iter().enumerate().filter(|_| round == ROUNDS || dice.below(4) > 0).collect();
        let start = |(number, (query, _)): &(usize, &(String, String))| {
            format!("CREATE TABLE IF NOT EXISTS t{number} AS {query};")
        };
        let log = project.run(&due.iter().map(start).collect::<String>());
        assert!(!log.contains("warning"), "{log}");
        let kept = results(&project, due.iter().map(|(number, _)| format!("SELECT * FROM t{number}")));
        let fresh = results(&model, due.iter().map(|(_, (query, _))| query.clone()));
        let mut recorded = serde_json::Map::new();
        for (((_, (ours, theirs)), kept), fresh) in due.into_iter().zip(kept).zip(fresh) {
            assert_eq!(kept, fresh, "round {round} of {ours}");
            recorded.insert(theirs.clone(), json!(kept));
        }
        steps.push(json!({"changes": changes.concat(), "results": recorded}));
    }
    steps
}

fn dice(salt: u64) -> Dice {
    Dice(std::env::var("FRESHET_TEST_SEED").map_or(0, |seed| seed.parse::<u64>().unwrap()) * 1000 + salt)
}

fn shared(dice: &mut Dice, numbers: impl Iterator<Item = usize>) -> Vec<(String, String)> {
    numbers.map(|number| queries::query(dice, number)).map(|query| (query.clone(), query)).collect()
}

fn compare_with_duckdb(steps: Vec<Value>) {
    let project = Project::new();
    project.write("steps.json", json!(steps).to_string());
    assert_eq!(python("replay_in_duckdb.py", &[&project.path("steps.json")]), "");
}

#[test]
fn windows_interval_joins_and_ranks_equal_a_fresh_run() {
    follow(&mut dice(1), &STREAMING_SHAPES.map(spell), true);
}

#[test]
#[ignore = "needs DuckDB; run scripts/test"]
fn windows_interval_joins_and_ranks_equal_duckdb() {
    compare_with_duckdb(follow(&mut dice(2), &STREAMING_SHAPES.map(spell), false));
}

#[test]
#[ignore = "needs DuckDB; run scripts/test"]
fn each_operator_over_streams_that_grow_equals_duckdb() {
    let mut dice = dice(3);
    let queries = shared(&mut dice, 0..SHAPE_COUNT);
    compare_with_duckdb(follow(&mut dice, &queries, false));
}

#[test]
#[ignore = "needs DuckDB; run scripts/test"]
fn nested_operators_over_changing_rows_equal_duckdb() {
    let mut dice = dice(4);
    let queries = shared(&mut dice, SHAPE_COUNT..2 * SHAPE_COUNT);
    compare_with_duckdb(follow(&mut dice, &queries, true));
}
