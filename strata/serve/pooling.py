"""The handler that embeddings and reranking share, and `PooledReply`, which each API implements for it."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray
from starlette.types import Receive, Scope, Send

from strata.engine.requests import Request
from strata.serve.answer import Answer
from strata.serve.async_engine import AsyncEngine
from strata.serve.body import Body
from strata.serve.config import MAX_INPUT_TOKENS, MAX_INPUTS, QUEUED_INPUTS
from strata.serve.encoding import Json, json_response
from strata.serve.errors import ApiError, ContextOverflow, invalid
from strata.serve.handler import tenant_salt
from strata.serve.model import ServedModel
from strata.serve.unsupported import refuse_unsupported
from strata.serve.workers import Workers

Rows = Sequence[NDArray[np.float32]]  # the pooled row of each input


class PooledBody(Body):
    cache_prompt: bool = True
    cache_salt: str = ""

    @classmethod
    def _check_keys(cls, given: Json) -> None:
        refuse_unsupported(given, cls.known_keys())


class PooledReply(ABC):
    """One HTTP request in one API: its body, the engine's request for each of its inputs, and its reply."""

    input_bytes: int  # about how much text its prompts have

    def __init__(self, model: ServedModel, body: PooledBody) -> None:
        self.model = model
        self.body = body

    @abstractmethod
    def requests(self) -> Iterator[tuple[str, Request]]:
        """Each with the name of its input, for errors."""

    @abstractmethod
    def whole(self, rows: Rows, tokens: int) -> object: ...

    @abstractmethod
    def reply_bytes(self) -> int:
        """About how long the reply will be."""

    def envelope(self, tokens: int) -> Json:
        return {
            "object": "list",
            "model": self.model.name,
            "system_fingerprint": self.model.fingerprint,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }


class PoolingHandler:
    """The ASGI application of one route. Every input is checked before the first is computed."""

    def __init__(
        self,
        api: Callable[[ServedModel, bytes], PooledReply],
        model: ServedModel,
        engine: AsyncEngine,
        workers: Workers,
    ) -> None:
        self._api = api
        self._model = model
        self._engine = engine
        self._workers = workers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = (await receive())["body"]
        reply = await self._workers.run("text", len(body), partial(self._api, self._model, body))
        prepare = partial(self._prepare, reply, scope["tenant"], scope["cancelled"])
        answers = await self._workers.run("text", reply.input_bytes, prepare)
        rows = await self._pool(answers)
        tokens = sum(len(answer.prompt) for answer in answers)
        size = reply.reply_bytes()
        response = await self._workers.run("reply", size, lambda: json_response(reply.whole(rows, tokens)))
        await response(scope, receive, send)

    def _prepare(self, reply: PooledReply, tenant: str, cancelled: threading.Event) -> list[Answer]:
        model, body = self._model, reply.body
        model.unknown_keys.report(body.extra_keys)
        salt, most_tokens = tenant_salt(tenant, body.cache_salt), max(MAX_INPUT_TOKENS, model.context)
        answers: list[Answer] = []
        tokens = 0
        for field, request in reply.requests():
            if cancelled.is_set():
                raise ApiError(499, "The client closed the connection.")
            ids = request.prompt
            assert isinstance(ids, list)
            if not ids:
                raise invalid(field, "is empty. Give at least one token.")
            if len(ids) > model.context:
                raise ContextOverflow(len(ids), None, model.context, field)
            if (tokens := tokens + len(ids)) > most_tokens:
                raise invalid(field, f"takes the request beyond {most_tokens:,} tokens. Send fewer inputs at once.")
            salted = replace(request, cache_prompt=body.cache_prompt, cache_salt=salt)
            answers.append(Answer(len(answers), ids, salted, model.tokenizer, None))
        return answers

    async def _pool(self, answers: list[Answer]) -> Rows:
        """Queue a batch at a time, to leave room for other clients.

        No other task runs between two batches, so each takes over the last one's room. Only the first can get a 429.
        """
        size = min(QUEUED_INPUTS, self._engine.capacity)
        rows: dict[Answer, NDArray[np.float32]] = {}
        for start in range(0, len(answers), size):
            batch = answers[start : start + size]
            async with self._engine.generate(batch) as collector:
                while len(rows) < start + len(batch):
                    for answer, (update,) in (await collector.take()).items():
                        assert update.pooled is not None
                        answer.finish, rows[answer] = update.finish, update.pooled
        return [rows[answer] for answer in answers]


def check_count(field: str, count: int) -> None:
    if not 1 <= count <= MAX_INPUTS:
        raise invalid(field, f"has {count:,} entries; give 1 to {MAX_INPUTS:,}.")
