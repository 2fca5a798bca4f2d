"""The process: a socket, Hypercorn on a thread of its own, and the engine on the caller's."""

import asyncio
import contextlib
import errno
import logging
import threading
from collections.abc import Callable
from typing import Any, cast

import hypercorn.asyncio
import hypercorn.config

from strata.engine.engine import Engine
from strata.serve.app import make_app
from strata.serve.bridge import Bridge
from strata.serve.faults import Fault
from strata.serve.listener import Listener
from strata.serve.model import ServedModel
from strata.serve.settings import DRAIN_SECONDS, Settings
from strata.serve.workers import Workers

_FAREWELL_SECONDS = 3.0  # for the last errors to be written


class _Config(hypercorn.config.Config):
    """Hypercorn's settings, with a socket that is ready."""

    def __init__(self, listener: Listener) -> None:
        super().__init__()
        self._listener = listener
        self.backlog = 1024
        self.errorlog = logging.getLogger("hypercorn.error")
        self.include_server_header = False
        self.keep_alive_timeout = 20  # above that of clients, or one may reuse a connection just as it closes
        self.graceful_timeout = DRAIN_SECONDS + _FAREWELL_SECONDS
        self.max_app_queue_size = 0  # a full queue would block the connection for ever once the route has ended

    def create_sockets(self) -> hypercorn.config.Sockets:
        return hypercorn.config.Sockets([], [self._listener], [])


class Server:
    """Serves `engine` on a bound socket, which it takes over. `log` gets a line for each answer, from any thread."""

    def __init__(self, engine: Engine, settings: Settings, listener: Listener, log: Callable[[str], None]) -> None:
        host, port = listener.getsockname()[:2]
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        self.serving = False  # loaded, and not yet draining
        self._model = ServedModel(engine, settings, log)
        self._listener = listener
        self._log = log
        self._loop = asyncio.new_event_loop()
        self._loop.set_exception_handler(_report)
        self._draining = asyncio.Event()
        self._bridge = Bridge(engine, self._loop, settings, log)
        self._workers = Workers()
        self._app = make_app(self._model, self._bridge, self._workers, listener, settings, log)

    def run(self) -> None:
        """Load the weights and serve until drained. Requests that come during the load wait for it."""
        self._listener.listen()
        http = threading.Thread(target=self._run_http, name="http", daemon=True)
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

    def _run_http(self) -> None:
        config = _Config(self._listener)
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(hypercorn.asyncio.serve(cast(Any, self._app), config, shutdown_trigger=self._until_drain))
        finally:
            self._workers.close()
            self._bridge.stop()

    async def _until_drain(self) -> None:
        await self._draining.wait()
        if self._bridge.in_flight:
            self._log(f"Finishing the open requests, for up to {DRAIN_SECONDS:g} seconds. Ctrl-C ends them now.")
        self._loop.call_later(DRAIN_SECONDS, self._cut_short)
        self._loop.call_later(DRAIN_SECONDS + _FAREWELL_SECONDS, self._bridge.stop)


def _report(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """A full listener is no fault: its clients wait, and asyncio tries again."""
    if getattr(context.get("exception"), "errno", None) != errno.EMFILE:
        loop.default_exception_handler(context)
