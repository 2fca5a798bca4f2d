"""The process: a socket, Hypercorn on a thread of its own, and the engine on the caller's."""

import asyncio
import contextlib
import logging
import socket
import threading
from collections.abc import Callable
from typing import Any, cast

import hypercorn.asyncio
import hypercorn.config

from strata.engine.engine import Engine
from strata.errors import ConfigError
from strata.serve.app import make_app
from strata.serve.bridge import Bridge
from strata.serve.faults import Fault
from strata.serve.model import ServedModel
from strata.serve.settings import DRAIN_SECONDS, Settings

_FAREWELL_SECONDS = 3.0  # for the last errors to be written


def bind(settings: Settings) -> socket.socket:
    """Take the address without listening yet, so that a busy port is found before a model is loaded."""
    listener = socket.socket(socket.AF_INET6 if ":" in settings.host else socket.AF_INET)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        listener.bind((settings.host, settings.port))
    except (OSError, TypeError) as error:
        listener.close()
        raise ConfigError(
            f"Cannot listen on {settings.host}, port {settings.port}: {getattr(error, 'strerror', error)}. "
            "Choose another --host or --port."
        ) from None
    return listener


class Server:
    """Serves `engine` on a bound socket, which it takes over. `log` gets a line for each answer, from any thread."""

    def __init__(self, engine: Engine, settings: Settings, listener: socket.socket, log: Callable[[str], None]) -> None:
        host, port = listener.getsockname()[:2]
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        self.serving = False  # loaded, and not yet draining
        self._model = ServedModel(engine, settings)
        self._listener = listener
        self._log = log
        self._loop = asyncio.new_event_loop()
        self._draining = asyncio.Event()
        self._bridge = Bridge(engine, self._loop, settings.max_queue, log)
        self._app = make_app(self._model, self._bridge, settings, log)

    def run(self) -> None:
        """Load the weights and serve until drained. Requests that come during the load wait for it."""
        self._listener.listen(1024)
        http = threading.Thread(target=self._run_http, args=[self._listener.detach()], name="http", daemon=True)
        http.start()
        try:
            self._bridge.load()
            self.serving = True
            self._log(f"Serving {self._model.name} on {self._model.device} at {self.url}")
            self._bridge.run()
        finally:
            self._cut_short()
            self.drain()
            http.join(_FAREWELL_SECONDS)

    def drain(self) -> None:
        """Accept no more requests, and let `run` return when the present ones are answered. For any thread."""
        self.serving = False
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._draining.set)

    def _cut_short(self) -> None:
        self._bridge.refuse_all(Fault(503, "The server is shutting down. Try again when it is back."))

    def _run_http(self, descriptor: int) -> None:
        config = hypercorn.config.Config()
        config.bind = [f"fd://{descriptor}"]
        config.backlog = 1024
        config.errorlog = logging.getLogger("hypercorn.error")
        config.include_server_header = False
        # Above the SDKs' own, or one may reuse a connection as it closes. But no higher: Hypercorn keeps the socket
        # of an idle connection for this long even when the client has closed it.
        config.keep_alive_timeout = 20
        config.graceful_timeout = DRAIN_SECONDS + _FAREWELL_SECONDS
        config.max_app_queue_size = 0  # a full queue would block the connection for ever once the route has ended
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(hypercorn.asyncio.serve(cast(Any, self._app), config, shutdown_trigger=self._until_drain))
        finally:
            self._bridge.stop()

    async def _until_drain(self) -> None:
        await self._draining.wait()
        if self._bridge.in_flight:
            self._log(f"Finishing the open requests, for up to {DRAIN_SECONDS:g} seconds. Ctrl-C ends them now.")
        self._loop.call_later(DRAIN_SECONDS, self._cut_short)
        self._loop.call_later(DRAIN_SECONDS + _FAREWELL_SECONDS, self._bridge.stop)
