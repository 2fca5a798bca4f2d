"""Single tensors of a safetensors file on the Hub, streamed by byte range and never stored."""

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from strata.formats.checkpoint import check_tensor, reading, widen
from strata.formats.hub import Revision

_DTYPES = {"F32": np.dtype("<f4"), "F16": np.dtype("<f2"), "BF16": np.dtype(ml_dtypes.bfloat16)}
_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_CHUNK_BYTES = 1 << 19  # whole blocks of any type, and few enough to stay in the processor's cache


@dataclass(frozen=True, slots=True)
class RemoteTensor:
    name: str
    revision: Revision
    file: str
    dtype: str
    shape: tuple[int, ...]
    span: range

    @property
    def path(self) -> Path:
        return Path(self.revision.repo, self.file)

    def chunks(self) -> Iterator[NDArray[np.float32]]:
        """The values in order, in flat pieces."""
        for data in self.revision.read(self.file, self.span, _CHUNK_BYTES):
            yield widen(np.frombuffer(data, _DTYPES[self.dtype]), self.name, self.path)


def list_remote_tensors(revision: Revision, file: str, wanted: Callable[[str], bool]) -> Iterator[RemoteTensor]:
    """The wanted tensors of one file, from its header alone."""

    def read(start: int, size: int) -> bytes:
        return b"".join(revision.read(file, range(start, start + size), size))

    path = Path(revision.repo, file)
    with reading(path):
        length = int.from_bytes(read(0, _LENGTH_BYTES), "little")
        if not 0 < length <= _MAX_HEADER_BYTES:
            raise ValueError(f"its header claims {length} bytes")
        data_start = _LENGTH_BYTES + length
        for name, entry in json.loads(read(_LENGTH_BYTES, length)).items():
            if not wanted(name):
                continue
            dtype, shape, (start, end) = entry["dtype"], tuple(entry["shape"]), entry["data_offsets"]
            check_tensor(name, dtype, path)
            whole = all(type(number) is int and number >= 0 for number in (start, end, *shape))
            if not whole or end - start != math.prod(shape) * _DTYPES[dtype].itemsize:
                raise ValueError(f"the offsets of {name} do not match its shape")
            yield RemoteTensor(name, revision, file, dtype, shape, range(data_start + start, data_start + end))
