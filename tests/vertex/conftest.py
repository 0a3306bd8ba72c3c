import json
import re
import socket
from dataclasses import dataclass
from urllib.parse import unquote

import google.auth
import pytest

from marula.cli import main
from marula.vertex import rollout
from tests.fake_gcs import FakeGcs
from tests.fake_vertex import PROJECT, REGION, REPOSITORY, FakeVertex


class ProjectGcs(FakeGcs):
    """Adds the project's own buckets, and copying. A copy takes two calls, as that of a large object does."""

    def __init__(self):
        super().__init__()
        self.owned, self.copies = {}, []

    def answer(self, exchange):
        copy = re.fullmatch(r"/storage/v1/b/(.+)/o/(.+)/rewriteTo/b/(.+)/o/(.+)", exchange.route)
        if copy:
            origin, target = (f"gs://{copy[at]}/{unquote(copy[at + 1])}" for at in (1, 3))
            stored = self.objects[origin]
            if str(stored.generation) != exchange.query["sourceGeneration"]:
                return exchange.reply(404, {})
            done, size = "rewriteToken" in exchange.query, len(stored.content)
            if done:
                self.copies.append(self.put(target, stored.content))
            reply = {"done": done, "totalBytesRewritten": size if done else 0, "objectSize": size}
            return exchange.reply(200, reply | ({"resource": {}} if done else {"rewriteToken": "half"}))
        if exchange.route != "/storage/v1/b":
            return super().answer(exchange)
        assert exchange.query["project"] == PROJECT
        if exchange.command == "GET":
            return exchange.reply(200, {"items": list(self.owned.values())})
        bucket = json.loads(exchange.body)
        if bucket["name"] in self.buckets:
            return exchange.reply(409, {})
        self.owned[bucket["name"]] = bucket
        self.buckets.add(bucket["name"])
        return exchange.reply(200, bucket)


@dataclass
class Ran:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


@pytest.fixture(autouse=True)
def _loopback_only(monkeypatch):
    """Google's clients have hosts and credentials of their own, which no test may reach for."""
    resolve, strays = socket.getaddrinfo, []

    def guarded(host, *arguments, **options):
        if host != "127.0.0.1":
            strays.append(host)
            pytest.fail(f"{host} is not loopback")
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    monkeypatch.setattr(google.auth, "default", lambda *_, **__: pytest.fail("credentials were looked for"))
    monkeypatch.setattr(rollout, "SETTLE_SECONDS", 0.2)
    monkeypatch.setattr(rollout, "RETRY_SECONDS", 0.02)
    yield
    assert not strays


@pytest.fixture
def gcs():
    with ProjectGcs() as fake:
        yield fake


@pytest.fixture
def vertex():
    with FakeVertex() as fake:
        fake.push_image("cuda")
        yield fake


@pytest.fixture
def marula(capsys):
    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main([str(each) for each in arguments])
        return Ran(ended.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def deploy(marula, vertex, gcs):
    """`marula deploy MODEL` to the endpoint `chat`. A later option wins over these."""
    where = ("--project", PROJECT, "--region", REGION, "--image", f"{REPOSITORY}:cuda", "--endpoint", "chat")
    return lambda model, *options: marula("deploy", model, *where, *options)


@pytest.fixture
def undeploy(marula, vertex, gcs):
    return lambda *options: marula("undeploy", "chat", "--project", PROJECT, "--region", REGION, *options)
