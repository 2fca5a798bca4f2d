"""What a JSON Schema says of a value, once its references and alternatives are followed."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import count
from typing import Any
from urllib.parse import unquote

from strata.text.arguments import Schema, Value, dump, quote

_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_MAX_STEPS, _MAX_DEPTH = 10_000, 50  # in following the references and alternatives of one value
_COMBINATORS = ("$ref", "allOf", "anyOf", "oneOf")
_DEFINITIONS = ("$defs", "definitions")
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "dependentSchemas", *_DEFINITIONS)
_DATA = ("const", "enum", "default", "examples")


class TooComplex(Exception):
    """A schema's alternatives multiply past what can be listed."""


class Variant:
    """One way to satisfy a schema: all of `parts` at once, none of which refers on or offers a choice."""

    def __init__(self, parts: Sequence[Schema], root: Schema) -> None:
        self.parts = parts
        self._root = root
        self._members: dict[str | None, Shape] = {}

    @cached_property
    def types(self) -> set[str] | None:
        """The JSON types that it allows, or None if it does not say."""
        said = [{type_name(value) for value in self.values}] if self.values is not None else []
        for part in self.parts:
            declared = part["type"] if isinstance(part.get("type"), list) else [part.get("type")]
            if types := {name for name in declared if isinstance(name, str)}:
                said.append(types | {"null"} if part.get("nullable") is True else types)
        widened = [types | {"integer"} if "number" in types else types for types in said]
        return set.intersection(*widened) if widened else None

    @cached_property
    def values(self) -> list[Any] | None:
        """The only values that it allows, if it lists them."""
        lists = [[part["const"]] for part in self.parts if "const" in part] + self.each("enum", list)
        others = [set(map(quote, values)) for values in lists[1:]]
        return [value for value in lists[0] if all(quote(value) in other for other in others)] if lists else None

    @cached_property
    def required(self) -> dict[str, None]:
        """The keys that an object must have, as an ordered set."""
        return dict.fromkeys(key for keys in self.each("required", list) for key in keys if isinstance(key, str))

    @cached_property
    def keys(self) -> dict[str, None]:
        """The keys that it names, as an ordered set."""
        return dict.fromkeys(key for keys in self.each("properties", dict) for key in keys) | self.required

    def member(self, key: str | None) -> "Shape":
        """The shape of an object's member. None stands for every key that is not named."""
        key = key if key in self.keys else None
        if key not in self._members:
            named = [properties[key] for properties in self.each("properties", dict) if key in properties]
            self._members[key] = Shape(named or self.each("additionalProperties", dict), self._root)
        return self._members[key]

    def item(self, index: int) -> "Shape":
        """The shape of an array's item."""
        return self._first_items[index] if index < len(self._first_items) else self._other_items

    def each(self, keyword: str, kind: type) -> list[Any]:
        """What the parts give for `keyword`, where it is of the right kind."""
        return [part[keyword] for part in self.parts if type(part.get(keyword)) is kind]

    def fits(self, members: Mapping[str, Value]) -> bool:
        """Whether an object has its required keys, and a listed value wherever it lists any."""
        return all(key in members for key in self.required) and all(
            self.member(key).may_be(value) for key, value in members.items()
        )

    @cached_property
    def _first_items(self) -> list["Shape"]:
        tuples = self.each("prefixItems", list) + self.each("items", list)
        return [Shape([item], self._root) for item in tuples[0]] if tuples else []

    @cached_property
    def _other_items(self) -> "Shape":
        return Shape(self.each("items", dict), self._root)


class Shape:
    """A value that satisfies all of `schemas`, whose references point into `root`."""

    def __init__(self, schemas: Sequence[object], root: Schema) -> None:
        self.schemas = schemas
        self.root = root

    @classmethod
    def of(cls, schema: Schema) -> "Shape":
        return cls([schema], schema)

    def variants(self) -> list[Variant]:
        """Raises TooComplex."""
        if self._variants is None:
            raise TooComplex
        return self._variants

    @cached_property
    def known(self) -> list[Variant]:
        """The variants, or none if they are too many to list."""
        return self._variants or []

    def may_be(self, value: Value) -> bool:
        """False if the shape lists its values, and `value` is none of them, even as text."""
        return self._listed is None or (value if isinstance(value, str) else dump(value)).strip() in self._listed

    @cached_property
    def _listed(self) -> set[str] | None:
        if not self.known or any(variant.values is None for variant in self.known):
            return None
        values = [value for variant in self.known for value in variant.values or ()]
        return {value.strip() if isinstance(value, str) else quote(value) for value in values}

    @cached_property
    def _variants(self) -> list[Variant] | None:
        with contextlib.suppress(TooComplex):
            ways = _ways({"allOf": list(self.schemas)}, self.root, (), count())
            return [Variant(parts, self.root) for parts in ways]
        return None


def type_name(value: object) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def _ways(schema: object, root: Schema, path: tuple[int, ...], steps: Iterator[int]) -> list[list[Schema]]:
    """The lists of plain schemas, any one of which satisfies `schema`. A reference to itself says nothing."""
    if next(steps) > _MAX_STEPS or len(path) > _MAX_DEPTH:
        raise TooComplex
    if not isinstance(schema, Mapping) or id(schema) in path:
        return [[]]
    ways: list[list[Schema]] = [[{key: value for key, value in schema.items() if key not in _COMBINATORS}]]
    lists: dict[str, list[object]] = {
        key: schema[key] if isinstance(schema.get(key), list) else [] for key in _COMBINATORS
    }
    needed = [_follow(schema["$ref"], root)] if "$ref" in schema else []
    for choices in filter(None, [*([part] for part in needed + lists["allOf"]), lists["anyOf"], lists["oneOf"]]):
        options = [way for choice in choices for way in _ways(choice, root, (*path, id(schema)), steps)]
        if len(ways) * len(options) * (len(ways[0]) + len(options[0])) > 10 * _MAX_STEPS:
            raise TooComplex
        ways = [way + option for way in ways for option in options]
    return ways


def _follow(reference: object, root: Schema) -> object:
    """What a reference within the document points to, or None."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    target: object = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, Mapping) else None
    return target


def rewritten(schema: Any, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    """A copy of `schema` with `change` applied to it and to every schema within it."""
    if isinstance(schema, list):
        return [rewritten(item, change) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    copy = change(dict(schema))
    for key, value in copy.items():
        if key in _SCHEMAS_BY_NAME and isinstance(value, Mapping):
            copy[key] = {name: rewritten(member, change) for name, member in value.items()}
        elif key not in _DATA:
            copy[key] = rewritten(value, change)
    return copy


def standalone(schema: Schema, root: Schema) -> dict[str, Any]:
    """`schema` as a document of its own, with copies of the parts of `root` that it refers to."""
    names: dict[str, str] = {}
    targets: list[object] = []

    def rebased(part: dict[str, Any]) -> dict[str, Any]:
        if (target := _follow(reference := part.get("$ref"), root)) is not None:
            if reference not in names:
                names[str(reference)] = f"#/$defs/{len(targets)}"
                targets.append(target)
            part["$ref"] = names[str(reference)]
        return {key: value for key, value in part.items() if key not in (*_DEFINITIONS, "$id", "$schema")}

    copy: dict[str, Any] = rewritten(schema, rebased)
    definitions = {str(index): rewritten(target, rebased) for index, target in enumerate(targets)}  # `targets` grows
    return copy | {"$defs": definitions} if definitions else copy
