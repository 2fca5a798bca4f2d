"""JSON, whole and in streams, as bytes. A float is written with the digits that read back as the same float."""

import secrets
import time
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response

from strata.serve.config import MAX_ANSWERS

Json = dict[str, Any]

_LINE_BREAKS = {chr(code).encode(): rb"\u%04x" % code for code in (0x85, 0x2028, 0x2029)}
_CHUNK_ITEMS = 64
_CHUNK_DEPTH = 4  # a reply's long lists lie no deeper than choices[i].logprobs.content


def json_response(body: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(b"".join(_chunks(body)), status, headers, "application/json")


def sse_data(data: object) -> bytes:
    return b"data: %b\n\n" % _on_one_line(data)


def sse_event(data: Json) -> bytes:
    """An event that is named after its `type`."""
    return b"event: %b\n%b" % (data["type"].encode(), sse_data(data))


def json_line(data: object) -> bytes:
    return _on_one_line(data) + b"\n"


def _on_one_line(data: object) -> bytes:
    """JSON allows Unicode's own line breaks in a string, but clients that use httpx split a stream at them."""
    line = _encoded(data)
    for raw, escaped in _LINE_BREAKS.items():
        line = line.replace(raw, escaped)
    return line


def _chunks(value: object, depth: int = 0) -> Iterator[bytes]:
    """The JSON of a value, a little at a time. The encoder holds the GIL, so this lets other threads run."""
    if isinstance(value, Iterator):  # its items are made one at a time, so they need not all be in memory
        yield b"["
        for index, item in enumerate(value):
            yield (b"," if index else b"") + _encoded(item)
        yield b"]"
    elif isinstance(value, list) and len(value) > (_CHUNK_ITEMS if depth > 1 else MAX_ANSWERS):
        for start in range(0, len(value), _CHUNK_ITEMS):
            yield (b"," if start else b"[") + _encoded(value[start : start + _CHUNK_ITEMS])[1:-1]
        yield b"]"
    elif isinstance(value, list) and value and depth < _CHUNK_DEPTH:
        for index, item in enumerate(value):
            yield b"," if index else b"["
            yield from _chunks(item, depth + 1)
        yield b"]"
    elif isinstance(value, dict) and value and depth < _CHUNK_DEPTH:
        for index, (key, item) in enumerate(value.items()):
            yield (b"," if index else b"{") + _encoded(str(key)) + b":"
            yield from _chunks(item, depth + 1)
        yield b"}"
    else:
        yield _encoded(value)


def _encoded(value: object) -> bytes:
    """A reply may repeat a client's 1e999, and JSON has no word for infinity."""
    return to_json(value, inf_nan_mode="null")


def timestamp(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)
