"""The tensors of a safetensors file on the Hub: listed from its header, and fetched one by one without the others.

huggingface_hub's header reader is not used: it does not retry, check offsets, or stop if a mirror ignores ranges.
"""

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from strata.formats.checkpoint import check_tensor, reading, widen
from strata.formats.hub.client import RemoteFile
from strata.formats.hub.partial import PartialFile, stored_bytes

_DTYPES = {"F32": np.dtype("<f4"), "F16": np.dtype("<f2"), "BF16": np.dtype(ml_dtypes.bfloat16), "U8": np.dtype("u1")}
_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_CHUNK_BYTES = 1 << 19  # whole blocks of any type, and few enough to stay in the processor's cache


@dataclass(frozen=True, slots=True)
class RemoteTensor:
    name: str
    file: RemoteFile
    dtype: str
    shape: tuple[int, ...]
    span: range

    @property
    def path(self) -> Path:
        return self.file.path


@dataclass(frozen=True, slots=True)
class SpooledTensor:
    """A remote tensor that is downloaded into the folder `spool`, where an interrupted conversion finds it again."""

    remote: RemoteTensor
    spool: Path

    @property
    def shape(self) -> tuple[int, ...]:
        return self.remote.shape

    def missing_bytes(self) -> int:
        return len(self.remote.span) - stored_bytes(self._stem)

    def fetch(self, advance: Callable[[int], None]) -> None:
        with PartialFile(self._stem, self.remote.file, self.remote.span) as part:
            part.fetch(len(self.remote.span), advance)

    def chunks(self) -> Iterator[NDArray[np.float32]]:
        """After `fetch`: the values in order, in flat pieces."""
        remote = self.remote
        with PartialFile(self._stem, remote.file, remote.span) as part:
            for data in part.read(range(len(remote.span)), _CHUNK_BYTES):
                yield widen(np.frombuffer(data, _DTYPES[remote.dtype]), remote.name, remote.path)

    @property
    def _stem(self) -> Path:
        return self.spool / f"{self.remote.file.checksum}-{self.remote.span.start}"


def list_remote_tensors(
    file: RemoteFile, first_bytes: Callable[[int], bytes], wanted: Callable[[str], bool] = lambda name: True
) -> Iterator[RemoteTensor]:
    """The wanted tensors of one file, from its header alone. `first_bytes(n)` returns the file's first n bytes."""
    with reading(file.path):
        length = int.from_bytes(first_bytes(_LENGTH_BYTES), "little")
        data_start = _LENGTH_BYTES + length
        if not 0 < length <= _MAX_HEADER_BYTES or data_start > file.size:
            raise ValueError(f"its header claims {length} bytes")
        for name, entry in json.loads(first_bytes(data_start)[_LENGTH_BYTES:]).items():
            if name == "__metadata__" or not wanted(name):
                continue
            dtype, shape, (start, end) = entry["dtype"], tuple(entry["shape"]), entry["data_offsets"]
            check_tensor(name, dtype, file.path)
            valid = all(type(number) is int and number >= 0 for number in (start, end, *shape))
            if not valid or end - start != math.prod(shape) * _DTYPES[dtype].itemsize:
                raise ValueError(f"the offsets of {name} do not match its shape")
            if data_start + end > file.size:
                raise ValueError(f"{name} ends beyond the end of the file")
            yield RemoteTensor(name, file, dtype, shape, range(data_start + start, data_start + end))
