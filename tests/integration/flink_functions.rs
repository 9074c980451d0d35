//! Compares expressions with Flink's answers, which `scripts/flink-answers` records in `tests/flink/*.cases`:
//!
//! ```text
//! zone Europe/Berlin                        for all that follows
//! LEFT(?1, ?2) | STRING | INT               an expression, and the types of its arguments
//!   'abc' | 2 => "ab"                       arguments, and Flink's answer as JSON or ERROR
//!   'abc' | -1 => "" ~~ "ab" (reason)       our answer where it differs, for a reason in docs/functions.md
//! JSON_ARRAY() => "[]"                      an expression without arguments, or a whole query
//! ```

use std::fs;

use freshet::{Config, Engine, Error, Script, Session};
use serde_json::Value;

use crate::{
    cluster::Cluster,
    support::{Project, repository},
};

const ERROR: &str = "ERROR";

struct Case<'a> {
    line: usize,
    /// Each with its cast.
    arguments: Vec<String>,
    answer: &'a str,
}

struct Group<'a> {
    zone: &'a str,
    expression: &'a str,
    cases: Vec<Case<'a>>,
}

fn our_answer<'a>(answers: &'a str, documentation: &str) -> &'a str {
    let Some((flink, difference)) = answers.split_once(" ~~ ") else { return answers };
    let (ours, reason) = difference.strip_suffix(')').and_then(|text| text.rsplit_once(" (")).unwrap();
    assert_ne!(ours, flink, "this is no difference");
    assert!(documentation.contains(&format!("\n### {reason}\n")), "docs/functions.md does not explain `{reason}`");
    ours
}

fn groups(text: &str) -> Vec<Group<'_>> {
    let documentation = fs::read_to_string(repository().join("docs/functions.md")).unwrap();
    let (mut groups, mut zone, mut types) = (Vec::new(), "UTC", Vec::new());
    for (line, text) in (1..).zip(text.lines()).filter(|(_, text)| !text.is_empty() && !text.starts_with('#')) {
        if let Some(name) = text.strip_prefix("zone ") {
            zone = name;
            continue;
        }
        let (question, answers) = text.split_once(" => ").unzip();
        let mut cells = question.unwrap_or(text).trim_start().split(" | ");
        if !text.starts_with(' ') {
            groups.push(Group { zone, expression: cells.next().unwrap(), cases: Vec::new() });
            types = cells.by_ref().collect();
        }
        if let Some(answers) = answers {
            let arguments = cells.zip(&types).map(|(value, data_type)| format!("CAST({value} AS {data_type})"));
            let case = Case { line, arguments: arguments.collect(), answer: our_answer(answers, &documentation) };
            groups.last_mut().unwrap().cases.push(case);
        }
    }
    groups
}

/// A query with a row for each case, whose first `columns` arguments are columns. The others are the first case's.
fn query(expression: &str, cases: &[&Case], columns: usize) -> String {
    let mut expression = expression.to_owned();
    for (index, literal) in cases[0].arguments.iter().enumerate() {
        let argument = if index < columns { &format!("c{index}") } else { literal };
        expression = expression.replace(&format!("?{}", index + 1), argument);
    }
    if columns == 0 {
        return if expression.starts_with("SELECT ") { expression } else { format!("SELECT {expression}") };
    }
    let rows: Vec<_> = cases.iter().map(|case| format!("({})", case.arguments[..columns].join(", "))).collect();
    let names: Vec<_> = (0..columns).map(|index| format!("c{index}")).collect();
    format!("SELECT {expression} FROM (VALUES {}) AS t ({})", rows.join(", "), names.join(", "))
}

async fn run(session: &mut Session, project: &Project, sql: &str) -> Result<Vec<Option<String>>, Error> {
    project.write("case.sql", sql);
    let script = Script::from_file(project.path("case.sql"))?;
    let (mut execution, mut cells) = (session.execute(&script), Vec::new());
    while let Some(mut result) = execution.next().await? {
        while let Some(rows) = result.next().await? {
            cells.extend(rows.into_iter().flatten());
        }
    }
    Ok(cells)
}

fn agrees(answer: &str, cell: Option<&str>) -> bool {
    match (serde_json::from_str(answer), cell) {
        (Ok(Value::Null), cell) => cell.is_none(),
        (Ok(Value::String(text)), cell) => cell == Some(&text),
        // A map's entries have no order.
        (Ok(map @ Value::Object(_)), Some(cell)) => serde_json::from_str::<Value>(cell).is_ok_and(|cell| cell == map),
        (Ok(_), cell) => cell == Some(answer),
        (Err(_), _) => false,
    }
}

/// Each case with constants, which are folded, and with one column; then all together, with nothing but columns.
fn trials<'a>(group: &'a Group) -> Vec<(Vec<&'a Case<'a>>, usize)> {
    let arity = group.cases[0].arguments.len();
    let alone = group.cases.iter().flat_map(|case| (0..=arity.min(1)).map(move |columns| (vec![case], columns)));
    let together: Vec<_> = group.cases.iter().filter(|case| case.answer != ERROR).collect();
    alone.chain((arity > 0 && !together.is_empty()).then_some((together, arity))).collect()
}

async fn compare(name: &str) {
    let text = fs::read_to_string(repository().join(format!("tests/flink/{name}.cases"))).unwrap();
    let (project, mut failures) = (Project::new(), Vec::new());
    let mut session = Engine::open(Config::new(project.path("warehouse"))).unwrap().session();
    for group in groups(&text) {
        run(&mut session, &project, &format!("SET table.local-time-zone = {}", group.zone)).await.unwrap();
        for (cases, columns) in trials(&group) {
            let sql = query(group.expression, &cases, columns);
            let outcome = run(&mut session, &project, &sql).await.map_err(|error| error.to_string());
            for (row, case) in cases.iter().enumerate() {
                let found = outcome.as_ref().map(|cells| cells[row].as_deref());
                let is_right = match found {
                    Ok(cell) => agrees(case.answer, cell),
                    Err(why) => {
                        case.answer == ERROR && !["nternal", "unknown function"].iter().any(|bad| why.contains(bad))
                    }
                };
                if !is_right {
                    failures.push(format!("{name}.cases:{}: {found:?}, not {}, from {sql}", case.line, case.answer));
                }
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

/// Stores the answers to all cases of each expression, once from here and once from an executor.
async fn compare_on_a_cluster(names: &[&str]) {
    let (project, cluster, mut compared) = (Project::new(), Cluster::start(1), 0);
    let mut session = Engine::open(Config::new(project.path("warehouse"))).unwrap().session();
    run(&mut session, &project, &cluster.use_it(1)).await.unwrap();
    for name in names {
        let text = fs::read_to_string(repository().join(format!("tests/flink/{name}.cases"))).unwrap();
        for group in groups(&text) {
            let Some((cases, columns @ 1..)) = trials(&group).pop() else { continue };
            let (query, mut answers) = (query(group.expression, &cases, columns), Vec::new());
            let create = format!(
                "SET table.local-time-zone = {}; DROP DYNAMIC TABLE IF EXISTS t;
                 CREATE DYNAMIC TABLE t (answer) WITH (auto_refresh_mode = full) AS {query}",
                group.zone
            );
            for place in ["local", "far"] {
                let refresh = format!("{create}; REFRESH DYNAMIC TABLE t WITH (computing_resource = {place})");
                answers.push(match run(&mut session, &project, &refresh).await {
                    Ok(_) => Ok(run(&mut session, &project, "SELECT * FROM t").await.unwrap()),
                    Err(error) => Err(error.to_string()),
                });
            }
            assert_eq!(answers[0], answers[1], "{query}");
            compared += usize::from(answers[0].is_ok());
        }
    }
    assert!(compared > 100, "{compared}");
}

macro_rules! files {
    ($($name:ident),*) => {
        #[tokio::test(flavor = "multi_thread")]
        async fn executors_give_the_same_answers() {
            compare_on_a_cluster(&[$(stringify!($name)),*]).await;
        }

        $(
            #[tokio::test(flavor = "multi_thread")]
            async fn $name() {
                compare(stringify!($name)).await;
            }
        )*

        #[test]
        fn no_file_is_left_out() {
            let files = fs::read_dir(repository().join("tests/flink")).unwrap().flatten();
            let cases = files.filter(|file| file.path().extension().is_some_and(|ending| ending == "cases"));
            assert_eq!(cases.count(), [$(stringify!($name)),*].len());
        }
    };
}

files!(json, regex, text, time, values, zones);
