"""Mistral's [TOOL_CALLS]. Every spelling is read, and the template's own is forced.

list   [TOOL_CALLS][{"name": N, "arguments": {...}, "id": I}]   Mistral 7B and Nemo
named  [TOOL_CALLS]N[ARGS]{...}                                 Devstral and Ministral
id     [TOOL_CALLS]N[CALL_ID]I[ARGS]{...}                       Mistral Small 3.2
"""

from typing import Literal

from strata.text.calls.base import CallFormat, PastCalls, Tools, WrittenCall
from strata.text.calls.cursor import Cursor
from strata.text.calls.json_call import call_object, read_calls, read_object
from strata.text.json_values import quote
from strata.text.structured.lark import Lark, repeated

OPEN, CALL_ID, ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_ID = "[a-zA-Z0-9]{9}"


class Mistral(CallFormat):
    openings = (OPEN,)
    inner_tags = (CALL_ID, ARGS)

    def __init__(self, spelling: Literal["list", "named", "id"]) -> None:
        self._spelling = spelling

    def read(self, cursor: Cursor) -> list[WrittenCall]:
        cursor.expect(OPEN)
        if cursor.peek("[", "{"):
            return read_calls(cursor)
        name = cursor.name("[{")
        if cursor.take(CALL_ID):
            cursor.name("[{")  # the server gives each call an id of its own
        cursor.take_or_repair(ARGS)
        return [WrittenCall(name, read_object(cursor))]

    def grammar(self, lark: Lark, tools: Tools, *, many: bool, free: bool) -> str:
        if self._spelling == "list":
            call = call_object(lark, tools, last_member=f'/, "id": "{_ID}"/?')
            calls = repeated(call, '", "', many)
            return f'{lark.tag(OPEN)} " "? "[" {calls} "]"'
        call_id = f"({lark.tag(CALL_ID)} /{_ID}/)?" if self._spelling == "id" else ""
        between = lark.rule(f"{call_id} {lark.tag(ARGS)}")
        choice = " | ".join(f"{quote(name)} {between} {lark.arguments(tools[name])}" for name in tools)
        return repeated(lark.rule(f"{lark.tag(OPEN)} ({choice})"), "", many)

    def write(self, calls: PastCalls) -> str:
        if self._spelling == "list":
            return OPEN + quote(calls)
        return "".join(f"{OPEN}{call['name']}{ARGS}{quote(call['arguments'])}" for call in calls)
