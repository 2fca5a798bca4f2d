"""A tag, then [{"name": N, "arguments": {...}}, ...]: Granite 3, Apriel, Nemotron and FireFunction."""

from strata.text.calls.base import CallFormat, PastCalls, Tools, WrittenCall
from strata.text.calls.cursor import Cursor
from strata.text.calls.json_call import call_object, read_calls
from strata.text.json_values import quote
from strata.text.structured.lark import Lark, repeated


class JsonList(CallFormat):
    """A forced call starts with the first of `openings`. Prompts show the last, since messages cannot hold markers."""

    def __init__(self, *openings: str, closing: str = "") -> None:
        self.openings = openings
        self.inner_tags = (closing,) if closing else ()
        self._closing = closing

    def read(self, cursor: Cursor) -> list[WrittenCall]:
        if cursor.expect(*self.openings).endswith("["):  # the list's bracket is part of the tag
            cursor.at -= 1
        calls = read_calls(cursor)
        if self._closing:
            cursor.take_or_repair(self._closing)
        return calls

    def grammar(self, lark: Lark, tools: Tools, *, many: bool, free: bool) -> str:
        openings = self.openings if free else self.openings[:1]
        opening = " | ".join(lark.tag(tag.removesuffix("[")) for tag in openings)
        calls = repeated(call_object(lark, tools), '", "', many)
        return f'({opening}) "[" {calls} "]" {lark.tag(self._closing)}'

    def write(self, calls: PastCalls) -> str:
        return self.openings[-1].removesuffix("[") + quote(calls) + self._closing


class Granite(JsonList):
    """Granite 3.1 often spells <tool_call> in place of its marker, and may then close it too."""

    def __init__(self) -> None:
        super().__init__("<|tool_call|>", "<tool_call>")
        self.inner_tags = ("</tool_call>",)

    def read(self, cursor: Cursor) -> list[WrittenCall]:
        calls = super().read(cursor)
        cursor.take(*self.inner_tags)
        return calls
