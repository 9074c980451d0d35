//! Result rows on standard output.

use std::{
    io::{self, Write},
    sync::Arc,
};

use arrow::{
    array::{ArrayRef, RecordBatch, StringArray},
    util::pretty::pretty_format_batches,
};
use freshet_api::{Error, Result, types::render::json_rows};

use super::log;
use crate::Rows;

/// A table's widths come from its rows, so a long result is printed as several.
const ROWS_PER_TABLE: usize = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Table,
    Csv,
    /// One object per line
    Json,
}

/// A reader that has seen enough, such as `head`, is no failure.
pub fn finish(written: io::Result<()>) -> Result<()> {
    match written {
        Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => Err(Error::io("write to standard output", &cause)),
        _ => Ok(()),
    }
}

/// Returns whether anyone still reads.
fn emit(text: &str) -> Result<bool> {
    let written = log::above_progress(|| io::stdout().lock().write_all(text.as_bytes()));
    let is_read = written.is_ok();
    finish(written).map(|()| is_read)
}

/// A result, of this process or of a daemon.
pub trait Printable {
    fn columns(&self) -> &[String];

    /// Some more rows, each as its cells' text.
    async fn cells(&mut self) -> Result<Option<Vec<Vec<Option<String>>>>>;

    /// Some more rows, each as a JSON object.
    async fn objects(&mut self) -> Result<Option<Vec<String>>>;
}

impl Printable for Rows {
    fn columns(&self) -> &[String] {
        self.columns()
    }

    async fn cells(&mut self) -> Result<Option<Vec<Vec<Option<String>>>>> {
        self.next().await
    }

    async fn objects(&mut self) -> Result<Option<Vec<String>>> {
        Ok(self.next_batch().await?.as_ref().map(json_rows).transpose()?)
    }
}

pub async fn print(rows: &mut impl Printable, format: Format) -> Result<()> {
    match format {
        Format::Json => {
            while let Some(objects) = rows.objects().await?
                && emit(&objects.into_iter().map(|row| row + "\n").collect::<String>())?
            {}
        }
        Format::Csv => {
            let mut text = csv_line(rows.columns().iter().map(|name| Some(name.as_str())));
            while let Some(cells) = rows.cells().await? {
                text.extend(cells.iter().map(|row| csv_line(row.iter().map(Option::as_deref))));
                if !emit(&std::mem::take(&mut text))? {
                    break;
                }
            }
            emit(&text)?;
        }
        Format::Table => {
            let (mut gathered, mut is_first) = (Vec::new(), true);
            while let Some(cells) = rows.cells().await.or_else(|error| match gathered.is_empty() {
                true => Err(error),
                false => emit(&table(rows.columns(), &gathered)?).and(Err(error)),
            })? {
                gathered.extend(cells);
                if gathered.len() >= ROWS_PER_TABLE {
                    is_first = false;
                    if !emit(&table(rows.columns(), &std::mem::take(&mut gathered))?)? {
                        break;
                    }
                }
            }
            if is_first || !gathered.is_empty() {
                emit(&table(rows.columns(), &gathered)?)?;
            }
        }
    }
    Ok(())
}

/// NULL is an empty cell, and an empty string is `""`.
fn csv_line<'a>(cells: impl Iterator<Item = Option<&'a str>>) -> String {
    let quote = |text: &str| match text.is_empty() || text.contains([',', '"', '\n', '\r']) {
        true => format!("\"{}\"", text.replace('"', "\"\"")),
        false => text.to_owned(),
    };
    cells.map(|cell| cell.map(quote).unwrap_or_default()).collect::<Vec<_>>().join(",") + "\n"
}

fn table(columns: &[String], rows: &[Vec<Option<String>>]) -> Result<String> {
    let column = |(index, name): (usize, &String)| {
        let cells = rows.iter().map(|row| log::printable(row[index].as_deref().unwrap_or("NULL")));
        (log::printable(name), Arc::new(StringArray::from_iter_values(cells)) as ArrayRef)
    };
    if columns.is_empty() {
        return Ok(String::new());
    }
    Ok(format!("{}\n", pretty_format_batches(&[RecordBatch::try_from_iter(columns.iter().enumerate().map(column))?])?))
}
