"""DuckDB as Nexmark's referee: it runs a query once, on the whole input."""

from dataclasses import astuple
from pathlib import Path

from bench import digest, duck_dialect, inputs, kept, nexmark_sql
from bench.common import literal, progress
from bench.digest import Digest
from bench.duck_dialect import translate
from bench.engines import duck
from bench.nexmark_events import Events
from bench.nexmark_sql import Query


def _as_parquet(events: Events) -> Path:
    """Spares each query the parsing."""

    def write(folder: Path) -> None:
        rows = {kind: translate(f"STRUCT({fields})") for kind, fields in nexmark_sql.KINDS.items()}
        files = ", ".join(literal(path) for path in events.files)
        with digest.connect() as connection:
            parsed = connection.sql(f"FROM read_json([{files}], columns = {rows | {'event_type': 'INT'}})")
            parsed.to_parquet(str(folder / "events.parquet"))

    return inputs.cached(f"{events.folder.name}-parquet", nexmark_sql.__file__, write) / "events.parquet"


def referee(events: Events, query: Query) -> Digest:
    statements = [translate(statement) for statement in nexmark_sql.views()]
    text = translate(query.compared)

    def compute() -> object:
        with digest.connect() as connection:
            duck_dialect.add_functions(connection)
            time = translate(f"{nexmark_sql.EVENT_TIME} AS `dateTime`")
            connection.execute(f"CREATE VIEW events AS SELECT *, {time} FROM {literal(_as_parquet(events))}")
            connection.execute(f"CREATE TABLE side_input ({nexmark_sql.SIDE_COLUMNS})")
            connection.execute(f"COPY side_input FROM {literal(events.side_input)} (HEADER false)")
            for statement in statements:
                connection.execute(statement)
            found = digest.of_relation(connection.sql(text))
        progress(f"DuckDB, {query.name}: {found}")
        return astuple(found)

    conditions = [duck.version(), events.folder.name, statements, text]
    return Digest(*kept.get(f"duckdb-{query.name}-digest", conditions, compute)[0])
