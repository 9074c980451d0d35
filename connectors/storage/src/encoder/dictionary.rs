//! The distinct values of a column chunk.

use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashTable};

const GUESSES: usize = 512;
/// By this many of its first values, a chunk judges whether to keep its dictionary.
pub const SAMPLE: usize = 1024;

/// A dictionary costs a hash for each value, and saves nothing where they seldom repeat.
pub fn is_futile(distinct: usize, values: usize) -> bool {
    values >= SAMPLE / 4 && distinct * 10 > values * 9
}

#[derive(Default)]
pub struct Dictionary {
    /// The values in plain encoding.
    page: Vec<u8>,
    entries: Vec<Entry>,
    keys: HashTable<u32>,
    hasher: DefaultHashBuilder,
    /// By a cheap hash of a value's ends, the key that it probably has. Few values need no more than that.
    guesses: Vec<u8>,
}

#[derive(Clone, Copy)]
struct Entry {
    /// All that there is to compare of a number or a short text.
    head: u64,
    start: u32,
    length: u32,
}

impl Entry {
    fn value(self, page: &[u8]) -> &[u8] {
        &page[self.start as usize..][..self.length as usize]
    }
}

/// The first eight of `length` bytes. It is quicker if `bytes` goes on past them.
#[inline(always)]
fn head(bytes: &[u8], length: usize) -> u64 {
    let word = bytes.first_chunk().copied().unwrap_or_else(|| {
        let mut word = [0; 8];
        word[..bytes.len()].copy_from_slice(bytes);
        word
    });
    u64::from_le_bytes(word) & !u64::MAX.unbounded_shl(8 * length.min(8) as u32)
}

#[inline(always)]
fn hash(hasher: &DefaultHashBuilder, head: u64, value: &[u8]) -> u64 {
    if value.len() <= size_of::<u64>() { hasher.hash_one(head) } else { hasher.hash_one(value) }
}

impl Dictionary {
    /// The key of the first `length` of `bytes`. If the value is new, it is stored, after its length if `is_sized`.
    #[inline(always)]
    pub fn key(&mut self, bytes: &[u8], length: usize, is_sized: bool) -> u32 {
        let (head, value) = (head(bytes, length), &bytes[..length]);
        let tail = value.last_chunk().map_or(0, |word| u64::from_le_bytes(*word));
        let mixed = (head ^ tail.rotate_left(29) ^ length as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let slot = (mixed >> (u64::BITS - GUESSES.ilog2())) as usize;
        match self.guesses.get(slot).map(|guess| u32::from(*guess)) {
            Some(guess) if self.is_key_of(guess, head, value) => guess,
            _ => self.look_up(slot, head, value, is_sized),
        }
    }

    #[inline(always)]
    fn is_key_of(&self, key: u32, head: u64, value: &[u8]) -> bool {
        let entry = self.entries[key as usize];
        (entry.head, entry.length as usize) == (head, value.len())
            && (value.len() <= size_of::<u64>() || entry.value(&self.page) == value)
    }

    fn look_up(&mut self, slot: usize, head: u64, value: &[u8], is_sized: bool) -> u32 {
        let found = self.keys.find(hash(&self.hasher, head, value), |key| self.is_key_of(*key, head, value));
        let key = found.copied().unwrap_or_else(|| self.add(head, value, is_sized));
        if let Ok(guess) = u8::try_from(key) {
            self.guesses.resize(GUESSES, 0);
            self.guesses[slot] = guess;
        }
        key
    }

    #[cold]
    fn add(&mut self, head: u64, value: &[u8], is_sized: bool) -> u32 {
        let Self { page, entries, keys, hasher, .. } = self;
        let (key, length) = (entries.len() as u32, value.len() as u32);
        if is_sized {
            page.extend(length.to_le_bytes());
        }
        entries.push(Entry { head, start: page.len() as u32, length });
        page.extend(value);
        let hash_of = |key: &u32| hash(hasher, entries[*key as usize].head, entries[*key as usize].value(page));
        keys.insert_unique(hash_of(&key), key, hash_of);
        key
    }

    pub fn value(&self, key: u32) -> &[u8] {
        self.entries[key as usize].value(&self.page)
    }

    pub fn count(&self) -> usize {
        self.entries.len()
    }

    pub fn page(&self) -> &[u8] {
        &self.page
    }

    pub fn memory(&self) -> usize {
        self.page.capacity() + self.entries.capacity() * size_of::<Entry>() + self.keys.allocation_size() + GUESSES
    }
}
