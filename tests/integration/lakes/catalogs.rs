//! What each kind of catalog takes, and how it is logged in to.

use serde_json::{Value, json};

use super::lake::{Lake, rest, variable};
use crate::support::*;

in_lakes!([iceberg] [a_rest_catalog_takes_each_login_and_refuses_a_wrong_one, a_rest_catalog_has_databases]);
in_lakes!([hudi_in_dlf][a_hudi_table_is_a_property_of_its_namespace]);

fn a_rest_catalog_takes_each_login_and_refuses_a_wrong_one(mut lake: Lake) {
    lake.run("CREATE TABLE t (id INT); INSERT INTO t VALUES (1)");
    let oauth = format!("type = iceberg, uri = '{}'", variable("ICEBERG_OAUTH"));
    let dlf =
        format!("type = dlf, uri = '{}', region = 'cn-hangzhou', accessKey = 'dlf-key'", variable("ICEBERG_SIGV4"));
    for (options, secret, cure) in [
        (format!("{oauth}, token = 'static-token'"), "static-token", "check 'token'"),
        (format!("{oauth}, credential = 'freshet:oauth-secret'"), "oauth-secret", "check 'credential'"),
        (format!("{dlf}, secretKey = 'dlf-secret'"), "dlf-secret", "'secretKey'"),
    ] {
        lake.options = options;
        assert_eq!(lake.rows("INSERT INTO t VALUES (2); DELETE FROM t WHERE id = 2; SELECT * FROM t"), json!([[1]]));
        lake.options = lake.options.replace(secret, "not-the-one");
        let refusal = lake.fails("SELECT * FROM t");
        assert_mentions(&refusal, &["refuses the credentials", cure]);
        assert!(!refusal.contains("not-the-one"));
    }
    // A token lasts five seconds here.
    lake.options = format!("{oauth}, credential = 'freshet:oauth-secret'");
    lake.append(EVENTS, numbered(2..3));
    let live = lake.start(&sync("@"));
    eventually(|| lake.count() == 2);
    std::thread::sleep(std::time::Duration::from_secs(6));
    lake.append(EVENTS, numbered(3..4));
    eventually(|| lake.count() == 3);
    assert!(!live.log().contains("warning"), "{}", live.log());
    lake.options = format!("{oauth}, token = 'static-token', warehouse = absent");
    assert_mentions(&lake.fails("SHOW TABLES"), &["no such Iceberg catalog", "'warehouse'"]);
}

fn a_rest_catalog_has_databases(lake: Lake) {
    let name = format!("{} & é?", lake.database);
    let catalog = format!("CREATE OR REPLACE CATALOG c WITH ({}, warehouse = prefixed);", lake.options);
    lake.append(EVENTS, numbered(0..1) + "bad\n");
    lake.project.run(&format!("{catalog} {CATALOG} CREATE DATABASE c.`{name}` AS DATABASE src.app"));
    assert_eq!(lake.project.rows(&format!("SELECT * FROM c.`{name}`.EVENTS")), json!([[0]]));
    assert_eq!(lake.project.rows(&format!("SELECT payload FROM c.`{name}`.events__rejected")), json!([["bad"]]));
    assert_mentions(&lake.project.rows("SHOW DATABASES IN c").to_string(), &[&name]);
    for (sql, reason) in [
        ("CREATE TABLE t (id INT) WITH (connector = delta)", "`lake` cannot hold Delta tables"),
        ("CREATE DYNAMIC TABLE t AS SELECT 1 AS n", "as every dynamic table is"),
    ] {
        assert_mentions(&lake.fails(sql), &[reason]);
    }
    lake.project.run(&format!("DROP DATABASE c.`{name}` CASCADE"));
    assert!(!lake.project.rows("SHOW DATABASES IN c").to_string().contains(&name));
}

fn a_hudi_table_is_a_property_of_its_namespace(lake: Lake) {
    let property =
        || rest("GET", &format!("namespaces/{}", lake.database), &Value::Null)["properties"]["freshet.hudi.t"].take();
    lake.run("CREATE TABLE t (id INT) WITH (@)");
    assert_eq!(property(), format!("{}/t", lake.location));
    lake.run("DROP TABLE t");
    assert_eq!(property(), Value::Null);
}

#[test]
fn a_catalog_refuses_at_once_what_it_cannot_hold() {
    let lake = Lake::new("delta");
    for (sql, reason) in [
        ("CREATE TABLE t WITH (connector = iceberg) AS TABLE absent", "`lake` cannot hold Iceberg tables"),
        ("CREATE TABLE warehouse.default.t WITH (connector = hudi) AS TABLE absent", "a catalog of the type `lake`"),
        ("CREATE TABLE t (id INT) WITH (connector = blackhole)", "cannot store this connector"),
        ("CREATE TABLE t (id INT) WITH (connector = filesystem, path = x)", "declare it as warehouse.default.t"),
        ("CREATE CATALOG c WITH (type = lake)", "'warehouse'"),
        ("CREATE CATALOG c WITH (type = lake, warehouse = 'gs://b')", "s3://bucket/prefix"),
        ("CREATE CATALOG c WITH (type = lake, warehouse = 'oss://b')", "'s3.endpoint'"),
        ("CREATE CATALOG c WITH (type = lake, warehouse = 's3://b', 's3.access-key' = k)", "'s3.secret-key'"),
        ("CREATE CATALOG c WITH (type = lake, warehouse = w, 's3.endpont' = x)", "s3.endpoint"),
        ("CREATE CATALOG c WITH (type = iceberg, uri = 'thrift://127.0.0.1')", "https://host:port"),
        ("CREATE CATALOG c WITH (type = dlf, uri = 'http://127.0.0.1', accessKey = k, secretKey = s)", "'region'"),
        ("CREATE CATALOG c WITH (type = lak)", "lake"),
    ] {
        assert_mentions(&lake.fails(sql), &[reason]);
    }
}

#[test]
fn a_lakes_pipeline_and_its_rejected_rows_go_by_their_last_names() {
    let lake = Lake::new("hudi");
    lake.append(EVENTS, numbered(0..1) + "bad\n");
    lake.run(&sync("@"));
    for name in ["t__rejected", "lake.default.t__rejected", "`lake.default.t__rejected`"] {
        assert_eq!(lake.project.rows(&format!("SELECT payload FROM {name}")), json!([["bad"]]));
    }
    lake.append(EVENTS, numbered(1..2));
    lake.project
        .run("ALTER PIPELINE t SUSPEND; ALTER PIPELINE lake.default.t RESUME; DROP PIPELINE t; DROP CATALOG lake");
    assert_eq!(lake.rows("SELECT id FROM t ORDER BY id"), json!([[0], [1]]));
}
