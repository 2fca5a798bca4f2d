"""Helper processes for products and attention. Threads would queue for the GIL, as a decoding step's calls are short.

The decoded weights lie in one anonymous file that all processes map. For a job, the engine's process writes its arrays
and a list of tasks there, and posts a semaphore for each share of the list. Whoever takes a share's semaphore computes
it, and the engine's process takes part. So a helper that is starting, descheduled or gone just gets no share. Helpers
hold no state: if one dies with a share in hand, the job is done again.
"""

import mmap
import os
import pickle
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from strata.cpu.products import Array, Groups, Scratch
from strata.cpu.semaphores import SEMAPHORE_BYTES, Semaphore

MOST_PROCESSES = 64
_MOST_SHARES = 4 * MOST_PROCESSES
_POLL_SECONDS = 0.5  # between a sleeper's looks at whether the other side is alive

# The file's regions. It is sparse, so only what has been written takes memory.
_HEADER = (_MOST_SHARES + MOST_PROCESSES + 1) * SEMAPHORE_BYTES  # follows the semaphores
_EXCHANGE = 1 << 16  # the current job's arrays and message
_WEIGHTS = 2 << 30
# The header's words: the job's number, its shares, its message's offset, and where the weights end once all are there.
_SERIAL, _SHARES, _MESSAGE, _LOADED = range(4)

Place = tuple[tuple[int, ...], str, int]  # an array's shape, type and offset in the file
Handle = int  # the offset of the pickled places of a slab's arrays
Work = Callable[..., None]
"""A module's function. A task (what, *handles) calls it with the job's arrays and details, a Scratch, `what`, and the
slabs of those handles. It fills in part of the last array."""


class _Mapping:
    """One process's view of the file."""

    def __init__(self, descriptor: int) -> None:
        self.memory = mmap.mmap(descriptor, 0)
        self.header = memoryview(self.memory)[_HEADER:_EXCHANGE].cast("q")
        address = np.frombuffer(self.memory, np.uint8).ctypes.data
        self.semaphores = [Semaphore(address + offset) for offset in range(0, _HEADER, SEMAPHORE_BYTES)]
        self.claims, self.calls = self.semaphores[:_MOST_SHARES], self.semaphores[_MOST_SHARES:-1]
        self.done = self.semaphores[-1]  # posted for each share that a helper has finished
        self._slabs: dict[Handle, Groups] = {}
        self._scratch = Scratch()

    def array(self, place: Place) -> Array:
        shape, dtype, offset = place
        return np.ndarray(shape, dtype, self.memory, offset)

    def read(self, offset: int) -> Any:
        return pickle.loads(memoryview(self.memory)[offset:])

    def slab(self, handle: Handle) -> Groups:
        if (weights := self._slabs.get(handle)) is None:
            arrays = {name: self.array(place) for name, place in self.read(handle).items()}
            weights = self._slabs[handle] = Groups(**arrays)
        return weights

    def map_weights(self) -> None:
        """Touch each page. The faults would otherwise slow every process's first product with each slab by a third."""
        np.frombuffer(self.memory, np.uint8)[_WEIGHTS : self.header[_LOADED] : mmap.PAGESIZE].sum()

    def compute(self, work: Work, arrays: Sequence[Array], details: object, tasks: Sequence[tuple[Any, ...]]) -> None:
        for what, *handles in tasks:
            work(arrays, details, self._scratch, what, *map(self.slab, handles))


class Processes:
    """`count` processes, this one included, and room for about `weight_bytes`. Raises OSError if the system refuses."""

    def __init__(self, count: int, weight_bytes: int) -> None:
        self.count = count
        self._pid = os.getpid()
        self._descriptor = os.memfd_create("strata-weights")
        weakref.finalize(self, os.close, self._descriptor)
        os.ftruncate(self._descriptor, _WEIGHTS + 2 * weight_bytes + (1 << 20))  # with room for the alignment
        self._mapping = _Mapping(self._descriptor)
        self._weights_end, self._exchange_end = _WEIGHTS, _EXCHANGE
        self._lock = threading.Lock()
        self._helpers: list[subprocess.Popen[bytes]] = []
        self._unfinished = False  # whether helpers may still be at a job that an exception cut short
        self.close = weakref.finalize(self, _stop, self._helpers)
        self._start(count - 1)

    def keep(self, weights: Groups) -> tuple[Groups, Handle]:
        """Copy a slab to where all processes can read it. Any thread may call this."""
        arrays = {name: array for name, array in weights._asdict().items() if array is not None}
        with self._lock:
            places, handle = _lay_out(arrays.values(), self._weights_end)
            pickled = np.frombuffer(pickle.dumps(dict(zip(arrays, places, strict=True))), np.uint8)
            _, self._weights_end = _lay_out([pickled], handle)
        for array, (_, _, offset) in zip(arrays.values(), places, strict=True):
            self._write(np.ascontiguousarray(array), offset)
        self._write(pickled, handle)
        return self._mapping.slab(handle), handle

    def map_weights(self) -> None:
        """Have all processes map the slabs that have been kept."""
        self._mapping.header[_LOADED] = self._weights_end
        for call in self._mapping.calls[: len(self._helpers)]:
            call.post()
        self._mapping.map_weights()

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
        places, offset = _lay_out(arrays, _EXCHANGE)
        message = pickle.dumps((work, places, details, tasks))
        if (end := offset + len(message)) > _WEIGHTS:
            return False
        if end > self._exchange_end:  # so that a lack of memory is an error now, and not SIGBUS later
            self._write(np.zeros(end - self._exchange_end, np.uint8), self._exchange_end)
            self._exchange_end = end
        shared = [*map(mapping.array, places)]
        for target, source in zip(shared[:-1], arrays, strict=False):
            target[...] = source
        mapping.memory[offset:end] = message
        shares = min(len(tasks), _MOST_SHARES)
        mapping.header[_SERIAL] += 1
        mapping.header[_SHARES], mapping.header[_MESSAGE] = shares, offset

        self._unfinished = True
        for semaphore in mapping.claims[:shares] + mapping.calls[: min(len(self._helpers), shares - 1)]:
            semaphore.post()
        awaited = shares
        for share in range(shares):
            if mapping.claims[share].take():
                mapping.compute(work, shared, details, tasks[share::shares])
                awaited -= 1
        for _ in range(awaited):
            while not (mapping.done.spin() or mapping.done.wait(_POLL_SECONDS)):
                if any(helper.poll() is not None for helper in self._helpers):
                    self._restart()
                    return False
        self._unfinished = False
        arrays[-1][...] = shared[-1]
        return True

    def _start(self, helpers: int) -> None:
        for semaphore in self._mapping.semaphores:
            semaphore.reset()
        paths = map(str, [*sys.path, Path(__file__).parents[2]])  # so that they import what this process did
        one_thread = dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"), "1")
        environment = {**os.environ, **one_thread, "PYTHONPATH": os.pathsep.join(paths)}
        with suppress(OSError):  # if the system has no more processes to give, those that started will do
            for index in range(helpers):
                self._helpers.append(
                    subprocess.Popen(
                        [sys.executable, "-P", "-m", __name__, *map(str, (self._descriptor, index, self._pid))],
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


def _lay_out(arrays: Iterable[Array], offset: int) -> tuple[list[Place], int]:
    """Places for the arrays from this offset on, each at the start of a cache line, and the offset after them."""
    places: list[Place] = []
    for array in arrays:
        places.append((array.shape, array.dtype.char, offset))
        offset += array.nbytes + -array.nbytes % 64
    return places, offset


def _stop(helpers: list["subprocess.Popen[bytes]"]) -> None:
    for helper in helpers:
        helper.kill()
    while helpers:
        helpers[-1].wait()
        helpers.pop()


def _help(descriptor: int, index: int, parent: int) -> None:
    """A helper's life, which ends with its parent's."""
    mapping, serial, loaded = _Mapping(descriptor), 0, 0
    header, call = mapping.header, mapping.calls[index]
    while os.getppid() == parent:
        called = call.wait(_POLL_SECONDS)
        if loaded != header[_LOADED]:
            loaded = header[_LOADED]
            mapping.map_weights()
        while called:
            while call.take():  # calls that came while this helper was away
                pass
            count = header[_SHARES]  # only a hint: the header can change at any time until a share is taken
            for share in range(index + 1, index + 1 + count):
                if not mapping.claims[share % count].take():
                    continue
                if serial != header[_SERIAL]:
                    serial = header[_SERIAL]
                    work, places, details, tasks = mapping.read(header[_MESSAGE])
                    arrays = [*map(mapping.array, places)]
                mapping.compute(work, arrays, details, tasks[share % count :: header[_SHARES]])
                mapping.done.post()
            called = call.spin()


if __name__ == "__main__":
    with np.errstate(all="ignore"):
        _help(*map(int, sys.argv[1:]))
