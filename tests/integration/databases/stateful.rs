//! Joins and lookups over a database.

use serde_json::json;

use super::server::*;
use crate::support::*;

on!([mysql, postgres] [a_join_waits_for_its_snapshots_and_follows_both_tables, a_lookup_waits_for_a_copy_that_was_cut_short]);

const SMALL_RANGES: &str = "'scan.incremental.snapshot.chunk.size' = 100";
const TINY_RANGES: &str = "'scan.incremental.snapshot.chunk.size' = 5";
const USERS: u64 = 20_000;

fn fill(server: &Server) {
    server.run(&format!(
        "CREATE TABLE users (id INT PRIMARY KEY, team INT); INSERT INTO users SELECT n, n % 3 FROM {};
         CREATE TABLE orders (id INT PRIMARY KEY, buyer INT, cents INT); INSERT INTO orders VALUES (1, 3, 5), (2, {USERS}, 7)",
        server.numbers(USERS as u32)
    ));
}

fn a_join_waits_for_its_snapshots_and_follows_both_tables(server: Server) {
    fill(&server);
    let query = "SELECT team, sum(cents) AS cents FROM src.default.orders o LEFT JOIN src.default.users u ON buyer = u.id GROUP BY team";
    let project = Project::new();
    let script = format!(
        "{} CREATE TABLE IF NOT EXISTS t WITH ('checkpoint.interval' = '20ms') AS {query}",
        server.catalog(SMALL_RANGES)
    );
    for pause in pauses(2500).take(6) {
        let _killed = project.start(&script);
        std::thread::sleep(pause);
        assert_eq!(project.count("t WHERE team IS NULL"), 0);
    }
    let live = project.start(&script);
    // The killed runs may have done it all, so the rows do not show that this one has begun.
    live.says("t: running");
    eventually(|| project.count("t") == 2);
    server.run("UPDATE users SET team = 9 WHERE id = 3; ALTER TABLE orders ADD COLUMN note INT DEFAULT 1; INSERT INTO orders VALUES (3, 0, 1, 1)");
    server.run(&format!("DELETE FROM users WHERE id = {USERS}; UPDATE orders SET cents = 6 WHERE id = 1"));
    assert_eq!(
        project.rows("WAIT FOR PIPELINE t; SELECT * FROM t ORDER BY team"),
        json!([[9, 6], [null, 8]]),
        "{}",
        live.log()
    );
    live.stop();
    if server.is_postgres() {
        assert_eq!(server.slots().len(), 1);
        project.run("DROP TABLE t");
        assert_eq!(server.slots(), Vec::<String>::new());
    }
}

fn a_lookup_waits_for_a_copy_that_was_cut_short(server: Server) {
    fill(&server);
    let (project, mirror) = (Project::new(), server.mirror("default.users", TINY_RANGES));
    let live = project.start(&mirror);
    eventually(|| project.count("t") > 0);
    drop(live);
    assert!(project.count("t") < USERS);
    let lookup = "CREATE TABLE teams AS SELECT o.id, team FROM src.default.orders o LEFT JOIN t FOR SYSTEM_TIME AS OF PROCTIME() ON buyer = t.id;";
    assert_mentions(&project.fails(lookup), &["`t` is not complete yet", "snapshot"]);
    let script = format!("{} {lookup} SELECT * FROM teams ORDER BY id", server.mirror("default.users", ""));
    assert_eq!(project.rows(&script), json!([[1, 0], [2, 2]]));

    // One that is running keeps the rows that it has.
    let _looking = project.start(&lookup.replace("TABLE teams", "TABLE IF NOT EXISTS teams"));
    server.run("INSERT INTO orders VALUES (3, 1, 1)");
    eventually(|| project.count("teams") == 3);
    server.run("CREATE TABLE moved (id INT PRIMARY KEY, team INT); INSERT INTO moved SELECT id, 7 FROM users");
    let copying = project.start(&server.mirror("default.moved", TINY_RANGES));
    eventually(|| project.count("t WHERE id = 1 AND team = 7") == 1);
    drop(copying);
    let team_of_order = |id: u32| {
        server.run(&format!("INSERT INTO orders VALUES ({id}, 1, 1)"));
        project.column(&format!("WAIT FOR PIPELINE teams; SELECT team FROM teams WHERE id = {id}"))
    };
    assert_eq!(team_of_order(4), json!([1]));
    project.run(&server.mirror("default.moved", ""));
    assert_eq!(team_of_order(5), json!([7]));
}
