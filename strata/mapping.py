"""Files mapped for reading, and reads of their numpy views that fail with an error instead of SIGBUS."""

import mmap
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from strata.errors import ModelChangedError, ModelError


class MappedFile(mmap.mmap):
    """A read-only map of a file. Unlike a private or anonymous map's, its pages can be dropped without loss.

    A map shows later writes to its file, and touching an unreadable page raises SIGBUS. So weights are copied out with
    `read_into`, `in_memory` or `read_rows`. A file that is replaced by a rename is still read as it was.
    """

    path: Path
    descriptor: int
    _modified_ns: int

    @classmethod
    def open(cls, path: Path) -> "MappedFile":
        with path.open("rb") as file:
            mapped = cls(file.fileno(), 0, access=mmap.ACCESS_READ)
            mapped.path, mapped.descriptor = path, os.dup(file.fileno())
            mapped._modified_ns = os.fstat(file.fileno()).st_mtime_ns
        weakref.finalize(mapped, os.close, mapped.descriptor)
        return mapped

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Turn the block's EOFError or OSError into a ModelError, and raise one if the file changed since `open`."""
        try:
            yield
            self.require_unchanged()  # a write sets the time before it changes a byte
        except EOFError:
            raise ModelChangedError(f"{self.path} has been cut short since it was opened. Download it again.") from None
        except OSError as error:
            raise ModelError(f"{self.path} cannot be read: {error.strerror}. Check the disk.") from error

    def require_unchanged(self) -> None:
        """For use within `reading`."""
        status = os.fstat(self.descriptor)
        if status.st_size < len(self):
            raise EOFError
        if status.st_mtime_ns != self._modified_ns:
            raise ModelChangedError(
                f"{self.path} has been modified since it was opened. Start again once the file is whole."
            )

    def fill(self, out: NDArray[np.uint8], offset: int) -> None:
        """Read into flat `out`, within `reading`."""
        done = 0
        while done < out.size:
            if not (count := os.preadv(self.descriptor, [out[done:].data], offset + done)):
                raise EOFError
            done += count


def origin(data: NDArray[np.uint8]) -> tuple[MappedFile, int] | None:
    """The file that an array is a view of, and the offset of its first byte. None for other arrays."""
    owner: object = data
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if not (isinstance(owner, MappedFile) and data.size):
        return None
    return owner, byte_bounds(data)[0] - byte_bounds(np.frombuffer(owner, np.uint8))[0]


def release(data: NDArray[np.uint8]) -> None:
    """Drop the pages under a view of a model file from this process's resident set. Other arrays are left alone.

    The view stays valid: reading it again brings the pages back from the page cache or the disk.
    """
    advise(data, "MADV_DONTNEED")


def advise(data: NDArray[np.uint8], advice: str) -> None:
    """Give `madvise` the pages under a view of a model file, if this system knows the advice of that name."""
    if (found := origin(data)) and hasattr(mmap, advice):
        (file, offset), (low, high) = found, byte_bounds(data)
        with suppress(OSError):  # locked pages refuse some advice
            file.madvise(getattr(mmap, advice), offset - offset % mmap.PAGESIZE, offset % mmap.PAGESIZE + high - low)


def read_into(data: NDArray[np.uint8], out: NDArray[np.uint8]) -> None:
    """Copy an array to flat `out`. A view of a file is read with `preadv`, which maps no page and risks no SIGBUS."""
    if not (data.flags.c_contiguous and (found := origin(data))):
        out.reshape(data.shape)[...] = data
        return
    file, offset = found
    with file.reading():
        file.fill(out, offset)


def in_memory(data: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """A copy of a view of a file, or any other array itself."""
    if not origin(data):
        return data
    out = np.empty(data.shape, np.uint8)
    read_into(data, out.reshape(-1))
    return out


def read_rows(data: NDArray[np.uint8], rows: NDArray[np.integer]) -> NDArray[np.uint8]:
    """`data[rows]`, read as `read_into` does."""
    if not (data.flags.c_contiguous and (found := origin(data))):
        return np.asarray(data[rows])
    (file, offset), out = found, np.empty((len(rows), data[0].size), np.uint8)
    with file.reading():
        for row, target in zip(np.arange(len(data))[rows].tolist(), out, strict=True):
            file.fill(target, offset + row * target.size)
    return out.reshape(len(rows), *data.shape[1:])
