"""Prints a Delta table's rows in the order of `id`, as each independent reader finds them."""

import base64
import json
import sys

import deltalake
import polars
import pyarrow


def plain(value):
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def rows(table):
    return sorted(table.to_pylist(maps_as_pydicts="strict"), key=lambda row: row["id"])


path = sys.argv[1]
by_deltalake = deltalake.QueryBuilder().register("t", deltalake.DeltaTable(path)).execute("select * from t").read_all()
found = {"deltalake": rows(pyarrow.table(by_deltalake)), "polars": rows(polars.read_delta(path).to_arrow())}
print(json.dumps(found, default=plain))
