"""The anonymous file that the engine's process and its helpers map. Only what is written to it takes memory.

semaphores  one for each share of a job, and one that counts finished shares
header      the job's number, how many shares it has, and the offset of its message
exchange    the job's arrays, and then that message
weights     the slabs, each a description of its arrays and then those
"""

import ctypes
import math
import mmap
import os
import pickle
import threading
import weakref
from collections.abc import Iterable
from functools import cache, lru_cache, partial

import numpy as np

from strata.cpu.products import Array, Groups
from strata.cpu.semaphores import SEMAPHORE_BYTES, Semaphore

MOST_SHARES = 256
SERIAL, SHARES, MESSAGE = range(3)  # the header's words

_HEADER = (MOST_SHARES + 1) * SEMAPHORE_BYTES
_EXCHANGE = 1 << 16
_WEIGHTS = 2 << 30
_DESCRIPTION_BYTES = 256
_MFD_CLOEXEC = 1

Shapes = tuple[tuple[tuple[int, ...], str], ...]  # of some arrays, each with its type
Handle = int  # a slab's offset in the file


class Mapping:
    """One process's view of the file. `slab` gives a handle's weights, and `exchange` a job's arrays."""

    def __init__(self, descriptor: int) -> None:
        memory = mmap.mmap(descriptor, 0)
        self.descriptor = descriptor
        self.bytes = memoryview(memory)
        self.header = self.bytes[_HEADER:_EXCHANGE].cast("q")
        address = np.frombuffer(memory, np.uint8).ctypes.data
        *self.claims, self.done = (Semaphore(address + offset) for offset in range(0, _HEADER, SEMAPHORE_BYTES))
        self.slab = cache(partial(_slab, memory))
        self.exchange = lru_cache(maxsize=64)(partial(_arrays, memory, _EXCHANGE))


class SharedFile(Mapping):
    """A new file for about `weight_bytes`, which this process writes. Raises OSError if the system refuses."""

    def __init__(self, weight_bytes: int) -> None:
        descriptor = _anonymous_file()
        weakref.finalize(self, os.close, descriptor)
        os.ftruncate(descriptor, _WEIGHTS + 2 * weight_bytes + (1 << 20))  # with room for the alignment
        super().__init__(descriptor)
        self.handles: list[Handle] = []
        self._weights_end, self._exchange_end = _WEIGHTS, _EXCHANGE
        self._lock = threading.Lock()

    def keep(self, weights: Groups) -> tuple[Groups, Handle]:
        """Copy a slab to where all processes can read it. Any thread may call this."""
        arrays = {name: array for name, array in weights._asdict().items() if array is not None}
        shapes = shapes_of(arrays.values())
        *offsets, size = _lay_out(shapes)
        description = pickle.dumps((list(arrays), shapes))
        assert len(description) <= _DESCRIPTION_BYTES
        with self._lock:
            handle = self._weights_end
            self._weights_end += _DESCRIPTION_BYTES + size
        self._write(np.frombuffer(description, np.uint8), handle)
        for array, offset in zip(arrays.values(), offsets, strict=True):
            self._write(np.ascontiguousarray(array), handle + _DESCRIPTION_BYTES + offset)
        self.handles.append(handle)
        return self.slab(handle), handle

    def announce(self, shapes: Shapes, message: bytes, shares: int) -> bool:
        """Make room for a new job's arrays, and write its message and the header. False if it is too large."""
        start = _EXCHANGE + _lay_out(shapes)[-1]
        if (end := start + len(message)) > _WEIGHTS:
            return False
        if end > self._exchange_end:  # so that a lack of memory is an error now, and not SIGBUS later
            self._write(np.zeros(end - self._exchange_end, np.uint8), self._exchange_end)
            self._exchange_end = end
        self.bytes[start:end] = message
        self.header[SERIAL] += 1
        self.header[SHARES], self.header[MESSAGE] = shares, start
        return True

    def _write(self, array: Array, offset: int) -> None:
        data = array.data.cast("B")
        try:
            while data:
                written = os.pwrite(self.descriptor, data, offset)
                data, offset = data[written:], offset + written
        except OSError as error:
            raise MemoryError(error.strerror) from error


def shapes_of(arrays: Iterable[Array]) -> Shapes:
    return tuple([(array.shape, array.dtype.char) for array in arrays])


def _anonymous_file() -> int:
    """Through libc, since Pythons built for older systems, such as conda-forge's, lack `os.memfd_create`."""
    create = getattr(ctypes.CDLL(None), "memfd_create", None)
    if create is None or (descriptor := create(b"strata-weights", _MFD_CLOEXEC)) < 0:
        raise OSError("The system gives no anonymous file.")
    return int(descriptor)


@lru_cache(maxsize=64)
def _lay_out(shapes: Shapes) -> list[int]:
    """An offset for each array, at the start of a cache line, and then the one after them."""
    offsets = [0]
    for shape, dtype in shapes:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        offsets.append(offsets[-1] + size + -size % 64)
    return offsets


def _arrays(memory: mmap.mmap, start: int, shapes: Shapes) -> list[Array]:
    places = zip(shapes, _lay_out(shapes), strict=False)
    return [np.ndarray(shape, dtype, memory, start + offset) for (shape, dtype), offset in places]


def _slab(memory: mmap.mmap, handle: Handle) -> Groups:
    names, shapes = pickle.loads(memory[handle : handle + _DESCRIPTION_BYTES])
    return Groups(**dict(zip(names, _arrays(memory, handle + _DESCRIPTION_BYTES, shapes), strict=True)))
