//! The `parquet` crate's reader and its own writer are the oracles.

use arrow::{
    array::*,
    buffer::{NullBuffer, OffsetBuffer},
    compute::concat_batches,
    datatypes::DataType,
};
use bytes::Bytes;
use object_store::memory::InMemory;
use parquet::{
    arrow::{
        ArrowWriter,
        arrow_reader::{
            ArrowReaderOptions, ParquetRecordBatchReaderBuilder, RowSelector, statistics::StatisticsConverter,
        },
    },
    basic::{Compression, Encoding},
    file::metadata::PageIndexPolicy,
};
use proptest::{prelude::*, test_runner::RngSeed};

use super::*;
use crate::style::Plain;

struct Dice(u64);

impl Dice {
    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(1);
        twox_hash::XxHash64::oneshot(0, &self.0.to_le_bytes())
    }

    fn below(&mut self, end: usize) -> usize {
        self.next() as usize % end
    }

    /// With few or many distinct ones, in short or long runs.
    fn numbers(&mut self, count: usize) -> Vec<i64> {
        let (distinct, run) = ([1, 2, 9, 300, usize::MAX][self.below(5)], [1, 1, 10, 100][self.below(4)]);
        let mut number = 0;
        let next = |_| {
            if self.below(run) == 0 {
                number = Self(self.below(distinct) as u64).next() as i64;
            }
            number
        };
        (0..count).map(next).collect()
    }

    fn field(&mut self, name: &str, rows: usize, depth: usize) -> (Arc<Field>, ArrayRef) {
        let share = [0, 0, 1, 50, 100][self.below(5)];
        // What lies under a null stays, as it does after a kernel.
        let nulls: NullBuffer = self.numbers(rows).iter().map(|number| number.unsigned_abs() % 100 >= share).collect();
        let values = self.values(rows, depth).to_data().into_builder().nulls(Some(nulls)).build().unwrap();
        (Arc::new(Field::new(name, values.data_type().clone(), share > 0 || self.below(2) == 0)), make_array(values))
    }

    fn values(&mut self, rows: usize, depth: usize) -> ArrayRef {
        let numbers = self.numbers(rows).into_iter();
        let decimals = |digits: u8| {
            let values = numbers.clone().map(|number| i128::from(number) % 10_i128.pow(digits.into()));
            Arc::new(Decimal128Array::from_iter_values(values).with_precision_and_scale(digits, 1).unwrap())
        };
        let offsets = OffsetBuffer::<i32>::from_lengths(numbers.clone().map(|number| number as usize % 4));
        let items = offsets[rows] as usize;
        match self.below(if depth == 0 { 13 } else { 22 }) {
            0 => Arc::new(numbers.map(|number| Some(number % 2 == 0)).collect::<BooleanArray>()),
            1 => Arc::new(Int16Array::from_iter_values(numbers.map(|number| number as i16))),
            2 => Arc::new(Int32Array::from_iter_values(numbers.map(|number| number as i32))),
            3 => Arc::new(Int64Array::from_iter_values(numbers)),
            4 => Arc::new(Float32Array::from_iter_values(numbers.map(|number| f32::from_bits(number as u32)))),
            5 => Arc::new(Float64Array::from_iter_values(numbers.map(|number| f64::from_bits(number as u64)))),
            6 => Arc::new(Date32Array::from_iter_values(numbers.map(|number| number as i32))),
            7 => Arc::new(TimestampMicrosecondArray::from_iter_values(numbers).with_timezone("UTC")),
            8 | 9 => decimals([1, 5, 9, 10, 18, 19, 38][self.below(7)]),
            10 => Arc::new(BinaryArray::from_iter_values(numbers.map(|number| pieces(number, &[&[0], &[1], &[254]])))),
            11 | 12 => Arc::new(StringArray::from_iter_values(numbers.map(text))),
            13..16 => {
                let parts = (0..=self.below(3)).map(|part| self.field(&format!("f{part}"), rows, depth - 1));
                Arc::new(StructArray::from(parts.collect::<Vec<_>>()))
            }
            16..20 => {
                let (item, values) = self.field("element", items, depth - 1);
                Arc::new(ListArray::new(item, offsets, values, None))
            }
            _ => {
                let keys: ArrayRef = Arc::new(StringArray::from_iter_values(self.numbers(items).into_iter().map(text)));
                let key = Arc::new(Field::new("key", DataType::Utf8, false));
                let entries = StructArray::from(vec![(key, keys), self.field("value", items, depth - 1)]);
                let entry = Arc::new(Field::new("key_value", entries.data_type().clone(), false));
                Arc::new(MapArray::new(entry, offsets, entries, None, false))
            }
        }
    }
}

fn pieces(seed: i64, choices: &[&[u8]]) -> Vec<u8> {
    let mut dice = Dice(seed as u64);
    let count = [0, 1, 2, 7, 8, 9, 30, 70][dice.below(8)];
    (0..count).flat_map(|_| choices[dice.below(choices.len())].iter().copied()).collect()
}

fn text(seed: i64) -> String {
    String::from_utf8(pieces(seed, &["\0", "a", "a", "b", "é", "電"].map(str::as_bytes))).unwrap()
}

fn encoder(rows: &RecordBatch, page_rows: usize) -> Encoder<Vec<u8>> {
    let layout = Layout::new(Arc::new(InMemory::new()), Arc::new(Plain), Compression::SNAPPY);
    Encoder::new(Vec::new(), rows, &Layout { page_rows, ..layout }).unwrap()
}

fn finish(mut encoder: Encoder<Vec<u8>>) -> Bytes {
    encoder.finish().unwrap();
    std::mem::take(encoder.out()).into()
}

fn open(file: &Bytes) -> ParquetRecordBatchReaderBuilder<Bytes> {
    let options = ArrowReaderOptions::new().with_page_index_policy(PageIndexPolicy::Optional);
    ParquetRecordBatchReaderBuilder::try_new_with_options(file.clone(), options).unwrap()
}

fn read(file: &Bytes, start: usize, count: usize) -> RecordBatch {
    let reader = open(file).with_row_selection(vec![RowSelector::skip(start), RowSelector::select(count)].into());
    let schema = Arc::clone(reader.schema());
    concat_batches(&schema, &reader.build().unwrap().map(Result::unwrap).collect::<Vec<_>>()).unwrap()
}

/// The least value, the greatest and the number of nulls, as the library would store them for one row group.
fn expected_bounds(rows: &RecordBatch) -> (ArrayRef, ArrayRef, UInt64Array) {
    let mut writer = ArrowWriter::try_new(Vec::new(), rows.schema(), None).unwrap();
    writer.write(rows).unwrap();
    stored_bounds(&writer.finish().unwrap(), rows.schema_ref(), 0)
}

fn stored_bounds(file: &ParquetMetaData, schema: &SchemaRef, group: usize) -> (ArrayRef, ArrayRef, UInt64Array) {
    let (stored, group) = (file.file_metadata().schema_descr(), || [file.row_group(group)]);
    let column = StatisticsConverter::try_new(schema.field(0).name(), schema, stored).unwrap();
    let nulls = column.row_group_null_counts(group()).unwrap();
    (column.row_group_mins(group()).unwrap(), column.row_group_maxes(group()).unwrap(), nulls)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 200, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn any_rows_are_read_back_whole_and_from_the_middle(seed: u64, count in 1_usize..1400, page_rows in 1_usize..1500) {
        let mut dice = Dice(seed);
        let columns: Vec<_> = (0..3).map(|number| dice.field(&format!("c{number}"), count, 3)).collect();
        let rows = RecordBatch::from(StructArray::from(columns));
        let (mut encoder, mut done) = (encoder(&rows, page_rows), 0);
        while done < count {
            let more = (1 + dice.below(count)).min(count - done);
            encoder.write(&rows.slice(done, more)).unwrap();
            done += more;
            if dice.below(4) == 0 {
                encoder.end_row_group().unwrap();
            }
        }
        let (file, start) = (finish(encoder), dice.below(count));
        for (start, count) in [(0, count), (start, 1 + dice.below(count - start))] {
            let (found, expected) = (read(&file, start, count), rows.slice(start, count));
            prop_assert_eq!(found.columns(), expected.columns());
        }
    }

    #[test]
    fn chunks_and_pages_have_the_bounds_of_their_values(seed: u64, count in 1_usize..500, page_rows in 40_usize..300) {
        let rows = RecordBatch::from(StructArray::from(vec![Dice(seed).field("c", count, 0)]));
        let mut encoder = encoder(&rows, page_rows);
        encoder.write(&rows).unwrap();
        let file = Arc::clone(open(&finish(encoder)).metadata());
        if !has_statistics(rows.column(0).data_type()) {
            prop_assert!(file.row_group(0).column(0).statistics().is_none());
            return Ok(());
        }
        prop_assert_eq!(stored_bounds(&file, rows.schema_ref(), 0), expected_bounds(&rows));
        let (values, places) = (file.column_index().unwrap(), file.offset_index().unwrap());
        let column = StatisticsConverter::try_new("c", rows.schema_ref(), file.file_metadata().schema_descr()).unwrap();
        let least = column.data_page_mins(values, places, &[0]).unwrap();
        let greatest = column.data_page_maxes(values, places, &[0]).unwrap();
        let nulls = column.data_page_null_counts(values, places, &[0]).unwrap();
        let pages = places[0][0].page_locations().iter().map(|page| page.first_row_index as usize);
        let starts: Vec<_> = pages.chain([count]).collect();
        for (page, ends) in starts.windows(2).enumerate() {
            let found = (least.slice(page, 1), greatest.slice(page, 1), nulls.slice(page, 1));
            prop_assert_eq!(found, expected_bounds(&rows.slice(ends[0], ends[1] - ends[0])));
        }
    }
}

fn texts(values: impl IntoIterator<Item = String>) -> RecordBatch {
    RecordBatch::try_from_iter([("c", Arc::new(StringArray::from_iter_values(values)) as ArrayRef)]).unwrap()
}

#[test]
fn a_full_dictionary_gives_way_to_plain_pages_of_a_bounded_size() {
    let rows = texts((0..40_000).map(|number: i32| format!("{:0100}", (number - 2000).max(0))));
    let mut encoder = encoder(&rows, usize::MAX);
    encoder.write(&rows).unwrap();
    let file = finish(encoder);
    assert_eq!(read(&file, 0, 40_000).columns(), rows.columns());
    let footer = Arc::clone(open(&file).metadata());
    let encodings = footer.row_group(0).column(0).page_encoding_stats_mask().unwrap();
    assert_eq!(encodings.encodings().collect::<Vec<_>>(), [Encoding::PLAIN, Encoding::RLE_DICTIONARY]);
    let pages = footer.offset_index().unwrap()[0][0].page_locations();
    assert!(pages.len() > 4);
    assert!(pages[1..].windows(2).all(|pair| (pair[1].first_row_index - pair[0].first_row_index) < 6000));
}

#[test]
fn only_values_that_repeat_keep_a_dictionary_however_small_their_batches() {
    for (distinct, batch_rows, page_rows) in [(50, 10, 9999), (3000, 10, 9999), (3000, 3000, 9999), (3000, 10, 500)] {
        let rows = texts((0..3000).map(|number: usize| (number % distinct).to_string()));
        let mut encoder = encoder(&rows.slice(0, batch_rows), page_rows);
        for start in (0..3000).step_by(batch_rows) {
            encoder.write(&rows.slice(start, batch_rows)).unwrap();
        }
        let file = finish(encoder);
        assert_eq!(read(&file, 0, 3000).columns(), rows.columns());
        let dictionary = open(&file).metadata().row_group(0).column(0).dictionary_page_offset();
        assert_eq!(dictionary.is_some(), distinct == 50);
    }
}

#[test]
fn numbers_soon_outgrow_their_dictionary() {
    let values = Arc::new(Int64Array::from_iter_values((0..200_000).map(|number| number / 4))) as ArrayRef;
    let rows = RecordBatch::try_from_iter([("c", values)]).unwrap();
    let mut encoder = encoder(&rows, 4096);
    encoder.write(&rows).unwrap();
    let file = finish(encoder);
    assert_eq!(read(&file, 0, 200_000).columns(), rows.columns());
    let chunk = open(&file).metadata().row_group(0).column(0).clone();
    assert!(chunk.data_page_offset() - chunk.dictionary_page_offset().unwrap() < 64 << 10);
}

#[test]
fn pages_after_one_that_hardly_shrinks_are_stored_as_they_are_for_a_time() {
    let mut dice = Dice(1);
    let value = |row| if row < 2000 { format!("{:x}{:x}", dice.next(), dice.next()) } else { format!("{row:040}") };
    let rows = texts((0..80_000).map(value));
    let mut encoder = encoder(&rows, 2000);
    encoder.write(&rows).unwrap();
    let file = finish(encoder);
    assert_eq!(read(&file, 0, 80_000).columns(), rows.columns());
    let pages = open(&file).metadata().offset_index().unwrap()[0][0].page_locations().clone();
    let is_whole: Vec<_> = pages[1..].iter().map(|page| page.compressed_page_size > 2000 * 44).collect();
    assert_eq!(is_whole, [&[true; 31][..], &[false; 8]].concat());
}

#[test]
fn a_long_bound_is_cut_so_that_it_still_holds() {
    let (last, before_gap) = (char::MAX.to_string(), "\u{d7ff}");
    for (value, upper) in [
        ("a".repeat(65), "a".repeat(63) + "b"),
        (format!("a{}", last.repeat(20)), "b".into()),
        (format!("a{}", before_gap.repeat(30)), "b".into()),
        (last.repeat(20), last.repeat(20)),
    ] {
        let rows = texts([value.clone()]);
        let mut encoder = encoder(&rows, 10);
        encoder.write(&rows).unwrap();
        let footer = encoder.finish().unwrap();
        let stored = footer.row_group(0).column(0).statistics().unwrap();
        assert_eq!(stored.min_bytes_opt().unwrap(), &value.as_bytes()[..value.floor_char_boundary(64)]);
        assert_eq!(stored.max_bytes_opt().unwrap(), upper.as_bytes());
        assert_eq!((stored.min_is_exact(), stored.max_is_exact()), (false, upper == value));
    }
}

#[test]
fn a_long_binary_bound_is_raised_at_the_last_byte_that_can_be() {
    let upper = |bound: Vec<u8>| bounds::shortened(values::Kind::Binary, &[Vec::new(), bound])[1].clone();
    assert_eq!(upper([&[7, 9][..], &[255; 70]].concat()), [7, 10]);
    assert_eq!(upper(vec![255; 70]), [255; 70]);
}

#[test]
fn rows_of_another_type_or_with_forbidden_nulls_are_refused() {
    let batch = |values: ArrayRef| RecordBatch::try_from_iter([("c", values)]).unwrap();
    let first = batch(Arc::new(Int64Array::from(vec![1])));
    for other in [batch(Arc::new(Float64Array::from(vec![1.0]))), batch(Arc::new(Int64Array::from(vec![None])))] {
        assert!(encoder(&first, 10).write(&other).unwrap_err().to_string().contains("do not fit"));
    }
}
