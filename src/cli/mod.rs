//! The `freshet` program.

mod arguments;
mod log;
mod output;
mod shell;

use std::{
    io::{IsTerminal, Read, Write},
    process::ExitCode,
};

use clap::Parser;
use freshet_api::{Error, Result};
use tokio::signal::unix::{Signal, SignalKind, signal};

use self::{
    arguments::{Arguments, Command},
    output::Format,
};
use crate::{Config, Engine, Script, Session, query::STACK_SIZE};

pub fn main() -> ExitCode {
    let arguments = Arguments::parse();
    log::install();
    // Each pipeline keeps a few files open, and the usual soft limit is 1,024.
    let _ = rlimit::increase_nofile_limit(u64::MAX);
    let result = tokio::runtime::Builder::new_multi_thread()
        .thread_stack_size(STACK_SIZE)
        .enable_all()
        .build()
        .map_err(|cause| Error::io("start the runtime", &cause))
        .and_then(|runtime| {
            let result = runtime.block_on(runtime.spawn(run(arguments)));
            // All that matters is committed, so a reader that is stuck on a dead broker is not waited for.
            runtime.shutdown_background();
            result?
        });
    log::clear_progress();
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            tracing::error!("{error}");
            ExitCode::FAILURE
        }
    }
}

async fn run(arguments: Arguments) -> Result<()> {
    let Arguments { command, warehouse, memory_limit, format, settings } = arguments;
    let config = Config::new(warehouse).memory_limit(memory_limit);
    let read_all = |files: Vec<std::path::PathBuf>| files.iter().map(Script::from_file).collect::<Result<Vec<_>>>();
    let (config, scripts, is_live) = match command {
        Command::Run { files, once } => (config.live(!once), read_all(files)?, !once),
        Command::Check { files } => (config.rehearse(), read_all(files)?, false),
        Command::Sql { execute: Some(text), .. } => (config, vec![Script::new("<command line>", &text)], false),
        Command::Sql { file: Some(file), .. } => (config, vec![Script::from_file(file)?], false),
        Command::Sql { .. } if std::io::stdin().is_terminal() => return shell::run(config, &settings, format).await,
        Command::Sql { .. } => (config, vec![read_standard_input()?], false),
        Command::Options => {
            return output::finish(std::io::stdout().write_all(crate::engine::option_reference().as_bytes()));
        }
    };
    let (engine, mut signals) = (Engine::open(config)?, Signals::new()?);
    let _progress = log::show_progress(&engine);
    let statements = async {
        for script in &scripts {
            execute(&mut session(&engine, &settings)?, script, format).await?;
        }
        engine.wait().await
    };
    let outcome = tokio::select! {
        result = statements => Some(result),
        () = signals.next() => None,
    };
    engine.stop();
    let stopped = tokio::select! {
        result = engine.wait() => result,
        () = signals.next() => return Err(Error::new("stopped at once; what was not committed will be read again")),
    };
    match outcome {
        Some(result) => result,
        None if is_live => stopped,
        None => Err(interrupted()),
    }
}

fn interrupted() -> Error {
    Error::new("interrupted before the end").hint("a pipeline has committed what it had read, and goes on from there")
}

/// Each script has settings of its own, which start from the command line's.
fn session(engine: &Engine, settings: &[(String, String)]) -> Result<Session> {
    let mut session = engine.session();
    settings.iter().try_for_each(|(key, value)| session.set(key, value).map_err(|error| error.place("--set")))?;
    Ok(session)
}

async fn execute(session: &mut Session, script: &Script, format: Format) -> Result<()> {
    let mut execution = session.execute(script);
    while let Some(rows) = execution.next().await? {
        output::print(rows, format).await?;
    }
    Ok(())
}

fn read_standard_input() -> Result<Script> {
    let mut bytes = Vec::new();
    std::io::stdin().read_to_end(&mut bytes).map_err(|cause| Error::io("read standard input", &cause))?;
    Script::from_bytes("<stdin>", bytes)
}

struct Signals {
    interrupt: Signal,
    terminate: Signal,
}

impl Signals {
    fn new() -> Result<Self> {
        let listen = |kind| signal(kind).map_err(|cause| Error::io("listen for signals", &cause));
        Ok(Self { interrupt: listen(SignalKind::interrupt())?, terminate: listen(SignalKind::terminate())? })
    }

    async fn next(&mut self) {
        tokio::select! {
            _ = self.interrupt.recv() => {}
            _ = self.terminate.recv() => {}
        }
    }
}
