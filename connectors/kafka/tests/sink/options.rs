//! What is refused before any broker is asked.

use freshet_kafka::Takes;

use crate::support::*;

#[test]
fn the_connector_and_the_format_say_what_a_topic_takes() {
    let takes = |pairs| settings(pairs).unwrap().takes();
    assert_eq!(takes(&[("scan.startup.mode", "latest-offset"), ("checkpoint.interval", "1s")]), Takes::Appends);
    assert_eq!(takes(&[("value.format", "debezium-json")]), Takes::Retractions);
    assert_eq!(takes(&[("connector", "upsert-kafka"), ("key.format", "json")]), Takes::Upserts);
}

#[test]
fn options_that_cannot_be_kept_are_refused_by_name() {
    for (key, value) in [
        ("topic", "a;b"),
        ("topic", "_freshet_progress"),
        ("format", "csv"),
        ("key.format", "avro-confluent"),
        ("key.fields", "id;ID"),
        ("sink.delivery-guarantee", "at-least-once"),
        ("sink.partitioner", "round-robin"),
        ("properties.acks", "1"),
        ("properties.topic.partitioner", "random"),
        ("properties.transactional.id", "mine"),
    ] {
        assert_stops(settings(&[(key, value)]), value);
    }
    assert_stops(settings(&[("connector", "upsert-kafka"), ("format", "debezium-json")]), "debezium-json");
    assert_stops(settings(&[("connector", "upsert-kafka"), ("key.fields", "id")]), "PRIMARY KEY");
    assert_stops(settings(&[("format", "debezium-json"), ("debezium-json.schema-include", "true")]), "schema");
}

#[test]
fn a_key_has_to_fit_the_columns() {
    let check = |pairs| settings(pairs).unwrap().check(&columns(), &[]);
    check(&[("key.fields", "V"), ("key.format", "raw")]).unwrap();
    assert_stops(check(&[("connector", "upsert-kafka")]), "needs a key");
    assert_stops(check(&[("key.fields", "id;w")]), "`w`");
    assert_stops(check(&[("key.fields", "id"), ("key.format", "raw")]), "STRING or BYTES");
    assert_stops(check(&[("value.fields-include", "EXCEPT_KEY")]), "'key.fields'");
}
