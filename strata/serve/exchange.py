"""The course of every request that generates, and what an API adds to it."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterable
from typing import ClassVar, Generic, TypeVar

from starlette.types import Receive, Scope, Send

from strata.serve.answer import Answer, Step
from strata.serve.bridge import Bridge, Ticket
from strata.serve.faults import Fault
from strata.serve.fields import Generation
from strata.serve.model import ServedModel
from strata.serve.order import Order
from strata.serve.settings import KEEP_ALIVE_SECONDS
from strata.serve.wire import Json, data_frame, json_response, new_id

Body = TypeVar("Body", bound=Generation)

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Reply(ABC, Generic[Body]):
    """One request in one API: its order, and its answers as a whole reply or as frames of a stream."""

    body_type: type[Body]
    id_prefix: ClassVar[str] = ""

    def __init__(self, model: ServedModel, path: str, body: bytes) -> None:
        self.model = model
        self.path = path
        self.body = self.body_type.read(body)
        self.answers = model.prepare(self.order())
        self.id = new_id(self.id_prefix)
        self.created = int(time.time())

    @abstractmethod
    def order(self) -> Order: ...

    @abstractmethod
    def whole(self) -> object: ...

    @abstractmethod
    def on_step(self, answer: Answer, step: Step) -> Iterable[bytes]: ...

    @abstractmethod
    def on_finish(self, answer: Answer) -> Iterable[bytes]: ...

    def on_start(self) -> Iterable[bytes]:
        return ()

    def on_end(self) -> Iterable[bytes]:
        return ()

    def on_silence(self) -> bytes:
        return b": keep-alive\n\n"

    def on_fault(self, fault: Fault) -> bytes:
        return data_frame(fault.body(self.path))

    def provenance(self) -> Json:
        """What it takes to get the first answer again."""
        return {"model": self.model.name, "system_fingerprint": self.model.fingerprint, "seed": self.answers[0].seed}


class Exchange:
    """The ASGI application of one route. It ends with one reply or one error, or by being cancelled."""

    def __init__(self, api: Callable[[ServedModel, str, bytes], Reply[Body]], model: ServedModel, bridge: Bridge):
        self._api: Callable[[ServedModel, str, bytes], Reply[Generation]] = api  # type: ignore[assignment]
        self._model = model
        self._bridge = bridge

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply = await asyncio.to_thread(self._api, self._model, scope["path"], (await receive())["body"])
        async with self._bridge.running(reply.answers) as ticket:
            if reply.body.stream:
                await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                async for frames in _frames(reply, ticket):
                    await send({"type": "http.response.body", "body": frames, "more_body": True})
                return await send({"type": "http.response.body"})
            while not all(answer.finish for answer in reply.answers):
                for news in await ticket.take(KEEP_ALIVE_SECONDS):
                    if isinstance(news, Fault):
                        raise news
                    if news:
                        news[0].take(news[1])
        response = await asyncio.to_thread(lambda: json_response(reply.whole()))
        return await response(scope, receive, send)


async def _frames(reply: Reply[Generation], ticket: Ticket) -> AsyncIterator[bytes]:
    """One write for each delivery of the bridge, and one to show life while the model writes nothing that shows."""
    yield b"".join(reply.on_start())
    unfinished, written = len(reply.answers), time.monotonic()
    while unfinished:
        frames: list[bytes] = []
        for news in await ticket.take(written + KEEP_ALIVE_SECONDS - time.monotonic()):
            if isinstance(news, Fault):
                yield b"".join([*frames, reply.on_fault(news)])
                return
            if news:
                answer, update = news
                for step in answer.take(update):
                    frames += reply.on_step(answer, step)
                if update.finish:
                    frames += reply.on_finish(answer)
                    unfinished -= 1
        if frames or time.monotonic() >= written + KEEP_ALIVE_SECONDS:
            yield b"".join(frames) or reply.on_silence()
            written = time.monotonic()
    yield b"".join(reply.on_end())
