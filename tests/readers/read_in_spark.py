"""Prints a table's rows as read_lake.py does, but as Spark finds them. The table must be on the local disk.

usage: scripts/spark hudi PATH
       scripts/spark iceberg REST_URI NAMESPACE.TABLE
"""

import os
import sys
import tempfile
from datetime import UTC
from pathlib import Path
from typing import Any

from pyspark.sql import SparkSession
from pyspark.sql.types import ArrayType, DataType, MapType, StructType, TimestampType
from read_lake import HUDI_META_COLUMNS, render

HUDI = {
    "spark.serializer": "org.apache.spark.serializer.KryoSerializer",
    "spark.kryo.registrator": "org.apache.spark.HoodieSparkKryoRegistrar",
    "spark.sql.extensions": "org.apache.spark.sql.hudi.HoodieSparkSessionExtension",
}


def iceberg(rest_uri: str) -> dict[str, str]:
    return {
        "spark.sql.catalog.lake": "org.apache.iceberg.spark.SparkCatalog",
        "spark.sql.catalog.lake.type": "rest",
        "spark.sql.catalog.lake.uri": rest_uri,
        "spark.sql.catalog.lake.io-impl": "org.apache.iceberg.hadoop.HadoopFileIO",
    }


def start(scratch: str, settings: dict[str, str]) -> SparkSession:
    common = {
        "spark.master": "local[1]",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.extraClassPath": os.environ["FRESHET_SPARK_JARS"] + "/*",
        # The optimising compiler only delays a program that runs for seconds.
        "spark.driver.extraJavaOptions": "-XX:+UseSerialGC -XX:TieredStopAtLevel=1 -Duser.timezone=UTC",
        "spark.local.dir": scratch,
        "spark.log.level": "ERROR",
        "spark.sql.session.timeZone": "UTC",
        "spark.sql.shuffle.partitions": "1",
        "spark.sql.warehouse.dir": scratch,
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
    }
    return SparkSession.builder.config(map={**common, **settings}).getOrCreate()


def like_arrow(value: Any, kind: DataType) -> Any:
    """The value as PyArrow would give it: a struct as a dict, an instant with its zone."""
    if value is None:
        return None
    match kind:
        case StructType():
            return {field.name: like_arrow(item, field.dataType) for field, item in zip(kind, value, strict=True)}
        case ArrayType():
            return [like_arrow(item, kind.elementType) for item in value]
        case MapType():
            return {like_arrow(key, kind.keyType): like_arrow(item, kind.valueType) for key, item in value.items()}
        case TimestampType():
            return value.replace(tzinfo=UTC)
    return value


def read(arguments: list[str], scratch: str) -> str:
    match arguments:
        case ["hudi", path]:
            spark = start(scratch, HUDI)
            frame = spark.read.format("hudi").load(str(Path(path).resolve())).drop(*HUDI_META_COLUMNS)
        case ["iceberg", rest_uri, name]:
            spark = start(scratch, iceberg(rest_uri))
            frame = spark.table(".".join(f"`{part}`" for part in ["lake", *name.split(".")]))
        case _:
            sys.exit(__doc__)
    with spark:
        return render(like_arrow(row, frame.schema) for row in frame.collect())


def main() -> None:
    # The JVM inherits standard output, and prints warnings there.
    with os.fdopen(os.dup(1), "w") as output, tempfile.TemporaryDirectory() as scratch:
        os.dup2(2, 1)
        print(read(sys.argv[1:], scratch), file=output)


if __name__ == "__main__":
    main()
