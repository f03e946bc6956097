"""An HTTP proxy on loopback before a test's own server. It notes the requests, and spoils those that it is told to."""

import contextlib
import http.client
import re
import socket
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import urlsplit

# The connection is reset before the server has the request, after it has acted on it, or half-way through its answer.
RESETS = ("reset before", "reset after", "reset half-way")


class Request(NamedTuple):
    method: str
    path: str
    # The bytes of its body, and of the answer's.
    sent: int
    received: int = 0
    # The id of the AWS key that signed it.
    key_id: str | None = None


class Refusal(NamedTuple):
    status: int
    code: str
    more: str = ""


SLOW_DOWN = Refusal(503, "SlowDown")


class Proxy(ThreadingHTTPServer):
    """`fault(request)` gives a `Refusal`, one of `RESETS`, or None."""

    request_queue_size = 128

    def __init__(self, upstream, fault=lambda request: None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.fault = urlsplit(upstream).netloc, fault
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.faults = [], []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def forward(self, method, path, body, headers):
        """The server's status, headers and body."""
        with contextlib.closing(http.client.HTTPConnection(self.upstream)) as upstream:
            upstream.request(method, path, body, dict(headers))  # Host stays, since it is signed
            answer = upstream.getresponse()
            return answer.status, {name.lower(): value for name, value in answer.getheaders()}, answer.read()

    def handle_error(self, request, client_address):
        """A client that has hung up is no news."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        signer = re.search(r"Credential=([^/]+)", self.headers.get("Authorization", ""))
        request = Request(self.command, self.path, len(body), key_id=signer and signer[1])
        if fault := self.server.fault(request):
            self.server.faults.append(fault)
        if isinstance(fault, Refusal):
            text = f"<Error><Code>{fault.code}</Code>{fault.more}</Error>".encode()
            return self.answer(fault.status, [("Content-Length", len(text))], b"" if self.command == "HEAD" else text)
        if fault == "reset before":
            return self.reset()
        status, headers, data = self.server.forward(self.command, self.path, body, self.headers)
        self.server.requests.append(request._replace(received=len(data)))
        for name in ("connection", "transfer-encoding"):
            headers.pop(name, None)
        headers.setdefault("content-length", len(data))
        if fault != "reset after":
            self.answer(status, headers.items(), data[: len(data) // 2] if fault else data)
        return self.reset() if fault else None

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def answer(self, status, headers, data):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    def reset(self):
        self.close_connection = True
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.rfile.close()
        self.connection.close()
