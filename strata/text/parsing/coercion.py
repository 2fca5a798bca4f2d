"""A call's arguments in the types that the tool's schema declares, and never typed by their looks alone."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

from strata.text.calls.cursor import Cursor
from strata.text.json_values import Number, Value, dump, parse
from strata.text.schema import Alternative, ValueSchema, type_name

_MAX_VARIANTS = 256  # of one value, or alternatives within alternatives would multiply at each level


def typed_arguments(written: Mapping[str, Value], shape: ValueSchema, *, bare: bool) -> Value:
    """A call's arguments with the types that the tool declares. If `bare`, each was written as text without quotes."""
    variants = _fitting(shape.known, written)
    arguments = {}
    for key, value in written.items():
        own = _known(variant.member(key) for variant in variants)
        if bare and isinstance(value, str) and not any(value in (variant.values or ()) for variant in own):
            value = _from_text(value, _types(own))
        arguments[key] = _typed(value, own)
    return arguments


def _typed(value: Value, variants: Sequence[Alternative]) -> Value:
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
        objects = _fitting(variants, value)
        return {key: _typed(member, _known(own.member(key) for own in objects)) for key, member in value.items()}
    return value


def _fitting(variants: Sequence[Alternative], members: Mapping[str, Value]) -> Sequence[Alternative]:
    """The alternatives that an object is meant as, going by its keys and its listed values."""
    if len(variants) > 1:
        variants = [variant for variant in variants if variant.fits(members)] or variants
    return variants[:_MAX_VARIANTS]


def _known(shapes: Iterable[ValueSchema]) -> list[Alternative]:
    return list(islice((variant for shape in dict.fromkeys(shapes) for variant in shape.known), _MAX_VARIANTS))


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
    if _is_json(text) or (types and text.strip() in ("None", "True", "False")):
        return value if not types or _is_one_of(value, types) else text
    return text


def _is_json(text: str) -> bool:
    try:
        parse(text)
    except ValueError:
        return False
    return True


def _types(variants: Sequence[Alternative]) -> set[str]:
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
