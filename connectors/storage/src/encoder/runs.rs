//! Parquet's hybrid of repeated and bit-packed runs, for levels and dictionary keys.

const GROUP: usize = 8;
/// So that a packed run's header is one byte, as other writers have it.
const LONGEST_PACKED: usize = 63 * GROUP;

/// The bits that hold any number up to `largest`.
pub fn width(largest: u32) -> u32 {
    largest.max(1).ilog2() + 1
}

pub fn encode<T: Copy + Eq + Into<u32>>(mut numbers: &[T], width: u32, out: &mut Vec<u8>) {
    // Without an early exit this is a few vector instructions, where comparing arrays is a call.
    let is_uniform = |next: &[T; 2 * GROUP]| next.iter().fold(true, |so_far, number| so_far & (*number == next[0]));
    let repeats = |numbers: &[T]| numbers.first_chunk().is_some_and(is_uniform);
    while let Some(&first) = numbers.first() {
        let length = if repeats(numbers) {
            let whole = GROUP * numbers.as_chunks().0.iter().take_while(|group| **group == [first; GROUP]).count();
            let length = whole + numbers[whole..].iter().take_while(|number| **number == first).count();
            varint(length << 1, out);
            out.extend(&first.into().to_le_bytes()[..width.div_ceil(8) as usize]);
            length
        } else {
            let most = numbers.len().min(LONGEST_PACKED);
            let length = (GROUP..most).step_by(GROUP).find(|start| repeats(&numbers[*start..])).unwrap_or(most);
            let groups = length.div_ceil(GROUP);
            varint(groups << 1 | 1, out);
            let end = out.len() + groups * width as usize;
            pack(&numbers[..length], width, out);
            out.resize(end, 0);
            length
        };
        numbers = &numbers[length..];
    }
}

/// With the lowest bit first.
pub fn pack<T: Copy + Into<u32>>(numbers: &[T], width: u32, out: &mut Vec<u8>) {
    let (mut word, mut bits) = (0_u64, 0);
    for number in numbers {
        word |= u64::from((*number).into()) << bits;
        bits += width;
        if bits >= 32 {
            out.extend((word as u32).to_le_bytes());
            (word, bits) = (word >> 32, bits - 32);
        }
    }
    out.extend(&word.to_le_bytes()[..bits.div_ceil(8) as usize]);
}

pub fn varint(mut number: usize, out: &mut Vec<u8>) {
    while number >= 0x80 {
        out.push(number as u8 | 0x80);
        number >>= 7;
    }
    out.push(number as u8);
}
