//! Random queries under random changes, against the same query run afresh, and against DuckDB.
//!
//! `FRESHET_TEST_SEED` picks other queries and changes.

use serde_json::{Value, json};

use super::queries::{self, SHAPE_COUNT, TABLES};
use crate::{cluster::Cluster, faults::execute, readers::python, support::*};

const ROUNDS: usize = 4;

async fn sorted(project: &Project, sql: &str) -> Vec<String> {
    let mut rows = execute(project, None, sql).await.unwrap_or_else(|error| panic!("{error}\n{sql}"));
    rows.sort();
    rows
}

/// Returns each step: its changes, and the rows of each query after them. `place` comes before each refresh.
async fn follow(numbers: std::ops::Range<usize>, place: String) -> Vec<Value> {
    let seed = std::env::var("FRESHET_TEST_SEED").map_or(0, |seed| seed.parse::<u64>().unwrap());
    let (project, mut dice) = (Project::new(), Dice(seed * 1000 + numbers.start as u64));
    let queries: Vec<_> = numbers.map(|number| queries::query(&mut dice, number)).collect();
    let layouts = ["", "WITH ('write.mode' = 'merge-on-read')", "PARTITIONED BY (s)"];
    for (table, layout) in TABLES.iter().zip(layouts) {
        sorted(&project, &format!("CREATE TABLE {table} (k BIGINT, v BIGINT, s STRING) {layout}")).await;
    }
    for (number, query) in queries.iter().enumerate() {
        let options =
            format!("auto_refresh_mode = incremental, join_indexes = {}", ["auto", "always"][dice.below(2) as usize]);
        sorted(&project, &format!("CREATE DYNAMIC TABLE t{number} WITH ({options}) AS {query}")).await;
    }
    let mut steps = Vec::new();
    for round in 0..=ROUNDS {
        let changes: String = match round {
            0 => TABLES[..2].iter().map(|table| queries::insert(&mut dice, table)).collect(),
            1 => TABLES.iter().map(|table| queries::insert(&mut dice, table)).collect(),
            _ => (0..=dice.below(5)).map(|_| queries::change(&mut dice)).collect(),
        };
        sorted(&project, &format!("{changes} OPTIMIZE {}", TABLES[dice.below(3) as usize])).await;
        let mut results = serde_json::Map::new();
        for (number, query) in queries.iter().enumerate() {
            // Some refreshes span several rounds.
            if round > 0 && round < ROUNDS && dice.below(5) == 0 {
                continue;
            }
            let run = sorted(&project, &format!("{place} REFRESH DYNAMIC TABLE t{number}")).await.concat();
            assert_eq!(run.contains("|far"), !place.is_empty(), "{run}");
            assert!(run.contains(if round == 0 { "|full|" } else { "|incremental|" }), "{run}\n{query}");
            let rows = sorted(&project, &format!("SELECT * FROM t{number}")).await;
            assert_eq!(rows, sorted(&project, query).await, "round {round} of {query}");
            results.insert(query.clone(), json!(rows));
        }
        steps.push(json!({"changes": changes, "results": results}));
    }
    steps
}

/// Planning recurses through a query, so it gets a stack like the program's.
fn run(numbers: std::ops::Range<usize>, place: &str) -> Vec<Value> {
    let runtime = tokio::runtime::Builder::new_multi_thread().thread_stack_size(64 << 20).enable_all().build().unwrap();
    runtime.block_on(runtime.spawn(follow(numbers, place.into()))).unwrap()
}

fn compare_with_duckdb(numbers: std::ops::Range<usize>, place: &str) {
    let project = Project::new();
    project.write("steps.json", json!(run(numbers, place)).to_string());
    assert_eq!(python("replay_in_duckdb.py", &[&project.path("steps.json")]), "");
}

#[test]
fn nested_operators_equal_a_fresh_run() {
    run(SHAPE_COUNT..2 * SHAPE_COUNT, "");
}

#[test]
#[ignore = "needs DuckDB; run scripts/test"]
fn each_operator_equals_duckdb() {
    compare_with_duckdb(0..SHAPE_COUNT, "");
}

#[test]
#[ignore = "needs DuckDB; run scripts/test"]
fn deeply_nested_operators_equal_duckdb() {
    compare_with_duckdb(2 * SHAPE_COUNT..3 * SHAPE_COUNT, "");
}

#[test]
fn nested_operators_equal_a_fresh_run_on_a_cluster() {
    let cluster = Cluster::start(2);
    run(SHAPE_COUNT..2 * SHAPE_COUNT, &cluster.use_it(3));
}

#[test]
#[ignore = "needs DuckDB; run scripts/test"]
fn each_operator_equals_duckdb_on_a_cluster() {
    let cluster = Cluster::start(2);
    compare_with_duckdb(0..SHAPE_COUNT, &cluster.use_it(2));
}

#[test]
#[ignore = "needs DuckDB; run scripts/test"]
fn deeply_nested_operators_equal_duckdb_on_a_cluster() {
    let cluster = Cluster::start(2);
    compare_with_duckdb(2 * SHAPE_COUNT..3 * SHAPE_COUNT, &cluster.use_it(3));
}
