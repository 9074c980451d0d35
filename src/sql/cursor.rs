//! Reads tokens on demand, so that a statement can also take raw text.

use std::path::Path;

use freshet_api::{Error, Options, Result, Span, error::excerpt, options::Entry};

use super::ast::{Ident, Name};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A keyword, a plain name or a number.
    Word,
    /// Enclosed in this quote character.
    Quoted(u8),
    Symbol(char),
    /// `/*+ .. */`
    Hint,
    /// A string, name or comment that runs to the end of the text.
    Unclosed,
    End,
}

#[derive(Clone, Copy)]
pub struct Token<'a> {
    pub kind: Kind,
    pub text: &'a str,
    pub span: Span,
}

impl Token<'_> {
    pub fn is(&self, word: &str) -> bool {
        self.text.eq_ignore_ascii_case(word)
    }

    pub fn unquoted(&self) -> String {
        match self.kind {
            Kind::Quoted(quote) => {
                let quote = char::from(quote).to_string();
                self.text[1..self.text.len() - 1].replace(&quote.repeat(2), &quote)
            }
            _ => self.text.into(),
        }
    }
}

#[derive(Clone)]
pub struct Cursor<'a> {
    text: &'a str,
    /// The end of the last token taken.
    pub at: usize,
    base_dir: &'a Path,
    pub censor: Option<&'a dyn Censor>,
}

/// Sees each option as it is read, wherever it stands, and may mark or refuse it.
pub trait Censor: Sync {
    fn pass(&self, entry: Entry) -> Result<Entry>;

    /// For a hint, whose options have passed one by one.
    fn check_hint(&self, hint: &Options) -> Result<()>;
}

/// The tokens of `text` from the offset `at` on.
pub fn tokens(text: &str, at: usize) -> impl Iterator<Item = Token<'_>> {
    let mut cursor = Cursor { at, ..Cursor::new(text, Path::new("")) };
    std::iter::from_fn(move || Some(cursor.next()).filter(|token| token.kind != Kind::End))
}

/// Whether `text` ends with a semicolon that is not within quotes, a comment or a statement set.
pub fn ends_statement(text: &str) -> bool {
    tokens(text, 0).last().is_some_and(|token| token.kind == Kind::Symbol(';')) && !leaves_set_open(text)
}

/// Whether `text` has the start of a statement set, and not its end.
pub fn leaves_set_open(text: &str) -> bool {
    let tokens: Vec<_> = tokens(text, 0).collect();
    tokens.split(|token| token.kind == Kind::Symbol(';')).fold(false, |is_open, statement| match statement {
        [first, second, third, ..] if (first.is("BEGIN") || first.is("EXECUTE")) && second.is("STATEMENT") => {
            third.is("SET")
        }
        [only] if only.is("END") => false,
        _ => is_open,
    })
}

impl<'a> Cursor<'a> {
    pub fn new(text: &'a str, base_dir: &'a Path) -> Self {
        Self { text, at: 0, base_dir, censor: None }
    }

    /// A cursor over a hint's inside.
    fn inside(&self, hint: Token) -> Self {
        Self { text: &self.text[..hint.span.end - 2], at: hint.span.start + 3, ..self.clone() }
    }

    /// Where the next token starts, past white space and comments.
    fn token_start(&self) -> usize {
        let mut at = self.at;
        loop {
            at = self.text.len() - self.text[at..].trim_start().len();
            let rest = &self.text[at..];
            let in_url = self.text[..at].ends_with(':') || self.text[..at].ends_with(":/");
            at += if rest.starts_with("--") || (rest.starts_with("//") && !in_url) {
                rest.find('\n').unwrap_or(rest.len())
            } else if let Some(size) =
                rest.strip_prefix("/*").filter(|rest| !rest.starts_with('+')).and_then(|rest| rest.find("*/"))
            {
                size + 4
            } else {
                return at;
            };
        }
    }

    pub fn peek(&self) -> Token<'a> {
        let start = self.token_start();
        let rest = &self.text[start..];
        let is_word = |c: char| c.is_alphanumeric() || c == '_';
        let (kind, size) = match rest.chars().next() {
            None => (Kind::End, 0),
            Some(quote @ ('\'' | '"' | '`')) => {
                quoted_size(rest, quote).map_or((Kind::Unclosed, rest.len()), |size| (Kind::Quoted(quote as u8), size))
            }
            Some('/') if rest.starts_with("/*") => {
                rest[2..].find("*/").map_or((Kind::Unclosed, rest.len()), |size| (Kind::Hint, size + 4))
            }
            Some(first) if is_word(first) => (Kind::Word, rest.find(|c| !is_word(c)).unwrap_or(rest.len())),
            Some(symbol) => (Kind::Symbol(symbol), symbol.len_utf8()),
        };
        Token { kind, text: &rest[..size], span: Span { start, end: start + size } }
    }

    pub fn next(&mut self) -> Token<'a> {
        let token = self.peek();
        self.at = token.span.end;
        token
    }

    /// Takes `words`, which are keywords or symbols with spaces between them, if all of them come next.
    pub fn eat(&mut self, words: &str) -> bool {
        let mut ahead = self.clone();
        let found = words.split(' ').all(|word| ahead.next().is(word));
        if found {
            *self = ahead;
        }
        found
    }

    pub fn sees(&self, words: &str) -> bool {
        self.clone().eat(words)
    }

    /// Takes whichever of `choices` comes next.
    pub fn pick<T: Copy>(&mut self, choices: &[(&str, T)]) -> Option<T> {
        choices.iter().find(|(words, _)| self.eat(words)).map(|(_, value)| *value)
    }

    pub fn expect(&mut self, words: &str) -> Result<()> {
        if self.eat(words) { Ok(()) } else { Err(self.expected(&format!("`{words}`"))) }
    }

    pub fn at_statement_end(&self) -> bool {
        matches!(self.peek().kind, Kind::End | Kind::Symbol(';'))
    }

    pub fn expected(&self, what: &str) -> Error {
        let token = self.peek();
        let found = match token.kind {
            Kind::Unclosed => return unclosed(token),
            Kind::End => {
                return Error::new(format!("expected {what}, found the end")).at(Span { start: self.at, end: self.at });
            }
            // It might be a password.
            Kind::Quoted(b'\'') => "a string".into(),
            Kind::Hint => "a hint".into(),
            _ => format!("`{}`", excerpt(token.text)),
        };
        let error = Error::new(format!("expected {what}, found {found}")).at(token.span);
        match token.kind {
            Kind::Symbol('‘' | '’' | '“' | '”') => error.hint("use straight quotes: '"),
            Kind::Symbol('-' | '*' | '\\' | '[') => {
                error.hint("put a name or pattern with special characters in backticks")
            }
            _ => error,
        }
    }

    pub fn ident(&mut self) -> Result<Ident> {
        let token = self.peek();
        if !matches!(token.kind, Kind::Word | Kind::Quoted(b'`' | b'"')) {
            return Err(self.expected("a name"));
        }
        self.next();
        Ok(Ident { text: token.unquoted(), quoted: token.kind != Kind::Word, span: Some(token.span) })
    }

    pub fn name(&mut self) -> Result<Name> {
        let mut name = Name { qualifiers: Vec::new(), last: self.ident()? };
        while self.eat(".") {
            let next = self.ident()?;
            name.qualifiers.push(std::mem::replace(&mut name.last, next));
        }
        Ok(name)
    }

    pub fn string(&mut self) -> Result<String> {
        match self.peek().kind {
            Kind::Quoted(b'\'') => Ok(self.next().unquoted()),
            _ => Err(self.expected("a string in single quotes")),
        }
    }

    pub fn number<T: std::str::FromStr>(&mut self) -> Result<T> {
        let number = self.peek().text.parse().map_err(|_| self.expected("a number"))?;
        self.next();
        Ok(number)
    }

    /// `(item, ..)`, where a last comma is allowed.
    pub fn list<T>(&mut self, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        self.expect("(")?;
        let mut items = Vec::new();
        while !self.eat(")") {
            items.push(item(self)?);
            if !self.eat(",") && !self.sees(")") {
                return Err(self.expected("`,` or `)`"));
            }
        }
        Ok(items)
    }

    /// Text in any quotes, or else bare text up to a character that `ends` it.
    pub fn quoted_or_bare(&mut self, what: &str, ends: impl Fn(char) -> bool) -> Result<Ident> {
        let token = self.peek();
        let rest = &self.text[token.span.start..];
        let bare = rest[..rest.find(ends).unwrap_or(rest.len())].trim_end();
        let (text, size) = match token.kind {
            Kind::Quoted(_) => (token.unquoted(), token.text.len()),
            Kind::Unclosed | Kind::Symbol('‘' | '“') => return Err(self.expected(what)),
            _ if bare.is_empty() => return Err(self.expected(what)),
            _ => {
                let comments = [" --", " //", " /*", "\t--"].iter().filter_map(|comment| bare.find(comment));
                let bare = bare[..comments.min().unwrap_or(bare.len())].trim_end();
                (bare.into(), bare.len())
            }
        };
        self.at = token.span.start + size;
        Ok(Ident { text, quoted: false, span: Some(Span { start: token.span.start, end: self.at }) })
    }

    pub fn key(&mut self) -> Result<Ident> {
        self.quoted_or_bare("a key", |c| c.is_whitespace() || "=,();".contains(c))
    }

    /// `(key = value, ..)`
    pub fn options(&mut self) -> Result<Options> {
        let mut options = Options::default();
        self.list(|cursor| {
            let key = cursor.key()?;
            cursor.expect("=")?;
            let value = cursor.quoted_or_bare("a value", |c| ",)\n".contains(c))?;
            let entry = Entry { span: key.span, ..Entry::new(&key.text, value.text, cursor.base_dir) };
            // A client's is masked once it is used or stored: any word that one sent would otherwise vanish from all messages.
            if cursor.censor.is_none() {
                entry.remember_secret();
            }
            if options.entry(&entry.key).is_some() {
                return Err(Error::new(format!("option '{key}' is given twice")).hint("keep one").at(key.span));
            }
            options.set(match cursor.censor {
                Some(censor) => censor.pass(entry).map_err(|error| error.at(key.span))?,
                None => entry,
            });
            Ok(())
        })?;
        Ok(options)
    }

    /// The options of a `/*+ OPTIONS(..) */` hint, if one comes next.
    pub fn hint(&mut self) -> Result<Options> {
        if self.peek().kind != Kind::Hint {
            return Ok(Options::default());
        }
        let token = self.next();
        let mut inside = self.inside(token);
        inside.expect("OPTIONS").map_err(|error| error.hint("the only hint is /*+ OPTIONS('key' = 'value') */"))?;
        let options = inside.options()?;
        self.censor.iter().try_for_each(|censor| censor.check_hint(&options))?;
        if inside.peek().kind == Kind::End { Ok(options) } else { Err(inside.expected("the end of the hint")) }
    }

    /// The raw text up to the semicolon, or the inside of a value that is wholly in quotes.
    pub fn raw_value(&mut self) -> Result<String> {
        let mut ahead = self.clone();
        let token = ahead.next();
        if matches!(token.kind, Kind::Quoted(_)) && ahead.at_statement_end() {
            *self = ahead;
            return Ok(token.unquoted());
        }
        let rest = &self.text[self.at..];
        let raw = &rest[..rest.find(';').unwrap_or(rest.len())];
        if raw.trim().contains('\n') {
            return Err(Error::new("the value runs on over several lines")
                .hint("end the SET with a semicolon, or put the value in quotes")
                .at(Span { start: token.span.start, end: self.at + raw.len() }));
        }
        self.at += raw.len();
        Ok(raw.trim().into())
    }
}

pub fn unclosed(token: Token) -> Error {
    let (what, close) = if token.text.starts_with('/') { ("comment", "*/") } else { ("quote", &token.text[..1]) };
    let opening = Span { start: token.span.start, end: token.span.start + close.len() };
    Error::new(format!("this {what} is never closed")).hint(format!("close it with {close}")).at(opening)
}

/// The size of the quoted text that `rest` starts with. A doubled quote stands for itself.
fn quoted_size(rest: &str, quote: char) -> Option<usize> {
    let mut size = 1;
    loop {
        size += rest[size..].find(quote)? + 1;
        if !rest[size..].starts_with(quote) {
            return Some(size);
        }
        size += 1;
    }
}
