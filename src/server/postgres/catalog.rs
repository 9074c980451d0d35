//! Answers the queries on `pg_catalog` and `information_schema` by which tools list tables and columns. They run apart
//! from all others, over empty tables in the shape of the warehouse's, with a schema for each database.

use std::{collections::HashSet, sync::Arc};

use arrow::{
    array::{AsArray, BooleanArray},
    datatypes::{DataType, FieldRef, Int32Type, Schema},
};
use datafusion::{
    catalog::{MemorySchemaProvider, SchemaProvider, TableProvider},
    datasource::{ViewTable, empty::EmptyTable, provider_as_source},
    error::Result as Planned,
    execution::runtime_env::RuntimeEnvBuilder,
    logical_expr::{
        ColumnarValue, LogicalPlanBuilder, ScalarFunctionArgs, ScalarUDFImpl, Signature, Volatility, create_udf,
    },
    prelude::{SQLOptions, SessionConfig, SessionContext},
    sql::parser::Statement,
};
use datafusion_pg_catalog::{
    pg_catalog::context::EmptyContextProvider, setup_pg_catalog, sql::PostgresCompatibilityParser,
};
use freshet_api::{Error, Result};
use futures::{StreamExt, TryStreamExt};

use super::{chores::FIXED, values::postgres_type};
use crate::{
    Rows, Session,
    catalog::{DEFAULT_DATABASE, WAREHOUSE},
    engine::TableOutline,
    query::explain,
    sql::{Token, ast::quote_string},
};

const SCHEMAS: [&str; 2] = ["pg_catalog", "information_schema"];
const TABLES: [&str; 10] = [
    "pg_attribute",
    "pg_class",
    "pg_database",
    "pg_namespace",
    "pg_proc",
    "pg_roles",
    "pg_settings",
    "pg_tables",
    "pg_type",
    "pg_views",
];
const FUNCTIONS: [&str; 6] =
    ["current_database", "current_schema", "current_user", "pg_backend_pid", "session_user", "version"];

/// Functions that `psql` calls for `\d+` and its kin, on things that are not kept here.
const UNKNOWN: [&str; 5] =
    ["col_description", "obj_description", "pg_size_pretty", "pg_table_size", "shobj_description"];
/// A part of `\d+` that DataFusion cannot plan.
const STORAGE_OPTIONS: &str = "pg_catalog.array_to_string(c.reloptions || array(select 'toast.' || x from pg_catalog.unnest(tc.reloptions) x), ', ')";

const LONGEST_QUERY: usize = 64 << 10;
const MEMORY: usize = 64 << 20;

pub fn is_asked(statement: &[Token]) -> bool {
    let is_among = |token: &Token, names: &[&str]| {
        names.iter().any(|name| token.text.trim_matches('"').eq_ignore_ascii_case(name))
    };
    let names_one = |pair: &[Token]| {
        (is_among(&pair[0], &SCHEMAS) && pair[1].is("."))
            || (is_among(&pair[0], &["FROM", "JOIN"]) && is_among(&pair[1], &TABLES))
    };
    let calls_one = |pair: &[Token]| is_among(&pair[0], &["SELECT"]) && is_among(&pair[1], &FUNCTIONS);
    statement.first().is_some_and(|first| is_among(first, &["SELECT", "WITH", "("]))
        && (statement.windows(2).any(names_one)
            || (statement.windows(2).any(calls_one) && !statement.iter().any(|token| token.is("FROM"))))
}

/// One for each connection, since a table's number has to stay the same from one query to the next.
#[derive(Clone)]
pub struct Catalog(SessionContext);

impl Catalog {
    pub fn new() -> Result<Self> {
        let config = SessionConfig::new()
            .with_default_catalog_and_schema(WAREHOUSE, DEFAULT_DATABASE)
            .with_information_schema(true);
        let runtime = RuntimeEnvBuilder::new().with_memory_limit(MEMORY, 1.0).build_arc().map_err(explain)?;
        let context = SessionContext::new_with_config_rt(config.with_target_partitions(1), runtime);
        setup_pg_catalog(&context, WAREHOUSE, EmptyContextProvider).map_err(|cause| explain(*cause))?;
        UNKNOWN
            .into_iter()
            .for_each(|name| context.register_udf(Unknown(name, Signature::variadic_any(Volatility::Stable)).into()));
        Ok(Self(context))
    }

    pub async fn ask(self, session: Session, query: String) -> Result<Rows> {
        if query.len() > LONGEST_QUERY {
            return Err(Error::new("a query on Postgres's catalog may have 64 KiB at most"));
        }
        let (lower, mut databases) = (query.to_lowercase(), Vec::new());
        let with_columns =
            lower.contains("pg_attribute") || lower.contains("columns") && lower.contains("information_schema");
        for name in session.database_names()?.into_iter().filter(|name| !SCHEMAS.contains(&name.as_str())) {
            databases.push((session.outlines(&name, with_columns).await?, name));
        }
        let failed =
            |cause| explain(cause).hint("only part of Postgres's catalog is here; SHOW TABLES and DESCRIBE have all");
        self.show(databases, session.current_database()).await.map_err(failed)?;
        let parsed = PostgresCompatibilityParser::new()
            .parse(&query.replace(STORAGE_OPTIONS, "''"))
            .map_err(|cause| failed(cause.into()))?;
        let statement = parsed.into_iter().next().ok_or_else(|| Error::internal("an empty query"))?;
        let plan = self.0.state().statement_to_plan(Statement::Statement(Box::new(statement))).await.map_err(failed)?;
        SQLOptions::new()
            .with_allow_ddl(false)
            .with_allow_dml(false)
            .with_allow_statements(false)
            .verify_plan(&plan)
            .map_err(failed)?;
        let batches =
            async { self.0.execute_logical_plan(plan).await?.execute_stream().await }.await.map_err(failed)?;
        Ok(Rows::new(batches.schema().fields().clone(), batches.map_err(explain).boxed()))
    }

    async fn show(&self, databases: Vec<(Vec<TableOutline>, String)>, current: &str) -> Planned<()> {
        let Some(catalog) = self.0.catalog(WAREHOUSE) else { return Ok(()) };
        for old in catalog.schema_names().iter().filter(|name| !SCHEMAS.contains(&name.as_str())) {
            catalog.deregister_schema(old, true)?;
        }
        for (tables, name) in databases {
            let schema = MemorySchemaProvider::new();
            for table in tables {
                schema.register_table(table.name.clone(), stand_in(&table)?)?;
            }
            catalog.register_schema(&name, Arc::new(schema))?;
        }
        for (name, value) in [("current_schema", current.to_owned()), ("version", format!("PostgreSQL {}", FIXED[0].1))]
        {
            let constant = move |_: &[ColumnarValue]| Ok(ColumnarValue::Scalar(value.as_str().into()));
            self.0.register_udf(create_udf(name, Vec::new(), DataType::Utf8, Volatility::Stable, Arc::new(constant)));
        }
        let visible = format!(
            "SELECT c.oid FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace WHERE n.nspname IN ({}, 'pg_catalog')",
            quote_string(current)
        );
        let visible = self.0.sql(&visible).await?.collect().await?;
        let visible: HashSet<_> =
            visible.iter().filter_map(|rows| rows.column(0).as_primitive_opt::<Int32Type>()).flatten().collect();
        let is_visible = move |given: &[ColumnarValue]| {
            let given = ColumnarValue::values_to_arrays(given)?;
            let numbers = given.iter().filter_map(|numbers| numbers.as_primitive_opt::<Int32Type>()).flatten();
            Ok(ColumnarValue::Array(Arc::new(
                numbers.map(|number| Some(visible.contains(&number))).collect::<BooleanArray>(),
            )))
        };
        self.0.register_udf(create_udf(
            "pg_table_is_visible",
            vec![DataType::Int32],
            DataType::Boolean,
            Volatility::Stable,
            Arc::new(is_visible),
        ));
        Ok(())
    }
}

fn stand_in(table: &TableOutline) -> Planned<Arc<dyn TableProvider>> {
    let as_sent = |column: &FieldRef| {
        let data_type =
            Some(postgres_type(column.data_type()).1).filter(|own| !own.is_nested()).unwrap_or(DataType::Utf8);
        column.as_ref().clone().with_data_type(data_type)
    };
    let empty = Arc::new(EmptyTable::new(Arc::new(Schema::new(table.columns.iter().map(as_sent).collect::<Vec<_>>()))));
    Ok(match table.is_view {
        true => {
            Arc::new(ViewTable::new(LogicalPlanBuilder::scan("view", provider_as_source(empty), None)?.build()?, None))
        }
        false => empty,
    })
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Unknown(&'static str, Signature);

impl ScalarUDFImpl for Unknown {
    fn name(&self) -> &str {
        self.0
    }

    fn signature(&self) -> &Signature {
        &self.1
    }

    fn return_type(&self, _: &[DataType]) -> Planned<DataType> {
        Ok(DataType::Utf8)
    }

    fn invoke_with_args(&self, _: ScalarFunctionArgs) -> Planned<ColumnarValue> {
        Ok(ColumnarValue::Scalar(None::<&str>.into()))
    }
}
