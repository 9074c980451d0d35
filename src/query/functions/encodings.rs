//! Digests, hexadecimal and Base64.

use std::{fmt::Write, sync::Arc};

use arrow::{
    array::{ArrayRef, BinaryArray},
    datatypes::DataType::{Binary, Utf8},
};
use base64::{
    Engine, alphabet,
    engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig},
};
use freshet_api::error::excerpt;
use sha1::Sha1;
use sha2::{Digest, Sha224, Sha256, Sha384, Sha512};

use super::{
    call::Call,
    function::{Function, Parameter::*},
};

const LOWER_CASE: &[u8; 16] = b"0123456789abcdef";
const UPPER_CASE: &[u8; 16] = b"0123456789ABCDEF";

/// As forgiving as Java's.
const BASE64: GeneralPurpose = GeneralPurpose::new(
    &alphabet::STANDARD,
    GeneralPurposeConfig::new()
        .with_decode_padding_mode(DecodePaddingMode::Indifferent)
        .with_decode_allow_trailing_bits(true),
);

pub fn functions() -> Vec<Function> {
    vec![
        Function::new("sha1", &[&[Bytes]], Utf8, sha1),
        Function::new("sha2", &[&[Bytes, Integer]], Utf8, sha2),
        Function::new("hex", &[&[Integer], &[Bytes]], Utf8, hex),
        Function::new("unhex", &[&[Text]], Binary, unhex),
        Function::new("bin", &[&[Integer]], Utf8, bin),
        Function::new("to_base64", &[&[Bytes]], Utf8, to_base64),
        Function::new("from_base64", &[&[Text]], Utf8, from_base64),
    ]
}

fn write_hex(bytes: &[u8], digits: &[u8; 16], out: &mut String) {
    out.extend(bytes.iter().flat_map(|byte| [byte >> 4, byte & 15]).map(|half| char::from(digits[usize::from(half)])));
}

fn write_digest<D: Digest>(bytes: &[u8], out: &mut String) {
    write_hex(&D::digest(bytes), LOWER_CASE, out);
}

fn sha1(call: &Call) -> Result<ArrayRef, String> {
    let bytes = call.bytes(0);
    call.write_texts(|row, out| bytes(row).map(|bytes| write_digest::<Sha1>(bytes, out)))
}

fn sha2(call: &Call) -> Result<ArrayRef, String> {
    let (bytes, bits) = (call.bytes(0), call.integer(1));
    call.write_texts(|row, out| {
        let write = match bits(row)? {
            224 => write_digest::<Sha224>,
            256 => write_digest::<Sha256>,
            384 => write_digest::<Sha384>,
            512 => write_digest::<Sha512>,
            bits => return Err(format!("a digest has 224, 256, 384 or 512 bits, and not {bits}").into()),
        };
        bytes(row).map(|bytes| write(bytes, out))
    })
}

fn hex(call: &Call) -> Result<ArrayRef, String> {
    let (number, bytes) = (call.integer(0), call.bytes(0));
    call.write_texts(|row, out| {
        match number(row) {
            Ok(number) => _ = write!(out, "{number:X}"),
            Err(_) => write_hex(bytes(row)?, UPPER_CASE, out),
        }
        Ok(())
    })
}

fn unhex(call: &Call) -> Result<ArrayRef, String> {
    let text = call.text(0);
    let byte = |digits: &[u8]| {
        digits.iter().try_fold(0, |high, digit| Some(high << 4 | char::from(*digit).to_digit(16)? as u8))
    };
    let bytes = |row| text(row).ok()?.as_bytes().rchunks(2).rev().map(byte).collect::<Option<Vec<u8>>>();
    Ok(Arc::new((0..call.rows).map(bytes).collect::<BinaryArray>()))
}

fn bin(call: &Call) -> Result<ArrayRef, String> {
    let number = call.integer(0);
    call.write_texts(|row, out| number(row).map(|number| _ = write!(out, "{number:b}")))
}

fn to_base64(call: &Call) -> Result<ArrayRef, String> {
    let bytes = call.bytes(0);
    call.write_texts(|row, out| bytes(row).map(|bytes| BASE64.encode_string(bytes, out)))
}

fn from_base64(call: &Call) -> Result<ArrayRef, String> {
    let (text, mut bytes) = (call.text(0), Vec::new());
    call.write_texts(|row, out| {
        let text = text(row)?;
        bytes.clear();
        BASE64.decode_vec(text, &mut bytes).map_err(|_| format!("`{}` is not Base64", excerpt(text)))?;
        out.push_str(&String::from_utf8_lossy(&bytes));
        Ok(())
    })
}
