"""<tool_call><function=N><parameter=P>V</parameter></function></tool_call>: Qwen3-Coder, and Qwen3.5 and later.

Each tag and each value has lines of its own. Values are not escaped, so a tag within one is either quoted or out of
place. It counts as quoted only where no misplaced tag could look the same.
"""

import re

from strata.text.calls.bare_values import ANYTHING, BareParameters, without
from strata.text.calls.base import CallFormat, PastCalls, Tools, WrittenCall
from strata.text.calls.cursor import Cursor, Incomplete, Malformed
from strata.text.calls.hermes import CLOSE, OPEN
from strata.text.json_values import Value, quote
from strata.text.structured.lark import Lark, repeated

FUNCTION, END_FUNCTION, PARAMETER, END_PARAMETER = "<function=", "</function>", "<parameter=", "</parameter>"
_INNER_TAG = re.compile(f"{FUNCTION}|{END_FUNCTION}|{PARAMETER}|{END_PARAMETER}")
_VALUE_END = r"/<\/parameter>\s*[\n<]/"


class QwenXml(CallFormat):
    openings = (OPEN, FUNCTION)
    inner_tags = (PARAMETER, END_PARAMETER, END_FUNCTION, CLOSE)

    def read(self, cursor: Cursor) -> list[WrittenCall]:
        cursor.take_or_repair(OPEN)
        cursor.expect(FUNCTION)
        name = cursor.tag_name()
        arguments: dict[str, Value] = {}
        while cursor.peek(PARAMETER):
            before = cursor.blanks()
            cursor.expect(PARAMETER)
            key = cursor.tag_name()
            value = _value(cursor)
            if _has_ambiguous_edge(before, value, cursor.blanks()) or arguments.setdefault(key, value) != value:
                raise Malformed
        if cursor.expect(END_FUNCTION, CLOSE) == CLOSE:
            cursor.repaired = True
        else:
            cursor.take_or_repair(CLOSE)
        return [WrittenCall(name, arguments, bare=True)]

    def grammar(self, lark: Lark, tools: Tools, *, many: bool, free: bool) -> str:
        end = f"\n{END_PARAMETER}\n"

        def head(key: str) -> str:
            return lark.terminal(rf'"{PARAMETER}" {key} ">\n"')

        def text(strings: str) -> str:
            if strings == ANYTHING:  # it may quote a tag, and ends wherever `_value` would end it
                return lark.terminal(rf'{without(strings, _VALUE_END)} "{END_PARAMETER}\n"')
            return lark.terminal(f"{without(strings, quote(END_PARAMETER))} {quote(end)}")

        parameters = BareParameters(lark, head, end, text)
        heads = {name: quote(f"{FUNCTION}{name}>\n") for name in tools}
        function = lark.rule(
            " | ".join(f'{heads[name]} {parameters.of(tools[name])} "{END_FUNCTION}"' for name in tools)
        )
        call = rf'{lark.tag(OPEN)} "\n" {function} "\n" {lark.tag(CLOSE)}'
        if free:
            call = rf'({lark.tag(OPEN)} "\n"?)? {function} ("\n"? {lark.tag(CLOSE)})?'
        return repeated(lark.rule(call), r'"\n"', many)

    def write(self, calls: PastCalls) -> str:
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
    line_break = "\r\n" if value.startswith("\r\n") else "\n"
    if _INNER_TAG.search(value) and not (value.startswith(line_break) and value.endswith(line_break)):
        raise Malformed
    if value.rstrip(" \t").endswith("\n") and not value.endswith("\n"):
        raise Malformed  # the closing tag is indented, so the value is too, by an unknown amount
    return value.removeprefix(line_break).removesuffix(line_break)


def _has_ambiguous_edge(before: str, value: str, after: str) -> bool:
    """Whether whitespace outside a parameter's tags, `before` or `after` them, may belong to its value."""
    if (not before and value.startswith("\n")) or (not after and value.endswith("\n")):
        return True
    # A misplaced tag leaves the value's spaces outside, beyond its line break and the neighbouring tag's.
    return bool((before.startswith("\n\n") and before.strip("\n")) or (after.endswith("\n\n") and after.strip("\n")))
