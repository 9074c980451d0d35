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

pub struct Scanner<'a> {
    text: &'a str,
    pub at: usize,
}

impl<'a> Scanner<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { text, at: 0 }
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
    #[inline(always)]
    fn plain_run(&mut self) -> Scan<u8> {
        while let Some(block) = self.rest().first_chunk::<16>() {
            let bytes = u8x16::from(*block);
            let control = bytes.min(u8x16::splat(0x1f)).cmp_eq(bytes);
            let special = (bytes.cmp_eq(u8x16::splat(b'"')) | bytes.cmp_eq(u8x16::splat(b'\\')) | control).move_mask();
            if special != 0 {
                let found = special.trailing_zeros() as usize;
                self.at += found;
                return Ok(block[found & 15]);
            }
            self.at += 16;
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
        self.at += 1;
        loop {
            let (rest, start) = (self.rest(), self.at);
            let special = self.plain_run()?;
            let length = self.at - start;
            match rest.first_chunk::<32>() {
                // A copy of a constant size is two instructions, where any other is a call.
                Some(block) if length <= 32 => {
                    let end = out.len() + length;
                    out.extend_from_slice(block);
                    out.truncate(end);
                }
                _ => out.extend_from_slice(&rest[..length]),
            }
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

    fn string(&mut self) -> Scan<Cow<'a, str>> {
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
        let (mut end, mut value) = (sign, 0i64);
        let after = loop {
            let byte = *rest.get(end)?;
            if !byte.is_ascii_digit() {
                break byte;
            }
            value = value.wrapping_mul(10).wrapping_add(i64::from(byte - b'0'));
            end += 1;
        };
        let digits = end - sign;
        if !(1..=18).contains(&digits) || (digits > 1 && rest[sign] == b'0') || matches!(after, b'.' | b'e' | b'E') {
            return None;
        }
        self.at += end;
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
