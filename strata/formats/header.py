"""Parse and check the header of one GGUF file. Nothing in it is trusted until it is shown to fit the file."""

import math
import mmap
import reprlib
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from strata.errors import ModelError
from strata.formats.metadata import Metadata
from strata.quant.types import WeightType

# Far above any real model, and low enough that a corrupt count in a 50 GB file costs little time or memory.
_MAX_KEYS = 1 << 16
_MAX_TENSORS = 1 << 20
_MAX_ARRAY_ITEMS = 1 << 22
_MAX_STRING_BYTES = 1 << 26
_MAX_DIMENSION = 1 << 40
_MAX_AXES = 4
_FIRST_READ_BYTES, _MAX_READ_BYTES = 1 << 16, 1 << 28

_SCALAR_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")

_WEIGHT_TYPES = {weight_type.ggml_id: weight_type for weight_type in WeightType}
_OTHER_GGML_TYPES = {
    4: "Q4_2", 5: "Q4_3", 9: "Q8_1", 15: "Q8_K", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64",
    31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8", 36: "IQ4_NL_4_4", 37: "IQ4_NL_4_8", 38: "IQ4_NL_8_8",
    40: "NVFP4", 41: "Q1_0", 43: "F8_E4M3",
}  # fmt: skip


@dataclass(frozen=True, slots=True)
class TensorEntry:
    """One row of the tensor table. `shape` is outermost axis first; `offset` counts from the data section."""

    name: str
    type: WeightType
    shape: tuple[int, ...]
    offset: int

    @property
    def byte_shape(self) -> tuple[int, ...]:
        return (*self.shape[:-1], self.type.row_bytes(self.shape[-1]))

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.byte_shape)


@dataclass(frozen=True, slots=True)
class Header:
    metadata: Metadata
    entries: tuple[TensorEntry, ...]
    data_start: int


def parse_header(buffer: bytes | mmap.mmap, source: str) -> Header:
    """Read the header of the whole file in `buffer`. Every tensor that it returns lies inside the buffer."""
    return _Parser(buffer, len(buffer), source).header()


def read_header(first_bytes: Callable[[int], bytes], size: int, source: str) -> Header:
    """The header of a file of `size` bytes that is costly to read. `first_bytes(n)` returns up to n of them."""
    count = _FIRST_READ_BYTES
    while count <= _MAX_READ_BYTES:
        try:
            return _Parser(first_bytes(count), size, source).header()
        except _ReadMoreError:
            count *= 4
    raise ModelError(f"{source} is corrupt: its header is longer than {_MAX_READ_BYTES:,} bytes. Choose another file.")


class _ReadMoreError(Exception):
    """The buffer ends inside the header, but the file has more bytes."""


class _Parser:
    def __init__(self, buffer: bytes | mmap.mmap, size: int, source: str) -> None:
        self.buffer = buffer  # the start of a file of `size` bytes
        self.size = size
        self.source = source
        self.position = 0

    def header(self) -> Header:
        self.signature()
        tensor_count = self.count("tensors", _MAX_TENSORS)
        values: dict[str, Any] = {}
        for _ in range(self.count("keys", _MAX_KEYS)):
            key = self.name("key")
            if key in values:
                raise self.corrupt(f"the key {key} appears twice")
            values[key] = self.value(key)
        metadata = Metadata(values, self.source)

        alignment = metadata.integer("general.alignment", 32)
        if alignment <= 0 or alignment.bit_count() != 1:
            raise self.corrupt(f"its alignment is {alignment}, which is not a power of two")
        entries = tuple(self.entry() for _ in range(tensor_count))
        data_start = _round_up(self.position, alignment)
        self.check_layout(entries, data_start, alignment)
        return Header(metadata, entries, data_start)

    def signature(self) -> None:
        start = self.buffer[:32]
        if start.startswith(b"version https://git-lfs"):
            raise ModelError(f"{self.source} is a Git LFS pointer, not the model itself. Run `git lfs pull`.")
        if not b"GGUF".startswith(start[:4]):
            raise ModelError(
                f"{self.source} is not a GGUF file: it starts with {start[:8]!r}. "
                "Give a .gguf file or a checkpoint's folder, or download the file again."
            )
        _, version = self.unpack("4sI")
        if version not in (2, 3):
            found = "a big-endian GGUF file" if version in (2 << 24, 3 << 24) else f"GGUF version {version}"
            raise ModelError(
                f"{self.source} is {found}, and Strata reads little-endian versions 2 and 3. "
                "Download another copy, or convert the model again."
            )

    def value(self, key: str) -> Any:
        (kind,) = self.unpack("I")
        if kind != _ARRAY:
            return self.items(key, kind, 1)[0]
        (kind,) = self.unpack("I")
        return self.items(key, kind, self.count(f"items in {key}", _MAX_ARRAY_ITEMS))

    def items(self, key: str, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return self.strings(key, count)
        if kind in _SCALAR_CODES:
            return list(self.unpack(f"{count}{_SCALAR_CODES[kind]}"))
        raise self.corrupt(f"{key} is a nested array" if kind == _ARRAY else f"{key} has the unknown value type {kind}")

    def entry(self) -> TensorEntry:
        name = self.name("tensor name")
        (axes,) = self.unpack("I")
        if axes > _MAX_AXES:
            raise self.corrupt(f"tensor {name} has {axes} axes, and GGUF allows {_MAX_AXES}")
        *dimensions, type_id, offset = self.unpack(f"{axes}QIQ")
        shape = tuple(reversed(dimensions)) or (1,)
        if not all(0 < size <= _MAX_DIMENSION for size in shape):
            raise self.corrupt(f"tensor {name} has the impossible shape {list(shape)}")
        if type_id not in _WEIGHT_TYPES:
            raise ModelError(
                f"{self.source} stores tensor {name} as {_OTHER_GGML_TYPES.get(type_id, 'an unknown type')} "
                f"(type id {type_id}), which Strata does not read. "
                f"Choose a quantization made of {', '.join(WeightType.__members__)}."
            )
        weight_type = _WEIGHT_TYPES[type_id]
        if shape[-1] % weight_type.block_values:
            raise self.corrupt(
                f"tensor {name} has rows of {shape[-1]} values, "
                f"and {weight_type.name} needs a multiple of {weight_type.block_values}"
            )
        return TensorEntry(name, weight_type, shape, offset)

    def check_layout(self, entries: tuple[TensorEntry, ...], data_start: int, alignment: int) -> None:
        """Tensors must tile the data section, as ggml requires. That exposes a wrong shape, type or offset."""
        names: set[str] = set()
        end = 0
        for entry in sorted(entries, key=lambda entry: entry.offset):
            if entry.name in names:
                raise self.corrupt(f"tensor {entry.name} appears twice")
            if entry.offset < end:
                raise self.corrupt(f"tensor {entry.name} overlaps the tensor before it")
            if entry.offset != (expected := _round_up(end, alignment)):
                raise self.corrupt(f"tensor {entry.name} is at offset {entry.offset:,}, and belongs at {expected:,}")
            names.add(entry.name)
            end = entry.end
        if entries and data_start + end > self.size:
            raise self.truncated(f"its tensors need {data_start + end:,}")

    def name(self, what: str) -> str:
        """A string that is safe to quote in a one-line message."""
        (name,) = self.strings(f"a {what}", 1)
        if not (0 < len(name) <= 512 and name.isprintable()):
            raise self.corrupt(f"{reprlib.repr(name)} is not a valid {what}")
        return name

    def strings(self, what: str, count: int) -> list[str]:
        # Half a million tokens and merges pass through this loop, so it keeps its state in locals.
        buffer, position, size, read_length = self.buffer, self.position, len(self.buffer), _LENGTH.unpack_from
        strings = []
        for _ in range(count):
            start = position + _LENGTH.size
            length = read_length(buffer, position)[0] if start <= size else 0
            position = start + length
            if length > _MAX_STRING_BYTES:
                raise self.corrupt(f"{what} claims a string of {length:,} bytes")
            if position > size:
                raise self.overrun(position)
            try:
                strings.append(buffer[start:position].decode())
            except UnicodeDecodeError:
                raise self.corrupt(f"{what} is not valid UTF-8") from None
        self.position = position
        return strings

    def count(self, what: str, limit: int) -> int:
        count: int = self.unpack("Q")[0]
        if count > limit:
            raise self.corrupt(f"it claims {count:,} {what}, and the limit is {limit:,}")
        return count

    def unpack(self, codes: str) -> tuple[Any, ...]:
        layout = struct.Struct("<" + codes)
        start, self.position = self.position, self.position + layout.size
        if self.position > len(self.buffer):
            raise self.overrun(self.position)
        return layout.unpack_from(self.buffer, start)

    def corrupt(self, problem: str) -> ModelError:
        return ModelError(f"{self.source} is corrupt: {problem}. Download or convert it again.")

    def overrun(self, position: int) -> Exception:
        return _ReadMoreError() if position <= self.size else self.truncated("ends inside its header")

    def truncated(self, problem: str) -> ModelError:
        return ModelError(
            f"{self.source} is cut short: it has {self.size:,} bytes, and {problem}. Download or convert it again."
        )


def _round_up(size: int, alignment: int) -> int:
    return -(-size // alignment) * alignment
