//! Executors read and write a lake with the keys that the caller has.

use serde_json::json;

use super::lake::Lake;
use crate::cluster::Cluster;

fn deleted_rows_stay_deleted_on_executors(lake: Lake) {
    let (cluster, is_delta) = (Cluster::start(2), lake.format == "delta");
    let name = if is_delta { "t" } else { "warehouse.default.t" };
    let refresh = format!("{} REFRESH DYNAMIC TABLE {name}", cluster.use_it(3));
    lake.run(&format!(
        "CREATE TABLE l (id BIGINT, v BIGINT, p STRING, PRIMARY KEY (id) NOT ENFORCED) PARTITIONED BY (p) WITH (@);
         INSERT INTO l SELECT value, value, CAST(value % 2 AS STRING) FROM generate_series(1, 30000);
         DELETE FROM l WHERE id IN (3, 4); INSERT INTO l VALUES (1, 101, '1');
         CREATE DYNAMIC TABLE {name} AS SELECT p, count(*) AS n, max(v) AS id FROM l WHERE id < 9 GROUP BY p; {refresh}"
    ));
    let all = format!("SELECT * FROM {name} ORDER BY p");
    assert_eq!(lake.rows(&all), json!([["0", 3, 8], ["1", 3, 101]]));
    let run = lake.rows(&format!("DELETE FROM l WHERE id = 1; {refresh}"));
    assert_eq!(run[0][2], if is_delta { "incremental" } else { "full" });
    assert_eq!(lake.rows(&all), json!([["0", 3, 8], ["1", 2, 7]]));
    if is_delta {
        assert_eq!(lake.read("t"), json!([{"p": "1", "n": 2, "id": 7}, {"p": "0", "n": 3, "id": 8}]));
    }
}

in_lakes!([delta_on_s3, hudi_on_s3, iceberg_on_s3][deleted_rows_stay_deleted_on_executors]);
