"""Threads for numpy, which releases the GIL inside its loops, and the helper processes that go with them."""

import itertools
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

from strata.cpu.arithmetic import Array, require_ieee
from strata.cpu.processes import MOST_PROCESSES, Processes
from strata.cpu.products import Scratch

Task = TypeVar("Task")
Result = TypeVar("Result")

_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")
_BLOCK_VALUES = 1 << 17  # in the rows that a thread takes at a time
_BYTES_PER_PROCESS = 32 << 20  # of weights. With fewer, another process would not repay its start and its memory


def available_cores() -> int:
    """Those that this process may run on, or as many as its container's quota of CPU time keeps busy."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # no cgroup, or no quota
        quota, period = map(int, _CPU_QUOTA.read_text().split())
        cores = min(cores, -(-quota // period))
    return cores


def _claim_cores(counter: Iterator[int], threads: int) -> None:
    """Give this thread its own cores. Linux tends to wake a thread on its waker's core, where a short task waits."""
    if hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, cores[next(counter) % len(cores) :: threads])


class Workers:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._pool = ThreadPoolExecutor(threads, "strata", _claim_cores, (itertools.count(), threads))
        self._local = threading.local()
        self._libraries = ThreadpoolController()
        self.processes: Processes | None = None

    @contextmanager
    def engaged(self) -> Iterator[None]:
        """Keep BLAS from adding threads of its own, and let non-finite values reach the sampler without warnings."""
        require_ieee()
        with self._libraries.limit(limits=1, user_api="blas"), np.errstate(all="ignore"):
            yield

    def map(self, work: Callable[[Task], Result], tasks: Sequence[Task]) -> list[Result]:
        """Do the tasks in any order, and list their results. After an error none starts, and none runs on return.

        A task that itself calls `map` does that work alone.
        """
        if (count := min(self.threads, len(tasks))) <= 1 or getattr(self._local, "is_worker", False):
            return [work(task) for task in tasks]
        pending, results = enumerate(tasks), {}

        def drain() -> None:
            self._local.is_worker = True
            try:
                with np.errstate(all="ignore"):
                    for index, task in pending:
                        results[index] = work(task)
            finally:
                deque(pending, 0)

        helpers: list[Future[None]] = []
        try:
            helpers.extend(self._pool.submit(drain) for _ in range(count))  # the system may refuse a thread
            wait(helpers)
        finally:
            deque(pending, 0)
            wait(helpers)
        for helper in helpers:
            helper.result()
        return [results[index] for index in range(len(tasks))]

    def map_rows(self, function: Callable[[Array], Array], x: Array) -> Array:
        """function(x), by blocks of rows. It must treat each row alone."""
        if x.size <= _BLOCK_VALUES:
            return function(x)
        height = max(_BLOCK_VALUES // x.shape[1], 1)
        return np.concatenate(self.map(lambda first: function(x[first : first + height]), range(0, len(x), height)))

    def scratch(self) -> Scratch:
        """This thread's own."""
        if (scratch := getattr(self._local, "scratch", None)) is None:
            scale = min(self.threads, 4) if getattr(self._local, "is_worker", False) else 1
            scratch = self._local.scratch = Scratch(scale)
        return scratch

    def start_processes(self, weight_bytes: int) -> Processes | None:
        """Processes to multiply by so many decoded weights, until `close`. None where threads must do."""
        count = min(self.threads, available_cores(), MOST_PROCESSES, weight_bytes // _BYTES_PER_PROCESS)
        if count > 1 and sys.platform == "linux":
            with suppress(OSError):  # such as a limit on the address space
                self.processes = Processes(count, weight_bytes)
        return self.processes

    def close(self) -> None:
        self._pool.shutdown()
        if self.processes:
            self.processes.close()
            self.processes = None
