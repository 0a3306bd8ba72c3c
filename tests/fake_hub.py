"""A loopback Hugging Face Hub, with a cache folder of its own.

with FakeHub(tmp_path / "hub") as hub:
    commit = hub.put("org/name", folder_or_dict_of_bytes)
"""

import hashlib
import re
from pathlib import Path
from urllib.parse import unquote

from huggingface_hub import constants

from tests.loopback import Loopback

_API = re.compile(r"/api/models/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+)(?:/.*)?)?")
_FILE = re.compile(r"/([^/]+/[^/]+)/(resolve)/([^/]+)/(.+)")


class FakeHub(Loopback):
    def __init__(self, cache_dir, sizes=True):
        self.cache_dir, self.sizes = Path(cache_dir), sizes
        self.commits, self.refs = {}, {}
        # The token that a repository asks for: to be seen at all, or only to be downloaded.
        self.private, self.gated = {}, {}
        self.requests = []
        # The repository and name of each file that was sent, whole or in part.
        self.downloads = []
        # Called with each request. It may return a status to fail it with.
        self.on_request = lambda exchange: None

    def redirect(self, patch):
        for name, value in {"HF_ENDPOINT": self.url, "HF_HUB_CACHE": str(self.cache_dir)}.items():
            patch.setenv(name, value)
        patch.setenv("HF_TOKEN_PATH", str(self.cache_dir.with_name("no-token")))
        patch.delenv("HF_TOKEN", raising=False)
        patch.delenv("HF_HUB_OFFLINE", raising=False)
        patch.setattr(constants, "HF_TOKEN_PATH", str(self.cache_dir.with_name("no-token")))
        patch.setattr(constants, "ENDPOINT", self.url)
        patch.setattr(constants, "HF_HUB_CACHE", str(self.cache_dir))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        template = self.url + "/{repo_id}/resolve/{revision}/{filename}"
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)

    def put(self, repo, files, revision="main"):
        """Commit the files, point `revision` at them, and return the commit."""
        if not isinstance(files, dict):
            paths = (path for path in Path(files).rglob("*") if path.is_file())
            files = {path.relative_to(files).as_posix(): path.read_bytes() for path in paths}
        commit = _digest(repr([(name, _digest(files[name])) for name in sorted(files)]).encode())
        self.commits[repo, commit] = files
        self.refs[repo, revision] = commit
        return commit

    def answer(self, exchange):
        self.requests.append(exchange.route)
        if status := self.on_request(exchange):
            return exchange.reply(status)
        match = _API.fullmatch(exchange.route) or _FILE.fullmatch(exchange.route)
        token = exchange.headers.get("Authorization", "").removeprefix("Bearer ")
        repo = match and match[1]
        if all(repo != each for each, _ in self.commits) or self.private.get(repo, token) != token:
            return exchange.reply(401, b"", {"X-Error-Code": "RepoNotFound"})
        revision = unquote(match[3] or "main")
        commit = self.refs.get((repo, revision), revision)
        if (repo, commit) not in self.commits:
            return exchange.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        files = self.commits[repo, commit]
        if match[2] == "tree":
            entries = [
                {"type": "file", "path": n, "size": len(c), "oid": _digest(c)} for n, c in files.items()
            ]
            return exchange.reply(200, entries)
        if match[2] != "resolve":
            siblings = [{"rfilename": n, "size": len(c) if self.sizes else None} for n, c in files.items()]
            return exchange.reply(200, {"id": repo, "sha": commit, "siblings": siblings})
        if self.gated.get(repo, token) != token:
            return exchange.reply(403, b"", {"X-Error-Code": "GatedRepo"})
        name = unquote(match[4])
        if name not in files:
            return exchange.reply(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if exchange.command == "GET":
            self.downloads.append((repo, name))
        status, start, stop, headers = exchange.wanted_range(len(files[name]))
        headers |= {"X-Repo-Commit": commit, "ETag": f'"{_digest(files[name])}"'}
        return exchange.reply(status, files[name][start:stop], headers)


def _digest(content):
    return hashlib.sha1(content).hexdigest()
