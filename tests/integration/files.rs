//! Files as they are saved, written, rotated and moved.

use std::fs;

use serde_json::json;

use crate::support::*;

#[test]
fn json_reads_the_same_however_it_was_saved() {
    let lines = "{\"id\":1,\"name\":\"Łódź\"}\n{\"id\":2,\"name\":\"a]},\\\"\"}\n";
    let all = json!([{"id": 1, "name": "Łódź"}, {"id": 2, "name": "a]},\""}]);
    let savings: [(&str, Vec<u8>); 10] = [
        ("marked.json", format!("\u{feff}{lines}").into()),
        ("windows.json", lines.replace('\n', "\r\n\r\n").into()),
        ("mac.json", lines.replace('\n', "\r").into()),
        ("unended.json", lines.trim_end().into()),
        ("wide.json", utf16(lines)),
        ("unmarked.json", utf16(lines)[2..].to_vec()),
        ("packed.json.gz", [gzip(&lines.as_bytes()[..9]), gzip(&lines.as_bytes()[9..])].concat()),
        ("array.json", all.to_string().into()),
        ("indented.json", format!("{all:#}").into()),
        ("pretty.json", format!("{:#}\n{:#}", all[0], all[1]).into()),
    ];
    let project = Project::new();
    for (name, bytes) in savings {
        project.write(&format!("src/app/{name}"), bytes);
        let table = name.split('.').next().unwrap();
        let script = format!("{CATALOG} CREATE TABLE IF NOT EXISTS {table} AS TABLE src.app.{table};").repeat(2);
        assert!(!project.run(&script).contains("warning"), "{name}");
        assert_eq!(project.rows(&format!("SELECT * FROM {table}")), json!([[1, "Łódź"], [2, "a]},\""]]), "{name}");
    }
}

#[test]
fn a_bad_record_affects_itself_alone() {
    let project = Project::new();
    project.append(
        EVENTS,
        b"{\"id\": \n{\"id\":1}\n{\"id\":\"\xff\"}\n7\n{\"id\":9,\"ID\":9}\n{\"id\":2}\n{\"id\":9} x\n",
    );
    project.append("src/app/events/b.json", "[{\"id\":3}, {\"id\": NaN}, 5, {\"id\":4}]");
    project.append("src/app/events/c.json", "{\n  \"id\": ,\n  \"x\": 1\n}\n{\n  \"id\": 5\n}\n");
    project.append("src/app/events/d.json", "[\n{\"id\":9,\"a\":[1},\n{\"id\":6},\n{\"id\":7}\n]");
    assert_mentions(
        &project.run(&sync("").replace("50ms", "1h")),
        &["warning: t: rejected src/app/events/a.json, line 1", "9 bad records"],
    );
    project.run(&sync(""));
    assert_eq!(project.rows("SELECT * FROM t ORDER BY id"), json!([[1], [2], [3], [4], [5], [6], [7]]));
    assert_eq!(project.count("t__rejected"), 9);
    let rejected = project
        .rows("SELECT source, position, payload FROM t__rejected WHERE error LIKE '%UTF-8%' AND rejected_at <= now()");
    assert_eq!(rejected, json!([["src.app.events", "src/app/events/a.json, line 3", "{\"id\":\"\\xff\"}"]]));
}

#[test]
fn a_file_of_another_kind_is_named() {
    for (content, cause) in [
        (&b"PK\x03\x04rest"[..], "Excel"),
        (b"PAR1\x15rest", "'format' = 'parquet'"),
        (b"\x1f\x8b\x07damaged file", "gzip"),
    ] {
        let project = Project::new();
        project.append(EVENTS, content);
        assert_mentions(&project.fails(&sync("")), &["a.json", cause]);
    }
}

#[test]
fn a_half_written_line_waits_for_its_end() {
    let project = Project::new();
    project.append(EVENTS, "{\"id\":1}\n{\"id\":2");
    assert_mentions(&project.run(&sync("")), &["line 2 is not complete"]);
    project.append(EVENTS, "2}");
    project.append("src/app/events/b.json", numbered(3..4));
    let live = project.start(&sync(""));
    eventually(|| project.count("t") > 1);
    assert_eq!(project.ids(), json!([1, 3]));
    project.append(EVENTS, "\n{\"id\":4}");
    eventually(|| project.count("t") == 3);
    live.stop();
    project.run(&sync(""));
    project.append(EVENTS, "\n{\"id\":5}\n");
    project.run(&sync(""));
    assert_eq!((project.ids(), project.count("t__rejected")), (json!([1, 3, 4, 5, 22]), 0));
}

#[test]
fn rotation_neither_skips_nor_repeats() {
    let project = Project::new();
    let rotated = |suffix: &str| format!("{EVENTS}.{suffix}");
    project.append(EVENTS, numbered(0..2));
    project.run(&sync(""));

    project.append(EVENTS, numbered(2..3));
    project.rename(EVENTS, &rotated("1"));
    project.append(EVENTS, numbered(3..4));
    project.run(&sync(""));

    project.write(&rotated("2.gz"), gzip(&fs::read(project.path(&rotated("1"))).unwrap()));
    fs::remove_file(project.path(&rotated("1"))).unwrap();
    project.append(EVENTS, numbered(4..5));
    fs::copy(project.path(EVENTS), project.path(&rotated("1"))).unwrap();
    project.run(&sync(""));
    project.write(EVENTS, numbered(5..6));
    project.run(&sync(""));
    project.run(&sync(""));
    assert_eq!(project.ids(), json!([0, 1, 2, 3, 4, 5]));
}

#[test]
fn a_new_file_with_the_same_records_as_a_removed_one_is_read() {
    let project = Project::new();
    project.append("src/app/events/monday.json", numbered(0..1));
    project.run(&sync(""));
    project.append("src/app/events/tuesday.json", numbered(0..1));
    fs::remove_file(project.path("src/app/events/monday.json")).unwrap();
    assert_mentions(&project.run(&sync("")), &["tuesday.json` starts like `src/app/events/monday.json`"]);
    assert_eq!(project.ids(), json!([0, 0]));
}

#[test]
fn a_truncated_or_replaced_file_stops_the_pipeline_until_the_gap_is_accepted() {
    for replacement in [numbered(7..8), numbered(5..8)] {
        let project = Project::new();
        project.append(EVENTS, numbered(0..2));
        project.run(&sync(""));
        project.write(EVENTS, &replacement);
        assert_mentions(
            &project.fails(&sync("")),
            &["truncated or replaced", "byte 18", "'scan.on-data-loss' = 'continue'"],
        );
        assert_eq!(project.count("t"), 2);
        project.run(&sync("").replace("events;", "events /*+ OPTIONS('scan.on-data-loss' = 'continue') */"));
        project.run(&sync(""));
        assert_eq!(project.count("t") as usize, 2 + replacement.lines().count());
    }
}

#[test]
fn a_file_saved_anew_with_more_records_goes_on() {
    let project = Project::new();
    project.write(EVENTS, "[{\"id\":1}]");
    project.run(&sync(""));
    project.write("src/app/events/a.tmp", "[{\"id\":1},\n{\"id\":2}]");
    project.rename("src/app/events/a.tmp", EVENTS);
    project.run(&sync(""));
    assert_eq!(project.ids(), json!([1, 2]));
}

#[test]
fn a_copied_project_and_one_without_its_catalog_resume() {
    let (project, copy) = (Project::new(), Project::new());
    project.append(EVENTS, numbered(0..2));
    project.run(&sync(""));
    assert!(
        std::process::Command::new("cp")
            .arg("-R")
            .args([project.path("."), copy.path(".")])
            .status()
            .unwrap()
            .success()
    );
    fs::remove_dir_all(project.path("warehouse/_freshet")).unwrap();
    for (place, id) in [(project, 2), (copy, 3)] {
        place.append(EVENTS, numbered(id..id + 1));
        place.run(&sync(""));
        assert_eq!(place.ids(), json!([0, 1, id]));
    }
}

#[test]
fn new_files_and_matching_tables_are_picked_up_while_running() {
    let project = Project::new();
    project.append("src/db1/t_1/a.json", numbered(0..1));
    let live = project
        .start(&format!("{CATALOG} CREATE TABLE t WITH ('checkpoint.interval' = '50ms') AS TABLE `src.db*.t_*`"));
    eventually(|| project.count("t") == 1);
    project.append("src/db2/t_2/day=2025-03-09/a.json", numbered(1..2));
    project.append("src/db2/other/a.json", numbered(8..9));
    project.append("src/db2/t_2/_SUCCESS", "done");
    eventually(|| project.count("t") == 2);
    live.stop();
    assert_eq!(
        project.rows("SELECT * FROM t ORDER BY id"),
        json!([["db1", "t_1", 0, null], ["db2", "t_2", 1, "2025-03-09"]])
    );
}

#[test]
fn raw_lines_are_text_or_bytes() {
    let project = Project::new();
    project.append("logs/a.log", b"first \"line\"\r\n\nbad \xff\n");
    let source = |name, columns| {
        format!(
            "CREATE TABLE {name} {columns} WITH (connector = filesystem, path = logs, format = raw); CREATE TABLE {name}_copy AS TABLE {name};"
        )
    };
    project.run(&(source("texts", "") + &source("blobs", "(line BYTES)")));
    assert_eq!(project.column("SELECT value FROM texts_copy"), json!(["first \"line\""]));
    assert_eq!(project.count("texts_copy__rejected"), 1);
    assert_eq!(project.column("SELECT encode(line, 'hex') FROM blobs_copy")[1], "62616420ff");
}

#[test]
fn no_row_of_a_gzip_file_with_a_wrong_checksum_is_stored() {
    let (project, mut packed) = (Project::new(), gzip(numbered(1..120_000).as_bytes()));
    let checksum = packed.len() - 8;
    packed[checksum] ^= 1;
    project.append(EVENTS, numbered(0..1));
    project.append("src/app/events/b.json.gz", packed);
    assert_mentions(&project.fails(&sync("")), &["b.json.gz", "damaged"]);
    assert_eq!(project.count("t"), 1);
}

#[test]
fn a_folder_whose_value_does_not_fit_makes_its_records_bad() {
    let project = Project::new();
    project.append("src/app/events/d=1/a.json", numbered(0..1));
    project.append("src/app/events/d=x/a.json", numbered(1..3));
    project.run(&format!("{CATALOG} CREATE TABLE t (d INT) AS TABLE src.app.events"));
    assert_eq!((project.rows("SELECT * FROM t"), project.count("t__rejected")), (json!([[1, 0]]), 2));
}
