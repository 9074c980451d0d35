"""A table in a lake: where it lies, and how Freshet is told."""

import uuid
from dataclasses import dataclass
from enum import StrEnum

from bench.common import literal
from bench.job import OUTPUT
from bench.lake_servers import BUCKET, Servers

DISK = str(OUTPUT)


class Format(StrEnum):
    DELTA = "Delta"
    HUDI_COPY_ON_WRITE = "Hudi, copy on write"
    HUDI_MERGE_ON_READ = "Hudi, merge on read"
    ICEBERG = "Iceberg"


_OPTIONS = {
    Format.DELTA: "'connector'='delta'",
    Format.HUDI_COPY_ON_WRITE: "'connector'='hudi', 'table.type'='COPY_ON_WRITE'",
    Format.HUDI_MERGE_ON_READ: "'connector'='hudi', 'table.type'='MERGE_ON_READ'",
    Format.ICEBERG: "'connector'='iceberg'",
}


@dataclass(frozen=True)
class Table:
    format: Format
    root: str
    database: str
    servers: Servers
    # The same servers at the addresses that Freshet is given, which may be those of proxies.
    route: Servers

    @property
    def name(self) -> str:
        return f"lake.{self.database}.t"

    @property
    def options(self) -> str:
        return _OPTIONS[self.format]

    @property
    def location(self) -> str:
        return f"{self.root}/{self.database}/t"

    @property
    def is_on_s3(self) -> bool:
        return self.root.startswith(BUCKET)

    @property
    def storage_options(self) -> dict[str, str]:
        return self.servers.object_store_options if self.is_on_s3 else {}

    @property
    def rest_path(self) -> str:
        return f"namespaces/{self.database}/tables/t"

    @property
    def create_catalog(self) -> str:
        route = self.route
        if self.format is Format.ICEBERG:
            options = {"type": "iceberg", "uri": route.catalog}
        else:
            options = {"type": "lake", "warehouse": self.root}
        if self.is_on_s3:
            options |= {"s3.endpoint": route.s3, "s3.access-key": route.key, "s3.secret-key": route.secret}
        listed = ", ".join(f"{literal(key)}={literal(value)}" for key, value in options.items())
        return f"CREATE CATALOG IF NOT EXISTS lake WITH ({listed})"

    def unregister(self) -> None:
        """Frees the name once the files go. Only Iceberg keeps it elsewhere."""
        if self.format is Format.ICEBERG:
            self.servers.ask_catalog("DELETE", self.rest_path)


def new_table(table_format: Format, storage: str, servers: Servers, route: Servers | None = None) -> Table:
    """A table that Freshet has yet to create, in a lake of its own under DISK or BUCKET."""
    own = f"lake_{uuid.uuid4().hex[:8]}"
    root, database = f"{storage}/{own}", "default"
    if table_format is Format.ICEBERG:
        # All lakes share the one catalog.
        database = own
        namespace = {"namespace": [database], "properties": {"location": f"{root}/{database}"}}
        servers.ask_catalog("POST", "namespaces", namespace)
    return Table(table_format, root, database, servers, route or servers)
