"""An S3 server and an Iceberg REST catalog, and the harness's own ways into them."""

import json
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from typing import Any
from urllib.parse import urlsplit

from bench import services
from bench.common import BenchError

BUCKET = "s3://lake"
REGION = "us-east-1"

_PATIENCE_SECONDS = 60


@dataclass(frozen=True)
class Servers:
    s3: str
    key: str
    secret: str
    catalog: str

    def ask_catalog(self, method: str, path: str, body: object = None) -> Any:
        with closing(HTTPConnection(urlsplit(self.catalog).netloc, timeout=_PATIENCE_SECONDS)) as connection:
            payload = None if body is None else json.dumps(body).encode()
            connection.request(method, f"/v1/{path}", payload, {"Content-Type": "application/json"})
            response = connection.getresponse()
            text = response.read().decode()
        if response.status >= 300:
            raise BenchError(f"the catalog answered {method} {path} with {response.status}: {text}")
        return json.loads(text) if text else None

    @property
    def object_store_options(self) -> dict[str, str]:
        """For delta-rs and hudi-rs."""
        return {
            "aws_endpoint_url": self.s3,
            "aws_access_key_id": self.key,
            "aws_secret_access_key": self.secret,
            "aws_region": REGION,
            "aws_allow_http": "true",
            "aws_virtual_hosted_style_request": "false",
        }

    @property
    def pyiceberg_properties(self) -> dict[str, str]:
        return {
            "uri": self.catalog,
            "py-io-impl": "pyiceberg.io.pyarrow.PyArrowFileIO",
            "s3.endpoint": self.s3,
            "s3.access-key-id": self.key,
            "s3.secret-access-key": self.secret,
            "s3.region": REGION,
            "s3.resolve-region": "false",
            "s3.force-virtual-addressing": "false",
        }


def _forget_aws() -> None:
    """No client may take the user's AWS settings, or ask a cloud's metadata service for some."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(
        AWS_EC2_METADATA_DISABLED="true", AWS_CONFIG_FILE=os.devnull, AWS_SHARED_CREDENTIALS_FILE=os.devnull
    )


@contextmanager
def running() -> Iterator[Servers]:
    _forget_aws()
    with services.running("s3") as s3, services.running("iceberg") as iceberg:
        yield Servers(
            s3["FRESHET_TEST_S3"],
            s3["FRESHET_TEST_S3_KEY"],
            s3["FRESHET_TEST_S3_SECRET"],
            iceberg["FRESHET_TEST_ICEBERG"],
        )
