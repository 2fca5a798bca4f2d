"""Standard input as part of a command's input."""

import fcntl
import os
import sys
import threading
from contextlib import suppress
from io import UnsupportedOperation
from pathlib import Path

from strata.cli import terminal
from strata.text.files import read_stream

NAME = "Standard input"
NOTE_SECONDS = 1.0


def is_terminal() -> bool:
    return bool(sys.stdin and sys.stdin.isatty())


def is_named(path: Path) -> bool:
    """Whether a file argument stands for standard input, as `-` and /dev/stdin do."""
    with suppress(OSError, ValueError):
        return str(path) == "-" or bool(sys.stdin and os.path.samestat(path.stat(), os.fstat(sys.stdin.fileno())))
    return False


def read(advice: str = "") -> str:
    """All of standard input, however long it takes. After a second, a note says that it waits, with the `advice`."""
    if not _is_readable():
        return ""
    with suppress(UnsupportedOperation):
        os.set_blocking(sys.stdin.fileno(), True)  # or a pause in the input would pass for its end
    timer = threading.Timer(NOTE_SECONDS, terminal.note, [f"Waiting for standard input to end. {advice}".strip()])
    timer.start()
    try:
        return read_stream(sys.stdin.buffer, NAME)
    finally:
        timer.cancel()


def read_if_piped() -> str:
    """What is piped to a command that has other input too."""
    return "" if is_terminal() else read("If there is none, add `< /dev/null` to the command.")


def _is_readable() -> bool:
    """Standard input may be closed, and nohup opens it for writing only."""
    try:
        return bool(sys.stdin) and fcntl.fcntl(sys.stdin, fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY
    except UnsupportedOperation:  # a stream in memory
        return True
