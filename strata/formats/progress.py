"""How long jobs (downloading, converting, loading) report to whoever shows a progress bar."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Called with a job's label, the bytes done and the bytes in all. The last call has done == total."""


def silent(label: str, done: int, total: int) -> None:
    """Report nothing."""
