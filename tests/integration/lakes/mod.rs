//! Delta, Hudi and Iceberg tables in lakes, on the real servers that `scripts/services` starts. With
//! `FRESHET_TEST_SPARK` set, Spark also reads each Hudi and Iceberg table that lies on the disk.

/// Makes a test of each function for each kind of lake.
macro_rules! in_lakes {
    ([$($kind:ident),*] $tests:tt) => {
        $(in_lakes!(@ $kind $tests);)*
    };
    (@ $kind:ident [$($test:ident),* $(,)?]) => {
        mod $kind {
            $(
                #[test]
                #[ignore = "needs servers and Python readers; run scripts/test"]
                fn $test() {
                    super::$test(crate::lakes::lake::Lake::new(stringify!($kind)));
                }
            )*
        }
    };
}

mod catalogs;
mod cluster;
mod formats;
mod hudi;
mod iceberg;
pub mod lake;
mod outages;
mod proxy;
mod s3;
mod shards;
mod stateful;
