"""Progress on stderr: a bar on a terminal, and elsewhere one line for each job that may take minutes."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import rich.progress
from rich.console import Console

from strata.cli import terminal
from strata.formats.progress import Progress
from strata.sizes import format_size

_LONG_JOBS = ("Downloading", "Converting", "Hashing", "Waiting")
_COUNTED_JOBS = ("Waiting for the replicas", "Preparing", "Checking the files", "Checking the GPU")


@contextmanager
def showing_progress(amount: Callable[[int], str] = format_size) -> Iterator[Progress]:
    """Yield a reporter of jobs that follow one another. `amount` spells out their units."""
    if not sys.stderr.isatty():
        yield _announcer()
        return
    bar = rich.progress.Progress(
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.TextColumn("{task.fields[amounts]}"),
        rich.progress.TimeRemainingColumn(compact=True),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )

    def report(label: str, done: int, total: int) -> None:
        if done >= total:
            clear()
            return
        spell = str if label.startswith(_COUNTED_JOBS) else amount
        amounts = f"{spell(done)} of {spell(total)}" if total > 1 else ""
        task = bar.task_ids[0] if bar.tasks else bar.add_task("", amounts=amounts)
        bar.update(task, description=terminal.one_line(label), completed=done, total=total, amounts=amounts)
        bar.start()

    def clear() -> None:
        for task in bar.task_ids:
            bar.stop()
            bar.remove_task(task)

    try:
        yield report
    finally:
        clear()


def _announcer() -> Progress:
    announced: set[str] = set()

    def report(label: str, done: int, total: int) -> None:
        if label.startswith(_LONG_JOBS) and label not in announced:
            announced.add(label)
            terminal.note(f"{label}...")

    return report
