"""Standard input as part of a command's input."""

import fcntl
import os
import select
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import UnsupportedOperation
from pathlib import Path

from strata.cli import terminal
from strata.text.files import read_stream

NAME = "Standard input"
NOTE_SECONDS = 1.0
PATIENCE_SECONDS = 10.0


def is_terminal() -> bool:
    return bool(sys.stdin and sys.stdin.isatty())


def is_named(path: Path) -> bool:
    """Whether a file argument stands for standard input, as `-` and /dev/stdin do."""
    with suppress(OSError, ValueError):
        return str(path) == "-" or bool(sys.stdin and os.path.samestat(path.stat(), os.fstat(sys.stdin.fileno())))
    return False


def read() -> str:
    """All of standard input, however long it takes to come."""
    if not _is_readable():
        return ""
    with _noting_a_wait("Waiting for standard input to end."):
        return _read_to_end()


def read_if_piped() -> str:
    """What is piped to a command that has other input too, or "" if nothing is.

    cron, ssh and subprocesses often leave a pipe open that nobody will write to. So the wait is short, unless a program
    is running whose output is this pipe.
    """
    if not _is_readable() or is_terminal():
        return ""
    with _noting_a_wait("Waiting for standard input to end. If there is none, add `< /dev/null` to the command."):
        if _ready(PATIENCE_SECONDS) or _has_writer() or _ready(0):  # a writer may end while it is looked for
            return _read_to_end()
    terminal.note(f"warning: Standard input was silent for {PATIENCE_SECONDS:g} seconds, and is not read.")
    return ""


@contextmanager
def _noting_a_wait(note: str) -> Iterator[None]:
    timer = threading.Timer(NOTE_SECONDS, terminal.note, [note])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _is_readable() -> bool:
    """Standard input may be closed, and nohup opens it for writing only."""
    try:
        return bool(sys.stdin) and fcntl.fcntl(sys.stdin, fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY
    except UnsupportedOperation:  # a stream in memory
        return True


def _read_to_end() -> str:
    with suppress(UnsupportedOperation):
        os.set_blocking(sys.stdin.fileno(), True)  # or a pause in the input would pass for its end
    return read_stream(sys.stdin.buffer, NAME)


def _ready(seconds: float) -> bool:
    """Whether input, or its end, comes within that time."""
    try:
        return bool(select.select([sys.stdin], [], [], seconds)[0])
    except UnsupportedOperation:  # a stream in memory
        return True


def _has_writer() -> bool:
    """Whether standard input is another process's standard output, as in a shell's pipeline.

    A socket may be both this process's input and its output, so a process that also reads it is no writer.
    """
    processes = Path("/proc").glob("[0-9]*")
    return any(is_named(process / "fd/1") and not is_named(process / "fd/0") for process in processes)
