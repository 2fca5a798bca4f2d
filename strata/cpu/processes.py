"""Helper processes for matrix products. Threads would queue for the GIL, since a decoding step's calls are so short.

The decoded weights lie in one anonymous file that all processes map. For a product, the engine's process writes the
activations and a list of tasks there, and posts a semaphore for each share of the list. Whoever takes a share's
semaphore computes it, and the engine's process takes part. So a helper that is starting, descheduled or gone just gets
no share. Helpers hold no state: if one dies with a share in hand, the product is computed again.
"""

import mmap
import os
import pickle
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from strata.cpu.products import Array, Groups, Product, Scratch, Task
from strata.cpu.semaphores import SEMAPHORE_BYTES, Semaphore

MOST_PROCESSES = 64
_MOST_SHARES = 4 * MOST_PROCESSES
_POLL_SECONDS = 0.5  # between a sleeper's looks at whether the other side is alive

# The file's regions. It is sparse, so only what has been written takes memory.
_HEADER = (_MOST_SHARES + MOST_PROCESSES + 1) * SEMAPHORE_BYTES  # follows the semaphores
_EXCHANGE = 1 << 16  # the current product's arrays and message
_WEIGHTS = 2 << 30
_SERIAL, _SHARES, _MESSAGE = range(3)  # the header's words: the product's number, its shares, its message's offset

Place = tuple[tuple[int, ...], str, int]  # an array's shape, type and offset in the file
Handle = bytes  # the pickled places of a slab's arrays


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

    def slab(self, handle: Handle) -> Groups:
        if (weights := self._slabs.get(handle)) is None:
            arrays = {name: self.array(place) for name, place in pickle.loads(handle).items()}
            weights = self._slabs[handle] = Groups(**arrays)
        return weights

    def compute(self, product: Product, tasks: Sequence[tuple[Task, Handle]]) -> None:
        for task, handle in tasks:
            product.compute(task, self.slab(handle), self._scratch)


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
        self._unfinished = False  # whether helpers may still be at a product that an exception cut short
        self.close = weakref.finalize(self, _stop, self._helpers)
        self._start(count - 1)

    def keep(self, weights: Groups) -> tuple[Groups, Handle]:
        """Copy a slab to where all processes can read it. Any thread may call this."""
        arrays = {name: array for name, array in weights._asdict().items() if array is not None}
        with self._lock:
            places, self._weights_end = _lay_out(arrays.values(), self._weights_end)
        for array, (_, _, offset) in zip(arrays.values(), places, strict=True):
            self._write(np.ascontiguousarray(array), offset)
        handle = pickle.dumps(dict(zip(arrays, places, strict=True)))
        return self._mapping.slab(handle), handle

    def compute(self, product: Product, tasks: Sequence[tuple[Task, Handle]]) -> None:
        """Fill in the product's `out`. Where no task writes, it gets arbitrary values."""
        forked = os.getpid() != self._pid  # a copy of this process must stay out of the original's products
        if forked or not self._share(product, tasks):
            self._mapping.compute(product, tasks)

    def _share(self, product: Product, tasks: Sequence[tuple[Task, Handle]]) -> bool:
        """Compute with the helpers. False if there are none, if one has died, or if the product is too large."""
        if self._unfinished:
            self._restart()
        if not self._helpers:
            return False
        mapping = self._mapping
        places, offset = _lay_out([*product.factors, product.out], _EXCHANGE)
        message = pickle.dumps((places, product.sources, tasks))
        if (end := offset + len(message)) > _WEIGHTS:
            return False
        if end > self._exchange_end:  # so that a lack of memory is an error now, and not SIGBUS later
            self._write(np.zeros(end - self._exchange_end, np.uint8), self._exchange_end)
            self._exchange_end = end
        *factors, out = map(mapping.array, places)
        for target, source in zip(factors, product.factors, strict=True):
            target[...] = source
        mapping.memory[offset:end] = message
        shares = min(len(tasks), _MOST_SHARES)
        mapping.header[_SERIAL] += 1
        mapping.header[_SHARES], mapping.header[_MESSAGE] = shares, offset

        self._unfinished = True
        for semaphore in mapping.claims[:shares] + mapping.calls[: min(len(self._helpers), shares - 1)]:
            semaphore.post()
        shared, awaited = Product(factors, product.sources, out), shares
        for share in range(shares):
            if mapping.claims[share].take():
                mapping.compute(shared, tasks[share::shares])
                awaited -= 1
        for _ in range(awaited):
            while not (mapping.done.spin() or mapping.done.wait(_POLL_SECONDS)):
                if any(helper.poll() is not None for helper in self._helpers):
                    self._restart()
                    return False
        self._unfinished = False
        product.out[...] = out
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
    mapping, serial = _Mapping(descriptor), 0
    header, call = mapping.header, mapping.calls[index]
    while os.getppid() == parent:
        called = call.wait(_POLL_SECONDS)
        while called:
            while call.take():  # calls that came while this helper was away
                pass
            count = header[_SHARES]  # only a hint: the header can change at any time until a share is taken
            for share in range(index + 1, index + 1 + count):
                if not mapping.claims[share % count].take():
                    continue
                if serial != header[_SERIAL]:
                    serial = header[_SERIAL]
                    places, sources, tasks = pickle.loads(memoryview(mapping.memory)[header[_MESSAGE] :])
                    *factors, out = map(mapping.array, places)
                mapping.compute(Product(factors, sources, out), tasks[share % count :: header[_SHARES]])
                mapping.done.post()
            called = call.spin()


if __name__ == "__main__":
    with np.errstate(all="ignore"):
        _help(*map(int, sys.argv[1:]))
