//! The interactive shell.

use freshet_api::{Error, Result};
use rustyline::{DefaultEditor, error::ReadlineError};

use super::{Signals, execute, interrupted, log, output::Format, session};
use crate::{Config, Engine, Script, sql::ends_statement};

pub async fn run(config: Config, settings: &[(String, String)], format: Format) -> Result<()> {
    let engine = Engine::open(config)?;
    let mut session = session(&engine, settings)?;
    let mut editor = DefaultEditor::new().map_err(terminal_error)?;
    tracing::info!("Freshet {}. End each statement with a semicolon; leave with Ctrl-D.", env!("CARGO_PKG_VERSION"));
    while let Some(text) = tokio::task::block_in_place(|| read_statement(&mut editor))? {
        log::forget_warnings();
        let (script, mut signals, progress) =
            (Script::new("<shell>", &text), Signals::new()?, log::show_progress(&engine));
        let result = tokio::select! {
            result = execute(&mut session, &script, format) => result,
            _ = signals.interrupt.recv() => Err(interrupted()),
            _ = signals.terminate.recv() => break,
        };
        engine.stop_pipelines().await;
        drop(progress);
        log::clear_progress();
        if let Err(error) = result {
            tracing::error!("{error}");
        }
    }
    engine.stop();
    engine.wait().await
}

fn terminal_error(cause: ReadlineError) -> Error {
    Error::new(format!("cannot use the terminal: {cause}")).hint("give the statements with -e or -f")
}

/// `None` when the user leaves.
fn read_statement(editor: &mut DefaultEditor) -> Result<Option<String>> {
    let mut text = String::new();
    while !ends_statement(&text) {
        match editor.readline(if text.is_empty() { "freshet> " } else { "       > " }) {
            Ok(line) if text.is_empty() && ["exit", "quit", r"\q"].contains(&line.trim().trim_end_matches(';')) => {
                return Ok(None);
            }
            Ok(line) if text.is_empty() && line.trim().is_empty() => {}
            Ok(line) => text += &(line + "\n"),
            Err(ReadlineError::Interrupted) => text.clear(),
            Err(ReadlineError::Eof) => return Ok(None),
            Err(cause) => return Err(terminal_error(cause)),
        }
    }
    editor.add_history_entry(text.trim_end()).map_err(terminal_error)?;
    Ok(Some(text))
}
