"""OpenAI's /v1/responses, without stored state."""

import base64
import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from strata.serve.answer import Answer, Part, PartChange
from strata.serve.apis.openai import chosen_entry, token_entry
from strata.serve.apis.tools import Definition, free_text
from strata.serve.body import Fields, Items, aliased, text_as
from strata.serve.content import BaseMessage, Content, parts_of, result_blocks, text_of, tools_left_out
from strata.serve.encoding import Json, sse_event
from strata.serve.errors import ApiError, invalid
from strata.serve.fields import Alternatives, ConversationBody, Verbosity
from strata.serve.formats import Format, FormatField
from strata.serve.handler import Reply
from strata.serve.model import ServedModel
from strata.serve.request import Attachment, Call, Conversation, GenerationRequest, Parts, Tool, Turn
from strata.text.stream import Piece

_CALL_ITEMS = ("function_call", "custom_tool_call")
_TOOL_ITEMS = ("additional_tools", "tool_search_output")
_BUILT_IN_TOOLS = ("local_shell", "shell", "apply_patch", "computer")  # OpenAI's own tools that the client runs
_TEXT_TYPES = {"reasoning": "reasoning_text", "content": "output_text"}


class Declaration(Definition):
    """A function, a custom tool, a namespace of those, or one of OpenAI's own kinds."""

    model_config = ConfigDict(extra="allow")

    type: str = "function"
    name: str = ""
    tools: Items["Declaration"] = []

    def tool(self, namespace: "Declaration | None") -> Tool:
        if not self.name:
            raise invalid("tools", f"has a {self.type} without a name. Give name beside type.")
        tool = self.function_tool() if self.type == "function" else self.custom_tool()
        return replace(tool, name=_qualified(namespace.name, self.name)) if namespace else tool


class Item(BaseMessage):
    """One class for all kinds of item, with the keys of each that the model reads."""

    model_config = ConfigDict(extra="allow")

    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: Content = []
    summary: Content = []
    encrypted_content: str = ""
    call_id: str = ""
    namespace: str = ""
    name: str = ""
    arguments: Any = None
    input: Any = ""
    output: Annotated[Content, BeforeValidator(result_blocks)] = []
    tools: Items[Declaration] = []

    @model_validator(mode="before")
    @classmethod
    def _lone_part_as_message(cls, given: object) -> object:
        is_part = isinstance(given, dict) and given.get("type") in ("input_text", "input_image")
        return {"content": [given]} if is_part else given

    @property
    def from_model(self) -> bool:
        return self.role == "assistant" or self.type == "reasoning" or self.type.endswith("_call")

    def parts(self) -> Parts:
        """What this item adds to the assistant's turn."""
        if self.type == "message":
            return parts_of(self.content)
        return [] if self.type in ("reasoning", *_CALL_ITEMS) else [Attachment(self.type)]

    def reasoning(self) -> str:
        with contextlib.suppress(ValueError):  # it came from another server, which really encrypts it
            if text := base64.b64decode(self.encrypted_content, validate=True).decode():
                return text
        return text_of(self.content or self.summary)

    def call(self) -> Call:
        arguments = {"input": self.input} if self.type == "custom_tool_call" else self.arguments
        return Call(id=self.call_id, name=_qualified(self.namespace, self.name), arguments=arguments)

    def turn(self) -> Turn:
        """The turn of an item that the model did not write."""
        if self.type == "message" or self.content:  # such as one agent's message to another
            role: Literal["user", "system"] = "user" if self.role == "user" else "system"
            return Turn(role=role, name=self.name, content=parts_of(self.content))
        if self.type.removesuffix("_output") in _CALL_ITEMS:
            return Turn(role="tool", content=parts_of(self.output), call_id=self.call_id)
        if self.type == "item_reference":
            raise invalid("input", "refers to a stored item, and there are none. Send the item itself.")
        if self.type.endswith("_output"):  # of one of OpenAI's own tools
            return Turn(role="system", content=parts_of(self.output) or [Attachment(self.type)])
        return Turn(role="user", content=[Attachment(self.type)])


class Named(Fields):
    type: str = "function"
    namespace: str = ""
    name: str = ""


class ToolChoice(Named):
    type: Literal["auto", "none", "required", "function", "custom", "allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Items[Named] = []

    def rules(self) -> Json:
        if self.type in ("function", "custom") and not self.name:
            raise invalid("tool_choice.name", "is missing. Add it.")
        if self.type != "allowed_tools":
            return {"must_call": _qualified(self.namespace, self.name) or self.type == "required"}
        names = [_qualified(tool.namespace, tool.name) for tool in self.tools if tool.name]
        return {"allowed_tools": names, "must_call": self.mode == "required"}


class TextOptions(Fields):
    format: Format = Format()
    verbosity: Verbosity = []


class ResponsesBody(ConversationBody):
    n: Annotated[int, Field(ge=1, le=1)] = aliased("n", "n_cmpl", default=1)
    input: Annotated[Items[Item], text_as(lambda text: [{"content": text}])]
    instructions: str = ""
    tools: Items[Declaration] = []
    tool_choice: Annotated[ToolChoice, text_as(lambda word: {"type": word})] = ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    top_logprobs: Alternatives = 0
    include: Items[str] = []
    metadata: Json = {}

    def declared(self) -> Iterator[tuple[Declaration | None, Declaration]]:
        """Each tool, after its namespace if it has one."""
        for outer in [*self.tools, *(tool for item in self.input for tool in item.tools)]:
            if outer.type == "namespace":
                yield from ((outer, tool) for tool in outer.tools)
            else:
                yield None, outer

    def conversation(self) -> Conversation:
        tools, hosted, namespaces = [], [], {}
        for namespace, tool in () if self.tool_choice.type == "none" else self.declared():
            if tool.type.startswith(_BUILT_IN_TOOLS):
                raise invalid(
                    "tools", f"has the type {tool.type[:64]!r}, whose schema only GPT knows. Declare it as a function."
                )
            if tool.type in ("function", "custom"):
                tools.append(tool.tool(namespace))
            else:
                hosted.append(tool.type)
            if namespace and namespace.description:
                namespaces[namespace.name] = f"The tools named {namespace.name}.*: {namespace.description}"
        system = [Turn(role="system", content=[self.instructions])] if self.instructions else []
        return self._conversation(
            turns=[*system, *_turns(self.input)],
            notes=[*namespaces.values(), *tools_left_out(hosted), *self.text.verbosity, *self.text.format.notes()],
            tools=tools,
            many_calls=self.parallel_tool_calls,
            **self.tool_choice.rules(),
        )

    def to_request(self) -> GenerationRequest:
        return self._generation_request([self.conversation()], "input", logprobs=self.top_logprobs)

    def _formats(self) -> Iterator[FormatField]:
        yield self.text.format.requested("text.format")
        yield from super()._formats()


def _qualified(namespace: str, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def _turns(items: Sequence[Item]) -> Iterator[Turn]:
    """The reasoning, text and calls that follow one another are one turn of the assistant's."""
    for from_model, group in itertools.groupby(items, lambda item: item.from_model):
        run = list(group)
        if from_model:
            yield Turn(
                role="assistant",
                content=[part for item in run for part in item.parts()],
                reasoning="\n".join(filter(None, (item.reasoning() for item in run if item.type == "reasoning"))),
                calls=[item.call() for item in run if item.type in _CALL_ITEMS],
            )
        else:
            yield from (item.turn() for item in run if item.type not in _TOOL_ITEMS)


class Responses(Reply[ResponsesBody]):
    body_type = ResponsesBody
    id_prefix = "resp_"

    def __init__(self, model: ServedModel, path: str, body: bytes) -> None:
        super().__init__(model, path, body)
        declared = ((namespace.name if namespace else "", tool) for namespace, tool in self.body.declared())
        self._declared = {_qualified(namespace, tool.name): (namespace, tool) for namespace, tool in declared}
        self._wants_logprobs = self.body.top_logprobs or "message.output_text.logprobs" in self.body.include
        self._sequence_numbers = itertools.count()

    def whole(self) -> Json:
        (answer,) = self.answers
        cut = answer.ending == "length"
        return self._response("incomplete" if cut else "completed") | {
            "output": [self._item(part, part.text, done=True) for part in answer.parts],
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "usage": {
                "input_tokens": len(answer.prompt),
                "input_tokens_details": {"cached_tokens": answer.timings.cache_n, "cache_write_tokens": 0},
                "output_tokens": len(answer.choices),
                "output_tokens_details": {"reasoning_tokens": len(answer.pieces("reasoning"))},
                "total_tokens": len(answer.prompt) + len(answer.choices),
            },
            "timings": answer.timings.record(),
        }

    def on_start(self) -> Iterable[bytes]:
        return [self._event("created", response=self._response("in_progress")), self.on_keep_alive()]

    def on_keep_alive(self) -> bytes:
        return self._event("in_progress", response=self._response("in_progress"))

    def on_progress(self, answer: Answer, report: Json) -> bytes:
        return self._event("in_progress", response=self._response("in_progress"), **report)

    def on_change(self, answer: Answer, change: PartChange) -> Iterable[bytes]:
        part = change.part
        if change.kind == "open":
            yield self._event("output_item.added", output_index=part.index, item=self._item(part, "", done=False))
        yield from self._call_events(change) if part.kind == "call" else self._text_events(change)
        if change.kind == "close":
            yield self._event("output_item.done", output_index=part.index, item=self._item(part, part.text, done=True))

    def on_finish(self, answer: Answer) -> Iterable[bytes]:
        response = self.whole()
        yield self._event(response["status"], response=response, timings=response["timings"])

    def on_error(self, error: ApiError) -> bytes:
        failure = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": str(error)}
        return self._event("failed", response=self._response("failed") | {"error": failure})

    def _text_events(self, change: PartChange) -> Iterator[bytes]:
        part, kind = change.part, _TEXT_TYPES[change.part.kind]
        place = {"item_id": _item_id(part), "output_index": part.index, "content_index": 0}
        if change.kind == "open":
            yield self._event("content_part.added", **place, part=self._text(part, ""))
        elif change.kind == "text":
            yield self._event(f"{kind}.delta", **place, delta=change.text, logprobs=self._logprobs(change.pieces))
        else:
            yield self._event(f"{kind}.done", **place, text=part.text, logprobs=self._logprobs(part.pieces))
            yield self._event("content_part.done", **place, part=self._text(part, part.text))

    def _call_events(self, change: PartChange) -> Iterator[bytes]:
        part, tool = change.part, self._declared[change.part.name][1]
        place = {"item_id": _item_id(part), "output_index": part.index}
        if change.kind == "text" and tool.type == "function":
            yield self._event("function_call_arguments.delta", **place, delta=change.text)
        elif change.kind == "close" and tool.type == "function":
            yield self._event("function_call_arguments.done", **place, name=tool.name, arguments=part.text)
        elif change.kind == "close":
            yield self._event("custom_tool_call_input.delta", **place, delta=free_text(part.text))
            yield self._event("custom_tool_call_input.done", **place, input=free_text(part.text))

    def _event(self, kind: str, **keys: object) -> bytes:
        return sse_event({"type": f"response.{kind}", "sequence_number": next(self._sequence_numbers), **keys})

    def _response(self, status: str) -> Json:
        body = self.body
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "status": status,
            **self.provenance(),
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "store": False,
            "metadata": body.metadata,
            "parallel_tool_calls": body.parallel_tool_calls,
            "tool_choice": body.tool_choice.model_dump(exclude_unset=True)
            if body.tool_choice.name or body.tool_choice.type == "allowed_tools"
            else body.tool_choice.type,
            "tools": [tool.model_dump(exclude_unset=True) for tool in body.tools],
        }

    def _item(self, part: Part, text: str, done: bool) -> Json:
        item: Json = {"id": _item_id(part), "status": "completed" if done else "in_progress"}
        if part.kind == "content":
            return item | {"type": "message", "role": "assistant", "content": [self._text(part, text)] if done else []}
        if part.kind == "reasoning":
            if done and "reasoning.encrypted_content" in self.body.include:
                item["encrypted_content"] = base64.b64encode(text.encode()).decode()
            return item | {"type": "reasoning", "summary": [], "content": [self._text(part, text)] if done else []}
        namespace, tool = self._declared[part.name]
        item |= {"call_id": f"call_{part.id}", "name": tool.name} | ({"namespace": namespace} if namespace else {})
        if tool.type == "custom":
            return item | {"type": "custom_tool_call", "input": free_text(text)}
        return item | {"type": "function_call", "arguments": text}

    def _text(self, part: Part, text: str) -> Json:
        content = {"type": _TEXT_TYPES[part.kind], "text": text}
        if part.kind == "reasoning":
            return content
        return content | {"annotations": [], "logprobs": self._logprobs(part.pieces if text else [])}

    def _logprobs(self, pieces: Sequence[Piece]) -> list[Json]:
        entry = partial(token_entry, self.model)
        return [chosen_entry(self.answers[0], piece, entry) for piece in pieces] if self._wants_logprobs else []


def _item_id(part: Part) -> str:
    return {"reasoning": "rs_", "content": "msg_", "call": "fc_"}[part.kind] + part.id
