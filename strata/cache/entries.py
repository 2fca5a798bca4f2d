"""The files of the prefix cache on disk. Each is a safetensors file with one page, or with one sequence's state.

A tensor is one of the arrays that the model's parts declare (ops/state.py), and is named PART.ARRAY, with the parts
numbered in the order of the layers. A draft head's come last. The metadata are:

    format, version   "strata-prefix" and VERSION
    key               what the entry is for (see disk.py), so that a file cannot stand in for another
    replay            of a state: the accepted drafts that its matrices still lack (see `Span`)
    checksum          the SHA-256 of the whole file, with zeros in place of these digits

The safetensors library is not used here. It copies the tensors while it holds the GIL, which would stall the engine's
steps, and reads through a map, so that a file that is cut short meanwhile would end the process.
"""

import hashlib
import json
import os
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from strata.cache.prefix import Bytes
from strata.cpu.deltanet import delta
from strata.cpu.workers import Workers
from strata.ops import Capacity, DeltaNet, Network, Span
from strata.ops.state import Scope

VERSION = 1
"""Raise it whenever a part's arrays change their meaning. It is in every key, so no other version's file is found."""

Tensors = dict[str, dict[str, Any]]  # as a safetensors header lists them

_FORMAT = "strata-prefix"
_DTYPES = {"float32": "F32", "int8": "I8"}
_BLANK = b"0" * 64
_CHECKSUM_AT = 8 + len('{"__metadata__":{"checksum":"')
_MOST_HEADER_BYTES = 1 << 20


class DamagedEntryError(Exception):
    """A file is not what was written under its key."""


@dataclass(frozen=True, slots=True)
class Entry:
    tensors: Tensors
    data: Bytes
    replay: int = 0

    @classmethod
    def read(cls, file: BinaryIO, key: str) -> "Entry":
        head = file.read(8)
        head += file.read(min(int.from_bytes(head, "little"), _MOST_HEADER_BYTES))
        try:
            tensors = json.loads(head[8:])
            metadata = tensors.pop("__metadata__")
            size = max((tensor["data_offsets"][1] for tensor in tensors.values()), default=0)
            expected = (metadata["format"], metadata["version"], metadata["key"]) == (_FORMAT, str(VERSION), key)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise DamagedEntryError from error
        if not (expected and size == os.fstat(file.fileno()).st_size - len(head)):
            raise DamagedEntryError
        data = np.empty(int(size), np.uint8)
        file.readinto(data)  # type: ignore[attr-defined]
        if head != _sealed(head, data):
            raise DamagedEntryError
        return cls(tensors, data, int(metadata["replay"]))

    def write(self, file: BinaryIO, key: str) -> None:
        metadata = {"checksum": _BLANK.decode(), "format": _FORMAT, "version": str(VERSION), "key": key}
        header = {"__metadata__": metadata | {"replay": str(self.replay)}} | self.tensors
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        file.write(_sealed(len(text).to_bytes(8, "little") + text, self.data))
        file.write(self.data.data)

    def arrays(self) -> dict[str, NDArray[Any]]:
        """Views of `data`."""
        dtypes = {code: name for name, code in _DTYPES.items()}
        return {
            name: self.data[slice(*tensor["data_offsets"])].view(dtypes[tensor["dtype"]]).reshape(tensor["shape"])
            for name, tensor in self.tensors.items()
        }


class Layout:
    """The bytes of this engine's pages, or of its states. With another `--spec` or draft head, they are others."""

    def __init__(self, network: Network, scope: Scope, capacity: Capacity) -> None:
        self.tensors: Tensors = {}
        self.size = 0
        self._drafts = capacity.drafts
        self._numbers = {part: number for number, part in enumerate(network.inventory.stateful)}
        self._rings: set[str] = set()
        self._of_draft_head: set[str] = set()
        for part, array_name, array in network.inventory.state(scope, capacity):
            name, offsets = f"{self._numbers[part]}.{array_name}", [self.size, self.size + array.entry_bytes]
            self.tensors[name] = {"dtype": _DTYPES[array.dtype], "shape": [*array.shape], "data_offsets": offsets}
            self.size += array.entry_bytes
            if array.ring:
                self._rings.add(name)
            if part in network.draft_inventory.stateful:
                self._of_draft_head.add(name)

    def adapt(self, entry: Entry, position: int) -> Entry:
        """An entry for the first `position` tokens, as this engine holds it.

        A ring's last tokens move to their places in a ring of another length. A draft head's arrays are left out, or
        are zeros if the entry lacks them: the head then knows less of the past, and its drafts are verified as always.
        """
        if entry.tensors == self.tensors:
            return entry
        given, replay = entry.arrays(), entry.replay
        if replay > self._drafts:
            self._replay_drafts(given, position, replay)
            replay = 0
        adapted = Entry(self.tensors, np.zeros(self.size, np.uint8), replay)
        for name, target in adapted.arrays().items():
            source = given.get(name)
            if source is not None and source.shape == target.shape:
                target[...] = source
            elif source is not None and name in self._rings and source.shape[1:] == target.shape[1:]:
                last = np.arange(position - min(len(source), len(target)), position)
                target[last % len(target)] = source[last % len(source)]
            elif name not in self._of_draft_head:
                raise DamagedEntryError
        return adapted

    def _replay_drafts(self, arrays: dict[str, NDArray[Any]], position: int, replay: int) -> None:
        """Bring DeltaNet's matrices up to date, by a step whose one row is a draft and so leaves no trace."""
        span, workers = Span([0], position, np.empty(0, np.int32), drafts=1, replay=replay), Workers(1)
        for part, number in self._numbers.items():
            if isinstance(part, DeltaNet):
                prefix = f"{number}."
                state = {name[len(prefix) :]: array[None] for name, array in arrays.items() if name.startswith(prefix)}
                row = np.zeros((1, part.convolution.channels + part.value_heads * (part.width + 2)), np.float32)
                with np.errstate(all="ignore"):
                    delta(row, part, state, [span], workers)


def _sealed(head: bytes, data: Bytes) -> bytes:
    """A file's length and header, with the checksum that they and `data` call for."""
    before, after = head[:_CHECKSUM_AT], head[_CHECKSUM_AT + len(_BLANK) :]
    checksum = hashlib.sha256(before + _BLANK + after)
    checksum.update(data.data)
    return before + checksum.hexdigest().encode() + after
