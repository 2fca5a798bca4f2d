"""Threads for numpy, which releases the GIL inside its loops."""

import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

from strata.cpu.arithmetic import Array, require_ieee

Task = TypeVar("Task")
Result = TypeVar("Result")


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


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

    def as_floats(self, codes: Array) -> Array:
        """f32 in this thread's own buffer, until its next call. New memory would cost more than the conversion."""
        buffer = getattr(self._local, "buffer", None)
        if buffer is None or buffer.size < codes.size:
            buffer = self._local.buffer = np.empty(codes.size, np.float32)
        floats = buffer[: codes.size].reshape(codes.shape)
        floats[...] = codes
        return np.asarray(floats)

    def close(self) -> None:
        self._pool.shutdown()
