"""<tool_call>{"name": N, "arguments": {...}}</tool_call>: Hermes, Qwen3, Granite 4, and models that know no format."""

from strata.text.calls.base import CallFormat, PastCalls, Tools, WrittenCall
from strata.text.calls.cursor import Cursor
from strata.text.calls.json_call import call_object, read_calls
from strata.text.json_values import quote
from strata.text.structured.lark import Lark, repeated

OPEN, CLOSE = "<tool_call>", "</tool_call>"


class Hermes(CallFormat):
    openings = (OPEN,)
    inner_tags = (CLOSE,)

    def read(self, cursor: Cursor) -> list[WrittenCall]:
        cursor.expect(OPEN)
        calls = read_calls(cursor)
        cursor.take_or_repair(CLOSE)
        return calls

    def grammar(self, lark: Lark, tools: Tools, *, many: bool, free: bool) -> str:
        newline = r'"\n"?' if free else r'"\n"'
        call = lark.rule(f"{lark.tag(OPEN)} {newline} {call_object(lark, tools)} {newline} {lark.tag(CLOSE)}")
        return repeated(call, r'"\n"?', many)

    def write(self, calls: PastCalls) -> str:
        return "\n".join(f"{OPEN}\n{quote(call)}\n{CLOSE}" for call in calls)
