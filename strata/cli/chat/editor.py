"""The chat's prompt: editing, a history, pastes of several lines, and completion."""

import os
import re
import sys
import termios
import tty
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle

_HISTORY_START = re.compile(rb"\s*(# \d{4}-\d\d-\d\d \d|\+|$)")  # an entry's time, a line of one, or nothing


class LineEditor:
    """`commands` says of each command whether a file's name follows it. Without `history`, no input is stored."""

    def __init__(self, commands: Mapping[str, bool], history: Path | None) -> None:
        keys = KeyBindings()
        keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
        self._output = create_output(always_prefer_tty=True)  # a pipe on stdout gets the answers alone
        self._session = PromptSession[str](
            history=_open_history(history) if history else InMemoryHistory(),
            completer=_CommandCompleter(commands),
            complete_style=CompleteStyle.READLINE_LIKE,
            complete_while_typing=False,
            key_bindings=keys,
            enable_suspend=True,
            output=self._output,
        )

    def read(self) -> str:
        """Raises EOFError for Ctrl-D, and KeyboardInterrupt for Ctrl-C."""
        self._output.write("\n")
        return self._session.prompt("> ")

    def confirm(self, question: str) -> bool:
        """The reply stays out of the history."""
        with suppress(EOFError):
            return PromptSession[str](output=self._output).prompt(f"{question} [y/N] ").strip().lower() in ("y", "yes")
        return False

    @contextmanager
    def holding_input(self) -> Iterator[None]:
        """What is typed or pasted during the block is not echoed into the answer, and waits for the next prompt."""
        before = termios.tcgetattr(sys.stdin)
        try:
            tty.setcbreak(sys.stdin, termios.TCSANOW)
            self._output.enable_bracketed_paste()
            self._output.flush()
            yield
        finally:
            with suppress(termios.error, OSError):  # the terminal has been closed
                termios.tcsetattr(sys.stdin, termios.TCSANOW, before)
                self._output.disable_bracketed_paste()
                self._output.flush()


class _CommandCompleter(Completer):
    def __init__(self, commands: Mapping[str, bool]) -> None:
        self._commands = commands

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterable[Completion]:
        word, space, rest = document.text_before_cursor.partition(" ")
        if space and self._commands.get(word):
            yield from PathCompleter(expanduser=True).get_completions(Document(rest), complete_event)
        elif word and not space:
            yield from (Completion(name, -len(word)) for name in self._commands if name.startswith(word))


class _BestEffortHistory(FileHistory):
    def store_string(self, string: str) -> None:
        with suppress(OSError, UnicodeError):  # a full disk must not end the conversation
            super().store_string(string)


def _open_history(path: Path) -> History:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o600)) as file:  # only its owner may read what was asked
            if _HISTORY_START.match(os.pread(file.fileno(), 64, 0)):
                return _BestEffortHistory(path)
        problem = "holds something else. Give --history another name; /load opens a saved chat"
    except OSError as error:
        problem = f"cannot be written: {error.strerror}"
    warnings.warn(f"The history is not kept, since {path} {problem}.", stacklevel=1)
    return InMemoryHistory()
