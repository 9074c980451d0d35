//! MySQL, MariaDB and PostgreSQL, on the real servers that `scripts/services` starts.

/// Makes a test of each function for each kind of server.
macro_rules! on {
    ([$($kind:ident),*] $tests:tt) => {
        $(on!(@ $kind $tests);)*
    };
    (@ $kind:ident [$($test:ident),* $(,)?]) => {
        mod $kind {
            $(
                #[test]
                #[ignore = "needs the databases; run scripts/test"]
                fn $test() {
                    super::$test(crate::databases::server::Server::new(stringify!($kind)));
                }
            )*
        }
    };
}

mod daemon;
mod debezium;
mod guarantees;
mod schema_changes;
pub mod server;
mod setup;
mod stateful;
mod statements;
mod values;
