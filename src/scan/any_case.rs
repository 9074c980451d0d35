//! Reads a file that another engine wrote with a column's name in another case. DataFusion would give NULLs for it.

use std::{collections::HashMap, sync::Arc};

use arrow::datatypes::{DataType, FieldRef, Fields, Schema, SchemaRef};
use datafusion::{
    common::{
        Result, exec_err,
        tree_node::{Transformed, TransformedResult, TreeNode},
    },
    physical_expr::{PhysicalExpr, expressions::Column},
    physical_expr_adapter::{DefaultPhysicalExprAdapterFactory, PhysicalExprAdapter, PhysicalExprAdapterFactory},
};
use freshet_api::types;

#[derive(Debug)]
pub struct AnyCase;

#[derive(Debug)]
struct Respelled {
    /// From the table's spelling to the file's.
    names: HashMap<String, String>,
    adapter: Arc<dyn PhysicalExprAdapter>,
}

/// Each field of a table that a file has too, with the file's.
fn pairs<'a>(table: &'a Fields, file: &'a Fields) -> impl Iterator<Item = (&'a FieldRef, &'a FieldRef)> {
    table.iter().enumerate().filter_map(|(index, own)| {
        let is_exact = |stored: &&FieldRef| stored.name() == own.name();
        let exact = file.get(index).filter(is_exact).or_else(|| file.iter().find(is_exact));
        Some((own, exact.or_else(|| Some(types::find(file, own.name())?.1))?))
    })
}

fn nested_in_another_case<'a>(table: &'a DataType, file: &'a DataType) -> Option<&'a str> {
    match (table, file) {
        (DataType::Struct(table), DataType::Struct(file)) => pairs(table, file).find_map(|(own, stored)| {
            let differs = (own.name() != stored.name()).then_some(stored.name().as_str());
            differs.or_else(|| nested_in_another_case(own.data_type(), stored.data_type()))
        }),
        (DataType::List(own), DataType::List(stored)) | (DataType::Map(own, _), DataType::Map(stored, _)) => {
            nested_in_another_case(own.data_type(), stored.data_type())
        }
        _ => None,
    }
}

impl PhysicalExprAdapterFactory for AnyCase {
    fn create(&self, table: SchemaRef, file: SchemaRef) -> Result<Arc<dyn PhysicalExprAdapter>> {
        let mut names = HashMap::new();
        for (own, stored) in pairs(table.fields(), file.fields()) {
            if let Some(field) = nested_in_another_case(own.data_type(), stored.data_type()) {
                let column = own.name();
                return exec_err!(
                    "a data file has `{field}` of `{column}` in another case; have its writer rewrite it"
                );
            }
            names.extend((own.name() != stored.name()).then(|| (own.name().clone(), stored.name().clone())));
        }
        if names.is_empty() {
            return DefaultPhysicalExprAdapterFactory.create(table, file);
        }
        let respelled = |own: &FieldRef| own.as_ref().clone().with_name(names.get(own.name()).unwrap_or(own.name()));
        let table = Schema::new(table.fields().iter().map(respelled).collect::<Fields>());
        Ok(Arc::new(Respelled { adapter: DefaultPhysicalExprAdapterFactory.create(table.into(), file)?, names }))
    }
}

impl PhysicalExprAdapter for Respelled {
    fn rewrite(&self, expression: Arc<dyn PhysicalExpr>) -> Result<Arc<dyn PhysicalExpr>> {
        let respell = |part: Arc<dyn PhysicalExpr>| {
            let column = part.downcast_ref::<Column>();
            Ok(match column.and_then(|column| Some(Column::new(self.names.get(column.name())?, column.index()))) {
                Some(column) => Transformed::yes(Arc::new(column) as _),
                None => Transformed::no(part),
            })
        };
        self.adapter.rewrite(expression.transform(respell).data()?)
    }
}
