"""Access control. Any web page can reach loopback, so browser-set headers are checked as well as the API key."""

import ipaddress
import secrets
import socket
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from timbrel_app.server.errors import ApiError

# The name of the host inside a Docker container. No web page can have it, since ".internal" is not registrable.
DOCKER_HOSTNAME = "host.docker.internal"
URL_DELIMITERS = frozenset("@/?#\\")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def get_local_hostnames(host: str) -> set[str]:
    """Return the names by which a remote client may address a server that is bound to `host`."""
    if is_loopback(host):
        return {DOCKER_HOSTNAME}
    hostname = socket.gethostname().lower()
    return {DOCKER_HOSTNAME, host.lower(), hostname, f"{hostname}.local"}


class AccessControlMiddleware:
    """Rejects a request with a foreign Host or Origin header, or without `api_key` if one is set."""

    def __init__(self, app: ASGIApp, allowed_hosts: Collection[str], api_key: str | None) -> None:
        self._app = app
        self._allowed_hosts = allowed_hosts
        self._api_key = api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self._check_access(Headers(scope=scope), server_address=scope["server"][0])
        app = error.to_response() if error else self._app
        await app(scope, receive, send)

    def _check_access(self, headers: Headers, server_address: str) -> ApiError | None:
        """Return the error to respond with, or None if the request is allowed."""
        host_header = headers.get("host", "").lower()
        hostname = _parse_hostname(host_header)
        if not (is_loopback(hostname) or hostname == server_address or hostname in self._allowed_hosts):
            return ApiError(403, "The Host header does not name this server.", code="foreign_host")
        if any(origin.lower() != f"http://{host_header}" for origin in headers.getlist("origin")):
            return ApiError(403, "The Origin header must be this server's own origin.", code="foreign_origin")
        if self._api_key and not _has_bearer_token(headers, self._api_key):
            return ApiError(401, "The API key is missing or wrong.", code="invalid_api_key")
        return None


def _parse_hostname(host_header: str) -> str:
    """Return the hostname without its port, or "" if `host_header` is malformed."""
    if URL_DELIMITERS.intersection(host_header):
        return ""
    try:
        return urlsplit(f"//{host_header}").hostname or ""
    except ValueError:
        return ""


def _has_bearer_token(headers: Headers, expected_token: str) -> bool:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return scheme.lower() == "bearer" and secrets.compare_digest(token.encode(), expected_token.encode())
