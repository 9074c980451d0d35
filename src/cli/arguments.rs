//! The command line.

use std::path::PathBuf;

use clap::{Parser, Subcommand};
use freshet_api::options::units;

use super::{log::LogFormat, output::Format};

/// Turns one SQL statement into a running, exactly-once ingestion pipeline.
#[derive(Parser)]
#[command(name = "freshet", version)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,

    /// The folder that holds the tables and their definitions
    #[arg(long, global = true, value_name = "DIR", env = "FRESHET_WAREHOUSE", default_value = "./warehouse")]
    pub warehouse: PathBuf,

    /// How result rows are printed
    #[arg(long, global = true, value_enum, default_value_t = Format::Table)]
    pub format: Format,

    /// Acts as a leading SET; may be repeated
    #[arg(long = "set", global = true, value_name = "KEY=VALUE", value_parser = setting)]
    pub settings: Vec<(String, String)>,

    /// The memory that pipelines and queries share
    #[arg(long, global = true, value_name = "SIZE", default_value = "1GiB", value_parser = units::size)]
    pub memory_limit: usize,

    /// How progress, warnings and errors are written to standard error
    #[arg(long, global = true, value_enum, env = "FRESHET_LOG_FORMAT", default_value_t = LogFormat::Text)]
    pub log_format: LogFormat,
}

#[derive(Subcommand)]
pub enum Command {
    /// Writes the example pipelines and their sample data to a folder
    Init {
        #[arg(value_name = "DIR")]
        folder: PathBuf,
    },
    /// Executes pipeline files, and keeps their pipelines running until SIGINT or SIGTERM
    Run {
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
        /// Lets each pipeline catch up with its source, and then exits
        #[arg(long)]
        once: bool,
    },
    /// Executes statements: from -e, from -f, from standard input, or in a shell
    Sql {
        /// The statements themselves
        #[arg(short, long, value_name = "SQL", conflicts_with = "file", allow_hyphen_values = true)]
        execute: Option<String>,
        /// A file of statements
        #[arg(short, long)]
        file: Option<PathBuf>,
        /// Sends them to a daemon, as in postgres://127.0.0.1:5480
        #[arg(long, value_name = "URL")]
        connect: Option<String>,
    },
    /// Runs all that the warehouse has registered, and serves SQL, the API and the console
    Serve(crate::server::Options),
    /// Runs a process of a cluster, to which warehouses send their refreshes
    #[command(subcommand)]
    Cluster(Member),
    /// Shows what pipeline files would do, and writes nothing
    Check {
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
    },
    /// Lists every option and setting
    Options,
    /// Prints a shell's completions
    Completions { shell: clap_complete::Shell },
}

#[derive(Subcommand)]
pub enum Member {
    /// Divides refreshes into tasks, and hands them to the executors
    Scheduler(crate::cluster::scheduler::Options),
    /// Runs tasks, within --memory-limit
    Executor(crate::cluster::executor::Options),
}

fn setting(text: &str) -> Result<(String, String), String> {
    let (key, value) = text.split_once('=').ok_or("give it as KEY=VALUE")?;
    let unquoted = |text: &str| {
        let text = text.trim();
        ['\'', '"']
            .into_iter()
            .find_map(|quote| text.strip_prefix(quote)?.strip_suffix(quote))
            .unwrap_or(text)
            .to_owned()
    };
    Ok((unquoted(key), unquoted(value)))
}
