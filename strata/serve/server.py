"""The server's lifetime. HTTP is served on a background thread, and the engine runs on the caller's thread."""

import asyncio
import contextlib
import gc
import socket
import threading
from collections.abc import Callable

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from strata.engine.engine import Engine
from strata.serve.app import make_app
from strata.serve.async_engine import AsyncEngine
from strata.serve.config import DRAIN_SECONDS, ServerConfig
from strata.serve.errors import ApiError
from strata.serve.guard import Guard
from strata.serve.listener import Listener
from strata.serve.model import ServedModel
from strata.serve.workers import Workers

_LAST_WRITE_SECONDS = 3.0  # at shutdown, the time left for writing the last errors to clients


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
        self._engine = AsyncEngine(engine, self._loop, config, log)
        self._workers = Workers()
        self._app: ASGIApp = Guard(make_app(self._model, self._engine, self._workers), self._listener, config, log)
        if config.cors_origins:
            self._app = CORSMiddleware(self._app, config.cors_origins, ["GET", "POST"], allow_headers=["*"])

    def run(self) -> None:
        """Load the weights and serve until drained. Requests that come during the load wait for it."""
        self._listener.listen()
        http = threading.Thread(target=self._run_http, name="http", daemon=True)
        http.start()
        try:
            self._engine.load()
            gc.collect()
            gc.freeze()  # a full collection would otherwise stop every stream to walk torch's and Triton's objects
            self.serving = True
            self._log(f"Serving {self._model.name} on {self._model.device} at {self.url}")
            self._engine.run()
        finally:
            gc.unfreeze()
            self._abort_requests()
            self.drain()
            http.join(_LAST_WRITE_SECONDS)

    def drain(self) -> None:
        """Accept no more requests, and let `run` return when the present ones are answered. Thread-safe."""
        self.serving = False
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._draining.set)

    def _abort_requests(self) -> None:
        self._engine.abort_all(ApiError(503, "The server is shutting down. Try again when it is back."))

    def _run_http(self) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(self._serve())
        finally:
            self._workers.close()
            self._engine.stop()

    async def _serve(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            accepting = tasks.create_task(self._listener.accept(self._app))
            await self._draining.wait()
            accepting.cancel()
        if self._engine.has_requests:
            self._log(f"Finishing the open requests, for up to {DRAIN_SECONDS:g} seconds. Ctrl-C ends them now.")
        self._loop.call_later(DRAIN_SECONDS, self._abort_requests)
        self._loop.call_later(DRAIN_SECONDS + _LAST_WRITE_SECONDS, self._engine.stop)
        await self._listener.drain(DRAIN_SECONDS + _LAST_WRITE_SECONDS)
