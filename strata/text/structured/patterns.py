"""Regular expressions in Lark's notation, which matches whole strings and has no anchors."""

import re

from llguidance import regex_to_lark

_REGEX_PART = re.compile(r"\\.|\[(?:\\.|[^\]\\])*+\]?|.", re.DOTALL)

# JSON Schema's common string formats
_DATE = r"\d{4}-((0[13578]|1[02])-(0[1-9]|[12]\d|3[01])|(0[469]|11)-(0[1-9]|[12]\d|30)|02-(0[1-9]|[12]\d))"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_HOST = r"[a-zA-Z0-9]([a-zA-Z0-9-]*[a-zA-Z0-9])?(\.[a-zA-Z0-9]([a-zA-Z0-9-]*[a-zA-Z0-9])?)*"
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "hostname": _HOST,
    "email": rf"[\w%+'-]+(\.[\w%+'-]+)*@{_HOST}",
}


def whole_match(pattern: str) -> str:
    """The strings that `pattern` matches from start to end."""
    return _as_lark(_without_anchors(pattern, elsewhere=""))


def any_match(pattern: str) -> str:
    """The strings in which `pattern` is found, which is what JSON Schema means by one."""
    return _as_lark(_without_anchors(pattern, elsewhere="(?s:.*)"))


def anchored(pattern: str) -> str:
    """A pattern for JSON Schema, which only the strings satisfy that `pattern` matches from start to end."""
    return f"^(?:{_without_anchors(pattern, elsewhere='')})$"


def _as_lark(pattern: str) -> str:
    return f"/(?:{regex_to_lark(pattern, 'dw')})/"


def _without_anchors(pattern: str, elsewhere: str) -> str:
    """Each alternative loses its ^ and $, and gains `elsewhere` at an end that has none."""
    variants: list[list[str]] = [[]]
    depth = 0
    for part in _REGEX_PART.findall(pattern):
        depth += {"(": 1, ")": -1}.get(part, 0)
        if part == "|" and not depth:
            variants.append([])
        else:
            variants[-1].append(part)
    wholes = []
    for parts in variants:
        parts = parts[1:] if parts[:1] == ["^"] else [elsewhere, *parts]
        parts = parts[:-1] if parts[-1:] == ["$"] else [*parts, elsewhere]
        wholes.append("".join(parts))
    return "|".join(wholes)
