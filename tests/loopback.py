"""What the fake bucket and the fake Hub share: a threaded HTTP server on a free loopback port."""

import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import pytest


class Exchange(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def serve(self):
        if self.server.owner.stopped:
            self.close_connection = True
            return
        parts = urlsplit(self.path)
        self.route, self.query = parts.path, dict(parse_qsl(parts.query))
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.owner.answer(self)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = serve

    def begin(self, status, length, headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": length} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()

    def reply(self, status, body=b"", headers=None):
        if not isinstance(body, bytes):
            body, headers = json.dumps(body).encode(), {"Content-Type": "application/json"} | (headers or {})
        self.begin(status, len(body), headers)
        if self.command != "HEAD":
            self.wfile.write(body)

    def wanted_range(self, size):
        """The status, start, stop and headers that answer the request's Range."""
        match = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if not match:
            return 200, 0, size, {}
        start, stop = int(match[1]), min(int(match[2] or size) + 1, size)
        if start >= size:
            return 416, 0, 0, {}
        return 206, start, stop, {"Content-Range": f"bytes {start}-{stop - 1}/{size}"}

    def log_message(self, *arguments):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 256
    block_on_close = False


class Loopback:
    """Inside `with`, it serves, and this process and its children are pointed at it."""

    stopped = False

    def __enter__(self):
        self._server = _Server(("127.0.0.1", 0), Exchange)
        self._server.owner = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        self._patch = pytest.MonkeyPatch()
        self.redirect(self._patch)
        return self

    def __exit__(self, *error):
        self.stop()
        self._patch.undo()

    def stop(self):
        """Take the service away, open connections included."""
        self.stopped = True
        self._server.shutdown()
        self._server.server_close()


class Site(Loopback):
    """Answers each route in `pages` with its status, body and headers."""

    def __init__(self):
        self.pages, self.asked = {}, []

    def redirect(self, patch):
        patch.setenv("no_proxy", "127.0.0.1")

    def answer(self, exchange):
        self.asked.append(exchange.route)
        exchange.reply(*self.pages.get(exchange.route, (404,)))
