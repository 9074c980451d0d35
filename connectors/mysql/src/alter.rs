//! What `ALTER TABLE` does to a table's rows. Where that is not certain, the table is copied again.

use arrow::datatypes::DataType;
use freshet_api::{
    change::{SourceColumn, TableChange, constant},
    types::{Zone, has_name, same_name, widen},
};
use freshet_database::Verdict;
use freshet_formats::mysql::{MOVING_ROWS, NOT_COLUMNS, Tokens, literal, type_of};
use sqlparser::tokenizer::Token;

use crate::table::{Column, Table, stored_type, type_name};

/// With these, the server fills a column's values in.
const COMPUTED: [&str; 2] = ["AS", "PRIMARY KEY"];
/// The types that are stored as text, apart from those that end in `text`.
const TEXTS: [&str; 8] = ["char", "varchar", "enum", "set", "time", "json", "decimal", "numeric"];
const CONVERTED: [&str; 3] = ["CHARACTER SET", "CHARSET", "COLLATE"];

struct Definition {
    name: String,
    spelling: String,
    is_required: bool,
    is_computed: bool,
    is_counted: bool,
    /// The character set or collation that it names.
    charset: Option<String>,
    /// `Some(None)` for one that is no constant.
    default: Option<Option<String>>,
}

enum Clause {
    Add(Definition, Presence),
    Drop(String),
    Rename(String, String),
    Redefine(String, Definition),
    SetDefault(String),
    /// It may change any row. This says what was done to the table.
    Unknown(&'static str),
}

impl Clause {
    fn adds(&self, name: &str) -> bool {
        matches!(self, Self::Add(own, _) if same_name(&own.name, name))
    }
}

#[derive(PartialEq)]
enum Presence {
    IsNew,
    MayExist,
}

pub struct Alteration(Vec<Clause>);

fn definition(mut tokens: Tokens) -> Option<Definition> {
    let name = tokens.name()?;
    let has = |words: &str| tokens.after(words).is_some();
    // Of several, the last counts.
    let default = std::iter::successors(tokens.after("DEFAULT"), |rest| rest.after("DEFAULT")).last();
    let default = default.filter(|value| !value.clone().eat("NULL"));
    // Two strings in a row are one value.
    let is_whole =
        |value: &Tokens| !matches!(value.0.get(1), Some(Token::SingleQuotedString(_) | Token::DoubleQuotedString(_)));
    let spelling = type_of(tokens)?;
    // The server would first make a number of `007`.
    let is_misread = |value: &Tokens| {
        stored_type(&spelling) == DataType::Utf8 && !matches!(value.0, [Token::SingleQuotedString(_), ..])
    };
    // Unless it says NULL, the server's settings can put the present time in the place of NULL.
    let is_stamped = type_name(&spelling) == "timestamp" && (has("NOT NULL") || !has("NULL"));
    Some(Definition {
        name,
        spelling: spelling.clone(),
        is_required: has("NOT NULL") && default.is_none(),
        is_computed: is_stamped || COMPUTED.into_iter().any(has),
        is_counted: has("AUTO_INCREMENT") || has("SERIAL"),
        charset: has("BYTE").then(|| "binary".into()).or_else(|| {
            let mut name = CONVERTED.into_iter().find_map(|words| tokens.after(words))?;
            Some(literal(name.0).or_else(|| name.name()).unwrap_or_default().to_lowercase())
        }),
        default: default.map(|value| literal(value.0).filter(|_| is_whole(&value) && !is_misread(&value))),
    })
}

fn becomes_blackhole(tokens: Tokens) -> bool {
    let Some(Tokens(rest)) = tokens.after("ENGINE") else { return false };
    let mut name = Tokens(rest.strip_prefix(&[Token::Eq]).unwrap_or(rest));
    literal(name.0).or_else(|| name.name()).is_some_and(|name| name.eq_ignore_ascii_case("BLACKHOLE"))
}

/// `None` if it is not understood.
fn clauses(mut tokens: Tokens) -> Option<Vec<Clause>> {
    let column = |tokens: &mut Tokens| {
        let is_column = tokens.eat("COLUMN") || !tokens.clone().eat_any(&NOT_COLUMNS);
        let presence =
            if tokens.eat_any(&["IF NOT EXISTS", "IF EXISTS"]) { Presence::MayExist } else { Presence::IsNew };
        is_column.then_some(presence)
    };
    let clause =
        if tokens.eat_any(&MOVING_ROWS) || tokens.eat_any(&["CONVERT PARTITION", "CONVERT TABLE", "REORGANIZE"]) {
            Clause::Unknown("has had partitions changed")
        } else if tokens.eat_any(&["ADD PRIMARY", "DROP PRIMARY"])
            || (tokens.clone().eat("ADD CONSTRAINT") && tokens.after("PRIMARY KEY").is_some())
        {
            Clause::Unknown("has had its key changed")
        } else if becomes_blackhole(tokens) {
            Clause::Unknown("has become a BLACKHOLE table")
        } else if tokens.eat("ADD SYSTEM VERSIONING") {
            Clause::Unknown("has become system-versioned")
        } else if tokens.eat_any(&["CONVERT TO CHARACTER SET", "CONVERT TO CHARSET"]) {
            if tokens.eat("utf8mb4") { return Some(Vec::new()) } else { Clause::Unknown("has had its text converted") }
        } else if tokens.eat("ADD") {
            let Some(presence) = column(&mut tokens) else { return Some(Vec::new()) };
            let [Token::LParen, several @ .., Token::RParen] = tokens.0 else {
                return Some(vec![Clause::Add(definition(tokens)?, presence)]);
            };
            let columns = Tokens(several).split(Token::Comma).filter(|own| !own.clone().eat_any(&NOT_COLUMNS));
            return columns.map(|own| Some(Clause::Add(definition(own)?, Presence::MayExist))).collect();
        } else if tokens.eat("DROP") {
            if column(&mut tokens).is_none() { return Some(Vec::new()) } else { Clause::Drop(tokens.name()?) }
        } else if tokens.eat("CHANGE") {
            column(&mut tokens);
            Clause::Redefine(tokens.name()?, definition(tokens)?)
        } else if tokens.eat("MODIFY") {
            column(&mut tokens);
            Clause::Redefine(tokens.clone().name()?, definition(tokens)?)
        } else if tokens.eat("RENAME COLUMN") {
            column(&mut tokens);
            Clause::Rename(tokens.name()?, tokens.eat("TO").then(|| tokens.name())??)
        } else if tokens.eat("ALTER") && tokens.after("SET DEFAULT").is_some() {
            column(&mut tokens);
            Clause::SetDefault(tokens.name()?)
        } else {
            return Some(Vec::new());
        };
    Some(vec![clause])
}

/// The value that rows have in a new column, as long as it is surely the one that the statement spells.
fn default_of(own: &Definition, text: &str) -> Option<String> {
    let (data_type, kind) = (stored_type(&own.spelling), type_name(&own.spelling));
    let is_plain = match &*kind {
        // The server may cut blanks off, and has no escapes for a bell or a form feed.
        _ if text.ends_with(' ') || text.contains(['\x07', '\x0c']) => false,
        "enum" => own.spelling.contains(&format!("'{text}'")),
        "datetime" => !text.contains(['.', '+']) && text.matches('-').count() == 2,
        "char" | "varchar" | "date" | "decimal" | "numeric" | "bool" | "boolean" | "integer" => true,
        "double" => !own.spelling.contains('('),
        _ => kind.ends_with("int"),
    };
    (is_plain && constant(text, &data_type, &Zone::utc().ok()?).is_ok()).then(|| text.into())
}

/// Whether only the server can tell the column's type, which has many other names, such as `INT8` and `LONG VARBINARY`.
fn has_unknown_type(own: &Definition) -> bool {
    let kind = type_name(&own.spelling);
    let is_text = kind.ends_with("text") || TEXTS.contains(&&*kind);
    (stored_type(&own.spelling) == DataType::Utf8 && !is_text) || own.charset.as_deref() == Some("binary")
}

/// Whether every value stays what it was.
fn keeps_values(old: &Column, new: &Definition) -> bool {
    let (from, to, kind) = (stored_type(&old.spelling), stored_type(&new.spelling), type_name(&new.spelling));
    let labels = |spelling: &str| spelling.split_once("('").map(|(_, labels)| labels.to_owned());
    let is_same = old.spelling.eq_ignore_ascii_case(&new.spelling) && labels(&old.spelling) == labels(&new.spelling);
    let is_number = |kind: &str| kind.ends_with("int") || ["integer", "decimal", "bool", "boolean"].contains(&kind);
    let is_text = |kind: &str| kind == "varchar" || kind.ends_with("text");
    let old_kind = type_name(&old.spelling);
    let is_wider = match () {
        () if is_number(&old_kind) && is_number(&kind) => widen::scalars(&from, &to, true).as_ref() == Some(&to),
        () if old_kind == "enum" && kind == "enum" => {
            new.spelling[4..].starts_with(old.spelling[4..].trim_end_matches(')'))
        }
        () => is_text(&kind) && (is_text(&old_kind) || old_kind == "char") && to == DataType::Utf8,
    };
    let is_converted = new.charset.as_ref().is_some_and(|charset| !charset.starts_with("utf8mb4"));
    (is_same || is_wider) && !is_converted
}

impl Alteration {
    /// From what follows the table's name. Unless the server `is_strict`, it makes values fit a new definition.
    pub fn parse(tokens: Tokens, is_strict: bool) -> Self {
        let unknown = || vec![Clause::Unknown("was altered by a statement that is not understood")];
        let loosened = |clause| match clause {
            Clause::Redefine(..) if !is_strict => Clause::Unknown("has had a column redefined outside strict mode"),
            clause => clause,
        };
        Self(
            tokens
                .split(Token::Comma)
                .flat_map(|clause| clauses(clause).unwrap_or_else(unknown))
                .map(loosened)
                .collect(),
        )
    }

    pub fn apply(&self, table: &Table) -> Verdict<Table> {
        self.changes(table).map_or_else(Verdict::CopyAgain, |(table, changes)| Verdict::Follow(table, changes))
    }

    fn changes(&self, before: &Table) -> Result<(Table, Vec<TableChange>), String> {
        let (mut columns, mut changes) = (before.columns.iter().cloned().map(Some).collect::<Vec<_>>(), Vec::new());
        let place = |name: &str| before.columns.iter().position(|column| same_name(&column.name, name));
        for clause in &self.0 {
            let (from, to) = match clause {
                Clause::Unknown(what) => return Err((*what).into()),
                Clause::Add(own, Presence::MayExist) if place(&own.name).is_some() => continue,
                Clause::Add(own, _) if has_unknown_type(own) => {
                    return Err(format!("has the new column `{}`, whose type is not certain", own.name));
                }
                Clause::SetDefault(name) if self.0.iter().any(|other| other.adds(name)) => {
                    return Err(format!("has the new column `{name}`, whose values the server has filled in"));
                }
                Clause::SetDefault(_) => continue,
                Clause::Add(own, _) => {
                    let default = own.default.as_ref().map(|text| default_of(own, text.as_ref()?));
                    if own.is_computed || own.is_counted || default == Some(None) {
                        return Err(format!(
                            "has the new column `{}`, whose values the server has filled in",
                            own.name
                        ));
                    }
                    let (name, spelling) = (own.name.clone(), own.spelling.clone());
                    let (data_type, is_required, default) =
                        (stored_type(&spelling), own.is_required, default.flatten());
                    changes.push(TableChange::AddColumn(SourceColumn {
                        name: name.clone(),
                        data_type,
                        is_required,
                        default,
                    }));
                    columns.push(Some(Column {
                        name,
                        spelling,
                        charset: String::new(),
                        collation: String::new(),
                        is_counted: false,
                    }));
                    continue;
                }
                Clause::Drop(name) if has_name(&before.key, name) => return Err("has had its key changed".into()),
                Clause::Drop(name) => {
                    changes.extend(
                        place(name).and_then(|at| columns[at].take()).map(|_| TableChange::DropColumn(name.clone())),
                    );
                    continue;
                }
                Clause::Rename(from, to) => (from, to),
                Clause::Redefine(from, own) => (from, &own.name),
            };
            let Some(column) = place(from).and_then(|at| columns[at].as_mut()) else { continue };
            if let Clause::Redefine(_, own) = clause {
                if !keeps_values(column, own) || own.is_computed || (own.is_counted && !column.is_counted) {
                    return Err(format!("has had `{from}` redefined, which can change its values"));
                }
                (column.spelling, column.is_counted) = (own.spelling.clone(), own.is_counted);
            }
            changes.extend(
                (!same_name(from, to)).then(|| TableChange::RenameColumn { from: from.clone(), to: to.clone() }),
            );
            column.name.clone_from(to);
        }
        let mut after = before.clone();
        for name in &mut after.key {
            if let Some(column) = place(name).and_then(|at| columns[at].as_ref()) {
                name.clone_from(&column.name);
            }
        }
        after.columns = columns.into_iter().flatten().collect();
        Ok((after, TableChange::one_by_one(changes).ok_or("has had columns trade names")?))
    }
}
