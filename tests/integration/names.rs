//! What a name stands for does not change behind the user's back, and takes nothing of theirs along.

use serde_json::json;

use crate::support::*;

#[test]
fn a_bare_source_keeps_its_meaning_when_the_warehouse_gains_or_loses_a_namesake() {
    let project = Project::new();
    project.append("src/default/orders.json", "{\"id\":1}\n");
    let [early, orders, late] =
        ["early", "orders", "late"].map(|name| format!("CREATE TABLE IF NOT EXISTS {name} AS TABLE orders;"));
    let script = format!("{CATALOG} {early} {orders} {late}");
    project.run(&script.repeat(2));
    std::fs::remove_dir_all(project.path("warehouse/_freshet")).unwrap();
    project.run(&script);
    assert_mentions(&project.fails(&format!("DROP TABLE orders; {late}")), &["`orders` does not exist"]);
    assert_eq!([project.count("early"), project.count("late")], [1, 1]);
}

#[test]
fn a_source_that_is_edited_into_a_bare_name_is_looked_up_anew() {
    let project = Project::new();
    project.append("src/default/orders.json", numbered(0..1));
    project.run(&format!(
        "{CATALOG} CREATE TABLE t AS TABLE src.default.orders; CREATE TABLE orders (id BIGINT); INSERT INTO orders VALUES (9);
         CREATE TABLE IF NOT EXISTS t AS TABLE orders"
    ));
    assert_eq!(project.ids(), json!([0, 9]));
}

#[test]
fn a_bare_source_may_be_a_pattern() {
    let project = Project::new();
    project.append("src/default/part_1.json", "{\"id\":1}\n");
    project.append("src/default/part_2.json", "{\"id\":2}\n");
    project.run(&format!("{CATALOG} CREATE TABLE t AS TABLE `part_*`"));
    assert_eq!(project.ids(), json!([1, 2]));
}

#[test]
fn a_table_does_not_take_over_a_folder_of_other_files() {
    let project = Project::new();
    project.append("warehouse/default/t/_p=1/mine.json", "{}");
    assert_mentions(&project.fails("CREATE TABLE t (id INT)"), &["has files already"]);
    project.run("DROP TABLE IF EXISTS t");
    assert!(project.path("warehouse/default/t/_p=1/mine.json").exists());
}

#[test]
fn warnings_name_the_dynamic_tables_that_a_change_reaches() {
    let project = Project::new();
    project.append(EVENTS, "{\"v\":1,\"w\":1}\n{\"w\":\"x\"}\n");
    assert_mentions(&project.run(&sync("")), &["`w` widens from BIGINT to STRING"]);
    project.run("CREATE VIEW seen AS SELECT v FROM t; CREATE DYNAMIC TABLE total AS SELECT count(v) AS n FROM seen");
    project.append(EVENTS, "{\"v\":\"x\"}\n");
    assert_mentions(&project.run(&sync("")), &["`v` widens from BIGINT to STRING", "is read by `total`"]);
    assert_mentions(&project.run("DROP VIEW seen"), &["is read by the dynamic tables `total`"]);
}

#[test]
fn rows_from_before_a_source_became_a_pattern_get_a_warning() {
    let project = Project::new();
    project.append(EVENTS, numbered(0..1));
    project.run(&sync(""));
    assert_mentions(&project.run(&sync("").replace("app.events", "app.`events*`")), &["read NULL in `_db_name`"]);
}

#[test]
fn a_shard_that_cannot_give_up_a_column_says_so() {
    let project = Project::new();
    for shard in ["d1", "d2"] {
        let (types, row) = (json!({"id": "int", "a": "int"}), json!({"id": "1", "a": "1"}));
        let insert = json!({"type": "INSERT", "database": shard, "table": "t", "mysqlType": types, "data": [row]});
        project.append(EVENTS, format!("{insert}\n"));
    }
    let drop = json!({"type": "ALTER", "isDdl": true, "database": "d1", "table": "t", "sql": "ALTER TABLE t DROP a"});
    project.append(EVENTS, format!("{drop}\n"));
    let log = project.run(&format!(
        "{CATALOG} CREATE TABLE t (a INT) WITH (schema.change.behavior = evolve)
         AS TABLE src.app.`events*` /*+ OPTIONS(format = 'canal-json') */"
    ));
    assert_mentions(&log, &["its earlier rows keep their values, since the statement declares that column"]);
}

#[test]
fn a_resnapshot_warns_that_it_removes_the_rows_of_a_former_pipeline() {
    let project = Project::new();
    project.append(EVENTS, numbered(0..1));
    project.run(&format!("{} {} DROP PIPELINE old", sync(""), sync("'pipeline.name' = 'old'")));
    assert_mentions(&project.run("ALTER PIPELINE t RESNAPSHOT"), &["the former pipeline `old`"]);
}

#[test]
fn what_leaves_a_kept_result_unlike_its_query_gets_a_warning() {
    let project = Project::new();
    project.append(EVENTS, numbered(0..1));
    let script = sync("").replace("AS TABLE", "AS SELECT count(id) AS n FROM");
    project.run(&script);
    let edited = script.replace("events;", "events /*+ OPTIONS(format = json) */;");
    assert_mentions(&project.run(&edited), &["the options of `src.app.events` have changed"]);
    assert_mentions(&project.run("TRUNCATE TABLE t"), &["only the rows of its result that change"]);
}
