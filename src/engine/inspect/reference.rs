//! The reference of options, made from the specifications that statements are checked against.

use freshet_api::{OptionSpec, source::Connector};

use crate::{
    catalog::{connectors::SOURCES, lakes},
    dynamic::{
        definition::{REFRESH_OPTIONS, TABLE_OPTIONS},
        resource,
    },
    engine::settings::SETTINGS,
    pipeline::options::{READING, WRITING},
};

fn section(title: &str, intro: &str, specs: &[&OptionSpec]) -> String {
    let row = |spec: &&OptionSpec| {
        format!(
            "| `{}` | {} | {} |\n",
            spec.key,
            spec.default.map(|value| format!("`{value}`")).unwrap_or_default(),
            spec.doc
        )
    };
    format!(
        "\n## {title}\n\n{intro}\n\n| Option | Default | Meaning |\n|---|---|---|\n{}",
        specs.iter().map(row).collect::<String>()
    )
}

/// Every option, in sections. A test keeps a copy of each on its page under `docs/`.
pub fn option_reference() -> String {
    let mut text = "# Options\n".to_owned();
    text += &section(
        "Tables and pipelines",
        "In the `WITH` clause of a table that is written to, or in a hint after `INSERT INTO name`.",
        WRITING,
    );
    text += &section("Upkeep", "In the `WITH` clause of a Delta, Hudi or Iceberg table.", freshet_table::OPTIONS);
    text += &section("Hudi", "In the `WITH` clause of a Hudi table.", freshet_hudi::OPTIONS);
    let (mut writing, reading) = (freshet_kafka::sink_options(), freshet_kafka::KAFKA.table_options());
    writing.retain(|spec| reading.iter().all(|other| other.doc != spec.doc));
    text += &section(
        "The Kafka sink",
        "In the `WITH` clause of a `kafka` or `upsert-kafka` table that is written to, beside those for reading it.",
        &writing,
    );
    text += &section("The `lake` catalog", "With `'lake'` as a catalog's `type`.", &[&lakes::ROOT]);
    text +=
        &section("The `iceberg` catalog", "With `'iceberg'` as a catalog's `type`.", freshet_iceberg::ICEBERG_OPTIONS);
    text += &section("The `dlf` catalog", "With `'dlf'` as a catalog's `type`.", freshet_iceberg::DLF_OPTIONS);
    text += &section(
        "S3",
        "On a `lake`, `iceberg` or `dlf` catalog. Iceberg's names, such as `s3.access-key-id`, are taken too.",
        freshet_storage::s3::OPTIONS,
    );
    text += &section(
        "Reading",
        "Where the options of pipelines stand, and also on a catalog, a declared source, or a hint after a source.",
        READING,
    );
    for connector in SOURCES {
        let (name, mut specs) = (connector.name(), connector.table_options());
        let keys = |specs: Vec<&OptionSpec>| specs.iter().map(|spec| spec.key).collect::<Vec<_>>();
        let alike = SOURCES.iter().filter(|other| keys(other.table_options()) == keys(connector.table_options()));
        let names: Vec<_> = alike.map(|other| other.name()).collect();
        if names[0] == name {
            specs.retain(|spec| !freshet_formats::OPTIONS.iter().any(|format| format.key == spec.key));
            let intro = match connector.table_connector_name() {
                same if same == name => {
                    format!("With `'{}'` as a catalog's `type` or a table's `connector`.", names.join("'` or `'"))
                }
                other => format!("With `'{name}'` as a catalog's `type`, or `'{other}'` as a table's `connector`."),
            };
            text += &section(&format!("The `{name}` source"), &intro, &specs);
        }
    }
    text += &section("Formats", "On a source of files or of Kafka.", freshet_formats::OPTIONS);
    text += &section(
        "Dynamic tables",
        "In `CREATE DYNAMIC TABLE` and `ALTER DYNAMIC TABLE .. SET`, beside those of upkeep and `parquet.compression`.",
        TABLE_OPTIONS,
    );
    text += &section("Refreshes", "In the `WITH` clause of `REFRESH`.", REFRESH_OPTIONS);
    text += &section("Warehouses", "In `CREATE WAREHOUSE`.", resource::OPTIONS);
    text + &section("Settings", "For `SET` and `--set`.", SETTINGS)
}
