"""Threads for numpy, which releases the interpreter's lock inside its loops."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

from strata.cpu.arithmetic import require_ieee

Task = TypeVar("Task")
Result = TypeVar("Result")


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Workers:
    """The calling thread and `threads - 1` others."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._pool = ThreadPoolExecutor(max(threads - 1, 1), thread_name_prefix="strata")
        self._libraries = ThreadpoolController()

    @contextmanager
    def engaged(self) -> Iterator[None]:
        """Keep BLAS from adding threads of its own, and let non-finite values travel on to the sampler in silence."""
        require_ieee()
        with self._libraries.limit(limits=1, user_api="blas"), np.errstate(all="ignore"):
            yield

    def map(self, work: Callable[[Task], Result], tasks: Sequence[Task]) -> list[Result]:
        """Do the tasks in any order, and list their results. After an error none starts, and none runs on return."""
        pending, results = enumerate(tasks), {}

        def drain() -> None:
            try:
                with np.errstate(all="ignore"):
                    for index, task in pending:
                        results[index] = work(task)
            finally:
                for _ in pending:
                    pass

        helpers = [self._pool.submit(drain) for _ in range(min(self.threads, len(tasks)) - 1)]
        try:
            drain()
        finally:
            wait(helpers)
        for helper in helpers:
            helper.result()
        return [results[index] for index in range(len(tasks))]

    def close(self) -> None:
        self._pool.shutdown()
