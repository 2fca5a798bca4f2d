"""How long jobs (downloading, converting, loading) report to whoever shows a progress bar."""

import threading
from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Called as (label, done, total), in bytes or items. `total` is 1 if unknown. The last call has done == total."""


def silent(label: str, done: int, total: int) -> None:
    """Report nothing."""


def tally(progress: Progress, label: str, total: int) -> Callable[[int], None]:
    """A function that any thread may call with the bytes that it has just done."""
    lock, done = threading.Lock(), 0

    def advance(size: int) -> None:
        nonlocal done
        with lock:
            done += size
            progress(label, done, total)

    return advance
