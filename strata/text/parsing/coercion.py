"""Converts a call's arguments to the types that the tool's schema declares, so that a string "02134" stays one."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

from strata.text.calls.cursor import Cursor
from strata.text.json_values import Number, Value, dump, is_json
from strata.text.schema import ValueSchema, Variant, type_name

_MAX_VARIANTS = 256  # for one value; without a limit, nested alternatives multiply at each level


def typed_arguments(written: Mapping[str, Value], schema: ValueSchema, *, bare: bool) -> Value:
    """A call's arguments with the types that the tool declares. If `bare`, each was written as text without quotes."""
    variants = _matching(schema.known, written)
    arguments = {}
    for key, value in written.items():
        allowed = _known(variant.member(key) for variant in variants)
        if bare and isinstance(value, str) and not any(value in (variant.values or ()) for variant in allowed):
            value = _from_text(value, _types(allowed))
        arguments[key] = _typed(value, allowed)
    return arguments


def _typed(value: Value, variants: Sequence[Variant]) -> Value:
    """`value`, converted if its type is not declared and it reads as one that is: 5 for "5", or the reverse."""
    types = _types(variants)
    if isinstance(value, str) and types and "string" not in types:
        read = _from_text(value, types)
        value = read if _is_one_of(read, types) else value
    if not _is_one_of(value, types) and value is not None and "string" in types:
        return dump(value)
    if isinstance(value, Number) and "integer" in types and "number" not in types:
        return _as_integer(value) or value
    if isinstance(value, list):
        return [_typed(item, _known(variant.item(i) for variant in variants)) for i, item in enumerate(value)]
    if isinstance(value, dict):
        objects = _matching(variants, value)
        return {key: _typed(member, _known(each.member(key) for each in objects)) for key, member in value.items()}
    return value


def _matching(variants: Sequence[Variant], members: Mapping[str, Value]) -> Sequence[Variant]:
    """The variants that match an object's keys and enum values, or all of them if none does."""
    if len(variants) > 1:
        variants = [variant for variant in variants if variant.fits(members)] or variants
    return variants[:_MAX_VARIANTS]


def _known(schemas: Iterable[ValueSchema]) -> list[Variant]:
    return list(islice((variant for schema in dict.fromkeys(schemas) for variant in schema.known), _MAX_VARIANTS))


def _from_text(text: str, types: set[str]) -> Value:
    """A value without quotes: a string, unless it reads as another of `types`, or as JSON if none is declared."""
    cursor = Cursor(text)
    try:
        value = cursor.value()
    except ValueError:
        return text
    if text[cursor.at :].strip() or isinstance(value, str):
        return text
    if types and "string" not in types:
        return value
    # It may be a string, so nothing but exact JSON is taken for anything else. Templates write None for null, though.
    if is_json(text) or (types and text.strip() in ("None", "True", "False")):
        return value if not types or _is_one_of(value, types) else text
    return text


def _types(variants: Sequence[Variant]) -> set[str]:
    return {name for variant in variants for name in variant.types or ()}


def _is_one_of(value: Value, types: set[str]) -> bool:
    if isinstance(value, Number):
        return "number" in types or ("integer" in types and _as_integer(value) is not None)
    return type_name(value) in types


def _as_integer(number: Number) -> Number | None:
    if number.digits.lstrip("-").isdigit():
        return number
    value = float(number.digits)
    return Number(str(int(value))) if value.is_integer() and abs(value) < 2**53 else None
