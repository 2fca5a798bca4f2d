"""The course of every request that generates, and what an API adds to it."""

import asyncio
import hashlib
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, ClassVar, Generic, TypeVar

from starlette.types import Receive, Scope, Send

from strata.engine.requests import Update
from strata.serve.answer import Answer, Step
from strata.serve.bridge import Bridge, Ticket
from strata.serve.config import KEEP_ALIVE_SECONDS
from strata.serve.errors import Fault
from strata.serve.fields import Generation
from strata.serve.model import ServedModel
from strata.serve.request import Conversation, GenerationRequest
from strata.serve.wire import Json, data_frame, json_response, new_id
from strata.serve.workers import Kind, Workers

Body = TypeVar("Body", bound=Generation)
T = TypeVar("T")
News = Mapping[Answer, Sequence[Update]]

_TOKEN_BYTES = 64  # about what a token, or one of its alternatives, takes in a reply
_INLINE_BYTES = 16 << 10  # so little is quicker to write on the event loop than to hand to a thread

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
        self.answers: list[Answer] = []  # once the order is prepared
        self.id = new_id(self.id_prefix)
        self.created = int(time.time())

    @abstractmethod
    def order(self) -> GenerationRequest: ...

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


class Handler:
    """The ASGI application of one route. It ends with one reply or one error, or by being cancelled."""

    def __init__(self, api: type[Reply[Any]], model: ServedModel, bridge: Bridge, workers: Workers) -> None:
        self._api = api
        self._model = model
        self._bridge = bridge
        self._workers = workers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = (await receive())["body"]
        reply, order = await self._workers.run("text", len(body), partial(self._read, scope["path"], body))
        prepare = partial(self._prepare, order, scope["tenant"], scope["abandoned"])
        reply.answers = await self._workers.run(_kind_of(order), len(body), prepare)
        async with self._bridge.running(reply.answers) as ticket:
            if reply.body.stream:
                return await self._stream(reply, ticket, send)
            while not all(answer.finish for answer in reply.answers):
                news = await ticket.take()
                await self._write(_TOKEN_BYTES * sum(map(len, news.values())), partial(_take, news))
        size = sum(_size(answer, len(answer.choices), whole=True) for answer in reply.answers)
        response = await self._write(size, lambda: json_response(reply.whole()))
        return await response(scope, receive, send)

    def _read(self, path: str, body: bytes) -> tuple[Reply[Any], GenerationRequest]:
        reply = self._api(self._model, path, body)
        return reply, reply.order()

    def _prepare(self, order: GenerationRequest, tenant: int, abandoned: threading.Event) -> list[Answer]:
        """Each API key has cache salts of its own. The answers to one prompt share the first one's scores of it."""

        @cache
        def salted(salt: str) -> str:
            return hashlib.sha256(f"{tenant} {salt}".encode(errors="surrogatepass")).hexdigest()

        answers = self._model.prepare(order, abandoned)
        for index, answer in enumerate(answers):
            request, first = answer.request, answers[index - index % order.n]
            if request.logits and answer is not first:
                request, answer.scores = replace(request, logits=False), first.scores
            answer.request = replace(request, cache_salt=salted(request.cache_salt))
        return answers

    async def _write(self, size: int, work: Callable[[], T]) -> T:
        return work() if size <= _INLINE_BYTES else await self._workers.run("reply", size, work)

    async def _stream(self, reply: Reply[Body], ticket: Ticket, send: Send) -> None:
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
                news = await ticket.take()
                frames = await self._write(_size_of_news(news), partial(_frames, reply, news))
                if frames or time.monotonic() - written >= KEEP_ALIVE_SECONDS / 2:
                    await write(frames or [reply.on_silence()])
            size = sum(_size(answer, len(answer.choices)) for answer in reply.answers)
            last = await self._write(size, lambda: list(reply.on_end()))
        except Exception as error:
            await write([reply.on_fault(Fault.of(error))], more=False)
            raise
        else:
            await write(last, more=False)
        finally:
            nudging.cancel()


def _take(news: News) -> None:
    for answer, updates in news.items():
        answer.take(updates)


def _frames(reply: Reply[Body], news: News) -> list[bytes]:
    frames: list[bytes] = []
    for answer, updates in news.items():
        for step in answer.take(updates):
            frames += reply.on_step(answer, step)
        if answer.finish:
            frames += reply.on_finish(answer)
    return frames


def _kind_of(order: GenerationRequest) -> Kind:
    """A grammar can take seconds to compile, however small it is."""
    if order.choices or order.bad_words or (order.schema, order.gbnf, order.regex) != (None, None, None):
        return "format"
    return "tools" if any(isinstance(prompt, Conversation) and prompt.tools for prompt in order.prompts) else "text"


def _size(answer: Answer, tokens: int, *, whole: bool = False) -> int:
    """About how many bytes it takes to report so many tokens. A `whole` report may repeat the prompt and its scores."""
    each = _TOKEN_BYTES * (1 + answer.request.logprobs + len(answer.request.allowed))
    return tokens * each + (len(answer.prompt) + len(answer.scores.choices) * each if whole else 0)


def _size_of_news(news: News) -> int:
    """An answer's first frame may repeat the prompt, and its last the answer as well."""
    size = 0
    for answer, updates in news.items():
        last = updates[-1].finish is not None
        size += _size(answer, len(updates) + (len(answer.choices) if last else 0), whole=last or not answer.choices)
    return size
