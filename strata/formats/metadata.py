"""A model file's key-value pairs, with getters that check what the file stored."""

import math
import reprlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import Enum
from typing import Any, Final, TypeVar, cast

from strata.errors import ModelError, one_line

T = TypeVar("T")
D = TypeVar("D")


class Required(Enum):
    REQUIRED = "required"


REQUIRED: Final = Required.REQUIRED
"""The default that makes a missing key an error."""


class Metadata(Mapping[str, Any]):
    """Read-only values by key: int, float, bool, str, or a list of one of those.

    Stored widths are forgotten, and an integer serves as a number. A getter returns `default` for a missing key,
    and raises ModelError if there is no default or the value is of another kind.
    """

    def __init__(self, values: Mapping[str, Any], source: str) -> None:
        self._values = dict(values)
        self.source = source

    def __getitem__(self, key: str) -> Any:
        return self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def integer(self, key: str, default: int | D | Required = REQUIRED) -> int | D:
        return self._get(key, default, "an integer", _integer)

    def number(self, key: str, default: float | D | Required = REQUIRED) -> float | D:
        return self._get(key, default, "a finite number", _number)

    def string(self, key: str, default: str | D | Required = REQUIRED) -> str | D:
        return self._get(key, default, "a string", _string)

    def flag(self, key: str, default: bool | D | Required = REQUIRED) -> bool | D:
        return self._get(key, default, "true or false", _flag)

    def integers(self, key: str, default: list[int] | D | Required = REQUIRED) -> list[int] | D:
        return self._get(key, default, "a list of integers", _list_of(_integer))

    def numbers(self, key: str, default: list[float] | D | Required = REQUIRED) -> list[float] | D:
        return self._get(key, default, "a list of finite numbers", _list_of(_number))

    def strings(self, key: str, default: list[str] | D | Required = REQUIRED) -> list[str] | D:
        return self._get(key, default, "a list of strings", _list_of(_string))

    def _get(self, key: str, default: T | Required, kind: str, read: Callable[[Any], T]) -> T:
        if key in self._values:
            try:
                return read(self._values[key])
            except (TypeError, OverflowError):
                problem = f"gives {key} as {reprlib.repr(self._values[key])}, where {kind} is needed"
        elif isinstance(default, Required):
            problem = f"lacks the key {key}"
        else:
            return default
        raise ModelError(f"{self.source} {problem}. Download or convert the model again.")


def unsupported(metadata: Metadata, key: str, feature: str, remedy: str = "Use another model.") -> ModelError:
    """The error for a sound file whose `key` asks for a `feature` that Strata lacks."""
    return ModelError(
        f"{metadata.source} sets {one_line(key)} to {reprlib.repr(metadata[key])}, "
        f"and Strata does not support {feature}. {remedy}"
    )


def warn_of_unknown(keys: Sequence[str]) -> None:
    """Name keys that llama.cpp ignores too. Other converters write some, so they are no ground for a refusal."""
    if keys:
        warnings.warn(f"Strata does not know these keys of the model: {one_line(', '.join(keys))}.", stacklevel=1)


def _checked(value: Any, valid: bool) -> Any:
    if not valid:
        raise TypeError
    return value


def _integer(value: Any) -> int:
    return int(_checked(value, type(value) is int))


def _number(value: Any) -> float:
    return float(_checked(value, type(value) in (int, float) and math.isfinite(value)))


def _string(value: Any) -> str:
    return cast(str, _checked(value, isinstance(value, str)))


def _flag(value: Any) -> bool:
    return bool(_checked(value, isinstance(value, int) and value in (0, 1)))


def _list_of(read: Callable[[Any], T]) -> Callable[[Any], list[T]]:
    return lambda values: [read(value) for value in _checked(values, isinstance(values, list | tuple))]
