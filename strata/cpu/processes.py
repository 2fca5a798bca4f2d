"""Helper processes for products and attention. Threads would queue for the GIL, as a decoding step's calls are short.

The decoded weights lie in one anonymous file that all processes map. For a job, the engine's process writes its arrays
and a list of tasks there, and posts a semaphore for each share of the list but the first, which it does itself.
Whoever takes a share's semaphore computes it. So a helper that is starting, descheduled or gone just gets no share.
Helpers hold no state: if one dies with a share in hand, the job is done again.
"""

import ctypes
import math
import mmap
import os
import pickle
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from strata.cpu.products import Array, Groups, Scratch, multiply_slab
from strata.cpu.segments import attend_block
from strata.cpu.semaphores import SEMAPHORE_BYTES, Semaphore

MOST_PROCESSES = 64
_MOST_SHARES = 4 * MOST_PROCESSES
_MFD_CLOEXEC = 1
_POLL_SECONDS = 0.5  # between a sleeper's looks at whether the other side is alive

# The file's regions. It is sparse, so only what has been written takes memory.
_HEADER = (_MOST_SHARES + 1) * SEMAPHORE_BYTES  # follows the semaphores
_EXCHANGE = 1 << 16  # the current job's arrays and message
_WEIGHTS = 2 << 30  # the slabs, each a description of its arrays and then those
_DESCRIPTION_BYTES = 256
_SERIAL, _SHARES, _MESSAGE = range(3)  # the header's words: the job's number, its shares, its message's offset

Shape = tuple[tuple[int, ...], str]  # of an array, with its type
Handle = int  # a slab's offset in the file
Work = Callable[..., None]
"""For a task (what, *handles), it gets the job's arrays and details, a Scratch, `what`, and those handles' slabs."""


def _touch(arrays: Sequence[Array], details: None, scratch: Scratch, what: None, *slabs: Groups) -> None:
    for slab in slabs:
        for array in slab:
            if array is not None:
                array.ravel()[:: mmap.PAGESIZE // array.itemsize].copy()


_WORKS: tuple[Work, ...] = (multiply_slab, attend_block, _touch)


class _Mapping:
    """One process's view of the file."""

    def __init__(self, descriptor: int) -> None:
        self.memory = mmap.mmap(descriptor, 0)
        self.header = memoryview(self.memory)[_HEADER:_EXCHANGE].cast("q")
        address = np.frombuffer(self.memory, np.uint8).ctypes.data
        self.semaphores = [Semaphore(address + offset) for offset in range(0, _HEADER, SEMAPHORE_BYTES)]
        *self.claims, self.done = self.semaphores  # `done` is posted for each share that a helper has finished
        self.slab = cache(partial(_slab, self.memory))
        self.exchange = lru_cache(maxsize=64)(partial(_arrays, self.memory, _EXCHANGE))
        self._scratch = Scratch()

    def compute(self, work: Work, arrays: Sequence[Array], details: object, tasks: Sequence[tuple[Any, ...]]) -> None:
        for what, *handles in tasks:
            work(arrays, details, self._scratch, what, *map(self.slab, handles))


class Processes:
    """`count` processes, this one included, and room for about `weight_bytes`. Raises OSError if the system refuses."""

    def __init__(self, count: int, weight_bytes: int) -> None:
        self.count = count
        self._pid = os.getpid()
        self._descriptor = _anonymous_file()
        weakref.finalize(self, os.close, self._descriptor)
        os.ftruncate(self._descriptor, _WEIGHTS + 2 * weight_bytes + (1 << 20))  # with room for the alignment
        self._mapping = _Mapping(self._descriptor)
        self._weights_end, self._exchange_end = _WEIGHTS, _EXCHANGE
        self._handles: list[Handle] = []
        self._lock = threading.Lock()
        self._helpers: list[subprocess.Popen[bytes]] = []
        self._unfinished = False  # whether helpers may still be at a job that an exception cut short
        self.close = weakref.finalize(self, _stop, self._helpers)
        self._start(count - 1)

    def keep(self, weights: Groups) -> tuple[Groups, Handle]:
        """Copy a slab to where all processes can read it. Any thread may call this."""
        arrays = {name: array for name, array in weights._asdict().items() if array is not None}
        shapes = _shapes(arrays.values())
        *offsets, size = _lay_out(shapes)
        description = np.frombuffer(pickle.dumps((list(arrays), shapes)), np.uint8)
        with self._lock:
            handle = self._weights_end
            self._weights_end += _DESCRIPTION_BYTES + size
        assert len(description) <= _DESCRIPTION_BYTES
        self._write(description, handle)
        for array, offset in zip(arrays.values(), offsets, strict=True):
            self._write(np.ascontiguousarray(array), handle + _DESCRIPTION_BYTES + offset)
        self._handles.append(handle)
        return self._mapping.slab(handle), handle

    def warm_up(self) -> None:
        """Have each process map all slabs. Page faults would slow its first product with each one by a third."""
        self.run(_touch, [np.empty(0)], None, [(None, *self._handles)] * self.count)

    def run(self, work: Work, arrays: Sequence[Array], details: object, tasks: Sequence[tuple[Any, ...]]) -> None:
        """Do a job's tasks, which fill in the last of its arrays. Where none writes, that gets arbitrary values."""
        forked = os.getpid() != self._pid  # a copy of this process must stay out of the original's jobs
        if forked or not self._share(work, arrays, details, tasks):
            self._mapping.compute(work, arrays, details, tasks)

    def _share(self, work: Work, arrays: Sequence[Array], details: object, tasks: Sequence[tuple[Any, ...]]) -> bool:
        """Compute with the helpers. False if there are none, if one has died, or if the job is too large."""
        if self._unfinished:
            self._restart()
        if not self._helpers:
            return False
        mapping = self._mapping
        shapes = _shapes(arrays)
        message = pickle.dumps((_WORKS.index(work), shapes, details, tasks))
        offset = _EXCHANGE + _lay_out(shapes)[-1]
        if (end := offset + len(message)) > _WEIGHTS:
            return False
        if end > self._exchange_end:  # so that a lack of memory is an error now, and not SIGBUS later
            self._write(np.zeros(end - self._exchange_end, np.uint8), self._exchange_end)
            self._exchange_end = end
        shared = mapping.exchange(shapes)
        for index in range(len(arrays) - 1):
            shared[index][...] = arrays[index]
        mapping.memory[offset:end] = message
        shares = min(len(tasks), _MOST_SHARES)
        mapping.header[_SERIAL] += 1
        mapping.header[_SHARES], mapping.header[_MESSAGE] = shares, offset

        self._unfinished = True
        for semaphore in mapping.claims[shares - 1 : 0 : -1]:  # a helper starts at its first share, so that comes last
            semaphore.post()
        mapping.compute(work, shared, details, tasks[::shares])
        awaited = shares - 1
        for share in _order(0, len(self._helpers) + 1, shares):
            if mapping.done.count() == awaited:
                break
            if mapping.claims[share].take():
                mapping.compute(work, shared, details, tasks[share::shares])
                awaited -= 1
        if not self._collect(awaited):
            self._restart()
            return False
        self._unfinished = False
        arrays[-1][...] = shared[-1]
        return True

    def _collect(self, shares: int) -> bool:
        """Wait until the helpers have finished so many. False if one has died."""
        done = self._mapping.done
        while shares:
            all_done = done.count() == shares  # then taking one post makes all the helpers' results visible
            while not (done.spin() or done.wait(_POLL_SECONDS)):
                if any(helper.poll() is not None for helper in self._helpers):
                    return False
            shares = 0 if all_done else shares - 1
        done.reset()
        return True

    def _start(self, helpers: int) -> None:
        for semaphore in self._mapping.semaphores:
            semaphore.reset()
        paths = map(str, [*sys.path, Path(__file__).parents[2]])  # so that they import what this process did
        one_thread = dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"), "1")
        environment = {**os.environ, **one_thread, "PYTHONPATH": os.pathsep.join(paths)}
        with suppress(OSError):  # if the system has no more processes to give, those that started will do
            for index in range(1, helpers + 1):
                self._helpers.append(
                    subprocess.Popen(
                        [
                            sys.executable,
                            "-P",
                            "-m",
                            __name__,
                            *map(str, (self._descriptor, index, helpers + 1, self._pid)),
                        ],
                        stdin=subprocess.DEVNULL,
                        stdout=subprocess.DEVNULL,
                        pass_fds=[self._descriptor],
                        env=environment,
                        process_group=0,  # Ctrl-C is for the engine's process to handle
                    )
                )

    def _restart(self) -> None:
        """Start afresh, since nobody knows which shares are still out. A helper that has died is not replaced."""
        alive = sum(helper.poll() is None for helper in self._helpers)
        _stop(self._helpers)
        self._start(alive)
        self._unfinished = False

    def _write(self, array: Array, offset: int) -> None:
        data = array.data.cast("B")
        try:
            while data:
                written = os.pwrite(self._descriptor, data, offset)
                data, offset = data[written:], offset + written
        except OSError as error:
            raise MemoryError(error.strerror) from error


def _anonymous_file() -> int:
    """Through libc, since Pythons built for older systems, such as conda-forge's, lack `os.memfd_create`."""
    create = getattr(ctypes.CDLL(None), "memfd_create", None)
    if create is None or (descriptor := create(b"strata-weights", _MFD_CLOEXEC)) < 0:
        raise OSError("The system gives no anonymous file.")
    return int(descriptor)


def _shapes(arrays: Iterable[Array]) -> tuple[Shape, ...]:
    return tuple([(array.shape, array.dtype.char) for array in arrays])


@lru_cache(maxsize=64)
def _lay_out(shapes: tuple[Shape, ...]) -> list[int]:
    """An offset for each array, at the start of a cache line, and then the one after them."""
    offsets = [0]
    for shape, dtype in shapes:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        offsets.append(offsets[-1] + size + -size % 64)
    return offsets


def _arrays(memory: mmap.mmap, start: int, shapes: tuple[Shape, ...]) -> list[Array]:
    places = zip(shapes, _lay_out(shapes), strict=False)
    return [np.ndarray(shape, dtype, memory, start + offset) for (shape, dtype), offset in places]


def _slab(memory: mmap.mmap, handle: Handle) -> Groups:
    names, shapes = pickle.loads(memory[handle : handle + _DESCRIPTION_BYTES])
    return Groups(**dict(zip(names, _arrays(memory, handle + _DESCRIPTION_BYTES, shapes), strict=True)))


@lru_cache(maxsize=256)
def _order(process: int, processes: int, shares: int) -> list[int]:
    """The shares after the first, as a process tries them: its own, and then the others' from the last and shortest."""
    own = range(process or processes, shares, processes)
    return [*own, *(share for share in range(shares - 1, 0, -1) if share not in own)]


def _stop(helpers: list["subprocess.Popen[bytes]"]) -> None:
    for helper in helpers:
        helper.kill()
    while helpers:
        helpers[-1].wait()
        helpers.pop()


def _help(descriptor: int, index: int, processes: int, parent: int) -> None:
    """A helper's life, which ends with its parent's. It waits for share `index` of each job."""
    mapping, serial = _Mapping(descriptor), 0
    header, claims, whole = mapping.header, mapping.claims, memoryview(mapping.memory)
    while os.getppid() == parent:
        called = claims[index].wait(_POLL_SECONDS)
        while called:
            for share in _order(index, processes, header[_SHARES]):  # this may run on into the next job
                if share != index and not claims[share].take():
                    continue
                if serial != header[_SERIAL]:
                    serial = header[_SERIAL]
                    work, shapes, details, tasks = pickle.loads(whole[header[_MESSAGE] :])
                mapping.compute(_WORKS[work], mapping.exchange(shapes), details, tasks[share :: header[_SHARES]])
                mapping.done.post()
            called = claims[index].spin()


if __name__ == "__main__":
    with np.errstate(all="ignore"):
        _help(*map(int, sys.argv[1:]))
