"""Binds the listening socket, and runs the application on a uvicorn thread."""

import os
import socket
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import uvicorn

from timbrel.errors import Refused, TimbrelError
from timbrel.worker.messages import EngineTask
from timbrel.worker.thread import EngineWorker
from timbrel_app.server import API_KEY_ENV_VAR, DEFAULT_PORT, LOOPBACK_HOST
from timbrel_app.server.app import build_app
from timbrel_app.server.dispatch import Dispatcher
from timbrel_app.server.middleware import AccessControlMiddleware, get_local_hostnames, is_loopback

if TYPE_CHECKING:
    from timbrel.engine import Engine

MIN_API_KEY_CHARS = 8
MAX_CONNECTIONS = 256
KEEP_ALIVE_TIMEOUT_SECONDS = 60  # longer than clients' own, so that none writes to a closing connection


class Server:
    """The local API. The constructor binds the address; requests are served from `start` until `close`.

    `port` 0 selects a free port. `key` defaults to the environment variable TIMBREL_API_KEY, and is required unless
    `host` is a loopback address. `allowed_hosts` lists further hostnames that the Host header may contain.
    """

    def __init__(
        self,
        host: str = LOOPBACK_HOST,
        port: int = DEFAULT_PORT,
        key: str | None = None,
        allowed_hosts: Collection[str] = (),
    ) -> None:
        self._api_key = key or os.environ.get(API_KEY_ENV_VAR) or None
        _validate_api_key(self._api_key, host)
        self._allowed_hosts = get_local_hostnames(host) | {hostname.lower() for hostname in allowed_hosts}
        self._socket = _bind_socket(host, port)
        self._running: tuple[uvicorn.Server, threading.Thread] | None = None
        url_host = f"[{host}]" if self._socket.family == socket.AF_INET6 else host
        bound_port = self._socket.getsockname()[1]
        self.url = f"http://{url_host}:{bound_port}/v1"

    def start(self, submit_task: Callable[[EngineTask], None]) -> None:
        """Start serving on a new thread. `submit_task` queues a task on the engine thread."""
        app = build_app(Dispatcher(submit_task))
        config = uvicorn.Config(
            AccessControlMiddleware(app, self._allowed_hosts, self._api_key),
            log_config=None,
            access_log=False,
            ws="none",
            lifespan="off",
            proxy_headers=False,
            limit_concurrency=MAX_CONNECTIONS,
            timeout_keep_alive=KEEP_ALIVE_TIMEOUT_SECONDS,
        )
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([self._socket],), name="timbrel-server", daemon=True)
        self._running = (server, thread)
        thread.start()

    def close(self) -> None:
        """Stop serving and release the address. Requests in progress are aborted."""
        if self._running:
            server, thread = self._running
            server.should_exit = True
            server.force_exit = True
            thread.join()
        self._socket.close()

    @contextmanager
    def serving(self, engine: Engine) -> Iterator[str]:
        """Serve `engine` on a dedicated engine thread, and yield the base URL for OpenAI clients."""
        worker = EngineWorker(engine, lambda _: None)
        worker.thread.start()
        try:
            self.start(worker.submit_task)
            yield self.url
        finally:
            self.close()
            worker.close()
            worker.thread.join()


def _validate_api_key(api_key: str | None, host: str) -> None:
    if not is_loopback(host) and len(api_key or "") < MIN_API_KEY_CHARS:
        raise Refused(
            f"`host` {host!r} is reachable from other machines, so it needs a key of at least {MIN_API_KEY_CHARS} "
            f"characters. Set {API_KEY_ENV_VAR}, or add --key."
        )
    if api_key and not (api_key.isascii() and api_key.isprintable()):
        raise Refused("`key` must be printable ASCII, because it is sent in an HTTP header.")


def _bind_socket(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except (OSError, OverflowError, TypeError) as error:
        # create_server appends the address to `strerror`. Resolver errors have negative codes, unknown to os.strerror.
        error_code = getattr(error, "errno", None) or 0
        reason = os.strerror(error_code) if error_code > 0 else error
        raise TimbrelError(f"Cannot listen on port {port} of {host}: {reason}.") from error
