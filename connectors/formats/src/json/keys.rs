//! Finds the column of an object's member by the bytes of its name, as they were seen earlier in the chunk.

use std::collections::HashMap;

use arrow::datatypes::Fields;
use freshet_api::types;

use super::scan::{Scan, Scanner, first_special};

/// One spelling of a member's name, with its quotes and colon, as it has been seen in this chunk.
pub struct Key {
    pub token: Box<[u8]>,
    /// The token's first sixteen bytes, and a mask that covers them.
    head: [u64; 2],
    mask: [u64; 2],
    /// The column that takes the member, if there is one.
    pub column: Option<usize>,
    /// The key that came after this one last time.
    pub next: usize,
}

#[inline(always)]
fn words(block: &[u8; 16]) -> [u64; 2] {
    let halves = block.as_chunks::<8>().0;
    [u64::from_le_bytes(halves[0]), u64::from_le_bytes(halves[1])]
}

impl Key {
    fn new(token: &[u8], column: Option<usize>) -> Self {
        let (mut head, mut mask) = ([0; 16], [0; 16]);
        let length = token.len().min(16);
        head[..length].copy_from_slice(&token[..length]);
        mask[..length].fill(0xff);
        let (head, mask) = (words(&head), words(&mask));
        Self { token: token.into(), head, mask, column, next: START }
    }

    #[inline(always)]
    pub fn leads(&self, input: &[u8]) -> bool {
        match input.first_chunk() {
            Some(block) if self.token.len() <= 16 => {
                let [low, high] = words(block);
                ((low & self.mask[0]) ^ self.head[0]) | ((high & self.mask[1]) ^ self.head[1]) == 0
            }
            _ => input.starts_with(&self.token),
        }
    }
}

/// The key that stands before an object's first member. Its token is not UTF-8, so it matches no input.
pub const START: usize = 0;

pub struct Keys {
    pub all: Vec<Key>,
    by_token: HashMap<Box<[u8]>, usize>,
    /// By a cheap hash of its start, the key that was last looked up. It is made once members change their order.
    recent: Vec<u32>,
    /// By their names in lower case. It is made once searching has cost about as much.
    columns: HashMap<String, usize>,
    searches: usize,
}

impl Keys {
    pub fn new() -> Self {
        let (by_token, recent, columns, searches) = Default::default();
        Self { all: vec![Key::new(&[0xff], None)], by_token, recent, columns, searches }
    }

    fn slot(&self, input: &[u8]) -> Option<usize> {
        let name = input.get(1..)?.first_chunk().filter(|_| !self.recent.is_empty())?;
        let bits = u128::from_le_bytes(*name).checked_shl(8 * (16 - first_special(name) as u32)).unwrap_or_default();
        let mixed = (bits as u64 ^ ((bits >> 64) as u64).rotate_left(37)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        Some((mixed >> (64 - self.recent.len().trailing_zeros())) as usize)
    }

    /// Takes a name and its colon, where another was expected.
    #[inline(never)]
    pub fn look_up(&mut self, scanner: &mut Scanner, fields: &Fields) -> Scan<usize> {
        let slot = self.slot(scanner.rest());
        let guess = slot.map_or(START, |slot| self.recent[slot] as usize);
        if self.all[guess].leads(scanner.rest()) {
            scanner.at += self.all[guess].token.len();
            return Ok(guess);
        }
        let key = self.look_up_exactly(scanner, fields)?;
        slot.into_iter().for_each(|slot| self.recent[slot] = key as u32);
        Ok(key)
    }

    fn look_up_exactly(&mut self, scanner: &mut Scanner, fields: &Fields) -> Scan<usize> {
        let start = scanner.at;
        let name = scanner.key()?;
        let token = scanner.since(start).as_bytes();
        if let Some(key) = self.by_token.get(token) {
            self.recent.resize((16 * fields.len()).next_power_of_two().max(256), START as u32);
            return Ok(*key);
        }
        // Members usually come in the order of the columns, which saves a search of a wide table.
        let likely = self.all.len() - 1;
        let column = match fields.get(likely) {
            Some(field) if *field.name() == name => Some(likely),
            _ => self.column_of(&name, fields),
        };
        self.all.push(Key::new(token, column));
        self.by_token.insert(token.into(), self.all.len() - 1);
        Ok(self.all.len() - 1)
    }

    fn column_of(&mut self, name: &str, fields: &Fields) -> Option<usize> {
        const WORTH_AN_INDEX: usize = 32;
        self.searches += 1;
        if self.searches < WORTH_AN_INDEX {
            return types::find(fields, name).map(|(column, _)| column);
        }
        if self.searches == WORTH_AN_INDEX {
            self.columns = fields.iter().map(|field| field.name().to_lowercase()).zip(0..fields.len()).rev().collect();
        }
        self.columns.get(&name.to_lowercase()).copied()
    }
}
