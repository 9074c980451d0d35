//! Freshet turns one SQL statement into a running, exactly-once ingestion pipeline.
//!
//! This is the engine of the `freshet` program, for embedding: open an [`Engine`], execute a [`Script`] in a
//! [`Session`], and stream the [`Rows`] of its queries. It needs Tokio's multi-threaded runtime.
//!
//! ```
//! # #[tokio::main]
//! # async fn main() -> freshet::Result<()> {
//! # let folder = tempfile::tempdir().unwrap();
//! let engine = freshet::Engine::open(freshet::Config::new(folder.path()))?;
//! let mut session = engine.session();
//! let script = freshet::Script::new("example", "CREATE TABLE t AS SELECT 6 * 7 AS answer; SELECT * FROM t");
//! let mut execution = session.execute(&script);
//! while let Some(mut rows) = execution.next().await? {
//!     assert_eq!(rows.columns(), ["answer"]);
//!     assert_eq!(rows.next().await?, Some(vec![vec![Some("42".to_owned())]]));
//! }
//! # Ok(())
//! # }
//! ```

mod catalog;
#[doc(hidden)]
pub mod cli;
mod cluster;
mod dynamic;
mod engine;
mod incremental;
mod lookup;
mod pipeline;
mod query;
mod scan;
mod server;
mod sql;
mod stateful;
mod threads;
mod timing;

pub use freshet_api::{Error, Result};

pub use self::{
    engine::{Config, Engine, Execution, Rows, Session},
    sql::Script,
};
