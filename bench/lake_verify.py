"""Reads a table in a lake back, with delta-rs, hudi-rs or PyIceberg."""

from bench import verify
from bench.lake import Format, Table


def require_rows(table: Table, expected: verify.Fingerprint) -> None:
    # Importing these readers is slow, and most cases need neither.
    from hudi import HudiTableBuilder
    from pyiceberg.catalog.rest import RestCatalog

    if table.format is Format.DELTA:
        verify.require_rows(table.location, expected, storage_options=table.storage_options)
    elif table.format is Format.ICEBERG:
        scan = RestCatalog("lake", **table.servers.pyiceberg_properties).load_table((table.database, "t")).scan()
        verify.require_batches(table.location, scan.to_arrow_batch_reader(), expected)
    else:
        hudi = HudiTableBuilder.from_base_uri(table.location).with_storage_options(table.storage_options).build()
        verify.require_batches(table.location, hudi.read(), expected)
