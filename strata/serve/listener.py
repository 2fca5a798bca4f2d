"""The listening socket, which keeps the connections within the process's limit on open files."""

import errno
import resource
import socket
from typing import Any

from strata.errors import ConfigError
from strata.serve.settings import MAX_CONNECTIONS, Settings

_OTHER_FILES = 128  # left for the model's files, the GPU, and pipes to the processes that try templates and grammars


class Listener(socket.socket):
    """Counts its open connections. Only the event loop's thread accepts and closes them."""

    connections = 0
    capacity = MAX_CONNECTIONS
    _just_refused = False

    def listen(self, backlog: int = 1024, /) -> None:
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        if files != resource.RLIM_INFINITY:
            self.capacity = min(MAX_CONNECTIONS, max(files - _OTHER_FILES, files // 2))
        super().listen(backlog)

    @property
    def crowded(self) -> bool:
        """Whether connections should no longer be kept alive."""
        return self.connections > self.capacity // 2

    @property
    def full(self) -> bool:
        """Whether requests should be refused. The connections that are left serve to say so."""
        return self.connections > self.capacity - self.capacity // 16

    def accept(self) -> tuple[socket.socket, Any]:
        if self.connections >= self.capacity:
            # On EMFILE asyncio pauses for a second, while new clients wait in the backlog. But first it calls again
            # for every place in that backlog, unless it is told that nobody is there.
            self._just_refused = not self._just_refused
            raise OSError(errno.EMFILE, "Too many connections") if self._just_refused else BlockingIOError
        accepted, address = super().accept()
        return _Connection(self, accepted), address


class _Connection(socket.socket):
    def __init__(self, listener: Listener, accepted: socket.socket) -> None:
        super().__init__(accepted.family, accepted.type, accepted.proto, accepted.detach())
        self._listener = listener
        listener.connections += 1

    def recv(self, size: int, flags: int = 0, /) -> bytes:
        """Hypercorn keeps a socket that its client has closed until the keep-alive runs out, but not a reset one."""
        if not (data := super().recv(size, flags)):
            raise ConnectionResetError
        return data

    def close(self) -> None:
        if self.fileno() >= 0:
            self._listener.connections -= 1
        super().close()


def bind(settings: Settings) -> Listener:
    """Take the address without listening yet, so that a busy port is found before a model is loaded."""
    listener = Listener(socket.AF_INET6 if ":" in settings.host else socket.AF_INET)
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
