"""The handler that every generating route shares, and `Reply`, which each API implements for it."""

import asyncio
import hashlib
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any, ClassVar, Generic, TypeVar

from starlette.types import Receive, Scope, Send

from strata.engine.requests import PromptProgress, Update
from strata.serve.answer import Answer, PartChange
from strata.serve.async_engine import AsyncEngine, OutputCollector
from strata.serve.config import KEEP_ALIVE_SECONDS
from strata.serve.encoding import Json, json_response, new_id, sse_data
from strata.serve.errors import ApiError
from strata.serve.fields import GenerationBody
from strata.serve.images import ImageReader
from strata.serve.model import ServedModel
from strata.serve.request import GenerationRequest
from strata.serve.workers import Kind, Workers

Body = TypeVar("Body", bound=GenerationBody)
T = TypeVar("T")
UpdateBatch = Mapping[Answer, Sequence[Update]]

_TOKEN_BYTES = 64  # about what a token, or one of its alternatives, takes in a reply
_INLINE_BYTES = 16 << 10  # a reply this small is quicker to write on the event loop than to hand to a thread

_STREAM_HEADERS = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]


class Reply(ABC, Generic[Body]):
    """One HTTP request in one API: its body, and its answers as a whole reply or as the frames of a stream."""

    body_type: type[Body]
    id_prefix: ClassVar[str] = ""
    stream_type: ClassVar[bytes] = b"text/event-stream; charset=utf-8"

    def __init__(self, model: ServedModel, path: str, body: bytes) -> None:
        self.model = model
        self.path = path
        self.body = self.body_type.read(body)
        self.answers: list[Answer] = []  # set once the request is prepared
        self.id = new_id(self.id_prefix)
        self.created = int(time.time())

    @abstractmethod
    def whole(self) -> object: ...

    @abstractmethod
    def on_change(self, answer: Answer, change: PartChange) -> Iterable[bytes]: ...

    @abstractmethod
    def on_finish(self, answer: Answer) -> Iterable[bytes]: ...

    @abstractmethod
    def on_progress(self, answer: Answer, report: Json) -> bytes:
        """A frame that adds nothing to the answer, and has the keys of `report`."""

    def on_start(self) -> Iterable[bytes]:
        return ()

    def on_end(self) -> Iterable[bytes]:
        return ()

    def on_keep_alive(self) -> bytes:
        return b": keep-alive\n\n"

    def on_error(self, error: ApiError) -> bytes:
        return sse_data(error.body(self.path))

    def provenance(self) -> Json:
        """The keys that a client needs to reproduce the first answer."""
        return {"model": self.model.name, "system_fingerprint": self.model.fingerprint, "seed": self.answers[0].seed}


class Handler:
    """The ASGI application of one route. It ends with one reply or one error, or by being cancelled."""

    def __init__(
        self, api: type[Reply[Any]], model: ServedModel, engine: AsyncEngine, workers: Workers, images: ImageReader
    ) -> None:
        self._api = api
        self._model = model
        self._engine = engine
        self._workers = workers
        self._images = images

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = (await receive())["body"]
        reply, request = await self._workers.run("text", len(body), partial(self._read, scope, body))
        salt = request.options.cache_salt if request.options.cache_prompt else None
        async with self._images.reading(request.conversation, request.prompt_field, salt):
            prepare = partial(self._model.prepare, request, scope["cancelled"])
            reply.answers = await self._workers.run(_kind_of(request), len(body), prepare)
            await self._answer(reply, scope, receive, send)

    async def _answer(self, reply: Reply[Body], scope: Scope, receive: Receive, send: Send) -> None:
        async with self._engine.generate(reply.answers) as collector:
            if reply.body.stream:
                return await self._stream(reply, collector, send)
            while not all(answer.finish for answer in reply.answers):
                batch = await collector.take()
                await self._format(_TOKEN_BYTES * sum(map(len, batch.values())), partial(_take, batch))
        size = sum(_size(answer, len(answer.choices), whole=True) for answer in reply.answers)
        response = await self._format(size, lambda: json_response(reply.whole()))
        return await response(scope, receive, send)

    def _read(self, scope: Scope, body: bytes) -> tuple[Reply[Any], GenerationRequest]:
        reply = self._api(self._model, scope["path"], body)
        request = reply.body.to_request()
        salt = tenant_salt(scope["tenant"], request.options.cache_salt)
        return reply, replace(request, options=replace(request.options, cache_salt=salt))

    async def _format(self, size: int, work: Callable[[], T]) -> T:
        """Do `work`, which yields about `size` bytes of a reply, on a thread unless it is small."""
        return work() if size <= _INLINE_BYTES else await self._workers.run("reply", size, work)

    async def _stream(self, reply: Reply[Body], collector: OutputCollector, send: Send) -> None:
        """Write once for each batch of updates, and send a keep-alive while there is nothing to write."""
        written = time.monotonic()

        async def write(frames: Iterable[bytes], more: bool = True) -> None:
            nonlocal written
            written = time.monotonic()
            await send({"type": "http.response.body", "body": b"".join(frames), "more_body": more})

        async def wake_regularly() -> None:
            while True:
                await asyncio.sleep(KEEP_ALIVE_SECONDS)
                collector.put(None)

        headers = [(b"content-type", reply.stream_type), *_STREAM_HEADERS]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await write(_first_frames(reply))
        waking = asyncio.create_task(wake_regularly())
        try:
            while not all(answer.finish for answer in reply.answers):
                batch = await collector.take()
                frames = await self._format(_size_of_batch(batch), partial(_frames, reply, batch))
                if frames or time.monotonic() - written >= KEEP_ALIVE_SECONDS / 2:
                    await write(frames or [reply.on_keep_alive()])
            size = sum(_size(answer, len(answer.choices)) for answer in reply.answers)
            last = await self._format(size, lambda: list(reply.on_end()))
        except Exception as error:
            await write([reply.on_error(ApiError.of(error))], more=False)
            raise
        else:
            await write(last, more=False)
        finally:
            waking.cancel()


def tenant_salt(tenant: str, cache_salt: str) -> str:
    """The API key's digest goes into the cache salt, so that keys share no cached prefix."""
    return hashlib.sha256(f"{tenant} {cache_salt}".encode(errors="surrogatepass")).hexdigest()


def _take(batch: UpdateBatch) -> None:
    for answer, updates in batch.items():
        answer.take(updates)


def _first_frames(reply: Reply[Body]) -> list[bytes]:
    """A prompt's progress starts at nothing, since it may be long until its first step ends."""
    reporting = (answer for answer in reply.answers if answer.request.progress)
    return [*reply.on_start(), *(_progress(reply, each, PromptProgress(total=len(each.prompt))) for each in reporting)]


def _progress(reply: Reply[Body], answer: Answer, progress: PromptProgress) -> bytes:
    return reply.on_progress(answer, {"prompt_progress": asdict(progress)})


def _frames(reply: Reply[Body], batch: UpdateBatch) -> list[bytes]:
    frames: list[bytes] = []
    for answer, updates in batch.items():
        frames += [_progress(reply, answer, update.progress) for update in updates if update.progress]
        for change in answer.take(updates):
            frames += reply.on_change(answer, change)
        if answer.finish:
            frames += reply.on_finish(answer)
    return frames


def _kind_of(request: GenerationRequest) -> Kind:
    """A grammar can take seconds to compile, however small it is."""
    if request.has_format or request.bad_words:
        return "format"
    return "tools" if request.conversation and request.conversation.tools else "text"


def _size(answer: Answer, tokens: int, *, whole: bool = False) -> int:
    """About how many bytes a report of `tokens` tokens takes. A `whole` one may repeat the prompt and its scores."""
    each = _TOKEN_BYTES * (1 + answer.request.logprobs + len(answer.request.allowed))
    return tokens * each + (len(answer.prompt) + len(answer.prompt_logprobs.choices) * each if whole else 0)


def _size_of_batch(batch: UpdateBatch) -> int:
    """An answer's first frame may repeat the prompt, and its last the answer as well."""
    size = 0
    for answer, updates in batch.items():
        last = updates[-1].finish is not None
        size += _size(answer, len(updates) + (len(answer.choices) if last else 0), whole=last or not answer.choices)
    return size
