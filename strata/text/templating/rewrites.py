"""Rewrites of a conversation for a chat template that would refuse it, or leave a part of it out.

Each rewrite takes messages as transformers does and returns new ones. It goes by their roles and by which keys are
empty, never by what a text says, so it treats a conversation and its tagged copy (see `coverage`) alike.
"""

import hashlib
import json
import re
from collections.abc import Collection, Iterator
from enum import Enum, auto
from itertools import groupby
from typing import Any

from strata.text.dialect import Dialect
from strata.text.templating.images import with_images_as_parts

Json = dict[str, Any]
Messages = list[Json]


class Rewrite(Enum):
    """Ordered from the furthest from what the model was trained on to the closest."""

    TOOLS_AS_TEXT = auto()
    CALLS_AS_TEXT = auto()
    RESULTS_AS_TEXT = auto()
    IMAGES_AS_MARKERS = auto()
    SYSTEM_AS_USER = auto()
    CALLS_WITHOUT_TEXT = auto()
    ONE_CALL_A_TURN = auto()
    ALTERNATE = auto()
    NAMES_AS_TEXT = auto()
    SHORT_IDS = auto()
    JOIN_PARTS = auto()


def apply_rewrites(inputs: Json, rewrites: Collection[Rewrite], dialect: Dialect, image: str) -> Json:
    """A template's inputs after `rewrites`. The character `image` stands for an image in the messages' texts."""
    steps = {
        Rewrite.JOIN_PARTS: _join_parts,
        Rewrite.NAMES_AS_TEXT: _names_as_text,
        Rewrite.TOOLS_AS_TEXT: lambda messages: _tools_as_text(messages, inputs.get("tools"), dialect),
        Rewrite.CALLS_AS_TEXT: lambda messages: _calls_as_text(messages, dialect),
        Rewrite.CALLS_WITHOUT_TEXT: _calls_without_text,
        Rewrite.ONE_CALL_A_TURN: _one_call_a_turn,
        Rewrite.RESULTS_AS_TEXT: _results_as_text,
        Rewrite.SYSTEM_AS_USER: _system_as_user,
        Rewrite.ALTERNATE: _alternate,
        Rewrite.SHORT_IDS: _short_ids,
    }
    messages = inputs["messages"]
    for rewrite, step in steps.items():
        if rewrite in rewrites:
            messages = list(step(messages))
    if Rewrite.IMAGES_AS_MARKERS not in rewrites:
        messages = [with_images_as_parts(message, image) for message in messages]
    return inputs | {"messages": messages} | ({"tools": []} if Rewrite.TOOLS_AS_TEXT in rewrites else {})


def function_of(entry: Json) -> Json:
    """The function of a tool or a call, which may come with or without OpenAI's wrapper."""
    function = entry.get("function")
    return function if isinstance(function, dict) else entry


def text_of(message: Json) -> str:
    match content := message.get("content"):
        case None | str():
            return content or ""
        case list() if all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            return "\n".join(part["text"] for part in content)
        case _:
            return json.dumps(content, ensure_ascii=False)


def _joined(*texts: str, separator: str = "\n\n") -> str:
    return separator.join(filter(None, texts))


def _remark(earlier: Messages, remark: str) -> None:
    """Add a note about the assistant's next turn just before it. Inside that turn, the model would imitate it."""
    if earlier and earlier[-1].get("role") != "assistant":
        earlier[-1] = earlier[-1] | {"content": _joined(text_of(earlier[-1]), remark)}
    else:
        earlier.append({"role": "user", "content": remark})


def _join_parts(messages: Messages) -> Iterator[Json]:
    for message in messages:
        yield message | {"content": text_of(message)} if isinstance(message.get("content"), list) else message


def _names_as_text(messages: Messages) -> Messages:
    named: Messages = []
    speaker = None
    for message in messages:
        name = message.get("name")
        if name and message.get("role") == "assistant":
            if name != speaker:
                _remark(named, f"[The assistant answers as {name}.]")
            speaker = name
        elif name and message.get("role") != "tool":
            message = message | {"content": f"{name}: {text_of(message)}"}
        named.append(message)
    return named


def _tools_as_text(messages: Messages, tools: Any, dialect: Dialect) -> Messages:
    if not tools:
        return messages
    description = dialect.describe_tools(tools)
    if messages and messages[0].get("role") == "system":
        return [messages[0] | {"content": _joined(text_of(messages[0]), description)}, *messages[1:]]
    return [{"role": "system", "content": description}, *messages]


def _calls_as_text(messages: Messages, dialect: Dialect) -> Iterator[Json]:
    for message in messages:
        if calls := [function_of(call) for call in message.get("tool_calls") or ()]:
            spelled = dialect.calls.write([{"name": c.get("name"), "arguments": c.get("arguments")} for c in calls])
            message = message | {"content": _joined(text_of(message), spelled, separator="\n")}
            del message["tool_calls"]
        yield message


def _calls_without_text(messages: Messages) -> Messages:
    """Llama 3's and Mistral's templates write a turn's calls in place of its text."""
    bare: Messages = []
    for message in messages:
        if message.get("tool_calls") and (text := text_of(message)).strip():
            _remark(bare, f"[The assistant said before its next call: {text}]")
            message = message | {"content": ""}
        bare.append(message)
    return bare


def _one_call_a_turn(messages: Messages) -> Iterator[Json]:
    """Give each call a turn, with the n-th call followed by the n-th result."""
    waiting: Messages = []  # the calls that are still to come, the next one last
    for message in messages:
        if message.get("role") == "tool":
            yield message
            if waiting:
                yield waiting.pop()
            continue
        yield from reversed(waiting)
        calls = message.get("tool_calls") or []
        waiting = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in reversed(calls[1:])]
        yield message | {"tool_calls": calls[:1]} if calls else message
    yield from reversed(waiting)


def _results_as_text(messages: Messages) -> Iterator[Json]:
    for results, run in groupby(messages, lambda message: message.get("role") == "tool"):
        if results:
            texts = (f"<tool_response>\n{text_of(message)}\n</tool_response>" for message in run)
            yield {"role": "user", "content": "\n".join(texts)}
        else:
            yield from run


def _system_as_user(messages: Messages) -> Iterator[Json]:
    for message in messages:
        yield message | {"role": "user"} if message.get("role") in ("system", "developer") else message


def _alternate(messages: Messages) -> Iterator[Json]:
    """The user starts, and the assistant answers in words before the user speaks again."""

    def speaker(message: Json) -> object:
        """Neighbours with the same speaker can be merged."""
        mergeable = message.get("role") != "tool" and not message.get("tool_calls")
        return (message.get("role"), message.get("name")) if mergeable else object()

    previous: Json = {"role": "system"}
    for _, group in groupby(messages, speaker):
        first, *others = group
        message = first | {"content": _joined(*map(text_of, [first, *others]))} if others else first
        role = message.get("role")
        if role == "user" and (previous.get("role") in ("user", "tool") or previous.get("tool_calls")):
            yield {"role": "assistant", "content": "OK."}
        elif role == "assistant" and previous.get("role") in ("system", "assistant") and not previous.get("tool_calls"):
            yield {"role": "user", "content": "Go ahead."}
        yield (previous := message)


def _short_ids(messages: Messages) -> Iterator[Json]:
    """Mistral's templates take only ids of nine letters and digits. A hash gives a call and its result the same one."""

    def short(given: object) -> str:
        text = str(given)
        return text if re.fullmatch(r"[A-Za-z0-9]{9}", text) else hashlib.sha256(ascii(text).encode()).hexdigest()[:9]

    for message in messages:
        if calls := message.get("tool_calls"):
            message = message | {"tool_calls": [call | {"id": short(call.get("id") or "")} for call in calls]}
        elif message.get("role") == "tool":
            message = message | {"tool_call_id": short(message.get("tool_call_id") or "")}
        yield message
