"""Does one step to an Iceberg table on the local disk with PyIceberg. Arguments: REST_URI NAMESPACE.TABLE STEP"""

import sys

import pyarrow
import pyarrow.parquet
from pyiceberg.catalog.rest import RestCatalog
from pyiceberg.manifest import DataFile
from pyiceberg.schema import Schema
from pyiceberg.types import IntegerType, NestedField, StringType

uri, name, step = sys.argv[1:]
catalog = RestCatalog("lake", uri=uri)


def append(table, *rows):
    records = [dict(zip(table.schema().column_names, row, strict=True)) for row in rows]
    table.append(pyarrow.Table.from_pylist(records, schema=table.schema().as_arrow()))


def column(scan, name):
    return sorted(scan.to_arrow()[name].to_pylist())


if step == "create":
    fields = [
        NestedField(1, "id", IntegerType(), required=True),
        NestedField(2, "old", StringType()),
        NestedField(3, "p", StringType()),
    ]
    table = catalog.create_table(name, Schema(*fields, identifier_field_ids=[1]))
    append(table, (1, "a", "x"), (2, "b", "x"))
    table.update_schema().rename_column("old", "name").commit()
    table.update_spec().add_identity("p").commit()
    append(table, (3, "c", "x"))
else:
    table = catalog.load_table(name)

if step == "append":
    append(table, (5, "e", "x"))
elif step == "add-bare-file":
    model = next(iter(table.scan().plan_files())).file
    path = f"{table.location()}/data/bare.parquet"
    with table.io.new_output(path).create() as out:
        pyarrow.parquet.write_table(pyarrow.table({"id": [2]}, table.schema().select("id").as_arrow()), out)
    file = DataFile.from_args(
        content=model.content,
        file_path=path,
        file_format=model.file_format,
        partition=model.partition,
        record_count=1,
        file_size_in_bytes=len(table.io.new_input(path)),
    )
    file.spec_id = model.spec_id
    with table.transaction() as change, change.update_snapshot().fast_append() as snapshot:
        snapshot.append_data_file(file)
elif step == "rename":
    table.update_schema().rename_column("old", "id").commit()
elif step == "drop-partition":
    table.update_spec().remove_field("p").commit()
    table.update_schema().delete_column("p").commit()
elif step == "roll-back":
    table.manage_snapshots().rollback_to_snapshot(table.current_snapshot().parent_snapshot_id).commit()
elif step == "upgrade":
    append(table, (1,))
    append(table, (2,))
    table.transaction().upgrade_table_version(2).commit_transaction()
elif step == "sequences":
    manifests = table.current_snapshot().manifests(table.io)
    entries = [entry for manifest in manifests for entry in manifest.fetch_manifest_entry(table.io)]
    print([(entry.sequence_number, entry.file_sequence_number) for entry in entries])
elif step == "tag":
    table.manage_snapshots().create_tag(table.current_snapshot().snapshot_id, "first").commit()
elif step == "tagged":
    print(column(table.scan(snapshot_id=table.refs()["first"].snapshot_id), "v"))
elif step == "filter":
    filters = [
        "a = '1969-12-31T23:59:59'",
        "b >= '2025-03-09T00:00:00+00:00'",
        "c = '2025-03-09'",
        "d < '1970-01-01'",
        "a IS NULL",
    ]
    print(*(column(table.scan(row_filter=text), "id") for text in filters))
