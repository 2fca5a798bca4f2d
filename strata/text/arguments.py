"""The values of a tool's arguments, typed by its JSON Schema and never by their looks alone."""

import json
from collections.abc import Mapping
from typing import Any

from pydantic_core import from_json

Schema = Mapping[str, Any]

_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_MAX_HOPS = 200  # of references and alternatives, which may form a cycle


def properties(schema: Schema) -> dict[str, Any]:
    found = schema.get("properties")
    return found if isinstance(found, dict) else {}


def branches(schema: object, root: Schema) -> list[Schema]:
    """`schema` and every schema that its references and alternatives lead to."""
    found = [schema]
    for branch in found:
        if isinstance(branch, dict) and len(found) < _MAX_HOPS:
            found.append(_follow(branch.get("$ref"), root))
            for key in ("anyOf", "oneOf", "allOf"):
                found += branch[key] if isinstance(branch.get(key), list) else []
    return [branch for branch in found if isinstance(branch, dict)]


def types_of(name: str, schema: Schema) -> set[str]:
    """The JSON types that the parameter `name` may have. Empty if the schema does not say."""
    types: set[str] = set()
    for branch in branches(properties(schema).get(name, schema.get("additionalProperties")), schema):
        declared = branch.get("type")
        types |= {kind for kind in (declared if isinstance(declared, list) else [declared]) if isinstance(kind, str)}
        types |= {_type_name(value) for value in listed_values(branch)}
    return types


def listed_values(schema: Schema) -> list[Any]:
    return [schema["const"]] if "const" in schema else schema["enum"] if isinstance(schema.get("enum"), list) else []


def from_text(text: str, types: set[str]) -> str:
    """JSON for a value that was written bare. It is a string unless it reads as another of `types`."""
    word = text.strip()
    word = _PYTHON_WORDS.get(word, word) if types and "string" not in types else word
    try:
        value = parse(word)
    except ValueError:
        return quote(text)
    kind = _type_name(value)
    if kind == "number" and "number" not in types and "integer" in types and value.is_integer():
        return str(int(value))
    fits = kind in types or (kind == "integer" and "number" in types) or "string" not in types
    return word if fits and kind != "string" else quote(text)


def from_value(source: str, types: set[str]) -> str:
    """JSON for a value that was written as JSON, but perhaps as 5 for "5" or the reverse. Raises ValueError."""
    value = parse(source)
    if isinstance(value, str):
        return source if "string" in types or not types else from_text(value, types)
    return source if value is None else from_text(source, types)


def parse(source: str) -> Any:
    """Strict JSON: no NaN, no number beyond a float, no lone surrogate. Raises ValueError."""
    value = from_json(source, allow_inf_nan=False)
    json.dumps(value, allow_nan=False)  # 1e999 is read as infinity, at any depth
    return value


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _type_name(value: object) -> str:
    return _NAMES.get(type(value), "null")


def _follow(reference: object, root: Schema) -> object:
    if not isinstance(reference, str) or not reference.startswith("#/"):
        return None
    target: object = root
    for step in reference[2:].split("/"):
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target
