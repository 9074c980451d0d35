//! The registry of source connectors. A new one is one more entry in [`SOURCES`].

use std::sync::Arc;

use freshet_api::{
    Error, OptionSpec, Options, Result,
    options::{self, Entry, secrets, units},
    source::{Catalog, Connector, Identity, Source},
};

use crate::pipeline::options::{CONNECTOR, READING, SinkKind, topic_options};

pub static SOURCES: [&dyn Connector; 5] = [
    &freshet_filesystem::Filesystem,
    &freshet_kafka::KAFKA,
    &freshet_kafka::UPSERT_KAFKA,
    &freshet_mysql::MYSQL,
    &freshet_postgres::POSTGRES,
];

pub const TYPE: OptionSpec = OptionSpec::new(
    "type",
    "The kind of catalog: `filesystem`, `kafka`, `upsert-kafka`, `mysql`, `postgres`, `lake`, `iceberg` or `dlf`.",
);

pub fn find(name: &str) -> Option<&'static dyn Connector> {
    let is_named = |own: &str| own.eq_ignore_ascii_case(name.trim());
    SOURCES.into_iter().find(|connector| is_named(connector.name()) || is_named(connector.table_connector_name()))
}

fn named_by(spec: &OptionSpec, options: &Options) -> Result<&'static dyn Connector> {
    let choices = SOURCES.map(|own| (if spec.key == TYPE.key { own.name() } else { own.table_connector_name() }, own));
    let lakes = super::lakes::TYPES.into_iter().filter(|_| spec.key == TYPE.key);
    let choices: Vec<_> =
        choices.map(|(name, own)| (name, Some(own))).into_iter().chain(lakes.map(|name| (name, None))).collect();
    let named = |name: &str| match find(name) {
        Some(connector) => Ok(connector),
        None => units::choice(name, &choices)?.ok_or("the type of a source".into()),
    };
    options.optional(spec, named)?.ok_or_else(|| options::missing(spec))
}

fn catalog_connector(options: &Options) -> Result<&'static dyn Connector> {
    let connector = named_by(&TYPE, options)?;
    options.check_known(&[&[&TYPE], &connector.catalog_options(), READING]).map(|()| connector)
}

fn table_connector(options: &Options) -> Result<&'static dyn Connector> {
    let connector = named_by(&CONNECTOR, options)?;
    let writing = if matches!(SinkKind::of(options), Ok(SinkKind::Kafka)) { topic_options() } else { vec![&CONNECTOR] };
    options.check_known(&[&writing, &connector.table_options(), READING]).map(|()| connector)
}

pub fn open_catalog(options: &Options) -> Result<Arc<dyn Catalog>> {
    catalog_connector(options)?.open_catalog(options)
}

pub fn open_table(options: &Options) -> Result<Arc<dyn Source>> {
    table_connector(options)?.open_table(options)
}

/// Gives up whatever any server keeps for a pipeline.
pub async fn release(pipeline: &Identity) -> Result<()> {
    for connector in SOURCES {
        connector.release(pipeline).await?;
    }
    Ok(())
}

/// References are resolved on use, so a definition that has an unresolved one is checked only for its keys.
fn is_resolvable(options: &Options) -> bool {
    options.iter().all(|entry| entry.resolved().is_ok())
}

pub fn check_catalog(options: &Options) -> Result<()> {
    let connector = catalog_connector(options)?;
    if is_resolvable(options) { connector.open_catalog(options).map(drop) } else { Ok(()) }
}

/// Returns the source, unless a reference keeps it from being opened yet.
pub fn check_table(options: &Options) -> Result<Option<Arc<dyn Source>>> {
    let connector = table_connector(options)?;
    is_resolvable(options).then(|| connector.open_table(options)).transpose()
}

/// A hint adjusts a source and cannot make it another kind.
pub fn with_hint(options: &Options, hint: &Options) -> Result<Options> {
    let is_secret = |entry: &&Entry| secrets::is_secret(&entry.key) || entry.value.contains("${");
    if options.iter().any(|entry| entry.is_from_client)
        && let Some(entry) = hint.iter().filter(is_secret).find(|entry| !entry.is_from_client)
    {
        return Err(Error::new(format!("'{}' would go to a source that a daemon's client has defined", entry.key))
            .hint("define the source in a pipeline file")
            .at(entry.span));
    }
    match hint.iter().find(|entry| entry.key == TYPE.key || entry.key == CONNECTOR.key) {
        Some(entry) => Err(Error::new(format!("a hint cannot change '{}'", entry.key)).at(entry.span)),
        None => Ok(options.overridden_by(hint)),
    }
}
