"""What a JSON Schema says of a value, once its references and alternatives are followed."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from strata.text.json_values import Schema, Value, dump, quote

NO_VALUE: Schema = {"not": {}}  # zod 3 writes `undefined` so, as one of an `anyOf`

_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_MAX_STEPS, _MAX_DEPTH = 200_000, 50  # in following the references and alternatives of one schema
_COMBINATORS = ("$ref", "allOf", "anyOf", "oneOf")
_DEFINITIONS = ("$defs", "definitions")
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "dependentSchemas", *_DEFINITIONS)
_STRING_KEYWORDS = ("pattern", "minLength", "maxLength")
_DATA = ("const", "enum", "default", "examples")


class TooComplex(Exception):
    """A schema's alternatives multiply past what can be listed."""


class _Document:
    """A whole schema, in which each reference is followed once, and with a bound on the work of all of them."""

    def __init__(self, root: Schema) -> None:
        self.root = root
        self._value_schemas: dict[tuple[int, ...], ValueSchema] = {}
        self._steps_left = _MAX_STEPS

    def value_schema(self, schemas: Sequence[object]) -> "ValueSchema":
        key = tuple(map(id, schemas))
        if key not in self._value_schemas:
            self._value_schemas[key] = ValueSchema(schemas, self)
        return self._value_schemas[key]

    def expand(self, schema: object, path: tuple[int, ...] = ()) -> list[list[Schema]]:
        """`schema` as an OR of ANDs of schemas without combinators. A circular reference allows anything."""
        if not isinstance(schema, Mapping) or id(schema) in path:
            return [[]]
        self._spend(len(schema) + 1)
        if len(path) > _MAX_DEPTH:
            raise TooComplex
        ways: list[list[Schema]] = [[{key: value for key, value in schema.items() if key not in _COMBINATORS}]]
        lists = {key: value for key, value in schema.items() if isinstance(value, list)}
        all_of, any_of, one_of = (lists.get(key, []) for key in ("allOf", "anyOf", "oneOf"))
        any_of = [choice for choice in any_of if choice != NO_VALUE]
        target = [_follow(schema["$ref"], self.root)] if "$ref" in schema else []
        for choices in filter(None, [*([part] for part in target + all_of), any_of, one_of]):
            options = [way for choice in choices for way in self.expand(choice, (*path, id(schema)))]
            self._spend(len(options) * sum(map(len, ways)) + len(ways) * sum(map(len, options)) + len(options))
            ways = [way + option for way in ways for option in options]
        return ways

    def _spend(self, steps: int) -> None:
        self._steps_left -= steps
        if self._steps_left < 0:
            raise TooComplex


class Variant:
    """One way to satisfy a schema: all of `parts` at once, none of which has $ref, allOf, anyOf or oneOf."""

    def __init__(self, parts: Sequence[Schema], document: _Document) -> None:
        self.parts = parts
        self._document = document

    @cached_property
    def types(self) -> set[str] | None:
        """The JSON types that it allows, or None if it does not say."""
        stated = [{type_name(value) for value in self.values}] if self.values is not None else []
        for part in self.parts:
            declared = part["type"] if isinstance(part.get("type"), list) else [part.get("type")]
            if types := {name.lower() for name in declared if isinstance(name, str)}:
                stated.append(types | {"null"} if part.get("nullable") is True else types)
        if not stated and any(keyword in part for part in self.parts for keyword in _STRING_KEYWORDS):
            return {"string"}
        widened = [types | {"integer"} if "number" in types else types for types in stated]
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

    def member(self, key: str | None) -> "ValueSchema":
        """The schema of an object's member. None stands for every key that is not named."""
        named = [properties[key] for properties in self.each("properties", dict) if key in properties]
        return self._document.value_schema(named or self._other_members)

    @cached_property
    def _other_members(self) -> list[Schema]:
        """Every patternProperties schema counts for every key, since a client's regex could take unbounded time."""
        additional = self.each("additionalProperties", dict)
        by_pattern = [schema for schemas in self.each("patternProperties", dict) for schema in schemas.values()]
        return [{"anyOf": by_pattern + additional}] if by_pattern else additional

    def item(self, index: int) -> "ValueSchema":
        """The schema of an array's item."""
        tuples = self.each("prefixItems", list) + self.each("items", list)
        return self._document.value_schema(
            [items[index] for items in tuples if index < len(items)] or self.each("items", dict)
        )

    def each(self, keyword: str, kind: type) -> list[Any]:
        """What the parts give for `keyword`, where it is of the right kind."""
        return [part[keyword] for part in self.parts if type(part.get(keyword)) is kind]

    def fits(self, members: Mapping[str, Value]) -> bool:
        """Whether an object with `members` has the required keys, and an allowed value for each enum."""
        if (self.types is not None and "object" not in self.types) or any(key not in members for key in self.required):
            return False
        return all(self.member(key).may_be(value) for key, value in members.items() if key in self.keys)


class ValueSchema:
    """A value that satisfies all of `schemas`, whose references point into `root`."""

    def __init__(self, schemas: Sequence[object], document: _Document) -> None:
        self.schemas = schemas
        self.root = document.root
        self._document = document

    @staticmethod
    def of(schema: Schema) -> "ValueSchema":
        return _Document(schema).value_schema([schema])

    def variants(self) -> list[Variant]:
        """All the ways to satisfy the schema. Raises TooComplex if they are too many to list."""
        if not self.known:
            raise TooComplex
        return self.known

    @cached_property
    def known(self) -> list[Variant]:
        """The variants, or none if they are too many to list."""
        try:
            return [Variant(parts, self._document) for parts in self._document.expand({"allOf": list(self.schemas)})]
        except TooComplex:
            return []

    def may_be(self, value: Value) -> bool:
        """False if the schema is an enum, and `value` is none of them, even as text."""
        return self._listed is None or (value if isinstance(value, str) else dump(value)).strip() in self._listed

    @cached_property
    def _listed(self) -> set[str] | None:
        if not self.known or any(variant.values is None for variant in self.known):
            return None
        values = [value for variant in self.known for value in variant.values or ()]
        return {value.strip() if isinstance(value, str) else quote(value) for value in values}


def type_name(value: object) -> str:
    return _TYPE_NAMES.get(type(value), "null")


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


def map_schemas(schema: Any, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    """A copy of `schema` with `change` applied to it and to every schema within it."""
    if isinstance(schema, list):
        return [map_schemas(item, change) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    copy = change(dict(schema))
    for key, value in copy.items():
        if key in _SCHEMAS_BY_NAME and isinstance(value, Mapping):
            copy[key] = {name: map_schemas(member, change) for name, member in value.items()}
        elif key not in _DATA:
            copy[key] = map_schemas(value, change)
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

    copy: dict[str, Any] = map_schemas(schema, rebased)
    definitions = {str(index): map_schemas(target, rebased) for index, target in enumerate(targets)}  # `targets` grows
    return copy | {"$defs": definitions} if definitions else copy
