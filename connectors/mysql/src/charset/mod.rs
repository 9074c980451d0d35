//! Text in a column's own character set. Snapshots and the log both give it so, and both are decoded here.

mod deviations;

use std::borrow::Cow;

use encoding_rs::Encoding;

use self::deviations::Deviations;

#[derive(Clone, Copy)]
pub enum Charset {
    Utf8,
    Utf32,
    Other(&'static Encoding),
    Deviating(&'static Encoding, &'static Deviations),
}

impl Charset {
    pub fn named(name: &str) -> Option<Self> {
        let label = match name {
            "utf8" | "utf8mb3" | "utf8mb4" | "ascii" => return Some(Self::Utf8),
            "utf32" => return Some(Self::Utf32),
            "ucs2" | "utf16" => "utf-16be",
            "utf16le" => "utf-16le",
            "cp932" => "shift_jis",
            "ujis" | "eucjpms" => "euc-jp",
            "euckr" => "euc-kr",
            "koi8r" => "koi8-r",
            "koi8u" => "koi8-u",
            "latin7" => "iso-8859-13",
            "macroman" => "macintosh",
            "tis620" => "tis-620",
            "latin1" | "latin2" | "latin5" | "greek" | "hebrew" | "gbk" | "gb2312" | "gb18030" | "big5" | "sjis"
            | "cp866" | "cp1250" | "cp1251" | "cp1256" | "cp1257" => name,
            _ => return None,
        };
        let encoding = Encoding::for_label(label.as_bytes())?;
        Some(Deviations::of(name).map_or(Self::Other(encoding), |deviations| Self::Deviating(encoding, deviations)))
    }

    #[inline]
    pub fn decode(self, bytes: &[u8]) -> Option<Cow<'_, str>> {
        match self {
            Self::Utf8 => std::str::from_utf8(bytes).ok().map(Cow::Borrowed),
            Self::Utf32 => {
                let letters = bytes.chunks(4).map(|code| char::from_u32(u32::from_be_bytes(code.try_into().ok()?)));
                letters.collect::<Option<String>>().map(Cow::Owned)
            }
            Self::Other(encoding) => encoding.decode_without_bom_handling_and_without_replacement(bytes),
            Self::Deviating(encoding, deviations) => {
                let plain = |bytes| encoding.decode_without_bom_handling_and_without_replacement(bytes);
                let (mut text, mut rest) = (String::new(), bytes);
                while let Some((before, letter, after)) = deviations.split(rest) {
                    text += &plain(before)?;
                    text.push(letter);
                    rest = after;
                }
                Some(Cow::Owned(text + &plain(rest)?))
            }
        }
    }
}
