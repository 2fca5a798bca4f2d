"""JSON values for tools' arguments: strict parsing, and numbers kept exactly as the model wrote them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json

Schema = Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Number:
    """A JSON number as it was written, so that no digit is lost and 1.10 can still become the string "1.10"."""

    digits: str


Value = None | bool | str | Number | list["Value"] | dict[str, "Value"]


def parse(source: str) -> Any:
    """Strict JSON: no NaN, no number beyond a float, no lone surrogate. Raises ValueError."""
    value = from_json(source, allow_inf_nan=False)
    json.dumps(value, allow_nan=False)  # 1e999 is read as infinity, at any depth
    return value


def is_json(source: str) -> bool:
    try:
        parse(source)
    except ValueError:
        return False
    return True


def dump(value: Value) -> str:
    """Compact JSON."""
    match value:
        case Number():
            return value.digits
        case list():
            return f"[{','.join(map(dump, value))}]"
        case dict():
            return "{" + ",".join(f"{quote(key)}:{dump(member)}" for key, member in value.items()) + "}"
        case _:
            return quote(value)


def quote(value: object) -> str:
    """JSON in the layout that chat templates use."""
    return json.dumps(value, ensure_ascii=False)
