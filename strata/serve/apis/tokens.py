"""The routes that need the tokenizer or the template, but not the engine."""

from collections.abc import Callable
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from strata.serve.apis.chat import ChatBody
from strata.serve.apis.messages import MessagesBody
from strata.serve.apis.responses import ResponsesBody
from strata.serve.body import Body, Integer, Items, aliased
from strata.serve.encoding import Json, json_response
from strata.serve.errors import invalid
from strata.serve.fields import ConversationBody
from strata.serve.handler import tenant_salt
from strata.serve.images import ImageReader
from strata.serve.model import ServedModel
from strata.serve.request import Conversation
from strata.serve.workers import Workers

MAX_PIECES_BYTES = 2**20  # of the text for /tokenize to list the pieces of


class TokenizeBody(Body):
    content: str = aliased("content", "prompt", default="")
    add_special: bool = aliased("add_special", "add_special_tokens", default=False)
    parse_special: bool = True
    with_pieces: bool = False
    messages: Any = None  # as in vLLM: a chat, in place of the text


class DetokenizeBody(Body):
    tokens: Items[Integer] = []


class TokenRoutes:
    """A conversation is read just as it is for an answer, so a count includes its images' tokens."""

    def __init__(self, model: ServedModel, workers: Workers, images: ImageReader) -> None:
        self._model = model
        self._workers = workers
        self._images = images

    async def count_messages(self, request: Request) -> Response:
        return await self._report(request, MessagesBody, "messages", self._count)

    async def count_input(self, request: Request) -> Response:
        def report(conversation: Conversation) -> Json:
            return {"object": "response.input_tokens"} | self._count(conversation, "input")

        return await self._report(request, ResponsesBody, "input", report)

    async def apply_template(self, request: Request) -> Response:
        return await self._report(request, ChatBody, "messages", lambda chat: {"prompt": self._model.render(chat)})

    async def tokenize(self, request: Request) -> Response:
        body = await request.body()
        given = await self._workers.run("text", len(body), partial(TokenizeBody.read, body))
        if given.messages is None:
            return await self._respond(len(body), partial(self._tokenize_text, given))

        def report(conversation: Conversation) -> Json:
            return self._tokens(self._model.encode(conversation).expanded, given.with_pieces)

        return await self._report(request, ChatBody, "messages", report)

    async def detokenize(self, request: Request) -> Response:
        body = await request.body()
        return await self._respond(len(body), partial(self._detokenize, body))

    async def _report(
        self, request: Request, body_type: type[ConversationBody], field: str, report: Callable[[Conversation], Json]
    ) -> Response:
        body = await request.body()
        conversation = await self._workers.run("text", len(body), lambda: body_type.read(body).conversation())
        async with self._images.reading(conversation, field, tenant_salt(request.scope["tenant"], "")):
            return await self._respond(len(body), partial(report, conversation))

    async def _respond(self, size: int, work: Callable[[], Json]) -> Response:
        return await self._workers.run("text", size, lambda: json_response(work()))

    def _count(self, conversation: Conversation, field: str = "messages") -> Json:
        return {"input_tokens": len(self._model.encode(conversation, field).expanded)}

    def _tokenize_text(self, given: TokenizeBody) -> Json:
        if given.with_pieces and len(given.content.encode()) > MAX_PIECES_BYTES:
            raise invalid("with_pieces", f"takes a text of {MAX_PIECES_BYTES:,} bytes at most. Send it in parts.")
        self._model.check_size(len(given.content), "content")
        ids = self._model.tokenizer.encode(given.content, special=given.parse_special, add_bos=given.add_special)
        return self._tokens(ids, given.with_pieces)

    def _tokens(self, ids: list[int], with_pieces: bool) -> Json:
        if not with_pieces:
            return {"tokens": ids}
        entries = {token: {"id": token, "piece": _piece(self._model.token_bytes(token))} for token in set(ids)}
        return {"tokens": [entries[token] for token in ids]}

    def _detokenize(self, body: bytes) -> Json:
        ids = DetokenizeBody.read(body).tokens
        self._model.check_size(len(ids), "tokens")
        self._model.check_ids("tokens", ids)
        return dict.fromkeys(("content", "prompt"), self._model.text_of(ids))  # llama-server's key, and vLLM's


def _piece(data: bytes) -> str | list[int]:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)
