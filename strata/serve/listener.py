"""Connections: accepted within the process's limit on open files, and each handed to Hypercorn."""

import asyncio
import contextlib
import logging
import resource
import socket
from typing import Any, cast

from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.asyncio.tcp_server import TCPServer
from hypercorn.asyncio.worker_context import WorkerContext
from hypercorn.config import Config
from starlette.types import ASGIApp

from strata.errors import ConfigError
from strata.serve.config import MAX_CONNECTIONS, ServerConfig

_OTHER_FILES = 128  # left for the model's files, the GPU, and pipes to the processes that try templates and grammars
_RETRY_SECONDS = 0.1


class Listener:
    """Beyond its capacity, clients wait in the socket's backlog."""

    def __init__(self, bound: socket.socket) -> None:
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._capacity = MAX_CONNECTIONS
        if files != resource.RLIM_INFINITY:
            self._capacity = min(MAX_CONNECTIONS, max(files - _OTHER_FILES, files // 2))
        self._socket = bound
        self._open: dict[asyncio.Task[None], WorkerContext] = {}
        self._config = config = Config()
        config.errorlog = logging.getLogger("hypercorn.error")
        config.include_server_header = False
        config.keep_alive_timeout = 20  # above that of clients, or one may reuse a connection just as it closes
        config.max_app_queue_size = 0  # a full queue would block the connection for ever once the route has ended

    @property
    def crowded(self) -> bool:
        """Whether connections should no longer be kept alive."""
        return len(self._open) > self._capacity // 2

    @property
    def full(self) -> bool:
        """Whether requests should be refused. The last connections are kept free for sending that refusal."""
        return len(self._open) > self._capacity - self._capacity // 16

    def listen(self) -> None:
        self._socket.listen(1024)
        self._socket.setblocking(False)

    async def accept(self, app: ASGIApp) -> None:
        """Serve new connections until this is cancelled, and then close the port."""
        with self._socket:
            while True:
                while len(self._open) >= self._capacity:
                    await asyncio.wait(self._open, return_when=asyncio.FIRST_COMPLETED)
                try:
                    accepted, _ = await asyncio.get_running_loop().sock_accept(self._socket)
                except OSError:  # the client has gone, or the system is out of files
                    await asyncio.sleep(_RETRY_SECONDS)
                    continue
                context = WorkerContext(None)
                task = asyncio.create_task(self._serve(app, accepted, context))
                self._open[task] = context
                task.add_done_callback(self._open.pop)

    async def drain(self, seconds: float) -> None:
        """Close the idle connections, and give the others `seconds` to finish their requests."""
        for context in [*self._open.values()]:
            await context.terminated.set()
        if self._open:
            await asyncio.wait(self._open, timeout=seconds)

    async def _serve(self, app: ASGIApp, accepted: socket.socket, context: WorkerContext) -> None:
        with contextlib.suppress(OSError):
            reader, writer = await asyncio.open_connection(sock=accepted)
            loop = asyncio.get_running_loop()
            await _Connection(ASGIWrapper(cast(Any, app)), loop, self._config, context, {}, reader, writer).run()


class _Connection(TCPServer):
    async def _read_data(self) -> None:
        """Hypercorn would keep a connection that its client has closed until the keep-alive runs out."""
        await super()._read_data()
        await self.context.terminated.set()


def bind(config: ServerConfig) -> socket.socket:
    """Take the address without listening yet, so that a busy port is found before a model is loaded."""
    listener = socket.socket(socket.AF_INET6 if ":" in config.host else socket.AF_INET)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        listener.bind((config.host, config.port))
    except (OSError, TypeError) as error:
        listener.close()
        raise ConfigError(
            f"Cannot listen on {config.host}, port {config.port}: {getattr(error, 'strerror', error)}. "
            "Choose another --host or --port."
        ) from None
    return listener
