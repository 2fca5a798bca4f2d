"""The process: a socket, Hypercorn on a thread of its own, and the engine on the caller's."""

import asyncio
import contextlib
import gc
import socket
import threading
from collections.abc import Callable

from strata.engine.engine import Engine
from strata.serve.app import make_app
from strata.serve.bridge import Bridge
from strata.serve.config import DRAIN_SECONDS, ServerConfig
from strata.serve.errors import Fault
from strata.serve.listener import Listener
from strata.serve.model import ServedModel
from strata.serve.workers import Workers

_FAREWELL_SECONDS = 3.0  # for the last errors to be written


class Server:
    """Serves `engine` on a bound socket, which it takes over. `log` gets a line for each answer, from any thread."""

    def __init__(self, engine: Engine, config: ServerConfig, bound: socket.socket, log: Callable[[str], None]) -> None:
        host, port = bound.getsockname()[:2]
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        self.serving = False  # loaded, and not yet draining
        self._model = ServedModel(engine, config, log)
        self._listener = Listener(bound)
        self._log = log
        self._loop = asyncio.new_event_loop()
        self._draining = asyncio.Event()
        self._bridge = Bridge(engine, self._loop, config, log)
        self._workers = Workers()
        self._app = make_app(self._model, self._bridge, self._workers, self._listener, config, log)

    def run(self) -> None:
        """Load the weights and serve until drained. Requests that come during the load wait for it."""
        self._listener.listen()
        http = threading.Thread(target=self._run_http, name="http", daemon=True)
        http.start()
        try:
            self._bridge.load()
            gc.collect()
            gc.freeze()  # a full collection would otherwise stop every stream to walk torch's and Triton's objects
            self.serving = True
            self._log(f"Serving {self._model.name} on {self._model.device} at {self.url}")
            self._bridge.run()
        finally:
            gc.unfreeze()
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
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(self._serve())
        finally:
            self._workers.close()
            self._bridge.stop()

    async def _serve(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            accepting = tasks.create_task(self._listener.accept(self._app))
            await self._draining.wait()
            accepting.cancel()
        if self._bridge.in_flight:
            self._log(f"Finishing the open requests, for up to {DRAIN_SECONDS:g} seconds. Ctrl-C ends them now.")
        self._loop.call_later(DRAIN_SECONDS, self._cut_short)
        self._loop.call_later(DRAIN_SECONDS + _FAREWELL_SECONDS, self._bridge.stop)
        await self._listener.drain(DRAIN_SECONDS + _FAREWELL_SECONDS)
