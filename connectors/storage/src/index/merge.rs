//! Merges sorted entries from several places, leaving out those of files that are gone.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, binary_heap::PeekMut},
    io,
};

use super::run::{Covered, Entry};

type Blocks<'a> = Box<dyn Iterator<Item = io::Result<Vec<Entry>>> + 'a>;

struct Input<'a> {
    blocks: Blocks<'a>,
    block: std::vec::IntoIter<Entry>,
    /// The new number of each of its files.
    numbers: Vec<Option<u32>>,
}

impl Input<'_> {
    fn next(&mut self) -> io::Result<Option<Entry>> {
        loop {
            for entry in self.block.by_ref() {
                if let Some(Some(file)) = self.numbers.get(entry.file as usize) {
                    return Ok(Some(Entry { file: *file, ..entry }));
                }
            }
            let Some(block) = self.blocks.next() else { return Ok(None) };
            self.block = block?.into_iter();
        }
    }
}

#[derive(Default)]
pub struct Merge<'a> {
    inputs: Vec<Input<'a>>,
    heads: BinaryHeap<Reverse<(Entry, usize)>>,
    pub files: Vec<Covered>,
}

impl<'a> Merge<'a> {
    /// Takes on the files of an input, and returns their new numbers.
    pub fn number(&mut self, files: &[Option<Covered>]) -> Vec<Option<u32>> {
        let number = |file: &Option<Covered>| {
            self.files.push(file.clone()?);
            Some(self.files.len() as u32 - 1)
        };
        files.iter().map(number).collect()
    }

    pub fn add(
        &mut self,
        blocks: impl Iterator<Item = io::Result<Vec<Entry>>> + 'a,
        numbers: Vec<Option<u32>>,
    ) -> io::Result<()> {
        let mut input = Input { blocks: Box::new(blocks), block: Vec::new().into_iter(), numbers };
        self.heads.extend(input.next()?.map(|entry| Reverse((entry, self.inputs.len()))));
        self.inputs.push(input);
        Ok(())
    }
}

impl Iterator for Merge<'_> {
    type Item = io::Result<Entry>;

    fn next(&mut self) -> Option<Self::Item> {
        let mut head = self.heads.peek_mut()?;
        let Reverse((entry, input)) = *head;
        match self.inputs[input].next() {
            Ok(Some(next)) => *head = Reverse((next, input)),
            Ok(None) => drop(PeekMut::pop(head)),
            Err(cause) => return Some(Err(cause)),
        }
        Some(Ok(entry))
    }
}
