//! A strict JSON scanner that builds nothing. Strings are scanned sixteen bytes at a time.

use std::borrow::Cow;

use wide::u8x16;

use crate::leaf::{Kind, Scalar};

/// Why scanning stopped. It is one byte, so that the hot path returns in registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    Ended,
    Unexpected,
    BadEscape,
    TooDeep,
    /// The JSON is sound, but the builder cannot take it.
    Misfit,
}

pub type Scan<T> = Result<T, Stop>;

/// The index of the first quote, backslash or control character, or 16.
#[inline(always)]
pub fn first_special(block: &[u8; 16]) -> usize {
    let bytes = u8x16::from(*block);
    let control = bytes.min(u8x16::splat(0x1f)).cmp_eq(bytes);
    let special = bytes.cmp_eq(u8x16::splat(b'"')) | bytes.cmp_eq(u8x16::splat(b'\\')) | control;
    (special.move_mask() | 1 << 16).trailing_zeros() as usize
}

/// Adds the digits from `at` on to `value`, and returns the index of the byte after them, if there is one.
#[inline(always)]
fn digit_run(bytes: &[u8], mut at: usize, mut value: i64) -> Option<(usize, i64)> {
    loop {
        let digit = bytes.get(at)?.wrapping_sub(b'0');
        if digit > 9 {
            return Some((at, value));
        }
        value = value.wrapping_mul(10).wrapping_add(digit.into());
        at += 1;
    }
}

pub struct Scanner<'a> {
    text: &'a str,
    /// The text and whatever follows it in its buffer, so that whole blocks can be read up to its end.
    padded: &'a [u8],
    pub at: usize,
}

impl<'a> Scanner<'a> {
    pub fn new(text: &'a str) -> Self {
        Self::padded(text, text.as_bytes())
    }

    pub fn padded(text: &'a str, padded: &'a [u8]) -> Self {
        Self { text, padded, at: 0 }
    }

    #[inline(always)]
    pub fn rest(&self) -> &'a [u8] {
        self.text.as_bytes().get(self.at..).unwrap_or_default()
    }

    pub fn since(&self, start: usize) -> &'a str {
        self.text.get(start..self.at).unwrap_or_default()
    }

    #[inline(always)]
    fn byte(&self) -> Option<u8> {
        self.text.as_bytes().get(self.at).copied()
    }

    /// The next byte that is not white space, without taking it.
    #[inline(always)]
    pub fn peek(&mut self) -> Scan<u8> {
        loop {
            let byte = self.byte().ok_or(Stop::Ended)?;
            if byte > b' ' || !matches!(byte, b' ' | b'\n' | b'\r' | b'\t') {
                return Ok(byte);
            }
            self.at += 1;
        }
    }

    #[inline(always)]
    pub fn expect(&mut self, byte: u8) -> Scan<()> {
        if self.peek()? != byte {
            return Err(Stop::Unexpected);
        }
        self.at += 1;
        Ok(())
    }

    pub fn expect_end(&mut self) -> Scan<()> {
        if self.peek() == Err(Stop::Ended) { Ok(()) } else { Err(Stop::Unexpected) }
    }

    #[inline(always)]
    pub fn word<const N: usize>(&mut self, word: &[u8; N]) -> Scan<()> {
        if self.rest().first_chunk() != Some(word) {
            return Err(if word.starts_with(self.rest()) { Stop::Ended } else { Stop::Unexpected });
        }
        self.at += N;
        Ok(())
    }

    /// Takes an opening bracket, and says whether an item follows. `depth` is the nesting still allowed.
    #[inline(always)]
    pub fn open(&mut self, close: u8, depth: usize) -> Scan<bool> {
        if depth == 0 {
            return Err(Stop::TooDeep);
        }
        self.at += 1;
        let empty = self.peek()? == close;
        self.at += usize::from(empty);
        Ok(!empty)
    }

    /// Takes what follows an item, and says whether another comes.
    #[inline(always)]
    pub fn more(&mut self, close: u8) -> Scan<bool> {
        let byte = self.peek()?;
        if byte != b',' && byte != close {
            return Err(Stop::Unexpected);
        }
        self.at += 1;
        Ok(byte == b',')
    }

    /// Takes a member's name and its colon.
    pub fn key(&mut self) -> Scan<Cow<'a, str>> {
        if self.peek()? != b'"' {
            return Err(Stop::Unexpected);
        }
        let key = self.string()?;
        self.expect(b':')?;
        Ok(key)
    }

    /// Moves to the next quote, backslash or control character, and returns it.
    fn plain_run(&mut self) -> Scan<u8> {
        while let Some(block) = self.rest().first_chunk::<16>() {
            let found = first_special(block);
            self.at += found;
            if let Some(special) = block.get(found) {
                return Ok(*special);
            }
        }
        loop {
            match self.byte().ok_or(Stop::Ended)? {
                special @ (b'"' | b'\\' | ..0x20) => return Ok(special),
                _ => self.at += 1,
            }
        }
    }

    /// Takes the string at the cursor, and appends its value to `out`.
    #[inline(always)]
    pub fn string_into(&mut self, out: &mut Vec<u8>) -> Scan<()> {
        // Whole blocks are copied as they are scanned, and the excess dropped: a copy of a constant size is two
        // instructions, where any other is a call.
        let (bytes, mut at) = (self.padded, self.at + 1);
        while let Some(block) = bytes.get(at..).and_then(<[u8]>::first_chunk::<16>) {
            let (found, start) = (first_special(block), out.len());
            out.extend_from_slice(block);
            if found < 16 {
                out.truncate(start + found);
                at += found;
                if block[found] == b'"' && at < self.text.len() {
                    self.at = at + 1;
                    return Ok(());
                }
                break;
            }
            at += 16;
        }
        self.at = at;
        self.rest_of_string_into(out)
    }

    #[inline(never)]
    fn rest_of_string_into(&mut self, out: &mut Vec<u8>) -> Scan<()> {
        loop {
            let (rest, start) = (self.rest(), self.at);
            let special = self.plain_run()?;
            out.extend_from_slice(&rest[..self.at - start]);
            match special {
                b'"' => {
                    self.at += 1;
                    return Ok(());
                }
                b'\\' => out.extend_from_slice(self.escape()?.encode_utf8(&mut [0; 4]).as_bytes()),
                _ => return Err(Stop::Unexpected),
            }
        }
    }

    pub fn string(&mut self) -> Scan<Cow<'a, str>> {
        let quote = self.at;
        self.at += 1;
        if self.plain_run()? == b'"' {
            let text = self.since(quote + 1);
            self.at += 1;
            return Ok(Cow::Borrowed(text));
        }
        self.at = quote;
        let mut bytes = Vec::new();
        self.string_into(&mut bytes)?;
        String::from_utf8(bytes).map(Cow::Owned).map_err(|_| Stop::BadEscape)
    }

    fn escape(&mut self) -> Scan<char> {
        let code = *self.rest().get(1).ok_or(Stop::Ended)?;
        let escaped = match code {
            b'"' | b'\\' | b'/' => code as char,
            b'b' => '\u{8}',
            b'f' => '\u{c}',
            b'n' => '\n',
            b'r' => '\r',
            b't' => '\t',
            b'u' => {
                let first = self.code_unit()?;
                let second = if (0xd800..0xdc00).contains(&first) { Some(self.code_unit()?) } else { None };
                let decoded = char::decode_utf16([first].into_iter().chain(second)).next();
                return decoded.and_then(Result::ok).ok_or(Stop::BadEscape);
            }
            _ => return Err(Stop::BadEscape),
        };
        self.at += 2;
        Ok(escaped)
    }

    fn code_unit(&mut self) -> Scan<u16> {
        self.word(b"\\u").map_err(|stop| if stop == Stop::Ended { stop } else { Stop::BadEscape })?;
        (0..4).try_fold(0, |unit, _| {
            let digit = char::from(self.byte().ok_or(Stop::Ended)?).to_digit(16).ok_or(Stop::BadEscape)?;
            self.at += 1;
            Ok(unit << 4 | digit as u16)
        })
    }

    /// Takes a whole number of up to 18 digits. Anything else is left where it is.
    #[inline(always)]
    pub fn short_integer(&mut self) -> Option<i64> {
        let rest = self.rest();
        let sign = usize::from(rest.first() == Some(&b'-'));
        let (end, value) = digit_run(rest, sign, 0)?;
        let after = rest[end];
        let digits = end - sign;
        if !(1..=18).contains(&digits) || (digits > 1 && rest[sign] == b'0') || matches!(after, b'.' | b'e' | b'E') {
            return None;
        }
        self.at += end;
        Some(if sign == 1 { -value } else { value })
    }

    /// Takes a number of up to 15 digits with a point and no exponent. Anything else is left where it is. Its digits
    /// and its power of ten are both exact as a `DOUBLE`, so one division rounds it correctly.
    #[inline(always)]
    pub fn short_fraction(&mut self) -> Option<f64> {
        const POWERS: [f64; 15] = [1e0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9, 1e10, 1e11, 1e12, 1e13, 1e14];
        let rest = self.rest();
        let sign = usize::from(rest.first() == Some(&b'-'));
        let (point, whole) = digit_run(rest, sign, 0)?;
        let (end, digits) = digit_run(rest, point + 1, whole).filter(|_| rest[point] == b'.')?;
        let is_plain = point > sign && end > point + 1 && (point == sign + 1 || rest[sign] != b'0');
        if !is_plain || end - sign > 16 || matches!(rest[end], b'e' | b'E') {
            return None;
        }
        self.at += end;
        let value = digits as f64 / POWERS[end - point - 1];
        Some(if sign == 1 { -value } else { value })
    }

    #[inline(always)]
    fn digits(&mut self) -> Scan<()> {
        let start = self.at;
        while self.byte().is_some_and(|byte| byte.is_ascii_digit()) {
            self.at += 1;
        }
        match self.byte() {
            _ if self.at > start => Ok(()),
            Some(_) => Err(Stop::Unexpected),
            None => Err(Stop::Ended),
        }
    }

    #[inline(always)]
    pub fn number(&mut self) -> Scan<&'a str> {
        let start = self.at;
        self.at += usize::from(self.byte() == Some(b'-'));
        if self.byte() == Some(b'0') {
            self.at += 1;
        } else {
            self.digits()?;
        }
        if self.byte() == Some(b'.') {
            self.at += 1;
            self.digits()?;
        }
        if matches!(self.byte(), Some(b'e' | b'E')) {
            self.at += 1;
            self.at += usize::from(matches!(self.byte(), Some(b'+' | b'-')));
            self.digits()?;
        }
        Ok(self.since(start))
    }

    /// Takes a string, number or boolean, and hands it to `take`.
    pub fn scalar<T>(&mut self, take: impl FnOnce(Scalar) -> T) -> Scan<T> {
        let (kind, text) = match self.peek()? {
            b'"' => (Kind::Text, self.string()?),
            b't' => (Kind::Bool, self.word(b"true").map(|()| "true".into())?),
            b'f' => (Kind::Bool, self.word(b"false").map(|()| "false".into())?),
            _ => (Kind::Number, self.number()?.into()),
        };
        Ok(take(Scalar { kind, text: &text }))
    }

    /// Passes over the object or array at the cursor by its brackets alone, without checking what is in it.
    #[inline]
    pub fn skip_container(&mut self) -> Scan<()> {
        let (mut at, mut depth, mut quotes_seen) = (self.at, 0usize, 0);
        while at < self.text.len() {
            let block = self.padded[at..].first_chunk().copied().unwrap_or_else(|| {
                let mut block = [0; 16];
                block[..self.padded.len() - at].copy_from_slice(&self.padded[at..]);
                block
            });
            // One bit tells square brackets from curly ones.
            let (bytes, is) = (u8x16::from(block), u8x16::splat);
            let folded = bytes | is(0x20);
            let found = (folded.cmp_eq(is(b'{')) | folded.cmp_eq(is(b'}')) | bytes.cmp_eq(is(b'\\'))).move_mask();
            let found = (found | 1 << 16).trailing_zeros();
            quotes_seen += (bytes.cmp_eq(is(b'"')).move_mask() & ((1 << found) - 1)).count_ones();
            at += found as usize;
            match block.get(found as usize) {
                None => {}
                Some(b'\\') => at += 2,
                Some(_) if quotes_seen % 2 == 1 => at += 1,
                Some(b'{' | b'[') => (at, depth) = (at + 1, depth + 1),
                Some(_) if depth > 1 => (at, depth) = (at + 1, depth - 1),
                Some(_) if at < self.text.len() => {
                    self.at = at + 1;
                    return Ok(());
                }
                Some(_) => break,
            }
        }
        Err(Stop::Ended)
    }

    /// Checks and passes over one value, and says whether it held anything but nulls and empty containers.
    pub fn skip_value(&mut self, depth: usize) -> Scan<bool> {
        let close = match self.peek()? {
            b'{' => b'}',
            b'[' => b']',
            b'n' => return self.word(b"null").map(|()| false),
            _ => return self.scalar(|_| true),
        };
        let (mut more, mut substance) = (self.open(close, depth)?, false);
        while more {
            if close == b'}' {
                self.key()?;
            }
            substance |= self.skip_value(depth - 1)?;
            more = self.more(close)?;
        }
        Ok(substance)
    }
}
