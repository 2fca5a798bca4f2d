"""A grammar in llguidance's Lark dialect, built rule by rule."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from strata.errors import RequestError
from strata.text.json_values import Schema, quote
from strata.text.schema import NO_VALUE, ValueSchema, Variant, map_schemas, standalone
from strata.text.structured.patterns import FORMATS

MAX_GRAMMAR_CHARACTERS = 16 << 20
MAX_PROPERTIES = 1000  # of one object. The work of a mask grows with the square of the optional ones

_JSON_OPTIONS = {
    "whitespace_flexible": False,  # only json.dumps' layout, since a model may write free whitespace without end
    "item_separator": ", ",
    "key_separator": ": ",
    "json_allow_general_unicode_escapes": True,  # or a model that begins \u00e9 is led to another character
    "coerce_one_of": True,
}
_ENFORCED_FORMATS = (*FORMATS, "duration", "ipv6", "uri")  # by llguidance
_FORMATS_OF_ANY_TEXT = ("binary", "password", "path")  # pydantic's bytes, SecretStr and Path


class Signature(NamedTuple):
    """What a grammar requires of one tool's arguments."""

    schema: Schema | None  # None allows any
    lark: str | None = None  # a grammar for the text of a custom tool's one parameter


class Lark:
    """Each method returns an expression, and adds the rules that it needs to `lines`."""

    def __init__(self, markers: Mapping[str, int]) -> None:
        self.lines: list[str] = []
        self._markers = markers
        self._marker = re.compile(f"({'|'.join(map(re.escape, markers)) or '(?!)'})")
        self._names: dict[tuple[str, str], str] = {}
        self._size = 0

    def rule(self, body: str) -> str:
        return self._add("rule", body)

    def terminal(self, body: str) -> str:
        """A regular expression, which the lexer matches as a whole."""
        return self._add("TERMINAL", body)

    def nested(self, grammar: str) -> str:
        """A whole Lark grammar, with rules of its own."""
        return self.rule("%lark {\n" + grammar + "\n}")

    def reserve(self) -> str:
        """The name of a rule that may refer to itself. `define` gives it its body."""
        self.lines.append("")
        return f"rule{len(self.lines) - 1}"

    def define(self, name: str, body: str) -> None:
        self.lines[int(name.removeprefix("rule"))] = f"{name}: {self.rule(body)}"

    def tag(self, text: str) -> str:
        """Literal markup, with the vocabulary's own token for each marker in it."""
        parts = self._marker.split(text)
        return " ".join(f"<[{self._markers[part]}]>" if i % 2 else quote(part) for i, part in enumerate(parts) if part)

    def json(self, schema: Schema, *, lenient: bool) -> str:
        """`lenient` ignores the keywords that no grammar can express, which agents' tools often have."""
        schema = map_schemas(schema, lambda part: _for_llguidance(check_properties(part)))
        return self.rule(f"%json {json.dumps({**schema, 'x-guidance': _JSON_OPTIONS | {'lenient': lenient}})}")

    def arguments(self, signature: Signature) -> str:
        """A tool's arguments as a JSON object."""
        if signature.schema is None:
            return self.json({"type": "object"}, lenient=True)
        objects = [_as_object(variant) for variant in object_variants(signature.schema)]
        schema = objects[0] if len(objects) == 1 else {"anyOf": objects}
        return self.json(standalone(schema, signature.schema), lenient=True)

    def _add(self, prefix: str, body: str) -> str:
        if (prefix, body) not in self._names:
            self._size += len(body)
            if self._size > MAX_GRAMMAR_CHARACTERS:
                raise RequestError(
                    f"The schemas make a grammar of more than {MAX_GRAMMAR_CHARACTERS >> 20} MiB. Give smaller ones."
                )
            self._names[prefix, body] = f"{prefix}{len(self.lines)}"
            self.lines.append(f"{self._names[prefix, body]}: {body}")
        return self._names[prefix, body]


def repeated(item: str, separator: str, many: bool) -> str:
    """One `item`, or with `many` one or more."""
    return f"{item} ({separator} {item})*" if many else item


def object_variants(schema: Schema) -> list[Variant]:
    """The ways in which a tool's arguments, which are always an object, can satisfy its schema."""
    variants = ValueSchema.of(schema).variants()
    variants = [variant for variant in variants if variant.types is None or "object" in variant.types] or variants
    for variant in variants:
        check_properties({"properties": variant.keys})
    return variants


def all_of(value: ValueSchema) -> Any:
    return value.schemas[0] if len(value.schemas) == 1 else {"allOf": [{}, *value.schemas]}


def _as_object(variant: Variant) -> dict[str, Any]:
    """One plain schema. If it names its keys, it allows no others unless it says so."""
    merged = {key: value for part in variant.parts for key, value in part.items()} | {"type": "object"}
    if "properties" not in merged:
        return merged
    properties = {key: all_of(variant.member(key)) for key in variant.keys}
    return {"additionalProperties": False} | merged | {"properties": properties, "required": list(variant.required)}


def _for_llguidance(schema: dict[str, Any]) -> dict[str, Any]:
    """The same schema, without the ways of pydantic and zod that llguidance would refuse or misread."""
    name, spelled_out = schema.get("format"), "pattern" in schema or "allOf" in schema
    if name in _FORMATS_OF_ANY_TEXT or (spelled_out and name not in _ENFORCED_FORMATS):
        schema.pop("format", None)  # zod names each check, such as `starts_with`, beside its pattern
    if schema.get("propertyNames") == {"type": "string"}:
        del schema["propertyNames"]
    if isinstance(choices := schema.get("anyOf"), list):
        schema["anyOf"] = [False if choice == NO_VALUE else choice for choice in choices]
    if schema.get("nullable") is True and (types := schema.get("type")):
        schema["type"] = [*types, "null"] if isinstance(types, list) else [types, "null"]
    return schema


def check_properties(schema: dict[str, Any]) -> dict[str, Any]:
    if isinstance(properties := schema.get("properties"), dict) and len(properties) > MAX_PROPERTIES:
        raise RequestError(
            f"A schema has an object of {len(properties):,} properties, and a reply can be held to {MAX_PROPERTIES:,} "
            "at most. Group them in nested objects."
        )
    return schema
