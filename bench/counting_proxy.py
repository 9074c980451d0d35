"""A reverse proxy on loopback that counts HTTP requests. It changes no byte, so that signatures hold."""

import socket
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import parse_headers
from io import BytesIO
from socketserver import StreamRequestHandler, ThreadingTCPServer
from urllib.parse import parse_qs, urlsplit

from bench.common import BenchError


class Proxy(ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, upstream: str) -> None:
        super().__init__(("127.0.0.1", 0), _Connection)
        host, _, port = urlsplit(upstream).netloc.rpartition(":")
        self.upstream = (host, int(port))
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.fault: str | None = None
        self._counts: Counter[str] = Counter()
        self._lock = threading.Lock()

    def count(self, method: str, target: str) -> None:
        # S3 lists with GET, but at the price of a write.
        is_listing = method == "GET" and "list-type" in parse_qs(urlsplit(target).query)
        with self._lock:
            self._counts["LIST" if is_listing else method] += 1

    def take(self) -> Counter[str]:
        """The requests since the last call, by method."""
        # The client's retries would pass for its ordinary requests.
        if self.fault:
            raise BenchError(f"the proxy at {self.url} failed: {self.fault}")
        with self._lock:
            counts, self._counts = self._counts, Counter()
        return counts


class _Connection(StreamRequestHandler):
    server: Proxy
    disable_nagle_algorithm = True

    def handle(self) -> None:
        try:
            upstream = socket.create_connection(self.server.upstream)
        except OSError as error:
            self.server.fault = f"cannot reach its server: {error}"
            return
        with upstream:
            upstream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            responses = threading.Thread(target=self._pass_responses, args=(upstream,), daemon=True)
            responses.start()
            # Either side may hang up.
            with suppress(OSError):
                self._pass_requests(upstream)
            with suppress(OSError):
                upstream.shutdown(socket.SHUT_RDWR)
            responses.join()

    def _pass_requests(self, upstream: socket.socket) -> None:
        while start := self.rfile.readline():
            lines = b"".join(iter(self._header_line, b""))
            headers = parse_headers(BytesIO(lines))
            if "Transfer-Encoding" in headers:
                self.server.fault = "it cannot find the end of a chunked request"
                return
            method, target, _ = start.decode().split()
            self.server.count(method, target)
            upstream.sendall(start + lines + b"\r\n" + self.rfile.read(int(headers.get("Content-Length", 0))))

    def _header_line(self) -> bytes:
        """Empty after the last."""
        line = self.rfile.readline()
        return b"" if line == b"\r\n" else line

    def _pass_responses(self, upstream: socket.socket) -> None:
        with suppress(OSError):
            while data := upstream.recv(1 << 16):
                self.connection.sendall(data)
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)


@contextmanager
def before(upstream: str) -> Iterator[Proxy]:
    with Proxy(upstream) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
