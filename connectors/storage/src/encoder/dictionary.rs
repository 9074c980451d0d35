//! The distinct values of a column chunk.

use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashTable};

use super::values::head;

#[derive(Default)]
pub struct Dictionary {
    /// The values in plain encoding.
    page: Vec<u8>,
    entries: Vec<Entry>,
    keys: HashTable<u32>,
    hasher: DefaultHashBuilder,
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

#[inline(always)]
fn hash(hasher: &DefaultHashBuilder, head: u64, value: &[u8]) -> u64 {
    if value.len() <= size_of::<u64>() { hasher.hash_one(head) } else { hasher.hash_one(value) }
}

impl Dictionary {
    /// The key of the first `length` of `bytes`. If the value is new, it is stored, after its length if `is_sized`.
    #[inline(always)]
    pub fn key(&mut self, bytes: &[u8], length: usize, is_sized: bool) -> u32 {
        let (head, value) = (head(bytes, length), &bytes[..length]);
        let is_same = |key: &u32| {
            let entry = self.entries[*key as usize];
            entry.head == head
                && entry.length as usize == length
                && (length <= size_of::<u64>() || entry.value(&self.page) == value)
        };
        match self.keys.find(hash(&self.hasher, head, value), is_same) {
            Some(key) => *key,
            None => self.add(head, value, is_sized),
        }
    }

    #[cold]
    fn add(&mut self, head: u64, value: &[u8], is_sized: bool) -> u32 {
        let Self { page, entries, keys, hasher } = self;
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
        self.page.capacity() + self.entries.capacity() * size_of::<Entry>() + self.keys.allocation_size()
    }
}
