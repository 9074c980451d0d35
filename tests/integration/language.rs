//! Runs the sqllogictest files in `tests/sql`, each in a project of its own.
//!
//! Besides SQL, a statement may be `APPEND path` with lines after it, which adds them to that file.

use freshet::{Config, Engine, Error, Script, Session};
use sqllogictest::{AsyncDB, DBOutput, DefaultColumnType, Runner};

use crate::{
    cluster::Cluster,
    support::{CATALOG, Project, repository},
};

struct Connection {
    project: Project,
    session: Session,
}

#[async_trait::async_trait]
impl AsyncDB for Connection {
    type Error = Error;
    type ColumnType = DefaultColumnType;

    async fn run(&mut self, sql: &str) -> Result<DBOutput<DefaultColumnType>, Error> {
        if let Some((path, lines)) = sql.strip_prefix("APPEND ").and_then(|rest| rest.split_once('\n')) {
            self.project.append(path, format!("{lines}\n"));
            return Ok(DBOutput::StatementComplete(0));
        }
        self.project.write("test.sql", sql);
        let script = Script::from_file(self.project.path("test.sql"))?;
        let (mut execution, mut output) = (self.session.execute(&script), DBOutput::StatementComplete(0));
        while let Some(mut result) = execution.next().await? {
            let (types, mut rows) = (vec![DefaultColumnType::Any; result.columns().len()], Vec::new());
            let cell = |cell: Option<String>| {
                cell.map_or("NULL".into(), |text| if text.is_empty() { "(empty)".into() } else { text })
            };
            while let Some(more) = result.next().await? {
                rows.extend(more.into_iter().map(|row| row.into_iter().map(cell).collect()));
            }
            output = DBOutput::Rows { types, rows };
        }
        Ok(output)
    }

    async fn shutdown(&mut self) {}
}

async fn run_file(name: &str, first: &str) {
    let mut runner = Runner::new(|| async {
        let project = Project::new();
        let mut connection =
            Connection { session: Engine::open(Config::new(project.path("warehouse")))?.session(), project };
        connection.run(&format!("{CATALOG} {first}")).await.map(|_| connection)
    });
    let mut failures = Vec::new();
    for record in sqllogictest::parse_file(repository().join(format!("tests/sql/{name}.slt"))).unwrap() {
        failures.extend(runner.run_async(record).await.err().map(|failure| failure.to_string()));
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[tokio::test(flavor = "multi_thread")]
async fn incremental_on_a_cluster() {
    let cluster = Cluster::start(2);
    run_file("incremental", &cluster.use_it(3)).await;
}

macro_rules! files {
    ($($name:ident),*) => {
        $(
            #[tokio::test(flavor = "multi_thread")]
            async fn $name() {
                run_file(stringify!($name), "").await;
            }
        )*

        #[test]
        fn no_file_is_left_out() {
            assert_eq!(std::fs::read_dir(repository().join("tests/sql")).unwrap().count(), [$(stringify!($name)),*].len());
        }
    };
}

files!(
    as_select,
    as_table,
    behaviors,
    catalogs,
    change_queries,
    changing,
    dynamic_tables,
    envelopes,
    evolution,
    following,
    functions,
    incremental,
    keys,
    like,
    lookups,
    mending,
    patterns,
    stateful,
    syntax,
    tables,
    views,
    windows
);
