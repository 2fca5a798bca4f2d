"""A model file's key-value pairs, with getters that check what the file stored."""

import reprlib
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import Enum
from typing import Any, Final, TypeVar, cast

from strata.errors import ModelError, one_line

T = TypeVar("T")
D = TypeVar("D")

_IS_VALID: dict[type, Callable[[Any], bool]] = {
    int: lambda value: type(value) is int,
    float: lambda value: type(value) in (int, float) and abs(value) <= sys.float_info.max,
    str: lambda value: isinstance(value, str),
    bool: lambda value: isinstance(value, int) and value in (0, 1),
}


class Required(Enum):
    REQUIRED = "required"


REQUIRED: Final = Required.REQUIRED
"""The default that makes a missing key an error."""


class Metadata(Mapping[str, Any]):
    """Read-only values by key: int, float, bool, str, or a list of one of those.

    Integers lose their stored width, and can be read as numbers. A getter returns `default` for a missing key,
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
        return self._get(key, default, "an integer", int)

    def number(self, key: str, default: float | D | Required = REQUIRED) -> float | D:
        return self._get(key, default, "a finite number", float)

    def string(self, key: str, default: str | D | Required = REQUIRED) -> str | D:
        return self._get(key, default, "a string", str)

    def flag(self, key: str, default: bool | D | Required = REQUIRED) -> bool | D:
        return self._get(key, default, "true or false", bool)

    def integers(self, key: str, default: list[int] | D | Required = REQUIRED) -> list[int] | D:
        return self._get(key, default, "a list of integers", int, many=True)

    def numbers(self, key: str, default: list[float] | D | Required = REQUIRED) -> list[float] | D:
        return self._get(key, default, "a list of finite numbers", float, many=True)

    def strings(self, key: str, default: list[str] | D | Required = REQUIRED) -> list[str] | D:
        return self._get(key, default, "a list of strings", str, many=True)

    def _get(self, key: str, default: T | Required, needed: str, kind: type, *, many: bool = False) -> T:
        if key in self._values:
            value, is_valid = self._values[key], _IS_VALID[kind]
            if many and isinstance(value, list | tuple) and all(map(is_valid, value)):
                return cast(T, list(map(kind, value)))
            if not many and is_valid(value):
                return cast(T, kind(value))
            problem = f"gives {key} as {reprlib.repr(value)}, where {needed} is needed"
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
