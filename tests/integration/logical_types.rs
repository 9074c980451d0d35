//! Debezium's types, by its schema and by declared ones.

use serde_json::{Value, json};

use crate::support::*;

/// An insert whose columns each have a Connect schema and a value.
fn typed(columns: &[(&str, Value, Value)]) -> String {
    let field = |(name, schema, _): &(&str, Value, Value)| {
        let mut field = schema.clone();
        (field["field"], field["optional"]) = ((*name).into(), true.into());
        field
    };
    let image = json!({"field": "after", "type": "struct", "fields": columns.iter().map(field).collect::<Value>()});
    let row: serde_json::Map<_, _> = columns.iter().map(|(name, _, value)| ((*name).into(), value.clone())).collect();
    format!("{}\n", json!({"schema": {"type": "struct", "fields": [image]}, "payload": {"op": "c", "after": row}}))
}

fn logical(written: &str, name: &str) -> Value {
    json!({"type": written, "name": format!("io.debezium.{name}")})
}

fn decimal(precision: u32, scale: i32) -> Value {
    let parameters = json!({"scale": scale.to_string(), "connect.decimal.precision": precision.to_string()});
    json!({"type": "bytes", "name": "org.apache.kafka.connect.data.Decimal", "parameters": parameters})
}

#[test]
fn each_logical_type_has_its_column_type_and_value() {
    let cases = [
        (json!({"type": "int16"}), json!(-7), "SMALLINT", "-7"),
        (json!({"type": "float"}), json!(5.1), "FLOAT", "5.1"),
        (json!({"type": "double"}), json!("NaN"), "DOUBLE", "NaN"),
        (json!({"type": "bytes"}), json!("/wA="), "BYTES", "/wA="),
        (decimal(9, 2), json!("AxY="), "DECIMAL(9, 2)", "7.90"),
        (decimal(9, 2), json!(7.9), "DECIMAL(9, 2)", "7.90"),
        (decimal(20, 0), json!("AP//////////"), "DECIMAL(20, 0)", "18446744073709551615"),
        (decimal(65, 30), json!("/w=="), "STRING", "-0.000000000000000000000000000001"),
        (logical("struct", "data.VariableScaleDecimal"), json!({"scale": 3, "value": "Bdw="}), "STRING", "1.500"),
        (logical("int32", "time.Date"), json!(-1), "DATE", "1969-12-31"),
        (logical("int32", "time.Time"), json!(36_000_120), "STRING", "10:00:00.12"),
        (logical("int64", "time.MicroTime"), json!(64_822_000_000u64), "STRING", "18:00:22"),
        (logical("int64", "time.NanoTime"), json!(1), "STRING", "00:00:00.000000001"),
        (logical("int64", "time.Timestamp"), json!(1_595_008_822_123u64), "TIMESTAMP", "2020-07-17T18:00:22.123"),
        (
            logical("int64", "time.MicroTimestamp"),
            json!(1_595_008_822_123_456u64),
            "TIMESTAMP",
            "2020-07-17T18:00:22.123456",
        ),
        (
            logical("int64", "time.NanoTimestamp"),
            json!(1_595_008_822_123_456_000u64),
            "TIMESTAMP",
            "2020-07-17T18:00:22.123456",
        ),
        (
            logical("int64", "time.NanoTimestamp"),
            json!(1_595_008_822_123_456_700u64),
            "STRING",
            "2020-07-17T18:00:22.123456700",
        ),
        (logical("int64", "time.MicroTimestamp"), json!(9_223_372_036_825_200_000u64), "STRING", "infinity"),
        (
            logical("string", "time.ZonedTimestamp"),
            json!("2020-07-17T20:00:22+02:00"),
            "TIMESTAMP_LTZ",
            "2020-07-17T18:00:22Z",
        ),
        (logical("string", "time.IsoDate"), json!("2020-07-17Z"), "DATE", "2020-07-17"),
        (logical("string", "time.IsoTimestamp"), json!("2020-07-17T18:00:22Z"), "TIMESTAMP", "2020-07-17T18:00:22"),
        (logical("int32", "time.Year"), json!(2021), "INT", "2021"),
        (logical("string", "data.Json"), json!("{\"a\": 1}"), "STRING", "{\"a\": 1}"),
        (
            json!({"type": "array", "items": decimal(4, 1)}),
            json!(["AxY=", null]),
            "ARRAY<DECIMAL(4, 1)>",
            "[79.0,null]",
        ),
        (
            json!({"type": "map", "keys": {"type": "string"}, "values": logical("int32", "time.Date")}),
            json!({"a": 1}),
            "MAP<STRING, DATE>",
            r#"{"a":"1970-01-02"}"#,
        ),
        (
            json!({"type": "struct", "fields": [{"field": "wkb", "type": "bytes"}, {"field": "srid", "type": "int32"}]}),
            json!({"wkb": "AQ==", "srid": null}),
            "ROW<wkb BYTES, srid INT>",
            r#"{"wkb":"AQ==","srid":null}"#,
        ),
    ];
    let (project, names): (_, Vec<_>) = (Project::new(), (0..cases.len()).map(|number| format!("c{number}")).collect());
    let columns: Vec<_> =
        names.iter().zip(&cases).map(|(name, case)| (&**name, case.0.clone(), case.1.clone())).collect();
    project.append(EVENTS, typed(&columns));
    project.run(&mirror("", ""));
    let (types, values) = (project.rows("DESCRIBE t"), project.rows("SELECT * FROM t"));
    let printed = project.call(&["sql", "--format", "csv", "-e", "SELECT * FROM t"]).out;
    for (number, (schema, _, data_type, text)) in cases.iter().enumerate() {
        assert_eq!(types[number][1], *data_type, "{schema}");
        let value = &values[0][number];
        // JSON would lose the trailing zeros of a decimal.
        let is_right = value == text
            || serde_json::to_string(value).unwrap() == *text
            || (value.is_number() && printed.contains(&format!(",{text},")));
        assert!(is_right, "{schema}: {value}");
    }
}

#[test]
fn without_a_schema_the_declared_type_gives_the_unit_and_the_scale() {
    let declared = "(id INT, price DECIMAL(9, 2), exact DECIMAL(9, 4), day DATE, milli TIMESTAMP(3), micro TIMESTAMP, nano TIMESTAMP_LTZ(9), PRIMARY KEY (id))";
    let (project, script) = (Project::new(), mirror(declared, ""));
    let micros = 1_595_008_822_123_456u64;
    let row = json!({
        "id": 1, "price": "AxY=", "exact": {"scale": 3, "value": "Bdw="}, "day": 18460,
        "milli": micros / 1000, "micro": micros, "nano": micros * 1000,
    });
    project.append(
        EVENTS,
        change(Value::Null, row) + &change(Value::Null, json!({"id": 2, "price": "7.9", "day": "2020-07-17"})),
    );
    project.run(&script);
    let at = "2020-07-17T18:00:22.123";
    let expected = json!([
        [1, 7.9, 1.5, "2020-07-17", at, format!("{at}456"), format!("{at}456Z")],
        [2, 7.9, null, "2020-07-17", null, null, null],
    ]);
    assert_eq!(project.rows("SELECT * FROM t ORDER BY id"), expected);

    let unclear = [
        json!({"id": 3, "micro": micros / 1000}),
        json!({"id": 4, "price": "1234"}),
        json!({"id": 6, "price": "1e10"}),
        json!({"id": 5, "exact": {"scale": 5, "value": "AQ=="}}),
    ];
    project.append(EVENTS, unclear.map(|row| change(Value::Null, row)).concat());
    project.run(&mirror(declared, "errors.mode = reject"));
    let errors = project.column("SELECT error FROM t__rejected").to_string();
    assert_mentions(&errors, &["declare TIMESTAMP(3)", "decimal-encoding", "`0.00001` does not fit"]);
    assert_eq!(project.count("t"), 2);
}
