//! The least and the greatest value of a page or a column chunk.

use parquet::{
    data_type::ByteArray,
    file::statistics::{Statistics, ValueStatistics},
};

use super::values::Kind;

/// Both in plain encoding, without a length. Of a long one, only the start may be there.
pub type Bounds = [Vec<u8>; 2];

/// Longer bounds would swell the footer.
const LONGEST: usize = 64;

fn four(bytes: &[u8]) -> i32 {
    i32::from_le_bytes(bytes.first_chunk().copied().unwrap_or_default())
}

fn eight(bytes: &[u8]) -> i64 {
    i64::from_le_bytes(bytes.first_chunk().copied().unwrap_or_default())
}

pub fn of<'a>(kind: Kind, values: impl Iterator<Item = &'a [u8]>) -> Option<Bounds> {
    Some(match kind {
        Kind::FourBytes => of_numbers(values.map(four))?.map(|bound| bound.to_le_bytes().into()),
        Kind::EightBytes => of_numbers(values.map(eight))?.map(|bound| bound.to_le_bytes().into()),
        Kind::Boolean | Kind::Binary | Kind::Text => of_bytes(values)?.map(|bound| abridged(kind, bound).into()),
    })
}

fn of_numbers<T: Copy + Ord>(mut numbers: impl Iterator<Item = T>) -> Option<[T; 2]> {
    let first = numbers.next()?;
    Some(numbers.fold([first; 2], |[least, greatest], number| [least.min(number), greatest.max(number)]))
}

fn of_bytes<'a>(mut values: impl Iterator<Item = &'a [u8]>) -> Option<[&'a [u8]; 2]> {
    let [mut least, mut greatest] = [values.next()?; 2];
    for value in values {
        if is_before(greatest, value) {
            greatest = value;
        } else if is_before(value, least) {
            least = value;
        }
    }
    Some([least, greatest])
}

/// Whole words settle most comparisons, without a call.
#[inline(always)]
fn is_before(one: &[u8], other: &[u8]) -> bool {
    let words = one.as_chunks().0.iter().zip(other.as_chunks().0);
    let last_words = one.last_chunk().zip(other.last_chunk()).filter(|_| one.len() == other.len());
    match words.chain(last_words).find(|(one, other)| one != other) {
        Some((one, other)) => u64::from_be_bytes(*one) < u64::from_be_bytes(*other),
        None => one < other,
    }
}

/// As much of a bound as [`shortened`] needs.
fn abridged(kind: Kind, bound: &[u8]) -> &[u8] {
    if short_and_greater(kind, bound).is_some() { &bound[..=LONGEST] } else { bound }
}

/// Bounds that still hold, and are short where they can be.
pub fn shortened(kind: Kind, [least, greatest]: &Bounds) -> Bounds {
    let lower = first_characters(kind, least).map_or(&least[..least.len().min(LONGEST)], str::as_bytes);
    [lower.into(), short_and_greater(kind, greatest).unwrap_or_else(|| greatest.clone())]
}

/// `None` if `bound` is short already, or nothing short is greater.
fn short_and_greater(kind: Kind, bound: &[u8]) -> Option<Vec<u8>> {
    if bound.len() <= LONGEST {
        return None;
    }
    let Some(text) = first_characters(kind, bound) else {
        return (0..LONGEST).rfind(|at| bound[*at] < u8::MAX).map(|at| [&bound[..at], &[bound[at] + 1]].concat());
    };
    text.char_indices().rev().find_map(|(at, last)| {
        let next = char::from_u32(u32::from(last) + 1).filter(|next| next.len_utf8() == last.len_utf8())?;
        Some(format!("{}{next}", &text[..at]).into_bytes())
    })
}

fn first_characters(kind: Kind, bound: &[u8]) -> Option<&str> {
    bound[..bound.len().min(LONGEST)].utf8_chunks().next().filter(|_| kind == Kind::Text).map(|chunk| chunk.valid())
}

pub fn statistics(kind: Kind, bounds: Option<&Bounds>, nulls: u64) -> Statistics {
    fn typed<T>(bounds: Option<&Bounds>, nulls: u64, value: impl Fn(&[u8]) -> T) -> ValueStatistics<T> {
        let [least, greatest] = [0, 1].map(|end| bounds.map(|bounds| value(&bounds[end])));
        ValueStatistics::new(least, greatest, None, Some(nulls), false)
    }
    // Old readers know only fields whose order is signed.
    match kind {
        Kind::Boolean => typed(bounds, nulls, |bytes| bytes == [1]).into(),
        Kind::FourBytes => typed(bounds, nulls, four).with_backwards_compatible_min_max(true).into(),
        Kind::EightBytes => typed(bounds, nulls, eight).with_backwards_compatible_min_max(true).into(),
        Kind::Binary | Kind::Text => {
            let short = bounds.map(|bounds| shortened(kind, bounds));
            let is_exact =
                |end: usize| bounds.zip(short.as_ref()).is_some_and(|(whole, short)| whole[end] == short[end]);
            let statistics = typed(short.as_ref(), nulls, |bytes| ByteArray::from(bytes.to_vec()));
            statistics.with_min_is_exact(is_exact(0)).with_max_is_exact(is_exact(1)).into()
        }
    }
}
