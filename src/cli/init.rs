//! `freshet init`: the example pipelines and their sample data, for someone who has only the binary.

use std::{
    fs::{self, File},
    io::{ErrorKind, Write},
    path::Path,
};

use freshet_api::{Error, Result};

macro_rules! embedded {
    ($($name:literal,)*) => { &[$(($name, include_bytes!(concat!("../../pipelines/", $name)))),*] };
}

const EXAMPLES: &[(&str, &[u8])] = embedded![
    "clicks.sql",
    "daily.sql",
    "data/shop_1/orders_1/2026-01.jsonl",
    "data/shop_2/orders_2/2026-01.jsonl",
    "data/web/clicks/2026-01.jsonl",
    "hudi.sql",
    "kafka.sql",
    "mysql.sql",
    "postgres.sql",
    "quickstart.sql",
    "windows.sql",
];

/// Writes the files that `folder` lacks, or none if it has another file under one of their names.
pub fn write_examples(folder: &Path) -> Result<()> {
    let mut missing = Vec::new();
    for (name, content) in EXAMPLES {
        let path = folder.join(name);
        match fs::read(&path) {
            Ok(found) if found == *content => {}
            Ok(_) => {
                return Err(Error::new(format!("`{}` exists, and differs from the example", path.display()))
                    .hint("nothing was written; name another folder, or move that file away"));
            }
            Err(cause) if cause.kind() == ErrorKind::NotFound => missing.push((path, content)),
            Err(cause) => return Err(Error::io(format_args!("write `{}`", path.display()), &cause)),
        }
    }
    for (path, content) in missing {
        create(&path, content).map_err(|cause| Error::io(format_args!("write `{}`", path.display()), &cause))?;
    }
    tracing::info!("the examples are in `{}`; there, try: freshet run --once quickstart.sql", folder.display());
    Ok(())
}

fn create(path: &Path, content: &[u8]) -> std::io::Result<()> {
    path.parent().map(fs::create_dir_all).transpose()?;
    // Half a file would pass for the user's own at the next try.
    File::create_new(path)?.write_all(content).inspect_err(|_| drop(fs::remove_file(path)))
}
