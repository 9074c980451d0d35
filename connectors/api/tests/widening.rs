//! Properties of type widening.
#![allow(clippy::unwrap_used)]

use std::{collections::BTreeSet, sync::Arc};

use arrow::{
    array::*,
    datatypes::{DataType, Fields},
};
use freshet_api::types::{self, Zone, convert, parse, render::Renderer, widen};
use proptest::{prelude::*, test_runner::RngSeed};

fn value() -> impl Strategy<Value = ArrayRef> {
    fn one<A: Array + 'static>(array: A) -> ArrayRef {
        Arc::new(array)
    }
    let decimal = (1u8..=38, any::<u8>(), any::<i128>()).prop_map(|(precision, scale, unscaled)| {
        let array = Decimal128Array::from(vec![unscaled % 10i128.pow(precision.into())]);
        one(array.with_precision_and_scale(precision, (scale % (precision + 1)) as i8).unwrap())
    });
    prop_oneof![
        any::<bool>().prop_map(|v| one(BooleanArray::from(vec![v]))),
        any::<i8>().prop_map(|v| one(Int8Array::from(vec![v]))),
        any::<i32>().prop_map(|v| one(Int32Array::from(vec![v]))),
        (any::<i64>(), 0..40u32).prop_map(|(v, shift)| one(Int64Array::from(vec![v >> shift]))),
        (-1e6f32..1e6).prop_map(|v| one(Float32Array::from(vec![v]))),
        (-1e12f64..1e12).prop_map(|v| one(Float64Array::from(vec![v]))),
        decimal,
        (-100_000..100_000i32).prop_map(|v| one(Date32Array::from(vec![v]))),
        (0..4_000_000_000_000_000i64).prop_map(|v| one(TimestampMicrosecondArray::from(vec![v]))),
        "\\PC{0,8}".prop_map(|v| one(StringArray::from(vec![v]))),
    ]
}

fn is_wide(values: &ArrayRef) -> bool {
    let mut found = BTreeSet::new();
    widen::find_wide_integers(values, &mut Vec::new(), &mut found);
    !found.is_empty()
}

/// A value's text without what is only spelling: zeros after the point, and a time of midnight.
fn meaning(values: &ArrayRef) -> String {
    let text = Renderer::new(values).unwrap().text(0).unwrap().unwrap();
    let exact = (0..=38).find_map(|scale| Some((parse::decimal(&text, 38, scale)?, scale)));
    exact.map_or_else(|| text.trim_end_matches("T00:00:00").to_owned(), |number| format!("{number:?}"))
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn widening_changes_no_value(values in prop::collection::vec(value(), 2..5)) {
        let zone = Zone::parse("UTC").unwrap();
        let mut stored = vec![Arc::clone(&values[0])];
        for next in &values[1..] {
            stored.push(Arc::clone(next));
            let wider = widen::scalars(stored[0].data_type(), next.data_type(), stored.iter().any(is_wide)).unwrap();
            stored = stored.iter().map(|value| convert::array(value, &wider, &zone).unwrap()).collect();
        }
        prop_assert_eq!(stored.iter().map(meaning).collect::<Vec<_>>(), values.iter().map(meaning).collect::<Vec<_>>());
    }

    #[test]
    fn two_types_meet_in_one_place_and_stay_there(a in value(), b in value(), wide in any::<bool>()) {
        let (a, b) = (a.data_type(), b.data_type());
        let met = widen::scalars(a, b, wide).unwrap();
        prop_assert_eq!(widen::scalars(b, a, wide), Some(met.clone()));
        prop_assert_eq!(widen::scalars(&met, a, wide), Some(met.clone()));
        prop_assert_eq!(widen::scalars(&met, b, wide), Some(met));
    }
}

#[test]
fn rows_merge_by_name_and_report_each_change() {
    let row = |fields: &[(&str, DataType)]| {
        fields.iter().map(|(name, t)| types::nullable(*name, t.clone())).collect::<Fields>()
    };
    let items = |fields| types::array_of(DataType::Struct(row(fields)));
    let stored = row(&[("Id", DataType::Int32), ("items", items(&[("n", DataType::Int64)]))]);
    let incoming = row(&[("ITEMS", items(&[("sku", DataType::Utf8)])), ("id", DataType::Int64)]);
    let meet = |_: &[String], a: &DataType, b: &DataType| Ok(widen::scalars(a, b, false).unwrap());
    let merged = widen::fields(&stored, &incoming, &mut Vec::new(), &meet).unwrap();
    assert_eq!(
        types::name(&DataType::Struct(merged.clone())),
        "ROW<Id BIGINT, items ARRAY<ROW<n BIGINT, sku STRING>>>"
    );
    let changes: Vec<_> = widen::changes(&stored, &merged).into_iter().map(|c| (c.path.join("."), c.from)).collect();
    assert_eq!(changes, [("Id".into(), Some(DataType::Int32)), ("items.sku".into(), None)]);
}
