//! Encodes rows as Parquet.
//!
//! The `parquet` crate writes the headers, indexes and footer. It also encodes the rarer types and codecs. The pages of
//! common types are our own, since the crate gathers, compares and counts one value at a time.

mod bounds;
mod chunk;
mod compressor;
mod dictionary;
mod levels;
mod pieces;
mod plan;
mod runs;
#[cfg(test)]
mod tests;
mod values;

use std::{io::Write, sync::Arc};

use arrow::{
    array::{Array, ArrayRef, RecordBatch},
    datatypes::{Field, SchemaRef},
};
use parquet::{
    arrow::arrow_writer::{ArrowColumnWriter, ArrowRowGroupWriterFactory, compute_leaves},
    errors::{ParquetError, Result},
    file::{metadata::ParquetMetaData, writer::SerializedFileWriter},
};

pub use self::plan::has_statistics;
use self::{
    chunk::Chunk,
    compressor::Compressor,
    plan::{FieldPlan, PAGE_BYTES},
};
use crate::write::Layout;

pub struct Encoder<W: Write> {
    file: SerializedFileWriter<W>,
    schema: SchemaRef,
    plans: Vec<FieldPlan>,
    page_rows: usize,
    row_group: Option<RowGroup>,
}

struct RowGroup {
    columns: Vec<Column>,
    compressor: Compressor,
}

/// The leaves of one field.
enum Column {
    Own(Vec<Chunk>),
    Library(Vec<ArrowColumnWriter>),
}

fn mismatch() -> ParquetError {
    ParquetError::General("the rows do not fit the file's schema".into())
}

impl<W: Write + Send> Encoder<W> {
    /// For a file that will start with `rows`.
    pub fn new(out: W, rows: &RecordBatch, layout: &Layout) -> Result<Self> {
        let (stored, footer) = layout.style.describe(rows.schema_ref())?;
        let (plans, properties) = plan::plan(rows, &stored, layout);
        let properties = properties.set_key_value_metadata(Some(footer).filter(|footer| !footer.is_empty()));
        let file = SerializedFileWriter::new(out, stored.root_schema_ptr(), Arc::new(properties.build()))?;
        Ok(Self { file, schema: rows.schema(), plans, page_rows: layout.page_rows, row_group: None })
    }

    pub fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    /// What is written of the row groups that have ended.
    pub fn file(&self) -> &SerializedFileWriter<W> {
        &self.file
    }

    pub fn out(&mut self) -> &mut W {
        self.file.inner_mut()
    }

    fn sum(&self, own: fn(&Chunk) -> usize, library: fn(&ArrowColumnWriter) -> usize) -> usize {
        let of_column = |column: &Column| match column {
            Column::Own(leaves) => leaves.iter().map(own).sum::<usize>(),
            Column::Library(leaves) => leaves.iter().map(library).sum(),
        };
        self.row_group.iter().flat_map(|group| &group.columns).map(of_column).sum()
    }

    /// What the open row group takes in memory.
    pub fn memory(&self) -> usize {
        let shared = self.row_group.as_ref().map_or(0, |group| group.compressor.memory());
        shared + self.sum(Chunk::memory, ArrowColumnWriter::memory_size)
    }

    /// About how large the file would be if it ended now.
    pub fn size(&self) -> usize {
        self.file.bytes_written() + self.sum(Chunk::size, ArrowColumnWriter::get_estimated_total_bytes)
    }

    fn begin_row_group(&self) -> Result<RowGroup> {
        let mut writers = Vec::new();
        if self.plans.iter().any(|plan| matches!(plan, FieldPlan::Library(_))) {
            let factory = ArrowRowGroupWriterFactory::new(&self.file, Arc::clone(&self.schema));
            writers = factory.create_column_writers(self.file.flushed_row_groups().len())?;
        }
        let mut writers = writers.into_iter();
        let columns = self.plans.iter().map(|plan| match plan {
            FieldPlan::Library(leaves) => Column::Library(writers.by_ref().take(*leaves).collect()),
            FieldPlan::Own(leaves) => {
                writers.by_ref().take(leaves.len()).for_each(drop);
                Column::Own(leaves.iter().map(Chunk::new).collect())
            }
        });
        Ok(RowGroup { columns: columns.collect(), compressor: Compressor::default() })
    }

    pub fn write(&mut self, rows: &RecordBatch) -> Result<()> {
        if rows.num_rows() == 0 {
            return Ok(());
        }
        if rows.num_columns() != self.plans.len() {
            return Err(mismatch());
        }
        let group = self.row_group.take().map_or_else(|| self.begin_row_group(), Ok)?;
        let RowGroup { columns, compressor } = self.row_group.insert(group);
        for ((column, field), values) in columns.iter_mut().zip(self.schema.fields()).zip(rows.columns()) {
            match column {
                Column::Own(leaves) => write_own(leaves, field, values, self.page_rows, compressor)?,
                Column::Library(leaves) => {
                    let parts = compute_leaves(field, values)?;
                    leaves.iter_mut().zip(&parts).try_for_each(|(leaf, part)| leaf.write(part))?;
                }
            }
        }
        Ok(())
    }

    pub fn end_row_group(&mut self) -> Result<()> {
        let Some(RowGroup { columns, mut compressor }) = self.row_group.take() else { return Ok(()) };
        let mut group = self.file.next_row_group()?;
        for (column, plan) in columns.into_iter().zip(&mut self.plans) {
            match (column, plan) {
                (Column::Own(chunks), FieldPlan::Own(leaves)) => {
                    for (chunk, leaf) in chunks.into_iter().zip(leaves) {
                        let (bytes, description) = chunk.close(&mut compressor)?;
                        leaf.with_dictionary &= description.metadata.dictionary_page_offset().is_some();
                        group.append_column(&bytes, description)?;
                    }
                }
                (Column::Library(leaves), _) => {
                    leaves.into_iter().try_for_each(|leaf| leaf.close()?.append_to_row_group(&mut group))?;
                }
                (Column::Own(_), FieldPlan::Library(_)) => return Err(mismatch()),
            }
        }
        group.close().map(drop)
    }

    pub fn finish(&mut self) -> Result<ParquetMetaData> {
        self.end_row_group()?;
        self.file.finish()
    }
}

/// Adds values in pieces of about a page at most, since a page can end only after one.
fn write_own(
    leaves: &mut [Chunk],
    field: &Field,
    values: &ArrayRef,
    page_rows: usize,
    compressor: &mut Compressor,
) -> Result<()> {
    let pages = values.to_data().get_slice_memory_size()?.div_ceil(PAGE_BYTES * leaves.len().max(1));
    let step = values.len().div_ceil(pages.max(1)).min(page_rows);
    for start in (0..values.len()).step_by(step) {
        let (piece, mut leaves) = (values.slice(start, step.min(values.len() - start)), leaves.iter_mut());
        levels::shred(field, &piece, &mut |present, levels| {
            let leaf = leaves.next().ok_or_else(mismatch)?;
            leaf.push(present, levels, piece.len())?;
            if leaf.page_is_full(page_rows) { leaf.end_page(compressor) } else { Ok(()) }
        })?;
    }
    Ok(())
}
