//! Kills, rivals and stalls, with real processes.

use serde_json::json;

use crate::support::*;

/// Records with a column that comes late, one that widens twice, and a bad one in every hundred.
pub fn evolving(turn: usize, per_turn: usize) -> impl Iterator<Item = String> {
    (turn * per_turn..(turn + 1) * per_turn).map(move |id| {
        let value = [json!(id), json!(id as f64 + 0.5), json!(format!("v{id}"))];
        if id % 100 == 99 {
            format!("bad {id}")
        } else {
            json!({"id": id, "v": value[(turn / 5).min(2)], format!("c{}", turn / 4): 1}).to_string()
        }
    })
}

#[track_caller]
pub fn assert_each_once(project: &Project, records: usize) {
    let (bad, good) = (records / 100, records - records / 100);
    assert_eq!(project.rows("SELECT count(*) a, count(DISTINCT id) b, count(v) c FROM t"), json!([[good, good, good]]));
    assert_eq!(project.rows("SELECT count(*) a, count(DISTINCT payload) b FROM t__rejected"), json!([[bad, bad]]));
    assert_eq!(project.rows("SELECT rows_in, rows_rejected FROM system.pipelines"), json!([[good, bad]]));
    assert_eq!(
        project.rows("SELECT 1 FROM system.schema_history GROUP BY column_name, new_type HAVING count(*) > 1"),
        json!([])
    );
}

#[test]
fn kills_of_two_rival_writers_lose_and_repeat_nothing() {
    let project = Project::new();
    for (turn, pause) in pauses(600).take(15).enumerate() {
        project.append(EVENTS, evolving(turn, 1000).map(|record| record + "\n").collect::<String>());
        let _rivals = [project.start(&sync("")), project.start(&sync(""))];
        std::thread::sleep(pause);
    }
    project.run(&sync(""));
    assert_each_once(&project, 15_000);
}

#[test]
fn a_paused_process_that_wakes_commits_nothing_twice() {
    let project = Project::new();
    project.append(EVENTS, numbered(0..3) + "bad\n");
    let sleeper = project.start(&sync("").replace("50ms", "3s"));
    sleeper.says("rejected");
    sleeper.signal("STOP");
    project.run(&sync(""));
    project.append(EVENTS, numbered(3..4));
    sleeper.signal("CONT");
    eventually(|| project.count("t") >= 4);
    sleeper.stop();
    assert_eq!((project.ids(), project.count("t__rejected")), (json!([0, 1, 2, 3]), 1));
}

#[test]
fn two_pipelines_and_inserts_share_a_table_through_its_changes() {
    let project = Project::new();
    project.append(EVENTS, "{\"id\":1,\"v\":1}\n");
    project.append("src/app/more/a.json", "{\"id\":2,\"v\":2}\n");
    let second = sync("'pipeline.name' = 'more'").replace("app.events", "app.more");
    let live = project.start(&(sync("") + &second));
    eventually(|| project.count("t") == 2);
    project.run("ALTER TABLE t ADD COLUMN note STRING; INSERT INTO t VALUES (3, 9007199254740993, 'by hand')");
    project.append(EVENTS, "{\"id\":4,\"v\":0.5}\n");
    project.append("src/app/more/a.json", "{\"id\":5,\"v\":5,\"note\":5}\n");
    eventually(|| project.count("t") == 5);
    live.stop();
    let expected =
        json!([[1, "1", null], [2, "2", null], [3, "9007199254740993", "by hand"], [4, "0.5", null], [5, "5", "5"]]);
    assert_eq!(project.rows("SELECT * FROM t ORDER BY id"), expected);
}

#[test]
fn a_table_dropped_under_a_running_pipeline_stays_dropped() {
    let project = Project::new();
    project.append(EVENTS, numbered(0..1));
    let mut live = project.start(&sync(""));
    eventually(|| project.count("t") == 1);
    project.run("DROP TABLE t");
    project.append(EVENTS, numbered(1..2));
    assert_eq!(live.exit_code(), Some(0));
    assert_mentions(&live.log(), &["dropped"]);
    assert_eq!(project.rows("SHOW TABLES"), json!([]));

    // Likewise if its folder is removed by other means.
    let mut live = project.start(&sync(""));
    eventually(|| project.count("t") == 2);
    live.says("t: running");
    project.rename("warehouse/default/t", "removed");
    project.write("src/app/events/b.json", numbered(2..3));
    assert_eq!(live.exit_code(), Some(1));
    assert_mentions(&live.log(), &["was dropped"]);
    assert_eq!(project.rows("SHOW TABLES"), json!([]));
    project.run(&sync(""));
    assert_eq!(project.ids(), json!([0, 1, 2]));
}

#[test]
fn progress_survives_a_checkpoint_and_cleaning_of_the_log() {
    let project = Project::new();
    project.append(EVENTS, numbered(0..1));
    project.run(&(sync("") + &"INSERT INTO t VALUES (-1);".repeat(105)));
    let log = project.path("warehouse/default/t/_delta_log");
    assert!(log.join(format!("{:020}.checkpoint.parquet", 100)).exists());
    (0..100).for_each(|version| std::fs::remove_file(log.join(format!("{version:020}.json"))).unwrap());
    project.append(EVENTS, numbered(1..2));
    project.run(&sync(""));
    assert_eq!(project.rows("SELECT id, count(*) FROM t GROUP BY id ORDER BY id"), json!([[-1, 105], [0, 1], [1, 1]]));
}

#[test]
fn updates_from_several_processes_beside_a_pipeline_lose_nothing() {
    let project = Project::new();
    project.append(EVENTS, "{\"id\":0,\"hits\":0}\n");
    let live = project.start(&sync(""));
    eventually(|| project.count("t") == 1);
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| project.run(&"UPDATE t SET hits = hits + 1 WHERE id = 0;".repeat(5)));
        }
        for (id, pause) in (1..40).zip(pauses(40)) {
            project.append(EVENTS, format!("{{\"id\":{id},\"c{}\":1}}\n", id / 10));
            std::thread::sleep(pause);
        }
    });
    eventually(|| project.count("t") >= 40);
    live.stop();
    assert_eq!(project.rows("SELECT count(*) a, count(DISTINCT id) b, sum(hits) c FROM t"), json!([[40, 40, 15]]));
}

#[test]
fn rival_overwrites_leave_the_rows_of_one() {
    let project = Project::new();
    project.run("CREATE TABLE t (id INT)");
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| project.run("INSERT OVERWRITE t SELECT count(*) FROM range(200000)"));
        }
    });
    assert_eq!(project.count("t"), 1);
}

#[test]
fn an_insert_pipeline_stops_when_a_column_that_it_fills_is_renamed() {
    let project = Project::new();
    project.append(EVENTS, numbered(0..1));
    let insert = "INSERT INTO t /*+ OPTIONS('checkpoint.interval' = '50ms') */ SELECT id FROM src.app.events";
    let mut live = project.start(&format!("{CATALOG} CREATE TABLE t (id INT); {insert}"));
    eventually(|| project.count("t") == 1);
    project.run("ALTER TABLE t RENAME COLUMN id TO n");
    project.append(EVENTS, numbered(1..2));
    assert_eq!(live.exit_code(), Some(1));
    assert_mentions(&live.log(), &["`id` that the INSERT fills was dropped or renamed"]);
    project.run(insert);
    assert_eq!(project.column("SELECT n FROM t ORDER BY n"), json!([0, 1]));
}
