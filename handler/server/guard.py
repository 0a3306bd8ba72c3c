"""Who may use the server: holders of the API key, and no web page but its own."""

import contextlib
import hmac
import ipaddress

from aiohttp import BasicAuth, web
from yarl import URL

from ..errors import Forbidden, Unauthorized
from ..settings import Settings


class Guard:
    def __init__(self, settings: Settings, loopback: bool) -> None:
        self._key = settings.api_key.get_secret_value() if settings.api_key else None
        self._loopback = loopback
        self._names = {"localhost", settings.host.lower()}
        self._names |= {name.strip().lower() for name in settings.allowed_hosts.split(",")}

    def check(self, request: web.Request) -> None:
        if request.method not in ("GET", "HEAD") and _is_cross_origin(request):
            raise Forbidden("a web page from another origin may not use this server")
        if self._key is not None:
            if not any(_same(self._key, offered) for offered in _offered_keys(request)):
                raise Unauthorized("send the API key as `Authorization: Bearer KEY` or `X-API-Key: KEY`")
        # By DNS rebinding, any site can make its own name point here. Such a page does not have the key.
        elif (self._loopback or "Origin" in request.headers) and not self._is_own_name(request.host):
            raise Forbidden("this server does not go by the name in Host; add it to MARULA_ALLOWED_HOSTS")

    def _is_own_name(self, authority: str) -> bool:
        with contextlib.suppress(ValueError):
            name = (URL.build(authority=authority).host or "").rstrip(".")
            return name in self._names or name.endswith(".localhost") or bool(ipaddress.ip_address(name))
        return False


def _is_cross_origin(request: web.Request) -> bool:
    # The browser's own verdict also holds behind a proxy that rewrites Host.
    if site := request.headers.get("Sec-Fetch-Site"):
        return site not in ("same-origin", "none")
    origin = request.headers.get("Origin")
    return origin is not None and origin.partition("://")[2].lower() != request.host.lower()


def _offered_keys(request: web.Request) -> list[str]:
    authorization = request.headers.get("Authorization", "")
    scheme, _, credentials = authorization.partition(" ")
    offered = [request.headers.get("X-API-Key", "")]
    if scheme.lower() == "bearer":
        offered.append(credentials.strip())
    elif scheme.lower() == "basic":
        with contextlib.suppress(ValueError):
            offered.append(BasicAuth.decode(authorization, encoding="utf-8").password)
    return offered


def _same(key: str, offered: str) -> bool:
    return hmac.compare_digest(key.encode(errors="surrogateescape"), offered.encode(errors="surrogateescape"))
