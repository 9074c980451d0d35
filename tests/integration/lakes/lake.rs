//! A lake of its own for each test.

use std::{
    ops::Deref,
    path::{Path, PathBuf},
    process::Command,
    sync::atomic::{AtomicUsize, Ordering},
};

use serde_json::{Value, json};

use super::proxy;
use crate::{readers::python, support::*};

pub fn variable(name: &str) -> String {
    std::env::var(format!("FRESHET_TEST_{name}")).expect("run this through scripts/test")
}

pub fn s3_options() -> String {
    let [endpoint, key, secret] = ["S3", "S3_KEY", "S3_SECRET"].map(variable);
    format!("'s3.endpoint' = '{endpoint}', 's3.access-key' = '{key}', 's3.secret-key' = '{secret}'")
}

/// A request to the catalog's open door.
pub fn rest(method: &str, path: &str, body: &Value) -> Value {
    proxy::request(&variable("ICEBERG"), method, &format!("/v1/{path}"), body)
}

/// The catalog `lake`, whose table `t` the tests are about.
pub struct Lake {
    pub project: Project,
    pub format: &'static str,
    pub database: String,
    /// The catalog's.
    pub options: String,
    /// The table's.
    pub with: String,
    /// The database's folder, or its place in the bucket.
    pub location: String,
}

impl Deref for Lake {
    type Target = Project;

    fn deref(&self) -> &Project {
        &self.project
    }
}

impl Lake {
    /// `kind` is a format, and then `_cow`, `_on_s3` or `_in_dlf` if any.
    pub fn new(kind: &'static str) -> Self {
        static CREATED: AtomicUsize = AtomicUsize::new(0);
        let (project, format) = (Project::new(), kind.split('_').next().unwrap());
        let own = format!("t{}_{}", std::process::id(), CREATED.fetch_add(1, Ordering::Relaxed));
        let is_remote = kind.ends_with("_on_s3") || kind.ends_with("_in_dlf");
        let root = if is_remote { format!("s3://lake/{own}") } else { project.path("lake").display().to_string() };
        let is_rest = format == "iceberg" || kind.ends_with("_in_dlf");
        let database = if is_rest { own } else { "default".into() };
        let location = format!("{root}/{database}");
        if is_rest {
            rest("POST", "namespaces", &json!({"namespace": [database], "properties": {"location": location}}));
        }
        let options = match (is_rest, is_remote) {
            _ if kind.ends_with("_in_dlf") => format!(
                "type = dlf, endpoint = '{}', accessKey = 'dlf-key', secretKey = 'dlf-secret', region = 'cn-hangzhou', {}",
                variable("ICEBERG_SIGV4"),
                s3_options()
            ),
            // The keys of the bucket come from the catalog.
            (true, true) => {
                format!("type = iceberg, uri = '{}', credential = 'freshet:oauth-secret'", variable("ICEBERG_OAUTH"))
            }
            (true, false) => format!("type = iceberg, uri = '{}'", variable("ICEBERG")),
            (false, true) => format!("type = lake, warehouse = '{root}', {}", s3_options()),
            (false, false) => "type = lake, warehouse = 'lake'".into(),
        };
        let with = match (format, kind.contains("_cow")) {
            ("hudi", false) => "'connector' = 'hudi', 'table.type' = 'MERGE_ON_READ'".into(),
            _ => format!("'connector' = '{format}'"),
        };
        Self { project, format, database, options, with, location }
    }

    /// `sql` with the lake as the current database. `@` stands for the table's options.
    pub fn script(&self, sql: &str) -> String {
        let Self { options, database, with, .. } = self;
        format!("CREATE OR REPLACE CATALOG lake WITH ({options}); USE lake.`{database}`; {}", sql.replace('@', with))
    }

    #[track_caller]
    pub fn run(&self, sql: &str) -> String {
        self.project.run(&self.script(sql))
    }

    #[track_caller]
    pub fn fails(&self, sql: &str) -> String {
        self.project.fails(&self.script(sql))
    }

    #[track_caller]
    pub fn rows(&self, sql: &str) -> Value {
        self.project.rows(&self.script(sql))
    }

    /// As the daemon with this `warehouse` sees them.
    #[track_caller]
    pub fn rows_in(&self, warehouse: &str, sql: &str) -> Value {
        let mut command = self.command(&["sql", "--warehouse", warehouse, "--format", "json", "-e", sql]);
        let outcome = Project::finish(&mut command);
        assert_eq!(outcome.code, Some(0), "{}", outcome.err);
        let row = |line| serde_json::from_str::<serde_json::Map<_, _>>(line).unwrap().into_values().collect::<Value>();
        outcome.out.lines().map(row).collect()
    }

    /// Makes `sql` the pipeline file of the project's daemons.
    pub fn deploy(&self, sql: &str) {
        self.pipeline_file("a", &self.script(sql).replace("warehouse = 'lake'", "warehouse = '../lake'"));
    }

    pub fn start(&self, sql: &str) -> Live {
        self.run("");
        self.project.start(&self.script(sql))
    }

    pub fn count(&self) -> u64 {
        self.count_where("true")
    }

    pub fn count_where(&self, condition: &str) -> u64 {
        self.project.count(&format!("lake.`{}`.t WHERE {condition}", self.database))
    }

    /// The paths of the files of `t`, which is on the disk.
    pub fn files(&self) -> Vec<String> {
        fn visit(folder: &Path, found: &mut Vec<PathBuf>) {
            for path in std::fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path()) {
                if path.is_dir() { visit(&path, found) } else { found.push(path) }
            }
        }
        let (root, mut found) = (self.file(""), Vec::new());
        visit(&root, &mut found);
        found.sort();
        found.iter().map(|path| path.strip_prefix(&root).unwrap().display().to_string()).collect()
    }

    pub fn file(&self, path: &str) -> PathBuf {
        Path::new(&self.location).join("t").join(path)
    }

    pub fn count_files(&self, part: &str) -> usize {
        self.files().iter().filter(|path| path.contains(part)).count()
    }

    /// A table's rows in the order of `id`, as an engine that we did not write finds them.
    #[track_caller]
    pub fn read(&self, table: &str) -> Value {
        let arguments = match self.format {
            "iceberg" => vec![self.format.into(), variable("ICEBERG"), format!("{}.{table}", self.database)],
            _ => vec![self.format.into(), format!("{}/{table}", self.location)],
        };
        let sorted = |text: &str| {
            let mut rows: Vec<Value> = serde_json::from_str(text).unwrap();
            rows.sort_by_key(|row| (row["id"].as_i64(), row.to_string()));
            json!(rows)
        };
        let found = sorted(&python("read_lake.py", &arguments.iter().map(Path::new).collect::<Vec<_>>()));
        if std::env::var_os("FRESHET_TEST_SPARK").is_some() && self.format != "delta" && self.location.starts_with('/')
        {
            let outcome = Command::new(repository().join("scripts/spark")).args(arguments).output().unwrap();
            assert!(outcome.status.success(), "{}", String::from_utf8_lossy(&outcome.stderr));
            assert_eq!(sorted(&String::from_utf8_lossy(&outcome.stdout)), found, "Spark");
        }
        found
    }

    /// Asserts that Freshet and the other engine both find `expected`, whose values the two print alike.
    #[track_caller]
    pub fn assert_holds(&self, expected: Value) {
        let own = self.call(&["sql", "--format", "json", "-e", &self.script("SELECT * FROM t ORDER BY id")]);
        let rows: Value = own.out.lines().map(|row| serde_json::from_str::<Value>(row).unwrap()).collect();
        assert_eq!(rows, expected, "{}", own.err);
        assert_eq!(self.read("t"), expected);
    }
}
