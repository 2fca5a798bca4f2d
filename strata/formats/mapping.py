"""Files mapped for reading, and the way back from a view of one to its place in the file."""

import mmap
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from strata.errors import ModelError


class MappedFile(mmap.mmap):
    """Our own read-only maps. Dropping the pages of a private or anonymous map would lose its contents."""

    path: Path
    descriptor: int

    @classmethod
    def open(cls, path: Path) -> "MappedFile":
        with path.open("rb") as file:
            mapped = cls(file.fileno(), 0, access=mmap.ACCESS_READ)
            mapped.path, mapped.descriptor = path, os.dup(file.fileno())
        weakref.finalize(mapped, os.close, mapped.descriptor)
        return mapped

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Tell the user of a failed read. EOFError stands for a file that ends too soon."""
        try:
            yield
        except EOFError:
            raise ModelError(f"{self.path} has been cut short since it was opened. Download it again.") from None
        except OSError as error:
            raise ModelError(f"{self.path} cannot be read: {error.strerror}. Check the disk.") from error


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
    """Copy an array to flat `out`. A view of a file is read from it instead: no page is mapped, and no signal comes."""
    if not (data.flags.c_contiguous and (found := origin(data))):
        out.reshape(data.shape)[...] = data
        return
    (file, offset), done = found, 0
    with file.reading():
        while done < out.size:
            if not (count := os.preadv(file.descriptor, [out[done:].data], offset + done)):
                raise EOFError
            done += count
