//! DataFusion's errors in our words.

use datafusion::{common::SchemaError, error::DataFusionError};
use freshet_api::{
    Error,
    error::{nearest, some_of},
};

use crate::sql::{Query, ast::Modify};

pub fn explain(cause: DataFusionError) -> Error {
    explain_borrowed(&cause)
}

pub fn explain_borrowed(cause: &DataFusionError) -> Error {
    translate(cause).0
}

/// Also points at the name that the error is about, or else at the query.
pub fn explain_in(query: &Query, cause: DataFusionError) -> Error {
    let (error, name) = translate(&cause);
    error.at(name.and_then(|name| query.find(&name))).at(query.span())
}

fn translate(cause: &DataFusionError) -> (Error, Option<String>) {
    let root = cause.find_root();
    let message = root.message();
    let message = message.split(DataFusionError::BACK_TRACE_SEP).next().unwrap_or_default().trim();
    let error = match root {
        DataFusionError::External(inner) if let Some(error) = inner.downcast_ref::<Error>() => error.clone(),
        DataFusionError::SchemaError(problem, _) => match &**problem {
            SchemaError::FieldNotFound { field, valid_fields } => {
                let mut seen = std::collections::HashSet::new();
                let names = valid_fields.iter().map(|column| column.name.as_str());
                let names: Vec<_> =
                    names.filter(|name| ![Modify::FILE, Modify::ROW].contains(name) && seen.insert(*name)).collect();
                let hint = match nearest(&field.name, names.iter().copied()) {
                    Some(name) => format!("the nearest is `{name}`; the columns are {}", some_of(&names)),
                    None => "a string goes in single quotes".into(),
                };
                let table = field.relation.as_ref().map_or(String::new(), |table| format!("{table}."));
                let error = Error::new(format!("unknown column `{table}{}`", field.name)).hint(hint);
                return (error, Some(field.name.clone()));
            }
            SchemaError::AmbiguousReference { field } => {
                let error = Error::new(format!("the name `{}` stands for several columns", field.name));
                return (
                    error.hint("give one of them another name with AS, or put its table in front"),
                    Some(field.name.clone()),
                );
            }
            _ => Error::new(message),
        },
        DataFusionError::Plan(_) if let Some(rest) = message.strip_prefix("Invalid function '") => {
            let mut quoted = rest.split('\'').step_by(2);
            let name = quoted.next().unwrap_or_default().to_owned();
            if name == super::parameters::FUNCTION {
                let error = Error::new("a pipeline or a computed column cannot read parameters");
                return (error.hint("write the value itself, or use a dynamic table"), Some(name));
            }
            let hint = quoted
                .next()
                .map_or("docs/functions.md lists the functions".into(), |near| format!("the nearest is `{near}`"));
            return (Error::new(format!("unknown function `{name}`")).hint(hint), Some(name));
        }
        DataFusionError::Plan(_)
            if let Some(rest) =
                message.strip_prefix("Projections require unique expression names but the expression \"") =>
        {
            let name = rest.split('"').next().unwrap_or_default();
            let name = name.rsplit(" AS ").next().unwrap_or(name);
            Error::new(format!("the query has two columns named `{}`", name.rsplit('.').next().unwrap_or(name)))
                .hint("give one of them another name with AS")
        }
        DataFusionError::Plan(_) if let Some((_, call)) = message.split_once("given name and argument types '") => {
            let (name, given) = call.split('\'').next().and_then(|call| call.split_once('(')).unwrap_or_default();
            let takes = message.split_once("it takes ").and_then(|(_, forms)| forms.split(['.', '\n']).next());
            let hint = takes.map_or("CAST its arguments".into(), |forms| format!("it takes {forms}"));
            return (Error::new(format!("the function `{name}` cannot take ({given}")).hint(hint), Some(name.into()));
        }
        DataFusionError::ResourcesExhausted(_) => Error::out_of_memory("the query needs more memory than it may have")
            .hint("raise --memory-limit, or the `memory` of the computing resource"),
        DataFusionError::NotImplemented(_) => Error::new(format!("not supported: {message}")),
        _ if let Some((_, rest)) = message.split_once("Object at location ") => Error::missing_file(format!(
            "cannot read a data file: `{}` is missing",
            rest.split(" not found").next().unwrap_or(rest)
        )),
        DataFusionError::ObjectStore(cause) => freshet_storage::store_error("read a data file", cause),
        _ => freshet_storage::relayed_error("read or write a file", root).unwrap_or_else(|| Error::new(message)),
    };
    (error, None)
}
