//! The codes of legacy character sets that the server reads in another way than the WHATWG tables do.

/// Each is a first and a last code, and the character of the first. They rise.
type Runs = &'static [(u32, u32, u32)];

#[rustfmt::skip]
const BIG5: Runs = &[
    (0xA145, 0xA145, 0x2022), (0xA14E, 0xA14E, 0xFF64), (0xA1C2, 0xA1C2, 0x203E), (0xA1E3, 0xA1E3, 0x223C),
    (0xA1F2, 0xA1F2, 0x2641), (0xA1F3, 0xA1F3, 0x2609), (0xA241, 0xA241, 0xFF0F), (0xA242, 0xA242, 0xFF3C),
    (0xA244, 0xA244, 0xA5), (0xA246, 0xA247, 0xA2), (0xC6A1, 0xC6A1, 0x30FE), (0xC6A2, 0xC6A3, 0x309D),
    (0xC6A4, 0xC6A4, 0x3005), (0xC6A5, 0xC6F7, 0x3041), (0xC6F8, 0xC6FE, 0x30A1), (0xC740, 0xC77E, 0x30A8),
    (0xC7A1, 0xC7B0, 0x30E7), (0xC7B1, 0xC7B2, 0x414), (0xC7B3, 0xC7B3, 0x401), (0xC7B4, 0xC7BA, 0x416),
    (0xC7BB, 0xC7CD, 0x423), (0xC7CE, 0xC7CE, 0x451), (0xC7CF, 0xC7E8, 0x436), (0xC7E9, 0xC7F2, 0x2460),
    (0xC7F3, 0xC7FC, 0x2474),
];
const CP866: Runs = &[(0xFC, 0xFC, 0x207F), (0xFD, 0xFD, 0xB2)];
const EUCJPMS: Runs = &[(0x8FA2C3, 0x8FA2C3, 0xFFE4)];
#[rustfmt::skip]
const GB18030: Runs = &[
    (0xA3A0, 0xA3A0, 0xE5E5), (0xA6D9, 0xA6DF, 0xE78D), (0xA6EC, 0xA6ED, 0xE794), (0xA6F3, 0xA6F3, 0xE796),
    (0xFE59, 0xFE59, 0xE81E), (0xFE61, 0xFE61, 0xE826), (0xFE66, 0xFE67, 0xE82B), (0xFE6D, 0xFE6D, 0xE832),
    (0xFE7E, 0xFE7E, 0xE843), (0xFE90, 0xFE90, 0xE854), (0xFEA0, 0xFEA0, 0xE864),
];
const GB2312: Runs = &[(0xA1A4, 0xA1A4, 0x30FB), (0xA1AA, 0xA1AA, 0x2015)];
const GREEK: Runs = &[(0xA1, 0xA1, 0x2BD), (0xA2, 0xA2, 0x2BC)];
const HEBREW: Runs = &[(0xAF, 0xAF, 0x203E)];
const KOI8U: Runs = &[(0x95, 0x95, 0x2022), (0xAE, 0xAE, 0x255D), (0xBE, 0xBE, 0x256C)];
#[rustfmt::skip]
const SJIS: Runs = &[
    (0x815F, 0x815F, 0x5C), (0x8160, 0x8160, 0x301C), (0x8161, 0x8161, 0x2016), (0x817C, 0x817C, 0x2212),
    (0x8191, 0x8192, 0xA2), (0x81CA, 0x81CA, 0xAC),
];
#[rustfmt::skip]
const UJIS: Runs = &[
    (0xA1C0, 0xA1C0, 0x5C), (0xA1C1, 0xA1C1, 0x301C), (0xA1C2, 0xA1C2, 0x2016), (0xA1DD, 0xA1DD, 0x2212),
    (0xA1F1, 0xA1F2, 0xA2), (0xA2CC, 0xA2CC, 0xAC), (0x8FA2B7, 0x8FA2B7, 0x7E),
];
/// Where the Windows code pages have letters.
const CONTROLS: Runs = &[(0x80, 0x9F, 0x80)];
#[rustfmt::skip]
const EUC_JP_PRIVATE: Runs = &[
    (0xF5A1, 0xF5FE, 0xE000), (0xF6A1, 0xF6FE, 0xE05E), (0xF7A1, 0xF7FE, 0xE0BC), (0xF8A1, 0xF8FE, 0xE11A),
    (0xF9A1, 0xF9FE, 0xE178), (0xFAA1, 0xFAFE, 0xE1D6), (0xFBA1, 0xFBFE, 0xE234), (0xFCA1, 0xFCFE, 0xE292),
    (0xFDA1, 0xFDFE, 0xE2F0), (0xFEA1, 0xFEFE, 0xE34E), (0x8FF5A1, 0x8FF5FE, 0xE3AC), (0x8FF6A1, 0x8FF6FE, 0xE40A),
    (0x8FF7A1, 0x8FF7FE, 0xE468), (0x8FF8A1, 0x8FF8FE, 0xE4C6), (0x8FF9A1, 0x8FF9FE, 0xE524),
    (0x8FFAA1, 0x8FFAFE, 0xE582), (0x8FFBA1, 0x8FFBFE, 0xE5E0), (0x8FFCA1, 0x8FFCFE, 0xE63E),
    (0x8FFDA1, 0x8FFDFE, 0xE69C), (0x8FFEA1, 0x8FFEFE, 0xE6FA),
];

pub struct Deviations {
    tables: &'static [Runs],
    /// How many bytes the character at the front has.
    length: fn(&[u8]) -> usize,
}

fn double_byte(bytes: &[u8]) -> usize {
    if bytes[0].is_ascii() { 1 } else { 2 }
}

fn euc_jp(bytes: &[u8]) -> usize {
    if bytes[0] == 0x8F { 3 } else { double_byte(bytes) }
}

fn shift_jis(bytes: &[u8]) -> usize {
    if (0xA1..=0xDF).contains(&bytes[0]) { 1 } else { double_byte(bytes) }
}

fn gb18030(bytes: &[u8]) -> usize {
    if matches!(bytes, [0x80..=0xFF, b'0'..=b'9', ..]) { 4 } else { double_byte(bytes) }
}

impl Deviations {
    pub fn of(charset: &str) -> Option<&'static Self> {
        Some(match charset {
            "big5" => &Self { tables: &[BIG5], length: double_byte },
            "cp866" => &Self { tables: &[CP866], length: |_| 1 },
            "eucjpms" => &Self { tables: &[EUCJPMS, EUC_JP_PRIVATE], length: euc_jp },
            "gb18030" => &Self { tables: &[GB18030], length: gb18030 },
            "gb2312" => &Self { tables: &[GB2312], length: double_byte },
            "greek" => &Self { tables: &[GREEK], length: |_| 1 },
            "hebrew" => &Self { tables: &[HEBREW], length: |_| 1 },
            "koi8u" => &Self { tables: &[KOI8U], length: |_| 1 },
            "latin5" | "tis620" => &Self { tables: &[CONTROLS], length: |_| 1 },
            "sjis" => &Self { tables: &[SJIS], length: shift_jis },
            "ujis" => &Self { tables: &[UJIS, EUC_JP_PRIVATE], length: euc_jp },
            _ => return None,
        })
    }

    /// The bytes before the first character that deviates, that character, and the bytes after it.
    pub fn split<'a>(&self, bytes: &'a [u8]) -> Option<(&'a [u8], char, &'a [u8])> {
        let mut rest = bytes;
        while !rest.is_empty() {
            let (code, after) = rest.split_at_checked((self.length)(rest))?;
            if let Some(letter) = self.letter(crate::values::big_endian(code) as u32) {
                return Some((&bytes[..bytes.len() - rest.len()], letter, after));
            }
            rest = after;
        }
        None
    }

    fn letter(&self, code: u32) -> Option<char> {
        self.tables.iter().find_map(|runs| {
            let (first, _, letter) = runs.get(runs.partition_point(|(_, last, _)| *last < code))?;
            char::from_u32(letter + code.checked_sub(*first)?)
        })
    }
}
