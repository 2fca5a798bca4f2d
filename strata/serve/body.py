"""From a request's bytes to checked fields. A null means the field's default, and every error names its field."""

import codecs
import contextlib
import functools
import re
import reprlib
from collections.abc import Callable
from typing import Annotated, Any, Self, TypeVar

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, model_validator
from pydantic_core import ValidationError, from_json

from strata.serve.config import MAX_BODY_VALUES
from strata.serve.encoding import Json
from strata.serve.errors import ApiError, invalid

T = TypeVar("T")

_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_HIGH, _LOW = rb"\\ud[89ab][0-9a-f]{2}", rb"\\ud[c-f][0-9a-f]{2}"
_LONE_SURROGATE = re.compile(rb"%b(?!%b)|%b(?<!%b%b)" % (_HIGH, _LOW, _LOW, _HIGH, _LOW), re.IGNORECASE)


def _refusing(*kinds: type, expected: str) -> BeforeValidator:
    def check(value: object) -> object:
        if isinstance(value, kinds):
            raise ValueError(f"give {expected}")
        return value

    return BeforeValidator(check)


Integer = Annotated[int, _refusing(bool, float, expected="a whole number")]
Number = Annotated[float, _refusing(bool, expected="a number"), Field(allow_inf_nan=False)]
Items = Annotated[list[T], Field(fail_fast=True)]


def text_as(convert: Callable[[str], object]) -> BeforeValidator:
    """For a field that may be a string in place of its full form."""
    return BeforeValidator(lambda value: convert(value) if isinstance(value, str) else value)


def aliased(*names: str, default: object = None) -> Any:
    """A field with several names, of which the first that is given counts."""
    return Field(default, validation_alias=AliasChoices(*names))


def parse_json(source: bytes) -> Any:
    """Half of a surrogate pair becomes U+FFFD: JavaScript leaves one wherever it cuts a string inside an emoji."""
    try:
        return from_json(source, allow_inf_nan=False)
    except ValueError as error:
        # With each escaped backslash spelled another way, every backslash that is left starts an escape.
        repaired, count = _LONE_SURROGATE.subn(rb"\\ufffd", source.replace(rb"\\", rb"\u005c"))
        if not count:
            raise error
    return from_json(repaired, allow_inf_nan=False)


def decoded(text: str) -> object:
    """Some clients encode a value as JSON twice."""
    with contextlib.suppress(ValueError):
        return parse_json(text.encode())
    return text


class Fields(BaseModel):
    """An object in a body. Keys that it has no field for are collected in the validation's context, a set."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    @classmethod
    @functools.cache
    def known_keys(cls) -> frozenset[str]:
        """Every name under which a field can be given."""
        aliases = {name: field.validation_alias for name, field in cls.model_fields.items()}
        names = (alias.choices if isinstance(alias, AliasChoices) else [name] for name, alias in aliases.items())
        return frozenset(str(name) for group in names for name in group)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: object, info: ValidationInfo) -> object:
        if not isinstance(given, dict):
            return given
        present = {key: value for key, value in given.items() if value is not None}
        if info.context is not None and cls.model_config.get("extra") != "allow":
            info.context.update(present.keys() - cls.known_keys())
        return present


class Body(Fields):
    """A whole request."""

    _extra_keys: frozenset[str] = frozenset()

    @classmethod
    def read(cls, body: bytes) -> Self:
        _check_values(body)
        body = body.removeprefix(codecs.BOM_UTF8)
        repaired = body.decode(errors="replace").encode()
        given = _json_object(repaired)
        cls._check_keys(given)
        extra_keys: set[str] = set()
        try:
            fields = cls.model_validate(given, context=extra_keys)
        except ValidationError as error:
            raise _first_error(error) if repaired == body else _not_utf8() from None
        if repaired != body and not fields._resends_broken_text():
            raise _not_utf8()
        fields._extra_keys = frozenset(extra_keys)
        return fields

    @property
    def extra_keys(self) -> frozenset[str]:
        """The keys, at any depth, that it has no field for."""
        return self._extra_keys

    @classmethod
    def _check_keys(cls, given: Json) -> None:
        """Refuse keys that this body has no field for and that would change the answer."""

    def _resends_broken_text(self) -> bool:
        """Whether the bytes that are not UTF-8 are only in earlier turns, which the client cannot edit."""
        return False


def _check_values(body: bytes) -> None:
    """A body of millions of tiny messages would take minutes and gigabytes to read, and slow every stream meanwhile."""
    at_most = body.count(b'"') // 2 + body.count(b"[") + body.count(b"{")
    if at_most > MAX_BODY_VALUES:  # count exactly only now, since that is slow and holds the GIL
        bare, strings = _STRING.subn(b"", body, MAX_BODY_VALUES + 1)
        if strings + bare.count(b"[") + bare.count(b"{") > MAX_BODY_VALUES:
            raise ApiError(413, f"The body has over {MAX_BODY_VALUES:,} strings, lists and objects. Send fewer.")


def _json_object(body: bytes) -> Json:
    try:
        given = parse_json(body)
    except ValueError as error:
        problem = "is nested over 200 levels deep" if "recursion" in str(error) else f"is not valid JSON ({error})"
        raise ApiError(400, f"The body {problem}. Send one JSON object, in UTF-8.") from None
    if not isinstance(given, dict):
        raise ApiError(400, f"The body is {reprlib.repr(given)}. Send a JSON object.")
    return given


def _not_utf8() -> ApiError:
    return ApiError(400, "The body is not valid JSON (it has bytes that are not UTF-8). Send it in UTF-8.")


def _first_error(error: ValidationError) -> ApiError:
    first = error.errors(include_url=False)[0]
    place = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"])[1:200]
    if first["type"] == "missing":
        return invalid(place, "is missing. Add it.")
    advice = "give an object" if first["type"] == "model_type" else first["msg"].removeprefix("Value error, ")
    return invalid(place, f"is {reprlib.repr(first['input'])}; {advice[0].lower()}{advice[1:]}.")
