"""Llama 3's {"name": N, "parameters": {...}}, after <|python_tag|> or at the start of a line."""

import re

from strata.text.calls.base import CallFormat, PastCalls, Tools, WrittenCall
from strata.text.calls.cursor import Cursor, Malformed
from strata.text.calls.json_call import as_call, read_calls, read_object
from strata.text.json_values import quote
from strata.text.structured.lark import Lark

PYTHON_TAG = "<|python_tag|>"
_INDENTS = ("", " ", "\n", "\n ", "\n  ", "\n    ", "\n\t")


class Llama3(CallFormat):
    openings = (PYTHON_TAG,)
    line_openings = tuple(f'{{{indent}"{key}"' for indent in _INDENTS for key in ("name", "type"))

    @property
    def trigger(self) -> re.Pattern[str]:
        """A JSON answer may start with a name too, so only a tool's name starts a call."""
        head = r'(?m:^)\{\s*(?:"type":\s*"function",\s*)?"name":\s*"(?P<name>[^"]*)"'
        return re.compile(f"{re.escape(PYTHON_TAG)}|{head}")

    def read(self, cursor: Cursor) -> list[WrittenCall]:
        if cursor.take(PYTHON_TAG):
            calls = read_calls(cursor)
        else:
            cursor.repaired = True
            calls = [self._untagged(cursor)]
        while cursor.take(";") and cursor.peek("{"):
            calls.append(self._untagged(cursor))
        return calls

    def grammar(self, lark: Lark, tools: Tools, *, many: bool, free: bool) -> str:
        """Never `many`, since Llama 3's templates accept only one call in a turn."""
        choice = " | ".join(f'{quote(quote(name))} /, ?"parameters": / {lark.arguments(tools[name])}' for name in tools)
        if not free:
            return rf'"{{\"name\": " ({choice}) "}}"'
        head = r'/\{\s{0,5}("type": ?"function",\s{0,5})?"name": ?/'
        return f'({lark.tag(PYTHON_TAG)})? {head} ({choice}) "}}"'

    def write(self, calls: PastCalls) -> str:
        return "\n".join(quote({"name": call["name"], "parameters": call["arguments"]}) for call in calls)

    @staticmethod
    def _untagged(cursor: Cursor) -> WrittenCall:
        """A name alone is too little to tell a call from an answer."""
        members = read_object(cursor)
        if not members.keys() & {"parameters", "arguments"}:
            raise Malformed
        return as_call(members)
