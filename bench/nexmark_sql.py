"""Nexmark's SQL, which is the same for every engine. The queries are in nexmark/queries."""

import re
from dataclasses import dataclass

from bench.common import BENCH, literal

# Nexmark's own.
CHECKPOINT_INTERVAL = "180s"

NAMES = [f"q{number}" for number in range(23)]
NOT_RUN = {
    "q6": "Flink cannot run it: an OVER window on rows that change",
    "q11": "Freshet has no SESSION windows",
    "q12": "its windows go by the clock, so no two runs can be compared",
}

# In the order of their `event_type`.
KINDS = {
    "person": (
        "id BIGINT, name STRING, emailAddress STRING, creditCard STRING, city STRING, state STRING, "
        "`dateTime` TIMESTAMP(3), extra STRING"
    ),
    "auction": (
        "id BIGINT, itemName STRING, description STRING, initialBid BIGINT, reserve BIGINT, "
        "`dateTime` TIMESTAMP(3), expires TIMESTAMP(3), seller BIGINT, category BIGINT, extra STRING"
    ),
    "bid": (
        "auction BIGINT, bidder BIGINT, price BIGINT, channel STRING, url STRING, `dateTime` TIMESTAMP(3), extra STRING"
    ),
}
EVENT_TIME = (
    "CASE WHEN event_type = 0 THEN person.`dateTime` WHEN event_type = 1 THEN auction.`dateTime` "
    "ELSE bid.`dateTime` END"
)
SIDE_COLUMNS = "id BIGINT, label STRING"

_TIES = re.compile(r" /\* ties: (\S+) \*/")


@dataclass(frozen=True)
class Query:
    name: str
    title: str
    timed: str
    # With a last sort key that breaks ties. Timing it would cost Flink its operator for deduplication.
    compared: str

    @property
    def has_side_input(self) -> bool:
        return "side_input" in self.timed


def _read(name: str) -> Query:
    title, *lines = (BENCH / "nexmark" / "queries" / f"{name}.sql").read_text().splitlines()
    text = "\n".join(line for line in lines if not line.startswith("--"))
    return Query(name, title.removeprefix("-- "), _TIES.sub("", text), _TIES.sub(r", \1", text))


QUERIES = {name: _read(name) for name in NAMES if name not in NOT_RUN}


def options(pairs: dict[str, str]) -> str:
    return f"WITH ({', '.join(f'{literal(key)} = {literal(value)}' for key, value in pairs.items())})"


def views() -> list[str]:
    statements = []
    for event_type, (kind, fields) in enumerate(KINDS.items()):
        names = [field.split()[0] for field in fields.split(", ")]
        # Only the table's own time has the watermark.
        items = ", ".join(name if name == "`dateTime`" else f"{kind}.{name} AS {name}" for name in names)
        statements.append(f"CREATE VIEW {kind} AS SELECT {items} FROM events WHERE event_type = {event_type}")
    return statements


def source(address: str, topic: str) -> list[str]:
    """Declares the topic, and the views on it."""
    columns = [
        "event_type INT",
        *(f"{kind} ROW<{fields}>" for kind, fields in KINDS.items()),
        f"`dateTime` AS {EVENT_TIME}",
        "WATERMARK FOR `dateTime` AS `dateTime` - INTERVAL '4' SECOND",
    ]
    kafka = {
        "connector": "kafka",
        "topic": topic,
        "properties.bootstrap.servers": address,
        "properties.group.id": "nexmark",
        "scan.startup.mode": "earliest-offset",
        "scan.bounded.mode": "latest-offset",
        "format": "json",
    }
    listed = ",\n  ".join(columns)
    return [f"CREATE TABLE events (\n  {listed}\n) {options(kafka)}", *views()]
