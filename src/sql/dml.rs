//! The grammar of `INSERT`, `UPDATE` and `DELETE`.

use freshet_api::{Error, Result};

use super::{
    Query,
    ast::{Ident, Insert, Modify, Name, PartitionColumn, Statement},
    cursor::{Cursor, Kind},
    fragment::Fragment,
    query::Part,
};

impl Cursor<'_> {
    /// `with` holds the common table expressions that stood before it.
    pub(super) fn insert(&mut self, with: Option<Fragment>) -> Result<Statement> {
        let overwrites =
            self.pick(&[("INTO", false), ("OVERWRITE", true)]).ok_or_else(|| self.expected("INTO or OVERWRITE"))?;
        if !self.eat("DYNAMIC TABLE") {
            self.eat_before_name("TABLE");
        }
        let (table, hint, clause) = (self.name()?, self.hint()?, self.peek().span);
        let overwrite = match (overwrites, self.eat("PARTITION")) {
            (true, true) => Some(self.list(Self::partition_value)?),
            (true, false) => Some(Vec::new()),
            (false, false) => None,
            (false, true) => {
                return Err(Error::new("INSERT INTO takes no PARTITION clause")
                    .hint("give the partition columns in the query, like any others")
                    .at(clause));
            }
        };
        let columns =
            if self.sees("(") && !self.sees_query_in_brackets() { self.list(Self::ident)? } else { Vec::new() };
        let query = Query::for_insert(self.query_text(with)?)?;
        Ok(Statement::Insert(Box::new(Insert { table, hint, columns, overwrite, query })))
    }

    pub(super) fn sees_query_in_brackets(&self) -> bool {
        ["( SELECT", "( WITH", "( VALUES", "( ("].iter().any(|words| self.sees(words))
    }

    pub(super) fn partition_value(&mut self) -> Result<PartitionColumn> {
        let name = self.ident()?;
        if !self.eat("=") {
            return Ok(PartitionColumn { name, value: None });
        }
        if self.eat("NULL") {
            return Ok(PartitionColumn { name, value: Some(None) });
        }
        self.pick(&[("DATE", ()), ("TIMESTAMP", ())]);
        let is_quoted = self.peek().kind == Kind::Quoted(b'\'');
        let literal = self.quoted_or_bare("a literal", |c| c.is_whitespace() || ",()".contains(c))?;
        if !is_quoted && literal.text.parse::<f64>().is_err() && !literal.is("true") && !literal.is("false") {
            return Err(Error::new("a partition value must be a literal")
                .hint("put text and dates in single quotes")
                .at(literal.span));
        }
        Ok(PartitionColumn { name, value: Some(Some(literal.text)) })
    }

    pub(super) fn update(&mut self) -> Result<Statement> {
        let (table, from) = self.modified_table("SET")?;
        self.expect("SET")?;
        let (mut assigned, mut select) = (Vec::<Ident>::new(), vec![Part::Sql("SELECT *".into())]);
        while assigned.is_empty() || self.eat(",") {
            let column = self.ident()?;
            self.expect("=")?;
            let value = self.operand(|cursor| cursor.sees(",") || cursor.sees("WHERE"))?;
            select.extend([Part::Sql(", (".into()), value, Part::Sql(format!(") AS \"#{}\"", assigned.len()))]);
            assigned.push(column);
        }
        self.modify(table, assigned, select, from)
    }

    pub(super) fn delete(&mut self) -> Result<Statement> {
        self.expect("FROM")?;
        let (table, from) = self.modified_table("WHERE")?;
        let select = format!("SELECT \"{}\", \"{}\"", Modify::FILE, Modify::ROW);
        self.modify(table, Vec::new(), vec![Part::Sql(select)], from)
    }

    /// A table's name, and its text with any alias.
    fn modified_table(&mut self, next_word: &str) -> Result<(Name, Fragment)> {
        let mut ahead = self.clone();
        let table = ahead.name()?;
        if !ahead.at_statement_end() && !ahead.sees(next_word) {
            ahead.eat("AS");
            ahead.ident()?;
        }
        Ok((table, self.fragment(|cursor| cursor.at >= ahead.at)?))
    }

    /// One whole expression, so that no text can reach out of the brackets that it is put in.
    pub(super) fn operand(&mut self, ends: impl Fn(&Cursor) -> bool) -> Result<Part> {
        let fragment = self.fragment(ends)?;
        super::Expression::new(fragment.clone()).map(|_| Part::Written(fragment))
    }

    fn modify(&mut self, table: Name, assigned: Vec<Ident>, mut parts: Vec<Part>, from: Fragment) -> Result<Statement> {
        parts.extend([Part::Sql("FROM".into()), Part::Written(from)]);
        if self.eat("WHERE") {
            parts.extend([Part::Sql("WHERE".into()), self.operand(|_| false)?]);
        }
        Ok(Statement::Modify(Box::new(Modify { table, assigned, matches: Query::compose(parts)? })))
    }
}
