//! The interactive shell.

use std::path::PathBuf;

use freshet_api::{Error, Result};
use rustyline::{
    Editor, Helper,
    completion::Completer,
    error::ReadlineError,
    highlight::Highlighter,
    hint::Hinter,
    history::FileHistory,
    validate::{ValidationContext, ValidationResult, Validator},
};

use super::{Signals, execute, interrupted, log, output::Format, remote::Remote, session};
use crate::{
    Config, Engine, Script, Session,
    sql::{ends_statement, has_secret},
};

const REMEMBERED: usize = 1000;

/// Enter starts a new line until the statement has its semicolon, and all its lines stay editable.
struct Statements;

impl Validator for Statements {
    fn validate(&self, context: &mut ValidationContext) -> rustyline::Result<ValidationResult> {
        let text = context.input();
        let is_whole = text.trim().is_empty() || is_farewell(text) || ends_statement(text);
        Ok(if is_whole { ValidationResult::Valid(None) } else { ValidationResult::Incomplete })
    }
}

impl Completer for Statements {
    type Candidate = String;
}

impl Hinter for Statements {
    type Hint = String;
}

impl Highlighter for Statements {}

impl Helper for Statements {}

fn is_farewell(text: &str) -> bool {
    ["exit", "quit", r"\q"].contains(&text.trim().trim_end_matches(';'))
}

struct Prompt {
    editor: Editor<Statements, FileHistory>,
    history: Option<PathBuf>,
}

fn terminal_error(cause: ReadlineError) -> Error {
    Error::new(format!("cannot use the terminal: {cause}")).hint("give the statements with -e or -f")
}

impl Prompt {
    fn new() -> Result<Self> {
        let config = rustyline::Config::builder().max_history_size(REMEMBERED).map_err(terminal_error)?.build();
        let mut editor = Editor::with_config(config).map_err(terminal_error)?;
        editor.set_helper(Some(Statements));
        let state = std::env::var_os("XDG_STATE_HOME")
            .map(PathBuf::from)
            .or_else(|| Some(std::env::home_dir()?.join(".local/state")));
        let folder = state.map(|state| state.join("freshet")).filter(|folder| std::fs::create_dir_all(folder).is_ok());
        let history = folder.map(|folder| folder.join("history"));
        history.iter().for_each(|file| drop(editor.load_history(file)));
        tracing::info!(
            "Freshet {}. End each statement with a semicolon; leave with Ctrl-D.",
            env!("CARGO_PKG_VERSION")
        );
        Ok(Self { editor, history })
    }

    /// `None` when the user leaves. A statement with a password in it is not remembered.
    fn read(&mut self) -> Result<Option<Script>> {
        let text = loop {
            match tokio::task::block_in_place(|| self.editor.readline("freshet> ")) {
                Ok(text) if is_farewell(&text) => return Ok(None),
                Ok(text) if !text.trim().is_empty() => break text,
                Ok(_) | Err(ReadlineError::Interrupted) => {}
                Err(ReadlineError::Eof) => return Ok(None),
                Err(cause) => return Err(terminal_error(cause)),
            }
        };
        if !has_secret(&text) {
            self.editor.add_history_entry(text.trim_end()).map_err(terminal_error)?;
            if let Some(Err(cause)) = self.history.as_ref().map(|file| self.editor.append_history(file)) {
                tracing::warn!("the history is not kept: {cause}");
                self.history = None;
            }
        }
        log::forget_warnings();
        Ok(Some(Script::new("<shell>", &text)))
    }
}

pub async fn run(config: Config, url: Option<String>, settings: &[(String, String)], format: Format) -> Result<()> {
    if let Some(url) = url {
        return on_daemon(Remote::connect(&url, settings, Script::new("", "").base_dir()).await?, format).await;
    }
    let engine = Engine::open(config)?;
    in_process(&engine, session(&engine, settings)?, format).await?;
    engine.stop();
    engine.wait().await
}

/// It ends with its connection, since a new one would have lost its settings.
async fn on_daemon(remote: Remote, format: Format) -> Result<()> {
    let mut prompt = Prompt::new()?;
    while let Some(script) = prompt.read()? {
        match remote.execute(&script, format).await {
            Err(error) if remote.is_closed() => return Err(error),
            outcome => outcome.unwrap_or_else(|error| tracing::error!("{error}")),
        }
    }
    Ok(())
}

async fn in_process(engine: &Engine, mut session: Session, format: Format) -> Result<()> {
    let mut prompt = Prompt::new()?;
    while let Some(script) = prompt.read()? {
        let (mut signals, progress) = (Signals::new()?, log::show_progress(engine));
        let result = tokio::select! {
            result = execute(&mut session, &script, format) => result,
            _ = signals.interrupt.recv() => Err(interrupted()),
            _ = signals.terminate.recv() => break,
        };
        engine.stop_pipelines().await;
        drop(progress);
        log::clear_progress();
        result.unwrap_or_else(|error| tracing::error!("{error}"));
    }
    Ok(())
}
