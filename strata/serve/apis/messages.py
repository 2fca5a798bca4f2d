"""Anthropic's /v1/messages."""

import base64
import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field
from pydantic_core import from_json

from strata.serve.answer import Answer, Part, PartChange
from strata.serve.apis.tools import NO_PARAMETERS
from strata.serve.body import Fields, Items, aliased, text_as
from strata.serve.content import (
    BaseMessage,
    Block,
    Content,
    as_blocks,
    parts_of,
    result_blocks,
    tools_left_out,
)
from strata.serve.encoding import Json, sse_event
from strata.serve.errors import ApiError, invalid
from strata.serve.fields import ConversationBody, Effort, Thinking
from strata.serve.formats import Format, FormatField
from strata.serve.handler import Reply
from strata.serve.request import Attachment, Call, Conversation, GenerationRequest, Parts, Tool, Turn

_STOP_REASONS = {"turn": "end_turn", "word": "stop_sequence", "calls": "tool_use", "length": "max_tokens"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_HOSTED_TOOLS = ("web_search", "web_fetch", "code_execution", "tool_search", "advisor", "mcp_toolset")
_NESTING_BLOCKS = ("tool_result", "mcp_tool_result", "search_result", "compaction")
_READ_BLOCKS = ("thinking", "redacted_thinking", "tool_use", "tool_reference", "tool_addition", "tool_removal")
# Claude Code starts with this line. It differs in every request, and all that follows it would be read again.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


Nested = Annotated[Items["AnyBlock"], BeforeValidator(result_blocks)]


class Declaration(Fields):
    type: str = "custom"
    name: str = ""
    description: str = ""
    input_schema: Json | None = None
    input_examples: Items[Json] = []
    strict: bool = False

    @property
    def hosted(self) -> bool:
        return self.input_schema is None and self.type.startswith(_HOSTED_TOOLS)

    def tool(self) -> Tool:
        if self.input_schema is None and self.type != "custom":
            raise invalid(
                "tools",
                f"has the type {self.type[:64]!r}, whose schema only Claude knows. Declare it with an input_schema.",
            )
        examples = [f"Example input: {json.dumps(example, ensure_ascii=False)}" for example in self.input_examples]
        return Tool(
            name=self.name,
            description="\n".join(filter(None, [self.description, *examples])),
            parameters=NO_PARAMETERS if self.input_schema is None else self.input_schema,
            strict=self.strict,
        )


class Source(Fields):
    """The `source` of a document, or of a search result, which has only a URL."""

    type: str = ""
    data: str = ""
    url: str = ""
    file_id: str = ""
    media_type: str = ""
    content: Nested = []


class ToolChange(Fields):
    name: str = ""
    definition: Declaration | None = None


class AnyBlock(Block):
    """One class for all kinds of block, with the keys of each that the model reads."""

    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Any = None
    tool_use_id: str = ""
    is_error: bool = False
    tool_name: str = ""
    tool: ToolChange = ToolChange()
    title: str = ""
    context: str = ""
    source: Annotated[Source, text_as(lambda address: {"url": address})] = Field(default_factory=Source)
    content: Nested = []

    def parts(self) -> list[str | Attachment]:
        if self.type in ("tool_reference", "tool_addition", "tool_removal"):
            name = self.tool_name or self.name or (self.tool.definition or self.tool).name
            return [f"The tool {name} is {'no longer ' if self.type == 'tool_removal' else ''}available."]
        if self.type == "document" and self.source.type in ("text", "content"):
            return [self.title, self.context, self.source.data, *parts_of(self.source.content)]
        if self.type in _NESTING_BLOCKS:
            inner = parts_of(self.content)
            return [self.title, self.source.url, *(_as_error(inner) if self.is_error else inner)]
        if attachments := self._attachments():
            return [self.title, self.context, self.text, *attachments]
        return [self.text, *parts_of(self.content)]

    def _image_source(self) -> str:
        return self.source.data or self.source.url or super()._image_source()

    def _other_kinds(self) -> list[str]:
        if self.type.endswith("_tool_result"):
            return ["server_tool_result"]
        return [] if self.type in _READ_BLOCKS or self.content else super()._other_kinds()


def _as_error(parts: Parts) -> Parts:
    return [f"Error: {parts[0]}", *parts[1:]] if parts and isinstance(parts[0], str) else ["Error: ", *parts]


class Message(BaseMessage):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Items[AnyBlock], text_as(as_blocks)] = []

    def turns(self) -> Iterator[Turn]:
        results = [block for block in self.content if block.type == "tool_result"]
        others = [block for block in self.content if block.type != "tool_result"]
        for result in results:
            yield Turn(role="tool", content=parts_of([result]), call_id=result.tool_use_id)
        turn = Turn(
            role=self.role,
            content=parts_of(others),
            reasoning="\n".join(block.thinking for block in others if block.thinking),
            calls=[Call(id=b.id, name=b.name, arguments=b.input) for b in others if b.type == "tool_use"],
        )
        if turn.content or turn.calls or not results:
            yield turn


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class OutputConfig(Fields):
    effort: Effort | None = None
    format: Format = Format()
    task_budget: Json = {}


class MessagesBody(ConversationBody):
    n: Annotated[int, Field(ge=1, le=1)] = aliased("n", "n_cmpl", default=1)
    messages: Items[Message]
    system: Content = []
    tools: Items[Declaration] = []
    tool_choice: ToolChoice = ToolChoice()
    parallel_tool_calls: bool = True
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    output_format: Format = Format()

    def conversation(self) -> Conversation:
        system = parts_of(self.system)
        if system and isinstance(system[0], str):
            system[0] = _BILLING_LINE.sub("", system[0])
        choice, config = self.tool_choice, self.output_config
        added = [b.tool.definition for message in self.messages for b in message.content if b.tool.definition]
        declared = [] if choice.type == "none" else [*self.tools, *added]
        if config.task_budget:
            raise invalid("output_config.task_budget", "is not supported. Use max_tokens and budget_tokens.")
        return self._conversation(
            turns=[
                *([Turn(role="system", content=system)] if any(system) else []),
                *(turn for message in self.messages for turn in message.turns()),
            ],
            notes=tools_left_out(tool.type for tool in declared if tool.hosted) + config.format.notes(),
            tools=[tool.tool() for tool in declared if not tool.hosted],
            must_call=(choice.name or True) if choice.type == "tool" else choice.type == "any",
            many_calls=self.parallel_tool_calls and not choice.disable_parallel_tool_use,
            ending="continue",
            effort=None if self.thinking.type == "disabled" else config.effort,
        )

    def to_request(self) -> GenerationRequest:
        return self._generation_request([self.conversation()], "messages")

    def _formats(self) -> Iterator[FormatField]:
        yield self.output_config.format.requested("output_config.format")
        yield self.output_format.requested("output_format")
        yield from super()._formats()


class Messages(Reply[MessagesBody]):
    body_type = MessagesBody
    id_prefix = "msg_"

    def whole(self) -> Json:
        (answer,) = self.answers
        content = [_block(part, part.text) for part in answer.parts]
        return self._message(content, _usage(answer)) | _outcome(answer) | {"timings": answer.timings.record()}

    def on_start(self) -> Iterable[bytes]:
        usage = {"input_tokens": len(self.answers[0].prompt), "output_tokens": 0}
        yield sse_event({"type": "message_start", "message": self._message([], usage)})

    def on_progress(self, answer: Answer, report: Json) -> bytes:
        return sse_event({"type": "ping"} | report)

    def on_change(self, answer: Answer, change: PartChange) -> Iterable[bytes]:
        part = change.part
        if change.kind == "open":
            yield sse_event({"type": "content_block_start", "index": part.index, "content_block": _block(part, "")})
        elif change.kind == "text":
            yield _delta(part, *_DELTAS[part.kind], change.text)
        else:
            if part.kind == "reasoning":
                yield _delta(part, "signature_delta", "signature", _signature(part.text))
            yield sse_event({"type": "content_block_stop", "index": part.index})

    def on_finish(self, answer: Answer) -> Iterable[bytes]:
        timings = answer.timings.record()
        yield sse_event(
            {"type": "message_delta", "delta": _outcome(answer), "usage": _usage(answer), "timings": timings}
        )
        yield sse_event({"type": "message_stop"})

    def on_keep_alive(self) -> bytes:
        return sse_event({"type": "ping"})

    def on_error(self, error: ApiError) -> bytes:
        return sse_event(error.body(self.path))

    def _message(self, content: list[Json], usage: Json) -> Json:
        message = {"id": self.id, "type": "message", "role": "assistant", "content": content, "usage": usage}
        return message | {"stop_reason": None, "stop_sequence": None} | self.provenance()


def _block(part: Part, text: str) -> Json:
    if part.kind == "content":
        return {"type": "text", "text": text}
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": text and _signature(text)}
    return {"type": "tool_use", "id": f"toolu_{part.id}", "name": part.name, "input": from_json(text or "{}")}


def _delta(part: Part, kind: str, key: str, text: str) -> bytes:
    return sse_event({"type": "content_block_delta", "index": part.index, "delta": {"type": kind, key: text}})


def _signature(thinking: str) -> str:
    """Clients drop a thinking block that has no signature. It is never checked."""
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
