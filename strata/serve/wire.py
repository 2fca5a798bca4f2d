"""JSON and server-sent events as bytes. A float is written with the digits that read back as the same float."""

import secrets
from collections.abc import Mapping
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response

Json = dict[str, Any]


def json_response(body: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_encoded(body), status, headers, "application/json")


def data_frame(data: object) -> bytes:
    return b"data: %b\n\n" % _encoded(data)


def typed_frame(data: Json) -> bytes:
    """An event that is named after its `type`."""
    return b"event: %b\n%b" % (data["type"].encode(), data_frame(data))


def _encoded(value: object) -> bytes:
    """A reply may repeat a client's 1e999, and JSON has no word for infinity."""
    return to_json(value, inf_nan_mode="null")


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)
