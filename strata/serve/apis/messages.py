"""Anthropic's /v1/messages."""

import base64
import contextlib
import hashlib
import re
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field
from pydantic_core import from_json

from strata.serve.answer import Answer, Part, Step
from strata.serve.exchange import Reply
from strata.serve.faults import Fault
from strata.serve.fields import (
    Block,
    Cap,
    Content,
    Conversing,
    Effort,
    Fields,
    Format,
    Items,
    as_blocks,
    text_as,
    words_of,
)
from strata.serve.model import ServedModel
from strata.serve.order import Call, Conversation, Order, Tool, Turn
from strata.serve.wire import Json, typed_frame

_STOP_REASONS = {"turn": "end_turn", "word": "stop_sequence", "calls": "tool_use", "length": "max_tokens"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
# Claude Code starts with this line. It differs in every request, and all that follows it would be read again.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


def _nested(content: object) -> object:
    """The results of Anthropic's own tools may be a lone object."""
    return as_blocks(content) if isinstance(content, str) else [content] if isinstance(content, dict) else content


class AnyBlock(Block):
    """The keys of every kind of block that has something to read."""

    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Any = None
    tool_use_id: str = ""
    tool_name: str = ""
    title: str = ""
    source: Any = None
    content: Annotated[Items["AnyBlock"], BeforeValidator(_nested)] = []

    def words(self) -> str:
        if self.type == "tool_reference":
            return f"The tool {self.tool_name or self.name} is available."
        if self.type == "document":
            source = self.source if isinstance(self.source, dict) else {}
            text = source.get("data") if source.get("type") == "text" else "[document left out: only text can be read]"
            return f"{self.title}\n{text}".strip()
        return f"{self.title}\n{words_of(self.content)}" if self.type == "search_result" else super().words()


class Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Items[AnyBlock], text_as(as_blocks)] = []

    def turns(self) -> Iterator[Turn]:
        results = [block for block in self.content if block.type == "tool_result"]
        for result in results:
            yield Turn(role="tool", text=words_of(result.content), call_id=result.tool_use_id)
        if (text := words_of(self.content)) or not results:
            yield Turn(
                role=self.role,
                text=text,
                reasoning="\n".join(block.thinking for block in self.content if block.thinking),
                calls=[Call(id=b.id, name=b.name, arguments=b.input) for b in self.content if b.type == "tool_use"],
            )


class Declaration(Fields):
    """One without a schema runs on Anthropic's servers, and is left out."""

    name: str = ""
    description: str = ""
    input_schema: Json | None = None


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Fields):
    type: str = "disabled"
    budget_tokens: Cap = -1

    def effort(self) -> str | None:
        budget = self.budget_tokens
        return None if budget < 0 else "low" if budget < 2048 else "medium" if budget < 8192 else "high"


class OutputConfig(Fields):
    effort: Effort | None = None
    format: Format = Format()


class MessagesBody(Conversing):
    n: Annotated[int, Field(ge=1, le=1)] = 1
    messages: Items[Message]
    system: Content = []
    tools: Items[Declaration] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    output_format: Format = Format()

    def conversation(self) -> Conversation:
        system = _BILLING_LINE.sub("", words_of(self.system))
        choice, thinking = self.tool_choice, self.thinking
        return self._conversation(
            turns=[
                *([Turn(role="system", text=system)] if system else []),
                *(turn for message in self.messages for turn in message.turns()),
            ],
            tools=[
                Tool(name=tool.name, description=tool.description, parameters=tool.input_schema)
                for tool in self.tools
                if tool.input_schema is not None and choice.type != "none"
            ],
            must_call=(choice.name or True) if choice.type == "tool" else choice.type == "any",
            many_calls=not choice.disable_parallel_tool_use,
            ending="continue",
            effort="off" if thinking.type == "disabled" else self.output_config.effort or thinking.effort(),
            thinking_budget=thinking.budget_tokens if thinking.budget_tokens >= 0 else None,
        )

    def order(self) -> Order:
        wanted = self.output_config.format if self.output_config.format.type != "text" else self.output_format
        return self._order([self.conversation()], "messages", schema=wanted.wanted())


def count_tokens(model: ServedModel, body: bytes) -> Json:
    return {"input_tokens": model.count(MessagesBody.read(body).conversation())}


class Messages(Reply[MessagesBody]):
    body_type = MessagesBody
    id_prefix = "msg_"

    def order(self) -> Order:
        return self.body.order()

    def whole(self) -> Json:
        (answer,) = self.answers
        content = [_block(part, part.text) for part in answer.parts]
        return self._message(content, _usage(answer)) | _outcome(answer) | {"timings": answer.timings.record()}

    def on_start(self) -> Iterable[bytes]:
        usage = {"input_tokens": len(self.answers[0].prompt), "output_tokens": 0}
        yield typed_frame({"type": "message_start", "message": self._message([], usage)})

    def on_step(self, answer: Answer, step: Step) -> Iterable[bytes]:
        part = step.part
        if step.kind == "open":
            yield typed_frame({"type": "content_block_start", "index": part.index, "content_block": _block(part, "")})
        elif step.kind == "text":
            yield _delta(part, *_DELTAS[part.kind], step.text)
        else:
            if part.kind == "reasoning":
                yield _delta(part, "signature_delta", "signature", _signature(part.text))
            yield typed_frame({"type": "content_block_stop", "index": part.index})

    def on_finish(self, answer: Answer) -> Iterable[bytes]:
        timings = answer.timings.record()
        yield typed_frame(
            {"type": "message_delta", "delta": _outcome(answer), "usage": _usage(answer), "timings": timings}
        )
        yield typed_frame({"type": "message_stop"})

    def on_silence(self) -> bytes:
        return typed_frame({"type": "ping"})

    def on_fault(self, fault: Fault) -> bytes:
        return typed_frame(fault.body(self.path))

    def _message(self, content: list[Json], usage: Json) -> Json:
        own = {"id": self.id, "type": "message", "role": "assistant", "content": content, "usage": usage}
        return own | {"stop_reason": None, "stop_sequence": None} | self.provenance()


def _block(part: Part, text: str) -> Json:
    if part.kind == "content":
        return {"type": "text", "text": text}
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": text and _signature(text)}
    arguments = {}
    with contextlib.suppress(ValueError):  # of a call that was cut short, what the SDKs make of its stream
        arguments = from_json(text, allow_partial=True)
    return {"type": "tool_use", "id": f"toolu_{part.id}", "name": part.name, "input": arguments}


def _delta(part: Part, kind: str, key: str, text: str) -> bytes:
    return typed_frame({"type": "content_block_delta", "index": part.index, "delta": {"type": kind, key: text}})


def _signature(thinking: str) -> str:
    """Clients drop a block that has none. It is never checked."""
    return base64.b64encode(hashlib.sha256(thinking.encode()).digest()).decode()


def _outcome(answer: Answer) -> Json:
    return {"stop_reason": _STOP_REASONS[answer.ending], "stop_sequence": answer.stop_word}


def _usage(answer: Answer) -> Json:
    return {
        "input_tokens": len(answer.prompt) - answer.timings.cache_n,
        "cache_read_input_tokens": answer.timings.cache_n,
        "cache_creation_input_tokens": 0,
        "output_tokens": len(answer.choices),
    }
