"""A program that does untrusted work in a process of its own, so that a crash or a hang costs only that work."""

import contextlib
import json
import select
import signal
import subprocess
import sys
import threading
import weakref
from collections import deque
from pathlib import Path

_IDLE_PROCESSES = 2
_POLL_MILLISECONDS = 20


class Cancelled(Exception):
    """Whoever wanted the work has left."""


class WorkerPool:
    """A program of this folder, whose arguments are its limits. It answers each line with JSON of [outcome, text].

    No thread waits for another's work: if no process is idle, a new one starts, with that call's limits.
    """

    def __init__(self, program: str) -> None:
        self._program = str(Path(__file__).parent / program)
        self._idle: deque[_Process] = deque(maxlen=_IDLE_PROCESSES)

    def ask(
        self, line: str, seconds: float, mebibytes: int, cancelled: threading.Event | None = None
    ) -> tuple[str, str]:
        """The reply. If the process ends first, the outcome is "late" or "died", and the text says how.

        Once `cancelled` is set, this kills the process and raises Abandoned.
        """
        process = self._take_idle() or _Process([sys.executable, "-P", self._program, str(seconds), str(mebibytes)])
        if (reply := process.exchange(line, cancelled)).endswith(b"\n"):
            self._idle.append(process)  # only now, so that an interrupted call leaves no stale reply behind
            outcome, text = json.loads(reply)
            return outcome, text
        code = process.popen.wait()
        if code == -signal.SIGALRM:
            return "late", f"did not finish within {seconds:g} seconds"
        return "died", f"was ended by signal {-code}" if code < 0 else f"exited with code {code}"

    def _take_idle(self) -> "_Process | None":
        with contextlib.suppress(IndexError):
            while True:
                if (process := self._idle.pop()).popen.poll() is None:
                    return process
        return None


class _Process:
    """It ends with this object."""

    def __init__(self, command: list[str]) -> None:
        self.popen = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C at the terminal is for the parent
        )
        weakref.finalize(self, _end, self.popen)

    def exchange(self, line: str, cancelled: threading.Event | None) -> bytes:
        assert self.popen.stdin and self.popen.stdout
        with contextlib.suppress(BrokenPipeError):
            self.popen.stdin.write(line.encode() + b"\n")
            self.popen.stdin.flush()
        output = select.poll()
        output.register(self.popen.stdout, select.POLLIN)
        while cancelled and not output.poll(_POLL_MILLISECONDS):
            if cancelled.is_set():
                self.popen.kill()
                self.popen.wait()
                raise Cancelled
        return bytes(self.popen.stdout.readline())


def _end(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.communicate()
