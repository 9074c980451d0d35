"""Appends to a table of `id` and `v`, deletes, updates and compacts, as another engine would."""

import sys

import deltalake
import pyarrow

path = sys.argv[1]
deltalake.write_deltalake(path, pyarrow.table({"id": [5, 6], "v": [50, 60]}), mode="append")
table = deltalake.DeltaTable(path)
table.delete("id = 1")
table.update({"v": "20"}, predicate="id = 2")
table.optimize.compact()
