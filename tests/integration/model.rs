//! Random changes, schema changes, upkeep, crashes and other writers' commits, against a map.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::{
    faults::{Failure, Plan, execute},
    support::*,
};

const IDS: u64 = 60;
const TURNS: u64 = 30;

#[derive(Clone)]
struct Row {
    p: u64,
    v: f64,
    late: Option<u64>,
}

struct Model {
    project: Project,
    dice: Dice,
    is_keyed: bool,
    /// What the source database holds, and what the table should. Statements on the table make them differ.
    source: BTreeMap<u64, Row>,
    table: BTreeMap<u64, Row>,
}

impl Model {
    /// Without a key, the table does not get the id, so it has equal rows.
    fn image(&self, id: u64, row: Option<&Row>) -> Value {
        let Some(Row { p, v, late }) = row else { return Value::Null };
        let v = if v.fract() == 0.0 { json!(*v as u64) } else { json!(v) };
        json!({"id": if self.is_keyed { id } else { id % 2 }, "p": format!("p{p}"), "v": v, "late": late})
    }

    fn change_source(&mut self, turn: u64) {
        let id = self.dice.below(IDS);
        let fraction = if turn > TURNS / 2 { self.dice.below(2) as f64 / 2.0 } else { 0.0 };
        let late = Some(self.dice.below(2)).filter(|_| turn > TURNS / 3);
        let new = Row { p: self.dice.below(3), v: self.dice.below(4) as f64 + fraction, late };
        let old = self.source.remove(&id);
        let free = Some(self.dice.below(IDS)).filter(|other| !self.source.contains_key(other));
        let (new_id, new) = match (self.dice.below(5), &old) {
            (0, Some(_)) => (id, None),
            (1, Some(_)) => (free.unwrap_or(id), Some(new)),
            _ => (id, Some(new)),
        };
        self.project.append(EVENTS, change(self.image(id, old.as_ref()), self.image(new_id, new.as_ref())));
        self.table.remove(&id);
        self.table.extend(new.clone().map(|row| (new_id, row)));
        self.source.extend(new.map(|row| (new_id, row)));
    }

    fn other_writers_statement(&mut self) -> String {
        let id = self.dice.below(IDS);
        match self.dice.below(if self.is_keyed { 6 } else { 3 }) {
            0 => "OPTIMIZE t".into(),
            1 => "VACUUM t".into(),
            2 => "OPTIMIZE t; VACUUM t; OPTIMIZE copy; VACUUM copy".into(),
            3 => {
                self.table.retain(|other, _| other % 7 != id % 7);
                format!("DELETE FROM t WHERE id % 7 = {}", id % 7)
            }
            4 => {
                self.table.range_mut(..id).for_each(|(_, row)| row.p = 1);
                format!("UPDATE t SET p = 'p1' WHERE id < {id}")
            }
            _ => {
                self.table.insert(id, Row { p: 2, v: 9.0, late: None });
                format!("INSERT INTO t (id, p, v) VALUES ({id}, 'p0', 8), ({id}, 'p2', 9)")
            }
        }
    }

    async fn check(&self, turn: u64) {
        let has_late = execute(&self.project, None, "SELECT late FROM t").await.is_ok();
        let text = |(id, row): (&u64, &Row)| {
            let late = row.late.map(|late| late.to_string()).unwrap_or_default();
            format!("{}|p{}|{:?}|{late}", if self.is_keyed { *id } else { id % 2 }, row.p, row.v)
        };
        let mut expected: Vec<_> = self.table.iter().map(text).collect();
        expected.sort();
        let mut chosen: Vec<_> = expected
            .iter()
            .filter(|row| row.contains("p1"))
            .map(|row| row.split('|').next().unwrap().to_owned())
            .collect();
        chosen.sort();
        let all = |table| {
            format!(
                "SELECT id, p, CAST(v AS DOUBLE) AS v, {} AS late FROM {table}",
                if has_late { "late" } else { "NULL" }
            )
        };
        for (query, expected) in
            [(all("t"), &expected), (all("copy"), &expected), ("SELECT id FROM chosen".into(), &chosen)]
        {
            let mut found = execute(&self.project, None, &query).await.unwrap();
            found.sort();
            assert_eq!(found, *expected, "turn {turn}: {query}");
        }
    }
}

async fn follows_the_model(seed: u64, clauses: &str, options: &str) {
    let (source, table) = Default::default();
    let mut model =
        Model { project: Project::new(), dice: Dice(seed), is_keyed: clauses.contains("KEY"), source, table };
    let script = mirror(clauses, options).replace("50ms", "1 hour")
        + "CREATE TABLE IF NOT EXISTS copy AS TABLE t; CREATE TABLE IF NOT EXISTS chosen AS SELECT id FROM t WHERE p = 'p1';";
    for turn in 0..TURNS {
        for _ in 0..=model.dice.below(40) {
            model.change_source(turn);
        }
        if model.dice.below(3) == 0 {
            let crash = Plan::new(Failure::ForGood, 1 + model.dice.below(60) as usize);
            let _ = execute(&model.project, Some(&crash), &script).await;
        }
        execute(&model.project, None, &script).await.unwrap();
        model.check(turn).await;
        if model.dice.below(2) == 0 {
            let statement = model.other_writers_statement();
            execute(&model.project, None, &statement).await.unwrap();
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_keyed_table() {
    follows_the_model(1, KEY, "history.grace = 0s").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_partitioned_table_that_copies_on_write() {
    follows_the_model(2, &format!("{KEY} PARTITIONED BY (p)"), "write.mode = copy-on-write").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_table_without_a_key() {
    follows_the_model(3, "PARTITIONED BY (p)", "").await;
}

#[test]
fn rival_mirrors_under_kills_and_upkeep_agree_with_the_source() {
    let (source, table) = Default::default();
    let mut model = Model { project: Project::new(), dice: Dice(4), is_keyed: true, source, table };
    let script = mirror(KEY, "")
        .replace("50ms", "5ms")
        .replace("'debezium-json'", "'debezium-json', source.monitor-interval = 5ms");
    model.change_source(0);
    model.project.run(&script);
    for (turn, pause) in (0..TURNS).step_by(3).zip(pauses(40)) {
        let _rivals = [model.project.start(&script), model.project.start(&script)];
        for _ in 0..20 {
            (0..10).for_each(|_| model.change_source(turn));
            std::thread::sleep(pause);
        }
        model.project.run("OPTIMIZE t; VACUUM t");
    }
    model.project.run(&script);
    let expected: Value =
        model.table.iter().map(|(id, row)| json!([id, format!("p{}", row.p), row.v, row.late])).collect();
    assert_eq!(model.project.rows("SELECT id, p, v, late FROM t ORDER BY id"), expected);
}
