"""Helpers for the formats that write a call, or its arguments, as JSON."""

from collections.abc import Mapping

from strata.text.calls.base import Tools, WrittenCall
from strata.text.calls.cursor import Cursor, Malformed
from strata.text.json_values import Value, quote
from strata.text.structured.lark import Lark

_LABELS = {"name", "id", "type"}


def read_object(cursor: Cursor) -> dict[str, Value]:
    if not cursor.peek("{"):
        raise Malformed
    members = cursor.value()
    assert isinstance(members, dict)
    return members


def as_call(members: Mapping[str, Value]) -> WrittenCall:
    """The call that {"name": N, "arguments": {...}} stands for. Any other key may be a misplaced argument."""
    name, keys = members.get("name"), members.keys() - _LABELS
    if not isinstance(name, str) or keys not in (set(), {"arguments"}, {"parameters"}):
        raise Malformed
    arguments = members.get("arguments", members.get("parameters"))
    if arguments in (None, ""):
        return WrittenCall(name, {})
    if isinstance(arguments, str):
        arguments = whole_object(arguments)
    if not isinstance(arguments, dict):
        raise Malformed
    return WrittenCall(name, arguments)


def whole_object(text: str) -> dict[str, Value] | None:
    """The object that is all of `text`, if it is one."""
    cursor = Cursor(text)
    try:
        members = read_object(cursor)
    except ValueError:
        return None
    return None if text[cursor.at :].strip() else members


def read_calls(cursor: Cursor) -> list[WrittenCall]:
    """One call object, or a list of them."""
    if not cursor.take("["):
        return [as_call(read_object(cursor))]
    calls = [as_call(read_object(cursor))]
    while cursor.expect(",", "]") == "," and not cursor.take("]"):
        calls.append(as_call(read_object(cursor)))
    return calls


def call_object(lark: Lark, tools: Tools, last_member: str = "") -> str:
    """The grammar of {"name": N, "arguments": {...}}."""
    heads = {name: quote(f'{{"name": {quote(name)}, "arguments": ') for name in tools}
    choice = lark.rule(" | ".join(f"{heads[name]} {lark.arguments(tools[name])}" for name in tools))
    return lark.rule(f'{choice} {last_member} "}}"')
