//! Reads the fields of an event. Each gives `None` where the event ends too soon.

pub struct Bytes<'a>(pub &'a [u8]);

impl<'a> Bytes<'a> {
    #[inline]
    pub fn take(&mut self, count: usize) -> Option<&'a [u8]> {
        self.0.split_off(..count)
    }

    #[inline]
    pub fn little(&mut self, count: usize) -> Option<u64> {
        Some(self.take(count)?.iter().rfold(0, |value, byte| value << 8 | u64::from(*byte)))
    }

    #[inline]
    pub fn big(&mut self, count: usize) -> Option<u64> {
        self.take(count).map(crate::values::big_endian)
    }

    /// Bytes that follow their number, which takes `count` bytes.
    #[inline]
    pub fn counted(&mut self, count: usize) -> Option<&'a [u8]> {
        let length = self.little(count)?;
        self.take(length as usize)
    }

    pub fn packed(&mut self) -> Option<u64> {
        match self.little(1)? {
            252 => self.little(2),
            253 => self.little(3),
            254 => self.little(8),
            small => Some(small),
        }
    }

    pub fn packed_bytes(&mut self) -> Option<&'a [u8]> {
        let length = self.packed()?;
        self.take(length as usize)
    }

    /// Whatever `read` takes, until nothing is left.
    pub fn all<T>(mut self, mut read: impl FnMut(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        std::iter::from_fn(|| (!self.0.is_empty()).then(|| read(&mut self))).collect()
    }

    /// The rest, which MariaDB has compressed.
    pub fn inflated(mut self) -> Option<Vec<u8>> {
        let size = self.little(1)? & 7;
        let (length, mut plain) = (self.big(size as usize)?, Vec::new());
        std::io::Read::read_to_end(&mut flate2::read::ZlibDecoder::new(self.0), &mut plain).ok()?;
        (plain.len() as u64 == length).then_some(plain)
    }
}
