//! Each format as the sink of a query that keeps state, and as a table that is looked up.

use serde_json::json;

use super::lake::Lake;
use crate::support::*;

in_lakes!([hudi, iceberg, delta_on_s3][takes_the_changes_of_a_query_and_is_looked_up]);

fn takes_the_changes_of_a_query_and_is_looked_up(lake: Lake) {
    let keep = |name: &str, key: &str, value: &str| {
        let query = format!("SELECT id % 2 AS id, {value} AS n FROM src.app.events GROUP BY id % 2");
        format!("{CATALOG} CREATE TABLE IF NOT EXISTS {name} {key} WITH ({}) AS {query};", lake.with)
    };
    let lookup = "CREATE TABLE IF NOT EXISTS warehouse.default.seen AS
        SELECT e.id, n FROM src.app.events e JOIN t FOR SYSTEM_TIME AS OF PROCTIME() ON e.id % 2 = t.id;";
    for ids in [0..2, 2..3, 3..4] {
        lake.append(EVENTS, numbered(ids));
        assert!(
            !lake.run(&(keep("t", KEY, "count(*)") + &keep("keyless", "", "sum(id)") + lookup)).contains("warning")
        );
    }
    lake.assert_holds(json!([{"id": 0, "n": 2}, {"id": 1, "n": 2}]));
    assert_eq!(lake.rows("SELECT * FROM keyless ORDER BY id"), json!([[0, 2], [1, 4]]));
    assert_eq!(lake.rows("SELECT * FROM warehouse.default.seen ORDER BY id"), json!([[0, 1], [1, 1], [2, 2], [3, 2]]));
    lake.run(&keep("t", KEY, "max(id)"));
    lake.assert_holds(json!([{"id": 0, "n": 2}, {"id": 1, "n": 3}]));
    lake.run("DROP TABLE t; DROP TABLE keyless");
    assert!(!lake.path("warehouse/.internal").exists());
}
