//! Files as a source. Internal: nothing here is a stable API.

mod chunk;
mod listing;
mod parquet_file;
mod position;
mod reconcile;
mod revive;
mod source;
mod text;
mod text_file;

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use encoding_rs::Encoding;
use freshet_api::{
    Error, OptionSpec, Options, Result,
    options::{self, units},
    source::{Catalog, Connector, ON_DATA_LOSS, Source, TableFilter, TableName, accepts_data_loss},
};
use freshet_formats::{Format, FormatKind};
use tokio::task::spawn_blocking;

use self::{
    listing::Root,
    source::{FileSource, Scope},
};

const PATH: OptionSpec = OptionSpec::new(
    "path",
    "For a catalog, the folder that holds `<database>/<table>`. For a declared source, its folder or file.",
);
const ENCODING: OptionSpec = OptionSpec::new(
    "encoding",
    "The files' encoding, such as `windows-1252` or `gbk`. UTF-8 and UTF-16 are detected without it.",
);
const MONITOR_INTERVAL: OptionSpec =
    OptionSpec::with_default("source.monitor-interval", "250ms", "How often a live pipeline looks for new data.");

pub struct Filesystem;

impl Connector for Filesystem {
    fn name(&self) -> &'static str {
        "filesystem"
    }

    fn catalog_options(&self) -> Vec<&'static OptionSpec> {
        [&[&PATH, &ENCODING, &MONITOR_INTERVAL, &ON_DATA_LOSS], freshet_formats::OPTIONS].concat()
    }

    fn table_options(&self) -> Vec<&'static OptionSpec> {
        self.catalog_options()
    }

    fn open_catalog(&self, options: &Options) -> Result<Arc<dyn Catalog>> {
        Ok(Arc::new(FileCatalog(Settings::new(options)?)))
    }

    fn open_table(&self, options: &Options) -> Result<Arc<dyn Source>> {
        Ok(Arc::new(FileSource { settings: Settings::new(options)?, scope: Scope::Root }))
    }
}

struct Settings {
    root: Root,
    kind: Option<FormatKind>,
    options: Options,
    encoding: Option<&'static Encoding>,
    monitor_interval: Duration,
    accepts_data_loss: bool,
}

impl Settings {
    fn new(options: &Options) -> Result<Arc<Self>> {
        let path = options.entry(PATH.key).ok_or_else(|| options::missing(&PATH))?;
        let written = path.resolved()?;
        if written.contains("://") && !written.starts_with("file://") {
            return Err(Error::new(format!("`{written}` is not a local path"))
                .hint("the filesystem connector reads local and mounted folders only")
                .at(path.span));
        }
        let kind = FormatKind::from_options(options)?;
        if let Some(kind) = kind.filter(|kind| kind.is_avro()) {
            return Err(Error::new(format!("the format '{}' is for Kafka only", kind.name()))
                .hint("files can be JSON in any envelope, CSV, Parquet or plain lines")
                .at(options.span_of(&freshet_formats::FORMAT)));
        }
        Format::new(kind.unwrap_or(FormatKind::Json), options)?;
        let encoding = options.optional(&ENCODING, |label| {
            Encoding::for_label_no_replacement(label.as_bytes()).ok_or("an encoding, such as 'windows-1252'".into())
        })?;
        Ok(Arc::new(Self {
            root: Root { path: path.resolved_path()?, written, is_confined: path.is_from_client },
            kind,
            options: options.clone(),
            encoding,
            monitor_interval: options.required(&MONITOR_INTERVAL, units::duration)?,
            accepts_data_loss: accepts_data_loss(options)?,
        }))
    }

    /// The format that the options name, or else the one that the file's name does.
    fn format_of(&self, name: &str) -> Result<Format> {
        let by_extension = || {
            name.rsplit('/').next()?.to_lowercase().split('.').skip(1).find_map(|extension| match extension {
                "json" | "jsonl" | "ndjson" => Some(FormatKind::Json),
                "csv" | "tsv" => Some(FormatKind::Csv),
                "parquet" => Some(FormatKind::Parquet),
                _ => None,
            })
        };
        let kind = self.kind.or_else(by_extension).ok_or_else(|| {
            Error::new(format!("the name of `{name}` does not tell its format"))
                .hint("set 'format' to 'json', 'csv', 'raw' or 'parquet'")
        })?;
        Format::new(kind, &self.options)
    }
}

struct FileCatalog(Arc<Settings>);

#[async_trait]
impl Catalog for FileCatalog {
    async fn databases(&self) -> Result<Vec<String>> {
        let settings = Arc::clone(&self.0);
        spawn_blocking(move || settings.root.databases()).await?
    }

    async fn tables(&self) -> Result<Vec<TableName>> {
        FileSource { settings: Arc::clone(&self.0), scope: Scope::Tables(Arc::new(|_| true)) }.tables().await
    }

    fn source(self: Arc<Self>, filter: TableFilter) -> Arc<dyn Source> {
        Arc::new(FileSource { settings: Arc::clone(&self.0), scope: Scope::Tables(filter) })
    }
}
