//! A refresh of one partition changes no other, and a wrong parameter changes nothing.

use serde_json::json;

use crate::support::*;

const SOURCE: &str = "CREATE TABLE s (day DATE, h INT, v INT);
    INSERT INTO s VALUES ('2025-03-09', 7, 10), ('2025-03-09', 8, 20), ('2025-03-10', 7, 30);";

fn refresh(partition: &str) -> String {
    format!("REFRESH DYNAMIC TABLE t PARTITION ({partition});")
}

#[test]
fn a_parameter_of_another_partition_is_refused_however_it_is_equated() {
    let project = Project::new();
    project.run(SOURCE);
    let day = refresh("day = '2025-03-09'");
    for query in [
        "SELECT * FROM s WHERE day = TO_DATE(@)",
        "SELECT * FROM s WHERE CAST(day AS STRING) = @",
        "SELECT CAST(day AS STRING) AS day, v FROM s WHERE day = CAST(@ AS DATE)",
        "SELECT * FROM s WHERE day IN (@)",
        "SELECT * FROM s WHERE day BETWEEN @ AND @",
        "SELECT * FROM s WHERE day IS NOT DISTINCT FROM CAST(@ AS DATE)",
        "SELECT day, unnest(ARRAY[v]) AS v FROM s WHERE day = @",
        "SELECT s.day, s.v FROM s JOIN s other USING (day, h) WHERE other.day = @",
        "SELECT * FROM s WHERE day = @ AND h = 7 UNION ALL SELECT * FROM s WHERE day = @ AND h = 8",
    ] {
        let query = query.replace('@', "SESSION_CONFIGS()['dt.args.d']");
        let error = project.fails(&format!(
            "DROP DYNAMIC TABLE IF EXISTS t; CREATE DYNAMIC TABLE t PARTITIONED BY (day) AS {query};
             SET dt.args.d = 2025-03-09; {day} SET dt.args.d = 2025-03-01; {day}"
        ));
        assert!(
            error.contains("equates `day` with the parameter 'dt.args.d', which is '2025-03-01'"),
            "{query}: {error}"
        );
        assert_eq!(project.count("t"), 2, "{query}");
    }
}

#[test]
fn a_parameter_that_can_give_the_partition_rows_is_not_refused() {
    let project = Project::new();
    project.run(SOURCE);
    for (query, parameter, partition, rows) in [
        ("SELECT v, CAST(CAST(@ AS INT) AS STRING) AS p FROM s", "07", "'7'", 3),
        ("SELECT v, at AS p FROM timed WHERE CAST(at AS DATE) = @", "2025-03-09", "'2025-03-09 00:00:00'", 2),
        (
            "SELECT v, day AS p FROM timed WHERE day = ts AND CAST(ts AS STRING) = @",
            "2025-03-09T00:00:00",
            "'2025-03-09'",
            2,
        ),
        ("SELECT a.v, a.h AS p FROM s a LEFT ANTI JOIN s b ON a.h = b.h AND b.h = @", "7", "8", 1),
        ("SELECT a.v, b.h AS p FROM s a LEFT JOIN (SELECT h FROM s WHERE h = @) b ON a.h = b.h", "9", "NULL", 3),
    ] {
        let query = query.replace('@', "SESSION_CONFIGS()['dt.args.p']");
        project.run(&format!(
            "SET table.local-time-zone = Asia/Shanghai; SET dt.args.p = {parameter};
             CREATE TABLE IF NOT EXISTS timed AS SELECT *, CAST(day AS TIMESTAMP) AS ts, CAST(day AS TIMESTAMP_LTZ) AS at FROM s;
             DROP DYNAMIC TABLE IF EXISTS t; CREATE DYNAMIC TABLE t PARTITIONED BY (p) AS {query}; {}",
            refresh(&format!("p = {partition}"))
        ));
        assert_eq!(project.count("t"), rows, "{query}");
    }
}

#[test]
fn other_partitions_lose_a_column_only_when_a_statement_says_so() {
    let (project, later) = (Project::new(), refresh("day = '2025-03-10'"));
    let error = project.fails(&format!(
        "{SOURCE} CREATE DYNAMIC TABLE t PARTITIONED BY (day) AS SELECT * FROM s;
         INSERT INTO t VALUES ('2020-01-01', 1, 77); ALTER TABLE s RENAME COLUMN v TO amount; {later}"
    ));
    assert_mentions(&error, &["no longer gives the column `v`", "ALTER DYNAMIC TABLE"]);
    assert_eq!(project.column("SELECT v FROM t"), json!([77]));
    assert_mentions(&project.run(&format!("ALTER DYNAMIC TABLE t AS SELECT * FROM s; {later}")), &["removes `v`"]);
    assert_eq!(project.column("SELECT amount FROM t ORDER BY day"), json!([null, 30]));
}

#[test]
fn a_day_is_held_until_its_touched_hours_are_refreshed() {
    let project = Project::new();
    project.run(&format!(
        "{SOURCE} CREATE DYNAMIC TABLE t PARTITIONED BY (day, h) AS SELECT * FROM s; {}
         INSERT INTO t VALUES ('2025-03-09', 7, 1), ('2025-03-09', 8, 1)",
        refresh("day = '2025-03-09'")
    ));
    for (hour, held) in [(7, 1), (8, 0)] {
        project.run(&refresh(&format!("day = '2025-03-09', h = {hour}")));
        assert_eq!(project.count("system.dynamic_partitions WHERE status = 'held'"), held);
    }
}

#[test]
fn an_instant_names_its_partition_in_the_zone_of_the_table() {
    let project = Project::new();
    project.run(
        "SET table.local-time-zone = Asia/Shanghai; CREATE TABLE s (at TIMESTAMP_LTZ, v INT);
         INSERT INTO s VALUES ('2025-03-09 08:00:00', 1); CREATE DYNAMIC TABLE t PARTITIONED BY (at) AS SELECT * FROM s",
    );
    project.run(&refresh("at = '2025-03-09 08:00:00'"));
    assert_eq!(project.count("t"), 1);
}
