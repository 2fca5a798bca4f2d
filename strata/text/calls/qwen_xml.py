"""<tool_call><function=N><parameter=P>V</parameter></function></tool_call>: Qwen3-Coder, and Qwen3.5 and later.

Each tag and each value has lines of its own. Values are not escaped, so a tag within one is either quoted or out of
place. It counts as quoted only where no misplaced tag could look the same.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from strata.text.arguments import Value, quote
from strata.text.calls.bare_values import ANYTHING, BareParameters, without
from strata.text.calls.base import CallFormat, WrittenCall
from strata.text.calls.hermes import CLOSE, OPEN
from strata.text.cursor import Cursor, Incomplete, Malformed
from strata.text.lark import Lark, Signature, repeated

FUNCTION, END_FUNCTION, PARAMETER, END_PARAMETER = "<function=", "</function>", "<parameter=", "</parameter>"
_INNER_TAGS = (FUNCTION, END_FUNCTION, PARAMETER, END_PARAMETER)
_INNER_TAG = re.compile("|".join(_INNER_TAGS))
_VALUE_END = r"/<\/parameter>\s*[\n<]/"


class QwenXml(CallFormat):
    openings = (OPEN, FUNCTION)
    inner_tags = (PARAMETER, END_PARAMETER, END_FUNCTION, CLOSE)

    def read(self, cursor: Cursor) -> list[WrittenCall]:
        cursor.take_or_repair(OPEN)
        cursor.expect(FUNCTION)
        name = cursor.tag_name()
        arguments: dict[str, Value] = {}
        while (tag := cursor.expect(PARAMETER, END_FUNCTION, CLOSE)) == PARAMETER:
            glued = cursor.text[cursor.at - len(PARAMETER) - 1] == ">"
            key = cursor.tag_name()
            value = _value(cursor)
            # A line break at the value's edge, and none beside its tag: the tag may have slipped past that line break.
            if (glued and value.startswith("\n")) or (value.endswith("\n") and cursor.text.startswith("<", cursor.at)):
                raise Malformed
            if arguments.setdefault(key, value) != value:
                raise Malformed
        if tag == CLOSE:
            cursor.repaired = True
        else:
            cursor.take_or_repair(CLOSE)
        return [WrittenCall(name, arguments, bare=True)]

    def grammar(self, lark: Lark, tools: Mapping[str, Signature], *, many: bool, free: bool) -> str:
        end = f"\n{END_PARAMETER}\n"

        def head(key: str) -> str:
            return lark.terminal(rf'"{PARAMETER}" {key} ">\n"')

        def text(strings: str) -> str:
            if strings == ANYTHING:  # it may quote a tag, and ends wherever `_value` would end it
                return lark.terminal(rf'{without(strings, _VALUE_END)} "{END_PARAMETER}\n"')
            return lark.terminal(f"{without(strings, *map(quote, _INNER_TAGS))} {quote(end)}")

        parameters = BareParameters(lark, head, end, text)
        heads = {name: quote(f"{FUNCTION}{name}>\n") for name in tools}
        function = lark.rule(
            " | ".join(f'{heads[name]} {parameters.of(tools[name])} "{END_FUNCTION}"' for name in tools)
        )
        call = rf'{lark.tag(OPEN)} "\n" {function} "\n" {lark.tag(CLOSE)}'
        if free:
            call = rf'({lark.tag(OPEN)} "\n"?)? {function} ("\n"? {lark.tag(CLOSE)})?'
        return repeated(lark.rule(call), r'"\n"', many)

    def write(self, calls: Sequence[Mapping[str, Any]]) -> str:
        lines = []
        for call in calls:
            lines += [OPEN, f"{FUNCTION}{call['name']}>"]
            for key, value in call["arguments"].items():
                lines += [f"{PARAMETER}{key}>", value if isinstance(value, str) else quote(value), END_PARAMETER]
            lines += [END_FUNCTION, CLOSE]
        return "\n".join(lines)


def _value(cursor: Cursor) -> str:
    """The text up to the </parameter> that another tag follows. The last one of a call may be missing."""
    text, start = cursor.text, cursor.at
    quoted_calls = 0  # whole calls within the value, such as examples in a file that is being written
    for tag in _INNER_TAG.finditer(text, start):
        cursor.at, before = tag.end(), text[tag.start() - 1]
        if tag[0] == FUNCTION and before == "\n":
            quoted_calls += 1
        elif quoted_calls:
            if tag[0] == END_FUNCTION:
                quoted_calls -= 1
        elif tag[0] == END_PARAMETER and cursor.peek(PARAMETER, END_FUNCTION, CLOSE):
            return _without_layout(text[start : tag.start()])
        elif tag[0] == END_FUNCTION and cursor.peek(CLOSE):
            cursor.at, cursor.repaired = tag.start(), True
            return _without_layout(text[start : tag.start()])
        elif before == "\n" or (tag[0] == PARAMETER and before not in "`'\""):
            raise Malformed
    raise Incomplete


def _without_layout(value: str) -> str:
    if _INNER_TAG.search(value) and not (value.startswith("\n") and value.endswith("\n")):
        raise Malformed
    return value.removeprefix("\n").removesuffix("\n")
