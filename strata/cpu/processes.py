"""Helper processes for products and attention. Threads would queue for the GIL, as a decoding step's calls are short.

The decoded weights lie in a file that all processes map. For a job, the engine's process writes its arrays
and a list of tasks there, and posts a semaphore for each share of the list but the first, which it does itself.
Whoever takes a share's semaphore computes it. So a helper that is starting, descheduled or gone just gets no share.
Helpers hold no state: if one dies with a share in hand, the job is done again.
"""

import mmap
import os
import pickle
import subprocess
import sys
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from strata.cpu.products import Array, Groups, Scratch, multiply_slab
from strata.cpu.segments import attend_block
from strata.cpu.shared_file import MESSAGE, MOST_SHARES, SERIAL, SHARES, Mapping, SharedFile, shapes_of

MOST_PROCESSES = MOST_SHARES // 4
_POLL_SECONDS = 0.5  # between a sleeper's looks at whether the other side is alive

Tasks = Sequence[tuple[Any, ...]]  # each says what to do, and then lists the handles of any slabs that it reads
Work = Callable[..., None]  # gets a job's arrays and details, a Scratch, what a task says, and that task's slabs


def _touch(arrays: Sequence[Array], details: None, scratch: Scratch, what: None, *slabs: Groups) -> None:
    """Read a value from each page."""
    for slab in slabs:
        for array in slab:
            if array is not None:
                array.ravel()[:: mmap.PAGESIZE // array.itemsize].copy()


_WORKS: tuple[Work, ...] = (multiply_slab, attend_block, _touch)  # a message names its work by the index


class Processes:
    """`count` processes, this one included, and room for about `weight_bytes`. Raises OSError if the system refuses."""

    def __init__(self, count: int, weight_bytes: int) -> None:
        self.count = count
        self.file = SharedFile(weight_bytes)
        self._pid = os.getpid()
        self._scratch = Scratch()
        self._helpers: list[subprocess.Popen[bytes]] = []
        self._unfinished = False  # whether helpers may still be at a job that an exception cut short
        self.close = weakref.finalize(self, _stop, self._helpers)
        self._start(count - 1)

    def warm_up(self) -> None:
        """Have each process map all slabs. Page faults would slow its first product with each one by a third."""
        self.run(_touch, [np.empty(0)], None, [(None, *self.file.handles)] * self.count)

    def run(self, work: Work, arrays: Sequence[Array], details: object, tasks: Tasks) -> None:
        """Do a job's tasks, which fill in the last of its arrays. Where none writes, that gets arbitrary values."""
        forked = os.getpid() != self._pid  # a copy of this process must stay out of the original's jobs
        if forked or not self._share(work, arrays, details, tasks):
            _compute(self.file, self._scratch, work, arrays, details, tasks)

    def _share(self, work: Work, arrays: Sequence[Array], details: object, tasks: Tasks) -> bool:
        """Compute with the helpers. False if there are none, if one has died, or if the job is too large."""
        if self._unfinished:
            self._restart()
        file, shapes, shares = self.file, shapes_of(arrays), min(len(tasks), MOST_SHARES)
        message = pickle.dumps((_WORKS.index(work), shapes, details, tasks))
        if not (self._helpers and file.announce(shapes, message, shares)):
            return False
        shared = file.exchange(shapes)
        for index in range(len(arrays) - 1):
            shared[index][...] = arrays[index]

        self._unfinished = True
        for claim in file.claims[shares - 1 : 0 : -1]:  # a helper starts at its first share, so that comes last
            claim.post()
        _compute(file, self._scratch, work, shared, details, tasks[::shares])
        awaited = shares - 1
        for share in _order(0, len(self._helpers) + 1, shares):
            if file.done.count() == awaited:
                break
            if file.claims[share].take():
                _compute(file, self._scratch, work, shared, details, tasks[share::shares])
                awaited -= 1
        if not self._collect(awaited):
            self._restart()
            return False
        self._unfinished = False
        arrays[-1][...] = shared[-1]
        return True

    def _collect(self, shares: int) -> bool:
        """Wait until the helpers have finished so many. False if one has died."""
        done = self.file.done
        while shares:
            all_done = done.count() == shares  # then taking one post makes all the helpers' results visible
            while not (done.spin() or done.wait(_POLL_SECONDS)):
                if any(helper.poll() is not None for helper in self._helpers):
                    return False
            shares = 0 if all_done else shares - 1
        done.reset()
        return True

    def _start(self, helpers: int) -> None:
        for semaphore in (*self.file.claims, self.file.done):
            semaphore.reset()
        paths = map(str, [*sys.path, Path(__file__).parents[2]])  # so that they import what this process did
        one_thread = dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"), "1")
        environment = {**os.environ, **one_thread, "PYTHONPATH": os.pathsep.join(paths)}
        with suppress(OSError):  # if the system has no more processes to give, those that started will do
            for index in range(1, helpers + 1):
                arguments = map(str, (self.file.descriptor, index, helpers + 1, self._pid))
                self._helpers.append(
                    subprocess.Popen(
                        [sys.executable, "-P", "-m", __name__, *arguments],
                        stdin=subprocess.DEVNULL,
                        stdout=subprocess.DEVNULL,
                        pass_fds=[self.file.descriptor],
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


def _compute(
    file: Mapping, scratch: Scratch, work: Work, arrays: Sequence[Array], details: object, tasks: Tasks
) -> None:
    for what, *handles in tasks:
        work(arrays, details, scratch, what, *map(file.slab, handles))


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
    file, scratch, serial = Mapping(descriptor), Scratch(), 0
    header, claims = file.header, file.claims
    while os.getppid() == parent:
        called = claims[index].wait(_POLL_SECONDS)
        while called:
            for share in _order(index, processes, header[SHARES]):  # this may run on into the next job
                if share != index and not claims[share].take():
                    continue
                if serial != header[SERIAL]:
                    serial = header[SERIAL]
                    work, shapes, details, tasks = pickle.loads(file.bytes[header[MESSAGE] :])
                _compute(file, scratch, _WORKS[work], file.exchange(shapes), details, tasks[share :: header[SHARES]])
                file.done.post()
            called = claims[index].spin()


if __name__ == "__main__":
    with np.errstate(all="ignore"):
        _help(*map(int, sys.argv[1:]))
