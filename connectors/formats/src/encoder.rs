//! Arrow rows to messages, in the formats that can be written.

use arrow::{array::RecordBatch, datatypes::Fields};
use freshet_api::{Error, Options, Result, options::units, types};

use crate::{
    FormatKind,
    json::write::{Members, Unwritable},
    options::{self, FORMAT, SCHEMA_INCLUDE},
};

#[derive(Clone, Copy, Debug)]
pub struct Encoder {
    is_envelope: bool,
    /// What stands between a timestamp's date and its time.
    separator: u8,
}

impl Encoder {
    pub fn new(kind: FormatKind, options: &Options) -> Result<Self> {
        if !matches!(kind, FormatKind::Json | FormatKind::Debezium) {
            return Err(Error::new(format!("the format '{}' cannot be written", kind.name()))
                .hint("use 'json' or 'debezium-json'")
                .at(options.span_of(&FORMAT)));
        }
        options.optional(&SCHEMA_INCLUDE, |text| match units::flag(text)? {
            true => Err("'false', since messages are written without a schema".into()),
            false => Ok(()),
        })?;
        let separator = options::value(options, (kind.name(), options::TIMESTAMPS), |text| {
            units::choice(text, &[("SQL", b' '), ("ISO-8601", b'T')])
        })?;
        Ok(Self { is_envelope: kind.is_envelope(), separator: separator.unwrap_or(b' ') })
    }

    /// Refuses columns whose values could not be written.
    pub fn check(&self, columns: &Fields) -> Result<()> {
        self.rows(&RecordBatch::new_empty(types::schema(&types::relaxed(columns)))).map(drop)
    }

    /// Prepares to write `rows`, which have stored types.
    pub fn rows<'a>(&self, rows: &'a RecordBatch) -> Result<RowEncoder<'a>> {
        let members = Members::new(rows.schema_ref().fields(), rows.columns(), self.separator).map_err(refusal)?;
        Ok(RowEncoder { members, is_envelope: self.is_envelope })
    }
}

/// Appends the messages for the rows of one batch to a buffer.
pub struct RowEncoder<'a> {
    members: Members<'a>,
    is_envelope: bool,
}

impl RowEncoder<'_> {
    pub fn insert(&self, row: usize, out: &mut Vec<u8>) -> Result<()> {
        match self.is_envelope {
            true => self.between(br#"{"before":null,"after":"#, row, br#","op":"c"}"#, out),
            false => self.between(b"", row, b"", out),
        }
    }

    /// Only an envelope can say this.
    pub fn delete(&self, row: usize, out: &mut Vec<u8>) -> Result<()> {
        match self.is_envelope {
            true => self.between(br#"{"before":"#, row, br#","after":null,"op":"d"}"#, out),
            false => Err(Error::internal("a delete in the format 'json'")),
        }
    }

    /// Bytes that are the same for equal rows, even if one of them has more columns, which are NULL.
    pub fn identity(&self, row: usize, out: &mut Vec<u8>) -> Result<()> {
        self.members.write_values(row, out).map_err(refusal)
    }

    fn between(&self, start: &[u8], row: usize, end: &[u8], out: &mut Vec<u8>) -> Result<()> {
        out.extend_from_slice(start);
        self.members.write(row, out).map_err(refusal)?;
        out.extend_from_slice(end);
        Ok(())
    }
}

fn refusal(Unwritable { column, reason }: Unwritable) -> Error {
    Error::new(format!("the column `{column}` cannot be written as JSON: {reason}"))
        .hint("convert it or leave it out in the query")
}
