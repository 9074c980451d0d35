"""The `payments` workload: a history of JSON rows, and small files that continue it."""

from dataclasses import dataclass
from pathlib import Path

from bench import digest, inputs
from bench.common import literal

COLUMNS = "account BIGINT, shop BIGINT, cents BIGINT, paid TIMESTAMP(3)"
ROWS_PER_ACCOUNT = 10
SHOPS = 1_000


@dataclass(frozen=True)
class Payments:
    history: Path
    additions: list[Path]


def generate(rows: int, additions: int, added_rows: int) -> Payments:
    """A thousand rows a second, up to two seconds out of order. Each picks any account of the history at random."""
    names = [f"{number:06}.jsonl" for number in range(1 + additions)]
    ends = [rows + number * added_rows for number in range(1 + additions)]

    def write(folder: Path) -> None:
        with digest.connect() as connection:
            for name, start, end in zip(names, [0, *ends], ends, strict=False):
                connection.execute(
                    f"""
                    SET preserve_insertion_order = true;
                    COPY (
                        SELECT hash(id) % {max(1, rows // ROWS_PER_ACCOUNT)} AS account,
                            hash(id || 'shop') % {SHOPS} AS shop, 100 + hash(id || 'cents') % 99900 AS cents,
                            TIMESTAMP '2026-01-01' + to_milliseconds(id + (hash(id || 'delay') % 2000)::BIGINT) AS paid
                        FROM range({start}, {end}) AS ids(id)
                    ) TO {literal(folder / name)} (FORMAT json)
                    """
                )

    folder = inputs.cached(f"payments-{rows}-{additions}x{added_rows}", __file__, write)
    history, *rest = (folder / name for name in names)
    return Payments(history, rest)
