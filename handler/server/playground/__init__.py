"""Serves the playground: a page, its style sheet and its ES modules, which are the files of this folder."""

import json
from importlib import resources
from pathlib import PurePath

from aiohttp import web

_FOLDER = "/playground/"
FILE_ROUTE = _FOLDER + "{name}"
_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self' data:; "
        "media-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Frame-Options": "DENY",
    # Another release may be next on this port, and its modules must not mix with these.
    "Cache-Control": "no-cache",
}


def owns(path: str) -> bool:
    return path == "/" or path.startswith(_FOLDER)


def routes(needs_key: bool) -> list[web.RouteDef]:
    folder = resources.files(__package__)
    page = (folder.joinpath("index.html").read_bytes(), "text/html")
    files = {
        file.name: (file.read_bytes(), content_type)
        for file in folder.iterdir()
        if (content_type := _TYPES.get(PurePath(file.name).suffix))
    }
    # The browser adds the key to the page's requests unseen, so the page cannot tell that there is one.
    files["access.json"] = (json.dumps({"needs_key": needs_key}).encode(), "application/json")

    async def serve(request: web.Request) -> web.Response:
        found = files.get(request.match_info["name"]) if request.match_info else page
        if found is None:
            raise web.HTTPNotFound
        return web.Response(body=found[0], content_type=found[1], charset="utf-8", headers=_HEADERS)

    return [web.get("/", serve), web.get(FILE_ROUTE, serve)]
