//! The pages of one leaf column in one row group.

use std::sync::Arc;

use arrow::array::ArrayRef;
use parquet::{
    basic::{Compression, Encoding, EncodingMask, PageType},
    column::{
        page::{CompressedPage, Page},
        writer::ColumnCloseResult,
    },
    errors::Result,
    file::{
        metadata::{ColumnChunkMetaData, ColumnIndexBuilder, OffsetIndexBuilder, PageEncodingStats},
        reader::Length,
    },
};

use super::{
    bounds::{self, Bounds},
    compressor::{Compressor, Respite},
    levels::Levels,
    mismatch,
    pieces::Pieces,
    plan::{Leaf, PAGE_BYTES},
    runs,
    values::{Kind, Values},
};

/// Past this, the chunk's further pages are plain.
const DICTIONARY_BYTES: usize = 1 << 20;
/// A key saves little over a number by then, and whoever reads one page must decode the whole dictionary.
const DICTIONARY_BYTES_OF_NUMBERS: usize = 64 << 10;

#[derive(Default)]
struct OpenPage {
    definition: Vec<u8>,
    repetition: Vec<u8>,
    rows: usize,
    nulls: usize,
}

pub struct Chunk {
    leaf: Leaf,
    open: OpenPage,
    values: Values,
    /// Each with its number of rows.
    pages: Vec<(CompressedPage, usize)>,
    dictionary_page: Option<CompressedPage>,
    compressed_size: usize,
    respite: Respite,
    bounds: Option<Bounds>,
    nulls: usize,
    page_bounds: ColumnIndexBuilder,
}

impl Chunk {
    pub fn new(leaf: &Leaf) -> Self {
        Self {
            leaf: leaf.clone(),
            open: OpenPage::default(),
            values: Values::new(leaf.kind, leaf.with_dictionary),
            pages: Vec::new(),
            dictionary_page: None,
            compressed_size: 0,
            respite: Respite::default(),
            bounds: None,
            nulls: 0,
            page_bounds: ColumnIndexBuilder::new(leaf.column.physical_type()),
        }
    }

    pub fn push(&mut self, values: &ArrayRef, levels: &Levels, rows: usize) -> Result<()> {
        let column = &self.leaf.column;
        if (column.max_def_level(), column.max_rep_level()) != (levels.present.into(), levels.lists.into()) {
            return Err(mismatch());
        }
        self.values.push(values);
        self.open.definition.extend(&levels.definition);
        self.open.repetition.extend(&levels.repetition);
        self.open.rows += rows;
        self.open.nulls += levels.definition.len() - values.len();
        Ok(())
    }

    fn dictionary_size(&self) -> usize {
        self.values.dictionary.as_ref().map_or(0, |dictionary| dictionary.page().len())
    }

    fn dictionary_is_full(&self) -> bool {
        let is_number = matches!(self.leaf.kind, Kind::FourBytes | Kind::EightBytes);
        self.dictionary_size() >= if is_number { DICTIONARY_BYTES_OF_NUMBERS } else { DICTIONARY_BYTES }
    }

    pub fn size(&self) -> usize {
        self.compressed_size + self.values.size() + self.dictionary_size()
    }

    pub fn memory(&self) -> usize {
        let levels = self.open.definition.capacity() + self.open.repetition.capacity();
        let descriptions = self.pages.capacity() * size_of::<(CompressedPage, usize)>();
        self.compressed_size + self.values.memory() + levels + descriptions
    }

    pub fn page_is_full(&self, page_rows: usize) -> bool {
        self.open.rows >= page_rows
            || self.values.size().max(self.open.definition.len()) >= PAGE_BYTES
            || self.dictionary_is_full()
    }

    pub fn end_page(&mut self, compressor: &mut Compressor) -> Result<()> {
        if self.open.rows == 0 {
            return Ok(());
        }
        self.values.end_trial();
        if self.leaf.with_bounds {
            self.note_bounds();
        }
        let Self { leaf, open, values, respite, .. } = self;
        let (num_values, encoding) = (u32::try_from(open.definition.len())?, values.encoding());
        let fill = |page: &mut Vec<u8>| {
            write_levels(&open.repetition, leaf.column.max_rep_level(), page);
            write_levels(&open.definition, leaf.column.max_def_level(), page);
            values.encode(page)
        };
        let page = compressor.page(respite, fill, |buf| Page::DataPage {
            buf,
            num_values,
            encoding,
            def_level_encoding: Encoding::RLE,
            rep_level_encoding: Encoding::RLE,
            statistics: None,
        })?;
        self.compressed_size += page.compressed_size();
        self.pages.push((page, std::mem::take(&mut open.rows)));
        self.nulls += std::mem::take(&mut open.nulls);
        values.clear();
        open.definition.clear();
        open.repetition.clear();
        if self.dictionary_is_full() { self.end_dictionary(compressor) } else { Ok(()) }
    }

    fn note_bounds(&mut self) {
        let (kind, of_page) = (self.leaf.kind, self.values.bounds());
        let [least, greatest] = of_page.as_ref().map(|bounds| bounds::shortened(kind, bounds)).unwrap_or_default();
        self.page_bounds.append(of_page.is_none(), least, greatest, self.open.nulls as i64);
        self.bounds = bounds::of(kind, self.bounds.iter().chain(&of_page).flatten().map(Vec::as_slice));
    }

    fn end_dictionary(&mut self, compressor: &mut Compressor) -> Result<()> {
        let Some(dictionary) = self.values.dictionary.take() else { return Ok(()) };
        let num_values = dictionary.count() as u32;
        let describe = |buf| Page::DictionaryPage { buf, num_values, encoding: Encoding::PLAIN, is_sorted: false };
        let page = compressor.page(&mut Respite::default(), |_| dictionary.page(), describe)?;
        self.compressed_size += page.compressed_size();
        self.dictionary_page = Some(page);
        Ok(())
    }

    /// Its bytes, and their description with offsets that count from the first.
    pub fn close(mut self, compressor: &mut Compressor) -> Result<(Pieces, ColumnCloseResult)> {
        self.end_page(compressor)?;
        self.end_dictionary(compressor)?;
        let mut bytes = Pieces::default();
        let (mut places, mut counts) = (OffsetIndexBuilder::new(), Vec::<PageEncodingStats>::new());
        let (mut rows, mut slots, mut uncompressed_size) = (0, 0, 0);
        let dictionary_offset = self.dictionary_page.as_ref().map(|_| 0);
        for (page, page_rows) in self.dictionary_page.map(|page| (page, 0)).into_iter().chain(self.pages) {
            let (page_type, encoding) = (page.page_type(), page.encoding());
            match counts.last_mut() {
                Some(last) if (last.page_type, last.encoding) == (page_type, encoding) => last.count += 1,
                _ => counts.push(PageEncodingStats { page_type, encoding, count: 1 }),
            }
            let written = bytes.push(page)?;
            uncompressed_size += written.uncompressed_size as i64;
            if page_type == PageType::DATA_PAGE {
                places.append_row_count(page_rows as i64);
                places.append_offset_and_size(written.offset as i64, i32::try_from(written.compressed_size)?);
                (rows, slots) = (rows + page_rows as u64, slots + i64::from(written.num_values));
            }
        }
        let places = places.build();
        let encodings = counts.iter().map(|count| &count.encoding).chain([&Encoding::RLE]);
        let mut metadata = ColumnChunkMetaData::builder(Arc::clone(&self.leaf.column))
            .set_compression(Compression::SNAPPY)
            .set_encodings_mask(EncodingMask::new_from_encodings(encodings))
            .set_page_encoding_stats(counts)
            .set_total_compressed_size(bytes.len() as i64)
            .set_total_uncompressed_size(uncompressed_size)
            .set_num_values(slots)
            .set_dictionary_page_offset(dictionary_offset)
            .set_data_page_offset(places.page_locations().first().map_or(0, |first| first.offset));
        if self.leaf.with_bounds {
            metadata =
                metadata.set_statistics(bounds::statistics(self.leaf.kind, self.bounds.as_ref(), self.nulls as u64));
        }
        let description = ColumnCloseResult {
            bytes_written: bytes.len(),
            rows_written: rows,
            metadata: metadata.build()?,
            bloom_filter: None,
            column_index: self.leaf.with_bounds.then(|| self.page_bounds.build()).transpose()?,
            offset_index: Some(places),
        };
        Ok((bytes, description))
    }
}

fn write_levels(levels: &[u8], highest: i16, page: &mut Vec<u8>) {
    if highest > 0 {
        let start = page.len();
        page.extend(0_u32.to_le_bytes());
        runs::encode(levels, runs::width(highest as u32), page);
        let length = (page.len() - start - size_of::<u32>()) as u32;
        page[start..][..size_of::<u32>()].copy_from_slice(&length.to_le_bytes());
    }
}
