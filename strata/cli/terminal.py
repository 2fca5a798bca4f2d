"""Writing to stdout and stderr. Text from models, files and users is data: never markup, never a terminal's command."""

import io
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def write(text: str) -> None:
    """Put text on stdout at once: exactly for a file or a pipe, and with controls spelled out for a terminal."""
    sys.stdout.write(spell_controls(text) if sys.stdout.isatty() else text)
    sys.stdout.flush()


@contextmanager
def writing_line() -> Iterator[Callable[[str], None]]:
    """Yield `write`. If it is called, a line break follows, however the block ends."""
    is_begun = False

    def add(text: str) -> None:
        nonlocal is_begun
        is_begun = True
        write(text)

    try:
        yield add
    finally:
        if is_begun:
            write("\n")


def note(text: str) -> None:
    """Put one line on stderr."""
    sys.stderr.write(one_line(text) + "\n")
    sys.stderr.flush()


def one_line(text: str) -> str:
    """`text` without line breaks and controls."""
    return spell_controls(" ".join(text.splitlines()))


def tolerate_any_locale() -> None:
    """Write characters that the locale lacks as escapes, and leave undecodable input for the tokenizer to refuse."""
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="surrogateescape" if stream is sys.stdin else "backslashreplace")


def abandon_broken_output() -> None:
    """Close stdout if it cannot be written, or Python would try again at exit and report the failure itself."""
    try:
        sys.stdout.flush()
    except OSError:
        with suppress(OSError):
            sys.stdout.close()


def spell_controls(text: str) -> str:
    """Every control character but the tab and the line feed, as in \\x1b."""
    return _CONTROL.sub(lambda control: f"\\x{ord(control[0]):02x}", text)
