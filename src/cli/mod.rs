//! The `freshet` program.

mod allocator;
mod arguments;
mod init;
mod log;
mod output;
mod remote;
mod shell;

use std::{
    io::{IsTerminal, Read, Write},
    process::ExitCode,
};

use clap::{CommandFactory, Parser};
use freshet_api::{Error, Result};
use tokio::signal::unix::{Signal, SignalKind, signal};

use self::{
    arguments::{Arguments, Command, Member},
    output::Format,
    remote::Remote,
};
use crate::{
    Config, Engine, Script, Session, cluster,
    query::STACK_SIZE,
    server::{self, Daemon},
};

pub fn main() -> ExitCode {
    let arguments = Arguments::parse();
    allocator::fit_to(arguments.memory_limit);
    log::install(arguments.log_format);
    // Each pipeline keeps a few files open, and the usual soft limit is 1,024.
    let _ = rlimit::increase_nofile_limit(u64::MAX);
    let mut threads = tokio::runtime::Builder::new_multi_thread();
    if let Command::Serve(_) = arguments.command {
        threads.thread_keep_alive(server::SPARE_THREAD_LIFE);
    }
    let result = threads
        .thread_stack_size(STACK_SIZE)
        // Each source that is being read holds one.
        .max_blocking_threads(8192)
        .enable_all()
        .build()
        .map_err(|cause| Error::io("start the runtime", &cause))
        .and_then(|runtime| {
            let result = runtime.block_on(runtime.spawn(run(arguments)));
            // All that matters is committed, so a reader that is stuck on a dead broker is not waited for.
            crate::threads::end(runtime);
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
    let Arguments { command, warehouse, memory_limit, format, settings, .. } = arguments;
    let config = Config::new(warehouse).memory_limit(memory_limit);
    let read_all = |files: Vec<std::path::PathBuf>| files.iter().map(Script::from_file).collect::<Result<Vec<_>>>();
    let (config, scripts, is_live) = match command {
        Command::Run { files, once } => (config.live(!once), read_all(files)?, !once),
        Command::Check { files } => (config.rehearse(), read_all(files)?, false),
        Command::Sql { execute, file, connect } => {
            let script = match (execute, file) {
                (Some(text), _) => Some(Script::new("<command line>", &text)),
                (_, Some(file)) => Some(Script::from_file(file)?),
                _ if std::io::stdin().is_terminal() => None,
                _ => Some(read_standard_input()?),
            };
            match (script, connect) {
                (Some(script), Some(url)) => {
                    return Remote::connect(&url, &settings, script.base_dir()).await?.execute(&script, format).await;
                }
                (Some(script), None) => (config, vec![script], false),
                (None, url) => return shell::run(config, url, &settings, format).await,
            }
        }
        Command::Init { folder } => return init::write_examples(&folder),
        Command::Serve(options) => return serve(config, &settings, options).await,
        Command::Cluster(member) => return join_cluster(member, memory_limit).await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "freshet", &mut script);
            return output::finish(std::io::stdout().write_all(&script));
        }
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
        () = signals.next() => return Err(stopped_at_once()),
    };
    match outcome {
        Some(result) => result,
        None if is_live => stopped,
        None => Err(interrupted()),
    }
}

async fn serve(config: Config, settings: &[(String, String)], options: server::Options) -> Result<()> {
    let (mut signals, hangups, engine) =
        (Signals::new()?, listen(SignalKind::hangup())?, Engine::open(config.daemon())?);
    let daemon = Daemon::start(&engine, session(&engine, settings)?, options)?;
    tokio::select! {
        () = daemon.run(hangups) => {}
        () = signals.next() => {}
    }
    tokio::select! {
        () = daemon.drain() => Ok(()),
        () = signals.next() => Err(stopped_at_once()),
    }
}

async fn join_cluster(member: Member, memory: usize) -> Result<()> {
    let mut signals = Signals::new()?;
    let options = match member {
        Member::Executor(options) => options,
        Member::Scheduler(options) => {
            return tokio::select! {
                outcome = cluster::scheduler::run(options) => outcome,
                () = signals.next() => Ok(()),
            };
        }
    };
    loop {
        let mut executor = std::pin::pin!(cluster::executor::run(options.clone(), memory));
        tokio::select! {
            biased;
            // It has seen the signal too, and takes its leave. Others take over its tasks.
            () = signals.next() => return tokio::time::timeout(std::time::Duration::from_secs(2), executor).await.unwrap_or(Ok(())),
            outcome = &mut executor => outcome?,
        }
        tracing::warn!("the executor has lost its scheduler, and joins it anew");
    }
}

fn stopped_at_once() -> Error {
    Error::new("stopped at once; what was not committed will be read again")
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
    while let Some(mut rows) = execution.next().await? {
        output::print(&mut rows, format).await?;
    }
    Ok(())
}

fn read_standard_input() -> Result<Script> {
    let mut bytes = Vec::new();
    std::io::stdin().read_to_end(&mut bytes).map_err(|cause| Error::io("read standard input", &cause))?;
    Script::from_bytes("<stdin>", bytes)
}

fn listen(kind: SignalKind) -> Result<Signal> {
    signal(kind).map_err(|cause| Error::io("listen for signals", &cause))
}

struct Signals {
    interrupt: Signal,
    terminate: Signal,
}

impl Signals {
    fn new() -> Result<Self> {
        Ok(Self { interrupt: listen(SignalKind::interrupt())?, terminate: listen(SignalKind::terminate())? })
    }

    async fn next(&mut self) {
        tokio::select! {
            _ = self.interrupt.recv() => {}
            _ = self.terminate.recv() => {}
        }
    }
}
