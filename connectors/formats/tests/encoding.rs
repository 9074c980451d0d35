//! What the encoder writes, as our decoders and `serde_json` read it.
#![allow(clippy::unwrap_used)]

use std::sync::Arc;

use arrow::{
    array::*,
    buffer::{NullBuffer, OffsetBuffer},
    datatypes::*,
};
use freshet_api::{
    Options, Result,
    change::ChangeKind,
    options::Entry,
    shape::{Limits, Rules, Shape},
    source::Decoded,
    types::{self, Zone},
};
use freshet_formats::{Encoder, Format, FormatKind, Framer, Spans};
use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::Value;

/// The days of the years 0 to 9999.
const DAYS: std::ops::Range<i64> = -719_528..2_932_897;
const DAY: i64 = 86_400_000_000;

fn encoder(kind: FormatKind, standard: &str) -> Encoder {
    let key = format!("{}.timestamp-format.standard", kind.name());
    Encoder::new(kind, &[Entry::new(&key, standard, ".".as_ref())].into_iter().collect()).unwrap()
}

fn encode(encoder: Encoder, rows: &RecordBatch, deletes: bool) -> Result<Vec<String>> {
    let encoder = encoder.rows(rows)?;
    let message = |row| {
        let mut out = Vec::new();
        if deletes { encoder.delete(row, &mut out) } else { encoder.insert(row, &mut out) }?;
        Ok(String::from_utf8(out).unwrap())
    };
    (0..rows.num_rows()).map(message).collect()
}

fn decode(kind: FormatKind, columns: &Fields, messages: &[String]) -> Decoded {
    let open = Rules::open(Limits::from_options(&Options::default()).unwrap(), Zone::parse("Asia/Tokyo").unwrap());
    let shape = Arc::new(Shape::new(columns, Arc::new(Rules { evolves: false, ..open })));
    let (mut spans, mut bytes) = (Spans::new(1 << 20), Vec::new());
    for message in messages {
        spans.push(bytes.len(), message.len());
        bytes.extend(message.bytes());
    }
    let decoder = Format::new(kind, &Options::default()).unwrap().decoder(&[], &Framer::default()).unwrap();
    decoder.decode(&shape, &spans.over(bytes.into()), &(0..messages.len() as u32).collect::<Vec<_>>()).unwrap()
}

fn batch(arrays: Vec<ArrayRef>) -> RecordBatch {
    let names = ["a", "ü\"\n", "c", "d"];
    let fields = names.iter().zip(&arrays).map(|(name, array)| types::nullable(*name, array.data_type().clone()));
    RecordBatch::try_new(types::schema(&fields.collect()), arrays).unwrap()
}

fn leaf<A: Array + From<Vec<Option<T>>> + 'static, T: std::fmt::Debug>(
    rows: usize,
    value: impl Strategy<Value = T> + 'static,
) -> BoxedStrategy<ArrayRef> {
    prop::collection::vec(prop::option::weighted(0.8, value), rows).prop_map(|v| Arc::new(A::from(v)) as _).boxed()
}

fn retyped(values: BoxedStrategy<ArrayRef>, to: DataType) -> BoxedStrategy<ArrayRef> {
    values
        .prop_map(move |array| make_array(array.to_data().into_builder().data_type(to.clone()).build().unwrap()))
        .boxed()
}

fn scalars(rows: usize) -> BoxedStrategy<ArrayRef> {
    let micros = || (DAYS.start * DAY..DAYS.end * DAY, 0..7u32).prop_map(|(at, cut)| at - at % 10i64.pow(cut));
    let special = || prop::sample::select(vec![f32::NAN, f32::INFINITY, f32::NEG_INFINITY, -0.0, 1e15, 1e16, f32::MAX]);
    let decimals = (1..=38u8, 0..=38u8).prop_flat_map(move |(precision, scale)| {
        let value = (any::<i128>(), 0..128u32).prop_map(move |(v, shift)| (v >> shift) % 10i128.pow(precision.into()));
        retyped(leaf::<Decimal128Array, _>(rows, value), DataType::Decimal128(precision, scale.min(precision) as i8))
    });
    let bytes = prop::collection::vec(prop::option::of(any::<Vec<u8>>()), rows);
    prop_oneof![
        leaf::<BooleanArray, _>(rows, any::<bool>()),
        leaf::<Int8Array, _>(rows, any::<i8>()),
        leaf::<Int16Array, _>(rows, any::<i16>()),
        leaf::<Int32Array, _>(rows, any::<i32>()),
        leaf::<Int64Array, _>(rows, prop_oneof![any::<i64>(), Just(i64::MIN), Just(0)]),
        leaf::<Float32Array, _>(rows, prop_oneof![any::<f32>(), special()]),
        leaf::<Float64Array, _>(rows, prop_oneof![any::<f64>(), special().prop_map(f64::from)]),
        decimals,
        leaf::<Date32Array, _>(rows, DAYS.start as i32..DAYS.end as i32),
        leaf::<TimestampMicrosecondArray, _>(rows, micros()),
        retyped(leaf::<TimestampMicrosecondArray, _>(rows, micros()), types::timestamp_ltz()),
        leaf::<StringArray, _>(rows, prop_oneof!["(?s).{0,40}", "[\\x00-\\x23\\\\]{0,8}"]),
        bytes.prop_map(|values| Arc::new(BinaryArray::from_iter(values)) as ArrayRef),
    ]
    .boxed()
}

fn column(rows: usize, depth: u32) -> BoxedStrategy<ArrayRef> {
    if depth == 0 {
        return scalars(rows);
    }
    let nested = prop::collection::vec(prop::option::weighted(0.8, 0..3usize), rows).prop_flat_map(move |sizes| {
        let nulls = Some(sizes.iter().map(Option::is_some).collect::<NullBuffer>());
        let offsets = OffsetBuffer::<i32>::from_lengths(sizes.iter().map(|size| size.unwrap_or(0)));
        let count = offsets[rows] as usize;
        (0..4, column(count, depth - 1), column(rows, depth - 1)).prop_map(move |(kind, items, field)| -> ArrayRef {
            let (offsets, nulls) = (offsets.clone(), nulls.clone());
            let numbers: ArrayRef = Arc::new(Int32Array::from_iter_values(0..count as i32));
            let keys = if kind == 0 { numbers } else { arrow::compute::cast(&numbers, &DataType::Utf8).unwrap() };
            match (kind, types::map_of(keys.data_type().clone(), items.data_type().clone())) {
                (0 | 1, DataType::Map(entry, _)) => {
                    let (key, value) = types::map_parts(&entry).unwrap();
                    let entries = StructArray::from(vec![(key.clone(), keys), (value.clone(), items)]);
                    Arc::new(MapArray::new(entry, offsets, entries, nulls, false))
                }
                (2, _) => Arc::new(ListArray::new(
                    types::nullable("element", items.data_type().clone()),
                    offsets,
                    items,
                    nulls,
                )),
                _ => {
                    let fields = vec![types::nullable("f", field.data_type().clone())];
                    Arc::new(StructArray::new(fields.into(), vec![field], nulls))
                }
            }
        })
    });
    prop_oneof![2 => scalars(rows), 1 => nested].boxed()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 500, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn every_value_is_read_back(columns in prop::collection::vec(column(6, 2), 1..4), is_iso in any::<bool>()) {
        let rows = batch(columns).slice(1, 5);
        let debezium = FormatKind::Debezium;
        for (kind, deletes) in [(FormatKind::Json, false), (debezium, false), (debezium, true)] {
            let messages = encode(encoder(kind, if is_iso { "ISO-8601" } else { "SQL" }), &rows, deletes).unwrap();
            let decoded = decode(kind, rows.schema_ref().fields(), &messages);
            prop_assert_eq!(&decoded.rejected, &[]);
            prop_assert_eq!(&decoded.rows, &rows, "{:?}", messages);
            let change = if deletes { ChangeKind::Delete } else { ChangeKind::Insert };
            prop_assert_eq!(decoded.changes.map(|changes| changes.kinds), kind.is_envelope().then(|| vec![change; 5]));

            let parsed: Vec<Value> = messages.iter().map(|message| serde_json::from_str(message).unwrap()).collect();
            if let (Some(texts), FormatKind::Json) = (rows.column(0).as_string_opt::<i32>(), kind) {
                prop_assert!(parsed.iter().map(|row| row["a"].as_str()).eq(texts));
            }
        }
    }
}

#[test]
fn values_are_spelled_as_in_flink() {
    let at = TimestampMicrosecondArray::from(vec![1_741_514_400_120_000]);
    let rows = batch(vec![
        Arc::new(Decimal128Array::from(vec![-50]).with_precision_and_scale(9, 3).unwrap()),
        Arc::new(Float64Array::from(vec![f64::NEG_INFINITY])),
        Arc::new(at.clone()),
        Arc::new(at.with_timezone("UTC")),
    ]);
    let sql = r#"{"a":-0.050,"ü\"\n":"-Infinity","c":"2025-03-09 10:00:00.12","d":"2025-03-09 10:00:00.12Z"}"#;
    assert_eq!(encode(encoder(FormatKind::Json, "SQL"), &rows, false).unwrap(), [sql]);
    let (debezium, iso) = (encoder(FormatKind::Debezium, "ISO-8601"), sql.replace(' ', "T"));
    assert_eq!(encode(debezium, &rows, false).unwrap(), [format!(r#"{{"before":null,"after":{iso},"op":"c"}}"#)]);
    assert_eq!(encode(debezium, &rows, true).unwrap(), [format!(r#"{{"before":{iso},"after":null,"op":"d"}}"#)]);
}

#[test]
fn what_could_not_be_read_back_is_refused() {
    let json = encoder(FormatKind::Json, "SQL");
    let days = [DAYS.start - 1, DAYS.end].map(|day| Arc::new(Date32Array::from(vec![day as i32])) as ArrayRef);
    for far in days.into_iter().chain([Arc::new(TimestampMicrosecondArray::from(vec![i64::MAX])) as ArrayRef]) {
        let error = encode(json, &batch(vec![far]), false).unwrap_err().to_string();
        assert!(error.contains("`a`") && error.contains("year"), "{error}");
    }
    let map = types::nullable("m", types::map_of(types::array_of(DataType::Int32), DataType::Utf8));
    assert!(json.check(&vec![map].into()).unwrap_err().to_string().contains("`m`"));
    assert!(Encoder::new(FormatKind::Csv, &Options::default()).unwrap_err().to_string().contains("'csv'"));
}
