"""Functionary's two formats. In both, a tool named python may get raw code in place of JSON."""

import re

from strata.text.calls.base import CallFormat, PastCalls, Tools, WrittenCall
from strata.text.calls.cursor import Cursor, Malformed
from strata.text.calls.json_call import read_object, whole_object
from strata.text.calls.llama3 import PYTHON_TAG
from strata.text.json_values import quote
from strata.text.structured.lark import Lark, repeated

_OPEN, _CLOSE, _TO = "<function=", "</function>", ">>>"


class FunctionTags(CallFormat):
    """<function=N>{...}</function>, as in version 3.1."""

    openings = (_OPEN, PYTHON_TAG)
    inner_tags = (_CLOSE,)

    def read(self, cursor: Cursor) -> list[WrittenCall]:
        if cursor.expect(*self.openings) == PYTHON_TAG:
            return [_python(cursor)]
        name = cursor.tag_name()
        arguments = read_object(cursor)
        cursor.take_or_repair(_CLOSE)
        return [WrittenCall(name, arguments)]

    def grammar(self, lark: Lark, tools: Tools, *, many: bool, free: bool) -> str:
        calls = [f"{quote(f'{_OPEN}{name}>')} {lark.arguments(tools[name])} {lark.tag(_CLOSE)}" for name in tools]
        if "python" in tools:
            calls.append(f"{lark.tag(PYTHON_TAG)} {lark.arguments(tools['python'])}")
        return repeated(lark.rule(" | ".join(calls)), "", many)

    def write(self, calls: PastCalls) -> str:
        return "".join(f"{_OPEN}{call['name']}>{quote(call['arguments'])}{_CLOSE}" for call in calls)


class Recipients(CallFormat):
    """>>>N, a line break and {...}, as in version 3.2. Text goes to the recipient "all"."""

    openings = (_TO,)
    prompt_ending = _TO
    answer_opening = "all\n"
    frames_text = True

    @property
    def trigger(self) -> re.Pattern[str]:
        return re.compile(rf"{_TO}(?P<name>[^\n>]+)\n")

    def read(self, cursor: Cursor) -> list[WrittenCall]:
        cursor.expect(_TO)
        start = cursor.at
        name = cursor.name("\n")
        if name != cursor.text[start : cursor.at]:  # such as Python's own prompt, ">>> x"
            raise Malformed
        cursor.at += 1
        if name == "all":
            return []
        return [_python(cursor) if name == "python" else WrittenCall(name, read_object(cursor))]

    def grammar(self, lark: Lark, tools: Tools, *, many: bool, free: bool) -> str:
        heads = {name: quote(name + "\n") for name in tools}
        calls = repeated(
            lark.rule(" | ".join(f"{heads[name]} {lark.arguments(tools[name])}" for name in tools)), quote(_TO), many
        )
        return f"{quote(_TO)} {calls}" if free else calls

    def write(self, calls: PastCalls) -> str:
        return "".join(f"{_TO}{call['name']}\n{quote(call['arguments'])}" for call in calls)


def _python(cursor: Cursor) -> WrittenCall:
    if cursor.peek('{"'):
        return WrittenCall("python", read_object(cursor))
    cursor.repaired = True  # no tag ends raw code, so a tag within it may be the start of another call
    code = cursor.rest()
    arguments = whole_object(code)
    return WrittenCall("python", {}, code=code) if arguments is None else WrittenCall("python", arguments)
