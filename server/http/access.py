"""Who may use the server."""

import base64
import binascii
import hmac
import ipaddress
import re

from starlette.datastructures import Headers

from lozenge.server.http.errors import Forbidden, Unauthorized
from lozenge.server.settings import ServeSettings

_PUBLIC = re.compile(r"/|/health|/static/[\w.-]+")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _without_port(host: str) -> str:
    return re.sub(r":\d*\Z", "", host).lower()


class Access:
    def __init__(self, settings: ServeSettings) -> None:
        self._key = settings.api_key.encode()
        self._proxied = {
            _without_port(name.strip()) for name in settings.allowed_hosts.split(",") if name.strip()
        }
        self._loopback_only = not settings.api_key and not settings.no_auth

    def check(self, path: str, headers: Headers) -> None:
        if _PUBLIC.fullmatch(path):
            return
        if self._key and not hmac.compare_digest(_offered_key(headers), self._key):
            raise Unauthorized("the API key is missing or wrong; send it as `Authorization: Bearer KEY`")
        host = headers.get("host", "localhost").lower()
        # A page can point a name of its own at 127.0.0.1, and would then count as the same origin.
        name = _without_port(host)
        if self._loopback_only and not is_loopback(name) and name not in self._proxied:
            raise Forbidden(
                "a server with no API key answers only at localhost; set --allowed-hosts for a proxy"
            )
        origin = headers.get("origin")
        if origin is not None:
            source = origin.partition("://")[2].lower()
            if source != host and _without_port(source) not in self._proxied:
                raise Forbidden(
                    "pages on other origins may not use this server; set --allowed-hosts for a proxy"
                )


def _offered_key(headers: Headers) -> bytes:
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic":  # how a browser can open /docs
        try:
            return base64.b64decode(credentials.encode("latin-1")).partition(b":")[2]
        except binascii.Error:
            return b""
    return (credentials.strip() if scheme.lower() == "bearer" else headers.get("x-api-key", "")).encode(
        "latin-1"
    )
