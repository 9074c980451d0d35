"""Produces a scenario's messages to partition 0 of an existing topic, with Confluent's own Avro serializer.

usage: produce_avro.py TOPIC types|evolving|upsert|debezium

FRESHET_TEST_KAFKA and FRESHET_TEST_REGISTRY name the servers.
"""

import json
import os
import sys
from collections.abc import Sequence
from datetime import UTC, date, datetime, time
from decimal import Decimal
from math import inf, nan
from typing import Any
from uuid import UUID

from confluent_kafka import KafkaError, Producer
from confluent_kafka.schema_registry import Schema, SchemaReference, SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

Json = dict[str, Any]


class Topic:
    def __init__(self, name: str) -> None:
        self.name = name
        self.registry = SchemaRegistryClient({"url": os.environ["FRESHET_TEST_REGISTRY"]})
        self.producer = Producer(
            {
                "bootstrap.servers": os.environ["FRESHET_TEST_KAFKA"],
                "enable.idempotence": True,
                "message.timeout.ms": 30_000,
            }
        )
        self.errors: list[KafkaError | None] = []

    def publish(self, schema: Json) -> SchemaReference:
        """Registers a named type under a subject of its own, for other schemas to refer to."""
        name = f"{schema['namespace']}.{schema['name']}"
        self.registry.register_schema(name, Schema(json.dumps(schema)))
        return SchemaReference(name, name, self.registry.lookup_schema(name, Schema(json.dumps(schema))).version)

    def encode(self, part: MessageField, schema: Json, datum: Json, references: Sequence[SchemaReference] = ()) -> Any:
        serializer = AvroSerializer(self.registry, Schema(json.dumps(schema), references=list(references)))
        return serializer(datum, SerializationContext(self.name, part))

    def key(self, schema: Json, datum: Json) -> Any:
        return self.encode(MessageField.KEY, schema, datum)

    def send(
        self, schema: Json, value: Json | None, key: bytes | None = None, references: Sequence[SchemaReference] = ()
    ) -> None:
        """A value of None is a tombstone."""
        encoded = None if value is None else self.encode(MessageField.VALUE, schema, value, references)
        self.producer.produce(self.name, encoded, key, 0, on_delivery=lambda error, _: self.errors.append(error))

    def finish(self) -> None:
        self.producer.flush()
        for error in filter(None, self.errors):
            sys.exit(f"could not produce to {self.name}: {error}")


def record(name: str, namespace: str | None = None, /, **fields: object) -> Json:
    """Each field is a type, or a pair of a type and a default."""
    declared = [
        {"name": field, "type": kind[0], "default": kind[1]}
        if isinstance(kind, tuple)
        else {"name": field, "type": kind}
        for field, kind in fields.items()
    ]
    return {"type": "record", "name": name} | ({"namespace": namespace} if namespace else {}) | {"fields": declared}


def optional(kind: object) -> tuple[object, None]:
    return ["null", kind], None


def logical(base: str, name: str, /, **attributes: object) -> Json:
    return {"type": base, "logicalType": name, **attributes}


def types(topic: Topic) -> None:
    address = record("Address", "freshet.common", city="string", zip=optional("int"))
    schema = record(
        "Everything",
        "freshet.test",
        id="int",
        nothing="null",
        flag="boolean",
        small="int",
        big="long",
        ratio="float",
        measure="double",
        text="string",
        blob="bytes",
        note=optional("string"),
        null_last=["long", "null"],
        either=["null", "long", "string", "boolean"],
        colour={"type": "enum", "name": "Colour", "symbols": ["RED", "GREEN", "BLUE"]},
        digest={"type": "fixed", "name": "Digest", "size": 4},
        items={"type": "array", "items": ["null", "int"]},
        tags={"type": "map", "values": "long"},
        origin=record("Point", x="double", y="double"),
        target=optional("Point"),
        chain=record("Link", label="string", next=optional("Link")),
        address="freshet.common.Address",
        price=logical("bytes", "decimal", precision=10, scale=2),
        balance=logical("fixed", "decimal", name="Balance", size=16, precision=38, scale=4),
        uid=logical("string", "uuid"),
        day=logical("int", "date"),
        time_ms=logical("int", "time-millis"),
        time_us=logical("long", "time-micros"),
        instant_ms=logical("long", "timestamp-millis"),
        instant_us=logical("long", "timestamp-micros"),
        local_ms=logical("long", "local-timestamp-millis"),
        local_us=logical("long", "local-timestamp-micros"),
    )

    def moments(*times: str) -> list[datetime]:
        return [datetime.fromisoformat(text) for text in times]

    millis = moments("2025-03-09 10:00:00.123", "1969-12-31 23:59:59.999", "1970-01-01")
    micros = moments("2025-03-09 10:00:00.123456", "1969-12-31 23:59:59.999999", "1970-01-01")
    columns: dict[str, list[Any]] = {
        "id": [1, 2, 3],
        "nothing": [None, None, None],
        "flag": [True, False, True],
        "small": [42, -(2**31), 2**31 - 1],
        "big": [5_000_000_000, -(2**63), 2**63 - 1],
        "ratio": [1.5, nan, inf],
        "measure": [-2.25, -inf, nan],
        "text": ["Łódź 日本", "", 'a"b\n'],
        "blob": [b"\xff\x00", b"", b"abc"],
        "note": ["hello", None, ""],
        "null_last": [7, None, 0],
        "either": [12, "twelve", None],
        "colour": ["RED", "GREEN", "BLUE"],
        "digest": [b"\xde\xad\xbe\xef", bytes(4), b"abcd"],
        "items": [[1, None, 3], [], [-1]],
        "tags": [{"a": 1, "b": 2}, {}, {"": -1}],
        "origin": [{"x": 1.0, "y": 2.0}, {"x": 0.0, "y": 0.0}, {"x": -1.5, "y": 0.5}],
        "target": [{"x": 3.0, "y": 4.0}, None, None],
        "chain": [
            {"label": "a", "next": {"label": "b", "next": {"label": "c", "next": None}}},
            {"label": "z", "next": None},
            {"label": "", "next": None},
        ],
        "address": [{"city": "Oslo", "zip": 150}, {"city": "Lima", "zip": None}, {"city": "", "zip": 0}],
        "price": [Decimal("12.34"), Decimal("-99999999.99"), Decimal("0.00")],
        "balance": [Decimal("1234.5678"), Decimal("-0.0001"), Decimal("9" * 34 + ".9999")],
        "uid": [UUID("123e4567-e89b-12d3-a456-426614174000"), UUID(int=0), UUID(int=2**128 - 1)],
        "day": [date(2025, 3, 9), date(1969, 12, 31), date(9999, 12, 31)],
        "time_ms": [time(10, 0, 0, 123_000), time(0), time(23, 59, 59, 999_000)],
        "time_us": [time(10, 0, 0, 123_456), time(0), time(23, 59, 59, 999_999)],
        "instant_ms": [moment.replace(tzinfo=UTC) for moment in millis],
        "instant_us": [moment.replace(tzinfo=UTC) for moment in micros],
        "local_ms": millis,
        "local_us": micros,
    }
    references = [topic.publish(address)]
    for row in zip(*columns.values(), strict=True):
        topic.send(schema, dict(zip(columns, row, strict=True)), references=references)


def evolving(topic: Topic) -> None:
    first = record("User", "freshet.test", id="int", name="string", visits="int")
    second = record("User", "freshet.test", id="int", name="string", visits="int", email=optional("string"))
    third = record(
        "User",
        "freshet.test",
        id="int",
        name="string",
        visits="long",
        email=optional("string"),
        tier=("string", "free"),
    )
    topic.send(first, {"id": 1, "name": "ada", "visits": 1})
    topic.send(second, {"id": 2, "name": "bob", "visits": 2, "email": "bob@example.com"})
    topic.send(third, {"id": 3, "name": "cy", "visits": 5_000_000_000, "email": None, "tier": "gold"})
    topic.send(first, {"id": 4, "name": "di", "visits": 4})


def upsert(topic: Topic) -> None:
    key = record("AccountKey", "freshet.test", id="int")
    value = record("Account", "freshet.test", id="int", name="string", score=optional("long"))
    changes: list[tuple[int, Json | None]] = [
        (1, {"name": "ada", "score": 10}),
        (2, {"name": "bob", "score": 20}),
        (3, {"name": "cy", "score": None}),
        (1, {"name": "ada", "score": 11}),
        (2, None),
    ]
    for number, rest in changes:
        topic.send(value, rest and {"id": number} | rest, topic.key(key, {"id": number}))


def debezium_schemas() -> tuple[Json, Json]:
    """The key and the envelope, in the form of Debezium 2's MySQL connector behind Confluent's AvroConverter."""

    def semantic(base: str, name: str, extra: Json | None = None) -> Json:
        return {"type": base, "connect.version": 1, **(extra or {}), "connect.name": name}

    def struct(schema: Json, extra: Json | None = None) -> Json:
        return schema | (extra or {}) | {"connect.name": f"{schema.get('namespace', table)}.{schema['name']}"}

    table = "shop.inventory.orders"
    price = {
        "type": "bytes",
        "scale": 2,
        "precision": 10,
        "connect.version": 1,
        "connect.parameters": {"scale": "2", "connect.decimal.precision": "10"},
        "connect.name": "org.apache.kafka.connect.data.Decimal",
        "logicalType": "decimal",
    }
    # MySQL has no such column. This is how the PostgreSQL and Oracle connectors write a number with no fixed scale.
    weight = struct(
        record("VariableScaleDecimal", "io.debezium.data", scale="int", value="bytes"),
        {"connect.doc": "Variable scaled decimal", "connect.version": 1},
    )
    value = record(
        "Value",
        id="int",
        customer="string",
        quantity={"type": "int", "connect.type": "int16"},
        price=price,
        weight=optional(weight),
        order_date=semantic("int", "io.debezium.time.Date"),
        pickup_time=optional(semantic("long", "io.debezium.time.MicroTime")),
        created_at=semantic("long", "io.debezium.time.Timestamp"),
        packed_at=optional(semantic("long", "io.debezium.time.MicroTimestamp")),
        updated_at=optional(semantic("string", "io.debezium.time.ZonedTimestamp")),
    )
    phases = {"connect.parameters": {"allowed": "true,last,false,incremental"}, "connect.default": "false"}
    source = record(
        "Source",
        "io.debezium.connector.mysql",
        version="string",
        connector="string",
        name="string",
        ts_ms="long",
        snapshot=([semantic("string", "io.debezium.data.Enum", phases), "null"], "false"),
        db="string",
        sequence=optional("string"),
        table=optional("string"),
        server_id="long",
        gtid=optional("string"),
        file="string",
        pos="long",
        row="int",
        thread=optional("long"),
        query=optional("string"),
    )
    transaction = record("block", "event", id="string", total_order="long", data_collection_order="long")
    envelope = record(
        "Envelope",
        table,
        before=optional(struct(value)),
        after=optional("Value"),
        source=struct(source),
        op="string",
        ts_ms=optional("long"),
        transaction=optional(struct(transaction, {"connect.version": 1})),
    )
    return struct(record("Key", table, id="int")), struct(envelope, {"connect.version": 1})


def debezium(topic: Topic) -> None:
    def unscaled(number: int, scale: int) -> Json:
        return {"scale": scale, "value": number.to_bytes(number.bit_length() // 8 + 1, "big", signed=True)}

    ten = 1_741_514_400_000  # 2025-03-09 10:00:00 UTC
    ada = {
        "id": 1,
        "customer": "ada",
        "quantity": 2,
        "price": Decimal("12.34"),
        "weight": unscaled(1500, 3),
        "order_date": 20_156,
        "pickup_time": 36_000_123_456,
        "created_at": ten + 123,
        "packed_at": ten * 1000 + 123_456,
        "updated_at": "2025-03-09T10:00:00Z",
    }
    bob = ada | {"id": 2, "customer": "bob", "quantity": 32_767, "price": Decimal("99999999.99")}
    bob |= {"weight": unscaled(7, 0)}
    cy = {"id": 3, "customer": "cy", "quantity": -32_768, "price": Decimal("-0.05"), "order_date": -1, "created_at": -1}
    ada_later = ada | {"quantity": 3, "price": Decimal("18.51"), "weight": unscaled(-225, 2)}
    ada_later |= {"updated_at": "2025-03-09T11:30:00.5Z"}
    changes: list[tuple[str, str, Json | None, Json | None]] = [
        ("r", "true", None, ada),
        ("r", "last", None, bob),
        ("c", "false", None, cy),
        ("u", "false", ada, ada_later),
        ("d", "false", bob, None),
    ]

    key_schema, envelope = debezium_schemas()
    for step, (op, snapshot, before, after) in enumerate(changes):
        streamed = op != "r"
        source = {
            "version": "2.5.4.Final",
            "connector": "mysql",
            "name": "shop",
            "ts_ms": ten + step * 1000,
            "snapshot": snapshot,
            "db": "inventory",
            "table": "orders",
            "server_id": 1 if streamed else 0,
            "file": "mysql-bin.000003",
            "pos": 157 + (step * 400 if streamed else 0),
            "row": 0,
            "thread": 8 if streamed else None,
        }
        key = topic.key(key_schema, {"id": (after or before or {})["id"]})
        change = {"before": before, "after": after, "source": source, "op": op, "ts_ms": ten + step * 1000 + 5}
        topic.send(envelope, change, key)
        if op == "d":
            topic.send(envelope, None, key)


def main() -> None:
    scenarios = {scenario.__name__: scenario for scenario in (types, evolving, upsert, debezium)}
    if len(sys.argv) != 3 or sys.argv[2] not in scenarios:
        sys.exit(__doc__)
    topic = Topic(sys.argv[1])
    scenarios[sys.argv[2]](topic)
    topic.finish()


if __name__ == "__main__":
    main()
