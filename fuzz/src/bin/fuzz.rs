//! Fuzzes the parser that `FRESHET_FUZZ` names. One program serves them all, so that it is linked once.
#![no_main]

use std::sync::LazyLock;

static CHECK: LazyLock<freshet_fuzz::Check> = LazyLock::new(|| {
    let name = std::env::var("FRESHET_FUZZ").unwrap_or_default();
    freshet_fuzz::CHECKS.iter().find(|(own, _)| *own == name).expect("FRESHET_FUZZ names no folder of fuzz/cases").1
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| CHECK(input));
