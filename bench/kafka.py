"""The benchmarks' own broker, and topics loaded with `clicks`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from xml.etree import ElementTree

from confluent_kafka import KafkaError, Message, Producer
from confluent_kafka.admin import AdminClient
from confluent_kafka.cimpl import NewTopic

from bench import clicks, services
from bench.common import REPOSITORY, BenchError, progress
from bench.verify import Counts

COMPRESSION = "lz4"


@dataclass(frozen=True)
class Topic:
    address: str
    name: str
    counts: Counts


class Broker:
    def __init__(self, address: str) -> None:
        self._address = address
        self._topics: dict[str, Topic] = {}

    def topic(self, rows: int, copies: int = 1) -> Topic:
        """A topic that holds `rows` clicks `copies` times over, one partition for each input file."""
        name = f"clicks_{rows}_x{copies}"
        if name not in self._topics:
            self._load(name, rows, copies)
            self._topics[name] = Topic(self._address, name, Counts(rows * copies, rows))
        return self._topics[name]

    def _load(self, name: str, rows: int, copies: int) -> None:
        files = clicks.files(clicks.generate(rows))
        progress(f"loading {rows * copies:,} rows into Kafka")
        admin = AdminClient({"bootstrap.servers": self._address})
        admin.create_topics([NewTopic(name, len(files))])[name].result()

        failures: list[KafkaError] = []

        def on_failure(error: KafkaError, _: Message) -> None:
            failures.append(error)

        producer = Producer(
            {
                "bootstrap.servers": self._address,
                "compression.type": COMPRESSION,
                "enable.idempotence": True,
                # Batches close on size, so that their shape does not depend on the machine's speed.
                "batch.size": 1_000_000,
                "linger.ms": 1000,
                "delivery.report.only.error": True,
                "on_delivery": on_failure,
            }
        )
        for partition, path in list(enumerate(files)) * copies:
            with path.open("rb") as lines:
                for line in lines:
                    _produce(producer, name, partition, line[:-1])
        producer.flush()
        if failures:
            raise BenchError(f"Kafka refused {len(failures):,} messages: {failures[0]}")


def _produce(producer: Producer, topic: str, partition: int, value: bytes) -> None:
    while True:
        try:
            return producer.produce(topic, value, partition=partition)
        except BufferError:
            producer.poll(0.01)


def version() -> str:
    pom = ElementTree.parse(REPOSITORY / "scripts" / "services.d" / "kafka.pom.xml")
    return f"Kafka {pom.findtext('.//{*}kafka.version')}"


@contextmanager
def broker() -> Iterator[Broker]:
    """An empty broker, stopped on the way out."""
    with services.running("kafka") as variables:
        yield Broker(variables["FRESHET_TEST_KAFKA"])
