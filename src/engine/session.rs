//! A connection's state, and the dispatch of its statements.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

use freshet_api::{Error, Result, Span};

use super::{
    Engine, Rows, Shared,
    access::{Client, Marker},
    pipelines::file::Applied,
    settings::Settings,
};
use crate::{
    catalog::{DEFAULT_DATABASE, WAREHOUSE, store::StoredStatement, warehouse::Warehouse},
    sql::{
        Censor, Parser, Script,
        ast::{DynamicStatement, Ident, Statement},
    },
};

/// One connection or script: its settings, and its current catalog and database.
#[derive(Clone)]
pub struct Session {
    pub(super) shared: Arc<Shared>,
    pub(super) warehouse: Arc<Warehouse>,
    pub(super) settings: Settings,
    pub(super) catalog: String,
    pub(super) database: String,
    /// That of `USE WAREHOUSE`.
    pub(super) resource: Option<String>,
    /// While it runs a statement that starts several pipelines: what names them all.
    pub(super) group: Option<String>,
    /// Whether a database's table may be gone, as for a pipeline that still has to learn of that from its log.
    pub(super) resumes: bool,
    /// Set for a daemon's client, who is not trusted.
    pub(super) client: Option<Arc<Client>>,
    /// Whether the statement at hand came from a client, now or when it was stored.
    pub(super) is_from_client: bool,
    /// Whether it runs a schedule or a cascade.
    pub(super) is_in_background: bool,
    /// Set while it applies a daemon's pipeline file.
    pub(super) applied: Option<Arc<Applied>>,
    /// How many rows the statement at hand has inserted, updated or deleted.
    pub(super) changed_rows: Arc<AtomicU64>,
}

/// What a statement has come to.
pub(crate) struct Outcome {
    pub rows: Option<Rows>,
    pub changed_rows: u64,
}

/// A script being executed.
pub struct Execution<'a> {
    session: &'a mut Session,
    script: &'a Script,
    /// Where the next statement starts. `None` after a failure.
    at: Option<usize>,
}

/// Where a statement stands, for errors that come after it has returned.
#[derive(Clone)]
pub(super) struct Place {
    script: Script,
    span: Span,
}

impl Place {
    pub fn new(script: &Script, span: Span) -> Self {
        Self { script: script.clone(), span }
    }

    /// That of a statement within this one.
    pub fn narrowed(&self, span: Span) -> Self {
        Self { script: self.script.clone(), span }
    }

    pub fn locate(&self, error: Error) -> Error {
        self.script.locate(error, self.span)
    }
}

impl Execution<'_> {
    /// Executes statements up to the next one that returns rows, or to the end. A failure ends the script.
    pub async fn next(&mut self) -> Result<Option<Rows>> {
        while let Some(at) = self.at.take() {
            let Some((span, statement)) = self.session.parse(self.script, at)? else { break };
            let Outcome { rows, .. } = self.session.run(self.script, span, statement).await?;
            self.at = Some(span.end);
            if rows.is_some() {
                return Ok(rows);
            }
        }
        Ok(None)
    }
}

impl Session {
    pub(super) fn new(engine: &Engine) -> Self {
        Self {
            shared: Arc::clone(&engine.shared),
            warehouse: Arc::clone(&engine.warehouse),
            settings: Settings::default(),
            catalog: WAREHOUSE.into(),
            database: DEFAULT_DATABASE.into(),
            resource: None,
            group: None,
            resumes: false,
            client: None,
            is_from_client: false,
            is_in_background: false,
            applied: None,
            changed_rows: Arc::default(),
        }
    }

    /// The first statement from the offset `at` on, if there is one.
    pub(crate) fn parse(&self, script: &Script, at: usize) -> Result<Option<(Span, Statement)>> {
        let censor = self.client.as_deref().map(|client| client as &dyn Censor);
        let parsed = Parser::new(script, at, censor).next(self.settings.statement_size()?);
        parsed
            .map(|(span, statement)| statement.map(|own| (span, own)).map_err(|error| script.locate(error, span)))
            .transpose()
    }

    pub(crate) async fn run(&mut self, script: &Script, span: Span, statement: Statement) -> Result<Outcome> {
        let place = Place::new(script, span);
        self.changed_rows = Arc::default();
        let rows = self.dispatch(statement, &place).await.map_err(|error| place.locate(error))?;
        let rows = rows.map(|rows| rows.map_errors(move |error| place.locate(error)));
        Ok(Outcome { rows, changed_rows: self.changed_rows.load(Ordering::Relaxed) })
    }

    pub(super) fn count_changed(&self, rows: u64) {
        self.changed_rows.fetch_add(rows, Ordering::Relaxed);
    }

    /// A session in which nothing is written.
    pub(super) fn rehearsal(&self) -> Result<Self> {
        Ok(Self { warehouse: Arc::new(self.warehouse.rehearsal()?), ..self.clone() })
    }

    /// The statement at `place`, as this session reads it.
    pub(super) fn store_statement(&self, Place { script, span }: &Place) -> StoredStatement {
        StoredStatement {
            text: script.text()[span.start..span.end].into(),
            base_dir: script.base_dir().into(),
            catalog: self.catalog.clone(),
            database: self.database.clone(),
            settings: self.settings.0.clone(),
            group: self.group.clone(),
            is_from_client: self.is_from_client,
        }
    }

    /// A stored statement, with a session like the one that it came from. `name` is the place that errors give.
    pub(super) fn recall(&self, stored: &StoredStatement, name: &str) -> Result<(Self, Statement, Place)> {
        let script = Script::based(name, &stored.text, &stored.base_dir);
        let marker = stored.is_from_client.then_some(&Marker as &dyn Censor);
        let (span, statement) = Parser::new(&script, 0, marker)
            .next(("", usize::MAX))
            .ok_or_else(|| Error::internal("an empty statement"))?;
        let place = Place { script: script.clone(), span };
        let (catalog, database, settings) =
            (stored.catalog.clone(), stored.database.clone(), Settings(stored.settings.clone()));
        Ok((
            Self {
                catalog,
                database,
                settings,
                group: stored.group.clone(),
                is_from_client: stored.is_from_client,
                ..self.clone()
            },
            statement.map_err(|error| place.locate(error))?,
            place,
        ))
    }

    /// Nothing runs until [`Execution::next`] is called.
    pub fn execute<'a>(&'a mut self, script: &'a Script) -> Execution<'a> {
        Execution { session: self, script, at: Some(0) }
    }

    /// As `SET key = value`.
    pub fn set(&mut self, key: &str, value: &str) -> Result<()> {
        self.change_setting(&Ident::plain(key), value)
    }

    fn change_setting(&mut self, key: &Ident, value: &str) -> Result<()> {
        let mut settings = self.settings.clone();
        self.client.iter().try_for_each(|client| client.check_setting(key, value))?;
        settings.set(key, value)?;
        self.client.iter().try_for_each(|client| client.check_statement_size(&settings, key))?;
        self.settings = settings;
        Ok(())
    }

    pub(crate) fn setting(&self, key: &str) -> Option<String> {
        self.settings.list().remove(&key.to_lowercase())
    }

    pub(crate) fn zone(&self) -> Result<freshet_api::types::Zone> {
        self.settings.zone()
    }

    pub(super) async fn dispatch(&mut self, statement: Statement, place: &Place) -> Result<Option<Rows>> {
        match statement {
            Statement::Query(query) => return self.select(&self.bind(query)?).await.map(Some),
            Statement::Describe(name) => return self.describe(&name).await.map(Some),
            Statement::ShowCreateTable(name) => return self.show_create_table(&name).await.map(Some),
            Statement::Show(what) => return self.show(what).await.map(Some),
            Statement::CreateTable(statement) => return self.create_table(*statement, place).await,
            Statement::Dynamic(statement) => return Box::pin(self.dynamic(*statement, place)).await,
            Statement::Group(members) => return Box::pin(self.statement_set(members, place)).await,
            Statement::MirrorDatabase(statement) => return Box::pin(self.mirror_database(*statement, place)).await,
            Statement::WaitForPipeline { name, timeout } => self.wait_for_pipeline(&name, timeout).await?,
            Statement::Insert(statement) => return self.insert(*statement, place).await,
            Statement::Modify(statement) => self.modify(*statement).await?,
            Statement::CreateView(statement) => self.create_view(*statement, place).await?,
            Statement::AlterPipeline { name, action } => self.alter_pipeline(&name, action).await?,
            Statement::Optimize(table) => self.optimize(&table).await?,
            Statement::Vacuum(table) => self.vacuum(&table).await?,
            Statement::Truncate(table) => self.truncate(&table).await?,
            Statement::DropColumn { table, column, may_be_absent } => {
                self.drop_column(&table, &column, may_be_absent).await?
            }
            Statement::RenameColumn { table, column, to } => self.rename_column(&table, &column, &to).await?,
            Statement::Explain(statement) => return self.explain(*statement, place).await,
            Statement::CreateCatalog { name, if_exists, options } => self.create_catalog(&name, if_exists, &options)?,
            Statement::CreateDatabase { name, if_exists } => self.create_database(&name, if_exists)?,
            Statement::AddColumns { table, columns, if_exists } => {
                self.add_columns(&table, &columns, if_exists).await?
            }
            Statement::Drop { kind, name, may_be_absent, cascade } => {
                self.drop(kind, &name, may_be_absent, cascade).await?
            }
            Statement::UseCatalog(name) => {
                (self.catalog, self.database) = (self.catalog_name(&name)?, DEFAULT_DATABASE.into())
            }
            Statement::UseDatabase(name) => (self.catalog, self.database) = self.find_database(&name).await?,
            Statement::Set { key, value } => self.change_setting(&key, &value)?,
            Statement::Reset(key) => self.settings.reset(key.as_ref())?,
        }
        Ok(None)
    }

    async fn explain(&self, statement: Statement, place: &Place) -> Result<Option<Rows>> {
        let creates_dynamic =
            matches!(&statement, Statement::Dynamic(own) if matches!(**own, DynamicStatement::Create(_)));
        if !creates_dynamic
            && !matches!(
                statement,
                Statement::Query(_)
                    | Statement::CreateTable(_)
                    | Statement::Insert(_)
                    | Statement::Group(_)
                    | Statement::MirrorDatabase(_)
            )
        {
            return Err(Error::new(
                "EXPLAIN takes a query, CREATE TABLE, CREATE DYNAMIC TABLE, AS DATABASE, INSERT, a statement set or REFRESH",
            ));
        }
        Box::pin(self.rehearsal()?.dispatch(statement, place)).await
    }
}

/// What a rehearsed statement would do.
#[derive(Default)]
pub(super) struct Report(Vec<[Option<String>; 2]>);

impl Report {
    pub fn add(&mut self, item: &str, detail: impl ToString) {
        self.0.push([Some(item.into()), Some(detail.to_string())]);
    }

    pub fn add_columns(&mut self, columns: &arrow::datatypes::Fields) {
        super::inspect::show::columns_of(columns).iter().for_each(|column| self.add("column", column));
    }

    pub fn add_plan(&mut self, plan: &str) {
        plan.lines().for_each(|line| self.add("plan", line));
    }

    pub fn into_rows(self) -> Rows {
        Rows::of_text(["item", "detail"], self.0)
    }
}
