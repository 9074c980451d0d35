"""Makes DuckDB understand the Flink SQL of the benchmarks' queries, so that it can judge their results."""

import re

import duckdb

_MACROS = [
    "date_format(time, pattern) AS "
    "strftime(time, replace(replace(pattern, 'yyyy-MM-dd', '%Y-%m-%d'), 'HH:mm', '%H:%M'))",
    "split_index(text, separator, number) AS string_split(text, separator)[number + 1]",
    "proctime() AS now()",
]

_SECONDS = r"INTERVAL '(\d+)' SECOND"
_WINDOW = re.compile(rf"TABLE\((?:TUMBLE|HOP)\(TABLE (\w+), DESCRIPTOR\((\S+)\), {_SECONDS}(?:, {_SECONDS})?\)\)")
_AS_OF = re.compile(r" FOR SYSTEM_TIME AS OF \S+")
_EXTRACT = re.compile(r"REGEXP_EXTRACT\((\w+, '[^']*'), \d+\)")


def add_functions(connection: duckdb.DuckDBPyConnection) -> None:
    for macro in _MACROS:
        connection.execute(f"CREATE MACRO {macro}")


def _windows(call: re.Match[str]) -> str:
    table, time, slide, size = call.groups(call[3])
    start = f"time_bucket(to_seconds({slide}), {time}, TIMESTAMP 'epoch') - to_seconds(back)"
    return (
        f"(SELECT {table}.*, {start} AS window_start, {start} + to_seconds({size}) AS window_end "
        f"FROM {table}, range(0, {size}, {slide}) AS slides(back))"
    )


def translate(sql: str) -> str:
    # Without a match, DuckDB's function gives an empty string.
    sql = _EXTRACT.sub(r"if(regexp_matches(\1), \g<0>, NULL)", sql)
    sql = _WINDOW.sub(_windows, _AS_OF.sub("", sql))
    return sql.replace("`", '"')
