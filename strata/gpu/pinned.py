"""Host memory that kernels can read.

It is touched first and pinned afterwards, which is many times faster than torch's pinned allocator and wastes nothing.
The driver's own calls are used because, unlike the runtime's, they leave no error behind when they fail.
"""

import ctypes
import mmap
import weakref
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from strata.cpu.workers import Workers
from strata.gpu.card import Card

_PORTABLE_AND_MAPPED = 3
_TOUCH_BYTES = 8 << 20


def touch(array: NDArray[np.uint8], workers: Workers) -> None:
    """Have the system hand over every page of new memory, which takes one thread far longer than filling it does."""
    pieces = [array[first : first + _TOUCH_BYTES : mmap.PAGESIZE] for first in range(0, array.size, _TOUCH_BYTES)]
    workers.map(lambda piece: piece.fill(0), pieces)


class HostBuffer:
    def __init__(self, size: int) -> None:
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        with suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
        self.array = np.frombuffer(pages, np.uint8)

    def pin(self, card: Card) -> int:
        """The address at which the card reads this memory, or 0 if the system refuses to pin it."""
        if not card.real:
            return int(self.array.ctypes.data)
        driver, start, mapped = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(self.array.ctypes.data), ctypes.c_uint64()
        if driver.cuMemHostRegister_v2(start, ctypes.c_size_t(self.array.size), _PORTABLE_AND_MAPPED):
            return 0
        weakref.finalize(self, driver.cuMemHostUnregister, start)
        return 0 if driver.cuMemHostGetDevicePointer_v2(ctypes.byref(mapped), start, 0) else mapped.value
