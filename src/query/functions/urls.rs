//! URLs, cut up as `java.net.URL` does: nothing is normalized or decoded, which the `url` crate cannot refrain from.

use arrow::{array::ArrayRef, datatypes::DataType::Utf8};
use freshet_api::error::excerpt;
use url::form_urlencoded;

use super::{
    call::{Call, Lack::Null},
    function::{Function, Parameter::*},
};

const PROTOCOLS: [&str; 6] = ["http", "https", "ftp", "file", "jar", "mailto"];

pub fn functions() -> Vec<Function> {
    vec![
        Function::new("parse_url", &[&[Text, Text], &[Text, Text, Text]], Utf8, parse_url),
        Function::new("url_encode", &[&[Text]], Utf8, url_encode),
        Function::new("url_decode", &[&[Text]], Utf8, url_decode),
    ]
}

struct Url<'a> {
    protocol: &'a str,
    authority: Option<&'a str>,
    user: Option<&'a str>,
    host: &'a str,
    /// The path with the query.
    file: &'a str,
    path: &'a str,
    query: Option<&'a str>,
    fragment: Option<&'a str>,
}

fn cut(text: &str, sign: char) -> (&str, Option<&str>) {
    text.split_once(sign).map_or((text, None), |(before, after)| (before, Some(after)))
}

impl<'a> Url<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        let (protocol, rest) = text.trim_matches(|character| character <= ' ').split_once(':')?;
        let protocol = PROTOCOLS.into_iter().find(|known| known.eq_ignore_ascii_case(protocol))?;
        let (rest, fragment) = cut(rest, '#');
        let (authority, file) = rest.strip_prefix("//").map_or((None, rest), |rest| {
            let (authority, file) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
            (Some(authority), file)
        });
        let (user, address) = match cut(authority.unwrap_or_default(), '@') {
            (address, None) => (None, address),
            (_, Some(address)) if address.contains('@') => (None, ""),
            (user, Some(address)) => (Some(user), address),
        };
        let host_end = if address.starts_with('[') { Some(address.find(']')? + 1) } else { address.find(':') };
        let (host, port) = address.split_at(host_end.unwrap_or(address.len()));
        if !matches!(port, "" | ":") {
            port.strip_prefix(':')?.parse::<i32>().ok().filter(|port| *port >= -1)?;
        }
        let (path, query) = cut(file, '?');
        Some(Self { protocol, authority, user, host, file, path, query, fragment })
    }

    fn part(&self, name: &str) -> Result<Option<&'a str>, String> {
        Ok(match name {
            "PROTOCOL" => Some(self.protocol),
            "AUTHORITY" => self.authority,
            "USERINFO" => self.user,
            "HOST" => Some(self.host),
            "FILE" => Some(self.file),
            "PATH" => Some(self.path),
            "QUERY" => self.query,
            "REF" => self.fragment,
            _ => {
                let known = "PROTOCOL, AUTHORITY, USERINFO, HOST, FILE, PATH, QUERY and REF";
                return Err(format!("a URL has no part `{}`; the parts are {known}", excerpt(name)));
            }
        })
    }
}

fn parse_url(call: &Call) -> Result<ArrayRef, String> {
    let (url, name, key) = (call.text(0), call.text(1), call.text(2));
    call.give_texts(|row| {
        let name = name(row)?;
        let part = Url::parse(url(row)?).ok_or(Null)?.part(name)?.ok_or(Null)?;
        if call.arguments.len() == 2 {
            return Ok(part);
        }
        let key = key(row)?;
        let value = part.split('&').find_map(|pair| pair.strip_prefix(key)?.strip_prefix('='));
        value.filter(|_| name == "QUERY").ok_or(Null)
    })
}

fn url_encode(call: &Call) -> Result<ArrayRef, String> {
    let text = call.text(0);
    call.write_texts(|row, out| text(row).map(|text| out.extend(form_urlencoded::byte_serialize(text.as_bytes()))))
}

fn url_decode(call: &Call) -> Result<ArrayRef, String> {
    let (text, mut decoded) = (call.text(0), Vec::new());
    call.write_texts(|row, out| {
        let mut bytes = text(row)?.bytes();
        decoded.clear();
        while let Some(byte) = bytes.next() {
            let mut digit = || bytes.next().and_then(|digit| char::from(digit).to_digit(16)).ok_or(Null);
            decoded.push(match byte {
                b'+' => b' ',
                b'%' => (digit()? * 16 + digit()?) as u8,
                _ => byte,
            });
        }
        out.push_str(&String::from_utf8_lossy(&decoded));
        Ok(())
    })
}
