"""However a GGUF file is damaged, opening it gives a sound model or one line of explanation."""

import math
import struct
import tempfile
import tracemalloc
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from strata.errors import ModelError
from strata.formats.gguf import ModelFile
from tests.formats.samples import ARRAY, F32, I32, STRING, U16, U32, entry, gguf_bytes, key, text

DATA = bytes(range(256)) + bytes(18)
MODEL = gguf_bytes(
    [
        key("general.alignment", U32, struct.pack("<I", 32)),
        key("split.count", U16, struct.pack("<H", 0)),
        key("name", STRING, text("tiny")),
        key("scale", F32, struct.pack("<f", 0.5)),
        key("tokens", ARRAY, struct.pack("<IQ", STRING, 2) + text("a") + text("é")),
        key("types", ARRAY, struct.pack("<IQ2i", I32, 2, 1, 3)),
    ],
    [entry("norm"), entry("experts", (32, 3, 2), 8, offset=32), entry("head", (64, 1), 42, offset=256)],
    DATA,
)

extremes = st.sampled_from([0, 1, 2**22, 2**26, 2**31, 2**32 - 1, 2**40, 2**63, 2**64 - 1])
patches = st.binary(max_size=8) | extremes.map(lambda number: number.to_bytes(8, "little"))
splices = st.tuples(st.integers(0, len(MODEL) - len(DATA)), patches, st.none() | st.integers(0, 8))


def open_bytes(data):
    """The model, or None if it was refused properly."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.gguf")
        path.write_bytes(data)
        tracemalloc.start()
        try:
            return ModelFile.open(path)
        except ModelError as error:
            assert str(error).startswith(str(path)) and str(error).isprintable()
            return None
        finally:
            _, peak = tracemalloc.get_traced_memory()
            tracemalloc.stop()
            assert peak < 1 << 20


@settings(max_examples=500, deadline=None)
@given(st.lists(splices, min_size=1, max_size=3))
def test_a_damaged_header_is_refused_or_consistent(edits):
    data = bytearray(MODEL)
    for start, patch, removed in edits:
        data[start : start + (len(patch) if removed is None else removed)] = patch
    if model := open_bytes(data):
        assert sum(tensor.data.size for tensor in model.tensors.values()) <= len(data)
        for tensor in model.tensors.values():
            assert tensor.data.size * tensor.type.block_values == math.prod(tensor.shape) * tensor.type.block_bytes > 0
            assert tensor.data.tobytes() in data


def test_every_cut_is_refused():
    assert [size for size in range(len(MODEL) + 1) if open_bytes(MODEL[:size])] == [len(MODEL)]
