//! What a release hands to users, and what users have stored with one.

use std::{fs, path::Path, process::Command};

use crate::support::*;

#[track_caller]
fn succeed(command: &mut Command) -> Outcome {
    let outcome = Project::finish(command);
    assert_eq!(outcome.code, Some(0), "{}", outcome.err);
    outcome
}

fn unpacked(archive: &Path) -> Project {
    let project = Project::new();
    succeed(Command::new("tar").arg("-xzf").arg(archive).current_dir(project.path(".")));
    project
}

#[test]
fn the_warehouse_of_each_release_opens_whole_and_resumes() {
    let entries = fs::read_dir(repository().join("tests/releases")).unwrap().map(|entry| entry.unwrap().path());
    let archives: Vec<_> = entries.filter(|path| path.is_file()).collect();
    assert!(!archives.is_empty());
    for archive in archives {
        let project = unpacked(&archive);
        let comes_to = |contents: &str| {
            let run = succeed(&mut project.command(&["run", "--once", "--format", "json", "pipelines.sql"]));
            // Starting again would give the same rows, and hide that the state was not understood.
            assert_eq!(run.out.matches(r#""mode":"incremental""#).count(), 2, "{}", run.out);
            assert!(!run.err.contains("recomputed"), "{}", run.err);
            let found = succeed(&mut project.command(&["sql", "--format", "json", "-f", "contents.sql"])).out;
            assert_eq!(found, fs::read_to_string(project.path(contents)).unwrap(), "{}", archive.display());
        };
        comes_to("stored.json");
        for file in fs::read_dir(project.path("batches/3")).unwrap().map(Result::unwrap) {
            project.append(&format!("data/shop/{}", file.file_name().display()), fs::read(file.path()).unwrap());
        }
        comes_to("resumed.json");
    }
}

#[test]
#[ignore = "packs the whole program; run scripts/test"]
fn the_archive_runs_the_quickstart_outside_the_checkout() {
    let (folder, mut pack) = (tempfile::tempdir().unwrap(), Command::new(repository().join("scripts/package")));
    let archive = succeed(pack.arg(folder.path()).arg(env!("CARGO_BIN_EXE_freshet"))).out;
    let project = unpacked(Path::new(archive.trim()));
    let root = fs::read_dir(project.path(".")).unwrap().next().unwrap().unwrap().path();
    let mut run = Command::new(root.join("freshet"));
    let printed = succeed(run.args(["run", "--once", "pipelines/quickstart.sql"]).current_dir(&root).env_clear()).out;
    assert!(printed.contains("WELCOME") && fs::read_to_string(root.join("README.md")).unwrap().contains(&printed));
    assert!(root.join("LICENSE").is_file() && root.join("docs/tutorial.md").is_file());
    assert_mentions(&fs::read_to_string(root.join("THIRD-PARTY-NOTICES")).unwrap(), &["datafusion v", "librdkafka"]);
}
