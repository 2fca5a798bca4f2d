"""A program that does untrusted work in a process of its own, so that a crash or a hang costs only that work."""

import contextlib
import json
import signal
import subprocess
import sys
import threading
import weakref
from pathlib import Path


class Child:
    """A program of this folder, whose arguments are its limits. It answers each line with JSON of [outcome, text].

    The process starts on first use, with that call's limits, and again if it has ended. Threads take turns.
    """

    def __init__(self, program: str) -> None:
        self._program = str(Path(__file__).with_name(program))
        self._lock = threading.Lock()
        self._process: _Process | None = None

    def ask(self, line: str, seconds: float, mebibytes: int) -> tuple[str, str]:
        """The reply. If the process ends first, the outcome is "late" or "died", and the text says how."""
        with self._lock:
            # A process is kept only once its call is over, so an interrupted call leaves no stale reply behind.
            process, self._process = self._process, None
            if process is None or process.popen.poll() is not None:
                process = _Process([sys.executable, "-P", self._program, str(seconds), str(mebibytes)])
            if (reply := process.exchange(line)).endswith(b"\n"):
                self._process = process
                outcome, text = json.loads(reply)
                return outcome, text
        code = process.popen.wait()
        if code == -signal.SIGALRM:
            return "late", f"did not finish within {seconds:g} seconds"
        return "died", f"was ended by signal {-code}" if code < 0 else f"exited with code {code}"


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

    def exchange(self, line: str) -> bytes:
        assert self.popen.stdin and self.popen.stdout
        with contextlib.suppress(BrokenPipeError):
            self.popen.stdin.write(line.encode() + b"\n")
            self.popen.stdin.flush()
        return bytes(self.popen.stdout.readline())


def _end(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.communicate()
