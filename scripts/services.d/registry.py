"""A stand-in for Confluent's schema registry, whose jars are not on Maven Central.

It registers and finds schemas, in memory. It checks neither that a schema is valid beyond being JSON, nor that
versions are compatible.

usage: registry.py PORTS_FILE USER:PASSWORD

Once it listens, PORTS_FILE holds two ports with the same schemas. The second requires the credentials.
"""

import base64
import json
import sys
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

Json = dict[str, Any]


@dataclass
class ApiError(Exception):
    """The first three digits of the code are the HTTP status."""

    code: int
    message: str


class Registry:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        # A schema's id is its position, from 1. Subjects that register the same schema share the id.
        self.schemas: list[Json] = []
        self.subjects: dict[str, list[Json]] = {}

    def answer(self, method: str, path: list[str], body: bytes) -> object:
        with self.lock:
            match method, path:
                case "GET", ["schemas", "ids", number]:
                    return self.by_id(number)
                case "GET", ["subjects"]:
                    return sorted(self.subjects)
                case "GET", ["subjects", subject, "versions"]:
                    return list(range(1, len(self.versions(subject)) + 1))
                case "GET", ["subjects", subject, "versions", version]:
                    return self.by_version(subject, version)
                case "POST", ["subjects", subject, "versions"]:
                    return self.register(subject, self.parse(body))
                case "POST", ["subjects", subject]:
                    return self.look_up(subject, self.parse(body))
        raise ApiError(404, "HTTP 404 Not Found")

    def parse(self, body: bytes) -> Json:
        """Gives the schema as answers show it: without the type if that is Avro, and without empty references."""
        try:
            request = json.loads(body)
            kind, text = request.get("schemaType") or "AVRO", request["schema"]
            if kind != "PROTOBUF":
                text = json.dumps(json.loads(text), separators=(",", ":"), ensure_ascii=False)
            schema: Json = {} if kind == "AVRO" else {"schemaType": kind}
            for reference in request.get("references") or []:
                self.by_version(reference["subject"], str(reference["version"]))
                schema.setdefault("references", []).append({k: reference[k] for k in ("name", "subject", "version")})
        except (ApiError, AttributeError, KeyError, TypeError, ValueError) as error:
            raise ApiError(42201, f"Invalid schema: {error!r}") from error
        return schema | {"schema": text}

    def register(self, subject: str, schema: Json) -> Json:
        for known in self.schemas, self.subjects.setdefault(subject, []):
            if schema not in known:
                known.append(schema)
        return {"id": self.schemas.index(schema) + 1}

    def look_up(self, subject: str, schema: Json) -> Json:
        versions = self.versions(subject)
        if schema not in versions:
            raise ApiError(40403, "Schema not found")
        return self.by_version(subject, str(versions.index(schema) + 1))

    def versions(self, subject: str) -> list[Json]:
        if subject not in self.subjects:
            raise ApiError(40401, f"Subject '{subject}' not found.")
        return self.subjects[subject]

    def by_id(self, number: str) -> Json:
        if not number.isdecimal() or not 1 <= int(number) <= len(self.schemas):
            raise ApiError(40403, f"Schema {number} not found")
        return self.schemas[int(number) - 1]

    def by_version(self, subject: str, version: str) -> Json:
        latest = version in ("latest", "-1")
        if not latest and not (version.isdecimal() and int(version) > 0):
            raise ApiError(42202, f"The specified version '{version}' is not a valid version id.")
        versions = self.versions(subject)
        number = len(versions) if latest else int(version)
        if number > len(versions):
            raise ApiError(40402, f"Version {number} not found.")
        schema = versions[number - 1]
        return {"subject": subject, "version": number, "id": self.schemas.index(schema) + 1} | schema


class Server(ThreadingHTTPServer):
    # Tests run in parallel, and the default is 5.
    request_queue_size = 128

    def __init__(self, registry: Registry, credentials: str | None) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.registry = registry
        self.authorization = credentials and "Basic " + base64.b64encode(credentials.encode()).decode()


class Handler(BaseHTTPRequestHandler):
    server: Server
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = [unquote(part) for part in urlsplit(self.path).path.strip("/").split("/")]
        try:
            if self.server.authorization and self.headers.get("Authorization") != self.server.authorization:
                raise ApiError(401, "Unauthorized")
            self.reply(200, self.server.registry.answer(self.command, path, body))
        except ApiError as error:
            self.reply(int(str(error.code)[:3]), {"error_code": error.code, "message": error.message})

    do_POST = do_GET

    def reply(self, status: int, answer: object) -> None:
        body = json.dumps(answer, separators=(",", ":")).encode()
        self.send_response(status)
        if status == 401:
            self.send_header("WWW-Authenticate", 'Basic realm="SchemaRegistry"')
        self.send_header("Content-Type", "application/vnd.schemaregistry.v1+json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def main() -> None:
    ports_file, credentials = sys.argv[1:]
    registry = Registry()
    unguarded, guarded = Server(registry, None), Server(registry, credentials)
    Path(ports_file).write_text(f"{unguarded.server_port} {guarded.server_port}\n")
    threading.Thread(target=guarded.serve_forever, daemon=True).start()
    unguarded.serve_forever()


if __name__ == "__main__":
    main()
