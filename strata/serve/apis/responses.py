"""OpenAI's /v1/responses, without stored state."""

import base64
import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field
from pydantic_core import from_json

from strata.serve.answer import Answer, Part, Step
from strata.serve.exchange import Reply
from strata.serve.faults import Fault, invalid
from strata.serve.fields import Content, Conversing, Fields, Format, Items, text_as, words_of
from strata.serve.order import Call, Order, Tool, Turn
from strata.serve.wire import Json, typed_frame

_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_CALL_ITEMS = ("function_call", "custom_tool_call")
_OWN_ITEMS = ("reasoning", *_CALL_ITEMS)
_TEXT_TYPES = {"reasoning": "reasoning_text", "content": "output_text"}


class Declaration(Fields):
    """A function, a "custom" tool that takes free text, or a namespace of those. Hosted kinds are left out."""

    type: str = "function"
    name: str = ""
    description: str = ""
    parameters: Json = {"type": "object", "properties": {}}
    format: Json = {}
    tools: Items["Declaration"] = []

    def tool(self, namespace: str) -> Tool:
        name = _qualified(namespace, self.name)
        if self.type == "function":
            return Tool(name=name, description=self.description, parameters=self.parameters)
        grammar = self.format.get("definition")
        description = self.description + (f"\n\nThe input follows this grammar:\n{grammar}" if grammar else "")
        return Tool(name=name, description=description, parameters=_FREE_TEXT)


class Item(Fields):
    """The keys of every kind of item that has something to read."""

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
    output: Any = ""
    tools: Items[Declaration] = []

    def reasoning(self) -> str:
        with contextlib.suppress(ValueError):  # another server's, and truly encrypted
            if text := base64.b64decode(self.encrypted_content, validate=True).decode():
                return text
        return words_of(self.content or self.summary)

    def call(self) -> Call:
        arguments = {"input": self.input} if self.type == "custom_tool_call" else self.arguments
        return Call(id=self.call_id, name=_qualified(self.namespace, self.name), arguments=arguments)

    def result(self) -> str:
        try:
            return words_of(Item.model_validate({"content": self.output}).content)
        except ValueError:
            raise invalid("output", f"of the call {self.call_id[:100]!r} is unreadable. Give text or parts.") from None


class ToolChoice(Fields):
    type: Literal["auto", "none", "required", "function", "custom"]
    namespace: str = ""
    name: str = ""


class TextOptions(Fields):
    format: Format = Format()


class ResponsesBody(Conversing):
    n: Annotated[int, Field(ge=1, le=1)] = 1
    input: Annotated[Items[Item], text_as(lambda text: [{"content": text}])]
    instructions: str = ""
    tools: Items[Declaration] = []
    tool_choice: Annotated[ToolChoice, text_as(lambda word: {"type": word})] = ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    include: Items[str] = []
    metadata: Json = {}
    previous_response_id: Any = None
    conversation: Any = None
    background: bool = False

    def declared(self) -> Iterator[tuple[str, Declaration]]:
        """Each tool that the client runs, with its namespace."""
        for outer in [*self.tools, *(tool for item in self.input for tool in item.tools)]:
            for tool in outer.tools if outer.type == "namespace" else [outer]:
                if tool.type in ("function", "custom"):
                    yield "" if tool is outer else outer.name, tool

    def order(self) -> Order:
        for name in ("previous_response_id", "conversation", "background"):
            if getattr(self, name):
                raise invalid(name, "needs stored responses, and there are none. Send the whole history as input.")
        choice = self.tool_choice
        conversation = self._conversation(
            turns=[*([Turn(role="system", text=self.instructions)] if self.instructions else []), *_turns(self.input)],
            tools=[tool.tool(namespace) for namespace, tool in self.declared() if choice.type != "none"],
            must_call=_qualified(choice.namespace, choice.name) or choice.type not in ("auto", "none"),
            many_calls=self.parallel_tool_calls,
        )
        return self._order([conversation], "input", schema=self.text.format.wanted())


def _qualified(namespace: str, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def _turns(items: Sequence[Item]) -> Iterator[Turn]:
    """The reasoning, text and calls that follow one another are one turn of the assistant's."""
    for own, group in itertools.groupby(items, lambda item: item.role == "assistant" or item.type in _OWN_ITEMS):
        run = list(group)
        if own:
            yield Turn(
                role="assistant",
                text=words_of((block for item in run if item.type == "message" for block in item.content), ""),
                reasoning="".join(item.reasoning() for item in run if item.type == "reasoning"),
                calls=[item.call() for item in run if item.type in _CALL_ITEMS],
            )
            continue
        for item in run:
            if item.type == "message":
                yield Turn(role="user" if item.role == "user" else "system", text=words_of(item.content))
            elif item.type.removesuffix("_output") in _CALL_ITEMS:
                yield Turn(role="tool", text=item.result(), call_id=item.call_id)
            elif item.type == "item_reference":
                raise invalid("input", "refers to a stored item, and there are none. Send the item itself.")


class Responses(Reply[ResponsesBody]):
    body_type = ResponsesBody
    id_prefix = "resp_"

    def order(self) -> Order:
        self._declared = {_qualified(space, tool.name): (space, tool) for space, tool in self.body.declared()}
        self._numbers = itertools.count()
        return self.body.order()

    def whole(self) -> Json:
        (answer,) = self.answers
        cut = answer.ending == "length"
        tokens = len(answer.prompt), len(answer.choices)
        return self._response("incomplete" if cut else "completed") | {
            "output": [self._item(part, part.text, done=True) for part in answer.parts],
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "usage": {
                "input_tokens": tokens[0],
                "input_tokens_details": {"cached_tokens": answer.timings.cache_n},
                "output_tokens": tokens[1],
                "output_tokens_details": {"reasoning_tokens": len(answer.pieces("reasoning"))},
                "total_tokens": sum(tokens),
            },
            "timings": answer.timings.record(),
        }

    def on_start(self) -> Iterable[bytes]:
        return [self._event("created", response=self._response("in_progress")), self.on_silence()]

    def on_silence(self) -> bytes:
        return self._event("in_progress", response=self._response("in_progress"))

    def on_step(self, answer: Answer, step: Step) -> Iterable[bytes]:
        part = step.part
        if step.kind == "open":
            yield self._event("output_item.added", output_index=part.index, item=self._item(part, "", done=False))
        yield from self._call_events(step) if part.kind == "call" else self._text_events(step)
        if step.kind == "close":
            yield self._event("output_item.done", output_index=part.index, item=self._item(part, part.text, done=True))

    def on_finish(self, answer: Answer) -> Iterable[bytes]:
        response = self.whole()
        yield self._event(response["status"], response=response, timings=response["timings"])

    def on_fault(self, fault: Fault) -> bytes:
        error = {"code": "server_error" if fault.status >= 500 else "invalid_prompt", "message": str(fault)}
        return self._event("failed", response=self._response("failed") | {"error": error})

    def _text_events(self, step: Step) -> Iterator[bytes]:
        part, kind = step.part, _TEXT_TYPES[step.part.kind]
        place = {"item_id": _item_id(part), "output_index": part.index, "content_index": 0}
        if step.kind == "open":
            yield self._event("content_part.added", **place, part=_text(part, ""))
        elif step.kind == "text":
            yield self._event(f"{kind}.delta", **place, delta=step.text, logprobs=[])
        else:
            yield self._event(f"{kind}.done", **place, text=part.text, logprobs=[])
            yield self._event("content_part.done", **place, part=_text(part, part.text))

    def _call_events(self, step: Step) -> Iterator[bytes]:
        part, tool = step.part, self._declared[step.part.name][1]
        place = {"item_id": _item_id(part), "output_index": part.index}
        if step.kind == "text" and tool.type == "function":
            yield self._event("function_call_arguments.delta", **place, delta=step.text)
        elif step.kind == "close" and tool.type == "function":
            yield self._event("function_call_arguments.done", **place, name=tool.name, arguments=part.text)
        elif step.kind == "close":
            yield self._event("custom_tool_call_input.delta", **place, delta=_free_text(part.text))
            yield self._event("custom_tool_call_input.done", **place, input=_free_text(part.text))

    def _event(self, kind: str, **keys: object) -> bytes:
        return typed_frame({"type": f"response.{kind}", "sequence_number": next(self._numbers), **keys})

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
            if body.tool_choice.name
            else body.tool_choice.type,
            "tools": [tool.model_dump(exclude_unset=True) for tool in body.tools],
        }

    def _item(self, part: Part, text: str, done: bool) -> Json:
        item: Json = {"id": _item_id(part), "status": "completed" if done else "in_progress"}
        if part.kind == "content":
            return item | {"type": "message", "role": "assistant", "content": [_text(part, text)] * done}
        if part.kind == "reasoning":
            if done and "reasoning.encrypted_content" in self.body.include:
                item["encrypted_content"] = base64.b64encode(text.encode()).decode()
            return item | {"type": "reasoning", "summary": [], "content": [_text(part, text)] * done}
        namespace, tool = self._declared[part.name]
        item |= {"call_id": f"call_{part.id}", "name": tool.name} | ({"namespace": namespace} if namespace else {})
        if tool.type == "custom":
            return item | {"type": "custom_tool_call", "input": _free_text(text)}
        return item | {"type": "function_call", "arguments": text}


def _item_id(part: Part) -> str:
    return {"reasoning": "rs_", "content": "msg_", "call": "fc_"}[part.kind] + part.id


def _text(part: Part, text: str) -> Json:
    return {"type": _TEXT_TYPES[part.kind], "text": text} | ({"annotations": []} if part.kind == "content" else {})


def _free_text(arguments: str) -> str:
    with contextlib.suppress(ValueError):
        if isinstance(text := from_json(arguments, allow_partial="trailing-strings").get("input"), str):
            return text
    return arguments
