"""JSON and server-sent events as bytes. A float is written with the digits that read back as the same float."""

import secrets
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response

from strata.serve.config import MAX_ANSWERS

Json = dict[str, Any]

_PIECE_ITEMS = 64
_PIECE_DEPTH = 4  # a reply's long lists lie no deeper than choices[i].logprobs.content


def json_response(body: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(b"".join(_pieces(body)), status, headers, "application/json")


def data_frame(data: object) -> bytes:
    return b"data: %b\n\n" % _encoded(data)


def typed_frame(data: Json) -> bytes:
    """An event that is named after its `type`."""
    return b"event: %b\n%b" % (data["type"].encode(), data_frame(data))


def _pieces(value: object, depth: int = 0) -> Iterator[bytes]:
    """The JSON of a value, a little at a time. The encoder holds Python's lock, which other threads get in between."""
    if isinstance(value, list) and len(value) > (_PIECE_ITEMS if depth > 1 else MAX_ANSWERS):
        for start in range(0, len(value), _PIECE_ITEMS):
            yield (b"," if start else b"[") + _encoded(value[start : start + _PIECE_ITEMS])[1:-1]
        yield b"]"
    elif isinstance(value, list) and value and depth < _PIECE_DEPTH:
        for index, item in enumerate(value):
            yield b"," if index else b"["
            yield from _pieces(item, depth + 1)
        yield b"]"
    elif isinstance(value, dict) and value and depth < _PIECE_DEPTH:
        for index, (key, item) in enumerate(value.items()):
            yield (b"," if index else b"{") + _encoded(str(key)) + b":"
            yield from _pieces(item, depth + 1)
        yield b"}"
    else:
        yield _encoded(value)


def _encoded(value: object) -> bytes:
    """A reply may repeat a client's 1e999, and JSON has no word for infinity."""
    return to_json(value, inf_nan_mode="null")


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)
