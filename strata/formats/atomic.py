"""Files that appear whole or not at all, whatever happens to the process that writes them."""

import fcntl
import os
import signal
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
        os.truncate(scratch, 0)
        yield scratch
        with scratch.open("rb") as file:
            os.fsync(file.fileno())
        scratch.replace(path)


@contextmanager
def exclusive(path: Path) -> Iterator[Path]:
    """Wait until no other process holds `path`'s scratch file, then hold it for the block and remove it.

    The lock is on the scratch file itself and dies with its holder. So an unlocked scratch file is what a killed
    process left behind, and those in the same folder are removed first.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    for leftover in path.parent.glob(f".*{_SCRATCH}"):
        with suppress(OSError), _holding(leftover, fcntl.LOCK_NB):
            pass
    scratch = path.with_name(f".{path.name}{_SCRATCH}")
    with unwinding_on_signals(), _holding(scratch):
        yield scratch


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
def _holding(scratch: Path, flags: int = 0) -> Iterator[None]:
    while True:
        with os.fdopen(os.open(scratch, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666), "wb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | flags)
            if not _is_named(file.fileno(), scratch):
                continue  # the last holder renamed or removed it while we waited
            try:
                yield
            finally:
                if _is_named(file.fileno(), scratch):
                    scratch.unlink()
            return


def _is_named(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False
