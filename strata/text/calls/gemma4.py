"""Gemma 4's <|tool_call>call:N{key:VALUE,...}<tool_call|>, and its thought channel.

Values are as in JSON, but for two things. A key has no quotes, and a string stands unescaped between <|"|> marks.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from strata.text.calls.bare_values import other_keys, string_pattern
from strata.text.calls.base import CallFormat, PastCalls, ReasoningFormat, Tools, Variables, WrittenCall
from strata.text.calls.cursor import MAX_DEPTH, Cursor, Incomplete, Malformed
from strata.text.json_values import Value, quote
from strata.text.schema import ValueSchema, Variant, map_schemas, standalone
from strata.text.structured.lark import Lark, Signature, all_of, check_properties, object_variants, repeated

OPEN, CLOSE, MARK = "<|tool_call>", "<tool_call|>", '<|"|>'
_OPEN_CHANNEL, _CLOSE_CHANNEL = "<|channel>", "<channel|>"
_TURN, _END_TURN = "<|turn>", "<turn|>\n"
_BARE_KEY = r"""[^\s<"'{},:]([^\n<"{},:]{0,62}[^\s<"'{},:])?"""
_JSON_TYPES = {"string", "number", "boolean", "null", "array", "object"}
_KEYWORDS = ("description", "type", "properties", "required", "nullable")
_DISGUISE = " \uffff"  # the space keeps a name's place when the template sorts them, and U+FFFF is not a character
_DISGUISED = re.compile(f"({'|'.join(_KEYWORDS)}){_DISGUISE}")

_THOUGHT = ReasoningFormat(
    open=_OPEN_CHANNEL, labels=("thought", f"{_OPEN_CHANNEL}thought"), close=_CLOSE_CHANNEL, resumes_after="", gap=""
)


class Gemma4(CallFormat):
    openings = (OPEN, _CLOSE_CHANNEL)
    inner_tags = (CLOSE, MARK)
    frames_text = True
    quotable = False
    reasoning = (_THOUGHT,)

    @property
    def trigger(self) -> re.Pattern[str]:
        return re.compile(re.escape(OPEN))

    def read(self, cursor: Cursor) -> list[WrittenCall]:
        if cursor.expect(*self.openings) == _CLOSE_CHANNEL:  # the model sometimes closes a channel that is not open
            return []
        cursor.expect("call:")
        name = cursor.name("{")
        cursor.expect("{")
        arguments = _read_members(cursor, depth=1)
        cursor.take_or_repair(CLOSE)
        return [WrittenCall(name, arguments)]

    def grammar(self, lark: Lark, tools: Tools, *, many: bool, free: bool) -> str:
        values = _ValueGrammar(lark)
        choice = " | ".join(f"{quote(f'call:{name}{{')} {values.arguments(tools[name])}" for name in tools)
        return repeated(lark.rule(f'{lark.tag(OPEN)} ({choice}) "}}" {lark.tag(CLOSE)}'), "", many)

    def write(self, calls: PastCalls) -> str:
        return "".join(f"{OPEN}call:{call['name']}{_write(call['arguments'])}{CLOSE}" for call in calls)

    def prompt(self, render: Callable[[Variables], str], variables: Variables) -> str:
        """The template leaves out a tool's parameter that is named like a keyword, so such a name is disguised.

        And after calls with text beside them, it ends the model's turn but fails to open its next one.
        """
        text = render(variables | {"tools": map_schemas(variables["tools"], _with_disguised_names)})
        first, *later = _DISGUISED.sub(r"\1", text).split(_END_TURN)
        for index, turn in enumerate(later):
            if not turn.startswith(_TURN) and (turn or variables["add_generation_prompt"]):
                later[index] = f"{_TURN}model\n{turn}"
        return _END_TURN.join([first, *later])


def _with_disguised_names(schema: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(named := schema.get("properties"), dict):
        return schema
    return schema | {"properties": {name + _DISGUISE if name in _KEYWORDS else name: named[name] for name in named}}


def _read_value(cursor: Cursor, depth: int) -> Value:
    if depth > MAX_DEPTH:
        raise Malformed
    if cursor.take("{"):
        return _read_members(cursor, depth + 1)
    if cursor.take("["):
        return _read_items(cursor, depth + 1)
    if cursor.take(MARK):
        return _read_string(cursor)
    return cursor.value()  # a number, a constant, or a string that has JSON's quotes by mistake


def _read_members(cursor: Cursor, depth: int) -> dict[str, Value]:
    members: dict[str, Value] = {}
    while not cursor.take("}"):
        key = _read_key(cursor)
        cursor.expect(":")
        value = _read_value(cursor, depth)
        if members.setdefault(key, value) != value:
            raise Malformed
        if cursor.expect(",", "}") == "}":
            break
    return members


def _read_items(cursor: Cursor, depth: int) -> list[Value]:
    items = []
    while not cursor.take("]"):
        items.append(_read_value(cursor, depth))
        if cursor.expect(",", "]") == "]":
            break
    return items


def _read_key(cursor: Cursor) -> str:
    if cursor.take(MARK):
        return _read_string(cursor)
    if cursor.peek('"', "'"):
        return str(cursor.value())
    cursor.at += len(cursor.blanks())
    key = cursor.name(":")
    if not key or set(key) & set("{},"):
        raise Malformed
    return key


def _read_string(cursor: Cursor) -> str:
    """Only the marker itself ends a string. Ordinary tokens that spell it are a part of the string."""
    start, cursor.at = cursor.at, cursor.next_marker(cursor.at)
    if cursor.at == len(cursor.text):
        raise Incomplete
    string = cursor.text[start : cursor.at]
    cursor.expect(MARK)
    return string


def _write(value: Any) -> str:
    match value:
        case str():
            return f"{MARK}{value}{MARK}"
        case list():
            return f"[{','.join(map(_write, value))}]"
        case dict():
            return "{" + ",".join(f"{_write_key(key)}:{_write(value[key])}" for key in _in_order(value)) + "}"
        case _:
            return quote(value)


def _write_key(key: str) -> str:
    return key if re.fullmatch(_BARE_KEY, key) else _write(key)


def _in_order(keys: dict[str, Any]) -> list[str]:
    """The template sorts keys, in a tool's declaration and in calls, so that is how the model writes them."""
    return sorted(keys, key=str.lower)


class _Members(NamedTuple):
    """A rule for one or more of an object's members, and whether the object needs any of them."""

    rule: str
    required: bool


class _ValueGrammar:
    """Writes the grammar of values that satisfy a schema, at any depth. llguidance's own is only for JSON."""

    def __init__(self, lark: Lark) -> None:
        self._lark = lark
        self._mark = lark.tag(MARK)
        self._rules: dict[ValueSchema, str] = {}
        self._anything = ValueSchema.of({})

    def arguments(self, signature: Signature) -> str:
        """What stands between a call's braces."""
        if signature.lark is not None:
            (key,) = object_variants(signature.schema or {})[0].keys
            return f"{self._key(key)} {self._mark} {self._lark.nested(signature.lark)} {self._mark}"
        return f"({' | '.join(map(self._members, object_variants(signature.schema or {})))})"

    def _value(self, value: ValueSchema) -> str:
        if not any(value.schemas):
            value = self._anything
        if value not in self._rules:
            self._rules[value] = name = self._lark.reserve()  # first, since a schema may refer to itself
            choices = [choice for variant in value.variants() for choice in self._choices(variant, value)]
            # If no value fits, llguidance says why.
            self._lark.define(name, " | ".join(choices) or self._json(all_of(value), value))
        return self._rules[value]

    def _choices(self, variant: Variant, value: ValueSchema) -> list[str]:
        types, choices = _JSON_TYPES if variant.types is None else variant.types, []
        if "string" in types:
            choices.append(f"{self._mark} {self._lark.terminal(string_pattern(variant))} {self._mark}")
        if scalars := sorted(types - {"string", "array", "object"}):
            choices.append(self._json({"allOf": [*variant.parts, {"type": scalars}]}, value))
        if variant.values is not None:
            return choices + [self._lark.tag(_write(each)) for each in variant.values if isinstance(each, list | dict)]
        if "array" in types:
            choices.append(f'"[" {self._items(variant)} "]"')
        if "object" in types:
            choices.append(f'"{{" {self._members(variant)} "}}"')
        return choices

    def _members(self, variant: Variant) -> str:
        check_properties({"properties": variant.keys})
        members = [
            _Members(self._lark.rule(f"{self._key(key)} {self._value(variant.member(key))}"), key in variant.required)
            for key in _in_order(variant.keys)
        ]
        if keys := other_keys(variant, f"/{_BARE_KEY}/"):
            key = self._lark.terminal(f'({keys}) ":"')
            other = self._lark.rule(f"{key} {self._value(variant.member(None))}")
            members.append(_Members(self._lark.rule(repeated(other, '","', many=True)), required=False))
        if not members:
            return '""'
        joined = self._joined(members)
        return joined.rule if joined.required else f"{joined.rule}?"

    def _joined(self, members: list[_Members]) -> _Members:
        """Puts commas between those that are present. It joins halves, since a long chain overflows llguidance."""
        if len(members) == 1:
            return members[0]
        half = len(members) // 2
        left, right = self._joined(members[:half]), self._joined(members[half:])
        ways = [f'{left.rule} "," {right.rule}']
        if not right.required:
            ways.append(left.rule)
        if not left.required:
            ways.append(right.rule)
        return _Members(self._lark.rule(" | ".join(ways)), left.required or right.required)

    def _items(self, variant: Variant) -> str:
        least = max(variant.each("minItems", int), default=0)
        most = min(variant.each("maxItems", int), default=None)
        # The first items are written out, since they have no comma before them or have schemas of their own.
        named = max(map(len, variant.each("prefixItems", list) + variant.each("items", list)), default=0)
        if False in variant.each("items", bool):
            most = named if most is None else min(most, named)
        first = max(named, 1) if most is None else min(max(named, 1), most)

        items = ""
        if most is None or most > first:
            count = f"{{{max(least - first, 0)},{'' if most is None else most - first}}}"
            items = f'("," {self._value(variant.item(first))}){count}'
        for index in reversed(range(first)):
            comma = '"," ' if index else ""
            items = self._lark.rule(f"{comma}{self._value(variant.item(index))} {items}")
            items += "" if index < least else "?"
        return items

    def _key(self, key: str) -> str:
        return self._lark.tag(f"{_write_key(key)}:")

    def _json(self, schema: Any, value: ValueSchema) -> str:
        return self._lark.json(standalone({"allOf": [schema]}, value.root), lenient=True)
