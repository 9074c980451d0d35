//! Flink's type names.

use std::path::Path;

use arrow::datatypes::DataType;
use freshet_api::{
    Error, Result,
    types::{self, MAX_TYPE_DEPTH},
};

use super::cursor::{Cursor, Kind};

/// `sqlparser` lacks Flink's types, so in a cast each travels as a quoted name: this prefix, and the type.
const PLACEHOLDER: &str = "\u{0}type ";

pub fn placeholder(data_type: &DataType) -> String {
    format!("{PLACEHOLDER}{}", types::name(data_type))
}

pub fn from_placeholder(name: &str) -> Option<DataType> {
    parse_type(name.strip_prefix(PLACEHOLDER)?).ok()
}

pub fn parse_type(text: &str) -> Result<DataType> {
    let mut cursor = Cursor::new(text, Path::new(""));
    let data_type = cursor.data_type()?;
    if cursor.peek().kind == Kind::End { Ok(data_type) } else { Err(cursor.expected("the end of the type")) }
}

impl Cursor<'_> {
    pub fn data_type(&mut self) -> Result<DataType> {
        self.nested_type(0)
    }

    fn nested_type(&mut self, depth: usize) -> Result<DataType> {
        let token = self.peek();
        if depth > MAX_TYPE_DEPTH {
            return Err(Error::new(format!("a type nests at most {MAX_TYPE_DEPTH} levels deep")).at(token.span));
        }
        if token.kind != Kind::Word {
            return Err(self.expected("a type"));
        }
        self.next();
        let refuse = |why: String, hint: &str| Err(Error::new(why).hint(hint).at(token.span));
        let mut data_type = match token.text.to_uppercase().as_str() {
            "BOOLEAN" | "BOOL" => DataType::Boolean,
            "TINYINT" => DataType::Int8,
            "SMALLINT" => DataType::Int16,
            "INT" | "INTEGER" => DataType::Int32,
            "BIGINT" => DataType::Int64,
            "FLOAT" | "REAL" => DataType::Float32,
            "DOUBLE" => {
                self.eat("PRECISION");
                DataType::Float64
            }
            "DECIMAL" | "DEC" | "NUMERIC" => match self.sizes()?[..] {
                [] => DataType::Decimal128(10, 0),
                [precision @ 1..=38] => DataType::Decimal128(precision as u8, 0),
                [precision @ 1..=38, scale] if scale <= precision => DataType::Decimal128(precision as u8, scale as i8),
                _ => {
                    return refuse(
                        "no such DECIMAL".into(),
                        "the precision is 1 to 38, and the scale 0 to the precision",
                    );
                }
            },
            "STRING" | "VARCHAR" | "CHAR" | "TEXT" => self.sizes().map(|_| DataType::Utf8)?,
            "BYTES" | "VARBINARY" | "BINARY" => self.sizes().map(|_| DataType::Binary)?,
            "DATE" => DataType::Date32,
            "TIMESTAMP_LTZ" => self.sizes().map(|_| types::timestamp_ltz())?,
            "TIMESTAMP" => {
                self.sizes()?;
                let zones = [("WITH LOCAL TIME ZONE", true), ("WITH TIME ZONE", true), ("WITHOUT TIME ZONE", false)];
                if self.pick(&zones) == Some(true) { types::timestamp_ltz() } else { types::TIMESTAMP }
            }
            "ARRAY" => {
                self.expect("<")?;
                let element = self.element_type(depth)?;
                self.expect(">")?;
                types::array_of(element)
            }
            "MAP" => {
                self.expect("<")?;
                let key = self.element_type(depth)?;
                self.expect(",")?;
                let value = self.element_type(depth)?;
                self.expect(">")?;
                if key.is_nested() {
                    return refuse("a MAP's key cannot be a nested type".into(), "use STRING or a number");
                }
                types::map_of(key, value)
            }
            "ROW" | "STRUCT" => self.row_type(depth)?,
            "TIME" | "INTERVAL" | "MULTISET" | "RAW" => {
                return refuse(format!("a lake table cannot store the type {}", token.text), "use STRING or BIGINT");
            }
            _ => {
                let known = "the types are BOOLEAN, TINYINT, SMALLINT, INT, BIGINT, FLOAT, DOUBLE, DECIMAL, STRING, \
                             BYTES, DATE, TIMESTAMP, TIMESTAMP_LTZ, ARRAY<..>, MAP<..> and ROW<..>";
                return refuse(format!("unknown type `{}`", token.text), known);
            }
        };
        if self.eat("ARRAY") {
            data_type = types::array_of(data_type);
        }
        Ok(data_type)
    }

    fn sizes(&mut self) -> Result<Vec<u32>> {
        if self.sees("(") { self.list(Self::number) } else { Ok(Vec::new()) }
    }

    fn element_type(&mut self, depth: usize) -> Result<DataType> {
        let data_type = self.nested_type(depth + 1)?;
        if self.sees("NOT NULL") {
            return Err(Error::new("NOT NULL is not supported inside a type")
                .hint("leave it out")
                .at(self.peek().span));
        }
        self.eat("NULL");
        Ok(data_type)
    }

    fn row_type(&mut self, depth: usize) -> Result<DataType> {
        let close = self.pick(&[("<", ">"), ("(", ")")]).ok_or_else(|| self.expected("`<`"))?;
        let mut fields = Vec::<arrow::datatypes::FieldRef>::new();
        loop {
            let name = self.ident()?;
            if fields.iter().any(|field| name.is(field.name())) {
                return Err(Error::new(format!("the field `{name}` is declared twice")).at(name.span));
            }
            self.eat(":");
            fields.push(types::nullable(name.text, self.element_type(depth)?));
            if !self.eat(",") {
                return self.expect(close).map(|()| DataType::Struct(fields.into()));
            }
        }
    }
}
