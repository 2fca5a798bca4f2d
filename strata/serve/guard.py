"""The middleware before every route: who may call, how much they may send, and what happens when they leave."""

import asyncio
import contextlib
import hashlib
import hmac
import ipaddress
import re
import socket
import threading
import traceback
from collections.abc import Callable
from functools import partial

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from strata.errors import StrataError
from strata.serve.config import BODY_SECONDS, MAX_BODY_BYTES, MAX_HELD_BYTES, SMALL_BODY_BYTES, ServerConfig, host_name
from strata.serve.errors import ApiError
from strata.serve.listener import Listener

_PUBLIC = re.compile(r"/|(/api|/v1)?/health|/page/[\w.]+")
_APP_SCHEMES = re.compile(r"[a-z-]+-extension|app|tauri|vscode-file|vscode-webview")  # no web page can claim these
_LINGER_SECONDS = 5.0


class Access:
    """Checks the API key. A server without one checks that the call does not come from another site's web page."""

    def __init__(self, config: ServerConfig) -> None:
        self._keys = [key.encode() for key in config.api_keys]
        self._origins = set(config.cors_origins)
        self._hosts = {config.host.lower(), *config.allowed_hosts}
        if not is_loopback(config.host):
            self._hosts |= {socket.gethostname().lower(), "host.docker.internal"}

    def check(self, method: str, path: str, headers: Headers) -> str:
        """The caller's tenant: a digest of its key, which lasts as long as a cache on disk. Empty if it needs none."""
        if not self._keys:
            self._check_host(headers.get("host", "localhost").lower())
            if "origin" in headers and method not in ("GET", "HEAD"):
                self._check_origin(headers)
        elif not _PUBLIC.fullmatch(path):
            offered = (headers.get("x-api-key", ""), headers.get("authorization", "").partition(" ")[2].strip())
            for offer in offered:
                for key in self._keys:
                    if hmac.compare_digest(key, offer.encode()):
                        return hashlib.sha256(key).hexdigest()
            problem = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY` or `x-api-key: KEY`."
            raise ApiError(401, problem, code="invalid_api_key")
        return ""

    def _check_host(self, authority: str) -> None:
        """Guards against DNS rebinding: an attacker's name can be made to point here, but an IP address cannot."""
        name = host_name(authority)
        if not (name in self._hosts or is_loopback(name) or _address(name)):
            raise ApiError(403, f"The host {authority[:100]!r} is not this server's. Use --allowed-host or --api-key.")

    def _check_origin(self, headers: Headers) -> None:
        origin = headers["origin"]
        scheme, _, authority = origin.lower().partition("://")
        is_local = scheme in ("http", "https") and (
            authority == headers.get("host", "").lower() or is_loopback(host_name(authority))
        )
        if not (is_local or self._origins & {origin, "*"} or (authority and _APP_SCHEMES.fullmatch(scheme))):
            raise ApiError(403, f"Pages of {origin[:100]!r} may not call this server. Allow them with --cors-origin.")
        if headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise ApiError(403, "A page may send only JSON. Set `Content-Type: application/json`.")


class Guard:
    """Hands the application a whole body in one message, and cancels it when the client leaves.

    `scope["tenant"]` tells API keys apart. A thread cannot be cancelled, so `scope["cancelled"]` is an event that is
    set once nobody waits for the request.
    """

    def __init__(self, app: ASGIApp, listener: Listener, config: ServerConfig, log: Callable[[str], None]) -> None:
        self._app = app
        self._access = Access(config)
        self._listener = listener
        self._log = log
        self._held_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})
        if scope["http_version"].startswith("1"):
            send = partial(self._send, send)
        upload, headers = _Upload(receive, self._hold), Headers(scope=scope)
        try:
            tenant = self._access.check(scope["method"], scope["path"], headers)
            if self._listener.full and not _PUBLIC.fullmatch(scope["path"]):
                raise ApiError(429, "Too many connections are open. Try again shortly.", code="too_many_connections")
            body = await upload.read(headers)
        except ApiError as error:
            await upload.refuse(error, scope["path"], send)
        else:
            if body is not None:
                await self._serve({**scope, "tenant": tenant}, body, receive, send)
        finally:
            self._held_bytes -= upload.size

    def _hold(self, size: int, more: int) -> None:
        """Count `more` bytes against the budget of all open bodies. They bring their body to `size` bytes."""
        if size > SMALL_BODY_BYTES and self._held_bytes + more > MAX_HELD_BYTES:
            problem = f"The open requests' bodies fill their {MAX_HELD_BYTES >> 20} MiB. Try again shortly."
            raise ApiError(429, problem, code="queue_full")
        self._held_bytes += more

    async def _send(self, send: Send, message: Message) -> None:
        """Turn keep-alive off when connections are scarce, so that idle ones leave room for those with a request."""
        if message["type"] == "http.response.start" and self._listener.crowded:
            message = {**message, "headers": [*message["headers"], (b"connection", b"close")]}
        await send(message)

    async def _serve(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        started = ended = False
        cancelled = threading.Event()

        async def replay() -> Message:
            return {"type": "http.request", "body": body}

        async def sending(message: Message) -> None:
            nonlocal started, ended
            started, ended = True, message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        async def answer() -> None:
            try:
                await self._app({**scope, "cancelled": cancelled}, replay, sending)
            except Exception as error:
                if not isinstance(error, StrataError):
                    self._log(traceback.format_exc())
                if not started:
                    await ApiError.of(error).response(scope["path"])(scope, replay, sending)
            finally:
                cancelled.set()

        async with asyncio.TaskGroup() as tasks:
            answering, leaving = tasks.create_task(answer()), asyncio.ensure_future(receive())
            leaving.add_done_callback(lambda _: ended or answering.cancel())
            answering.add_done_callback(lambda _: leaving.cancel())


class _Upload:
    """A request's body on its way in."""

    def __init__(self, receive: Receive, hold: Callable[[int, int], None]) -> None:
        self.size = 0
        self._receive = receive
        self._hold = hold
        self._more = True

    async def read(self, headers: Headers) -> bytes | None:
        """None if the client leaves first."""
        body, stated = bytearray(), headers.get("content-length", "")
        if headers.get("content-encoding", "identity") != "identity":
            raise ApiError(415, "The body is compressed. Send it without a Content-Encoding.")
        try:
            async with asyncio.timeout(BODY_SECONDS):
                while max(len(body), int(stated) if stated.isdecimal() else 0) <= MAX_BODY_BYTES:
                    if not self._more:
                        return bytes(body)
                    if (chunk := await self._next()) is None:
                        return None
                    self._hold(self.size + len(chunk), len(chunk))
                    body += chunk
                    self.size = len(body)
        except TimeoutError:
            raise ApiError(408, f"The body did not arrive within {BODY_SECONDS:g} seconds. Send it again.") from None
        raise ApiError(413, f"The body is over {MAX_BODY_BYTES >> 20} MiB. Send less.")

    async def refuse(self, error: ApiError, path: str, send: Send) -> None:
        """Answer at once, but go on reading: a client that is cut off while it sends never sees the answer."""
        response = error.response(path)
        await send({"type": "http.response.start", "status": response.status_code, "headers": response.raw_headers})
        await send({"type": "http.response.body", "body": response.body, "more_body": True})
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LINGER_SECONDS):
                while self._more:
                    await self._next()
        await send({"type": "http.response.body"})

    async def _next(self) -> bytes | None:
        message = await self._receive()
        self._more = message.get("more_body", False)
        return message.get("body", b"") if message["type"] == "http.request" else None


def is_loopback(name: str) -> bool:
    address = _address(name)
    return address.is_loopback if address else name == "localhost" or name.endswith(".localhost")


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(name)
    return None
