//! The option that picks how data files are compressed.

use freshet_api::{OptionSpec, Options, Result, options::units};
use parquet::basic::Compression;

pub const COMPRESSION: OptionSpec = OptionSpec::with_default(
    "parquet.compression",
    "snappy",
    "The codec of data files: `snappy`, `zstd`, `gzip`, `lz4` or `uncompressed`.",
);

pub fn compression(options: &Options) -> Result<Compression> {
    let codecs = [
        ("snappy", Compression::SNAPPY),
        ("zstd", Compression::ZSTD(Default::default())),
        ("gzip", Compression::GZIP(Default::default())),
        ("lz4", Compression::LZ4_RAW),
        ("uncompressed", Compression::UNCOMPRESSED),
        ("none", Compression::UNCOMPRESSED),
    ];
    options.required(&COMPRESSION, |text| units::choice(text, &codecs))
}
