use serde_json::{Value, json};

use crate::support::*;

fn load(content: impl AsRef<[u8]>, hint: &str) -> (Project, Outcome) {
    let project = Project::new();
    project.write("src/app/events.csv", content);
    let outcome = project.call(&["sql", "-e", &sync("").replace("events;", &format!("events /*+ OPTIONS({hint}) */"))]);
    (project, outcome)
}

fn rows(content: impl AsRef<[u8]>, hint: &str) -> Value {
    let (project, outcome) = load(content, hint);
    assert_eq!(outcome.code, Some(0), "{}", outcome.err);
    project.rows("SELECT * FROM t")
}

#[test]
fn it_reads_the_same_however_it_was_saved() {
    let clean = "id,city,price\n1,Łódź,1.5\n2,\"a \"\"b\"\"\nc\",2\n";
    let expected = json!([[1, "Łódź", 1.5], [2, "a \"b\"\nc", 2.0]]);
    let savings: [Vec<u8>; 14] = [
        format!("Sales\n{clean}").into(),
        format!("Sales, March\n{clean}").into(),
        format!("Sales,March,2025\n\n{clean}").into(),
        clean.into(),
        format!("\u{feff}{}", clean.replace("price\n", "price\r\n").replace("5\n", "5\r\n")).into(),
        utf16(&clean.replace(',', "\t")),
        clean.replace(',', ";").into(),
        format!("sep=|\n{}", clean.replace(',', "|")).into(),
        format!("Sales report\n\n{clean}").into(),
        format!("Sales report,,\nMarch,,\n,,\n{clean},,\n,,\n").into(),
        clean.replace("5\n", "5\n\n \n").into(),
        clean.replace("id,city", "\"id\", city ").into(),
        clean.trim_end().into(),
        gzip(clean.as_bytes()),
    ];
    for (number, saving) in savings.into_iter().enumerate() {
        assert_eq!(rows(saving, ""), expected, "saving {number}");
    }
}

#[test]
fn a_column_gets_a_type_only_if_no_text_changes() {
    let content = "zip,version,sign,big,flag,maybe,n\n007,1.10,+1,9007199254740993,true,,1.0\n12,1.2,2,0.5,false,\"\",x\n8,3,3,1,true,3,2\n";
    let expected = json!([
        ["007", "1.10", "+1", "9007199254740993", true, null, "1.0"],
        ["12", "1.2", "2", "0.5", false, null, "x"],
        ["8", "3", "3", "1", true, 3, "2"],
    ]);
    assert_eq!(rows(content, ""), expected);
    assert_eq!(
        rows("a,b\nx,1\n\"\",2\n,3\nNA,4\n", "csv.null-literal = NA"),
        json!([["x", 1], ["", 2], [null, 3], [null, 4]])
    );
}

#[test]
fn a_bad_row_affects_itself_alone() {
    let (project, _) = load("id,name\n1,a\n2\n3,b,c\n4,\"x\"y\nid,name\n5,\"open\n6,d\n7,e\n", "");
    assert_eq!(project.ids(), json!([1, 6, 7]));
    assert_eq!(
        project.column("SELECT payload FROM t__rejected"),
        json!(["2", "3,b,c", "4,\"x\"y", "id,name", "5,\"open"])
    );
}

#[test]
fn what_cannot_be_guessed_is_named() {
    assert_mentions(&load("1,a\n2,b\n", "").1.err, &["'csv.header' = 'false'"]);
    assert_eq!(rows("1,a\n2,b\n", "csv.header = false"), json!([[1, "a"], [2, "b"]]));
    assert_mentions(&load("tags\nred|green\nblue|pink\n", "").1.err, &["may be a title", "csv.field-delimiter"]);
    assert_eq!(
        rows("tags\nred|green\nblue|pink\n", "csv.field-delimiter = ','"),
        json!([["red|green"], ["blue|pink"]])
    );
    assert_mentions(&load("a,A\n1,2\n", "").1.err, &["two columns named `A`"]);
    assert_mentions(&load(b"id,name\n1,caf\xe9\n", "").1.err, &["'encoding'"]);
    assert_eq!(rows(b"id,name\n1,caf\xe9\n", "encoding = windows-1252"), json!([[1, "café"]]));
}

#[test]
fn declared_columns_go_by_header_or_else_by_position() {
    let project = Project::new();
    project.write("in/a.csv", "007,2025-03-09\n");
    project.write("in/b.csv", "day,id\n2025-03-10,8\n");
    project.run("CREATE TABLE s (id INT, day DATE) WITH (connector = filesystem, path = 'in', format = csv); CREATE TABLE t AS TABLE s");
    assert_eq!(project.rows("SELECT * FROM t"), json!([[7, "2025-03-09"], [8, "2025-03-10"]]));
    project.write("in/c.csv", "id,Date of sale\n9,2025-03-11\n");
    assert_mentions(&project.fails("SELECT * FROM s"), &["in/c.csv", "may or may not be a header"]);
}

#[test]
fn a_line_that_grows_after_it_was_taken_is_not_a_new_row() {
    let (project, _) = load("id,name\n1,ab", "");
    project.append("src/app/events.csv", "9,c\n2,d\n");
    project.run(&sync(""));
    assert_eq!((project.ids(), project.column("SELECT payload FROM t__rejected")), (json!([1, 2]), json!(["9,c"])));
}
