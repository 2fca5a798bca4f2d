"""Ollama's /api/chat and /api/generate. They stream unless told not to, with a line of JSON for each frame."""

import time
from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, TypeVar

from pydantic import Field, model_validator
from pydantic_core import from_json

from strata.engine.requests import Request
from strata.serve.answer import Answer, Part, PartChange
from strata.serve.apis import chat
from strata.serve.apis.openai import chosen_entry, token_entry
from strata.serve.apis.tools import Definition
from strata.serve.body import Integer, Items, aliased, decoded, text_as
from strata.serve.encoding import Json, json_line, timestamp
from strata.serve.errors import ApiError, invalid
from strata.serve.fields import Alternatives, ConversationBody, Effort
from strata.serve.formats import FormatField
from strata.serve.handler import Reply
from strata.serve.model import ServedModel
from strata.serve.request import Attachment, Conversation, GenerationRequest, RawPrompt, Turn
from strata.text.infill import Gap
from strata.text.stream import Piece

_FORMATS: dict[str, Json | None] = {"": None, "json": {"type": "object"}}


def _schema_of(word: str) -> object:
    if not isinstance(schema := _FORMATS.get(word, decoded(word)), dict | None):
        raise ValueError('give "json", or a JSON schema')
    return schema


def _whole(option: object) -> object:
    """Ollama takes 40.0 for 40, so its clients may send that. A very large float may have lost digits."""
    return int(option) if isinstance(option, float) and option.is_integer() and abs(option) < 2**53 else option


def _flattened(given: Json) -> Json:
    """`options` has the fields that other APIs have at the top, and `think` is either a switch or an effort."""
    options = given.get("options")
    flat = {key: _whole(value) for key, value in options.items()} if isinstance(options, dict) else {}
    flat |= {key: value for key, value in given.items() if value is not None}
    if isinstance(flat.get("think"), bool):
        flat["enable_thinking"] = flat.pop("think")
    return flat


class OllamaBody(ConversationBody):
    stream: bool = True
    n: Annotated[int, Field(ge=1, le=1)] = aliased("n", "n_cmpl", default=1)
    max_new: Annotated[Integer, Field(ge=-2, lt=2**63)] = aliased("num_predict", "max_tokens", default=-1)
    reasoning_effort: Effort | None = aliased("think", "reasoning_effort")
    format: Annotated[Json | None, text_as(_schema_of)] = None
    options: Json = {}
    keep_alive: Any = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0

    @model_validator(mode="before")
    @classmethod
    def _with_options(cls, given: object) -> object:
        return _flattened(given) if isinstance(given, dict) else given

    @classmethod
    def _check_keys(cls, given: Json) -> None:
        super()._check_keys(_flattened(given))

    @property
    @abstractmethod
    def only_loads(self) -> bool:
        """Clients send an empty request to have the model loaded."""

    def _request(self, prompt: RawPrompt | Gap | Conversation, field: str) -> GenerationRequest:
        if not self.only_loads:
            return self._generation_request([prompt], field, logprobs=self.top_logprobs)
        if self.keep_alive in (0, "0", "0s", "0m"):
            raise invalid("keep_alive", "asks to unload the model. Start the server with --sleep-idle instead.")
        # Reading one token waits for the weights, and wakes a server that sleeps.
        options = Request(prompt="", max_new=0, cache_prompt=False)
        return GenerationRequest(prompts=[[0]], prompt_field=field, options=options, extra_keys=self.extra_keys)

    def _formats(self) -> Iterator[FormatField]:
        yield FormatField("format", "schema", self.format)
        yield from super()._formats()


class Message(chat.Message):
    name: str = aliased("tool_name", "name", default="")


class ChatBody(OllamaBody):
    messages: Items[Message] = []
    tools: Items[chat.Wrapper[Definition]] = []

    @property
    def only_loads(self) -> bool:
        return not self.messages

    def conversation(self) -> Conversation:
        turns = [message.turn() for message in self.messages]
        _link_results(turns)
        return self._conversation(turns=turns, tools=[*map(chat.tool_of, self.tools)], ending="continue")

    def to_request(self) -> GenerationRequest:
        return self._request(self.conversation(), "messages")


def _link_results(turns: Sequence[Turn]) -> None:
    """Calls may have no ids. A result then answers the first open call of its tool, or of any if it names none."""
    waiting: dict[str, OrderedDict[str, None]] = {}  # the open calls' ids in order, by their tool's name and under ""
    for position, turn in enumerate(turns):
        if turn.calls:
            turn.calls = [replace(call, id=call.id or f"call_{position}_{n}") for n, call in enumerate(turn.calls)]
            waiting, names = {}, {call.id: call.name for call in turn.calls}
            for call in turn.calls:
                for name in ("", call.name):
                    waiting.setdefault(name, OrderedDict())[call.id] = None
        elif turn.role == "tool" and waiting.get(turn.name):
            turn.call_id = turn.call_id or next(iter(waiting[turn.name]))
            for name in ("", names.get(turn.call_id, "")):
                waiting[name].pop(turn.call_id, None)


class GenerateBody(OllamaBody):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    images: Items[str] = []
    raw: bool = False
    template: str = ""
    context: Items[Integer] = []

    @property
    def only_loads(self) -> bool:
        return not (self.prompt or self.suffix or self.images)

    def conversation(self) -> Conversation:
        images = [Attachment("images", source) for source in self.images]
        system = [Turn(role="system", content=[self.system])] if self.system else []
        return self._conversation(turns=[*system, Turn(role="user", content=[*images, self.prompt])])

    def to_request(self) -> GenerationRequest:
        if self.context:
            raise invalid("context", "is not supported. Send the whole conversation to /api/chat.")
        if self.template:
            raise invalid("template", "is not supported. Use raw, or start the server with --chat-template-file.")
        if not (self.raw or self.suffix):
            return self._request(self.conversation(), "prompt")
        for name in ("system", "images"):
            if getattr(self, name):
                raise invalid(name, "needs the chat template, which raw and suffix go without. Keep one of them.")
        return self._request(Gap(prefix=self.prompt, suffix=self.suffix) if self.suffix else [self.prompt], "prompt")


Body = TypeVar("Body", bound=OllamaBody)


class OllamaReply(Reply[Body]):
    stream_type = b"application/x-ndjson"

    def __init__(self, model: ServedModel, path: str, body: bytes) -> None:
        self._started = time.monotonic_ns()
        super().__init__(model, path, body)

    @abstractmethod
    def said(self, content: str, reasoning: str, calls: Sequence[Part]) -> Json:
        """The keys that hold an answer, or a piece of one."""

    def whole(self) -> Json:
        (answer,) = self.answers
        pieces = [piece for part in answer.parts for piece in part.pieces]
        frame = self._frame(answer.text("content"), answer.text("reasoning"), answer.of_kind("call"), pieces)
        return frame | self._outcome(answer)

    def on_change(self, answer: Answer, change: PartChange) -> Iterable[bytes]:
        match change.kind, change.part.kind:
            case "close", "call":
                yield json_line(self._frame(calls=[change.part]))
            case "text", "content":
                yield json_line(self._frame(content=change.text, pieces=change.pieces))
            case "text", "reasoning":
                yield json_line(self._frame(reasoning=change.text, pieces=change.pieces))

    def on_progress(self, answer: Answer, report: Json) -> bytes:
        return json_line(self._frame() | report)

    def on_finish(self, answer: Answer) -> Iterable[bytes]:
        yield json_line(self._frame() | self._outcome(answer))

    def on_keep_alive(self) -> bytes:
        return json_line(self._frame())

    def on_error(self, error: ApiError) -> bytes:
        return json_line(error.body(self.path))

    def _frame(
        self, content: str = "", reasoning: str = "", calls: Sequence[Part] = (), pieces: Sequence[Piece] = ()
    ) -> Json:
        frame = {"model": self.model.name, "created_at": timestamp(time.time()), **self.said(content, reasoning, calls)}
        if pieces and (self.body.logprobs or self.body.top_logprobs):
            entry = partial(token_entry, self.model)
            frame["logprobs"] = [chosen_entry(self.answers[0], piece, entry) for piece in pieces]
        return frame | {"done": False}

    def _outcome(self, answer: Answer) -> Json:
        """Durations are in nanoseconds."""
        if self.body.only_loads:
            return {"done": True, "done_reason": "load"}
        return self.provenance() | {
            "done": True,
            "done_reason": "length" if answer.ending == "length" else "stop",
            "total_duration": time.monotonic_ns() - self._started,
            "load_duration": 0,
            "prompt_eval_count": len(answer.prompt),
            "prompt_eval_duration": round(answer.timings.prompt_ms * 1e6),
            "eval_count": len(answer.choices),
            "eval_duration": round(answer.timings.predicted_ms * 1e6),
            "timings": answer.timings.record(),
        }


class Chat(OllamaReply[ChatBody]):
    body_type = ChatBody

    def said(self, content: str, reasoning: str, calls: Sequence[Part]) -> Json:
        more = {"thinking": reasoning, "tool_calls": [*map(self._call, calls)]}
        return {"message": {"role": "assistant", "content": content} | {key: more[key] for key in more if more[key]}}

    def _call(self, part: Part) -> Json:
        index = sum(earlier.kind == "call" for earlier in self.answers[0].parts[: part.index])
        function = {"index": index, "name": part.name, "arguments": from_json(part.text or "{}")}
        return {"id": f"call_{part.id}", "function": function}


class Generate(OllamaReply[GenerateBody]):
    body_type = GenerateBody

    def said(self, content: str, reasoning: str, calls: Sequence[Part]) -> Json:
        return {"response": content} | ({"thinking": reasoning} if reasoning else {})
