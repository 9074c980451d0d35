//! JSON paths of names, indexes and wildcards.

use freshet_api::error::excerpt;

use super::document::Json;
use crate::query::functions::compiled::Pattern;

pub struct Path {
    /// Whether what is missing counts as empty, and not as an error.
    pub is_lax: bool,
    /// The steps before the first wildcard, which lead to one value.
    definite: Vec<Step>,
    spreading: Vec<Step>,
}

enum Step {
    Key(String),
    /// From the end if negative.
    Index(i64),
    Every,
}

pub enum Found<'a> {
    One(Json<'a>),
    /// By a path with a wildcard.
    Many(Vec<Json<'a>>),
}

impl Pattern for Path {
    fn compile(text: &str) -> Result<Self, String> {
        let (is_lax, path) = match text.trim_start().split_once(' ') {
            Some((mode, path)) if mode.eq_ignore_ascii_case("lax") => (true, path),
            Some((mode, path)) if mode.eq_ignore_ascii_case("strict") => (false, path),
            _ => (false, text),
        };
        let steps = path.trim().strip_prefix('$').map_or_else(|| steps(&format!(".{}", path.trim())), steps);
        let mut definite = steps.ok_or_else(|| {
            format!("`{}` is not a path of names, indexes and wildcards, such as `$.items[0].name`", excerpt(text))
        })?;
        let wildcard = definite.iter().position(|step| matches!(step, Step::Every));
        Ok(Self { is_lax, spreading: definite.split_off(wildcard.unwrap_or(definite.len())), definite })
    }
}

fn steps(mut rest: &str) -> Option<Vec<Step>> {
    let mut steps = Vec::new();
    while !rest.is_empty() {
        let (step, after) = match rest.as_bytes() {
            [b'.', b'[', ..] => {
                rest = &rest[1..];
                continue;
            }
            [b'[', quote @ (b'\'' | b'"'), ..] => {
                let quote = char::from(*quote);
                let (key, after) = rest[2..].split_once(&format!("{quote}]"))?;
                let is_union = key.replace(' ', "").contains(&format!("{quote},{quote}"));
                ((!is_union).then(|| Step::Key(key.into()))?, after)
            }
            [b'[', ..] => match rest[1..].split_once(']')? {
                ("*", after) => (Step::Every, after),
                (index, after) => (Step::Index(index.trim().parse().ok()?), after),
            },
            _ => {
                let name = rest.strip_prefix('.')?;
                match name.split_at(name.find(['.', '[']).unwrap_or(name.len())) {
                    ("*", after) => (Step::Every, after),
                    // Flink's paths can end in a function, such as `length()`.
                    (key, _) if key.is_empty() || key.ends_with("()") => return None,
                    (key, after) => (Step::Key(key.into()), after),
                }
            }
        };
        steps.push(step);
        rest = after;
    }
    Some(steps)
}

impl Step {
    fn pick<'a>(&self, value: Json<'a>) -> Option<Json<'a>> {
        match self {
            Self::Key(wanted) => value.members().filter(|(key, _)| key == wanted).last().map(|(_, value)| value),
            Self::Index(index @ 0..) => value.elements().nth(*index as usize),
            Self::Index(back) => value.elements().nth(value.elements().count().checked_add_signed(*back as isize)?),
            Self::Every => None,
        }
    }

    fn spread<'a>(&self, values: Vec<Json<'a>>) -> Vec<Json<'a>> {
        let children = |value: Json<'a>| value.elements().chain(value.members().map(|(_, value)| value));
        match self {
            Self::Every => values.into_iter().flat_map(children).collect(),
            _ => values.into_iter().filter_map(|value| self.pick(value)).collect(),
        }
    }
}

impl Path {
    /// `None` for a null as for what is missing, and for text that is not JSON.
    pub fn follow<'a>(&self, text: &'a str) -> Option<Found<'a>> {
        let start = self.definite.iter().try_fold(Json::parse(text)?, |value, step| step.pick(value));
        if self.spreading.is_empty() {
            return start.filter(|value| !value.is_null()).map(Found::One);
        }
        let spread = || self.spreading.iter().fold(Vec::from_iter(start), |values, step| step.spread(values));
        (start.is_some() || self.is_lax).then(|| Found::Many(spread()))
    }
}
