"""Model files for the tests: the committed tiny families, and GGUF bytes built piece by piece, right or wrong."""

import json
import struct
from contextlib import contextmanager
from pathlib import Path

import pytest

from strata.errors import ModelError

FIXTURES = Path(__file__).parent.parent / "fixtures"
FAMILIES = ["gemma4", "gemma4-dense", "gpt-oss", "granitemoe", "llama", "qwen2", "qwen3", "qwen3moe", "qwen3next"]
U16, U32, I32, F32, STRING, ARRAY = 2, 4, 5, 6, 8, 9


@contextmanager
def refused(*phrases):
    """Expect a ModelError of one line, with a cause and a remedy, that has all the phrases."""
    with pytest.raises(ModelError) as caught:
        yield
    message = str(caught.value)
    assert message.isprintable() and message.endswith(".") and ". " in message
    assert all(str(phrase) in message for phrase in phrases), message


def text(value):
    data = value.encode() if isinstance(value, str) else value
    return struct.pack("<Q", len(data)) + data


def key(name, kind, payload):
    return text(name) + struct.pack("<I", kind) + payload


def entry(name, dimensions=(8,), type_id=0, offset=0):
    return text(name) + struct.pack(f"<I{len(dimensions)}QIQ", len(dimensions), *dimensions, type_id, offset)


def gguf_bytes(keys=(), entries=(), data=bytes(range(256)), alignment=32):
    header = struct.pack("<4sIQQ", b"GGUF", 3, len(entries), len(keys)) + b"".join([*keys, *entries])
    return header + bytes(-len(header) % alignment) + data


def shard_bytes(number, count, total, names):
    keys = [
        key("split.no", U16, struct.pack("<H", number - 1)),
        key("split.count", U16, struct.pack("<H", count)),
        key("split.tensors.count", I32, struct.pack("<i", total)),
    ]
    entries = [entry(name, offset=32 * index) for index, name in enumerate(names)]
    return gguf_bytes(keys, entries, bytes([number]) * 32 * len(names))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))
