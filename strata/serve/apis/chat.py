"""OpenAI's /v1/chat/completions."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Annotated, Any, Generic, Literal, TypeVar

import numpy as np
from pydantic import BeforeValidator, model_validator

from strata.cpu.sampling import log_softmax
from strata.serve.answer import Answer, Part, PartChange, PartKind
from strata.serve.apis.openai import ChoicesBody, ChoicesReply, token_entry
from strata.serve.apis.tools import Definition, free_text
from strata.serve.body import Fields, Items, aliased, decoded, text_as
from strata.serve.content import BaseMessage, Block, Content, as_blocks, parts_of, result_blocks, text_of
from strata.serve.encoding import Json, sse_data
from strata.serve.errors import invalid
from strata.serve.fields import Alternatives, ConversationBody
from strata.serve.request import Call, Conversation, GenerationRequest, Tool, Turn
from strata.text.stream import Piece

_KEYS: dict[PartKind, str] = {"content": "content", "reasoning": "reasoning_content"}

T = TypeVar("T")


class Wrapper(Fields, Generic[T]):
    """A tool or a call, under the key that its type names."""

    type: Literal["function", "custom"] = "function"
    id: str = ""
    function: T | None = None
    custom: T | None = None

    def inner(self, field: str) -> T:
        if (inner := self.function or self.custom) is None:
            raise invalid(field, f"has an entry without {self.type}. Add it.")
        return inner


class Named(Fields):
    """A tool that is called or chosen."""

    name: str
    arguments: Any = None
    input: Any = ""


class AllowedTools(Fields):
    mode: Literal["auto", "required"] = "auto"
    tools: Items[Wrapper[Named]]


class ToolChoice(Fields):
    type: Literal["auto", "none", "required", "function", "custom", "allowed_tools"]
    chosen: Named | None = aliased("function", "custom")
    allowed_tools: AllowedTools | None = None


def _as_tool_choice(given: object) -> object:
    """`function_call` is a word, or a bare name."""
    return {"type": given} if isinstance(given, str) else {"type": "function", "function": given}


class ChatBlock(Block):
    thinking: Content = []  # as Mistral's and Anthropic's clients send reasoning back

    def _other_kinds(self) -> list[str]:
        return [] if self.type in ("thinking", "redacted_thinking") else super()._other_kinds()


class Message(BaseMessage):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    name: str = ""
    content: Annotated[Items[ChatBlock], text_as(as_blocks)] = []
    refusal: str = ""
    reasoning_content: str = aliased("reasoning_content", "reasoning", "thinking", default="")
    tool_calls: Items[Wrapper[Named]] = []
    function_call: Named | None = None
    tool_call_id: str = ""

    @model_validator(mode="before")
    @classmethod
    def _with_result_blocks(cls, given: object) -> object:
        if isinstance(given, dict) and given.get("role") in ("tool", "function") and given.get("content") is not None:
            return given | {"content": result_blocks(given["content"])}
        return given

    def turn(self) -> Turn:
        return Turn(
            role="system" if self.role == "developer" else "tool" if self.role == "function" else self.role,
            name=self.name,
            content=[*parts_of(self.content), self.refusal],
            reasoning=self.reasoning_content or text_of(part for block in self.content for part in block.thinking),
            calls=list(self._calls()),
            call_id=self.tool_call_id,
        )

    def _calls(self) -> Iterator[Call]:
        for wrapper in self.tool_calls:
            call = wrapper.inner("tool_calls")
            arguments = call.arguments if wrapper.function else {"input": call.input}
            yield Call(id=wrapper.id, name=call.name, arguments=arguments)
        if self.function_call:
            yield Call(id="", name=self.function_call.name, arguments=self.function_call.arguments)


class ChatBody(ChoicesBody, ConversationBody):
    messages: Annotated[Items[Message], text_as(decoded)]
    tools: Items[Wrapper[Definition]] = []
    tool_choice: Annotated[ToolChoice | None, text_as(lambda word: {"type": word})] = None
    functions: Items[Definition] = []
    function_call: Annotated[ToolChoice | None, BeforeValidator(_as_tool_choice)] = None
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    logprobs: bool = False
    top_logprobs: Alternatives = 0

    @property
    def uses_functions(self) -> bool:
        """Whether the request is of the older kind, whose reply has one `function_call` in place of `tool_calls`."""
        return bool(self.functions) and not self.tools

    def conversation(self) -> Conversation:
        turns = [message.turn() for message in self.messages]
        if self.continue_final_message and turns and (turns[-1].role != "assistant" or turns[-1].calls):
            raise invalid("continue_final_message", "needs a last message of the assistant's, without calls.")
        return self._conversation(
            turns=turns,
            many_calls=self.parallel_tool_calls and not self.uses_functions,
            ending="continue" if self.continue_final_message else "answer" if self.add_generation_prompt else "none",
            **self._tool_use(),
        )

    def to_request(self) -> GenerationRequest:
        return self._generation_request([self.conversation()], "messages", **self._logprob_options(self.top_logprobs))

    def _tool_use(self) -> Json:
        choice = self.tool_choice or self.function_call or ToolChoice(type="auto")
        if choice.type == "none":
            return {}
        tools = [*map(tool_of, self.tools), *(function.function_tool() for function in self.functions)]
        if choice.type in ("function", "custom") and not choice.chosen:
            raise invalid(f"tool_choice.{choice.type}", "is missing. Add it, with the tool's name.")
        if choice.type != "allowed_tools":
            return {"tools": tools, "must_call": choice.chosen.name if choice.chosen else choice.type == "required"}
        if (allowed := choice.allowed_tools) is None:
            raise invalid("tool_choice.allowed_tools", "is missing. Add it.")
        names = [tool.inner("tool_choice").name for tool in allowed.tools]
        return {"tools": tools, "allowed_tools": names, "must_call": allowed.mode == "required"}


def tool_of(wrapper: Wrapper[Definition]) -> Tool:
    definition = wrapper.inner("tools")
    return definition.function_tool() if wrapper.function else definition.custom_tool()


class Chat(ChoicesReply[ChatBody]):
    body_type = ChatBody
    id_prefix = "chatcmpl-"
    objects = ("chat.completion", "chat.completion.chunk")

    @cached_property
    def _custom_tools(self) -> set[str]:
        return {tool.custom.name for tool in self.body.tools if tool.custom and not tool.function}

    def whole(self) -> Json:
        return super().whole() | self._prompt_ids() | self.prompt_logprobs(self.answers[0])

    def choice(self, answer: Answer) -> Json:
        message: Json = {"role": "assistant", "content": answer.text("content"), "refusal": None}
        if reasoning := answer.text("reasoning"):
            message["reasoning_content"] = reasoning
        if calls := [self._call(part, part.text) for part in answer.of_kind("call")]:
            message["content"] = message["content"] or None
            message |= {"function_call": calls[0]["function"]} if self.body.uses_functions else {"tool_calls": calls}
        pieces = {kind: answer.pieces(kind) for kind in _KEYS}
        return {"message": message, "logprobs": self._logprobs(answer, pieces)}

    def outcome(self, answer: Answer) -> Json:
        older = self.body.uses_functions and answer.ending == "calls"
        return super().outcome(answer) | ({"finish_reason": "function_call"} if older else {})

    def on_start(self) -> Iterable[bytes]:
        for answer in self.answers:
            choice = {"index": answer.index, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}
            yield sse_data(self.envelope([choice]) | ({} if answer.index else self._prompt_ids()))

    def on_progress(self, answer: Answer, report: Json) -> bytes:
        return self.chunk(answer, {"delta": {"content": ""}}, **report)

    def on_change(self, answer: Answer, change: PartChange) -> Iterable[bytes]:
        part = change.part
        if part.kind == "call":
            if call_delta := self._call_delta(change):
                index = sum(earlier.kind == "call" for earlier in answer.parts[: part.index])
                newer = {"tool_calls": [{"index": index, **call_delta}]}
                delta = {"function_call": call_delta["function"]} if self.body.uses_functions else newer
                yield self.chunk(answer, {"delta": delta})
        elif change.kind == "text":
            logprobs = self._logprobs(answer, {part.kind: change.pieces})
            yield self.chunk(answer, {"delta": {_KEYS[part.kind]: change.text}, "logprobs": logprobs})

    def on_finish(self, answer: Answer) -> Iterable[bytes]:
        yield sse_data(self.last_chunk(answer, {"delta": {}}))

    def _call(self, part: Part, arguments: str) -> Json:
        if part.name in self._custom_tools:
            kind, given = "custom", {"input": free_text(arguments)}
        else:
            kind, given = "function", {"arguments": arguments}
        return {"id": f"call_{part.id}", "type": kind, kind: {"name": part.name, **given}}

    def _call_delta(self, change: PartChange) -> Json | None:
        """A custom tool's input is only known once the JSON around it is whole."""
        part = change.part
        if change.kind == "open":
            return self._call(part, "")
        if part.name in self._custom_tools:
            return {"custom": {"input": free_text(part.text)}} if change.kind == "close" else None
        return {"function": {"arguments": change.text}} if change.kind == "text" else None

    def _prompt_ids(self) -> Json:
        return {"prompt_token_ids": self.answers[0].prompt} if self.body.return_token_ids else {}

    def _logprobs(self, answer: Answer, pieces: dict[PartKind, Any]) -> Json | None:
        if not (self.body.logprobs or self.body.top_logprobs):
            return None
        entries = {_KEYS[kind]: [self._entry(answer, piece) for piece in run] for kind, run in pieces.items() if run}
        return {"content": [], "refusal": None} | entries

    def _entry(self, answer: Answer, piece: Piece) -> Json:
        choice = answer.choices[piece.position]
        top = _renormalised(choice.named) if choice.named else choice.alternatives[: self.body.top_logprobs]
        logprob = dict(top)[choice.token] if choice.named else choice.logprob
        return self._token(choice.token, logprob, piece.text) | {"top_logprobs": [self._token(*other) for other in top]}

    def _token(self, token: int, logprob: float, text: str | None = None) -> Json:
        if self.body.return_tokens_as_token_ids:
            text = f"token_id:{token}"
        return token_entry(self.model, token, logprob) | ({} if text is None else {"token": text})


def _renormalised(named: Sequence[tuple[int, float]]) -> Sequence[tuple[int, float]]:
    """Likeliest first, and summing to 1 in the engine's own arithmetic, which is the same on every machine."""
    tokens, logprobs = zip(*sorted(named, key=lambda pair: (-pair[1], pair[0])), strict=True)
    return list(zip(tokens, log_softmax(np.array(logprobs, np.float32)).tolist(), strict=True))
