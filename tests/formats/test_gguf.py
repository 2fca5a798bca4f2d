import mmap
import os
import struct
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest

from strata.formats.gguf import ModelFile
from strata.formats.metadata import Metadata
from strata.mapping import release
from strata.quant.types import WeightType
from tests.formats.samples import (
    ARRAY,
    FAMILIES,
    FIXTURES,
    STRING,
    U32,
    entry,
    gguf_bytes,
    key,
    refused,
    shard_bytes,
    text,
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@pytest.fixture
def shards(tmp_path):
    paths = [tmp_path / f"model-{number:05}-of-00003.gguf" for number in (1, 2, 3)]
    for number, names in enumerate([[], ["a", "b"], ["c"]], 1):
        paths[number - 1].write_bytes(shard_bytes(number, 3, 3, names))
    return paths


@pytest.mark.parametrize("family", FAMILIES)
def test_agrees_with_the_gguf_package(family):
    path = FIXTURES / family / "model.gguf"
    model, reference = ModelFile.open(path), gguf.GGUFReader(path)
    fields = {name: field.contents() for name, field in reference.fields.items() if not name.startswith("GGUF.")}
    assert dict(model.metadata) == fields
    assert list(model.tensors) == [tensor.name for tensor in reference.tensors]
    for expected in reference.tensors:
        tensor = model.tensor(expected.name, tuple(expected.shape[::-1]))
        assert tensor.type.ggml_id == expected.tensor_type
        assert tensor.data.tobytes() == expected.data.tobytes()
        assert not tensor.data.flags.writeable


@pytest.mark.parametrize("weight_type", WeightType)
def test_every_type_is_viewed_as_rows_of_blocks(path, weight_type):
    row_bytes = 512 // weight_type.block_values * weight_type.block_bytes
    path.write_bytes(gguf_bytes([], [entry("w", (512, 3, 2), weight_type.ggml_id)], bytes(6 * row_bytes)))
    tensor = ModelFile.open(path).tensor("w")
    assert (tensor.type, tensor.shape, tensor.data.shape) == (weight_type, (2, 3, 512), (2, 3, row_bytes))


@pytest.mark.parametrize(("kind", "code"), [*enumerate("BbHhIi"), (10, "Q"), (11, "q")])
def test_integers_of_any_width(path, kind, code):
    many = struct.pack(f"<IQ2{code}", kind, 2, 7, 9)
    path.write_bytes(gguf_bytes([key("one", kind, struct.pack(f"<{code}", 7)), key("many", ARRAY, many)]))
    metadata = ModelFile.open(path).metadata
    assert (metadata.integer("one"), metadata.number("one"), metadata.integers("many")) == (7, 7.0, [7, 9])


def test_a_file_chooses_its_alignment(path):
    keys = [key("general.alignment", U32, struct.pack("<I", 128))]
    path.write_bytes(gguf_bytes(keys, [entry("a"), entry("b", offset=128)], alignment=128))
    assert ModelFile.open(path).tensor("b").data.tolist() == list(range(128, 160))


def test_defaults_stand_in_only_for_missing_keys():
    metadata = Metadata({"on": True, "name": "x"}, "m.gguf")
    assert (metadata.flag("on", False), metadata.integer("absent", 3), metadata.string("absent", None)) == (
        True,
        3,
        None,
    )
    with refused("m.gguf", "absent"):
        metadata.integer("absent")
    with refused("m.gguf", "name", "an integer"):
        metadata.integer("name", 3)


@pytest.mark.parametrize(
    ("getter", "value"),
    [
        ("integer", True),
        ("integer", 1.5),
        ("integer", [1]),
        ("number", float("nan")),
        ("flag", 2),
        ("string", 1),
        ("strings", "a\nb"),
        ("integers", [1, "2"]),
        ("numbers", [float("inf")]),
    ],
)
def test_a_value_of_another_kind_is_refused(getter, value):
    with refused("m.gguf", "the.key"):
        getattr(Metadata({"the.key": value}, "m.gguf"), getter)("the.key")


def test_a_missing_or_misshapen_tensor_is_refused(path):
    path.write_bytes(gguf_bytes([], [entry("w", (8, 2))]))
    with refused(path, "lacks the tensor v"):
        ModelFile.open(path).tensor("v")
    with refused(path, "[2, 8]", "[8, 2]"):
        ModelFile.open(path).tensor("w", (8, 2))


GOOD = gguf_bytes([key("name", STRING, text("tiny"))], [entry("w", (64,))])
DEFECTS = {
    "is empty": b"",
    "ends inside its header": GOOD[:40],
    "its tensors need": GOOD[:-1],
    "not a GGUF file": b"<!DOCTYPE html>\n",
    "Git LFS": b"version https://git-lfs.github.com/spec/v1\n",
    "big-endian": b"GGUF\0\0\0\3" + GOOD[8:],
    "version 1": b"GGUF\1\0\0\0" + GOOD[8:],
    f"{2**60:,} tensors": GOOD[:8] + struct.pack("<Q", 2**60) + GOOD[16:],
    f"{2**60:,} keys": GOOD[:16] + struct.pack("<Q", 2**60) + GOOD[24:],
    f"{2**40:,} items in k": gguf_bytes([key("k", ARRAY, struct.pack("<IQ", U32, 2**40))]),
    f"string of {2**63:,} bytes": gguf_bytes([key("k", STRING, struct.pack("<Q", 2**63))]),
    "k is a nested array": gguf_bytes([key("k", ARRAY, struct.pack("<IQ", ARRAY, 1))]),
    "unknown value type 13": gguf_bytes([key("k", 13, b"")]),
    "k is not valid UTF-8": gguf_bytes([key("k", STRING, text(b"\xff"))]),
    "not a valid key": gguf_bytes([key("a\nb", STRING, text(""))]),
    "key k appears twice": gguf_bytes([key("k", STRING, text(""))] * 2),
    "alignment is 0": gguf_bytes([key("general.alignment", U32, struct.pack("<I", 0))]),
    "alignment is 24": gguf_bytes([key("general.alignment", U32, struct.pack("<I", 24))]),
    "w as IQ4_NL_4_4 (type id 36)": gguf_bytes([], [entry("w", type_id=36)]),
    "w as an unknown type (type id 9999)": gguf_bytes([], [entry("w", type_id=9999)]),
    "5 axes": gguf_bytes([], [entry("w", (1,) * 5)]),
    "impossible shape [0, 8]": gguf_bytes([], [entry("w", (8, 0))]),
    f"impossible shape [{2**62}]": gguf_bytes([], [entry("w", (2**62,))]),
    "multiple of 32": gguf_bytes([], [entry("w", (48,), 8)]),
    "b overlaps": gguf_bytes([], [entry("a", (16,)), entry("b", offset=32)]),
    "b is at offset 40": gguf_bytes([], [entry("a"), entry("b", offset=40)]),
    "tensor a appears twice": gguf_bytes([], [entry("a"), entry("a", offset=32)]),
    "-00002-of-00003.gguf": shard_bytes(2, 3, 3, ["a"]),
}


@pytest.mark.parametrize("cause", DEFECTS)
def test_a_defect_is_named(path, cause):
    path.write_bytes(DEFECTS[cause])
    with refused(path, cause):
        ModelFile.open(path)


@pytest.mark.parametrize(
    ("make", "cause"), [(Path.mkdir, "a folder"), (os.mkfifo, "not a regular file"), (Path.exists, "No such file")]
)
def test_only_files_are_opened(path, make, cause):
    make(path)
    with refused(path, cause):
        ModelFile.open(path)


def test_an_unreadable_file_is_named(path, monkeypatch):
    def deny(*args):
        raise PermissionError(13, "Permission denied")

    path.write_bytes(GOOD)
    with monkeypatch.context() as patch, refused(path, "Permission denied"):
        patch.setattr(Path, "open", deny)  # a mode of 000 does not stop root
        ModelFile.open(path)


@pytest.mark.parametrize("start", range(3))
def test_any_shard_opens_the_whole_model(shards, start):
    model = ModelFile.open(shards[start])
    assert model.paths == tuple(shards)
    assert model.metadata.integer("split.no") == 0
    assert {name: tensor.data[0] for name, tensor in model.tensors.items()} == {"a": 2, "b": 2, "c": 3}


SHARD_DEFECTS = {
    "is missing": None,
    "is empty": b"",
    "cut short": shard_bytes(2, 3, 3, ["a", "b"])[:-1],
    "not a GGUF file": b"junk" * 20,
    "holds a whole model": GOOD,
    "holds shard 3 of 3": shard_bytes(3, 3, 3, ["c"]),
    "a model of 9 tensors": shard_bytes(2, 3, 9, ["a", "b"]),
    "both hold tensor c": shard_bytes(2, 3, 3, ["a", "c"]),
}


@pytest.mark.parametrize("start", [0, 2])
@pytest.mark.parametrize("cause", SHARD_DEFECTS)
def test_the_shard_at_fault_is_named(shards, start, cause):
    shards[1].unlink()
    if SHARD_DEFECTS[cause] is not None:
        shards[1].write_bytes(SHARD_DEFECTS[cause])
    with refused(shards[1].name, cause):
        ModelFile.open(shards[start])


def test_a_foreign_first_shard_is_outvoted(shards):
    shards[0].write_bytes(shard_bytes(1, 3, 9, []))
    with refused(f"{shards[0]} belongs to"):
        ModelFile.open(shards[0])


def test_shards_must_add_up(shards):
    shards[1].write_bytes(shard_bytes(2, 3, 3, ["a"]))
    with refused("hold 2 tensors", "has 3"):
        ModelFile.open(shards[0])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_release_drops_only_the_given_pages(path):
    def resident_mib():
        mapping = Path("/proc/self/smaps").read_text().partition(str(path))[2]
        return round(int(mapping.partition("Rss:")[2].split()[0]) / 1024)

    path.write_bytes(gguf_bytes([], [entry("w", (1 << 21, 2))], b"\7" * (16 << 20)))
    tensor = ModelFile.open(path).tensor("w")
    assert (tensor.data.min(), resident_mib()) == (7, 16)
    release(tensor[1].data)
    assert 6 <= resident_mib() <= 8  # a huge page may go whole
    assert tensor.data.min() == 7


def test_release_leaves_other_memory_alone():
    for data in (np.empty(1 << 16, np.uint8), np.frombuffer(mmap.mmap(-1, 1 << 16, mmap.MAP_PRIVATE), np.uint8)):
        data[:] = 7
        release(data)
        assert data.min() == 7
