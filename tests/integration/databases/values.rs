//! Each type has the right value, and the same from a snapshot as from the log.

use serde_json::{Value, json};

use super::server::*;
use crate::support::*;

on!([mysql, mariadb, postgres] [each_type_has_its_value_from_a_snapshot_and_from_the_log, ranges_follow_the_order_of_the_server]);

/// A type in the source, a value of it in SQL, and that value in the mirror.
type Case = (&'static str, &'static str, Value);

fn mysql_cases() -> Vec<Case> {
    vec![
        ("YEAR", "0", json!(0)),
        ("YEAR", "2155", json!(2155)),
        ("TINYINT(1)", "2", json!(2)),
        ("TINYINT UNSIGNED", "255", json!(255)),
        ("SMALLINT", "-32768", json!(-32768)),
        ("MEDIUMINT", "-8388608", json!(-8388608)),
        ("MEDIUMINT UNSIGNED", "16777215", json!(16777215)),
        ("BIT(10)", "b'1000000001'", json!(513)),
        ("INT UNSIGNED", "4294967295", json!(4294967295u32)),
        ("BIGINT", "-9223372036854775808", json!(i64::MIN)),
        ("BIGINT UNSIGNED", "18446744073709551615", json!(u64::MAX)),
        ("BIT(64)", "0x8000000000000001", json!((1u64 << 63) + 1)),
        ("FLOAT", "1.2345678", json!(1.2345678)),
        ("DOUBLE", "-1.7976931348623157e308", json!(f64::MIN)),
        ("DECIMAL(14, 4)", "-1234567890.0125", json!(-1234567890.0125)),
        ("DECIMAL(65, 30)", "-1.5", json!("-1.500000000000000000000000000000")),
        ("DECIMAL(50, 2) ZEROFILL", "1.5", json!("1.50")),
        ("DATE", "'1000-01-01'", json!("1000-01-01")),
        ("DATE", "'0000-00-00'", json!(null)),
        ("DATETIME(6)", "'9999-12-31 23:59:59.999999'", json!("9999-12-31T23:59:59.999999")),
        ("DATETIME", "'2025-00-10 10:00:00'", json!(null)),
        ("TIMESTAMP(3) NULL", "'2025-03-09 10:00:00.125'", json!("2025-03-09T01:00:00.125Z")),
        ("TIMESTAMP NULL", "'0000-00-00 00:00:00'", json!(null)),
        ("TIME", "'-838:59:59'", json!("-838:59:59")),
        ("TIME(1)", "'-00:00:00.5'", json!("-00:00:00.5")),
        ("TIME(4)", "'-01:02:03.0405'", json!("-01:02:03.0405")),
        ("TIME(6)", "'12:00:00.000001'", json!("12:00:00.000001")),
        ("POINT", "ST_GeomFromText('POINT(0 0)')", json!("AAAAAAEBAAAAAAAAAAAAAAAAAAAAAAAAAA==")),
        ("CHAR(100)", "'é😀 '", json!("é😀")),
        ("VARCHAR(9) CHARSET latin1", "'é€'", json!("é€")),
        ("TEXT CHARSET gbk", "'汉字'", json!("汉字")),
        ("CHAR(3) CHARSET ucs2", "'Ωa'", json!("Ωa")),
        ("TINYTEXT CHARSET utf32", "'😀'", json!("😀")),
        ("ENUM('a', 'é,b') CHARSET latin1", "'é,b'", json!("é,b")),
        ("ENUM('a')", "'none'", json!("")),
        ("SET('x', 'y', 'z')", "'z,x'", json!("x,z")),
        ("BINARY(4)", "0xff00", json!("/wAAAA==")),
        ("LONGBLOB", "0x00ff", json!("AP8=")),
        ("INT AS (id * 0 + 7) VIRTUAL", "DEFAULT", json!(7)),
        (
            "JSON",
            r#"'{"a": [1, -70000, 1.5, null], "bb": "\\n\\"é"}'"#,
            json!(r#"{"a": [1, -70000, 1.5, null], "bb": "\n\"é"}"#),
        ),
        ("VARCHAR(1)", "NULL", json!(null)),
    ]
}

fn cases(server: &Server) -> Vec<Case> {
    let own = match server.kind {
        "mysql" => vec![
            (
                "JSON",
                "JSON_ARRAY(1e15, 1e14, 1e-15, 1e-16, 123456789012345678e0, 18446744073709551615, 1.50, DATE '2025-03-09', TIME '-1:02:03', TIMESTAMP '2025-03-09 10:00:00', x'ff')",
                json!(
                    r#"[1e15, 100000000000000.0, 0.000000000000001, 1e-16, 1.2345678901234568e17, 18446744073709551615, 1.50, "2025-03-09", "-01:02:03.000000", "2025-03-09 10:00:00.000000", "base64:type15:/w=="]"#
                ),
            ),
            (
                "JSON",
                "JSON_ARRAY(CAST(REPEAT('x', 60) AS BINARY))",
                json!(format!(r#"["base64:type15:{}\neHh4"]"#, "eHh4".repeat(19))),
            ),
            ("JSON", "JSON_ARRAY(REPEAT('x', 70000), 100000)", json!(format!(r#"["{}", 100000]"#, "x".repeat(70000)))),
        ],
        "mariadb" => vec![
            ("UUID", "'123e4567-e89b-12d3-a456-426655440000'", json!("Ej5FZ+ibEtOkVkJmVUQAAA==")),
            ("INET4", "'1.2.3.0'", json!("AQIDAA==")),
            ("TEXT COLLATE utf8mb4_uca1400_ai_ci UNIQUE", "NULL", json!(null)),
        ],
        _ => return postgres_cases(),
    };
    [mysql_cases(), own].concat()
}

fn postgres_cases() -> Vec<Case> {
    vec![
        ("bool", "true", json!(true)),
        ("int2", "-32768", json!(-32768)),
        ("int8", "9223372036854775807", json!(i64::MAX)),
        ("float4", "1.2345678", json!(1.2345678)),
        ("float8", "'NaN'", json!("NaN")),
        ("numeric(14, 4)", "-1234567890.0125", json!(-1234567890.0125)),
        ("numeric(2, -3)", "12000", json!(12000)),
        ("numeric(5, 2)", "'NaN'", json!("NaN")),
        ("numeric", "1e40", json!(format!("1{}", "0".repeat(40)))),
        ("date", "'infinity'", json!("9999-12-31")),
        ("date", "'0044-03-15 BC'", json!("0044-03-15 BC")),
        ("timestamp", "'-infinity'", json!("0001-01-01T00:00:00")),
        ("timestamp", "'1969-12-31 23:59:59.5'", json!("1969-12-31T23:59:59.500")),
        ("timestamptz", "'2025-03-09 10:00:00.125'", json!("2025-03-09T01:00:00.125Z")),
        ("time", "'24:00'", json!("24:00:00")),
        ("interval", "'1 year 2 hours'", json!("P1YT2H")),
        ("bytea", r"'\x00ff5c'", json!("AP9c")),
        ("text", r"E'a\tb\\N\n😀'", json!("a\tb\\N\n😀")),
        ("text", r"'\N'", json!("\\N")),
        ("char(3)", "'a'", json!("a  ")),
        ("jsonb", r#"'{"b":1.0,"a":null}'"#, json!(r#"{"a": null, "b": 1.0}"#)),
        ("uuid", "'123E4567-E89B-12D3-A456-426655440000'", json!("123e4567-e89b-12d3-a456-426655440000")),
        ("int[]", "'{1,NULL}'", json!([1, null])),
        ("int[]", "'{{1},{2}}'", json!("{{1},{2}}")),
        ("text[]", r#"ARRAY['NULL', '', 'a "b", \c']"#, json!(["NULL", "", "a \"b\", \\c"])),
        ("bytea[]", r"ARRAY['\xff'::bytea]", json!(["/w=="])),
        ("timestamptz[]", "'{}'", json!([])),
        ("mood[]", "'{sad}'", json!(["sad"])),
        ("mood", "'ok'", json!("ok")),
        ("price", "1.25", json!(1.25)),
        ("int4range", "'[1,3]'", json!("[1,4)")),
        ("varchar(1)", "NULL", json!(null)),
    ]
}

fn each_type_has_its_value_from_a_snapshot_and_from_the_log(server: Server) {
    let (project, cases, mut source) = (Project::new(), cases(&server), server.connect());
    source.run(
        server.either(
            "SET sql_mode = ''",
            "CREATE TYPE mood AS ENUM ('ok', 'sad'); CREATE DOMAIN price AS numeric(5, 2)",
        ),
    );
    let columns: String = cases.iter().enumerate().map(|(index, (kind, ..))| format!(", c{index} {kind}")).collect();
    let values: String = cases.iter().map(|(_, value, _)| format!(", {value}")).collect();
    source.run(&format!("CREATE TABLE typed (id INT PRIMARY KEY{columns}); INSERT INTO typed VALUES (1{values})"));
    project.run(&server.mirror("default.typed", ""));
    source.run(&format!("INSERT INTO typed VALUES (2{values}), (9{values}); UPDATE typed SET id = 3 WHERE id = 9"));
    project.run(&server.mirror("default.typed", ""));
    let (rows, mut wrong) = (all_rows(&project), Vec::new());
    for row in rows.as_array().unwrap() {
        let found = cases.iter().zip(&row.as_array().unwrap()[1..]).filter(|((.., wanted), found)| wanted != *found);
        wrong.extend(found.map(|((kind, value, _), found)| format!("row {}, {kind} {value}: {found}", row[0])));
    }
    assert!(wrong.is_empty() && project.ids() == json!([1, 2, 3]), "{}", wrong.join("\n"));
    assert_verifies(&project, "t");
}

fn ranges_follow_the_order_of_the_server(server: Server) {
    let keys = server.either(
        [
            ("VARCHAR(9)", "'a', 'B', 'c', 'D', 'é', 'Z', '_', 'x''\\\\'"),
            (
                "BIGINT UNSIGNED",
                "0, 9223372036854775807, 9223372036854775808, 18446744073709551614, 18446744073709551615",
            ),
            ("VARBINARY(2)", "0x00, 0x7f, 0x80, 0xff00, 0xff"),
            (
                "TIMESTAMP(3)",
                "'2025-03-09 01:00:00.1', '2025-03-09 01:00:00.2', '2025-03-09 05:00:00', '2025-03-09 11:00:00'",
            ),
            ("ENUM('z', 'a', 'm')", "'z', 'a', 'm'"),
        ],
        [
            ("text COLLATE \"und-x-icu\"", "'a', 'B', 'c', 'D', 'é', 'Z', '_', 'x''\\'"),
            ("numeric", "-10, 9, 10, 1e40, 0.5"),
            ("bytea", "'\\x00', '\\x7f', '\\x80', '\\xff00', '\\xff'"),
            (
                "timestamptz",
                "'2025-03-09 01:00:00.1', '2025-03-09 01:00:00.2', '2025-03-09 05:00:00', '2025-03-09 11:00:00'",
            ),
            ("float8", "0.1, 0.2, 1e300"),
        ],
    );
    for (number, (kind, values)) in keys.into_iter().enumerate() {
        let rows: Vec<_> =
            values.split(", ").flat_map(|value| [1, 2, 3].map(|part| format!("({value}, {part})"))).collect();
        server.run(&format!(
            "CREATE TABLE k{number} (n {kind}, id INT, PRIMARY KEY (n, id)); INSERT INTO k{number} VALUES {}",
            rows.join(", ")
        ));
        let count = format!(
            "{} SELECT count(*) AS n FROM src.default.k{number}",
            server.catalog("'scan.incremental.snapshot.chunk.size' = 2")
        );
        assert_eq!(Project::new().column(&count), json!([rows.len()]), "{kind}");
    }
}

mod charsets {
    use super::*;

    on!([mysql, mariadb][each_character_of_a_legacy_set_reads_as_on_the_server]);

    fn each_character_of_a_legacy_set_reads_as_on_the_server(server: Server) {
        let (project, mut source, bytes) = (Project::new(), server.connect(), server.numbers(255));
        source.run(&format!(
            "SET sql_mode = '', group_concat_max_len = 9999; CREATE TABLE bytes AS SELECT n FROM {bytes};
             CREATE TABLE codes (n BIGINT, code VARBINARY(4)); INSERT INTO codes (n) SELECT n FROM bytes;
             INSERT INTO codes (n) SELECT a.n * 256 + b.n FROM bytes a, bytes b WHERE a.n > 127 AND b.n > 63;
             INSERT INTO codes (n) SELECT 0x8F0000 + n FROM codes WHERE n > 0xA1A0 AND n NOT BETWEEN 0xF3F3 AND 0xF4FE;
             INSERT INTO codes (n) SELECT 0x81300030 + n * 256 FROM bytes; UPDATE codes SET code = unhex(hex(n))"
        ));
        let known = source.run("SHOW CHARACTER SET");
        let sets = "big5 cp1250 cp1251 cp1256 cp1257 cp866 cp932 eucjpms euckr gb18030 gb2312 gbk greek hebrew koi8r \
                    koi8u latin1 latin2 latin5 latin7 macroman sjis tis620 ujis";
        let sets: Vec<_> = sets.split(' ').filter(|set| known.iter().any(|own| own == set)).collect();
        for set in &sets {
            let letter = format!("convert(convert(code USING {set}) USING utf32)");
            source.run(&format!(
                "CREATE TABLE in_{set} (id BIGINT PRIMARY KEY, own TEXT CHARSET {set}, wanted TEXT CHARSET utf8mb4);
                 INSERT INTO in_{set} (id, own) SELECT n DIV 256, group_concat(code SEPARATOR '') FROM codes
                 WHERE length(convert(code USING {set})) = length(code) AND length({letter}) = 4
                 AND hex({letter}) NOT IN ('0000003F', '0000FFFD') GROUP BY 1;
                 UPDATE in_{set} SET wanted = own"
            ));
        }
        project.run(&server.mirror("default.`in_.*`", ""));
        assert_eq!(project.column("SELECT DISTINCT _table_name FROM t WHERE own IS DISTINCT FROM wanted"), json!([]));
        let filled = "SELECT count(DISTINCT _table_name) AS n FROM t WHERE octet_length(own) > char_length(own)";
        assert_eq!(project.column(filled), json!([sets.len()]));
    }
}
