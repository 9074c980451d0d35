//! The files in `pipelines/` are true.

use std::fs;

use crate::support::*;

pub fn example(name: &str) -> String {
    repository().join("pipelines").join(name).to_str().unwrap().to_owned()
}

#[test]
fn the_quickstart_prints_what_the_readme_shows_each_time() {
    let (project, readme) = (Project::new(), fs::read_to_string(repository().join("README.md")).unwrap());
    for _ in 0..2 {
        let outcome = project.call(&["run", "--once", &example("quickstart.sql")]);
        assert!(outcome.code == Some(0) && !outcome.err.contains("warning"), "{}", outcome.err);
        assert!(
            outcome.out.contains("paid") && !outcome.out.contains("BR") && readme.contains(&outcome.out),
            "{}",
            outcome.out
        );
    }
}

#[test]
fn init_writes_every_example_and_overwrites_nothing() {
    let project = Project::new();
    for _ in 0..2 {
        assert_eq!(project.call(&["init", "new/demo"]).code, Some(0));
    }
    let mut compare = std::process::Command::new("diff");
    let difference = Project::finish(compare.arg("-r").arg(example("")).arg(project.path("new/demo")));
    assert_eq!((difference.code, difference.out.as_str()), (Some(0), ""));
    assert!(!project.path("warehouse").exists());
    assert_mentions(&project.call(&["run", "--once", "new/demo/quickstart.sql"]).out, &["WELCOME"]);

    project.write("own/windows.sql", "-- mine");
    for (folder, words) in [("own", "nothing was written"), ("own/windows.sql", "cannot write")] {
        let outcome = project.call(&["init", folder]);
        assert_eq!(outcome.code, Some(1));
        assert_mentions(&outcome.err, &["own/windows.sql", words]);
    }
    assert_eq!(fs::read_dir(project.path("own")).unwrap().count(), 1);
    assert_eq!(fs::read_to_string(project.path("own/windows.sql")).unwrap(), "-- mine");
}

#[test]
fn the_clicks_example_flattens_its_events_and_rejects_one() {
    let outcome = Project::new().call(&["run", "--once", "--format", "csv", &example("clicks.sql")]);
    let tables =
        ["day,clicks\n2026-01-01,2\n2026-01-02,1\n", "user_id,os,tag\n1,linux,lamp\n1,linux,sale\n2,ios,desk\n"];
    assert_mentions(&outcome.out, &[tables[0], tables[1], "`yesterday` does not fit TIMESTAMP"]);
}

#[test]
fn the_windows_example_counts_clicks_by_hour_and_plan() {
    let outcome = Project::new().call(&["run", "--once", "--format", "csv", &example("windows.sql")]);
    assert_mentions(
        &outcome.out,
        &["window_start,plan,clicks,purchases\n2026-01-01T09:00:00,pro,2,1\n", ",free,1,1\n"],
    );
}

#[test]
fn the_daily_job_backfills_and_is_incremental_when_run_again() {
    let project = Project::new();
    for mode in ["full", "incremental"] {
        let outcome = project.call(&["run", "--once", "--format", "csv", &example("daily.sql")]);
        assert_mentions(
            &outcome.out,
            &[&format!("day = '2026-01-02',{mode},"), "month,visits\n2025-12,40\n2026-01,3\n"],
        );
    }
}

#[test]
fn the_hudi_example_writes_a_partitioned_table() {
    let project = Project::new();
    let mut command = project.command(&["run", "--once", "--format", "csv", &example("hudi.sql")]);
    let outcome = Project::finish(command.env("LAKE", project.path("lake")));
    assert_eq!(outcome.out, "country,id,state\nDE,1,paid\nJP,1,new\nSE,2,new\n", "{}", outcome.err);
    assert!(project.path("lake/default/orders/country=DE/.hoodie_partition_metadata").is_file());
}

#[test]
fn every_example_is_run_by_a_test() {
    let files = fs::read_dir(example("")).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let mut examples: Vec<_> = files.filter(|name| name.ends_with(".sql")).collect();
    examples.sort();
    assert_eq!(
        examples,
        [
            "clicks.sql",
            "daily.sql",
            "hudi.sql",
            "kafka.sql",
            "mysql.sql",
            "postgres.sql",
            "quickstart.sql",
            "windows.sql"
        ]
    );
}
