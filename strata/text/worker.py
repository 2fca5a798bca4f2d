"""Untrusted work in child processes with limits of time and memory, so that a crash or a hang costs only that work.

A worker runs this file by path and imports nothing of Strata, so it starts quickly and stays small.
"""

import contextlib
import importlib.util
import json
import resource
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
    """The caller no longer wants the result."""


class WorkerPool:
    """Calls `answer(request: bytes) -> (outcome, text)` of `program`, a Python file under this folder, in a worker.

    No thread waits for another's work: if no process is idle, a new one starts, with that call's limits.
    """

    def __init__(self, program: str) -> None:
        self._program = str(Path(__file__).parent / program)
        self._idle: deque[_Process] = deque(maxlen=_IDLE_PROCESSES)

    def ask(
        self, line: str, seconds: float, mebibytes: int, cancelled: threading.Event | None = None
    ) -> tuple[str, str]:
        """The worker's answer. If it ends first, the outcome is "timeout" or "died", and the text says how.

        Once `cancelled` is set, this kills the process and raises Cancelled.
        """
        command = [sys.executable, "-P", __file__, self._program, str(seconds), str(mebibytes)]
        process = self._take_idle() or _Process(command)
        if (reply := process.exchange(line, cancelled)).endswith(b"\n"):
            self._idle.append(process)  # only now, so that an interrupted call leaves no stale reply behind
            outcome, text = json.loads(reply)
            return outcome, text
        code = process.popen.wait()
        if code == -signal.SIGALRM:
            return "timeout", f"did not finish within {seconds:g} seconds"
        return "died", f"was ended by signal {-code}" if code < 0 else f"exited with code {code}"

    def _take_idle(self) -> "_Process | None":
        with contextlib.suppress(IndexError):
            while True:
                if (process := self._idle.pop()).popen.poll() is None:
                    return process
        return None


class _Process:
    """A worker, which is killed when this object is collected."""

    def __init__(self, command: list[str]) -> None:
        self.popen = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C at the terminal is for the parent
        )
        weakref.finalize(self, _kill, self.popen)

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


def _kill(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.communicate()


def _serve(program: str, seconds: float, mebibytes: int) -> None:
    """The worker's side: answer each line of the input with a line of JSON."""
    spec = importlib.util.spec_from_file_location("program", program)
    assert spec and spec.loader
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    with contextlib.suppress(ValueError, OSError):  # a lower limit is in force, or the system has none to set
        resource.setrlimit(resource.RLIMIT_AS, (mebibytes << 20, mebibytes << 20))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # SIGALRM's default action needs no GIL, so it also ends a single long operation such as 9 ** 9 ** 9.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    for request in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        reply = module.answer(request)
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1], float(sys.argv[2]), int(sys.argv[3]))
