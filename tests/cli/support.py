"""The tiny model, and ways to watch the command: its captured output, or a terminal."""

import json
import os
import pty
import select
import subprocess
import sys
import termios
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import pyte

from strata import Config, Engine

ROOT = Path(__file__).parents[2]
MODEL = ROOT / "tests/fixtures/qwen3moe/model.gguf"
CHECKPOINT = MODEL.with_name("checkpoint")
TINY = ("--model", str(MODEL), "--device", "cpu")
SEEING = ("--model", str(ROOT / "tests/fixtures/vision/qwen35/model.gguf"), "--image-min-tokens", "4")
COMMAND = (sys.executable, "-m", "strata")
PATIENCE_SECONDS = 120


def tiny_engine():
    return Engine(MODEL, Config(device="cpu"))


def always(text):
    """Flags that make the tiny model repeat the one token that spells `text`."""
    (token,) = tiny_engine().tokenizer.encode(text)
    return "--greedy", "--logit-bias", f"{token}=100"


def edited_model(old, new):
    """A copy of the tiny model, with some bytes replaced by as many others."""
    data, path = MODEL.read_bytes(), Path("edited.gguf")
    assert old in data and len(old) == len(new)
    path.write_bytes(data.replace(old, new))
    return path


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def record(self):
        assert self.code == 0, self.err
        return json.loads(self.out)

    def refused(self, *phrases, code=1):
        """Whether the command failed with one line that has a cause, a remedy and all the phrases."""
        line = self.err.removesuffix("\n")
        assert self.code == code and line.startswith("error: ") and line.isprintable(), self
        assert line.endswith(".") and (". " in line or "; " in line or "? " in line), line
        assert all(str(phrase) in line for phrase in phrases), line
        return True


def screen_of(output, columns=100, rows=24):
    """The lines that a terminal shows after this output, with those that have scrolled off it."""
    screen = pyte.HistoryScreen(columns, rows, history=10**6)
    pyte.ByteStream(screen).feed(output)
    scrolled = ["".join(line[column].data for column in range(columns)) for line in screen.history.top]
    return "\n".join(line.rstrip() for line in scrolled + screen.display).rstrip().split("\n")


class Terminal:
    """The user's side of a pseudo-terminal."""

    def __init__(self, descriptor, process):
        self.descriptor, self.process, self.unread = descriptor, process, b""
        self.output = b""

    def type(self, keys):
        os.write(self.descriptor, keys.encode())

    def until(self, text):
        """What appears up to the next `text`."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while text.encode() not in self.unread:
            chunk = b""
            if select.select([self.descriptor], [], [], max(deadline - time.monotonic(), 0))[0]:
                with suppress(OSError):  # the program has ended
                    chunk = os.read(self.descriptor, 4096)
            assert chunk, f"no {text!r} in {self.unread!r}"
            self.unread += chunk
            self.output += chunk
        seen, _, self.unread = self.unread.partition(text.encode())
        return seen.decode(errors="replace")


# Ctrl-C reaches only a process whose controlling terminal this is, and only if its parents did not ignore it.
_LOGIN = (
    "import os, signal, sys; os.login_tty(os.dup(0)); signal.signal(signal.SIGINT, signal.SIG_DFL); "
    "os.execv(sys.argv[1], sys.argv[1:])"
)


@contextmanager
def on_terminal(*arguments, stdout=None):
    """`stdout` names a file to send that to instead."""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(ours, (24, 100))
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100", "PROMPT_TOOLKIT_NO_CPR": "1"}
    redirect = ["/bin/sh", "-c", 'exec "$@" > "$0"', stdout] if stdout else []
    command = [sys.executable, "-c", _LOGIN, *redirect, *COMMAND, *map(str, arguments)]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment) as process:
        os.close(theirs)
        try:
            yield Terminal(ours, process)
        finally:
            process.kill()
            os.close(ours)
