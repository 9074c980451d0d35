"""Applies recorded changes in DuckDB, and prints each query whose rows there differ from the recorded ones."""

import json
import pathlib
import sys

import duckdb

database = duckdb.connect()
for table in "lrm":
    database.execute(f"CREATE TABLE {table} (k BIGINT, v BIGINT, s VARCHAR)")
for number, step in enumerate(json.loads(pathlib.Path(sys.argv[1]).read_text())):
    database.execute(step["changes"])
    for query, recorded in step["results"].items():
        rows = database.execute(query).fetchall()
        found = sorted("|".join("" if cell is None else str(cell) for cell in row) for row in rows)
        if found != recorded:
            print(f"step {number}: {query}\n  DuckDB: {found}\n  recorded: {recorded}")
