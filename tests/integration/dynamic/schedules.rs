//! What `freshet run` refreshes by itself.

use serde_json::{Value, json};

use crate::support::*;

fn status(project: &Project) -> Value {
    project.column("SELECT status FROM system.dynamic_tables WHERE name = 't'")
}

#[test]
fn a_schedule_refreshes_backs_off_and_can_be_suspended() {
    let project = Project::new();
    project.run("CREATE TABLE l (k INT); INSERT INTO l VALUES (1)");
    let live = project.start("CREATE DYNAMIC TABLE t WITH (freshness = '100 ms') AS SELECT 10 / k AS id FROM l");
    eventually(|| project.count("t") == 1);
    project.run("INSERT INTO l VALUES (0), (2)");
    live.says("trying again in 2s");
    assert_eq!((status(&project), project.ids()), (json!(["failing"]), json!([10])));
    project.run("DELETE FROM l WHERE k = 0");
    eventually(|| project.ids() == json!([5, 10]) && status(&project) == json!(["scheduled"]));

    let live_too = project.start("CREATE DYNAMIC TABLE clock REFRESH INTERVAL 1 SECOND SELECT count(*) AS n FROM l");
    let ticks = || project.count("system.refresh_history WHERE name = 'clock'");
    let wait_two_ticks = || {
        let start = ticks();
        eventually(|| ticks() > start + 2);
    };
    project.run("ALTER DYNAMIC TABLE t SUSPEND");
    wait_two_ticks();
    project.run("INSERT INTO l VALUES (5)");
    wait_two_ticks();
    assert_eq!((status(&project), project.count("t")), (json!(["suspended"]), 2));
    project.run("ALTER DYNAMIC TABLE t RESUME");
    eventually(|| project.count("t") == 3);
    let triggers = "SELECT DISTINCT trigger FROM system.refresh_history WHERE name = 't' ORDER BY 1";
    assert_eq!(project.column(triggers), json!(["create", "schedule"]));
    live.stop();
    live_too.stop();
}

#[test]
fn a_schedule_covers_active_partitions_with_their_own_parameters() {
    let project = Project::new();
    let create = "CREATE DYNAMIC TABLE IF NOT EXISTS t PARTITIONED BY (d) WITH (freshness = '100 ms') AS
                  SELECT count(*) AS n, d FROM l WHERE d = CAST(SESSION_CONFIGS()['dt.args.d'] AS INT) GROUP BY d;";
    let refresh = |d, clause| format!("SET dt.args.d = {d}; REFRESH DYNAMIC TABLE t PARTITION (d = {d}) {clause};");
    let (insert, fixed) = ("INSERT INTO l VALUES (1), (2), (3), (4), (5);", "WITH (refresh_mode = 'incremental')");
    let first = [refresh(1, ""), refresh(2, fixed), refresh(3, ""), refresh(4, "")].concat();
    project.run(&format!("CREATE TABLE l (d INT); {insert} {create} {first}"));
    assert_mentions(&project.run("UPDATE t SET n = 9 WHERE d = 3"), &["held off the schedule", "will be full"]);
    let (live, counts) =
        (project.start(&format!("{insert} {create}")), || project.column("SELECT n FROM t ORDER BY d"));
    eventually(|| counts() == json!([2, 1, 9, 2]));
    let statuses = || project.column("SELECT status FROM system.dynamic_partitions ORDER BY `partition`");
    assert_eq!((statuses(), status(&project)), (json!(["active", "mode fixed", "held", "active"]), json!(["held"])));
    project.run(&format!("ALTER DYNAMIC TABLE t SET (auto_refresh_mode = 'auto'); {} {insert}", refresh(3, "")));
    eventually(|| counts() == json!([3, 3, 3, 3]));
    project.run("ALTER DYNAMIC TABLE t SET (auto_refresh_partition_active_time = '1 ms')");
    assert_eq!(statuses(), Value::from(vec!["inactive"; 4]));
    live.stop();
}

#[test]
fn checkpoints_cascade_through_a_diamond_that_never_mixes_versions() {
    let project = Project::new();
    project.append(EVENTS, numbered(0..1));
    let upstream =
        |name, query| format!("CREATE DYNAMIC TABLE IF NOT EXISTS {name} WITH (freshness = upstream) AS {query};");
    let tables = [
        upstream("odd", "SELECT count(*) AS n FROM t WHERE id % 2 = 1"),
        upstream("even", "SELECT count(*) AS n FROM t WHERE id % 2 = 0"),
        upstream("sides", "SELECT odd.n + even.n AS n, (SELECT count(*) FROM t) AS direct FROM odd, even"),
    ];
    let script = sync("'errors.mode' = 'fail'") + &tables.concat();
    project.run(&script);
    let (live, sides) = (project.start(&script), || project.rows("SELECT * FROM sides")[0].clone());
    for start in (1..60).step_by(2) {
        project.append(EVENTS, numbered(start..start + 2));
        let row = sides();
        assert!(row[0] == row[1] && row[0].as_u64().unwrap() % 2 == 1, "{row}");
    }
    eventually(|| sides() == json!([61, 61]));
    live.stop();
    project.append(EVENTS, numbered(61..62));
    project.run(&sync("'errors.mode' = 'fail'"));
    assert_eq!(sides(), json!([62, 62]));
    assert_eq!(project.count("system.refresh_history WHERE mode = 'full' OR status = 'failed'"), 3);
}

#[test]
fn a_diamond_waits_for_each_partition_of_a_branch() {
    let project = Project::new();
    let upstream = |name, query| format!("CREATE DYNAMIC TABLE {name} WITH (freshness = upstream) AS {query};");
    let tables = [
        upstream("days PARTITIONED BY (d)", "SELECT d, count(*) AS n FROM top GROUP BY d"),
        upstream("total", "SELECT count(*) AS n FROM top"),
        upstream("t", "SELECT (SELECT sum(n) FROM days) AS by_day, n FROM total"),
        upstream("least", "SELECT min(n) AS n FROM days"),
        upstream("below", "SELECT days.n, least.n AS least FROM days, least WHERE d = 2"),
    ];
    let add = |d| format!("INSERT INTO l VALUES ({d}); REFRESH DYNAMIC TABLE top;");
    let top = "CREATE TABLE l (d INT); INSERT INTO l VALUES (1), (3); CREATE DYNAMIC TABLE top AS SELECT d FROM l;";
    project.run(&[top, &add(2), &tables.concat(), &add(1)].concat());
    assert_eq!(project.rows("SELECT * FROM t"), json!([[4, 4]]), "idle partitions hold nothing up");

    project.run(&format!("UPDATE days SET n = n + 0 WHERE d = 1; {} {}", add(1), add(2)));
    assert_eq!((status(&project), project.rows("SELECT * FROM t")), (json!(["waiting"]), json!([[4, 4]])));
    assert_eq!(project.rows("SELECT * FROM below"), json!([[2, 1]]), "both of its ways lead through one version");
    project.run("REFRESH DYNAMIC TABLE days PARTITION (d = 1)");
    assert_eq!(project.rows("SELECT * FROM t"), json!([[6, 6]]));
}

#[test]
fn a_live_refresh_returns_before_its_cascade() {
    let project = Project::new();
    project.run(
        "CREATE TABLE l (id INT); CREATE DYNAMIC TABLE top AS SELECT id FROM l;
         CREATE DYNAMIC TABLE t WITH (freshness = upstream) AS SELECT id FROM top",
    );
    let locks = std::fs::read_dir(project.path("warehouse/default/t/_dynamic/locks")).unwrap();
    let locks: Vec<_> = locks.map(|lock| std::fs::File::open(lock.unwrap().path()).unwrap()).collect();
    locks.iter().for_each(|lock| lock.lock().unwrap());
    let live = project.start(
        "INSERT INTO l VALUES (1); REFRESH DYNAMIC TABLE top; INSERT INTO l VALUES (2);
         CREATE DYNAMIC TABLE clock WITH (freshness = '1 hour') AS SELECT id FROM l",
    );
    eventually(|| project.count("l") == 2);
    assert_eq!(project.count("t"), 0);
    drop(locks);
    eventually(|| project.ids() == json!([1]));
    live.stop();
}

#[test]
fn old_history_is_pruned() {
    let project = Project::new();
    let step = |column| format!("ALTER TABLE l ADD COLUMN {column} INT; REFRESH DYNAMIC TABLE t;");
    project.run(&format!("CREATE TABLE l (id INT); CREATE DYNAMIC TABLE t AS SELECT id FROM l; {}", step("a")));
    let age = "UPDATE refresh_history SET started_at = 0; UPDATE schema_history SET change = json_set(change, '$.at_micros', 0)";
    rusqlite::Connection::open(project.path("warehouse/_freshet/catalog.db")).unwrap().execute_batch(age).unwrap();
    project.run(&step("b"));
    assert_eq!(project.column("SELECT mode FROM system.refresh_history"), json!(["incremental"]));
    assert_eq!(project.count("system.schema_history"), 1);
}

#[test]
fn show_lists_tables_runs_and_warehouses() {
    let project = Project::new();
    project.run(
        "CREATE WAREHOUSE w WITH (parallelism = 3, memory = '64 MiB'); CREATE TABLE l (id INT); INSERT INTO l VALUES (1);
         CREATE DYNAMIC TABLE t WITH (computing_resource = w) AS SELECT id FROM l; REFRESH DYNAMIC TABLE t; REFRESH DYNAMIC TABLE t",
    );
    assert_eq!(project.rows("SHOW WAREHOUSES")[2], json!(["w", "3", "64 MiB", null]));
    let tables = json!([["t", "incremental", null, null, "manual", null, null, null, "w"]]);
    assert_eq!(project.rows("SHOW DYNAMIC TABLES")[0].as_array().unwrap()[..9], tables[0].as_array().unwrap()[..]);
    let runs = project.rows("SHOW DYNAMIC TABLE REFRESH HISTORY WHERE name = 't' LIMIT 1");
    assert_eq!((runs.as_array().unwrap().len(), &runs[0][1], &runs[0][3]), (1, &json!("t"), &json!("incremental")));
}
