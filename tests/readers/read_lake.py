"""Prints a table's rows as one JSON list, as hudi-rs, delta-rs or PyIceberg finds them.

usage: read_lake.py [--summary] hudi URI
       read_lake.py [--summary] delta URI
       read_lake.py [--summary] iceberg REST_URI NAMESPACE.TABLE

URI is a local path or s3://BUCKET/PATH. S3 is the server that FRESHET_TEST_S3 names, with the keys FRESHET_TEST_S3_KEY
and FRESHET_TEST_S3_SECRET. With --summary, only the number of rows is printed.
"""

import base64
import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

HUDI_META_COLUMNS = (
    "_hoodie_commit_time",
    "_hoodie_commit_seqno",
    "_hoodie_record_key",
    "_hoodie_partition_path",
    "_hoodie_file_name",
)
REGION = "us-east-1"


def plain(value: object) -> str:
    return base64.b64encode(value).decode() if isinstance(value, bytes | bytearray) else str(value)


def render(rows: Iterable[dict[str, Any]]) -> str:
    # Keys are sorted too: readers differ in where they put partition columns.
    return "[" + ", ".join(sorted(json.dumps(row, default=plain, sort_keys=True) for row in rows)) + "]"


def s3_server() -> tuple[str, str, str]:
    """The endpoint, key and secret. Without keys, a client would ask a cloud's metadata service for some."""
    names = ("FRESHET_TEST_S3", "FRESHET_TEST_S3_KEY", "FRESHET_TEST_S3_SECRET")
    endpoint, key, secret = (os.environ.get(name, "") for name in names)
    if not (endpoint and key and secret):
        sys.exit(f"error: a table on S3 needs {', '.join(names)}")
    return endpoint, key, secret


def on_s3(uri: str) -> bool:
    if uri.startswith(("s3://", "s3a://")):
        return True
    if "://" in uri and not uri.startswith("file://"):
        sys.exit(f"error: {uri} is neither on the local disk nor on S3")
    return False


def locate(uri: str) -> tuple[str, dict[str, str]]:
    """The URI and options for the object_store crate, which both Rust readers use."""
    if not on_s3(uri):
        return (uri if "://" in uri else str(Path(uri).resolve())), {}
    endpoint, key, secret = s3_server()
    return uri, {
        "aws_endpoint_url": endpoint,
        "aws_access_key_id": key,
        "aws_secret_access_key": secret,
        "aws_region": REGION,
        "aws_allow_http": "true",
        "aws_virtual_hosted_style_request": "false",
    }


# Each reader is imported where it is used: that is slow, and Spark's environment has none of them.
def read_hudi(uri: str) -> list[Any]:
    from hudi import HudiTableBuilder

    uri, options = locate(uri)
    batches = HudiTableBuilder.from_base_uri(uri).with_storage_options(options).build().read()
    return [batch.select([name for name in batch.schema.names if name not in HUDI_META_COLUMNS]) for batch in batches]


def read_delta(uri: str) -> list[Any]:
    import deltalake
    import pyarrow

    uri, options = locate(uri)
    table = deltalake.DeltaTable(uri, storage_options=options)
    return [pyarrow.table(deltalake.QueryBuilder().register("t", table).execute("select * from t").read_all())]


def read_iceberg(rest_uri: str, name: str) -> list[Any]:
    from pyiceberg.catalog.rest import RestCatalog

    properties = {"uri": rest_uri, "py-io-impl": "pyiceberg.io.pyarrow.PyArrowFileIO"}
    if os.environ.get("FRESHET_TEST_S3"):
        endpoint, key, secret = s3_server()
        properties |= {
            "s3.endpoint": endpoint,
            "s3.access-key-id": key,
            "s3.secret-access-key": secret,
            "s3.region": REGION,
            "s3.resolve-region": "false",
            "s3.force-virtual-addressing": "false",
        }
    table = RestCatalog("lake", **properties).load_table(name)
    if on_s3(table.location()):
        s3_server()
    return [table.scan().to_arrow()]


def main(arguments: list[str]) -> None:
    # The caller's own AWS settings must not reach a reader.
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(
        AWS_EC2_METADATA_DISABLED="true", AWS_CONFIG_FILE=os.devnull, AWS_SHARED_CREDENTIALS_FILE=os.devnull
    )

    summary = arguments[:1] == ["--summary"]
    match arguments[1:] if summary else arguments:
        case ["hudi", uri]:
            parts = read_hudi(uri)
        case ["delta", uri]:
            parts = read_delta(uri)
        case ["iceberg", rest_uri, name]:
            parts = read_iceberg(rest_uri, name)
        case _:
            sys.exit(__doc__)
    if summary:
        print(json.dumps({"rows": sum(part.num_rows for part in parts)}))
    else:
        print(render(row for part in parts for row in part.to_pylist(maps_as_pydicts="strict")))


if __name__ == "__main__":
    main(sys.argv[1:])
