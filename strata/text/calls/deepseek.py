"""The calls of DeepSeek-R1 and its distillations: a name and fenced JSON, between tags."""

from strata.text.calls.base import CallFormat, PastCalls, Tools, WrittenCall
from strata.text.calls.cursor import Cursor
from strata.text.calls.json_call import read_object
from strata.text.json_values import quote
from strata.text.structured.lark import Lark, repeated

OPEN_ALL, CLOSE_ALL, _OPEN, _CLOSE, _SEPARATOR = (
    "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"
    for words in ("tool calls begin", "tool calls end", "tool call begin", "tool call end", "tool sep")
)
_HEAD, _FENCE, _TAIL = f"{_OPEN}function{_SEPARATOR}", "\n```json\n", f"\n```{_CLOSE}"


class DeepSeek(CallFormat):
    openings = (OPEN_ALL,)
    inner_tags = (CLOSE_ALL, _OPEN, _CLOSE, _SEPARATOR)

    def read(self, cursor: Cursor) -> list[WrittenCall]:
        cursor.expect(OPEN_ALL)
        calls = [self._call(cursor)]
        while cursor.peek(_OPEN):
            calls.append(self._call(cursor))
        cursor.take_or_repair(CLOSE_ALL)
        return calls

    def grammar(self, lark: Lark, tools: Tools, *, many: bool, free: bool) -> str:
        choice = " | ".join(f"{quote(name + _FENCE)} {lark.arguments(tools[name])}" for name in tools)
        calls = repeated(lark.rule(f"{lark.tag(_HEAD)} ({choice}) {lark.tag(_TAIL)}"), r'"\n"', many)
        return f"{lark.tag(OPEN_ALL)} {calls} ({lark.tag(CLOSE_ALL)})?"

    def write(self, calls: PastCalls) -> str:
        written = (f"{_HEAD}{call['name']}{_FENCE}{quote(call['arguments'])}{_TAIL}" for call in calls)
        return OPEN_ALL + "\n".join(written) + CLOSE_ALL

    @staticmethod
    def _call(cursor: Cursor) -> WrittenCall:
        cursor.expect(_HEAD)
        name = cursor.name("\n")
        cursor.expect("```json")
        arguments = read_object(cursor)
        cursor.expect("```")
        cursor.expect(_CLOSE)
        return WrittenCall(name, arguments)
