"""The course of every request that generates, and what an API adds to it."""

import asyncio
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar, Generic, TypeVar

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

    def __init__(self, model: ServedModel, path: str, body: bytes, abandoned: threading.Event) -> None:
        self.model = model
        self.path = path
        self.abandoned = abandoned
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

    def __init__(self, api: type[Reply[Any]], model: ServedModel, bridge: Bridge) -> None:
        self._api = api
        self._model = model
        self._bridge = bridge

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = (await receive())["body"]
        reply = await asyncio.to_thread(self._api, self._model, scope["path"], body, scope["abandoned"])
        async with self._bridge.running(reply.answers) as ticket:
            if reply.body.stream:
                return await _stream(reply, ticket, send)
            while not all(answer.finish for answer in reply.answers):
                for answer, updates in (await ticket.take()).items():
                    answer.take(updates)
        response = await asyncio.to_thread(lambda: json_response(reply.whole()))
        return await response(scope, receive, send)


async def _stream(reply: Reply[Body], ticket: Ticket, send: Send) -> None:
    """One write for each delivery of the bridge, and one to show life while the model writes nothing that shows."""
    written = time.monotonic()

    async def write(frames: Iterable[bytes], more: bool = True) -> None:
        nonlocal written
        written = time.monotonic()
        await send({"type": "http.response.body", "body": b"".join(frames), "more_body": more})

    async def nudge() -> None:
        while True:
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            ticket.put(None)

    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    await write(reply.on_start())
    nudging = asyncio.create_task(nudge())
    try:
        while not all(answer.finish for answer in reply.answers):
            frames: list[bytes] = []
            for answer, updates in (await ticket.take()).items():
                for step in answer.take(updates):
                    frames += reply.on_step(answer, step)
                frames += reply.on_finish(answer) if answer.finish else ()
            if frames or time.monotonic() - written >= KEEP_ALIVE_SECONDS / 2:
                await write(frames or [reply.on_silence()])
    except Exception as error:
        await write([reply.on_fault(Fault.of(error))], more=False)
        raise
    else:
        await write(reply.on_end(), more=False)
    finally:
        nudging.cancel()
