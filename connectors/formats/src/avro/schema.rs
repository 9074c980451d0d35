//! An Avro schema, compiled to the nodes that a value is read by and the types that it is stored as.

use std::{collections::HashMap, sync::Arc};

use arrow::datatypes::DataType;
use freshet_api::{
    change::SourceColumn,
    types::{self, MAX_TYPE_DEPTH, TIMESTAMP, render::quote},
};
use serde_json::Value;

use crate::typing::{self, Spelling, Typing, connect};

/// Named types can be used again and again, so a short schema can describe a vast one.
const MOST_FIELDS: usize = 100_000;

pub enum Encoding {
    Null,
    Boolean,
    Long,
    Float,
    Double,
    Bytes,
    Fixed(usize),
    String,
    /// Each symbol as JSON.
    Enum(Vec<String>),
    Array(usize),
    Map(usize),
    Union(Vec<usize>),
    /// Each field's name as JSON, and its node.
    Record(Vec<(String, usize)>),
}

pub struct Node {
    pub encoding: Encoding,
    pub spelling: Spelling,
    data_type: DataType,
    /// The fields in its type, at all levels, and the number of those levels.
    size: (usize, usize),
    row: Option<Arc<Typing>>,
}

impl Node {
    fn new(encoding: Encoding, data_type: DataType) -> Self {
        Self { encoding, spelling: Spelling::Plain, data_type, size: (0, 0), row: None }
    }
}

pub struct Schema {
    pub id: u32,
    pub(super) nodes: Vec<Node>,
    pub(super) root: usize,
    names: HashMap<String, usize>,
}

fn quoted(text: &str) -> String {
    let mut json = String::new();
    quote(text, &mut json);
    json
}

fn logical(schema: &Value) -> Option<(DataType, Spelling)> {
    if let Some(logical) =
        schema["connect.name"].as_str().and_then(|name| connect::logical(name, &schema["connect.parameters"]))
    {
        return Some(logical);
    }
    let instant = |digits| (types::timestamp_ltz(), Spelling::Epoch { digits, is_instant: true });
    let local = |digits| (TIMESTAMP, Spelling::Epoch { digits, is_instant: false });
    Some(match (schema["logicalType"].as_str().or(schema["connect.type"].as_str())?, schema["type"].as_str()?) {
        ("decimal", "bytes" | "fixed") => {
            let scale = connect::number(&schema["scale"]).unwrap_or(0);
            (typing::decimal(connect::number(&schema["precision"]), scale), Spelling::Decimal { scale })
        }
        ("date", "int") => (DataType::Date32, Spelling::Days),
        ("time-millis", "int") => (DataType::Utf8, Spelling::TimeOfDay { digits: 3 }),
        ("time-micros", "long") => (DataType::Utf8, Spelling::TimeOfDay { digits: 6 }),
        ("timestamp-millis", "long") => instant(3),
        ("timestamp-micros", "long") => instant(6),
        ("timestamp-nanos", "long") => instant(9),
        ("local-timestamp-millis", "long") => local(3),
        ("local-timestamp-micros", "long") => local(6),
        ("local-timestamp-nanos", "long") => local(9),
        ("int8", "int") => (DataType::Int8, Spelling::Plain),
        ("int16", "int") => (DataType::Int16, Spelling::Plain),
        _ => return None,
    })
}

impl Schema {
    /// The last of `texts` is the schema. Those before it define the types that it refers to.
    pub fn new(id: u32, texts: &[String]) -> Result<Self, String> {
        let mut schema = Self { id, nodes: Vec::new(), root: 0, names: HashMap::new() };
        for text in texts {
            schema.root =
                schema.compile(&serde_json::from_str(text).map_err(|cause| format!("invalid JSON: {cause}"))?, "")?;
        }
        Ok(schema)
    }

    /// The node of the one type besides null that `node` can have.
    fn without_null(&self, node: usize) -> Option<&Node> {
        let Encoding::Union(branches) = &self.nodes[node].encoding else { return Some(&self.nodes[node]) };
        let mut others =
            branches.iter().map(|branch| &self.nodes[*branch]).filter(|node| !matches!(node.encoding, Encoding::Null));
        others.next().filter(|_| others.next().is_none())
    }

    /// The typing of a value that is a row.
    pub fn row(&self) -> Result<Arc<Typing>, String> {
        let row = self.without_null(self.root).and_then(|node| node.row.clone());
        row.ok_or_else(|| format!("the schema {} is not that of a record", self.id))
    }

    /// The typing of the rows in a Debezium envelope.
    pub fn image(&self) -> Result<Arc<Typing>, String> {
        let image = || {
            let Encoding::Record(fields) = &self.without_null(self.root)?.encoding else { return None };
            self.without_null(fields.iter().find(|(name, _)| name == "\"after\"")?.1)?.row.clone()
        };
        image().ok_or_else(|| format!("the schema {} is not that of a Debezium envelope", self.id))
    }

    fn push(&mut self, node: Node) -> usize {
        self.nodes.push(node);
        self.nodes.len() - 1
    }

    fn compile(&mut self, schema: &Value, namespace: &str) -> Result<usize, String> {
        let kind = match schema {
            Value::Array(branches) => return self.union(branches, namespace),
            Value::String(kind) => kind,
            _ => match &schema["type"] {
                Value::String(kind) => kind,
                Value::Null => return Err("a type is missing".into()),
                inner => return self.compile(inner, namespace),
            },
        };
        let mut node = match kind.as_str() {
            "null" => Node::new(Encoding::Null, DataType::Null),
            "boolean" => Node::new(Encoding::Boolean, DataType::Boolean),
            "int" => Node::new(Encoding::Long, DataType::Int32),
            "long" => Node::new(Encoding::Long, DataType::Int64),
            "float" => Node::new(Encoding::Float, DataType::Float32),
            "double" => Node::new(Encoding::Double, DataType::Float64),
            "bytes" => Node::new(Encoding::Bytes, DataType::Binary),
            "string" => Node::new(Encoding::String, DataType::Utf8),
            "array" if schema.is_object() => {
                self.container(&schema["items"], namespace, Encoding::Array, types::array_of)?
            }
            "map" if schema.is_object() => self
                .container(&schema["values"], namespace, Encoding::Map, |value| types::map_of(DataType::Utf8, value))?,
            "record" | "error" | "enum" | "fixed" if schema.is_object() => return self.named(kind, schema, namespace),
            name => {
                let known = self.names.get(&format!("{namespace}.{name}")).or_else(|| self.names.get(name));
                return known.copied().ok_or_else(|| format!("the type `{name}` is unknown"));
            }
        };
        if let Some(logical) = logical(schema) {
            (node.data_type, node.spelling) = logical;
        }
        Ok(self.push(node))
    }

    /// A value that can have several types is kept as text.
    fn union(&mut self, branches: &[Value], namespace: &str) -> Result<usize, String> {
        let branches = branches.iter().map(|branch| self.compile(branch, namespace)).collect::<Result<_, _>>()?;
        let union = self.push(Node::new(Encoding::Union(branches), DataType::Utf8));
        if let Some((data_type, size)) = self.without_null(union).map(|only| (only.data_type.clone(), only.size)) {
            (self.nodes[union].data_type, self.nodes[union].size) = (data_type, size);
        }
        Ok(union)
    }

    fn container(
        &mut self,
        items: &Value,
        namespace: &str,
        encoding: fn(usize) -> Encoding,
        data_type: fn(DataType) -> DataType,
    ) -> Result<Node, String> {
        let items = self.compile(items, namespace)?;
        let Node { data_type: item_type, size: (fields, levels), .. } = &self.nodes[items];
        Ok(match *levels < MAX_TYPE_DEPTH {
            true => Node { size: (*fields, levels + 1), ..Node::new(encoding(items), data_type(item_type.clone())) },
            false => Node::new(encoding(items), DataType::Utf8),
        })
    }

    fn named(&mut self, kind: &str, schema: &Value, outer: &str) -> Result<usize, String> {
        let name = schema["name"].as_str().ok_or("a named type has no name")?;
        let (namespace, name) = name.rsplit_once('.').unwrap_or((schema["namespace"].as_str().unwrap_or(outer), name));
        // Where a type holds itself, it is kept as text.
        let number = self.push(Node::new(Encoding::Record(Vec::new()), DataType::Utf8));
        self.names.insert(if namespace.is_empty() { name.into() } else { format!("{namespace}.{name}") }, number);
        let list = |key: &str| schema[key].as_array().ok_or_else(|| format!("`{name}` has no {key}"));
        let mut node = match kind {
            "fixed" => Node::new(
                Encoding::Fixed(schema["size"].as_u64().ok_or("a fixed type has no size")? as usize),
                DataType::Binary,
            ),
            "enum" => {
                Node::new(Encoding::Enum(list("symbols")?.iter().map(Value::to_string).collect()), DataType::Utf8)
            }
            _ => self.record(list("fields")?, namespace)?,
        };
        if let Some(logical) = logical(schema) {
            (node.data_type, node.spelling) = logical;
        }
        self.nodes[number] = node;
        Ok(number)
    }

    fn record(&mut self, fields: &[Value], namespace: &str) -> Result<Node, String> {
        let (mut nodes, mut columns, mut size) = (Vec::new(), Vec::new(), (0, 0));
        for field in fields {
            let name = field["name"].as_str().ok_or("a field has no name")?;
            let number = self.compile(&field["type"], namespace)?;
            let node = &self.nodes[number];
            size = (size.0 + 1 + node.size.0, size.1.max(node.size.1 + 1));
            if size.0 > MOST_FIELDS {
                return Err(format!("it has more than {MOST_FIELDS} fields"));
            }
            let is_null = |branch: &usize| matches!(self.nodes[*branch].encoding, Encoding::Null);
            let is_nullable =
                is_null(&number) || matches!(&node.encoding, Encoding::Union(branches) if branches.iter().any(is_null));
            let is_required = !is_nullable && field.get("default").is_none();
            let default = self.without_null(number).and_then(|node| default(&field["default"], node));
            columns.push((
                SourceColumn { name: name.into(), data_type: node.data_type.clone(), is_required, default },
                Spelling::Plain,
            ));
            nodes.push((quoted(name), number));
        }
        let row = Typing::new(columns)?;
        let data_type = if size.1 <= MAX_TYPE_DEPTH { DataType::Struct(row.fields.clone()) } else { DataType::Utf8 };
        Ok(Node { size, row: Some(row), ..Node::new(Encoding::Record(nodes), data_type) })
    }
}

fn default(value: &Value, node: &Node) -> Option<String> {
    let text = match node.encoding {
        Encoding::Bytes | Encoding::Fixed(_) => Spelling::Latin1.respelled(&value.to_string()).ok()?,
        _ => value.to_string(),
    };
    typing::constant_default(&text, &node.data_type, &node.spelling)
}
