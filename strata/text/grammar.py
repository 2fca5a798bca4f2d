"""Grammars in llguidance's Lark dialect for what a reply may be: JSON of a schema, or calls of given tools."""

import json
from collections.abc import Mapping

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from strata.errors import RequestError, one_line
from strata.text.arguments import Schema, branches, listed_values, properties, quote, types_of
from strata.text.dialect import CLOSE_CALL, OPEN_CALL, Dialect

# One layout, that of json.dumps, since a model that is free to write blanks may never stop.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}
_ANYTHING = "(?s:.*)"


def reply_grammar(
    dialect: Dialect, schema: Schema | None, tools: Mapping[str, Schema], *, many_calls: bool, after_thought: bool
) -> str:
    """A reply that is either JSON of `schema`, or one or `many_calls` of `tools`."""
    rules = _Rules()
    choices = [] if schema is None else [rules.json(schema, lenient=False)]
    if tools:
        choices.append(_calls(rules, dialect, tools, many_calls))
    blank = r"/\n\n?/? " if after_thought else ""
    return "\n".join([f"start: {blank}({' | '.join(choices)})", *rules.lines])


def from_gbnf(source: str) -> str:
    """A grammar in llama.cpp's notation."""
    try:
        return str(any_to_lark(source))
    except Exception as error:  # the converter raises nothing narrower
        raise RequestError(f"The grammar is not valid GBNF: {one_line(' '.join(str(error).split()))}") from None


class _Rules:
    def __init__(self) -> None:
        self.lines: list[str] = []

    def add(self, prefix: str, body: str) -> str:
        """Name a rule, or with a prefix in capitals a terminal."""
        name = f"{prefix}{len(self.lines)}"
        self.lines.append(f"{name}: {body}")
        return name

    def json(self, schema: Schema, lenient: bool = True) -> str:
        """Agents' tools use keywords that no grammar can express, which `lenient` passes over."""
        return self.add("json", f"%json {json.dumps({**schema, 'x-guidance': _LAYOUT | {'lenient': lenient}})}")


def _calls(rules: _Rules, dialect: Dialect, tools: Mapping[str, Schema], many: bool) -> str:
    opening = quote(OPEN_CALL) if dialect.open_call is None else f"<[{dialect.open_call}]>"
    closing = quote(CLOSE_CALL) if dialect.close_call is None else f"<[{dialect.close_call}]>"
    write = _xml_call if dialect.style == "xml" else _json_call
    call = rules.add("call", " | ".join(write(rules, name, schema) for name, schema in tools.items()))
    if dialect.style == "list":
        return f'{opening} "[" {call} ' + (f'(", " {call})* ' if many else "") + '"]"'
    call = rules.add("call", rf'{opening} "\n" {call} "\n" {closing}')
    return rf'{call} ("\n" {call})*' if many else call


def _json_call(rules: _Rules, name: str, schema: Schema) -> str:
    closed = {"additionalProperties": False} if "properties" in schema else {}
    head = f'{{"name": {quote(name)}, "arguments": '
    return f'{quote(head)} {rules.json({"type": "object", **closed, **schema})} "}}"'


def _xml_call(rules: _Rules, name: str, schema: Schema) -> str:
    """Parameters come in the schema's order, as they do in JSON."""
    required = schema["required"] if isinstance(schema.get("required"), list) else []
    steps = [quote(f"<function={name}>\n")]
    for key in properties(schema):
        head = quote(f"<parameter={key}>\n")
        steps.append(f"({head} {_bare_value(rules, key, schema)}){'' if key in required else '?'}")
    return " ".join([*steps, '"</function>"'])


def _bare_value(rules: _Rules, key: str, schema: Schema) -> str:
    """A string stands as it is, and any other value is JSON."""
    own, end = properties(schema)[key], quote("\n</parameter>\n")
    if "string" not in (types_of(key, schema) or {"string"}):
        definitions = {name: schema[name] for name in ("$defs", "definitions") if name in schema}
        return f"{rules.json(definitions | own)} {end}"
    choices: list[str | None] = []  # None is a type other than string
    for branch in branches(own, schema):
        if values := listed_values(branch):
            choices += [
                quote(value if isinstance(value, str) else json.dumps(value)) for value in values if value != ""
            ]
            choices += ["/x{0}/"] * ("" in values)
        elif "type" in branch:
            choices.append(_string(branch) if "string" in str(branch["type"]) else None)
    others = sorted(types_of(key, schema) - {"string"}) if None in choices else []
    text = " | ".join(filter(None, choices)) or f"/{_ANYTHING}/"
    bare = rules.add("TEXT", rf"(({text}) & ~/{_ANYTHING}<\/(parameter|tool_call)>{_ANYTHING}/) {end}")
    return f"({bare} | {rules.json({'type': others})} {end})" if others else bare


def _string(schema: Schema) -> str:
    least, most = (schema[key] if type(schema.get(key)) is int else "" for key in ("minLength", "maxLength"))
    terms = [f"/(?s:.{{{least or 0},{most}}})/"]
    if isinstance(pattern := schema.get("pattern"), str):
        before, after = ("" if anchored else _ANYTHING for anchored in (pattern[:1] == "^", pattern[-1:] == "$"))
        terms.append(f"/{before}(?:{regex_to_lark(pattern.removeprefix('^').removesuffix('$'), 'dw')}){after}/")
    return f"({' & '.join(terms)})"
