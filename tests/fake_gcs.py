"""A loopback Cloud Storage with paging, generations, uploads, faults and a speed limit for each stream.

with FakeGcs() as gcs:
    uri = gcs.put_folder("gs://bucket/model", folder)
"""

import base64
import gzip
import itertools
import json
import re
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

import google_crc32c

from tests.loopback import Loopback

BLOCK = 256 << 10


@dataclass
class Stored:
    """`content` is anything that can be sliced into bytes and has a length."""

    content: bytes
    generation: int
    crc32c: str
    encoding: str | None = None


@dataclass
class Fault:
    """What goes wrong with one download. Offsets count from the start of the reply."""

    status: int | None = None
    cut_at: int | None = None
    flip_at: int | None = None


class FakeGcs(Loopback):
    def __init__(self, page_size=1000, stream_rate=None, versioning=False):
        self.page_size, self.stream_rate, self.versioning = page_size, stream_rate, versioning
        self.objects = {}
        self.buckets = set()
        # Buckets that answer 403.
        self.private = set()
        # Buckets whose listings have no checksums, and those that bill the caller.
        self.customer_keyed, self.requester_pays = set(), set()
        # The URI and first byte of each download, and the URI of each upload.
        self.downloads, self.uploads = [], []
        self.bytes_sent = 0
        # Called with each download's URI and first byte. It may return a Fault.
        self.on_download = lambda uri, start: None
        # Called with each request. It may return a status to fail it with.
        self.on_request = lambda exchange: None
        self._older, self._sessions = {}, []
        self._generations = itertools.count(1_700_000_000_000_000)
        self._lock = threading.Lock()

    def redirect(self, patch):
        patch.setenv("STORAGE_EMULATOR_HOST", self.url)
        patch.setenv("NO_GCE_CHECK", "true")

    def put(self, uri, content, gzipped=False):
        content = gzip.compress(content) if gzipped else content
        checksum = google_crc32c.Checksum()
        for start in range(0, len(content), BLOCK):
            checksum.update(content[start : start + BLOCK])
        crc32c = base64.b64encode(checksum.digest()).decode()
        stored = Stored(content, next(self._generations), crc32c, "gzip" if gzipped else None)
        self.buckets.add(uri.split("/")[2])
        self.objects[uri] = stored
        if self.versioning:
            self._older[uri, stored.generation] = stored
        return uri

    def put_folder(self, uri, folder):
        for path in sorted(Path(folder).rglob("*")):
            if path.is_file():
                self.put(f"{uri.rstrip('/')}/{path.relative_to(folder).as_posix()}", path.read_bytes())
        return uri

    def answer(self, exchange):
        match = re.fullmatch(r"(?:/(download|upload))?/storage/v1/b/([^/]+)(/o)?(?:/(.+))?", exchange.route)
        if status := self.on_request(exchange):
            return _fail(exchange, status)
        if not match or match[2] not in self.buckets | self.private:
            return _fail(exchange, 404)
        verb, bucket, objects, name = match.groups()
        if bucket in self.private:
            return _fail(exchange, 403)
        billed = {"userProject", "upload_id"} & exchange.query.keys()
        if bucket in self.requester_pays and not billed:
            message = "Bucket is a requester pays bucket but no user project provided."
            return exchange.reply(400, {"error": {"code": 400, "message": message}})
        if not objects:
            return exchange.reply(200, {"name": bucket})
        if verb == "upload":
            return self._upload(exchange, bucket)
        if name is None:
            return self._list(exchange, bucket)
        uri = f"gs://{bucket}/{unquote(name)}"
        if exchange.command == "DELETE":
            return exchange.reply(204) if self.objects.pop(uri, None) else _fail(exchange, 404)
        if exchange.query.get("alt") == "media":
            return self._download(exchange, uri)
        stored = self._find(exchange, uri)
        return exchange.reply(200, _resource(uri, stored)) if stored else _fail(exchange, 404)

    def _find(self, exchange, uri):
        stored, generation = self.objects.get(uri), int(exchange.query.get("generation", 0))
        if generation and not (stored and stored.generation == generation):
            return self._older.get((uri, generation))
        return stored

    def _list(self, exchange, bucket):
        prefix, after = (
            f"gs://{bucket}/{exchange.query.get('prefix', '')}",
            exchange.query.get("pageToken", ""),
        )
        uris = sorted(uri for uri in list(self.objects) if uri.startswith(prefix) and uri > after)
        page = uris[: self.page_size]
        listing = {"items": [_resource(uri, self.objects[uri]) for uri in page]} if page else {}
        for item in listing.get("items", ()) if bucket in self.customer_keyed else ():
            del item["crc32c"]
        exchange.reply(200, listing | ({"nextPageToken": page[-1]} if page != uris else {}))

    def _download(self, exchange, uri):
        _, start, _, _ = exchange.wanted_range(1 << 62)
        self.downloads.append((uri, start))
        fault = self.on_download(uri, start) or Fault()
        stored = self._find(exchange, uri)
        if fault.status or not stored:
            return _fail(exchange, fault.status or 404)
        content = stored.content
        status, start, stop, headers = exchange.wanted_range(len(content))
        if stored.encoding:
            packed = "gzip" in exchange.headers.get("Accept-Encoding", "")
            content = content if packed else gzip.decompress(content)
            status, start, stop, headers = (
                200,
                0,
                len(content),
                {"Content-Encoding": "gzip"} if packed else {},
            )
        headers |= {"x-goog-generation": stored.generation, "x-goog-hash": f"crc32c={stored.crc32c}"}
        exchange.begin(status, stop - start, headers)
        if fault.cut_at is not None:
            stop, exchange.close_connection = min(stop, start + fault.cut_at), True
        began = time.monotonic()
        for offset in range(start, stop, BLOCK):
            block = content[offset : min(offset + BLOCK, stop)]
            if fault.flip_at is not None and 0 <= (at := start + fault.flip_at - offset) < len(block):
                block = block[:at] + bytes([block[at] ^ 1]) + block[at + 1 :]
            if self.stream_rate:
                time.sleep(
                    max(began + (offset + len(block) - start) / self.stream_rate - time.monotonic(), 0)
                )
            with self._lock:
                self.bytes_sent += len(block)
            exchange.wfile.write(block)
        return None

    def _upload(self, exchange, bucket):
        query = exchange.query
        if query.get("uploadType") == "multipart":
            boundary = b"--" + re.search(r'boundary="(.+)"', exchange.headers["Content-Type"])[1].encode()
            head, content = (
                part.split(b"\r\n\r\n", 1)[1][:-2] for part in exchange.body.split(boundary)[1:3]
            )
            return self._finish(exchange, bucket, json.loads(head), query, content)
        if "upload_id" not in query:
            with self._lock:
                self._sessions.append((json.loads(exchange.body), query, bytearray()))
                session = len(self._sessions) - 1
            return exchange.reply(200, b"", {"Location": f"{self.url}{exchange.route}?upload_id={session}"})
        head, query, content = self._sessions[int(query["upload_id"])]
        start, total = re.fullmatch(r"bytes (\d+|\*)\S*/(\S+)", exchange.headers["Content-Range"]).groups()
        if start != "*":
            content[int(start) :] = exchange.body
        if str(len(content)) != total:
            return exchange.reply(308, b"", {"Range": f"bytes=0-{len(content) - 1}"})
        return self._finish(exchange, bucket, head, query, bytes(content))

    def _finish(self, exchange, bucket, head, query, content):
        uri = f"gs://{bucket}/{head['name']}"
        current = str(self.objects[uri].generation if uri in self.objects else 0)
        if query.get("ifGenerationMatch", current) != current:
            return _fail(exchange, 412)
        crc32c = base64.b64encode(google_crc32c.Checksum(content).digest()).decode()
        if head.get("crc32c", crc32c) != crc32c:
            return _fail(exchange, 400)
        self.uploads.append(self.put(uri, content))
        return exchange.reply(200, _resource(uri, self.objects[uri]))


def _resource(uri, stored):
    _, _, bucket, name = uri.split("/", 3)
    fields = {"bucket": bucket, "name": name, "size": str(len(stored.content)), "crc32c": stored.crc32c}
    return fields | {"generation": str(stored.generation), "contentEncoding": stored.encoding}


def _fail(exchange, status):
    exchange.reply(status, {"error": {"code": status, "message": exchange.responses[status][0]}})
