"""OpenAI's /v1/chat/completions."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal

import numpy as np

from strata.cpu.sampling import log_softmax
from strata.serve.answer import Answer, Part, PartKind, Step
from strata.serve.apis.openai import ChoicesBody, ChoicesReply
from strata.serve.fields import Alternatives, Content, Conversing, Fields, Items, also, decoded, text_as, words_of
from strata.serve.order import Call, Conversation, Order, Tool, Turn
from strata.serve.wire import Json, data_frame
from strata.text.stream import Piece

_KEYS: dict[PartKind, str] = {"content": "content", "reasoning": "reasoning_content"}


class Function(Fields):
    """Declared, called or chosen."""

    name: str
    description: str = ""
    parameters: Json = {"type": "object", "properties": {}}
    arguments: Any = None


class Wrapper(Fields):
    type: Literal["function"] = "function"
    id: str = ""
    function: Function


class ToolChoice(Fields):
    type: Literal["auto", "none", "required", "function"]
    function: Function | None = None


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Content = []
    reasoning_content: str = also("reasoning_content", "reasoning", default="")
    tool_calls: Items[Wrapper] = []
    tool_call_id: str = ""

    def turn(self) -> Turn:
        return Turn(
            role="system" if self.role == "developer" else "tool" if self.role == "function" else self.role,
            text=words_of(self.content, ""),
            reasoning=self.reasoning_content,
            calls=[Call(id=c.id, name=c.function.name, arguments=c.function.arguments) for c in self.tool_calls],
            call_id=self.tool_call_id,
        )


class ChatBody(ChoicesBody, Conversing):
    messages: Annotated[Items[Message], text_as(decoded)]
    tools: Items[Wrapper] = []
    tool_choice: Annotated[ToolChoice, text_as(lambda word: {"type": word})] = ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    logprobs: bool = False
    top_logprobs: Alternatives = 0

    def conversation(self) -> Conversation:
        choice = self.tool_choice
        functions = [] if choice.type == "none" else [tool.function for tool in self.tools]
        return self._conversation(
            turns=[message.turn() for message in self.messages],
            tools=[Tool(name=f.name, description=f.description, parameters=f.parameters) for f in functions],
            must_call=choice.function.name if choice.function else choice.type in ("required", "function"),
            many_calls=self.parallel_tool_calls,
            ending="continue" if self.continue_final_message else "answer" if self.add_generation_prompt else "none",
        )

    def order(self) -> Order:
        schema = self.response_format.wanted()
        return self._order([self.conversation()], "messages", logprobs=self.top_logprobs, schema=schema)


class Chat(ChoicesReply[ChatBody]):
    body_type = ChatBody
    id_prefix = "chatcmpl-"
    objects = ("chat.completion", "chat.completion.chunk")

    def order(self) -> Order:
        return self.body.order()

    def whole(self) -> Json:
        return super().whole() | self._prompt_ids()

    def choice(self, answer: Answer) -> Json:
        message: Json = {"role": "assistant", "content": answer.text("content"), "refusal": None}
        if reasoning := answer.text("reasoning"):
            message["reasoning_content"] = reasoning
        if calls := answer.of_kind("call"):
            message |= {"content": message["content"] or None, "tool_calls": [_call(c, c.text) for c in calls]}
        pieces = {kind: answer.pieces(kind) for kind in _KEYS}
        return {"message": message, "logprobs": self._logprobs(answer, pieces)}

    def on_start(self) -> Iterable[bytes]:
        for answer in self.answers:
            choice = {"index": answer.index, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}
            yield data_frame(self.envelope([choice]) | ({} if answer.index else self._prompt_ids()))

    def on_step(self, answer: Answer, step: Step) -> Iterable[bytes]:
        part = step.part
        if part.kind == "call" and step.kind != "close":
            news = _call(part, "") if step.kind == "open" else {"function": {"arguments": step.text}}
            index = sum(earlier.kind == "call" for earlier in answer.parts[: part.index])
            yield self.chunk(answer, {"delta": {"tool_calls": [{"index": index, **news}]}})
        elif step.kind == "text":
            logprobs = self._logprobs(answer, {part.kind: step.pieces})
            yield self.chunk(answer, {"delta": {_KEYS[part.kind]: step.text}, "logprobs": logprobs})

    def on_finish(self, answer: Answer) -> Iterable[bytes]:
        yield data_frame(self.last_chunk(answer, {"delta": {}}))

    def _prompt_ids(self) -> Json:
        return {"prompt_token_ids": self.answers[0].prompt} if self.body.return_token_ids else {}

    def _logprobs(self, answer: Answer, pieces: dict[PartKind, Any]) -> Json | None:
        if not self.body.logprobs:
            return None
        entries = {_KEYS[kind]: [self._entry(answer, piece) for piece in run] for kind, run in pieces.items() if run}
        return {"content": [], "refusal": None} | entries

    def _entry(self, answer: Answer, piece: Piece) -> Json:
        choice = answer.choices[piece.position]
        top = _renormalised(choice.named) if choice.named else choice.alternatives
        logprob = dict(top)[choice.token] if choice.named else choice.logprob
        return self._token(choice.token, logprob, piece.text) | {"top_logprobs": [self._token(*other) for other in top]}

    def _token(self, token: int, logprob: float, text: str | None = None) -> Json:
        spelling = self.model.spelling(token)
        if self.body.return_tokens_as_token_ids:
            text = f"token_id:{token}"
        label = spelling.decode(errors="replace") if text is None else text
        return {"token": label, "logprob": logprob, "bytes": list(spelling)}


def _call(part: Part, arguments: str) -> Json:
    return {"id": f"call_{part.id}", "type": "function", "function": {"name": part.name, "arguments": arguments}}


def _renormalised(named: Sequence[tuple[int, float]]) -> Sequence[tuple[int, float]]:
    """Likeliest first, and summing to 1 in the engine's own arithmetic, which is the same on every machine."""
    tokens, logprobs = zip(*sorted(named, key=lambda pair: (-pair[1], pair[0])), strict=True)
    return list(zip(tokens, log_softmax(np.array(logprobs, np.float32)).tolist(), strict=True))
