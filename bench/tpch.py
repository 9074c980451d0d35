"""TPC-H data and queries, and rounds of orders that come and go."""

import json
import random
import re
import subprocess
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import duckdb

from bench import inputs
from bench.common import BENCH, CORES, REPOSITORY, literal
from bench.job import OUTPUT

ALL_TABLES = ["customer", "lineitem", "nation", "orders", "part", "partsupp", "region", "supplier"]
ORDER_KEYS = {"orders": "o_orderkey", "lineitem": "l_orderkey"}
# A filesystem catalog: the tables are in the database `base`, and each round's change in one of its own.
CATALOG = OUTPUT / "source"


@cache
def _tools() -> Path:
    command = [str(REPOSITORY / "scripts" / "python-env"), "tpch", str(BENCH / "tpch-requirements.txt")]
    return Path(subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()) / "bin"


def queries() -> dict[int, str]:
    """By their numbers, without a final ORDER BY and LIMIT."""
    program = "import duckdb, json; print(json.dumps(duckdb.sql('FROM tpch_queries()').fetchall()))"
    printed = subprocess.run([_tools() / "python", "-c", program], stdout=subprocess.PIPE, check=True).stdout
    return {number: re.sub(r"(ORDER BY[^()]*)?;\s*$", "", text) for number, text in json.loads(printed)}


def _generated(scale: float, tables: list[str]) -> Path:
    def write(directory: Path) -> None:
        arguments = ["parquet", "-s", str(scale), f"--tables={','.join(tables)}", f"--output-dir={directory}"]
        subprocess.run([_tools() / "tpchgen-cli", *arguments], stdout=subprocess.DEVNULL, check=True)

    return inputs.cached(f"tpch-{scale}-{len(tables)}", str(BENCH / "tpch-requirements.txt"), write)


@dataclass(frozen=True)
class Round:
    database: str
    is_scattered: bool
    deleted: list[int]
    inserted: list[int]


class Workload:
    """`rounds` changes that delete the oldest orders and insert the newest, and as many that pick both at random."""

    def __init__(self, scale: float, tables: list[str], orders: int, rounds: int) -> None:
        self.tables = tables
        self.changing = {table: key for table, key in ORDER_KEYS.items() if table in tables}
        self._generated = _generated(scale, tables)
        self.duck = duckdb.connect(config={"threads": CORES, "autoinstall_known_extensions": False})
        self.duck.execute("SET enable_progress_bar = false")
        lines = literal(self._generated / "lineitem.parquet")
        keys = [key for (key,) in self.duck.sql(f"SELECT DISTINCT l_orderkey FROM {lines} ORDER BY 1").fetchall()]
        count = orders * rounds
        picked = random.Random(1).sample(keys[count:-count], 2 * count)
        self.rounds = [
            Round(f"round_{is_scattered:d}_{at}", is_scattered, gone[at : at + orders], new[at : at + orders])
            for is_scattered, gone, new in ((False, keys, keys[-count:]), (True, picked, picked[count:]))
            for at in range(0, count, orders)
        ]
        self._absent = {key for change in self.rounds for key in change.inserted}
        for table in tables:
            self._write_current(table)

    def _copy(self, table: str, condition: str, keys: list[int], database: str) -> Path:
        file = CATALOG / database / table / "rows.parquet"
        file.parent.mkdir(parents=True, exist_ok=True)
        self.duck.execute("CREATE OR REPLACE TEMP TABLE picked AS SELECT unnest(?::BIGINT[]) AS key", [keys])
        where = f"WHERE {self.changing[table]} {condition} (FROM picked)" if table in self.changing else ""
        self.duck.execute(f"COPY (FROM {literal(self._generated / f'{table}.parquet')} {where}) TO {literal(file)}")
        return file

    def _write_current(self, table: str) -> None:
        file = self._copy(table, "NOT IN", list(self._absent), "base")
        self.duck.execute(f"CREATE OR REPLACE VIEW {table} AS FROM {literal(file)}")

    def apply(self, change: Round) -> str:
        """Changes DuckDB's files, and returns the statements that make the same change in Freshet."""
        self._absent = (self._absent | set(change.deleted)) - set(change.inserted)
        statements = ""
        for table, key in self.changing.items():
            self._write_current(table)
            self._copy(table, "IN", change.inserted, change.database)
            statements += f"DELETE FROM {table} WHERE {key} IN ({', '.join(map(str, change.deleted))});"
            statements += f"INSERT INTO {table} SELECT * FROM source.{change.database}.{table};"
        return statements
