"""gpt-oss's harmony. A reply is a series of messages, each with a header that names its channel and any recipient.

reasoning  <|start|>assistant<|channel|>analysis<|message|>TEXT<|end|>
preamble   <|start|>assistant<|channel|>commentary<|message|>TEXT<|end|>
answer     <|start|>assistant<|channel|>final<|message|>TEXT<|return|>
call       <|start|>assistant<|channel|>commentary to=functions.N <|constrain|>json<|message|>{...}<|call|>

The recipient may also come before the channel. The prompt writes the first <|start|>assistant.
"""

import re
from collections.abc import Callable
from typing import Any

from strata.text.calls.base import CallFormat, PastCalls, ReasoningFormat, Tools, Variables, WrittenCall
from strata.text.calls.cursor import Cursor, Malformed
from strata.text.calls.json_call import read_object
from strata.text.json_values import quote
from strata.text.schema import map_schemas
from strata.text.structured.lark import Lark

START, CHANNEL, CONSTRAIN, MESSAGE, END = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"
_ASSISTANT = f"{START}assistant"
_TO, _FUNCTIONS = "to=", "functions."
_CHANNELS = ("analysis", "commentary", "final")
_FINAL = f"{CHANNEL}final{MESSAGE}"
_ENDS_AND_STARTS = re.compile(f"(?:{re.escape(END)}|{re.escape(_ASSISTANT)})*")
_NO_REASONING = f"{CHANNEL}analysis{MESSAGE}{END}{_ASSISTANT}"

_ANALYSIS = ReasoningFormat(
    open=CHANNEL,
    # gpt-oss-20b sometimes names the commentary channel first, and then corrects itself.
    labels=tuple(
        f"{slip}analysis{MESSAGE}" for slip in ("", f"commentary{CHANNEL}", f"commentary to=assistant{CHANNEL}")
    ),
    close=END,
    resumes_after=_ASSISTANT,
    padding="",
    gap="",
    bridge=_ASSISTANT,
    skipped=_NO_REASONING,
)


class Harmony(CallFormat):
    openings = (START, END)
    inner_tags = (CHANNEL, CONSTRAIN, MESSAGE)
    prompt_ending = _ASSISTANT
    answer_opening = _FINAL
    frames_text = True
    quotable = False
    reasoning = (_ANALYSIS,)

    @property
    def trigger(self) -> re.Pattern[str]:
        channel = f"{re.escape(CHANNEL)}(?:analysis|commentary)"
        return re.compile(f"{re.escape(_ASSISTANT)}(?:{channel})? {_TO}functions")

    def read(self, cursor: Cursor) -> list[WrittenCall]:
        """One message's header, and its call if it has a recipient. The text of any other message is content."""
        if cursor.final and _is_cut_before_text(cursor):
            cursor.at = len(cursor.text)
            return []
        cursor.take(END)
        while cursor.take(_ASSISTANT):  # it is there twice if reasoning lay between
            pass
        channel, recipient = _read_header(cursor)
        if recipient is None:
            if channel not in ("commentary", "final") or (channel == "commentary" and _has_late_recipient(cursor)):
                raise Malformed
            return []
        start, arguments = cursor.at, read_object(cursor)
        if cursor.next_marker(start) < cursor.at:
            raise Malformed
        return [WrittenCall(recipient.removeprefix(_FUNCTIONS), arguments)]

    def grammar(self, lark: Lark, tools: Tools, *, many: bool, free: bool) -> str:
        """Never `many`, since <|call|> ends the turn."""
        channel = lark.rule(lark.tag(CHANNEL) + (' ("commentary" | "analysis")' if free else ' "commentary"'))
        message = lark.rule(f'(" json" | " "? {lark.tag(CONSTRAIN)} "json")? {lark.tag(MESSAGE)}')
        to = {name: quote(f" {_TO}{_FUNCTIONS}{name}") for name in tools}
        bodies = {name: lark.rule(f"{message} {lark.arguments(tools[name])}") for name in tools}
        recipient_first = " | ".join(f"{to[name]} {channel} {bodies[name]}" for name in tools)
        channel_first = " | ".join(f"{to[name]} {bodies[name]}" for name in tools)
        call = lark.rule(f"{recipient_first} | {channel} ({channel_first})")
        return f"{lark.tag(_ASSISTANT)} {call}" if free else call

    def write(self, calls: PastCalls) -> str:
        return END.join(
            f"{_ASSISTANT} {_TO}{_FUNCTIONS}{call['name']}{CHANNEL}commentary json{MESSAGE}{quote(call['arguments'])}"
            for call in calls
        )

    def prompt(self, render: Callable[[Variables], str], variables: Variables) -> str:
        """The template has no switch for reasoning. The least effort and an empty analysis message stand in for one."""
        variables = variables | {
            "messages": [_with_thinking(message) for message in variables["messages"]],
            "tools": map_schemas(variables["tools"], _with_default_as_text),
        }
        if variables.get("enable_thinking") is not False:
            return render(variables)
        prompt = render({"reasoning_effort": "low"} | variables)
        return prompt + _NO_REASONING if prompt.endswith(_ASSISTANT) else prompt


def _is_cut_before_text(cursor: Cursor) -> bool:
    """Whether the reply ends within markup that holds nothing of a call, so that none of it need be shown."""
    last = _ENDS_AND_STARTS.match(cursor.text, cursor.at)
    assert last
    rest = cursor.text[last.end() : last.end() + len(_FINAL) + 1]
    return _ASSISTANT.startswith(rest) or _FINAL.startswith(rest)


def _read_header(cursor: Cursor) -> tuple[str | None, str | None]:
    """The last channel that a header names, and its recipient. Its parts may come in any order."""
    channel, recipients = None, set()
    while (part := cursor.expect(MESSAGE, CHANNEL, _TO, CONSTRAIN, "json", "code")) != MESSAGE:
        if part == CHANNEL:
            channel = cursor.expect(*_CHANNELS)
        elif part == _TO:
            recipients.add(cursor.name(" <"))
        elif part == CONSTRAIN:
            cursor.at += len(cursor.blanks())
            if _TO in cursor.name(" <"):  # any name of a type will do, but a recipient must not pass for one
                raise Malformed
    recipients.discard("assistant")
    if len(recipients) > 1:
        raise Malformed
    return channel, next(iter(recipients), None)


def _has_late_recipient(cursor: Cursor) -> bool:
    """Whether a message's text starts with a recipient, as it does if a call's <|message|> comes too early."""
    if cursor.final:
        return cursor.text[cursor.at :].lstrip().startswith(_TO)
    return cursor.peek(_TO) is not None


def _with_thinking(message: dict[str, Any]) -> dict[str, Any]:
    """The template looks for reasoning under `thinking`, and fails on content that is null."""
    thinking = {"thinking": message["reasoning_content"]} if message.get("reasoning_content") else {}
    return thinking | message | {"content": message.get("content") or ""}


def _with_default_as_text(schema: dict[str, Any]) -> dict[str, Any]:
    """The template fails on the default of an `enum` or a `oneOf`, unless it is a string."""
    if (schema.get("enum") or schema.get("oneOf")) and not isinstance(schema.get("default", ""), str):
        return schema | {"default": quote(schema["default"])}
    return schema
