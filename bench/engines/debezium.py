"""Debezium's embedded engine, which discards its events without encoding them."""

import subprocess
from functools import cache
from xml.etree import ElementTree

from bench.common import REPOSITORY
from bench.database_server import Server
from bench.job import OUTPUT


def version() -> str:
    pom = ElementTree.parse(REPOSITORY / "scripts" / "services.d" / "debezium.pom.xml")
    return f"Debezium {pom.findtext('.//{*}debezium.version')}"


@cache
def _program() -> list[str]:
    script = REPOSITORY / "scripts" / "debezium"
    return subprocess.run([script], stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()


def command(server: Server, table: str, events: int, settings: dict[str, str]) -> list[str]:
    """Reads `table` from where the last such command left it, and ends after `events`."""
    own = {
        "mysql": {
            "connector.class": "io.debezium.connector.mysql.MySqlConnector",
            "database.server.id": "77",
            "database.ssl.mode": "disabled",
            "database.allowPublicKeyRetrieval": "true",
            "database.connectionTimeZone": "GMT+9",
            "include.schema.changes": "false",
            "schema.history.internal": "io.debezium.storage.file.history.FileSchemaHistory",
            "schema.history.internal.file.filename": str(OUTPUT / f"{table}.history"),
        },
        "postgres": {
            "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
            "database.dbname": "postgres",
            "database.sslmode": "disable",
            "plugin.name": "pgoutput",
            "slot.name": table,
        },
    }
    properties = (
        own[server.kind]
        | settings
        | {
            "name": table,
            "topic.prefix": table,
            "database.hostname": "127.0.0.1",
            "database.port": str(server.port),
            "database.user": "freshet",
            "database.password": server.password,
            "table.include.list": f"shop.{table}",
            "tombstones.on.delete": "false",
            "poll.interval.ms": "20",
            "offset.storage.file.filename": str(OUTPUT / f"{table}.offsets"),
        }
    )
    file = OUTPUT / f"{table}.properties"
    file.write_text("".join(f"{key}={value}\n" for key, value in properties.items()))
    return [*_program(), str(file), str(events), "discard"]
