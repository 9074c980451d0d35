//! The fuzzer's seeds, and every input that has ever failed a check.

use std::{fs, path::Path};

#[test]
fn every_kept_input_passes_its_check() {
    for (name, check) in freshet_fuzz::CHECKS {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("cases").join(name);
        let paths: Vec<_> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
        assert!(!paths.is_empty(), "{name} has no input");
        for path in paths {
            println!("{}", path.display());
            check(&fs::read(path).unwrap());
        }
    }
}
