"""The benchmarks' own broker, and topics loaded from files."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from confluent_kafka import KafkaError, Producer
from confluent_kafka.admin import AdminClient
from confluent_kafka.cimpl import NewTopic

from bench import clicks, services
from bench.common import REPOSITORY, BenchError, literal, progress
from bench.verify import Counts

COMPRESSION = "lz4"


@dataclass(frozen=True)
class Topic:
    address: str
    name: str
    counts: Counts


class Writer:
    def __init__(self, address: str, settings: dict[str, int]) -> None:
        # A method as the callback would make a cycle, and keep the client connected after its last use.
        failures: list[KafkaError] = []
        self._failures = failures
        self._producer = Producer(
            {
                "bootstrap.servers": address,
                "compression.type": COMPRESSION,
                "enable.idempotence": True,
                "delivery.report.only.error": True,
                "on_delivery": lambda error, _: failures.append(error),
                **settings,
            }
        )

    def send(self, topic: str, partition: int, value: bytes) -> None:
        while True:
            try:
                return self._producer.produce(topic, value, partition=partition)
            except BufferError:
                self._producer.poll(0.01)

    def flush(self) -> None:
        self._producer.flush()
        if self._failures:
            raise BenchError(f"Kafka refused {len(self._failures):,} messages: {self._failures[0]}")


class Broker:
    def __init__(self, address: str) -> None:
        self.address = address
        self._loaded: set[str] = set()

    def catalog(self, name: str) -> str:
        """The statement that gives Freshet these topics."""
        return (
            f"CREATE CATALOG {name} WITH "
            f"(type=kafka, 'properties.bootstrap.servers'={literal(self.address)}, format='json')"
        )

    def create(self, names: list[str], partitions: int) -> None:
        admin = AdminClient({"bootstrap.servers": self.address})
        for created in admin.create_topics([NewTopic(name, partitions) for name in names]).values():
            created.result()

    def writer(self) -> Writer:
        """With the client's default batching, as a live application has."""
        return Writer(self.address, {})

    def bulk_writer(self) -> Writer:
        """Its batches close on size, so that their shape does not depend on the machine's speed."""
        return Writer(self.address, {"batch.size": 1_000_000, "linger.ms": 1000})

    def topic(self, rows: int, copies: int = 1) -> Topic:
        """A topic that holds `rows` clicks `copies` times over, one partition for each input file."""
        name = f"clicks_{rows}_x{copies}"
        if name not in self._loaded:
            self.load(name, clicks.files(clicks.generate(rows)), copies)
        return Topic(self.address, name, Counts(rows * copies, rows))

    def load(self, name: str, files: list[Path], copies: int = 1) -> None:
        """Makes a topic of the lines of `files`, with a partition for each, unless it is there."""
        if name in self._loaded:
            return
        self._loaded.add(name)
        progress(f"loading {name} into Kafka")
        self.create([name], len(files))
        writer = self.bulk_writer()
        for partition, path in list(enumerate(files)) * copies:
            with path.open("rb") as lines:
                for line in lines:
                    writer.send(name, partition, line[:-1])
        writer.flush()


def version() -> str:
    pom = ElementTree.parse(REPOSITORY / "scripts" / "services.d" / "kafka.pom.xml")
    return f"Kafka {pom.findtext('.//{*}kafka.version')}"


@contextmanager
def broker() -> Iterator[Broker]:
    """An empty broker, stopped on the way out."""
    with services.running("kafka") as variables:
        yield Broker(variables["FRESHET_TEST_KAFKA"])
