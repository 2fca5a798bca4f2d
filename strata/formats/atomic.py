"""Files that appear whole or not at all, whatever happens to the process that writes them."""

import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType

_SCRATCH = ".strata-partial"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield an empty scratch file that becomes `path` if the block succeeds. Writers of one path take turns."""
    with exclusive(path) as scratch:
        scratch.touch(exist_ok=False)
        yield scratch
        with scratch.open("rb") as file:
            os.fsync(file.fileno())
        scratch.replace(path)


@contextmanager
def rewriting(path: Path) -> Iterator[Path]:
    """`replacing` for a file that the user keeps. A link to it and its permissions stay."""
    with replacing(target := Path(os.path.realpath(path))) as scratch:
        if target.exists():
            shutil.copymode(target, scratch)
        yield scratch


@contextmanager
def exclusive(path: Path) -> Iterator[Path]:
    """Wait for `path`'s lock, and yield the name of its scratch file. Neither file outlasts the block.

    A lock is released when its process dies. So an unlocked scratch file is what a killed process left behind, and
    those in the same folder are removed first.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=path.parent).close()  # raises in a folder such as /proc, where filelock retries for ever
    for leftover in path.parent.glob(f".*{_SCRATCH}"):
        with suppress(OSError), _locked(leftover, blocking=False):
            pass
    scratch = scratch_of(path)
    with unwinding_on_signals(), _locked(scratch, blocking=True):
        scratch.unlink(missing_ok=True)  # the holder that we waited for may have been killed
        yield scratch


def scratch_of(path: Path) -> Path:
    return path.with_name(f".{path.name}{_SCRATCH}")


def require_unlocked(path: Path) -> None:
    """Raise filelock's Timeout if a process is within `exclusive(path)`. A killed process's lock file is removed."""
    with _locked(scratch_of(path), blocking=False):
        pass


@contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """Let SIGTERM and SIGHUP run `finally` blocks, as Ctrl-C does. Handlers that the program set are kept."""

    def leave(number: int, frame: FrameType | None) -> None:
        raise SystemExit(128 + number)

    numbers = (signal.SIGTERM, signal.SIGHUP) if threading.current_thread() is threading.main_thread() else ()
    unhandled = [number for number in numbers if signal.getsignal(number) is signal.SIG_DFL]
    try:
        for number in unhandled:
            signal.signal(number, leave)
        yield
    finally:
        for number in unhandled:
            signal.signal(number, signal.SIG_DFL)


@contextmanager
def _locked(scratch: Path, *, blocking: bool) -> Iterator[None]:
    from filelock import FileLock  # imported late, since it would add a tenth of a second to every command

    with FileLock(lock := Path(f"{scratch}.lock"), blocking=blocking):
        try:
            yield
        finally:
            scratch.unlink(missing_ok=True)
            lock.unlink(missing_ok=True)  # a waiter that locks the removed file notices, and makes a new one
