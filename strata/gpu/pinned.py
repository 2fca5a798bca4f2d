"""Host memory that kernels can read.

It is touched first and pinned afterwards, which is many times faster than torch's pinned allocator and wastes nothing.
"""

import mmap
import weakref
from contextlib import suppress

import numpy as np
import torch
from numpy.typing import NDArray

from strata.cpu.workers import Workers
from strata.gpu.device import GpuDevice
from strata.gpu.runtime import runtime

_TOUCH_BYTES = 8 << 20


def touch(array: NDArray[np.uint8], workers: Workers) -> None:
    """Fault in every page of new memory, in parallel: on one thread that takes far longer than filling it."""
    pieces = [array[first : first + _TOUCH_BYTES : mmap.PAGESIZE] for first in range(0, array.size, _TOUCH_BYTES)]
    workers.map(lambda piece: piece.fill(0), pieces)


class HostBuffer:
    """uint8 memory, as an array and as a tensor. It stays pinned for as long as this object lives."""

    def __init__(self, size: int) -> None:
        pages = mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE)
        with suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
        self.array = np.frombuffer(pages, np.uint8)[:size]
        self.tensor = torch.from_numpy(self.array)
        self.address = 0  # at which the GPU reads it, once it is pinned

    def pin(self, gpu: GpuDevice) -> int:
        """The address at which the GPU reads this memory, or 0 if the system refuses to pin it."""
        start = int(self.array.ctypes.data)
        if not gpu.is_cuda:
            return start
        if not runtime().pin(start, self.array.size):
            return 0
        weakref.finalize(self, runtime().unpin, start)
        return runtime().mapped(start)


class PinnedAllocator:
    """Hands out host memory, which is pinned unless the system refuses or that would pass a cap."""

    def __init__(self, gpu: GpuDevice, workers: Workers, cap: int | None = None) -> None:
        self.gpu = gpu
        self._workers = workers
        self._cap = cap
        self._pinned: weakref.WeakSet[HostBuffer] = weakref.WeakSet()

    def buffer(self, size: int) -> HostBuffer:
        buffer = HostBuffer(size)
        touch(buffer.array, self._workers)
        if size and (self._cap is None or size + sum(held.array.size for held in self._pinned) <= self._cap):
            buffer.address = buffer.pin(self.gpu)
        if buffer.address:
            self._pinned.add(buffer)
        return buffer
